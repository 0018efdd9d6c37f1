"""Artifacts: folders with a manifest, and typed views of what it records."""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.workflow.lineage import Lineage

Typed = TypeVar("Typed", bound=BaseModel)

FORMAT = 1
MANIFEST = "manifest.json"
FIELDS = {"wsi_ipf_format": int, "kind": str, "key": str} | dict.fromkeys(
    ("settings", "versions", "details", "lineage"), dict
)
KINDS_WITH_PATCH_FINGERPRINTS = ("model", "generator")  # kinds whose lineage is compared with images that come later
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


class Record(BaseModel):
    """A field that a released version did not write needs a default, which says what that version did."""

    model_config = ConfigDict(frozen=True, extra="ignore")


@cache
def package_versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


class FileChecksum(Record):
    size: int
    digest: str


class Provenance(Record):
    """How a task made an artifact."""

    version: int  # of its step
    inputs: dict[str, str]  # their keys
    details: str  # a digest of the manifest's
    files: dict[str, FileChecksum]  # what it wrote at the top of its folder
    released_key: str | None = None  # its key in version 0.1, if that made it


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
        if _is_newer(manifest):
            raise InputError(f"{path}: was written by a newer wsi-ipf. Upgrade to open it.")
        if not _is_whole(manifest):
            raise InputError(f"{path / MANIFEST}: is damaged. Restore it, or make its folder again.")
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

    @property
    def kind(self) -> str:
        return self.manifest["kind"]

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.manifest["settings"]

    @property
    def run_seed(self) -> int | None:
        """Of the run whose task made it."""
        return self.settings.get("seed")

    @property
    def versions(self) -> Mapping[str, str]:
        return self.manifest["versions"]

    @property
    def provenance(self) -> Provenance | None:
        """None unless a task made it. Version 0.1 recorded none."""
        return self._read(Provenance, self.manifest["task"]) if "task" in self.manifest else None

    def settings_as(self, record: type[Typed]) -> Typed:
        """A task's artifact also records the run's seed, which is none of its own settings."""
        recorded = self.manifest["settings"]
        return self._read(record, {key: recorded[key] for key in record.model_fields if key in recorded})

    def details_as(self, record: type[Typed]) -> Typed:
        return self._read(record, self.details)

    def _read(self, record: type[Typed], content: Mapping[str, Any]) -> Typed:
        try:
            return record.model_validate(content)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"{self.path / MANIFEST}: is damaged at `{field}`. Restore it.") from error

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage.from_json(self.manifest["lineage"])


def artifact_kind(path: Path) -> str | None:
    """The kind of artifact in a folder, if there is one."""
    manifest = _parsed(path)
    return manifest.get("kind") if manifest and (_is_newer(manifest) or _is_whole(manifest)) else None


def _is_newer(manifest: Mapping[str, Any]) -> bool:
    return isinstance(version := manifest.get("wsi_ipf_format"), int) and version > FORMAT


def _is_whole(manifest: Mapping[str, Any]) -> bool:
    typed = all(isinstance(manifest.get(name), kind) for name, kind in FIELDS.items())
    return typed and Lineage().to_json().keys() <= manifest["lineage"].keys()


def has_damaged_manifest(path: Path) -> bool:
    """Whether the folder has a manifest that cannot be read. Another program's is not damaged."""
    if not (path / MANIFEST).is_file() or artifact_kind(path):
        return False
    manifest = _parsed(path)
    return not manifest or "wsi_ipf_format" in manifest


def _parsed(path: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) else None


def build_manifest(
    kind: str,
    key: str = "",
    settings: Mapping[str, Any] | None = None,
    lineage: Lineage | None = None,
    details: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    lineage = lineage or Lineage()
    return {
        "wsi_ipf_format": FORMAT,
        "kind": kind,
        "key": key,
        "settings": settings or {},
        "versions": package_versions(),
        "details": details or {},
        "lineage": (
            lineage if kind in KINDS_WITH_PATCH_FINGERPRINTS else lineage.without_patch_fingerprints()
        ).to_json(),
    }


def write_manifest(
    folder: Path,
    kind: str,
    key: str = "",
    settings: Mapping[str, Any] | None = None,
    lineage: Lineage | None = None,
    details: Mapping[str, Any] | None = None,
) -> None:
    write_json(folder / MANIFEST, build_manifest(kind, key, settings, lineage, details))
