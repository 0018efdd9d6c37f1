"""Write a cohort table by matching a folder of slides to a sheet of patients."""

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
    case: str = "case"
    label: str | None = "label"
    site: str | None = None  # without one, `site` is read if it is there


@dataclass(frozen=True)
class PatientSheet:
    path: Path
    labelled: bool
    patients: dict[NameTokens, CohortRow]  # the unlabelled too: they still claim their slides, or P2-1's would go to P2
    incomplete: list[Problem]  # one for each row that lacks a case or a label

    def is_usable(self, patient: CohortRow) -> bool:
        return bool(patient.label) or not self.labelled


def read_patient_sheet(path: Path, columns: SheetColumns) -> PatientSheet:
    rows, labelled = _read_sheet_rows(path, columns), bool(columns.label)
    by_patient, incomplete = defaultdict(list), []
    for row in rows:
        if tokenize_name(row.case):
            by_patient[tokenize_name(row.case)].append(row)
        if not tokenize_name(row.case) or (labelled and not row.label):
            incomplete.append(
                Problem(
                    path,
                    f"{path}, {row.place}: lacks a case or a label",
                    kind="incomplete row",
                    row=row.line,
                    inline=True,
                )
            )
    problems = case_problems(rows) + [problem for own in by_patient.values() for problem in _disagreements(own)]
    raise_if_problems(problems, path)
    return PatientSheet(
        path, labelled, {words: _merge_patient_rows(own) for words, own in by_patient.items()}, incomplete
    )


def _read_sheet_rows(path: Path, columns: SheetColumns) -> list[CohortRow]:
    case, label, site = (name.strip().lower() for name in (columns.case, columns.label or "", columns.site or "site"))
    required = [name for name, given in zip((case, label, site), columns, strict=True) if given]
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
                (_carried_as(name), cell) for name, cell in cells.items() if name not in (case, label, site, "fold")
            ),
        )
        for line, cells in records
    ]


def _carried_as(name: str) -> str:
    """A sheet's `path` or `findings` is not the cohort table's."""
    return f"sheet_{name}" if name.lower() in COHORT_COLUMNS else name


def _disagreements(rows: Sequence[CohortRow]) -> list[Problem]:
    """Among one patient's rows."""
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
    """One patient's. In the other columns every value is kept, for `--covariates` to refuse if they differ."""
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


@dataclass(frozen=True)
class CohortMatch:
    rows: list[CohortRow]
    problems: list[Problem]

    @property
    def unmatched(self) -> list[str]:
        """A message for each slide, case or region file that could not be matched."""
        return [str(problem) for problem in self.problems]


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

    `labels` is the sheet of patients. Without it, or without a `label_column`, the labels are left empty.
    Only slides that fit `pattern` are listed, and `{case}` in it marks where the id stands.
    """
    folder, output, wanted = Path(folder), Path(output), FileNamePattern(pattern)
    if output.suffix.lower() != ".csv":
        raise InputError(f"{output}: the table is written as CSV. Give -o a name that ends in .csv.")
    require_new_files(output)
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder. Check the path.")
    if site_column and not labels:
        raise InputError("--site-column names a column of the sheet. Give that with --labels.")
    sheet = _load_sheet(Path(labels), SheetColumns(case_column, label_column, site_column)) if labels else None
    images = find_images(folder, reporter)
    slides = [image for image in images if wanted.matches(image.relative_to(folder))]
    if not slides:
        example = images[0].relative_to(folder)
        raise InputError(f"{folder}: no slide fits --pattern {pattern}. It must fit a whole name, such as {example}.")
    if len(slides) < len(images):
        reporter.say(f"The pattern leaves out {pluralise(len(images) - len(slides), 'image')} of {len(images)}.")

    if sheet:
        rows, unmatched = _matched(folder, slides, sheet, wanted)
    else:
        cases = infer_case_ids([slide.relative_to(folder) for slide in slides], wanted)
        rows, unmatched = [CohortRow(slide, case) for slide, case in zip(slides, cases, strict=True)], []
        if CASE_PLACEHOLDER not in pattern:
            reporter.say(
                f"Each slide is a case of its own. If a patient has several, give --pattern '{CASE_PLACEHOLDER}_*'."
            )
    listed = {row.path: row for row in rows}
    regions = _regions_by_slide(folder, [listed.get(image, CohortRow(image)) for image in images], unmatched)
    rows = [replace(row, roi=regions.get(row.path)) for row in rows]
    if any(row.roi for row in rows):
        unmatched += [Problem(row.path, "has no region file, though other slides have") for row in rows if not row.roi]
    if not rows:
        raise_if_problems(unmatched, f"Joining {folder} to {labels}")
    write_cohort(output, rows)
    return CohortMatch(rows, unmatched)


def _load_sheet(path: Path, columns: SheetColumns) -> PatientSheet:
    try:
        return read_patient_sheet(path, columns)
    except MissingColumnError as error:
        raise InputError(
            f"{error} Or name its columns with --case-column, --label-column and --site-column. "
            "For a sheet without diagnoses, give --label-column none."
        ) from error


def _matched(
    folder: Path, slides: Sequence[Path], sheet: PatientSheet, pattern: FileNamePattern
) -> tuple[list[CohortRow], list[Problem]]:
    rows, patients, unmatched = [], sheet.patients, list(sheet.incomplete)
    for slide in slides:
        name = slide.relative_to(folder)
        marked = pattern.extract_case(name)
        found = patients.keys() & {tokenize_name(marked)} if marked else find_case_ids(name, patients)
        if len(found) != 1:
            cases = " and ".join(sorted(patients[words].case for words in found))
            if found:
                unmatched.append(Problem(slide, f"its name fits the cases {cases}", kind="several cases"))
            else:
                unmatched.append(Problem(slide, f"its name fits no case in {sheet.path}"))
        elif sheet.is_usable(patient := patients[found.pop()]):
            rows.append(replace(patient, path=slide, line=None))
        else:
            unmatched.append(Problem(slide, f"its case, {patient.case}, has no label", kind="unlabelled case"))
    used = {row.case for row in rows}
    without = [patient for patient in patients.values() if sheet.is_usable(patient) and patient.case not in used]
    return rows, unmatched + [Problem(f"case {patient.case}", "has no slide") for patient in without]


def _regions_by_slide(folder: Path, rows: Sequence[CohortRow], unmatched: list[Problem]) -> dict[Path, Path]:
    """A region file has its slide's name, with or without the slide's suffix. One beside the slide comes first."""
    by_name, namesakes = defaultdict(list), SlideFileMatcher(rows)
    for row in rows:
        for name in {row.path.name, row.path.stem, row.path.stem.removesuffix(".ome")}:
            by_name[fold_case(name)].append(row)
    claims = defaultdict(list)
    for path in list_input_files(folder):
        if path.suffix.lower() in ANNOTATION_SUFFIXES:
            named = by_name.get(fold_case(path.stem), [])
            beside = [row for row in named if row.path.parent == path.parent]
            fitting = beside or [row for row in named if namesakes.is_match(row, path, folder)]
            if len(fitting) == 1:
                claims[fitting[0].path].append(path)
            elif len(named) == 1:
                unmatched.append(
                    Problem(
                        path,
                        f"is named after {named[0].path}, but its folder may be another slide's",
                        kind="region file in another folder",
                    )
                )
            else:
                unmatched.append(Problem(path, f"is named after {'several slides' if named else 'no slide'}"))
    unmatched += [
        Problem(
            slide, f"has several region files ({', '.join(path.name for path in paths)})", kind="several region files"
        )
        for slide, paths in claims.items()
        if len(paths) > 1
    ]
    return {slide: paths[0] for slide, paths in claims.items() if len(paths) == 1}
