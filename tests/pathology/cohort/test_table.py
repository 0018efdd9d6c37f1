"""Cohort tables as people save them."""

import shutil
import unicodedata

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_data import read_rows, write_small_slide, write_table

import wsi_ipf
from wsi_ipf.core.tables import read_table, write_csv
from wsi_ipf.pathology.cohort.table import read_cohort

CLEAN = "case,label,path,mpp\n007,IPF,s/a.svs,0.25\nRenée,IPF,s/é.svs,\nNA,NSIP,s/c.svs,0.5\n"


EXPECTED = [("007", "IPF", "a.svs", 0.25), ("Renée", "IPF", "é.svs", None), ("NA", "NSIP", "c.svs", 0.5)]


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("0.", "0,"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header case and spaces": CLEAN.replace("case,label", "Case,LABEL").replace(",", " , "),
    "title and blank rows": "Biopsies, 2024\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "backslashes": CLEAN.replace("/", "\\"),
    "ipf beside IPF": CLEAN.replace("007,IPF", "007,ipf"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "s").mkdir()
    for _, _, name, _ in EXPECTED:
        (tmp_path / "s" / name).touch()
    return tmp_path


def read_summary(path):
    rows, problems = read_cohort(path)
    assert problems == []
    return [(row.case, row.label, row.path.name, row.mpp) for row in rows]


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(way, folder):
    (folder / "cohort.csv").write_bytes(SAVED[way].encode())
    assert read_summary(folder / "cohort.csv") == EXPECTED


def test_a_workbook_reads_as_excel_shows_it(folder):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Title"], [], ["Case", "Label", "Path", "MPP"], [7, "IPF", "s/a.svs", 0.25]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(folder / "cohort.xlsx")
    assert read_summary(folder / "cohort.xlsx") == EXPECTED[:1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"case,diagnosis,path\n1,IPF,a.svs", "no column named label"),
        (b"case,label,path\n", "no rows"),
        (b"case,label,path\n1,IPF,a.svs\n2,#N/A,b.svs", "row 3: `label` is #N/A"),
        (b"case,label,path,Label\n1,IPF,a.svs,NSIP", "two columns"),
        (b"case,label,path,mpp\n1,IPF,a.svs,0,25", "more cells"),
        (b'case,label,path,note\n1,IPF,a.svs,"open\n2,IPF,b.svs,\n', "quotation"),
    ],
)
def test_an_unreadable_table_names_the_cause(content, cause, tmp_path):
    (tmp_path / "cohort.csv").write_bytes(content)
    with pytest.raises(wsi_ipf.InputError, match=cause):
        read_cohort(tmp_path / "cohort.csv")


@pytest.mark.slow
@settings(derandomize=True, deadline=None)
@given(st.text("'=+-@1.a,\"", min_size=1, max_size=6))
def test_written_text_reads_back_and_is_no_formula(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    write_csv(path, ["case", "label"], [[text, "x"]])
    assert read_table(path, ["case", "label"])[0].cells["case"] == text
    assert not read_rows(path)[0]["case"].startswith(("=", "@", "+a", "-a"))


@pytest.mark.slow
def test_every_problem_is_reported_at_once_before_any_work(tmp_path, run):
    for seed, name in enumerate("abcd"):
        write_small_slide(tmp_path / f"{name}.svs", seed)
    shutil.copy(tmp_path / "c.svs", tmp_path / "copy.svs")
    (tmp_path / "broken.svs").write_text("broken")
    rows = [("1", "IPF", "a.svs"), ("1", "NSIP", "b.svs"), ("2", "IPF", "c.svs"), ("3", "NSIP", "copy.svs")]
    rows += [("4", "IPF", "gone.svs"), ("5", "NSIP", "broken.svs"), ("6", "", "d.svs")]
    status, text = run("study", write_table(tmp_path / "cohort.csv", rows), "-o", tmp_path / "out")
    assert status == 2, text
    for cause in (
        "case 1 has the labels IPF and NSIP",
        "under cases 2 and 3",
        "gone.svs does not exist",
        "broken.svs",
        "row 8: `label` is empty",
        "too few cases",
    ):
        assert cause in text
    assert not (tmp_path / "out").exists()


def test_regions_on_only_some_slides_are_refused(folder):
    rows = [("1", "IPF", "s/a.svs", "s/c.svs"), ("2", "NSIP", "s/c.svs", "")]
    assert "not row 3" in read_cohort(write_table(folder / "cohort.csv", rows, ("case", "label", "path", "roi")))[1][0]


@pytest.mark.parametrize(("first", "second"), [("007", "7"), ("P-9", "P9"), ("1", "1.0"), ("p 9", "P9")])
def test_two_spellings_of_an_id_are_refused(first, second, folder):
    rows = [(first, "IPF", "s/a.svs"), (second, "IPF", "s/c.svs")]
    (problem,) = read_cohort(write_table(folder / "cohort.csv", rows))[1]
    assert "may be one patient" in str(problem)


def test_an_id_that_a_spreadsheet_has_rounded_is_refused(folder):
    (problem,) = read_cohort(write_table(folder / "cohort.csv", [("1.23457E+11", "IPF", "s/a.svs")]))[1]
    assert "has rounded" in str(problem)


def test_labels_sites_and_folds_take_one_spelling(folder):
    cells = [
        ("non-IPF", "Leeds", "1"),
        ("non-IPF", "Leeds", "1.0"),
        ("Non IPF", "LEEDS", "01"),
        ("non-IPF?", "York", "2"),
    ]
    rows = [(case, "s/a.svs", *rest) for case, rest in zip(("1-12", "11-2", "3", "4"), cells, strict=True)]
    unified, problems = read_cohort(write_table(folder / "cohort.csv", rows, ("case", "path", "label", "site", "fold")))
    assert [(row.label, row.site, row.fold) for row in unified] == [cells[0]] * 3 + [cells[3]]
    assert problems == []
