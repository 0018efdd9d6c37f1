"""Find pen and other foreign matter on a white-balanced overview.

Colour alone cannot tell pen from stain: a trichrome is as blue as a marker, and Verhoeff's stain as black. So colour
only proposes regions, and their size, shape and smoothness decide. Pen is solid and ends at its outline, while
collagen, elastin and pigment are rough, and fray into fibres and specks.
"""

from functools import cached_property, reduce

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats, Mask, Pixels

WORKING_MPP = 30.0  # smoothness is judged at one scale, at which a fine stroke is still ten pixels wide
FIBRE_MPP = 15.0  # fibres within a septum show only at this finer one

# Lengths in µm.
NARROWEST_STROKE = 150
WIDEST_STROKE = 2200
SHORTEST_STROKE = 1500
SHORTEST_STROKE_IN_STAIN = 3000  # among dark fibres, some of which merge into short bands
SHORTEST_DARK_MARK = 1000  # anything shorter must be a round dot
SMALLEST_DOT = 290
SHORTEST_COVERSLIP_EDGE = 2000  # over tissue, where an elastic lamina can run straight for a while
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

# What tells other marks from stain and pigment.
DOT_SPREAD = 1.6  # greatest area over that of a disc of the same mean depth
SMOOTH_DOT = 8.0  # as SMOOTH; a dot is one touch of the pen, and the tissue shows through it
DARK_OUTLINE_CONTRAST = 70  # grey levels; a dark patch of stain fades into its surroundings
STRAIGHT = 1.5  # greatest variance across a line, over that of a straight band of its width
ON_GLASS = 0.15  # greatest share of a mark's surroundings that is stained
DARK_SPECKS = 0.05  # greatest share of a mark's surroundings that is as dark as the mark
FIBROUS = 11.0  # as SMOOTH, at the scale of fibres
SLIGHTLY_FIBROUS = 7.0  # so is blue pen over tissue, but it is not ragged
VERY_FIBROUS = 14.0
SOLID_SHARE = 0.35  # least share of a cool region that is solid
SOLID_SHARE_ON_STAIN = 0.85  # the same on a slide with cool fibres elsewhere
RAGGED_SHARE = 0.92  # the same for a slightly fibrous region
WHOLE_SHARE = 0.5  # a dark region with this much pen is all pen

# Hues, on OpenCV's circle of 180.
COOL = 25, 122  # yellow, green and blue, which H&E lacks
GREEN = 35, 80
PURPLE = 122, 172  # through to pink
COOL_STAIN_SHARE = 0.25  # tissue with more cool colour than this is not H&E
COOL_FIBRE_SHARE = 0.05  # with more than this, it may not be
BLOT_SHARE = 0.1  # of all that is coloured; a larger smooth area may be a stain

# Saturations, of 255.
TINTED = 30
COLOURED = 90
STRONG = 140
VIVID = 200

# Grey levels. Chroma is the brightest channel minus the darkest.
BLACK = 40
BLACK_SHARE = 0.25  # a dark mark with this much black need not be a smooth band
UNSCANNED_SHARE = 0.9  # of black, in a region at the border
UNSCANNED_SHARE_ON_GLASS = 0.5
STAINED = 230  # in the darkest channel
STAINED_CHROMA = 6
DARK = 130
DARK_CHROMA = 32
VERY_DARK = 70
VERY_DARK_CHROMA = 40  # eosin shows through black pen
GREY_CONTRAST = 55  # below the surroundings
GREY_CHROMA = 10


def find_ink(balanced: Pixels, mpp: float) -> tuple[Mask, Mask]:
    """Return two masks of an image whose glass is white.

    The first is of pen with its fringe, unscanned black and coverslip edges. The second is of the larger dark patches
    within tissue, such as anthracosis and elastosis.
    """
    small = _reduced(balanced, mpp / WORKING_MPP)
    hue, saturation, value = cv2.split(cv2.cvtColor(small, cv2.COLOR_RGB2HSV))
    chroma = cv2.multiply(saturation, value, scale=1 / 255)
    roughness = _roughness(small)
    fibres = _roughness(_reduced(balanced, mpp / FIBRE_MPP))
    fibres = cv2.blur(cv2.resize(fibres, (small.shape[1], small.shape[0])), (3, 3))

    ink, pigment = _dark_matter(value, chroma, roughness, fibres)
    ink |= _strokes(small, hue, saturation, roughness)
    for hues in (GREEN, COOL):  # the narrower range parts green pen from blue collagen that it crosses
        ink |= _cool_marks(_within(hue, hues), ink, saturation, roughness, fibres)
    return _enlarged(_grown(ink, FRINGE), balanced), _enlarged(pigment, balanced)


def _enlarged(mask: Mask, image: Pixels) -> Mask:
    size = image.shape[1], image.shape[0]
    return cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT).view(bool)


def _reduced(image: np.ndarray, scale: float) -> np.ndarray:
    """Return the image at `scale` times its size, but never enlarged."""
    if scale >= 1:
        return image
    size = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
    # Area averaging is needed only where interpolation would skip pixels, and is several times slower.
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)


def _roughness(image: np.ndarray) -> np.ndarray:
    """Return how far each pixel's darkest channel differs from its neighbours'."""
    # Pen absorbs one channel almost wholly, which hides the texture of the tissue under it.
    darkest = reduce(np.minimum, cv2.split(image))
    return cv2.absdiff(darkest, cv2.blur(darkest, (3, 3)))


def _dark_matter(value: np.ndarray, chroma: np.ndarray, roughness: np.ndarray, fibres: np.ndarray) -> tuple[Mask, Mask]:
    """Return a mask of dark pen, coverslip edges and unscanned black, and one of the pigment in tissue."""
    below_surroundings = cv2.morphologyEx(value, cv2.MORPH_BLACKHAT, _square(WIDEST_STROKE / 2))
    grey = (below_surroundings >= GREY_CONTRAST) & (chroma <= GREY_CHROMA)
    black = value <= BLACK
    dark = black | grey | ((value <= DARK) & (chroma <= DARK_CHROMA))
    dark |= (value <= VERY_DARK) & (chroma <= VERY_DARK_CHROMA)
    if not dark.any():
        return dark, dark.copy()
    # The stricter cut parts black pen from dark stain that it crosses.
    pen = _dark_pen(dark, value, roughness, fibres) | _dark_pen(black, value, roughness, fibres)
    regions = _Regions(dark)
    around = ~_grown(dark, WORKING_MPP)
    stained = around & (cv2.subtract(value, chroma) <= STAINED) & (chroma >= STAINED_CHROMA)
    on_glass = regions.mean(_share_nearby(stained)) <= ON_GLASS * regions.mean(_share_nearby(around))
    pen_share = regions.mean(_grown(pen, FRINGE))
    band = (regions.span >= SHORTEST_DARK_MARK) & regions.narrow() & regions.smooth(roughness)
    scribble = band & ~regions.fibrous(fibres, SMOOTH)
    ink = regions.select((pen_share >= WHOLE_SHARE) | scribble | _is_debris(regions, on_glass, black))
    ink |= regions.select(pen_share > 0) & _grown(pen, BLEED)
    return ink, regions.select(~on_glass & (regions.diameter >= SMALLEST_DOT))


def _dark_pen(dark: Mask, value: np.ndarray, roughness: np.ndarray, fibres: np.ndarray) -> Mask:
    """Mask the solid parts of `dark` that are strokes, dots or blots."""
    solid = _solid(dark)
    if not solid.any():
        return solid
    regions = _Regions(solid)
    edge = solid & ~_shrunk(solid, WORKING_MPP)
    edge_share = regions.mean(edge)
    specks = _share_nearby(dark & ~_grown(solid, FRINGE))
    clean = regions.mean(specks * edge) <= 255 * DARK_SPECKS * edge_share
    wholes = _Regions(dark)
    clean &= regions.area >= WHOLE_SHARE * regions.mean(wholes.select(wholes.area))
    brightest_beside = cv2.dilate(value, _square(FRINGE + WORKING_MPP))
    outlined = regions.mean(brightest_beside * edge) >= (regions.mean(value) + DARK_OUTLINE_CONTRAST) * edge_share
    smooth = regions.smooth(roughness)
    long = regions.span >= SHORTEST_DARK_MARK
    largely_black = regions.mean(value <= BLACK) >= BLACK_SHARE
    dot = (regions.diameter >= SMALLEST_DOT) & regions.round() & regions.smooth(roughness, SMOOTH_DOT) & clean
    blot = long & (largely_black | regions.narrow()) & smooth & clean
    unbroken = smooth & (regions.span >= SHORTEST_STROKE_IN_STAIN)
    stroke = long & regions.band_shaped() & (unbroken | ((smooth | largely_black) & clean))
    return regions.select((((dot | blot) & outlined) | stroke) & ~regions.fibrous(fibres, FIBROUS))


def _is_debris(regions: "_Regions", on_glass: Mask, black: Mask) -> Mask:
    """Return which dark regions are coverslip edges, unscanned black, or thin lines on bare glass."""
    line = (regions.span / WORKING_MPP) ** 2 >= LINE_ASPECT * regions.area
    coverslip = line & (regions.span >= SHORTEST_COVERSLIP_EDGE) & regions.straight()
    # An overview at high magnification can be smaller than the shortest mark, but unscanned black reaches its border.
    border = black.copy()
    border[1:-1, 1:-1] = False
    least_black = np.where(on_glass, UNSCANNED_SHARE_ON_GLASS, UNSCANNED_SHARE)
    unscanned = (regions.mean(border) > 0) & (regions.mean(black) >= least_black)
    return (on_glass & (regions.span >= SHORTEST_DARK_MARK) & line) | coverslip | unscanned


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


def _cool_marks(in_hue: Mask, known: Mask, saturation: np.ndarray, roughness: np.ndarray, fibres: np.ndarray) -> Mask:
    """Mask solid marks of any shape in hues that H&E lacks, unless the slide is stained in those hues."""
    tinted = saturation >= TINTED
    cool = tinted & in_hue
    marks = _solid(cool & (saturation >= COLOURED))
    if not marks.any():
        return marks
    regions = _Regions(cool)
    strength, minor = regions.mean(saturation), regions.area <= BLOT_SHARE * np.count_nonzero(tinted)
    blot = (strength >= VIVID) | ((strength >= STRONG) & minor & regions.smooth(roughness))
    marks &= regions.select(regions.narrow() | blot)

    cores = _Regions(marks)
    rest = tinted & ~_grown(cores.select(cores.smooth(roughness)), BLEED)
    if np.count_nonzero(rest & cool) > COOL_STAIN_SHARE * np.count_nonzero(rest):
        return np.zeros_like(marks)
    stain = _cool_stain(cool & ~known, marks, fibres, int(np.count_nonzero(rest)))
    return cool & _grown(marks & ~stain, BLEED)


def _cool_stain(cool: Mask, marks: Mask, fibres: np.ndarray, tissue_area: int) -> Mask:
    """Mask the regions of `cool` that are collagen: they are fibrous, or reach far beyond their solid parts."""
    regions = _Regions(cool)
    solid_share = regions.mean(_grown(marks, FRINGE + WORKING_MPP) | _grown(_solid(cool), WORKING_MPP))
    frayed = solid_share < SOLID_SHARE
    if regions.area[frayed].sum() > COOL_FIBRE_SHARE * tissue_area:
        frayed = solid_share < SOLID_SHARE_ON_STAIN
    ragged = regions.fibrous(fibres, SLIGHTLY_FIBROUS) & (solid_share < RAGGED_SHARE)
    return regions.select(frayed | ragged | regions.fibrous(fibres, VERY_FIBROUS))


class _Regions:
    """The connected regions of a mask. Measures are arrays with one entry for each region."""

    def __init__(self, mask: Mask) -> None:
        # OpenCV's own statistics visit every pixel, and take several times as long as the labelling.
        count, labels = cv2.connectedComponents(mask.view(np.uint8))
        self.mask = mask
        self._pixels = np.flatnonzero(mask)
        self._labels = labels.take(self._pixels).astype(np.intp) - 1
        self.area = np.bincount(self._labels, minlength=count - 1)  # working pixels
        self.diameter = WORKING_MPP * 2 * np.sqrt(self.area / np.pi)  # of a disc of that area

    @cached_property
    def span(self) -> Floats:
        """The diagonal of each region's bounding box, in µm."""
        sides = []
        for place in np.unravel_index(self._pixels, self.mask.shape):
            first, last = np.full(len(self.area), max(self.mask.shape)), np.zeros(len(self.area), np.intp)
            np.minimum.at(first, self._labels, place)
            np.maximum.at(last, self._labels, place)
            sides.append(last - first + 1)
        return np.asarray(WORKING_MPP * np.hypot(*sides))

    def mean(self, image: np.ndarray) -> Floats:
        return self._mean(image.take(self._pixels))

    def narrow(self) -> Mask:
        wide = cv2.blur(self.mask * np.uint8(255), _square(WIDEST_STROKE / 2).shape) >= 255 * WIDE_COVER
        return self.mean(wide) <= WIDE_SHARE

    def band_shaped(self) -> Mask:
        """Narrow, long and of even width, however it bends."""
        mean_depth = self._mean(self._depth)
        width = 4 * mean_depth  # exact for a band
        even = self._mean(self._depth**2) <= STROKE_UNEVENNESS * mean_depth**2
        return even & self.narrow() & (self.area >= STROKE_ASPECT * width**2)

    def round(self) -> Mask:
        """Return which regions are about as compact as a disc, whose mean depth is a third of its radius."""
        return self.area <= DOT_SPREAD * np.pi * (3 * self._mean(self._depth)) ** 2

    def straight(self) -> Mask:
        """Return which regions lie along a straight line, at any angle."""
        y, x = (place - self._mean(place)[self._labels] for place in np.nonzero(self.mask))
        xx, yy, xy = self._mean(x * x), self._mean(y * y), self._mean(x * y)
        across = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)
        width = self.area / (self.span / WORKING_MPP)
        return across <= STRAIGHT * (width**2 + 1) / 12

    def smooth(self, roughness: np.ndarray, limit: float = SMOOTH) -> Mask:
        """Edges are always rough, so only the inside counts, and there must be enough of it."""
        inside = _shrunk(self.mask, FRINGE)
        share = self.mean(inside)
        return (share >= INSIDE_SHARE) & (self.mean(roughness * inside) <= limit * share)

    def fibrous(self, fibres: np.ndarray, limit: float) -> Mask:
        """Return which regions are rough within, counting the clefts that lie between their fibres."""
        inside = _shrunk(_grown(self.mask, WORKING_MPP), FRINGE + 2 * WORKING_MPP)
        return self.mean(fibres * inside) > limit * self.mean(inside)

    def select(self, measure: np.ndarray) -> np.ndarray:
        """Return an image in which each region's pixels hold its measure: for booleans, a mask of the chosen ones."""
        image = np.zeros(self.mask.shape, measure.dtype)
        image.put(self._pixels, measure[self._labels])
        return image

    @cached_property
    def _depth(self) -> np.ndarray:
        """Each pixel's distance to the edge of its region, whose outer pixels are half a pixel deep."""
        distance = cv2.distanceTransform(self.mask.view(np.uint8), cv2.DIST_L2, 3).take(self._pixels)
        return np.minimum(distance, sum(self.mask.shape)) - 0.5  # a mask without an edge is infinitely deep

    def _mean(self, values: np.ndarray) -> Floats:
        return np.bincount(self._labels, values, len(self.area)) / self.area


def _within(hue: np.ndarray, hues: tuple[int, int]) -> Mask:
    return (hue >= hues[0]) & (hue < hues[1])


def _share_nearby(mask: Mask) -> np.ndarray:
    """Return how much of each pixel's surroundings the mask covers, of 255."""
    return cv2.blur(mask * np.uint8(255), _square(BLEED).shape)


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
