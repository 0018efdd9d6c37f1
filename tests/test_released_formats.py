"""What released versions wrote opens whole."""

import numpy as np
import pytest
from made import TINY, read_rows

import wsi_ipf


def test_a_store_and_generator_of_format_1_open(released, tmp_path):
    view = wsi_ipf.Store.open(released / "store").view()
    assert (view.load().shape, len(view.by_case())) == ((16, 16, 16, 3), 4)
    drawn = wsi_ipf.sample([released / "generator"], tmp_path / "drawn", 4).view().load()
    np.testing.assert_allclose(drawn, wsi_ipf.Store.open(released / "synthetic").view().load(), atol=1)
    assert wsi_ipf.train(released / "store", tmp_path / "model", **TINY).details["patches"] == 16


@pytest.mark.parametrize("name", ["model", "study/model"])
def test_a_classifier_of_format_1_scores_as_it_did_and_still_knows_its_cases(released, tmp_path, name):
    expected = [float(row["probability"]) for row in read_rows(released / f"{name.replace('/', '-')}.csv")]
    found = wsi_ipf.predict(released / name, released / "store", tmp_path / "out").patches["probability"]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(wsi_ipf.LeakError):
        wsi_ipf.evaluate(released / name, released / "store", tmp_path / "evaluation")


def test_a_study_of_format_1_is_found_finished(released):
    before = read_rows(released / "study/cases.csv")
    arguments = released / "patches/cohort.csv", released / "study"
    assert not wsi_ipf.plan_study(*arguments, config=released / "settings.toml").tasks
    wsi_ipf.run_study(*arguments, config=released / "settings.toml")
    assert read_rows(released / "study/cases.csv") == before


def test_a_ct_model_of_format_1_labels_as_it_did(released, tmp_path):
    wsi_ipf.ct.predict(released / "ct-model", released / "slab.nii.gz", tmp_path / "out")
    (found,), (expected,) = read_rows(tmp_path / "out/cases.csv"), read_rows(released / "ct-model.csv")
    shares = [name for name in expected if name.endswith("_share")]
    assert [float(found[name]) for name in shares] == pytest.approx(
        [float(expected[name]) for name in shares], abs=0.02
    )
