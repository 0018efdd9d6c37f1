"""Whether each level of a pyramid shows what the next finer one shows, in the same place and at the same scale.

One small window is followed from the coarsest level to the finest, so the check costs a tile or two a level.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats, Pixels
from wsi_ipf.pathology.slides.base import Box, Level, Slide
from wsi_ipf.pathology.slides.canvas import Canvas, resampled, resized

WINDOW_PX, SMALLEST_WINDOW_PX = 72, 32  # in pixels of the coarser level, like the next two
SLACK_PX = 2  # scanners round the sizes and places of their levels
REACH_PX = 12  # how far a better fit is looked for
CANDIDATES_PER_SIDE = 8
WINDOWS_WHEN_IN_DOUBT = 5
CACHE_BYTES = 32 * 2**20

LEAST_DETAIL = 4.0  # a deviation in grey levels; less is glass or noise, and proves nothing
LEAST_CORRELATION = 0.35
MOST_COLOUR_SHIFT = 30


def misplaced_level(slide: Slide) -> Level | None:
    """The first level that disagrees with the next finer one. Blank levels agree."""
    if len(slide.levels) < 2:
        return None
    small = replace(slide, levels=[level.for_small_reads() for level in slide.levels])
    downsamples = sorted({level.downsample for level in slide.levels}, reverse=True)
    canvases = [Canvas(small, downsample, CACHE_BYTES) for downsample in downsamples]
    for image in slide.images:
        large_enough = [c for c in canvases if min(image.width, image.height) >= SMALLEST_WINDOW_PX * c.downsample]
        if len(large_enough) > 1 and (level := _misplaced_within(image, large_enough)):
            return level
    return None


def _misplaced_within(image: Box, canvases: list[Canvas]) -> Level | None:
    """One odd window, as over a tile that the scanner left out, does not condemn a level: most must disagree."""
    votes: Counter[Level] = Counter()
    doubted = False
    for window in islice(_windows(canvases[0], image), WINDOWS_WHEN_IN_DOUBT):
        for level, agrees in _follow(window, canvases):
            votes[level] += -1 if agrees else 1
            doubted |= not agrees
        if not doubted:
            break
    return next((level for level, against in votes.items() if against > 0), None)


def _windows(canvas: Canvas, image: Box) -> Iterator[Box]:
    """Those with detail, from the far corner, where a wrong scale shows most. Failing any, the middle."""
    side = min(WINDOW_PX * canvas.downsample, image.width, image.height)

    def starts(first: float, length: float) -> Floats:
        return np.linspace(first, first + length - side, min(CANDIDATES_PER_SIDE, math.ceil(length / side)))

    boxes = [Box(x, y, side, side) for x in starts(image.x, image.width) for y in starts(image.y, image.height)]
    blank = True
    for box in sorted(boxes, key=lambda box: (box.x - image.x + side) * (box.y - image.y + side), reverse=True):
        if _grey(_read(canvas, box)).std() >= 2 * LEAST_DETAIL:
            blank = False
            yield box
    if blank:
        yield Box(image.x + (image.width - side) / 2, image.y + (image.height - side) / 2, side, side)


def _follow(window: Box, canvases: list[Canvas]) -> Iterator[tuple[Level, bool]]:
    """Whether each level agrees with the next, where there is enough to tell."""
    for number, (coarse, fine) in enumerate(pairwise(canvases)):
        found, detailed = _read(coarse, window), _read(fine, window)
        if (agrees := _agree(found, resized(detailed, *found.shape[1::-1]))) is not None:
            yield coarse.level, agrees
        if still_finer := canvases[number + 2 :]:
            window = _telling_part(window, detailed, still_finer)


def _read(canvas: Canvas, window: Box) -> Pixels:
    x, y, side, _ = (value / canvas.downsample for value in window)
    block = canvas.read(int(x), int(y), math.ceil(x % 1 + side), math.ceil(y % 1 + side))
    return resampled(block, Box(x % 1, y % 1, side, side), round(side), round(side))


def _telling_part(window: Box, pixels: Pixels, still_finer: list[Canvas]) -> Box:
    """Of the parts with much detail, the one that takes the fewest tiles to follow."""
    side, scale = min(WINDOW_PX, len(pixels)), window.width / len(pixels)
    grey, starts = _grey(pixels), np.linspace(0, len(pixels) - side, 3).astype(int)
    detail = {
        Box(window.x + x * scale, window.y + y * scale, side * scale, side * scale): grey[y:, x:][:side, :side].std()
        for x in starts
        for y in starts
    }
    rich = [part for part in detail if detail[part] >= max(detail.values()) / 2]
    return min(rich, key=lambda part: (sum(len(canvas.level.tiles(part)) for canvas in still_finer), -detail[part]))


def _grey(pixels: Pixels) -> Floats:
    """Blurred, so that it matters little how a level was reduced or compressed."""
    return np.asarray(cv2.GaussianBlur(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32), (0, 0), 1))


def _agree(found: Pixels, expected: Pixels) -> bool | None:
    if np.abs(found.mean((0, 1)) - expected.mean((0, 1))).max() > MOST_COLOUR_SHIFT:
        return False
    reach = min(REACH_PX, len(found) // 4)
    middle = _grey(expected)[reach:-reach, reach:-reach]
    if middle.std() < LEAST_DETAIL:
        return None
    fits = cv2.matchTemplate(_grey(found), middle, cv2.TM_CCOEFF_NORMED)
    in_place = fits[reach - SLACK_PX : reach + SLACK_PX + 1, reach - SLACK_PX : reach + SLACK_PX + 1].max()
    fits_better_elsewhere = 1 - in_place > 2 * (1 - fits.max()) + 0.03
    return bool(in_place >= LEAST_CORRELATION and not fits_better_elsewhere)
