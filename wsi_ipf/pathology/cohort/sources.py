"""The checks of each source image before tiling, and the digests and fingerprints that identify it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import shapely

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import digest, sampled_file_digest
from wsi_ipf.core.errors import Message, Problem, SlideError, Text, TileOption, as_problem
from wsi_ipf.core.names import join_names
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

MIN_CELL_PX = 4
MAX_SLIDE_SIDE_PX = 2_000_000
MAX_READY_MADE_PX = 2560  # a little over the paper's patches; a larger picture is taken for a slide
MAX_ASPECT_RATIO = 1.1  # the most that counts as square

FINGERPRINT_OVERVIEW_PX = 2048  # along the longer side


@dataclass(frozen=True)
class InspectedImage:
    """An image that can be tiled, with what it will be cut by."""

    row: CohortRow
    digests: tuple[str, ...]  # one for the file, or for each scene that is used
    modified: int  # the file's modification time, in nanoseconds
    mpp: float | None = None  # the pixel size that is used
    recorded_mpp: float | None = None  # the pixel size that the file records
    cell_px: int = 0  # a patch's width at full resolution; 0 for a ready-made patch
    regions: shapely.Geometry | None = None
    squeezed: bool = False  # a ready-made patch that is not square
    exported_um: float | None = None  # the width that a ready-made patch's export records


class ImageFailure(NamedTuple):
    """An image that cannot be used, and why."""

    row: CohortRow
    problem: Problem
    related_paths: Sequence[Path] = ()  # what the message may name, besides the row's files


def failure_problems(failed: Sequence[ImageFailure]) -> list[Problem]:
    """Return the distinct problems of these failures, in order."""
    return list(dict.fromkeys(failure.problem for failure in failed))


@dataclass
class Inspection:
    """The result of opening a command's images: those that can be tiled, and those that cannot."""

    rows: Sequence[CohortRow] = ()  # all, whether they can be read or not
    sources: list[InspectedImage] = field(default_factory=list)
    failed: list[ImageFailure] = field(default_factory=list)
    classes: set[str] = field(default_factory=set)  # of all regions, in lower case
    notices: list[Message] = field(default_factory=list)  # what the user is to be told before cutting

    @property
    def problems(self) -> list[Problem]:
        """The distinct problems of the images that cannot be read."""
        return failure_problems(self.failed)

    @property
    def failures(self) -> list[str]:
        """A message for each image that cannot be read."""
        return [str(problem) for problem in self.problems]

    def sorted_by_content(self) -> "Inspection":
        """Return the images in an order that neither the table's rows nor the files' names shape, for learning."""
        return replace(self, sources=sorted(self.sources, key=lambda source: (source.row.case, source.digests)))


def inspect_rows(
    rows: Sequence[CohortRow], settings: TileSettings, workers: ThreadPool, mpp: float | None = None
) -> Inspection:
    """Open each row's file as the slide or ready-made patch that the row says it is, and check it.

    This is the lower half of `inspect_images`, which commands call, and which first settles what each row is.

    Args:
        rows: The images.
        settings: How they are to be cut.
        workers: Threads to read with.
        mpp: The pixel size of slides for which neither their row nor their file gives one.
    """
    inspection = Inspection(rows)
    for row in rows:
        try:
            _require_utf8_name(row.path)
            with translate_read_errors(row.path):
                modified = row.path.stat().st_mtime_ns
                source = InspectedImage(row, (sampled_file_digest(row.path),), modified)
            if row.ready_made:
                inspection.sources.append(_inspect_patch(source))
            else:
                inspection.sources.append(_inspect_slide(source, settings, workers, inspection, mpp))
        except SlideError as error:
            inspection.failed.append(ImageFailure(row, as_problem(error)))
    squeezed = [source.row.path for source in inspection.sources if source.squeezed]
    if squeezed:
        inspection.notices.append(
            f"Squeezing {pluralise(len(squeezed), 'picture')} to a square patch each, such as {squeezed[0]}. "
            "To cut them as slides, give their pixel size with --mpp."
        )
    return inspection


def _require_utf8_name(path: Path) -> None:
    name = str(path.resolve())
    printable = name.encode(errors="replace").decode()
    if printable != name:
        raise SlideError(Problem(printable, "its name is not valid UTF-8.", "Rename it."))


def _inspect_patch(source: InspectedImage) -> InspectedImage:
    """Check that a picture can be used whole, and note whether it will be squeezed to a square."""
    path = source.row.path
    if source.row.roi:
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
    return replace(source, squeezed=long > MAX_ASPECT_RATIO * short)


def _inspect_slide(
    source: InspectedImage,
    settings: TileSettings,
    workers: ThreadPool,
    inspection: Inspection,
    default_mpp: float | None,
) -> InspectedImage:
    """Check a slide, and add its scale, content digests and regions. Its notices and classes go to `inspection`."""
    row = source.row
    with open_slide(row.path, row.scene, settings.czi_colour) as slide:
        require_usable(slide, row.path)
        if max(slide.width, slide.height) > MAX_SLIDE_SIDE_PX:
            cause = f"is over the limit of {MAX_SLIDE_SIDE_PX:,} pixels a side."
            raise SlideError(Problem(row.path, cause, "Check the file."))
        mpp = row.mpp or slide.mpp or default_mpp
        cell_px = _compute_cell_px(slide, row.path, mpp, settings, workers)
        digests = content_digests(slide, source.digests[0])
        regions = _read_regions(slide, row.roi, settings, inspection) if row.roi else None
        return replace(source, digests=digests, mpp=mpp, recorded_mpp=slide.mpp, cell_px=cell_px, regions=regions)


def require_usable(slide: Slide, path: Path) -> None:
    """Raise `SlideError` if the slide's reader found that it cannot be used."""
    if slide.unusable_reason:
        raise SlideError(as_problem(slide.unusable_reason).at(path).followed_by("."))


def _compute_cell_px(slide: Slide, path: Path, mpp: float | None, settings: TileSettings, workers: ThreadPool) -> int:
    """Return a patch's width at full resolution. Raises `SlideError` if it is unknown or does not suit the image."""
    remedy: Text
    if settings.patch_px:
        cell_px = settings.patch_px
    elif mpp:
        cell_px = round(settings.patch_um / mpp)
    else:
        require_brightfield(slide, workers)  # so as not to send the user after a pixel size in vain
        remedy = ("Give microns per pixel with ", TileOption("mpp"), ", or in the table's `mpp` column.")
        raise SlideError(Problem(path, "its pixel size is missing, zero or absurd.", remedy))
    if cell_px < MIN_CELL_PX:
        cause = f"at {mpp} µm per pixel, a patch would be {cell_px} px."
        remedy = ("Raise ", TileOption("patch_um"), ".")
        raise SlideError(Problem(path, cause, remedy, kind="patch too small"))
    if path.suffix.lower() in IMAGE_SUFFIXES and min(slide.width, slide.height) < cell_px:
        cause = f"at {mpp} µm per pixel it is narrower than one patch of {cell_px} px."
        remedy = ("If it is a ready-made patch, give it no ", TileOption("mpp"), " and no `mpp`.")
        raise SlideError(Problem(path, cause, remedy, kind="picture narrower than a patch"))
    return cell_px


def content_digests(slide: Slide, file_digest: str) -> tuple[str, ...]:
    """Return a digest for each selected scene, or one for a slide without scenes.

    They follow from the slide's own identity if its format has one, and otherwise from `file_digest`.
    """
    identity = digest(slide.identity) if slide.identity else file_digest
    if slide.has_separate_scenes:  # version 0.1 read the largest image alone, and its models know it by the file
        largest = largest_scene(slide)
        return tuple(identity if scene == largest else digest(identity, scene) for scene in slide.selected_scenes)
    return tuple(digest(identity, scene) for scene in slide.selected_scenes) or (identity,)


def largest_scene(slide: Slide) -> int:
    """Return the number of the scene with the largest area."""
    return max(slide.scenes, key=lambda scene: slide.scenes[scene].width * slide.scenes[scene].height)


def make_annotation_frame(slide: Slide) -> AnnotationFrame:
    """Return the geometry by which a region file's coordinates are placed on the slide."""

    def to_ints(box: Box) -> tuple[int, int, int, int]:
        return int(box.x), int(box.y), int(box.width), int(box.height)

    return AnnotationFrame(
        slide.width,
        slide.height,
        slide.mpp,
        bounds_origin=(0, 0) if slide.scenes else slide.origin,
        scenes=tuple(to_ints(box) for box in slide.scenes.values()),
        scene=None if slide.scene is None else to_ints(slide.scenes[slide.scene]),
        centre_offset_nm=slide.centre_offset_nm,
    )


def _read_regions(slide: Slide, path: Path, settings: TileSettings, inspection: Inspection) -> shapely.Geometry:
    """Read the regions to tile, and add their classes and any notice of open lines to `inspection`."""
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
    """Return the problems of region classes that select nothing. Those `in_use` on other slides need not occur here."""
    known = inspection.classes | {name.strip().casefold() for name in in_use}
    unknown = [name for name in (*settings.roi_include, *settings.roi_exclude) if name.strip().casefold() not in known]
    include = TileOption("roi_include")
    exclude = TileOption("roi_exclude")
    if unknown and inspection.rows and not any(row.roi for row in inspection.rows):
        cause = ("it has no regions for ", include, " or ", exclude, " to choose from")
        return [Problem(None, cause, ("give a `roi` column", TileOption("roi", conjunction=" or ")))]
    if not inspection.classes:  # no region file could be read, and each is named as a failure
        return []
    classes = join_names(sorted(inspection.classes))
    return [
        Problem(
            name,
            f"no region file has the class {name} (the classes are {classes})",
            ("check ", include, " and ", exclude),
            kind="unknown region class",
            inline=True,
        )
        for name in unknown
    ]


def duplicate_image_problems(sources: Sequence[InspectedImage]) -> list[Problem]:
    """Return a problem for each image that is under two cases, by any name, or file listed twice."""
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


def read_fingerprint_overview(slide: Slide, workers: ThreadPool) -> tuple[Pixels, float]:
    """Read an overview for `slide_fingerprints`, and return it with its downsample."""
    downsample = max(1, max(slide.width, slide.height) / FINGERPRINT_OVERVIEW_PX)
    return SlideCanvas(slide, downsample).overview(downsample, workers)


def slide_fingerprints(slide: Slide, overview: Pixels, downsample: float) -> list[str | None]:
    """Return the fingerprint of a slide's overview, and of each large piece of tissue that this shows too coarsely.

    Args:
        slide: The slide, from which the pieces are read that need more detail than the overview has.
        overview: The whole slide as a small RGB image.
        downsample: The number of full-resolution pixels across one of the overview's.
    """
    pieces = []
    for bounds in slide.image_bounds:
        left = math.ceil(bounds.x / downsample)
        top = math.ceil(bounds.y / downsample)
        right = int((bounds.x + bounds.width) / downsample)
        bottom = int((bounds.y + bounds.height) / downsample)
        crop = overview[top:bottom, left:right]
        if crop.size:
            for piece in find_tissue_pieces(crop):
                pieces.append(piece.transformed(left * downsample, top * downsample, downsample))
    selected = select_pieces_to_fingerprint(pieces, downsample)
    piece_pixels = (_read_tissue_piece(slide, piece, overview, downsample) for piece in selected)
    return [slide_fingerprint(overview), *map(slide_fingerprint, piece_pixels)]


def _read_tissue_piece(slide: Slide, piece: TissuePiece, overview: Pixels, downsample: float) -> Pixels:
    """Return a piece of tissue from the overview if that shows enough of it, and otherwise from the slide."""
    if downsample <= piece.downsample:
        left, top, right, bottom = (round(edge / downsample) for edge in piece[:4])
        return overview[top:bottom, left:right]
    canvas = SlideCanvas(slide, piece.downsample)
    left, top, right, bottom = (round(edge / canvas.downsample) for edge in piece[:4])
    return canvas.read_region(left, top, right - left, bottom - top)
