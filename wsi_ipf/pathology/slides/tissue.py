"""Tell tissue from glass and ink on a slide's overview, and score single patches.

Most tissue is found by a threshold on how much darker it is than the glass. No such threshold tells faded or faintly
stained tissue from shaded or tinted glass, so that is found by texture: glass is smooth, and noise and dirt are grey or
sparse. Only tissue is both textured and coloured throughout.
"""

import math
from dataclasses import dataclass
from functools import reduce

import cv2
import numpy as np

from wsi_ipf.core.arrays import Mask, Pixels
from wsi_ipf.pathology.slides.colour import chroma, darkest_channel
from wsi_ipf.pathology.slides.ink import find_ink

ASSUMED_MPP = 15.4  # an overview's usual scale: 32 pixels to a 492.8 µm cell

# Glass is flat, bright and at most slightly tinted. Grey levels are of 255 throughout.
MIN_GLASS_LEVEL = 140
UNSCANNED_WHITE = 254
MAX_GLASS_GRADIENT = 6
MAX_GLASS_CHROMA = 28
MAX_GLASS_PINKNESS = 15  # stricter, since pale eosin is also flat and bright
MIN_GLASS_FRACTION = 0.02  # of the scanned area
GLASS_SAMPLES = 256  # along the longer side

# Stain is how far a pixel's darkest channel lies below the glass.
COLOUR_WINDOW_PX = 5  # colour is averaged over this, so that sensor noise cancels
MIN_STAIN_CHROMA = 6
MIN_STAIN = 12
MAX_STAIN = 48  # stronger stain counts as this, or Otsu would split dense tissue from alveolar walls

# Single patches.
PATCH_GLASS_LEVEL = 220
FOCUS_LAG_PX = 4
FOCUS_NOISE = 20.0  # squared grey levels; keeps the noise of bare glass from looking sharp

# Faint tissue is judged on blocks of pixels, whose means cancel sensor noise.
MIN_BLOCK_PX = 3
MIN_BLOCK_UM = 46  # in finer blocks, an alveolus would be as smooth as glass
TEXTURE_SCALE_BLOCKS = 5
COLOUR_SCALE_BLOCKS = 15  # JPEG keeps colour more coarsely than brightness
WINDOW_BLOCKS = 9
WIDE_WINDOW_BLOCKS = 31
MIN_SECTION_BLOCKS = 7  # an edge, a hair or a speck gives a narrower band of texture
MARGIN_BLOCKS = 2

# The texture of faint tissue, in grey levels.
TEXTURE_STEP = 1 / 16  # OpenCV takes wide medians only of bytes
MAX_GLASS_TEXTURE = 0.5
MIN_TEXTURE = 0.8
MIN_TEXTURE_BESIDE_STRONG_STAIN = 1.8
MIN_RELATIVE_TEXTURE = 0.2  # a fraction of the known tissue's

# The colour of faint tissue: that of its texture, or its difference from the glass.
MIN_TEXTURE_SATURATION = 0.15  # of 1
MIN_TEXTURE_CHROMA = 0.35
MIN_FAINT_CHROMA = 1.5
MIN_MEAN_DARKNESS = 2.5
MIN_SMOOTH_GLASS_FRACTION = 0.05  # of the scanned area

# From the blocks that the threshold missed to whole sections and their walls.
MIN_KNOWN_FRACTION = 0.15  # of a window; with less tissue than this, it counts as missed
MIN_MISSED_FRACTION = 0.01  # of a section; well-stained lung has a few windows of nearly all air
RIM_COLOUR_RATIO = 0.5  # times the minimum colour
RIM_TEXTURE_RATIO = 0.35  # times the texture of the missed tissue
WALL_DARKNESS_RATIO = 2.5  # times the texture of the missed tissue
MIN_WALL_DARKNESS = 3.0  # grey levels

# The section is the tissue with its air spaces.
CRACK_UM = 60  # a narrower gap is part of any tissue
ALVEOLUS_UM = 200  # a narrower gap is part of airy tissue
MIN_WALL_UM2 = 1000  # a smaller piece is a speck, and bounds no alveolus
AIRY_WINDOW_UM = 500
MAX_AIRY_TISSUE_FRACTION = 0.45  # of the section in that window
MAX_AIR_SPACE_UM2 = 1e6  # a larger hole is glass, even if tissue surrounds it
RIM_WINDOW_PX = 5


@dataclass(frozen=True)
class TissueMasks:
    """What covers each pixel of an overview."""

    tissue: Mask  # never overlaps ink
    ink: Mask  # pen with its fringe, black areas and coverslip edges
    threshold: float  # tissue is darker than the glass by more than this, of 255, unless it is faint


def find_tissue(overview: Pixels, mpp: float | None) -> TissueMasks:
    """Mask tissue and ink on an RGB overview of a whole slide, at `mpp` µm per pixel, or `ASSUMED_MPP` if None."""
    mpp = mpp or ASSUMED_MPP
    balanced = _white_balance(overview, _estimate_glass_colour(overview)).astype(np.uint8, copy=False)
    ink, pigment = find_ink(balanced, mpp)
    stain = 255 - darkest_channel(balanced)
    # Shadows, bubbles and dust darken the glass too, but only stain colours it.
    stain[chroma(_box_blur(balanced, COLOUR_WINDOW_PX)) < MIN_STAIN_CHROMA] = 0
    is_scanned = darkest_channel(overview) < UNSCANNED_WHITE
    threshold = _choose_threshold(stain[~ink & is_scanned])
    tissue = (stain > threshold) | pigment
    tissue |= _find_faint_tissue(overview, known=tissue | ink, mpp=mpp)
    return TissueMasks(tissue & ~ink, ink, threshold)


def _estimate_glass_colour(overview: Pixels) -> np.ndarray:
    """Return the RGB of the brighter half of the scanned glass, or white if the slide shows none."""
    step = math.ceil(max(overview.shape[:2]) / GLASS_SAMPLES)
    sample = _box_blur(overview, COLOUR_WINDOW_PX)[::step, ::step].copy()
    darkest = darkest_channel(sample)
    is_scanned = darkest < UNSCANNED_WHITE
    is_flat = cv2.morphologyEx(darkest, cv2.MORPH_GRADIENT, _square_kernel(3)) <= MAX_GLASS_GRADIENT
    pinkness = (sample[..., 0] / 2 + sample[..., 2] / 2) - sample[..., 1]
    is_neutral = (chroma(sample) <= MAX_GLASS_CHROMA) & (pinkness <= MAX_GLASS_PINKNESS)
    is_glass = is_scanned & is_flat & is_neutral & (darkest >= MIN_GLASS_LEVEL)
    if np.count_nonzero(is_glass) <= MIN_GLASS_FRACTION * np.count_nonzero(is_scanned):
        return np.full(3, 255.0)
    is_brighter = darkest >= np.median(darkest[is_glass])
    return np.median(sample[is_glass & is_brighter], axis=0)


def _choose_threshold(stain: np.ndarray) -> float:
    """Return Otsu's threshold if it has glass on one side and tissue on the other, or else `MIN_STAIN`."""
    if not stain.size:
        return MIN_STAIN
    otsu, _ = cv2.threshold(np.minimum(stain, MAX_STAIN)[None], 0, 255, cv2.THRESH_OTSU)
    paler = stain[stain <= otsu]
    splits_tissue = not paler.size or paler.mean() > MIN_STAIN
    return float(MIN_STAIN if splits_tissue else max(otsu, MIN_STAIN))


# Faint tissue.


def _find_faint_tissue(overview: Pixels, known: Mask, mpp: float) -> Mask:
    """Mask the tissue of each section of which `known` misses a part. Other sections are left blank."""
    height, width = known.shape
    block_px = max(MIN_BLOCK_PX, round(MIN_BLOCK_UM / mpp))
    if min(height, width) < MIN_SECTION_BLOCKS * block_px:
        return np.zeros_like(known)
    blocks = _block_means(overview, block_px)
    texture = _measure_texture(blocks)
    known_fraction = _box_blur(_block_means(known.view(np.uint8), block_px), WINDOW_BLOCKS)
    is_known = known_fraction >= MIN_KNOWN_FRACTION
    missed = _erode_to_cores((texture >= _min_faint_texture(texture[is_known])) & ~is_known)
    if not missed.any():
        return np.zeros_like(known)
    colour = _measure_colour(blocks, texture)
    missed &= _erode_to_cores(colour >= 1)
    if not missed.any():
        return np.zeros_like(known)

    missed_texture = float(np.median(texture[missed]))
    cores = _erode_to_cores((texture >= RIM_TEXTURE_RATIO * missed_texture) & (colour >= RIM_COLOUR_RATIO))
    sections = _grow_faint_sections(cores, missed)

    # Most stains absorb green. Its closing is the glass that shows between the walls.
    glass = cv2.morphologyEx(cv2.extractChannel(blocks, 1), cv2.MORPH_CLOSE, _square_kernel(WIDE_WINDOW_BLOCKS))
    wall_darkness = max(MIN_WALL_DARKNESS, WALL_DARKNESS_RATIO * missed_texture)
    green_limit = (sections * (glass - wall_darkness)).clip(0).astype(np.uint8)
    return overview[..., 1] < cv2.resize(green_limit, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)


def _grow_faint_sections(cores: Mask, missed: Mask) -> np.ndarray:
    """Return a uint8 mask of the sections whose cores hold enough missed blocks, each with a margin."""
    count, labels = cv2.connectedComponents(cores.view(np.uint8))
    missed_areas = np.bincount(labels[missed], minlength=count)
    is_faint = missed_areas >= MIN_MISSED_FRACTION * np.bincount(labels.ravel())
    faint_cores = cores & is_faint[labels.astype(np.intp)]
    return cv2.dilate(faint_cores.view(np.uint8), _square_kernel(MIN_SECTION_BLOCKS + 2 * MARGIN_BLOCKS))


def _measure_texture(blocks: np.ndarray) -> np.ndarray:
    """Return the median local contrast that the channels share, which sensor noise does not add to."""
    red, green, blue = cv2.split(blocks - _box_blur(blocks, TEXTURE_SCALE_BLOCKS))
    contrast = np.sqrt((green * (red + blue) / 2).clip(0))
    steps = cv2.convertScaleAbs(contrast, alpha=1 / TEXTURE_STEP)
    return cv2.medianBlur(steps, WINDOW_BLOCKS) * np.float32(TEXTURE_STEP)


def _min_faint_texture(known_texture: np.ndarray) -> float:
    """Return the texture that faint tissue must have. Around strong stain, the glass holds specks of it."""
    if not known_texture.size:
        return MIN_TEXTURE
    relative = MIN_RELATIVE_TEXTURE * np.median(known_texture)
    return float(np.clip(relative, MIN_TEXTURE, MIN_TEXTURE_BESIDE_STRONG_STAIN))


def _measure_colour(blocks: np.ndarray, texture: np.ndarray) -> np.ndarray:
    """Return how coloured each block's window is, where 1 is the least that shows a stain.

    The colour is that of its texture, or its difference from the glass if the slide shows any.
    """
    darkest = darkest_channel(blocks)
    saturation = _measure_texture_saturation(blocks, darkest)
    texture_colour = saturation * np.minimum(1 / MIN_TEXTURE_SATURATION, texture / MIN_TEXTURE_CHROMA)
    is_scanned = _erode_to_cores((darkest >= MIN_GLASS_LEVEL) & (darkest < UNSCANNED_WHITE))
    is_glass = is_scanned & (texture < MAX_GLASS_TEXTURE)
    if np.count_nonzero(is_glass) <= MIN_SMOOTH_GLASS_FRACTION * np.count_nonzero(is_scanned):
        return texture_colour
    glass_colour = np.median(blocks[is_glass], axis=0)
    balanced = _white_balance(_box_blur(blocks, WINDOW_BLOCKS), glass_colour)
    is_darker_than_glass = balanced[..., 1] <= 255 - MIN_MEAN_DARKNESS
    return np.maximum(texture_colour, chroma(balanced) / MIN_FAINT_CHROMA) * is_darker_than_glass


def _measure_texture_saturation(blocks: np.ndarray, darkest: np.ndarray) -> np.ndarray:
    """Return how unequally the channels vary. Stain darkens some more than others, and noise and shade all alike."""
    details = cv2.split(blocks - _box_blur(blocks, COLOUR_SCALE_BLOCKS))
    # Each block has one vote, so that strong stain does not colour the dirt beside it.
    largest_detail = reduce(np.maximum, map(np.abs, details))
    weight = np.sign(sum(details)) / (largest_detail + MAX_GLASS_TEXTURE)
    brightest_nearby = cv2.dilate(_box_blur(darkest, COLOUR_SCALE_BLOCKS), _square_kernel(2 * COLOUR_SCALE_BLOCKS - 1))
    weight[brightest_nearby > UNSCANNED_WHITE - 0.5] = 0  # the step from tinted glass to white is coloured too
    variations = [_box_blur(detail * weight, WIDE_WINDOW_BLOCKS) for detail in details]
    largest = reduce(np.maximum, variations)
    smallest = reduce(np.minimum, variations)
    return np.asarray((largest - smallest) / np.maximum(largest, 0.01))


def _block_means(image: np.ndarray, block_px: int) -> np.ndarray:
    """Return the blocks' means unrounded, as faint texture is about one grey level strong."""
    rows, columns = (side // block_px for side in image.shape[:2])
    cropped = image[: rows * block_px, : columns * block_px]
    row_sums = cropped.reshape(rows, block_px, -1).sum(1, dtype=np.float32)
    row_sums = row_sums.reshape(rows, columns * block_px, *image.shape[2:])
    return cv2.resize(row_sums, (columns, rows), interpolation=cv2.INTER_AREA) / block_px


def _erode_to_cores(mask: Mask) -> Mask:
    """Return the parts of a mask of blocks that lie deep enough inside it to be the core of a section."""
    return cv2.erode(mask.view(np.uint8), _square_kernel(MIN_SECTION_BLOCKS), borderValue=(0,)).view(bool)


def _white_balance(image: np.ndarray, glass_colour: np.ndarray) -> np.ndarray:
    return cv2.transform(image, np.diag(255 / glass_colour))


def _box_blur(image: np.ndarray, side: int) -> np.ndarray:
    return cv2.blur(image, (side, side))


def _square_kernel(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)


# The section.


def find_section(tissue: Mask, mpp: float) -> Mask:
    """Mask the section, which is the tissue with the air spaces inside it, given a tissue mask at `mpp` µm a pixel.

    Alveoli lie open at a cut edge, and wherever the mask has missed a thin wall, so wide gaps are closed in airy
    tissue. Beside solid tissue such a gap is glass.
    """
    max_hole_px = MAX_AIR_SPACE_UM2 / mpp**2
    section = _fill_holes(close_gaps(tissue, CRACK_UM / 2 / mpp), max_hole_px)
    widely_closed = close_gaps(_drop_specks(section, MIN_WALL_UM2 / mpp**2), ALVEOLUS_UM / 2 / mpp)
    window_px = max(1, round(AIRY_WINDOW_UM / mpp))
    tissue_nearby, section_nearby = (_box_blur(mask.astype(np.float32), window_px) for mask in (tissue, widely_closed))
    is_airy = tissue_nearby < MAX_AIRY_TISSUE_FRACTION * section_nearby
    return _fill_holes(section | (widely_closed & is_airy), max_hole_px)


def trim_rim(section: Mask, overview: Pixels) -> Mask:
    """Drop the section's outermost pixels that are mostly glass, being less than half as dark as those inside them."""
    if section.all():
        return section
    darkest = darkest_channel(overview).astype(np.float32)
    darkness = np.median(darkest[~section]) - darkest
    inner = cv2.erode(section.view(np.uint8), _square_kernel(3))
    inner_share = _box_blur(inner.astype(np.float32), RIM_WINDOW_PX)
    is_dark = 2 * darkness * inner_share >= _box_blur(darkness * inner, RIM_WINDOW_PX)
    return section & (inner.view(bool) | is_dark)


def close_gaps(mask: Mask, radius: float) -> Mask:
    """Return the mask's morphological closing, which fills every gap that a disc of this radius does not fit."""
    margin = min(int(radius), max(mask.shape)) + 2
    background = np.pad(~mask, margin, constant_values=True)
    dilated = cv2.distanceTransform(background.view(np.uint8), cv2.DIST_L2, 5) <= radius
    closed = cv2.distanceTransform(dilated.view(np.uint8), cv2.DIST_L2, 5) > radius
    return mask | closed[margin:-margin, margin:-margin]


def _drop_specks(mask: Mask, min_area: float) -> Mask:
    """Return the mask without its pieces of fewer than `min_area` pixels."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return mask & (stats[:, cv2.CC_STAT_AREA] >= min_area)[labels.astype(np.intp)]


def _fill_holes(mask: Mask, max_area: float) -> Mask:
    """Return the mask with its holes of up to `max_area` pixels filled. What reaches the image's edge is no hole."""
    background = np.pad(~mask, 1, constant_values=True)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(background.view(np.uint8), connectivity=4)
    is_filled = stats[:, cv2.CC_STAT_AREA] <= max_area
    is_filled[labels[0, 0]] = False
    return mask | is_filled[labels[1:-1, 1:-1].astype(np.intp)]


# Single patches.


def tissue_fraction(patch: Pixels) -> float:
    """Return the fraction of a patch that is not glass, by a fixed threshold, for a patch that has no slide."""
    tissue_pixels = np.count_nonzero(darkest_channel(patch) < PATCH_GLASS_LEVEL)
    return float(tissue_pixels / (patch.shape[0] * patch.shape[1]))


def focus_score(patch: Pixels) -> float:
    """Return a patch's sharpness, which falls towards 0 with blur.

    It is the contrast between adjacent pixels over the contrast a few pixels apart, so that stain and area cancel.
    """
    if min(patch.shape[:2]) <= FOCUS_LAG_PX:
        return 0.0
    grey = cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY)
    return _contrast(grey, lag=1) / (_contrast(grey, FOCUS_LAG_PX) + FOCUS_NOISE)


def _contrast(grey: np.ndarray, lag: int) -> float:
    """Return the mean squared difference between pixels that are `lag` apart, down and across."""
    pairs = (grey[lag:], grey[:-lag]), (grey[:, lag:], grey[:, :-lag])
    return sum(cv2.norm(first, second, cv2.NORM_L2SQR) / first.size for first, second in pairs) / 2
