"""Where an image's squares lie, which of them are tissue, and which are neighbours."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image

from wsi_ipf.core.arrays import Floats, Ints, Mask
from wsi_ipf.pathology.slides.tiler import PatchGrid
from wsi_ipf.pathology.slides.tissue import find_tissue
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.parts import OVERVIEW_IMAGE

if TYPE_CHECKING:
    from scipy.sparse import csr_array


SQUARES_PER_SIDE = 8  # squares along a patch's side: 61.6 µm each at the usual scale
SQUARES_PER_PATCH = SQUARES_PER_SIDE**2
READY_MADE_SIDE = 100  # a ready-made patch has no place on a slide, so places in it are in percent


@dataclass(frozen=True)
class SquareGrid:
    """Some of an image's squares. Places are in its full-resolution pixels."""

    numbers: Ints  # among all its squares, which run patch by patch and then row by row
    x: Floats
    y: Floats
    side: float

    @classmethod
    def of(cls, store: Store, entry: Entry) -> "SquareGrid":
        """All of them."""
        if entry.kind == "slide":
            left, top = (np.array(store.column(entry, axis))[:, None] for axis in "xy")
            side = store.column(entry, "size")[0] / SQUARES_PER_SIDE
        else:
            left = top = np.zeros((entry.count, 1))
            side = READY_MADE_SIDE / SQUARES_PER_SIDE
        rows, columns = np.divmod(np.arange(SQUARES_PER_PATCH), SQUARES_PER_SIDE)
        x, y = (left + side * columns).ravel(), (top + side * rows).ravel()
        return cls(np.arange(len(x)), x, y, side)

    def __len__(self) -> int:
        return len(self.numbers)

    def subset(self, chosen: Mask | Ints) -> "SquareGrid":
        return SquareGrid(self.numbers[chosen], self.x[chosen], self.y[chosen], self.side)

    @cached_property
    def places(self) -> tuple[Ints, Ints]:
        """The row and column of each one's centre, on a lattice from the image's corner."""
        rows, columns = (np.floor(corner / self.side + 0.5001).astype(np.int64) for corner in (self.y, self.x))
        return rows, columns

    def smoothing_matrix(self, deviation: float) -> "csr_array":
        """The matrix that replaces each square's value by a Gaussian mean over it and its eight neighbours."""
        from scipy.sparse import csr_array  # a study with nothing to do loads this file

        rows, columns = self.places
        occupant = np.full((rows.max(initial=0) + 3, columns.max(initial=0) + 3), -1)
        occupant[rows + 1, columns + 1] = np.arange(len(self))
        steps = np.array(list(product((-1, 0, 1), repeat=2)))
        neighbours = occupant[rows[:, None] + 1 + steps[:, 0], columns[:, None] + 1 + steps[:, 1]]
        present = neighbours >= 0
        weights = present * np.exp(-(steps**2).sum(1) / (2 * deviation**2))
        weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
        return csr_array((weights[present], (present.nonzero()[0], neighbours[present])), (len(self),) * 2)


def tissue_squares(store: Store, entry: Entry) -> SquareGrid:
    """Those that lie mostly in the section. A ready-made patch counts whole, and where patches overlap, one counts."""
    squares = SquareGrid.of(store, entry)
    if entry.kind != "slide":
        return squares
    section, downsample = _section(store, entry, SQUARES_PER_SIDE * squares.side)
    grid = PatchGrid(squares.x.astype(np.int64), squares.y.astype(np.int64), round(squares.side))
    squares = squares.subset(grid.mask_fractions(section, downsample) >= 0.5)
    rows, columns = squares.places
    _, first = np.unique(rows * (columns.max(initial=0) + 1) + columns, return_index=True)
    return squares.subset(np.sort(first))


def _section(store: Store, entry: Entry, patch_px: float) -> tuple[Mask, float]:
    """The tissue inside the regions, with its air spaces, as a pathologist's outline holds them; and the downsample."""
    facts = store.part_metadata(entry)
    downsample, mpp = facts["overview_downsample"], facts["mpp"]
    with Image.open(store.folder(entry) / OVERVIEW_IMAGE) as overview:
        stained = find_tissue(np.asarray(overview), mpp * downsample if mpp else None).tissue
    section = _closed(stained, patch_px / downsample / 2)
    if facts["regions"]:
        rings = [np.rint(np.array(ring) / downsample - 0.5).astype(np.int32) for ring in facts["regions"]]
        section &= cv2.fillPoly(np.zeros(section.shape, np.uint8), rings, (1,)) > 0
    return section, downsample


def _closed(mask: Mask, radius: float) -> Mask:
    """With every gap filled into which a disc of this radius does not fit."""
    margin = int(radius) + 2
    near = cv2.distanceTransform(np.pad(~mask, margin, constant_values=True).view(np.uint8), cv2.DIST_L2, 5) <= radius
    filled = cv2.distanceTransform(near.view(np.uint8), cv2.DIST_L2, 5) > radius
    return mask | filled[margin:-margin, margin:-margin]
