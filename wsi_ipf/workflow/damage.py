"""Finding what is damaged in a task's artifact."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from wsi_ipf.core.digests import digest, whole_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact

ALWAYS_DIGESTED_BYTES = 2**20  # a larger file is judged by its size, unless every byte is asked for


def damaged_file(folder: Path, every_byte: bool = False) -> Path | None:
    try:
        artifact = Artifact.open(folder)
        provenance = artifact.provenance
    except InputError:
        return folder / MANIFEST
    if provenance and provenance.details != digest(artifact.details):
        return folder / MANIFEST
    if not provenance:  # version 0.1 recorded no digests
        return next((file for file in sorted(folder.iterdir()) if not _opens(file)), None)
    for name, recorded in provenance.files.items():
        file = folder / name
        if not file.is_file() or file.stat().st_size != recorded.size:
            return file
        if (every_byte or recorded.size <= ALWAYS_DIGESTED_BYTES) and whole_digest(file) != recorded.digest:
            return file
    return None


def _opens(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            read_json(file)
        elif file.suffix == ".safetensors":
            safe_open(file, "numpy")
    except (InputError, SafetensorError, OSError):
        return False
    return True
