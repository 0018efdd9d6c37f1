"""The `figure` command."""

import re

import numpy as np
import pytest
import shapely
from PIL import Image
from sample_maps import FOCUS_RADIUS, MPP, write_focus_slide

import wsi_ipf
from wsi_ipf.pathology.overlay.index import read_viewer_index
from wsi_ipf.pathology.overlay.journal_figure import _highest_patches, _lay_out
from wsi_ipf.pathology.slides.base import Box

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(token_study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    write_focus_slide(folder / "a.svs")
    return wsi_ipf.predict(token_study.path / "model", folder / "a.svs", folder / "out").path


def test_the_size_region_colours_and_scale_bar_are_as_asked(results, tmp_path, run):
    options = "--region", "284,156,200,200", "--colours", "bwr", "--opacity", "1", "--width-mm", 101.6, "--dpi", 150
    status, text = run("figure", results, "a", "-o", tmp_path / "a.png", *options)
    assert status == 0, text
    assert "For the caption: The map is smoothed from squares of 31 µm." in text
    with Image.open(tmp_path / "a.png") as image:
        assert image.width == 600
        assert image.info["dpi"] == pytest.approx((150, 150), abs=0.1)
        pixels = np.asarray(image.convert("RGB")).astype(int)[:, :520]  # without the colour bar

    _, blue_columns = np.nonzero(pixels[..., 2] - pixels[..., 0] > 50)
    zoom = np.ptp(blue_columns) / 200
    rows, columns = np.nonzero(pixels[..., 0] > pixels[..., 2])
    assert columns.mean() - blue_columns.min() == pytest.approx(100 * zoom, abs=3 * zoom)
    assert np.ptp(rows) == pytest.approx(2 * FOCUS_RADIUS * zoom, rel=0.15)
    black_per_row = (pixels[-60:-15, 15:-25].max(2) < 60).sum(1)
    assert black_per_row.max() == pytest.approx(200 / MPP * zoom, abs=2)


def test_an_svg_has_editable_labels_and_no_sentence(results, tmp_path):
    path = wsi_ipf.draw_figure(results, "a.svs", tmp_path / "a.svg", insets=2, side_by_side=True)
    svg = path.read_text()
    texts = re.findall(r">([^<>]+)</text>", svg)
    assert {"500 µm", "100 µm", "P(IPF)", "1", "2"} <= set(texts)
    assert max(len(text.split()) for text in texts) == 2
    assert svg == wsi_ipf.draw_figure(results, "a", tmp_path / "b.svg", insets=2, side_by_side=True).read_text()


def test_without_its_slide_a_figure_uses_the_overview_but_has_no_insets(results, tmp_path, run):
    slide = results.parent / "a.svs"
    moved = slide.rename(tmp_path / "moved.svs")
    try:
        status, text = run("figure", results, "a", "-o", tmp_path / "a.pdf")
        assert status == 0
        assert "coarse overview" in text
        assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
        assert run("figure", results, "a", "-o", tmp_path / "b.pdf", "--insets", 1)[0] == 2
        assert run("figure", results, "a", "-o", tmp_path / "b.pdf", "--insets", 1, "--slides", tmp_path)[0] == 0
    finally:
        moved.rename(slide)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["b"], "Its slides are a"),
        (["a", "--region", "0,0,900,10"], "within the slide's 700 x 560"),
        (["a", "--region", "0,0,nan,10"], "within the slide's"),
        (["a", "--region", "left"], "four numbers"),
        (["a", "--colours", "coolworm"], "coolwarm"),
        (["a", "--class", "COP"], "Choose from IPF"),
        (["a", "--dpi", "2400", "--width-mm", "1000"], "megapixels"),
        (["a", "--insets", "-1"], "from 0 to 8"),
        (["a", "-o", "a.jpg"], ".png, .svg or .pdf"),
        (["a", "-o", "{results}/overlays/a.png"], "among the results"),
    ],
)
def test_bad_options_are_refused(results, tmp_path, monkeypatch, run, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, text = run("figure", results, "-o", "a.png", *(word.format(results=results) for word in arguments))
    assert status == 2
    assert message in text
    assert list(tmp_path.iterdir()) == []


def test_insets_are_of_tissue_and_a_lack_of_them_is_told(results, tmp_path, run):
    [fields] = read_viewer_index(results)["slides"]
    tissue = {(row.x, row.y): row.tissue for row in wsi_ipf.Store.open(results / "store").view().rows()}
    shown = [tissue[box.x, box.y] for box, _ in _highest_patches(fields, 0, Box(0, 0, 1e4, 1e4))]
    assert min(tissue.values()) < 0.45 < min(shown)
    _, text = run("figure", results, "a", "-o", tmp_path / "a.png", "--insets", 2, "--region", "300,200,30,30")
    assert "has 0 insets" in text


@pytest.mark.parametrize("width", [40, 85, 120, 180])
@pytest.mark.parametrize("insets", range(1, 9))
def test_insets_are_legible_and_lie_apart_within_the_figure(width, insets):
    layout = _lay_out(width, Box(0, 0, 400, 300), 1, insets)
    boxes = [shapely.box(x, y, x + side, y + side) for x, y, side, _ in layout.insets]
    assert len(boxes) == insets
    assert min(box.width for box in layout.insets) >= 15
    assert shapely.union_all(boxes).area == pytest.approx(sum(box.area for box in boxes))
    assert shapely.box(0, 0, layout.width, layout.height).contains(shapely.union_all(boxes))
