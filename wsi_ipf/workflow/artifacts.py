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

RecordType = TypeVar("RecordType", bound=BaseModel)

MANIFEST_FORMAT = 1
MANIFEST = "manifest.json"
MANIFEST_FIELD_TYPES = {
    "wsi_ipf_format": int,
    "kind": str,
    "key": str,
    "settings": dict,
    "versions": dict,
    "details": dict,
    "lineage": dict,
}
KINDS_WITH_PATCH_FINGERPRINTS = ("model", "generator")  # kinds whose lineage is compared with images that come later
RECORDED_PACKAGES = (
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
    """The base of typed views of a manifest's settings and details.

    A field that a released version did not write needs a default, which says what that version did.
    """

    model_config = ConfigDict(frozen=True, extra="ignore")


class FileChecksum(Record):
    """The size in bytes and the full digest of one of an artifact's files."""

    size: int
    digest: str


class Provenance(Record):
    """The record of how a task made an artifact."""

    version: int  # of its step
    inputs: dict[str, str]  # the key of each input, by its name
    details: str  # a digest of the manifest's details
    files: dict[str, FileChecksum]  # what it wrote at the top of its folder
    released_key: str | None = None  # its key in version 0.1, if that made it


@dataclass(frozen=True)
class Artifact:
    """A finished folder with a manifest, such as a model or a generator.

    Attributes:
        path: The folder, which commands take wherever they ask for a model or a generator.
        manifest: The content of its manifest.json.

    Example:
        >>> model = wsi_ipf.train("store", "model")
        >>> wsi_ipf.predict(model.path, ["new.svs"], "scored")
    """

    path: Path
    manifest: Mapping[str, Any]

    @classmethod
    def open(cls, path: Path | str, kind: str | None = None) -> "Artifact":
        """Read the manifest of a finished folder.

        Args:
            path: The artifact's folder.
            kind: The kind that it must be, such as "model". None accepts any.

        Returns:
            The artifact. Its files are not checked.

        Raises:
            InputError: If the folder is missing, unfinished, of another kind, or not written by this or an earlier
                wsi-ipf, or if its manifest is damaged.
        """
        path = Path(path)
        if not (path / MANIFEST).is_file():
            state = f"is not a finished {kind or 'result'}" if path.exists() else "does not exist"
            if kind == "store":
                raise InputError(f"{path}: {state}. Check the path; `wsi-ipf tile` makes one.")
            raise InputError(f"{path}: {state}. Check the path, or run the command that makes it again.")
        manifest = read_json(path / MANIFEST)
        if not isinstance(manifest, dict) or "wsi_ipf_format" not in manifest:
            raise InputError(f"{path}: was not written by wsi-ipf. Check the path.")
        if _is_newer(manifest):
            raise InputError(f"{path}: was written by a newer wsi-ipf. Upgrade to open it.")
        if not _is_complete(manifest):
            raise InputError(f"{path / MANIFEST}: is damaged. Restore it, or make its folder again.")
        if kind and manifest["kind"] != kind:
            is_study_for_model = manifest["kind"].endswith("study") and kind.endswith("model")
            hint = f"Its model is {path / 'model'}." if is_study_for_model else "Check the path."
            raise InputError(f"{path}: is a folder of the kind '{manifest['kind']}', not '{kind}'. {hint}")
        return cls(path, manifest)

    def __repr__(self) -> str:
        # The stubs that are sent to Dask workers have only a key.
        kind = self.manifest.get("kind")
        return f"Artifact({str(self.path)!r}, kind={kind!r}, key={self.key!r})"

    @property
    def key(self) -> str:
        """The digest of all that determined the artifact: its step, settings, seed and inputs."""
        return self.manifest["key"]

    @property
    def details(self) -> Mapping[str, Any]:
        """What the task recorded about its result, which depends on the kind."""
        return self.manifest["details"]

    @property
    def kind(self) -> str:
        """The kind of artifact, such as "store", "generator" or "model"."""
        return self.manifest["kind"]

    @property
    def settings(self) -> Mapping[str, Any]:
        """The settings with which the artifact was made."""
        return self.manifest["settings"]

    @property
    def run_seed(self) -> int | None:
        """The seed of the run whose task made the artifact, or None if none was recorded."""
        return self.settings.get("seed")

    @property
    def versions(self) -> Mapping[str, str]:
        """The versions of Python and of the main packages that made the artifact."""
        return self.manifest["versions"]

    @property
    def provenance(self) -> Provenance | None:
        """The record of the task that made the artifact, or None if no task did or version 0.1 wrote it."""
        return self._validate(Provenance, self.manifest["task"]) if "task" in self.manifest else None

    def settings_as(self, record: type[RecordType]) -> RecordType:
        """Return the settings as a typed record.

        Args:
            record: The pydantic model to fill. Values for which it has no field, such as the run's seed, are left out.

        Raises:
            InputError: If the manifest does not fit the model.
        """
        recorded = self.manifest["settings"]
        return self._validate(record, {key: recorded[key] for key in record.model_fields if key in recorded})

    def details_as(self, record: type[RecordType]) -> RecordType:
        """Return the details as a typed record.

        Args:
            record: The pydantic model to fill.

        Raises:
            InputError: If the manifest does not fit the model.
        """
        return self._validate(record, self.details)

    def _validate(self, record: type[RecordType], content: Mapping[str, Any]) -> RecordType:
        try:
            return record.model_validate(content)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"{self.path / MANIFEST}: is damaged at `{field}`. Restore it.") from error

    @cached_property
    def lineage(self) -> Lineage:
        """The cases and images that shaped the artifact."""
        return Lineage.from_json(self.manifest["lineage"])


def artifact_kind(path: Path) -> str | None:
    """Return the kind of the artifact in a folder, or None if it has no usable manifest."""
    manifest = _parse_manifest(path)
    if manifest and (_is_newer(manifest) or _is_complete(manifest)):
        return manifest.get("kind")
    return None


def has_damaged_manifest(path: Path) -> bool:
    """Return whether the folder has a manifest that cannot be read. Another program's is not damaged."""
    if not (path / MANIFEST).is_file() or artifact_kind(path):
        return False
    manifest = _parse_manifest(path)
    return not manifest or "wsi_ipf_format" in manifest


def build_manifest(
    kind: str,
    key: str = "",
    settings: Mapping[str, Any] | None = None,
    lineage: Lineage | None = None,
    details: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the content of a manifest.

    Args:
        kind: The kind of artifact.
        key: The digest of all that determined it. It is empty while a folder holds no finished result.
        settings: The settings with which it was made, as JSON.
        lineage: The cases that shaped it. Only models and generators keep the fingerprints of patches.
        details: Whatever else its kind records, as JSON.
    """
    lineage = lineage or Lineage()
    if kind not in KINDS_WITH_PATCH_FINGERPRINTS:
        lineage = lineage.without_patch_fingerprints()
    return {
        "wsi_ipf_format": MANIFEST_FORMAT,
        "kind": kind,
        "key": key,
        "settings": settings or {},
        "versions": package_versions(),
        "details": details or {},
        "lineage": lineage.to_json(),
    }


def write_manifest(
    folder: Path,
    kind: str,
    key: str = "",
    settings: Mapping[str, Any] | None = None,
    lineage: Lineage | None = None,
    details: Mapping[str, Any] | None = None,
) -> None:
    """Write a folder's manifest atomically. The other arguments are those of `build_manifest`."""
    write_json(folder / MANIFEST, build_manifest(kind, key, settings, lineage, details))


@cache
def package_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed packages that can affect results."""
    versions = {"python": platform.python_version()}
    for package in RECORDED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _parse_manifest(path: Path) -> dict[str, Any] | None:
    """Return the content of a folder's manifest, or None if there is no JSON object to read."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return manifest if isinstance(manifest, dict) else None


def _is_newer(manifest: Mapping[str, Any]) -> bool:
    """Return whether a later version of this program wrote the manifest."""
    version = manifest.get("wsi_ipf_format")
    return isinstance(version, int) and version > MANIFEST_FORMAT


def _is_complete(manifest: Mapping[str, Any]) -> bool:
    """Return whether the manifest has every field, each of the right type."""
    has_all_fields = all(isinstance(manifest.get(name), kind) for name, kind in MANIFEST_FIELD_TYPES.items())
    return has_all_fields and Lineage().to_json().keys() <= manifest["lineage"].keys()
