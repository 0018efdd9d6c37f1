"""Split a cohort table by case into training and test tables, refusing images that two cases share."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsi_ipf.core.digests import pixel_digest, sampled_file_digest
from wsi_ipf.core.errors import InputError, Problem, SlideError, as_problem, raise_if_problems
from wsi_ipf.core.progress import SILENT, LoggingReporter, Reporter, pluralise
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.leak_guard import require_distinct_patients
from wsi_ipf.pathology.cohort.sources import (
    FINGERPRINT_OVERVIEW_PX,
    MAX_READY_MADE_PX,
    content_digests,
    slide_fingerprints,
)
from wsi_ipf.pathology.cohort.table import CohortRow, read_cohort, require_new_files, write_cohort
from wsi_ipf.pathology.slides.base import translate_read_errors
from wsi_ipf.pathology.slides.canvas import SlideCanvas
from wsi_ipf.pathology.slides.formats import IMAGE_SUFFIXES, open_slide
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.near_duplicates.fingerprints import patch_fingerprint

MAX_IMAGES_AS_SLIDES = 500  # without a pixel size that are also compared as slides, which is slow


def split_cohort(
    cohort: Path | str,
    output: Path | str,
    *,
    test_share: float = 0.2,
    seed: int = 0,
    different_patients: bool = False,
    reporter: Reporter = SILENT,
) -> tuple[Path, Path]:
    """Write train.csv and test.csv, holding out a share of each label's cases.

    Raises `LeakError` if two cases hold copies of an image.
    """
    train, test = Path(output, "train.csv"), Path(output, "test.csv")
    require_new_files(train, test)
    if not 0 < test_share < 1:
        raise InputError("--test-share must be between 0 and 1.")
    rows, problems = read_cohort(Path(cohort))
    raise_if_problems(problems + _repeated_files(rows), cohort)
    random, held_out = np.random.default_rng(seed), set[str]()
    for label in sorted({row.label for row in rows}):
        cases = sorted({row.case for row in rows if row.label == label})
        held_out.update(random.permutation(cases)[: min(len(cases) - 1, max(1, round(test_share * len(cases))))])
    if not held_out:
        raise InputError(f"{cohort}: no label has two cases, so none can be held out. Add cases.")
    require_distinct_patients(_read_lineages(rows, reporter), different_patients, purpose="Splitting")
    write_cohort(train, [row for row in rows if row.case not in held_out])
    write_cohort(test, [row for row in rows if row.case in held_out])
    total = len({row.case for row in rows})
    LoggingReporter(reporter, Path(output)).say(
        f"Held out {len(held_out)} of {pluralise(total, 'case')}, with seed {seed}."
    )
    return train, test


def _repeated_files(rows: Sequence[CohortRow]) -> list[Problem]:
    cases = defaultdict(set)
    for row in rows:
        cases[row.path.resolve(), row.scene].add(row.case)
    return [
        Problem(
            path,
            f"{path} is under cases {' and '.join(sorted(found))}",
            "keep it under one",
            kind="file under two cases",
            inline=True,
        )
        for (path, _), found in cases.items()
        if len(found) > 1
    ]


def _read_lineages(rows: Sequence[CohortRow], reporter: Reporter) -> list[tuple[str, Lineage]]:
    """Each row's case and lineage. An image that cannot be read is known by its bytes alone."""
    as_slides, has_patches = _compared_as_slides(rows), any(row.ready_made for row in rows)
    lineages: list[tuple[str, Lineage]] = []
    with ThreadPool() as workers, reporter.track(f"Comparing {pluralise(len(rows), 'image')}") as update:
        for row in rows:
            update(len(lineages), len(rows))
            with translate_read_errors(row.path):
                of_file = sampled_file_digest(row.path)
            try:
                lineages.append((row.case, _lineage(row, of_file, row in as_slides, has_patches, workers)))
            except SlideError as error:
                reporter.say(f"{error} Near copies of it cannot be found.")
                lineages.append((row.case, Lineage(sources=frozenset({of_file}))))
    return lineages


def _compared_as_slides(rows: Sequence[CohortRow]) -> set[CohortRow]:
    """Beside slides, a picture without a pixel size may show one of them. It is then among the largest."""
    slides = {row for row in rows if not row.ready_made}
    pictures = sorted((row for row in rows if row.ready_made), key=lambda row: row.path.stat().st_size)
    return slides.union(pictures[-MAX_IMAGES_AS_SLIDES:]) if slides else set()


def _lineage(row: CohortRow, of_file: str, as_slide: bool, among_patches: bool, workers: ThreadPool) -> Lineage:
    with open_slide(row.path, row.scene) as slide:
        if slide.unusable_reason:
            raise SlideError(as_problem(slide.unusable_reason).at(row.path).followed_by("."))
        side, sources = max(slide.width, slide.height), set(content_digests(slide, of_file))
        if row.ready_made or row.path.suffix.lower() in IMAGE_SUFFIXES:
            overview, downsample = read_image(row.path)[0], 1.0
            sources.add(pixel_digest(overview))
        else:
            wanted = max(1, side / FINGERPRINT_OVERVIEW_PX)
            overview, downsample = SlideCanvas(slide, wanted).overview(wanted, workers)
        is_small, fingerprints = side <= MAX_READY_MADE_PX, []
        if as_slide or not is_small:
            fingerprints += slide_fingerprints(slide, overview, downsample)
        if row.ready_made or (among_patches and is_small):
            fingerprints.append(patch_fingerprint(overview))
    return Lineage(sources=frozenset(sources), fingerprints=frozenset(filter(None, fingerprints)))
