"""What a pathologist has said of some images: the outlines in the cohort's `findings` column."""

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
from wsi_ipf.core.listing import join_names
from wsi_ipf.core.names import canonical_name, normalise_unicode, preferred_spellings
from wsi_ipf.pathology.cohort.sources import InspectedImage, make_annotation_frame
from wsi_ipf.pathology.cohort.table import ImageKey
from wsi_ipf.pathology.slides.annotations import read_annotations
from wsi_ipf.pathology.slides.annotations.geometry import IGNORED_CLASS, UNCLASSIFIED, SlideAnnotation
from wsi_ipf.pathology.slides.formats import open_slide
from wsi_ipf.pathology.squares.grid import SquareGrid
from wsi_ipf.pathology.store import Entry

MAX_FINDINGS = 20
UNOUTLINED, LEFT_OUT = -1, -2  # in place of a finding's number
UNNAMED_LAYER = re.compile(r"Layer \d+")


class Outline(NamedTuple):
    finding: str | None  # None for what is to be left out of learning and of validation
    shape: shapely.Geometry


@dataclass(frozen=True)
class CohortOutlines:
    """A cohort's outlines. An image without any is not listed."""

    by_image: Mapping[ImageKey, Sequence[Outline]]
    notices: list[Message] = field(default_factory=list)

    @property
    def findings(self) -> list[str]:
        names = {outline.finding for outlines in self.by_image.values() for outline in outlines}
        return sorted(filter(None, names), key=str.casefold)

    def digest_of(self, image: ImageKey) -> str:
        return digest(sorted((finding or "", shape.wkb_hex) for finding, shape in self.by_image[image]))

    def on(self, entries: Sequence[Entry]) -> "CohortOutlines":
        """Without the images that gave no patches."""
        return CohortOutlines(
            {e.image: self.by_image[e.image] for e in entries if e.image in self.by_image}, self.notices
        )


def image_digest(entry: Entry) -> str:
    """Tasks know an image by its content, so that moving or renaming it redoes nothing."""
    return digest(entry.sources)


def read_outlines(sources: Sequence[InspectedImage], ignored: Sequence[str]) -> tuple[CohortOutlines, list[Message]]:
    """With every problem. Classes that are `ignored` count as not drawn."""
    drawn: dict[ImageKey, list[SlideAnnotation]] = {}
    problems: list[Message] = []
    notices: list[Message] = []
    for row in (source.row for source in sources if source.row.findings):
        assert row.findings
        if not row.findings.exists():
            problems.append(
                row.problem(
                    f"{row.findings} does not exist", "`findings` is relative to the table", kind="missing findings"
                )
            )
        elif row.ready_made:
            problems.append(row.problem("a ready-made patch takes no outlines", "give its pixel size in `mpp`"))
        else:
            try:
                with open_slide(row.path, row.scene) as slide:
                    embedded = slide.graphics_xml if row.findings.samefile(row.path) else None
                    drawn[row.image] = read_annotations(row.findings, make_annotation_frame(slide), embedded)
            except SlideError as error:
                problems.append(as_problem(error).at(None if row.line else row.path, row.line))
    spelling = preferred_spellings(_class_of(region) for regions in drawn.values() for region in regions)
    met, unwanted = set(map(canonical_name, spelling)), set(map(canonical_name, ignored))
    if spelling and not problems:
        problems += [
            Problem(
                name,
                f"no outline has the class {name} (the classes are {join_names(sorted(set(spelling.values())))})",
                "check findings.ignore",
                kind="unknown outline class",
                inline=True,
            )
            for name in ignored
            if canonical_name(name) not in met
        ]
    by_image = {}
    for image, regions in drawn.items():
        named = [(spelling[_class_of(region)], region.shape) for region in regions]
        outlines = [Outline(name, shape) for name, shape in named if _is_finding(name, unwanted)]
        if outlines:
            by_image[image] = outlines + [Outline(None, s) for name, s in named if name.casefold() == IGNORED_CLASS]
        else:
            notices.append(Problem(image[0], "its `findings` file outlines no finding, so it teaches nothing."))
    if UNCLASSIFIED in spelling:
        notices.append("Outlines without a class are passed over.")
    outlined = CohortOutlines(by_image, notices)
    return outlined, problems + finding_count_problems(outlined.findings)


def outlines_for_diagnosis(sources: Sequence[InspectedImage], ignored: Sequence[str], cohort: Path) -> CohortOutlines:
    """For a study's arm, which cannot do without."""
    outlined, problems = read_outlines(sources, ignored)
    if not (outlined.by_image or problems):
        problems.append("the findings arm needs outlines; give a cohort table with region files in a `findings` column")
    raise_if_problems(problems, cohort)
    return outlined


def finding_count_problems(findings: Sequence[str]) -> list[str]:
    if len(findings) <= MAX_FINDINGS:
        return []
    return [
        f"it has {len(findings)} findings, such as {', '.join(findings[:5])}, and the limit is {MAX_FINDINGS}; "
        "give those of one kind the same name"
    ]


def _class_of(region: SlideAnnotation) -> str:
    """ImageScope's layers often have no name, and the class then stands with the region."""
    return normalise_unicode(
        next((name for name in region.classes if not UNNAMED_LAYER.fullmatch(name)), region.classes[0])
    )


def _is_finding(name: str, unwanted: set[str]) -> bool:
    """QuPath marks the classes that it leaves out of measurements with a star, as in Region*."""
    return name != UNCLASSIFIED and not name.endswith("*") and canonical_name(name) not in unwanted


def rasterise_outlines(squares: SquareGrid, outlines: Sequence[Outline], findings: Sequence[str]) -> Ints:
    """The number of the finding at each square's centre. The smaller outline wins, as a focus lies within fibrosis.

    An image whose outlines all miss its tissue is left out whole, or all of it would pass for `other`.
    """
    parts = [(finding, part) for finding, shape in outlines for part in shapely.get_parts(shape)]
    parts.sort(key=lambda pair: (pair[0] is None, -pair[1].area, pair[0] or ""))
    numbers = np.array(
        [LEFT_OUT if finding is None else findings.index(finding) for finding, _ in parts] + [UNOUTLINED]
    )
    centres = shapely.STRtree(shapely.points(squares.x + squares.side / 2, squares.y + squares.side / 2))
    part, square = centres.query(np.array([shape for _, shape in parts], object), predicate="intersects")
    topmost = np.full(len(squares), -1)
    np.maximum.at(topmost, square, part)
    return numbers[topmost] if (numbers[topmost] >= 0).any() else np.full(len(squares), LEFT_OUT)
