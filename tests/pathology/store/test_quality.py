"""The quality page, and the store's record of the slides that failed."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from sample_data import GLASS, PINK, tissue_on_glass, write_small_slide, write_table

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.store import quality


def read_page_text(store):
    page = (store.path / "quality.html").read_text()
    return " ".join(re.sub(r"<style.*</style>|<[^>]+>", " ", page, flags=re.S).split())


def read_page_pictures(store):
    sources = re.findall(r'<img src="([^"]+)"', (store.path / "quality.html").read_text())
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))) for source in sources]


def write_broken_slide(path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"not a slide " + path.name.encode())
    return path


@pytest.mark.parametrize("released_picture", [False, True])
def test_an_air_space_between_kept_cells_does_not_look_kept(tmp_path, released_picture):
    pixels = tissue_on_glass(448, 320, (64, 64, 320, 192), grain=3)
    pixels[128:192, 128:192] = GLASS  # a whole cell, which is dropped
    pixels[140:180, 268:308] = GLASS  # the middle of a cell, which is kept
    write_svs(tmp_path / "a.svs", pixels, 7.7)
    store = wsi_ipf.tile(tmp_path / "a.svs", tmp_path / "store", size=32).store
    if released_picture:
        part = store.folder(store.entries[0])
        (part / "part.json").write_text(json.dumps(store.part_metadata(store.entries[0]) | {"shaded": False}))
        shutil.copyfile(part / "overview.jpg", part / "cells.jpg")
        wsi_ipf.tile(tmp_path / "a.svs", tmp_path / "store", size=32)
    (picture,) = read_page_pictures(store)
    dropped, kept = (picture[round(160 / 320 * len(picture)), round(x / 448 * picture.shape[1])] for x in (145, 288))
    assert {(128, 128), (256, 128)} & {(row.x, row.y) for row in store.view().rows()} == {(256, 128)}
    assert dropped.max() < 200
    assert kept.min() > 230


@pytest.mark.slow
def test_the_outlines_of_tiny_cells_do_not_hide_the_tissue(tmp_path):
    write_svs(tmp_path / "a.svs", tissue_on_glass(1600, 120, (200, 20, 1200, 80), grain=3), 7.7)
    (picture,) = read_page_pictures(wsi_ipf.tile(tmp_path / "a.svs", tmp_path / "store", size=16, patch_px=6).store)
    middle = picture[len(picture) // 3 : -len(picture) // 3, picture.shape[1] // 3 : -picture.shape[1] // 3]
    np.testing.assert_allclose(middle.mean((0, 1)), PINK, atol=8)


def test_a_check_that_was_not_made_counts_no_cells_and_thresholds_are_stated(tmp_path):
    slide = write_small_slide(tmp_path / "a.svs")
    unchecked = read_page_text(wsi_ipf.tile(slide, tmp_path / "one", size=32).store)
    checked = read_page_text(wsi_ipf.tile(slide, tmp_path / "two", size=32, min_focus=0.001, min_tissue=0.25).store)
    assert "a a 12 18 not checked 0 not checked" in unchecked
    assert "a a 12 18 not checked 0 0" in checked
    assert "less than 10% of it is tissue" in unchecked
    assert "less than 25% of it" in checked
    assert "below 0.001" in checked
    assert "more than 0.5% of it" in checked


def test_many_slides_get_smaller_pictures(tmp_path, monkeypatch):
    monkeypatch.setattr(quality, "PICTURES_BYTES", 60_000)
    slides = [write_small_slide(tmp_path / f"{index}.svs", index) for index in range(3)]
    store = wsi_ipf.tile(slides, tmp_path / "store", size=32).store
    assert len(read_page_pictures(store)) == 3
    assert (store.path / "quality.html").stat().st_size < 60_000 * 4 / 3 + 10_000


@pytest.mark.slow
def test_failed_slides_are_listed_until_they_are_mended_or_removed(tmp_path):
    write_small_slide(tmp_path / "good.svs")
    write_svs(tmp_path / "glass.svs", np.full((330, 400, 3), GLASS, np.uint8), 7.7)
    rows = [("P1", "IPF", "good.svs"), ("P1", "IPF", "glass.svs")]
    rows += [
        (case, "NSIP", write_broken_slide(tmp_path / f"{name}.svs").name)
        for case, name in (("<b>P2", "cut"), ("P3", "lost"))
    ]

    def tile_inputs(*inputs):
        return wsi_ipf.tile(inputs, tmp_path / "store", size=32).store

    tile_inputs(write_table(tmp_path / "t.csv", rows))
    store = tile_inputs(write_small_slide(tmp_path / "other.svs", 1), write_broken_slide(tmp_path / "loose/good.svs"))
    assert [entry.case for entry in store.left_out] == ["<b>P2", "P3", "good-2", "P1"]
    phrases = (
        "4 slides left out",
        "Case &lt;b&gt;P2 , cut.svs: cannot be read",
        "Case P1 , glass.svs: gave no patches",
    )
    assert [phrase for phrase in phrases if phrase not in read_page_text(store)] == []
    assert str(tmp_path) not in read_page_text(store)

    write_small_slide(tmp_path / "cut.svs", 2)
    (tmp_path / "loose/good.svs").unlink()
    store = tile_inputs(write_table(tmp_path / "t.csv", [rows[0], rows[2]]))
    assert store.left_out == []
    assert "left out" not in read_page_text(store)
