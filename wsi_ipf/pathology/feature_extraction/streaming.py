"""Feeding a foundation model straight from a slide, so that each pixel is decoded once and none is stored."""

from collections.abc import Generator, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.pathology.cohort.sources import InspectedImage
from wsi_ipf.pathology.slides.base import Slide
from wsi_ipf.pathology.slides.canvas import BLOCK_PX, MAX_CUBIC_REDUCTION, SlideCanvas
from wsi_ipf.pathology.slides.formats import IMAGE_SUFFIXES, open_slide
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.slides.tiler import CellStatus, Tiler
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.index import PatchRow
from wsi_ipf.pathology.store.parts import count_cells, overview_fingerprints, write_part_metadata
from wsi_ipf.pathology.store.writer import PartWriter

CACHE_BYTES = 48 * 2**20  # little is read twice, and memory that is used again is faster than new memory


def can_stream(source: InspectedImage, settings: TileSettings) -> bool:
    """Return whether an image's patches can be chosen without their pixels. A picture may be an exported patch."""
    is_picture = source.row.ready_made or source.row.path.suffix.lower() in IMAGE_SUFFIXES
    return not is_picture and not settings.min_focus


class GridWriter(PartWriter):
    """A writer of parts that say where a slide's patches lie, and hold none of their pixels."""

    def _write_slide(self, folder: Path, source: InspectedImage) -> None:
        with open_slide(source.row.path, source.row.scene, self.settings.czi_colour) as slide:
            tiler = Tiler(slide, source.cell_px, source.mpp, source.regions, self.settings, self.workers)
            survey = tiler.survey
            fingerprints = overview_fingerprints(slide, survey.overview, survey.downsample, len(survey.statuses))
        kept = np.flatnonzero(survey.statuses == CellStatus.KEPT)
        cells = [cell for block in tiler.group_into_blocks(survey.grid, kept) for cell in block]
        columns = {
            "x": survey.grid.x[cells].tolist(),
            "y": survey.grid.y[cells].tolist(),
            "size": [survey.grid.size] * len(cells),
            **dict.fromkeys(("tissue", "focus", "digest"), [None] * len(cells)),
            "blank": [True] * len(cells),  # the guard knows the slide, and later the rows of its features
        }
        write_part_metadata(
            folder,
            columns,
            width=slide.width,
            height=slide.height,
            mpp=source.mpp,
            image=None,
            cells=count_cells(survey.statuses),
            fingerprints=fingerprints,
            cuttings=[None],
        )


def stream_patches(slide: Slide, view: View, side: int, tiles: int) -> Generator[Pixels, None, None]:
    """Yield the patches of a view of one slide at `side` px, in the order of its rows.

    Args:
        slide: The open slide.
        view: Where the patches lie.
        side: The width of a whole patch, in pixels.
        tiles: The number of the encoder's tiles across a patch.
    """
    rows = list(view.rows())
    cell_px = rows[0].size
    assert cell_px
    canvas = SlideCanvas(slide, cell_px / side, CACHE_BYTES)
    reduction = cell_px / canvas.downsample / side
    # One tile is smoothed as the peers' resizing smooths it. Several are resampled as a study resamples them.
    is_smoothed = reduction > (1 if tiles == 1 else MAX_CUBIC_REDUCTION)
    read = partial(_read_patches, canvas, side, cv2.INTER_LINEAR if is_smoothed else cv2.INTER_CUBIC)
    length = max(1, BLOCK_PX // side) ** 2
    with ThreadPool() as workers:
        for patches in workers.imap(read, (rows[start : start + length] for start in range(0, len(rows), length))):
            yield from patches


def _read_patches(canvas: SlideCanvas, side: int, interpolation: int, rows: Sequence[PatchRow]) -> list[Pixels]:
    """Read patches to the nearest whole pixel of the canvas, as resampling between pixels takes six times as long."""
    patches = []
    for row in rows:
        left, top, span = (round(value / canvas.downsample) for value in (row.x, row.y, row.size))
        pixels = canvas.read_region(left, top, span, span)
        if span != side:
            pixels = np.asarray(cv2.resize(pixels, (side, side), interpolation=interpolation))
        patches.append(pixels)
    return patches
