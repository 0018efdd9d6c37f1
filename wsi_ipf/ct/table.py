"""The user's table of scans, validated, and the three grades of interstitial lung abnormality (ILA) that label them."""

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

GROUPING_COLUMNS = ("scanner", "kernel", "fold")  # each of their values gets one spelling

NO_ILA, INDETERMINATE, ILA = range(3)
GRADE_NAMES = ("no ILA", "indeterminate", "ILA")
GRADE_BY_NAME = {canonical_name(name): grade for grade, name in enumerate(GRADE_NAMES)}
GRADE_SYNONYMS = {"none": "noila", "0": "noila", "1": "indeterminate", "2": "ila"}


class MethodColumns(NamedTuple):
    """The columns that a method reads, besides those that every method does.

    Attributes:
        required: The columns that every row must fill.
        optional: The columns that may be absent or empty.
        files: Those of the above that hold paths.
    """

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class ScanRow:
    """One scan of the user's table, or one that was given by its path alone.

    Attributes:
        case: The patient's id.
        files: The paths in the row, by column. `path` is the scan.
        cells: The text of the other columns.
        name: The scan's name in outputs.
        line: The row's number in the table, or 0 without a table.
    """

    case: str
    files: Mapping[str, Path]
    cells: Mapping[str, str] = field(default_factory=dict)
    name: str = ""
    line: int = 0

    @property
    def label(self) -> str:
        """The scan's label in canonical spelling, with a grade's code as its name, or "" if it has none."""
        return _normalise_grade(self.cells.get("label", ""))

    @property
    def fold(self) -> str:
        """The fold that the table gives the scan, or "" if it gives none."""
        return self.cells.get("fold", "")

    @property
    def site(self) -> str:
        """The scan's site, or "" if the method reads none."""
        return self.cells.get("site", "")


def read_scan_table(path: Path, columns: MethodColumns) -> tuple[list[ScanRow], list[Message]]:
    """Return the rows whose scans exist, and every problem that the table alone reveals."""
    required_columns = ("case", "path", *columns.required)
    file_columns = ("path", "mask", *columns.files)
    records = read_table(path, required_columns, ("mask", "scanner", "fold", *columns.optional))
    if not records:
        raise InputError(f"{path}: has no rows under its header. Add a row for each scan.")
    spellings = {
        column: preferred_spellings(normalise_unicode(record.cells[column]) for record in records)
        for column in GROUPING_COLUMNS
        if column in records[0].cells
    }
    rows = []
    problems: list[Message] = []
    for line, cells in records:
        files = {column: resolve_user_path(path.parent, cells[column]) for column in file_columns if cells[column]}
        texts = {
            column: normalise_unicode(text) for column, text in cells.items() if column not in ("case", *file_columns)
        }
        texts |= {column: preferred[texts[column]] for column, preferred in spellings.items()}
        problems += _find_empty_cells(cells, required_columns, line)
        problems += _find_missing_files(files, line)
        if cells["path"] and exists(files["path"]):
            case = redact_uids(normalise_unicode(cells["case"]))
            rows.append(ScanRow(case, files, texts, line=line))
    problems += _find_repeated_scans(rows)
    problems += case_problems(rows)
    problems += _find_shared_annotations(rows, columns.files)
    return assign_scan_names(rows), problems


def _find_empty_cells(cells: Mapping[str, str], required_columns: Sequence[str], line: int) -> list[Problem]:
    return [
        Problem(None, f"`{column}` is empty", "fill it in or delete the row", row=line)
        for column in required_columns
        if not cells[column]
    ]


def _find_missing_files(files: Mapping[str, Path], line: int) -> list[Problem]:
    problems = []
    for column, file in files.items():
        if not exists(file):
            remedy = f"`{column}` is relative to the table"
            problems.append(Problem(None, f"{file} does not exist", remedy, kind=f"missing {column}", row=line))
    return problems


def _find_repeated_scans(rows: Sequence[ScanRow]) -> list[Problem]:
    counts = Counter(row.files["path"].resolve() for row in rows)
    return [
        Problem(scan, f"{scan} is listed {count} times", "keep one row", kind="scan listed twice", inline=True)
        for scan, count in counts.items()
        if count > 1
    ]


def _find_shared_annotations(rows: Sequence[ScanRow], annotation_columns: Sequence[str]) -> list[Problem]:
    """Return a problem for each annotation file that several scans of one case name.

    Scans with different kernels may share one, as reconstructions of one acquisition have the same coordinates. So may
    any scans share LUNA16's table, which goes by series.
    """
    counts: Counter[tuple[str, str | None, Path]] = Counter()
    for row in rows:
        for column in annotation_columns:
            if column in row.files:
                counts[row.case, row.cells.get("kernel"), row.files[column]] += 1
    problems = []
    for (case, _, path), count in counts.items():
        if count > 1 and exists(path) and not is_keyed_by_series(path):
            cause = f"{count} scans of case {case} share {path}, whose positions fit only one"
            problems.append(Problem(path, cause, "give each a file of its own", kind="shared annotations", inline=True))
    return problems


def read_unlabelled_rows(scans: Path | str | Iterable[Path | str], mask: Path | str | None) -> list[ScanRow]:
    """Return a row for each of some files and DICOM folders, or those of one table with the columns case and path."""
    paths = [Path(scans)] if isinstance(scans, Path | str) else list(map(Path, scans))
    if len(paths) != 1 or paths[0].suffix.lower() not in TABLE_SUFFIXES:
        return rows_from_paths(paths, Path(mask) if mask else None)
    table = paths[0]
    rows, problems = read_scan_table(table, MethodColumns(optional=("kernel",)))
    if mask:
        problems.append("--mask cannot apply to a table; use its `mask` column")
    raise_if_problems(problems, table)
    return rows


def rows_from_paths(scans: Iterable[Path], mask: Path | None = None) -> list[ScanRow]:
    """Return rows for scans that are given without a table. Each scan is its own case, and has the same name."""
    mask_file = {"mask": mask} if mask else {}
    rows = assign_scan_names([ScanRow("", {"path": scan, **mask_file}) for scan in dict.fromkeys(scans)])
    if mask and len(rows) > 1:
        raise InputError("--mask belongs to one scan. For several, give a table with the columns case, path and mask.")
    return [replace(row, case=row.name) for row in rows]


def assign_scan_names(rows: Sequence[ScanRow]) -> list[ScanRow]:
    """Return the rows, each named by its scan's stem. Where stems clash, the nearest folders that differ go first."""
    paths_by_stem = defaultdict(list)
    for path in dict.fromkeys(row.files["path"] for row in rows):
        paths_by_stem[fold_case(scan_stem(path))].append(path)

    names: dict[Path, str] = {}
    for paths in paths_by_stem.values():
        folders = [path.resolve().parent.parts for path in paths]
        depth = _count_distinguishing_parts(folders)
        for path, parts in zip(paths, folders, strict=True):
            prefix = parts[max(1, len(parts) - depth) :]  # never the root
            names[path] = "-".join([*prefix, scan_stem(path)])

    counts = Counter(map(fold_case, names.values()))
    for path, name in names.items():
        if counts[fold_case(name)] > 1:  # what still clashes differs in its suffix alone
            names[path] = name + path.name.removeprefix(scan_stem(path))
    return [replace(row, name=redact_uids(names[row.files["path"]])) for row in rows]


def _count_distinguishing_parts(folders: Sequence[tuple[str, ...]]) -> int:
    """Return the fewest trailing parts that tell the distinct folders apart, or 0 if only their roots do."""
    distinct = set(folders)
    for depth in range(max(map(len, folders))):
        endings = {parts[len(parts) - depth :] for parts in distinct}
        if len(endings) == len(distinct):
            return depth
    return 0


def parse_grade(text: str) -> int:
    """Return `NO_ILA`, `INDETERMINATE` or `ILA` for a grade's name or code, and raise InputError for other text."""
    name = _normalise_grade(text)
    if name not in GRADE_BY_NAME:
        remedy = "write no ILA, indeterminate or ILA (or 0, 1 or 2)"
        raise InputError(Problem(None, f"{text!r} is not a grade", remedy, kind="invalid grade"))
    return GRADE_BY_NAME[name]


def _normalise_grade(text: str) -> str:
    name = canonical_name(text)
    return GRADE_SYNONYMS.get(name, name)
