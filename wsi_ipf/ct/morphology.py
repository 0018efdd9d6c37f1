"""Morphological operations on the mask of one slice, with the thresholds and coarse slices that lung analysis shares.

An operation with a disc goes through a distance transform, so it costs the same at any radius.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Ints, LabelVolume, Mask
from wsi_ipf.ct.scans.scan import Scan

# The labels of a lung mask.
RIGHT_LUNG = 1
LEFT_LUNG = 2

GAS_HU = -940  # gas is below this, and lung above
TISSUE_HU = -400  # air and aerated lung are below this
FAT_HU = -50  # fat is below this, and muscle and fluid above
BONE_HU = 170

COARSE_PIXEL_MM = 2


class CoarseSlices(NamedTuple):
    """Some slices of a scan and of its lung mask, at about 2 mm a pixel.

    Attributes:
        hu: The downsampled slices, of shape (slices, y, x).
        lungs: The lung mask on the same grid.
        pixel_mm: The exact pixel size along y and x.
    """

    hu: NDArray[np.float32]
    lungs: LabelVolume
    pixel_mm: Floats


def sample_coarse_slices(scan: Scan, lungs: LabelVolume, indices: Ints | slice) -> CoarseSlices:
    """Average the chosen slices down to about 2 mm a pixel, which also takes away most noise."""
    scale = np.minimum(scan.spacing[1:] / COARSE_PIXEL_MM, 1)
    height, width = (np.array(scan.hu.shape[1:]) * scale).round().astype(int).clip(1)
    hu = [cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA) for plane in scan.hu[indices]]
    labels = [cv2.resize(plane, (width, height), interpolation=cv2.INTER_NEAREST) for plane in lungs[indices]]
    pixel_mm = scan.spacing[1:] * scan.hu.shape[1:] / (height, width)
    return CoarseSlices(np.array(hu, np.float32), np.array(labels), pixel_mm)


def occupied_slices(volume: NDArray[Any]) -> Ints:
    """Return the indices of the slices in which a mask or a label map is not empty."""
    return np.flatnonzero(volume.any((1, 2)))


def label_components(mask: Mask) -> tuple[int, NDArray[np.int32]]:
    """Return the number of 4-connected components, counting the background as label 0, and each pixel's label."""
    count, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    return count, labels.astype(np.int32, copy=False)


def convex_hull(mask: Mask) -> Mask:
    """Return the filled convex hull of all that a mask holds."""
    hull = np.zeros(mask.shape, np.uint8)
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if contours:
        cv2.fillConvexPoly(hull, cv2.convexHull(np.concatenate(contours)), (1,))
    return hull > 0


def body_mask(tissue: Mask) -> Mask:
    """Return the convex hull of the largest piece of tissue, which leaves out a holder and its padding."""
    count, components = label_components(tissue)
    largest = np.bincount(components[tissue], minlength=count).argmax()
    return convex_hull(tissue & (components == largest))


def distance_transform(mask: Mask, pad: bool = True) -> NDArray[np.float32]:
    """Return each pixel's distance, in pixels, to the background. With `pad`, the image has background all round."""
    padded = np.pad(mask, int(pad))
    distances = cv2.distanceTransform(padded.view(np.uint8), cv2.DIST_L2, 5).astype(np.float32, copy=False)
    return distances[1:-1, 1:-1] if pad else distances


def dilate(mask: Mask, radius: float) -> Mask:
    """Return a mask dilated by a disc whose radius is in pixels."""
    if not mask.any():
        return mask
    return distance_transform(~mask, pad=False) <= radius + 0.5


def binary_opening(mask: Mask, radius: float, pad: bool = True) -> Mask:
    """Return a mask opened by a disc whose radius is in pixels. With `pad`, the image has background all round."""
    eroded = distance_transform(mask, pad=pad) > radius
    return mask & dilate(eroded, radius)
