"""Reading annotated nodules: LIDC-IDRI's XML, LUNA16's tables, and textures."""

import numpy as np
import pytest
import SimpleITK as sitk
from sample_data import write_table
from sample_scans import SERIES_UID, write_dicom_series

from wsi_ipf import InputError
from wsi_ipf.ct.nodules.downloads import read_download_rows
from wsi_ipf.ct.nodules.reference import is_ground_glass, read_lidc_nodules, read_reference_nodules
from wsi_ipf.ct.scans.scan import AcquisitionInfo, Scan
from wsi_ipf.ct.table import ScanRow


def blank_scan(spacing=(2, 1, 1), **fields):
    return Scan(np.zeros((20, 60, 60), np.int16), np.array(spacing, float), np.zeros(3), np.eye(3), **fields)


def lidc_xml(sessions):
    def roi(left, side, inclusion="TRUE"):
        corners = [(left, left), (left + side, left), (left + side, left + side), (left, left + side)]
        edges = "".join(f"<edgeMap><xCoord>{x}</xCoord><yCoord>{y}</yCoord></edgeMap>" for x, y in corners)
        return f"<roi><imageZposition>10</imageZposition><inclusion>{inclusion}</inclusion>{edges}</roi>"

    def nodule(parts):
        texture = "<characteristics><texture>1</texture></characteristics>"
        return f"<unblindedReadNodule>{texture}{''.join(roi(*part) for part in parts)}</unblindedReadNodule>"

    body = "".join(f"<readingSession>{''.join(map(nodule, nodules))}</readingSession>" for nodules in sessions)
    header = f"<ResponseHeader><SeriesInstanceUid>{SERIES_UID}</SeriesInstanceUid></ResponseHeader>"
    return f'<LidcReadMessage xmlns="http://www.nih.gov">{header}{body}</LidcReadMessage>'


def test_lidc_readers_are_counted_and_exclusions_are_cut_out(tmp_path):
    ring = [(10, 10), (13, 4, "FALSE")]
    path = tmp_path / "a.xml"
    path.write_text(lidc_xml([[ring, [(40, 6)]], [ring], [ring], []]))
    agreed, lone = read_lidc_nodules(path, blank_scan(acquisition=AcquisitionInfo(series=SERIES_UID)), 3)
    assert agreed == pytest.approx((15, 15, 10, np.cbrt((81 - 9) * 2 * 6 / np.pi), 1, 3, True))
    assert lone.readers == 1
    assert not lone.is_relevant
    with pytest.raises(InputError, match="Give the DICOM series"):
        read_lidc_nodules(path, blank_scan(), 3)
    with pytest.raises(InputError, match="another series"):
        read_lidc_nodules(path, blank_scan(acquisition=AcquisitionInfo(series="1.2")), 3)


def test_downloaded_folders_become_tables(tmp_path):
    write_dicom_series(tmp_path / "lidc/LIDC-IDRI-0042/study/series", blank_scan())
    (tmp_path / "lidc/069.xml").write_text(lidc_xml([]))
    (row,) = read_download_rows(tmp_path / "lidc")
    assert row.case == "LIDC-IDRI-0042"
    assert row.files["nodules"].name == "069.xml"

    (tmp_path / "luna/subset0").mkdir(parents=True)
    sitk.WriteImage(blank_scan().to_sitk(blank_scan().hu), tmp_path / f"luna/subset0/{SERIES_UID}.mhd")
    header = ("seriesuid", "coordX", "coordY", "coordZ", "diameter_mm")
    write_table(tmp_path / "luna/annotations.csv", [(SERIES_UID, 1, 2, 3, 6.5), ("1.2", 0, 0, 0, 9)], header)
    write_table(tmp_path / "luna/annotations_excluded.csv", [(SERIES_UID, 4, 5, 6, -1)], header)
    (row,) = read_download_rows(tmp_path / "luna")
    assert [(*nodule[:4], nodule.is_relevant) for nodule in read_reference_nodules(row, blank_scan(), 3)] == [
        (1, 2, 3, 6.5, True),
        (4, 5, 6, 10, False),
    ]
    assert SERIES_UID not in row.case + row.name


@pytest.mark.parametrize(
    ("text", "expected"), [("1", True), ("2.0", True), ("2,5", False), ("GGO", True), ("Part-solid", False)]
)
def test_textures_are_ratings_or_names(text, expected):
    assert is_ground_glass(ScanRow("a", {}, {"texture": text})) == expected
