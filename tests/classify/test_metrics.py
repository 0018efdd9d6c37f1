"""Metrics and their tests, against scikit-learn and SciPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chi2_contingency, fisher_exact
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from classify.calibration import calibration_bins
from classify.metrics import (
    BinaryMetrics,
    CaseTally,
    ConfusionMatrix,
    association_p_value,
    paired_roc_curve,
    roc_auc,
    roc_curve,
)

TARGETS = np.arange(24) < 12
CASES = np.arange(24)
ONE_FOLD = np.full(24, "1")
FIVE_FOLDS = (CASES % 5).astype(str)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 10)), max_size=40))
def test_metrics_agree_with_scikit_learn(pairs):
    targets, tenths = np.array([(0, 3), (1, 5), *pairs]).T
    scores = tenths / 10
    assert roc_auc(targets, scores) == pytest.approx(reference.roc_auc_score(targets, scores))
    np.testing.assert_allclose(
        roc_curve(targets, scores), reference.roc_curve(targets, scores, drop_intermediate=False)[:2], atol=1e-12
    )
    counts = reference.confusion_matrix(targets, scores >= 0.5).ravel()[::-1]
    assert ConfusionMatrix.from_scores(targets, scores) == ConfusionMatrix(*counts)


def test_auc_counts_pairs_within_folds():
    targets = [0, 1, 0, 1]
    scores = [0.1, 0.2, 0.8, 0.9]
    assert roc_auc(targets, scores, folds=list("aabb")) == 1
    assert roc_auc(targets, scores) == 0.75
    assert roc_auc(targets, scores, folds=list("abab")) is None


def test_the_papers_confusion_matrix_gives_its_metrics():
    proportions = [correct / total for correct, total in ConfusionMatrix(11, 1, 3, 9).proportions().values()]
    assert proportions == pytest.approx([0.917, 0.750, 0.833], abs=5e-4)


def test_a_resampling_equals_scikit_learn_on_the_cases_drawn():
    rng = np.random.default_rng(0)
    owners = np.repeat(CASES, rng.integers(1, 6, 24))
    scores = rng.integers(0, 11, (2, len(owners))) / 10
    weights = rng.integers(0, 4, 24)
    actual = CaseTally(TARGETS, ONE_FOLD, owners, scores).metrics(weights[None].astype(float))
    targets = TARGETS[owners].repeat(weights[owners])
    repeats = scores.repeat(weights[owners], 1)
    for name, measure in {
        "auc": reference.roc_auc_score,
        "brier": reference.brier_score_loss,
        "accuracy": lambda targets, scores: reference.accuracy_score(targets, scores >= 0.5),
        "sensitivity": lambda targets, scores: reference.recall_score(targets, scores >= 0.5),
        "specificity": lambda targets, scores: reference.recall_score(~targets, scores < 0.5),
    }.items():
        assert actual[name][0] == pytest.approx(np.mean([measure(targets, repeat) for repeat in repeats])), name


def test_neither_repeats_nor_patches_make_more_patients():
    scores = np.random.default_rng(0).random((1, 24))
    once = BinaryMetrics(CaseTally(TARGETS, FIVE_FOLDS, CASES, scores)).estimates
    repeated = BinaryMetrics(CaseTally(TARGETS, FIVE_FOLDS, CASES, scores.repeat(3, 0))).estimates
    np.testing.assert_allclose([*repeated.values()], [*once.values()])
    patch_tally = CaseTally(TARGETS, FIVE_FOLDS, CASES.repeat(100), scores.repeat(100, 1))
    patches = BinaryMetrics(patch_tally).estimates["accuracy"]
    assert patches.high - patches.low == pytest.approx(once["accuracy"].high - once["accuracy"].low, rel=0.2)


def test_folds_of_one_class_leave_the_auc_and_its_test_undefined():
    alone = CASES.astype(str)
    assert BinaryMetrics(CaseTally(TARGETS, alone, CASES, np.linspace(1, 0, 24)[None])).estimates["auc"] is None


def test_calibration_agrees_with_scikit_learn():
    scores = np.random.default_rng(0).random(24)
    actual = [(point["observed"], point["predicted"]) for point in calibration_bins(TARGETS, scores)]
    np.testing.assert_allclose(np.transpose(actual), calibration_curve(TARGETS, scores))


def test_the_site_test_agrees_with_fishers():
    sites = np.array(list("a" * 9 + "b" * 3 + "a" * 3 + "b" * 9))
    assert association_p_value(sites, TARGETS) == pytest.approx(fisher_exact([[9, 3], [3, 9]]).pvalue, abs=0.006)


def test_the_site_test_of_several_classes_agrees_with_chi_squared():
    counts = np.array([[30, 20, 25], [20, 31, 24]])
    sites, classes = (np.repeat(index.ravel(), counts.ravel()) for index in np.indices(counts.shape))
    assert association_p_value(sites.astype(str), classes) == pytest.approx(chi2_contingency(counts).pvalue, abs=0.015)


def random_splits(rng, splits):
    return np.array([np.append(rng.permutation(FIVE_FOLDS[:12]), FIVE_FOLDS[12:]) for _ in range(splits)])


@pytest.mark.parametrize("decimals", [0, 1, 6])
@pytest.mark.parametrize("splits", [1, 4])
def test_the_area_under_the_curve_is_the_auc(splits, decimals):
    rng = np.random.default_rng(decimals)
    folds = random_splits(rng, splits).squeeze()
    scores = rng.beta(1 + TARGETS, 1, (4, 24)).round(decimals)
    false_positive_rate, true_positive_rate = paired_roc_curve(TARGETS, folds, scores)
    area = np.sum(np.diff(false_positive_rate) * (true_positive_rate[1:] + true_positive_rate[:-1]) / 2)
    assert area == pytest.approx(CaseTally(TARGETS, folds, CASES, scores).point_estimates()["auc"])
    assert np.diff(true_positive_rate).min() >= -1e-12
    assert true_positive_rate[[0, -1]] == pytest.approx([0, 1])


def test_over_many_splits_each_pair_that_shares_a_fold_counts_once():
    rng = np.random.default_rng(0)
    folds = random_splits(rng, 4)
    scores = rng.random((4, 24))
    wins = []
    for positive in CASES[:12]:
        for negative in CASES[12:]:
            together = folds[:, positive] == folds[:, negative]
            if together.any():
                wins.append(np.mean(scores[together, positive] > scores[together, negative]))
    assert CaseTally(TARGETS, folds, CASES, scores).point_estimates()["auc"] == pytest.approx(np.mean(wins))
