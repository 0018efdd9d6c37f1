"""A pathologist's outlines of findings, from the region files in the cohort's `findings` column."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from wsi_ipf.core.arrays import Ints
from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import Message, Problem, SlideError, as_problem, raise_if_problems
from wsi_ipf.core.names import canonical_name, join_names, normalise_unicode, preferred_spellings
from wsi_ipf.pathology.cohort.sources import InspectedImage, make_annotation_frame
from wsi_ipf.pathology.cohort.table import ImageKey
from wsi_ipf.pathology.slides.annotations import read_annotations
from wsi_ipf.pathology.slides.annotations.geometry import IGNORED_CLASS, UNCLASSIFIED, SlideAnnotation
from wsi_ipf.pathology.slides.formats import open_slide
from wsi_ipf.pathology.squares.grid import SquareGrid
from wsi_ipf.pathology.store import Entry

MAX_FINDINGS = 20
UNNAMED_LAYER = re.compile(r"Layer \d+")

# The targets of squares that have no finding.
UNOUTLINED = -1
LEFT_OUT = -2


class Outline(NamedTuple):
    """An outlined area of a slide, in its full-resolution pixels."""

    finding: str | None  # None for an area that is left out of training and of validation
    shape: shapely.Geometry


@dataclass(frozen=True)
class CohortOutlines:
    """A cohort's outlines.

    Attributes:
        by_image: The outlines of each image that has any.
        notices: What the user should know about the region files.
    """

    by_image: Mapping[ImageKey, Sequence[Outline]]
    notices: list[Message] = field(default_factory=list)

    @property
    def findings(self) -> list[str]:
        """The names of the findings, in alphabetical order."""
        names = {outline.finding for outlines in self.by_image.values() for outline in outlines}
        return sorted(filter(None, names), key=str.casefold)

    def digest_of(self, image: ImageKey) -> str:
        """Return a digest of an image's outlines, which does not depend on their order."""
        return digest(sorted((finding or "", shape.wkb_hex) for finding, shape in self.by_image[image]))

    def restricted_to(self, entries: Sequence[Entry]) -> "CohortOutlines":
        """Return the outlines of these images alone, as when others gave no patches."""
        by_image = {
            entry.image_key: self.by_image[entry.image_key] for entry in entries if entry.image_key in self.by_image
        }
        return CohortOutlines(by_image, self.notices)


def image_digest(entry: Entry) -> str:
    """Return the digest by which tasks know an image. It is of the content, so moving the file redoes nothing."""
    return digest(entry.sources)


def read_outlines(sources: Sequence[InspectedImage], ignored: Sequence[str]) -> tuple[CohortOutlines, list[Message]]:
    """Read the images' region files, and return the outlines and all problems. The `ignored` classes are skipped."""
    annotations, problems = _read_region_files(sources)
    spellings = preferred_spellings(_class_name(region) for regions in annotations.values() for region in regions)
    if spellings and not problems:
        problems += _unknown_class_problems(ignored, spellings)

    ignored_names = set(map(canonical_name, ignored))
    by_image = {}
    notices: list[Message] = []
    for image, regions in annotations.items():
        named_shapes = [(spellings[_class_name(region)], region.shape) for region in regions]
        outlines = [Outline(name, shape) for name, shape in named_shapes if _is_finding(name, ignored_names)]
        left_out = [Outline(None, shape) for name, shape in named_shapes if name.casefold() == IGNORED_CLASS]
        if outlines:
            by_image[image] = outlines + left_out
        else:
            notices.append(Problem(image[0], "its `findings` file outlines no finding, so it teaches nothing."))
    if UNCLASSIFIED in spellings:
        notices.append("Outlines without a class are passed over.")
    cohort_outlines = CohortOutlines(by_image, notices)
    return cohort_outlines, problems + finding_count_problems(cohort_outlines.findings)


def outlines_for_diagnosis(sources: Sequence[InspectedImage], ignored: Sequence[str], cohort: Path) -> CohortOutlines:
    """Read the outlines for a study's findings arm, which cannot do without them.

    Args:
        sources: The cohort's images.
        ignored: The classes in the region files that are not findings.
        cohort: The cohort's table, which an error names.

    Raises:
        InputError: There are no outlines, or they have problems.
    """
    outlines, problems = read_outlines(sources, ignored)
    if not outlines.by_image and not problems:
        problems.append("the findings arm needs outlines; give a cohort table with region files in a `findings` column")
    raise_if_problems(problems, cohort)
    return outlines


def finding_count_problems(findings: Sequence[str]) -> list[str]:
    """Return a problem if there are more findings than a map has colours."""
    if len(findings) <= MAX_FINDINGS:
        return []
    return [
        f"it has {len(findings)} findings, such as {', '.join(findings[:5])}, and the limit is {MAX_FINDINGS}; "
        "give those of one kind the same name"
    ]


def _read_region_files(
    sources: Sequence[InspectedImage],
) -> tuple[dict[ImageKey, list[SlideAnnotation]], list[Message]]:
    """Return the annotations of each image that has a `findings` file, and a problem for each unusable file."""
    annotations = {}
    problems: list[Message] = []
    for source in sources:
        row = source.row
        if not row.findings:
            continue
        if not row.findings.exists():
            cause = f"{row.findings} does not exist"
            problems.append(row.problem(cause, "`findings` is relative to the table", kind="missing findings"))
        elif row.ready_made:
            problems.append(row.problem("a ready-made patch takes no outlines", "give its pixel size in `mpp`"))
        else:
            try:
                with open_slide(row.path, row.scene) as slide:
                    embedded = slide.graphics_xml if row.findings.samefile(row.path) else None
                    annotations[row.image_key] = read_annotations(row.findings, make_annotation_frame(slide), embedded)
            except SlideError as error:
                problems.append(as_problem(error).at(None if row.line else row.path, row.line))
    return annotations, problems


def _unknown_class_problems(ignored: Sequence[str], spellings: Mapping[str, str]) -> list[Problem]:
    """Return a problem for each ignored class that is not among the outlines' classes, the keys of `spellings`."""
    known = set(map(canonical_name, spellings))
    classes = join_names(sorted(set(spellings.values())))
    problems = []
    for name in ignored:
        if canonical_name(name) not in known:
            cause = f"no outline has the class {name} (the classes are {classes})"
            problems.append(Problem(name, cause, "check findings.ignore", kind="unknown outline class", inline=True))
    return problems


def _class_name(region: SlideAnnotation) -> str:
    """Return a region's first real class. ImageScope's layers often have no name, and the region then has the class."""
    name = next((name for name in region.classes if not UNNAMED_LAYER.fullmatch(name)), region.classes[0])
    return normalise_unicode(name)


def _is_finding(name: str, ignored_names: set[str]) -> bool:
    """Return whether a class is a finding. QuPath stars those that it leaves out of measurements, as in Region*."""
    return name != UNCLASSIFIED and not name.endswith("*") and canonical_name(name) not in ignored_names


def rasterise_outlines(squares: SquareGrid, outlines: Sequence[Outline], findings: Sequence[str]) -> Ints:
    """Return the index in `findings` of the finding at each square's centre, or `UNOUTLINED` or `LEFT_OUT`.

    The smaller outline wins, as a focus lies within fibrosis, and an area that is left out wins over all. An image
    whose outlines all miss its tissue is left out whole, or all of it would pass for `other`.
    """
    polygons = [Outline(finding, part) for finding, shape in outlines for part in shapely.get_parts(shape)]
    polygons.sort(key=lambda polygon: (polygon.finding is None, -polygon.shape.area, polygon.finding or ""))
    polygon_targets = [LEFT_OUT if finding is None else findings.index(finding) for finding, _ in polygons]
    shapes = np.array([polygon.shape for polygon in polygons], object)

    centres = shapely.points(squares.x + squares.side / 2, squares.y + squares.side / 2)
    polygon_indices, square_indices = shapely.STRtree(centres).query(shapes, predicate="intersects")
    topmost = np.full(len(squares), -1)
    np.maximum.at(topmost, square_indices, polygon_indices)
    targets = np.array([*polygon_targets, UNOUTLINED])[topmost]  # a square in no polygon takes the last
    if not (targets >= 0).any():
        return np.full(len(squares), LEFT_OUT)
    return targets
