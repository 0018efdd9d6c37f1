"""Figures as functions of how often each case is drawn, so that whole cases can be resampled."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from classify.intervals import Estimate, wilson
from classify.metrics import THRESHOLD

Floats = NDArray[np.float64]
DRAWS = 2000


def drawn_cases(truth: NDArray[np.bool_]) -> Floats:
    """How often each case is drawn, in each resampling within the classes. The same cases give the same draws."""
    random, weights = np.random.default_rng(0), np.zeros((DRAWS, len(truth)))
    for members in (truth, ~truth):
        if count := int(members.sum()):
            weights[:, members] = random.multinomial(count, np.full(count, 1 / count), DRAWS)
    return weights


def percentiles(value: float, draws: Floats, examples: int) -> Estimate:
    """For a share of examples. Never narrower than if they were independent: a perfect result resamples to a point."""
    low, high = np.nanquantile(draws, [0.025, 0.975])
    least = wilson(value * examples, examples)
    return Estimate(value, min(float(low), least[0]), max(float(high), least[1]))


def mean_over_cases(values: ArrayLike) -> Estimate:
    """Of shares. One case says nothing about the next."""
    each = np.asarray(values, float)
    if len(each) == 1:
        return Estimate(float(each[0]), 0.0, 1.0)
    low, high = np.quantile(drawn_cases(np.ones(len(each), bool)) @ each / len(each), [0.025, 0.975])
    return Estimate(float(each.mean()), float(low), float(high))


class Tally:
    """What each case, and each pair of cases, adds to the figures. Repeats are averaged, so a patient counts once.

    `truth` and `folds` go by case. `scores` is repeats x items, and `owners` gives each item's case.
    """

    def __init__(self, truth: NDArray[np.bool_], folds: NDArray[np.str_], owners: NDArray[np.intp], scores: Floats):
        def by_case(values: NDArray[np.generic]) -> Floats:
            return np.bincount(owners, np.mean(values, 0), len(truth)).astype(np.float64)  # type: ignore[arg-type]

        self.truth, self.count = truth, by_case(np.ones(scores.shape))
        self.right = by_case((scores >= THRESHOLD) == truth[owners])
        self.squared_error = by_case((scores - truth[owners]) ** 2)
        self.same_fold = folds[truth, None] == folds[~truth]
        self.pairs = np.outer(self.count[truth], self.count[~truth])
        self.wins = np.zeros(self.pairs.shape)
        for column, case in enumerate(np.flatnonzero(~truth)):
            ordered = np.sort(scores[:, owners == case], 1)
            beaten = [
                (np.searchsorted(low, run, "left") + np.searchsorted(low, run, "right")) / 2
                for low, run in zip(ordered, scores, strict=True)
            ]
            self.wins[:, column] = by_case(np.array(beaten))[truth]

    def figures(self, weights: Floats) -> dict[str, Floats]:
        """For each row of weights; NaN where the data leave a figure undefined."""
        truth = self.truth

        def share(part: Floats, among: NDArray[np.bool_] | bool) -> Floats:
            return weights @ (part * among) / (weights @ (self.count * among))

        def area(counted: NDArray[np.bool_] | bool) -> Floats:
            wins, pairs = (
                (weights[:, truth] @ (x * counted) * weights[:, ~truth]).sum(1) for x in (self.wins, self.pairs)
            )
            return wins / pairs

        with np.errstate(invalid="ignore"):
            return {
                "sensitivity": share(self.right, truth),
                "specificity": share(self.right, ~truth),
                "accuracy": share(self.right, True),
                "auc": area(self.same_fold),
                "auc_pooled": area(True),
                "brier": share(self.squared_error, True),
            }
