"""A new kind of model is one class."""

import pytest
import torch
from sample_data import TINY_SETTINGS, write_patch_cohort

import wsi_ipf
from wsi_ipf.pathology.classifiers import kinds
from wsi_ipf.pathology.study.arms import ARMS, Arm


@pytest.fixture
def nearest_centroid(monkeypatch):
    monkeypatch.setattr(kinds, "KINDS", dict(kinds.KINDS))

    class NearestCentroid(kinds.ModelKind):
        name = "centroid"
        description = "the nearest class centroid"

        def __init__(self, width, classes):
            super().__init__()
            self.centroids = torch.nn.Parameter(torch.zeros(classes, width), requires_grad=False)

        def fit(self, bags, targets):
            means = torch.stack([bag.mean(0) for bag in bags])
            for index in range(len(self.centroids)):
                self.centroids[index] = means[targets == index].mean(0)

        def forward(self, bags):
            return -torch.cdist(bags.mean(1), self.centroids)

    arm = Arm("centroid", "the class whose mean features are nearest", lambda fold: fold.frozen_head("centroid"))
    monkeypatch.setitem(ARMS, "centroid", arm)
    return NearestCentroid


@pytest.mark.slow
def test_a_new_kind_is_studied_exported_and_used(nearest_centroid, tmp_path):
    settings = TINY_SETTINGS | {"arms": ["centroid"], "folds": 2, "tiling": {"size": 32}}
    results = wsi_ipf.run_study(write_patch_cohort(tmp_path, 6), tmp_path / "out", **settings)
    assert results.metrics["results"][0]["case"]["auc"] == 1
    assert "the nearest class centroid" in (tmp_path / "out/model/model_card.html").read_text()

    exported = wsi_ipf.export(tmp_path / "out/model", tmp_path / "exported")
    new_cases = write_patch_cohort(tmp_path / "new", 2, prefix="n", seed=1)
    predicted = wsi_ipf.predict(exported, new_cases, tmp_path / "scored").cases
    assert list(predicted["call"]) == ["IPF", "NSIP"]

    model = wsi_ipf.load_model(exported)
    images = torch.from_numpy(wsi_ipf.Store.open(tmp_path / "scored/store").view(["n0"]).load()).permute(0, 3, 1, 2)
    probability = model.case_probabilities(model.features(images))["IPF"]
    assert probability == pytest.approx(predicted["probability"][0], abs=0.02)


@pytest.mark.slow
def test_a_new_revision_of_a_kind_is_fitted_again(nearest_centroid, tmp_path):
    settings = TINY_SETTINGS | {"arms": ["centroid"], "folds": 2, "tiling": {"size": 32}}
    table = write_patch_cohort(tmp_path, 4)
    wsi_ipf.run_study(table, tmp_path / "out", **settings)
    nearest_centroid.revision = 1
    pending = wsi_ipf.plan_study(table, tmp_path / "out", **settings).tasks
    assert sorted(task.kind for task in pending) == ["model"] * 3 + ["scores"] * 2


def test_an_unknown_kind_is_refused_with_the_known_ones():
    with pytest.raises(wsi_ipf.InputError, match="no kind of model named later; the kinds are mean, discriminant"):
        kinds.get_model_kind("later")
