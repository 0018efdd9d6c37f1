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
from wsi_ipf.workflow.near_duplicates.fingerprints import FINGERPRINT_BLUR, FingerprintImage, GreyImage, gaussian_blur

ComplexPoints = NDArray[np.complex64]

# A copy may be a crop, whose spots are larger: so they are sought at several scales.
PATCH_SCALES, KEYPOINTS_PER_PATCH = (0.87, 1.03, 1.22), 16
SLIDE_SCALES, KEYPOINTS_PER_SLIDE = (1.0, 1.2, 1.44, 1.73, 2.07), 100
BORDER_PX = 4  # no spot lies nearer to the edge; pictures are also stacked this far apart
MIN_RESPONSE = 0.05
BATCH = 256
DESCRIPTOR_BLUR, KEYPOINT_BLUR, SURROUND_BLUR = 0.95, 1.1, 2.0  # in pixels, at scale 1

DESCRIPTOR_BITS = 64
RINGS = ((2.2, 10), (3.6, 14), (5.0, 18), (6.4, 22))  # radius and points: a bit for each point
POINTS = np.concatenate([r * np.exp(2j * np.pi * np.arange(n) / n) for r, n in RINGS]).astype(np.complex64)


class FingerprintKeypoints(NamedTuple):
    owner: Ints  # the number of its fingerprint
    position: ComplexPoints
    orientation: ComplexPoints  # as long as the scale at which it was found
    mirrored: Mask
    descriptor: NDArray[np.uint64]

    def take(self, chosen: Ints) -> "FingerprintKeypoints":
        return FingerprintKeypoints._make(column[chosen] for column in self)


def detect_keypoints(fingerprints: Sequence[str]) -> FingerprintKeypoints:
    found = []
    for start in range(0, len(fingerprints), BATCH):
        patches = {}
        for number, sketch in enumerate(map(FingerprintImage.read, fingerprints[start : start + BATCH]), start):
            if sketch.is_slide:
                found += _find({number: sketch.texture()}, SLIDE_SCALES, KEYPOINTS_PER_SLIDE)
            else:
                patches[number] = sketch.texture()
        if patches:
            found += _find(patches, PATCH_SCALES, KEYPOINTS_PER_PATCH)
    kinds = (np.int64, np.complex64, np.complex64, np.bool_, np.uint64)
    nothing = FingerprintKeypoints._make(np.empty(0, kind) for kind in kinds)
    return FingerprintKeypoints(*map(np.concatenate, zip(nothing, *found, strict=True)))


def _find(textures: dict[int, GreyImage], scales: Sequence[float], count: int) -> list[FingerprintKeypoints]:
    """Pictures of one size are stacked into a tall one, which takes a fraction of the time."""
    padded = np.pad(np.stack(list(textures.values())), ((0, 0), (BORDER_PX,) * 2, (BORDER_PX,) * 2))
    allowed = np.zeros(padded.shape, bool)
    allowed[:, 2 * BORDER_PX : -2 * BORDER_PX, 2 * BORDER_PX : -2 * BORDER_PX] = True
    _, rows, columns = padded.shape
    tall, owners, found = padded.reshape(-1, columns), np.array(list(textures)), []
    for scale in scales:
        surround = gaussian_blur(tall, SURROUND_BLUR * scale)
        response = _blurred_to(tall, KEYPOINT_BLUR * scale) - surround
        y, x = _strongest_peaks(np.abs(response), allowed.reshape(tall.shape), rows, count)
        if len(y):
            place = _summits(response, y, x)
            heading, mirrored, code = _describe(_blurred_to(tall, DESCRIPTOR_BLUR * scale) - surround, place, scale)
            corner = BORDER_PX + 1j * (y // rows * rows + BORDER_PX)
            found.append(
                FingerprintKeypoints(owners[y // rows], (place - corner).astype(np.complex64), heading, mirrored, code)
            )
    return found


def _blurred_to(picture: GreyImage, sigma: float) -> GreyImage:
    return gaussian_blur(picture, math.sqrt(sigma**2 - FINGERPRINT_BLUR**2))


def _strongest_peaks(strength: GreyImage, allowed: Mask, rows: int, count: int) -> tuple[Ints, Ints]:
    """Up to `count` in each picture of `rows` rows."""
    peaks = (strength == cv2.dilate(strength, np.ones((3, 3), np.uint8))) & (strength > MIN_RESPONSE) & allowed
    y, x = np.divmod(np.flatnonzero(peaks), peaks.shape[1])
    chosen = top_k_per_group(y // rows, strength[y, x], count)
    return y[chosen], x[chosen]


def top_k_per_group(group: Ints, merit: np.ndarray, count: int) -> Ints:
    """Indices of the `count` best members of each group, group by group."""
    order = np.lexsort((-merit, group))
    ordered = group[order]
    return order[np.arange(len(order)) - np.searchsorted(ordered, ordered) < count]


def _summits(response: GreyImage, y: Ints, x: Ints) -> ComplexPoints:
    """Between pixels, from a parabola along each axis."""

    def offset(before: GreyImage, after: GreyImage) -> GreyImage:
        curvature = before + after - 2 * response[y, x]
        return np.divide(before - after, 2 * curvature, np.zeros_like(before), where=curvature != 0)

    across, down = offset(response[y, x - 1], response[y, x + 1]), offset(response[y - 1, x], response[y + 1, x])
    return (x + across + 1j * (y + down)).astype(np.complex64)


def _describe(picture: GreyImage, place: ComplexPoints, scale: float) -> tuple[ComplexPoints, Mask, NDArray[np.uint64]]:
    """The surroundings are read facing their brighter side, and mirrored so that their twist is always the same."""

    def read(offsets: ComplexPoints) -> GreyImage:
        points = (place[:, None] + offsets).view(np.float32).reshape(len(place), DESCRIPTOR_BITS, 2)
        return np.asarray(cv2.remap(picture, points[..., 0].copy(), points[..., 1].copy(), cv2.INTER_LINEAR))

    around, direction = read(scale * POINTS), POINTS / np.abs(POINTS)
    facing = np.exp(1j * np.angle(around @ direction)).astype(np.complex64)
    mirrored = (around @ direction**2 / facing**2).imag < 0
    heading = scale * facing
    bits = read(heading[:, None] * np.where(mirrored[:, None], POINTS.conj(), POINTS)) > 0
    return heading, mirrored, np.packbits(bits, axis=1).view(np.uint64).ravel()
