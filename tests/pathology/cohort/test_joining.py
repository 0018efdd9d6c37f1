"""cohort init."""

import pytest
from sample_data import write_table

import wsi_ipf
from wsi_ipf.pathology.cohort.table import read_cohort


def test_init_joins_by_whole_ids_and_lists_the_rest(tmp_path, run):
    names = ["P1_HE.svs", "p1-b.czi", "P10_HE.svs", "P2/scan.ndpi", "P11.svs", "P1 P2.svs"]
    for name in [*names, "P1_HE.geojson", "p1-b.cz", "regions/P10_HE.xml", "P2/scan.ndpi.ndpa", "stray.geojson"]:
        (tmp_path / "slides" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "slides" / name).touch()
    sheet = write_table(
        tmp_path / "sheet.csv", [("P1", "IPF"), ("P10", "NSIP"), ("P2", "ipf"), ("P3", "COP")], ("Case", "Label")
    )
    arguments = ("cohort", "init", tmp_path / "slides", "--labels", sheet, "-o", tmp_path / "tables/cohort.csv")
    status, text = run(*arguments)
    rows, problems = read_cohort(tmp_path / "tables/cohort.csv")
    assert {(row.case, row.label, row.path.name, row.roi.name) for row in rows} == {
        ("P1", "IPF", "P1_HE.svs", "P1_HE.geojson"),
        ("P1", "IPF", "p1-b.czi", "p1-b.cz"),
        ("P10", "NSIP", "P10_HE.svs", "P10_HE.xml"),
        ("P2", "IPF", "scan.ndpi", "scan.ndpi.ndpa"),
    }
    assert (status, problems, text.count("Not matched")) == (1, [], 4)
    assert all(name in text for name in ("P11.svs", "cases P1 and P2", "stray.geojson", "case P3"))
    status, printed = run(*arguments)
    assert status == 2, printed


def test_init_never_takes_a_block_number_or_part_of_an_id_for_a_patient(tmp_path):
    for name in ("case_1.svs", "2_1.svs", "17_2.svs", "batch2/18.svs", "3/scan1b.svs", "P2-1_HE.svs", "2024_007.svs"):
        (tmp_path / "slides" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "slides" / name).touch()
    rows = [*((case, "IPF") for case in ("1", "2", "3", "007", "P2")), ("P2-1", "")]
    joined = wsi_ipf.init_cohort(
        tmp_path / "slides", write_table(tmp_path / "s.csv", rows, ("case", "label")), tmp_path / "c.csv"
    )
    assert {row.path.name: row.case for row in joined.rows} == {
        "case_1.svs": "1",
        "2_1.svs": "2",
        "2024_007.svs": "007",
    }


def test_init_finds_ids_whose_zeros_a_spreadsheet_has_changed(tmp_path):
    names = {"007_HE.svs": "7", "P-009.svs": "P9", "1013.svs": "1013.0", "P2-01.svs": "P2-1", "P2.svs": "P2"}
    (tmp_path / "slides").mkdir()
    for name in (*names, "17_007.svs"):
        (tmp_path / "slides" / name).touch()
    sheet = write_table(tmp_path / "s.csv", [(case, "IPF") for case in names.values()], ("case", "label"))
    joined = wsi_ipf.init_cohort(tmp_path / "slides", sheet, tmp_path / "c.csv")
    assert {row.path.name: row.case for row in joined.rows} == names


def test_init_refuses_a_patient_at_two_sites(tmp_path):
    rows = [("P1", "IPF", site) for site in ("Leeds", "LEEDS", "York")]
    with pytest.raises(wsi_ipf.InputError, match=r"a problem:\n.*two values of `site` \(row 2, row 4\)"):
        wsi_ipf.init_cohort(
            tmp_path, write_table(tmp_path / "s.csv", rows, ("case", "label", "site")), tmp_path / "c.csv"
        )
