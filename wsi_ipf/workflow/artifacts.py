"""Folders with a manifest, which appear only when whole and never displace the user's files."""

import json
import platform
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from wsi_ipf.errors import InputError
from wsi_ipf.files import read_json, write_json
from wsi_ipf.workflow.lineage import Lineage

FORMAT = 1
MANIFEST = "manifest.json"
LOCK = ".lock"
PACKAGES = (
    "wsi-ipf",
    "torch",
    "timm",
    "numpy",
    "zarr",
    "opencv-python-headless",
    "openslide-bin",
    "imagecodecs",
    "scikit-learn",
)


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


@dataclass(frozen=True)
class Artifact:
    path: Path
    manifest: Mapping[str, Any]

    @classmethod
    def open(cls, path: Path | str, kind: str | None = None) -> "Artifact":
        path = Path(path)
        if not (path / MANIFEST).is_file():
            state = f"is not a finished {kind or 'result'}" if path.exists() else "does not exist"
            remedy = "`wsi-ipf tile` makes one" if kind == "store" else "or run the command that makes it again"
            raise InputError(f"{path}: {state}. Check the path{';' if kind == 'store' else ','} {remedy}.")
        manifest = read_json(path / MANIFEST)
        if not isinstance(manifest, dict) or "wsi_ipf_format" not in manifest:
            raise InputError(f"{path}: was not written by wsi-ipf. Check the path.")
        if manifest["wsi_ipf_format"] > FORMAT:
            raise InputError(f"{path}: was written by a newer wsi-ipf. Upgrade to open it.")
        if kind and manifest["kind"] != kind:
            hint = (
                f"Its model is {path / 'model'}."
                if manifest["kind"].endswith("study") and kind.endswith("model")
                else "Check the path."
            )
            raise InputError(f"{path}: is a folder of the kind '{manifest['kind']}', not '{kind}'. {hint}")
        return cls(path, manifest)

    @property
    def key(self) -> str:
        return self.manifest["key"]

    @property
    def details(self) -> Mapping[str, Any]:
        return self.manifest["details"]

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage.from_json(self.manifest["lineage"])


def kind_of(path: Path) -> str | None:
    """The kind of artifact in a folder, if there is one."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return manifest["kind"] if isinstance(manifest, dict) and "wsi_ipf_format" in manifest else None


def write_manifest(
    folder: Path,
    kind: str,
    key: str = "",
    settings: Mapping[str, Any] | None = None,
    lineage: Lineage | None = None,
    details: Mapping[str, Any] | None = None,
) -> None:
    content = {
        "wsi_ipf_format": FORMAT,
        "kind": kind,
        "key": key,
        "settings": settings or {},
        "versions": versions(),
        "details": details or {},
        "lineage": (lineage or Lineage()).to_json(),
    }
    write_json(folder / MANIFEST, content)


@contextmanager
def locked(folder: Path, shown: Path | None = None) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise InputError(
            f"{shown or folder}: another run is writing here. Wait for it, or choose another -o."
        ) from error
    try:
        yield
    finally:
        lock.release()


def is_finished(path: Path, key: str) -> bool:
    """Whether this very artifact is there. Anything else in its place is an error, as it would be lost."""
    if kind := kind_of(path):
        if Artifact.open(path).key == key:
            return True
        raise InputError(
            f"{path}: holds another {kind}, made from other input or settings. Delete it, or choose another -o."
        )
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path}: exists and is not an empty folder. Choose another -o.")
    return False


@contextmanager
def building(path: Path, key: str, resume: bool = False) -> Iterator[Path]:
    """A locked folder that becomes `path` when the block ends well. With `resume`, a stopped run's files stay in it."""
    target = path.resolve()
    partial = target.with_name(f"{target.name}.partial-{key[:12]}")
    with locked(partial, path):
        for leftover in [] if resume else partial.iterdir():
            if leftover.is_dir():
                shutil.rmtree(leftover)
            elif leftover.name != LOCK:
                leftover.unlink()
        yield partial
        partial.replace(target)
        (target / LOCK).unlink(missing_ok=True)


@contextmanager
def claimed(folder: Path, kind: str, names: Iterable[str]) -> Iterator[None]:
    """Lock a folder that is updated in place, provided that the names to be written are free or were ours."""
    found = kind_of(folder)
    if found not in (None, kind):
        raise InputError(f"{folder}: holds a result of another kind ({found}). Choose another -o.")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file. Give -o a folder.")
    if not found and (taken := [name for name in (MANIFEST, *names) if (folder / name).exists()]):
        raise InputError(f"{folder}: already has {', '.join(taken)}, which would be overwritten. Choose another -o.")
    with locked(folder):
        if not found:
            write_manifest(folder, kind)
        yield
