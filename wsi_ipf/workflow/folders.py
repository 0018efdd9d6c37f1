"""Output folders: locked while they are written, whole when they appear, and never in place of the user's files."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from wsi_ipf.core.errors import InputError
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, artifact_kind, has_damaged_manifest, write_manifest

LOCK_FILE = ".lock"
PARTIAL_INFIX = ".partial-"
SHORT_KEY_LENGTH = 12  # characters
LOCK_WAIT_SECONDS = 0.3  # `status` takes a lock for an instant, to see whether it is free


@contextmanager
def hold_lock(lock_file: Path, shown: Path) -> Iterator[None]:
    """Hold a lock during the block. If another run has it, raise an `InputError` that names the folder `shown`."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=LOCK_WAIT_SECONDS)
    except Timeout as error:
        raise InputError(f"{shown}: another run is writing here. Wait for it, or choose another -o.") from error
    try:
        yield
    finally:
        lock.release()


def is_locked(lock_file: Path) -> bool:
    """Return whether a run holds the lock now."""
    if not lock_file.exists():
        return False
    try:
        with FileLock(lock_file, timeout=0):
            return False
    except Timeout:
        return True


def partial_path(path: Path, key: str) -> Path:
    """Return the folder in which an artifact is built, until it is complete and is renamed to `path`."""
    target = path.resolve()
    return target.with_name(f"{target.name}{PARTIAL_INFIX}{key[:SHORT_KEY_LENGTH]}")


def lock_path(partial: Path) -> Path:
    """Return a partial folder's lock. It lies beside it, as Windows renames no folder that holds an open file."""
    return partial.with_name(f".{partial.name}{LOCK_FILE}")


def is_finished(path: Path, key: str) -> bool:
    """Return whether `path` holds the artifact with this key. Anything else there raises, as it would be lost."""
    if kind := artifact_kind(path):
        if Artifact.open(path).key == key:
            return True
        raise InputError(
            f"{path}: holds another {kind}, made from other input or settings. Delete it, or choose another -o."
        )
    _require_readable_manifest(path, "Restore it, or delete its folder and run the same command again.")
    if not is_empty_or_missing(path):
        raise InputError(f"{path}: exists and is not an empty folder. Choose another -o.")
    return False


@contextmanager
def build_folder(path: Path, key: str, resume: bool = False) -> Iterator[Path]:
    """Yield a locked folder that becomes `path` if the block ends without an error.

    Args:
        path: Where the finished folder belongs. It must be missing or empty.
        key: The artifact's key, which names the folder until then.
        resume: Whether to keep the files that a stopped run left in it.
    """
    partial = partial_path(path, key)
    with hold_lock(lock_path(partial), path):
        if partial.exists() and not resume:
            shutil.rmtree(partial)
        partial.mkdir(exist_ok=True)
        yield partial
        if path.is_dir():
            path.resolve().rmdir()  # it is empty, but Windows replaces no folder
        partial.rename(path.resolve())
    lock_path(partial).unlink(missing_ok=True)


@contextmanager
def claim_folder(folder: Path, kind: str, names: Iterable[str]) -> Iterator[None]:
    """Lock a folder that is updated in place, and give it a manifest if it has none.

    Args:
        folder: The output folder.
        kind: The kind of artifact that it is to be.
        names: The files and folders that will be written in it.

    Raises:
        InputError: If it is of another kind, is locked, or has the user's own files under those names.
    """
    existing_kind = artifact_kind(folder)
    if existing_kind not in (None, kind):
        raise InputError(f"{folder}: holds a result of another kind ({existing_kind}). Choose another -o.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file. Give -o a folder.")
    if not existing_kind:
        if is_own_folder(folder):
            _require_readable_manifest(folder, "Restore it, or delete it and run again: finished work is kept.")
        taken = [name for name in (MANIFEST, *names) if not is_empty_or_missing(folder / name)]
        if MANIFEST in taken or (taken and not is_own_folder(folder)):
            raise InputError(
                f"{folder}: already has {', '.join(taken)}, which would be overwritten. Choose another -o."
            )
    with hold_lock(folder / LOCK_FILE, folder):
        if not existing_kind:
            write_manifest(folder, kind)
        yield


def is_own_folder(folder: Path) -> bool:
    """Return whether this program wrote the folder, judged without its manifest."""

    def has_artifact_at(pattern: str) -> bool:
        return any(artifact_kind(manifest.parent) for manifest in folder.glob(f"{pattern}/{MANIFEST}"))

    if any(folder.glob("parts/*/part.json")) or has_artifact_at("work/*/*"):
        return True
    return (folder / LOCK_FILE).exists() and has_artifact_at("*")


def move_aside(path: Path, suffix: str) -> Path:
    """Rename a file or folder to `NAME.SUFFIX-N`, so that nothing is deleted to make way, and return that path."""
    names = (path.with_name(f"{path.name}.{suffix}-{number}") for number in count(1))
    free_name = next(name for name in names if not name.exists())
    return path.rename(free_name)


def is_empty_or_missing(path: Path) -> bool:
    """Return whether the path is an empty folder or does not exist."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def _require_readable_manifest(folder: Path, remedy: str) -> None:
    if has_damaged_manifest(folder):
        raise InputError(f"{folder / MANIFEST}: is damaged. {remedy}")
