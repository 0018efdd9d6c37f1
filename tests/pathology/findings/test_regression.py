"""The discriminant of squares."""

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from wsi_ipf.pathology.findings import regression


def fit(features, targets, cases, num_findings=2):
    weights = np.ones(len(targets))
    return regression.fit_square_discriminant(features.astype(np.float32), targets, cases, weights, num_findings)


def test_without_shrinkage_and_with_one_case_its_direction_is_fishers(monkeypatch):
    monkeypatch.setattr(regression, "SHRINKAGE", 0)
    rng = np.random.default_rng(0)
    targets = rng.integers(2, size=400)
    features = (rng.normal(size=(400, 5)) + targets[:, None]) @ rng.normal(size=(5, 5))
    ours = fit(features, targets, np.zeros(400, int)).weights[:, 1]
    fishers = LinearDiscriminantAnalysis().fit(features, targets).coef_[0]
    np.testing.assert_allclose(ours / np.linalg.norm(ours), fishers / np.linalg.norm(fishers), atol=1e-3)


def test_it_prefers_a_feature_that_varies_by_square_to_one_that_varies_as_much_by_case():
    rng = np.random.default_rng(0)
    cases = np.arange(1200) // 200
    targets = rng.integers(2, size=1200)
    by_case = np.array([-1, 1] * 3)[cases]
    features = np.column_stack([rng.normal(size=1200), by_case]) + targets[:, None]
    square_weight, case_weight = fit(features, targets, cases).weights[:, 1]
    assert square_weight > 3 * abs(case_weight)


def test_a_finding_without_examples_is_never_predicted():
    features = np.random.default_rng(0).normal(size=(20, 3))
    classifier = fit(features, np.full(20, 1), np.zeros(20, int), num_findings=3)
    assert set((features @ classifier.weights + classifier.intercepts).argmax(1)) == {1}
