"""Calibration, predictive values and indeterminate calls, against scikit-learn and closed forms."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from classify.calibration import calibration_intercept, calibration_slope, indeterminate_mask, predictive_values
from classify.metrics import ConfusionMatrix


@pytest.mark.parametrize("slope", [0.5, 1.5])
def test_the_slope_is_scikit_learns_and_the_intercept_evens_the_mean(slope):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, 400)
    targets = rng.random(400) < expit(slope * logits - 0.7)
    scores = expit(logits)[None]
    expected = LogisticRegression(C=np.inf, tol=1e-10).fit(logits[:, None], targets).coef_[0, 0]
    found = calibration_slope(targets, scores)
    assert found.value == pytest.approx(expected, abs=1e-4)
    assert found.low < slope < found.high
    assert calibration_slope(targets, scores.repeat(3, 0)) == pytest.approx(found, abs=1e-4)
    shift = calibration_intercept(targets, scores).value
    assert expit(logits + shift).mean() == pytest.approx(targets.mean(), abs=1e-5)


def test_constant_scores_have_no_slope_and_the_intercept_of_a_proportion():
    targets = np.arange(40) < 10
    scores = np.full((1, 40), 0.5)
    half_width = 1.96 * np.sqrt(1 / 10 + 1 / 30)
    assert calibration_slope(targets, scores) is None
    assert calibration_intercept(targets, scores) == pytest.approx(
        logit(0.25) + np.array([0, -half_width, half_width]), abs=1e-3
    )


def test_scores_that_separate_the_classes_have_no_slope():
    assert calibration_slope(np.arange(6) < 3, np.linspace(1, 0, 6)[None]) is None


def test_predictive_values_follow_bayess_rule():
    found = predictive_values(ConfusionMatrix(90, 10, 20, 80), prevalence=0.1)
    assert found["ppv"].value == pytest.approx(0.09 / (0.09 + 0.18))
    assert found["npv"].value == pytest.approx(0.72 / (0.72 + 0.01))
    # Mercaldo, Lau and Zhou's logit interval
    half_width = 1.96 * np.sqrt(0.1 / (0.9 * 100) + 0.8 / (0.2 * 100))
    assert found["ppv"][1:] == pytest.approx(expit(logit(1 / 3) + np.array([-half_width, half_width])), abs=0.015)


def test_a_call_that_is_never_made_has_no_predictive_value():
    assert predictive_values(ConfusionMatrix(5, 0, 5, 0), 0.3)["npv"] is None
    assert predictive_values(ConfusionMatrix(5, 1, 0, 0), 0.3) == {"ppv": None, "npv": None}


def test_the_zone_lies_between_its_limits_for_any_number_of_classes():
    assert indeterminate_mask(np.array([[0.4], [0.41], [0.59], [0.6]])).tolist() == [False, True, True, False]
    assert indeterminate_mask(np.array([[0.5, 0.4, 0.1], [0.2, 0.3, 0.5]])).tolist() == [True, False]
