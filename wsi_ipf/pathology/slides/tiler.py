"""Lay a grid over a slide, select the cells that hold tissue, and read them as patches."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from wsi_ipf.core.arrays import Floats, Ints, Mask, Pixels
from wsi_ipf.core.digests import pixel_digest
from wsi_ipf.core.errors import Problem, SlideError
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.pathology.slides.base import WHITE, Box, Slide, not_brightfield_message
from wsi_ipf.pathology.slides.canvas import BLOCK_PX, SlideCanvas, resample_window
from wsi_ipf.pathology.slides.colour import brightest_channel, darkest_channel
from wsi_ipf.pathology.slides.level_check import require_matching_canvases
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.slides.tissue import TissueMasks, find_tissue, focus_score

OVERVIEW_PX_PER_CELL = 32
OVERVIEW_MAX_PIXELS = 10e6
MIN_FIGURE_PX = 750  # an overview that is shorter than this serves to find tissue, but is too coarse for a figure

MAX_INK_FRACTION = 0.005  # of a cell
MIN_ROI_FRACTION = 0.5  # of a cell
MAX_SLIVER_FRACTION = 0.1  # of a cell; a higher `min_tissue` is meant to leave tissue out
MIN_SLIVER_FRACTION = 0.005
MAX_CELLS = 5_000_000
RESAMPLING_MARGIN_PX = 2  # the radius of the resampling kernel


class CellStatus(IntEnum):
    """Whether a cell became a patch, or why it did not."""

    KEPT = 0
    LITTLE_TISSUE = 1
    OUTSIDE_REGIONS = 2
    INK = 3
    OUT_OF_FOCUS = 4


class Patch(NamedTuple):
    """A patch with its measurements. One that was not read from a slide has no position.

    Attributes:
        pixels: H x W x 3, uint8.
        digest: A hash of the pixels.
        tissue: The fraction that is tissue.
        focus: The sharpness, by `focus_score`.
        x: The left edge of its cell, in level-0 pixels.
        y: The top edge of its cell.
        size: The side of its cell.
    """

    pixels: Pixels
    digest: str
    tissue: float | None = None
    focus: float | None = None
    x: int | None = None
    y: int | None = None
    size: int | None = None


@dataclass(frozen=True)
class PatchGrid:
    """Square cells in rows, given by their top left corners and their side, in level-0 pixels."""

    x: Ints
    y: Ints
    size: int

    @classmethod
    def from_size(cls, width: int, height: int, size: int, stride: int) -> "PatchGrid":
        """Return a grid that starts at an image's corner, and leaves out the cells that would run past its edge."""
        x, y = np.meshgrid(np.arange(0, width - size + 1, stride), np.arange(0, height - size + 1, stride))
        return cls(x.ravel(), y.ravel(), size)

    @classmethod
    def from_bounds(cls, image_bounds: Sequence[Box], size: int, stride: int) -> "PatchGrid":
        """Return a grid that starts afresh at each image's corner, so that no cell lies across two."""
        grids = [(box, cls.from_size(int(box.width), int(box.height), size, stride)) for box in image_bounds]
        x = np.concatenate([grid.x + int(box.x) for box, grid in grids])
        y = np.concatenate([grid.y + int(box.y) for box, grid in grids])
        return cls(x, y, size)

    @classmethod
    def along_edges(cls, image_bounds: Sequence[Box], size: int, stride: int) -> "PatchGrid":
        """Return the cells that lie flush with each image's right and bottom edges, where `from_bounds` has none."""
        corners = []
        for box in image_bounds:
            last_x = int(box.width) - size
            last_y = int(box.height) - size
            if min(last_x, last_y) < 0:
                continue
            cells = [(last_x, y) for y in range(0, last_y + 1, stride) if last_x % stride]
            cells += [(x, last_y) for x in range(0, last_x + 1, stride) if last_y % stride]
            if last_x % stride and last_y % stride:
                cells.append((last_x, last_y))
            corners += [(x + int(box.x), y + int(box.y)) for x, y in cells]
        x, y = np.array(corners, np.int64).reshape(-1, 2).T
        return cls(x, y, size)

    def subset(self, selection: Mask) -> "PatchGrid":
        """Return the cells that a mask over them selects."""
        return PatchGrid(self.x[selection], self.y[selection], self.size)

    def to_mask(self, shape: tuple[int, ...], downsample: float, margin: float = 0) -> Mask:
        """Return a mask of the cells, each grown by `margin` level-0 pixels, on an overview of this shape."""
        mask = np.zeros(shape, bool)
        edges = np.column_stack([self.x, self.y]).repeat(2, axis=1) + [-margin, self.size + margin] * 2
        for left, right, top, bottom in np.rint(edges / downsample).astype(np.int64).clip(0).tolist():
            mask[top:bottom, left:right] = True
        return mask

    def mask_fractions(self, mask: Mask, downsample: float) -> Floats:
        """Return the fraction of each cell that a mask covers. The mask shows the whole slide at `downsample`."""
        integral = cv2.integral(mask.view(np.uint8))

        def edges_in_mask(starts: Ints, limit: int) -> tuple[Ints, Ints]:
            first = np.rint(starts / downsample).astype(np.int64)
            last = np.rint((starts + self.size) / downsample).astype(np.int64)
            first = np.minimum(first, limit - 1)
            return first, np.clip(last, first + 1, limit)

        top, bottom = edges_in_mask(self.y, mask.shape[0])
        left, right = edges_in_mask(self.x, mask.shape[1])
        covered = integral[bottom, right] - integral[top, right] - integral[bottom, left] + integral[top, left]
        return covered / ((bottom - top) * (right - left))

    def roi_fractions(self, region: shapely.Geometry) -> Floats:
        """Return the fraction of each cell that lies within a valid shape, in level-0 pixels."""
        cells = shapely.box(self.x, self.y, self.x + self.size, self.y + self.size)
        parts = shapely.get_parts(region)  # those of a valid shape do not overlap, so their areas add up
        shapely.prepare(parts)
        part_indices, cell_indices = shapely.STRtree(cells).query(parts, predicate="intersects")
        paired_parts = parts[part_indices]
        paired_cells = cells[cell_indices]
        # Intersecting is slow, so it is left for the pairs in which neither shape contains the other.
        covers_cell = shapely.contains(paired_parts, paired_cells)
        areas = np.where(covers_cell, self.size**2, shapely.area(parts)[part_indices])
        crosses_cell = ~covers_cell & ~shapely.contains(paired_cells, paired_parts)
        areas[crosses_cell] = shapely.area(shapely.intersection(paired_parts[crosses_cell], paired_cells[crosses_cell]))
        return np.bincount(cell_indices, weights=areas, minlength=len(cells)) / self.size**2


@dataclass
class SlideSurvey:
    """A slide's overview, and what became of each cell.

    Attributes:
        overview: A thumbnail of the whole slide.
        downsample: The number of level-0 pixels across one of the overview's.
        threshold: How much darker than the glass tissue had to be, of 255.
        grid: All cells, kept or not.
        tissue: Each cell's fraction of tissue.
        statuses: Each cell's `CellStatus`.
        regions: The ROI, or None if the whole slide is used.
    """

    overview: Pixels
    downsample: float
    threshold: float
    grid: PatchGrid
    tissue: Floats
    statuses: Ints
    regions: shapely.Geometry | None

    def outlines(self) -> list[Floats]:
        """Return each ring of the ROI as N x 2 points, in level-0 pixels."""
        rings = shapely.get_rings(shapely.get_parts(self.regions))
        ring_ends = shapely.get_num_coordinates(rings).cumsum()
        return np.split(shapely.get_coordinates(rings), ring_ends)[:-1]


class Tiler:
    """The tiling of one slide. Making it selects the cells on an overview, and `patches` then reads them.

    Args:
        slide: An open slide.
        cell_px: The side of a cell, in level-0 pixels.
        mpp: Microns per level-0 pixel, or None if that is unknown.
        regions: The ROI in level-0 pixels, or None for the whole slide.
        settings: The patches' size and overlap, and the limits for keeping them.
        workers: The threads that decode.

    Attributes:
        survey: The overview and the cells. Those that are out of focus are marked only as `patches` reaches them.
        border: The cells of the tissue that the kept ones just miss, which only maps show: strips along an image's
            edges that are narrower than a cell, and slivers in the cells beside kept ones.

    Raises:
        SlideError: If there would be too many cells, the slide looks like fluorescence, or its levels disagree.
    """

    def __init__(
        self,
        slide: Slide,
        cell_px: int,
        mpp: float | None,
        regions: shapely.Geometry | None,
        settings: TileSettings,
        workers: ThreadPool,
    ) -> None:
        self.slide = slide
        self.settings = settings
        self.workers = workers
        grid = self._make_grid(cell_px)
        self.canvas = SlideCanvas(slide, cell_px / settings.size)
        overview, downsample = self._read_overview(cell_px)
        masks = _find_tissue_per_image(slide.image_bounds, overview, downsample, mpp)
        tissue = grid.mask_fractions(masks.tissue, downsample)
        ink = grid.mask_fractions(masks.ink, downsample)
        statuses = self._select_cells(grid, tissue, ink, regions)
        self.border = self._select_border(grid, statuses, masks, downsample, regions)
        if max(overview.shape) < MIN_FIGURE_PX:
            factor = max(1, int(max(slide.dimensions) / self.canvas.downsample / MIN_FIGURE_PX))
            overview, downsample = self.canvas.overview(factor * self.canvas.downsample, workers)
        self.survey = SlideSurvey(overview, downsample, masks.threshold, grid, tissue, statuses, regions)

    def patches(self) -> Iterator[Patch]:
        """Yield the kept cells' patches, block by block, in an order that does not depend on the number of workers."""
        kept = np.flatnonzero(self.survey.statuses == CellStatus.KEPT)
        for cell, patch in self._read_cells(self.survey.grid, kept):
            if (patch.focus or 0) < self.settings.min_focus:
                self.survey.statuses[cell] = CellStatus.OUT_OF_FOCUS
            else:
                yield patch._replace(tissue=float(self.survey.tissue[cell]))

    def border_patches(self) -> Iterator[Patch]:
        """Yield the patches of the `border` that are in focus."""
        for _, patch in self._read_cells(self.border, np.arange(len(self.border.x))):
            if (patch.focus or 0) >= self.settings.min_focus:
                yield patch

    def _read_cells(self, grid: PatchGrid, cells: Ints) -> Iterator[tuple[int, Patch]]:
        """Yield these cells of a grid with their patches, block by block."""
        blocks = self.group_into_blocks(grid, cells)
        for block, patches in zip(blocks, self.workers.imap(partial(self._read_block, grid), blocks), strict=True):
            yield from zip(block.tolist(), patches, strict=True)

    def _stride(self, cell_px: int) -> int:
        return max(1, round(cell_px * (1 - self.settings.overlap)))

    def _make_grid(self, cell_px: int) -> PatchGrid:
        stride = self._stride(cell_px)
        if (self.slide.width // stride) * (self.slide.height // stride) > MAX_CELLS:
            cause = f"would have over {MAX_CELLS:,} cells."
            raise SlideError(Problem(self.slide.path, cause, "Use larger patches or less overlap."))
        return PatchGrid.from_bounds(self.slide.image_bounds, cell_px, stride)

    def _read_overview(self, cell_px: int) -> tuple[Pixels, float]:
        """Return the overview on which tissue is found, and its downsample, after checking what it shows."""
        slide = self.slide
        min_downsample = math.sqrt(slide.width * slide.height / OVERVIEW_MAX_PIXELS)
        target_downsample = max(cell_px / OVERVIEW_PX_PER_CELL, min_downsample)
        canvas = SlideCanvas(slide, target_downsample)
        if canvas.level is self.canvas.level:
            canvas = self.canvas  # one decoding then serves the overview and the patches
        factor = max(1, round(target_downsample / canvas.downsample), math.ceil(min_downsample / canvas.downsample))
        overview, downsample = canvas.overview(factor * canvas.downsample, self.workers)
        _require_light_background(slide, overview, downsample)
        if slide.has_large_tiles:
            require_matching_canvases(slide, [canvas, self.canvas])
        return overview, downsample

    def _select_cells(self, grid: PatchGrid, tissue: Floats, ink: Floats, regions: shapely.Geometry | None) -> Ints:
        """Return each cell's `CellStatus`, given its fractions of tissue and ink."""
        statuses = np.full(len(tissue), CellStatus.KEPT, np.int64)
        statuses[tissue < self.settings.min_tissue] = CellStatus.LITTLE_TISSUE
        statuses[ink > MAX_INK_FRACTION] = CellStatus.INK
        if regions is not None:
            candidates = np.flatnonzero(statuses == CellStatus.KEPT)
            roi_fractions = PatchGrid(grid.x[candidates], grid.y[candidates], grid.size).roi_fractions(regions)
            statuses[candidates[roi_fractions < MIN_ROI_FRACTION]] = CellStatus.OUTSIDE_REGIONS
        return statuses

    def _select_border(
        self, grid: PatchGrid, statuses: Ints, masks: TissueMasks, downsample: float, regions: shapely.Geometry | None
    ) -> PatchGrid:
        """Return the cells of the `border`. Like kept cells, they are free of ink and lie within the regions."""
        edges = PatchGrid.along_edges(self.slide.image_bounds, grid.size, self._stride(grid.size))
        dropped = grid.subset(statuses == CellStatus.LITTLE_TISSUE)
        cells = PatchGrid(np.append(edges.x, dropped.x), np.append(edges.y, dropped.y), grid.size)
        kept = grid.subset(statuses == CellStatus.KEPT)
        missed = masks.tissue & ~kept.to_mask(masks.tissue.shape, downsample)

        is_wanted = cells.mask_fractions(masks.tissue, downsample) >= self.settings.min_tissue
        is_wanted &= cells.mask_fractions(missed, downsample) >= MIN_SLIVER_FRACTION
        if self.settings.min_tissue <= MAX_SLIVER_FRACTION:
            slivers = missed & kept.to_mask(missed.shape, downsample, margin=grid.size / 8)
            is_wanted |= cells.mask_fractions(slivers, downsample) >= MIN_SLIVER_FRACTION
        cells = cells.subset(is_wanted & (cells.mask_fractions(masks.ink, downsample) <= MAX_INK_FRACTION))
        return cells if regions is None else cells.subset(cells.roi_fractions(regions) >= MIN_ROI_FRACTION)

    def group_into_blocks(self, grid: PatchGrid, kept: Ints) -> list[Ints]:
        """Return the indices of the kept cells, grouped into square blocks of neighbours, row by row."""
        if not len(kept):
            return []
        block_side = max(1, BLOCK_PX // self.settings.size) * grid.size
        block_ids = grid.y[kept] // block_side * (grid.x.max() + 1) + grid.x[kept] // block_side
        order = np.argsort(block_ids, kind="stable")
        block_starts = np.flatnonzero(np.diff(block_ids[order])) + 1
        return np.split(kept[order], block_starts)

    def _read_block(self, grid: PatchGrid, cells: Ints) -> list[Patch]:
        """Read the region around some neighbouring cells once, and resample each cell from it."""
        downsample = self.canvas.downsample
        patch_px = self.settings.size

        def extent_on_canvas(starts: Ints, limit: int) -> tuple[int, int]:
            first = max(0, int(starts.min() / downsample) - RESAMPLING_MARGIN_PX)
            stop = min(int(limit / downsample), int((starts.max() + grid.size) / downsample) + RESAMPLING_MARGIN_PX)
            return first, max(1, stop - first)

        left, width = extent_on_canvas(grid.x[cells], self.slide.width)
        top, height = extent_on_canvas(grid.y[cells], self.slide.height)
        region = self.canvas.read_region(left, top, width, height)
        side = grid.size / downsample
        patches = []
        for cell in cells:
            x = int(grid.x[cell])
            y = int(grid.y[cell])
            window = Box(x / downsample - left, y / downsample - top, side, side)
            pixels = resample_window(region, window, patch_px, patch_px)
            patches.append(Patch(pixels, pixel_digest(pixels), None, focus_score(pixels), x, y, grid.size))
        return patches


def _find_tissue_per_image(
    image_bounds: Sequence[Box], overview: Pixels, downsample: float, mpp: float | None
) -> TissueMasks:
    """Find tissue in each image alone, as each has glass of its own, and its border is no coverslip edge."""
    tissue = np.zeros(overview.shape[:2], bool)
    ink = np.zeros(overview.shape[:2], bool)
    overview_mpp = mpp * downsample if mpp else None
    thresholds = []
    for bounds in image_bounds:
        part = _overview_slices(bounds, downsample)
        if overview[part].size:
            masks = find_tissue(np.ascontiguousarray(overview[part]), overview_mpp)
            tissue[part] = masks.tissue
            ink[part] = masks.ink
            thresholds.append(masks.threshold)
    return TissueMasks(tissue, ink, max(thresholds, default=0))


def _overview_slices(bounds: Box, downsample: float) -> tuple[slice, slice]:
    """Return the rows and columns of the overview that lie wholly within a box, and at least one of each."""

    def to_slice(start: float, length: float) -> slice:
        first = math.ceil(start / downsample)
        return slice(first, max(first + 1, int((start + length) / downsample)))

    return to_slice(bounds.y, bounds.height), to_slice(bounds.x, bounds.width)


def require_brightfield(slide: Slide, workers: Executor) -> None:
    """Raise a SlideError if a slide looks like fluorescence. One without a small level is left to `Tiler`."""
    if any(level.width * level.height <= OVERVIEW_MAX_PIXELS for level in slide.levels):
        target_downsample = max(slide.dimensions) / 512
        overview, downsample = SlideCanvas(slide, target_downsample).overview(target_downsample, workers)
        _require_light_background(slide, overview, downsample)


def _require_light_background(slide: Slide, overview: Pixels, downsample: float) -> None:
    for bounds in slide.image_bounds:
        if _looks_fluorescent(overview[_overview_slices(bounds, downsample)]):
            raise SlideError(Problem(slide.path, f"{not_brightfield_message('signal on a dark background')}."))


def _looks_fluorescent(overview: Pixels) -> bool:
    """Return whether an RGB image is mostly dark, and what shines in it is far from white."""
    if not overview.size:
        return False
    sample = np.ascontiguousarray(overview[::4, ::4])
    darkest = darkest_channel(sample)
    is_scanned = darkest < WHITE
    is_mostly_scanned = 2 * is_scanned.sum() > is_scanned.size
    is_mostly_dark = 2 * (darkest[is_scanned] < 50).sum() > is_scanned.sum()
    signal = darkest[is_scanned & (brightest_channel(sample) > 20)]
    is_signal_coloured = (signal > 120).sum() <= 0.1 * len(signal)
    return bool(is_mostly_scanned and is_mostly_dark and is_signal_coloured)
