"""The user's table of slides, validated."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import exists
from pathlib import Path

from wsi_ipf.core.errors import InputError, Message, Problem, Text
from wsi_ipf.core.files import resolve_user_path
from wsi_ipf.core.listing import join_names
from wsi_ipf.core.names import normalise_unicode, preferred_spellings
from wsi_ipf.core.tables import NO_VALUE_PATTERN, TableRecord, read_table, write_csv
from wsi_ipf.experiment.cases import HasCaseAndLabel, case_problems
from wsi_ipf.pathology.slides.base import MPP_RANGE
from wsi_ipf.pathology.slides.formats import IMAGE_SUFFIXES, is_tiff_patch_set

OPTIONAL_COLUMNS = ("roi", "mpp", "scene", "site", "fold", "findings")
COHORT_COLUMNS = ("case", "label", "path", *OPTIONAL_COLUMNS)
VALUE_SEPARATOR = " | "  # between the values of a cell on which a patient's rows disagree
NO_PATH = "(row {})"
NO_CASE = "(no case)"  # begins the case of labelled images whose patients are unknown

ImageKey = tuple[str, int | None]  # an image's file, resolved, and its scene


@dataclass(frozen=True)
class CohortRow:
    """One slide, or one ready-made patch. Without a case, it becomes a case of its own."""

    path: Path
    case: str = ""
    label: str = ""
    roi: Path | None = None
    mpp: float | None = None
    scene: int | None = None
    site: str = ""
    fold: str = ""
    line: int | None = None
    table: Path | None = None  # that lists it, resolved
    findings: Path | None = None  # a region file whose classes are findings
    extra_columns: tuple[tuple[str, str], ...] = ()  # the name and cell of each other column, such as age
    tiff_patch: bool = False  # see `flag_tiff_patches`

    @cached_property
    def image(self) -> ImageKey:
        return str(self.path.resolve()), self.scene

    @property
    def ready_made(self) -> bool:
        return self.mpp is None and (self.tiff_patch or self.path.suffix.lower() in IMAGE_SUFFIXES)

    @property
    def place(self) -> str:
        return f"row {self.line}" if self.line else str(self.path)

    def problem(self, cause: Text, remedy: Text = "", kind: str = "") -> Problem:
        """Return a problem that is placed in this row, or at its image if no table lists it."""
        return Problem(None if self.line else self.path, cause, remedy, kind=kind, row=self.line)


def read_cohort(path: Path, labelled: bool = True, check_files: bool = True) -> tuple[list[CohortRow], list[Message]]:
    """The table's rows, and every problem that the table alone reveals."""
    required = ("case", "label", "path") if labelled else ("case", "path")
    records = read_table(path, required, ("label", *OPTIONAL_COLUMNS), others=True)
    if not records:
        raise InputError(f"{path}: has no rows under its header. Add a row for each slide.")
    problems: list[Message] = []
    resolved = path.resolve()
    rows = unify_row_spellings([replace(_parse(r, path.parent, required, problems), table=resolved) for r in records])
    rows = flag_tiff_patches(rows)
    return rows, problems + missing_file_problems(rows if check_files else []) + case_problems(rows) + _roi_problems(
        rows
    )


def unify_row_spellings(rows: Sequence[CohortRow]) -> list[CohortRow]:
    """With one spelling for each label, site and fold."""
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
    """For what is to be scored by case."""
    if labels := sorted({image.label for image in images if image.case.startswith(NO_CASE)}):
        return [
            f"the images labelled {', '.join(labels)} name no patient, and scores are by patient; "
            "list them in a cohort table with a `case` for each"
        ]
    return []


def _parse(record: TableRecord, folder: Path, required: Sequence[str], problems: list[Message]) -> CohortRow:
    cells = record.cells
    problems += [
        Problem(None, f"`{name}` is empty", "fill it in or delete the row", row=record.line)
        for name in required
        if not cells[name]
    ]

    if NO_VALUE_PATTERN.fullmatch(cells["case"]):  # the rows of all such patients would become one case
        problems.append(
            Problem(
                None, f"`case` is {cells['case']!r}", "give the patient's id", kind="no patient id", row=record.line
            )
        )

    def file(column: str) -> Path | None:
        return resolve_user_path(folder, cells[column]) if cells[column] else None

    def number(column: str, acceptable: Callable[[float], bool], wanted: str) -> float | None:
        if not cells[column]:
            return None
        try:
            if acceptable(value := float(cells[column].replace(",", "."))):
                return value
        except ValueError:
            pass
        problems.append(
            Problem(
                None,
                f"`{column}` is {cells[column]!r}",
                f"give {wanted}, or leave it empty",
                kind=f"invalid {column}",
                row=record.line,
            )
        )
        return None

    low, high = MPP_RANGE
    mpp = number("mpp", lambda value: low <= value <= high, f"microns per pixel, from {low} to {high:g}")
    scene = number("scene", float.is_integer, "a scene number as `wsi-ipf info` lists it")
    case, label, site = (normalise_unicode(cells[name]) for name in ("case", "label", "site"))
    path = file("path") or folder / NO_PATH.format(record.line)
    return CohortRow(
        path,
        case,
        label,
        roi=file("roi"),
        mpp=mpp,
        scene=None if scene is None else int(scene),
        site=site,
        fold=cells["fold"],
        line=record.line,
        findings=file("findings"),
        extra_columns=tuple((name, cell) for name, cell in cells.items() if name not in COHORT_COLUMNS),
    )


def missing_file_problems(rows: Iterable[CohortRow]) -> list[Problem]:
    return [
        row.problem(f"{path} does not exist", f"`{column}` is relative to the table", kind=f"missing {column}")
        for row in rows
        for column, path in (("path", row.path), ("roi", row.roi))
        if path and path.name != NO_PATH.format(row.line) and not exists(path)
    ]


def _roi_problems(rows: Sequence[CohortRow]) -> list[str]:
    slides = [row for row in rows if row.roi or not row.ready_made]
    without = [row.place for row in slides if not row.roi]
    if 0 < len(without) < len(slides):
        return [f"only some slides have regions (not {join_names(without)}); give `roi` for all or for none"]
    return []


def require_new_files(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise InputError(f"{path}: exists and would be overwritten. Delete it, or choose another -o.")


def write_cohort(path: Path, rows: Sequence[CohortRow]) -> None:
    optional = [name for name in OPTIONAL_COLUMNS if any(getattr(row, name) not in (None, "") for row in rows)]
    others = list(dict.fromkeys(name for row in rows for name, _ in row.extra_columns))

    def cell(value: object) -> object:
        if not isinstance(value, Path):
            return value
        return Path(os.path.relpath(value.parent.resolve() / value.name, path.parent.resolve())).as_posix()

    own = ("case", "label", "path", *optional)
    table = (
        [*(cell(getattr(row, name)) for name in own), *map(dict(row.extra_columns).get, others)]
        for row in unify_row_spellings(rows)
    )
    write_csv(path, (*own, *others), table)
