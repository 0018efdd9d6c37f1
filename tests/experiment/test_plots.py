"""Users' text in plots: long, or in other scripts."""

import base64
import io
import re

import numpy as np
import pytest
from fontTools.ttLib import TTFont
from result_checks import read_svg_text

from wsi_ipf.experiment.plots import figure_to_image, new_figure, set_title, write_plot

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def titled(*lines):
    set_title(figure := new_figure(6, 1), *lines)
    return figure


@pytest.mark.parametrize("pair", ["肺線", "あア", "纤维", "한국"])
def test_letters_are_drawn_and_not_boxes_which_would_be_alike(pair):
    first, second = (np.asarray(figure_to_image(titled(letter))) for letter in pair)
    assert not np.array_equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["W" * 240, "肺" * 80, "long name " * 24, "ไทย 🫁\x07\t$x\udc80"])
def test_a_title_keeps_its_probability_inside_the_picture(name, tmp_path):
    figure = titled(f"{name}: case {name}, probability 0.93", "")
    ink = np.asarray(figure_to_image(figure).convert("L")) < 255
    assert not ink[:, [0, -1]].any()
    assert not ink[[0, -1]].any()
    write_plot(tmp_path, "plot", figure)
    assert read_svg_text(tmp_path / "figures/plot.svg").endswith("probability 0.93")


@pytest.mark.slow
def test_an_svg_brings_its_japanese_letters(tmp_path):
    write_plot(tmp_path, "plot", titled("長崎 1"))
    (font,) = re.findall(r"font/otf;base64,([^)]+)", (tmp_path / "figures/plot.svg").read_text("utf-8"))
    assert set(map(chr, TTFont(io.BytesIO(base64.b64decode(font))).getBestCmap())) == set("長崎")
