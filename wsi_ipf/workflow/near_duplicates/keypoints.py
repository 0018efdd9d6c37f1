"""A fingerprint's keypoints: difference-of-Gaussian peaks, with descriptors that survive rotation and mirroring.

Positions are complex numbers, x + iy, so that rotating and scaling are one multiplication.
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

# A copy may be a crop, whose structures are larger, so keypoints are sought at several scales.
PATCH_SCALES = (0.87, 1.03, 1.22)
SLIDE_SCALES = (1.0, 1.2, 1.44, 1.73, 2.07)
KEYPOINTS_PER_PATCH = 16  # at each scale
KEYPOINTS_PER_SLIDE = 100
BORDER_PX = 4  # no keypoint lies nearer to the edge; images are also padded by this much when they are stacked
MIN_RESPONSE = 0.05
BATCH_SIZE = 256

# Sigmas in pixels, at scale 1.
DESCRIPTOR_BLUR = 0.95
KEYPOINT_BLUR = 1.1
SURROUND_BLUR = 2.0

DESCRIPTOR_BITS = 64
RINGS = ((2.2, 10), (3.6, 14), (5.0, 18), (6.4, 22))  # radius and number of points: a bit for each point
RING_POINTS = np.concatenate(
    [radius * np.exp(2j * np.pi * np.arange(count) / count) for radius, count in RINGS]
).astype(np.complex64)


class FingerprintKeypoints(NamedTuple):
    """The keypoints of many fingerprints, as arrays with an element for each keypoint."""

    owner: Ints  # the index of the keypoint's fingerprint
    position: ComplexPoints
    orientation: ComplexPoints  # as long as the scale at which it was found
    mirrored: Mask
    descriptor: NDArray[np.uint64]

    def take(self, indices: Ints) -> "FingerprintKeypoints":
        """Return the keypoints at these indices."""
        return FingerprintKeypoints._make(column[indices] for column in self)


def detect_keypoints(fingerprints: Sequence[str]) -> FingerprintKeypoints:
    """Return the keypoints of all the fingerprints, with `owner` as an index into them."""
    dtypes = (np.int64, np.complex64, np.complex64, np.bool_, np.uint64)
    empty = FingerprintKeypoints._make(np.empty(0, dtype) for dtype in dtypes)
    parts = [empty]
    for start in range(0, len(fingerprints), BATCH_SIZE):
        patch_textures = {}
        for index, fingerprint in enumerate(fingerprints[start : start + BATCH_SIZE], start):
            image = FingerprintImage.read(fingerprint)
            if image.is_slide:
                parts += _detect_in_batch({index: image.texture()}, SLIDE_SCALES, KEYPOINTS_PER_SLIDE)
            else:
                patch_textures[index] = image.texture()
        if patch_textures:
            parts += _detect_in_batch(patch_textures, PATCH_SCALES, KEYPOINTS_PER_PATCH)
    return FingerprintKeypoints(*map(np.concatenate, zip(*parts, strict=True)))


def _detect_in_batch(textures: dict[int, GreyImage], scales: Sequence[float], count: int) -> list[FingerprintKeypoints]:
    """Return the keypoints at each scale of textures of one size, which are given by their fingerprints' indices.

    The textures are stacked into one tall image, which takes a fraction of the time.
    """
    owners = np.array(list(textures))
    border = (BORDER_PX, BORDER_PX)
    padded = np.pad(np.stack(list(textures.values())), ((0, 0), border, border))
    allowed = np.zeros(padded.shape, bool)
    allowed[:, 2 * BORDER_PX : -2 * BORDER_PX, 2 * BORDER_PX : -2 * BORDER_PX] = True
    _, rows, columns = padded.shape
    tall = padded.reshape(-1, columns)

    keypoints = []
    for scale in scales:
        surround = gaussian_blur(tall, SURROUND_BLUR * scale)
        response = _blur_to(tall, KEYPOINT_BLUR * scale) - surround
        y, x = _find_strongest_peaks(np.abs(response), allowed.reshape(tall.shape), rows, count)
        if not len(y):
            continue
        position_in_stack = _refine_peaks(response, y, x)
        detail = _blur_to(tall, DESCRIPTOR_BLUR * scale) - surround
        orientation, mirrored, descriptor = _describe(detail, position_in_stack, scale)
        image_index = y // rows
        corner = BORDER_PX + 1j * (image_index * rows + BORDER_PX)
        position = (position_in_stack - corner).astype(np.complex64)
        keypoints.append(FingerprintKeypoints(owners[image_index], position, orientation, mirrored, descriptor))
    return keypoints


def _blur_to(image: GreyImage, sigma: float) -> GreyImage:
    """Blur a fingerprint to a total of `sigma`, allowing for the blur that it has already."""
    return gaussian_blur(image, math.sqrt(sigma**2 - FINGERPRINT_BLUR**2))


def _find_strongest_peaks(magnitude: GreyImage, allowed: Mask, rows: int, count: int) -> tuple[Ints, Ints]:
    """Return y and x of up to `count` peaks in each of the stacked images, which are `rows` high."""
    is_local_maximum = magnitude == cv2.dilate(magnitude, np.ones((3, 3), np.uint8))
    peaks = is_local_maximum & (magnitude > MIN_RESPONSE) & allowed
    y, x = np.divmod(np.flatnonzero(peaks), peaks.shape[1])
    indices = top_k_per_group(y // rows, magnitude[y, x], count)
    return y[indices], x[indices]


def top_k_per_group(group: Ints, score: np.ndarray, count: int) -> Ints:
    """Return the indices of the `count` highest scores in each group, group by group."""
    order = np.lexsort((-score, group))
    ordered = group[order]
    rank_in_group = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return order[rank_in_group < count]


def _refine_peaks(response: GreyImage, y: Ints, x: Ints) -> ComplexPoints:
    """Return the peaks' sub-pixel positions, from a parabola along each axis."""

    def offset(before: GreyImage, after: GreyImage) -> GreyImage:
        curvature = before + after - 2 * response[y, x]
        return np.divide(before - after, 2 * curvature, np.zeros_like(before), where=curvature != 0)

    dx = offset(response[y, x - 1], response[y, x + 1])
    dy = offset(response[y - 1, x], response[y + 1, x])
    return (x + dx + 1j * (y + dy)).astype(np.complex64)


def _describe(
    image: GreyImage, position: ComplexPoints, scale: float
) -> tuple[ComplexPoints, Mask, NDArray[np.uint64]]:
    """Return each keypoint's orientation, whether it is mirrored, and its binary descriptor.

    The rings are sampled facing their brighter side, and mirrored so that their handedness is always the same.
    """

    def sample(offsets: ComplexPoints) -> GreyImage:
        points = (position[:, None] + offsets).view(np.float32).reshape(len(position), DESCRIPTOR_BITS, 2)
        return np.asarray(cv2.remap(image, points[..., 0].copy(), points[..., 1].copy(), cv2.INTER_LINEAR))

    ring_values = sample(scale * RING_POINTS)
    direction = RING_POINTS / np.abs(RING_POINTS)
    facing = np.exp(1j * np.angle(ring_values @ direction)).astype(np.complex64)
    mirrored = (ring_values @ direction**2 / facing**2).imag < 0
    orientation = scale * facing
    pattern = np.where(mirrored[:, None], RING_POINTS.conj(), RING_POINTS)
    bits = sample(orientation[:, None] * pattern) > 0
    return orientation, mirrored, np.packbits(bits, axis=1).view(np.uint64).ravel()
