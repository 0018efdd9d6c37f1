"""Confidence intervals, against published examples, SciPy and simulation."""

import numpy as np
import pytest
from scipy.stats import beta, binomtest, norm

from classify.intervals import bootstrap_mean, newcombe_interval, wilson_interval

TARGETS = np.arange(24) < 12
CASES = np.arange(24)
ONE_FOLD = np.full(24, "1")
FIVE_FOLDS = (CASES % 5).astype(str)


def class_separation(auc):
    """Return the distance between two unit Gaussians that gives this AUC."""
    return 2**0.5 * norm.ppf(auc)


@pytest.mark.parametrize("correct", [0, 7, 20, 24])
def test_wilson_agrees_with_scipy(correct):
    assert wilson_interval(correct, 24) == pytest.approx(tuple(binomtest(correct, 24).proportion_ci(method="wilson")))


@pytest.mark.parametrize(
    ("correct", "total", "published"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_wilson_agrees_with_newcombes_table(correct, total, published):
    """Statistics in Medicine 17 (1998), 857-872."""
    assert wilson_interval(correct, total) == pytest.approx(published, abs=5e-5)


def test_the_auc_interval_of_one_pair_is_wilsons():
    assert newcombe_interval(0.7, [(1, 1)] * 10) == pytest.approx(wilson_interval(7, 10))


@pytest.mark.parametrize("true_auc", [0.75, 0.85, 0.95, 0.98])
@pytest.mark.parametrize("folds", [ONE_FOLD, FIVE_FOLDS], ids=["one fold", "five folds"])
def test_the_auc_interval_covers_with_twelve_cases_a_class(true_auc, folds):
    scores = np.random.default_rng(0).normal(class_separation(true_auc) * TARGETS, size=(4000, 24))
    same_fold = folds[TARGETS, None] == folds[~TARGETS]
    wins = scores[:, TARGETS, None] > scores[:, None, ~TARGETS]
    aucs, counts = np.unique(wins[:, same_fold].mean(1), return_counts=True)
    sizes = [(sum(TARGETS[folds == fold]), sum(~TARGETS[folds == fold])) for fold in np.unique(folds)]
    intervals = [newcombe_interval(auc, sizes) for auc in aucs]
    covered = np.average([low <= true_auc <= high for low, high in intervals], weights=counts)
    assert 0.93 <= covered <= 0.995


@pytest.mark.parametrize("correct", [0, 12])
def test_cases_that_all_agree_get_clopper_and_pearsons_interval(correct):
    exact_low = np.nan_to_num(beta.ppf(0.025, correct, 13 - correct))
    exact_high = np.nan_to_num(beta.ppf(0.975, correct + 1, 12 - correct), nan=1)
    estimate = bootstrap_mean(np.arange(12) < correct)
    assert estimate.low == pytest.approx(exact_low, abs=0.02)
    assert estimate.high == pytest.approx(exact_high, abs=0.02)
