"""A slide cut into the viewer's tiles."""

import math
import threading
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.errors import SlideError
from wsi_ipf.pathology.overlay.index import SlideFinder
from wsi_ipf.pathology.overlay.scores import TILE_PX
from wsi_ipf.pathology.slides.base import WHITE, Box, Slide
from wsi_ipf.pathology.slides.canvas import SlideCanvas, resample_window, resize_pixels

MAX_CACHED_LEVELS = 4  # of each open slide
LEVEL_CACHE_BYTES = 64 * 2**20
JPEG_QUALITY = 90


class TilePyramid:
    """A slide cut into the viewer's tiles. At reduction r, a tile's pixel spans 2 ** r of the slide's.

    If the slide's file is not found, its stored overview stands in, and `problem` says so.

    Args:
        folder: The folder of results.
        fields: The slide's fields in the viewer's index.
        finder: The search for the slide's file.

    Raises:
        SlideError: If there is neither the slide nor its overview.
    """

    def __init__(self, folder: Path, fields: Mapping[str, Any], finder: SlideFinder) -> None:
        self.width = fields["width"]
        self.height = fields["height"]
        # At this reduction, one tile holds the whole slide.
        self.reductions = max(0, math.ceil(math.log2(max(self.width, self.height) / TILE_PX)))
        # The stored overview spares a slide without a pyramid from being read whole.
        overview_path = folder / fields["file"]["overview"]
        self.overview = np.asarray(Image.open(overview_path)) if overview_path.is_file() else None
        self.overview_downsample = fields["overview_downsample"]
        self._lock = threading.Lock()
        self.slide: Slide | None = None
        self.problem: str | None = None
        try:
            slide, self._covered = finder.open(fields["file"], (self.width, self.height))
            self.slide = slide
            # The cache does not refer to self, so its memory is freed as soon as another slide is chosen.
            self._canvas = lru_cache(MAX_CACHED_LEVELS)(lambda scale: SlideCanvas(slide, scale, LEVEL_CACHE_BYTES))
        except SlideError as error:
            if self.overview is None:
                raise
            self.problem = f"Only a coarse overview is shown. {error}"

    @property
    def finest(self) -> int:
        """The least reduction that has any detail of its own."""
        if self.slide:
            return 0
        overview_reduction = max(0, math.floor(math.log2(self.overview_downsample)))
        return min(self.reductions, overview_reduction)

    def encode_tile(self, reduction: int, column: int, row: int) -> bytes | None:
        """Return a tile as a JPEG file, or None if it lies beyond the slide.

        Raises:
            SlideError: If the tile needs the slide's file, and that is missing or cannot be read.
        """
        if reduction < self.finest:
            raise SlideError(str(self.problem))
        if reduction > self.reductions:
            return None
        scale = 1 << reduction
        span = TILE_PX * scale
        box = Box(column * span, row * span, span, span)
        if box.x >= self.width or box.y >= self.height:
            return None
        if self.overview is not None and (scale >= self.overview_downsample or not self.slide):
            pixels = self._read_from_overview(self.overview, box, scale)
        else:
            pixels = self._read_from_slide(box, scale)
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY)

    def _read_from_slide(self, box: Box, scale: int) -> Pixels:
        with self._lock:
            canvas = self._canvas(scale)
        x, y, side = np.divide((box.x + self._covered.x, box.y + self._covered.y, box.width), canvas.downsample)
        block = canvas.read_region(int(x), int(y), math.ceil(x % 1 + side), math.ceil(y % 1 + side))
        pixels = resample_window(block, Box(x % 1, y % 1, side, side), TILE_PX, TILE_PX)
        # A file's last tiles may be padded with black.
        pixels[math.ceil((self.height - box.y) / scale) :] = WHITE
        pixels[:, math.ceil((self.width - box.x) / scale) :] = WHITE
        return pixels

    def _read_from_overview(self, overview: Pixels, box: Box, scale: int) -> Pixels:
        height, width = (max(1, round(side * self.overview_downsample / scale)) for side in overview.shape[:2])
        top = int(box.y) // scale
        left = int(box.x) // scale
        crop = resize_pixels(overview, width, height)[top : top + TILE_PX, left : left + TILE_PX]
        pixels = np.full((TILE_PX, TILE_PX, 3), WHITE, np.uint8)
        pixels[: crop.shape[0], : crop.shape[1]] = crop
        return pixels
