"""Fingerprints of settings, ids, pixels and files: the first 128 bits of SHA-256, in hex."""

import hashlib
import json
from pathlib import Path

import numpy as np

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.names import canonical_name, fold_case

DIGEST_LENGTH = 32
WHOLE_FILE_BYTES = 32 * 2**20
SAMPLES, SAMPLE_BYTES = 64, 2**17


def digest(*values: object) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def case_digest(case: str) -> str:
    return digest("case", fold_case(case))


def case_digest_variants(case: str) -> frozenset[str]:
    """For lineages: `007` shares one of these with `7`."""
    return frozenset({case_digest(case), case_digest(canonical_name(case))})


def pixel_digest(pixels: Pixels) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:DIGEST_LENGTH]


def sampled_file_digest(path: Path) -> str:
    """Of a file's content, or a folder's. A large file is sampled: reading it all would take longer than tiling it."""
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.is_file())
        sizes = [file.stat().st_size for file in files]
        return digest(sizes, [sampled_file_digest(file) for file in files[:: max(1, len(files) // SAMPLES)]])
    size = path.stat().st_size
    hashed = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        if size <= WHOLE_FILE_BYTES:
            hashed.update(file.read())
        else:
            for sample in range(SAMPLES):
                file.seek((size - SAMPLE_BYTES) * sample // (SAMPLES - 1))
                hashed.update(file.read(SAMPLE_BYTES))
    return hashed.hexdigest()[:DIGEST_LENGTH]


def full_file_digest(path: Path) -> str:
    """Of every byte of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
