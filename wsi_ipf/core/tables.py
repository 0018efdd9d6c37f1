"""Tables as people save them, and CSV files that are safe to open in a spreadsheet."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from wsi_ipf.core.errors import MAX_LISTED, InputError, refuse
from wsi_ipf.core.files import replacing
from wsi_ipf.core.workbooks import Formatted, Spanned, sheets_of

TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods"})
MAX_BYTES = 200 * 2**20
MAX_ROWS = 1_000_000
HEADER_WITHIN = 50  # rows; titles and notes may stand above it
# What a spreadsheet would run as a formula. A lone sign and a plain number are harmless.
FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]*$))")
FAILED_FORMULAS = frozenset({"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"})
# How registries, programs and people say in words that there is no value, such as TCGA's `[Not Available]`.
NO_VALUE = re.compile(
    r"[\[(<{*_ ]*(nan|nat|null|missing|unk(nown)?|undetermined|unavailable|unspecified|pending|tbd|discrepancy"
    r"|no[ _-]?(data|value|info(rmation)?|result)|n/a|k\. ?a\.?|unbekannt|inconnue?|desconocid[oa]|不明"
    r"|not[ _-]?(done|known|available|applicable|recorded|measured|performed|tested|evaluated|assessed|reported"
    r"|stated|specified|given|collected|obtained|documented|determined))[\])>}*_. ]*",
    re.IGNORECASE,
)


class ColumnError(InputError):
    """No row of a table names the columns that are asked for."""


class Record(NamedTuple):
    line: int
    cells: dict[str, str]  # by lower-case column name; other columns, if they are read, by their name as written


class Miss(NamedTuple):
    """How near a table came to a set of columns."""

    required: Sequence[str]
    named: set[str]
    malformed: csv.Error | None
    columns: list[str]  # of the row that is most like a header


def read_table(
    path: Path, required: Sequence[str], optional: Collection[str] = (), others: bool = False
) -> list[Record]:
    """The rows under the first line that names all the required columns. Every cell is text.

    With `others`, the columns that are not asked for are read too, and nothing in them is refused.
    """
    return read_any(path, [required], optional, others)


def read_any(
    path: Path, layouts: Sequence[Sequence[str]], optional: Collection[str] = (), others: bool = False
) -> list[Record]:
    """As `read_table`, under the first of several sets of columns that the table has."""
    if not path.is_file():
        raise InputError(f"{path}: no such table. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: is over the limit of {MAX_BYTES // 2**20} MB for a table.")
    misses = []
    for required in layouts:
        found = _under_header(path, required, optional, others)
        if not isinstance(found, Miss):
            return found
        misses.append(found)
    required, named, malformed, columns = max(misses, key=lambda miss: len(miss.named) / len(miss.required))
    if malformed and len(named) in (0, len(required)):
        raise InputError(f"{path}: is not valid CSV ({malformed}). Check its quotation marks and its header row.")
    missing = ", ".join(name for name in required if name not in named)
    raise ColumnError(
        f"{path}: has no column named {missing}. {columns_found(columns)} "
        f"Its header row must name {', '.join(required)}."
    )


def columns_found(columns: Sequence[str]) -> str:
    shown = ", ".join(f"`{' '.join(name[:60].split())}`" for name in columns[:MAX_LISTED])
    return f"Its columns are {shown}." if columns else "It is empty."


def _under_header(path: Path, required: Sequence[str], optional: Collection[str], others: bool) -> list[Record] | Miss:
    nearest: set[str] = set()
    columns: list[str] = []
    malformed = None
    spelled = {name.replace("_", gap): name for name in (*required, *optional) for gap in (" ", "-", "")}

    def names_in(row: Sequence[str]) -> list[str]:
        return [spelled.get(cell.lower(), cell.lower()) for cell in row]

    for reading in sheets_of(path) if path.suffix.lower() == ".xlsx" else _separated(path):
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
    return Miss(required, nearest, malformed, columns)


def _headings(cells: Sequence[str]) -> list[str]:
    """Return the row as a header, in which a cell that is merged across names its first column alone."""
    return ["" if isinstance(cell, Spanned) else cell for cell in cells]


def _other_columns(written: Sequence[str], header: Sequence[str], wanted: Collection[str]) -> dict[str, int]:
    """The place of each, by its name as written. Two of one name become `Age (1)` and `Age (2)`."""
    places, counts, met = {}, Counter(header), Counter[str]()
    for place, (text, name) in enumerate(zip(written, header, strict=True)):
        if name and name not in wanted:
            met[name] += 1
            one_line = " ".join(text.split())
            places[one_line if counts[name] == 1 else f"{one_line} ({met[name]})"] = place
    return places


def number_in(record: Record, column: str) -> float:
    """With a decimal point or comma."""
    try:
        if math.isfinite(value := float(record.cells[column].replace(",", ".").replace("\N{MINUS SIGN}", "-"))):
            return value
    except ValueError:
        pass
    raise ValueError(f"row {record.line}: `{column}` is {record.cells[column]!r}; give a number")


def _separated(path: Path) -> Iterator[Iterable[Sequence[str]]]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f'{path}: is not UTF-8 text. Save it as "CSV UTF-8" or as .xlsx.') from error
    for separator in ",;\t|":
        yield csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)


def _clean(cell: str) -> str:
    if isinstance(cell, Formatted):
        return cell
    text = cell.replace("\xa0", " ").replace("\u200b", "").strip()
    return type(cell)(text[1:] if text.startswith("'") and FORMULA.match(text) else text)


def _records(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]], wanted: list[str], others: dict[str, int]
) -> list[Record]:
    problems = [f"two columns are named {name}; remove one" for name in wanted if header.count(name) > 1]
    records, repeated = [], [name.replace(" ", "_") for name in header]
    for line, row in rows:
        if line > MAX_ROWS:
            raise InputError(f"{path}: is over the limit of {MAX_ROWS:,} rows.")
        if not any(row) or [cell.lower().replace(" ", "_") for cell in _headings(row)] == repeated:
            continue
        cells = dict(zip(header, row, strict=False))
        if any(_headings(row[len(header) :])):
            problems.append(
                f"row {line} has more cells than the header; put quotes round text that holds the separator"
            )
        elif any("\n" in cells.get(name, "") or "\0" in cells.get(name, "") for name in wanted):
            problems.append(
                f"row {line} has a line break or control character inside a cell; check its quotation marks"
            )
        problems += [
            f"row {line}: `{name}` is {cells[name]}, which a failed formula leaves; give its value"
            for name in wanted
            if cells.get(name) in FAILED_FORMULAS
        ]
        other_cells = {name: str(row[place]) if place < len(row) else "" for name, place in others.items()}
        records.append(Record(line, {name: _bare(cells.get(name, "")) for name in wanted} | other_cells))
    refuse(problems, path)
    return records


def _bare(cell: str) -> str:
    """Return the cell without the unit of its format. The columns that are asked for have units of their own."""
    return cell.number if isinstance(cell, Formatted) else str(cell)


def composed(text: str) -> str:
    """One spelling for accented letters, which macOS and Windows store differently."""
    return unicodedata.normalize("NFC", text)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Text that would run as a formula gains a leading apostrophe, which `read_table` takes off again."""
    lines = chain([header], rows)
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows([f"'{x}" if isinstance(x, str) and FORMULA.match(x) else x for x in row] for row in lines)
