"""The coverage of the metrics' intervals, in simulated cohorts."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, ndtr
from simulated_scores import (
    COVERAGE_DESIGNS,
    EQUAL_ARMS,
    PAPERS_GAIN,
    REPEATED_DESIGNS,
    interval_coverage,
    repeated_aucs,
    repeated_coverage,
)

from classify.comparison import ModelScores, PairedComparison
from classify.cross_validation import count_splits
from classify.metrics import BinaryMetrics, CaseTally, MulticlassMetrics

TARGETS = EQUAL_ARMS.targets
FOLDS = EQUAL_ARMS.folds()


def auc_difference_of(first, second, folds=FOLDS):
    scorings = (ModelScores(TARGETS[:, None], folds, np.atleast_2d(scores)[..., None]) for scores in (first, second))
    return PairedComparison(*scorings).auc_difference()


@pytest.mark.slow
@pytest.mark.parametrize("design", ["random labels", "a weak signal", "8 + 16 cases, 2 folds"])
def test_every_interval_covers_under_cross_validation(design):
    coverage = interval_coverage(COVERAGE_DESIGNS[design], 400)
    assert min(coverage.values()) >= 0.93, coverage


@pytest.mark.slow
@pytest.mark.parametrize("design", ["random labels", "a weak signal", "random labels, 8 + 16 cases", "6 + 18 cases"])
def test_the_interval_over_many_splits_covers(design):
    assert repeated_coverage(REPEATED_DESIGNS[design], 400) >= 0.93


@pytest.mark.slow
def test_many_splits_give_a_steady_auc_and_an_interval_that_tells_something():
    """The true AUC is 0.84, as for a dozen lung carcinomas of each kind."""
    design = replace(PAPERS_GAIN, splits=count_splits(24))
    (aucs, lows, highs), _ = repeated_aucs(design, 200)
    assert np.mean(highs - lows) <= 0.40
    assert np.mean(lows > 0.5) >= 0.65
    (other_aucs, _, _), _ = repeated_aucs(replace(design, first_split=100), 200)
    assert np.std(aucs - other_aucs) / np.sqrt(2) <= 0.015


@pytest.mark.slow
def test_intervals_by_patch_cover_when_a_few_cases_are_wholly_wrong():
    rng = np.random.default_rng(0)
    owners = np.arange(24).repeat(10)
    covered = []
    accuracy = ndtr(1.25 / np.hypot(1, 0.2))
    true_values = {"sensitivity": accuracy, "accuracy": accuracy, "auc": ndtr(2.5 / np.sqrt(2) / np.hypot(1, 0.2))}
    for _ in range(150):
        logits = rng.normal(2.5 * (TARGETS - 0.5))[owners] + rng.normal(0, 0.2, 240)
        estimates = BinaryMetrics(CaseTally(TARGETS, np.full(24, ""), owners, expit(logits)[None])).estimates
        covered.append([estimates[name].low <= value <= estimates[name].high for name, value in true_values.items()])
    assert np.mean(covered, 0).min() >= 0.93, np.mean(covered, 0)


@pytest.mark.slow
def test_intervals_of_points_cover_when_cases_differ_and_folds_share_their_luck():
    rng = np.random.default_rng(0)
    cases = np.arange(8).repeat(40)
    estimates = []
    for _ in range(150):
        targets = (cases + (rng.random(320) < 0.2)) % 3
        ease = rng.normal(1.5, 1, 8) + rng.normal(0, 0.5, 4).repeat(2)
        correct = [rng.random(320) < expit(ease + rng.normal(gain, 0.5, 8))[cases] for gain in (0.5, 0)]
        predictions = [np.where(is_correct, targets, (targets + 1) % 3) for is_correct in correct]
        first, second = (
            MulticlassMetrics(cases, targets, calls, classes=3, cross_validated=True) for calls in predictions
        )
        gain, _ = first.compare_with(second, "accuracy", cross_validated=True)
        estimates.append([first.estimates["accuracy"], first.estimates["sn"], gain])
    value, low, high = np.moveaxis(estimates, 2, 0)
    covered = np.mean((low <= value.mean(0)) & (value.mean(0) <= high), 0)
    assert covered.min() >= 0.93, covered


@pytest.mark.parametrize("patches", [1, 5])
@pytest.mark.parametrize(
    "scores", [TARGETS * 1.0, 1.0 - TARGETS, np.full(24, 0.5)], ids=["right", "wrong", "undecided"]
)
def test_no_interval_has_zero_width(scores, patches):
    tally = CaseTally(TARGETS, FOLDS, np.arange(24).repeat(patches), scores.repeat(patches)[None])
    estimates = BinaryMetrics(tally).estimates
    intervals = [*estimates.values(), auc_difference_of(scores, scores)]
    assert all(high - low > 0.01 for _, low, high in intervals), estimates
