"""The section on a slide: its tissue with the air spaces inside it, as a pathologist would outline it.

It is found on the overview in the slide's part, so stores of every version have it. A large scan's overview is kept too
coarsely to show alveolar walls, so there tiling finds the section, and keeps it.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from wsi_ipf.core.arrays import Floats, Mask, Pixels
from wsi_ipf.pathology.slides.colour import darkest_channel
from wsi_ipf.pathology.slides.settings import PAPER_PATCH_UM
from wsi_ipf.pathology.slides.tiler import OVERVIEW_PX_PER_CELL, PatchGrid, SlideSurvey
from wsi_ipf.pathology.slides.tissue import PATCH_GLASS_LEVEL, find_section, find_tissue, trim_rim
from wsi_ipf.pathology.store.index import PARTS_FOLDER, Entry
from wsi_ipf.pathology.store.parts import OVERVIEW_IMAGE, read_part_metadata
from wsi_ipf.pathology.store.quality import MAX_PICTURE_PX
from wsi_ipf.pathology.store.views import View

MIN_COVERAGE = 1e-4  # so that a mean over bare glass is still defined
MIN_STAINED_SHARE = 0.25  # of a pixel of the overview, which an alveolar wall does not fill
MAX_CACHED_SECTIONS = 256  # each takes up to about 1 MB
SECTION_IMAGE = "section.png"


class Section(NamedTuple):
    """A mask of a slide's section, from its top left corner, and the slide's pixels along one of the mask's."""

    mask: Mask
    downsample: float

    def interior(self) -> "Section":
        """Return the section without its outermost pixels, which can be up to half glass."""
        return self._replace(mask=cv2.erode(self.mask.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool))

    def coverage(self, x: int, y: int, size: int, side: int) -> NDArray[np.float32]:
        """Return the section's share in each of `side` x `side` squares of a patch."""
        left, top, span = (round(value / self.downsample) for value in (x, y, size))
        rows = np.arange(top, top + max(1, span)).clip(0, self.mask.shape[0] - 1)
        columns = np.arange(left, left + max(1, span)).clip(0, self.mask.shape[1] - 1)
        window = self.mask[np.ix_(rows, columns)].astype(np.float32)
        return np.asarray(cv2.resize(window, (side, side), interpolation=cv2.INTER_AREA))


def read_section(store: Path, entry: Entry) -> Section | None:
    """Return the section on an entry's slide, or None for ready-made patches and for features without their slide."""
    if entry.kind != "slide" or (entry.features and len(entry.sources) < 2):
        return None
    slide_part = Path(entry.part).parts[0]  # border patches lie in a folder inside it
    bits, width, downsample = _find_packed_section((store / PARTS_FOLDER / slide_part).absolute())
    return Section(np.unpackbits(bits, axis=1, count=width).view(bool), downsample)


def section_coverage(view: View, side: int) -> NDArray[np.float32]:
    """Return the section's share in each of `side` x `side` squares of each patch. It is 1 where there is no slide."""
    coverage = np.ones((len(view), side, side), np.float32)
    start = 0
    for _, group in groupby(view.entries, lambda entry: entry.part):
        entries = list(group)
        if section := read_section(view.path, entries[0]):
            interior = section.interior()
            columns = view.part_metadata(entries[0])["patches"]
            indices = (index for entry in entries for index in range(entry.start, entry.start + entry.count))
            for position, index in enumerate(indices, start):
                x, y, size = (columns[name][index] for name in ("x", "y", "size"))
                coverage[position] = interior.coverage(x, y, size, side)
        start += sum(entry.count for entry in entries)
    return coverage.clip(MIN_COVERAGE)


def estimate_coverage(patch: Pixels, patch_um: float | None, side: int) -> NDArray[np.float32]:
    """Return what `section_coverage` would of a patch, as far as it can be told without the slide."""
    cells = OVERVIEW_PX_PER_CELL
    is_stained = (darkest_channel(patch) < PATCH_GLASS_LEVEL).astype(np.float32)
    tissue = cv2.resize(is_stained, (cells, cells), interpolation=cv2.INTER_AREA) >= MIN_STAINED_SHARE
    mirrored = np.pad(tissue, cells, "symmetric")  # so that the air spaces which the patch cuts are closed
    section = Section(find_section(mirrored, (patch_um or PAPER_PATCH_UM) / cells), 1)
    return section.interior().coverage(cells, cells, cells, side).clip(MIN_COVERAGE)


def tissue_weights(view: View) -> dict[str, Floats]:
    """Return, by case, the share of each patch that lies in the section. A ready-made patch counts whole."""
    return {case: section_coverage(patches, 1).ravel().astype(float) for case, patches in view.by_case().items()}


def rasterise_regions(rings: Sequence[ArrayLike], shape: tuple[int, ...], downsample: float) -> Mask:
    """Return a mask of a slide's regions, from the rings that its part records, on an image at `downsample`."""
    points = [np.rint(np.array(ring) / downsample - 0.5).astype(np.int32) for ring in rings]
    return cv2.fillPoly(np.zeros(shape, np.uint8), points, (1,)) > 0


def write_section(folder: Path, survey: SlideSurvey, mpp: float | None) -> dict[str, float]:
    """Save the section of a slide whose overview will be reduced, and return what its part's metadata records of it."""
    if max(survey.overview.shape) <= MAX_PICTURE_PX:
        return {}
    mask = _find_section_on(survey.overview, survey.downsample, mpp, survey.grid.size)
    Image.fromarray(mask).save(folder / SECTION_IMAGE)
    return {"section_downsample": survey.downsample}


def _find_section_on(overview: Pixels, downsample: float, mpp: float | None, cell_px: int) -> Mask:
    """Return the section on an overview. Without a pixel size, its gaps are judged in proportion to a patch."""
    overview_mpp = downsample * (mpp or PAPER_PATCH_UM / cell_px)
    return trim_rim(find_section(find_tissue(overview, overview_mpp).tissue, overview_mpp), overview)


@lru_cache(MAX_CACHED_SECTIONS)
def _find_packed_section(part: Path) -> tuple[NDArray[np.uint8], int, float]:
    """Return a part's section as packed bits, with its width and downsample. Parts never change, so it is cached."""
    metadata = read_part_metadata(part)
    columns = metadata["patches"]
    grid = PatchGrid(np.array(columns["x"]).clip(0), np.array(columns["y"]).clip(0), columns["size"][0])
    if downsample := metadata.get("section_downsample"):
        with Image.open(part / SECTION_IMAGE) as image:
            mask = np.asarray(image.convert("L")) > 0
    else:
        downsample = metadata["overview_downsample"]
        with Image.open(part / OVERVIEW_IMAGE) as image:
            mask = _find_section_on(np.asarray(image), downsample, metadata["mpp"], grid.size)

    # Tiling judged another overview. Tissue that it found, and that is missed here, is still no glass.
    recorded = np.array(columns["tissue"], float)
    missed = grid.mask_fractions(mask, downsample) < recorded / 2
    mask |= grid.subset(missed).to_mask(mask.shape, downsample)
    if not mask.any():  # nothing tells tissue from glass on this slide
        mask[:] = True
    return np.packbits(mask, axis=1), mask.shape[1], downsample
