"""Tell tissue from glass and ink on a slide's overview, and score single patches."""

from dataclasses import dataclass

import cv2
import numpy as np

from wsi_ipf.core.arrays import Mask, Pixels
from wsi_ipf.pathology.slides.faint_tissue import DARKEST_GLASS, UNSCANNED_WHITE, find_faint_tissue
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


@dataclass(frozen=True)
class Masks:
    """What covers each pixel of an overview."""

    tissue: Mask  # never overlaps ink
    ink: Mask  # pen with its fringe, black areas and coverslip edges
    threshold: float  # tissue is darker than the glass by more than this, of 255, unless it is faint


def find_tissue(overview: Pixels, mpp: float | None) -> Masks:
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
    return Masks(tissue & ~ink, ink, threshold)


def stained_share(patch: Pixels) -> float:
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
