"""What a join must not hide: the cases that found no row, and the caveats of the rows that were found."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from wsi_ipf.core.errors import LeakError, raise_if_problems
from wsi_ipf.core.files import read_json
from wsi_ipf.core.listing import join_names
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.caveats import RESULT_CAVEATS
from wsi_ipf.experiment.results import CASES_CSV, METRICS_JSON, NOTE_COLUMN, VIEWER_INDEX, WHY_LEFT_OUT
from wsi_ipf.pathology.cohort.covariates import VOLUME_SUFFIX, CovariateCell, CovariateColumn
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind

MANY = 0.2  # of the cases
SEEN = "seen_in_training"
DOUBTS = {
    "truncated": "whose lungs are truncated",
    "mask_in_doubt": "whose lung mask is in doubt",
    "far_from_training": "whose tissue lies far from the training patches of the model that scored it",
}
OF_ITS_STUDY_ALONE = ("primary-changed", "leaking")  # marks; a leaking arm's rows are refused
SCORE = re.compile(r"probability(_.*)?|call")


class CohortCaveat(NamedTuple):
    """A sentence about some cases."""

    sentence: str
    cases: Sequence[str] = ()
    unjoined: bool = False  # they have no row

    @property
    def text_with_ids(self) -> str:
        return f"{self.sentence}: {format_cases(self.cases)}." if self.cases else f"{self.sentence}."

    @property
    def text_without_ids(self) -> str:
        """For a model's card, which names no patient."""
        return f"{self.sentence}: {pluralise(len(self.cases), 'case')}." if self.cases else f"{self.sentence}."


def format_cases(cases: Sequence[str]) -> str:
    return f"{pluralise(len(cases), 'case')} ({join_names(cases)})"


def is_large_share(count: int, cases: int) -> bool:
    """Return whether so many of the cases would shape a result. One alone never does."""
    return count > max(1, MANY * cases)


def missing_row_caveats(columns: Sequence[CovariateColumn], cases: Collection[str]) -> list[CohortCaveat]:
    """Return a caveat for the cases that have no row in a column's tables. Many are refused."""
    known, sharing = set(map(canonical_name, cases)), defaultdict(list)
    for column in columns:
        listed = {cell.case for cell in column.cells}
        if lacking := tuple(sorted(case for case in cases if canonical_name(case) not in listed)):
            sharing[lacking, _tables_of(column.cells)].append(column)
    caveats, problems = [], []
    for (lacking, tables), alike in sharing.items():
        names = join_names((column.name for column in alike), before_last=" and ")
        caveats.append(CohortCaveat(f"No row in {tables}, so the mean stands in for {names}", lacking, unjoined=True))
        if is_large_share(len(lacking), len(cases)):
            strays = [cell.row["case"] for cell in alike[0].cells if cell.case not in known]
            found = f", and its ids such as {strays[0]!r} fit no case" if strays else ""
            problems.append(
                f"{tables} has no row for {len(lacking)} of {len(cases)} cases ({join_names(lacking)}){found}; "
                f"correct its ids, leave those cases out, or give them rows whose {names} is empty"
            )
    raise_if_problems(problems, "The clinical data")
    return caveats


def flagged_row_caveats(columns: Sequence[CovariateColumn], cases: Collection[str]) -> list[CohortCaveat]:
    """Return what the tables of other commands say against the values of these cases."""
    spelled, caveats = {canonical_name(case): case for case in cases}, []
    for column in columns:
        doubted = defaultdict(set)
        for cell in _computed_cells(column, spelled):
            for doubt in _doubts(cell):
                doubted[doubt].add(spelled[cell.case])
        for doubt, own in doubted.items():
            is_dropped = doubt == DOUBTS["truncated"] and column.name.lower().endswith(VOLUME_SUFFIX)
            use = "counts as missing" if is_dropped else "is used as it stands"
            caveats.append(CohortCaveat(f"The covariate {column.name} {use} for those {doubt}", sorted(own)))
        if titles := [f"“{RESULT_CAVEATS[mark].title}”" for mark in inherited_caveats([column], cases)]:
            marked = join_names(titles, before_last=" and ")
            caveats.append(CohortCaveat(f"The covariate {column.name} comes from results that are marked {marked}"))
    return caveats


def _doubts(cell: CovariateCell) -> list[str]:
    doubts = [doubt for name, doubt in DOUBTS.items() if "yes" in cell.flags(name)]
    if cell.flags(WHY_LEFT_OUT):
        doubts.append("whose slides were not all scored")
    if cell.flags(SEEN) - {"no"}:
        doubts.append("who may have shaped the model that scored them")
    return doubts


def inherited_caveats(columns: Sequence[CovariateColumn], cases: Collection[str]) -> list[str]:
    """Return the marks of the results that these columns come from, as keys of `MARKS`."""
    known = set(map(canonical_name, cases))
    cells = [cell for column in columns for cell in _computed_cells(column, known)]
    caveat_keys = [
        mark for table in dict.fromkeys(cell.table for cell in cells) if table for mark in _marks_beside(table)
    ]
    noted = {title for cell in cells for title in cell.row.get(NOTE_COLUMN, "").split("; ")}
    caveat_keys += [name for name, mark in RESULT_CAVEATS.items() if mark.title in noted]
    return deduplicate_caveats([mark for mark in caveat_keys if mark not in OF_ITS_STUDY_ALONE])


def deduplicate_caveats(caveat_keys: Sequence[str]) -> list[str]:
    """Return the first mark of each title. Slides and CT each have a mark for a trial run."""
    by_title: dict[str, str] = {}
    for mark in caveat_keys:
        by_title.setdefault(RESULT_CAVEATS[mark].title, mark)
    return list(by_title.values())


def _marks_beside(table: Path) -> list[str]:
    """Return the marks of the results folder that the table was written into, if it is still there."""
    folder = table.resolve().parent
    if not artifact_kind(folder) or table.name not in Artifact.open(folder).details.get("files", [CASES_CSV]):
        return []
    files = [folder / name for name in (METRICS_JSON, VIEWER_INDEX)]
    recorded = next((read_json(file).get("marks", ()) for file in files if file.is_file()), ())
    return [name for name, mark in RESULT_CAVEATS.items() if name in recorded or mark.sentence in recorded]


def require_held_out_values(
    columns: Sequence[CovariateColumn], cases: Collection[str], different_patients: bool
) -> None:
    """Refuse a column that a model made after it had learned from these very cases."""
    spelled, lines = {canonical_name(case): case for case in cases}, []
    seen = {"yes", "content"} if different_patients else {"yes", "content", "id"}
    for column in columns:
        cells = _computed_cells(column, spelled)
        source = f"`{column.name}` in {_tables_of(cells)}"
        if trained_on := sorted({spelled[cell.case] for cell in cells if cell.flags(SEEN) & seen}):
            lines.append(
                f"{source} comes from a model that learned from {format_cases(trained_on)}, as `{SEEN}` says. "
                "Use a model of other patients, or leave those cases out."
            )
        elif any(SCORE.fullmatch(cell.heading) and {"fold", "arm"} <= cell.row.keys() for cell in cells):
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


def _tables_of(cells: Sequence[CovariateCell]) -> str:
    return " or ".join(dict.fromkeys(cell.table.name for cell in cells if cell.table))
