"""Validate each source image before tiling, and identify it by digests and fingerprints."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import shapely

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import digest, sampled_file_digest
from wsi_ipf.core.errors import Message, Problem, SlideError, TileOption, as_problem
from wsi_ipf.core.listing import join_names
from wsi_ipf.core.progress import pluralise
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.pathology.cohort.table import CohortRow
from wsi_ipf.pathology.slides.annotations import AnnotationFrame, read_embedded_roi, read_roi
from wsi_ipf.pathology.slides.base import Box, Slide, translate_read_errors
from wsi_ipf.pathology.slides.canvas import SlideCanvas
from wsi_ipf.pathology.slides.formats import IMAGE_SUFFIXES, open_slide
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.slides.tiler import require_brightfield
from wsi_ipf.workflow.near_duplicates.fingerprints import (
    TissuePiece,
    find_tissue_pieces,
    select_pieces_to_fingerprint,
    slide_fingerprint,
)

MIN_CELL_PX, MAX_SLIDE_SIDE_PX = 4, 2_000_000
MAX_READY_MADE_PX = 2560  # a little over the paper's patches; a larger picture is taken for a slide
SQUARE_WITHIN = 1.1

FINGERPRINT_OVERVIEW_PX = 2048  # along the longer side


@dataclass(frozen=True)
class InspectedImage:
    row: CohortRow
    digests: tuple[str, ...]  # one for the file, or for each scene that is used
    modified: int
    mpp: float | None = None
    recorded_mpp: float | None = None
    cell_px: int = 0
    regions: shapely.Geometry | None = None
    squeezed: bool = False  # a ready-made patch that is not square
    exported_um: float | None = None  # the width that a ready-made patch's export records


class ImageFailure(NamedTuple):
    """Of a single image."""

    row: CohortRow
    problem: Problem
    related_paths: Sequence[Path] = ()  # what the message may name, besides the row's files


def failure_problems(failed: Sequence[ImageFailure]) -> list[Problem]:
    return list(dict.fromkeys(failure.problem for failure in failed))


@dataclass
class Inspection:
    rows: Sequence[CohortRow] = ()  # all, whether they can be read or not
    sources: list[InspectedImage] = field(default_factory=list)
    failed: list[ImageFailure] = field(default_factory=list)
    classes: set[str] = field(default_factory=set)  # of all regions, in lower case
    notices: list[Message] = field(default_factory=list)  # what the user is to be told before cutting

    @property
    def problems(self) -> list[Problem]:
        return failure_problems(self.failed)

    @property
    def failures(self) -> list[str]:
        """A message for each image that cannot be read."""
        return [str(problem) for problem in self.problems]


def inspect_rows(
    rows: Sequence[CohortRow], settings: TileSettings, workers: ThreadPool, mpp: float | None = None
) -> Inspection:
    """`mpp` is for the slides whose pixel size neither their row nor their file gives."""
    inspection = Inspection(rows)
    for row in rows:
        try:
            if (shown := str(row.path.resolve()).encode(errors="replace").decode()) != str(row.path.resolve()):
                raise SlideError(Problem(shown, "its name is not valid UTF-8.", "Rename it."))
            with translate_read_errors(row.path):
                modified = row.path.stat().st_mtime_ns
                plain = InspectedImage(row, (sampled_file_digest(row.path),), modified)
            if row.ready_made:
                inspection.sources.append(_inspect_patch(plain))
            else:
                inspection.sources.append(_inspect_slide(plain, settings, workers, inspection, mpp))
        except SlideError as error:
            inspection.failed.append(ImageFailure(row, as_problem(error)))
    if squeezed := [source.row.path for source in inspection.sources if source.squeezed]:
        inspection.notices.append(
            f"Squeezing {pluralise(len(squeezed), 'picture')} to a square patch each, such as {squeezed[0]}. "
            "To cut them as slides, give their pixel size with --mpp."
        )
    return inspection


def _inspect_patch(plain: InspectedImage) -> InspectedImage:
    path = plain.row.path
    if plain.row.roi:
        raise SlideError(
            Problem(
                path,
                "a ready-made patch takes no regions.",
                ("Give it ", TileOption("mpp"), ", or an `mpp` in the table."),
            )
        )
    with open_slide(path) as picture:
        short, long = sorted((picture.width, picture.height))
    if long > MAX_READY_MADE_PX:
        raise SlideError(
            Problem(
                path,
                f"is {long:,} px across and has no pixel size, so all of it would shrink to one patch.",
                (
                    "Give microns per pixel with ",
                    TileOption("mpp"),
                    ", or in the table's `mpp` column. If it is one patch, resize it to at most "
                    f"{MAX_READY_MADE_PX:,} px.",
                ),
                kind="large picture without pixel size",
            )
        )
    return replace(plain, squeezed=long > SQUARE_WITHIN * short)


def _inspect_slide(
    plain: InspectedImage,
    settings: TileSettings,
    workers: ThreadPool,
    inspection: Inspection,
    default_mpp: float | None,
) -> InspectedImage:
    row = plain.row
    with open_slide(row.path, row.scene, settings.czi_colour) as slide:
        if slide.unusable_reason:
            raise SlideError(as_problem(slide.unusable_reason).at(row.path).followed_by("."))
        if max(slide.width, slide.height) > MAX_SLIDE_SIDE_PX:
            raise SlideError(
                Problem(row.path, f"is over the limit of {MAX_SLIDE_SIDE_PX:,} pixels a side.", "Check the file.")
            )
        mpp = row.mpp or slide.mpp or default_mpp
        cell_px = settings.patch_px or (round(settings.patch_um / mpp) if mpp else None)
        if cell_px is None:
            require_brightfield(slide, workers)  # so as not to send the user after a pixel size in vain
            raise SlideError(
                Problem(
                    row.path,
                    "its pixel size is missing, zero or absurd.",
                    ("Give microns per pixel with ", TileOption("mpp"), ", or in the table's `mpp` column."),
                )
            )
        if cell_px < MIN_CELL_PX:
            raise SlideError(
                Problem(
                    row.path,
                    f"at {mpp} µm per pixel, a patch would be {cell_px} px.",
                    ("Raise ", TileOption("patch_um"), "."),
                    kind="patch too small",
                )
            )
        if row.path.suffix.lower() in IMAGE_SUFFIXES and min(slide.width, slide.height) < cell_px:
            raise SlideError(
                Problem(
                    row.path,
                    f"at {mpp} µm per pixel it is narrower than one patch of {cell_px} px.",
                    ("If it is a ready-made patch, give it no ", TileOption("mpp"), " and no `mpp`."),
                    kind="picture narrower than a patch",
                )
            )
        digests = content_digests(slide, plain.digests[0])
        regions = _regions(slide, row.roi, settings, inspection) if row.roi else None
        return InspectedImage(row, digests, plain.modified, mpp, slide.mpp, cell_px, regions)


def content_digests(slide: Slide, of_file: str) -> tuple[str, ...]:
    identity = digest(slide.identity) if slide.identity else of_file
    if slide.has_separate_scenes:  # version 0.1 read the largest image alone, and its models know it by the file
        largest = largest_scene(slide)
        return tuple(identity if scene == largest else digest(identity, scene) for scene in slide.selected_scenes)
    return tuple(digest(identity, scene) for scene in slide.selected_scenes) or (identity,)


def largest_scene(slide: Slide) -> int:
    return max(slide.scenes, key=lambda scene: slide.scenes[scene].width * slide.scenes[scene].height)


def make_annotation_frame(slide: Slide) -> AnnotationFrame:
    def whole(box: Box) -> tuple[int, int, int, int]:
        return int(box.x), int(box.y), int(box.width), int(box.height)

    return AnnotationFrame(
        slide.width,
        slide.height,
        slide.mpp,
        bounds_origin=(0, 0) if slide.scenes else slide.origin,
        scenes=tuple(whole(box) for box in slide.scenes.values()),
        scene=None if slide.scene is None else whole(slide.scenes[slide.scene]),
        centre_offset_nm=slide.centre_offset_nm,
    )


def _regions(slide: Slide, path: Path, settings: TileSettings, inspection: Inspection) -> shapely.Geometry:
    frame = replace(make_annotation_frame(slide), seen_classes=inspection.classes)
    if slide.graphics_xml and path.samefile(slide.path):
        regions = read_embedded_roi(slide.graphics_xml, str(path), frame, settings.roi_include, settings.roi_exclude)
    else:
        regions = read_roi(path, frame, settings.roi_include, settings.roi_exclude)
    if frame.open_lines:
        skipped = pluralise(len(frame.open_lines), "open line")
        inspection.notices.append(
            Problem(path, f"skipped {skipped}.", "If one is an outline, join its ends.", kind="open lines")
        )
    return regions


def roi_class_problems(inspection: Inspection, settings: TileSettings, in_use: Sequence[str] = ()) -> list[Problem]:
    """Region classes that choose nothing. Those `in_use` chose on other slides, so these need not have them."""
    known = inspection.classes | {name.strip().casefold() for name in in_use}
    unknown = [name for name in (*settings.roi_include, *settings.roi_exclude) if name.strip().casefold() not in known]
    if unknown and inspection.rows and not any(row.roi for row in inspection.rows):
        return [
            Problem(
                None,
                (
                    "it has no regions for ",
                    TileOption("roi_include"),
                    " or ",
                    TileOption("roi_exclude"),
                    " to choose from",
                ),
                ("give a `roi` column", TileOption("roi", conjunction=" or ")),
            )
        ]
    if not inspection.classes:  # no region file could be read, and each is named as a failure
        return []
    found = join_names(sorted(inspection.classes))
    return [
        Problem(
            name,
            f"no region file has the class {name} (the classes are {found})",
            ("check ", TileOption("roi_include"), " and ", TileOption("roi_exclude")),
            kind="unknown region class",
            inline=True,
        )
        for name in unknown
    ]


def duplicate_image_problems(sources: Sequence[InspectedImage]) -> list[Problem]:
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
        places = join_names(f"{row.place}: {row.path.name}" if row.line else row.place for row in rows)
        if len(cases) > 1:
            problems.append(
                Problem(
                    rows[0].path,
                    f"the same image is under cases {join_names(cases, before_last=' and ')} ({places})",
                    "keep it under one",
                    kind="image under two cases",
                    row=rows[0].line,
                    inline=True,
                )
            )
        elif len({row.path.resolve() for row in rows}) < len(rows):
            problems.append(
                Problem(
                    rows[0].path,
                    f"the same file is listed twice ({places})",
                    "list it once",
                    kind="file listed twice",
                    row=rows[0].line,
                    inline=True,
                )
            )
    return list(dict.fromkeys(problems))


def slide_fingerprints(slide: Slide, overview: Pixels, downsample: float) -> list[str | None]:
    """Of all its tissue, and of each large piece that this shows too coarsely."""
    pieces = []
    for image in slide.image_bounds:
        left, top = math.ceil(image.x / downsample), math.ceil(image.y / downsample)
        right, bottom = int((image.x + image.width) / downsample), int((image.y + image.height) / downsample)
        if (part := overview[top:bottom, left:right]).size:
            pieces += [
                piece.transformed(left * downsample, top * downsample, downsample) for piece in find_tissue_pieces(part)
            ]
    close_ups = (_read_tissue_piece(slide, piece) for piece in select_pieces_to_fingerprint(pieces, downsample))
    return [slide_fingerprint(overview), *map(slide_fingerprint, close_ups)]


def _read_tissue_piece(slide: Slide, piece: TissuePiece) -> Pixels:
    canvas = SlideCanvas(slide, piece.shrink)
    left, top, right, bottom = (round(edge / canvas.downsample) for edge in piece[:4])
    return canvas.read(left, top, right - left, bottom - top)
