"""The cohort table: the user's list of slides, read with every problem that it has, and written again."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import exists
from pathlib import Path

from wsi_ipf.core.errors import InputError, Message, Problem, Text
from wsi_ipf.core.files import resolve_user_path
from wsi_ipf.core.names import join_names, normalise_unicode, preferred_spellings
from wsi_ipf.core.tables import NO_VALUE_PATTERN, TableRecord, read_table, write_csv
from wsi_ipf.experiment.cases import HasCaseAndLabel, case_problems
from wsi_ipf.pathology.slides.base import MPP_RANGE
from wsi_ipf.pathology.slides.formats import IMAGE_SUFFIXES, is_tiff_patch_set

OPTIONAL_COLUMNS = ("roi", "mpp", "scene", "site", "fold", "findings")
COHORT_COLUMNS = ("case", "label", "path", *OPTIONAL_COLUMNS)
VALUE_SEPARATOR = " | "  # between the values of a cell on which a patient's rows disagree
NO_PATH = "(row {})"  # stands in for an empty `path`, which is reported once
NO_CASE = "(no case)"  # begins the case of labelled images whose patients are unknown

ImageKey = tuple[str, int | None]  # an image's file, resolved, and its scene


@dataclass(frozen=True)
class CohortRow:
    """One slide, or one ready-made patch. Without a case, it becomes a case of its own.

    Attributes:
        path: The image's file.
        case: The id of the patient.
        label: The diagnosis.
        roi: A region file to which tiling is limited.
        mpp: Microns per pixel, in place of what the file records.
        scene: The scene to read, in a file that has several.
        site: The hospital or lab that it came from.
        fold: The cross-validation fold that the user chose for it.
        line: The number of its row, if a table lists it.
        table: The resolved path of that table.
        findings: A region file whose classes are findings.
        extra_columns: The heading and cell of each other column, such as age.
        tiff_patch: Whether a TIFF file is a ready-made patch. See `flag_tiff_patches`.
    """

    path: Path
    case: str = ""
    label: str = ""
    roi: Path | None = None
    mpp: float | None = None
    scene: int | None = None
    site: str = ""
    fold: str = ""
    line: int | None = None
    table: Path | None = None
    findings: Path | None = None
    extra_columns: tuple[tuple[str, str], ...] = ()
    tiff_patch: bool = False

    @cached_property
    def image_key(self) -> ImageKey:
        """The resolved path and the scene, which identify the image in any table or store."""
        return str(self.path.resolve()), self.scene

    @property
    def ready_made(self) -> bool:
        """Whether the image is one patch that is used whole: a picture without a pixel size."""
        return self.mpp is None and (self.tiff_patch or self.path.suffix.lower() in IMAGE_SUFFIXES)

    @property
    def place(self) -> str:
        """The row's number, or its path if no table lists it, for messages."""
        return f"row {self.line}" if self.line else str(self.path)

    def problem(self, cause: Text, remedy: Text = "", kind: str = "") -> Problem:
        """Return a problem that is placed in this row, or at its image if no table lists it."""
        return Problem(None if self.line else self.path, cause, remedy, kind=kind, row=self.line)


def read_cohort(path: Path, labelled: bool = True, check_files: bool = True) -> tuple[list[CohortRow], list[Message]]:
    """Return a table's rows, and every problem that the table alone reveals.

    Args:
        path: A CSV file or a workbook. The paths in it are relative to its folder.
        labelled: Whether every row needs a label.
        check_files: Whether a missing image or region file is a problem.

    Raises:
        InputError: The table cannot be read, lacks a column, or has no rows.
    """
    required = ("case", "label", "path") if labelled else ("case", "path")
    records = read_table(path, required, ("label", *OPTIONAL_COLUMNS), others=True)
    if not records:
        raise InputError(f"{path}: has no rows under its header. Add a row for each slide.")
    problems: list[Message] = []
    resolved = path.resolve()
    rows = [replace(_parse_row(record, path.parent, required, problems), table=resolved) for record in records]
    rows = flag_tiff_patches(unify_row_spellings(rows))
    if check_files:
        problems += missing_file_problems(rows)
    problems += case_problems(rows)
    problems += _roi_problems(rows)
    return rows, problems


def _parse_row(record: TableRecord, folder: Path, required: Sequence[str], problems: list[Message]) -> CohortRow:
    """Parse one row of a table in `folder`, and append what is wrong with its cells to `problems`."""
    cells = record.cells
    for name in required:
        if not cells[name]:
            problems.append(Problem(None, f"`{name}` is empty", "fill it in or delete the row", row=record.line))
    if NO_VALUE_PATTERN.fullmatch(cells["case"]):  # the rows of all such patients would become one case
        cause = f"`case` is {cells['case']!r}"
        problems.append(Problem(None, cause, "give the patient's id", kind="no patient id", row=record.line))

    def parse_path(column: str) -> Path | None:
        return resolve_user_path(folder, cells[column]) if cells[column] else None

    def parse_number(column: str, is_valid: Callable[[float], bool], expected: str) -> float | None:
        if not cells[column]:
            return None
        with suppress(ValueError):
            value = float(cells[column].replace(",", "."))
            if is_valid(value):
                return value
        cause = f"`{column}` is {cells[column]!r}"
        remedy = f"give {expected}, or leave it empty"
        problems.append(Problem(None, cause, remedy, kind=f"invalid {column}", row=record.line))
        return None

    low, high = MPP_RANGE
    mpp = parse_number("mpp", lambda value: low <= value <= high, f"microns per pixel, from {low} to {high:g}")
    scene = parse_number("scene", float.is_integer, "a scene number as `wsi-ipf info` lists it")
    return CohortRow(
        path=parse_path("path") or folder / NO_PATH.format(record.line),
        case=normalise_unicode(cells["case"]),
        label=normalise_unicode(cells["label"]),
        roi=parse_path("roi"),
        mpp=mpp,
        scene=None if scene is None else int(scene),
        site=normalise_unicode(cells["site"]),
        fold=cells["fold"],
        line=record.line,
        findings=parse_path("findings"),
        extra_columns=tuple((name, cell) for name, cell in cells.items() if name not in COHORT_COLUMNS),
    )


def unify_row_spellings(rows: Sequence[CohortRow]) -> list[CohortRow]:
    """Return the rows with one spelling for each label, site and fold."""
    labels = preferred_spellings(row.label for row in rows)
    sites = preferred_spellings(row.site for row in rows)
    folds = preferred_spellings(row.fold for row in rows)
    return [replace(row, label=labels[row.label], site=sites[row.site], fold=folds[row.fold]) for row in rows]


def flag_tiff_patches(rows: Sequence[CohortRow]) -> list[CohortRow]:
    """Return the rows with their TIFF files marked as ready-made patches, unless any row is a slide."""
    if any(row.mpp or row.roi for row in rows) or not is_tiff_patch_set([row.path for row in rows]):
        return list(rows)
    return [replace(row, tiff_patch=True) for row in rows]


def missing_case_problems(images: Iterable[HasCaseAndLabel]) -> list[str]:
    """Return a problem if images that are to be scored by case name no patient."""
    labels = sorted({image.label for image in images if image.case.startswith(NO_CASE)})
    if labels:
        return [
            f"the images labelled {', '.join(labels)} name no patient, and scores are by patient; "
            "list them in a cohort table with a `case` for each"
        ]
    return []


def missing_file_problems(rows: Iterable[CohortRow]) -> list[Problem]:
    """Return a problem for each image or region file that does not exist."""
    problems = []
    for row in rows:
        for column, path in (("path", row.path), ("roi", row.roi)):
            if path and path.name != NO_PATH.format(row.line) and not exists(path):
                remedy = f"`{column}` is relative to the table"
                problems.append(row.problem(f"{path} does not exist", remedy, kind=f"missing {column}"))
    return problems


def _roi_problems(rows: Sequence[CohortRow]) -> list[str]:
    """Return a problem if only some slides have regions."""
    slides = [row for row in rows if row.roi or not row.ready_made]
    without = [row.place for row in slides if not row.roi]
    if 0 < len(without) < len(slides):
        return [f"only some slides have regions (not {join_names(without)}); give `roi` for all or for none"]
    return []


def require_new_files(*paths: Path) -> None:
    """Raise `InputError` if any of these files exists."""
    for path in paths:
        if path.exists():
            raise InputError(f"{path}: exists and would be overwritten. Delete it, or choose another -o.")


def write_cohort(path: Path, rows: Sequence[CohortRow]) -> None:
    """Write rows as a CSV table, with paths relative to it, and with only the optional columns that are used."""
    optional = [name for name in OPTIONAL_COLUMNS if any(getattr(row, name) not in (None, "") for row in rows)]
    columns = ("case", "label", "path", *optional)
    extra_columns = list(dict.fromkeys(name for row in rows for name, _ in row.extra_columns))

    def to_cell(value: object) -> object:
        if not isinstance(value, Path):
            return value
        relative = os.path.relpath(value.parent.resolve() / value.name, path.parent.resolve())
        return Path(relative).as_posix()

    table = []
    for row in unify_row_spellings(rows):
        cells = [to_cell(getattr(row, name)) for name in columns]
        extra_cells = dict(row.extra_columns)
        table.append(cells + [extra_cells.get(name) for name in extra_columns])
    write_csv(path, (*columns, *extra_columns), table)
