"""The patients of a download: LUNA16 names none, but the metadata of LIDC-IDRI does."""

import pytest
from sample_data import write_table

from wsi_ipf import InputError
from wsi_ipf.ct.nodules.downloads import read_download_rows
from wsi_ipf.ct.nodules.method import NodulesMethod

SERIES = [f"1.3.6.1.4.1.14519.5.2.1.{index}" for index in range(3)]
PATIENTS = ["LIDC-IDRI-0132", "LIDC-IDRI-0132", "LIDC-IDRI-0007"]


@pytest.fixture
def luna(tmp_path):
    for series in SERIES:
        (tmp_path / f"{series}.mhd").touch()
    (tmp_path / "annotations.csv").touch()
    return tmp_path


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("metadata.csv", ("Subject ID", "Series UID")),
        ("LIDC-IDRI_MetaData.csv", ("Patient Id", "Series UID")),
        ("nbia-digest.csv", ("PatientID", "SeriesInstanceUID")),
    ],
)
def test_two_scans_of_a_patient_are_one_case(luna, name, header):
    write_table(luna / name, zip(PATIENTS, SERIES, strict=True), header)
    rows = read_download_rows(luna)
    assert [row.case for row in rows] == PATIENTS
    assert NodulesMethod({}).warnings(rows) == []


def test_without_metadata_the_report_says_that_patients_may_straddle_folds(luna):
    (warning,) = NodulesMethod({}).warnings(read_download_rows(luna))
    assert "two scans" in warning


@pytest.mark.parametrize(
    ("rows", "cause"),
    [([(PATIENTS[0], SERIES[0])], "lacks 2 of its 3"), ([("a", SERIES[0]), ("b", SERIES[0])], "row 3 gives a series")],
)
def test_metadata_that_leaves_a_patient_in_doubt_is_refused(luna, rows, cause):
    write_table(luna / "metadata.csv", rows, ("Subject ID", "Series UID"))
    with pytest.raises(InputError, match=cause):
        read_download_rows(luna)
