"""Studies and predictions that hold only some bags at a time."""

import weakref

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from sample_data import write_table

import wsi_ipf
from wsi_ipf.pathology.classifiers import bags
from wsi_ipf.pathology.classifiers.references import REFERENCE_PATCHES
from wsi_ipf.pathology.store import View, views

SETTINGS = {"preset": "quick", "folds": 2, "arms": ["frozen", "mil"], "mil": {"epochs": 1, "min_steps": 3}}


def test_the_moments_of_all_patches_come_from_those_of_their_bags():
    torch.manual_seed(0)
    parts = [index + torch.randn(size, 5) for index, size in enumerate((1, 7, 30))]
    torch.testing.assert_close(bags.patch_std_mean(parts), torch.std_mean(torch.cat(parts), 0))


def study_and_predict(folder, name):
    options = {"features": folder / "features"}
    study = wsi_ipf.run_study(folder / "cohort.csv", folder / name, **options, **SETTINGS)
    prediction = wsi_ipf.predict(folder / name / "model", folder / "cohort.csv", folder / f"{name}-scored", **options)
    return study.cases, study.patches, prediction.cases, prediction.slides, prediction.patches


@pytest.mark.slow
def test_a_cohort_that_does_not_fit_gives_the_same_scores_and_is_never_held_whole(tmp_path, monkeypatch):
    (tmp_path / "features").mkdir()
    for slide in range(16):
        with h5py.File(tmp_path / f"features/s{slide}.h5", "w") as file:
            file["features"] = np.random.default_rng(slide).normal(slide % 2, 1, (200, 8))
    rows = [(f"p{slide % 8}", ("IPF", "NSIP")[slide % 2], f"s{slide}.svs") for slide in range(16)]
    write_table(tmp_path / "cohort.csv", rows)
    expected = study_and_predict(tmp_path, "held")

    read = View.features
    alive = []
    most_rows = 0

    def counted(view):
        nonlocal most_rows
        features = read(view)
        alive.append(weakref.ref(features))
        most_rows = max(most_rows, sum(len(reference()) for reference in alive if reference() is not None))
        return features

    monkeypatch.setattr(View, "features", counted)
    monkeypatch.setattr(bags, "KEPT_BYTES", 0)
    monkeypatch.setattr(views, "PATCHES_PER_GROUP", 500)
    for table, expected_table in zip(study_and_predict(tmp_path, "read"), expected, strict=True):
        pd.testing.assert_frame_equal(table, expected_table)
    assert 400 <= most_rows <= REFERENCE_PATCHES + 2 * 400  # the model's sample and two cases, of 3,200
