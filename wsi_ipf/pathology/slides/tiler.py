"""Lay a grid over a slide, select the cells that hold tissue, and read them as patches."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from enum import IntEnum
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
from wsi_ipf.pathology.slides.level_check import require_matching_canvases
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.slides.tissue import TissueMasks, find_tissue, focus_score

OVERVIEW_PX_PER_CELL = 32
OVERVIEW_MAX_PIXELS = 10e6
LEAST_PICTURE_PX = 750
MAX_INK_FRACTION = 0.005
MIN_ROI_FRACTION = 0.5  # of a cell
MAX_CELLS = 5_000_000
RESAMPLING_MARGIN_PX = 2  # the reach of the resampling kernel


@dataclass(frozen=True)
class PatchGrid:
    """Square cells in rows, by their top left corners in full-resolution pixels."""

    x: Ints
    y: Ints
    size: int

    @classmethod
    def from_size(cls, width: int, height: int, size: int, stride: int) -> "PatchGrid":
        """Starts at the image's corner and leaves out cells that run past its edge."""
        x, y = np.meshgrid(np.arange(0, width - size + 1, stride), np.arange(0, height - size + 1, stride))
        return cls(x.ravel(), y.ravel(), size)

    @classmethod
    def from_bounds(cls, images: Sequence[Box], size: int, stride: int) -> "PatchGrid":
        """A grid from each image's own corner, so that no cell lies across two."""
        grids = [(box, cls.from_size(int(box.width), int(box.height), size, stride)) for box in images]
        x = np.concatenate([grid.x + int(box.x) for box, grid in grids])
        y = np.concatenate([grid.y + int(box.y) for box, grid in grids])
        return cls(x, y, size)

    def mask_fractions(self, mask: Mask, downsample: float) -> Floats:
        """How much of each cell a mask of the whole image covers."""
        sums = cv2.integral(mask.view(np.uint8))

        def edges(start: Ints, limit: int) -> tuple[Ints, Ints]:
            first = np.minimum(np.rint(start / downsample).astype(np.int64), limit - 1)
            return first, np.clip(np.rint((start + self.size) / downsample).astype(np.int64), first + 1, limit)

        (top, bottom), (left, right) = edges(self.y, mask.shape[0]), edges(self.x, mask.shape[1])
        covered = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        return covered / ((bottom - top) * (right - left))

    def roi_fractions(self, region: shapely.Geometry) -> Floats:
        cells = shapely.box(self.x, self.y, self.x + self.size, self.y + self.size)
        parts = shapely.get_parts(region)  # of a valid shape, so their areas add up
        shapely.prepare(parts)
        part, cell = shapely.STRtree(cells).query(parts, predicate="intersects")
        covering = shapely.contains(parts[part], cells[cell])
        areas = np.where(covering, self.size**2, shapely.area(parts)[part])
        crossing = ~covering & ~shapely.contains(cells[cell], parts[part])
        areas[crossing] = shapely.area(shapely.intersection(parts[part[crossing]], cells[cell[crossing]]))
        return np.bincount(cell, areas, len(cells)) / self.size**2


class CellStatus(IntEnum):
    KEPT = 0
    LITTLE_TISSUE = 1
    OUTSIDE_REGIONS = 2
    INK = 3
    OUT_OF_FOCUS = 4


class Patch(NamedTuple):
    pixels: Pixels
    digest: str
    tissue: float | None = None
    focus: float | None = None
    x: int | None = None
    y: int | None = None
    size: int | None = None


@dataclass
class SlideSurvey:
    """A slide's overview, and what became of each cell."""

    overview: Pixels
    downsample: float
    threshold: float
    grid: PatchGrid
    tissue: Floats
    statuses: Ints
    regions: shapely.Geometry | None

    def outlines(self) -> list[Floats]:
        """Each ring of the regions, as points in full-resolution pixels."""
        rings = shapely.get_rings(shapely.get_parts(self.regions))
        return np.split(shapely.get_coordinates(rings), shapely.get_num_coordinates(rings).cumsum())[:-1]


class Tiler:
    """Surveys a slide when made; `patches` then reads the cells that were kept."""

    def __init__(
        self,
        slide: Slide,
        cell_px: int,
        mpp: float | None,
        regions: shapely.Geometry | None,
        settings: TileSettings,
        workers: ThreadPool,
    ) -> None:
        self.settings, self.workers = settings, workers
        stride = max(1, round(cell_px * (1 - settings.overlap)))
        if (slide.width // stride) * (slide.height // stride) > MAX_CELLS:
            raise SlideError(
                Problem(slide.path, f"would have over {MAX_CELLS:,} cells.", "Use larger patches or less overlap.")
            )
        grid = PatchGrid.from_bounds(slide.image_bounds, cell_px, stride)
        self.canvas = SlideCanvas(slide, cell_px / settings.size)

        fitting = math.sqrt(slide.width * slide.height / OVERVIEW_MAX_PIXELS)
        wanted = max(cell_px / OVERVIEW_PX_PER_CELL, fitting)
        coarse = SlideCanvas(slide, wanted)
        if coarse.level is self.canvas.level:
            coarse = self.canvas  # one decoding then serves the overview and the patches
        factor = max(1, round(wanted / coarse.downsample), math.ceil(fitting / coarse.downsample))
        overview, downsample = coarse.overview(factor * coarse.downsample, workers)
        _require_light_background(slide, overview, downsample)
        if slide.has_large_tiles:
            require_matching_canvases(slide, [coarse, self.canvas])

        masks = _find_tissue_in_each(slide.image_bounds, overview, downsample, mpp)
        tissue = grid.mask_fractions(masks.tissue, downsample)
        statuses = np.full(len(tissue), CellStatus.KEPT, np.int64)
        statuses[tissue < settings.min_tissue] = CellStatus.LITTLE_TISSUE
        statuses[grid.mask_fractions(masks.ink, downsample) > MAX_INK_FRACTION] = CellStatus.INK
        if regions is not None:
            candidates = np.flatnonzero(statuses == CellStatus.KEPT)
            inside = PatchGrid(grid.x[candidates], grid.y[candidates], cell_px).roi_fractions(regions)
            statuses[candidates[inside < MIN_ROI_FRACTION]] = CellStatus.OUTSIDE_REGIONS
        if max(overview.shape) < LEAST_PICTURE_PX:  # enough to find tissue on, but too coarse for a figure
            factor = max(1, int(max(slide.width, slide.height) / self.canvas.downsample / LEAST_PICTURE_PX))
            overview, downsample = self.canvas.overview(factor * self.canvas.downsample, workers)
        self.survey = SlideSurvey(overview, downsample, masks.threshold, grid, tissue, statuses, regions)

    def patches(self) -> Iterator[Patch]:
        """Block by block, in an order that does not depend on the number of workers."""
        grid, kept = self.survey.grid, np.flatnonzero(self.survey.statuses == CellStatus.KEPT)
        if not len(kept):
            return
        span = max(1, BLOCK_PX // self.settings.size) * grid.size
        block = grid.y[kept] // span * (grid.x.max() + 1) + grid.x[kept] // span
        order = np.argsort(block, kind="stable")
        blocks = np.split(kept[order], np.flatnonzero(np.diff(block[order])) + 1)
        for cells, patches in zip(blocks, self.workers.imap(self._read_block, blocks), strict=True):
            for cell, patch in zip(cells, patches, strict=True):
                if (patch.focus or 0) < self.settings.min_focus:
                    self.survey.statuses[cell] = CellStatus.OUT_OF_FOCUS
                else:
                    yield patch

    def _read_block(self, cells: Ints) -> list[Patch]:
        grid, scale, size = self.survey.grid, self.canvas.downsample, self.settings.size

        def extent(starts: Ints, limit: int) -> tuple[int, int]:
            first = max(0, int(starts.min() / scale) - RESAMPLING_MARGIN_PX)
            return first, max(
                1, min(int(limit / scale), int((starts.max() + grid.size) / scale) + RESAMPLING_MARGIN_PX) - first
            )

        slide = self.canvas.slide
        (left, width), (top, height) = extent(grid.x[cells], slide.width), extent(grid.y[cells], slide.height)
        block = self.canvas.read(left, top, width, height)
        patches = []
        for cell in cells:
            x, y = int(grid.x[cell]), int(grid.y[cell])
            pixels = resample_window(
                block, Box(x / scale - left, y / scale - top, *[grid.size / scale] * 2), size, size
            )
            tissue = float(self.survey.tissue[cell])
            patches.append(Patch(pixels, pixel_digest(pixels), tissue, focus_score(pixels), x, y, grid.size))
        return patches


def require_brightfield(slide: Slide, workers: Executor) -> None:
    """Refuse a small slide that looks like fluorescence. Larger ones are judged when they are surveyed."""
    if any(level.width * level.height <= OVERVIEW_MAX_PIXELS for level in slide.levels):
        downsample = max(slide.width, slide.height) / 512
        _require_light_background(slide, *SlideCanvas(slide, downsample).overview(downsample, workers))


def _part_of_overview(image: Box, downsample: float) -> tuple[slice, slice]:
    def span(start: float, length: float) -> slice:
        first = math.ceil(start / downsample)
        return slice(first, max(first + 1, int((start + length) / downsample)))

    return span(image.y, image.height), span(image.x, image.width)


def _find_tissue_in_each(images: Sequence[Box], overview: Pixels, downsample: float, mpp: float | None) -> TissueMasks:
    """Each image has glass of its own, and its border is no coverslip edge."""
    tissue, ink = np.zeros((2, *overview.shape[:2]), bool)
    thresholds = []
    for part in (_part_of_overview(image, downsample) for image in images):
        if overview[part].size:
            masks = find_tissue(np.ascontiguousarray(overview[part]), mpp * downsample if mpp else None)
            tissue[part], ink[part] = masks.tissue, masks.ink
            thresholds.append(masks.threshold)
    return TissueMasks(tissue, ink, max(thresholds, default=0))


def _require_light_background(slide: Slide, overview: Pixels, downsample: float) -> None:
    for image in slide.image_bounds:
        if _glows_in_the_dark(overview[_part_of_overview(image, downsample)]):
            raise SlideError(Problem(slide.path, f"{not_brightfield_message('signal on a dark background')}."))


def _glows_in_the_dark(overview: Pixels) -> bool:
    """RGB does not mean brightfield: fluorescence is mostly dark, and what shines in it is far from white."""
    red, green, blue = overview[::4, ::4].reshape(-1, 3).T
    darkest, brightest = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    scanned = darkest < WHITE
    lit = darkest[scanned & (brightest > 20)]
    return bool(
        2 * (darkest[scanned] < 50).sum() > scanned.sum()
        and (lit > 120).sum() <= 0.1 * len(lit)
        and 2 * scanned.sum() > scanned.size
    )
