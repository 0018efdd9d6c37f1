"""The reference standard for nodules: tables, label maps, and downloads of LUNA16 and LIDC-IDRI."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import cv2
import numpy as np
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import InputError, Problem, raise_if_problems
from wsi_ipf.core.files import parse_xml, read_document
from wsi_ipf.core.names import canonical_name, preferred_spellings
from wsi_ipf.core.progress import pluralise
from wsi_ipf.core.tables import TABLE_SUFFIXES, TableRecord, parse_number_cell, read_table_any_layout
from wsi_ipf.ct.annotations import (
    LUNA16_COLUMNS,
    NODULE_COLUMNS,
    SERIES_COLUMN,
    LabelVocabulary,
    annotation_errors,
    read_labelled_regions,
    read_nodule_table,
)
from wsi_ipf.ct.nodules.blobs import BlobRanker
from wsi_ipf.ct.scans.reader import UID_PATTERN, errors_with_path, redact_uids, scan_stem
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.scans.series import dicom_tag_errors, read_dicom_header, series_uid
from wsi_ipf.ct.scans.volumes import is_volume_file
from wsi_ipf.ct.table import ScanRow, assign_scan_names

NODULE_TYPES = LabelVocabulary(("solid", "ground glass"), {"part solid": "solid", "non-solid": "ground glass"})
UNSIZED_MM = 10.0  # the diameter that LUNA16 gives to marks without one
GROUND_GLASS_TEXTURE = 2  # LIDC's scale runs from 1, non-solid, to 5, solid
MAX_ANNOTATIONS, MAX_DIAMETER_MM = 5000, 300

UNANNOTATED_SERIES = "unread"  # a cell that marks a series which has no XML
LUNA_MASKS = "seg-lungs-LUNA16"
PATIENT = re.compile(r"LIDC-IDRI-\d{4}")
# The archive's tables of a collection: the one that comes with a download, and its two digests.
METADATA_NAME = re.compile(r"(?!\.|~\$).*(meta.?data|digest)", re.IGNORECASE)
METADATA_COLUMNS = (("subject_id", "series_uid"), ("patient_id", "series_uid"), ("patient_id", "series_instance_uid"))


class ReferenceNodule(NamedTuple):
    x: float
    y: float
    z: float
    diameter_mm: float
    ground_glass: float = np.nan  # 1, 0, or unknown
    readers: float = np.nan
    counts: bool = True  # if not, a finding on it is neither right nor wrong


class LidcAnnotation(NamedTuple):
    """What one reader of LIDC-IDRI drew."""

    reader: int
    centre: Floats
    diameter_mm: float | None  # None for a point
    texture: float = np.nan


def read_reference_nodules(row: ScanRow, scan: Scan, min_readers: int) -> list[ReferenceNodule]:
    def of(path: Path) -> list[ReferenceNodule]:
        if is_volume_file(path):
            return _from_label_map(path, scan)
        if path.suffix.lower() == ".xml":
            return read_lidc_nodules(path, scan, min_readers)
        return read_tabulated_nodules(path, row, scan.acquisition.series)

    ignored = [nodule._replace(counts=False) for nodule in of(row.files["ignore"])] if "ignore" in row.files else []
    return (of(row.files["nodules"]) if "nodules" in row.files else []) + ignored


def read_tabulated_nodules(path: Path, row: ScanRow, series: str = "") -> list[ReferenceNodule]:
    """`series` is the UID of a scan that is DICOM."""
    with annotation_errors(path):
        table, name = read_nodule_table(path), scan_stem(row.files["path"])
        if table.key_column == SERIES_COLUMN:
            if not series and not row.files["path"].is_dir() and not UID_PATTERN.fullmatch(name):
                raise ValueError("its rows go by series UID, so a scan must be DICOM, or keep that UID as its name")
            return [_listed(record, LUNA16_COLUMNS) for record in table.rows_for(series, name)]
        if not (own := table.rows_for(row.case)) and table.records:
            raise ValueError(
                Problem(
                    None,
                    f"it has no rows for case {row.case}. If that scan has no nodule, leave `nodules` empty",
                    kind="no rows for the case",
                )
            )
        return [_listed(record, NODULE_COLUMNS) for record in own]


def _listed(record: TableRecord, columns: Sequence[str]) -> ReferenceNodule:
    x, y, z, diameter = (parse_number_cell(record, column) for column in columns[:4])
    diameter = UNSIZED_MM if diameter == -1 else diameter
    if not 0 < diameter <= MAX_DIAMETER_MM:
        raise ValueError(Problem(None, f"`diameter_mm` must be above 0 and at most {MAX_DIAMETER_MM}", row=record.line))
    label = record.cells["label"]
    return ReferenceNodule(x, y, z, diameter, NODULE_TYPES.class_index(label, ()) if label.strip("-") else np.nan)


def parse_lidc_xml(path: Path) -> Element:
    with annotation_errors(path):
        root = parse_xml(io.BytesIO(read_document(path)))
        if not root.tag.endswith("LidcReadMessage"):
            raise ValueError("it is not the XML of an LIDC-IDRI CT reading")
        return root


def lidc_series_uid(root: Element) -> str:
    return root.findtext("{*}ResponseHeader/{*}SeriesInstanceUid", "").strip()


def read_lidc_nodules(path: Path, scan: Scan, min_readers: int) -> list[ReferenceNodule]:
    """Outlines that overlap are one nodule, which counts if enough readers drew it. LUNA16 ignores the rest too."""
    root = parse_lidc_xml(path)
    with annotation_errors(path):
        if not scan.acquisition.series:
            raise ValueError("its outlines are in DICOM pixels, which a conversion can flip. Give the DICOM series")
        if scan.acquisition.series != lidc_series_uid(root):
            raise ValueError("it describes another series. Check the `nodules` column")
        annotations = [
            drawn
            for reader, session in enumerate(root.iterfind("{*}readingSession"))
            for drawn in _annotations(session, reader, scan)
        ]
        if len(annotations) > MAX_ANNOTATIONS:
            raise ValueError(f"it is over the limit of {MAX_ANNOTATIONS:,} annotations")
    annotations = [drawn for drawn in annotations if scan.contains(drawn.centre)]  # a slab holds only some
    outlined = [drawn for drawn in annotations if drawn.diameter_mm]
    pointed_at = [drawn.centre for drawn in annotations if not drawn.diameter_mm]
    ignored = [ReferenceNodule(x, y, z, UNSIZED_MM, counts=False) for x, y, z in pointed_at]
    return ignored + [_agreed(group, min_readers) for group in _overlapping(outlined)]


def _overlapping(outlined: Sequence[LidcAnnotation]) -> Iterator[list[LidcAnnotation]]:
    centres = np.reshape([drawn.centre for drawn in outlined], (-1, 3))
    radii = np.array([drawn.diameter_mm for drawn in outlined]) / 2
    count, groups = connected_components(cdist(centres, centres) < radii + radii[:, None]) if outlined else (0, [])
    for group in range(count):
        yield [drawn for drawn, number in zip(outlined, groups, strict=True) if number == group]


def _agreed(group: Sequence[LidcAnnotation], min_readers: int) -> ReferenceNodule:
    x, y, z = np.mean([drawn.centre for drawn in group], 0)
    diameter = np.array([drawn.diameter_mm for drawn in group]).mean()
    textures = [drawn.texture for drawn in group if not np.isnan(drawn.texture)]
    ground_glass = float(np.median(textures) <= GROUND_GLASS_TEXTURE) if textures else np.nan
    readers = len({drawn.reader for drawn in group})
    return ReferenceNodule(x, y, z, diameter, ground_glass, readers, readers >= min_readers)


def _annotations(session: Element, reader: int, scan: Scan) -> Iterator[LidcAnnotation]:
    def positions(element: Element, points: Floats) -> Floats:
        placed = scan.index_to_lps(scan.from_file_indices(np.column_stack([points, np.zeros(len(points))])))
        return np.column_stack([placed[:, :2], np.full(len(points), float(element.findtext("{*}imageZposition", "")))])

    def pixels(element: Element, tag: str) -> Floats:
        found = [[float(point.findtext(f"{{*}}{axis}Coord", "")) for axis in "xy"] for point in element.iterfind(tag)]
        if not found or not (np.abs(found) <= max(scan.hu.shape)).all():
            raise ValueError("a mark has no points, or points beyond the image")
        return np.array(found)

    for other in session.iterfind("{*}nonNodule"):
        yield LidcAnnotation(reader, positions(other, pixels(other, "{*}locus"))[0], None)
    for nodule in session.iterfind("{*}unblindedReadNodule"):
        outlines = [(roi, pixels(roi, "{*}edgeMap")) for roi in nodule.iterfind("{*}roi")]
        inside = [positions(roi, _enclosed(points)) for roi, points in outlines]
        signs = [-1 if roi.findtext("{*}inclusion", "").strip().upper() == "FALSE" else 1 for roi, _ in outlines]
        voxels = sum(sign * len(points) for sign, points in zip(signs, inside, strict=True))
        if voxels <= 0:
            yield LidcAnnotation(reader, positions(*outlines[0]).mean(0), None)
            continue
        centre = sum(sign * points.sum(0) for sign, points in zip(signs, inside, strict=True)) / voxels
        texture = float(nodule.findtext("{*}characteristics/{*}texture") or "nan")
        yield LidcAnnotation(reader, np.asarray(centre), equivalent_diameter_mm(voxels * scan.voxel_ml), texture)


def _enclosed(outline: Floats) -> Floats:
    """The pixels, as x and y, inside a contour. LIDC's contours run just outside what they mark."""
    corner = outline.min(0)
    points = (outline - corner).round().astype(np.int32)
    canvas = np.zeros(points.max(0)[::-1] + 1, np.uint8)
    cv2.polylines(cv2.fillPoly(canvas, [points], (1,)), [points], True, (0,))
    return np.argwhere(canvas)[:, ::-1] + corner


def equivalent_diameter_mm(ml: float) -> float:
    return float(np.cbrt(6000 * ml / np.pi))


def _from_label_map(path: Path, scan: Scan) -> list[ReferenceNodule]:
    kinds = read_labelled_regions(path, scan, NODULE_TYPES, ())
    parts, nodules = ndimage.label(kinds, np.ones((3, 3, 3)))[0], []
    for voxels in ndimage.value_indices(parts, ignore_value=0).values():
        x, y, z = scan.index_to_lps(np.mean(voxels, 1))
        nodules.append(
            ReferenceNodule(
                x, y, z, equivalent_diameter_mm(len(voxels[0]) * scan.voxel_ml), float((kinds[voxels] == 2).all())
            )
        )
    return nodules


def is_ground_glass(row: ScanRow) -> bool:
    """`texture` is a rating on LIDC-IDRI's scale, or a kind's name."""
    text = row.cells["texture"]
    try:
        if not any(character.isdigit() for character in text):
            return NODULE_TYPES.names[NODULE_TYPES.class_index(text, ())] == "ground glass"
        if 1 <= (rating := parse_number_cell(TableRecord(row.line, {"texture": text}), "texture")) <= 5:
            return rating <= GROUND_GLASS_TEXTURE
    except ValueError:
        pass
    raise InputError(
        Problem(
            None,
            f"`texture` is {text!r}",
            "give 1 (ground glass) to 5 (solid), or ground glass, part solid or solid",
            kind="invalid texture",
        )
    )


def read_download_rows(folder: Path) -> list[ScanRow]:
    files = [
        Path(parent) / name for parent, _, names in sorted(os.walk(folder, followlinks=True)) for name in sorted(names)
    ]
    scans = [path for path in files if path.suffix == ".mhd" and path.parent.name != LUNA_MASKS]
    tables, patients = {path.name: path for path in reversed(files)}, read_series_patients(files)
    if scans and "annotations.csv" in tables:
        marks = {"nodules": tables["annotations.csv"]}
        marks |= {"ignore": tables["annotations_excluded.csv"]} if "annotations_excluded.csv" in tables else {}
        if patients and (unlisted := [scan for scan in scans if scan_stem(scan) not in patients]):
            raise InputError(
                Problem(
                    folder,
                    f"its metadata lacks {len(unlisted)} of its {pluralise(len(scans), 'scan')}, such as "
                    f"{unlisted[0].name}, so their patients are unknown.",
                    "Give the metadata of the whole of LIDC-IDRI.",
                )
            )
        cases = [redact_uids(patients.get(scan_stem(scan), scan_stem(scan))) for scan in scans]
        return assign_scan_names(
            [ScanRow(case, {"path": scan, **marks}) for case, scan in zip(cases, scans, strict=True)]
        )

    readings, rows = dict(_readings(files)), []
    for series, first in {path.parent: path for path in files if path.suffix.lower() == ".dcm"}.items():
        with errors_with_path(series), dicom_tag_errors():
            image = read_dicom_header(first)
            if image is None or image.get("Modality") != "CT":
                continue
            reading, listed = readings.get(series_uid(image)), patients.get(series_uid(image))
        patient = PATIENT.search(str(series.relative_to(folder.parent)))
        case = patient[0] if patient else redact_uids(listed or series.name)
        if reading:
            rows.append(ScanRow(case, {"path": series, "nodules": reading}))
        else:
            rows.append(ScanRow(case, {"path": series}, {UNANNOTATED_SERIES: ""}))
    if not any("nodules" in row.files for row in rows):
        raise InputError(
            Problem(
                folder,
                "holds neither LUNA16 (annotations.csv and .mhd files) nor LIDC-IDRI (DICOM and XML).",
                "For other scans, give a table.",
            )
        )
    return assign_scan_names(rows)


def has_unknown_patient(row: ScanRow) -> bool:
    """Whether it comes from a download, and stands as its own case for want of an id."""
    return not row.line and row.case == redact_uids(scan_stem(row.files["path"])) and not PATIENT.fullmatch(row.case)


def may_be_ranker_training_case(case: str) -> bool:
    """Also if the case is named after a series, as those of LUNA16 are without the metadata."""
    return canonical_name(case) in map(canonical_name, BlobRanker.load_bundled().patients) or bool(
        re.fullmatch(r"scan-[0-9a-f]{8}", case)
    )


def read_series_patients(files: list[Path]) -> dict[str, str]:
    """By series UID, from any of these files that is a table of metadata."""
    patients: dict[str, str] = {}
    for path in files:
        if path.suffix.lower() not in TABLE_SUFFIXES or not METADATA_NAME.match(path.name):
            continue
        problems, records = [], read_table_any_layout(path, METADATA_COLUMNS)
        for line, cells in records:
            patient, series = cells.values()
            if series and not patient:
                problems.append(
                    Problem(
                        None,
                        f"row {line} names no patient",
                        "fill it in or delete the row",
                        kind="no patient",
                        row=line,
                        inline=True,
                    )
                )
            elif series and canonical_name(patients.setdefault(series, patient)) != canonical_name(patient):
                problems.append(
                    Problem(
                        None,
                        f"row {line} gives a series of {patients[series]} to {patient}",
                        "correct one",
                        kind="series under two patients",
                        row=line,
                        inline=True,
                    )
                )
        raise_if_problems(problems if records else ["it has no rows; download it again"], path)
    usual = preferred_spellings(patients.values())
    return {series: usual[patient] for series, patient in patients.items()}


def _readings(files: list[Path]) -> Iterator[tuple[str, Path]]:
    for path in files:
        if path.suffix.lower() == ".xml" and b"<LidcReadMessage" in path.read_bytes():  # the rest are of radiographs
            yield lidc_series_uid(parse_lidc_xml(path)), path
