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

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import pixel_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.threads import ThreadPool, available_cores
from wsi_ipf.pathology.cohort.sources import slide_fingerprints
from wsi_ipf.pathology.slides.base import Slide
from wsi_ipf.pathology.slides.formats import open_slide
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.pathology.slides.tiler import Patch
from wsi_ipf.workflow.near_duplicates.fingerprints import patch_fingerprint

if sys.platform != "win32":
    import fcntl

PIXELS_ARRAY, FEATURES_FILE, METADATA_FILE = "pixels.zarr", "features.npy", "part.json"
COLUMNS = ("x", "y", "size", "tissue", "focus", "digest", "blank")
CHUNK_PATCHES = 16
MAX_WRITERS = 4  # more would only hold more batches in memory
BLANK_RANGE = 16  # a patch with less contrast than this could come from any slide

OVERVIEW_IMAGE, CELLS_IMAGE = "overview.jpg", "cells.jpg"


def write_pixels(folder: Path, patches: Iterable[Patch], at_most: int, size: int) -> dict[str, list[Any]]:
    """Store patches as they come, and return their records by column."""
    array = _create_array(folder, at_most, size)
    chunk = array.chunks[0]
    stream = iter(patches)
    records: list[dict[str, Any]] = []
    while batch := list(islice(stream, chunk)):
        records += _write_patches(folder, len(records), batch, chunk)
    if len(records) < at_most:
        array.resize((len(records), size, size, 3))
    return _by_column(records)


def write_pixel_batches(folder: Path, batches: Iterable[Pixels], count: int, size: int) -> dict[str, list[Any]]:
    """Store `count` patches that come in batches, and return their records by column.

    Threads hash and write them, so the caller's thread is free to make the next batch.
    """
    chunk = _create_array(folder, count, size).chunks[0]

    def numbered() -> Iterator[tuple[int, Pixels]]:
        start = 0
        for batch in batches:
            yield start, batch
            start += len(batch)

    def write(item: tuple[int, Pixels]) -> list[dict[str, Any]]:
        start, batch = item
        return _write_patches(folder, start, [Patch(pixels, pixel_digest(pixels)) for pixels in batch], chunk)

    with ThreadPool(min(available_cores(), MAX_WRITERS)) as writers:
        return _by_column([record for records in writers.imap(write, numbered()) for record in records])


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


def _write_patches(folder: Path, start: int, patches: Sequence[Patch], chunk: int) -> list[dict[str, Any]]:
    """Write patches into their chunks, from number `start` on, and return their records.

    A chunk's file is only the pixels, filled up with zeros. Writing it through zarr would add a tenth to tiling.
    """
    length = patches[0].pixels.nbytes
    for number, members in groupby(range(start, start + len(patches)), lambda index: index // chunk):
        indices = list(members)
        path = _chunk_file(folder, number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        with path.open("r+b") as file:  # another thread may be writing the rest of the chunk
            file.truncate(chunk * length)
            file.seek(indices[0] % chunk * length)
            file.writelines(np.ascontiguousarray(patches[index - start].pixels).data for index in indices)
    return [_record(patch) for patch in patches]


def _record(patch: Patch) -> dict[str, Any]:
    green = patch.pixels[::2, ::2, 1]
    values = patch._asdict() | {"blank": int(green.max() - green.min()) < BLANK_RANGE}
    return {name: round(values[name], 4) if isinstance(values[name], float) else values[name] for name in COLUMNS}


def _by_column(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {name: [record[name] for record in records] for name in COLUMNS}


def write_part_metadata(folder: Path, columns: Mapping[str, list[Any]], **facts: Any) -> None:
    write_json(folder / METADATA_FILE, {"patches": columns, **facts}, indent=None)


def read_part_metadata(folder: Path) -> dict[str, Any]:
    """Do not change them: the last few are shared."""
    path = (folder / METADATA_FILE).absolute()
    found = path.stat() if path.exists() else None
    return _records(path, found and (found.st_ino, found.st_size, found.st_ctime_ns))


@lru_cache(4)
def _records(path: Path, version: object) -> dict[str, Any]:
    """Tiling and scoring read a part three times, which takes a second if it has thousands of outlines."""
    return read_json(path)


def read_patch(folder: Path, index: int, size: int, digest: str) -> Pixels:
    """Straight from its chunk's file: zarr would read the whole chunk, and a lost one as zeros.

    A chunk holds fewer than `CHUNK_PATCHES` only if it is the first and last.
    """
    (chunk, position), length = divmod(index, CHUNK_PATCHES), size * size * 3
    with suppress(OSError, ValueError):
        patch = np.fromfile(_chunk_file(folder, chunk), np.uint8, length, offset=position * length)
        if pixel_digest(patch) == digest:
            return patch.reshape(size, size, 3)
    raise _damaged(folder)


def read_part_features(folder: Path, digest: str | None) -> NDArray[np.float32]:
    """Return the features that a part holds in place of pixels, checked against their `digest` if one is given."""
    with suppress(OSError, ValueError, EOFError):
        features = np.load(folder / FEATURES_FILE)
        if digest is None or pixel_digest(features.view(np.uint8)) == digest:
            return features
    raise _damaged(folder)


def _damaged(folder: Path) -> InputError:
    return InputError(f"{folder}: its patches are missing or damaged. Delete that folder and make the store again.")


def overview_fingerprints(slide: Slide, overview: Pixels, downsample: float, cells: int) -> list[str | None]:
    """An image of one cell is a patch that was given a pixel size."""
    return [patch_fingerprint(overview)] if cells == 1 else slide_fingerprints(slide, overview, downsample)


# Version 0.1 recorded no fingerprints. Parts never change, so these two can keep theirs by path.


@lru_cache(maxsize=4096)
def compute_overview_fingerprints(part: Path) -> list[str | None]:
    cells = sum(read_part_metadata(part)["cells"].values())
    with open_slide(part / OVERVIEW_IMAGE) as picture:
        return overview_fingerprints(picture, read_image(picture.path)[0], 1, cells)


@lru_cache(maxsize=4096)
def compute_patch_fingerprints(part: Path, size: int) -> list[str | None]:
    digests = read_part_metadata(part)["patches"]["digest"]
    return [patch_fingerprint(read_patch(part, index, size, digest)) for index, digest in enumerate(digests)]


def hold_read_lock(parts: Path, reader: object) -> None:
    """Until `reader` is gone, or its process."""
    if (descriptor := _lock(parts, shared=True)) is not None:
        weakref.finalize(reader, os.close, descriptor)


def is_unlocked(parts: Path) -> bool:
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
