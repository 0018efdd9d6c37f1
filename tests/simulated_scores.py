"""Simulated cohorts, scored by regressions that are refitted in every fold.

Run as a script, it prints the tables of docs/measurements.md from more cohorts than the tests have time for.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import expit, ndtr

from classify.comparison import ModelScores, PairedComparison, comparison_verdict
from classify.metrics import BinaryMetrics, CaseTally

# Ways in which an arm turns the same logits into probabilities.
SCORE_SHAPES = {
    "plain": expit,
    "confident": lambda logits: expit(8 * logits),
    "timid": lambda logits: expit(logits / 8),
    "saturated": lambda logits: expit(8 * logits).round(3),
    "hard calls": lambda logits: (logits > 0).astype(float),
    "skewed": lambda logits: expit(logits) ** 4,
}


@dataclass(frozen=True)
class Design:
    """Two arms see Gaussian features. The classes lie `distances` apart, and the arms' noise has this correlation."""

    distances: tuple[float, float]
    correlation: float = 0.9  # which makes that of the scores about 0.8
    features: int = 6
    cases: tuple[int, int] = (12, 12)
    fold_count: int = 5
    shapes: tuple[str, str] = ("plain", "plain")
    same_folds: bool = True

    @property
    def truth(self):
        return np.arange(sum(self.cases)) < self.cases[0]

    def folds(self, arm=0):
        folds = (np.arange(sum(self.cases)) % self.fold_count).astype(str)
        if arm and not self.same_folds:
            for side in (self.truth, ~self.truth):
                folds[side] = np.random.default_rng(side.argmax()).permutation(folds[side])
        return folds


PAPERS_GAIN = Design((1.78, 1.27))  # true AUCs of 0.84 and 0.73
EQUAL_ARMS = Design((1.5, 1.5))
NULL_DESIGNS = {
    "equal": EQUAL_ARMS,
    "equal, unrelated": replace(EQUAL_ARMS, correlation=0),
    "equal, in other folds": replace(EQUAL_ARMS, same_folds=False),
    "useless": Design((0, 0)),
    "useless, unrelated": Design((0, 0), correlation=0),
    "one feature": Design((0.8, 0.8), correlation=0.5, features=1),
    "30 features": Design((2, 2), features=30),
    "60 features": Design((2.3, 2.3), features=60),
    "3 folds": replace(EQUAL_ARMS, fold_count=3),
    "10 folds": replace(EQUAL_ARMS, fold_count=10),
    "6 + 18 cases": replace(EQUAL_ARMS, correlation=0.5, cases=(6, 18)),
    "30 + 30 cases, 20 features": Design((1.3, 1.3), features=20, cases=(30, 30)),
    "confident against timid": replace(EQUAL_ARMS, shapes=("confident", "timid")),
    "one skewed": replace(EQUAL_ARMS, correlation=0.97, cases=(24, 24), shapes=("skewed", "plain")),
    "one saturated": Design((2.6, 2.6), correlation=0.5, shapes=("saturated", "plain")),
    "both saturated": Design((2, 2), correlation=0.5, cases=(8, 16), shapes=("saturated", "saturated")),
    "hard calls": Design((2, 2), correlation=0.5, shapes=("hard calls", "hard calls")),
}
COVERAGE_DESIGNS = {
    "random labels": Design((0, 0)),
    "a weak signal": Design((0.7, 0.7), features=3),
    "a strong signal": Design((2.6, 2.6)),
    "8 + 16 cases, 2 folds": replace(EQUAL_ARMS, cases=(8, 16), fold_count=2),
    "30 + 30 cases, 20 features": Design((1.3, 1.3), features=20, cases=(30, 30)),
}


@cache
def simulate_scores(design, cohorts, seed=0):
    """The probabilities (arms x cohorts x cases), and the mean true AUC of the folds' models (arms x cohorts)."""
    random, truth = np.random.default_rng(seed), design.truth
    first, fresh = random.normal(size=(2, cohorts, len(truth), design.features))
    noise = first, design.correlation * first + np.sqrt(1 - design.correlation**2) * fresh
    probabilities, true_aucs = np.zeros((2, cohorts, len(truth))), np.zeros((2, cohorts))
    for arm, distance in enumerate(design.distances):
        shift = distance / np.sqrt(design.features)
        features = noise[arm] + shift * truth[:, None]
        for test in (design.folds(arm) == fold for fold in np.unique(design.folds())):
            mean, deviation = features[:, ~test].mean(1, keepdims=True), features[:, ~test].std(1, keepdims=True)
            standard = np.dstack([(features - mean) / deviation, np.ones(features.shape[:2])])
            weights = _logistic(standard[:, ~test], truth[~test])
            probabilities[arm][:, test] = SCORE_SHAPES[design.shapes[arm]]((standard[:, test] @ weights)[..., 0])
            direction = weights[:, :-1, 0] / deviation[:, 0]
            separation = shift * direction.sum(1) / np.linalg.norm(direction, axis=1)
            true_aucs[arm] += ndtr(separation / np.sqrt(2)) / design.fold_count
    return probabilities, true_aucs


def _logistic(features, truth):
    """A few of Newton's steps for every cohort at once. The last feature is the intercept's."""
    width = features.shape[2] - 1
    ridge, weights = np.append(np.full(width, max(1, width / 10)), 0), np.zeros((len(features), width + 1, 1))
    balance, across = 0.5 / np.where(truth, truth.mean(), 1 - truth.mean())[:, None], features.swapaxes(1, 2)
    for _ in range(3):
        fitted = expit(features @ weights)
        slope = across @ (balance * (fitted - truth[:, None])) + ridge[:, None] * weights
        weights -= np.linalg.solve(across @ (balance * fitted * (1 - fitted) * features) + np.diag(ridge), slope)
    return weights


def simulate_pairs(design, cohorts, seed=0):
    truth, folds = design.truth[:, None], (design.folds(0), design.folds(1))
    return [
        PairedComparison(*(ModelScores(truth, folds[arm], scores[arm][None, :, None]) for arm in (0, 1)))
        for scores in simulate_scores(design, cohorts, seed)[0].swapaxes(0, 1)
    ]


def comparison_rates(design, cohorts, seed=0):
    """The share of each reading, and of AUC differences whose interval holds the true one."""
    found, true_aucs = (
        [pair.auc_difference() for pair in simulate_pairs(design, cohorts, seed)],
        simulate_scores(design, cohorts, seed)[1],
    )
    readings = np.array([comparison_verdict(difference) for difference in found])
    covered = [low <= true <= high for (_, low, high), true in zip(found, true_aucs[0] - true_aucs[1], strict=True)]
    return {name: np.mean(readings == name) for name in ("higher", "lower")} | {"covered": np.mean(covered)}


def interval_coverage(design, cohorts, seed=0):
    """How often each of the first arm's intervals holds the figure that such a cohort gives on average."""
    (probabilities, _), (true_aucs, _) = simulate_scores(design, cohorts, seed)
    found = [
        BinaryMetrics(CaseTally(design.truth, design.folds(), np.arange(len(scores)), scores[None])).estimates
        for scores in probabilities
    ]
    true = {name: np.mean([estimates[name].value for estimates in found]) for name in found[0]}
    true |= dict.fromkeys(("auc", "auc_pooled"), true_aucs.mean())
    return {name: np.mean([each[name].low <= true[name] <= each[name].high for each in found]) for name in true}


if __name__ == "__main__":
    for title, design in {"the paper's gain": PAPERS_GAIN, **NULL_DESIGNS}.items():
        print(
            f"{title:28}", *(f"{name} {share:6.1%} " for name, share in comparison_rates(design, 5000, seed=1).items())
        )
    for title, design in COVERAGE_DESIGNS.items():
        print(
            f"{title:28}", *(f"{name} {share:6.1%} " for name, share in interval_coverage(design, 1500, seed=1).items())
        )
