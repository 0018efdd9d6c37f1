"""Folders of pictures that come with labels."""

import pytest
from made import texture, write_table
from PIL import Image

import wsi_ipf


def pictures(root, *folders):
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for index in range(3):
            Image.fromarray(texture(32, 32, 3 * number + index)).save(root / folder / f"{index}.png")
    return root


def labels(root, **options):
    store = wsi_ipf.tile(root, root.with_name("store"), size=32, **options).store
    return {entry.path.split("/")[-2]: entry.label for entry in store.entries}


@pytest.mark.parametrize("names", [("IPF", "NSIP"), ("lung_aca", "lung_n", "lung_scc"), ("AC", "AD", "H")])
def test_class_folders_give_labels(names, tmp_path):
    assert labels(pictures(tmp_path / "set", *names)) == {name: name for name in names}
    assert set(labels(tmp_path / "set", class_folders=False).values()) == {""}


@pytest.mark.parametrize(
    "names", [("P01", "P02"), ("patient_a", "patient_b"), ("train", "test"), ("A", "B"), ("IPF",), ("IPF/x", "NSIP/y")]
)
def test_folders_that_may_be_no_classes_give_none_unless_told(names, tmp_path, run):
    status, output = run("tile", pictures(tmp_path / "set", *names), "-o", tmp_path / "store", "--size", 32)
    assert (status, "left unlabelled" in output) == (0, True), output
    assert set(labels(tmp_path / "set").values()) == {""}
    assert set(labels(tmp_path / "set", class_folders=True).values()) == {name.split("/")[0] for name in names}


def test_metadata_gives_the_true_names_and_is_followed(tmp_path, run):
    root = pictures(tmp_path / "set", "IPF_", "NSIP_COP")
    rows = [
        (f"{folder}/{n}.png", label) for folder, label in (("IPF_", "IPF?"), ("NSIP_COP", "NSIP/COP")) for n in "012"
    ]
    write_table(root / "metadata.csv", rows, ("file_name", "label"))
    assert labels(root) == {"IPF_": "IPF?", "NSIP_COP": "NSIP/COP"}
    write_table(root / "metadata.csv", rows[1:], ("file_name", "label"))
    status, output = run("tile", root, "-o", tmp_path / "store", "--size", 32)
    assert (status, "Left out 1 picture" in output, "holds 5 patches" in output) == (0, True, True), output
    (root / "IPF_/1.png").unlink()
    with pytest.raises(wsi_ipf.InputError, match="row 2"):
        labels(root)


def test_pictures_of_no_known_patient_are_never_scored_as_patients(lab, tmp_path):
    root = pictures(tmp_path / "set", "IPF", "NSIP")
    store = wsi_ipf.tile(root, tmp_path / "store", size=32).store
    exported = wsi_ipf.export(store.path, tmp_path / "export")
    for inputs in (root, store.path, exported):
        with pytest.raises(wsi_ipf.InputError, match="name no patient"):
            wsi_ipf.evaluate(lab.model, inputs, tmp_path / "out", patch_um=492.8)
    with pytest.raises(wsi_ipf.InputError, match="name no patient"):
        wsi_ipf.tile_study(exported, tmp_path / "study")
    assert len(wsi_ipf.predict(lab.model, root, tmp_path / "scored", patch_um=492.8).cases) == 6


def test_an_exported_folder_is_read_with_or_without_its_records(lab, tmp_path):
    root = tmp_path / "set"
    wsi_ipf.export(lab.root / "g-store", root, format="imagefolder")
    for lost in ((), ("manifest.json", "cohort.csv", "lineage.json"), ("metadata.csv",)):
        for name in lost:
            (root / name).unlink()
        view = wsi_ipf.tile(root, tmp_path / f"store-{len(lost)}", size=32).store.view()
        assert sorted(view.per_patch(lambda entry: entry.label)) == ["IPF"] * 12 + ["NSIP"] * 12
        assert view.patch_um == (None if lost else 492.8)
