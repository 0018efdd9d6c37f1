"""New input is cut as the training slides were."""

import pytest
from made import TINY, patch_cohort, small_slide, write_table

import wsi_ipf


def test_input_at_another_scale_or_none_is_refused(lab, tmp_path):
    wsi_ipf.tile(lab.new, tmp_path / "store", patch_um=300, size=32)
    for inputs, options in ((tmp_path / "store", {}), (lab.new, {"patch_um": 300}), (lab.new, {"patch_px": 32})):
        with pytest.raises(wsi_ipf.InputError, match="the model's 492"):
            wsi_ipf.predict(lab.model, inputs, tmp_path / "out", **options)
    patches = patch_cohort(tmp_path / "patches")
    with pytest.raises(wsi_ipf.InputError, match="no known scale"):
        wsi_ipf.predict(lab.model, patches, tmp_path / "out")
    assert len(wsi_ipf.predict(lab.model, patches, tmp_path / "out", patch_um=492.8).cases) == 6


def test_a_model_of_ready_made_patches_needs_a_scale_for_slides(lab, tmp_path):
    wsi_ipf.tile(patch_cohort(tmp_path / "patches"), tmp_path / "store", size=32)
    wsi_ipf.train(tmp_path / "store", tmp_path / "model", **TINY)
    for inputs in (lab.new, lab.root / "new-store"):
        with pytest.raises(wsi_ipf.InputError, match="--patch-um"):
            wsi_ipf.predict(tmp_path / "model", inputs, tmp_path / "out")
    assert len(wsi_ipf.predict(tmp_path / "model", lab.new, tmp_path / "out", patch_um=246.4).patches) == 4 * 48


def test_a_model_trained_inside_regions_asks_for_them(lab, tmp_path):
    (tmp_path / "r.json").write_text('{"type": "Polygon", "coordinates": [[[0,0],[200,0],[200,200],[0,200],[0,0]]]}')
    rows = [(n, label, small_slide(tmp_path / f"{n}.svs", n), "r.json") for n, label in enumerate(["IPF", "NSIP"])]
    wsi_ipf.tile(write_table(tmp_path / "t.csv", rows, ("case", "label", "path", "roi")), tmp_path / "store", size=32)
    wsi_ipf.train(tmp_path / "store", tmp_path / "model", **TINY)
    with pytest.raises(wsi_ipf.InputError, match="--whole-slide"):
        wsi_ipf.predict(tmp_path / "model", lab.new, tmp_path / "out")
    assert len(wsi_ipf.predict(tmp_path / "model", lab.new, tmp_path / "out", whole_slide=True).patches) == 48
