"""The user's table of slides, validated."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from os.path import exists
from pathlib import Path
from typing import Protocol

from wsi_ipf.digests import folded
from wsi_ipf.errors import InputError
from wsi_ipf.slides.base import MPP_RANGE
from wsi_ipf.slides.formats import IMAGE_SUFFIXES
from wsi_ipf.tables import Record, composed, read_table

OPTIONAL_COLUMNS = ("roi", "mpp", "scene", "site", "fold")
NO_PATH = "(row {})"


@dataclass(frozen=True)
class Row:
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

    @property
    def ready_made(self) -> bool:
        return self.mpp is None and self.path.suffix.lower() in IMAGE_SUFFIXES

    @property
    def place(self) -> str:
        return f"row {self.line}" if self.line else str(self.path)


class Labelled(Protocol):
    @property
    def case(self) -> str: ...
    @property
    def label(self) -> str: ...


def read_cohort(path: Path, labelled: bool = True, check_files: bool = True) -> tuple[list[Row], list[str]]:
    """The table's rows, and every problem that the table alone reveals."""
    required = ("case", "label", "path") if labelled else ("case", "path")
    records = read_table(path, required, ("label", *OPTIONAL_COLUMNS))
    if not records:
        raise InputError(f"{path}: has no rows under its header. Add a row for each slide.")
    problems: list[str] = []
    rows = [_parse(record, path.parent, required, problems) for record in records]
    spelling = usual_spellings(row.label for row in rows)
    rows = [replace(row, label=spelling[row.label]) for row in rows]
    return rows, problems + missing_files(rows if check_files else []) + case_problems(rows) + region_problems(rows)


def _parse(record: Record, folder: Path, required: Sequence[str], problems: list[str]) -> Row:
    cells, place = record.cells, f"row {record.line}"
    problems += [f"{place}: `{name}` is empty; fill it in or delete the row" for name in required if not cells[name]]

    def file(column: str) -> Path | None:
        return locate(folder, cells[column]) if cells[column] else None

    def number(column: str, acceptable: Callable[[float], bool], wanted: str) -> float | None:
        if not cells[column]:
            return None
        try:
            if acceptable(value := float(cells[column].replace(",", "."))):
                return value
        except ValueError:
            pass
        problems.append(f"{place}: `{column}` is {cells[column]!r}; give {wanted}, or leave it empty")
        return None

    low, high = MPP_RANGE
    mpp = number("mpp", lambda value: low <= value <= high, f"microns per pixel, from {low} to {high:g}")
    scene = number("scene", float.is_integer, "a scene number as `wsi-ipf info` lists it")
    case, label, site = (composed(cells[name]) for name in ("case", "label", "site"))
    path = file("path") or folder / NO_PATH.format(record.line)
    return Row(
        path, case, label, file("roi"), mpp, None if scene is None else int(scene), site, cells["fold"], record.line
    )


def locate(folder: Path, text: str) -> Path:
    text = text.replace("\\", "/")
    spellings = [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
    candidates = [folder / (Path.home() / s[2:] if s.startswith("~/") else s) for s in spellings]
    return next(filter(exists, candidates), candidates[0])


def missing_files(rows: Iterable[Row]) -> list[str]:
    return [
        f"{row.place}: {path} does not exist; `{column}` is relative to the table"
        for row in rows
        for column, path in (("path", row.path), ("roi", row.roi))
        if path and path.name != NO_PATH.format(row.line) and not exists(path)
    ]


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Maps `ipf` to `IPF`: each label to the commonest of those that differ from it only in letter case."""
    counts = Counter(labels)
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        usual.setdefault(folded(label), label)
    return {label: usual[folded(label)] for label in counts}


def case_problems(rows: Iterable[Labelled]) -> list[str]:
    spellings = defaultdict(set)
    labels: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        if row.case:
            spellings[folded(row.case)].add(row.case)
            if row.label:
                labels[row.case].setdefault(folded(row.label), row.label)
    return [
        f"case {case} has the labels {' and '.join(found.values())}; a case is a patient, and has one label"
        for case, found in labels.items()
        if len(found) > 1
    ] + [
        f"cases {' and '.join(sorted(found))} differ only in letter case; spell one patient one way, or rename one"
        for found in spellings.values()
        if len(found) > 1
    ]


def region_problems(rows: Sequence[Row]) -> list[str]:
    problems = [
        f"{row.place}: a ready-made patch takes no regions; give it an `mpp`"
        for row in rows
        if row.ready_made and row.roi
    ]
    slides = [row for row in rows if not row.ready_made]
    without = [row.place for row in slides if not row.roi]
    if 0 < len(without) < len(slides):
        problems.append(f"only some slides have regions (not {', '.join(without)}); give `roi` for all or for none")
    return problems
