"""Intervals, differences and tests, against published examples, scikit-learn and simulation."""

import numpy as np
import pytest
from scipy.stats import chi2_contingency, fisher_exact, norm
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from classify.intervals import newcombe_interval, wilson_interval
from classify.linear import fit_logistic, inverse_penalty, permutation_test
from classify.metrics import BinaryMetrics, CaseTally, association_p_value, calibration_bins, roc_auc

TRUTH, CASES = np.arange(24) < 12, np.arange(24)
ONE_FOLD, FIVE_FOLDS = np.full(24, "1"), (CASES % 5).astype(str)


def shift(area):
    return 2**0.5 * norm.ppf(area)


@pytest.mark.parametrize(
    ("right", "total", "published"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_wilson_agrees_with_newcombes_table(right, total, published):
    """Statistics in Medicine 17 (1998), 857-872."""
    assert wilson_interval(right, total) == pytest.approx(published, abs=5e-5)


def test_the_auc_interval_of_one_pair_is_wilsons():
    assert newcombe_interval(0.7, [(1, 1)] * 10) == pytest.approx(wilson_interval(7, 10))


def test_a_resampling_equals_scikit_learn_on_the_cases_drawn():
    random = np.random.default_rng(0)
    owners = np.repeat(CASES, random.integers(1, 6, 24))
    scores, drawn = random.integers(0, 11, (2, len(owners))) / 10, random.integers(0, 4, 24)
    found = CaseTally(TRUTH, ONE_FOLD, owners, scores).metrics(drawn[None].astype(float))
    truth, repeats = TRUTH[owners].repeat(drawn[owners]), scores.repeat(drawn[owners], 1)
    for name, measure in {
        "auc": reference.roc_auc_score,
        "brier": reference.brier_score_loss,
        "accuracy": lambda truth, scores: reference.accuracy_score(truth, scores >= 0.5),
        "sensitivity": lambda truth, scores: reference.recall_score(truth, scores >= 0.5),
        "specificity": lambda truth, scores: reference.recall_score(~truth, scores < 0.5),
    }.items():
        assert found[name][0] == pytest.approx(np.mean([measure(truth, repeat) for repeat in repeats])), name


def test_neither_repeats_nor_patches_make_more_patients():
    scores = np.random.default_rng(0).random((1, 24))
    once = BinaryMetrics(CaseTally(TRUTH, FIVE_FOLDS, CASES, scores)).estimates
    np.testing.assert_allclose(
        [*BinaryMetrics(CaseTally(TRUTH, FIVE_FOLDS, CASES, scores.repeat(3, 0))).estimates.values()], [*once.values()]
    )
    patches = BinaryMetrics(CaseTally(TRUTH, FIVE_FOLDS, CASES.repeat(100), scores.repeat(100, 1))).estimates[
        "accuracy"
    ]
    assert patches.high - patches.low == pytest.approx(once["accuracy"].high - once["accuracy"].low, rel=0.2)


@pytest.mark.parametrize("true", [0.75, 0.85, 0.95, 0.98])
@pytest.mark.parametrize("folds", [ONE_FOLD, FIVE_FOLDS], ids=["one fold", "five folds"])
def test_the_auc_interval_covers_with_twelve_cases_a_class(true, folds):
    scores = np.random.default_rng(0).normal(shift(true) * TRUTH, size=(4000, 24))
    paired = folds[TRUTH, None] == folds[~TRUTH]
    areas, times = np.unique((scores[:, TRUTH, None] > scores[:, None, ~TRUTH])[:, paired].mean(1), return_counts=True)
    sizes = [(sum(TRUTH[folds == fold]), sum(~TRUTH[folds == fold])) for fold in np.unique(folds)]
    covered = np.average(
        [low <= true <= high for low, high in (newcombe_interval(area, sizes) for area in areas)], weights=times
    )
    assert 0.93 <= covered <= 0.995


@pytest.mark.parametrize("width", [1, 6, 200])
def test_the_regression_is_scikit_learns(width):
    random = np.random.default_rng(width)
    features, labellings = random.normal(5, 3, (30, width)), random.random((3, 30)) < 0.35
    for labels, weights, intercept in zip(labellings, *fit_logistic(features, labellings), strict=True):
        theirs = LogisticRegression(C=inverse_penalty(width), class_weight="balanced", tol=1e-10, max_iter=10_000)
        expected = make_pipeline(StandardScaler(), theirs).fit(features, labels).decision_function(features)
        np.testing.assert_allclose(features @ weights + intercept, expected, atol=1e-4)


def test_random_labels_are_seldom_called_better_than_chance():
    random = np.random.default_rng(0)
    tests = [permutation_test(random.normal(size=(24, 6)), TRUTH, FIVE_FOLDS, seed, 99) for seed in range(500)]
    assert 0.01 <= np.mean([test.p <= 0.05 for test in tests]) <= 0.07
    assert permutation_test(random.normal(2 * TRUTH[:, None], size=(24, 6)), TRUTH, FIVE_FOLDS, 0).p <= 0.002


@pytest.mark.parametrize("width", [6, 200])
def test_the_permutation_test_cross_validates_scikit_learns_ridge_regression(width):
    features, scores = np.random.default_rng(0).normal(5 + 0.3 * TRUTH[:, None], 2, (24, width)), np.zeros(24)
    for test in (fold == FIVE_FOLDS for fold in np.unique(FIVE_FOLDS)):
        ridge = make_pipeline(StandardScaler(), Ridge(4 / inverse_penalty(width)))
        scores[test] = ridge.fit(features[~test], TRUTH[~test]).predict(features[test])
    assert permutation_test(features, TRUTH, FIVE_FOLDS, 0).auc == pytest.approx(roc_auc(TRUTH, scores, FIVE_FOLDS))


def test_the_permutation_test_keeps_its_error_rate_with_several_unequal_classes():
    random, classes = np.random.default_rng(0), np.repeat([0, 1, 2], [5, 7, 12])
    tests = [permutation_test(random.normal(size=(24, 40)), classes, FIVE_FOLDS, seed, 99) for seed in range(400)]
    assert 0.01 <= np.mean([test.p <= 0.05 for test in tests]) <= 0.07
    assert permutation_test(random.normal(3 * np.eye(3)[classes]), classes, FIVE_FOLDS, 0).p <= 0.002


def test_the_site_test_of_several_classes_agrees_with_chi_squared():
    counts = np.array([[30, 20, 25], [20, 31, 24]])
    sites, classes = (np.repeat(index.ravel(), counts.ravel()) for index in np.indices(counts.shape))
    assert association_p_value(sites.astype(str), classes) == pytest.approx(chi2_contingency(counts).pvalue, abs=0.015)


def test_folds_of_one_class_leave_the_auc_and_its_test_undefined():
    alone = CASES.astype(str)
    assert BinaryMetrics(CaseTally(TRUTH, alone, CASES, np.linspace(1, 0, 24)[None])).estimates["auc"] is None
    assert permutation_test(np.eye(24), TRUTH, alone, 0, 9) is None


def test_calibration_agrees_with_scikit_learn():
    scores = np.random.default_rng(0).random(24)
    found = [(bin["observed"], bin["predicted"]) for bin in calibration_bins(TRUTH, scores)]
    np.testing.assert_allclose(np.transpose(found), calibration_curve(TRUTH, scores))


def test_the_site_test_agrees_with_fishers():
    sites = np.array(list("a" * 9 + "b" * 3 + "a" * 3 + "b" * 9))
    assert association_p_value(sites, TRUTH) == pytest.approx(fisher_exact([[9, 3], [3, 9]]).pvalue, abs=0.006)
