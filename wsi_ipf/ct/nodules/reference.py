"""The reference standard for nodules: tables in LUNA16's form or our own, LIDC-IDRI's XML, and label maps."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import cv2
import numpy as np
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import InputError, Problem
from wsi_ipf.core.files import parse_xml, read_document
from wsi_ipf.core.tables import TableRecord, parse_number_cell
from wsi_ipf.ct.annotations import (
    LUNA16_COLUMNS,
    NODULE_COLUMNS,
    SERIES_COLUMN,
    LabelVocabulary,
    annotation_errors,
    read_labelled_regions,
    read_nodule_table,
)
from wsi_ipf.ct.scans.reader import UID_PATTERN, scan_stem
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.scans.volumes import is_volume_file
from wsi_ipf.ct.table import ScanRow

NODULE_TYPES = LabelVocabulary(("solid", "ground glass"), {"part solid": "solid", "non-solid": "ground glass"})
UNSIZED_DIAMETER_MM = 10.0  # what LUNA16 gives to annotations that have no diameter
MAX_GROUND_GLASS_TEXTURE = 2  # LIDC's scale runs from 1, non-solid, to 5, solid
MAX_ANNOTATIONS = 5000
MAX_DIAMETER_MM = 300


class ReferenceNodule(NamedTuple):
    """An annotated nodule, with its centre in LPS mm. Prepared scans store the fields as columns, in this order."""

    x: float
    y: float
    z: float
    diameter_mm: float
    ground_glass: float = np.nan  # 1, 0, or NaN if unknown
    readers: float = np.nan  # how many outlined it, or NaN if unknown
    is_relevant: bool = True  # a finding on one of LUNA16's "irrelevant findings" is neither right nor wrong


class LidcAnnotation(NamedTuple):
    """What one reader of LIDC-IDRI drew on one lesion."""

    reader: int
    centre: Floats  # LPS mm
    diameter_mm: float | None  # None for a single point
    texture: float = np.nan


def read_reference_nodules(row: ScanRow, scan: Scan, min_readers: int) -> list[ReferenceNodule]:
    """Return the nodules in a row's file `nodules`, and then those in its file `ignore`, which are irrelevant.

    `min_readers` applies to LIDC-IDRI's XML, as in `read_lidc_nodules`.
    """

    def read_column(column: str) -> list[ReferenceNodule]:
        if column not in row.files:
            return []
        path = row.files[column]
        if is_volume_file(path):
            return _read_label_map_nodules(path, scan)
        if path.suffix.lower() == ".xml":
            return read_lidc_nodules(path, scan, min_readers)
        return read_tabulated_nodules(path, row, scan.acquisition.series)

    ignored = [nodule._replace(is_relevant=False) for nodule in read_column("ignore")]
    return read_column("nodules") + ignored


def equivalent_diameter_mm(volume_ml: float) -> float:
    """Return the diameter of a sphere of this volume."""
    return float(np.cbrt(6000 * volume_ml / np.pi))


def is_ground_glass(row: ScanRow) -> bool:
    """Parse a crop's `texture`, which is a rating on LIDC-IDRI's scale or a type's name. Raise `InputError` if not."""
    text = row.cells["texture"]
    with suppress(ValueError):
        if not any(character.isdigit() for character in text):
            return NODULE_TYPES.names[NODULE_TYPES.class_index(text, ())] == "ground glass"
        rating = parse_number_cell(TableRecord(row.line, {"texture": text}), "texture")
        if 1 <= rating <= 5:
            return rating <= MAX_GROUND_GLASS_TEXTURE
    remedy = "give 1 (ground glass) to 5 (solid), or ground glass, part solid or solid"
    raise InputError(Problem(None, f"`texture` is {text!r}", remedy, kind="invalid texture"))


def _read_label_map_nodules(path: Path, scan: Scan) -> list[ReferenceNodule]:
    """Return a nodule for each connected region. It is ground glass only if all its voxels are."""
    labels = read_labelled_regions(path, scan, NODULE_TYPES, ())
    ground_glass_label = NODULE_TYPES.names.index("ground glass") + 1
    components = ndimage.label(labels, np.ones((3, 3, 3)))[0]
    nodules = []
    for voxels in ndimage.value_indices(components, ignore_value=0).values():
        x, y, z = scan.index_to_lps(np.mean(voxels, 1))
        diameter_mm = equivalent_diameter_mm(len(voxels[0]) * scan.voxel_ml)
        ground_glass = float((labels[voxels] == ground_glass_label).all())
        nodules.append(ReferenceNodule(x, y, z, diameter_mm, ground_glass))
    return nodules


def read_tabulated_nodules(path: Path, row: ScanRow, series: str = "") -> list[ReferenceNodule]:
    """Return a scan's nodules from a table that may list those of many scans.

    Args:
        path: The table. LUNA16's goes by series UID, and our own by case.
        row: The scan's row.
        series: The scan's series UID, if it is DICOM. Otherwise the name of its file must be the UID.
    """
    with annotation_errors(path):
        table = read_nodule_table(path)
        if table.key_column == SERIES_COLUMN:
            name = scan_stem(row.files["path"])
            if not series and not row.files["path"].is_dir() and not UID_PATTERN.fullmatch(name):
                raise ValueError("its rows go by series UID, so a scan must be DICOM, or keep that UID as its name")
            return [_parse_nodule_record(record, LUNA16_COLUMNS) for record in table.rows_for(series, name)]
        records = table.rows_for(row.case)
        if table.records and not records:
            cause = f"it has no rows for case {row.case}. If that scan has no nodule, leave `nodules` empty"
            raise ValueError(Problem(None, cause, kind="no rows for the case"))
        return [_parse_nodule_record(record, NODULE_COLUMNS) for record in records]


def _parse_nodule_record(record: TableRecord, columns: Sequence[str]) -> ReferenceNodule:
    """Parse one row. The first four `columns` name its x, y, z and diameter."""
    x, y, z, diameter_mm = (parse_number_cell(record, column) for column in columns[:4])
    if diameter_mm == -1:
        diameter_mm = UNSIZED_DIAMETER_MM
    if not 0 < diameter_mm <= MAX_DIAMETER_MM:
        raise ValueError(Problem(None, f"`diameter_mm` must be above 0 and at most {MAX_DIAMETER_MM}", row=record.line))
    label = record.cells["label"]
    ground_glass = NODULE_TYPES.class_index(label, ()) if label.strip("-") else np.nan
    return ReferenceNodule(x, y, z, diameter_mm, ground_glass)


def parse_lidc_xml(path: Path) -> Element:
    """Return the root of an LIDC-IDRI CT reading, and raise `InputError` for any other file."""
    with annotation_errors(path):
        root = parse_xml(io.BytesIO(read_document(path)))
        if not root.tag.endswith("LidcReadMessage"):
            raise ValueError("it is not the XML of an LIDC-IDRI CT reading")
        return root


def lidc_series_uid(root: Element) -> str:
    """Return the UID of the series that a reading describes."""
    return root.findtext("{*}ResponseHeader/{*}SeriesInstanceUid", "").strip()


def read_lidc_nodules(path: Path, scan: Scan, min_readers: int) -> list[ReferenceNodule]:
    """Return the nodules of an LIDC-IDRI reading. Outlines that overlap are one nodule.

    Args:
        path: The XML file.
        scan: The DICOM series that it describes.
        min_readers: How many readers must have outlined a nodule for it to be relevant. As in LUNA16, the others are
            irrelevant, and so are lesions that a reader only pointed at.
    """
    root = parse_lidc_xml(path)
    with annotation_errors(path):
        if not scan.acquisition.series:
            raise ValueError("its outlines are in DICOM pixels, which a conversion can flip. Give the DICOM series")
        if scan.acquisition.series != lidc_series_uid(root):
            raise ValueError("it describes another series. Check the `nodules` column")
        annotations = [
            annotation
            for reader, session in enumerate(root.iterfind("{*}readingSession"))
            for annotation in _read_session(session, reader, scan)
        ]
        if len(annotations) > MAX_ANNOTATIONS:
            raise ValueError(f"it is over the limit of {MAX_ANNOTATIONS:,} annotations")
    in_scan = [annotation for annotation in annotations if scan.contains(annotation.centre)]  # a slab holds only some
    outlines = [annotation for annotation in in_scan if annotation.diameter_mm]
    points = [annotation.centre for annotation in in_scan if not annotation.diameter_mm]
    irrelevant = [ReferenceNodule(x, y, z, UNSIZED_DIAMETER_MM, is_relevant=False) for x, y, z in points]
    return irrelevant + [_merge_readers(group, min_readers) for group in _group_overlapping(outlines)]


def _read_session(session: Element, reader: int, scan: Scan) -> Iterator[LidcAnnotation]:
    """Yield all that one reader drew: first the non-nodules, then the nodules."""
    for non_nodule in session.iterfind("{*}nonNodule"):
        locus = _read_pixels(non_nodule, "{*}locus", scan)
        yield LidcAnnotation(reader, _pixels_to_lps(non_nodule, locus, scan)[0], diameter_mm=None)
    for nodule in session.iterfind("{*}unblindedReadNodule"):
        yield _measure_lidc_nodule(nodule, reader, scan)


def _measure_lidc_nodule(nodule: Element, reader: int, scan: Scan) -> LidcAnnotation:
    """Return the centroid and diameter of what a nodule's contours enclose, or a point if they enclose nothing."""
    contours = [(roi, _read_pixels(roi, "{*}edgeMap", scan)) for roi in nodule.iterfind("{*}roi")]
    num_voxels = 0
    position_sum = np.zeros(3)
    for roi, contour in contours:
        positions = _pixels_to_lps(roi, _enclosed_pixels(contour), scan)
        is_hole = roi.findtext("{*}inclusion", "").strip().upper() == "FALSE"
        sign = -1 if is_hole else 1
        num_voxels += sign * len(positions)
        position_sum += sign * positions.sum(0)
    if num_voxels <= 0:
        roi, contour = contours[0]
        return LidcAnnotation(reader, _pixels_to_lps(roi, contour, scan).mean(0), diameter_mm=None)
    texture = float(nodule.findtext("{*}characteristics/{*}texture") or "nan")
    return LidcAnnotation(
        reader, position_sum / num_voxels, equivalent_diameter_mm(num_voxels * scan.voxel_ml), texture
    )


def _read_pixels(element: Element, tag: str, scan: Scan) -> Floats:
    """Return the x and y, in DICOM pixels, of the element's children with this tag."""
    pixels = [[float(point.findtext(f"{{*}}{axis}Coord", "")) for axis in "xy"] for point in element.iterfind(tag)]
    if not pixels or not (np.abs(pixels) <= max(scan.hu.shape)).all():
        raise ValueError("a mark has no points, or points beyond the image")
    return np.array(pixels)


def _pixels_to_lps(element: Element, pixels: Floats, scan: Scan) -> Floats:
    """Convert DICOM pixels to LPS mm, on the slice whose z position the element gives."""
    file_indices = np.column_stack([pixels, np.zeros(len(pixels))])
    positions = scan.index_to_lps(scan.from_file_indices(file_indices))
    z = float(element.findtext("{*}imageZposition", ""))
    return np.column_stack([positions[:, :2], np.full(len(pixels), z)])


def _enclosed_pixels(contour: Floats) -> Floats:
    """Return the x and y of the pixels strictly inside a contour, as LIDC's contours run just outside the nodule."""
    corner = contour.min(0)
    vertices = (contour - corner).round().astype(np.int32)
    canvas = np.zeros(vertices.max(0)[::-1] + 1, np.uint8)
    cv2.fillPoly(canvas, [vertices], color=(1,))
    cv2.polylines(canvas, [vertices], isClosed=True, color=(0,))
    return np.argwhere(canvas)[:, ::-1] + corner


def _group_overlapping(outlines: Sequence[LidcAnnotation]) -> Iterator[list[LidcAnnotation]]:
    """Yield the groups of outlines whose equivalent spheres overlap, directly or through others."""
    if not outlines:
        return
    centres = np.array([outline.centre for outline in outlines])
    radii = np.array([outline.diameter_mm for outline in outlines]) / 2
    num_groups, group_indices = connected_components(cdist(centres, centres) < radii + radii[:, None])
    for group in range(num_groups):
        yield [outlines[index] for index in np.flatnonzero(group_indices == group).tolist()]


def _merge_readers(outlines: Sequence[LidcAnnotation], min_readers: int) -> ReferenceNodule:
    """Return one nodule with the outlines' mean centre, mean diameter and median texture."""
    x, y, z = np.mean([outline.centre for outline in outlines], 0)
    diameter_mm = np.array([outline.diameter_mm for outline in outlines]).mean()
    textures = [outline.texture for outline in outlines if not np.isnan(outline.texture)]
    ground_glass = float(np.median(textures) <= MAX_GROUND_GLASS_TEXTURE) if textures else np.nan
    num_readers = len({outline.reader for outline in outlines})
    return ReferenceNodule(x, y, z, diameter_mm, ground_glass, num_readers, is_relevant=num_readers >= min_readers)
