"""The leak guard on a finished model."""

import shutil

import pytest
from PIL import Image
from sample_data import TINY_SETTINGS, read_rows, stain_texture, write_table

import wsi_ipf

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seen", ["s", "g"], ids=["directly", "through the generator"])
@pytest.mark.parametrize("disguise", ["none", "renamed copy", "exported", "exported and re-encoded", "without sidecar"])
def test_evaluate_refuses_what_shaped_the_model(seen, disguise, lab, tmp_path, run):
    rows = [(f"{seen}0", "IPF", lab.root / f"{seen}/{seen}0.svs")]
    if disguise == "renamed copy":
        rows = [("stranger", "IPF", shutil.copy(rows[0][2], tmp_path / "other.svs"))]
    elif disguise != "none":
        exported = wsi_ipf.export(lab.root / f"{seen}-store", tmp_path / "export")
        patch = tmp_path / "export" / read_rows(exported)[0]["path"]
        if disguise == "without sidecar":
            patch = shutil.copy(patch, tmp_path / "loose.png")
        elif disguise == "exported and re-encoded":
            image = Image.open(patch)
            patch = patch.with_suffix(".jpg")
            image.save(patch)
        rows = [("stranger", "IPF", patch)]
    table = write_table(tmp_path / "cohort.csv", [*rows, ("new1", "NSIP", lab.root / "new/new1.svs")])
    status, text = run("evaluate", lab.model, table, "-o", tmp_path / "out", "--different-patients")
    assert status == 2
    assert "leak" in text
    assert rows[0][0] in text
    assert "new1" not in text
    assert not (tmp_path / "out/cases.csv").exists()


def test_a_match_on_id_alone_can_be_waived(lab, tmp_path, run):
    table = write_table(tmp_path / "cohort.csv", [("G0", "IPF", lab.root / "new/new0.svs")])
    status, text = run("evaluate", lab.model, table, "-o", tmp_path / "out")
    assert status == 2
    assert "--different-patients" in text
    status, printed = run("evaluate", lab.model, table, "-o", tmp_path / "out", "--different-patients")
    assert status == 0, printed


def test_lineage_follows_exported_synthetic_patches(lab, tmp_path):
    table = wsi_ipf.export(lab.root / "synthetic", tmp_path / "export")
    wsi_ipf.tile(table, tmp_path / "store", size=8)
    wsi_ipf.train(lab.root / "s-store", tmp_path / "model", pretrain_on=tmp_path / "store", **TINY_SETTINGS)
    with pytest.raises(wsi_ipf.LeakError, match="g0, g1"):
        wsi_ipf.evaluate(tmp_path / "model", lab.root / "g-store", tmp_path / "out")
    with pytest.raises(wsi_ipf.InputError, match="never scored as patients"):
        wsi_ipf.evaluate(lab.model, table, tmp_path / "out")
    (tmp_path / "export/lineage.json").unlink()
    with pytest.raises(wsi_ipf.InputError, match="is synthetic"):
        wsi_ipf.tile(table, tmp_path / "unknown")


@pytest.mark.parametrize(("store", "mpp", "refusal"), [("s-store", 15.9, "leak"), ("synthetic", 50, "never scored")])
def test_a_pixel_size_does_not_launder_exported_patches(store, mpp, refusal, lab, tmp_path):
    patch = read_rows(wsi_ipf.export(lab.root / store, tmp_path))[0]["path"]
    Image.fromarray(stain_texture(64, 64)).save(tmp_path / patch)  # known by its name alone
    table = write_table(tmp_path / "new.csv", [("stranger", "IPF", patch)])
    with pytest.raises(wsi_ipf.InputError, match=refusal):
        wsi_ipf.evaluate(lab.model, table, tmp_path / "out", mpp=mpp, min_tissue=0)


def test_a_model_names_no_case_and_no_path(lab):
    assert sorted(path.name for path in lab.model.iterdir() if path.name != "run.log") == [
        "familiar.safetensors",
        "manifest.json",
        "model.safetensors",
        "model_card.html",
        "statistics.safetensors",
    ]
    text = "".join((lab.model / name).read_text() for name in ("manifest.json", "model_card.html", "run.log"))
    assert '"s0"' not in text
    assert str(lab.root) not in text
