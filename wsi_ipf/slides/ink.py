"""Find pen and other foreign matter on a white-balanced overview.

Colour alone cannot tell pen from stain (trichrome is as blue as a marker), so colour only proposes regions; their
size, shape and smoothness decide.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from wsi_ipf.arrays import Mask, Pixels

WORKING_MPP = 30.0  # smoothness is judged at one scale, and strokes are still ten pixels wide

# Lengths in µm.
NARROWEST_STROKE = 150
WIDEST_STROKE = 2200
SHORTEST_MARK = 1000  # anything dark and shorter may be anthracotic pigment
SHORTEST_STROKE = 1500
BLEED = 240  # how far a stroke's paler rim is followed
FRINGE = 60

STROKE_ASPECT = 4  # length over width, at least
SMOOTH = 3.0  # mean difference of a pixel from its neighbourhood, in grey levels

# Hues on OpenCV's circle of 180, from and to.
COOL = (25, 122)  # yellow, green and blue, which H&E lacks
PURPLE = (122, 172)
WARM = (172, 25)

# Saturations, of 255.
TINTED = 30
COLOURED = 90
STRONG = 150
VIVID = 200

# Grey levels.
BLACK = 24
DARK = 130
GREY = 200
DARK_CHROMA = 32
GREY_CHROMA = 10


@dataclass(frozen=True)
class _Regions:
    """Connected regions of a mask, measured in working pixels. Region 0 is the background."""

    mask: Mask
    labels: np.ndarray
    area: np.ndarray
    length: np.ndarray

    @classmethod
    def of(cls, mask: Mask) -> "_Regions":
        _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        length = np.hypot(stats[:, cv2.CC_STAT_WIDTH], stats[:, cv2.CC_STAT_HEIGHT])
        return cls(mask, labels[mask], stats[:, cv2.CC_STAT_AREA], length)

    def count(self, where: Mask) -> np.ndarray:
        return np.bincount(self.labels[where[self.mask]], minlength=len(self.area))

    def select(self, chosen: Mask) -> Mask:
        selected = np.zeros_like(self.mask)
        selected[self.mask] = chosen[self.labels]
        return selected


def find_ink(balanced: Pixels, mpp: float) -> Mask:
    """Mask pen with its fringe, black areas and coverslip edges in an image whose glass is white."""
    height, width = balanced.shape[:2]
    scale = mpp / WORKING_MPP
    size = max(1, round(width * scale)), max(1, round(height * scale))
    small = cv2.resize(balanced, size, interpolation=cv2.INTER_AREA) if scale < 1 else balanced
    hue, saturation, value = cv2.split(cv2.cvtColor(small, cv2.COLOR_RGB2HSV))
    chroma = cv2.multiply(saturation, value, scale=1 / 255)
    darkest = cv2.subtract(value, chroma)
    smooth = cv2.blur(cv2.absdiff(darkest, cv2.blur(darkest, (3, 3))), (3, 3)) <= SMOOTH

    ink = _dark_matter(value, chroma)
    for hues in (COOL, PURPLE, WARM):
        start, stop = hues
        family = ((hue >= start) & (hue < stop) if start < stop else (hue >= start) | (hue < stop)) & (
            saturation >= TINTED
        )
        pen = _strokes(family & (saturation >= VIVID), smooth)
        if hues != PURPLE:
            pen |= _strokes(family & (saturation >= STRONG), smooth)
        if hues == COOL:
            marks = _narrow(_opened(family & (saturation >= COLOURED), NARROWEST_STROKE))
            rim = family & _grown(marks, BLEED)
            if 2 * np.count_nonzero(rim) > np.count_nonzero(family):
                pen |= rim
        ink |= pen
    ink = _grown(ink, FRINGE)
    return cv2.resize(ink.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT).astype(bool)


def _dark_matter(value: np.ndarray, chroma: np.ndarray) -> Mask:
    dark = _opened((value <= DARK) & (chroma <= DARK_CHROMA), NARROWEST_STROKE)
    regions = _Regions.of(dark | (value <= GREY) & (chroma <= GREY_CHROMA))
    return regions.select(regions.length >= SHORTEST_MARK / WORKING_MPP)


def _strokes(colour: Mask, smooth: Mask) -> Mask:
    regions = _Regions.of(_narrow(_opened(colour, NARROWEST_STROKE)))
    long = (regions.length >= SHORTEST_STROKE / WORKING_MPP) & (regions.length**2 >= STROKE_ASPECT * regions.area)
    inside = _shrunk(regions.mask, FRINGE)
    return regions.select(long & (2 * regions.count(smooth & inside) > regions.count(inside)))


def _narrow(mask: Mask) -> Mask:
    return mask & ~_grown(_shrunk(mask, WIDEST_STROKE / 2), WIDEST_STROKE)


def _opened(mask: Mask, width: float) -> Mask:
    return _grown(_shrunk(mask, width / 2), width / 2)


def _shrunk(mask: Mask, reach: float) -> Mask:
    return ~_grown(~mask, reach)


def _grown(mask: Mask, reach: float) -> Mask:
    side = 2 * int(reach / WORKING_MPP) + 1
    return cv2.dilate(mask.view(np.uint8), np.ones((side, side), np.uint8)).view(bool)
