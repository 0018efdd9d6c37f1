"""Readers' annotations: tables of points, grades or nodules, 3D Slicer markups, CIP files and label maps."""

import io
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wsi_ipf.core.arrays import Floats, Ints, LabelVolume
from wsi_ipf.core.errors import InputError, Problem, as_problem
from wsi_ipf.core.files import DocumentError, parse_json, parse_xml, read_document
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.tables import TableRecord, parse_number_cell, read_table_any_layout
from wsi_ipf.ct.morphology import distance_transform
from wsi_ipf.ct.scans.reader import cache_until_modified, read_label_map, redact_uids
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.scans.volumes import is_volume_file

CASE_COLUMN, SERIES_COLUMN = "case", "seriesuid"
NODULE_COLUMNS = ("x", "y", "z", "diameter_mm")
LUNA16_COLUMNS = ("coordx", "coordy", "coordz", "diameter_mm", SERIES_COLUMN)

MAX_POINTS = 100_000
POINTS_A_REGION, NEAR_LUNG_MM = 25, 4
SEVERITIES = ("mild", "moderate", "severe")
CIP_TYPES = {
    1: "normal",
    4: "emphysema",
    5: "ground glass",
    6: "reticular",
    7: "nodular",
    34: "linear scar",
    37: "honeycombing",
    67: "paraseptal emphysema",
    68: "centrilobular emphysema",
    69: "panlobular emphysema",
    85: "subpleural line",
} | {
    code: f"{severity} {kind} emphysema"
    for kind, mild in (("paraseptal", 10), ("centrilobular", 16), ("panlobular", 19))
    for code, severity in enumerate(SEVERITIES, mild)
}
# Each grade of a kind of emphysema counts as that kind.
GRADED_EMPHYSEMA = {name: name.partition(" ")[2] for name in CIP_TYPES.values() if name.startswith(SEVERITIES)}
SYNONYMS = {
    "normalparenchyma": "normal",
    "ggo": "ground glass",
    "groundglassopacity": "ground glass",
    "reticularopacity": "reticular",
    "reticulation": "reticular",
    "honeycomb": "honeycombing",
    "paraseptal": "paraseptal emphysema",
    "centrilobular": "centrilobular emphysema",
    "panlobular": "panlobular emphysema",
    "emphysematous": "emphysema",
} | {f"type{code}": name for code, name in CIP_TYPES.items()}
POSITION_STATUSES = ("defined", "undefined", "preview", "missing")
SIGNS = {"LPS": (1, 1, 1), "RAS": (-1, -1, 1), "IJK": (1, 1, 1)}
TABLES = {
    ("x", "y", "z", "label"): "LPS",
    ("l", "p", "s", "label"): "LPS",
    ("r", "a", "s", "label"): "RAS",
    ("x point", "y point", "z point", "type"): "LPS",
}


class AnnotationTable(NamedTuple):
    records: Sequence[TableRecord]
    key_column: str | None  # the column that says whose each row is
    by_owner: Mapping[str, Sequence[TableRecord]]

    def rows_for(self, *owners: str) -> list[TableRecord]:
        if not self.key_column:
            return list(self.records)
        return [record for key in dict.fromkeys(map(_key, owners)) for record in self.by_owner.get(key, ())]


@contextmanager
def annotation_errors(path: Path) -> Iterator[None]:
    """Names the file in whatever its content causes."""
    try:
        yield
    except (DocumentError, ValueError) as error:
        raise InputError(Problem(path, f"{str(error).rstrip('.')}.", kind=as_problem(error).group)) from error
    except (KeyError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(
            Problem(
                path,
                f"lacks a part that such a file has ({error}).",
                "Export it again.",
                kind="incomplete annotation file",
            )
        ) from error


@cache_until_modified
def read_annotation_table(
    path: Path, layouts: tuple[tuple[str, ...], ...], optional: tuple[str, ...] = ()
) -> AnnotationTable:
    """Under the first of several sets of columns that the table has."""
    records, by_owner, key_of = (
        read_table_any_layout(path, layouts, (*optional, CASE_COLUMN)),
        defaultdict(list),
        cache(_key),
    )
    column = SERIES_COLUMN if records and SERIES_COLUMN in records[0].cells else CASE_COLUMN
    if column == CASE_COLUMN and not any(record.cells[CASE_COLUMN] for record in records):
        return AnnotationTable(records, None, {})
    for record in records:
        if not record.cells[column]:
            raise InputError(
                Problem(path, f"row {record.line}: `{column}` is empty; fill it in.", kind=f"empty {column}")
            )
        by_owner[key_of(record.cells[column])].append(record)
    return AnnotationTable(records, column, by_owner)


def read_nodule_table(path: Path) -> AnnotationTable:
    return read_annotation_table(path, (NODULE_COLUMNS, LUNA16_COLUMNS), ("label",))


def is_keyed_by_series(path: Path) -> bool:
    """Whether it is a table in LUNA16's form."""
    try:
        return read_nodule_table(path).key_column == SERIES_COLUMN
    except InputError:
        return False


def _key(owner: str) -> str:
    return canonical_name(redact_uids(owner))


class LabelledPoint(NamedTuple):
    system: str
    coordinates: Sequence[float]
    label: str


@dataclass(frozen=True)
class LabelVocabulary:
    """A method's patterns. In a label map, the first is 1."""

    names: tuple[str, ...]
    merged: Mapping[str, str] = field(default_factory=dict)

    def class_index(self, label: str, exclude: Collection[str]) -> int:
        """From 0; -1 for a label that is left out."""
        known = {canonical_name(own): own for own in self.names} | {
            canonical_name(old): new for old, new in self.merged.items()
        }
        pattern = known.get(_usual_name(label))
        if {_usual_name(label), _usual_name(pattern or label)} & set(map(_usual_name, exclude)):
            return -1
        if pattern not in self.names:
            raise ValueError(
                Problem(
                    None,
                    f"{label!r} is none of {', '.join(self.names)}",
                    "rename it, or give it to --exclude",
                    kind="unknown pattern",
                )
            )
        return self.names.index(pattern)


@lru_cache(1024)
def _usual_name(label: str) -> str:
    return canonical_name(SYNONYMS.get(canonical_name(label), label))


def read_point_file(
    path: Path, case: str, vocabulary: LabelVocabulary, exclude: Collection[str]
) -> list[tuple[LabelledPoint, int]]:
    """The points of a file that is not a label map, each with its pattern's number."""
    with annotation_errors(path):
        if path.suffix.lower() == ".fcsv":
            raise ValueError("this is 3D Slicer's legacy format. Save the points as .mrk.json")
        reader = {".json": _slicer, ".xml": _cip}.get(path.suffix.lower())
        points = reader(path) if reader else _table(path, case)
        if len(points) > MAX_POINTS:
            raise ValueError(f"it is over the limit of {MAX_POINTS:,} points")
        if not points:
            raise ValueError(Problem(None, f"it has no points for case {case}", kind="no points for the case"))
        for point in points:
            if point.system not in SIGNS:
                raise ValueError(
                    Problem(
                        None,
                        f"its coordinate system is {point.system!r}, not LPS, RAS or IJK",
                        kind="unknown coordinate system",
                    )
                )
            if len(point.coordinates) != 3 or not np.abs(point.coordinates).max() < 1e6:
                raise ValueError("each point needs three coordinates, in millimetres")
        numbered = [(point, vocabulary.class_index(point.label, exclude)) for point in points]
    return [(point, number) for point, number in numbered if number >= 0]


def read_point_positions(
    path: Path, case: str, scan: Scan, lungs: LabelVolume, vocabulary: LabelVocabulary, exclude: Collection[str]
) -> tuple[Floats, Ints]:
    """Positions, and their patterns' numbers. A label map gives points from the middle of its regions."""
    if is_volume_file(path):
        indices, numbers = _from_regions(read_labelled_regions(path, scan, vocabulary, exclude))
        positions = scan.index_to_lps(indices)
    else:
        marked = read_point_file(path, case, vocabulary, exclude)
        positions = np.reshape([_position(point, scan) for point, _ in marked], (-1, 3))
        numbers = np.array([number for _, number in marked], np.int64)
    require_in_lungs(path, positions, scan, lungs)
    return positions, numbers


def require_in_lungs(path: Path, positions: Floats, scan: Scan, lungs: LabelVolume, radii: Floats | float = 0) -> None:
    """Some points may lie clear of the mask. Most do when the file is in other coordinates or of another scan."""
    remedy = "Check that the file belongs to this scan, and that its coordinates are LPS millimetres."
    if outside := int(np.count_nonzero(~scan.contains(positions))):
        raise InputError(
            Problem(
                path,
                f"has points outside the scan ({outside} of {len(positions)}).",
                remedy,
                kind="points outside the scan",
            )
        )
    centres, reaches = (
        scan.lps_to_index(positions).round(),
        np.add.outer(radii, np.full(3, NEAR_LUNG_MM)) / scan.spacing,
    )
    boxes = zip(np.ceil(centres - reaches).clip(0).astype(int), (centres + reaches + 1).astype(int), strict=True)
    if (outside := sum(not lungs[tuple(map(slice, *box))].any() for box in boxes)) > len(positions) / 2:
        raise InputError(
            Problem(
                path,
                f"has points outside the lungs ({outside} of {len(positions)}).",
                remedy,
                kind="points outside the lungs",
            )
        )


def read_labelled_regions(path: Path, scan: Scan, vocabulary: LabelVocabulary, exclude: Collection[str]) -> LabelVolume:
    """Values mean what 3D Slicer's segment names say; without names, CIP's codes from 256 up; else the vocabulary's."""
    values, names = read_label_map(path, scan)
    present = np.flatnonzero(np.bincount(values[values > 0])).tolist()
    numbers = np.zeros(int(values.max()) + 1, np.uint8)
    if not names and len(numbers) > 256:
        present = [value for value in present if value >= 256]  # the rest are regions of no type
        names = {value: _cip_name(value >> 8) for value in present}
    names = names or dict(enumerate(vocabulary.names, 1))
    with annotation_errors(path):
        numbers[present] = [1 + vocabulary.class_index(names.get(value, str(value)), exclude) for value in present]
    return numbers[values]


def _from_regions(regions: LabelVolume) -> tuple[Ints, Ints]:
    random, indices = np.random.default_rng(0), [np.zeros((0, 3), np.int64)]
    for value in np.flatnonzero(np.bincount(regions[regions > 0])):
        planes = np.flatnonzero((regions == value).any((1, 2)))
        inside = np.stack([distance_transform(regions[plane] == value) for plane in planes])
        chosen = random.permutation(np.argwhere(inside >= min(10, inside.max() / 2)))[:POINTS_A_REGION]
        indices.append(np.column_stack([planes[chosen[:, 0]], chosen[:, 1:]]))
    voxels = np.concatenate(indices)
    return voxels, regions[tuple(voxels.T)].astype(np.int64) - 1


def _position(point: LabelledPoint, scan: Scan) -> Floats:
    coordinates = np.multiply(point.coordinates, SIGNS[point.system], dtype=float)
    return scan.index_to_lps(scan.from_file_indices(coordinates)) if point.system == "IJK" else coordinates


def _cip_name(code: int) -> str:
    return CIP_TYPES.get(code, f"type {code}")


def _unnumbered(label: str) -> str:
    """3D Slicer names the points of a list `reticular-1`, `reticular-2` and so on."""
    return re.sub(r"(?<=[^\d\s_-])([-_]\d+)+$", "", label[:200])


def _table(path: Path, case: str) -> list[LabelledPoint]:
    return [
        LabelledPoint(
            system, [parse_number_cell(record, axis) for axis in columns[:3]], _unnumbered(record.cells[columns[3]])
        )
        for record in read_annotation_table(path, tuple(TABLES), ("defined",)).rows_for(case)
        if canonical_name(record.cells["defined"]) != "0"  # 3D Slicer also exports the points that were never placed
        for columns, system in TABLES.items()
        if columns[0] in record.cells
    ]


def _slicer(path: Path) -> list[LabelledPoint]:
    points = []
    for markup in parse_json(read_document(path))["markups"]:
        unit = markup.get("coordinateUnits", "mm")
        if (unit[0] if isinstance(unit, list) else unit) != "mm":  # a list is a code, its scheme and its meaning
            raise ValueError(
                Problem(
                    None,
                    f"its coordinates are in {unit}, not in mm. Save the points again in millimetres",
                    kind="wrong point unit",
                )
            )
        points += [
            LabelledPoint(
                str(markup["coordinateSystem"]), [float(x) for x in point["position"]], _unnumbered(point["label"])
            )
            for point in markup["controlPoints"]
            if _is_placed(point.get("positionStatus", "defined"))
        ]
    return points


def _is_placed(status: str) -> bool:
    if canonical_name(status) not in POSITION_STATUSES:
        raise ValueError(
            Problem(
                None,
                f"a point's positionStatus is {status!r}, not one of {', '.join(POSITION_STATUSES)}",
                kind="unknown positionStatus",
            )
        )
    return canonical_name(status) == "defined"


def _cip(path: Path) -> list[LabelledPoint]:
    root = parse_xml(io.BytesIO(read_document(path)))
    if root.tag != "GeometryTopologyData":
        raise ValueError(
            Problem(
                None, f"XML that starts with <{root.tag}> is not from the Chest Imaging Platform", kind="unknown XML"
            )
        )
    return [
        LabelledPoint(
            root.findtext("CoordinateSystem", "").strip(),
            [float(value.text or "") for value in point.iterfind("Coordinate/value")],
            _cip_name(int(point.findtext("ChestType", "0"))),
        )
        for point in root.iterfind("Point")
    ]
