"""Tables of points, slice grades or nodules, any of which can serve many scans."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from wsi_ipf.core.documents import DocumentError
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical
from wsi_ipf.core.tables import Record, read_any
from wsi_ipf.ct.caching import until_changed
from wsi_ipf.ct.scans.reading import without_uids

CASE, SERIES = "case", "seriesuid"
NODULE_COLUMNS = ("x", "y", "z", "diameter_mm")
LUNA16_COLUMNS = ("coordx", "coordy", "coordz", "diameter_mm", SERIES)


class AnnotationTable(NamedTuple):
    records: Sequence[Record]
    goes_by: str | None  # the column that says whose each row is
    by_owner: Mapping[str, Sequence[Record]]

    def rows_of(self, *owners: str) -> list[Record]:
        if not self.goes_by:
            return list(self.records)
        return [record for key in dict.fromkeys(map(_key, owners)) for record in self.by_owner.get(key, ())]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever its content causes."""
    try:
        yield
    except (DocumentError, ValueError) as error:
        raise InputError(f"{path}: {str(error).rstrip('.')}.") from error
    except (KeyError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(f"{path}: lacks a part that such a file has ({error}). Export it again.") from error


@until_changed
def read_annotation_table(
    path: Path, layouts: tuple[tuple[str, ...], ...], optional: tuple[str, ...] = ()
) -> AnnotationTable:
    """Under the first of several sets of columns that the table has."""
    records, by_owner, key_of = read_any(path, layouts, (*optional, CASE)), defaultdict(list), cache(_key)
    column = SERIES if records and SERIES in records[0].cells else CASE
    if column == CASE and not any(record.cells[CASE] for record in records):
        return AnnotationTable(records, None, {})
    for record in records:
        if not record.cells[column]:
            raise InputError(f"{path}: row {record.line}: `{column}` is empty; fill it in.")
        by_owner[key_of(record.cells[column])].append(record)
    return AnnotationTable(records, column, by_owner)


def read_nodule_table(path: Path) -> AnnotationTable:
    return read_annotation_table(path, (NODULE_COLUMNS, LUNA16_COLUMNS), ("label",))


def goes_by_series(path: Path) -> bool:
    """Whether it is a table in LUNA16's form."""
    try:
        return read_nodule_table(path).goes_by == SERIES
    except InputError:
        return False


def _key(owner: str) -> str:
    return canonical(without_uids(owner))
