"""The grid of an image's squares: where they lie, which of them are tissue, and which are neighbours."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from wsi_ipf.core.arrays import Floats, Ints, Mask
from wsi_ipf.pathology.slides.tiler import PatchGrid
from wsi_ipf.pathology.slides.tissue import close_gaps, find_tissue
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.parts import OVERVIEW_IMAGE
from wsi_ipf.pathology.store.section import rasterise_regions, read_section

if TYPE_CHECKING:
    from scipy.sparse import csr_array


SQUARES_PER_SIDE = 8  # squares along a patch's side: 61.6 µm each at the usual scale
SQUARES_PER_PATCH = SQUARES_PER_SIDE**2
MAP_CELLS_PER_SIDE = 2 * SQUARES_PER_SIDE  # a map is finer than the squares that are classified: 30.8 µm
MIN_STAINED_FRACTION = 0.05  # of a square; with less, it is bare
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
    def from_entry(cls, store: Store, entry: Entry, per_side: int = SQUARES_PER_SIDE) -> "SquareGrid":
        """Return all the squares of an image, with `per_side` of them along a patch's side."""
        if entry.kind == "slide":
            left = np.array(store.column(entry, "x"))[:, None]
            top = np.array(store.column(entry, "y"))[:, None]
            side = store.column(entry, "size")[0] / per_side
        else:
            left = top = np.zeros((entry.count, 1))
            side = READY_MADE_SIDE / per_side
        rows, columns = np.divmod(np.arange(per_side**2), per_side)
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

    def fractions(self, mask: Mask, downsample: float) -> Floats:
        """Return the fraction of each square that a mask covers. The mask shows the whole slide at `downsample`."""
        grid = PatchGrid(self.x.astype(np.int64), self.y.astype(np.int64), round(self.side))
        return grid.mask_fractions(mask, downsample)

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


@dataclass(frozen=True)
class ImageSquares:
    """The squares of one image, told apart as stained tissue, air inside the section, and the glass around it.

    A ready-made patch counts as stained throughout.

    Attributes:
        store: The store that holds the image.
        entry: The image.
        clipped: Whether the section is the one that all maps are clipped to. The models of version 0.2 were made with
            one that spans every gap narrower than a patch, also between specks of dust.
    """

    store: Store
    entry: Entry
    clipped: bool = True

    @cached_property
    def tissue(self) -> SquareGrid:
        """The squares that lie mostly in the section."""
        return self.in_section(SQUARES_PER_SIDE)

    @cached_property
    def is_stained(self) -> Mask:
        """A mask of the `tissue` squares that are not bare air. If none is seen to be stained, all count."""
        if self.entry.kind == "slide":
            is_stained = self.tissue.fractions(*self._read_stain_mask()) >= MIN_STAINED_FRACTION
            if is_stained.any():
                return is_stained
        return np.ones(len(self.tissue), bool)

    @cached_property
    def stained(self) -> SquareGrid:
        """The `tissue` squares that are not bare air."""
        return self.tissue.subset(self.is_stained)

    def in_section(self, per_side: int) -> SquareGrid:
        """Return the squares of this size that lie mostly in the section, and inside the slide's regions.

        Where patches overlap, only the first square in each cell counts.
        """
        squares = SquareGrid.from_entry(self.store, self.entry, per_side)
        if self.entry.kind != "slide":
            return squares
        squares = squares.subset(squares.fractions(*self._read_section_mask()) >= 0.5)
        rows, columns = squares.cells
        cell_ids = rows * (columns.max(initial=0) + 1) + columns
        _, first_in_cell = np.unique(cell_ids, return_index=True)
        return squares.subset(np.sort(first_in_cell))

    def _read_section_mask(self) -> tuple[Mask, float]:
        """Return a mask of the section inside the slide's regions, and the mask's downsample."""
        if self.clipped:
            section = read_section(self.store.path, self.entry)
            assert section
            mask, downsample = section
        else:
            stained, downsample = self._read_stain_mask()
            mask = close_gaps(stained, radius=self.store.column(self.entry, "size")[0] / downsample / 2)
        if regions := self.store.part_metadata(self.entry)["regions"]:
            mask = mask & rasterise_regions(regions, mask.shape, downsample)
        return mask, downsample

    def _read_stain_mask(self) -> tuple[Mask, float]:
        """Return a mask of the slide's stained tissue, and the mask's downsample."""
        metadata = self.store.part_metadata(self.entry)
        downsample = metadata["overview_downsample"]
        overview_mpp = metadata["mpp"] * downsample if metadata["mpp"] else None
        with Image.open(self.store.folder(self.entry) / OVERVIEW_IMAGE) as overview:
            return find_tissue(np.asarray(overview), overview_mpp).tissue, downsample
