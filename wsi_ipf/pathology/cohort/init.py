"""`cohort init`: a cohort table from a folder of slides and a lab's sheet of patients."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from wsi_ipf.core.errors import InputError, Problem, raise_if_problems
from wsi_ipf.core.names import canonical_name, fold_case, normalise_unicode
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.core.tables import MissingColumnError, read_table
from wsi_ipf.experiment.cases import case_problems
from wsi_ipf.pathology.cohort.file_names import (
    CASE_PLACEHOLDER,
    FileNamePattern,
    NameTokens,
    SlideFileMatcher,
    find_case_ids,
    infer_case_ids,
    tokenize_name,
)
from wsi_ipf.pathology.cohort.inputs import find_images, list_input_files
from wsi_ipf.pathology.cohort.table import COHORT_COLUMNS, VALUE_SEPARATOR, CohortRow, require_new_files, write_cohort
from wsi_ipf.pathology.slides.annotations import ANNOTATION_SUFFIXES


class SheetColumns(NamedTuple):
    """The headings that a sheet of patients uses. A `label` of None means that it has no diagnoses."""

    case: str = "case"
    label: str | None = "label"
    site: str | None = None  # without one, `site` is read if it is there


@dataclass(frozen=True)
class PatientSheet:
    """A lab's sheet of patients, with one merged row for each, by the tokens of the id."""

    path: Path
    labelled: bool
    patients: dict[NameTokens, CohortRow]  # the unlabelled too: they still claim their slides, or P2-1's would go to P2
    incomplete: list[Problem]  # one for each row that lacks a case or a label

    def is_usable(self, patient: CohortRow) -> bool:
        """Return whether the patient has a label, or needs none."""
        return bool(patient.label) or not self.labelled


class _CohortMatchFields(NamedTuple):
    rows: list[CohortRow]
    unmatched: list[str]


class CohortMatch(_CohortMatchFields):
    """The result of `init_cohort`: a named tuple of `rows` and `unmatched`.

    Attributes:
        rows: The rows of the table that was written, one for each slide.
        unmatched: A message for each slide, case or region file that could not be matched.
        problems: The problems behind those messages, so that like ones can be grouped. It is no part of the tuple.
    """

    problems: Sequence[Problem] = ()

    @classmethod
    def from_problems(cls, rows: list[CohortRow], problems: Sequence[Problem]) -> "CohortMatch":
        """Return the result for these rows, with a message for each problem."""
        result = cls(rows, [str(problem) for problem in problems])
        result.problems = problems
        return result

    def __repr__(self) -> str:
        slides = pluralise(len(self.rows), "slide")
        cases = pluralise(len({row.case for row in self.rows}), "case")
        return f"CohortMatch({slides} of {cases}, {len(self.unmatched):,} unmatched)"


def init_cohort(
    folder: Path | str,
    labels: Path | str | None,
    output: Path | str,
    *,
    case_column: str = "case",
    label_column: str | None = "label",
    site_column: str | None = None,
    pattern: str = "*",
    reporter: Reporter = SILENT,
) -> CohortMatch:
    """Write a cohort table by finding each patient's id in the names of the slides, or of their folders.

    Args:
        folder: Holds the slides, and any region files, at any depth.
        labels: The sheet of patients. If None, the slides' names give the cases, and the labels are left empty.
        output: The CSV file to write, which must not exist.
        case_column: The sheet's column of patient ids.
        label_column: The sheet's column of diagnoses. If None, the labels are left empty.
        site_column: The sheet's column of sites. If None, `site` is read if it is there.
        pattern: A glob that slides must fit to be listed. `{case}` in it marks where the id stands.
        reporter: Receives notices. By default nothing is printed.

    Returns:
        A named tuple of the table's `rows`, and a message for each thing that is `unmatched`.

    Raises:
        InputError: The output exists, the sheet is bad, or no slide can be matched.

    Example:
        >>> rows, unmatched = wsi_ipf.init_cohort("scans", "patients.xlsx", "cohort.csv", pattern="{case}_HE")
    """
    folder = Path(folder)
    output = Path(output)
    name_pattern = FileNamePattern(pattern)
    if output.suffix.lower() != ".csv":
        raise InputError(f"{output}: the table is written as CSV. Give -o a name that ends in .csv.")
    require_new_files(output)
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder. Check the path.")
    if site_column and not labels:
        raise InputError("--site-column names a column of the sheet. Give that with --labels.")
    sheet = _load_sheet(Path(labels), SheetColumns(case_column, label_column, site_column)) if labels else None

    images = find_images(folder, reporter)
    slides = [image for image in images if name_pattern.matches(image.relative_to(folder))]
    if not slides:
        example = images[0].relative_to(folder)
        raise InputError(f"{folder}: no slide fits --pattern {pattern}. It must fit a whole name, such as {example}.")
    if len(slides) < len(images):
        reporter.say(f"The pattern leaves out {pluralise(len(images) - len(slides), 'image')} of {len(images)}.")

    if sheet:
        rows, problems = _match_slides(folder, slides, sheet, name_pattern)
    else:
        cases = infer_case_ids([slide.relative_to(folder) for slide in slides], name_pattern)
        rows = [CohortRow(slide, case) for slide, case in zip(slides, cases, strict=True)]
        problems = []
        if CASE_PLACEHOLDER not in pattern:
            reporter.say(
                f"Each slide is a case of its own. If a patient has several, give --pattern '{CASE_PLACEHOLDER}_*'."
            )
    rows, region_problems = _add_region_files(folder, images, rows)
    problems += region_problems
    if not rows:
        raise_if_problems(problems, f"Joining {folder} to {labels}")
    write_cohort(output, rows)
    return CohortMatch.from_problems(rows, problems)


def _load_sheet(path: Path, columns: SheetColumns) -> PatientSheet:
    """Read a sheet, and offer the options of `cohort init` if a column is missing."""
    try:
        return read_patient_sheet(path, columns)
    except MissingColumnError as error:
        raise InputError(
            f"{error} Or name its columns with --case-column, --label-column and --site-column. "
            "For a sheet without diagnoses, give --label-column none."
        ) from error


def read_patient_sheet(path: Path, columns: SheetColumns) -> PatientSheet:
    """Read a sheet of patients. Raises `InputError` if a column is missing or a patient's rows disagree."""
    rows = _read_sheet_rows(path, columns)
    labelled = bool(columns.label)
    rows_by_patient = defaultdict(list)
    incomplete = []
    for row in rows:
        tokens = tokenize_name(row.case)
        if tokens:
            rows_by_patient[tokens].append(row)
        if not tokens or (labelled and not row.label):
            cause = f"{path}, {row.place}: lacks a case or a label"
            incomplete.append(Problem(path, cause, kind="incomplete row", row=row.line, inline=True))
    disagreements = [problem for group in rows_by_patient.values() for problem in _disagreement_problems(group)]
    raise_if_problems(case_problems(rows) + disagreements, path)
    patients = {tokens: _merge_patient_rows(group) for tokens, group in rows_by_patient.items()}
    return PatientSheet(path, labelled, patients, incomplete)


def _read_sheet_rows(path: Path, columns: SheetColumns) -> list[CohortRow]:
    """Return a sheet's rows. They name no slide yet, so their path is the sheet's."""
    case, label, site = (name.strip().lower() for name in (columns.case, columns.label or "", columns.site or "site"))
    required = [name for name, heading in zip((case, label, site), columns, strict=True) if heading]
    records = read_table(path, required, {site, "fold"} - set(required), others=True)
    return [
        CohortRow(
            path,
            normalise_unicode(cells[case]),
            normalise_unicode(cells.get(label, "")),
            site=cells[site],
            fold=cells["fold"],
            line=line,
            extra_columns=tuple(
                (_name_extra_column(name), cell)
                for name, cell in cells.items()
                if name not in (case, label, site, "fold")
            ),
        )
        for line, cells in records
    ]


def _name_extra_column(name: str) -> str:
    """Return a column's name in the cohort table, whose own `path` or `findings` is not the sheet's."""
    return f"sheet_{name}" if name.lower() in COHORT_COLUMNS else name


def _disagreement_problems(rows: Sequence[CohortRow]) -> list[Problem]:
    """Return the problems of one patient's rows that differ in the id's punctuation, site or fold."""
    problems = [
        Problem(
            f"cases {rows[0].case} and {row.case}",
            f"cases {rows[0].case} and {row.case} differ only in punctuation",
            "rename one",
            kind="similar punctuation",
            inline=True,
        )
        for row in rows
        if canonical_name(row.case) != canonical_name(rows[0].case)
    ]
    for column in ("site", "fold"):
        filled = [row for row in rows if getattr(row, column)]
        problems += [
            Problem(
                f"case {row.case}",
                f"case {row.case} has two values of `{column}` ({filled[0].place}, {row.place})",
                "give it one",
                kind=f"two values of {column}",
                inline=True,
            )
            for row in filled
            if canonical_name(getattr(row, column)) != canonical_name(getattr(filled[0], column))
        ]
    return problems


def _merge_patient_rows(rows: Sequence[CohortRow]) -> CohortRow:
    """Merge one patient's rows. Extra columns keep every value, for `--covariates` to refuse if they differ."""
    values = defaultdict(list)
    for row in rows:
        for name, cell in row.extra_columns:
            values[name].append(cell)
    return replace(
        rows[0],
        label=next((row.label for row in rows if row.label), ""),
        site=next((row.site for row in rows if row.site), ""),
        fold=next((row.fold for row in rows if row.fold), ""),
        extra_columns=tuple(
            (name, VALUE_SEPARATOR.join(dict.fromkeys(filter(None, cells)))) for name, cells in values.items()
        ),
    )


def _match_slides(
    folder: Path, slides: Sequence[Path], sheet: PatientSheet, pattern: FileNamePattern
) -> tuple[list[CohortRow], list[Problem]]:
    """Return a row for each slide that names one usable patient, and the problems of the other slides and patients."""
    patients = sheet.patients
    rows = []
    problems = list(sheet.incomplete)
    for slide in slides:
        name = slide.relative_to(folder)
        marked_id = pattern.extract_case(name)
        ids = patients.keys() & {tokenize_name(marked_id)} if marked_id else find_case_ids(name, patients)
        matches = [patients[tokens] for tokens in ids]
        if not matches:
            problems.append(Problem(slide, f"its name fits no case in {sheet.path}"))
        elif len(matches) > 1:
            cases = " and ".join(sorted(patient.case for patient in matches))
            problems.append(Problem(slide, f"its name fits the cases {cases}", kind="several cases"))
        elif sheet.is_usable(matches[0]):
            rows.append(replace(matches[0], path=slide, line=None))
        else:
            problems.append(Problem(slide, f"its case, {matches[0].case}, has no label", kind="unlabelled case"))
    matched_cases = {row.case for row in rows}
    for patient in patients.values():
        if sheet.is_usable(patient) and patient.case not in matched_cases:
            problems.append(Problem(f"case {patient.case}", "has no slide"))
    return rows, problems


def _add_region_files(
    folder: Path, images: Sequence[Path], rows: Sequence[CohortRow]
) -> tuple[list[CohortRow], list[Problem]]:
    """Return the rows with their region files, and the problems. Images without a row still claim their own files."""
    rows_by_path = {row.path: row for row in rows}
    claimants = [rows_by_path.get(image, CohortRow(image)) for image in images]
    files_by_slide, problems = _match_region_files(folder, claimants)
    regions = {}
    for slide, paths in files_by_slide.items():
        if len(paths) == 1:
            regions[slide] = paths[0]
        else:
            names = ", ".join(path.name for path in paths)
            problems.append(Problem(slide, f"has several region files ({names})", kind="several region files"))
    rows = [replace(row, roi=regions.get(row.path)) for row in rows]
    if any(row.roi for row in rows):
        problems += [Problem(row.path, "has no region file, though other slides have") for row in rows if not row.roi]
    return rows, problems


def _match_region_files(folder: Path, rows: Sequence[CohortRow]) -> tuple[dict[Path, list[Path]], list[Problem]]:
    """Return each slide's region files, and a problem for each file that fits no single slide.

    A region file has its slide's name, with or without the slide's suffix. A slide in the same folder comes first.
    """
    matcher = SlideFileMatcher(rows)
    rows_by_name = defaultdict(list)
    for row in rows:
        for name in {row.path.name, row.path.stem, row.path.stem.removesuffix(".ome")}:
            rows_by_name[fold_case(name)].append(row)
    files_by_slide = defaultdict(list)
    problems = []
    for path in list_input_files(folder):
        if path.suffix.lower() not in ANNOTATION_SUFFIXES:
            continue
        namesakes = rows_by_name.get(fold_case(path.stem), [])
        beside = [row for row in namesakes if row.path.parent == path.parent]
        matches = beside or [row for row in namesakes if matcher.is_match(row, path, folder)]
        if len(matches) == 1:
            files_by_slide[matches[0].path].append(path)
        elif len(namesakes) == 1:
            cause = f"is named after {namesakes[0].path}, but its folder may be another slide's"
            problems.append(Problem(path, cause, kind="region file in another folder"))
        else:
            problems.append(Problem(path, f"is named after {'several slides' if namesakes else 'no slide'}"))
    return files_by_slide, problems
