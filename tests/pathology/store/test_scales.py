"""Pixel sizes, and images that have none."""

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
from wsi_ipf.pathology.store.uniformity import pretraining_problems, training_problems

COLUMNS = ("case", "label", "path", "mpp")


def jpeg_slide(path, seed=0):
    Image.fromarray(tissue_on_glass(400, 330, (64, 64, 256, 192), seed)).save(path)
    return path


def cell_sizes(store):
    return {row.case: row.size for row in store.view().rows()}


@pytest.mark.parametrize("command", ["tile", "study"])
def test_mpp_fills_only_what_is_missing(command, tmp_path, run):
    write_small_slide(tmp_path / "recorded.svs")
    write_small_slide(tmp_path / "overridden.svs", 1)
    write_svs(tmp_path / "missing.svs", stain_texture(256, 256, 2), 0)
    jpeg_slide(tmp_path / "picture.jpg", 3)
    rows = [("1", "IPF", "recorded.svs", ""), ("2", "IPF", "overridden.svs", "15.4")]
    rows += [("3", "NSIP", "missing.svs", ""), ("4", "NSIP", "picture.jpg", "")]
    extra = {"tile": (), "study": ("--until", "tile", "--folds", 2)}[command]
    table = write_table(tmp_path / "t.csv", rows, COLUMNS)
    status, output = run(command, table, "-o", tmp_path / "out", "--mpp", 3.85, *extra)
    assert (status, "ignored for 2 images" in output, "cut as slides" in output) == (0, True, True), output
    store = wsi_ipf.Store.open(tmp_path / ("out" if command == "tile" else "out/store"))
    assert cell_sizes(store) == {"1": 64, "2": 32, "3": 128, "4": 128}


def test_mpp_turns_no_ready_made_patch_into_a_slide(tmp_path):
    store = wsi_ipf.tile(write_slide_cohort(tmp_path / "slides", 2), tmp_path / "store", size=64).store
    wsi_ipf.export(store.path, tmp_path / "export")
    inputs = [tmp_path / "export", jpeg_slide(tmp_path / "new.jpg", 9)]
    both = wsi_ipf.tile(inputs, tmp_path / "both", mpp=7.7, size=64).store
    assert [entry.kind for entry in both.entries].count("patch") == 24
    assert not training_problems(both.view())
    with pytest.raises(wsi_ipf.InputError, match="If it is a ready-made patch"):
        wsi_ipf.tile(write_patch_cohort(tmp_path / "patches", 2), tmp_path / "other", mpp=0.5)


def test_a_slide_never_becomes_one_patch_unasked(tmp_path, run):
    wsi_ipf.tile(jpeg_slide(tmp_path / "a.jpg"), tmp_path / "store", mpp=7.7, size=16)
    with pytest.raises(wsi_ipf.InputError, match="in the store as a slide"):
        wsi_ipf.tile(tmp_path / "a.jpg", tmp_path / "store", size=16)
    assert "Squeezing 1 picture" in run("tile", tmp_path / "a.jpg", "-o", tmp_path / "squeezed")[1]
    Image.new("RGB", (3000, 2000), "pink").save(tmp_path / "huge.jpg")
    with pytest.raises(wsi_ipf.InputError, match="3,000 px across and has no pixel size"):
        wsi_ipf.tile(tmp_path / "huge.jpg", tmp_path / "other")


@pytest.mark.parametrize("command", ["tile", "study"])
def test_one_empty_mpp_cell_is_refused_before_any_cutting(command, tmp_path, run):
    rows = [(n, ("IPF", "NSIP")[n % 2], jpeg_slide(tmp_path / f"{n}.jpg", n), 7.7 if n else "") for n in range(4)]
    status, output = run(command, write_table(tmp_path / "t.csv", rows, COLUMNS), "-o", tmp_path / "out")
    assert (status, "no known scale (row 2: 0.jpg)" in output) == (2, True), output
    assert not list(tmp_path.glob("out/**/part.json"))


def test_scaled_and_unscaled_images_never_meet_in_a_store(tmp_path):
    slides, patches = write_slide_cohort(tmp_path / "slides", 2), write_patch_cohort(tmp_path / "patches", 2)
    scaled = wsi_ipf.tile(slides, tmp_path / "scaled", size=32).store
    unscaled = wsi_ipf.tile(patches, tmp_path / "unscaled", size=32).store
    new = tmp_path / "new"
    for inputs, output in (
        ([slides, patches], new),
        ([scaled.path, unscaled.path], new),
        (patches, scaled.path),
        (slides, unscaled.path),
    ):
        with pytest.raises(wsi_ipf.InputError, match="it mixes"):
            wsi_ipf.tile(inputs, output, size=32)
    assert wsi_ipf.Store.open(scaled.path).key == scaled.key
    assert not pretraining_problems(scaled.view(), 500) + pretraining_problems(unscaled.view(), None)
    for store, real_um in ((scaled, None), (scaled, 250), (unscaled, 492.8)):
        assert "use one scale" in pretraining_problems(store.view(), real_um)[0]


def test_slides_cut_by_pixels_are_trained_on_only_if_all_or_none_have_a_scale(tmp_path):
    write_small_slide(tmp_path / "a.svs")
    write_svs(tmp_path / "b.svs", stain_texture(256, 256, 2), 0)
    table = write_table(tmp_path / "t.csv", [("1", "IPF", "a.svs"), ("2", "NSIP", "b.svs")])
    wsi_ipf.tile(table, tmp_path / "store", patch_px=64, size=16)
    with pytest.raises(wsi_ipf.InputError, match="it mixes"):
        wsi_ipf.train(tmp_path / "store", tmp_path / "model")
