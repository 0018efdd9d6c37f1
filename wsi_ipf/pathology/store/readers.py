"""Keeping a store's parts in place while any process may still read them."""

import os
import sys
import weakref
from pathlib import Path

if sys.platform != "win32":
    import fcntl


def hold(parts: Path, reader: object) -> None:
    """Until `reader` is gone, or its process."""
    if (descriptor := _lock(parts, shared=True)) is not None:
        weakref.finalize(reader, os.close, descriptor)


def is_unread(parts: Path) -> bool:
    """False also where that cannot be told."""
    if (descriptor := _lock(parts, shared=False)) is not None:
        os.close(descriptor)
    return descriptor is not None


def _lock(folder: Path, shared: bool) -> int | None:
    """The folder itself is locked, which needs no right to write."""
    if sys.platform == "win32" or not folder.is_dir():
        return None
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor
