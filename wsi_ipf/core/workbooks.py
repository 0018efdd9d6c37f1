"""An Excel workbook's cells as text, as its sheets show them: with their number formats, and merged cells filled."""

import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from wsi_ipf.core.errors import InputError

MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
# The parts of a number format: quoted or escaped text, what shows nothing (colours, padding), or one character.
FORMAT_PART = re.compile(r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[[^]]*]|[_*].|(?P<code>General|.)')
ID_PREFIX = re.compile(r"[^\W_]+[-_/]?")
DIGIT_CODES = ("0", "#", "?", "General")


class Spanned(str):
    """A cell that shows the value of the one to its left, with which it is merged."""


class Formatted(str):
    """A number as its format shows it, with a percent sign or a unit."""

    number: str  # as the cell holds it

    def __new__(cls, shown: str, number: str = "") -> Self:
        cell = super().__new__(cls, shown)
        cell.number = number
        return cell


class MergedRange(NamedTuple):
    columns: range  # counted from 0
    last_line: int


def sheets_of(path: Path) -> Iterator[Iterator[list[str]]]:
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
                row[columns.start : columns.stop] = [value, *[Spanned(value)] * (len(columns) - 1)]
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
        return Formatted(f"{100 * value:.12g}%", number)
    if not (places := [place for place, code in enumerate(codes) if code in DIGIT_CODES]):
        return number
    before, between, after = texts[: places[0]], texts[places[0] : places[-1] + 1], texts[places[-1] + 1 :]
    prefix, unit = "".join(before), "".join(after).strip()
    if number.isdigit() and re.fullmatch(r"[0 /-]+", pattern := "".join(between)):
        number = _as_id(number, pattern, prefix)
    return Formatted(f"{number} {unit}", number) if unit[:1].isalpha() or unit[:1] == "%" else number


def _as_id(digits: str, pattern: str, prefix: str) -> str:
    """Return a whole number as the formats 000, "P"000 and 00-000 show it."""
    remaining = list(digits.zfill(pattern.count("0")))
    shown = [remaining.pop() if character == "0" else character for character in reversed(pattern)]
    return "".join([prefix if ID_PREFIX.fullmatch(prefix) else "", *remaining, *reversed(shown)])
