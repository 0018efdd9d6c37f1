"""Exports of a store's patches, in each format."""

import json
import shutil
import tarfile

import numpy as np
import pytest
import webdataset
import yaml
from sample_data import read_rows, write_patch_cohort, write_table
from torchvision.datasets import ImageFolder

import wsi_ipf
from wsi_ipf.pathology.sharing import layouts

LABELS = ["IPF?", "a/b", "a%2Fb", "特発性肺線維症", "..", "=<b>1</b>", "cohort.csv"]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    root = tmp_path_factory.mktemp("odd")
    rows = read_rows(write_patch_cohort(root / "patches", len(LABELS), 2))
    table = write_table(root / "patches/odd.csv", [(r["case"], LABELS[int(r["case"][1:])], r["path"]) for r in rows])
    return wsi_ipf.tile(table, root / "store", size=32).store


def labels_by_pixels(view):
    return dict(zip((patch.tobytes() for patch in view.load()), view.per_patch(lambda e: e.label), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("format", layouts.LAYOUTS)
@pytest.mark.parametrize("name", ["s-store", "synthetic"])
def test_tile_reads_back_patches_labels_scale_and_lineage(format, name, lab, tmp_path):
    view = wsi_ipf.Store.open(lab.root / name).view()
    table = wsi_ipf.export(view.path, tmp_path / "export", format=format)
    for shard in table.parent.glob("*.tar"):
        with tarfile.open(shard) as archive:
            archive.extractall(table.parent, filter="data")
    assert [row["x"] for row in read_rows(table)] == [row["x"] for row in read_rows(view.path / "patches.csv")]
    again = wsi_ipf.tile(table.parent, tmp_path / "again", size=view.size).store.view()
    assert labels_by_pixels(again) == labels_by_pixels(view)
    assert view.lineage.sources <= again.lineage.sources
    assert again.patch_um == 492.8
    assert {entry.synthetic for entry in again.entries} == {name == "synthetic"}


def test_an_image_folder_keeps_odd_class_names(odd, tmp_path):
    root = wsi_ipf.export(odd.path, tmp_path / "export", format="imagefolder").parent
    loaded = ImageFolder(root)
    expected = labels_by_pixels(odd.view())
    sheet = json.loads((root / "datasheet.json").read_text())
    names = {counts["folder"]: counts["name"] for counts in sheet["classes"]}
    assert {np.asarray(image).tobytes(): names[loaded.classes[index]] for image, index in loaded} == expected
    assert {"IPF?", "特発性肺線維症"} < set(loaded.classes)
    assert "<b>" not in (root / "datasheet.html").read_text()
    assert list(read_rows(root / "metadata.csv")[0]) == ["file_name", "label"]
    assert labels_by_pixels(wsi_ipf.tile(root, tmp_path / "again", size=32).store.view()) == expected


def test_webdataset_reads_the_shards(odd, tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "SHARD_PATCHES", 5)
    root = wsi_ipf.export(odd.path, tmp_path / "export", format="webdataset").parent
    shards = sorted(map(str, root.glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8").to_tuple("png", "cls", "json"))
    names = [counts["name"] for counts in json.loads((root / "datasheet.json").read_text())["classes"]]
    assert {pixels.tobytes(): metadata["label"] for pixels, _, metadata in samples} == labels_by_pixels(odd.view())
    assert [names[index] for _, index, _ in samples] == [metadata["label"] for *_, metadata in samples]
    assert len(shards) == 3
    card = yaml.safe_load((root / "README.md").read_text().split("---")[1])  # as Hugging Face's `load_dataset` reads it
    assert sorted(map(str, root.glob(card["configs"][0]["data_files"]))) == shards
    assert len({index for _, index, _ in samples[:5]}) > 3


@pytest.mark.slow
def test_the_datasheet_gives_scale_counts_settings_and_audit(lab, small_audit_encoder, run, tmp_path):
    synthetic = shutil.copytree(lab.root / "synthetic", tmp_path / "synthetic")
    for message in ("not audited", "failed an audit"):
        status, output = run("export", synthetic, "-o", tmp_path / message)
        assert status == 0, output
        assert message in output, output
        page = (tmp_path / message / "datasheet.html").read_text()
        assert [text for text in (message, "492.8 µm", "<td>20</td>", "per_class") if text not in page] == []
        assert message in (tmp_path / message / "run.log").read_text()
        wsi_ipf.audit_synthetic(synthetic, lab.root / "g-store", tmp_path / "audit")


@pytest.mark.slow
def test_a_mixed_store_counts_as_real(lab, run, tmp_path):
    tables = [wsi_ipf.export(lab.root / name, tmp_path / name) for name in ("synthetic", "s-store")]
    mixed = wsi_ipf.tile(tables, tmp_path / "mixed", size=8).store
    status, output = run("export", mixed.path, "-o", tmp_path / "export")
    assert status == 0, output
    assert "counts as real" in output, output
    assert json.loads((tmp_path / "export/datasheet.json").read_text())["content"] == "real"


def test_a_finished_export_is_kept_and_a_broken_one_is_noticed(odd, tmp_path):
    table = wsi_ipf.export(odd.path, tmp_path / "export", format="webdataset")
    assert wsi_ipf.export(odd.path, tmp_path / "export", format="webdataset") == table
    for format, message in (("imagefolder", "holds another export"), ("zip", "Choose from png")):
        with pytest.raises(wsi_ipf.InputError, match=message):
            wsi_ipf.export(odd.path, tmp_path / "export", format=format)
    (tmp_path / "export/shard-000000.tar").unlink()
    with pytest.raises(wsi_ipf.InputError, match="files are gone"):
        wsi_ipf.export(odd.path, tmp_path / "export", format="webdataset")
