"""Reading and validating the user's table of scans, and the ILA grades that label them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os.path import exists
from pathlib import Path
from typing import NamedTuple

from wsi_ipf.core.errors import InputError, Message, Problem, raise_if_problems
from wsi_ipf.core.files import resolve_user_path
from wsi_ipf.core.names import canonical_name, fold_case, normalise_unicode, preferred_spellings
from wsi_ipf.core.tables import TABLE_SUFFIXES, read_table
from wsi_ipf.ct.annotations import is_keyed_by_series
from wsi_ipf.ct.scans.reader import redact_uids, scan_stem
from wsi_ipf.experiment.cases import case_problems

GRADE_CODES = {"none": "noila", "0": "noila", "1": "indeterminate", "2": "ila"}
GROUPING_COLUMNS = ("scanner", "kernel", "fold")

GRADE_NAMES = ("no ILA", "indeterminate", "ILA")
NO_ILA, INDETERMINATE, ILA = range(3)
GRADE_BY_NAME = {canonical_name(name): grade for grade, name in enumerate(GRADE_NAMES)}


class MethodColumns(NamedTuple):
    """A method's own, besides those that every method reads."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # those of them that hold paths


@dataclass(frozen=True)
class ScanRow:
    case: str
    files: Mapping[str, Path]  # by column; `path` is the scan
    cells: Mapping[str, str] = field(default_factory=dict)
    name: str = ""  # as outputs show the scan
    line: int = 0

    @property
    def label(self) -> str:
        label = canonical_name(self.cells.get("label", ""))
        return GRADE_CODES.get(label, label)

    @property
    def fold(self) -> str:
        """The fold that the table gives the scan, or "" if it gives none."""
        return self.cells.get("fold", "")

    @property
    def site(self) -> str:
        """The scan's site, or "" if the method reads none."""
        return self.cells.get("site", "")


def read_scan_table(path: Path, columns: MethodColumns) -> tuple[list[ScanRow], list[Message]]:
    """The rows, and every problem that the table alone reveals."""
    required, paths = ("case", "path", *columns.required), ("path", "mask", *columns.files)
    records = read_table(path, required, ("mask", "scanner", "fold", *columns.optional))
    if not records:
        raise InputError(f"{path}: has no rows under its header. Add a row for each scan.")
    rows = []
    problems: list[Message] = []
    spellings = {
        name: preferred_spellings(normalise_unicode(record.cells[name]) for record in records)
        for name in GROUPING_COLUMNS
        if name in records[0].cells
    }
    for line, cells in records:
        files = {name: resolve_user_path(path.parent, cells[name]) for name in paths if cells[name]}
        texts = {name: normalise_unicode(text) for name, text in cells.items() if name not in ("case", *paths)}
        texts |= {name: usual[texts[name]] for name, usual in spellings.items()}
        problems += [
            Problem(None, f"`{name}` is empty", "fill it in or delete the row", row=line)
            for name in required
            if not cells[name]
        ]
        problems += [
            Problem(
                None, f"{file} does not exist", f"`{name}` is relative to the table", kind=f"missing {name}", row=line
            )
            for name, file in files.items()
            if not exists(file)
        ]
        if cells["path"] and exists(files["path"]):
            rows.append(ScanRow(redact_uids(normalise_unicode(cells["case"])), files, texts, line=line))
    listed = Counter(row.files["path"].resolve() for row in rows)
    problems += [
        Problem(scan, f"{scan} is listed {count} times", "keep one row", kind="scan listed twice", inline=True)
        for scan, count in listed.items()
        if count > 1
    ]
    return assign_scan_names(rows), problems + case_problems(rows) + _shared_annotations(rows, columns.files)


def rows_from_paths(scans: Iterable[Path], mask: Path | None = None) -> list[ScanRow]:
    """Scans given without a table: each is its own case."""
    rows = assign_scan_names(
        [ScanRow("", {"path": scan} | ({"mask": mask} if mask else {})) for scan in dict.fromkeys(scans)]
    )
    if mask and len(rows) > 1:
        raise InputError("--mask belongs to one scan. For several, give a table with the columns case, path and mask.")
    return [replace(row, case=row.name) for row in rows]


def read_unlabelled_rows(scans: Path | str | Iterable[Path | str], mask: Path | str | None) -> list[ScanRow]:
    """From files and DICOM folders, or from one table with the columns case and path."""
    paths = [Path(scans)] if isinstance(scans, Path | str) else list(map(Path, scans))
    if len(paths) != 1 or paths[0].suffix.lower() not in TABLE_SUFFIXES:
        return rows_from_paths(paths, Path(mask) if mask else None)
    rows, problems = read_scan_table(paths[0], MethodColumns(optional=("kernel",)))
    if mask:
        problems.append("--mask cannot apply to a table; use its `mask` column")
    raise_if_problems(problems, paths[0])
    return rows


def assign_scan_names(rows: Sequence[ScanRow]) -> list[ScanRow]:
    """By the file's stem. Where stems clash, the nearest folders that differ go in front."""
    alike = defaultdict(list)
    names: dict[Path, str] = {}
    for path in dict.fromkeys(row.files["path"] for row in rows):
        alike[fold_case(scan_stem(path))].append(path)
    for paths in alike.values():
        folders = [path.resolve().parent.parts for path in paths]
        depth = next(
            (n for n in range(max(map(len, folders))) if len({f[len(f) - n :] for f in folders}) == len(set(folders))),
            0,
        )
        names |= {
            path: "-".join([*own[max(1, len(own) - depth) :], scan_stem(path)])
            for path, own in zip(paths, folders, strict=True)
        }
    counts = Counter(map(fold_case, names.values()))
    for path, name in names.items():
        if counts[fold_case(name)] > 1:  # what still clashes differs in its suffix alone
            names[path] = name + path.name.removeprefix(scan_stem(path))
    return [replace(row, name=redact_uids(names[row.files["path"]])) for row in rows]


def _shared_annotations(rows: Sequence[ScanRow], columns: Sequence[str]) -> list[Problem]:
    """Two reconstructions of one scan have the same coordinates, and LUNA16's table goes by series."""
    uses = Counter(
        (row.case, row.cells.get("kernel"), row.files[name]) for row in rows for name in columns if name in row.files
    )
    return [
        Problem(
            path,
            f"{count} scans of case {case} share {path}, whose positions fit only one",
            "give each a file of its own",
            kind="shared annotations",
            inline=True,
        )
        for (case, _, path), count in uses.items()
        if count > 1 and exists(path) and not is_keyed_by_series(path)
    ]


def parse_grade(text: str) -> int:
    if (name := GRADE_CODES.get(canonical_name(text), canonical_name(text))) not in GRADE_BY_NAME:
        raise InputError(
            Problem(
                None,
                f"{text!r} is not a grade",
                "write no ILA, indeterminate or ILA (or 0, 1 or 2)",
                kind="invalid grade",
            )
        )
    return GRADE_BY_NAME[name]
