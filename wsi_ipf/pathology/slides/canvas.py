"""Read regions of a slide at one resolution, through a cache that decodes each tile once."""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from wsi_ipf.core.arrays import Mask, Pixels
from wsi_ipf.pathology.slides.base import WHITE, Box, Level, Slide, Tile, translate_read_errors

CACHE_BYTES = 256 * 2**20
BLOCK_PX = 1024  # about the side of the region that a worker reads at a time, in canvas pixels
LEVEL_TOLERANCE = 1.01  # a level this much coarser than requested still serves
MAX_CUBIC_REDUCTION = 1.4  # near a reduction of two, the linear kernel is the area average; near one, it would blur


class DecodedTile(NamedTuple):
    """A tile in canvas pixels, with a mask of its scanned part, which is None if all of it was scanned."""

    left: int
    top: int
    pixels: Pixels
    scanned: Mask | None


class SlideCanvas:
    """A slide at one resolution, which several threads can read at once. Unscanned areas are white.

    The canvas takes the coarsest level that is fine enough, and shrinks its tiles by a power of two as they are
    decoded. Its own `downsample` is therefore up to twice as fine as the requested one.

    Args:
        slide: An open slide.
        downsample: The coarsest resolution that will do, in level-0 pixels per pixel.
        cache_bytes: The size of the cache of decoded tiles. None means `CACHE_BYTES`.

    Attributes:
        level: The level that is read.
        shrink: The power of two by which that level's tiles are reduced.
        downsample: The number of level-0 pixels across one canvas pixel.
    """

    def __init__(self, slide: Slide, downsample: float, cache_bytes: int | None = None) -> None:
        self.slide = slide
        self.cache_bytes = cache_bytes or CACHE_BYTES
        max_downsample = max(1.0, downsample * LEVEL_TOLERANCE)
        self.level = best_level_for_downsample(slide.levels, max_downsample)
        self.shrink: int = 2 ** math.floor(math.log2(max_downsample / self.level.downsample))
        self.downsample = self.level.downsample * self.shrink
        self._cache: OrderedDict[int, DecodedTile] = OrderedDict()  # by tile number, least recently used first
        self._cached_bytes = 0
        self._cache_lock = threading.Lock()
        self._decode_locks: dict[int, threading.Lock] = {}  # by tile number

    def read_region(self, left: int, top: int, width: int, height: int) -> Pixels:
        """Return a region as a height x width x 3 uint8 array. All four arguments are in canvas pixels."""
        region = np.full((height, width, 3), WHITE, np.uint8)
        level_0_box = Box(*(value * self.downsample for value in (left, top, width, height)))
        tiles = self.level.tiles(level_0_box)
        # Leave for last the tiles that another thread is decoding.
        ready_tiles = [self._get_tile(tile, wait=False) for tile in tiles]
        for tile, decoded in zip(tiles, ready_tiles, strict=True):
            if decoded is None:
                decoded = self._get_tile(tile, wait=True)
                assert decoded
            x = decoded.left - left
            y = decoded.top - top
            rows, columns = decoded.pixels.shape[:2]
            if x >= width or y >= height or x + columns <= 0 or y + rows <= 0:
                continue
            part = np.s_[max(0, -y) : height - y, max(0, -x) : width - x]
            target = region[max(0, y) : y + rows, max(0, x) : x + columns]
            if decoded.scanned is None:
                target[:] = decoded.pixels[part]
            else:
                target[:] = cv2.copyTo(decoded.pixels[part], decoded.scanned[part].view(np.uint8), target.copy())
        return region

    def overview(self, downsample: float, pool: Executor) -> tuple[Pixels, float]:
        """Return a thumbnail of the whole slide at about `downsample`, and its exact downsample.

        The canvas is reduced by a whole factor, block by block, on the threads of `pool`.
        """
        factor = max(1, round(downsample / self.downsample))
        exact_downsample = factor * self.downsample
        width, height = (max(1, int(side / exact_downsample)) for side in self.slide.dimensions)
        overview = np.empty((height, width, 3), np.uint8)
        step = max(1, BLOCK_PX // factor)

        def paint_block(corner: tuple[int, int]) -> None:
            x, y = corner
            columns = min(step, width - x)
            rows = min(step, height - y)
            block = self.read_region(x * factor, y * factor, columns * factor, rows * factor)
            overview[y : y + rows, x : x + columns] = resize_pixels(block, columns, rows)

        corners = [(x, y) for y in range(0, height, step) for x in range(0, width, step)]
        list(pool.map(paint_block, corners))
        return overview, exact_downsample

    def _get_tile(self, tile: Tile, *, wait: bool) -> DecodedTile | None:
        """Return a tile from the cache, or decode it. Unless `wait`, return None if another thread is decoding it."""
        with self._cache_lock:
            if decoded := self._cache.get(tile.number):
                self._cache.move_to_end(tile.number)
                return decoded
            decode_lock = self._decode_locks.setdefault(tile.number, threading.Lock())
        if not decode_lock.acquire(blocking=wait):
            return None
        try:
            decoded = self._cache.get(tile.number)  # another thread may have decoded it meanwhile
            if decoded is None:
                decoded = self._decode_tile(tile)
            with self._cache_lock:
                self._decode_locks.pop(tile.number, None)
                if tile.number not in self._cache:
                    self._cache[tile.number] = decoded
                    self._cached_bytes += decoded.pixels.nbytes
                while self._cached_bytes > self.cache_bytes and len(self._cache) > 1:
                    _, evicted = self._cache.popitem(last=False)
                    self._cached_bytes -= evicted.pixels.nbytes
            return decoded
        finally:
            decode_lock.release()

    def _decode_tile(self, tile: Tile) -> DecodedTile:
        """Decode a tile, and align it with the canvas's pixels."""
        with translate_read_errors(self.slide.path):
            pixels = self.level.decode(tile, self.shrink)
        if pixels is None:
            pixels = self._read_from_finer_levels(tile.box)
        x = tile.box.x / self.downsample
        y = tile.box.y / self.downsample
        width = tile.box.width / self.downsample
        height = tile.box.height / self.downsample
        pixels = resize_pixels(pixels, max(1, round(width)), max(1, round(height)))

        left = round(x)
        top = round(y)
        columns = max(1, round(x + width) - left)
        rows = max(1, round(y + height) - top)
        if (x, y, width, height) != (left, top, columns, rows):  # the tile's edges lie between canvas pixels
            scale_x = pixels.shape[1] / width
            scale_y = pixels.shape[0] / height
            window = Box((left - x) * scale_x, (top - y) * scale_y, columns * scale_x, rows * scale_y)
            pixels = resample_window(pixels, window, columns, rows)

        scanned_parts = self.level.scanned_parts(tile)
        if scanned_parts is None:
            return DecodedTile(left, top, pixels, scanned=None)
        scanned = np.zeros((rows, columns), bool)
        for box in scanned_parts:
            x0, x1 = (max(0, round(edge / self.downsample) - left) for edge in (box.x, box.x + box.width))
            y0, y1 = (max(0, round(edge / self.downsample) - top) for edge in (box.y, box.y + box.height))
            scanned[y0:y1, x0:x1] = True
        return DecodedTile(left, top, pixels, scanned=None if scanned.all() else scanned)

    def _read_from_finer_levels(self, box: Box) -> Pixels:
        """Return the pixels of a tile that this canvas's level lacks."""
        finer_levels = [level for level in self.slide.levels if level.downsample < self.level.downsample]
        canvas = SlideCanvas(replace(self.slide, levels=finer_levels), self.downsample)
        return canvas.read_region(*(round(value / canvas.downsample) for value in box))


def best_level_for_downsample(levels: Sequence[Level], downsample: float) -> Level:
    """Return the coarsest level that is at least as fine as `downsample`."""
    fine_enough = (level for level in levels if level.downsample <= downsample)
    return max(fine_enough, key=lambda level: level.downsample)


def resize_pixels(pixels: Pixels, width: int, height: int) -> Pixels:
    """Resize an image, by area averaging to reduce it and bicubically to enlarge it. The same size is not copied."""
    if pixels.shape[:2] == (height, width):
        return pixels
    is_reduction = width * height < pixels.shape[0] * pixels.shape[1]
    interpolation = cv2.INTER_AREA if is_reduction else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=interpolation))


def resample_window(pixels: Pixels, window: Box, width: int, height: int) -> Pixels:
    """Resample a window of an image, reducing it by less than two.

    Args:
        pixels: The image, H x W x 3. Its edge is repeated wherever the window passes it.
        window: The part to take, in the image's own pixels. It may begin and end between pixels.
        width: The result's width.
        height: The result's height.
    """
    scale_x = window.width / width
    scale_y = window.height / height
    matrix = np.array([[scale_x, 0, window.x + (scale_x - 1) / 2], [0, scale_y, window.y + (scale_y - 1) / 2]])
    interpolation = cv2.INTER_LINEAR if scale_x > MAX_CUBIC_REDUCTION else cv2.INTER_CUBIC
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(pixels, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE))
