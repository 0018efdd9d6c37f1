"""Pixel sizes, scales and region classes are settled before any cutting."""

import json

import pytest
from PIL import Image
from sample_data import (
    stain_texture,
    tissue_on_glass,
    write_patch_cohort,
    write_slide_cohort,
    write_small_slide,
    write_table,
)

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.store.uniformity import training_problems

COLUMNS = ("case", "label", "path", "mpp")


def write_jpeg_slide(path, seed=0):
    Image.fromarray(tissue_on_glass(400, 330, (64, 64, 256, 192), seed)).save(path)
    return path


def cell_sizes(store):
    return {row.case: row.size for row in store.view().rows()}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["tile", "study"])
def test_mpp_fills_only_what_is_missing(command, tmp_path, run):
    write_small_slide(tmp_path / "recorded.svs")
    write_small_slide(tmp_path / "overridden.svs", 1)
    write_svs(tmp_path / "missing.svs", stain_texture(256, 256, 2), 0)
    write_jpeg_slide(tmp_path / "picture.jpg", 3)
    rows = [("1", "IPF", "recorded.svs", ""), ("2", "IPF", "overridden.svs", "15.4")]
    rows += [("3", "NSIP", "missing.svs", ""), ("4", "NSIP", "picture.jpg", "")]
    extra = {"tile": (), "study": ("--until", "tile", "--folds", 2)}[command]
    table = write_table(tmp_path / "t.csv", rows, COLUMNS)
    status, output = run(command, table, "-o", tmp_path / "out", "--mpp", 3.85, *extra)
    assert status == 0, output
    assert "ignored for 2 images" in output, output
    assert "cut as slides" in output, output
    store = wsi_ipf.Store.open(tmp_path / ("out" if command == "tile" else "out/store"))
    assert cell_sizes(store) == {"1": 64, "2": 32, "3": 128, "4": 128}


@pytest.mark.slow
def test_mpp_turns_no_ready_made_patch_into_a_slide(tmp_path):
    store = wsi_ipf.tile(write_slide_cohort(tmp_path / "slides", 2), tmp_path / "store", size=64).store
    wsi_ipf.export(store.path, tmp_path / "export")
    inputs = [tmp_path / "export", write_jpeg_slide(tmp_path / "new.jpg", 9)]
    both = wsi_ipf.tile(inputs, tmp_path / "both", mpp=7.7, size=64).store
    assert [entry.kind for entry in both.entries].count("patch") == 24
    assert not training_problems(both.view())
    with pytest.raises(wsi_ipf.InputError, match="If it is a ready-made patch"):
        wsi_ipf.tile(write_patch_cohort(tmp_path / "patches", 2), tmp_path / "other", mpp=0.5)


def test_a_slide_never_becomes_one_patch_unasked(tmp_path, run):
    wsi_ipf.tile(write_jpeg_slide(tmp_path / "a.jpg"), tmp_path / "store", mpp=7.7, size=16)
    with pytest.raises(wsi_ipf.InputError, match="in the store as a slide"):
        wsi_ipf.tile(tmp_path / "a.jpg", tmp_path / "store", size=16)
    assert "Squeezing 1 picture" in run("tile", tmp_path / "a.jpg", "-o", tmp_path / "squeezed")[1]
    Image.new("RGB", (3000, 2000), "pink").save(tmp_path / "huge.jpg")
    with pytest.raises(wsi_ipf.InputError, match="3,000 px across and has no pixel size"):
        wsi_ipf.tile(tmp_path / "huge.jpg", tmp_path / "other")


@pytest.mark.parametrize("command", ["tile", "study"])
def test_one_empty_mpp_cell_is_refused_before_any_cutting(command, tmp_path, run):
    rows = [
        (index, ("IPF", "NSIP")[index % 2], write_jpeg_slide(tmp_path / f"{index}.jpg", index), 7.7 if index else "")
        for index in range(4)
    ]
    status, output = run(command, write_table(tmp_path / "t.csv", rows, COLUMNS), "-o", tmp_path / "out")
    assert status == 2, output
    assert "no known scale (row 2: 0.jpg)" in output, output
    assert not list(tmp_path.glob("out/**/part.json"))


def write_regions(path, *classes):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[[0, 0], [side, 0], [side, side], [0, side], [0, 0]]]},
            "properties": {"classification": {"name": name}},
        }
        for name, side in zip(classes, (320, 128), strict=False)
    ]
    path.write_text(json.dumps(features))
    return path


@pytest.mark.parametrize("command", ["tile", "study"])
@pytest.mark.parametrize("option", ["roi_include", "roi_exclude"])
def test_a_misspelt_region_class_is_an_error_that_lists_the_classes(command, option, tmp_path):
    roi = write_regions(tmp_path / "r.geojson", "Fibrosis", "Vessel")
    table = write_table(
        tmp_path / "t.csv", [(1, "IPF", write_small_slide(tmp_path / "a.svs"), roi)], ("case", "label", "path", "roi")
    )
    call = wsi_ipf.tile
    settings = {option: ["Vesel"]}
    if command == "study":
        call = wsi_ipf.tile_study
        settings = {"tiling": settings}
    with pytest.raises(wsi_ipf.InputError, match=r"class Vesel \(the classes are fibrosis, vessel\)"):
        call(table, tmp_path / "out", **settings)


def test_a_slide_that_joins_a_store_need_not_have_each_excluded_class(tmp_path):
    for seed, classes in enumerate([("Fibrosis", "Vessel"), ("Fibrosis",)]):
        slide = write_small_slide(tmp_path / f"{seed}.svs", seed)
        roi = write_regions(tmp_path / f"{seed}.geojson", *classes)
        store = wsi_ipf.tile(slide, tmp_path / "store", roi=roi, roi_exclude=["vessel"], size=16).store
    assert [entry.count for entry in store.entries] == [11, 12]


def test_a_slide_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("wsi_ipf.pathology.cohort.sources.MAX_SLIDE_SIDE_PX", 399)
    with pytest.raises(wsi_ipf.InputError, match="limit of 399 pixels"):
        wsi_ipf.tile(write_small_slide(tmp_path / "a.svs"), tmp_path / "store")
