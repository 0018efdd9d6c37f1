"""A part that holds a slide's features in place of its pixels."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats, Ints, Pixels
from wsi_ipf.core.digests import digest, pixel_digest
from wsi_ipf.core.errors import Problem, SlideError
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.pathology.cohort.sources import MAX_SLIDE_SIDE_PX, read_fingerprint_overview, slide_fingerprints
from wsi_ipf.pathology.slides.base import WHITE, Slide
from wsi_ipf.pathology.slides.formats import open_slide
from wsi_ipf.pathology.slides.tiler import MIN_ROI_FRACTION, CellStatus, PatchGrid, SlideSurvey
from wsi_ipf.pathology.store.feature_files import FeatureFile, FeatureMatrix
from wsi_ipf.pathology.store.inspection import FeatureSource
from wsi_ipf.pathology.store.parts import FEATURES_FILE, count_cells, write_part_metadata
from wsi_ipf.pathology.store.quality import write_overviews
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.near_duplicates.sketches import sketch_features

FEATURE_PART_VERSION = 2  # raise it when the same file would give another part
OFFSET_ORIGIN_SUFFIXES = (".mrxs", ".scn")  # their coordinates begin outside the scanned area
LINEAGE_ROW_PAIRS = 64  # pairs of feature rows that a lineage records
# Without the slide, the overview is a grey footprint of the patches.
FOOTPRINT_PX = 1000
FOOTPRINT_GREY = 205
LEVEL_DOWNSAMPLES = (2, 4, 8, 16, 32)
# Far below what tiling takes for tissue: another program chose the patches, and only bare glass is to be noticed.
STAINED_BELOW_GLASS = 10  # grey levels
MIN_STAINED_FRACTION = 0.05  # of a patch


def feature_part_key(source: FeatureSource) -> str:
    """Return the name of a feature file's part: a digest of all that shapes the part."""
    regions = source.regions and source.regions.wkb_hex
    scale = (source.pixel_um, source.file.cell_px)  # another file may state the second
    return digest("features", FEATURE_PART_VERSION, source.digests, source.modified, scale, regions)


def scanned_area_origin(slide: Slide) -> tuple[int, int]:
    """Return the corner of the scanned area in other programs' coordinates.

    A CZI's own origin is a place on the stage, so it does not count.
    """
    return (0, 0) if slide.format == "czi" else slide.origin


def write_feature_part(folder: Path, source: FeatureSource, workers: ThreadPool) -> None:
    """Write the features that lie inside the regions, their metadata and, if they can be placed, the overviews."""
    features, coordinates = source.file.load()
    lineage = _compute_lineage(source, features)
    grid = _make_grid(source, coordinates)
    metadata: dict[str, Any] = {"width": 0, "height": 0, "scenes": {}, "regions": []}
    statuses = np.full(len(features), CellStatus.KEPT, np.int64)
    if grid:
        metadata, survey, fingerprints = _survey_slide(source, grid, workers)
        grid = survey.grid
        statuses = survey.statuses
        metadata["regions"] = [ring.round().tolist() for ring in survey.outlines()]
        metadata |= write_overviews(folder, survey)
        lineage = replace(lineage, fingerprints=lineage.fingerprints | fingerprints)
    elif source.regions is not None:
        raise SlideError(Problem(source.file.path, "has no coordinates to lay its regions on.", "Empty `roi`."))

    kept = statuses == CellStatus.KEPT
    np.save(folder / FEATURES_FILE, features[kept])
    count = int(kept.sum())
    unknown = [None] * count
    columns = {
        "x": grid.x[kept].tolist() if grid else unknown,
        "y": grid.y[kept].tolist() if grid else unknown,
        "size": [grid.size] * count if grid else unknown,
        **dict.fromkeys(("tissue", "focus", "digest"), unknown),
        "blank": [True] * count,  # it has no pixels for the guard, which is given `lineage` instead
    }
    write_part_metadata(
        folder,
        columns,
        **metadata,
        mpp=source.pixel_um,
        cells=count_cells(statuses),
        fingerprints=[None],
        cuttings=[None],
        content=pixel_digest(features[kept].view(np.uint8)),
        lineage=lineage.to_json(),
    )


def _compute_lineage(source: FeatureSource, features: FeatureMatrix) -> Lineage:
    """Return a lineage that recognises a copy in any layout or precision, a subset, or a second extraction."""
    rows = [pixel_digest(row.view(np.uint8)) for row in features.clip(-6e4, 6e4).astype(np.float16)]
    # Blank patches give the same row in any slide. So rows count in pairs, and not if the file repeats them.
    repeats = Counter(rows)
    unique_rows = [row for row in rows if repeats[row] == 1]
    pairs = sorted(digest(*sorted(pair)) for pair in pairwise(unique_rows))
    lineage = Lineage(
        sources=frozenset({digest(sorted(rows))}),
        patches=frozenset(pairs[:LINEAGE_ROW_PAIRS]),
        sketches=sketch_features(features),
    )
    origin = source.file.origin
    return Lineage.union([lineage, Lineage.from_json(origin.lineage)]) if origin else lineage


def _make_grid(source: FeatureSource, coordinates: Floats | None) -> PatchGrid | None:
    """Return the patches' grid in the file's own full-resolution pixels, or None if those cannot be known."""
    file = source.file
    mpp = source.pixel_um
    if coordinates is None or not file.unit or (file.origin and file.origin.pictures):
        return None
    if source.row.path.suffix.lower() in OFFSET_ORIGIN_SUFFIXES and not (source.slide or file.origin):
        return None
    if file.unit == "px":
        size = file.cell_px or _infer_stride(coordinates)
    elif mpp and file.space.patch_um:
        coordinates = coordinates / mpp
        size = round(file.space.patch_um / mpp)
    else:
        return None
    if not size:
        return None
    if max(abs(coordinates).max(), size) > MAX_SLIDE_SIDE_PX:
        raise SlideError(
            Problem(
                file.path, f"its coordinates are over the limit of {MAX_SLIDE_SIDE_PX:,} pixels.", "Check the file."
            )
        )
    x, y = np.rint(coordinates).astype(np.int64).T
    return PatchGrid(x, y, size)


def _infer_stride(coordinates: Floats) -> int | None:
    """Return the commonest step between neighbours in a row or a column, where no file states the patches' width."""
    steps: Counter[int] = Counter()
    for points in (coordinates, coordinates[:, ::-1]):
        along, across = np.diff(points[np.lexsort(points.T)], axis=0).T
        steps.update(np.rint(along[(across == 0) & (along >= 1)]).astype(int).tolist())
    return min(steps, key=lambda step: (-steps[step], step), default=None)


def _survey_slide(
    source: FeatureSource, grid: PatchGrid, workers: ThreadPool
) -> tuple[dict[str, Any], SlideSurvey, frozenset[str]]:
    """Return the slide's metadata, its survey and its fingerprints.

    If the slide is not at hand, the overview is the footprint of its patches, and there are no fingerprints.
    """
    file = source.file
    scenes = {}
    fingerprints: list[str | None] = []
    if source.slide:
        with open_slide(source.row.path, source.row.scene) as slide:
            grid = _shift_grid(grid, scanned_area_origin(slide))
            width, height = slide.width, slide.height
            _require_inside(source, grid, slide)
            overview, downsample = read_fingerprint_overview(slide, workers)
            if not file.origin:
                _require_on_tissue(source, grid, slide, overview, downsample)
            scenes = {scene: slide.scenes[scene] for scene in slide.selected_scenes}
            fingerprints = slide_fingerprints(slide, overview, downsample)
    else:
        if file.origin:
            grid = _shift_grid(grid, file.origin.corner)
        width, height = _estimate_extent(file, grid)
        overview, downsample = _draw_footprint(grid, width, height)
    statuses: Ints = np.full(len(grid.x), CellStatus.KEPT, np.int64)
    if source.regions is not None:
        statuses[grid.roi_fractions(source.regions) < MIN_ROI_FRACTION] = CellStatus.OUTSIDE_REGIONS
    survey = SlideSurvey(overview, downsample, 0, grid, np.ones(len(statuses)), statuses, source.regions)
    return {"width": width, "height": height, "scenes": scenes}, survey, frozenset(filter(None, fingerprints))


def _estimate_extent(file: FeatureFile, grid: PatchGrid) -> tuple[int, int]:
    """Return the slide's width and height as the file states them, but no less than its patches cover."""
    covered = max(1, int(grid.x.max()) + grid.size), max(1, int(grid.y.max()) + grid.size)
    stated = file.origin.extent if file.origin else (file.extent or covered)
    width, height = (min(MAX_SLIDE_SIDE_PX, max(sides)) for sides in zip(stated, covered, strict=True))
    return width, height


def _shift_grid(grid: PatchGrid, corner: tuple[int, int]) -> PatchGrid:
    """Return the grid with its coordinates counted from `corner`."""
    return PatchGrid(grid.x - corner[0], grid.y - corner[1], grid.size)


def _require_inside(source: FeatureSource, grid: PatchGrid, slide: Slide) -> None:
    """Refuse patches that lie wholly outside the slide."""
    outside = (np.minimum(grid.x, grid.y) <= -grid.size) | (grid.x >= slide.width) | (grid.y >= slide.height)
    if outside.any():
        raise SlideError(
            Problem(
                source.file.path,
                f"has patches outside {source.row.path}, which is {slide.width} x {slide.height} px.",
                "Check that it is this slide's file, and the slide's pixel size.",
                kind="patches outside the slide",
            )
        )


def _require_on_tissue(
    source: FeatureSource, grid: PatchGrid, slide: Slide, overview: Pixels, downsample: float
) -> None:
    """Refuse patches that lie on glass, as those of another pyramid level or another slide do."""
    darkest = overview.min(axis=2)
    stained = darkest < np.percentile(darkest, 90) - STAINED_BELOW_GLASS
    integral = cv2.integral(stained.view(np.uint8))
    corner_x, corner_y = scanned_area_origin(slide)

    def share_on_tissue(factor: int) -> float:
        """Return the share of patches that hold tissue, were their coordinates so many times as large."""
        x = (grid.x + corner_x) * factor - corner_x
        y = (grid.y + corner_y) * factor - corner_y
        side = max(1, round(grid.size * factor / downsample))
        left, right = (np.clip((x / downsample).astype(int) + end, 0, stained.shape[1]) for end in (0, side))
        top, bottom = (np.clip((y / downsample).astype(int) + end, 0, stained.shape[0]) for end in (0, side))
        stained_pixels = integral[bottom, right] - integral[top, right] - integral[bottom, left] + integral[top, left]
        return float(np.mean(stained_pixels >= MIN_STAINED_FRACTION * side**2))

    # A file that kept every cell of its slide, glass and all, is on tissue as often as chance has it.
    as_given = share_on_tissue(1)
    if as_given > 2 / 3:
        return
    cause = f"{1 - as_given:.0%} of its patches lie on the glass of {source.row.path}"
    factor = next((factor for factor in LEVEL_DOWNSAMPLES if share_on_tissue(factor) >= 0.9), None)
    if factor:
        raise SlideError(
            Problem(
                source.file.path,
                f"{cause}, and they fit its tissue at {factor} times their coordinates.",
                "Those seem to be of a smaller pyramid level. Give `coords` in level-0 pixels, or check the "
                "slide's pixel size.",
                kind="coordinates of another level",
            )
        )
    if as_given < stained.mean() / 2:
        raise SlideError(
            Problem(
                source.file.path,
                f"{cause}.",
                "Check that it is this slide's file, and that its `coords` are of level 0.",
                kind="patches on the glass",
            )
        )


def _draw_footprint(grid: PatchGrid, width: int, height: int) -> tuple[Pixels, float]:
    """Return an overview that shows the patches in grey on white, and its downsample."""
    downsample = max(width, height) / FOOTPRINT_PX
    picture = np.full((max(1, round(height / downsample)), max(1, round(width / downsample)), 3), WHITE, np.uint8)
    edges = np.column_stack([grid.x, grid.y, grid.x + grid.size, grid.y + grid.size])
    for left, top, right, bottom in np.rint(edges.clip(0) / downsample).astype(int):
        picture[top:bottom, left:right] = FOOTPRINT_GREY
    return picture, downsample
