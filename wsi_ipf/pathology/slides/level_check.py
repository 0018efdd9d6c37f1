"""Check that each level of a pyramid shows what the next finer one shows, in the same place, scale and colour.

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

# Lengths, in pixels of the coarser level.
WINDOW_PX = 64
MIN_WINDOW_PX = 32
TOLERANCE_PX = 2  # scanners round the sizes and places of their levels
SEARCH_RADIUS_PX = 12  # how far a better fit is looked for

# How much is read.
MIN_WINDOWS = 3
MAX_WINDOWS = 15  # when any window disagrees
MAX_SEARCHED_PIXELS = 32e6  # of one level, in looking for tissue
CACHE_BYTES = 32 * 2**20

# What counts as agreement.
MIN_STD = 4.0  # in grey levels; a flatter window is glass or noise, and proves nothing
MIN_CORRELATION = 0.35
MAX_COLOUR_SHIFT = 30
MAX_TINT_SHIFT = 15  # between two channels; reducing and compressing move all three together
MAX_MISMATCH_FRACTION = 0.25  # of the windows


class _Candidate(NamedTuple):
    """A square that could serve as a window, with the std of its grey levels and the chroma of its mean colour."""

    box: Box
    std: float
    chroma: float


def require_matching_levels(slide: Slide) -> None:
    """Raise a SlideError if any level of a slide disagrees with the next finer one."""
    if level := find_mismatched_level(slide):
        raise mismatched_level_error(slide.path, level.downsample)


def require_matching_canvases(slide: Slide, canvases: Sequence[SlideCanvas]) -> None:
    """Check only the levels that `canvases` read, coarsest first, and level 0, which costs one more tile."""
    level_0_canvas = SlideCanvas(slide, 1, CACHE_BYTES)
    canvases_by_level = {canvas.level: canvas for canvas in canvases if canvas.level is not level_0_canvas.level}
    if level := _find_mismatch(slide, [*canvases_by_level.values(), level_0_canvas], min_windows=1):
        raise mismatched_level_error(slide.path, level.downsample)


def find_mismatched_level(slide: Slide) -> Level | None:
    """Return the first level that disagrees with the next finer one, or None. Blank levels agree."""
    slide = replace(slide, levels=[level.for_small_reads() for level in slide.levels])
    downsamples = sorted({level.downsample for level in slide.levels}, reverse=True)
    canvases = [SlideCanvas(slide, downsample, CACHE_BYTES) for downsample in downsamples]
    return _find_mismatch(slide, canvases, MIN_WINDOWS)


def _find_mismatch(slide: Slide, canvases: list[SlideCanvas], min_windows: int) -> Level | None:
    """Compare canvases, coarsest first, within each of the slide's images."""
    for bounds in slide.image_bounds:
        shorter_side = min(bounds.width, bounds.height)
        large_enough = [canvas for canvas in canvases if shorter_side >= MIN_WINDOW_PX * canvas.downsample]
        if len(large_enough) < 2:
            continue
        if level := _find_mismatch_in_image(bounds, large_enough, min_windows):
            return level
    return None


def _find_mismatch_in_image(bounds: Box, canvases: list[SlideCanvas], min_windows: int) -> Level | None:
    """Return a level on which too many windows disagree, or None.

    One odd window, as over a tile that the scanner left out, does not condemn a level, but calls for more windows.
    """
    matches_by_level: dict[Level, list[bool]] = defaultdict(list)
    informative_windows = 0
    for window in islice(_propose_windows(canvases, bounds), MAX_WINDOWS):
        comparisons = list(_compare_levels(window, canvases))
        if comparisons:
            informative_windows += 1
        for level, is_match in comparisons:
            matches_by_level[level].append(is_match)
        if informative_windows >= min_windows and all(all(matches) for matches in matches_by_level.values()):
            return None
    for level, matches in matches_by_level.items():
        too_many = max(min(2, len(matches)), MAX_MISMATCH_FRACTION * len(matches))
        if matches.count(False) >= too_many:
            return level
    return None


# Where to look.


def _propose_windows(canvases: list[SlideCanvas], bounds: Box) -> Iterator[Box]:
    """Yield windows on the coarsest level's tissue, or the next level's if that is blank, or else the central one."""
    side = min(WINDOW_PX * canvases[0].downsample, bounds.width, bounds.height)
    has_tissue = False
    for canvas in canvases[:2]:
        for candidate in _find_textured_squares(canvas, bounds):
            has_tissue = True
            yield _centre_square(candidate.box, side, bounds)
        if has_tissue:
            return
    yield _centre_square(bounds, side, bounds)


def _centre_square(target: Box, side: float, bounds: Box) -> Box:
    """Return a square that is centred on `target`, as nearly as it can be within `bounds`."""
    x = target.x + (target.width - side) / 2
    y = target.y + (target.height - side) / 2
    x = min(max(bounds.x, x), bounds.x + bounds.width - side)
    y = min(max(bounds.y, y), bounds.y + bounds.height - side)
    return Box(x, y, side, side)


def _find_textured_squares(canvas: SlideCanvas, bounds: Box) -> Iterator[_Candidate]:
    """Yield each tile's most stained square and then the others, shuffled so that the first few lie far apart."""
    rng = random.Random(0)
    tiles = canvas.level.tiles(bounds)
    rng.shuffle(tiles)
    runners_up: list[_Candidate] = []
    searched_pixels = 0
    for tile in tiles:
        area = _intersect(tile.box, bounds)
        if min(area.width, area.height) < canvas.downsample:
            continue
        pixels = _read_box(canvas, area)
        textured = [square for square in _split_into_squares(area, pixels) if square.std >= 2 * MIN_STD]
        yield from textured[:1]
        runners_up += textured[1:]
        searched_pixels += pixels.shape[0] * pixels.shape[1]
        if searched_pixels > MAX_SEARCHED_PIXELS:
            break
    rng.shuffle(runners_up)
    yield from runners_up


def _intersect(first: Box, second: Box) -> Box:
    left = max(first.x, second.x)
    top = max(first.y, second.y)
    right = min(first.x + first.width, second.x + second.width)
    bottom = min(first.y + first.height, second.y + second.height)
    return Box(left, top, right - left, bottom - top)


def _split_into_squares(area: Box, pixels: Pixels) -> list[_Candidate]:
    """Return squares that cover an area, given its pixels, with the most stained first."""
    rows, columns = pixels.shape[:2]
    side = min(WINDOW_PX, rows, columns)
    downsample = area.width / columns
    grey = _blurred_grey(pixels)
    squares = []
    for y in [*range(0, rows - side, side), rows - side]:
        for x in [*range(0, columns - side, side), columns - side]:
            part = np.s_[y : y + side, x : x + side]
            box = Box(area.x + x * downsample, area.y + y * downsample, side * downsample, side * downsample)
            _, std = cv2.meanStdDev(grey[part])
            colour = _mean_colour(pixels[part])
            squares.append(_Candidate(box, std=std.item(), chroma=max(colour) - min(colour)))
    return sorted(squares, key=lambda square: -square.chroma)


def _choose_next_window(squares: list[_Candidate], finer_canvases: list[SlideCanvas]) -> Box:
    """Return the well-textured square that takes the fewest tiles to follow through the finer levels."""
    max_std = max(square.std for square in squares)
    boxes = [square.box for square in squares if square.std >= max_std / 2]
    return min(boxes, key=lambda box: sum(len(canvas.level.tiles(box)) for canvas in finer_canvases))


# Comparing two levels.


def _compare_levels(window: Box, canvases: list[SlideCanvas]) -> Iterator[tuple[Level, bool]]:
    """Yield each level and whether it matches the next in a window, which narrows as the levels get finer.

    A level is skipped if the window has too little texture to tell.
    """
    for index, (coarse, fine) in enumerate(pairwise(canvases)):
        coarse_pixels = _read_box(coarse, window)
        fine_pixels = _read_box(fine, window)
        rows, columns = coarse_pixels.shape[:2]
        is_match = _compare_pixels(coarse_pixels, expected=resize_pixels(fine_pixels, columns, rows))
        if is_match is not None:
            yield coarse.level, is_match
        if finer_canvases := canvases[index + 2 :]:
            window = _choose_next_window(_split_into_squares(window, fine_pixels), finer_canvases)


def _compare_pixels(actual: Pixels, expected: Pixels) -> bool | None:
    """Return whether two images match in colour and position, or None if `expected` is too flat to tell."""
    colour_shift = np.subtract(_mean_colour(actual), _mean_colour(expected))
    if np.abs(colour_shift).max() > MAX_COLOUR_SHIFT or np.ptp(colour_shift) > MAX_TINT_SHIFT:
        return False
    radius = min(SEARCH_RADIUS_PX, len(actual) // 4)
    template = _blurred_grey(expected)[radius:-radius, radius:-radius]
    if template.std() < MIN_STD:
        return None
    correlations = cv2.matchTemplate(_blurred_grey(actual), template, cv2.TM_CCOEFF_NORMED)
    near_centre = slice(radius - TOLERANCE_PX, radius + TOLERANCE_PX + 1)
    correlation_in_place = correlations[near_centre, near_centre].max()
    fits_better_elsewhere = 1 - correlation_in_place > 2 * (1 - correlations.max()) + 0.03
    return bool(correlation_in_place >= MIN_CORRELATION and not fits_better_elsewhere)


def _read_box(canvas: SlideCanvas, box: Box) -> Pixels:
    """Read a box that is given in level-0 pixels, and whose edges may lie between the canvas's."""
    x, y, width, height = (value / canvas.downsample for value in box)
    region = canvas.read_region(int(x), int(y), math.ceil(x % 1 + width), math.ceil(y % 1 + height))
    if region.shape[:2] == (height, width):
        return region
    return resample_window(region, Box(x % 1, y % 1, width, height), round(width), round(height))


def _blurred_grey(pixels: Pixels) -> Floats:
    """Return the grey levels, blurred so that it matters little how a level was reduced or compressed."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    return np.asarray(cv2.GaussianBlur(grey, (0, 0), sigmaX=1))


def _mean_colour(pixels: Pixels) -> Sequence[float]:
    return cv2.mean(pixels)[:3]
