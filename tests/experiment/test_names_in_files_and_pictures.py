"""Names that are long, or in other scripts."""

import base64
import io
import re

import numpy as np
import pytest
from fontTools.ttLib import TTFont
from result_checks import assert_ready_for_a_paper, read_svg_text
from sample_data import read_rows, write_small_slide, write_table

import wsi_ipf
from wsi_ipf.core.files import fit_file_name
from wsi_ipf.experiment.plots import figure_to_image, new_figure, set_title, write_plot

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def titled(*lines):
    set_title(figure := new_figure(6, 1), *lines)
    return figure


@pytest.mark.parametrize("pair", ["肺線", "あア", "纤维", "한국"])
def test_letters_are_drawn_and_not_boxes_which_would_be_alike(pair):
    first, second = (np.asarray(figure_to_image(titled(letter))) for letter in pair)
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("name", ["W" * 240, "肺" * 80, "long name " * 24, "ไทย 🫁\x07\t$x\udc80"])
def test_a_title_keeps_its_probability_inside_the_picture(name, tmp_path):
    figure = titled(f"{name}: case {name}, probability 0.93", "")
    ink = np.asarray(figure_to_image(figure).convert("L")) < 255
    assert not ink[:, [0, -1]].any()
    assert not ink[[0, -1]].any()
    write_plot(tmp_path, "plot", figure)
    assert read_svg_text(tmp_path / "figures/plot.svg").endswith("probability 0.93")


def test_an_svg_brings_its_japanese_letters(tmp_path):
    write_plot(tmp_path, "plot", titled("長崎 1"))
    (font,) = re.findall(r"font/otf;base64,([^)]+)", (tmp_path / "figures/plot.svg").read_text("utf-8"))
    assert set(map(chr, TTFont(io.BytesIO(base64.b64decode(font))).getBestCmap())) == set("長崎")


def test_a_file_keeps_its_name_while_it_fits_and_then_stays_apart():
    assert fit_file_name("a" * 251, ".png") == "a" * 251 + ".png"
    names = {fit_file_name("肺" * 83 + end, ".ome.tif") for end in "12"}
    assert len(names) == 2
    assert all(len(name.encode()) <= 255 and name.endswith(".ome.tif") for name in names)


def test_slides_with_the_longest_names_are_scored_and_exported(released, tmp_path):
    name = "肺" * 83 + "ab"
    rows = [(f"症例{n}", "IPF", write_small_slide(tmp_path / str(n) / f"{name}.svs", n)) for n in range(2)]
    out = tmp_path / "out"
    wsi_ipf.evaluate(released / "model", write_table(tmp_path / "cohort.csv", rows), out, patch_um=493)
    assert [row["slide"] for row in read_rows(out / "slides.csv")] == [name, f"{name}-2"]
    assert [len(list(out.glob(f"overlays/*{end}"))) for end in (".png", ".ome.tif", ".geojson")] == [2, 2, 2]
    assert_ready_for_a_paper(out, "calibration")
    wsi_ipf.export(out / "store", tmp_path / "patches")
    assert len(list(tmp_path.glob("patches/肺*"))) == 2
