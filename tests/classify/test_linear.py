"""Logistic regression, against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from classify.linear import fit_logistic, inverse_penalty


@pytest.mark.parametrize("width", [1, 6, 200])
def test_the_regression_is_scikit_learns(width):
    rng = np.random.default_rng(width)
    features = rng.normal(5, 3, (30, width))
    labellings = rng.random((3, 30)) < 0.35
    for labels, weights, intercept in zip(labellings, *fit_logistic(features, labellings), strict=True):
        theirs = LogisticRegression(C=inverse_penalty(width), class_weight="balanced", tol=1e-10, max_iter=10_000)
        expected = make_pipeline(StandardScaler(), theirs).fit(features, labels).decision_function(features)
        np.testing.assert_allclose(features @ weights + intercept, expected, atol=1e-4)
