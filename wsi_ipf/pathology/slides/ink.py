"""Find pen and other foreign matter on a white-balanced overview.

Colour alone cannot tell pen from stain: a trichrome is as blue as a marker, and Verhoeff's stain as black. So colour
only proposes regions, and their size, shape and smoothness decide. Pen is solid and ends at its outline, while
collagen, elastin and pigment are rough, and fray into fibres and specks.

Three detectors look for dark marks, for saturated strokes in any colour, and for marks in the cool hues that H&E lacks.
They share two maps of how far a pixel differs from its neighbours: `roughness`, and `fibrosity` at a finer scale.
"""

from functools import cached_property

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats, Mask, Pixels
from wsi_ipf.pathology.slides.colour import brightest_channel, darkest_channel

WORKING_MPP = 30.0  # smoothness is judged at one scale, at which a fine stroke is still ten pixels wide
FIBRE_MPP = 15.0  # fibres within a septum show only at this finer one

# Lengths.
MIN_STROKE_WIDTH_UM = 150
MAX_STROKE_WIDTH_UM = 2200
MIN_STROKE_LENGTH_UM = 1500
MIN_STROKE_LENGTH_IN_STAIN_UM = 3000  # among dark fibres, some of which merge into short bands
MIN_DARK_MARK_UM = 1000  # anything shorter must be a round dot
MIN_DOT_UM = 290
MIN_COVERSLIP_EDGE_UM = 2000  # over tissue, where an elastic lamina can run straight for a while
BLEED_UM = 240  # how far a mark's paler rim is followed
FRINGE_UM = 60

# What makes a region a stroke.
MIN_STROKE_ASPECT = 4  # length over width
MIN_LINE_ASPECT = 20  # the same for a coverslip edge, which is too thin to be smooth
MAX_STROKE_UNEVENNESS = 1.45  # mean square over squared mean of the depth: 4/3 for a band, 3/2 for a disc
MIN_CORE_FRACTION = 0.2  # of the region, that is too saturated for H&E
MIN_OUTLINE_CONTRAST = 30  # grey levels across the edge; a cut through evenly stained tissue has less
MIN_OUTLINE_FRACTION = 0.75  # of the edge, that has this contrast
MIN_WIDE_COVER = 0.9  # the fraction of a square that a wide region fills, holes allowed for
MAX_WIDE_FRACTION = 0.15  # of a stroke, which is wide where it crosses another
MIN_INSIDE_FRACTION = 0.2  # of the region, that lies deeper than the fringe

# Roughness and fibrosity: a pixel's mean difference from its neighbours, in grey levels.
SMOOTH = 5.0
SMOOTH_DOT = 8.0  # a dot is one touch of the pen, and the tissue shows through it
SLIGHTLY_FIBROUS = 7.0  # so is blue pen over tissue, but it is not ragged
FIBROUS = 11.0
VERY_FIBROUS = 14.0

# Dark marks. Grey levels are of 255, and chroma is the brightest channel minus the darkest.
BLACK = 40
VERY_DARK = 70
VERY_DARK_CHROMA = 40  # eosin shows through black pen
DARK = 130
DARK_CHROMA = 32
GREY_CONTRAST = 55  # below the surroundings
GREY_CHROMA = 10
STAINED = 230  # in the darkest channel
STAINED_CHROMA = 6
MIN_DARK_OUTLINE_CONTRAST = 70  # a dark patch of stain fades into its surroundings
MAX_DOT_SPREAD = 1.6  # area over that of a disc of the same mean depth
MAX_LINE_SPREAD = 1.5  # variance across a line, over that of a straight band of its width
MAX_STAINED_FRACTION = 0.15  # of the surroundings of a mark on bare glass
MAX_SPECK_FRACTION = 0.05  # of a mark's surroundings, that is as dark as the mark
MIN_PEN_FRACTION = 0.5  # a dark region with this much pen is all pen
MIN_BLACK_FRACTION = 0.25  # a dark mark with this much black need not be a smooth band
MIN_UNSCANNED_BLACK_FRACTION = 0.9  # of a region at the border
MIN_UNSCANNED_BLACK_FRACTION_ON_GLASS = 0.5

# Hues, on OpenCV's circle of 180.
COOL_HUES = 25, 122  # yellow, green and blue, which H&E lacks
GREEN_HUES = 35, 80
PURPLE_HUES = 122, 172  # through to pink

# Saturations, of 255.
TINTED = 30
COLOURED = 90
STRONG = 140
VIVID = 200

# Cool marks.
MAX_COOL_STAIN_FRACTION = 0.25  # tissue with more cool colour than this is not H&E
MAX_COOL_FIBRE_FRACTION = 0.05  # with more than this, it may not be
MAX_BLOT_FRACTION = 0.1  # of all that is coloured; a larger smooth area may be a stain
MIN_SOLID_FRACTION = 0.35  # of a cool region
MIN_SOLID_FRACTION_ON_STAIN = 0.85  # the same on a slide with cool fibres elsewhere
MIN_SOLID_FRACTION_IF_FIBROUS = 0.92  # the same for a slightly fibrous region


def find_ink(balanced: Pixels, mpp: float) -> tuple[Mask, Mask]:
    """Mask the ink and the pigment on an overview.

    Args:
        balanced: An RGB overview whose glass is white.
        mpp: The overview's microns per pixel.

    Returns:
        Two masks of the overview's size. The first is of pen with its fringe, unscanned black and coverslip edges. The
        second is of the larger dark patches within tissue, such as anthracosis and elastosis.
    """
    image = _downscale(balanced, mpp / WORKING_MPP)
    hue, saturation, value = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV))
    chroma = cv2.multiply(saturation, value, scale=1 / 255)
    roughness = _measure_roughness(image)
    fibrosity = _measure_roughness(_downscale(balanced, mpp / FIBRE_MPP))
    fibrosity = cv2.blur(cv2.resize(fibrosity, (image.shape[1], image.shape[0])), (3, 3))

    ink, pigment = _find_dark_marks(value, chroma, roughness, fibrosity)
    ink |= _find_saturated_strokes(image, hue, saturation, roughness)
    for hue_range in (GREEN_HUES, COOL_HUES):  # the narrower range parts green pen from blue collagen that it crosses
        ink |= _find_cool_marks(_in_hue_range(hue, hue_range), ink, saturation, roughness, fibrosity)
    ink = _dilate(ink, FRINGE_UM)
    return _resize_mask(ink, like=balanced), _resize_mask(pigment, like=balanced)


def _measure_roughness(image: np.ndarray) -> np.ndarray:
    """Return how far each pixel's darkest channel differs from its neighbours'."""
    # Pen absorbs one channel almost wholly, which hides the texture of the tissue under it.
    darkest = darkest_channel(image)
    return cv2.absdiff(darkest, cv2.blur(darkest, (3, 3)))


def _find_dark_marks(
    value: np.ndarray, chroma: np.ndarray, roughness: np.ndarray, fibrosity: np.ndarray
) -> tuple[Mask, Mask]:
    """Return a mask of dark pen, coverslip edges and unscanned black, and one of the pigment in tissue."""
    below_surroundings = cv2.morphologyEx(value, cv2.MORPH_BLACKHAT, _square_kernel(MAX_STROKE_WIDTH_UM / 2))
    grey = (below_surroundings >= GREY_CONTRAST) & (chroma <= GREY_CHROMA)
    black = value <= BLACK
    dark = black | grey | ((value <= DARK) & (chroma <= DARK_CHROMA))
    dark |= (value <= VERY_DARK) & (chroma <= VERY_DARK_CHROMA)
    if not dark.any():
        return dark, dark.copy()
    # The stricter threshold parts black pen from dark stain that it crosses.
    pen = _find_dark_pen(dark, value, roughness, fibrosity) | _find_dark_pen(black, value, roughness, fibrosity)

    regions = _Regions(dark)
    surroundings = ~_dilate(dark, WORKING_MPP)
    stained = surroundings & (cv2.subtract(value, chroma) <= STAINED) & (chroma >= STAINED_CHROMA)
    stain_nearby = regions.mean(_local_coverage(stained))
    is_on_glass = stain_nearby <= MAX_STAINED_FRACTION * regions.mean(_local_coverage(surroundings))
    pen_fraction = regions.mean(_dilate(pen, FRINGE_UM))
    is_band = (regions.span_um >= MIN_DARK_MARK_UM) & regions.is_narrow() & regions.is_smooth(roughness)
    is_scribble = is_band & ~regions.is_fibrous(fibrosity, SMOOTH)
    ink = regions.paint((pen_fraction >= MIN_PEN_FRACTION) | is_scribble | _is_debris(regions, is_on_glass, black))
    ink |= regions.paint(pen_fraction > 0) & _dilate(pen, BLEED_UM)
    pigment = regions.paint(~is_on_glass & (regions.diameter_um >= MIN_DOT_UM))
    return ink, pigment


def _find_dark_pen(dark: Mask, value: np.ndarray, roughness: np.ndarray, fibrosity: np.ndarray) -> Mask:
    """Mask the solid parts of `dark` that are strokes, dots or blots."""
    solid = _keep_solid(dark)
    if not solid.any():
        return solid
    regions = _Regions(solid)
    edge = regions.edge()
    edge_fraction = regions.mean(edge)

    # Pen stands alone, whereas the solid middle of a macule lies among specks, or within a larger ragged region.
    specks_nearby = _local_coverage(dark & ~_dilate(solid, FRINGE_UM))
    is_isolated = regions.mean(specks_nearby * edge) <= 255 * MAX_SPECK_FRACTION * edge_fraction
    enclosing = _Regions(dark)
    is_isolated &= regions.area >= MIN_PEN_FRACTION * regions.mean(enclosing.paint(enclosing.area))

    brightest_nearby = cv2.dilate(value, _square_kernel(FRINGE_UM + WORKING_MPP))
    min_brightness = regions.mean(value) + MIN_DARK_OUTLINE_CONTRAST
    is_outlined = regions.mean(brightest_nearby * edge) >= min_brightness * edge_fraction
    is_smooth = regions.is_smooth(roughness)
    is_long = regions.span_um >= MIN_DARK_MARK_UM
    is_black = regions.mean(value <= BLACK) >= MIN_BLACK_FRACTION

    is_dot = (regions.diameter_um >= MIN_DOT_UM) & regions.is_round() & regions.is_smooth(roughness, SMOOTH_DOT)
    is_blot = is_long & (is_black | regions.is_narrow()) & is_smooth
    is_dot_or_blot = (is_dot | is_blot) & is_isolated & is_outlined
    is_unbroken = is_smooth & (regions.span_um >= MIN_STROKE_LENGTH_IN_STAIN_UM)
    is_stroke = is_long & regions.is_band() & (is_unbroken | ((is_smooth | is_black) & is_isolated))
    return regions.paint((is_dot_or_blot | is_stroke) & ~regions.is_fibrous(fibrosity, FIBROUS))


def _is_debris(regions: "_Regions", is_on_glass: Mask, black: Mask) -> Mask:
    """Return which dark regions are coverslip edges, unscanned black, or thin lines on bare glass."""
    is_line = (regions.span_um / WORKING_MPP) ** 2 >= MIN_LINE_ASPECT * regions.area
    is_line_on_glass = is_line & is_on_glass & (regions.span_um >= MIN_DARK_MARK_UM)
    is_coverslip_edge = is_line & (regions.span_um >= MIN_COVERSLIP_EDGE_UM) & regions.is_straight()
    # An overview at high magnification can be smaller than the shortest mark, but unscanned black reaches its border.
    black_border = black.copy()
    black_border[1:-1, 1:-1] = False
    min_black = np.where(is_on_glass, MIN_UNSCANNED_BLACK_FRACTION_ON_GLASS, MIN_UNSCANNED_BLACK_FRACTION)
    is_unscanned = (regions.mean(black_border) > 0) & (regions.mean(black) >= min_black)
    return is_line_on_glass | is_coverslip_edge | is_unscanned


def _find_saturated_strokes(image: np.ndarray, hue: np.ndarray, saturation: np.ndarray, roughness: np.ndarray) -> Mask:
    """Mask the smooth, saturated and clearly outlined bands, in any colour."""
    vivid = saturation >= VIVID
    core = vivid | ((saturation >= STRONG) & ~_in_hue_range(hue, PURPLE_HUES))  # too saturated for H&E
    strokes = np.zeros_like(core)
    if not _erode(core, FRINGE_UM).any():
        return strokes
    contrast = brightest_channel(cv2.morphologyEx(image, cv2.MORPH_GRADIENT, _square_kernel(FRINGE_UM)))
    # The loosest mask takes in a stroke's pale stretches; the stricter ones part it from strong stain that it crosses.
    for coloured in (saturation >= COLOURED, core, vivid):
        regions = _Regions(_keep_solid(coloured))
        edge = regions.edge()
        sharp_edge = edge & (contrast >= MIN_OUTLINE_CONTRAST)
        is_outlined = regions.mean(sharp_edge) > MIN_OUTLINE_FRACTION * regions.mean(edge)
        is_saturated = regions.mean(core) >= MIN_CORE_FRACTION
        is_long = regions.span_um >= MIN_STROKE_LENGTH_UM
        is_candidate = is_long & is_saturated & is_outlined & regions.is_smooth(roughness)
        if is_candidate.any():
            strokes |= regions.paint(is_candidate & regions.is_band())
    return strokes


def _find_cool_marks(
    in_hue_range: Mask, known_ink: Mask, saturation: np.ndarray, roughness: np.ndarray, fibrosity: np.ndarray
) -> Mask:
    """Mask solid marks of any shape in hues that H&E lacks, unless the slide is stained in those hues."""
    tinted = saturation >= TINTED
    cool = tinted & in_hue_range
    solid = _keep_solid(cool & (saturation >= COLOURED))
    if not solid.any():
        return solid
    regions = _Regions(cool)
    mean_saturation = regions.mean(saturation)
    is_small = regions.area <= MAX_BLOT_FRACTION * np.count_nonzero(tinted)
    is_blot = (mean_saturation >= VIVID) | ((mean_saturation >= STRONG) & is_small & regions.is_smooth(roughness))
    solid &= regions.paint(regions.is_narrow() | is_blot)

    solid_regions = _Regions(solid)
    likely_pen = solid_regions.paint(solid_regions.is_smooth(roughness))
    tissue = tinted & ~_dilate(likely_pen, BLEED_UM)
    tissue_area = int(np.count_nonzero(tissue))
    if np.count_nonzero(tissue & cool) > MAX_COOL_STAIN_FRACTION * tissue_area:
        return np.zeros_like(solid)
    collagen = _find_collagen(cool & ~known_ink, solid, fibrosity, tissue_area)
    return cool & _dilate(solid & ~collagen, BLEED_UM)


def _find_collagen(cool: Mask, solid: Mask, fibrosity: np.ndarray, tissue_area: int) -> Mask:
    """Mask the regions of `cool` that are collagen: they are fibrous, or reach far beyond their solid parts."""
    regions = _Regions(cool)
    near_solid = _dilate(solid, FRINGE_UM + WORKING_MPP) | _dilate(_keep_solid(cool), WORKING_MPP)
    solid_fraction = regions.mean(near_solid)
    is_frayed = solid_fraction < MIN_SOLID_FRACTION
    if regions.area[is_frayed].sum() > MAX_COOL_FIBRE_FRACTION * tissue_area:
        is_frayed = solid_fraction < MIN_SOLID_FRACTION_ON_STAIN
    is_ragged = regions.is_fibrous(fibrosity, SLIGHTLY_FIBROUS) & (solid_fraction < MIN_SOLID_FRACTION_IF_FIBROUS)
    return regions.paint(is_frayed | is_ragged | regions.is_fibrous(fibrosity, VERY_FIBROUS))


class _Regions:
    """The connected regions of a mask at `WORKING_MPP`. Each measurement is an array with one entry for each region.

    Attributes:
        area: Each region's number of pixels.
        diameter_um: The diameter of a disc of that area.
    """

    def __init__(self, mask: Mask) -> None:
        # OpenCV's own statistics visit every pixel, and take several times as long as the labelling.
        count, labels = cv2.connectedComponents(mask.view(np.uint8))
        self.mask = mask
        self._pixel_indices = np.flatnonzero(mask)
        self._labels = labels.take(self._pixel_indices).astype(np.intp) - 1  # the region of each of those pixels
        self.area = np.bincount(self._labels, minlength=count - 1)
        self.diameter_um = WORKING_MPP * 2 * np.sqrt(self.area / np.pi)

    @cached_property
    def span_um(self) -> Floats:
        """The diagonal of each region's bounding box."""
        sides = []
        for coordinates in np.unravel_index(self._pixel_indices, self.mask.shape):
            first = np.full(len(self.area), max(self.mask.shape))
            last = np.zeros(len(self.area), np.intp)
            np.minimum.at(first, self._labels, coordinates)
            np.maximum.at(last, self._labels, coordinates)
            sides.append(last - first + 1)
        return np.asarray(WORKING_MPP * np.hypot(*sides))

    def mean(self, image: np.ndarray) -> Floats:
        """Return an image's mean within each region."""
        return self._average(image.take(self._pixel_indices))

    def paint(self, values: np.ndarray) -> np.ndarray:
        """Return an image in which each region's pixels hold its value: for booleans, a mask of the true regions."""
        image = np.zeros(self.mask.shape, values.dtype)
        image.put(self._pixel_indices, values[self._labels])
        return image

    def edge(self) -> Mask:
        """Mask the outermost pixels of all regions."""
        return self.mask & ~_erode(self.mask, WORKING_MPP)

    def is_narrow(self) -> Mask:
        """Return which regions are, for the most part, no wider than a stroke can be."""
        coverage = cv2.blur(self.mask * np.uint8(255), _square_kernel(MAX_STROKE_WIDTH_UM / 2).shape)
        return self.mean(coverage >= 255 * MIN_WIDE_COVER) <= MAX_WIDE_FRACTION

    def is_band(self) -> Mask:
        """Return which regions are narrow, long and of even width, however they bend."""
        mean_depth = self._average(self._depth)
        width = 4 * mean_depth  # exact for a band
        is_even = self._average(self._depth**2) <= MAX_STROKE_UNEVENNESS * mean_depth**2
        return is_even & self.is_narrow() & (self.area >= MIN_STROKE_ASPECT * width**2)

    def is_round(self) -> Mask:
        """Return which regions are about as compact as a disc, whose mean depth is a third of its radius."""
        radius = 3 * self._average(self._depth)
        return self.area <= MAX_DOT_SPREAD * np.pi * radius**2

    def is_straight(self) -> Mask:
        """Return which regions lie along a straight line, at any angle."""
        y, x = (coordinates - self._average(coordinates)[self._labels] for coordinates in np.nonzero(self.mask))
        var_x = self._average(x * x)
        var_y = self._average(y * y)
        covariance = self._average(x * y)
        minor_axis_variance = (var_x + var_y) / 2 - np.hypot((var_x - var_y) / 2, covariance)
        width = self.area / (self.span_um / WORKING_MPP)
        return minor_axis_variance <= MAX_LINE_SPREAD * (width**2 + 1) / 12

    def is_smooth(self, roughness: np.ndarray, limit: float = SMOOTH) -> Mask:
        """Return which regions have enough of an inside, and are smooth there. Edges are always rough."""
        inside = _erode(self.mask, FRINGE_UM)
        inside_fraction = self.mean(inside)
        return (inside_fraction >= MIN_INSIDE_FRACTION) & (self.mean(roughness * inside) <= limit * inside_fraction)

    def is_fibrous(self, fibrosity: np.ndarray, limit: float) -> Mask:
        """Return which regions are rough within, counting the clefts that lie between their fibres."""
        inside = _erode(_dilate(self.mask, WORKING_MPP), FRINGE_UM + 2 * WORKING_MPP)
        return self.mean(fibrosity * inside) > limit * self.mean(inside)

    @cached_property
    def _depth(self) -> np.ndarray:
        """Each masked pixel's distance to the edge of its region, whose outer pixels are half a pixel deep."""
        distance = cv2.distanceTransform(self.mask.view(np.uint8), cv2.DIST_L2, 3).take(self._pixel_indices)
        return np.minimum(distance, sum(self.mask.shape)) - 0.5  # a mask without an edge is infinitely deep

    def _average(self, values: np.ndarray) -> Floats:
        """Return each region's mean, given a value for each masked pixel."""
        return np.bincount(self._labels, weights=values, minlength=len(self.area)) / self.area


def _in_hue_range(hue: np.ndarray, hue_range: tuple[int, int]) -> Mask:
    start, stop = hue_range
    return (hue >= start) & (hue < stop)


def _local_coverage(mask: Mask) -> np.ndarray:
    """Return how much of each pixel's surroundings the mask covers, of 255."""
    return cv2.blur(mask * np.uint8(255), _square_kernel(BLEED_UM).shape)


def _keep_solid(mask: Mask) -> Mask:
    """Open a mask, which drops whatever is narrower than any stroke."""
    radius_um = MIN_STROKE_WIDTH_UM / 2
    return _dilate(_erode(mask, radius_um), radius_um)


def _erode(mask: Mask, radius_um: float) -> Mask:
    return cv2.erode(mask.view(np.uint8), _square_kernel(radius_um)).view(bool)


def _dilate(mask: Mask, radius_um: float) -> Mask:
    return cv2.dilate(mask.view(np.uint8), _square_kernel(radius_um)).view(bool)


def _square_kernel(radius_um: float) -> np.ndarray:
    side = 2 * int(radius_um / WORKING_MPP) + 1
    return np.ones((side, side), np.uint8)


def _downscale(image: np.ndarray, scale: float) -> np.ndarray:
    """Return the image at `scale` times its size, but never enlarged."""
    if scale >= 1:
        return image
    width = max(1, round(image.shape[1] * scale))
    height = max(1, round(image.shape[0] * scale))
    # Area averaging is needed only where interpolation would skip pixels, and is several times slower.
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)


def _resize_mask(mask: Mask, like: Pixels) -> Mask:
    height, width = like.shape[:2]
    return cv2.resize(mask.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT).view(bool)
