"""The frozen arms on a foundation model, which reads each patch again from its slide."""

import numpy as np
import pytest
import torch
from sample_data import (
    PINK,
    PURPLE,
    TINY_SETTINGS,
    psnr,
    read_rows,
    tissue_on_glass,
    write_patch_cohort,
    write_slide_cohort,
    write_table,
)

import wsi_ipf
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.store.loader import read_high_resolution

SHRUNKEN = {"embed_dim": 16, "depth": 1, "num_heads": 1}
SETTINGS = TINY_SETTINGS | {"backbones": ["uni"], "backbone_arguments": SHRUNKEN, "arms": ["frozen"], "folds": 2}


def fine_slide(path, seed, colour=PINK):
    """Two patches of 256 µm, each 448 px."""
    pixels = tissue_on_glass(1000, 600, (0, 0, 896, 448), seed, colour, grain=4)
    write_svs(path, pixels, 256 / 448)
    return pixels


def test_high_resolution_reads_hold_detail_that_the_store_lacks(tmp_path):
    pixels = fine_slide(tmp_path / "a.svs", 0)
    view = wsi_ipf.tile(tmp_path / "a.svs", tmp_path / "store", patch_um=256, size=64).store.view()
    expected = np.stack([pixels[:448, :448], pixels[:448, 448:896]])
    quality = psnr(np.stack(list(read_high_resolution(view, 448))), expected)
    assert quality > 30
    assert quality > psnr(view.load(448), expected) + 8
    fine_slide(tmp_path / "a.svs", 1)
    with pytest.raises(wsi_ipf.InputError, match="has changed since it was tiled"):
        list(read_high_resolution(view, 448))


@pytest.mark.slow
def test_a_study_and_its_model_encode_tiles_at_the_models_scale(tmp_path):
    rows = [(f"c{n}", ("IPF", "NSIP")[n % 2], f"{n}.svs") for n in range(4)]
    for n in range(5):
        fine_slide(tmp_path / f"{n}.svs", n, (PURPLE, PINK)[n % 2])
    table = write_table(tmp_path / "cohort.csv", rows)
    tiling = {"patch_um": 256, "size": 64}
    wsi_ipf.run_study(table, tmp_path / "study", **SETTINGS, tiling=tiling)
    model = tmp_path / "study/model"
    assert SavedModel.open(model).job.backbone.encoder.tiles == 2
    assert list(wsi_ipf.predict(model, tmp_path / "4.svs", tmp_path / "scored").cases["call"]) == ["IPF"]
    with pytest.raises(wsi_ipf.InputError, match="takes 448 px across a patch, and these have only 64"):
        wsi_ipf.load_model(model)(torch.zeros(1, 3, 64, 64, dtype=torch.uint8))

    (tmp_path / "4.svs").unlink()
    with pytest.raises(wsi_ipf.InputError, match="is no longer there"):
        wsi_ipf.predict(model, tmp_path / "scored/store", tmp_path / "again")


@pytest.mark.slow
def test_a_coarse_slide_is_not_enlarged(tmp_path):
    with pytest.raises(wsi_ipf.InputError, match="only 64 px across a patch, and the model takes 896"):
        wsi_ipf.run_study(write_slide_cohort(tmp_path, 4), tmp_path / "study", **SETTINGS)


@pytest.mark.slow
def test_random_labels_stay_at_chance(tmp_path):
    table = write_patch_cohort(tmp_path, 80, 1)
    labels = np.random.default_rng(0).permutation(["IPF", "NSIP"] * 40)
    write_table(table, [(row["case"], label, row["path"]) for row, label in zip(read_rows(table), labels, strict=True)])
    metrics = wsi_ipf.run_study(table, tmp_path / "study", **SETTINGS).metrics
    assert abs(metrics["results"][0]["case"]["auc"] - 0.5) < 0.2, metrics["results"]
    assert "no known scale, so each is encoded whole" in (tmp_path / "study/report.html").read_text()
