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
from wsi_ipf.core.errors import SlideError
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.cohort.recognition import OVERVIEW_PX, slide_fingerprints
from wsi_ipf.pathology.cohort.sources import MAX_SIDE_PX
from wsi_ipf.pathology.slides.base import WHITE, Slide
from wsi_ipf.pathology.slides.canvas import Canvas
from wsi_ipf.pathology.slides.formats import open_slide
from wsi_ipf.pathology.slides.grid import Grid
from wsi_ipf.pathology.slides.tiler import LEAST_IN_REGIONS, CellStatus, Survey
from wsi_ipf.pathology.store.feature_files import Features
from wsi_ipf.pathology.store.feature_intake import FeatureSource
from wsi_ipf.pathology.store.parts import FEATURES, write_records
from wsi_ipf.pathology.store.quality import write_pictures
from wsi_ipf.workflow.likeness.sketches import sketches_of
from wsi_ipf.workflow.lineage import Lineage

VERSION = 2  # raise it when the same file would give another part
BOUNDED_SUFFIXES = (".mrxs", ".scn")  # their coordinates begin outside the scanned area
MARKED_ROWS = 64
FOOTPRINT_PX, FOOTPRINT_GREY = 1000, 205
LEVEL_DOWNSAMPLES = (2, 4, 8, 16, 32)
# Far below what tiling takes for tissue: another program chose the patches, and only bare glass is to be noticed.
STAINED_BELOW_GLASS, LEAST_STAINED = 10, 0.05  # grey levels; a share of a patch


def part_key(source: FeatureSource) -> str:
    regions = source.regions and source.regions.wkb_hex
    return digest("features", VERSION, source.digests, source.modified, source.pixel_um, regions)


def corner_of(slide: Slide) -> tuple[int, int]:
    """Of its scanned area, in the coordinates of other programs. A CZI's origin is a place on the stage."""
    return (0, 0) if slide.format == "czi" else slide.origin


def write_part(folder: Path, source: FeatureSource, workers: Workers) -> None:
    features, coordinates = source.file.load()
    lineage, grid = _lineage(source, features), _grid(source, coordinates)
    facts: dict[str, Any] = {"width": 0, "height": 0, "scenes": {}, "regions": []}
    statuses = np.full(len(features), CellStatus.KEPT, np.int64)
    if grid:
        facts, survey, fingerprints = _surveyed(source, grid, workers)
        grid, statuses = survey.grid, survey.statuses
        facts["regions"] = [ring.round().tolist() for ring in survey.outlines()]
        facts |= write_pictures(folder, survey)
        lineage = replace(lineage, fingerprints=lineage.fingerprints | fingerprints)
    elif source.regions is not None:
        raise SlideError(f"{source.file.path}: has no coordinates to lay its regions on. Empty `roi`.")
    kept = statuses == CellStatus.KEPT
    np.save(folder / FEATURES, features[kept])
    unknown = [None] * int(kept.sum())
    columns = {
        "x": grid.x[kept].tolist() if grid else unknown,
        "y": grid.y[kept].tolist() if grid else unknown,
        "size": [grid.size] * len(unknown) if grid else unknown,
        **dict.fromkeys(("tissue", "focus", "digest"), unknown),
        "blank": [True] * len(unknown),  # it has no pixels for the guard, which is given `lineage` instead
    }
    write_records(
        folder,
        columns,
        **facts,
        mpp=source.pixel_um,
        cells={status.name.lower(): int((statuses == status).sum()) for status in CellStatus},
        fingerprints=[None],
        cuttings=[None],
        content=pixel_digest(features[kept].view(np.uint8)),
        lineage=lineage.to_json(),
    )


def _lineage(source: FeatureSource, features: Features) -> Lineage:
    """It knows a copy of the file in either layout and precision, a part of it, and the slide extracted again."""
    rows = [pixel_digest(row.view(np.uint8)) for row in features.clip(-6e4, 6e4).astype(np.float16)]
    # Blank patches give the same row in any slide. So rows count in pairs, and not if the file repeats them.
    repeats = Counter(rows)
    single = [row for row in rows if repeats[row] == 1]
    pairs = sorted(digest(*sorted(pair)) for pair in pairwise(single))
    own = Lineage(
        sources=frozenset({digest(sorted(rows))}),
        patches=frozenset(pairs[:MARKED_ROWS]),
        sketches=sketches_of(features),
    )
    origin = source.file.origin
    return Lineage.union([own, Lineage.from_json(origin.lineage)]) if origin else own


def _grid(source: FeatureSource, coordinates: Floats | None) -> Grid | None:
    """In the file's own full-resolution pixels, if those can be known."""
    file, mpp = source.file, source.pixel_um
    if coordinates is None or not file.unit or (file.origin and file.origin.pictures):
        return None
    if source.row.path.suffix.lower() in BOUNDED_SUFFIXES and not (source.slide or file.origin):
        return None
    if file.unit == "px":
        size = file.cell_px or _stride(coordinates)
    elif mpp and file.space.patch_um:
        coordinates, size = coordinates / mpp, round(file.space.patch_um / mpp)
    else:
        return None
    if not size:
        return None
    if max(abs(coordinates).max(), size) > MAX_SIDE_PX:
        raise SlideError(f"{file.path}: its coordinates are over the limit of {MAX_SIDE_PX:,} pixels. Check the file.")
    x, y = np.rint(coordinates).astype(np.int64).T
    return Grid(x, y, size)


def _stride(coordinates: Floats) -> int | None:
    """The commonest step between neighbours in a row or a column. CLAM's files state no width."""
    steps: Counter[int] = Counter()
    for points in (coordinates, coordinates[:, ::-1]):
        along, across = np.diff(points[np.lexsort(points.T)], axis=0).T
        steps.update(np.rint(along[(across == 0) & (along >= 1)]).astype(int).tolist())
    return min(steps, key=lambda step: (-steps[step], step), default=None)


def _surveyed(source: FeatureSource, grid: Grid, workers: Workers) -> tuple[dict[str, Any], Survey, frozenset[str]]:
    """The slide's facts, its overview with the cells, and its fingerprints. Without it, the cells' own footprint."""
    file, scenes, fingerprints = source.file, {}, list[str | None]()
    if source.slide:
        with open_slide(source.row.path, source.row.scene) as slide:
            grid, (width, height) = _from_corner(grid, corner_of(slide)), (slide.width, slide.height)
            _require_inside(source, grid, slide)
            wanted = max(1, max(width, height) / OVERVIEW_PX)
            overview, downsample = Canvas(slide, wanted).overview(wanted, workers)
            if not file.origin:
                _require_on_tissue(source, grid, slide, overview, downsample)
            scenes = {scene: slide.scenes[scene] for scene in slide.scenes_shown}
            fingerprints = slide_fingerprints(slide, overview, downsample)
    else:
        grid = _from_corner(grid, file.origin.corner) if file.origin else grid
        covered = max(1, int(grid.x.max()) + grid.size), max(1, int(grid.y.max()) + grid.size)
        stated = file.origin.extent if file.origin else file.extent or covered
        width, height = (min(MAX_SIDE_PX, max(sides)) for sides in zip(stated, covered, strict=True))
        overview, downsample = _footprint(grid, width, height)
    statuses: Ints = np.full(len(grid.x), CellStatus.KEPT, np.int64)
    if source.regions is not None:
        statuses[grid.share_inside(source.regions) < LEAST_IN_REGIONS] = CellStatus.OUTSIDE_REGIONS
    survey = Survey(overview, downsample, 0, grid, np.ones(len(statuses)), statuses, source.regions)
    return {"width": width, "height": height, "scenes": scenes}, survey, frozenset(filter(None, fingerprints))


def _from_corner(grid: Grid, corner: tuple[int, int]) -> Grid:
    return Grid(grid.x - corner[0], grid.y - corner[1], grid.size)


def _require_inside(source: FeatureSource, grid: Grid, slide: Slide) -> None:
    outside = (np.minimum(grid.x, grid.y) <= -grid.size) | (grid.x >= slide.width) | (grid.y >= slide.height)
    if outside.any():
        raise SlideError(
            f"{source.file.path}: has patches outside {source.row.path}, which is {slide.width} x {slide.height} px. "
            "Check that it is this slide's file, and the slide's pixel size."
        )


def _require_on_tissue(source: FeatureSource, grid: Grid, slide: Slide, overview: Pixels, downsample: float) -> None:
    """Refuse patches that lie on glass, as those of another pyramid level or another slide do."""
    darkest = overview.min(axis=2)
    stained = darkest < np.percentile(darkest, 90) - STAINED_BELOW_GLASS
    summed = cv2.integral(stained.view(np.uint8))
    corner_x, corner_y = corner_of(slide)

    def share_on_tissue(factor: int) -> float:
        """Return the share of patches that hold tissue, were their coordinates so many times as large."""
        x, y = (grid.x + corner_x) * factor - corner_x, (grid.y + corner_y) * factor - corner_y
        side = max(1, round(grid.size * factor / downsample))
        left, right = (np.clip((x / downsample).astype(int) + end, 0, stained.shape[1]) for end in (0, side))
        top, bottom = (np.clip((y / downsample).astype(int) + end, 0, stained.shape[0]) for end in (0, side))
        pixels = summed[bottom, right] - summed[top, right] - summed[bottom, left] + summed[top, left]
        return float(np.mean(pixels >= LEAST_STAINED * side**2))

    # A file that kept every cell of its slide, glass and all, is on tissue as often as chance has it.
    if (as_given := share_on_tissue(1)) > 2 / 3:
        return
    problem = f"{source.file.path}: {1 - as_given:.0%} of its patches lie on the glass of {source.row.path}"
    if factor := next((factor for factor in LEVEL_DOWNSAMPLES if share_on_tissue(factor) >= 0.9), None):
        raise SlideError(
            f"{problem}, and they fit its tissue at {factor} times their coordinates. Those seem to be of a smaller "
            "pyramid level. Give `coords` in level-0 pixels, or check the slide's pixel size."
        )
    if as_given < stained.mean() / 2:
        raise SlideError(f"{problem}. Check that it is this slide's file, and that its `coords` are of level 0.")


def _footprint(grid: Grid, width: int, height: int) -> tuple[Pixels, float]:
    downsample = max(width, height) / FOOTPRINT_PX
    picture = np.full((max(1, round(height / downsample)), max(1, round(width / downsample)), 3), WHITE, np.uint8)
    edges = np.column_stack([grid.x, grid.y, grid.x + grid.size, grid.y + grid.size])
    for left, top, right, bottom in np.rint(edges.clip(0) / downsample).astype(int):
        picture[top:bottom, left:right] = FOOTPRINT_GREY
    return picture, downsample
