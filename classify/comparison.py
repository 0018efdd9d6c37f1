"""The paired difference between two models' AUCs, with its interval, from their scores of the same cases.

Ranks within folds waste most of what two dozen cases say, so in a small cohort the interval rests on the scores
themselves. As the cohort grows it becomes DeLong's, which assumes nothing of their shape. The critical values come from
simulations with refitted models, which `python tests/simulated_scores.py` repeats.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy  # which loads a submodule on first use; `predict` needs none
from numpy.typing import NDArray

from classify.intervals import BoolArray, Estimate, FloatArray
from classify.metrics import auc_interval, finite_logits, pair_weights, pair_wins

HIGHER = "higher"
LOWER = "lower"
CANNOT_TELL = "cannot tell"

BIMODAL_BELOW = 1.7  # kurtosis less squared skew: 3 for a bell curve, and 1 for scores that take two values
BIMODAL_DISAGREEMENT = 0.45  # with this floor, cases that all agree leave room for three unseen ones that do not
CASES_LOST_TO_RANKS = 9  # roughly
# Away from zero, the error in the two models' common level adds to that in their difference.
OUTWARD_WIDENING = 1.8
SMALL_COHORT = 24  # beyond so many cases, DeLong's limits take over from those of the scores
AUC_GAINS = (0.1, 0.05, 0.03, 0.02, 0.01)  # that a larger cohort might be asked to show
POWER_MARGIN = 1.6  # for 80% power, Williams's statistic must average this multiple of its critical value


class RequiredSampleSize(NamedTuple):
    """The number of cases that would show a gain in AUC with 80% power."""

    cases: int
    gain: float


class ModelScores:
    """One model's scores, prepared for a paired comparison.

    Two classes take one column. With more, each column is one class against the rest, and statistics are means over
    the columns. Some fold must hold both sides of every column.

    Both sides of a column weigh alike. A correlation with the label then tells the AUC of Gaussian scores, however
    unequal the classes and their spreads are.

    Args:
        targets: Cases x columns.
        folds: Each case's fold, or repeats x cases if each repeat has a split of its own.
        probabilities: Repeats x cases x columns.

    Attributes:
        effective_size: The cases in folds of more than one class, less one for each such fold after the first.
        case_weights: The weights that balance each column's two sides, cases x columns. Their mean is 1.
        labels: The targets, standardised so that products sum to weighted correlations within folds; cases x columns.
        logits: The logits, standardised likewise.
        ranks: The normal scores of the ranks, standardised likewise.
        is_bimodal: Whether the scores bunch at two values.
        auc: The AUC within folds.
        auc_limits: The lower and upper limits of its interval.
        influences: How far each case pulls each column's AUC up (DeLong's components).
    """

    def __init__(self, targets: BoolArray, folds: NDArray[np.str_], probabilities: FloatArray) -> None:
        self.targets = targets
        self.probabilities = probabilities
        self._folds = folds
        # Over many splits, every case meets all the folds' models, so their scales need no centring.
        groups = folds if folds.ndim == 1 else np.zeros(len(targets))
        self.cross_validated = len(np.unique(folds)) > 1
        self._fold_indices = np.unique(groups, return_inverse=True)[1]
        self._fold_membership = np.eye(self._fold_indices.max() + 1)[self._fold_indices].T
        self._in_mixed_fold = mixed_fold_mask(targets, self._fold_indices)
        mixed_folds = np.unique(self._fold_indices[self._in_mixed_fold])
        self.effective_size = int(self._in_mixed_fold.sum()) - len(mixed_folds) + 1
        self.case_weights = 0.5 / np.where(targets, targets.mean(0), 1 - targets.mean(0))

        logits = finite_logits(probabilities)
        normal_scores = scipy.special.ndtri(scipy.stats.rankdata(probabilities, axis=1) / (len(targets) + 1))
        self.labels = self._standardise(targets[None].astype(float))
        self.logits = self._standardise(logits)
        self.ranks = self._standardise(normal_scores)
        self.is_bimodal = _is_bimodal(logits)

        aucs, influences = zip(*map(self._auc_and_influences, range(targets.shape[1])), strict=True)
        self.auc = float(np.mean(aucs))
        self.influences = np.transpose(influences)
        by_column = zip(aucs, targets.T, strict=True)
        intervals = [auc_interval(auc, positive, folds, self.cross_validated) for auc, positive in by_column]
        self.auc_limits = np.mean(intervals, 0)

    def correlation(self, scores: FloatArray) -> FloatArray:
        """Return the correlation of standardised scores with the labels, in each column."""
        return (self.labels * scores).sum(0)

    def _standardise(self, values: FloatArray) -> FloatArray:
        """Centre within folds, scale to unit length and average over repeats, so that products sum to correlations."""
        fold_means = self._fold_membership @ (values * self.case_weights) / (self._fold_membership @ self.case_weights)
        centred = (values - fold_means[:, self._fold_indices]) * self._in_mixed_fold[:, None]
        weighted = centred * np.sqrt(self.case_weights)
        norms = np.linalg.norm(weighted, axis=1, keepdims=True)
        return (weighted / np.where(norms > 1e-9, norms, np.inf)).mean(0)

    def _auc_and_influences(self, column: int) -> tuple[float, FloatArray]:
        positive = self.targets[:, column]
        wins = pair_wins(positive, self._folds, self.probabilities[..., column])
        is_paired = pair_weights(positive, self._folds).any(0)
        auc = float(wins[is_paired].mean())
        pair_influences = (wins - auc) * is_paired / is_paired.sum()
        influences = np.zeros(len(positive))
        influences[positive] = pair_influences.sum(1)
        influences[~positive] = pair_influences.sum(0)
        return auc, influences


class PairedComparison:
    """The comparison of two models' scores of the same cases, in the same order. Their folds may differ.

    Attributes:
        agreement: The correlation of the two models' logits.
    """

    def __init__(self, first: ModelScores, second: ModelScores) -> None:
        self.first = first
        self.second = second
        self.cross_validated = first.cross_validated or second.cross_validated
        self.cases = len(first.targets)
        self.agreement = float(_agreement(first.logits, second.logits).mean())
        self.effective_size = min(first.effective_size, second.effective_size)
        self._value = round(first.auc - second.auc, 12)
        positives = first.targets.sum(0)
        self._smaller_side = np.minimum(positives, self.cases - positives)

    def auc_difference(self) -> Estimate:
        """Return the first AUC minus the second, with its 95% interval. They differ if it excludes zero."""
        limits = self._value + np.array([-1, 1]) * self._delong_half_width()
        if self._scores_tell_more_than_ranks():
            weight = min(1, SMALL_COHORT / self.cases)
            limits = weight * self._limits_from_scores() + (1 - weight) * limits
        # The two AUCs lie no further apart than the opposite ends of their own intervals.
        low, high = limits.clip(*(self.first.auc_limits - self.second.auc_limits[::-1])).tolist()
        return Estimate(self._value, low, high)

    def cases_needed(self) -> RequiredSampleSize:
        """Return the sample size for the largest of `AUC_GAINS` that this cohort is much too small to show.

        It assumes models that agree as these two do, and is rounded to two significant digits.
        """
        min_cases = 1.5 * self.cases
        needed_statistic = POWER_MARGIN * self._critical_value(cases=100, size=100)
        for gain in AUC_GAINS:
            cases = 100 * (needed_statistic / self._expected_statistic_of_100(gain)) ** 2
            if cases > min_cases:
                break
        rounded = float(f"{max(cases, min_cases):.2g}")
        return RequiredSampleSize(int(rounded), gain)

    def _scores_tell_more_than_ranks(self) -> bool:
        """Return whether there are cases enough to use the scores, a model with some skill, and two rankings."""
        has_cases = self._balanced_size > 4
        return has_cases and max(self.first.auc, self.second.auc) > 0.5 and not self._have_same_ranks()

    def _limits_from_scores(self) -> FloatArray:
        """Return limits that span the observed difference and the intervals of up to three tests.

        Williams's test on the logits does the work. The same test on ranks keeps the shape of the scores from passing
        for skill. Where scores bunch at two values, both are too bold, and a test like McNemar's joins them.
        """
        first = self.first
        second = self.second
        critical = self._critical_value(self.cases, self._balanced_size)
        critical_for_ranks = critical * max(0.6, 1 - CASES_LOST_TO_RANKS / self.cases)
        limits = [
            *self._williams_limits(first.logits, second.logits, critical),
            *self._williams_limits(first.ranks, second.ranks, critical_for_ranks),
        ]
        if first.is_bimodal or second.is_bimodal:
            limits += self._mcnemar_limits(0.78 * critical if self.cross_validated else critical)
        return _span_observed(min(limits), max(limits), self._value)

    def _critical_value(self, cases: int, size: float) -> float:
        """Return the two-sided 5% limit. Cross-validation about doubles the statistic's variance."""
        student = float(scipy.special.stdtrit(size - 3, 0.975))
        if not self.cross_validated:
            return 1.05 * student
        return max(1.25 * student, 3.2 - 0.3 * self.agreement - 5.8 / max(cases, 24))

    @cached_property
    def _balanced_size(self) -> float:
        """Return the size of a balanced cohort that would tell as much, given each side's spread, after Welch."""
        differences = self.first.logits - self.second.logits
        labels = self.first.labels
        squared_residuals = (differences - labels * self.first.correlation(differences)) ** 2 + 1e-18
        inflation = (squared_residuals * self.first.case_weights).sum() / squared_residuals.sum()
        # A small class can look tight by luck, so it never counts for more than with equal spreads.
        return float(self.effective_size / max(inflation, (self.first.case_weights**2).mean()))

    def _williams_limits(self, first: FloatArray, second: FloatArray, critical: float) -> list[float]:
        """Return Williams's limits for the difference of two correlations with the labels, as a difference of AUCs."""
        first_correlation = self.first.correlation(first)
        second_correlation = self.second.correlation(second)
        size = self._balanced_size
        errors = _williams_error(first_correlation, second_correlation, _agreement(first, second), size)
        half_width = critical * errors.mean() * math.sqrt(self._column_mean_variance())
        differences = (first_correlation - second_correlation).mean() + np.array([-half_width, half_width])
        level = (first_correlation + second_correlation).mean() / 2
        low, high = _gaussian_auc(level + differences / 2) - _gaussian_auc(level - differences / 2)
        return [min(low, OUTWARD_WIDENING * low), max(high, OUTWARD_WIDENING * high)]

    def _mcnemar_limits(self, critical: float) -> list[float]:
        """Return limits that exclude zero when McNemar's test does, where the scores are simply right or wrong."""
        first = self.first
        second = self.second
        # For such scores, a correlation is twice the AUC less one.
        difference = float((first.correlation(first.logits) - second.correlation(second.logits)).mean() / 2)
        discordance = float(np.linalg.norm(first.logits - second.logits, axis=0).mean() / 2) ** 2
        scale = critical**2 * self._column_mean_variance() / (self._balanced_size - 1)

        def upper_limit(observed: float) -> float:
            # A true difference needs at least that share of discordant cases, however few were seen.
            unseen = scale / 2 + math.sqrt(scale * observed + scale**2 / 4) if observed > -scale / 4 else 0
            return observed + max(math.sqrt(scale * discordance), unseen)

        return [-upper_limit(-difference), upper_limit(difference)]

    def _column_mean_variance(self) -> float:
        """Return the variance of a mean over the columns, as a fraction of one column's."""
        labels = self.first.labels
        differences = self.first.logits - self.second.logits
        differences /= np.maximum(np.linalg.norm(differences, axis=0), 1e-12)
        column_correlations = differences.T @ differences * (labels.T @ labels)
        return max(1 / labels.shape[1], float(column_correlations.mean()))

    def _delong_half_width(self) -> float:
        """Return the half-width of DeLong's interval, with a floor for pairs that might have gone the other way."""
        disagreement = 1.01 - self.agreement
        if self.first.is_bimodal and self.second.is_bimodal and not self._have_same_ranks():
            # Such scores agree closely until one of them is wholly wrong.
            disagreement = max(disagreement, BIMODAL_DISAGREEMENT)
        variance_floor = disagreement / self._smaller_side**2
        variance = ((self.first.influences - self.second.influences) ** 2).sum(0)
        error = np.sqrt(variance + variance_floor).mean()
        widening = 1.45 if self.cross_validated else 1.1
        freedom = max(1, min(self.effective_size, 2 * self._smaller_side.min()) - 1)
        return float(widening * scipy.special.stdtrit(freedom, 0.975) * error)

    def _have_same_ranks(self) -> bool:
        """Return whether both rank the cases alike, as one model does with itself however its scores are scaled."""
        return bool(np.allclose(self.first.ranks, self.second.ranks))

    def _expected_statistic_of_100(self, gain: float) -> float:
        """Return Williams's statistic in a cohort of 100 with Gaussian scores, whose AUCs lie `gain` apart."""
        first = float(self.first.correlation(self.first.logits).mean())
        second = float(self.second.correlation(self.second.logits).mean())
        within_classes = (self.agreement - first * second) / math.sqrt(max(1e-9, (1 - first**2) * (1 - second**2)))
        aucs = np.clip((self.first.auc + self.second.auc) / 2, 0.65, 0.9) + np.array([gain, -gain]) / 2
        shifts = scipy.special.ndtri(aucs) / math.sqrt(2)
        stds = np.hypot(1, shifts)
        agreement = (shifts.prod() + np.clip(within_classes, 0, 0.95)) / stds.prod()
        higher, lower = shifts / stds
        error = _williams_error(higher, lower, agreement, size=100) * math.sqrt((self.first.case_weights**2).mean())
        return float((higher - lower) / error / math.sqrt(self._column_mean_variance()))


def mixed_fold_mask(targets: BoolArray, folds: NDArray[np.generic]) -> BoolArray:
    """Return whether each case's fold holds several classes, without which it adds nothing to an AUC.

    Args:
        targets: Cases x columns.
        folds: Each case's fold.
    """
    mixed_folds = [fold for fold in np.unique(folds) if (targets[folds == fold] != targets[folds == fold][0]).any()]
    return np.isin(folds, mixed_folds)


def comparison_verdict(difference: Estimate | None) -> str:
    """Return HIGHER or LOWER if a difference's interval excludes zero, and otherwise CANNOT_TELL."""
    if difference is None or difference.low <= 0 <= difference.high:
        return CANNOT_TELL
    return HIGHER if difference.value > 0 else LOWER


def _span_observed(low: float, high: float, observed: float) -> FloatArray:
    """Return limits from the scores, widened so that they hold the observed difference with room on both sides.

    If that is smaller than the scores suggest, the limit next to zero shrinks in proportion, and so keeps its sign.
    """
    if observed < 0:
        return -_span_observed(-high, -low, -observed)[::-1]
    half_width = (high - low) / 2
    if observed == 0:
        low = min(low, -half_width)
    elif low > 0:
        low *= min(1, observed / (low + half_width))
    return np.array([low, max(high, observed + half_width)])


def _gaussian_auc(correlation: FloatArray) -> FloatArray:
    """Return the AUC of Gaussian scores that correlate so with the label, where both classes weigh alike."""
    correlation = correlation.clip(-0.999999, 0.999999)
    return scipy.special.ndtr(math.sqrt(2) * correlation / np.sqrt(1 - correlation**2))


def _is_bimodal(logits: FloatArray) -> bool:
    z = (logits - logits.mean(1, keepdims=True)) / np.maximum(logits.std(1, keepdims=True), 1e-9)
    kurtosis = (z**4).mean(1)
    skew = (z**3).mean(1)
    return bool((kurtosis - skew**2).mean() < BIMODAL_BELOW)


def _agreement(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the correlation of standardised scores, in a form that rises as repeats average training's luck away."""
    return np.minimum(0.999, 1 - ((first - second) ** 2).sum(0) / 2)


def _williams_error(first: FloatArray, second: FloatArray, agreement: FloatArray, size: float) -> FloatArray:
    """Return the standard error of the difference of two correlations with one variable (Williams 1959)."""
    determinant = np.maximum(0, 1 - first**2 - second**2 - agreement**2 + 2 * first * second * agreement)
    numerator = 2 * (size - 1) / (size - 3) * determinant + ((first + second) / 2) ** 2 * (1 - agreement) ** 3
    return np.sqrt(numerator / ((size - 1) * np.maximum(1e-9, 1 + agreement))) + 1e-12
