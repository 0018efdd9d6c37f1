"""The discriminant, logistic regression and permutation test, against scikit-learn and simulation."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from classify.linear import CLASS_SEPARATION, fit_discriminant, fit_logistic, inverse_penalty, permutation_test
from classify.metrics import roc_auc

TARGETS = np.arange(24) < 12
CASES = np.arange(24)
FIVE_FOLDS = (CASES % 5).astype(str)


def gaussian_bags(classes, seed=0, patches=30, width=6):
    rng = torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=rng)
    centres = torch.randn(classes, width, generator=rng)
    labels = torch.arange(4 * classes) % classes
    return [torch.randn(patches, width, generator=rng) @ mixing + centres[label] for label in labels], labels


@pytest.mark.parametrize("classes", [2, 4])
def test_unshrunken_and_with_a_case_for_each_class_it_is_scikit_learns(classes, monkeypatch):
    monkeypatch.setattr("classify.linear.SHRINKAGE", 0.0)
    bags, labels = (part[:classes] for part in gaussian_bags(classes))
    weights, biases = fit_discriminant(bags, labels)
    patches = torch.cat(bags).double()
    theirs = LinearDiscriminantAnalysis().fit(patches, labels.repeat_interleave(30)).decision_function(patches)
    theirs = np.diff(theirs) if classes > 2 else theirs[:, None]
    ours = np.diff((patches @ weights.T + biases).numpy())
    # The biases are not Fisher's.
    ours = ours - ours.mean(0)
    theirs = theirs - theirs.mean(0)
    np.testing.assert_allclose(ours / ours.std(), theirs / theirs.std(), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("patches", [1, 30])
def test_the_threshold_lies_midway_between_the_classes_average_cases(seed, patches):
    bags, labels = (part[:-1] for part in gaussian_bags(2, seed, patches))
    for bag in bags[1::2]:  # patchy disease
        bag[: patches // 5] += 20
    weights, biases = fit_discriminant(bags, labels)
    logits = [(bag.double() @ weights.T + biases).diff() for bag in bags]
    means = torch.stack([case.mean() for case in logits])
    scores = torch.stack([case.sigmoid().mean() for case in logits])
    assert float(means[labels == 1].mean() - means[labels == 0].mean()) == pytest.approx(CLASS_SEPARATION)
    assert float(scores[labels == 1].mean() + scores[labels == 0].mean()) / 2 == pytest.approx(0.5, abs=1e-3)


def test_a_large_biopsy_weighs_no_more_and_features_that_never_vary_do_no_harm():
    bags, labels = gaussian_bags(2)
    torch.testing.assert_close(
        fit_discriminant([bags[0].repeat(50, 1), *bags[1:]], labels), fit_discriminant(bags, labels)
    )
    weights, biases = fit_discriminant([torch.ones(3, 4)] * 8, labels)
    assert not weights.any()
    assert biases[0] == biases[1]


def test_a_far_off_class_does_not_make_the_calls_among_the_others_timid():
    bags, labels = gaussian_bags(2)
    far_bags = [bag + 100 for bag in bags]
    weights, biases = fit_discriminant(bags + far_bags, torch.cat([labels, labels + 2]))
    logits = torch.stack([(bag.double() @ weights.T + biases).mean(0) for bag in bags]).diff()[:, 0]
    assert float(logits[labels == 1].mean() - logits[labels == 0].mean()) == pytest.approx(CLASS_SEPARATION)


@pytest.mark.parametrize("width", [1, 6, 200])
def test_the_regression_is_scikit_learns(width):
    rng = np.random.default_rng(width)
    features = rng.normal(5, 3, (30, width))
    labellings = rng.random((3, 30)) < 0.35
    for labels, weights, intercept in zip(labellings, *fit_logistic(features, labellings), strict=True):
        theirs = LogisticRegression(C=inverse_penalty(width), class_weight="balanced", tol=1e-10, max_iter=10_000)
        expected = make_pipeline(StandardScaler(), theirs).fit(features, labels).decision_function(features)
        np.testing.assert_allclose(features @ weights + intercept, expected, atol=1e-4)


@pytest.mark.slow
def test_random_labels_are_seldom_called_better_than_chance():
    rng = np.random.default_rng(0)
    tests = [permutation_test(rng.normal(size=(24, 6)), TARGETS, FIVE_FOLDS, seed, 99) for seed in range(500)]
    assert 0.01 <= np.mean([test.p <= 0.05 for test in tests]) <= 0.07
    assert permutation_test(rng.normal(2 * TARGETS[:, None], size=(24, 6)), TARGETS, FIVE_FOLDS, 0).p <= 0.002


@pytest.mark.parametrize("width", [6, 200])
def test_the_permutation_test_cross_validates_scikit_learns_ridge_regression(width):
    features = np.random.default_rng(0).normal(5 + 0.3 * TARGETS[:, None], 2, (24, width))
    scores = np.zeros(24)
    for fold in np.unique(FIVE_FOLDS):
        test = fold == FIVE_FOLDS
        ridge = make_pipeline(StandardScaler(), Ridge(4 / inverse_penalty(width)))
        scores[test] = ridge.fit(features[~test], TARGETS[~test]).predict(features[test])
    assert permutation_test(features, TARGETS, FIVE_FOLDS, 0).auc == pytest.approx(roc_auc(TARGETS, scores, FIVE_FOLDS))


@pytest.mark.slow
def test_the_permutation_test_keeps_its_error_rate_with_several_unequal_classes():
    rng = np.random.default_rng(0)
    classes = np.repeat([0, 1, 2], [5, 7, 12])
    tests = [permutation_test(rng.normal(size=(24, 40)), classes, FIVE_FOLDS, seed, 99) for seed in range(400)]
    assert 0.01 <= np.mean([test.p <= 0.05 for test in tests]) <= 0.07
    assert permutation_test(rng.normal(3 * np.eye(3)[classes]), classes, FIVE_FOLDS, 0).p <= 0.002
