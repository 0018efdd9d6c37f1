import shutil
import unicodedata
from collections import Counter

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made import read_rows, slide_cohort, small_slide, write_table

import wsi_ipf
from wsi_ipf.cohort import read_cohort
from wsi_ipf.labels import place_labels
from wsi_ipf.tables import read_table, write_csv
from wsi_ipf.workflow.folds import choose_folds, stratified_folds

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


def summary(path):
    rows, problems = read_cohort(path)
    assert problems == []
    return [(row.case, row.label, row.path.name, row.mpp) for row in rows]


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(way, folder):
    (folder / "cohort.csv").write_bytes(SAVED[way].encode())
    assert summary(folder / "cohort.csv") == EXPECTED


def test_a_workbook_reads_as_excel_shows_it(folder):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Title"], [], ["Case", "Label", "Path", "MPP"], [7, "IPF", "s/a.svs", 0.25]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(folder / "cohort.xlsx")
    assert summary(folder / "cohort.xlsx") == EXPECTED[:1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"case,diagnosis,path\n1,IPF,a.svs", "no column named label"),
        (b"case,label,path\n", "no rows"),
        (b"case,label,path,Label\n1,IPF,a.svs,NSIP", "two columns"),
        (b"case,label,path,mpp\n1,IPF,a.svs,0,25", "more cells"),
        (b'case,label,path,note\n1,IPF,a.svs,"open\n2,IPF,b.svs,\n', "quotation"),
    ],
)
def test_an_unreadable_table_names_the_cause(content, cause, tmp_path):
    (tmp_path / "cohort.csv").write_bytes(content)
    with pytest.raises(wsi_ipf.InputError, match=cause):
        read_cohort(tmp_path / "cohort.csv")


@settings(derandomize=True, deadline=None)
@given(st.text("'=+-@1.a,\"", min_size=1, max_size=6))
def test_written_text_reads_back_and_is_no_formula(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    write_csv(path, ["case", "label"], [[text, "x"]])
    assert read_table(path, ["case", "label"])[0].cells["case"] == text
    assert not read_rows(path)[0]["case"].startswith(("=", "@", "+a", "-a"))


def test_every_problem_is_reported_at_once_before_any_work(tmp_path, run):
    for seed, name in enumerate("abcd"):
        small_slide(tmp_path / f"{name}.svs", seed)
    shutil.copy(tmp_path / "c.svs", tmp_path / "copy.svs")
    (tmp_path / "broken.svs").write_text("broken")
    rows = [("1", "IPF", "a.svs"), ("1", "NSIP", "b.svs"), ("2", "IPF", "c.svs"), ("3", "NSIP", "copy.svs")]
    rows += [("4", "IPF", "gone.svs"), ("5", "NSIP", "broken.svs"), ("6", "", "d.svs")]
    status, text = run("study", write_table(tmp_path / "cohort.csv", rows), "-o", tmp_path / "out")
    assert status == 2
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


@pytest.mark.parametrize(
    ("labels", "negative", "exclude", "expected"),
    [
        (["ipf", "NSIP"], [], [], ("NSIP",)),
        (["IPF", "NSIP", "COP", "IPF?"], ["nsip", "COP"], ["IPF?"], ("COP", "NSIP")),
        (["IPF", "NSIP", "IPF?"], [], [], "place IPF?, NSIP"),
        (["IPF", "NSIP", "IPF?"], ["NSIP"], [], "place IPF?"),
        (["IPF", "NSIP", "IPF?"], [], ["NSIP"], "place IPF?"),
        (["IPF", "NSIP"], ["NSIP", "CPO"], [], "no case is labelled CPO"),
        (["IPF", "NSIP"], ["IPF", "NSIP"], [], "placed twice"),
        (["UIP", "NSIP"], [], [], "--positive"),
        (["IPF"], [], [], "add negative cases"),
    ],
)
def test_no_label_turns_negative_unnoticed(labels, negative, exclude, expected):
    classes, problems = place_labels(labels, "IPF", negative, exclude)
    if isinstance(expected, str):
        assert expected in problems[0]
    else:
        assert (classes.negative, problems) == (expected, [])


@settings(derandomize=True, deadline=None)
@given(st.integers(5, 30), st.integers(5, 30), st.integers(2, 5), st.integers(0, 100))
def test_folds_are_stratified_and_even(positives, negatives, count, seed):
    classes = {str(n): "IPF" if n < positives else "NSIP" for n in range(positives + negatives)}
    folds = stratified_folds(classes, count, seed)
    assert folds == stratified_folds(dict(reversed(classes.items())), count, seed)
    for names in (["IPF"], ["NSIP"], ["IPF", "NSIP"]):
        sizes = Counter(folds[case] for case in classes if classes[case] in names)
        assert len(sizes) == count
        assert max(sizes.values()) - min(sizes.values()) <= 1


def test_the_users_folds_are_kept_and_checked():
    classes, given_folds = dict(zip("abcd", "PPNN", strict=True)), list(zip("abcd", "xyxy", strict=True))
    assert choose_folds(classes, given_folds, 5, 0) == (dict(given_folds), [])
    assert "case a needs the same `fold`" in choose_folds(classes, [*given_folds, ("a", "y")], 5, 0)[1][0]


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
    assert run(*arguments)[0] == 2


def test_split_holds_out_whole_cases_of_each_label(tmp_path, run):
    assert run("cohort", "split", slide_cohort(tmp_path / "slides", 10), "-o", tmp_path / "split")[0] == 0
    (train, problems), (test, _) = (read_cohort(tmp_path / "split" / name) for name in ("train.csv", "test.csv"))
    assert (len(train), problems, sorted(row.label for row in test)) == (8, [], ["IPF", "NSIP"])
    assert not {row.case for row in train} & {row.case for row in test}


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
