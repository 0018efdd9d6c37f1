"""Operations on the mask of one slice. Those with a disc cost the same at any radius."""

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Hounsfield, LabelVolume, Mask

RIGHT_LUNG, LEFT_LUNG = 1, 2  # in a lung mask
COARSE_PIXEL_MM = 2
TISSUE_HU = -400
GAS_HU = -940  # gas is darker than lung


def downsample_slices(hu: Hounsfield, pixel_mm: Floats) -> NDArray[np.float32]:
    """Every slice averaged down to about 2 mm a pixel, which also takes away most noise."""
    height, width = (np.array(hu.shape[1:]) * np.minimum(pixel_mm / COARSE_PIXEL_MM, 1)).round().astype(int).clip(1)
    planes = [cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA) for plane in hu]
    return np.array(planes, np.float32)


def downsample_labels(labels: LabelVolume, shape: tuple[int, ...]) -> LabelVolume:
    """Return a label map on the grid of a coarsened scan of this shape."""
    return np.array([cv2.resize(plane, shape[:0:-1], interpolation=cv2.INTER_NEAREST) for plane in labels])


def label_components(mask: Mask) -> tuple[int, NDArray[np.int32]]:
    """Their number, counting the background as 0, and each pixel's."""
    count, parts = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    return count, parts.astype(np.int32, copy=False)


def convex_hull(mask: Mask) -> Mask:
    hull = np.zeros(mask.shape, np.uint8)
    if outlines := cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        cv2.fillConvexPoly(hull, cv2.convexHull(np.concatenate(outlines)), (1,))
    return hull > 0


def body_mask(tissue: Mask) -> Mask:
    """Return the convex outline of the largest piece of tissue, which leaves out a holder and its padding."""
    count, parts = label_components(tissue)
    return convex_hull(tissue & (parts == np.bincount(parts[tissue], minlength=count).argmax()))


def distance_transform(mask: Mask, pad: bool = True) -> NDArray[np.float32]:
    """Pixels to the nearest one outside the mask. With `pad`, the image's edge counts as outside."""
    found = cv2.distanceTransform(np.pad(mask, int(pad)).view(np.uint8), cv2.DIST_L2, 5).astype(np.float32, copy=False)
    return found[1:-1, 1:-1] if pad else found


def dilate(mask: Mask, radius: float) -> Mask:
    return distance_transform(~mask, pad=False) <= radius + 0.5 if mask.any() else mask


def binary_opening(mask: Mask, radius: float, pad: bool = True) -> Mask:
    return mask & dilate(distance_transform(mask, pad) > radius, radius)
