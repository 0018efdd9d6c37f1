"""Checking each image, and what it will be cut by, before any long work."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import shapely

from wsi_ipf.core.digests import digest, file_digest
from wsi_ipf.core.errors import SlideError
from wsi_ipf.core.listing import in_a_list
from wsi_ipf.core.progress import counted
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.cohort.table import Row
from wsi_ipf.pathology.slides.annotations import Frame, embedded_regions, read_regions
from wsi_ipf.pathology.slides.base import Box, Slide
from wsi_ipf.pathology.slides.formats import IMAGE_SUFFIXES, open_slide
from wsi_ipf.pathology.slides.refusals import reading
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.slides.tiler import require_brightfield

MIN_CELL_PX, MAX_SIDE_PX = 4, 2_000_000
MAX_READY_MADE_PX = 2560  # a little over the paper's patches; a larger picture is taken for a slide
SQUARE_WITHIN = 1.1


@dataclass(frozen=True)
class Source:
    row: Row
    digests: tuple[str, ...]  # one for the file, or for each scene that is used
    modified: int
    mpp: float | None = None
    recorded_mpp: float | None = None
    cell_px: int = 0
    regions: shapely.Geometry | None = None
    squeezed: bool = False  # a ready-made patch that is not square
    exported_um: float | None = None  # the width that a ready-made patch's export records


class Failure(NamedTuple):
    """Of a single image."""

    row: Row
    message: str
    others: Sequence[Path] = ()  # what the message may name, besides the row's files


def messages(failed: Sequence[Failure]) -> list[str]:
    return list(dict.fromkeys(failure.message for failure in failed))


@dataclass
class Inspection:
    rows: Sequence[Row] = ()  # all, whether they can be read or not
    sources: list[Source] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    classes: set[str] = field(default_factory=set)  # of all regions, in lower case
    notices: list[str] = field(default_factory=list)  # what the user is to be told before cutting

    @property
    def failures(self) -> list[str]:
        return messages(self.failed)


def inspect(rows: Sequence[Row], settings: TileSettings, workers: Workers, mpp: float | None = None) -> Inspection:
    """`mpp` is for the slides whose pixel size neither their row nor their file gives."""
    inspection = Inspection(rows)
    for row in rows:
        try:
            if (shown := str(row.path.resolve()).encode(errors="replace").decode()) != str(row.path.resolve()):
                raise SlideError(f"{shown}: its name is not valid UTF-8. Rename it.")
            with reading(row.path):
                modified = row.path.stat().st_mtime_ns
                plain = Source(row, (file_digest(row.path),), modified)
            if row.ready_made:
                inspection.sources.append(_inspect_patch(plain))
            else:
                inspection.sources.append(_inspect_slide(plain, settings, workers, inspection, mpp))
        except SlideError as error:
            inspection.failed.append(Failure(row, str(error)))
    if squeezed := [source.row.path for source in inspection.sources if source.squeezed]:
        inspection.notices.append(
            f"Squeezing {counted(len(squeezed), 'picture')} to a square patch each, such as {squeezed[0]}. "
            "To cut them as slides, give their pixel size with --mpp."
        )
    return inspection


def _inspect_patch(plain: Source) -> Source:
    path = plain.row.path
    if plain.row.roi:
        raise SlideError(f"{path}: a ready-made patch takes no regions. Give it --mpp, or an `mpp` in the table.")
    with open_slide(path) as picture:
        short, long = sorted((picture.width, picture.height))
    if long > MAX_READY_MADE_PX:
        raise SlideError(
            f"{path}: is {long:,} px across and has no pixel size, so all of it would shrink to one patch. "
            "Give microns per pixel with --mpp, or in the table's `mpp` column. "
            f"If it is one patch, resize it to at most {MAX_READY_MADE_PX:,} px."
        )
    return replace(plain, squeezed=long > SQUARE_WITHIN * short)


def _inspect_slide(
    plain: Source, settings: TileSettings, workers: Workers, inspection: Inspection, default_mpp: float | None
) -> Source:
    row = plain.row
    with open_slide(row.path, row.scene, settings.czi_colour) as slide:
        if slide.unusable:
            raise SlideError(f"{row.path}: {slide.unusable}.")
        if max(slide.width, slide.height) > MAX_SIDE_PX:
            raise SlideError(f"{row.path}: is over the limit of {MAX_SIDE_PX:,} pixels a side. Check the file.")
        mpp = row.mpp or slide.mpp or default_mpp
        cell_px = settings.patch_px or (round(settings.patch_um / mpp) if mpp else None)
        if cell_px is None:
            require_brightfield(slide, workers)  # so as not to send the user after a pixel size in vain
            raise SlideError(
                f"{row.path}: its pixel size is missing, zero or absurd. "
                "Give microns per pixel with --mpp, or in the table's `mpp` column."
            )
        if cell_px < MIN_CELL_PX:
            raise SlideError(f"{row.path}: at {mpp} µm per pixel, a patch would be {cell_px} px. Raise --patch-um.")
        if row.path.suffix.lower() in IMAGE_SUFFIXES and min(slide.width, slide.height) < cell_px:
            raise SlideError(
                f"{row.path}: at {mpp} µm per pixel it is narrower than one patch of {cell_px} px. "
                "If it is a ready-made patch, give it no --mpp and no `mpp`."
            )
        digests = content_digests(slide, plain.digests[0])
        regions = _regions(slide, row.roi, settings, inspection) if row.roi else None
        return Source(row, digests, plain.modified, mpp, slide.mpp, cell_px, regions)


def content_digests(slide: Slide, of_file: str) -> tuple[str, ...]:
    identity = digest(slide.identity) if slide.identity else of_file
    if slide.separate_scenes:  # version 0.1 read the largest image alone, and its models know it by the file
        largest = largest_scene(slide)
        return tuple(identity if scene == largest else digest(identity, scene) for scene in slide.scenes_shown)
    return tuple(digest(identity, scene) for scene in slide.scenes_shown) or (identity,)


def largest_scene(slide: Slide) -> int:
    return max(slide.scenes, key=lambda scene: slide.scenes[scene].width * slide.scenes[scene].height)


def frame_of(slide: Slide) -> Frame:
    def whole(box: Box) -> tuple[int, int, int, int]:
        return int(box.x), int(box.y), int(box.width), int(box.height)

    return Frame(
        slide.width,
        slide.height,
        slide.mpp,
        bounds_origin=(0, 0) if slide.scenes else slide.origin,
        scenes=tuple(whole(box) for box in slide.scenes.values()),
        scene=None if slide.scene is None else whole(slide.scenes[slide.scene]),
        centre_offset_nm=slide.centre_offset_nm,
    )


def _regions(slide: Slide, path: Path, settings: TileSettings, inspection: Inspection) -> shapely.Geometry:
    frame = replace(frame_of(slide), classes_met=inspection.classes)
    if slide.graphics_xml and path.samefile(slide.path):
        regions = embedded_regions(slide.graphics_xml, str(path), frame, settings.roi_include, settings.roi_exclude)
    else:
        regions = read_regions(path, frame, settings.roi_include, settings.roi_exclude)
    if frame.open_lines:
        skipped = counted(len(frame.open_lines), "open line")
        inspection.notices.append(f"{path}: skipped {skipped}. If one is an outline, join its ends.")
    return regions


def class_problems(inspection: Inspection, settings: TileSettings, in_use: Sequence[str] = ()) -> list[str]:
    """Region classes that choose nothing. Those `in_use` chose on other slides, so these need not have them."""
    known = inspection.classes | {name.strip().casefold() for name in in_use}
    unknown = [name for name in (*settings.roi_include, *settings.roi_exclude) if name.strip().casefold() not in known]
    if unknown and inspection.rows and not any(row.roi for row in inspection.rows):
        return ["it has no regions for --roi-include or --roi-exclude to choose from; give a `roi` column or --roi"]
    if not inspection.classes:  # no region file could be read, and each is named as a failure
        return []
    found = in_a_list(sorted(inspection.classes))
    return [
        f"no region file has the class {name} (the classes are {found}); check --roi-include and --roi-exclude"
        for name in unknown
    ]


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
        places = in_a_list(f"{row.place}: {row.path.name}" if row.line else row.place for row in rows)
        if len(cases) > 1:
            problems.append(
                f"the same image is under cases {in_a_list(cases, before_last=' and ')} ({places}); keep it under one"
            )
        elif len({row.path.resolve() for row in rows}) < len(rows):
            problems.append(f"the same file is listed twice ({places}); list it once")
    return list(dict.fromkeys(problems))
