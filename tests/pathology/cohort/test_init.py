"""`cohort init` joins slides to a sheet's patients, by ids and patterns."""

import pytest
from sample_data import read_rows, write_table

import wsi_ipf
from wsi_ipf.pathology.cohort.table import read_cohort


def touch_scans(tmp_path, *names):
    for name in names:
        (tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "scans" / name).touch()
    return tmp_path / "scans"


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
    assert status == 1
    assert problems == []
    assert text.count("Not matched") == 4
    for name in ("P11.svs", "cases P1 and P2", "stray.geojson", "case P3"):
        assert name in text
    status, printed = run(*arguments)
    assert status == 2, printed


def test_init_never_takes_a_block_number_or_part_of_an_id_for_a_patient(tmp_path):
    for name in ("case_1.svs", "2_1.svs", "17_2.svs", "batch2/18.svs", "3/scan1b.svs", "P2-1_HE.svs", "2024_007.svs"):
        (tmp_path / "slides" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "slides" / name).touch()
    rows = [*((case, "IPF") for case in ("1", "2", "3", "007", "P2")), ("P2-1", "")]
    result = wsi_ipf.init_cohort(
        tmp_path / "slides", write_table(tmp_path / "s.csv", rows, ("case", "label")), tmp_path / "c.csv"
    )
    assert {row.path.name: row.case for row in result.rows} == {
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
    result = wsi_ipf.init_cohort(tmp_path / "slides", sheet, tmp_path / "c.csv")
    assert {row.path.name: row.case for row in result.rows} == names


def test_init_refuses_a_patient_at_two_sites(tmp_path):
    rows = [("P1", "IPF", site) for site in ("Leeds", "LEEDS", "York")]
    with pytest.raises(wsi_ipf.InputError, match=r"a problem:\n.*two values of `site` \(row 2, row 4\)"):
        wsi_ipf.init_cohort(
            tmp_path, write_table(tmp_path / "s.csv", rows, ("case", "label", "site")), tmp_path / "c.csv"
        )


def test_the_result_unpacks_into_rows_and_messages_and_prints_a_summary(tmp_path):
    folder = touch_scans(tmp_path, "P1_a.svs", "P1_b.svs")
    sheet = write_table(tmp_path / "s.csv", [("P1", "IPF"), ("P2", "NSIP")], ("case", "label"))
    result = wsi_ipf.init_cohort(folder, sheet, tmp_path / "c.csv")
    rows, unmatched = result
    assert [row.path.name for row in rows] == ["P1_a.svs", "P1_b.svs"]
    assert unmatched == ["case P2: has no slide"]
    assert result._fields == ("rows", "unmatched")
    assert repr(result) == "CohortMatch(2 slides of 1 case, 1 unmatched)"


def test_other_columns_are_carried_over_and_never_taken_for_the_tables_own(tmp_path, run):
    header = ("ID", "Diagnosis", "Hospital", "Site", "Age (years)", "Notes", "MPP")
    rows = [
        ("P1", "IPF", "Leeds", "upper", "67", "two\nlines", "9"),
        ("P1", "IPF", "", "lower", "", "", "9"),
        ("P2", "NSIP", "York", "upper", "58,5", "=1+1", "#N/A"),
    ]
    sheet = write_table(tmp_path / "sheet.csv", rows, header)
    folder = touch_scans(tmp_path, "P1.svs", "P2.svs")
    options = ("--case-column", "id", "--label-column", "Diagnosis", "--site-column", "Hospital")
    status, output = run("cohort", "init", folder, "--labels", sheet, "-o", tmp_path / "c.csv", *options)
    assert status == 0, output
    first, second = read_rows(tmp_path / "c.csv")
    assert list(first) == ["case", "label", "path", "site", "sheet_Site", "Age (years)", "Notes", "sheet_MPP"]
    assert list(first.values()) == ["P1", "IPF", "scans/P1.svs", "Leeds", "upper | lower", "67", "two\nlines", "9"]
    assert second["Age (years)"] == "58,5"
    assert second["Notes"] == "'=1+1"


def test_a_missing_column_lists_those_that_are_there(tmp_path, run):
    (tmp_path / "sheet.csv").write_text("ILD biopsies, 2024\n\nPatient;Diagnosis;Age\nP1;IPF;60,5\n")
    status, output = run("cohort", "init", tmp_path, "--labels", tmp_path / "sheet.csv", "-o", tmp_path / "c.csv")
    assert status == 2, output
    assert "`Patient`, `Diagnosis`, `Age`" in " ".join(output.split())


@pytest.mark.parametrize("pattern", ["*_HE", "*_he*", "*_HE.*", "{case}_HE", "P[12]_H?"])
def test_a_pattern_keeps_other_stains_and_their_regions_out(tmp_path, pattern):
    folder = touch_scans(tmp_path, "P1_HE.svs", "P1_EVG.svs", "P1_EVG.geojson", "more/p2_he.ome.tif", "HE/P2_CD3.svs")
    sheet = write_table(tmp_path / "sheet.csv", [("P1", "IPF"), ("P2", "NSIP")], ("case", "label"))
    result = wsi_ipf.init_cohort(folder, sheet, tmp_path / "c.csv", pattern=pattern)
    assert {row.path.name: row.case for row in result.rows} == {"P1_HE.svs": "P1", "p2_he.ome.tif": "P2"}
    assert result.unmatched == []
    with pytest.raises(wsi_ipf.InputError, match="no slide fits --pattern HE"):
        wsi_ipf.init_cohort(folder, sheet, tmp_path / "d.csv", pattern="HE")


@pytest.mark.parametrize(
    ("options", "cases"),
    [
        ((), ["A/P1_1", "P01_2", "B/P1_1"]),
        (("--pattern", "{case}_*"), ["P1", "P1", "P1"]),
        (("--pattern", "{case}/*"), ["A", "A", "B"]),
    ],
)
def test_without_a_sheet_the_names_give_the_cases(tmp_path, run, options, cases):
    folder = touch_scans(tmp_path, "A/P1_1.svs", "A/P01_2.svs", "B/P1_1.svs")
    status, output = run("cohort", "init", folder, "-o", tmp_path / "c.csv", *options)
    assert status == 0, output
    rows = read_rows(tmp_path / "c.csv")
    assert sorted(row["case"] for row in rows) == sorted(cases)
    assert {row["label"] for row in rows} == {""}


def test_a_sheet_without_diagnoses_still_gives_cases_and_columns(tmp_path, run):
    sheet = write_table(tmp_path / "s.csv", [("P1", "61")], ("case", "age"))
    folder = touch_scans(tmp_path, "P1_a.svs")
    status, output = run(
        "cohort", "init", folder, "--labels", sheet, "--label-column", "none", "-o", tmp_path / "c.csv"
    )
    assert status == 0, output
    assert read_rows(tmp_path / "c.csv") == [{"case": "P1", "label": "", "path": "scans/P1_a.svs", "age": "61"}]
