"""The fast path for TIFF, which decodes tiles and strips straight from the file, in the layouts that are tested."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import cv2
import imagecodecs
import numpy as np
import simplejpeg
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.pathology.slides import colour
from wsi_ipf.pathology.slides.base import (
    WHITE,
    Box,
    GridLevel,
    SharedFile,
    Tile,
    UnsupportedLayoutError,
    composite_on_white,
    pad_to_size,
)
from wsi_ipf.pathology.slides.colour import RawPixels

# The compressions that are left to tifffile's own decoder.
PLAIN_CODECS = {
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.PACKBITS,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.ZSTD,
    COMPRESSION.LZMA,
    COMPRESSION.WEBP,
    COMPRESSION.PNG,
    COMPRESSION.JPEGXL,
    COMPRESSION.JPEGXR,
}
# Under these two codes Bio-Formats writes RGB, while Aperio and libvips write YCbCr.
AMBIGUOUS_JPEG_2000 = {COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.JPEG_2000_LOSSY}
JPEG_2000 = AMBIGUOUS_JPEG_2000 | {COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000}

JPEG_START = b"\xff\xd8"
# An Adobe marker that tells the JPEG decoder "these are RGB already"; Aperio says so only in the TIFF tags.
JPEG_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
JOINED_STRIP_ROWS = 256  # thin strips are joined into one tile, so that they can be averaged when reduced


class TiffLevel(GridLevel):
    """A level of a TIFF pyramid.

    A chunk is what the file compresses as one: a TIFF tile or a strip. A tile here is one TIFF tile, or several strips.

    Args:
        file: The TIFF file.
        pages: One tifffile page of interleaved or planar colours, or three pages of one colour each.
        downsample: The number of level-0 pixels across one of the level's own.
        finer: The next finer level, which fills in the tiles that this one lacks. None for level 0.
    """

    def __init__(self, file: SharedFile, pages: list[Any], downsample: float, finer: "TiffLevel | None") -> None:
        page = pages[0].keyframe
        self.file = file
        self.page = page
        self.finer = finer
        self.chunk_rows = page.tilelength or min(page.rowsperstrip, page.imagelength)
        self.chunks_per_tile = 1 if page.is_tiled else max(1, JOINED_STRIP_ROWS // self.chunk_rows)
        tile_size = page.tilewidth or page.imagewidth, self.chunk_rows * self.chunks_per_tile
        super().__init__(page.imagewidth, page.imagelength, downsample, tile_size)

        chunk_count = self.columns * math.ceil(self.height / self.chunk_rows)
        offsets = np.concatenate([plane.dataoffsets for plane in pages])
        byte_counts = np.concatenate([plane.databytecounts for plane in pages])
        self.offsets = offsets.astype(np.int64).reshape(-1, chunk_count)  # planes x chunks
        self.byte_counts = byte_counts.astype(np.int64).reshape(-1, chunk_count)
        if (self.offsets + self.byte_counts).max() > file.size:
            raise EOFError("the file ends before its pixels do")
        is_chunk_stored = (self.byte_counts > 0).all(0)
        self.is_tile_stored = np.logical_or.reduceat(is_chunk_stored, np.arange(0, chunk_count, self.chunks_per_tile))
        self.plane_count = len(self.byte_counts)
        self.is_interleaved_jpeg = (
            page.compression == COMPRESSION.JPEG and self.plane_count == 1 and page.samplesperpixel == 3
        )
        self.tifffile_decode = page.decode  # tifffile makes this on first use, which is not safe on several threads

    def tiles(self, box: Box) -> list[Tile]:
        """Return the tiles that touch a box, leaving out those that neither this level nor a finer one stores."""
        return [
            tile
            for tile in super().tiles(box)
            if self.is_tile_stored[tile.number] or (self.finer and self.finer.tiles(tile.box))
        ]

    def decode(self, tile: Tile, shrink: int) -> Pixels | None:
        if not self.is_tile_stored[tile.number]:
            return None
        pixels = self._decode_tile(tile, shrink)
        return None if self._is_hole(tile, pixels) else pixels

    @cached_property
    def holds_ycbcr(self) -> bool:
        """Whether the decoded samples are YCbCr, and must still be converted to RGB."""
        # The tag alone is not enough: Bio-Formats tags separate JPEG planes of red, green and blue as YCbCr.
        is_tagged_ycbcr = self.page.photometric == PHOTOMETRIC.YCBCR and not self.is_interleaved_jpeg
        if self.page.samplesperpixel < 3 or not (is_tagged_ycbcr or self.page.compression in AMBIGUOUS_JPEG_2000):
            return False
        if self.finer and self.finer.page.compression == self.page.compression:
            return self.finer.holds_ycbcr
        chunks = (colour.scale_to_uint8(samples, self._white_level) for samples in self._sample_chunks())
        return colour.is_ycbcr_data(chunks)

    def _decode_tile(self, tile: Tile, shrink: int) -> Pixels:
        """Return a stored tile as RGB. A whole JPEG tile is decoded at a reduced scale, down to an eighth."""
        if self.is_interleaved_jpeg and self.page.is_tiled:
            stream = self._complete_jpeg(self._read_chunk(0, tile.number))
            if simplejpeg.decode_jpeg_header(stream)[:2] == (self.tile_height, self.tile_width):
                scale = min(shrink, 8)
                return simplejpeg.decode_jpeg(
                    stream, min_width=self.tile_width // scale, min_height=self.tile_height // scale
                )
        first_chunk = tile.number * self.chunks_per_tile
        chunks = range(first_chunk, min(first_chunk + self.chunks_per_tile, self.byte_counts.shape[1]))
        pixels = np.concatenate([self._decode_rgb(chunk) for chunk in chunks])
        return pad_to_size(pixels, self.tile_width, self.tile_height)

    def _is_hole(self, tile: Tile, pixels: Pixels) -> bool:
        """Return whether a tile is white, though the finer tiles under it take too many bytes to be white."""
        if not self.finer or pixels[0, 0, 0] < WHITE - 1 or pixels.min() < WHITE - 1:
            return False
        finer_bytes = [self.finer._count_bytes(finer_tile) for finer_tile in self.finer.tiles(tile.box)]
        return max(finer_bytes, default=0) > 2 * self._count_bytes(tile)

    def _count_bytes(self, tile: Tile) -> int:
        first_chunk = tile.number * self.chunks_per_tile
        return int(self.byte_counts[:, first_chunk : first_chunk + self.chunks_per_tile].sum())

    def _decode_rgb(self, chunk: int) -> Pixels:
        """Return a chunk as 8-bit RGB, which is white if the file does not store it."""
        if not self.byte_counts[:, chunk].all():
            return np.full((self.chunk_rows, self.tile_width, 3), WHITE, np.uint8)
        pixels = colour.scale_to_uint8(self._decode_samples(chunk), self._white_level)
        if self.holds_ycbcr:
            pixels = colour.ycbcr_to_rgb(pixels)
        if self.page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):  # the colours are premultiplied
            return np.asarray(cv2.add(pixels[..., :3], WHITE - pixels[..., [3, 3, 3]]))
        if self.page.extrasamples == (EXTRASAMPLE.UNSPECIFIED,):  # the fourth sample is not alpha
            pixels = pixels[..., :3]
        return composite_on_white(pixels)

    def _decode_samples(self, chunk: int) -> RawPixels:
        """Return a chunk's samples from all planes, in the file's own depth and colour space."""
        planes = [self._decompress(self._read_chunk(plane, chunk), chunk) for plane in range(self.plane_count)]
        return np.dstack(planes)[: self.chunk_rows, : self.tile_width]

    def _decompress(self, data: bytes, chunk: int) -> RawPixels:
        if self.page.compression in JPEG_2000:
            return imagecodecs.jpeg2k_decode(data)
        if self.is_interleaved_jpeg:
            return simplejpeg.decode_jpeg(self._complete_jpeg(data))
        if self.page.compression == COMPRESSION.JPEG:
            return imagecodecs.jpeg8_decode(data, tables=self.page.jpegtables)
        return self.tifffile_decode(data, chunk)[0][0]

    def _read_chunk(self, plane: int, chunk: int) -> bytes:
        return self.file.read(int(self.offsets[plane, chunk]), int(self.byte_counts[plane, chunk]))

    def _complete_jpeg(self, data: bytes) -> bytes:
        """Return a chunk as a JPEG stream that stands alone."""
        return self._jpeg_header + data[2:]

    @cached_property
    def _jpeg_header(self) -> bytes:
        """The start of every chunk's JPEG stream: the page's shared tables, and a marker if the samples are RGB."""
        tables = (self.page.jpegtables or b"")[2:-2]
        if self.page.photometric == PHOTOMETRIC.RGB:
            # What a chunk says of its own colours counts for more than the TIFF tag.
            largest_chunk = self._read_chunk(0, self.byte_counts[0].argmax())
            if not colour.is_ycbcr_jpeg(JPEG_START + tables + largest_chunk[2:]):
                return JPEG_START + JPEG_RGB_MARKER + tables
        return JPEG_START + tables

    @cached_property
    def _white_level(self) -> int:
        """The sample value of white, which level 0 settles for all levels."""
        if self.finer:
            return self.finer._white_level
        return WHITE if self.page.bitspersample == 8 else colour.estimate_white_level(self._sample_chunks())

    def _sample_chunks(self) -> Iterator[RawPixels]:
        """Yield a few chunks without their padding, from the smallest, which is glass, to the largest, of tissue."""
        by_size = np.argsort(self.byte_counts.min(0), kind="stable")
        stored_chunks = [int(chunk) for chunk in by_size if self.byte_counts[:, chunk].all()]
        for chunk in colour.sample_evenly(stored_chunks):
            row, column = divmod(chunk, self.columns)
            samples = self._decode_samples(chunk)
            yield samples[: self.height - row * self.chunk_rows, : self.width - column * self.tile_width]


def require_tested_layout(series: Any) -> None:
    """Raise UnsupportedLayoutError unless `TiffLevel` is known to read every level of a tifffile series correctly."""
    for level in series.levels:
        if any(plane is None or plane.parent is not series.keyframe.parent for plane in level.pages):
            raise UnsupportedLayoutError("channels that lie in other files")
        _require_tested_page(level.keyframe)


def _require_tested_page(page: Any) -> None:
    """Check the compression, colour space and depth of a page of colour samples, or of one of three grey channels."""
    photometrics = {PHOTOMETRIC.RGB} if page.samplesperpixel > 1 else {PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK}
    bit_depths = {8} if page.compression == COMPRESSION.JPEG else {8, 16}
    if page.compression in JPEG_2000 | {COMPRESSION.JPEG}:
        photometrics.add(PHOTOMETRIC.YCBCR)
    elif page.compression not in PLAIN_CODECS:
        raise UnsupportedLayoutError(f"TIFF compression {getattr(page.compression, 'name', page.compression)}")
    if page.photometric not in photometrics or page.bitspersample not in bit_depths:
        name = getattr(page.photometric, "name", page.photometric)
        raise UnsupportedLayoutError(f"{page.bitspersample}-bit {name} colours")
    if page.compression == COMPRESSION.APERIO_JP2000_YCBC and page.parent.is_svs:
        raise UnsupportedLayoutError("Aperio's JPEG 2000 with subsampled colours")
