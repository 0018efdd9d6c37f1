"""The regression on covariates, and the weights of its evidence."""

import numpy as np
import pytest

from wsi_ipf.pathology.classifiers.clinical import CovariateRegression, evidence_weights
from wsi_ipf.pathology.cohort.covariates import Covariate


def test_no_other_case_shapes_the_filling_or_the_categories():
    ages = {"a": 50.0, "b": 70.0, "d": 66.0}
    habits = {"a": "never", "b": "former", "c": "never"}

    def covariates(age, habit):
        return [
            Covariate(name="age", numeric=True, values=ages | age),
            Covariate(name="smoking", numeric=False, values=habits | habit),
        ]

    plain = covariates({}, {})
    others = covariates({"x": 62.0, "y": 20.0}, {"x": "pipe"})
    fitted = CovariateRegression.fit(plain, list("abcd"), np.array([0, 1, 0, 1]))
    assert fitted == CovariateRegression.fit(others, list("abcd"), np.array([0, 1, 0, 1]))
    of_mean_age_and_a_new_category, of_nothing_known = fitted.logits(others, ["x", "z"])
    assert of_mean_age_and_a_new_category == pytest.approx(of_nothing_known)


def test_any_number_of_classes_is_learned():
    rng = np.random.default_rng(0)
    targets = np.arange(80) % 4
    cases = [str(index) for index in range(80)]
    halves = {"first": targets // 2, "second": targets % 2}
    covariates = [
        Covariate(name=name, numeric=True, values=dict(zip(cases, rng.normal(half, 0.1).tolist(), strict=True)))
        for name, half in halves.items()
    ]
    logits = CovariateRegression.fit(covariates, cases[:40], targets[:40]).logits(covariates, cases[40:])
    assert list(logits.argmax(1)) == list(targets[40:])


@pytest.mark.parametrize("classes", [2, 3])
def test_a_source_that_only_remembers_its_training_cases_loses_its_weight(classes):
    rng = np.random.default_rng(classes)
    targets = rng.permutation(np.arange(120) % classes)
    informed = rng.normal(np.eye(classes)[targets], 1)  # these are the true logits
    noise = rng.normal(0, 2, informed.shape)

    def fit_and_score(training, held_out):
        remembering = noise.copy()
        remembering[training] = 9 * np.eye(classes)[targets[training]]
        return np.stack([informed[held_out], remembering[held_out]])

    assert evidence_weights(targets, fit_and_score) == pytest.approx([1, 0], abs=0.3)
