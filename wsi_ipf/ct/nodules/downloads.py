"""A downloaded LUNA16 or LIDC-IDRI folder as the rows of a table."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from wsi_ipf.core.errors import InputError
from wsi_ipf.ct.nodules.truth import lidc_root, lidc_series
from wsi_ipf.ct.scans.reading import blaming, stem, without_uids
from wsi_ipf.ct.scans.series import header, reading_tags, series_of
from wsi_ipf.ct.table import ScanRow, named

UNREAD = "unread"  # a cell that marks a series which has no XML
LUNA_MASKS = "seg-lungs-LUNA16"


def rows_in(folder: Path) -> list[ScanRow]:
    files = [
        Path(parent) / name for parent, _, names in sorted(os.walk(folder, followlinks=True)) for name in sorted(names)
    ]
    scans = [path for path in files if path.suffix == ".mhd" and path.parent.name != LUNA_MASKS]
    tables = {path.name: path for path in reversed(files)}
    if scans and "annotations.csv" in tables:
        marks = {"nodules": tables["annotations.csv"]}
        marks |= {"ignore": tables["annotations_excluded.csv"]} if "annotations_excluded.csv" in tables else {}
        return named([ScanRow(without_uids(stem(scan)), {"path": scan, **marks}) for scan in scans])

    readings, rows = dict(_readings(files)), []
    for series, first in {path.parent: path for path in files if path.suffix.lower() == ".dcm"}.items():
        with blaming(series), reading_tags():
            image = header(first)
            if image is None or image.get("Modality") != "CT":
                continue
            reading = readings.get(series_of(image))
        patient = re.search(r"LIDC-IDRI-\d{4}", str(series.relative_to(folder.parent)))
        case = patient[0] if patient else without_uids(series.name)
        if reading:
            rows.append(ScanRow(case, {"path": series, "nodules": reading}))
        else:
            rows.append(ScanRow(case, {"path": series}, {UNREAD: ""}))
    if not any("nodules" in row.files for row in rows):
        raise InputError(
            f"{folder}: holds neither LUNA16 (annotations.csv and .mhd files) nor LIDC-IDRI (DICOM and XML). "
            "For other scans, give a table."
        )
    return named(rows)


def _readings(files: list[Path]) -> Iterator[tuple[str, Path]]:
    for path in files:
        if path.suffix.lower() == ".xml" and b"<LidcReadMessage" in path.read_bytes():  # the rest are of radiographs
            yield lidc_series(lidc_root(path)), path
