"""What a user reads after a mistake."""

import pickle
from pathlib import Path

import pytest
from PIL import Image
from sample_data import write_slide_cohort, write_table

import wsi_ipf
from wsi_ipf.cli import app
from wsi_ipf.cli.messages import option_wording
from wsi_ipf.core.errors import Problem, SlideError, TileOption, as_problem, group_messages, render_text
from wsi_ipf.core.names import join_names
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.labels import resolve_binary_classes, resolve_multiclass

NAMES = ["smith left upper", "jones", "Tanaka 2", "長崎", "o'brien", "x (1)", "mary ann"]


def test_one_mistake_in_every_row_is_one_line_and_hides_no_other(tmp_path, run):
    rows = [(f"p{n}", ["IPF", "NSIP"][n % 2], f"my slides/{NAMES[n % 7]} {n}.svs") for n in range(313)]
    rows[7] = ("", *rows[7][1:])
    rows[9] = ("p9", "", rows[9][2])
    status, output = run("study", write_table(tmp_path / "cohort.csv", rows), "-o", tmp_path / "out")
    heading, *lines = output.splitlines()
    assert status == 2, output
    assert heading.endswith("has 3 problems:"), output
    assert "row 9: `case` is empty" in lines[0]
    assert "row 11: `label` is empty" in lines[1]
    assert lines[2].endswith("[313 like this: rows 2 to 314]")


@pytest.mark.parametrize(
    "make_problem",
    [
        lambda name: Problem(f"scans/{name}", "its name fits no case in sheet.csv"),
        lambda name: Problem(f"{name}.svs", f"has {len(name)} scenes.", "Choose one.", kind="several scenes"),
        lambda name: Problem(name, f"{name} does not exist", kind="missing input", inline=True),
        lambda name: Problem(f"{name}.xml", "is empty.").at(f"{name}.nii"),
    ],
)
def test_problems_of_one_kind_are_one_line(make_problem):
    (line,) = group_messages(map(make_problem, NAMES))
    assert line.startswith(f"{make_problem(NAMES[0])} [7 like this: ")
    assert all(name in line for name in NAMES)


def test_other_causes_and_other_columns_stay_apart():
    parts = {
        "`case` is empty; fill it in": ("`case` is empty", "fill it in"),
        "`label` is empty; fill it in": ("`label` is empty", "fill it in"),
        "is damaged. Check the file.": ("is damaged.", "Check the file."),
        "is over the limit of 9 pixels. Check the file.": ("is over the limit of 9 pixels.", "Check the file."),
    }
    lines = group_messages(
        Problem(None, *cause_and_remedy, row=row) for row in (2, 3, 4, 7, 9, 10) for cause_and_remedy in parts.values()
    )
    assert lines == [f"row 2: {text} [6 like this: rows 2 to 4, 7, 9, 10]" for text in parts]
    few = [Problem(None, "`case` is empty", "fill it in", row=row) for row in range(2, 7)]
    assert group_messages(few) == [f"row {row}: `case` is empty; fill it in" for row in range(2, 7)]


def test_a_value_that_ends_in_a_full_stop_keeps_the_semicolon():
    assert str(Problem("a.csv", "its label is n.s.i.p.", "rename it")) == "a.csv: its label is n.s.i.p.; rename it"


def test_errors_keep_their_parts_when_pickled():
    problem = Problem(Path("a.svs"), "has no pixel size.", ("Give ", TileOption("mpp"), "."))
    copy = pickle.loads(pickle.dumps(SlideError(problem, subject="The input")))
    assert type(copy) is SlideError
    assert copy.args == (problem,)
    assert str(copy) == "The input has a problem:\n  - a.svs: has no pixel size. Give --mpp."


def test_missing_inputs_are_one_line(tmp_path, run):
    status, output = run("tile", *(tmp_path / f"{name}.svs" for name in NAMES), "-o", tmp_path / "out")
    assert status == 2
    assert "has a problem:" in output
    assert "does not exist [7 like this: " in output


@pytest.mark.slow
def test_slides_without_tissue_are_one_line_and_plain_text_in_python(tmp_path, run):
    (slides := tmp_path / "slides").mkdir()
    for number in range(6):
        Image.new("RGB", (128 + 64 * number, 128), "white").save(slides / f"{number}.png")
    output = run("tile", slides, "-o", tmp_path / "out", "--mpp", "8")[1]
    assert output.count("gave no patches") == 1
    assert "6 like this" in output
    tiled = wsi_ipf.tile(slides, tmp_path / "out", mpp=8)
    assert [type(message) for message in tiled.empty] == [str] * 6


def test_ct_rows_and_scans_are_grouped_by_cause(tmp_path, run):
    pytest.importorskip("SimpleITK")
    rows = [(f"p{number}", f"{number}.{suffix}") for number, suffix in enumerate(["nrrd"] * 6 + ["txt"] * 6)]
    table = write_table(tmp_path / "scans.csv", rows, ("case", "path"))
    assert "[12 like this: rows 2 to 13]" in run("ct", "density", table, "-o", tmp_path / "out.csv")[1]
    for _, name in rows:
        (tmp_path / name).write_text(name)
    status, output = run("ct", "density", table, "-o", tmp_path / "out.csv")
    assert status == 2
    assert output.count("[6 like this: ") == 2


@pytest.mark.slow
def test_failed_slides_are_one_line_and_all_in_the_log(tmp_path, run):
    write_slide_cohort(tmp_path / "slides", 1).unlink()
    for number in range(30):
        (tmp_path / f"slides/bad {number}.svs").write_text(f"junk {number}")
    status, output = run("tile", tmp_path / "slides", "-o", tmp_path / "out")
    assert status == 1, output
    assert output.count("Failed:") == 1, output
    assert "30 like this" in output, output
    assert (tmp_path / "out/run.log").read_text().count("Failed:") == 30


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("tile", "Raise --patch-um, or check the `roi` column or --roi."),
        ("study", "Raise the setting tiling.patch_um, or check the `roi` column."),
        ("findings predict", "Raise --patch-um, or check the `roi` column or --roi."),
        ("gan train", "Raise --patch-um (an option of `tile`), or check the `roi` column."),
    ],
)
def test_advice_names_what_the_command_offers(command, expected):
    remedy = ("Raise ", TileOption("patch_um"), ", or check the `roi` column", TileOption("roi", " or "), ".")
    assert render_text(remedy, option_wording(app, [*command.split(), "x"])) == expected


def test_lists_and_counts_read_as_sentences():
    assert [join_names(names, 3, " and ") for names in ("", "a", "abc", "abcde")] == [
        *("none", "a", "a, b and c", "a, b, c and 2 more")
    ]
    assert [pluralise(count, "epoch") for count in (1.0, 0.5, 2000)] == ["1 epoch", "0.5 epochs", "2,000 epochs"]
    for _, problems in (resolve_binary_classes([""], "IPF", ["NSIP"]), resolve_multiclass([""], ["IPF", "NSIP"])):
        assert [problem.partition(";")[0] for problem in problems] == ["no case has both a label and patches"]


def test_an_error_that_is_passed_on_keeps_its_subject():
    error = wsi_ipf.InputError(Problem(None, "has too many cells", row=3), subject="points.csv")
    assert str(as_problem(error).at(row=2)) == "row 2: points.csv has a problem:\n  - row 3: has too many cells"


def test_an_error_s_repr_shows_its_message():
    assert repr(wsi_ipf.SlideError(Problem("a.svs", "is damaged"))) == "SlideError('a.svs: is damaged')"
