"""cohort init: the sheet's other columns, patterns, and tables without labels."""

import pytest
from sample_data import read_rows, write_patch_cohort, write_table

import wsi_ipf


def scans(tmp_path, *names):
    for name in names:
        (tmp_path / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "scans" / name).touch()
    return tmp_path / "scans"


def test_other_columns_are_carried_over_and_never_taken_for_the_tables_own(tmp_path, run):
    header = ("ID", "Diagnosis", "Hospital", "Site", "Age (years)", "Notes", "MPP")
    rows = [
        ("P1", "IPF", "Leeds", "upper", "67", "two\nlines", "9"),
        ("P1", "IPF", "", "lower", "", "", "9"),
        ("P2", "NSIP", "York", "upper", "58,5", "=1+1", "#N/A"),
    ]
    sheet, folder = write_table(tmp_path / "sheet.csv", rows, header), scans(tmp_path, "P1.svs", "P2.svs")
    named = ("--case-column", "id", "--label-column", "Diagnosis", "--site-column", "Hospital")
    status, output = run("cohort", "init", folder, "--labels", sheet, "-o", tmp_path / "c.csv", *named)
    assert status == 0, output
    first, second = read_rows(tmp_path / "c.csv")
    assert list(first) == ["case", "label", "path", "site", "sheet_Site", "Age (years)", "Notes", "sheet_MPP"]
    assert list(first.values()) == ["P1", "IPF", "scans/P1.svs", "Leeds", "upper | lower", "67", "two\nlines", "9"]
    assert (second["Age (years)"], second["Notes"]) == ("58,5", "'=1+1")


def test_a_missing_column_lists_those_that_are_there(tmp_path, run):
    (tmp_path / "sheet.csv").write_text("ILD biopsies, 2024\n\nPatient;Diagnosis;Age\nP1;IPF;60,5\n")
    status, output = run("cohort", "init", tmp_path, "--labels", tmp_path / "sheet.csv", "-o", tmp_path / "c.csv")
    assert status == 2, output
    assert "`Patient`, `Diagnosis`, `Age`" in " ".join(output.split())


@pytest.mark.parametrize("pattern", ["*_HE", "*_he*", "*_HE.*", "{case}_HE", "P[12]_H?"])
def test_a_pattern_keeps_other_stains_and_their_regions_out(tmp_path, pattern):
    folder = scans(tmp_path, "P1_HE.svs", "P1_EVG.svs", "P1_EVG.geojson", "more/p2_he.ome.tif", "HE/P2_CD3.svs")
    sheet = write_table(tmp_path / "sheet.csv", [("P1", "IPF"), ("P2", "NSIP")], ("case", "label"))
    joined = wsi_ipf.init_cohort(folder, sheet, tmp_path / "c.csv", pattern=pattern)
    assert {row.path.name: row.case for row in joined.rows} == {"P1_HE.svs": "P1", "p2_he.ome.tif": "P2"}
    assert joined.unmatched == []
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
    folder = scans(tmp_path, "A/P1_1.svs", "A/P01_2.svs", "B/P1_1.svs")
    status, output = run("cohort", "init", folder, "-o", tmp_path / "c.csv", *options)
    assert status == 0, output
    assert sorted((row["case"], row["label"]) for row in read_rows(tmp_path / "c.csv")) == sorted(
        (case, "") for case in cases
    )


def test_a_sheet_without_diagnoses_still_gives_cases_and_columns(tmp_path, run):
    sheet, folder = write_table(tmp_path / "s.csv", [("P1", "61")], ("case", "age")), scans(tmp_path, "P1_a.svs")
    status, output = run(
        "cohort", "init", folder, "--labels", sheet, "--label-column", "none", "-o", tmp_path / "c.csv"
    )
    assert status == 0, output
    assert read_rows(tmp_path / "c.csv") == [{"case": "P1", "label": "", "path": "scans/P1_a.svs", "age": "61"}]


def test_a_split_keeps_the_other_columns(tmp_path):
    rows = [(*row.values(), f"6{row['case'][1]}") for row in read_rows(write_patch_cohort(tmp_path, 4, 1))]
    table = write_table(tmp_path / "cohort.csv", rows, ("case", "label", "path", "Age"))
    parts = wsi_ipf.split_cohort(table, tmp_path / "split")
    assert {row["case"]: row["Age"] for part in parts for row in read_rows(part)} == {row[0]: row[3] for row in rows}
