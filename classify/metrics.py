"""Metrics of a binary classifier, with their confidence intervals over cases."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # which loads a submodule on first use; `predict` needs none
from numpy.typing import ArrayLike, NDArray

from classify.intervals import (
    BOOTSTRAP_DRAWS,
    BoolArray,
    Estimate,
    FloatArray,
    bootstrap_interval,
    bootstrap_weights,
    effective_sample_size,
    newcombe_interval,
    paired_difference_interval,
    wilson_interval,
)

THRESHOLD = 0.5

CALIBRATION_BINS = 5

PER_CLASS_METRICS = ("sn", "sp", "gm", "ba")
UNSEEN_DIFFERENCE = 0.25  # between two classifiers, in the share of one case's examples that they get right


@dataclass(frozen=True)
class ConfusionMatrix:
    true_positive: int
    false_negative: int
    false_positive: int
    true_negative: int

    @classmethod
    def from_scores(cls, truth: ArrayLike, scores: ArrayLike, threshold: float = THRESHOLD) -> "ConfusionMatrix":
        actual, called = np.asarray(truth, bool), np.asarray(scores) >= threshold
        cells = (actual & called, actual & ~called, ~actual & called, ~actual & ~called)
        return cls(*(int(cell.sum()) for cell in cells))

    @property
    def precision(self) -> float | None:
        called = self.true_positive + self.false_positive
        return self.true_positive / called if called else None

    @property
    def f_score(self) -> float | None:
        weighed = 2 * self.true_positive + self.false_positive + self.false_negative
        return 2 * self.true_positive / weighed if weighed else None

    def proportions(self) -> dict[str, tuple[int, int]]:
        """Sensitivity, specificity and accuracy, each as (right, out of)."""
        positives = self.true_positive + self.false_negative
        negatives = self.true_negative + self.false_positive
        return {
            "sensitivity": (self.true_positive, positives),
            "specificity": (self.true_negative, negatives),
            "accuracy": (self.true_positive + self.true_negative, positives + negatives),
        }


def predicted_mask(scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Which of the last axis's columns is called: the likeliest, or a lone column from the threshold up."""
    if scores.shape[-1] == 1:
        return scores >= THRESHOLD
    return scores.argmax(-1)[..., None] == np.arange(scores.shape[-1])


def predicted_classes(scores: NDArray[np.float64]) -> NDArray[np.int64]:
    """The same by the class's number. A lone column is class 1's, against class 0."""
    chosen = predicted_mask(scores)
    return np.asarray(chosen.argmax(-1) if scores.shape[-1] > 1 else chosen[..., 0], np.int64)


def youden_threshold(truth: ArrayLike, scores: ArrayLike) -> float:
    """Midway between two scores, where sensitivity plus specificity is highest. Of equals, the most sensitive."""
    false_rate, true_rate = roc_curve(truth, scores)
    falling = np.unique(np.asarray(scores, float))[::-1]
    gain = (true_rate - false_rate)[1:]
    best = np.flatnonzero(gain >= gain.max() - 1e-12)[-1]
    return float(falling[best : best + 2].mean())


def roc_auc(truth: ArrayLike, scores: ArrayLike, folds: ArrayLike | None = None) -> float | None:
    """The share of positive-negative pairs ranked rightly, a tie counting half.

    With `folds`, only pairs within a fold count, since different models' scores are not comparable.
    """
    actual, values = np.asarray(truth, bool), np.asarray(scores, float)
    groups = np.zeros(len(actual)) if folds is None else np.asarray(folds)
    right = pairs = 0.0
    for group in np.unique(groups):
        positive = actual[groups == group]
        count = positive.sum()
        right += scipy.stats.rankdata(values[groups == group])[positive].sum() - count * (count + 1) / 2
        pairs += count * (len(positive) - count)
    return float(right / pairs) if pairs else None


def roc_curve(truth: ArrayLike, scores: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """False and true positive rates at every threshold, from (0, 0) to (1, 1). Needs both classes."""
    actual, values = np.asarray(truth, bool), np.asarray(scores, float)
    thresholds = np.append(np.inf, np.unique(values)[::-1])

    def rate(among: NDArray[np.float64]) -> NDArray[np.float64]:
        return 1 - np.searchsorted(np.sort(among), thresholds) / len(among)

    return rate(values[~actual]), rate(values[actual])


class CaseTally:
    """What each case, and each pair of cases, adds to the figures. Repeats are averaged, so a patient counts once.

    `truth` and `folds` go by case. `scores` is repeats x items, and `owners` gives each item's case.
    `called` says which items count as positive, where the threshold does not decide that.
    """

    def __init__(
        self,
        truth: BoolArray,
        folds: NDArray[np.str_],
        owners: NDArray[np.intp],
        scores: FloatArray,
        called: BoolArray | None = None,
    ) -> None:
        def by_case(values: NDArray[np.generic]) -> FloatArray:
            return np.bincount(owners, np.mean(values, 0), len(truth)).astype(np.float64)  # type: ignore[arg-type]

        self.truth, self.folds, self.count = truth, folds, by_case(np.ones(scores.shape))
        self.right = by_case((scores >= THRESHOLD if called is None else called) == truth[owners])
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

    def point_estimates(self) -> dict[str, float]:
        """The figures with every case drawn once."""
        return {name: float(value[0]) for name, value in self.metrics(np.ones((1, len(self.truth)))).items()}

    def metrics(self, weights: FloatArray) -> dict[str, FloatArray]:
        """For each row of weights; NaN where the data leave a figure undefined."""
        truth = self.truth

        def share(part: FloatArray, among: NDArray[np.bool_] | bool) -> FloatArray:
            return weights @ (part * among) / (weights @ (self.count * among))

        def area(counted: NDArray[np.bool_] | bool) -> FloatArray:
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


class BinaryMetrics:
    """Where each case is one item, intervals are score intervals; otherwise, percentiles."""

    def __init__(self, tally: CaseTally) -> None:
        self.tally, self.cross_validated = tally, len(set(tally.folds)) > 1
        self._resampled = tally.metrics(bootstrap_weights(tally.truth))
        self.estimates = {
            name: None if np.isnan(value) else self._estimate(name, value)
            for name, value in tally.point_estimates().items()
        }
        if (within := self.estimates["auc"]) and (pooled := self.estimates["auc_pooled"]):
            # Pooling the folds' models pulls an AUC down, so its interval reaches as high as that within folds.
            self.estimates["auc_pooled"] = pooled._replace(high=max(pooled.high, within.high))

    def _estimate(self, name: str, value: float) -> Estimate:
        truth, folds, items = self.tally.truth, self.tally.folds, self.tally.count
        is_auc = name in ("auc", "auc_pooled")
        among = {"sensitivity": truth, "specificity": ~truth}.get(name, np.ones(len(truth), bool))
        if name == "brier" or items.max() > 1:
            cases = min(effective_sample_size(items[side]) for side in ((truth, ~truth) if is_auc else (among,)))
            return bootstrap_interval(value, self._resampled[name], cases, self.cross_validated)
        if not is_auc:
            return Estimate(value, *wilson_interval(value * among.sum(), int(among.sum()), self.cross_validated))
        groups = [folds == fold for fold in np.unique(folds)] if name == "auc" else [among]
        sizes = [(int(truth[group].sum()), int((~truth[group]).sum())) for group in groups]
        return Estimate(value, *newcombe_interval(value, sizes, self.cross_validated))


def calibration_bins(
    truth: NDArray[np.bool_], scores: FloatArray, cross_validated: bool = False
) -> list[dict[str, Any]]:
    """For each fifth of the probability scale that holds cases: their mean score, and the share that is positive."""
    bins = np.minimum((scores * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return [
        {
            "cases": int(inside.sum()),
            "predicted": float(scores[inside].mean()),
            "observed": float(truth[inside].mean()),
            "interval": wilson_interval(int(truth[inside].sum()), int(inside.sum()), cross_validated),
        }
        for inside in (bins == number for number in np.unique(bins))
    ]


def association_p_value(groups: NDArray[np.str_], truth: NDArray[np.generic], permutations: int = 9999) -> float:
    """The permutation p of the chi-squared statistic: how easily chance gives groups whose labels differ as much."""
    members = (groups[:, None] == np.unique(groups)).astype(float)
    labellings = np.vstack([truth, np.random.default_rng(0).permuted(np.tile(truth, (permutations, 1)), axis=1)])
    spread = np.zeros(len(labellings))
    for label in np.unique(truth):
        spread += (((labellings == label) @ members) ** 2 / members.sum(0)).sum(1) / np.sum(truth == label)
    return float(np.mean(spread >= spread[0] - 1e-9))


def per_class_metrics(confusion: FloatArray) -> dict[str, FloatArray]:
    """Sensitivity, specificity, their geometric mean and their mean. The last two axes are truth and call."""
    right, actual, called = np.einsum("...ii->...i", confusion), confusion.sum(-1), confusion.sum(-2)
    others = actual.sum(-1, keepdims=True) - actual
    with np.errstate(invalid="ignore"):
        sn, sp = right / actual, np.where(actual > 0, (others - (called - right)) / others, np.nan)
    return dict(zip(PER_CLASS_METRICS, (sn, sp, np.sqrt(sn * sp), (sn + sp) / 2), strict=True))


def macro_metrics(confusion: FloatArray) -> dict[str, FloatArray]:
    """Accuracy, and the means over the classes that occur."""
    with warnings.catch_warnings(action="ignore"):
        means = {name: np.nanmean(values, -1) for name, values in per_class_metrics(confusion).items()}
    return {"accuracy": np.einsum("...ii", confusion) / confusion.sum((-1, -2)), **means}


class MulticlassMetrics:
    """One classifier's calls. `cases` numbers each example's case; the counts are divided by `repeats`."""

    def __init__(
        self,
        cases: NDArray[np.intp],
        truth: NDArray[np.intp],
        calls: NDArray[np.intp],
        classes: int,
        repeats: int = 1,
        cross_validated: bool = False,
    ) -> None:
        self.by_case = np.zeros((cases.max() + 1, classes, classes))
        np.add.at(self.by_case, (cases, truth, calls), 1 / repeats)
        self.confusion = self.by_case.sum(0)
        self.draws = macro_metrics(np.tensordot(bootstrap_weights(np.ones(len(self.by_case), bool)), self.by_case, 1))
        self.estimates = {
            name: bootstrap_interval(float(value), self.draws[name], self._cases(name), cross_validated)
            for name, value in macro_metrics(self.confusion).items()
            if np.isfinite(value)
        }

    def _cases(self, name: str) -> float:
        """A mean over classes rests on the few cases that hold the rare ones."""
        examples = self.by_case.sum(2)
        if name != "accuracy":
            examples = examples / np.maximum(examples.sum(0), 1e-9)
        return effective_sample_size(examples.sum(1))

    def compare_with(self, other: "MulticlassMetrics", name: str, cross_validated: bool) -> tuple[Estimate, float]:
        """The paired difference on the same cases, and the two-sided p of swapping the two within cases."""
        value, cases = self.estimates[name].value - other.estimates[name].value, round(self._cases(name))
        variance = float(np.nanvar(self.draws[name] - other.draws[name]))
        difference = paired_difference_interval(value, variance, cases, cross_validated, UNSEEN_DIFFERENCE)
        swapped = np.random.default_rng(0).integers(2, size=(BOOTSTRAP_DRAWS, len(self.by_case)))
        moved = np.tensordot(swapped, other.by_case - self.by_case, 1)
        chance = (
            macro_metrics((self.confusion + moved).clip(0))[name]
            - macro_metrics((other.confusion - moved).clip(0))[name]
        )
        p = (1 + np.count_nonzero(np.abs(chance) >= abs(value) - 1e-9)) / (1 + BOOTSTRAP_DRAWS)
        return difference, float(p)
