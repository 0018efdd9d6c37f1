"""The separate pieces of tissue on a slide. Where they lie far apart, a fingerprint of all shows too little of each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.workflow.likeness.fingerprints import find_stain, slide_shrink

SAMPLE_PX = 1024
REACH = 0.05  # how far a piece extends into the glass, as a share of the width of a square of all the tissue
MOST_PIECES = 6
LEAST_SHARE = 0.1  # of the largest piece; what is smaller may be dirt, or a mark that every slide bears
LEAST_GAIN = 1.3  # in resolution, over the fingerprint of the whole


class Piece(NamedTuple):
    """A rectangle, and the area of the tissue in it."""

    left: float
    top: float
    right: float
    bottom: float
    area: float

    @property
    def shrink(self) -> float:
        return slide_shrink(self.area, max(self.right - self.left, self.bottom - self.top))

    def placed(self, x: float, y: float, zoom: float) -> "Piece":
        left, top, right, bottom = (zoom * edge for edge in self[:4])
        return Piece(x + left, y + top, x + right, y + bottom, zoom**2 * self.area)


def pieces_in(overview: Pixels) -> list[Piece]:
    stain = find_stain(np.asarray(cv2.cvtColor(overview, cv2.COLOR_RGB2GRAY)), SAMPLE_PX)
    side = 2 * math.ceil(REACH * math.sqrt(np.count_nonzero(stain.mask))) + 1
    joined = cv2.dilate(stain.mask.view(np.uint8), np.ones((side, side), np.uint8))
    count, numbers, boxes, _ = cv2.connectedComponentsWithStats(joined)
    areas = np.bincount(numbers[stain.mask], minlength=count)
    return [
        Piece(left, top, left + width, top + height, area).placed(0, 0, stain.step)
        for (left, top, width, height, _), area in zip(boxes[1:].tolist(), areas[1:].tolist(), strict=True)
    ]


def worth_a_closer_look(pieces: Sequence[Piece], downsample: float) -> list[Piece]:
    """Pieces are in the slide's own pixels, and the whole was fingerprinted from an overview at `downsample`."""
    if not pieces:
        return []
    lefts, tops, rights, bottoms, areas = zip(*pieces, strict=True)
    of_whole = max(downsample, Piece(min(lefts), min(tops), max(rights), max(bottoms), sum(areas)).shrink)
    largest = sorted(pieces, key=lambda piece: piece.area, reverse=True)[:MOST_PIECES]
    return [one for one in largest if one.area >= LEAST_SHARE * max(areas) and LEAST_GAIN * one.shrink <= of_whole]
