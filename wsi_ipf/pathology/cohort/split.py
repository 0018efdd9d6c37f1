"""`cohort split`: training and test tables that share no case, and no copy of an image."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsi_ipf.core.digests import pixel_digest, sampled_file_digest
from wsi_ipf.core.errors import InputError, Problem, SlideError, raise_if_problems
from wsi_ipf.core.progress import SILENT, LoggingReporter, Reporter, pluralise
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.leak_guard import require_distinct_patients
from wsi_ipf.pathology.cohort.sources import (
    MAX_READY_MADE_PX,
    content_digests,
    read_fingerprint_overview,
    require_usable,
    slide_fingerprints,
)
from wsi_ipf.pathology.cohort.table import CohortRow, read_cohort, require_new_files, write_cohort
from wsi_ipf.pathology.slides.base import translate_read_errors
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

    Args:
        cohort: The cohort table.
        output: The folder for the two tables. It must not hold them yet.
        test_share: The share of each label's cases to hold out. A label with two or more has a case on each side.
        seed: Decides which cases are held out.
        different_patients: Your word that cases whose images are near copies are different patients. Exact copies are
            still refused.
        reporter: Receives progress and notices. By default nothing is printed.

    Returns:
        The paths of train.csv and test.csv.

    Raises:
        InputError: The table is bad, no label has two cases, or an output exists.
        LeakError: Two cases hold copies of an image.
    """
    train = Path(output, "train.csv")
    test = Path(output, "test.csv")
    require_new_files(train, test)
    if not 0 < test_share < 1:
        raise InputError("--test-share must be between 0 and 1.")
    rows, problems = read_cohort(Path(cohort))
    raise_if_problems(problems + _repeated_file_problems(rows), cohort)
    held_out = _draw_test_cases(rows, test_share, seed)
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


def _draw_test_cases(rows: Sequence[CohortRow], test_share: float, seed: int) -> set[str]:
    """Draw a share of each label's cases: at least one, but never all."""
    rng = np.random.default_rng(seed)
    held_out: set[str] = set()
    for label in sorted({row.label for row in rows}):
        cases = sorted({row.case for row in rows if row.label == label})
        count = max(1, round(test_share * len(cases)))
        count = min(count, len(cases) - 1)
        held_out.update(rng.permutation(cases)[:count])
    return held_out


def _repeated_file_problems(rows: Sequence[CohortRow]) -> list[Problem]:
    """Return a problem for each file and scene that is listed under two cases."""
    cases = defaultdict(set)
    for row in rows:
        cases[row.path.resolve(), row.scene].add(row.case)
    return [
        Problem(
            path,
            f"{path} is under cases {' and '.join(sorted(file_cases))}",
            "keep it under one",
            kind="file under two cases",
            inline=True,
        )
        for (path, _), file_cases in cases.items()
        if len(file_cases) > 1
    ]


def _read_lineages(rows: Sequence[CohortRow], reporter: Reporter) -> list[tuple[str, Lineage]]:
    """Return (case, lineage) pairs for the leak guard. An unreadable image is known by its bytes alone."""
    as_slides = _select_rows_as_slides(rows)
    has_patches = any(row.ready_made for row in rows)
    lineages: list[tuple[str, Lineage]] = []
    with ThreadPool() as workers, reporter.track(f"Comparing {pluralise(len(rows), 'image')}") as progress:
        for row in rows:
            progress(len(lineages), len(rows))
            with translate_read_errors(row.path):
                file_digest = sampled_file_digest(row.path)
            try:
                lineage = _read_lineage(row, file_digest, workers, as_slide=row in as_slides, among_patches=has_patches)
            except SlideError as error:
                reporter.say(f"{error} Near copies of it cannot be found.")
                lineage = Lineage(sources=frozenset({file_digest}))
            lineages.append((row.case, lineage))
    return lineages


def _select_rows_as_slides(rows: Sequence[CohortRow]) -> set[CohortRow]:
    """Return the slides and, beside them, the largest pictures without a pixel size, which may show one."""
    slides = {row for row in rows if not row.ready_made}
    pictures = sorted((row for row in rows if row.ready_made), key=lambda row: row.path.stat().st_size)
    return slides.union(pictures[-MAX_IMAGES_AS_SLIDES:]) if slides else set()


def _read_lineage(
    row: CohortRow, file_digest: str, workers: ThreadPool, *, as_slide: bool, among_patches: bool
) -> Lineage:
    """Return an image's digests and fingerprints without tiling it. A small one may count as a slide and a patch."""
    with open_slide(row.path, row.scene) as slide:
        require_usable(slide, row.path)
        sources = set(content_digests(slide, file_digest))
        if row.ready_made or row.path.suffix.lower() in IMAGE_SUFFIXES:
            overview, _ = read_image(row.path)
            downsample = 1.0
            sources.add(pixel_digest(overview))
        else:
            overview, downsample = read_fingerprint_overview(slide, workers)
        is_small = max(slide.width, slide.height) <= MAX_READY_MADE_PX
        fingerprints = []
        if as_slide or not is_small:
            fingerprints += slide_fingerprints(slide, overview, downsample)
        if row.ready_made or (among_patches and is_small):
            fingerprints.append(patch_fingerprint(overview))
    return Lineage(sources=frozenset(sources), fingerprints=frozenset(filter(None, fingerprints)))
