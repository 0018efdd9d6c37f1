"""The profiles and thresholds of the case models."""

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from classify.metrics import youden_threshold
from wsi_ipf.ct.ila.case_models import resample_profile


def test_profiles_are_cubic_and_stay_probabilities():
    np.testing.assert_allclose(resample_profile(np.linspace(0, 1, 9) ** 3), np.linspace(0, 1, 64) ** 3, atol=1e-12)
    assert np.ptp(resample_profile(np.array([0, 0, 0, 1, 1, 1.0]))) == 1


@pytest.mark.parametrize("seed", range(5))
def test_the_youden_threshold_agrees_with_scikit_learn(seed):
    targets = np.arange(40) % 2 == 0
    scores = np.random.default_rng(seed).normal(targets, 1).round(1)
    fpr, tpr, _ = roc_curve(targets, scores)
    predicted = scores >= youden_threshold(targets, scores)
    assert predicted[targets].mean() - predicted[~targets].mean() == pytest.approx((tpr - fpr).max())
