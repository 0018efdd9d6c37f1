"""The strongest spots of a fingerprint, each with a code of its surroundings that survives turning and mirroring.

Places are complex numbers, x + iy, so that turning and scaling are one multiplication.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Ints, Mask
from wsi_ipf.workflow.likeness.fingerprints import OWN_BLUR, Picture, Sketch, blurred

Places = NDArray[np.complex64]

# A copy may be a crop, whose spots are larger: so they are sought at several scales.
PATCH_SCALES, PATCH_SPOTS = (0.87, 1.03, 1.22), 16
SLIDE_SCALES, SLIDE_SPOTS = (1.0, 1.2, 1.44, 1.73, 2.07), 100
BORDER_PX = 4  # no spot lies nearer to the edge; pictures are also stacked this far apart
FAINTEST_SPOT = 0.05
BATCH = 256
CODE_BLUR, SPOT_BLUR, SURROUND_BLUR = 0.95, 1.1, 2.0  # in pixels, at scale 1

CODE_BITS = 64
RINGS = ((2.2, 10), (3.6, 14), (5.0, 18), (6.4, 22))  # radius and points: a bit for each point
POINTS = np.concatenate([r * np.exp(2j * np.pi * np.arange(n) / n) for r, n in RINGS]).astype(np.complex64)


class Landmarks(NamedTuple):
    owner: Ints  # the number of its fingerprint
    place: Places
    heading: Places  # as long as the scale at which it was found
    mirrored: Mask
    code: NDArray[np.uint64]

    def take(self, chosen: Ints) -> "Landmarks":
        return Landmarks._make(column[chosen] for column in self)


def landmarks_of(fingerprints: Sequence[str]) -> Landmarks:
    found = []
    for start in range(0, len(fingerprints), BATCH):
        patches = {}
        for number, sketch in enumerate(map(Sketch.read, fingerprints[start : start + BATCH]), start):
            if sketch.of_slide:
                found += _find({number: sketch.texture()}, SLIDE_SCALES, SLIDE_SPOTS)
            else:
                patches[number] = sketch.texture()
        if patches:
            found += _find(patches, PATCH_SCALES, PATCH_SPOTS)
    kinds = (np.int64, np.complex64, np.complex64, np.bool_, np.uint64)
    nothing = Landmarks._make(np.empty(0, kind) for kind in kinds)
    return Landmarks(*map(np.concatenate, zip(nothing, *found, strict=True)))


def _find(textures: dict[int, Picture], scales: Sequence[float], count: int) -> list[Landmarks]:
    """Pictures of one size are stacked into a tall one, which takes a fraction of the time."""
    padded = np.pad(np.stack(list(textures.values())), ((0, 0), (BORDER_PX,) * 2, (BORDER_PX,) * 2))
    allowed = np.zeros(padded.shape, bool)
    allowed[:, 2 * BORDER_PX : -2 * BORDER_PX, 2 * BORDER_PX : -2 * BORDER_PX] = True
    _, rows, columns = padded.shape
    tall, owners, found = padded.reshape(-1, columns), np.array(list(textures)), []
    for scale in scales:
        surround = blurred(tall, SURROUND_BLUR * scale)
        response = _blurred_to(tall, SPOT_BLUR * scale) - surround
        y, x = _strongest_spots(np.abs(response), allowed.reshape(tall.shape), rows, count)
        if len(y):
            place = _summits(response, y, x)
            heading, mirrored, code = _describe(_blurred_to(tall, CODE_BLUR * scale) - surround, place, scale)
            corner = BORDER_PX + 1j * (y // rows * rows + BORDER_PX)
            found.append(Landmarks(owners[y // rows], (place - corner).astype(np.complex64), heading, mirrored, code))
    return found


def _blurred_to(picture: Picture, sigma: float) -> Picture:
    return blurred(picture, math.sqrt(sigma**2 - OWN_BLUR**2))


def _strongest_spots(strength: Picture, allowed: Mask, rows: int, count: int) -> tuple[Ints, Ints]:
    """Up to `count` in each picture of `rows` rows."""
    peaks = (strength == cv2.dilate(strength, np.ones((3, 3), np.uint8))) & (strength > FAINTEST_SPOT) & allowed
    y, x = np.divmod(np.flatnonzero(peaks), peaks.shape[1])
    chosen = best_of_each(y // rows, strength[y, x], count)
    return y[chosen], x[chosen]


def best_of_each(group: Ints, merit: np.ndarray, count: int) -> Ints:
    """Indices of the `count` best members of each group, group by group."""
    order = np.lexsort((-merit, group))
    ordered = group[order]
    return order[np.arange(len(order)) - np.searchsorted(ordered, ordered) < count]


def _summits(response: Picture, y: Ints, x: Ints) -> Places:
    """Between pixels, from a parabola along each axis."""

    def offset(before: Picture, after: Picture) -> Picture:
        curvature = before + after - 2 * response[y, x]
        return np.divide(before - after, 2 * curvature, np.zeros_like(before), where=curvature != 0)

    across, down = offset(response[y, x - 1], response[y, x + 1]), offset(response[y - 1, x], response[y + 1, x])
    return (x + across + 1j * (y + down)).astype(np.complex64)


def _describe(picture: Picture, place: Places, scale: float) -> tuple[Places, Mask, NDArray[np.uint64]]:
    """The surroundings are read facing their brighter side, and mirrored so that their twist is always the same."""

    def read(offsets: Places) -> Picture:
        points = (place[:, None] + offsets).view(np.float32).reshape(len(place), CODE_BITS, 2)
        return np.asarray(cv2.remap(picture, points[..., 0].copy(), points[..., 1].copy(), cv2.INTER_LINEAR))

    around, direction = read(scale * POINTS), POINTS / np.abs(POINTS)
    facing = np.exp(1j * np.angle(around @ direction)).astype(np.complex64)
    mirrored = (around @ direction**2 / facing**2).imag < 0
    heading = scale * facing
    bits = read(heading[:, None] * np.where(mirrored[:, None], POINTS.conj(), POINTS)) > 0
    return heading, mirrored, np.packbits(bits, axis=1).view(np.uint64).ravel()
