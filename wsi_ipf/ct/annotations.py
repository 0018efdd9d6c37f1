"""Readers' annotations: tables, 3D Slicer markups, Chest Imaging Platform (CIP) files and label maps.

A table holds points, slice grades or nodules, and any table can serve many scans.
"""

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
from wsi_ipf.ct.morphology import distance_transform, occupied_slices
from wsi_ipf.ct.scans.reader import cache_until_modified, read_label_map, redact_uids
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.scans.volumes import is_volume_file

CASE_COLUMN = "case"
SERIES_COLUMN = "seriesuid"
NODULE_COLUMNS = ("x", "y", "z", "diameter_mm")
LUNA16_COLUMNS = ("coordx", "coordy", "coordz", "diameter_mm", SERIES_COLUMN)
# The columns that a table of points may have, with the coordinate system that they imply.
POINT_LAYOUTS = {
    ("x", "y", "z", "label"): "LPS",
    ("l", "p", "s", "label"): "LPS",
    ("r", "a", "s", "label"): "RAS",
    ("x point", "y point", "z point", "type"): "LPS",
}
AXIS_SIGNS = {"LPS": (1, 1, 1), "RAS": (-1, -1, 1), "IJK": (1, 1, 1)}
SLICER_POSITION_STATUSES = ("defined", "undefined", "preview", "missing")

MAX_POINTS = 100_000
POINTS_PER_LABEL = 25  # sampled from a label map
NEAR_LUNG_MM = 4

SEVERITIES = ("mild", "moderate", "severe")
# CIP's chest type codes. In a label map, the code is the high byte, and the low byte is an anatomical region.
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
    for kind, mild_code in (("paraseptal", 10), ("centrilobular", 16), ("panlobular", 19))
    for code, severity in enumerate(SEVERITIES, mild_code)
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


@dataclass(frozen=True)
class LabelVocabulary:
    """The patterns that a method tells apart.

    Attributes:
        names: The patterns, in the order of their class indices. In a label map, the first is 1.
        merged: Further labels, each with the pattern that it counts as.
    """

    names: tuple[str, ...]
    merged: Mapping[str, str] = field(default_factory=dict)

    def class_index(self, label: str, exclude: Collection[str]) -> int:
        """Return the index of a label's pattern, or -1 if `exclude` names the label or its pattern.

        Raises:
            ValueError: If the label is neither known nor excluded.
        """
        patterns = {canonical_name(name): name for name in self.names}
        patterns |= {canonical_name(name): pattern for name, pattern in self.merged.items()}
        pattern = patterns.get(_normalise_label(label))
        excluded = set(map(_normalise_label, exclude))
        if _normalise_label(label) in excluded or _normalise_label(pattern or label) in excluded:
            return -1
        if pattern not in self.names:
            cause = f"{label!r} is none of {', '.join(self.names)}"
            raise ValueError(Problem(None, cause, "rename it, or give it to --exclude", kind="unknown pattern"))
        return self.names.index(pattern)


@lru_cache(1024)
def _normalise_label(label: str) -> str:
    """Return the one spelling that a label shares with its synonyms."""
    return canonical_name(SYNONYMS.get(canonical_name(label), label))


def _cip_type_name(code: int) -> str:
    return CIP_TYPES.get(code, f"type {code}")


@contextmanager
def annotation_errors(path: Path) -> Iterator[None]:
    """Turn any error that an annotation file's content causes into an InputError that names the file."""
    try:
        yield
    except (DocumentError, ValueError) as error:
        raise InputError(Problem(path, f"{str(error).rstrip('.')}.", kind=as_problem(error).group)) from error
    except (KeyError, TypeError, AttributeError, IndexError, OverflowError) as error:
        cause = f"lacks a part that such a file has ({error})."
        raise InputError(Problem(path, cause, "Export it again.", kind="incomplete annotation file")) from error


class AnnotationTable(NamedTuple):
    """A table of annotations, which may serve many scans.

    Attributes:
        records: All the rows.
        key_column: The column that names each row's case or series. None if the table is of one scan.
        records_by_key: The rows of each case or series, by its normalised name.
    """

    records: Sequence[TableRecord]
    key_column: str | None
    records_by_key: Mapping[str, Sequence[TableRecord]]

    def rows_for(self, *names: str) -> list[TableRecord]:
        """Return the rows of a case or series that goes by any of these names, or all rows if there is no key."""
        if not self.key_column:
            return list(self.records)
        keys = dict.fromkeys(map(_normalise_key, names))
        return [record for key in keys for record in self.records_by_key.get(key, ())]


@cache_until_modified
def read_annotation_table(
    path: Path, layouts: tuple[tuple[str, ...], ...], optional: tuple[str, ...] = ()
) -> AnnotationTable:
    """Read a table of annotations, and group its rows by series or by case.

    Args:
        path: The table's file.
        layouts: Alternative sets of required columns. The first set that the table has is used.
        optional: Further columns to read, besides `case`.
    """
    records = read_table_any_layout(path, layouts, (*optional, CASE_COLUMN))
    if records and SERIES_COLUMN in records[0].cells:
        column = SERIES_COLUMN
    elif any(record.cells[CASE_COLUMN] for record in records):
        column = CASE_COLUMN
    else:
        return AnnotationTable(records, None, {})
    normalise_key = cache(_normalise_key)  # many rows share a key
    records_by_key = defaultdict(list)
    for record in records:
        if not record.cells[column]:
            cause = f"row {record.line}: `{column}` is empty"
            raise InputError(Problem(path, cause, "fill it in.", kind=f"empty {column}"))
        records_by_key[normalise_key(record.cells[column])].append(record)
    return AnnotationTable(records, column, records_by_key)


def read_nodule_table(path: Path) -> AnnotationTable:
    """Read a table of nodules, with this program's columns or with LUNA16's."""
    return read_annotation_table(path, (NODULE_COLUMNS, LUNA16_COLUMNS), ("label",))


def is_keyed_by_series(path: Path) -> bool:
    """Return whether a file is a table of nodules in LUNA16's form, which names each nodule's series."""
    try:
        return read_nodule_table(path).key_column == SERIES_COLUMN
    except InputError:
        return False


def _normalise_key(name: str) -> str:
    return canonical_name(redact_uids(name))


class LabelledPoint(NamedTuple):
    """A point as its file gives it, in the coordinate system LPS, RAS or IJK."""

    system: str
    coordinates: Sequence[float]
    label: str


def read_point_positions(
    path: Path, case: str, scan: Scan, lungs: LabelVolume, vocabulary: LabelVocabulary, exclude: Collection[str]
) -> tuple[Floats, Ints]:
    """Read a scan's labelled points, and check that they lie in its lungs.

    Args:
        path: A file of points, or a label map, whose points are sampled from the middle of its regions.
        case: The case whose rows to take from a table that serves several.
        scan: The scan that the points were placed in.
        lungs: Its lung mask.
        vocabulary: The patterns that the labels may name.
        exclude: The labels to leave out.

    Returns:
        The LPS positions, of shape (points, 3), and each point's class index.
    """
    if is_volume_file(path):
        indices, classes = _sample_region_points(read_labelled_regions(path, scan, vocabulary, exclude))
        positions = scan.index_to_lps(indices)
    else:
        points = read_point_file(path, case, vocabulary, exclude)
        positions = np.reshape([_to_lps(point, scan) for point, _ in points], (-1, 3))
        classes = np.array([class_index for _, class_index in points], np.int64)
    require_in_lungs(path, positions, scan, lungs)
    return positions, classes


def _to_lps(point: LabelledPoint, scan: Scan) -> Floats:
    coordinates = np.multiply(point.coordinates, AXIS_SIGNS[point.system], dtype=float)
    if point.system == "IJK":
        return scan.index_to_lps(scan.from_file_indices(coordinates))
    return coordinates


def require_in_lungs(path: Path, positions: Floats, scan: Scan, lungs: LabelVolume, radii: Floats | float = 0) -> None:
    """Raise InputError if any point lies outside the scan, or most lie clear of the lungs.

    Some points may miss the mask. Most do when the file is in other coordinates, or is of another scan.

    Args:
        path: The file that the points came from, for the message.
        positions: The points in LPS millimetres, of shape (points, 3).
        scan: The scan that they should lie in.
        lungs: Its lung mask.
        radii: Each point's radius in mm, if they are nodules, of which only the edge need be near a lung.
    """
    remedy = "Check that the file belongs to this scan, and that its coordinates are LPS millimetres."
    outside_scan = int(np.count_nonzero(~scan.contains(positions)))
    if outside_scan:
        cause = f"has points outside the scan ({outside_scan} of {len(positions)})."
        raise InputError(Problem(path, cause, remedy, kind="points outside the scan"))

    centres = scan.lps_to_index(positions).round()
    half_widths = np.add.outer(radii, np.full(3, NEAR_LUNG_MM)) / scan.spacing
    starts = np.ceil(centres - half_widths).clip(0).astype(int)
    stops = (centres + half_widths + 1).astype(int)
    boxes = [tuple(map(slice, start, stop)) for start, stop in zip(starts, stops, strict=True)]
    outside_lungs = sum(not lungs[box].any() for box in boxes)
    if outside_lungs > len(positions) / 2:
        cause = f"has points outside the lungs ({outside_lungs} of {len(positions)})."
        raise InputError(Problem(path, cause, remedy, kind="points outside the lungs"))


def read_labelled_regions(path: Path, scan: Scan, vocabulary: LabelVocabulary, exclude: Collection[str]) -> LabelVolume:
    """Read a label map, and return each voxel's class index plus 1, with 0 where it is unlabelled or excluded.

    The file's values mean what 3D Slicer's segment names say. Without names, they are CIP's codes if any reaches 256,
    and otherwise count the vocabulary's patterns from 1.

    Args:
        path: The label map.
        scan: The scan on whose grid it lies.
        vocabulary: The patterns that the labels may name.
        exclude: The labels to leave out.
    """
    values, names = read_label_map(path, scan)
    present = np.flatnonzero(np.bincount(values[values > 0])).tolist()
    lookup = np.zeros(int(values.max()) + 1, np.uint8)
    if not names and len(lookup) > 256:
        present = [value for value in present if value >= 256]  # the rest are regions of no type
        names = {value: _cip_type_name(value >> 8) for value in present}
    names = names or dict(enumerate(vocabulary.names, 1))
    with annotation_errors(path):
        lookup[present] = [1 + vocabulary.class_index(names.get(value, str(value)), exclude) for value in present]
    return lookup[values]


def _sample_region_points(regions: LabelVolume) -> tuple[Ints, Ints]:
    """Return the (z, y, x) indices and the classes of some voxels that lie well inside each label's regions."""
    rng = np.random.default_rng(0)
    samples = [np.zeros((0, 3), np.int64)]
    for label in np.flatnonzero(np.bincount(regions[regions > 0])):
        slice_indices = occupied_slices(regions == label)
        depths = np.stack([distance_transform(regions[index] == label) for index in slice_indices])
        candidates = np.argwhere(depths >= min(10, depths.max() / 2))
        sample = rng.permutation(candidates)[:POINTS_PER_LABEL]
        sample[:, 0] = slice_indices[sample[:, 0]]
        samples.append(sample)
    indices = np.concatenate(samples)
    return indices, regions[tuple(indices.T)].astype(np.int64) - 1


def read_point_file(
    path: Path, case: str, vocabulary: LabelVocabulary, exclude: Collection[str]
) -> list[tuple[LabelledPoint, int]]:
    """Return (point, class index) pairs from a file that is not a label map.

    Args:
        path: A table, a `.json` file of 3D Slicer markups, or an `.xml` file from CIP.
        case: The case whose rows to take from a table that serves several.
        vocabulary: The patterns that the labels may name.
        exclude: The labels to leave out.
    """
    with annotation_errors(path):
        match path.suffix.lower():
            case ".fcsv":
                raise ValueError("this is 3D Slicer's legacy format. Save the points as .mrk.json")
            case ".json":
                points = _read_slicer_points(path)
            case ".xml":
                points = _read_cip_points(path)
            case _:
                points = _read_table_points(path, case)
        _require_valid_points(points, case)
        classes = [vocabulary.class_index(point.label, exclude) for point in points]
    return [(point, class_index) for point, class_index in zip(points, classes, strict=True) if class_index >= 0]


def _require_valid_points(points: Sequence[LabelledPoint], case: str) -> None:
    if len(points) > MAX_POINTS:
        raise ValueError(f"it is over the limit of {MAX_POINTS:,} points")
    if not points:
        raise ValueError(Problem(None, f"it has no points for case {case}", kind="no points for the case"))
    for point in points:
        if point.system not in AXIS_SIGNS:
            cause = f"its coordinate system is {point.system!r}, not LPS, RAS or IJK"
            raise ValueError(Problem(None, cause, kind="unknown coordinate system"))
        if len(point.coordinates) != 3 or not np.abs(point.coordinates).max() < 1e6:  # NaN fails too
            raise ValueError("each point needs three coordinates, in millimetres")


def _read_table_points(path: Path, case: str) -> list[LabelledPoint]:
    table = read_annotation_table(path, tuple(POINT_LAYOUTS), ("defined",))
    points = []
    for record in table.rows_for(case):
        if canonical_name(record.cells["defined"]) == "0":  # 3D Slicer also exports the points that were never placed
            continue
        for (*axis_columns, label_column), system in POINT_LAYOUTS.items():
            if axis_columns[0] in record.cells:
                coordinates = [parse_number_cell(record, column) for column in axis_columns]
                points.append(LabelledPoint(system, coordinates, _strip_numbering(record.cells[label_column])))
    return points


def _read_slicer_points(path: Path) -> list[LabelledPoint]:
    points = []
    for markup in parse_json(read_document(path))["markups"]:
        unit = markup.get("coordinateUnits", "mm")
        unit_code = unit[0] if isinstance(unit, list) else unit  # a list is a code, its scheme and its meaning
        if unit_code != "mm":
            cause = f"its coordinates are in {unit}, not in mm. Save the points again in millimetres"
            raise ValueError(Problem(None, cause, kind="wrong point unit"))
        for point in markup["controlPoints"]:
            if _is_placed(point.get("positionStatus", "defined")):
                system = str(markup["coordinateSystem"])
                coordinates = [float(value) for value in point["position"]]
                points.append(LabelledPoint(system, coordinates, _strip_numbering(point["label"])))
    return points


def _is_placed(status: str) -> bool:
    """Return whether a point of 3D Slicer's has been given a position, by its `positionStatus`."""
    if canonical_name(status) not in SLICER_POSITION_STATUSES:
        cause = f"a point's positionStatus is {status!r}, not one of {', '.join(SLICER_POSITION_STATUSES)}"
        raise ValueError(Problem(None, cause, kind="unknown positionStatus"))
    return canonical_name(status) == "defined"


def _strip_numbering(label: str) -> str:
    """Drop the number that 3D Slicer appends when it names a list's points `reticular-1`, `reticular-2` and so on."""
    return re.sub(r"(?<=[^\d\s_-])([-_]\d+)+$", "", label[:200])


def _read_cip_points(path: Path) -> list[LabelledPoint]:
    root = parse_xml(io.BytesIO(read_document(path)))
    if root.tag != "GeometryTopologyData":
        cause = f"XML that starts with <{root.tag}> is not from the Chest Imaging Platform"
        raise ValueError(Problem(None, cause, kind="unknown XML"))
    system = root.findtext("CoordinateSystem", "").strip()
    points = []
    for point in root.iterfind("Point"):
        coordinates = [float(value.text or "") for value in point.iterfind("Coordinate/value")]
        chest_type = int(point.findtext("ChestType", "0"))
        points.append(LabelledPoint(system, coordinates, _cip_type_name(chest_type)))
    return points
