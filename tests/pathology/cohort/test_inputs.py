"""Folders of pictures that come with labels."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from sample_data import stain_texture, write_table

import wsi_ipf


def write_pictures(root, *folders):
    for folder_index, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for index in range(3):
            Image.fromarray(stain_texture(32, 32, 3 * folder_index + index)).save(root / folder / f"{index}.png")
    return root


def tile_and_read_labels(root, **options):
    store = wsi_ipf.tile(root, root.with_name("store"), size=32, **options).store
    return {entry.path.split("/")[-2]: entry.label for entry in store.entries}


@pytest.mark.parametrize("names", [("IPF", "NSIP"), ("lung_aca", "lung_n", "lung_scc"), ("AC", "AD", "H")])
def test_class_folders_give_labels(names, tmp_path):
    assert tile_and_read_labels(write_pictures(tmp_path / "set", *names)) == {name: name for name in names}
    assert set(tile_and_read_labels(tmp_path / "set", class_folders=False).values()) == {""}


@pytest.mark.parametrize(
    "names", [("P01", "P02"), ("patient_a", "patient_b"), ("train", "test"), ("A", "B"), ("IPF",), ("IPF/x", "NSIP/y")]
)
def test_folders_that_may_be_no_classes_give_none_unless_told(names, tmp_path, run):
    status, output = run("tile", write_pictures(tmp_path / "set", *names), "-o", tmp_path / "store", "--size", 32)
    assert status == 0, output
    assert "left unlabelled" in output, output
    assert set(tile_and_read_labels(tmp_path / "set").values()) == {""}
    assert set(tile_and_read_labels(tmp_path / "set", class_folders=True).values()) == {
        name.split("/")[0] for name in names
    }


def test_metadata_gives_the_true_names_and_is_followed(tmp_path, run):
    root = write_pictures(tmp_path / "set", "IPF_", "NSIP_COP")
    rows = [
        (f"{folder}/{index}.png", label)
        for folder, label in (("IPF_", "IPF?"), ("NSIP_COP", "NSIP/COP"))
        for index in "012"
    ]
    write_table(root / "metadata.csv", rows, ("file_name", "label"))
    assert tile_and_read_labels(root) == {"IPF_": "IPF?", "NSIP_COP": "NSIP/COP"}
    write_table(root / "metadata.csv", rows[1:], ("file_name", "label"))
    status, output = run("tile", root, "-o", tmp_path / "store", "--size", 32)
    assert status == 0, output
    assert "Left out 1 picture" in output, output
    assert "holds 5 patches" in output, output
    (root / "IPF_/1.png").unlink()
    with pytest.raises(wsi_ipf.InputError, match="row 2"):
        tile_and_read_labels(root)


@pytest.mark.slow
def test_pictures_of_no_known_patient_are_never_scored_as_patients(lab, tmp_path):
    root = write_pictures(tmp_path / "set", "IPF", "NSIP")
    store = wsi_ipf.tile(root, tmp_path / "store", size=32).store
    exported = wsi_ipf.export(store.path, tmp_path / "export")
    for inputs in (root, store.path, exported):
        with pytest.raises(wsi_ipf.InputError, match="name no patient"):
            wsi_ipf.evaluate(lab.model, inputs, tmp_path / "out", patch_um=492.8)
    with pytest.raises(wsi_ipf.InputError, match="name no patient"):
        wsi_ipf.tile_study(exported, tmp_path / "study")
    assert len(wsi_ipf.predict(lab.model, root, tmp_path / "scored", patch_um=492.8).cases) == 6


@pytest.mark.slow
def test_an_exported_folder_is_read_with_or_without_its_records(lab, tmp_path):
    root = tmp_path / "set"
    wsi_ipf.export(lab.root / "g-store", root, format="imagefolder")
    for lost in ((), ("manifest.json", "cohort.csv", "lineage.json"), ("metadata.csv",)):
        for name in lost:
            (root / name).unlink()
        view = wsi_ipf.tile(root, tmp_path / f"store-{len(lost)}", size=32).store.view()
        assert sorted(view.per_patch(lambda entry: entry.label)) == ["IPF"] * 12 + ["NSIP"] * 12
        assert view.patch_um == (None if lost else 492.8)


def write_tiff_patches(root, write=tifffile.imwrite):
    """Write two class folders of two patches each, and return their pixels by path."""
    pixels = {
        root / label / f"{label}{index}.tif": stain_texture(32, 32, index + len(label) * 2)
        for label in ("IPF", "NSIP")
        for index in (0, 1)
    }
    for path, patch in pixels.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, patch)
    return pixels


@pytest.mark.parametrize(
    "write",
    [
        lambda path, pixels: Image.fromarray(pixels).save(path, dpi=(72, 72), compression="tiff_lzw"),
        lambda path, pixels: Image.fromarray(pixels).convert("RGBA").save(path),
        lambda path, pixels: tifffile.imwrite(path, np.rint(pixels / 255 * 4095).astype("u2"), photometric="rgb"),
    ],
    ids=["72 dpi", "alpha", "12 bits"],
)
def test_small_tiffs_without_a_scale_are_labelled_patches(write, tmp_path):
    pixels = write_tiff_patches(tmp_path / "set", write)
    view = wsi_ipf.tile(tmp_path / "set", tmp_path / "store", size=32).store.view()
    assert [entry.label for entry in view.entries] == ["IPF", "IPF", "NSIP", "NSIP"]
    np.testing.assert_array_equal(view.load(), list(pixels.values()))


@pytest.mark.slow
def test_tiff_patches_can_be_listed_in_a_table_or_named_beside_pngs(tmp_path):
    paths = [*write_tiff_patches(tmp_path / "set"), tmp_path / "set/IPF/other.png"]
    Image.fromarray(stain_texture(32, 32, 99)).save(paths[-1])
    table = write_table(tmp_path / "cohort.csv", [(path.stem, path.parent.name, path) for path in paths])
    for index, inputs in enumerate([tmp_path / "set", table, paths]):
        store = wsi_ipf.tile(inputs, tmp_path / f"store{index}", size=32).store
        assert [entry.kind for entry in store.entries] == ["patch"] * 5


def test_a_damaged_tiff_patch_is_named_and_the_others_are_kept(tmp_path):
    first, *_ = write_tiff_patches(tmp_path / "set")
    first.write_bytes(b"II*")
    tiled = wsi_ipf.tile(tmp_path / "set", tmp_path / "store", size=32)
    assert len(tiled.store) == 3
    assert first.name in tiled.failures[0]


@pytest.mark.parametrize("options", [{"patch_px": 16}, {"mpp": 30.8}], ids=str)
def test_small_tiffs_are_still_cut_as_slides_when_told(options, tmp_path):
    write_tiff_patches(tmp_path / "set")
    assert len(wsi_ipf.tile(tmp_path / "set", tmp_path / "store", size=16, **options).store) == 16


def test_a_small_tiff_alone_or_beside_a_slide_is_a_slide_without_a_pixel_size(tmp_path):
    first, *_ = write_tiff_patches(tmp_path / "set")
    tifffile.imwrite(tmp_path / "set/slide.tif", stain_texture(64, 64), tile=(32, 32))
    for inputs in (first, tmp_path / "set"):
        with pytest.raises(wsi_ipf.InputError, match="pixel size is missing"):
            wsi_ipf.tile(inputs, tmp_path / "store")
