"""The fast path: TIFF tiles and strips decoded straight from the file. It takes only the layouts that are tested."""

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

PLAIN_CODECS = {
    *(COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE),
    *(COMPRESSION.ZSTD, COMPRESSION.LZMA, COMPRESSION.WEBP, COMPRESSION.PNG, COMPRESSION.JPEGXL, COMPRESSION.JPEGXR),
}
# Under these two codes Bio-Formats writes RGB, while Aperio and libvips write YCbCr.
AMBIGUOUS_JPEG_2000 = {COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.JPEG_2000_LOSSY}
JPEG_2000 = AMBIGUOUS_JPEG_2000 | {COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000}
# An Adobe marker that tells the JPEG decoder "these are RGB already"; Aperio says so only in the TIFF tags.
RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
JPEG_START = b"\xff\xd8"
BAND_ROWS = 256  # thin strips are joined, so that they can be averaged when reduced


def require_tested_layout(series: Any) -> None:
    for level in series.levels:
        if any(plane is None or plane.parent is not series.keyframe.parent for plane in level.pages):
            raise UnsupportedLayoutError("channels that lie in other files")
        _require_tested_page(level.keyframe)


def _require_tested_page(page: Any) -> None:
    """Of a page of colour samples, or of one of three grey channels."""
    colours = {PHOTOMETRIC.RGB} if page.samplesperpixel > 1 else {PHOTOMETRIC.RGB, PHOTOMETRIC.MINISBLACK}
    depths = {8} if page.compression == COMPRESSION.JPEG else {8, 16}
    if page.compression in JPEG_2000 | {COMPRESSION.JPEG}:
        colours.add(PHOTOMETRIC.YCBCR)
    elif page.compression not in PLAIN_CODECS:
        raise UnsupportedLayoutError(f"TIFF compression {getattr(page.compression, 'name', page.compression)}")
    if page.photometric not in colours or page.bitspersample not in depths:
        name = getattr(page.photometric, "name", page.photometric)
        raise UnsupportedLayoutError(f"{page.bitspersample}-bit {name} colours")
    if page.compression == COMPRESSION.APERIO_JP2000_YCBC and page.parent.is_svs:
        raise UnsupportedLayoutError("Aperio's JPEG 2000 with subsampled colours")


class TiffLevel(GridLevel):
    """One page of interleaved or planar colours, or three pages of one colour each."""

    def __init__(self, file: SharedFile, pages: list[Any], downsample: float, finer: "TiffLevel | None") -> None:
        self.file, self.page, self.finer = file, pages[0].keyframe, finer
        page = self.page
        self.chunk_rows = page.tilelength or min(page.rowsperstrip, page.imagelength)
        self.chunks_per_tile = 1 if page.is_tiled else max(1, BAND_ROWS // self.chunk_rows)
        tile = page.tilewidth or page.imagewidth, self.chunk_rows * self.chunks_per_tile
        super().__init__(page.imagewidth, page.imagelength, downsample, tile)
        chunks = self.columns * math.ceil(self.height / self.chunk_rows)
        # By plane, then by chunk.
        self.offsets = np.concatenate([each.dataoffsets for each in pages]).astype(np.int64).reshape(-1, chunks)
        self.sizes = np.concatenate([each.databytecounts for each in pages]).astype(np.int64).reshape(-1, chunks)
        if (self.offsets + self.sizes).max() > file.size:
            raise EOFError("the file ends before its pixels do")
        self.stored = np.logical_or.reduceat((self.sizes > 0).all(0), np.arange(0, chunks, self.chunks_per_tile))
        self.interleaved_jpeg = (
            page.compression == COMPRESSION.JPEG and len(self.sizes) == 1 and page.samplesperpixel == 3
        )
        self.decode_chunk = page.decode  # made on first use, which is not safe on several threads

    def tiles(self, box: Box) -> list[Tile]:
        return [
            tile
            for tile in super().tiles(box)
            if self.stored[tile.number] or (self.finer and self.finer.tiles(tile.box))
        ]

    def decode(self, tile: Tile, shrink: int) -> Pixels | None:
        if not self.stored[tile.number]:
            return None
        pixels = self._decoded_tile(tile, shrink)
        return None if self._is_hole(tile, pixels) else pixels

    def _is_hole(self, tile: Tile, pixels: Pixels) -> bool:
        """A white tile, over finer ones that take too many bytes to be white."""
        if not self.finer or pixels[0, 0, 0] < WHITE - 1 or pixels.min() < WHITE - 1:
            return False
        finer = [self.finer._stored_bytes(under) for under in self.finer.tiles(tile.box)]
        return max(finer, default=0) > 2 * self._stored_bytes(tile)

    def _stored_bytes(self, tile: Tile) -> int:
        first = tile.number * self.chunks_per_tile
        return int(self.sizes[:, first : first + self.chunks_per_tile].sum())

    def _decoded_tile(self, tile: Tile, shrink: int) -> Pixels:
        if self.interleaved_jpeg and self.page.is_tiled:
            stream = self._jpeg_stream(self._bytes(0, tile.number))
            if simplejpeg.decode_jpeg_header(stream)[:2] == (self.tile_height, self.tile_width):
                scale = min(shrink, 8)
                width, height = self.tile_width // scale, self.tile_height // scale
                return simplejpeg.decode_jpeg(stream, min_width=width, min_height=height)
        first = tile.number * self.chunks_per_tile
        chunks = range(first, min(first + self.chunks_per_tile, self.sizes.shape[1]))
        return pad_to_size(np.concatenate([self._pixels(chunk) for chunk in chunks]), self.tile_width, self.tile_height)

    def _pixels(self, chunk: int) -> Pixels:
        if not self.sizes[:, chunk].all():
            return np.full((self.chunk_rows, self.tile_width, 3), WHITE, np.uint8)
        pixels = colour.scale_to_uint8(self._samples(chunk), self._white)
        if self.holds_ycbcr:
            pixels = colour.ycbcr_to_rgb(pixels)
        if self.page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,):
            return np.asarray(cv2.add(pixels[..., :3], WHITE - pixels[..., [3, 3, 3]]))
        return composite_on_white(pixels[..., :3] if self.page.extrasamples == (EXTRASAMPLE.UNSPECIFIED,) else pixels)

    def _samples(self, chunk: int) -> RawPixels:
        planes = [self._decoded(self._bytes(plane, chunk), chunk) for plane in range(len(self.sizes))]
        return np.dstack(planes)[: self.chunk_rows, : self.tile_width]

    def _decoded(self, data: bytes, chunk: int) -> RawPixels:
        if self.page.compression in JPEG_2000:
            return imagecodecs.jpeg2k_decode(data)
        if self.interleaved_jpeg:
            return simplejpeg.decode_jpeg(self._jpeg_stream(data))
        if self.page.compression == COMPRESSION.JPEG:
            return imagecodecs.jpeg8_decode(data, tables=self.page.jpegtables)
        return self.decode_chunk(data, chunk)[0][0]

    def _bytes(self, plane: int, chunk: int) -> bytes:
        return self.file.read(int(self.offsets[plane, chunk]), int(self.sizes[plane, chunk]))

    def _jpeg_stream(self, data: bytes) -> bytes:
        return self._jpeg_head + data[2:]

    @cached_property
    def _jpeg_head(self) -> bytes:
        """What a tile says of its own colours counts for more than the TIFF tag."""
        tables = (self.page.jpegtables or b"")[2:-2]
        tagged_rgb = self.page.photometric == PHOTOMETRIC.RGB
        if tagged_rgb and not colour.is_ycbcr_jpeg(JPEG_START + tables + self._bytes(0, self.sizes[0].argmax())[2:]):
            return JPEG_START + RGB_MARKER + tables
        return JPEG_START + tables

    @cached_property
    def _white(self) -> int:
        if self.finer:
            return self.finer._white
        return WHITE if self.page.bitspersample == 8 else colour.estimate_white_level(self._some_samples())

    @cached_property
    def holds_ycbcr(self) -> bool:
        # Bio-Formats tags separate JPEG planes of red, green and blue as YCbCr.
        tagged = self.page.photometric == PHOTOMETRIC.YCBCR and not self.interleaved_jpeg
        if self.page.samplesperpixel < 3 or not (tagged or self.page.compression in AMBIGUOUS_JPEG_2000):
            return False
        if self.finer and self.finer.page.compression == self.page.compression:
            return self.finer.holds_ycbcr
        return colour.is_ycbcr_data(colour.scale_to_uint8(samples, self._white) for samples in self._some_samples())

    def _some_samples(self) -> Iterator[RawPixels]:
        """Chunks from the smallest, which is glass, to the largest, which is tissue."""
        by_size = [int(chunk) for chunk in np.argsort(self.sizes.min(0), kind="stable") if self.sizes[:, chunk].all()]
        for chunk in colour.sample_evenly(by_size):
            row, column = divmod(chunk, self.columns)
            yield self._samples(chunk)[: self.height - row * self.chunk_rows, : self.width - column * self.tile_width]
