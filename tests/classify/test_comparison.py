"""The paired comparison, in simulated cohorts with refitted models."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax
from simulated_scores import (
    EQUAL_ARMS,
    FIXED_DESIGNS,
    NULL_DESIGNS,
    PAPERS_GAIN,
    SCORE_SHAPES,
    comparison_rates,
    fixed_model_rates,
    simulate_pairs,
    simulate_scores,
)

from classify.comparison import ModelScores, PairedComparison, _williams_error, comparison_verdict
from classify.metrics import auc_interval, roc_auc

TARGETS = EQUAL_ARMS.targets
FOLDS = EQUAL_ARMS.folds()


def auc_difference_of(first, second, folds=FOLDS):
    scorings = (ModelScores(TARGETS[:, None], folds, np.atleast_2d(scores)[..., None]) for scores in (first, second))
    return PairedComparison(*scorings).auc_difference()


def at_most(rate, cohorts):
    """Return the highest rate that so many cohorts show of a true one, 99 times in 100."""
    return rate + 2.33 * np.sqrt(rate * (1 - rate) / cohorts)


@pytest.mark.slow
def test_the_papers_gain_is_found_in_a_quarter_of_cohorts():
    assert simulate_scores(PAPERS_GAIN, 4000)[1].mean(1) == pytest.approx([0.84, 0.73], abs=0.005)
    rates = comparison_rates(PAPERS_GAIN, 4000)
    assert rates["higher"] >= 0.25
    assert rates["lower"] <= 0.005
    assert rates["covered"] >= 0.93


@pytest.mark.slow
def test_equal_arms_are_seldom_called_different():
    """No design may stand out, and all of them together leave little to luck."""
    rates_by_design = {name: comparison_rates(design, 500) for name, design in NULL_DESIGNS.items()}
    false_positive_rates = {name: rates["higher"] + rates["lower"] for name, rates in rates_by_design.items()}
    assert max(false_positive_rates.values()) <= at_most(0.06, 500), false_positive_rates
    assert np.mean(list(false_positive_rates.values())) <= 0.05, false_positive_rates
    assert min(rates["covered"] for rates in rates_by_design.values()) >= 0.93, rates_by_design


@pytest.mark.slow
def test_equal_fixed_models_are_seldom_called_different():
    noise = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], (1500, 24)).swapaxes(1, 2)
    verdicts = [comparison_verdict(auc_difference_of(*expit(pair + 1.2 * TARGETS), np.full(24, ""))) for pair in noise]
    assert 0.02 <= 1 - verdicts.count("cannot tell") / len(verdicts) <= 0.06


@pytest.mark.slow
@pytest.mark.parametrize("name", ["6 + 18", "25 + 75", "75 + 25", "100 + 300", "100 + 900, one skewed"])
def test_equal_aucs_are_seldom_called_different_however_unequal_the_classes_and_spreads(name):
    assert fixed_model_rates(FIXED_DESIGNS[name], 100) <= at_most(0.06, 100)


@pytest.mark.slow
def test_over_many_splits_equal_arms_are_seldom_called_different_and_a_gain_is_found_no_less():
    equal = comparison_rates(replace(EQUAL_ARMS, splits=10), 200)
    assert equal["higher"] + equal["lower"] <= at_most(0.06, 200)
    assert comparison_rates(replace(PAPERS_GAIN, splits=10), 200)["higher"] >= 0.25


@pytest.mark.slow
def test_the_limit_of_a_gain_is_no_cut_off():
    lows = [pair.auc_difference().low for pair in simulate_pairs(PAPERS_GAIN, 200)]
    gains = [round(low, 6) for low in lows if low > 0]
    assert len(gains) > 30
    assert len(set(gains)) > 0.9 * len(gains)


@pytest.mark.slow
@pytest.mark.parametrize("signal", [0, 1.2])
def test_equal_arms_of_several_classes_are_seldom_called_different(signal):
    rng = np.random.default_rng(0)
    targets = np.eye(3, dtype=bool).repeat(10, 0)
    folds = (np.arange(30) % 5).astype(str)

    def nearest_mean(features):
        logits = np.zeros((30, 3))
        for fold in np.unique(folds):
            test = folds == fold
            means = targets[~test].T @ features[~test] / 8
            logits[test] = features[test] @ means.T - (means**2).sum(1) / 2
        return ModelScores(targets, folds, softmax(logits, 1)[None])

    def simulate_verdict(first_signal):
        shared = rng.normal(size=(30, 6))
        shift = targets @ np.eye(3, 6)
        arms = [0.9 * shared + 0.44 * rng.normal(size=(30, 6)) + size * shift for size in (first_signal, signal)]
        return comparison_verdict(PairedComparison(*map(nearest_mean, arms)).auc_difference())

    assert np.mean([simulate_verdict(signal) != "cannot tell" for _ in range(500)]) <= 0.06
    assert np.mean([simulate_verdict(signal + 1.5) == "higher" for _ in range(50)]) >= 0.7


@pytest.mark.parametrize("shape", ["plain", "confident", "timid", "skewed"])
def test_arms_that_rank_alike_are_never_told_apart_and_get_a_narrow_interval(shape):
    for logits in np.random.default_rng(0).normal(TARGETS - 0.5, 0.7, (20, 24)):
        value, low, high = auc_difference_of(expit(logits), SCORE_SHAPES[shape](logits))
        assert value == 0
        assert -0.08 < low < 0
        assert 0 < high < 0.08


@pytest.mark.parametrize("folds", [FOLDS, np.full(24, "")], ids=["cross-validated", "fixed"])
@pytest.mark.parametrize("wrong", [0.03, 0.06, 0.1])
def test_the_difference_covers_where_sure_models_seldom_err(wrong, folds):
    """The first is always right, so the true difference is the share of cases that the second gets wrong."""
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(60):
        calls = np.array([TARGETS, TARGETS ^ (rng.random(24) < wrong)])
        _, low, high = auc_difference_of(*expit(rng.normal(10 * calls - 5, 0.7)), folds)
        covered.append(low <= wrong <= high)
    assert np.mean(covered) >= 0.93


@pytest.mark.slow
def test_the_verdict_is_the_same_either_way_round_and_has_the_aucs_sign():
    for pair in simulate_pairs(PAPERS_GAIN, 100):
        value, low, high = pair.auc_difference()
        mirrored = PairedComparison(pair.second, pair.first).auc_difference()
        assert mirrored == pytest.approx((-value, -high, -low))
        assert low < value < high


def test_a_difference_reaches_no_further_than_the_models_own_intervals_allow():
    rng = np.random.default_rng(0)
    for logits in rng.normal(1.2 * TARGETS, 1, (30, 24)):
        scores = expit([logits, rng.normal(-0.6 * logits, 0.3)])
        _, low, high = auc_difference_of(*scores)
        aucs = [roc_auc(TARGETS, arm, FOLDS) for arm in scores]
        first, second = (auc_interval(auc, TARGETS, FOLDS, cross_validated=True) for auc in aucs)
        assert first[0] - second[1] - 1e-9 <= low
        assert high <= first[1] - second[0] + 1e-9
        assert high < 1


def test_a_folds_own_scale_is_no_evidence():
    first, second = np.random.default_rng(0).normal([[2], [0.5]] * TARGETS, 1)
    offsets = 0.5 * FOLDS.astype(int)
    plain = auc_difference_of(expit(first), expit(second))
    shifted = auc_difference_of(expit(first + offsets), expit(second))
    assert shifted == pytest.approx(plain)


@pytest.mark.slow
def test_repeats_are_averaged_and_not_taken_for_an_ensemble():
    """The mean of ten noisy repeats would separate the classes far better than any one of them does."""
    rng = np.random.default_rng(0)
    noisy, steady = (expit(rng.normal(TARGETS, 1, (100, repeats, 24))) for repeats in (10, 1))
    verdicts = [comparison_verdict(auc_difference_of(*pair)) for pair in zip(noisy, steady, strict=True)]
    assert verdicts.count("higher") / len(verdicts) <= 0.05


def test_williams_test_agrees_with_steigers_example():
    """Psychological Bulletin 87 (1980), 245-251: 0.4 against 0.5 among 103, where the two correlate 0.1."""
    assert (0.4 - 0.5) / _williams_error(0.4, 0.5, 0.1, 103) == pytest.approx(-0.89, abs=0.005)


@pytest.mark.slow
def test_as_many_cases_as_are_asked_for_find_the_gain_four_times_in_five():
    asked = [pair.cases_needed() for pair in simulate_pairs(EQUAL_ARMS, 200)]
    half = round(np.median([needed.cases for needed in asked if needed.gain == 0.1]) / 2)
    larger = replace(PAPERS_GAIN, distances=(1.37, 0.93), cases=(half, half))
    assert np.subtract(*simulate_scores(larger, 300)[1].mean(1)) == pytest.approx(0.1, abs=0.01)
    assert 0.7 <= comparison_rates(larger, 300)["higher"] <= 0.9
