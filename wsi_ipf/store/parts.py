"""A part: one zarr array of patches, and a record of each."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from wsi_ipf.arrays import Pixels
from wsi_ipf.digests import pixel_digest
from wsi_ipf.errors import InputError
from wsi_ipf.files import read_json, write_json
from wsi_ipf.slides.tiler import Patch

PIXELS, RECORDS = "pixels.zarr", "part.json"
COLUMNS = ("x", "y", "size", "tissue", "focus", "digest", "blank")
CHUNK_PATCHES = 16
BLANK_RANGE = 16  # a patch with less contrast than this could come from any slide


def write_pixels(folder: Path, patches: Iterable[Patch], at_most: int, size: int) -> dict[str, list[Any]]:
    """Store patches as they come, and return their records by column."""
    chunk = max(1, min(CHUNK_PATCHES, at_most))
    array = zarr.create_array(
        folder / PIXELS,
        shape=(at_most, size, size, 3),
        chunks=(chunk, size, size, 3),
        dtype="uint8",
        compressors=None,  # tissue hardly compresses
        config={"write_empty_chunks": True},
    )
    columns: dict[str, list[Any]] = {name: [] for name in COLUMNS}
    stream, count = iter(patches), 0
    while batch := list(islice(stream, chunk)):
        array[count : count + len(batch)] = np.stack([patch.pixels for patch in batch])
        count += len(batch)
        for patch in batch:
            green = patch.pixels[::2, ::2, 1]
            record = patch._asdict() | {"blank": int(green.max() - green.min()) < BLANK_RANGE}
            for name in COLUMNS:
                columns[name].append(round(record[name], 4) if isinstance(record[name], float) else record[name])
    if count < at_most:
        array.resize((count, size, size, 3))
    return columns


def write_records(folder: Path, columns: Mapping[str, list[Any]], **facts: Any) -> None:
    write_json(folder / RECORDS, {"patches": columns, **facts}, indent=None)


def read_records(folder: Path) -> dict[str, Any]:
    return read_json(folder / RECORDS)


def read_pixels(folder: Path, indices: list[int], digests: list[str]) -> Iterator[Pixels]:
    """Patches one by one, each checked against its digest: zarr reads a lost chunk as zeros."""
    damaged = InputError(f"{folder}: its patches are missing or damaged. Delete that folder and make the store again.")
    try:
        array = zarr.open_array(folder / PIXELS, mode="r")
        first, chunk = 0, np.empty(0, np.uint8)
        for index, digest in zip(indices, digests, strict=True):
            if not first <= index < first + len(chunk):
                first = index - index % array.chunks[0]
                chunk = np.asarray(array[first : first + array.chunks[0]])
            if pixel_digest(chunk[index - first]) != digest:
                raise damaged
            yield chunk[index - first]
    except (OSError, ValueError, IndexError) as error:
        raise damaged from error
