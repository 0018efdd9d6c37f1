"""Digests of settings, ids, pixels and files: the first 128 bits of SHA-256, in hex."""

import hashlib
import json
from pathlib import Path

import numpy as np

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.names import canonical_name, fold_case

DIGEST_LENGTH = 32
WHOLE_FILE_BYTES = 32 * 2**20  # a larger file is sampled
SAMPLE_COUNT = 64
SAMPLE_BYTES = 2**17


def digest(*values: object) -> str:
    """Return the digest of any values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def case_digest(case: str) -> str:
    """Return the digest of a case's id, whatever its letter case."""
    return digest("case", fold_case(case))


def case_digest_variants(case: str) -> frozenset[str]:
    """Return the digests under which a lineage records a case, so that `007` shares one with `7`."""
    return frozenset({case_digest(case), case_digest(canonical_name(case))})


def pixel_digest(pixels: Pixels) -> str:
    """Return the digest of an image's bytes."""
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:DIGEST_LENGTH]


def sampled_file_digest(path: Path) -> str:
    """Return a quick digest of the content of a file or folder.

    A large file is only sampled, as reading all of it would take longer than tiling it.
    """
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.is_file())
        sizes = [file.stat().st_size for file in files]
        stride = max(1, len(files) // SAMPLE_COUNT)
        return digest(sizes, [sampled_file_digest(file) for file in files[::stride]])
    size = path.stat().st_size
    hasher = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        if size <= WHOLE_FILE_BYTES:
            hasher.update(file.read())
        else:
            for sample in range(SAMPLE_COUNT):
                file.seek((size - SAMPLE_BYTES) * sample // (SAMPLE_COUNT - 1))
                hasher.update(file.read(SAMPLE_BYTES))
    return hasher.hexdigest()[:DIGEST_LENGTH]


def full_file_digest(path: Path) -> str:
    """Return the digest of every byte of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
