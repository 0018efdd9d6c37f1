"""Finding columns of clinical values by name, in any tables that have a `case`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical
from wsi_ipf.core.tables import ColumnError, Record, columns_found, composed, read_table
from wsi_ipf.pathology.cohort.cells import usual_unit
from wsi_ipf.pathology.cohort.table import SEVERAL

WITH_UNIT = re.compile(
    r"(?P<name>.+?)[\s_]*(?:[(\[\uff08](?P<bracketed>.*)[)\]\uff09]|, *(?P<after>.+)|(?P<percent>%.*))"
)
VOLUME = "_ml"  # how the CT commands end the name of a volume
# The names that wsi-ipf gives to what it measures and scores.
COMPUTED = re.compile(r".*probability.*|.*_(share|mm2|ml|hu)|ila_score|score|call|distance|skewness|kurtosis")
RENAMED_SCORE = re.compile(r"score|risk|prob|prediction|model|logit|\bai\b")


@dataclass(frozen=True)
class Cell:
    case: str  # canonical
    text: str
    place: str
    unit: str  # as its column's heading gives it
    table: Path | None = None
    heading: str = ""
    row: Mapping[str, str] = field(default_factory=dict, compare=False)  # all its cells, by lower-case heading

    @property
    def is_computed(self) -> bool:
        """Whether its row's caveats concern it. A cohort table holds the clinic's own columns beside pasted ones."""
        return "path" not in self.row or bool(COMPUTED.fullmatch(self.heading) or RENAMED_SCORE.search(self.heading))

    def flags(self, heading: str) -> set[str]:
        """Return the words in another cell of its row, in lower case."""
        return set(self.row.get(heading, "").lower().split(SEVERAL)) - {""}


@dataclass(frozen=True)
class Column:
    name: str  # as it was asked for
    cells: list[Cell]


def find_columns(names: Sequence[str], tables: Sequence[Path], fallbacks: Sequence[Path] = ()) -> list[Column]:
    """Each from all the tables that have it. `fallbacks` are read only for what none of those has."""
    read: dict[Path, list[Record]] = {}
    fallbacks = [path for path in fallbacks if path.resolve() not in map(Path.resolve, tables)]

    def cells_in(paths: Iterable[Path], name: str) -> list[Cell]:
        for path in paths:
            if path not in read:
                read[path] = _records(path)
        return [cell for path in dict.fromkeys(paths) for cell in _cells(path, read[path], name)]

    columns = [Column(name, cells_in(tables, name) or cells_in(fallbacks, name)) for name in names]
    if lacking := [column.name for column in columns if not column.cells]:
        searched = [f"{path}: {columns_found(list(rows[0].cells) if rows else [])}" for path, rows in read.items()]
        remedy = "Check the names, or give --covariates-from a table that has them and a `case`."
        raise InputError("\n".join([f"No table has the covariates {', '.join(lacking)}. {remedy}", *searched]))
    return columns


def _records(path: Path) -> list[Record]:
    """Of a workbook, the sheet of slides comes first."""
    with suppress(ColumnError):
        return read_table(path, ("case", "path"), others=True)
    return read_table(path, ("case",), others=True)


def _cells(path: Path, records: Sequence[Record], name: str) -> list[Cell]:
    if not records or not (heading := _heading(path, records[0].cells.keys(), name)):
        return []
    unit = split_heading(heading)[1]
    first_records: dict[tuple[str, str], Record] = {}  # a table of patches repeats each value many times
    for record in records:
        cut_off = heading.endswith(VOLUME) and record.cells.get("truncated") == "yes"  # it would read as restriction
        first_records.setdefault((record.cells["case"], "" if cut_off else record.cells[heading]), record)
    found = []
    for (case, cell), (line, cells) in first_records.items():
        place, row = f"{path.name}, row {line}", {key.lower(): text for key, text in cells.items()}
        found += [
            Cell(canonical(case), composed(text.strip()), place, unit, path, heading.lower(), row)
            for text in cell.split(SEVERAL)
        ]
    return found


def _heading(path: Path, headings: Collection[str], name: str) -> str | None:
    """`age` finds `Age`, or else `Age (years)`."""
    fitting = [heading for heading in headings if canonical(heading) == canonical(name)]
    fitting = fitting or [heading for heading in headings if canonical(split_heading(heading)[0]) == canonical(name)]
    if len(fitting) > 1:
        raise InputError(
            f"{path}: {name} fits the columns `{'` and `'.join(fitting)}`. Name one in full, or rename it."
        )
    return fitting[0] if fitting else None


def split_heading(heading: str) -> tuple[str, str]:
    """Its name and its unit."""
    if not (match := WITH_UNIT.fullmatch(heading)):
        return heading, ""
    return match["name"], usual_unit(match["bracketed"] or match["after"] or match["percent"] or "")
