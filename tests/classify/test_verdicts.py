"""The paired comparison and the intervals, in simulated cohorts with refitted models."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, ndtr, softmax
from scipy.stats import beta
from simulated_scores import (
    COVERAGE_DESIGNS,
    EQUAL_ARMS,
    NULL_DESIGNS,
    PAPERS_GAIN,
    SCORE_SHAPES,
    comparison_rates,
    interval_coverage,
    simulate_pairs,
    simulate_scores,
)

from classify.comparison import ModelScores, PairedComparison, _williams_error, comparison_verdict
from classify.detection import rate_per_scan
from classify.intervals import bootstrap_mean
from classify.metrics import BinaryMetrics, CaseTally, MulticlassMetrics

TRUTH, FOLDS = EQUAL_ARMS.truth, EQUAL_ARMS.folds()


def difference(first, second, folds=FOLDS):
    scorings = (ModelScores(TRUTH[:, None], folds, np.atleast_2d(scores)[..., None]) for scores in (first, second))
    return PairedComparison(*scorings).auc_difference()


def at_most(rate, cohorts):
    """What so many cohorts may show of a true rate, 99 times in 100."""
    return rate + 2.33 * np.sqrt(rate * (1 - rate) / cohorts)


def test_the_papers_gain_is_found_in_a_quarter_of_cohorts():
    assert simulate_scores(PAPERS_GAIN, 4000)[1].mean(1) == pytest.approx([0.84, 0.73], abs=0.005)
    found = comparison_rates(PAPERS_GAIN, 4000)
    assert (found["higher"] >= 0.25, found["lower"] <= 0.005, found["covered"] >= 0.93) == (True, True, True), found


def test_equal_arms_are_seldom_called_different():
    """No design may stand out, and all of them together leave little to luck."""
    found = {name: comparison_rates(design, 500) for name, design in NULL_DESIGNS.items()}
    false = {name: shares["higher"] + shares["lower"] for name, shares in found.items()}
    assert max(false.values()) <= at_most(0.06, 500), false
    assert np.mean(list(false.values())) <= 0.05, false
    assert min(shares["covered"] for shares in found.values()) >= 0.93, found


def test_equal_fixed_models_are_seldom_called_different():
    noise = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], (1500, 24)).swapaxes(1, 2)
    readings = [comparison_verdict(difference(*expit(pair + 1.2 * TRUTH), np.full(24, ""))) for pair in noise]
    assert 0.02 <= 1 - readings.count("cannot tell") / len(readings) <= 0.06


@pytest.mark.parametrize("signal", [0, 1.2])
def test_equal_arms_of_several_classes_are_seldom_called_different(signal):
    random, truth, folds = (
        np.random.default_rng(0),
        np.eye(3, dtype=bool).repeat(10, 0),
        (np.arange(30) % 5).astype(str),
    )

    def nearest_mean(features):
        logits = np.zeros((30, 3))
        for test in (folds == fold for fold in np.unique(folds)):
            means = truth[~test].T @ features[~test] / 8
            logits[test] = features[test] @ means.T - (means**2).sum(1) / 2
        return ModelScores(truth, folds, softmax(logits, 1)[None])

    def read(first_signal):
        shared, shift = random.normal(size=(30, 6)), truth @ np.eye(3, 6)
        arms = [0.9 * shared + 0.44 * random.normal(size=(30, 6)) + by * shift for by in (first_signal, signal)]
        return comparison_verdict(PairedComparison(*map(nearest_mean, arms)).auc_difference())

    assert np.mean([read(signal) != "cannot tell" for _ in range(500)]) <= 0.06
    assert np.mean([read(signal + 1.5) == "higher" for _ in range(50)]) >= 0.7


@pytest.mark.parametrize("shape", ["plain", "confident", "timid", "skewed"])
def test_arms_that_rank_alike_are_never_told_apart_and_get_a_narrow_interval(shape):
    for logits in np.random.default_rng(0).normal(TRUTH - 0.5, 0.7, (20, 24)):
        value, low, high = difference(expit(logits), SCORE_SHAPES[shape](logits))
        assert (value, -0.08 < low < 0 < high < 0.08) == (0, True), (low, high)


@pytest.mark.parametrize("folds", [FOLDS, np.full(24, "")], ids=["cross-validated", "fixed"])
@pytest.mark.parametrize("wrong", [0.03, 0.06, 0.1])
def test_the_difference_covers_where_sure_models_seldom_err(wrong, folds):
    """The first is always right, so the true difference is the share of cases that the second gets wrong."""
    random, covered = np.random.default_rng(0), []
    for _ in range(60):
        calls = np.array([TRUTH, TRUTH ^ (random.random(24) < wrong)])
        _, low, high = difference(*expit(random.normal(10 * calls - 5, 0.7)), folds)
        covered.append(low <= wrong <= high)
    assert np.mean(covered) >= 0.93


def test_the_reading_is_the_same_either_way_round_and_has_the_aucs_sign():
    for pair in simulate_pairs(PAPERS_GAIN, 100):
        (value, low, high), mirrored = pair.auc_difference(), PairedComparison(pair.second, pair.first).auc_difference()
        assert mirrored == pytest.approx((-value, -high, -low))
        assert low < value < high


def test_a_folds_own_scale_is_no_evidence():
    first, second = np.random.default_rng(0).normal([[2], [0.5]] * TRUTH, 1)
    offsets = 0.5 * FOLDS.astype(int)
    plain, shifted = difference(expit(first), expit(second)), difference(expit(first + offsets), expit(second))
    assert shifted == pytest.approx(plain)


def test_repeats_are_averaged_and_not_taken_for_an_ensemble():
    """The mean of ten noisy repeats would separate the classes far better than any one of them does."""
    random = np.random.default_rng(0)
    noisy, steady = (expit(random.normal(TRUTH, 1, (100, repeats, 24))) for repeats in (10, 1))
    assert (
        np.mean([comparison_verdict(difference(*pair)) == "higher" for pair in zip(noisy, steady, strict=True)]) <= 0.05
    )


def test_williams_test_agrees_with_steigers_example():
    """Psychological Bulletin 87 (1980), 245-251: 0.4 against 0.5 among 103, where the two correlate 0.1."""
    assert (0.4 - 0.5) / _williams_error(0.4, 0.5, 0.1, 103) == pytest.approx(-0.89, abs=0.005)


def test_as_many_cases_as_are_asked_for_find_the_gain_four_times_in_five():
    asked = [pair.cases_needed() for pair in simulate_pairs(EQUAL_ARMS, 200)]
    half = round(np.median([needed.cases for needed in asked if needed.gain == 0.1]) / 2)
    larger = replace(PAPERS_GAIN, distances=(1.37, 0.93), cases=(half, half))
    assert np.subtract(*simulate_scores(larger, 300)[1].mean(1)) == pytest.approx(0.1, abs=0.01)
    assert 0.7 <= comparison_rates(larger, 300)["higher"] <= 0.9


@pytest.mark.parametrize("design", ["random labels", "a weak signal", "8 + 16 cases, 2 folds"])
def test_every_interval_covers_under_cross_validation(design):
    found = interval_coverage(COVERAGE_DESIGNS[design], 400)
    assert min(found.values()) >= 0.93, found


def test_intervals_by_patch_cover_when_a_few_cases_are_wholly_wrong():
    random, owners, covered = np.random.default_rng(0), np.arange(24).repeat(10), []
    true = {"accuracy": ndtr(1.25 / np.hypot(1, 0.2)), "auc": ndtr(2.5 / np.sqrt(2) / np.hypot(1, 0.2))}
    for _ in range(150):
        logits = random.normal(2.5 * (TRUTH - 0.5))[owners] + random.normal(0, 0.2, 240)
        found = BinaryMetrics(CaseTally(TRUTH, np.full(24, ""), owners, expit(logits)[None])).estimates
        covered.append(
            [found[name].low <= true.get(name, true["accuracy"]) <= found[name].high for name in ("sensitivity", *true)]
        )
    assert np.mean(covered, 0).min() >= 0.93, np.mean(covered, 0)


def test_intervals_of_points_cover_when_cases_differ_and_folds_share_their_luck():
    random, cases, found = np.random.default_rng(0), np.arange(8).repeat(40), []
    for _ in range(150):
        truth = (cases + (random.random(320) < 0.2)) % 3
        ease = random.normal(1.5, 1, 8) + random.normal(0, 0.5, 4).repeat(2)
        right = [random.random(320) < expit(ease + random.normal(gain, 0.5, 8))[cases] for gain in (0.5, 0)]
        first, second = (
            MulticlassMetrics(cases, truth, np.where(x, truth, (truth + 1) % 3), 3, 1, True) for x in right
        )
        found.append(
            [first.estimates["accuracy"], first.estimates["sn"], first.compare_with(second, "accuracy", True)[0]]
        )
    value, low, high = np.moveaxis(found, 2, 0)
    covered = np.mean((low <= value.mean(0)) & (value.mean(0) <= high), 0)
    assert covered.min() >= 0.93, covered


def test_the_rate_of_false_findings_is_covered_when_they_come_in_clumps():
    counts = np.random.default_rng(0).negative_binomial(0.5, 0.2, (500, 10)).astype(float)  # 2 a scan
    assert np.mean([low <= 2 <= high for _, low, high in (rate_per_scan(row, np.ones(10)) for row in counts)]) >= 0.93


@pytest.mark.parametrize("right", [0, 12])
def test_cases_that_all_agree_get_clopper_and_pearsons_interval(right):
    exact = (
        np.nan_to_num(beta.ppf(0.025, right, 13 - right)),
        np.nan_to_num(beta.ppf(0.975, right + 1, 12 - right), nan=1),
    )
    assert bootstrap_mean(np.arange(12) < right)[1:] == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize("patches", [1, 5])
@pytest.mark.parametrize("scores", [TRUTH * 1.0, 1.0 - TRUTH, np.full(24, 0.5)], ids=["right", "wrong", "undecided"])
def test_no_interval_has_zero_width(scores, patches):
    found = BinaryMetrics(
        CaseTally(TRUTH, FOLDS, np.arange(24).repeat(patches), scores.repeat(patches)[None])
    ).estimates
    assert all(high - low > 0.01 for _, low, high in [*found.values(), difference(scores, scores)]), found
