"""Reading users' CSV and Excel tables as text, and writing CSV files that are safe to open in a spreadsheet."""

import csv
import io
import math
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Self

from wsi_ipf.core.errors import MAX_LISTED_PROBLEMS, InputError, Message, Problem, raise_if_problems
from wsi_ipf.core.files import atomic_write

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods"})
MAX_BYTES = 200 * 2**20
MAX_ROWS = 1_000_000
HEADER_WITHIN = 50  # rows; titles and notes may stand above it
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
    """No row of a table names the columns that are asked for."""


class TableRecord(NamedTuple):
    line: int
    cells: dict[str, str]  # by lower-case column name; other columns, if they are read, by their name as written


class HeaderMismatch(NamedTuple):
    """How near a table came to a set of columns."""

    required: Sequence[str]
    named: set[str]
    malformed: csv.Error | None
    columns: list[str]  # of the row that is most like a header


def read_table(
    path: Path, required: Sequence[str], optional: Collection[str] = (), others: bool = False
) -> list[TableRecord]:
    """The rows under the first line that names all the required columns. Every cell is text.

    With `others`, the columns that are not asked for are read too, and nothing in them is refused.
    """
    return read_table_any_layout(path, [required], optional, others)


def read_table_any_layout(
    path: Path, layouts: Sequence[Sequence[str]], optional: Collection[str] = (), others: bool = False
) -> list[TableRecord]:
    """As `read_table`, under the first of several sets of columns that the table has."""
    if not path.is_file():
        raise InputError(f"{path}: no such table. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: is over the limit of {MAX_BYTES // 2**20} MB for a table.")
    misses = []
    for required in layouts:
        found = _under_header(path, required, optional, others)
        if not isinstance(found, HeaderMismatch):
            return found
        misses.append(found)
    required, named, malformed, columns = max(misses, key=lambda miss: len(miss.named) / len(miss.required))
    if malformed and len(named) in (0, len(required)):
        raise InputError(f"{path}: is not valid CSV ({malformed}). Check its quotation marks and its header row.")
    missing = ", ".join(name for name in required if name not in named)
    raise MissingColumnError(
        f"{path}: has no column named {missing}. {describe_columns(columns)} "
        f"Its header row must name {', '.join(required)}."
    )


def describe_columns(columns: Sequence[str]) -> str:
    shown = ", ".join(f"`{' '.join(name[:60].split())}`" for name in columns[:MAX_LISTED_PROBLEMS])
    return f"Its columns are {shown}." if columns else "It is empty."


def _under_header(
    path: Path, required: Sequence[str], optional: Collection[str], others: bool
) -> list[TableRecord] | HeaderMismatch:
    nearest: set[str] = set()
    columns: list[str] = []
    malformed = None
    spelled = {name.replace("_", gap): name for name in (*required, *optional) for gap in (" ", "-", "")}

    def names_in(row: Sequence[str]) -> list[str]:
        return [spelled.get(cell.lower(), cell.lower()) for cell in row]

    for reading in read_sheets(path) if path.suffix.lower() == ".xlsx" else _separated(path):
        rows = enumerate(([_clean(cell) for cell in row] for row in reading), 1)
        try:
            for _, cells in islice(rows, HEADER_WITHIN):
                row = _headings(cells)
                named, filled = set(required) & set(names_in(row)), [cell for cell in row if cell]
                if (len(named), len(filled)) > (len(nearest), len(columns)):
                    nearest, columns = named, filled
                if named == set(required):
                    below = list(islice(rows, 1))
                    if below and named <= set(names_in(lower := _headings(below[0][1]))):
                        # The required names are merged over two rows, and the upper row only groups the others.
                        row = [name or group for name, group in zip_longest(lower, row, fillvalue="")]
                        below = []
                    header, wanted = names_in(row), [*required, *optional]
                    places = _other_columns(row, header, wanted) if others else {}
                    return _records(path, header, chain(below, rows), wanted, places)
        except csv.Error as error:  # also what quoted cells give under the wrong separator
            malformed = malformed or error
    return HeaderMismatch(required, nearest, malformed, columns)


def _headings(cells: Sequence[str]) -> list[str]:
    """Return the row as a header, in which a cell that is merged across names its first column alone."""
    return ["" if isinstance(cell, SpannedCell) else cell for cell in cells]


def _other_columns(written: Sequence[str], header: Sequence[str], wanted: Collection[str]) -> dict[str, int]:
    """The place of each, by its name as written. Two of one name become `Age (1)` and `Age (2)`."""
    places, counts, met = {}, Counter(header), Counter[str]()
    for place, (text, name) in enumerate(zip(written, header, strict=True)):
        if name and name not in wanted:
            met[name] += 1
            one_line = " ".join(text.split())
            places[one_line if counts[name] == 1 else f"{one_line} ({met[name]})"] = place
    return places


def parse_number_cell(record: TableRecord, column: str) -> float:
    """With a decimal point or comma."""
    try:
        if math.isfinite(value := float(record.cells[column].replace(",", ".").replace("\N{MINUS SIGN}", "-"))):
            return value
    except ValueError:
        pass
    raise ValueError(
        Problem(
            None, f"`{column}` is {record.cells[column]!r}", "give a number", kind=f"invalid {column}", row=record.line
        )
    )


def _separated(path: Path) -> Iterator[Iterable[Sequence[str]]]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f'{path}: is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from error
    for separator in ",;\t|":
        yield csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)


def _clean(cell: str) -> str:
    if isinstance(cell, FormattedNumber):
        return cell
    text = cell.replace("\xa0", " ").replace("\u200b", "").strip()
    return type(cell)(text[1:] if text.startswith("'") and FORMULA.match(text) else text)


def _records(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]], wanted: list[str], others: dict[str, int]
) -> list[TableRecord]:
    problems: list[Message] = [f"two columns are named {name}; remove one" for name in wanted if header.count(name) > 1]
    records, repeated = [], [name.replace(" ", "_") for name in header]
    for line, row in rows:
        if line > MAX_ROWS:
            raise InputError(f"{path}: is over the limit of {MAX_ROWS:,} rows.")
        if not any(row) or [cell.lower().replace(" ", "_") for cell in _headings(row)] == repeated:
            continue
        cells = dict(zip(header, row, strict=False))
        if any(_headings(row[len(header) :])):
            problems.append(
                Problem(
                    None,
                    f"row {line} has more cells than the header",
                    "put quotes round text that holds the separator",
                    kind="extra cells",
                    row=line,
                    inline=True,
                )
            )
        elif any("\n" in cells.get(name, "") or "\0" in cells.get(name, "") for name in wanted):
            problems.append(
                Problem(
                    None,
                    f"row {line} has a line break or control character inside a cell",
                    "check its quotation marks",
                    kind="control character",
                    row=line,
                    inline=True,
                )
            )
        problems += [
            Problem(
                None,
                f"`{name}` is {cells[name]}, which a failed formula leaves",
                "give its value",
                kind=f"failed formula in {name}",
                row=line,
            )
            for name in wanted
            if cells.get(name) in FAILED_FORMULAS
        ]
        other_cells = {name: str(row[place]) if place < len(row) else "" for name, place in others.items()}
        records.append(TableRecord(line, {name: _bare(cells.get(name, "")) for name in wanted} | other_cells))
    raise_if_problems(problems, path)
    return records


def _bare(cell: str) -> str:
    """Return the cell without the unit of its format. The columns that are asked for have units of their own."""
    return cell.number if isinstance(cell, FormattedNumber) else str(cell)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Text that would run as a formula gains a leading apostrophe, which `read_table` takes off again."""
    lines = chain([header], rows)
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows([f"'{x}" if isinstance(x, str) and FORMULA.match(x) else x for x in row] for row in lines)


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
    columns: range  # counted from 0
    last_line: int


def read_sheets(path: Path) -> Iterator[Iterator[list[str]]]:
    """Yield the rows of each sheet."""
    import openpyxl

    try:
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise InputError(f"{path}: is not an Excel workbook. Save it again as .xlsx, without a password.") from error
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs record too few rows
        yield _rows(sheet)


def _rows(sheet: Any) -> Iterator[list[str]]:
    starting, values = _merged_ranges(sheet), dict[MergedRange, str]()
    for line, cells in enumerate(sheet.iter_rows(), 1):
        row = [_as_shown(cell) for cell in cells]
        values = {merged: value for merged, value in values.items() if line <= merged.last_line}
        values |= {merged: row[merged.columns[0]] for merged in starting[line] if merged.columns[0] < len(row)}
        # A title, a section's heading and an empty row under merged cells are no patient's, and stay as they are.
        is_title = sum(map(bool, row)) == 1 and any(
            len(merged.columns) > 1 and values.get(merged) for merged in starting[line]
        )
        if any(row) and not is_title:
            for (columns, _), value in values.items():
                row += [""] * (columns.stop - len(row))
                row[columns.start : columns.stop] = [value, *[SpannedCell(value)] * (len(columns) - 1)]
        yield row


def _merged_ranges(sheet: Any) -> dict[int, list[MergedRange]]:
    """Return them by their first line. openpyxl lists them only if it builds every cell of the workbook in memory."""
    from openpyxl.utils.cell import range_boundaries

    with sheet._get_source() as source:
        references = MERGED_RANGE.findall(source.read())
    starting = defaultdict(list)
    for reference in references:
        left, top, right, bottom = range_boundaries(reference.decode())
        if left and right and top and bottom and left <= right:
            starting[top].append(MergedRange(range(left - 1, right), bottom))
    return starting


def _as_shown(cell: Any) -> str:
    """Return the cell's text. A number keeps all its digits, however few its format shows."""
    value = cell.value
    if not isinstance(value, int | float) or isinstance(value, bool):
        return "" if value is None else str(value)
    number = str(int(value)) if value == int(value) else str(value)
    if cell.number_format == "General":
        return number
    parts = [part for part in FORMAT_PART.finditer(cell.number_format.partition(";")[0]) if part.lastgroup]
    codes = [part["code"] for part in parts]
    texts = [part[part.lastgroup or 0] for part in parts]
    if "%" in codes:  # in quotes, it is a unit and does not scale the number
        return FormattedNumber(f"{100 * value:.12g}%", number)
    if not (places := [place for place, code in enumerate(codes) if code in DIGIT_CODES]):
        return number
    before, between, after = texts[: places[0]], texts[places[0] : places[-1] + 1], texts[places[-1] + 1 :]
    prefix, unit = "".join(before), "".join(after).strip()
    if number.isdigit() and re.fullmatch(r"[0 /-]+", pattern := "".join(between)):
        number = _as_id(number, pattern, prefix)
    return FormattedNumber(f"{number} {unit}", number) if unit[:1].isalpha() or unit[:1] == "%" else number


def _as_id(digits: str, pattern: str, prefix: str) -> str:
    """Return a whole number as the formats 000, "P"000 and 00-000 show it."""
    remaining = list(digits.zfill(pattern.count("0")))
    shown = [remaining.pop() if character == "0" else character for character in reversed(pattern)]
    return "".join([prefix if ID_PREFIX.fullmatch(prefix) else "", *remaining, *reversed(shown)])
