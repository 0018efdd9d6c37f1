"""Images of different or unknown scales are never learned together."""

import pytest
from sample_data import (
    stain_texture,
    write_patch_cohort,
    write_slide_cohort,
    write_small_slide,
    write_table,
)

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.store.uniformity import pretraining_problems


def test_scaled_and_unscaled_images_never_meet_in_a_store(tmp_path):
    slides = write_slide_cohort(tmp_path / "slides", 2)
    patches = write_patch_cohort(tmp_path / "patches", 2)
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
    assert not pretraining_problems(scaled.view(), 500)
    assert not pretraining_problems(unscaled.view(), None)
    for store, real_um in ((scaled, None), (scaled, 250), (unscaled, 492.8)):
        assert "use one scale" in pretraining_problems(store.view(), real_um)[0]


def test_slides_cut_by_pixels_are_trained_on_only_if_all_or_none_have_a_scale(tmp_path):
    write_small_slide(tmp_path / "a.svs")
    write_svs(tmp_path / "b.svs", stain_texture(256, 256, 2), 0)
    table = write_table(tmp_path / "t.csv", [("1", "IPF", "a.svs"), ("2", "NSIP", "b.svs")])
    wsi_ipf.tile(table, tmp_path / "store", patch_px=64, size=16)
    with pytest.raises(wsi_ipf.InputError, match="it mixes"):
        wsi_ipf.train(tmp_path / "store", tmp_path / "model")
