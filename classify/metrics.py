"""Metrics of binary and multiclass classifiers, with their confidence intervals over cases.

A metric that the data leave undefined is None, or NaN within an array. Metrics are written as functions of how often
each case is drawn, so that whole cases can be resampled.
"""

import warnings
from dataclasses import dataclass
from itertools import product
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
    repeated_newcombe_interval,
    wilson_interval,
)

THRESHOLD = 0.5
PER_CLASS_METRICS = ("sn", "sp", "gm", "ba")  # sensitivity, specificity, their geometric mean, balanced accuracy
UNSEEN_DIFFERENCE = 0.25  # between two classifiers, in the fraction of one case's examples that they get right


@dataclass(frozen=True)
class ConfusionMatrix:
    """The four counts of a binary classification."""

    true_positive: int
    false_negative: int
    false_positive: int
    true_negative: int

    @classmethod
    def from_scores(cls, targets: ArrayLike, scores: ArrayLike, threshold: float = THRESHOLD) -> "ConfusionMatrix":
        """Count the predictions against boolean targets, where a score from the threshold up is positive."""
        positive = np.asarray(targets, bool)
        predicted = np.asarray(scores) >= threshold
        return cls(
            true_positive=int((positive & predicted).sum()),
            false_negative=int((positive & ~predicted).sum()),
            false_positive=int((~positive & predicted).sum()),
            true_negative=int((~positive & ~predicted).sum()),
        )

    @property
    def precision(self) -> float | None:
        """The positive predictive value, or None if nothing is predicted positive."""
        predicted_positive = self.true_positive + self.false_positive
        return self.true_positive / predicted_positive if predicted_positive else None

    @property
    def f_score(self) -> float | None:
        """The F1 score, or None if there are only true negatives."""
        denominator = 2 * self.true_positive + self.false_positive + self.false_negative
        return 2 * self.true_positive / denominator if denominator else None

    def proportions(self) -> dict[str, tuple[int, int]]:
        """Return sensitivity, specificity and accuracy, each as (correct, total)."""
        positives = self.true_positive + self.false_negative
        negatives = self.true_negative + self.false_positive
        return {
            "sensitivity": (self.true_positive, positives),
            "specificity": (self.true_negative, negatives),
            "accuracy": (self.true_positive + self.true_negative, positives + negatives),
        }


def predicted_mask(scores: FloatArray) -> BoolArray:
    """Mark the predicted column on the last axis: the most probable, or a lone column from the threshold up."""
    if scores.shape[-1] == 1:
        return scores >= THRESHOLD
    return scores.argmax(-1)[..., None] == np.arange(scores.shape[-1])


def predicted_classes(scores: FloatArray) -> NDArray[np.int64]:
    """Return the predicted class indices. A lone column on the last axis is class 1's, against class 0."""
    mask = predicted_mask(scores)
    classes = mask.argmax(-1) if scores.shape[-1] > 1 else mask[..., 0]
    return np.asarray(classes, np.int64)


def finite_logits(probabilities: FloatArray) -> FloatArray:
    """Return logits in which probabilities of 0 and 1 lie as far out as the furthest of the others."""
    logits = scipy.special.logit(probabilities)
    furthest = np.abs(logits[np.isfinite(logits)]).max(initial=1)
    return logits.clip(-furthest, furthest)


def roc_auc(targets: ArrayLike, scores: ArrayLike, folds: ArrayLike | None = None) -> float | None:
    """Return the fraction of positive-negative pairs ranked correctly, a tie counting half, or None with no pairs.

    With `folds`, only pairs within a fold count, since different models' scores are not comparable.
    """
    positive = np.asarray(targets, bool)
    values = np.asarray(scores, float)
    fold_ids = np.zeros(len(positive)) if folds is None else np.asarray(folds)
    wins = 0.0
    pairs = 0.0
    for fold in np.unique(fold_ids):
        in_fold = fold_ids == fold
        positives = positive[in_fold].sum()
        ranks = scipy.stats.rankdata(values[in_fold])
        wins += ranks[positive[in_fold]].sum() - positives * (positives + 1) / 2  # Mann and Whitney's U
        pairs += positives * (len(ranks) - positives)
    return float(wins / pairs) if pairs else None


def roc_curve(targets: ArrayLike, scores: ArrayLike) -> tuple[FloatArray, FloatArray]:
    """Return the false and true positive rates at every threshold, from (0, 0) to (1, 1). Both classes must occur."""
    positive = np.asarray(targets, bool)
    values = np.asarray(scores, float)
    thresholds = np.append(np.inf, np.unique(values)[::-1])

    def positive_rate(class_scores: FloatArray) -> FloatArray:
        return 1 - np.searchsorted(np.sort(class_scores), thresholds) / len(class_scores)

    return positive_rate(values[~positive]), positive_rate(values[positive])


def pair_weights(targets: BoolArray, folds: NDArray[np.str_]) -> FloatArray:
    """Return the weight of each pair in each split, splits x positive cases x negative cases.

    Only cases of one fold are paired, as different models' scores are not comparable. Every pair that some split brings
    together counts once in all, so the luck of which cases meet most often does not move an AUC.

    Args:
        targets: Whether each case is positive.
        folds: Each case's fold, or splits x cases.
    """
    splits = np.atleast_2d(folds)
    same_fold = splits[:, targets, None] == splits[:, None, ~targets]
    return same_fold / np.maximum(same_fold.sum(0), 1)


def pair_wins(targets: BoolArray, folds: NDArray[np.str_], scores: FloatArray) -> FloatArray:
    """Return how often each positive case outscores each negative one where they share a fold, a tie counting half.

    Args:
        targets: Whether each case is positive.
        folds: Each case's fold, or repeats x cases if each repeat has a split of its own.
        scores: Repeats x cases.
    """
    wins = (1 + np.sign(scores[:, targets, None] - scores[:, None, ~targets])) / 2
    if folds.ndim == 1:
        wins = wins.mean(0, keepdims=True)
    return (wins * pair_weights(targets, folds)).sum(0)


def paired_roc_curve(targets: BoolArray, folds: NDArray[np.str_], scores: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the ROC curve whose area is the AUC within folds. With one fold, it is the usual curve.

    Each positive item is found at the false positive rate that it would cost in its own fold: its placement value.

    Args:
        targets: Whether each item is positive. Some fold must hold both classes.
        folds: Each item's fold, or repeats x items if each repeat has a split of its own.
        scores: Repeats x items.
    """
    above, above_or_tied, pairs = _count_placements(targets, folds, scores)
    starts = above[pairs > 0] / pairs[pairs > 0]
    ends = above_or_tied[pairs > 0] / pairs[pairs > 0]
    shares = pairs[pairs > 0] / pairs.sum()
    rates, indices = np.unique(np.concatenate([starts, ends, [0, 1]]).round(9), return_inverse=True)
    first, last = indices[:-2].reshape(2, -1)

    # An item is a step of the curve, or a ramp across the negatives that it ties with.
    is_step = first == last
    steps = np.bincount(first, shares * is_step, len(rates))
    slopes = shares * ~is_step / np.where(is_step, 1, rates[last] - rates[first])
    slope_after = np.cumsum(np.bincount(first, slopes, len(rates)) - np.bincount(last, slopes, len(rates)))
    ramps = np.append(0, slope_after[:-1] * np.diff(rates))
    heights = np.cumsum(np.column_stack([ramps, steps]))
    return rates.repeat(2), heights.clip(0, 1)


def _count_placements(targets: BoolArray, folds: NDArray[np.str_], scores: FloatArray) -> FloatArray:
    """Return, for each positive item, the paired negatives that lie above it, above or level with it, and anywhere."""
    if folds.ndim > 1:
        margins = scores[:, None, ~targets] - scores[:, targets, None]
        weights = pair_weights(targets, folds)
        return np.array([weights * (margins > 0), weights * (margins >= 0), weights]).sum((1, 3))
    counts = []
    for fold, repeat in product(np.unique(folds), scores):
        negatives = np.sort(repeat[(folds == fold) & ~targets])
        positives = repeat[(folds == fold) & targets]
        below = [np.searchsorted(negatives, positives, side) for side in ("right", "left")]
        counts.append(len(negatives) - np.array([*below, np.zeros(len(positives))]))
    return np.hstack(counts)


def youden_threshold(targets: ArrayLike, scores: ArrayLike) -> float:
    """Return the threshold, midway between two scores, that maximises Youden's J. Ties go to the most sensitive."""
    false_positive_rate, true_positive_rate = roc_curve(targets, scores)
    falling_scores = np.unique(np.asarray(scores, float))[::-1]
    youden_j = (true_positive_rate - false_positive_rate)[1:]
    best = np.flatnonzero(youden_j >= youden_j.max() - 1e-12)[-1]
    return float(falling_scores[best : best + 2].mean())


class CaseTally:
    """What each case, and each pair of cases, adds to the binary metrics.

    An item is whatever was scored: a case, a slide or a patch. Repeats are averaged, so a patient counts once.

    Args:
        targets: Whether each case is positive.
        folds: Each case's fold, or repeats x cases if each repeat has a split of its own and each case is one item.
        owners: Each item's case index.
        scores: The probabilities, repeats x items.
        called: Which scores count as positive, where the threshold does not decide that.
    """

    def __init__(
        self,
        targets: BoolArray,
        folds: NDArray[np.str_],
        owners: NDArray[np.intp],
        scores: FloatArray,
        called: BoolArray | None = None,
    ) -> None:
        def sum_by_case(values: NDArray[Any]) -> FloatArray:
            return np.bincount(owners, weights=np.mean(values, 0), minlength=len(targets)).astype(np.float64)

        if called is None:
            called = scores >= THRESHOLD
        self.targets = targets
        self.folds = folds
        self.items = sum_by_case(np.ones(scores.shape))
        self.correct = sum_by_case(called == targets[owners])
        self.squared_error = sum_by_case((scores - targets[owners]) ** 2)

        # The rest is positive cases x negative cases. `wins` counts the pairs of items that are ranked correctly.
        self.same_fold = pair_weights(targets, folds).any(0)
        self.pairs = np.outer(self.items[targets], self.items[~targets])
        self.wins = np.zeros(self.pairs.shape)
        for column, negative_case in enumerate(np.flatnonzero(~targets)):
            negative_scores = np.sort(scores[:, owners == negative_case], 1)
            wins = [_count_below(negatives, repeat) for negatives, repeat in zip(negative_scores, scores, strict=True)]
            self.wins[:, column] = sum_by_case(np.array(wins))[targets]
        if folds.ndim == 1:
            self.wins_within_folds = self.wins * self.same_fold
        else:
            self.wins_within_folds = pair_wins(targets, folds, scores[:, np.argsort(owners)])

    def point_estimates(self) -> dict[str, float]:
        """Return the metrics with every case drawn once."""
        weights = np.ones((1, len(self.targets)))
        return {name: float(values[0]) for name, values in self.metrics(weights).items()}

    def metrics(self, weights: FloatArray) -> dict[str, FloatArray]:
        """Return each metric for each row of weights, resamples x cases, with NaN where it is undefined."""
        positive = self.targets

        def mean_per_item(totals: FloatArray, among: BoolArray | bool = True) -> FloatArray:
            return weights @ (totals * among) / (weights @ (self.items * among))

        def sum_over_pairs(values: FloatArray) -> FloatArray:
            return (weights[:, positive] @ values * weights[:, ~positive]).sum(1)

        with np.errstate(invalid="ignore"):
            return {
                "sensitivity": mean_per_item(self.correct, among=positive),
                "specificity": mean_per_item(self.correct, among=~positive),
                "accuracy": mean_per_item(self.correct),
                "auc": sum_over_pairs(self.wins_within_folds) / sum_over_pairs(self.pairs * self.same_fold),
                "auc_pooled": sum_over_pairs(self.wins) / sum_over_pairs(self.pairs),
                "brier": mean_per_item(self.squared_error),
            }


def _count_below(ordered: FloatArray, scores: FloatArray) -> FloatArray:
    """Return how many of the sorted values lie below each score, a tie counting half."""
    return (np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")) / 2


class BinaryMetrics:
    """The metrics of a `CaseTally` with their intervals.

    Where each case is one item, they are score intervals. Otherwise, and for the Brier score, they are bootstrapped.

    Args:
        tally: The cases' tally.
        cross_validated: Whether to widen the intervals even if these cases all lie in one fold.

    Attributes:
        estimates: Each metric by name, or None where it is undefined.
    """

    def __init__(self, tally: CaseTally, cross_validated: bool = False) -> None:
        self.tally = tally
        self.cross_validated = cross_validated or len(np.unique(tally.folds)) > 1
        self._resampled = tally.metrics(bootstrap_weights(tally.targets))
        self.estimates = {
            name: None if np.isnan(value) else self._estimate(name, value)
            for name, value in tally.point_estimates().items()
        }
        within_folds = self.estimates["auc"]
        pooled = self.estimates["auc_pooled"]
        if within_folds and pooled:
            # Pooling the folds' models pulls an AUC down, so its interval reaches as high as that within folds.
            self.estimates["auc_pooled"] = pooled._replace(high=max(pooled.high, within_folds.high))

    def _estimate(self, name: str, value: float) -> Estimate:
        """Return a metric's value with the kind of interval that suits it."""
        positive = self.tally.targets
        all_cases = np.ones(len(positive), bool)
        counted = {"sensitivity": positive, "specificity": ~positive}.get(name, all_cases)
        is_auc = name in ("auc", "auc_pooled")

        if name == "brier" or self.tally.items.max() > 1:
            strata = [positive, ~positive] if is_auc else [counted]
            cases = min(effective_sample_size(self.tally.items[stratum]) for stratum in strata)
            return bootstrap_interval(value, self._resampled[name], cases, self.cross_validated)
        if not is_auc:
            total = counted.sum()
            return Estimate(value, *wilson_interval(value * total, int(total), self.cross_validated))
        folds = self.tally.folds if name == "auc" else np.full(len(positive), "")
        return Estimate(value, *auc_interval(value, positive, folds, self.cross_validated))


def auc_interval(
    auc: float, positive: BoolArray, folds: NDArray[np.str_], cross_validated: bool
) -> tuple[float, float]:
    """Return the interval of an AUC of cases within folds, which are those of one split, or splits x cases."""
    if folds.ndim > 1:
        same_fold = pair_weights(positive, folds).any(0)
        positives, negatives = same_fold.shape
        return repeated_newcombe_interval(auc, positives, negatives, int(same_fold.sum()))
    groups = [folds == fold for fold in np.unique(folds)]
    class_sizes = [(int(positive[group].sum()), int((~positive[group]).sum())) for group in groups]
    return newcombe_interval(auc, class_sizes, cross_validated)


def association_p_value(groups: NDArray[np.str_], targets: NDArray[np.generic], permutations: int = 9999) -> float:
    """Return the permutation p of the chi-squared test that each case's group, such as its site, tells its class."""
    membership = (groups[:, None] == np.unique(groups)).astype(float)
    shuffled = np.random.default_rng(0).permuted(np.tile(targets, (permutations, 1)), axis=1)
    labellings = np.vstack([targets, shuffled])
    statistic = np.zeros(len(labellings))  # rises and falls with chi-squared
    for label in np.unique(targets):
        counts = (labellings == label) @ membership
        statistic += (counts**2 / membership.sum(0)).sum(1) / np.sum(targets == label)
    return float(np.mean(statistic >= statistic[0] - 1e-9))


class MulticlassMetrics:
    """The accuracy and macro-averaged metrics of one classifier, with many examples in each case.

    Args:
        cases: Each example's case index.
        targets: Each example's true class index.
        calls: Each example's predicted class index.
        classes: The number of classes.
        repeats: How many times each example is listed, by which the counts are divided.
        cross_validated: Whether the cases also trained each other's models, which widens the intervals.

    Attributes:
        by_case: Each case's confusion matrix, cases x true class x predicted class.
        confusion: The sum of those matrices.
        draws: Each metric's values over resampled cases.
        estimates: Each metric that is defined, with its bootstrap interval.
    """

    def __init__(
        self,
        cases: NDArray[np.intp],
        targets: NDArray[np.intp],
        calls: NDArray[np.intp],
        classes: int,
        repeats: int = 1,
        cross_validated: bool = False,
    ) -> None:
        self.by_case = np.zeros((cases.max() + 1, classes, classes))
        np.add.at(self.by_case, (cases, targets, calls), 1 / repeats)
        self.confusion = self.by_case.sum(0)
        weights = bootstrap_weights(np.ones(len(self.by_case), bool))
        self.draws = macro_metrics(np.tensordot(weights, self.by_case, 1))
        self.estimates = {
            name: bootstrap_interval(float(value), self.draws[name], self._effective_cases(name), cross_validated)
            for name, value in macro_metrics(self.confusion).items()
            if np.isfinite(value)
        }

    def compare_with(self, other: "MulticlassMetrics", name: str, cross_validated: bool) -> tuple[Estimate, float]:
        """Compare one metric with another classifier's on the same cases.

        Returns:
            This one's value minus the other's, and the two-sided p of swapping the two classifiers within cases.
        """
        value = self.estimates[name].value - other.estimates[name].value
        cases = round(self._effective_cases(name))
        variance = float(np.nanvar(self.draws[name] - other.draws[name]))
        difference = paired_difference_interval(value, variance, cases, cross_validated, UNSEEN_DIFFERENCE)

        is_swapped = np.random.default_rng(0).integers(2, size=(BOOTSTRAP_DRAWS, len(self.by_case)))
        exchanged = np.tensordot(is_swapped, other.by_case - self.by_case, 1)
        first_values = macro_metrics((self.confusion + exchanged).clip(0))[name]
        second_values = macro_metrics((other.confusion - exchanged).clip(0))[name]
        as_extreme = np.count_nonzero(np.abs(first_values - second_values) >= abs(value) - 1e-9)
        return difference, float((1 + as_extreme) / (1 + BOOTSTRAP_DRAWS))

    def _effective_cases(self, name: str) -> float:
        """Return a metric's effective sample size. A mean over classes rests on the few cases with the rare ones."""
        examples = self.by_case.sum(2)
        if name != "accuracy":
            examples = examples / np.maximum(examples.sum(0), 1e-9)
        return effective_sample_size(examples.sum(1))


def per_class_metrics(confusion: FloatArray) -> dict[str, FloatArray]:
    """Return `PER_CLASS_METRICS` for each class, from matrices whose last axes are true and predicted class."""
    correct = np.einsum("...ii->...i", confusion)
    positives = confusion.sum(-1)
    negatives = positives.sum(-1, keepdims=True) - positives
    false_positives = confusion.sum(-2) - correct
    with np.errstate(invalid="ignore"):
        sensitivity = correct / positives
        specificity = np.where(positives > 0, (negatives - false_positives) / negatives, np.nan)
    geometric_mean = np.sqrt(sensitivity * specificity)
    balanced_accuracy = (sensitivity + specificity) / 2
    return dict(zip(PER_CLASS_METRICS, (sensitivity, specificity, geometric_mean, balanced_accuracy), strict=True))


def macro_metrics(confusion: FloatArray) -> dict[str, FloatArray]:
    """Return the accuracy, and the mean of each per-class metric over the classes that occur."""
    with warnings.catch_warnings(action="ignore"):
        means = {name: np.nanmean(values, -1) for name, values in per_class_metrics(confusion).items()}
    return {"accuracy": np.einsum("...ii", confusion) / confusion.sum((-1, -2)), **means}
