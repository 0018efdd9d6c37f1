"""Reading users' CSV and Excel tables as text, and writing CSV files that are safe to open in a spreadsheet."""

import csv
import io
import math
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Self

from wsi_ipf.core.errors import MAX_LISTED_PROBLEMS, InputError, Message, Problem, raise_if_problems
from wsi_ipf.core.files import atomic_write

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods"})
MAX_BYTES = 200 * 2**20
MAX_ROWS = 1_000_000
MAX_HEADER_ROW = 50  # titles and notes may stand above the header
# What a spreadsheet would run as a formula. A lone sign and a plain number are harmless.
FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]*$))")
FAILED_FORMULAS = frozenset({"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"})
# How registries, programs and people say in words that there is no value, such as TCGA's `[Not Available]`.
NO_VALUE_PATTERN = re.compile(
    r"[\[(<{*_ ]*(nan|nat|null|missing|unk(nown)?|undetermined|unavailable|unspecified|pending|tbd|discrepancy"
    r"|no[ _-]?(data|value|info(rmation)?|result)|n/a|k\. ?a\.?|unbekannt|inconnue?|desconocid[oa]|不明"
    r"|not[ _-]?(done|known|available|applicable|recorded|measured|performed|tested|evaluated|assessed|reported"
    r"|stated|specified|given|collected|obtained|documented|determined))[\])>}*_. ]*",
    re.IGNORECASE,
)

MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
# The parts of a number format: quoted or escaped text, what shows nothing (colours, padding), or one character.
FORMAT_PART = re.compile(r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[[^]]*]|[_*].|(?P<code>General|.)')
ID_PREFIX = re.compile(r"[^\W_]+[-_/]?")
DIGIT_CODES = ("0", "#", "?", "General")


class MissingColumnError(InputError):
    """The error for a table in which no row names all the required columns."""


class TableRecord(NamedTuple):
    """One row of a user's table, as text."""

    line: int  # counted from 1, as a spreadsheet shows it
    cells: dict[str, str]  # by lower-case column name; other columns, if they are read, by their name as written


class HeaderMismatch(NamedTuple):
    """The closest that a table came to having a set of columns."""

    required: Sequence[str]
    matched: set[str]  # the required columns that the table has
    csv_error: csv.Error | None
    columns: list[str]  # of the row that is most like a header


class SpannedCell(str):
    """A cell that shows the value of the one to its left, with which it is merged."""


class FormattedNumber(str):
    """A number as its format shows it, with a percent sign or a unit."""

    number: str  # as the cell holds it

    def __new__(cls, shown: str, number: str = "") -> Self:
        cell = super().__new__(cls, shown)
        cell.number = number
        return cell


class MergedRange(NamedTuple):
    """A block of merged cells in a sheet, without its first line."""

    columns: range  # counted from 0
    last_line: int


def read_table(
    path: Path, required: Sequence[str], optional: Collection[str] = (), others: bool = False
) -> list[TableRecord]:
    """Read the rows under the first line that names all the required columns. Every cell is text.

    Args:
        path: An .xlsx workbook, or UTF-8 text that is separated by commas, semicolons, tabs or bars.
        required: Lower-case column names. The table may use any letter case, and a space, hyphen or nothing for `_`.
        optional: Further columns, whose cells are empty if the table lacks them.
        others: Whether to read all other columns too. Nothing in those is refused.

    Raises:
        MissingColumnError: If a required column is missing.
        InputError: If the file cannot be read, or a row is malformed.
    """
    return read_table_any_layout(path, [required], optional, others)


def read_table_any_layout(
    path: Path, layouts: Sequence[Sequence[str]], optional: Collection[str] = (), others: bool = False
) -> list[TableRecord]:
    """Read a table under the first of several sets of required columns that it has.

    Args:
        path: The table, as for `read_table`.
        layouts: The sets of required columns, in order of preference.
        optional: Further columns, whose cells are empty if the table lacks them.
        others: Whether to read all other columns too.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such table. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: is over the limit of {MAX_BYTES // 2**20} MB for a table.")
    mismatches = []
    for required in layouts:
        result = _read_layout(path, required, optional, others)
        if not isinstance(result, HeaderMismatch):
            return result
        mismatches.append(result)
    raise _mismatch_error(path, mismatches)


def describe_columns(columns: Sequence[str]) -> str:
    """Return a sentence that lists a table's columns, for an error message."""
    shown = ", ".join(f"`{' '.join(name[:60].split())}`" for name in columns[:MAX_LISTED_PROBLEMS])
    return f"Its columns are {shown}." if columns else "It is empty."


def parse_number_cell(record: TableRecord, column: str) -> float:
    """Return the finite number in a cell, with a decimal point or comma. Raise `ValueError(Problem)` otherwise."""
    text = record.cells[column]
    with suppress(ValueError):
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        if math.isfinite(value):
            return value
    problem = Problem(None, f"`{column}` is {text!r}", "give a number", kind=f"invalid {column}", row=record.line)
    raise ValueError(problem)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file atomically.

    Text that a spreadsheet would run as a formula gains a leading apostrophe, which `read_table` takes off again.
    """
    lines = chain([header], rows)
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows(map(_escape_formula, row) for row in lines)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def _mismatch_error(path: Path, mismatches: Sequence[HeaderMismatch]) -> InputError:
    """Return the error for the layout that the table came closest to."""
    closest = max(mismatches, key=lambda mismatch: len(mismatch.matched) / len(mismatch.required))
    required, matched, csv_error, columns = closest
    if csv_error and len(matched) in (0, len(required)):
        return InputError(f"{path}: is not valid CSV ({csv_error}). Check its quotation marks and its header row.")
    missing = ", ".join(name for name in required if name not in matched)
    return MissingColumnError(
        f"{path}: has no column named {missing}. {describe_columns(columns)} "
        f"Its header row must name {', '.join(required)}."
    )


def _read_layout(
    path: Path, required: Sequence[str], optional: Collection[str], others: bool
) -> list[TableRecord] | HeaderMismatch:
    """Read the first sheet, or with the first separator, that gives a header with all the required columns."""
    wanted = [*required, *optional]
    aliases = {name.replace("_", gap): name for name in wanted for gap in (" ", "-", "")}
    best_matched: set[str] = set()
    best_columns: list[str] = []
    csv_error = None

    def column_names(row: Sequence[str]) -> list[str]:
        return [aliases.get(cell.lower(), cell.lower()) for cell in row]

    readings = _read_sheets(path) if path.suffix.lower() == ".xlsx" else _read_with_each_separator(path)
    for reading in readings:
        rows = enumerate(([_clean_cell(cell) for cell in row] for row in reading), 1)
        try:
            for _, cells in islice(rows, MAX_HEADER_ROW):
                headings = _as_header(cells)
                matched = set(required) & set(column_names(headings))
                columns = [heading for heading in headings if heading]
                if (len(matched), len(columns)) > (len(best_matched), len(best_columns)):
                    best_matched = matched
                    best_columns = columns
                if matched != set(required):
                    continue

                peeked = list(islice(rows, 1))
                lower_headings = _as_header(peeked[0][1]) if peeked else []
                if peeked and matched <= set(column_names(lower_headings)):
                    # The required names are merged over two rows, and the upper row only groups the others.
                    headings = [name or group for name, group in zip_longest(lower_headings, headings, fillvalue="")]
                    peeked = []
                header = column_names(headings)
                other_columns = _find_other_columns(headings, header, wanted) if others else {}
                return _read_records(path, header, chain(peeked, rows), wanted, other_columns)
        except csv.Error as error:  # also what quoted cells give under the wrong separator
            csv_error = csv_error or error
    return HeaderMismatch(required, best_matched, csv_error, best_columns)


def _as_header(cells: Sequence[str]) -> list[str]:
    """Return the row as a header, in which a cell that is merged across names its first column alone."""
    return ["" if isinstance(cell, SpannedCell) else cell for cell in cells]


def _find_other_columns(headings: Sequence[str], header: Sequence[str], wanted: Collection[str]) -> dict[str, int]:
    """Return the index of each column that was not asked for, by its heading. Twins become `Age (1)` and `Age (2)`."""
    indices = {}
    totals = Counter(header)
    seen = Counter[str]()
    for index, (heading, name) in enumerate(zip(headings, header, strict=True)):
        if name and name not in wanted:
            seen[name] += 1
            one_line = " ".join(heading.split())
            unique_name = one_line if totals[name] == 1 else f"{one_line} ({seen[name]})"
            indices[unique_name] = index
    return indices


def _read_with_each_separator(path: Path) -> Iterator[Iterable[Sequence[str]]]:
    """Yield the rows of a text table once for each separator that it may have."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f'{path}: is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from error
    for separator in ",;\t|":
        yield csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)


def _clean_cell(cell: str) -> str:
    """Return a cell without invisible spaces, or the apostrophe that `write_csv` puts before a formula."""
    if isinstance(cell, FormattedNumber):
        return cell
    text = cell.replace("\xa0", " ").replace("\u200b", "").strip()
    if text.startswith("'") and FORMULA.match(text):
        text = text[1:]
    return type(cell)(text)  # a SpannedCell stays one


def _read_records(
    path: Path,
    header: list[str],
    rows: Iterator[tuple[int, list[str]]],
    wanted: list[str],
    other_columns: dict[str, int],
) -> list[TableRecord]:
    """Return a record for each row that is neither empty nor the header again, or raise all the rows' problems."""
    problems: list[Message] = [f"two columns are named {name}; remove one" for name in wanted if header.count(name) > 1]
    repeated_header = [name.replace(" ", "_") for name in header]
    records = []
    for line, row in rows:
        if line > MAX_ROWS:
            raise InputError(f"{path}: is over the limit of {MAX_ROWS:,} rows.")
        if not any(row) or [cell.lower().replace(" ", "_") for cell in _as_header(row)] == repeated_header:
            continue
        cells = dict(zip(header, row, strict=False))
        problems += _find_row_problems(line, cells, row[len(header) :], wanted)
        wanted_cells = {name: _strip_unit(cells.get(name, "")) for name in wanted}
        other_cells = {name: str(row[index]) if index < len(row) else "" for name, index in other_columns.items()}
        records.append(TableRecord(line, wanted_cells | other_cells))
    raise_if_problems(problems, path)
    return records


def _find_row_problems(
    line: int, cells: dict[str, str], extra_cells: Sequence[str], wanted: Sequence[str]
) -> Iterator[Problem]:
    """Yield what is wrong with one row. `extra_cells` are those beyond the header's last column."""
    if any(_as_header(extra_cells)):
        cause = f"row {line} has more cells than the header"
        remedy = "put quotes round text that holds the separator"
        yield Problem(None, cause, remedy, kind="extra cells", row=line, inline=True)
    elif any("\n" in cells.get(name, "") or "\0" in cells.get(name, "") for name in wanted):
        cause = f"row {line} has a line break or control character inside a cell"
        yield Problem(None, cause, "check its quotation marks", kind="control character", row=line, inline=True)
    for name in wanted:
        if cells.get(name) in FAILED_FORMULAS:
            cause = f"`{name}` is {cells[name]}, which a failed formula leaves"
            yield Problem(None, cause, "give its value", kind=f"failed formula in {name}", row=line)


def _strip_unit(cell: str) -> str:
    """Return the cell without the unit of its format. The columns that are asked for have units of their own."""
    return cell.number if isinstance(cell, FormattedNumber) else str(cell)


def _read_sheets(path: Path) -> Iterator[Iterator[list[str]]]:
    """Yield the rows of each sheet of a workbook, as text that reads as the sheet shows it."""
    import openpyxl

    try:
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise InputError(f"{path}: is not an Excel workbook. Save it again as .xlsx, without a password.") from error
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs record too few rows
        yield _read_sheet_rows(sheet)


def _read_sheet_rows(sheet: Any) -> Iterator[list[str]]:
    """Yield a sheet's rows, with each merged cell's value in all the cells that it covers."""
    ranges_by_line = _find_merged_ranges(sheet)
    values: dict[MergedRange, str] = {}  # of the ranges that cover the current line
    for line, cells in enumerate(sheet.iter_rows(), 1):
        row = [_format_cell(cell) for cell in cells]
        values = {merged: value for merged, value in values.items() if line <= merged.last_line}
        values |= {merged: row[merged.columns[0]] for merged in ranges_by_line[line] if merged.columns[0] < len(row)}
        # A title, a section's heading and an empty row under merged cells are no patient's, and stay as they are.
        starts_wide_cell = any(len(merged.columns) > 1 and values.get(merged) for merged in ranges_by_line[line])
        is_title = starts_wide_cell and sum(map(bool, row)) == 1
        if any(row) and not is_title:
            for (columns, _), value in values.items():
                row += [""] * (columns.stop - len(row))
                row[columns.start : columns.stop] = [value, *[SpannedCell(value)] * (len(columns) - 1)]
        yield row


def _find_merged_ranges(sheet: Any) -> dict[int, list[MergedRange]]:
    """Return a sheet's merged ranges by their first line.

    They are read from the XML, as openpyxl lists them only if it builds every cell of the workbook in memory.
    """
    from openpyxl.utils.cell import range_boundaries

    with sheet._get_source() as source:
        references = MERGED_RANGE.findall(source.read())
    ranges_by_line = defaultdict(list)
    for reference in references:
        left, top, right, bottom = range_boundaries(reference.decode())
        if left and right and top and bottom and left <= right:
            ranges_by_line[top].append(MergedRange(range(left - 1, right), bottom))
    return ranges_by_line


def _format_cell(cell: Any) -> str:
    """Return the cell's text. A number keeps all its digits, however few its format shows."""
    value = cell.value
    if not isinstance(value, int | float) or isinstance(value, bool):
        return "" if value is None else str(value)
    number = str(int(value)) if value == int(value) else str(value)
    if cell.number_format == "General":
        return number
    positive_format = cell.number_format.partition(";")[0]
    parts = [part for part in FORMAT_PART.finditer(positive_format) if part.lastgroup]
    codes = [part["code"] for part in parts]
    texts = [part[part.lastgroup or 0] for part in parts]
    if "%" in codes:  # in quotes, it is a unit and does not scale the number
        return FormattedNumber(f"{100 * value:.12g}%", number)
    digit_indices = [index for index, code in enumerate(codes) if code in DIGIT_CODES]
    if not digit_indices:
        return number
    start, stop = digit_indices[0], digit_indices[-1] + 1
    prefix = "".join(texts[:start])
    pattern = "".join(texts[start:stop])
    unit = "".join(texts[stop:]).strip()
    if number.isdigit() and re.fullmatch(r"[0 /-]+", pattern):
        number = _format_id(number, pattern, prefix)
    if unit[:1].isalpha() or unit[:1] == "%":
        return FormattedNumber(f"{number} {unit}", number)
    return number


def _format_id(digits: str, pattern: str, prefix: str) -> str:
    """Return a whole number as the formats 000, "P"000 and 00-000 show it."""
    remaining = list(digits.zfill(pattern.count("0")))
    shown = [remaining.pop() if character == "0" else character for character in reversed(pattern)]
    return "".join([prefix if ID_PREFIX.fullmatch(prefix) else "", *remaining, *reversed(shown)])
