"""Counting how often a folder has shown results, and telling a changed cohort from another look at the same one."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from wsi_ipf.core.digests import case_digest, digest
from wsi_ipf.core.names import canonical_name, join_names
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.results import CASES_CSV, NOT_SCORED, SLIDES_DISAGREE, SLIDES_SCORED, WHY_LEFT_OUT
from wsi_ipf.workflow.artifacts import Record

EARLIER_PREFIX = "earlier"
# Columns of the table of cases whose change makes no new look.
NON_SCORE_COLUMNS = ("scan", SLIDES_DISAGREE, SLIDES_SCORED, WHY_LEFT_OUT)


class ScoreInputs(NamedTuple):
    """What decides the scores besides the settings and the labels, as JSON.

    Attributes:
        shared: What serves all cases, such as a model's key.
        by_case: Each case's own input, such as its slides and its fold.
        fold_method: How the folds were made, which decides over how many splits the metrics are averaged.
    """

    shared: object
    by_case: Mapping[str, object]
    fold_method: str = ""


class LookRecord(Record):
    """What a results folder's manifest keeps of the results that it has shown."""

    look: str = ""  # a digest of the last scores, and of the choices behind them; version 0.1 recorded none
    earlier_looks: int = 0
    design: str = ""  # a digest of the last choices, settings and shared inputs; up to version 0.2, there was none
    case_inputs: Mapping[str, str] = {}  # a digest of each case's own input, by the case's digest
    fold_method: str = ""
    cohort: Mapping[str, str] = {}  # a digest of each case's label, by the case's digest
    cohort_changes: Sequence[str] = ()  # a phrase for each, such as "1 label changed"

    def after_look(
        self, folder: Path, stage: Path, choices: Sequence[object], settings: object, inputs: ScoreInputs | None
    ) -> Self:
        """Return the record once the staged table of cases is shown.

        A rerun that changes a case's score, one of the `choices` or the method of the folds is a new look. If `inputs`
        show that it differs from the last run in its cases or labels alone, it is a change of the cohort instead.
        """
        shared, by_case, fold_method = inputs or ScoreInputs(None, {})
        scores = _digest_scores(stage)
        look = digest(scores, choices)
        design = digest(choices, settings, shared, fold_method)
        case_inputs = {case_digest(case): digest(own) for case, own in by_case.items()}
        cohort = {case_digest(row["case"]): digest(canonical_name(row.get("label", ""))) for row in _read_scored(stage)}
        change = _describe_cohort_change(self.cohort, cohort) if self.cohort else ""
        if not self.look:  # the first run, one after version 0.1, or one after the manifest was lost
            folders = [folder, *folder.glob(f"{EARLIER_PREFIX}-*")]
            earlier_scores = {_digest_scores(earlier) for earlier in folders if (earlier / CASES_CSV).is_file()}
            earlier_looks = len(earlier_scores - {scores})
        elif change and design == self.design and _agree_on_common_cases(self.case_inputs, case_inputs):
            earlier_looks = self.earlier_looks
        else:
            has_other_folds = self.fold_method not in ("", fold_method)
            earlier_looks = self.earlier_looks + int(self.look != look or has_other_folds)
        changes = [*self.cohort_changes, change] if change else self.cohort_changes
        update = {"look": look, "earlier_looks": earlier_looks, "design": design, "cohort": cohort}
        update |= {"case_inputs": case_inputs, "fold_method": fold_method, "cohort_changes": changes}
        return self.model_copy(update=update)

    @property
    def warnings(self) -> list[str]:
        """What the reader must know of the folder's earlier results."""
        moved = f"moved to its {EARLIER_PREFIX}-N folders"
        warnings = []
        if self.earlier_looks:
            warnings.append(
                f"This folder has had {pluralise(self.earlier_looks, 'earlier look')}, with other settings or input; "
                f"those results were {moved}. The intervals do not allow for choosing among them."
            )
        if self.cohort_changes:
            warnings.append(
                f"The cohort has changed since this folder's first results ({'; then '.join(self.cohort_changes)}), "
                f"which were {moved}. A change that those results prompted can flatter these."
            )
        return warnings


def _agree_on_common_cases(before: Mapping[str, str], now: Mapping[str, str]) -> bool:
    """Return whether two runs have cases in common, and each of those has the same digest in both."""
    common = before.keys() & now.keys()
    return bool(common) and all(before[case] == now[case] for case in common)


def _describe_cohort_change(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Return how many cases were added, removed or given another label, or "" if none was."""
    counts = [
        (len(now.keys() - before.keys()), "case", "added"),
        (len(before.keys() - now.keys()), "case", "removed"),
        (sum(now[case] != before[case] for case in now.keys() & before.keys()), "label", "changed"),
    ]
    changes = [f"{pluralise(count, noun)} {verb}" for count, noun, verb in counts if count]
    return join_names(changes, before_last=" and ") if changes else ""


def _read_scored(folder: Path) -> list[dict[str, str]]:
    with (folder / CASES_CSV).open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return [row for row in csv.DictReader(file) if row.get(SLIDES_SCORED) != NOT_SCORED]


def _digest_scores(folder: Path) -> str:
    """Return a digest of a folder's table of cases that changes with no row order, file name or rounding."""
    scored = _read_scored(folder)
    rows = [[_round_cell(cell) for name, cell in row.items() if name not in NON_SCORE_COLUMNS] for row in scored]
    return digest(sorted(rows))


def _round_cell(cell: object) -> str:
    try:
        return f"{float(str(cell)):.6f}"
    except ValueError:
        return str(cell)
