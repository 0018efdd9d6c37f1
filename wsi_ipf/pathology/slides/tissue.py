"""Tell tissue from glass and ink on a slide's overview, and score single patches."""

from dataclasses import dataclass
from functools import reduce

import cv2
import numpy as np

from wsi_ipf.core.arrays import Mask, Pixels
from wsi_ipf.pathology.slides.ink import find_ink

ASSUMED_MPP = 15.4  # an overview's usual scale: 32 pixels to a 492.8 µm cell

# Glass is flat, bright and at most slightly tinted. Levels are of 255.
GLASS_FLATNESS = 6
GLASS_TINT = 28
GLASS_PINKNESS = 15  # stricter, since pale eosin is also flat and bright
LEAST_GLASS_SHARE = 0.02
GLASS_SAMPLES = 256  # along the longer side

# Stain is how far a pixel's darkest channel lies below the glass.
COLOUR_WINDOW = 5  # pixels over which colour is averaged, so that sensor noise cancels
LEAST_CHROMA = 6
FAINTEST_STAIN = 12
FULL_STAIN = 48  # stronger stain counts as this, or Otsu would split dense tissue from alveolar walls

PATCH_GLASS = 220
FOCUS_LAG = 4  # pixels
FOCUS_NOISE = 20.0  # squared grey levels; keeps the noise of bare glass from looking sharp

BLOCK_PX = 3  # pixels are averaged in blocks, so that sensor noise cancels
FINEST_BLOCK_UM = 46  # in finer blocks, an alveolus would be as smooth as glass

# Widths in blocks.
TEXTURE_SCALE = 5
COLOUR_SCALE = 15  # JPEG keeps colour more coarsely than brightness
WINDOW = 9
WIDE_WINDOW = 31
NARROWEST_SECTION = 7  # an edge, a hair or a speck gives a narrower band of texture
MARGIN = 2

# Levels of 255.
TEXTURE_STEP = 1 / 16  # OpenCV takes wide medians only of bytes
LEAST_TEXTURE = 0.8
LEAST_TEXTURE_BESIDE_STRONG_STAIN = 1.8
GLASS_TEXTURE = 0.5
MIN_FAINT_CHROMA = 1.5
LEAST_TEXTURE_CHROMA = 0.35
LEAST_MEAN_DARKNESS = 2.5
LEAST_WALL_DARKNESS = 3.0
DARKEST_GLASS = 140
UNSCANNED_WHITE = 254

# Shares.
LEAST_TEXTURE_SATURATION = 0.15
LEAST_RELATIVE_TEXTURE = 0.2  # of the known tissue's
LEAST_GLASS = 0.05  # of the scanned area
LITTLE_TISSUE = 0.15  # of a window
LEAST_MISSED = 0.01  # of a section; well-stained lung has a few windows of nearly all air
RIM_COLOUR = 0.5  # of the least colour

# Multiples of the texture of the missed tissue.
RIM_TEXTURE = 0.35
WALL_DARKNESS = 2.5


@dataclass(frozen=True)
class TissueMasks:
    """What covers each pixel of an overview."""

    tissue: Mask  # never overlaps ink
    ink: Mask  # pen with its fringe, black areas and coverslip edges
    threshold: float  # tissue is darker than the glass by more than this, of 255, unless it is faint


def find_tissue(overview: Pixels, mpp: float | None) -> TissueMasks:
    """Mask tissue and ink on an overview of a whole slide, at `mpp` µm per pixel."""
    balanced = cv2.transform(overview, np.diag(255 / _glass_colour(overview))).astype(np.uint8, copy=False)
    mpp = mpp or ASSUMED_MPP
    ink, pigment = find_ink(balanced, mpp)
    stain = 255 - _darkest(balanced)
    # Shadows, bubbles and dust darken the glass too, but only stain colours it.
    stain[_chroma(cv2.blur(balanced, (COLOUR_WINDOW, COLOUR_WINDOW))) < LEAST_CHROMA] = 0
    threshold = _threshold(stain[~ink & (_darkest(overview) < UNSCANNED_WHITE)])
    tissue = (stain > threshold) | pigment
    tissue |= find_faint_tissue(overview, tissue | ink, mpp)
    return TissueMasks(tissue & ~ink, ink, threshold)


def tissue_fraction(patch: Pixels) -> float:
    """Share of a lone patch that is not glass, by a fixed cut."""
    return float(np.count_nonzero(_darkest(patch) < PATCH_GLASS) / (patch.shape[0] * patch.shape[1]))


def focus_score(patch: Pixels) -> float:
    """Sharpness: contrast between adjacent pixels over contrast a few pixels apart, so that stain and area cancel."""
    if min(patch.shape[:2]) <= FOCUS_LAG:
        return 0.0
    grey = cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY)
    return _contrast(grey, 1) / (_contrast(grey, FOCUS_LAG) + FOCUS_NOISE)


def _contrast(grey: np.ndarray, lag: int) -> float:
    """Mean squared difference between pixels `lag` apart, down and across."""
    pairs = (grey[lag:], grey[:-lag]), (grey[:, lag:], grey[:, :-lag])
    return sum(cv2.norm(a, b, cv2.NORM_L2SQR) / a.size for a, b in pairs) / 2


def _glass_colour(overview: Pixels) -> np.ndarray:
    """Colour of the brighter scanned glass; white where the slide shows none."""
    step = -(-max(overview.shape[:2]) // GLASS_SAMPLES)
    sample = cv2.blur(overview, (COLOUR_WINDOW, COLOUR_WINDOW))[::step, ::step].copy()
    level = _darkest(sample)
    scanned = level < UNSCANNED_WHITE
    flat = cv2.morphologyEx(level, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) <= GLASS_FLATNESS
    glass = scanned & flat & (level >= DARKEST_GLASS) & (_chroma(sample) <= GLASS_TINT)
    glass &= (sample[..., 0] / 2 + sample[..., 2] / 2) - sample[..., 1] <= GLASS_PINKNESS
    if np.count_nonzero(glass) <= LEAST_GLASS_SHARE * np.count_nonzero(scanned):
        return np.full(3, 255.0)
    return np.median(sample[glass & (level >= np.median(level[glass]))], axis=0)


def _threshold(stain: np.ndarray) -> float:
    """Otsu's threshold, provided that it has glass on one side and tissue on the other."""
    if not stain.size:
        return FAINTEST_STAIN
    otsu, _ = cv2.threshold(np.minimum(stain, FULL_STAIN)[None], 0, 255, cv2.THRESH_OTSU)
    paler = stain[stain <= otsu]
    splits_tissue = not paler.size or paler.mean() > FAINTEST_STAIN
    return float(FAINTEST_STAIN if splits_tissue else max(otsu, FAINTEST_STAIN))


def _darkest(image: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(image)
    return np.minimum(np.minimum(red, green), blue)


def _chroma(image: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(image)
    return np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)


def find_faint_tissue(overview: Pixels, known: Mask, mpp: float) -> Mask:
    """Mask the tissue of each section of which `known` misses a part. Other sections are left blank."""
    height, width = known.shape
    block_px = max(BLOCK_PX, round(FINEST_BLOCK_UM / mpp))
    if min(height, width) < NARROWEST_SECTION * block_px:
        return np.zeros_like(known)
    blocks = _block_means(overview, block_px)
    texture = _texture(blocks)
    known_share = _mean(_block_means(known.view(np.uint8), block_px), WINDOW)
    is_known = known_share >= LITTLE_TISSUE
    missed = _eroded((texture >= _least_texture(texture[is_known])) & ~is_known)
    if not missed.any():
        return np.zeros_like(known)
    colour = _colour(blocks, texture)
    missed &= _eroded(colour >= 1)
    if not missed.any():
        return np.zeros_like(known)

    missed_texture = float(np.median(texture[missed]))
    cores = _eroded((texture >= RIM_TEXTURE * missed_texture) & (colour >= RIM_COLOUR))
    count, labels = cv2.connectedComponents(cores.view(np.uint8))
    is_faint = np.bincount(labels[missed], minlength=count) >= LEAST_MISSED * np.bincount(labels.ravel())
    sections = cv2.dilate(
        (cores & is_faint[labels.astype(np.intp)]).view(np.uint8), _square(NARROWEST_SECTION + 2 * MARGIN)
    )

    # Most stains absorb green. Its closing is the glass that shows between the walls.
    glass = cv2.morphologyEx(cv2.extractChannel(blocks, 1), cv2.MORPH_CLOSE, _square(WIDE_WINDOW))
    darkness = max(LEAST_WALL_DARKNESS, WALL_DARKNESS * missed_texture)
    limit = (sections * (glass - darkness)).clip(0).astype(np.uint8)
    return overview[..., 1] < cv2.resize(limit, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)


def _texture(blocks: np.ndarray) -> np.ndarray:
    """Return the median local contrast that the channels share, which sensor noise does not add to."""
    red, green, blue = cv2.split(blocks - _mean(blocks, TEXTURE_SCALE))
    contrast = np.sqrt((green * (red + blue) / 2).clip(0))
    steps = cv2.convertScaleAbs(contrast, alpha=1 / TEXTURE_STEP)
    return cv2.medianBlur(steps, WINDOW) * np.float32(TEXTURE_STEP)


def _least_texture(of_known_tissue: np.ndarray) -> float:
    """Return the texture that faint tissue must have. Around strong stain, the glass holds specks of it."""
    if not of_known_tissue.size:
        return LEAST_TEXTURE
    relative = LEAST_RELATIVE_TEXTURE * np.median(of_known_tissue)
    return float(np.clip(relative, LEAST_TEXTURE, LEAST_TEXTURE_BESIDE_STRONG_STAIN))


def _colour(blocks: np.ndarray, texture: np.ndarray) -> np.ndarray:
    """Return how coloured each block's window is, where 1 is the least that shows a stain.

    The colour is that of its texture, or its difference from the glass if the slide shows any.
    """
    level = reduce(np.minimum, cv2.split(blocks))
    saturation = _texture_saturation(blocks, level)
    colour = saturation * np.minimum(1 / LEAST_TEXTURE_SATURATION, texture / LEAST_TEXTURE_CHROMA)
    scanned = _eroded((level >= DARKEST_GLASS) & (level < UNSCANNED_WHITE))
    smooth = scanned & (texture < GLASS_TEXTURE)
    if np.count_nonzero(smooth) <= LEAST_GLASS * np.count_nonzero(scanned):
        return colour
    glass = np.median(blocks[smooth], axis=0)
    balanced = cv2.split(cv2.transform(_mean(blocks, WINDOW), np.diag(255 / glass)))
    chroma = reduce(np.maximum, balanced) - reduce(np.minimum, balanced)
    return np.maximum(colour, chroma / MIN_FAINT_CHROMA) * (balanced[1] <= 255 - LEAST_MEAN_DARKNESS)


def _texture_saturation(blocks: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Return how unequally the channels vary. Stain darkens some more than others, and noise and shade all alike."""
    detail = cv2.split(blocks - _mean(blocks, COLOUR_SCALE))
    # Each block has one vote, so that strong stain does not colour the dirt beside it.
    weight = np.sign(sum(detail)) / (reduce(np.maximum, map(np.abs, detail)) + GLASS_TEXTURE)
    near_unscanned = cv2.dilate(_mean(level, COLOUR_SCALE), _square(2 * COLOUR_SCALE - 1)) > UNSCANNED_WHITE - 0.5
    weight[near_unscanned] = 0  # the step from tinted glass to white is coloured too
    shares = [_mean(channel * weight, WIDE_WINDOW) for channel in detail]
    greatest = reduce(np.maximum, shares)
    return np.asarray((greatest - reduce(np.minimum, shares)) / np.maximum(greatest, 0.01))


def _block_means(image: np.ndarray, block_px: int) -> np.ndarray:
    """Return the blocks' means unrounded, as faint texture is about one level strong."""
    rows, columns = (side // block_px for side in image.shape[:2])
    strips = image[: rows * block_px, : columns * block_px].reshape(rows, block_px, -1).sum(1, dtype=np.float32)
    strips = strips.reshape(rows, columns * block_px, *image.shape[2:])
    return cv2.resize(strips, (columns, rows), interpolation=cv2.INTER_AREA) / block_px


def _mean(image: np.ndarray, side: int) -> np.ndarray:
    return cv2.blur(image, (side, side))


def _eroded(mask: Mask) -> Mask:
    """Return the parts of the mask that lie deep enough inside it to be the core of a section."""
    return cv2.erode(mask.view(np.uint8), _square(NARROWEST_SECTION), borderValue=(0,)).view(bool)


def _square(side: int) -> np.ndarray:
    return np.ones((side, side), np.uint8)
