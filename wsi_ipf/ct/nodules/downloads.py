"""A downloaded LUNA16 or LIDC-IDRI folder as the rows of a table, with each scan's patient as its case."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from wsi_ipf.core.errors import InputError, Problem, raise_if_problems
from wsi_ipf.core.names import canonical_name, preferred_spellings
from wsi_ipf.core.progress import pluralise
from wsi_ipf.core.tables import TABLE_SUFFIXES, read_table_any_layout
from wsi_ipf.ct.nodules.blobs import BlobRanker
from wsi_ipf.ct.nodules.reference import lidc_series_uid, parse_lidc_xml
from wsi_ipf.ct.scans.reader import errors_with_path, redact_uids, scan_stem
from wsi_ipf.ct.scans.series import dicom_tag_errors, read_dicom_header, series_uid
from wsi_ipf.ct.table import ScanRow, assign_scan_names

UNANNOTATED_SERIES = "unread"  # the name of a cell that flags a series which has no XML
LUNA16_MASK_FOLDER = "seg-lungs-LUNA16"
LIDC_PATIENT_ID = re.compile(r"LIDC-IDRI-\d{4}")
REDACTED_UID = re.compile(r"scan-[0-9a-f]{8}")  # as `redact_uids` writes one
# The archive's tables of a collection: the one that comes with a download, and its two digests.
METADATA_NAME = re.compile(r"(?!\.|~\$).*(meta.?data|digest)", re.IGNORECASE)
METADATA_COLUMNS = (("subject_id", "series_uid"), ("patient_id", "series_uid"), ("patient_id", "series_instance_uid"))


def read_download_rows(folder: Path) -> list[ScanRow]:
    """Return a row for each CT scan anywhere in the folder, and raise `InputError` if it holds neither collection."""
    files = [
        Path(parent) / name for parent, _, names in sorted(os.walk(folder, followlinks=True)) for name in sorted(names)
    ]
    patients = read_series_patients(files)
    luna16_scans = [path for path in files if path.suffix == ".mhd" and path.parent.name != LUNA16_MASK_FOLDER]
    first_by_name = {path.name: path for path in reversed(files)}
    if luna16_scans and "annotations.csv" in first_by_name:
        rows = _make_luna16_rows(folder, luna16_scans, first_by_name, patients)
    else:
        rows = _make_lidc_rows(folder, files, patients)
    if not any("nodules" in row.files for row in rows):
        cause = "holds neither LUNA16 (annotations.csv and .mhd files) nor LIDC-IDRI (DICOM and XML)."
        raise InputError(Problem(folder, cause, "For other scans, give a table."))
    return assign_scan_names(rows)


def _make_luna16_rows(
    folder: Path, scans: Sequence[Path], files_by_name: Mapping[str, Path], patients: Mapping[str, str]
) -> list[ScanRow]:
    """Return a row for each scan, whose file is named after its series. Without metadata, that is also its case."""
    annotations = {"nodules": files_by_name["annotations.csv"]}
    if "annotations_excluded.csv" in files_by_name:
        annotations["ignore"] = files_by_name["annotations_excluded.csv"]
    unlisted = [scan for scan in scans if scan_stem(scan) not in patients]
    if patients and unlisted:
        cause = (
            f"its metadata lacks {len(unlisted)} of its {pluralise(len(scans), 'scan')}, such as "
            f"{unlisted[0].name}, so their patients are unknown."
        )
        raise InputError(Problem(folder, cause, "Give the metadata of the whole of LIDC-IDRI."))
    rows = []
    for scan in scans:
        series = scan_stem(scan)
        case = redact_uids(patients.get(series, series))
        rows.append(ScanRow(case, {"path": scan, **annotations}))
    return rows


def _make_lidc_rows(folder: Path, files: Sequence[Path], patients: Mapping[str, str]) -> list[ScanRow]:
    """Return a row for each CT series. Its case comes from its path, or the metadata, or else its folder's name."""
    readings = _find_lidc_readings(files)
    one_file_by_folder = {path.parent: path for path in files if path.suffix.lower() == ".dcm"}
    rows = []
    for series_folder, path in one_file_by_folder.items():
        with errors_with_path(series_folder), dicom_tag_errors():
            header = read_dicom_header(path)
            if header is None or header.get("Modality") != "CT":
                continue
            series = series_uid(header)
        id_in_path = LIDC_PATIENT_ID.search(str(series_folder.relative_to(folder.parent)))
        case = id_in_path[0] if id_in_path else redact_uids(patients.get(series) or series_folder.name)
        if series in readings:
            rows.append(ScanRow(case, {"path": series_folder, "nodules": readings[series]}))
        else:
            rows.append(ScanRow(case, {"path": series_folder}, {UNANNOTATED_SERIES: ""}))
    return rows


def _find_lidc_readings(files: Sequence[Path]) -> dict[str, Path]:
    """Return the XML files of CT readings, by series UID. The collection's other XML files are of radiographs."""
    return {
        lidc_series_uid(parse_lidc_xml(path)): path
        for path in files
        if path.suffix.lower() == ".xml" and b"<LidcReadMessage" in path.read_bytes()
    }


def read_series_patients(files: Sequence[Path]) -> dict[str, str]:
    """Return the patient of each series UID, from those of the files that are tables of metadata."""
    patients: dict[str, str] = {}
    for path in files:
        if path.suffix.lower() in TABLE_SUFFIXES and METADATA_NAME.match(path.name):
            _add_metadata(path, patients)
    spellings = preferred_spellings(patients.values())
    return {series: spellings[patient] for series, patient in patients.items()}


def _add_metadata(path: Path, patients: dict[str, str]) -> None:
    """Add one table's series to `patients`, and raise `InputError` if it leaves any series' patient in doubt."""
    records = read_table_any_layout(path, METADATA_COLUMNS)
    if not records:
        raise_if_problems(["it has no rows; download it again"], path)
    problems = []
    for line, cells in records:
        patient, series = cells.values()
        if not series:
            continue
        if not patient:
            cause = f"row {line} names no patient"
            remedy = "fill it in or delete the row"
            problems.append(Problem(None, cause, remedy, kind="no patient", row=line, inline=True))
            continue
        known_patient = patients.setdefault(series, patient)
        if canonical_name(known_patient) != canonical_name(patient):
            cause = f"row {line} gives a series of {known_patient} to {patient}"
            problems.append(
                Problem(None, cause, "correct one", kind="series under two patients", row=line, inline=True)
            )
    raise_if_problems(problems, path)


def has_unknown_patient(row: ScanRow) -> bool:
    """Return whether a scan comes from a download, and is a case of its own because no patient id was found."""
    if row.line:
        return False
    is_named_after_scan = row.case == redact_uids(scan_stem(row.files["path"]))
    return is_named_after_scan and not LIDC_PATIENT_ID.fullmatch(row.case)


def may_be_ranker_training_case(case: str) -> bool:
    """Return whether the blob ranker may have been trained on a case.

    That includes any case that is named after a series, as those of LUNA16 are without the metadata.
    """
    training_patients = map(canonical_name, BlobRanker.load_bundled().patients)
    return canonical_name(case) in training_patients or bool(REDACTED_UID.fullmatch(case))
