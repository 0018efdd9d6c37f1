"""The caveats of joining covariates to a cohort: cases that have no row, and doubts about the rows that were found."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from wsi_ipf.core.errors import LeakError, raise_if_problems
from wsi_ipf.core.files import read_json
from wsi_ipf.core.names import canonical_name, join_names
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.caveats import RESULT_CAVEATS
from wsi_ipf.experiment.results import CASES_CSV, METRICS_JSON, NOTE_COLUMN, VIEWER_INDEX, WHY_LEFT_OUT
from wsi_ipf.pathology.cohort.covariates import VOLUME_SUFFIX, CovariateCell, CovariateColumn
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind

LARGE_SHARE = 0.2  # of the cases
SEEN_COLUMN = "seen_in_training"
# The columns in which other commands flag a row, and how a caveat words each.
DOUBTS = {
    "truncated": "whose lungs are truncated",
    "mask_in_doubt": "whose lung mask is in doubt",
    "far_from_training": "whose tissue lies far from the training patches of the model that scored it",
}
NOT_INHERITED = ("primary-changed", "leaking")  # caveat keys; a leaking arm's rows are refused
SCORE_HEADING = re.compile(r"probability(_.*)?|call")


class CohortCaveat(NamedTuple):
    """A caveat about some of a cohort's cases."""

    sentence: str
    cases: Sequence[str] = ()
    unjoined: bool = False  # they have no row

    @property
    def text_with_ids(self) -> str:
        """The sentence, followed by the cases' ids."""
        return f"{self.sentence}: {format_cases(self.cases)}." if self.cases else f"{self.sentence}."

    @property
    def text_without_ids(self) -> str:
        """The sentence, followed by the number of cases, for a model's card, which names no patient."""
        return f"{self.sentence}: {pluralise(len(self.cases), 'case')}." if self.cases else f"{self.sentence}."


def format_cases(cases: Sequence[str]) -> str:
    """Count and list cases, as in `2 cases (P1, P2)`."""
    return f"{pluralise(len(cases), 'case')} ({join_names(cases)})"


def is_large_share(count: int, cases: int) -> bool:
    """Return whether so many of the cases would shape a result. One alone never does."""
    return count > max(1, LARGE_SHARE * cases)


def missing_row_caveats(columns: Sequence[CovariateColumn], cases: Collection[str]) -> list[CohortCaveat]:
    """Return caveats for the cases that have no row in a column's tables. Raises `InputError` if many do."""
    known = set(map(canonical_name, cases))
    columns_by_gap = defaultdict(list)  # columns that lack the same cases in the same tables share a caveat
    for column in columns:
        listed = {cell.case for cell in column.cells}
        lacking = tuple(sorted(case for case in cases if canonical_name(case) not in listed))
        if lacking:
            columns_by_gap[lacking, _name_tables(column.cells)].append(column)
    caveats = []
    problems = []
    for (lacking, tables), gap_columns in columns_by_gap.items():
        names = join_names((column.name for column in gap_columns), before_last=" and ")
        caveats.append(CohortCaveat(f"No row in {tables}, so the mean stands in for {names}", lacking, unjoined=True))
        if is_large_share(len(lacking), len(cases)):
            unknown_ids = [cell.row["case"] for cell in gap_columns[0].cells if cell.case not in known]
            hint = f", and its ids such as {unknown_ids[0]!r} fit no case" if unknown_ids else ""
            problems.append(
                f"{tables} has no row for {len(lacking)} of {len(cases)} cases ({join_names(lacking)}){hint}; "
                f"correct its ids, leave those cases out, or give them rows whose {names} is empty"
            )
    raise_if_problems(problems, "The clinical data")
    return caveats


def flagged_row_caveats(columns: Sequence[CovariateColumn], cases: Collection[str]) -> list[CohortCaveat]:
    """Return what the tables of other commands say against the values of these cases."""
    case_spellings = {canonical_name(case): case for case in cases}
    caveats = []
    for column in columns:
        cases_by_doubt = defaultdict(set)
        for cell in _computed_cells(column, case_spellings):
            for doubt in _find_doubts(cell):
                cases_by_doubt[doubt].add(case_spellings[cell.case])
        for doubt, doubted_cases in cases_by_doubt.items():
            is_dropped = doubt == DOUBTS["truncated"] and column.name.lower().endswith(VOLUME_SUFFIX)
            use = "counts as missing" if is_dropped else "is used as it stands"
            caveats.append(CohortCaveat(f"The covariate {column.name} {use} for those {doubt}", sorted(doubted_cases)))
        titles = [f"“{RESULT_CAVEATS[key].title}”" for key in inherited_caveats([column], cases)]
        if titles:
            listed = join_names(titles, before_last=" and ")
            caveats.append(CohortCaveat(f"The covariate {column.name} comes from results that are marked {listed}"))
    return caveats


def _find_doubts(cell: CovariateCell) -> list[str]:
    """Return the wording of each doubt that the cell's row flags."""
    doubts = [doubt for name, doubt in DOUBTS.items() if "yes" in cell.flags(name)]
    if cell.flags(WHY_LEFT_OUT):
        doubts.append("whose slides were not all scored")
    if cell.flags(SEEN_COLUMN) - {"no"}:
        doubts.append("who may have shaped the model that scored them")
    return doubts


def inherited_caveats(columns: Sequence[CovariateColumn], cases: Collection[str]) -> list[str]:
    """Return the caveats of the results that these columns come from, as keys of `RESULT_CAVEATS`."""
    known = set(map(canonical_name, cases))
    cells = [cell for column in columns for cell in _computed_cells(column, known)]
    tables = dict.fromkeys(cell.table for cell in cells if cell.table)
    caveat_keys = [key for table in tables for key in _read_folder_caveats(table)]
    noted_titles = {title for cell in cells for title in cell.row.get(NOTE_COLUMN, "").split("; ")}
    caveat_keys += [key for key, caveat in RESULT_CAVEATS.items() if caveat.title in noted_titles]
    return deduplicate_caveats([key for key in caveat_keys if key not in NOT_INHERITED])


def deduplicate_caveats(caveat_keys: Sequence[str]) -> list[str]:
    """Return the first caveat key of each title. Slides and CT each have a key for a trial run."""
    by_title: dict[str, str] = {}
    for key in caveat_keys:
        by_title.setdefault(RESULT_CAVEATS[key].title, key)
    return list(by_title.values())


def _read_folder_caveats(table: Path) -> list[str]:
    """Return the caveat keys of the results folder that wrote the table, if it is still there."""
    folder = table.resolve().parent
    if not artifact_kind(folder) or table.name not in Artifact.open(folder).details.get("files", [CASES_CSV]):
        return []
    files = [folder / name for name in (METRICS_JSON, VIEWER_INDEX)]
    recorded = next((read_json(file).get("marks", ()) for file in files if file.is_file()), ())
    return [key for key, caveat in RESULT_CAVEATS.items() if key in recorded or caveat.sentence in recorded]


def require_held_out_values(
    columns: Sequence[CovariateColumn], cases: Collection[str], different_patients: bool
) -> None:
    """Raise `LeakError` for a column that a model made after it had learned from these very cases.

    Args:
        columns: The covariates' columns.
        cases: The cases that are to be scored.
        different_patients: The user's word that ids which the model has seen belong to other patients here.
    """
    case_spellings = {canonical_name(case): case for case in cases}
    lines = []
    leaking_flags = {"yes", "content"} if different_patients else {"yes", "content", "id"}
    for column in columns:
        cells = _computed_cells(column, case_spellings)
        source = f"`{column.name}` in {_name_tables(cells)}"
        trained_on = sorted({case_spellings[cell.case] for cell in cells if cell.flags(SEEN_COLUMN) & leaking_flags})
        if trained_on:
            lines.append(
                f"{source} comes from a model that learned from {format_cases(trained_on)}, as `{SEEN_COLUMN}` says. "
                "Use a model of other patients, or leave those cases out."
            )
        elif any(SCORE_HEADING.fullmatch(cell.heading) and {"fold", "arm"} <= cell.row.keys() for cell in cells):
            lines.append(
                f"{source} was cross-validated on these cases, so each one's label has shaped the others' values. "
                "Use a model of other patients, or set the two studies side by side with `wsi-ipf compare`."
            )
        elif any("fold" in cell.row for cell in cells) and "named-clusters" in inherited_caveats([column], cases):
            lines.append(
                f"{source} comes from clusters that were named on these cases. "
                "Name clusters of other patients, and give the table of `wsi-ipf findings predict`."
            )
    if lines:
        raise LeakError("\n".join(["The covariates would leak.", *lines]))


def _computed_cells(column: CovariateColumn, cases: Collection[str]) -> list[CovariateCell]:
    """Return the cells of these canonical cases, less the clinic's own in a cohort table that holds both kinds."""
    return [cell for cell in column.cells if cell.case in cases and cell.is_computed]


def _name_tables(cells: Sequence[CovariateCell]) -> str:
    return " or ".join(dict.fromkeys(cell.table.name for cell in cells if cell.table))
