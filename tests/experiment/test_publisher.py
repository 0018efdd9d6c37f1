"""results.csv and figures/, beside the user's own files."""

import pytest
from result_checks import assert_ready_for_a_paper, read_svg_text
from sample_data import write_table

import wsi_ipf

pytestmark = pytest.mark.slow


@pytest.fixture
def sides(tmp_path):
    def table(name, *scores):
        rows = zip("abcd", ["IPF", "NSIP"] * 2, scores, strict=True)
        return write_table(tmp_path / f"{name}.csv", rows, ("case", "label", "probability"))

    return table("_長崎 <&>", 0.9, 0.1, 0.8, 0.2), table("=blunt", 0.9, 0.1, 0.2, 0.8)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_comparison_lists_its_difference_and_gives_the_same_bytes_again(sides, tmp_path):
    for name in ("one", "two"):
        wsi_ipf.compare(*sides, tmp_path / name)
    rows = assert_ready_for_a_paper(tmp_path / "one", "roc")
    (gain,) = (row for row in rows if row["measure"] == "auc_difference")
    assert [gain[key] for key in ("name", "minus", "value", "reading")] == [
        "_長崎 <&>",
        "'=blunt",
        "0.25",
        "cannot tell",
    ]
    assert "_長崎 <&> (1.000) =blunt (0.750)" in read_svg_text(tmp_path / "one/figures/roc.svg")
    assert contents(tmp_path / "one/figures") == contents(tmp_path / "two/figures")


def test_the_users_own_figures_stay_through_every_rerun(sides, tmp_path):
    (figures := tmp_path / "out/figures").mkdir(parents=True)
    for name in ("mine.svg", "roc.svg"):
        (figures / name).write_text(name)
    wsi_ipf.compare(*sides, figures.parent)
    first = (figures / "roc.svg").read_bytes()
    wsi_ipf.compare(*sides[::-1], figures.parent)
    second = (figures / "roc.svg").read_bytes()
    (figures / "roc.svg").write_text("edited")
    wsi_ipf.compare(*sides[::-1], figures.parent)
    assert {name: content for name, content in contents(figures.parent).items() if ".svg" in name} == {
        "figures/mine.svg": b"mine.svg",
        "figures/roc.svg.yours-1": b"roc.svg",
        "figures/roc.svg": second,
        "earlier-1/figures/roc.svg": first,
        "changed-1/figures/roc.svg": b"edited",
    }


def test_a_released_study_gains_them_without_a_new_look_and_overwrites_no_table(released):
    table = released / "patches/cohort.csv"
    out = released / "study"
    config = released / "settings.toml"
    (out / "figures").mkdir()
    for name in ("results.csv", "figures/mine.png"):
        (out / name).write_text("mine")
    with pytest.raises(wsi_ipf.InputError, match=r"already has results\.csv, which"):
        wsi_ipf.run_study(table, out, config=config)
    (out / "results.csv").rename(out / "my.csv")
    assert wsi_ipf.run_study(table, out, config=config).metrics["earlier_looks"] == 0
    assert_ready_for_a_paper(out, "roc", "calibration")
    assert (out / "my.csv").read_text() == (out / "figures/mine.png").read_text() == "mine"
