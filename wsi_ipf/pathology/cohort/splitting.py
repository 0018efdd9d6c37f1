"""Holding cases of a cohort table out."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.log import Logged
from wsi_ipf.core.progress import SILENT, Reporter, counted
from wsi_ipf.experiment.guard import require_separate
from wsi_ipf.pathology.cohort.recognition import lineages_of
from wsi_ipf.pathology.cohort.table import Row, read_cohort, require_new, write_cohort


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
    require_new(train, test)
    if not 0 < test_share < 1:
        raise InputError("--test-share must be between 0 and 1.")
    rows, problems = read_cohort(Path(cohort))
    refuse(problems + _repeated_files(rows), cohort)
    random, held_out = np.random.default_rng(seed), set[str]()
    for label in sorted({row.label for row in rows}):
        cases = sorted({row.case for row in rows if row.label == label})
        held_out.update(random.permutation(cases)[: min(len(cases) - 1, max(1, round(test_share * len(cases))))])
    if not held_out:
        raise InputError(f"{cohort}: no label has two cases, so none can be held out. Add cases.")
    require_separate(lineages_of(rows, reporter), different_patients, purpose="Splitting")
    write_cohort(train, [row for row in rows if row.case not in held_out])
    write_cohort(test, [row for row in rows if row.case in held_out])
    total = len({row.case for row in rows})
    Logged(reporter, Path(output)).say(f"Held out {len(held_out)} of {counted(total, 'case')}, with seed {seed}.")
    return train, test


def _repeated_files(rows: Sequence[Row]) -> list[str]:
    cases = defaultdict(set)
    for row in rows:
        cases[row.path.resolve(), row.scene].add(row.case)
    return [
        f"{path} is under cases {' and '.join(sorted(found))}; keep it under one"
        for (path, _), found in cases.items()
        if len(found) > 1
    ]
