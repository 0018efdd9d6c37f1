"""A slide at one resolution: the coarsest level that is fine enough, decoded small, each tile once."""

import math
import threading
from collections import OrderedDict
from concurrent.futures import Executor
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from wsi_ipf.core.arrays import Mask, Pixels
from wsi_ipf.pathology.slides.base import WHITE, Box, Slide, Tile, translate_read_errors

CACHE_BYTES = 256 * 2**20
BLOCK_PX = 1024
LEVEL_TOLERANCE = 1.01  # a level this much coarser than wanted still serves


class DecodedTile(NamedTuple):
    """A tile on the canvas's pixel lattice."""

    left: int
    top: int
    pixels: Pixels
    scanned: Mask | None


def resize_pixels(pixels: Pixels, width: int, height: int) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    method = cv2.INTER_AREA if width * height < pixels.shape[0] * pixels.shape[1] else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=method))


def resample_window(pixels: Pixels, window: Box, width: int, height: int) -> Pixels:
    """A window that may begin and end between pixels, reduced by less than two."""
    across, down = window.width / width, window.height / height
    matrix = np.array([[across, 0, window.x + (across - 1) / 2], [0, down, window.y + (down - 1) / 2]])
    # Near a reduction of two, the linear kernel is the area average; near one, it would blur.
    flags = (cv2.INTER_LINEAR if across > 1.4 else cv2.INTER_CUBIC) | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(pixels, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE))


class SlideCanvas:
    """Safe to read from several threads. Unscanned areas are white."""

    def __init__(self, slide: Slide, downsample: float, cache_bytes: int | None = None) -> None:
        self.slide, self.cache_bytes = slide, cache_bytes or CACHE_BYTES
        wanted = max(1.0, downsample * LEVEL_TOLERANCE)
        self.level = max((x for x in slide.levels if x.downsample <= wanted), key=lambda x: x.downsample)
        self.shrink: int = 2 ** math.floor(math.log2(wanted / self.level.downsample))
        self.downsample = self.level.downsample * self.shrink
        self._cache: OrderedDict[int, DecodedTile] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()
        self._decoding: dict[int, threading.Lock] = {}

    def read(self, left: int, top: int, width: int, height: int) -> Pixels:
        """A window, in the canvas's own pixels."""
        window = np.full((height, width, 3), WHITE, np.uint8)
        tiles = self.level.tiles(Box(*(value * self.downsample for value in (left, top, width, height))))
        # Leave for last the tiles that another thread is decoding.
        ready = [self._tile(tile, wait=False) for tile in tiles]
        for tile, found in zip(tiles, ready, strict=True):
            placed = found or self._tile(tile, wait=True)
            assert placed
            x, y = placed.left - left, placed.top - top
            rows, columns = placed.pixels.shape[:2]
            if x >= width or y >= height or x + columns <= 0 or y + rows <= 0:
                continue
            part = np.s_[max(0, -y) : height - y, max(0, -x) : width - x]
            target = window[max(0, y) : y + rows, max(0, x) : x + columns]
            if placed.scanned is None:
                target[:] = placed.pixels[part]
            else:
                target[:] = cv2.copyTo(placed.pixels[part], placed.scanned[part].view(np.uint8), target.copy())
        return window

    def overview(self, downsample: float, pool: Executor) -> tuple[Pixels, float]:
        """The whole slide, reduced by a whole factor to about `downsample`, and its exact downsample."""
        factor = max(1, round(downsample / self.downsample))
        exact = factor * self.downsample
        width, height = (max(1, int(side / exact)) for side in (self.slide.width, self.slide.height))
        picture = np.empty((height, width, 3), np.uint8)
        step = max(1, BLOCK_PX // factor)

        def paint(corner: tuple[int, int]) -> None:
            x, y = corner
            columns, rows = min(step, width - x), min(step, height - y)
            block = self.read(x * factor, y * factor, columns * factor, rows * factor)
            picture[y : y + rows, x : x + columns] = resize_pixels(block, columns, rows)

        list(pool.map(paint, [(x, y) for y in range(0, height, step) for x in range(0, width, step)]))
        return picture, exact

    def _tile(self, tile: Tile, wait: bool) -> DecodedTile | None:
        with self._lock:
            if placed := self._cache.get(tile.number):
                self._cache.move_to_end(tile.number)
                return placed
            decoding = self._decoding.setdefault(tile.number, threading.Lock())
        if not decoding.acquire(wait):
            return None
        try:
            placed = self._cache.get(tile.number) or self._place(tile)
            with self._lock:
                self._decoding.pop(tile.number, None)
                if tile.number not in self._cache:
                    self._cache[tile.number] = placed
                    self._cached_bytes += placed.pixels.nbytes
                while self._cached_bytes > self.cache_bytes and len(self._cache) > 1:
                    self._cached_bytes -= self._cache.popitem(last=False)[1].pixels.nbytes
            return placed
        finally:
            decoding.release()

    def _from_finer_levels(self, box: Box) -> Pixels:
        levels = [level for level in self.slide.levels if level.downsample < self.level.downsample]
        finer = SlideCanvas(replace(self.slide, levels=levels), self.downsample)
        return finer.read(*(round(value / finer.downsample) for value in box))

    def _place(self, tile: Tile) -> DecodedTile:
        with translate_read_errors(self.slide.path):
            pixels = self.level.decode(tile, self.shrink)
        if pixels is None:
            pixels = self._from_finer_levels(tile.box)
        scale = self.downsample
        x, y, width, height = tile.box.x / scale, tile.box.y / scale, tile.box.width / scale, tile.box.height / scale
        left, top = round(x), round(y)
        columns, rows = max(1, round(x + width) - left), max(1, round(y + height) - top)
        pixels = resize_pixels(pixels, max(1, round(width)), max(1, round(height)))
        if (x, y, width, height) != (left, top, columns, rows):
            across, down = pixels.shape[1] / width, pixels.shape[0] / height
            window = Box((left - x) * across, (top - y) * down, columns * across, rows * down)
            pixels = resample_window(pixels, window, columns, rows)
        if (boxes := self.level.scanned(tile)) is None:
            return DecodedTile(left, top, pixels, None)
        scanned = np.zeros((rows, columns), bool)
        for box in boxes:
            x0, x1 = (max(0, round(edge / scale) - left) for edge in (box.x, box.x + box.width))
            y0, y1 = (max(0, round(edge / scale) - top) for edge in (box.y, box.y + box.height))
            scanned[y0:y1, x0:x1] = True
        return DecodedTile(left, top, pixels, None if scanned.all() else scanned)
