"""Saved estimators, against scikit-learn's own."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC, SVR

from wsi_ipf.ct.base import estimators


@pytest.mark.parametrize("classes", [[1, 4], [0, 2, 3, 5]])
def test_saved_estimators_answer_as_scikit_learn_does(classes, tmp_path):
    rng = np.random.default_rng(0)
    targets = rng.choice(classes, 200)
    x = rng.normal(targets[:, None] / 3, 1, (200, 4))
    new = rng.normal(1, 2, (300, 4))
    svms = [SVC(gamma=0.3), SVR(gamma=0.3)]
    forests = [RandomForestClassifier(7), RandomForestRegressor(7)]
    for estimator in [*svms, *forests, GaussianNB(), LogisticRegression()]:
        estimators.save_estimators(estimators.estimator_to_arrays(estimator.fit(x, targets)), tmp_path)
        actual = estimators.predict_from_arrays(estimators.load_estimators(tmp_path), new, 6)
        if isinstance(estimator, SVC):
            assert actual.argmax(1).tolist() == estimator.predict(new).tolist()
        elif actual.ndim == 2:
            np.testing.assert_allclose(actual[:, classes], estimator.predict_proba(new), atol=1e-9)
        else:
            np.testing.assert_allclose(actual, estimator.predict(new), atol=1e-9)
