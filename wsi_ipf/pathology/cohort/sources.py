"""Checking each image, and what it will be cut by, before any long work."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import shapely

from wsi_ipf.core.digests import digest, file_digest
from wsi_ipf.core.errors import SlideError
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.cohort.table import Row
from wsi_ipf.pathology.slides.annotations import Frame, embedded_regions, read_regions
from wsi_ipf.pathology.slides.base import Box, Slide, reading
from wsi_ipf.pathology.slides.formats import open_slide
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.slides.tiler import require_brightfield

MIN_CELL_PX, MAX_SIDE_PX = 4, 2_000_000


@dataclass(frozen=True)
class Source:
    row: Row
    digests: tuple[str, ...]  # one for the file, or for each scene that is used
    modified: int
    mpp: float | None = None
    recorded_mpp: float | None = None
    cell_px: int = 0
    regions: shapely.Geometry | None = None


@dataclass
class Inspection:
    sources: list[Source] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # of single images
    classes: set[str] = field(default_factory=set)  # of all regions, in lower case

    def unused_classes(self, settings: TileSettings) -> list[str]:
        named = (*settings.roi_include, *settings.roi_exclude)
        return [name for name in named if self.classes and name.strip().casefold() not in self.classes]


def inspect(rows: Sequence[Row], settings: TileSettings, workers: Workers) -> Inspection:
    inspection = Inspection()
    for row in rows:
        try:
            if (shown := str(row.path.resolve()).encode(errors="replace").decode()) != str(row.path.resolve()):
                raise SlideError(f"{shown}: its name is not valid UTF-8. Rename it.")
            with reading(row.path):
                modified = row.path.stat().st_mtime_ns
                plain = Source(row, (file_digest(row.path),), modified)
            inspection.sources.append(
                plain if row.ready_made else _inspect_slide(plain, settings, workers, inspection.classes)
            )
        except SlideError as error:
            inspection.failures.append(str(error))
    return inspection


def _inspect_slide(plain: Source, settings: TileSettings, workers: Workers, classes: set[str]) -> Source:
    row = plain.row
    with open_slide(row.path, row.scene, settings.czi_colour) as slide:
        if slide.unusable:
            raise SlideError(f"{row.path}: {slide.unusable}.")
        if max(slide.width, slide.height) > MAX_SIDE_PX:
            raise SlideError(f"{row.path}: is over the limit of {MAX_SIDE_PX:,} pixels a side. Check the file.")
        mpp = row.mpp or slide.mpp
        cell_px = settings.patch_px or (round(settings.patch_um / mpp) if mpp else None)
        if cell_px is None:
            require_brightfield(slide, workers)  # so as not to send the user after a pixel size in vain
            raise SlideError(
                f"{row.path}: its pixel size is missing, zero or absurd. "
                "Give microns per pixel with --mpp, or in the table's `mpp` column."
            )
        if cell_px < MIN_CELL_PX:
            raise SlideError(f"{row.path}: at {mpp} µm per pixel, a patch would be {cell_px} px. Raise --patch-um.")
        digests = content_digests(slide, plain.digests[0])
        regions = _regions(slide, row.roi, settings, classes) if row.roi else None
        return Source(row, digests, plain.modified, mpp, slide.mpp, cell_px, regions)


def content_digests(slide: Slide, of_file: str) -> tuple[str, ...]:
    identity = digest(slide.identity) if slide.identity else of_file
    return tuple(digest(identity, scene) for scene in slide.scenes_shown) or (identity,)


def _regions(slide: Slide, path: Path, settings: TileSettings, classes: set[str]) -> shapely.Geometry:
    def whole(box: Box) -> tuple[int, int, int, int]:
        return int(box.x), int(box.y), int(box.width), int(box.height)

    frame = Frame(
        slide.width,
        slide.height,
        slide.mpp,
        bounds_origin=(0, 0) if slide.scenes else slide.origin,
        scenes=tuple(whole(box) for box in slide.scenes.values()),
        scene=None if slide.scene is None else whole(slide.scenes[slide.scene]),
        centre_offset_nm=slide.centre_offset_nm,
        classes_met=classes,
    )
    if slide.graphics_xml and path.samefile(slide.path):
        return embedded_regions(slide.graphics_xml, str(path), frame, settings.roi_include, settings.roi_exclude)
    return read_regions(path, frame, settings.roi_include, settings.roi_exclude)


def class_problems(rows: Sequence[Row], settings: TileSettings) -> list[str]:
    if (settings.roi_include or settings.roi_exclude) and rows and not any(row.roi for row in rows):
        return ["it has no regions for --roi-include or --roi-exclude to choose from; give --roi or a `roi` column"]
    return []


def duplicate_problems(sources: Sequence[Source]) -> list[str]:
    """One image under two cases, by content and whatever its name; or one file listed twice."""
    by_content = defaultdict(list)
    for source in sources:
        for content in source.digests:
            by_content[content].append(source.row)
    problems = []
    for rows in by_content.values():
        if len(rows) == 1:
            continue
        cases = sorted({row.case for row in rows} - {""})
        places = ", ".join(f"{row.place}: {row.path.name}" if row.line else row.place for row in rows)
        if len(cases) > 1:
            problems.append(f"the same image is under cases {' and '.join(cases)} ({places}); keep it under one")
        elif len({row.path.resolve() for row in rows}) < len(rows):
            problems.append(f"the same file is listed twice ({places}); list it once")
    return list(dict.fromkeys(problems))
