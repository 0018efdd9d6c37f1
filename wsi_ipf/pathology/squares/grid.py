"""The grid of an image's squares: where they lie, which of them are tissue, and which are neighbours."""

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
READY_MADE_SIDE = 100  # a ready-made patch has no position on a slide, so coordinates in it are in percent


@dataclass(frozen=True)
class SquareGrid:
    """Some or all of an image's squares, in its full-resolution pixels.

    Attributes:
        indices: Each square's index among all the image's squares, which run patch by patch and then row by row.
        x: The left edge of each square.
        y: The top edge of each square.
        side: The width of a square.
    """

    indices: Ints
    x: Floats
    y: Floats
    side: float

    @classmethod
    def from_entry(cls, store: Store, entry: Entry) -> "SquareGrid":
        """Return all the squares of an image."""
        if entry.kind == "slide":
            left = np.array(store.column(entry, "x"))[:, None]
            top = np.array(store.column(entry, "y"))[:, None]
            side = store.column(entry, "size")[0] / SQUARES_PER_SIDE
        else:
            left = top = np.zeros((entry.count, 1))
            side = READY_MADE_SIDE / SQUARES_PER_SIDE
        rows, columns = np.divmod(np.arange(SQUARES_PER_PATCH), SQUARES_PER_SIDE)
        x = (left + side * columns).ravel()
        y = (top + side * rows).ravel()
        return cls(np.arange(len(x)), x, y, side)

    def __len__(self) -> int:
        return len(self.indices)

    def subset(self, selection: Mask | Ints) -> "SquareGrid":
        """Return the squares that a mask, or an array of positions in this grid, selects."""
        return SquareGrid(self.indices[selection], self.x[selection], self.y[selection], self.side)

    @cached_property
    def cells(self) -> tuple[Ints, Ints]:
        """The row and the column of each square's centre, on a lattice that starts at the image's corner."""
        rows = np.floor(self.y / self.side + 0.5001).astype(np.int64)
        columns = np.floor(self.x / self.side + 0.5001).astype(np.int64)
        return rows, columns

    def smoothing_matrix(self, sigma: float) -> "csr_array":
        """Return the sparse matrix that replaces each square's value by a mean over it and its eight neighbours.

        The weights are Gaussian, with a standard deviation of `sigma` squares. Absent neighbours do not count.
        """
        from scipy.sparse import csr_array  # imported here, as even a study with nothing to do loads this file

        rows, columns = self.cells
        # The position of the square in each cell, or -1, with a margin of one empty cell all round.
        lattice = np.full((rows.max(initial=0) + 3, columns.max(initial=0) + 3), -1)
        lattice[rows + 1, columns + 1] = np.arange(len(self))
        offsets = np.array(list(product((-1, 0, 1), repeat=2)))
        neighbours = lattice[rows[:, None] + 1 + offsets[:, 0], columns[:, None] + 1 + offsets[:, 1]]
        present = neighbours >= 0
        weights = present * np.exp(-(offsets**2).sum(1) / (2 * sigma**2))
        weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
        coordinates = (present.nonzero()[0], neighbours[present])
        return csr_array((weights[present], coordinates), shape=(len(self), len(self)))


def tissue_squares(store: Store, entry: Entry) -> SquareGrid:
    """Return the squares that lie mostly in the tissue section.

    A ready-made patch counts whole. Where patches overlap, only the first square in each cell counts.
    """
    squares = SquareGrid.from_entry(store, entry)
    if entry.kind != "slide":
        return squares
    section, downsample = _section_mask(store, entry, patch_px=SQUARES_PER_SIDE * squares.side)
    grid = PatchGrid(squares.x.astype(np.int64), squares.y.astype(np.int64), round(squares.side))
    squares = squares.subset(grid.mask_fractions(section, downsample) >= 0.5)
    rows, columns = squares.cells
    cell_ids = rows * (columns.max(initial=0) + 1) + columns
    _, first_in_cell = np.unique(cell_ids, return_index=True)
    return squares.subset(np.sort(first_in_cell))


def _section_mask(store: Store, entry: Entry, patch_px: float) -> tuple[Mask, float]:
    """Return a mask of the tissue inside the slide's regions, and the mask's downsample.

    The mask includes the air spaces, as a pathologist's outline does.
    """
    metadata = store.part_metadata(entry)
    downsample = metadata["overview_downsample"]
    overview_mpp = metadata["mpp"] * downsample if metadata["mpp"] else None
    with Image.open(store.folder(entry) / OVERVIEW_IMAGE) as overview:
        stained = find_tissue(np.asarray(overview), overview_mpp).tissue
    section = _close_gaps(stained, radius=patch_px / downsample / 2)
    if metadata["regions"]:
        rings = [np.rint(np.array(ring) / downsample - 0.5).astype(np.int32) for ring in metadata["regions"]]
        section &= cv2.fillPoly(np.zeros(section.shape, np.uint8), rings, (1,)) > 0
    return section, downsample


def _close_gaps(mask: Mask, radius: float) -> Mask:
    """Return the mask's morphological closing, which fills every gap that a disc of this radius does not fit."""
    margin = int(radius) + 2
    background = np.pad(~mask, margin, constant_values=True)
    dilated = cv2.distanceTransform(background.view(np.uint8), cv2.DIST_L2, 5) <= radius
    closed = cv2.distanceTransform(dilated.view(np.uint8), cv2.DIST_L2, 5) > radius
    return mask | closed[margin:-margin, margin:-margin]
