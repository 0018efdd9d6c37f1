"""Find pen and other foreign matter on a white-balanced overview.

Colour alone cannot tell pen from stain (trichrome is as blue as a marker), so colour only proposes regions; their
size, shape and smoothness decide.
"""

from functools import reduce

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats, Mask, Pixels

WORKING_MPP = 30.0  # smoothness is judged at one scale, at which a fine stroke is still ten pixels wide

# Lengths in µm.
NARROWEST_STROKE = 150
WIDEST_STROKE = 2200
SHORTEST_STROKE = 1500
SHORTEST_DARK_MARK = 1000  # anything shorter may be anthracotic pigment
BLEED = 240  # how far a mark's paler rim is followed
FRINGE = 60

# What makes a region a stroke.
STROKE_ASPECT = 4  # least length over width
LINE_ASPECT = 20  # the same for a coverslip edge, which is too thin to be smooth
STROKE_UNEVENNESS = 1.45  # mean square over squared mean of the distance to the edge: 4/3 for a band, 3/2 for a disc
STROKE_CORE_SHARE = 0.2  # least share that is too saturated for H&E
OUTLINE_CONTRAST = 30  # grey levels across the edge; a cut through evenly stained tissue has less
OUTLINE_SHARE = 0.75  # least share of the edge with that contrast
SMOOTH = 5.0  # greatest mean difference of a pixel from its neighbours, in grey levels
WIDE_COVER = 0.9  # share of a square that a wide region fills, holes allowed for
WIDE_SHARE = 0.15  # greatest share of a stroke that may be wide, as it is where it crosses another
INSIDE_SHARE = 0.2  # least share that lies deeper than the fringe

# Hues, on OpenCV's circle of 180.
COOL = 25, 122  # yellow, green and blue, which H&E lacks
PURPLE = 122, 172  # through to pink
COOL_STAIN_SHARE = 0.25  # tissue with more cool colour than this is not H&E
BLOT_SHARE = 0.1  # of all that is coloured; a larger smooth area may be a stain

# Saturations, of 255.
TINTED = 30
COLOURED = 90
STRONG = 140
VIVID = 200

# Grey levels. Chroma is the brightest channel minus the darkest.
BLACK = 40
BLACK_SHARE = 0.25  # a dark region with this much black is foreign whatever its shape
DARK = 130
DARK_CHROMA = 32
GREY_CONTRAST = 55  # below the surroundings
GREY_CHROMA = 10


def find_ink(balanced: Pixels, mpp: float) -> Mask:
    """Mask pen with its fringe, black areas and coverslip edges in an image whose glass is white."""
    height, width = balanced.shape[:2]
    scale = mpp / WORKING_MPP
    size = max(1, round(width * scale)), max(1, round(height * scale))
    # Area averaging is needed only where interpolation would skip pixels, and is several times slower.
    method = cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR
    small = cv2.resize(balanced, size, interpolation=method) if scale < 1 else balanced
    hue, saturation, value = cv2.split(cv2.cvtColor(small, cv2.COLOR_RGB2HSV))
    chroma = cv2.multiply(saturation, value, scale=1 / 255)
    # Pen absorbs one channel almost wholly, which hides the texture of the tissue under it.
    darkest = cv2.subtract(value, chroma)
    roughness = cv2.absdiff(darkest, cv2.blur(darkest, (3, 3)))

    ink = _dark_matter(value, chroma, roughness)
    ink |= _strokes(small, hue, saturation, roughness)
    ink |= _cool_marks(hue, saturation, roughness)
    ink = _grown(ink, FRINGE)
    return cv2.resize(ink.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT).view(bool)


def _dark_matter(value: np.ndarray, chroma: np.ndarray, roughness: np.ndarray) -> Mask:
    """Black or grey pen, coverslip edges and unscanned black."""
    below_surroundings = cv2.morphologyEx(value, cv2.MORPH_BLACKHAT, _square(WIDEST_STROKE / 2))
    grey = (below_surroundings >= GREY_CONTRAST) & (chroma <= GREY_CHROMA)
    black = value <= BLACK
    regions = _Regions(black | grey | ((value <= DARK) & (chroma <= DARK_CHROMA)))
    line = (regions.span / WORKING_MPP) ** 2 >= LINE_ASPECT * regions.area
    pen = regions.narrow() & regions.smooth(roughness)
    marks = (regions.span >= SHORTEST_DARK_MARK) & (line | pen | (regions.mean(black) >= BLACK_SHARE))
    # An overview at high magnification can be smaller than the shortest mark, but unscanned black reaches its border.
    black[1:-1, 1:-1] = False
    return regions.select(marks | (regions.mean(black) > 0))


def _strokes(small: np.ndarray, hue: np.ndarray, saturation: np.ndarray, roughness: np.ndarray) -> Mask:
    """Smooth, saturated, clearly outlined bands in any colour."""
    vivid = saturation >= VIVID
    core = vivid | ((saturation >= STRONG) & ~_within(hue, PURPLE))
    strokes = np.zeros_like(core)
    if not _shrunk(core, FRINGE).any():
        return strokes
    outline = reduce(np.maximum, cv2.split(cv2.morphologyEx(small, cv2.MORPH_GRADIENT, _square(FRINGE))))
    # The loosest cut takes in a stroke's pale stretches; the stricter ones part it from strong stain that it crosses.
    for coloured in (saturation >= COLOURED, core, vivid):
        regions = _Regions(_solid(coloured))
        edge = regions.mask & ~_shrunk(regions.mask, WORKING_MPP)
        outlined = regions.mean(edge & (outline >= OUTLINE_CONTRAST)) > OUTLINE_SHARE * regions.mean(edge)
        saturated = regions.mean(core) >= STROKE_CORE_SHARE
        chosen = (regions.span >= SHORTEST_STROKE) & saturated & outlined & regions.smooth(roughness)
        if chosen.any():
            strokes |= regions.select(chosen & regions.band_shaped())
    return strokes


def _cool_marks(hue: np.ndarray, saturation: np.ndarray, roughness: np.ndarray) -> Mask:
    """Yellow, green and blue marks of any shape, unless the rest of the slide is stained in those colours."""
    tinted = saturation >= TINTED
    cool = tinted & _within(hue, COOL)
    marks = _solid(cool & (saturation >= COLOURED))
    if not marks.any():
        return marks
    regions = _Regions(cool)
    strength, minor = regions.mean(saturation), regions.area <= BLOT_SHARE * np.count_nonzero(tinted)
    blot = (strength >= VIVID) | ((strength >= STRONG) & minor & regions.smooth(roughness))
    marks &= regions.select(regions.narrow() | blot)
    regions = _Regions(marks)
    rest = tinted & ~_grown(regions.select(regions.smooth(roughness)), BLEED)
    if np.count_nonzero(rest & cool) > COOL_STAIN_SHARE * np.count_nonzero(rest):
        return np.zeros_like(marks)
    return cool & _grown(marks, BLEED)


class _Regions:
    """The connected regions of a mask. Measures are arrays with one entry for each region."""

    def __init__(self, mask: Mask) -> None:
        _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        self.mask = mask
        self.area = stats[1:, cv2.CC_STAT_AREA]  # working pixels
        self.span = WORKING_MPP * np.hypot(stats[1:, cv2.CC_STAT_WIDTH], stats[1:, cv2.CC_STAT_HEIGHT])
        self._labels = labels[mask].astype(np.int32, copy=False) - 1

    def mean(self, image: np.ndarray) -> Floats:
        return self._mean(image[self.mask])

    def narrow(self) -> Mask:
        wide = cv2.blur(self.mask * np.uint8(255), _square(WIDEST_STROKE / 2).shape) >= 255 * WIDE_COVER
        return self.mean(wide) <= WIDE_SHARE

    def band_shaped(self) -> Mask:
        """Narrow, long and of even width, however it bends."""
        # A pixel's centre lies half a pixel inside its edge.
        depth = cv2.distanceTransform(self.mask.view(np.uint8), cv2.DIST_L2, 3)[self.mask] - 0.5
        mean_depth = self._mean(depth)
        width = 4 * mean_depth  # exact for a band
        even = self._mean(depth**2) <= STROKE_UNEVENNESS * mean_depth**2
        return even & self.narrow() & (self.area >= STROKE_ASPECT * width**2)

    def smooth(self, roughness: np.ndarray) -> Mask:
        """Edges are always rough, so only the inside counts, and there must be enough of it."""
        inside = _shrunk(self.mask, FRINGE)
        share = self.mean(inside)
        return (share >= INSIDE_SHARE) & (self.mean(roughness * inside) <= SMOOTH * share)

    def select(self, chosen: Mask) -> Mask:
        selected = np.zeros_like(self.mask)
        selected[self.mask] = chosen[self._labels]
        return selected

    def _mean(self, values: np.ndarray) -> Floats:
        return np.bincount(self._labels, values, len(self.area)) / self.area


def _within(hue: np.ndarray, hues: tuple[int, int]) -> Mask:
    return (hue >= hues[0]) & (hue < hues[1])


def _solid(mask: Mask) -> Mask:
    """Drop what is narrower than any stroke."""
    return _grown(_shrunk(mask, NARROWEST_STROKE / 2), NARROWEST_STROKE / 2)


def _shrunk(mask: Mask, reach: float) -> Mask:
    return cv2.erode(mask.view(np.uint8), _square(reach)).view(bool)


def _grown(mask: Mask, reach: float) -> Mask:
    return cv2.dilate(mask.view(np.uint8), _square(reach)).view(bool)


def _square(reach: float) -> np.ndarray:
    side = 2 * int(reach / WORKING_MPP) + 1
    return np.ones((side, side), np.uint8)
