"""Reading a file once, though every scan of a table names it."""

import time
from collections.abc import Callable
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, TypeVar

Content = TypeVar("Content")
FILES_KEPT = 8
SETTLED_NS = 50_000_000  # a file's times move in ticks, so a file newer than this could change unseen


def until_changed(read: Callable[..., Content]) -> Callable[..., Content]:
    """Keeps what `read(path, ...)` gives while the file stays as it is. Callers must not alter it."""

    @lru_cache(FILES_KEPT)
    def kept(version: object, *arguments: Any) -> Content:
        return read(*arguments)

    @wraps(read)
    def reader(path: Path, *arguments: Any) -> Content:
        if not path.is_file() or abs(time.time_ns() - (facts := path.stat()).st_mtime_ns) < SETTLED_NS:
            return read(path, *arguments)
        return kept((facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns), path, *arguments)

    return reader
