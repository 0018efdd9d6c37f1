"""Laying two fingerprints over each other, and deciding whether they show the same tissue."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats, Mask
from wsi_ipf.workflow.likeness.fingerprints import CLEAR_LEVEL, FAINT_LEVEL, OWN_BLUR, Picture, Sketch, blurred

PATCH_LIKENESS, SLIDE_LIKENESS = 0.7, 0.6  # the least of a copy; chance comes closer on a patch's few pixels
MOST_CONFLICT = 0.2
LEAST_OVERLAP = 0.35  # of the texture of the image that has less
AMPLE_PX = 700  # chance agrees better on fewer pixels than these, so that counts for less
HOPELESS = 0.1  # a correlation that no refinement brings up to a copy's
SMOOTHING_PX = 0.4  # of detail that resampling does not keep
DIRECTIONS = np.array([(math.cos(angle), math.sin(angle)) for angle in np.arange(8) * math.pi / 8], np.float32)
DETAIL_PX = 1.2
EDGE_COHERENCE = 0.6
REFINEMENT = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-3)


class Agreement(NamedTuple):
    is_copy: bool = False
    likeness: float = 0.0  # the correlation of the textures where they overlap
    conflict: float = 0.0  # of slides that are alike: the share of the outline that the other has elsewhere


def agreement(first: Sketch, second: Sketch, placing: Floats) -> Agreement:
    """`placing` is a 2 x 3 matrix that takes a point of the first to about its place in the second."""
    zoom = math.sqrt(abs(np.linalg.det(placing[:, :2])))
    if first.of_slide != second.of_slide or not 0.25 < zoom < 4:
        return Agreement()
    if zoom < 1:  # the coarser one sets the scale
        first, second, placing, zoom = second, first, np.asarray(cv2.invertAffineTransform(placing)), 1 / zoom
    fixed, moving = blurred(first.texture(), SMOOTHING_PX), blurred(second.texture(), SMOOTHING_PX * zoom)
    if (rough := _likeness(fixed, moving, placing)) < HOPELESS:
        return Agreement(False, rough)
    with suppress(cv2.error):  # it did not converge, so the rough placing stands
        start = placing.astype(np.float32)
        no_mask: Any = None  # OpenCV's stubs allow None only without the last argument
        placing = np.asarray(cv2.findTransformECC(fixed, moving, start, cv2.MOTION_AFFINE, REFINEMENT, no_mask, 1)[1])
    likeness = _likeness(fixed, moving, placing)
    if not first.of_slide:
        return Agreement(likeness >= PATCH_LIKENESS, likeness)
    if likeness < SLIDE_LIKENESS:
        return Agreement(False, likeness)
    conflict = _conflict(first, second, placing, zoom)
    return Agreement(conflict <= MOST_CONFLICT, likeness, conflict)


def _likeness(fixed: Picture, moving: Picture, placing: Floats) -> float:
    moved = _placed(moving, placing, fixed, cv2.INTER_CUBIC)
    shared = _inner(_textured(fixed) & _textured(moved) & _frame(moving, placing, fixed))
    area, moving_area = np.count_nonzero(shared), np.count_nonzero(_textured(moving))
    smaller = min(np.count_nonzero(_textured(fixed)), moving_area / max(1e-6, abs(np.linalg.det(placing[:, :2]))))
    if area <= LEAST_OVERLAP * smaller:
        return 0.0
    slopes = _slopes(fixed), _slopes(moved)
    # Any two edges agree across their length. So plain edges are left out, and the worst direction counts.
    shared &= ~(_on_edge(*slopes[0]) & _on_edge(*slopes[1]))
    ours, theirs = (DIRECTIONS @ np.stack([across[shared], down[shared]]) for across, down in slopes)
    scale = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    correlation = float(((ours * theirs).sum(axis=1) / (scale + 1e-6)).min())
    return math.tanh(math.atanh(0.999 * correlation) * math.sqrt(min(1, np.count_nonzero(shared) / AMPLE_PX)))


def _slopes(picture: Picture) -> tuple[Picture, Picture]:
    detail = picture - blurred(picture, DETAIL_PX)  # round glands look alike, but their cells do not
    return np.asarray(cv2.Sobel(detail, -1, 1, 0)), np.asarray(cv2.Sobel(detail, -1, 0, 1))


def _on_edge(across: Picture, down: Picture) -> Mask:
    """Where the slopes nearby all run one way."""
    xx, yy, xy = (blurred(product, DETAIL_PX) for product in (across * across, down * down, across * down))
    return np.hypot(xx - yy, 2 * xy) > EDGE_COHERENCE * (xx + yy)


def _conflict(first: Sketch, second: Sketch, placing: Floats, zoom: float) -> float:
    """Judged by the outline that fares better, as one scan may lack a piece, or have gained a pen mark."""
    pair = first, Sketch(True, _placed(_coarsened(second.levels, zoom), placing, first.levels, cv2.INTER_CUBIC))
    frame = _frame(second.levels, placing, first.levels)
    clear = [sketch.levels >= CLEAR_LEVEL for sketch in pair]
    bare = [sketch.levels < FAINT_LEVEL for sketch in pair]
    disputed = _grown(((clear[0] & bare[1]) | (clear[1] & bare[0])) & frame, 2)
    outlines = [_outline(sketch.tissue()) & _inner(frame) for sketch in pair]
    return min(float(disputed[outline].mean()) if outline.any() else 0.0 for outline in outlines)


def _coarsened(levels: Picture, zoom: float) -> Picture:
    """As sharp as it would be in a fingerprint with pixels `zoom` times as large."""
    return blurred(levels, 0.01 + OWN_BLUR * math.sqrt(max(0, zoom**2 - 1)))


def _outline(tissue: Mask) -> Mask:
    contours, _ = cv2.findContours(tissue.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return np.asarray(cv2.drawContours(np.zeros(tissue.shape, np.uint8), contours, -1, (1,))) > 0


def _textured(texture: Picture) -> Mask:
    return np.asarray(cv2.blur(np.abs(texture), (3, 3))) > 0.1


def _grown(mask: Mask, reach: int) -> Mask:
    return np.asarray(cv2.dilate(mask.view(np.uint8), np.ones((2 * reach + 1,) * 2, np.uint8))) > 0


def _inner(mask: Mask) -> Mask:
    return np.asarray(cv2.erode(mask.view(np.uint8), np.ones((3, 3), np.uint8), borderValue=(0,))) > 0


def _frame(picture: Picture, placing: Floats, onto: Picture) -> Mask:
    return _placed(np.ones_like(picture), placing, onto) > 0.99


def _placed(picture: Picture, placing: Floats, onto: Picture, method: int = cv2.INTER_LINEAR) -> Picture:
    return np.asarray(cv2.warpAffine(picture, placing, onto.shape[::-1], flags=method | cv2.WARP_INVERSE_MAP))
