"""What a user reads after a mistake."""

import pytest
from sample_data import write_slide_cohort, write_table

from wsi_ipf.cli import app
from wsi_ipf.cli.messages import adapt_advice_to_command
from wsi_ipf.core.listing import group_messages, join_names
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.labels import resolve_binary_classes, resolve_multiclass

NAMES = ["smith left upper", "jones", "Tanaka 2", "長崎", "o'brien", "x (1)", "mary ann"]


def test_one_mistake_in_every_row_is_one_line_and_hides_no_other(tmp_path, run):
    rows = [(f"p{n}", ["IPF", "NSIP"][n % 2], f"my slides/{NAMES[n % 7]} {n}.svs") for n in range(313)]
    rows[7], rows[9] = ("", *rows[7][1:]), ("p9", "", rows[9][2])
    status, output = run("study", write_table(tmp_path / "cohort.csv", rows), "-o", tmp_path / "out")
    heading, *lines = output.splitlines()
    assert (status, heading.endswith("has 3 problems:")) == (2, True), output
    assert "row 9: `case` is empty" in lines[0]
    assert "row 11: `label` is empty" in lines[1]
    assert lines[2].endswith("[313 like this: rows 2 to 314]")


@pytest.mark.parametrize(
    "message",
    [
        "{}.svs: gave no patches. Of its cells, 18 had too little tissue. See out/quality.html.",
        "scans/{}: its name fits no case in sheet.csv",
        "{} does not exist",
        "table.csv: `age` is {!r}; give a number",
    ],
)
def test_messages_that_differ_in_a_name_are_one_line(message):
    (line,) = group_messages(map(message.format, NAMES))
    assert line.startswith(f"{message.format(NAMES[0])} [7 like this: ")
    assert all(name in line for name in NAMES)


def test_other_causes_and_other_columns_stay_apart():
    causes = ["`case` is empty; fill it in", "`label` is empty; fill it in", "is damaged. Check the file."]
    causes.append("is over the limit of 9 pixels. Check the file.")
    lines = group_messages(f"row {row}: {cause}" for row in (2, 3, 4, 7, 9, 10) for cause in causes)
    assert lines == [f"row 2: {cause} [6 like this: rows 2 to 4, 7, 9, 10]" for cause in causes]
    assert group_messages(few := [f"row {row}: {causes[0]}" for row in range(5)]) == few


def test_failed_slides_are_one_line_and_all_in_the_log(tmp_path, run):
    write_slide_cohort(tmp_path / "slides", 1).unlink()
    for number in range(30):
        (tmp_path / f"slides/bad {number}.svs").write_text(f"junk {number}")
    status, output = run("tile", tmp_path / "slides", "-o", tmp_path / "out")
    assert (status, output.count("Failed:"), "30 like this" in output) == (1, 1, True), output
    assert (tmp_path / "out/run.log").read_text().count("Failed:") == 30


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ('arms = ["real", 3]', "arms: item 2 must be text in quotation marks, not 3"),
        ('arms = "real"', 'arms: must be a list in square brackets, not "real"'),
        ("folds = 1", "folds: must be at least 2, not 1"),
        ("tiling = 3", "tiling: must be a table of settings, not 3"),
        ("generator = 3", "generator: must be a table of settings"),
        ('generator.resolution = "big"', 'generator.resolution: must be a whole number, not "big"'),
        ("backbone_arguments.depth = [1]", "backbone_arguments.depth: must be a number, text, true or false"),
    ],
)
def test_a_wrong_setting_is_told_in_the_words_of_the_file(written, said, tmp_path, run):
    (config := tmp_path / "settings.toml").write_text(written)
    status, output = run("study", "cohort.csv", "-o", tmp_path / "out", "--config", config)
    assert (status, output.splitlines()[1:]) == (2, [f"  - {said}"])


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("tile", "Raise --patch-um, or check the `roi` column or --roi."),
        ("study", "Raise the setting tiling.patch_um, or check the `roi` column."),
        ("findings predict", "Raise --patch-um, or check the `roi` column or --roi."),
        ("gan train", "Raise --patch-um (an option of `tile`), or check the `roi` column."),
    ],
)
def test_advice_names_what_the_command_offers(command, said):
    assert (
        adapt_advice_to_command("Raise --patch-um, or check the `roi` column or --roi.", app, [*command.split(), "x"])
        == said
    )


def test_lists_and_counts_read_as_sentences():
    assert [join_names(names, 3, " and ") for names in ("", "a", "abc", "abcde")] == [
        *("none", "a", "a, b and c", "a, b, c and 2 more")
    ]
    assert [pluralise(count, "epoch") for count in (1.0, 0.5, 2000)] == ["1 epoch", "0.5 epochs", "2,000 epochs"]
    for _, problems in (resolve_binary_classes([""], "IPF", ["NSIP"]), resolve_multiclass([""], ["IPF", "NSIP"])):
        assert [problem.partition(";")[0] for problem in problems] == ["no case has both a label and patches"]
