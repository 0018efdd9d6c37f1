"""Tiling, from slides to a store."""

import json
import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sample_data import read_rows, stain_texture, tissue_on_glass, write_patch_cohort, write_small_slide, write_table
from sample_slides import write_czi, write_scn

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.slides.tiler import PatchGrid
from wsi_ipf.workflow.artifacts import write_manifest
from wsi_ipf.workflow.folders import LOCK_FILE, hold_lock

TISSUE_CELLS = {(x, y) for x in (64, 128, 192, 256) for y in (64, 128, 192)}


def read_cells(store):
    return {(int(row["x"]), int(row["y"])) for row in read_rows(store / "patches.csv")}


def write_rectangle(path, left, top, right, bottom):
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    path.write_text(
        json.dumps({"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": {}})
    )
    return path


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 12), st.integers(1, 12))
def test_shares_match_a_count_of_pixels(width, height, size, stride):
    mask = np.random.default_rng(width).random((height, width)) < 0.4
    corners = [
        (x, y)
        for y in range(0, height, stride)
        for x in range(0, width, stride)
        if x + size <= width and y + size <= height
    ]
    grid = PatchGrid.from_size(width, height, size, stride)
    assert list(zip(grid.x, grid.y, strict=True)) == corners
    np.testing.assert_allclose(
        grid.mask_fractions(mask, 1), [mask[y : y + size, x : x + size].mean() for x, y in corners]
    )


@pytest.mark.slow
def test_tile_writes_the_documented_store(tmp_path, run):
    status, printed = run("tile", write_small_slide(tmp_path / "a.svs"), "-o", tmp_path / "store")
    assert status == 0, printed
    rows = read_rows(tmp_path / "store/patches.csv")
    assert list(rows[0])[:7] == ["case", "label", "slide", "x", "y", "size", "tissue"]
    assert {(row["case"], row["label"], row["slide"], row["size"]) for row in rows} == {("a", "", "a", "64")}
    assert read_cells(tmp_path / "store") == TISSUE_CELLS
    assert wsi_ipf.Store.open(tmp_path / "store").view().load().shape == (12, 256, 256, 3)


def test_the_result_of_tiling_prints_a_summary(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.svs").write_text("not a slide")
    tiled = wsi_ipf.tile([write_small_slide(tmp_path / "a.svs"), "broken.svs"], "store", size=16)
    assert repr(tiled) == "Tiled(Store('store', 1 case, 12 patches of 16 px), 1 failure, 0 empty slides)"


@pytest.mark.parametrize(("extra", "kept"), [(16, False), (40, True)])
def test_a_patch_needs_a_tenth_of_tissue(extra, kept, tmp_path):
    write_svs(tmp_path / "a.svs", tissue_on_glass(1024, 768, (256, 256, 256 + extra, 256)), 1.925)
    wsi_ipf.tile(tmp_path / "a.svs", tmp_path / "store")
    assert read_cells(tmp_path / "store") == {(256, 256), *([(512, 256)] if kept else [])}


def test_an_empty_or_tiny_slide_gives_no_patches(tmp_path, run):
    write_svs(tmp_path / "glass.svs", np.full((400, 400, 3), 240, np.uint8), 7.7)
    write_svs(tmp_path / "tiny.svs", stain_texture(400, 400), 0.25)
    status, text = run("tile", tmp_path, "-o", tmp_path / "store")
    assert status == 1, text
    assert text.count("gave no patches") == 2, text
    assert read_cells(tmp_path / "store") == set(), text


def test_overlap_halves_the_stride(tmp_path):
    wsi_ipf.tile(write_small_slide(tmp_path / "a.svs"), tmp_path / "store", overlap=0.5, min_tissue=0.8, size=16)
    assert read_cells(tmp_path / "store") == {(x, y) for x in range(64, 257, 32) for y in range(64, 193, 32)}


@pytest.mark.slow
def test_ink_and_blur_are_dropped_with_their_reasons(tmp_path):
    pixels = stain_texture(2560, 1024, grain=2)
    pixels[:, 1830:2000] = (20, 140, 70)
    pixels[:, :256] = cv2.GaussianBlur(pixels[:, :256], (0, 0), 3)
    write_svs(tmp_path / "a.svs", pixels, 1.925)
    store = wsi_ipf.tile(tmp_path / "a.svs", tmp_path / "store", min_focus=0.15).store
    columns = {x // 256 for x, _ in read_cells(store.path)}
    assert {1, 2, 3, 4, 5, 9} <= columns
    assert columns <= {1, 2, 3, 4, 5, 6, 8, 9}
    assert store.part_metadata(store.entries[0])["cells"]["out_of_focus"] == 4
    assert len(store.view().load()) == len(read_cells(store.path))
    assert "out of focus: 4" in (store.path / "quality.html").read_text()


@pytest.mark.parametrize(("right", "columns"), [(159, {64}), (160, {64, 128})])
def test_a_patch_belongs_when_half_of_it_is_inside(right, columns, tmp_path):
    wsi_ipf.tile(
        write_small_slide(tmp_path / "a.svs"),
        tmp_path / "store",
        roi=write_rectangle(tmp_path / "a.json", 0, 0, right, 330),
        size=16,
    )
    assert {x for x, _ in read_cells(tmp_path / "store")} == columns


def test_qupath_regions_count_from_their_scene(tmp_path):
    """Scene 1 lies at (640, 128) in the image, so its (64, 128) is the image's (704, 256)."""
    write_czi(
        tmp_path / "a.czi", {0: (-1000, 300, stain_texture(256, 256)), 1: (-360, 428, stain_texture(256, 256, 1))}, 7.7
    )
    region = write_rectangle(tmp_path / "a.geojson", 64, 128, 128, 192)
    wsi_ipf.tile(tmp_path / "a.czi", tmp_path / "store", roi=region, scene=1, size=16)
    assert read_cells(tmp_path / "store") == {(704, 256)}
    with pytest.raises(wsi_ipf.InputError, match="scene"):
        wsi_ipf.tile(tmp_path / "a.czi", tmp_path / "other", roi=region)


def test_qupath_counts_from_the_bounds_and_asap_from_the_glass(tmp_path):
    slide = write_scn(tmp_path / "a.scn", stain_texture(256, 256), 7.7, (1000, 500))
    corners = [(1064, 628), (1128, 628), (1128, 692), (1064, 692)]
    points = "".join(f'<Coordinate Order="{index}" X="{x}" Y="{y}"/>' for index, (x, y) in enumerate(corners))
    (tmp_path / "a.xml").write_text(
        f'<ASAP_Annotations><Annotations><Annotation Type="Polygon"><Coordinates>{points}</Coordinates>'
        "</Annotation></Annotations></ASAP_Annotations>"
    )
    for region in (tmp_path / "a.xml", write_rectangle(tmp_path / "a.geojson", 64, 128, 128, 192)):
        assert read_cells(wsi_ipf.tile(slide, tmp_path / region.suffix[1:], roi=region, size=16).store.path) == {
            (64, 128)
        }


def test_damaged_slides_are_named_and_the_rest_finished(tmp_path, run):
    write_small_slide(tmp_path / "good.svs")
    data = write_small_slide(tmp_path / "whole.svs", 1).read_bytes()
    (tmp_path / "whole.svs").unlink()
    (tmp_path / "cut.svs").write_bytes(data[: len(data) // 3])
    (tmp_path / "holed.svs").write_bytes(data[:3000] + bytes(6000) + data[9000:])
    czi = write_czi(tmp_path / "cut.czi", {0: (0, 0, stain_texture(256, 256))}, 7.7)
    czi.write_bytes(czi.read_bytes()[:20_000])
    (tmp_path / "text.ndpi").write_text("not a slide")
    (tmp_path / "nothing.tif").touch()
    status, text = run("tile", tmp_path, "-o", tmp_path / "store")
    assert status == 1, text
    for name in ("cut.svs", "holed.svs", "cut.czi", "text.ndpi", "nothing.tif"):
        assert name in text
    assert {row["slide"] for row in read_rows(tmp_path / "store/patches.csv")} == {"good"}


def test_changed_settings_never_reuse_or_lose_patches(tmp_path):
    slides = [write_small_slide(tmp_path / "a.svs"), write_small_slide(tmp_path / "b.svs", 1)]
    wsi_ipf.tile(slides, tmp_path / "store", size=16)
    with pytest.raises(wsi_ipf.InputError, match="other settings"):
        wsi_ipf.tile(slides[0], tmp_path / "store", size=32)
    assert wsi_ipf.tile(slides, tmp_path / "store", size=32).store.view().load().shape == (24, 32, 32, 3)


def test_patches_and_stores_merge(tmp_path):
    first = wsi_ipf.tile(write_patch_cohort(tmp_path / "patches", 2), tmp_path / "first", size=32, min_tissue=0.9).store
    more = write_patch_cohort(tmp_path / "more", 3, prefix="q", seed=1)
    merged = wsi_ipf.tile([first.path, more], tmp_path / "merged", size=32).store
    shutil.rmtree(first.path)
    assert len(merged) == 8 + 12
    np.testing.assert_array_equal(merged.view(["p1"]).load()[0], Image.open(tmp_path / "patches/p1-0.png"))
    assert {row["x"] for row in read_rows(merged.path / "patches.csv") if row["case"] == "p1"} == {""}


def test_a_picture_beside_slides_may_be_a_label_and_is_left_out(tmp_path):
    write_small_slide(tmp_path / "a.svs")
    Image.fromarray(stain_texture(64, 64)).save(tmp_path / "a_label.jpg")
    assert [entry.name for entry in wsi_ipf.tile(tmp_path, tmp_path / "store", size=16).store.entries] == ["a"]


@pytest.mark.slow
def test_foreign_files_and_other_runs_are_respected(tmp_path, tmp_path_factory):
    slide = write_small_slide(tmp_path_factory.mktemp("slides") / "a.svs")
    (tmp_path / "patches.csv").write_text("mine")
    with pytest.raises(wsi_ipf.InputError, match="would be overwritten"):
        wsi_ipf.tile(slide, tmp_path)
    assert (tmp_path / "patches.csv").read_text() == "mine"
    with (
        hold_lock(tmp_path / "store" / LOCK_FILE, tmp_path / "store"),
        pytest.raises(wsi_ipf.InputError, match="another run"),
    ):
        wsi_ipf.tile(slide, tmp_path / "store")


def test_users_text_stays_text(tmp_path):
    write_small_slide(tmp_path / "a.svs")
    table = write_table(tmp_path / "cohort.csv", [("=1+1", "<script>x</script>", "a.svs")])
    store = wsi_ipf.tile(table, tmp_path / "store", size=16).store
    assert read_rows(store.path / "patches.csv")[0]["case"] == "'=1+1"
    assert "<script>" not in (store.path / "quality.html").read_text()
    again = wsi_ipf.tile(wsi_ipf.export(store.path, tmp_path / "export"), tmp_path / "again", size=16).store
    assert again.entries[0].case == "=1+1"


def test_no_slide_in_a_folder_is_passed_over_in_silence(tmp_path):
    write_small_slide(tmp_path / "elsewhere/linked.svs")
    write_small_slide(tmp_path / "scans/results/beside.svs", 1)
    write_manifest(tmp_path / "scans/results", "prediction")
    write_small_slide(tmp_path / "scans/results/overlays/ours.ome.tif", 2)
    (tmp_path / "scans/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "scans/loop").symlink_to(tmp_path / "scans")
    (tmp_path / "scans/olympus.vsi").touch()
    shutil.copy(tmp_path / "elsewhere/linked.svs", tmp_path / "scans/M\udcfcller.svs")
    tiled = wsi_ipf.tile(tmp_path / "scans", tmp_path / "store", size=16)
    assert [entry.name for entry in tiled.store.entries] == ["linked", "beside"]
    assert "Rename it" in tiled.failures[0]
    assert "olympus.vsi" in tiled.failures[1]
    with pytest.raises(wsi_ipf.InputError, match="folder of its own"):
        wsi_ipf.tile(tmp_path / "elsewhere", tmp_path / "elsewhere")


def test_regions_are_never_ignored_in_silence(tmp_path, run):
    slide = write_small_slide(tmp_path / "a.svs")
    (tmp_path / "r.geojson").write_text(
        '{"type": "Polygon", "coordinates": [[[0, 0], [200, 0], [200, 200], [0, 200]]]}'
    )
    arguments = ("tile", slide, "-o", tmp_path / "store", "--roi-exclude", "Vesel")
    status, printed = run(*arguments)
    assert status == 2, printed
    status, text = run(*arguments, "--roi", tmp_path / "r.geojson")
    assert status == 2, text
    assert "no region file has the class Vesel" in text, text
    wsi_ipf.tile(slide, tmp_path / "store", roi=tmp_path / "r.geojson")
    with pytest.raises(wsi_ipf.InputError, match="inside regions"):
        wsi_ipf.tile(slide, tmp_path / "store")
