"""The sub-blocks of a CZI file: where they are, and their pixels.

Read here, and not through pylibCZIrw, so that each is decoded once and on any thread.
"""

import struct
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from wsi_ipf.pathology.slides.base import Box, SharedFile
from wsi_ipf.pathology.slides.refusals import UnsupportedError

SEGMENT_HEADER = 32
ENTRY = struct.Struct("<2siqii6xi")
DIMENSION = struct.Struct("<4sii4xi")
BGR_TYPES = {3: "<u1", 4: "<u2"}
UNCOMPRESSED, JPEG, JPEG_XR, ZSTD, ZSTD_WITH_HEADER = 0, 1, 4, 5, 6
SIGNATURES = {JPEG: b"\xff\xd8\xff", JPEG_XR: b"II\xbc"}


class SubBlock(NamedTuple):
    offset: int
    entry_size: int
    pixel_type: int
    compression: int
    box: Box  # in stage coordinates
    stored: tuple[int, int]
    scene: int
    order: int  # later ones are painted over earlier ones


def read_directory(file: SharedFile) -> list[SubBlock]:
    (position,) = struct.unpack("<q", file.read(SEGMENT_HEADER + 52, 8))
    size, count = struct.unpack("<16xq8xi", file.read(position, SEGMENT_HEADER + 4))
    data = file.read(position + SEGMENT_HEADER, size)
    blocks, cursor = [], 128
    for _ in range(count):
        schema, pixel_type, offset, part, compression, dimension_count = ENTRY.unpack_from(data, cursor)
        if schema != b"DV" or dimension_count < 2:
            raise ValueError("its directory is damaged")
        if part:
            raise UnsupportedError("a CZI that is split over several files")
        entry_size = ENTRY.size + dimension_count * DIMENSION.size
        fields = DIMENSION.iter_unpack(data[cursor + ENTRY.size : cursor + entry_size])
        dimensions = {name[:1]: values for name, *values in fields}
        (x, width, columns), (y, height, rows) = dimensions[b"X"], dimensions[b"Y"]
        scene, order = (dimensions.get(name, [0])[0] for name in (b"S", b"M"))
        stored = (columns or width, rows or height)
        blocks.append(
            SubBlock(offset, entry_size, pixel_type, compression, Box(x, y, width, height), stored, scene, order)
        )
        cursor += entry_size
    return blocks


def decode(file: SharedFile, block: SubBlock) -> NDArray[Any]:
    """RGB pixels, of 8 or 16 bits."""
    kind, metadata_size, size = struct.unpack("<16s16xi4xq", file.read(block.offset, SEGMENT_HEADER + 16))
    if kind.rstrip(b"\0") != b"ZISRAWSUBBLOCK":
        raise ValueError("a sub-block is missing")
    data = file.read(block.offset + SEGMENT_HEADER + max(256, 16 + block.entry_size) + metadata_size, size)
    columns, rows = block.stored
    sample_type = np.dtype(BGR_TYPES[block.pixel_type])
    if block.compression in SIGNATURES:
        # ZEN now and then stores a block raw, and still flags it as compressed.
        if size != rows * columns * 3 * sample_type.itemsize or data.startswith(SIGNATURES[block.compression]):
            return imagecodecs.jpegxr_decode(data) if block.compression == JPEG_XR else imagecodecs.jpeg8_decode(data)
    elif block.compression == ZSTD:
        data = bytes(imagecodecs.zstd_decode(data))
    elif block.compression == ZSTD_WITH_HEADER:
        low_bytes_first = data[0] == 3 and data[2] & 1
        data = bytes(imagecodecs.zstd_decode(data[data[0] :]))
        if low_bytes_first:
            data = np.frombuffer(data, np.uint8).reshape(2, -1).T.tobytes()
    elif block.compression != UNCOMPRESSED:
        raise UnsupportedError(f"CZI compression {block.compression}")
    bgr = np.frombuffer(data, sample_type, rows * columns * 3).reshape(rows, columns, 3)
    return np.ascontiguousarray(bgr[..., ::-1])
