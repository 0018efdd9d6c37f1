"""Whether each level of a pyramid shows what the next finer one shows, in the same place and at the same scale.

A few small windows on tissue are followed from the coarsest level to the finest, each for about a tile a level.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats, Pixels
from wsi_ipf.pathology.slides.base import Box, Level, Slide, mismatched_level_error
from wsi_ipf.pathology.slides.canvas import SlideCanvas, resample_window, resize_pixels

WINDOW_PX, SMALLEST_WINDOW_PX = 64, 32  # in pixels of the coarser level, like the next two
SLACK_PX = 2  # scanners round the sizes and places of their levels
REACH_PX = 12  # how far a better fit is looked for
WINDOWS, WINDOWS_WHEN_IN_DOUBT = 3, 15
MOST_SEARCHED_PIXELS = 32e6  # of one level
CACHE_BYTES = 32 * 2**20

LEAST_DETAIL = 4.0  # a deviation in grey levels; less is glass or noise, and proves nothing
LEAST_CORRELATION = 0.35
MOST_COLOUR_SHIFT = 30
MOST_TINT_SHIFT = 15  # between two colours; reducing and compressing move all three together
MOST_DISAGREEING = 0.25  # a share of the windows


class _Window(NamedTuple):
    box: Box
    detail: float
    stain: float


def require_matching_levels(slide: Slide) -> None:
    if level := find_mismatched_level(slide):
        raise mismatched_level_error(slide.path, level.downsample)


def require_matching_canvases(slide: Slide, in_use: Sequence[SlideCanvas]) -> None:
    """Only the levels that are being read, coarsest first, and the finest: that costs one more tile."""
    finest = SlideCanvas(slide, 1, CACHE_BYTES)
    reduced = {canvas.level: canvas for canvas in in_use if canvas.level is not finest.level}
    if level := _misplaced_among(slide, [*reduced.values(), finest], windows=1):
        raise mismatched_level_error(slide.path, level.downsample)


def find_mismatched_level(slide: Slide) -> Level | None:
    """The first level that disagrees with the next finer one. Blank levels agree."""
    small = replace(slide, levels=[level.for_small_reads() for level in slide.levels])
    downsamples = sorted({level.downsample for level in slide.levels}, reverse=True)
    return _misplaced_among(slide, [SlideCanvas(small, downsample, CACHE_BYTES) for downsample in downsamples], WINDOWS)


def _misplaced_among(slide: Slide, canvases: list[SlideCanvas], windows: int) -> Level | None:
    for image in slide.image_bounds:
        large_enough = [c for c in canvases if min(image.width, image.height) >= SMALLEST_WINDOW_PX * c.downsample]
        if len(large_enough) > 1 and (level := _misplaced_within(image, large_enough, windows)):
            return level
    return None


def _misplaced_within(image: Box, canvases: list[SlideCanvas], windows: int) -> Level | None:
    """One odd window, as over a tile that the scanner left out, does not condemn a level, but calls for more."""
    verdicts: dict[Level, list[bool]] = defaultdict(list)
    telling = 0
    for window in islice(_windows(canvases, image), WINDOWS_WHEN_IN_DOUBT):
        compared = list(_follow(window, canvases))
        telling += bool(compared)
        for level, agrees in compared:
            verdicts[level].append(agrees)
        if telling >= windows and all(map(all, verdicts.values())):
            return None
    for level, agreed in verdicts.items():
        if agreed.count(False) >= max(min(2, len(agreed)), MOST_DISAGREEING * len(agreed)):
            return level
    return None


def _windows(canvases: list[SlideCanvas], image: Box) -> Iterator[Box]:
    """On the coarsest level's tissue; on the next one's if that is blank; failing both, in the middle."""
    side = min(WINDOW_PX * canvases[0].downsample, image.width, image.height)
    blank = True
    for canvas in canvases[:2]:
        for square in _detailed_squares(canvas, image):
            blank = False
            yield _around(square.box, side, image)
        if not blank:
            return
    yield _around(image, side, image)


def _around(part: Box, side: float, image: Box) -> Box:
    x = min(max(image.x, part.x + (part.width - side) / 2), image.x + image.width - side)
    y = min(max(image.y, part.y + (part.height - side) / 2), image.y + image.height - side)
    return Box(x, y, side, side)


def _detailed_squares(canvas: SlideCanvas, image: Box) -> Iterator[_Window]:
    """The most stained of each tile, and then the others. Shuffled, so that the first few lie all over the slide."""
    shuffler, tiles = random.Random(0), canvas.level.tiles(image)
    shuffler.shuffle(tiles)
    others: list[_Window] = []
    searched = 0
    for tile in tiles:
        part = _overlap(tile.box, image)
        if min(part.width, part.height) < canvas.downsample:
            continue
        pixels = _read(canvas, part)
        detailed = [square for square in _squares(part, pixels) if square.detail >= 2 * LEAST_DETAIL]
        yield from detailed[:1]
        others += detailed[1:]
        searched += pixels.shape[0] * pixels.shape[1]
        if searched > MOST_SEARCHED_PIXELS:
            break
    shuffler.shuffle(others)
    yield from others


def _overlap(first: Box, second: Box) -> Box:
    x, y = max(first.x, second.x), max(first.y, second.y)
    right = min(first.x + first.width, second.x + second.width)
    bottom = min(first.y + first.height, second.y + second.height)
    return Box(x, y, right - x, bottom - y)


def _squares(area: Box, pixels: Pixels) -> list[_Window]:
    """Windows that cover the area, the most stained first."""
    rows, columns = pixels.shape[:2]
    side, scale, grey = min(WINDOW_PX, rows, columns), area.width / columns, _grey(pixels)
    squares = []
    for y in [*range(0, rows - side, side), rows - side]:
        for x in [*range(0, columns - side, side), columns - side]:
            part = np.s_[y : y + side, x : x + side]
            box = Box(area.x + x * scale, area.y + y * scale, side * scale, side * scale)
            colour = _mean_colour(pixels[part])
            squares.append(_Window(box, cv2.meanStdDev(grey[part])[1].item(), max(colour) - min(colour)))
    return sorted(squares, key=lambda square: -square.stain)


def _follow(window: Box, canvases: list[SlideCanvas]) -> Iterator[tuple[Level, bool]]:
    """Whether each level agrees with the next, where there is enough to tell."""
    for number, (coarse, fine) in enumerate(pairwise(canvases)):
        found, detailed = _read(coarse, window), _read(fine, window)
        if (agrees := _agree(found, resize_pixels(detailed, *found.shape[1::-1]))) is not None:
            yield coarse.level, agrees
        if still_finer := canvases[number + 2 :]:
            window = _telling_part(_squares(window, detailed), still_finer)


def _read(canvas: SlideCanvas, window: Box) -> Pixels:
    x, y, width, height = (value / canvas.downsample for value in window)
    block = canvas.read(int(x), int(y), math.ceil(x % 1 + width), math.ceil(y % 1 + height))
    if block.shape[:2] == (height, width):
        return block
    return resample_window(block, Box(x % 1, y % 1, width, height), round(width), round(height))


def _telling_part(squares: list[_Window], still_finer: list[SlideCanvas]) -> Box:
    """Of the parts with much detail, the one that takes the fewest tiles to follow."""
    most = max(square.detail for square in squares)
    rich = [square.box for square in squares if square.detail >= most / 2]
    return min(rich, key=lambda part: sum(len(canvas.level.tiles(part)) for canvas in still_finer))


def _grey(pixels: Pixels) -> Floats:
    """Blurred, so that it matters little how a level was reduced or compressed."""
    return np.asarray(cv2.GaussianBlur(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32), (0, 0), 1))


def _mean_colour(pixels: Pixels) -> Sequence[float]:
    return cv2.mean(pixels)[:3]


def _agree(found: Pixels, expected: Pixels) -> bool | None:
    shift = np.subtract(_mean_colour(found), _mean_colour(expected))
    if np.abs(shift).max() > MOST_COLOUR_SHIFT or np.ptp(shift) > MOST_TINT_SHIFT:
        return False
    reach = min(REACH_PX, len(found) // 4)
    middle = _grey(expected)[reach:-reach, reach:-reach]
    if middle.std() < LEAST_DETAIL:
        return None
    fits = cv2.matchTemplate(_grey(found), middle, cv2.TM_CCOEFF_NORMED)
    in_place = fits[reach - SLACK_PX : reach + SLACK_PX + 1, reach - SLACK_PX : reach + SLACK_PX + 1].max()
    fits_better_elsewhere = 1 - in_place > 2 * (1 - fits.max()) + 0.03
    return bool(in_place >= LEAST_CORRELATION and not fits_better_elsewhere)
