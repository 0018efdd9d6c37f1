"""Telling when the evenly spaced slices of a scan come from two or more acquisitions in turn.

Along one acquisition, even one made step by step, neighbours are more alike than slices further apart.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from pydicom import Dataset

from wsi_ipf.core.arrays import Hounsfield, Ints

TELLING_TAGS = (
    *("AcquisitionNumber", "AcquisitionUID", "IrradiationEventUID", "SeriesNumber", "FrameOfReferenceUID"),
    *("AcquisitionDate", "AcquisitionTime", "AcquisitionDateTime", "ContentTime", "TemporalPositionIdentifier"),
    *("ConvolutionKernel", "KVP", "ContrastBolusAgent", "InstanceNumber"),
)
MAX_PERIOD = 8  # slices, after which the first acquisition comes round again
THUMBNAIL_PX, LEAST_SLICES = 48, 8
ALIKE = 0.8  # noise alone gives 1, and anatomy more


def alternating_tag(slices: Sequence[Dataset]) -> str | None:
    """Of slices in order of position."""
    for tag in TELLING_TAGS:
        ranks = _ranks([str(image.get(tag) or "") for image in slices])
        if tag == "InstanceNumber" and len(set(ranks)) < len(ranks):  # it may start again with each step of the table
            continue
        periods = range(2, min(MAX_PERIOD, len(ranks) // 3) + 1)
        if any(4 * _change(ranks, period) < _change(ranks, 1) for period in periods):
            return tag
    return None


def pictures_alternate(hu: Hounsfield) -> bool:
    if len(hu) < LEAST_SLICES:
        return False
    small = np.array([cv2.resize(plane, (THUMBNAIL_PX,) * 2, interpolation=cv2.INTER_AREA) for plane in hu], float)
    next_one, two_on, three_on = (np.median(((small[n:] - small[:-n]) ** 2).mean((1, 2))) for n in (1, 2, 3))
    return bool(min(two_on, three_on) < ALIKE * next_one)


def _ranks(texts: list[str]) -> Ints:
    try:
        return np.unique(np.array(texts, float), return_inverse=True)[1]
    except ValueError:
        return np.unique(texts, return_inverse=True)[1]


def _change(ranks: Ints, apart: int) -> float:
    return float(np.abs(ranks[apart:] - ranks[:-apart]).mean())
