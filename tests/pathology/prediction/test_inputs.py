"""New input is cut as the training slides were."""

import pytest
from sample_data import TINY_SETTINGS, stain_texture, write_patch_cohort, write_small_slide, write_table
from sample_slides import write_czi

import wsi_ipf

pytestmark = pytest.mark.slow


def test_input_at_another_scale_or_none_is_refused(lab, tmp_path):
    wsi_ipf.tile(lab.new, tmp_path / "store", patch_um=300, size=32)
    for inputs, options in ((tmp_path / "store", {}), (lab.new, {"patch_um": 300}), (lab.new, {"patch_px": 32})):
        with pytest.raises(wsi_ipf.InputError, match="the model's 492"):
            wsi_ipf.predict(lab.model, inputs, tmp_path / "out", **options)
    patches = write_patch_cohort(tmp_path / "patches")
    with pytest.raises(wsi_ipf.InputError, match="no known scale"):
        wsi_ipf.predict(lab.model, patches, tmp_path / "out")
    assert len(wsi_ipf.predict(lab.model, patches, tmp_path / "out", patch_um=492.8).cases) == 6


def test_a_model_of_ready_made_patches_needs_a_scale_for_slides(lab, tmp_path):
    wsi_ipf.tile(write_patch_cohort(tmp_path / "patches"), tmp_path / "store", size=32)
    wsi_ipf.train(tmp_path / "store", tmp_path / "model", **TINY_SETTINGS)
    for inputs in (lab.new, lab.root / "new-store"):
        with pytest.raises(wsi_ipf.InputError, match="--patch-um"):
            wsi_ipf.predict(tmp_path / "model", inputs, tmp_path / "out")
    assert len(wsi_ipf.predict(tmp_path / "model", lab.new, tmp_path / "out", patch_um=246.4).patches) == 4 * 48


def test_a_model_trained_inside_regions_asks_for_them(lab, tmp_path):
    (tmp_path / "r.json").write_text('{"type": "Polygon", "coordinates": [[[0,0],[200,0],[200,200],[0,200],[0,0]]]}')
    rows = [
        (n, label, write_small_slide(tmp_path / f"{n}.svs", n), "r.json") for n, label in enumerate(["IPF", "NSIP"])
    ]
    wsi_ipf.tile(write_table(tmp_path / "t.csv", rows, ("case", "label", "path", "roi")), tmp_path / "store", size=32)
    wsi_ipf.train(tmp_path / "store", tmp_path / "model", **TINY_SETTINGS)
    with pytest.raises(wsi_ipf.InputError, match="--whole-slide"):
        wsi_ipf.predict(tmp_path / "model", lab.new, tmp_path / "out")
    assert len(wsi_ipf.predict(tmp_path / "model", lab.new, tmp_path / "out", whole_slide=True).patches) == 48


@pytest.mark.parametrize("setting", [{"min_tissue": 0.9}, {"min_focus": 0.001}, {"overlap": 0.5}])
@pytest.mark.parametrize("command", [wsi_ipf.predict, wsi_ipf.evaluate])
def test_a_store_cut_by_other_settings_is_refused(command, setting, lab, tmp_path):
    wsi_ipf.tile(lab.new, tmp_path / "store", size=32, **setting)
    for inputs in (tmp_path / "store", [tmp_path / "store", lab.root / "g-store"]):
        with pytest.raises(wsi_ipf.InputError, match=f"was cut with {next(iter(setting))}"):
            command(lab.model, inputs, tmp_path / "out")


def test_settings_count_only_where_they_chose_patches_and_options_still_apply(lab, tmp_path):
    expected = wsi_ipf.predict(lab.model, lab.new, tmp_path / "out", min_tissue=0.9, mpp=1).patches["probability"]
    wsi_ipf.tile(lab.new, tmp_path / "store", size=32, min_tissue=0.9, czi_colour="stored")
    wsi_ipf.export(tmp_path / "store", tmp_path / "export")
    wsi_ipf.tile(tmp_path / "export", tmp_path / "patches", size=32, min_tissue=0.3, overlap=0.5)
    for store, options in (("store", {"min_tissue": 0.9}), ("patches", {"min_tissue": 0.9})):
        probabilities = wsi_ipf.predict(lab.model, tmp_path / store, tmp_path / "out", **options).patches["probability"]
        assert list(probabilities) == pytest.approx(list(expected), abs=1e-5)


def test_other_region_classes_and_czi_colour_are_refused(lab, tmp_path):
    (tmp_path / "r.json").write_text('{"type": "Polygon", "coordinates": [[[0,0],[200,0],[200,200],[0,200],[0,0]]]}')
    slide = write_czi(tmp_path / "a.czi", {0: (0, 0, stain_texture(256, 256))}, 7.7)
    for name, options in (("roi_include", {"roi_include": ["Unclassified"]}), ("czi_colour", {"czi_colour": "stored"})):
        wsi_ipf.tile(slide, tmp_path / name, size=32, roi=tmp_path / "r.json", **options)
        with pytest.raises(wsi_ipf.InputError, match=f"was cut with {name}"):
            wsi_ipf.predict(lab.model, tmp_path / name, tmp_path / "out")
    with pytest.raises(wsi_ipf.InputError, match="no region file has the class Vesel"):
        wsi_ipf.predict(lab.model, slide, tmp_path / "out", roi=tmp_path / "r.json", roi_exclude=["Vesel"])


def test_slides_and_unscaled_patches_are_scored_together_only_at_a_stated_width(lab, tmp_path):
    inputs = [lab.new, write_patch_cohort(tmp_path / "patches", 2)]
    with pytest.raises(wsi_ipf.InputError, match="it mixes"):
        wsi_ipf.predict(lab.model, inputs, tmp_path / "out")
    with pytest.raises(wsi_ipf.InputError, match="no known scale"):
        wsi_ipf.evaluate(lab.model, inputs, tmp_path / "evaluated")
    assert len(wsi_ipf.predict(lab.model, inputs, tmp_path / "out", patch_um=492.8).cases) == 6


def test_an_export_is_judged_by_how_its_slides_were_cut(lab, tmp_path):
    wsi_ipf.tile(lab.new, tmp_path / "store", size=32, min_tissue=0.9)
    exported = wsi_ipf.export(tmp_path / "store", tmp_path / "pngs")
    wsi_ipf.tile(exported, tmp_path / "again", size=32)
    for index, inputs in enumerate([exported, tmp_path / "again"]):
        with pytest.raises(wsi_ipf.InputError, match=r"was cut with min_tissue 0\.9"):
            wsi_ipf.evaluate(lab.model, inputs, tmp_path / f"refused-{index}")
    wsi_ipf.train(tmp_path / "again", tmp_path / "model", **TINY_SETTINGS)
    assert wsi_ipf.predict(tmp_path / "model", tmp_path / "store", tmp_path / "scored").cases["patches"].sum() == 48
