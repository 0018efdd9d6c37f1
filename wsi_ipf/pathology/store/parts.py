"""A store's immutable parts: their pixels, metadata, fingerprints and read locks."""

import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Ints, Pixels
from wsi_ipf.core.digests import pixel_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.threads import ThreadPool, available_cores
from wsi_ipf.pathology.cohort.sources import slide_fingerprints
from wsi_ipf.pathology.slides.base import Slide
from wsi_ipf.pathology.slides.formats import open_slide
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.pathology.slides.tiler import CellStatus, Patch
from wsi_ipf.workflow.near_duplicates.fingerprints import patch_fingerprint

if sys.platform != "win32":
    import fcntl

PIXELS_ARRAY = "pixels.zarr"
FEATURES_FILE = "features.npy"
METADATA_FILE = "part.json"
BORDER_FOLDER = "border"  # a part within a slide's part, of the patches that only its map shows

# Every fold reads the same files, so each is hashed only once for as long as it is unchanged.
_VERIFIED_FEATURES: set[tuple[Path, str, int]] = set()
OVERVIEW_IMAGE = "overview.jpg"
CELLS_IMAGE = "cells.jpg"

COLUMNS = ("x", "y", "size", "tissue", "focus", "digest", "blank")  # of a patch's record
CHUNK_PATCHES = 16
MAX_WRITERS = 4  # more would only hold more batches in memory
BLANK_RANGE = 16  # a patch with less contrast than this could come from any slide


def write_pixels(folder: Path, patches: Iterable[Patch], at_most: int, size: int) -> dict[str, list[Any]]:
    """Store patches as they come, and return their records by column.

    Args:
        folder: The part's folder.
        patches: The patches, each `size` px wide.
        at_most: An upper bound on their number. The array is shrunk if fewer come.
        size: Their width, in pixels.
    """
    array = _create_array(folder, at_most, size)
    chunk_length = array.chunks[0]
    stream = iter(patches)
    records: list[dict[str, Any]] = []
    while batch := list(islice(stream, chunk_length)):
        records += _write_patches(folder, len(records), batch, chunk_length)
    if len(records) < at_most:
        array.resize((len(records), size, size, 3))
    return _by_column(records)


def write_pixel_batches(folder: Path, batches: Iterable[Pixels], count: int, size: int) -> dict[str, list[Any]]:
    """Store patches that come in batches, and return their records by column.

    Threads hash and write them, so the caller's thread is free to make the next batch.

    Args:
        folder: The part's folder.
        batches: uint8 arrays, N x size x size x 3.
        count: The number of patches in all the batches.
        size: Their width, in pixels.
    """
    chunk_length = _create_array(folder, count, size).chunks[0]

    def with_start_indices() -> Iterator[tuple[int, Pixels]]:
        start = 0
        for batch in batches:
            yield start, batch
            start += len(batch)

    def write(item: tuple[int, Pixels]) -> list[dict[str, Any]]:
        start, batch = item
        return _write_patches(folder, start, [Patch(pixels, pixel_digest(pixels)) for pixels in batch], chunk_length)

    with ThreadPool(min(available_cores(), MAX_WRITERS)) as writers:
        return _by_column([record for records in writers.imap(write, with_start_indices()) for record in records])


def _create_array(folder: Path, count: int, size: int) -> "zarr.Array[Any]":
    return zarr.create_array(
        folder / PIXELS_ARRAY,
        shape=(count, size, size, 3),
        chunks=(max(1, min(CHUNK_PATCHES, count)), size, size, 3),
        dtype="uint8",
        compressors=None,  # tissue hardly compresses
    )


def _chunk_file(folder: Path, chunk: int) -> Path:
    return folder / PIXELS_ARRAY / f"c/{chunk}/0/0/0"


def _write_patches(folder: Path, start: int, patches: Sequence[Patch], chunk_length: int) -> list[dict[str, Any]]:
    """Write patches into their chunks, from index `start` on, and return their records.

    A chunk's file is only the pixels, filled up with zeros. Writing it through zarr would add a tenth to tiling.
    """
    patch_bytes = patches[0].pixels.nbytes
    for chunk, members in groupby(range(start, start + len(patches)), lambda index: index // chunk_length):
        indices = list(members)
        path = _chunk_file(folder, chunk)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        with path.open("r+b") as file:  # another thread may be writing the rest of the chunk
            file.truncate(chunk_length * patch_bytes)
            file.seek(indices[0] % chunk_length * patch_bytes)
            file.writelines(np.ascontiguousarray(patches[index - start].pixels).data for index in indices)
    return [_make_record(patch) for patch in patches]


def _make_record(patch: Patch) -> dict[str, Any]:
    """Return a patch's value for each of `COLUMNS`."""
    green = patch.pixels[::2, ::2, 1]
    values = patch._asdict() | {"blank": int(green.max() - green.min()) < BLANK_RANGE}
    return {name: round(values[name], 4) if isinstance(values[name], float) else values[name] for name in COLUMNS}


def _by_column(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {name: [record[name] for record in records] for name in COLUMNS}


def write_part_metadata(folder: Path, columns: Mapping[str, list[Any]], **metadata: Any) -> None:
    """Write part.json, with the patches' records by column and any other `metadata` of the part."""
    write_json(folder / METADATA_FILE, {"patches": columns, **metadata}, indent=None)


def count_cells(statuses: Ints) -> dict[str, int]:
    """Return the number of a slide's cells of each status, as a part's metadata records it."""
    return {status.name.lower(): int(np.count_nonzero(statuses == status)) for status in CellStatus}


def read_part_metadata(folder: Path) -> dict[str, Any]:
    """Return the content of part.json. It is cached and shared, so do not change it."""
    path = (folder / METADATA_FILE).absolute()
    version = None
    if path.exists():
        stat = path.stat()
        version = (stat.st_ino, stat.st_size, stat.st_ctime_ns)
    return _read_metadata_cached(path, version)


class _PartMetadata(dict[str, Any]):
    """A dict that can be weakly referred to."""


# A study opens its store several times over, and a million patches' records take 120 MB.
_METADATA_IN_USE: weakref.WeakValueDictionary[tuple[Path, object], _PartMetadata] = weakref.WeakValueDictionary()


@lru_cache(4)
def _read_metadata_cached(path: Path, version: object) -> dict[str, Any]:
    """Read a file once for each `version`. With thousands of outlines, every reading takes a second."""
    metadata = _METADATA_IN_USE.get((path, version))
    if metadata is None:
        metadata = _METADATA_IN_USE[path, version] = _PartMetadata(read_json(path))
    return metadata


def read_patch(folder: Path, index: int, size: int, digest: str) -> Pixels:
    """Read a patch, size x size x 3, and raise `InputError` unless it matches its `digest`.

    It comes straight from its chunk's file, as zarr would read the whole chunk, and a lost one as zeros.
    """
    chunk, position = divmod(index, CHUNK_PATCHES)  # a chunk is shorter only if it is the part's only one
    patch_bytes = size * size * 3
    with suppress(OSError, ValueError):
        patch = np.fromfile(_chunk_file(folder, chunk), np.uint8, patch_bytes, offset=position * patch_bytes)
        if pixel_digest(patch) == digest:
            return patch.reshape(size, size, 3)
    raise _damaged_error(folder)


def read_part_features(folder: Path, digest: str) -> NDArray[np.float32]:
    """Return a memory map of the features that a part holds in place of pixels, checked against their `digest`."""
    file = folder / FEATURES_FILE
    with suppress(OSError, ValueError, EOFError):
        features = np.load(file, mmap_mode="r")
        state = file, digest, file.stat().st_ctime_ns
        if state in _VERIFIED_FEATURES or pixel_digest(features.view(np.uint8)) == digest:
            _VERIFIED_FEATURES.add(state)
            return features
    raise _damaged_error(folder)


def _damaged_error(folder: Path) -> InputError:
    return InputError(f"{folder}: its patches are missing or damaged. Delete that folder and make the store again.")


def overview_fingerprints(slide: Slide, overview: Pixels, downsample: float, cells: int) -> list[str | None]:
    """Return a slide's fingerprints. An image of one cell is a patch that was given a pixel size."""
    return [patch_fingerprint(overview)] if cells == 1 else slide_fingerprints(slide, overview, downsample)


# Version 0.1 recorded no fingerprints. Parts never change, so these two can cache theirs by path.


@lru_cache(maxsize=4096)
def compute_overview_fingerprints(part: Path) -> list[str | None]:
    """Compute a slide's fingerprints from the overview in its part."""
    cells = sum(read_part_metadata(part)["cells"].values())
    with open_slide(part / OVERVIEW_IMAGE) as picture:
        overview, _ = read_image(picture.path)
        return overview_fingerprints(picture, overview, downsample=1, cells=cells)


@lru_cache(maxsize=4096)
def compute_patch_fingerprints(part: Path, size: int) -> list[str | None]:
    """Compute the fingerprint of each patch of a part from its stored pixels."""
    digests = read_part_metadata(part)["patches"]["digest"]
    return [patch_fingerprint(read_patch(part, index, size, digest)) for index, digest in enumerate(digests)]


def hold_read_lock(parts: Path, reader: object) -> None:
    """Keep a store's parts from being deleted until `reader` is gone, or its process."""
    descriptor = _lock(parts, shared=True)
    if descriptor is not None:
        weakref.finalize(reader, os.close, descriptor)


def is_unlocked(parts: Path) -> bool:
    """Return whether no process holds a read lock on a store's parts. It is False where that cannot be told."""
    descriptor = _lock(parts, shared=False)
    if descriptor is None:
        return False
    os.close(descriptor)
    return True


def _lock(folder: Path, shared: bool) -> int | None:
    """Lock the folder itself, which needs no right to write. Return the descriptor, or None on failure."""
    if sys.platform == "win32" or not folder.is_dir():
        return None
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor
