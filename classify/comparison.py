"""A paired test of whether one model separates the classes better than another, from their scores of the same cases.

Ranks within folds waste most of what two dozen cases say, so the test works on the scores themselves. Its critical
values come from simulations with refitted models, which `python tests/simulated_scores.py` repeats.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy  # which loads a submodule on first use; `predict` needs none
from numpy.typing import NDArray

from classify.intervals import BoolArray, Estimate, FloatArray

HIGHER = "higher"
LOWER = "lower"
CANNOT_TELL = "cannot tell"

BIMODAL_BELOW = 1.7  # kurtosis less squared skew: 3 for a bell curve, and 1 for scores that take two values
BIMODAL_DISAGREEMENT = 0.45  # with this floor, cases that all agree leave room for three unseen ones that do not
CASES_LOST_TO_RANKS = 9  # roughly
JUST_PAST_ZERO = 0.01  # where the interval of a significant difference stops
AUC_GAINS = (0.1, 0.05, 0.03, 0.02, 0.01)  # that a larger cohort might be asked to show
POWER_MARGIN = 1.4  # for 80% power, the statistic must average this multiple of its critical value


class RequiredSampleSize(NamedTuple):
    """The number of cases that would show a gain in AUC with 80% power."""

    cases: int
    gain: float


class ModelScores:
    """One model's scores, prepared for a paired comparison.

    Two classes take one column. With more, each column is one class against the rest, and statistics are means over
    the columns. Some fold must hold both sides of every column.

    Args:
        targets: Cases x columns.
        folds: Each case's fold.
        probabilities: Repeats x cases x columns.

    Attributes:
        effective_size: The cases in folds of more than one class, less one for each such fold after the first.
        labels: The targets, standardised so that products sum to correlations within folds; cases x columns.
        logits: The logits, standardised likewise.
        ranks: The normal scores of the ranks, standardised likewise.
        is_bimodal: Whether the scores bunch at two values.
        auc: The AUC within folds.
        influences: How far each case pulls each column's AUC up (DeLong's components).
    """

    def __init__(self, targets: BoolArray, folds: NDArray[np.str_], probabilities: FloatArray) -> None:
        self.targets = targets
        self.probabilities = probabilities
        self.fold_count = len(set(folds))
        self._fold_indices = np.unique(folds, return_inverse=True)[1]
        self._fold_membership = np.eye(self.fold_count)[self._fold_indices].T
        is_mixed_fold = (self._fold_means(targets) % 1).sum(1) > 0  # a fold of one class says nothing
        self._in_mixed_fold = is_mixed_fold[self._fold_indices]
        self.effective_size = int(self._in_mixed_fold.sum() - is_mixed_fold.sum()) + 1

        logits = _finite_logits(probabilities)
        normal_scores = scipy.special.ndtri(scipy.stats.rankdata(probabilities, axis=1) / (len(targets) + 1))
        self.labels = self._standardise(targets[None].astype(float))
        self.logits = self._standardise(logits)
        self.ranks = self._standardise(normal_scores)
        self.is_bimodal = _is_bimodal(logits)

        aucs, influences = zip(*map(self._auc_and_influences, range(targets.shape[1])), strict=True)
        self.auc = float(np.mean(aucs))
        self.influences = np.transpose(influences)

    def correlation(self, scores: FloatArray) -> FloatArray:
        """Return the correlation of standardised scores with the labels, in each column."""
        return (self.labels * scores).sum(0)

    def _fold_means(self, values: FloatArray | BoolArray) -> FloatArray:
        return self._fold_membership @ values / self._fold_membership.sum(1, keepdims=True)

    def _standardise(self, values: FloatArray) -> FloatArray:
        """Centre within folds, scale to unit length and average over repeats, so that products sum to correlations."""
        centred = (values - self._fold_means(values)[:, self._fold_indices]) * self._in_mixed_fold[:, None]
        norms = np.linalg.norm(centred, axis=1, keepdims=True)
        return (centred / np.where(norms > 1e-9, norms, np.inf)).mean(0)

    def _auc_and_influences(self, column: int) -> tuple[float, FloatArray]:
        scores = self.probabilities[..., column]
        positive = self.targets[:, column]
        wins = (1 + np.sign(scores[:, positive, None] - scores[:, None, ~positive]).mean(0)) / 2
        same_fold = self._fold_indices[positive, None] == self._fold_indices[~positive]
        auc = float(wins[same_fold].mean())
        pair_influences = (wins - auc) * same_fold / same_fold.sum()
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
        self.cross_validated = max(first.fold_count, second.fold_count) > 1
        self.cases = len(first.targets)
        self.effective_size = min(first.effective_size, second.effective_size)
        self.agreement = float(_agreement(first.logits, second.logits).mean())

    def auc_difference(self) -> Estimate:
        """Return the first AUC minus the second. Where the test tells them apart, the interval stops short of zero."""
        value = round(self.first.auc - self.second.auc, 12)
        half_width = self._delong_half_width()
        low = max(-1.0, value - half_width)
        high = min(1.0, value + half_width)
        strength = self.strength()
        gap = min(JUST_PAST_ZERO, abs(value) / 2)
        if strength > 1 and value > 0:
            low = max(low, gap)
        if strength < -1 and value < 0:
            high = min(high, -gap)
        return Estimate(value, low, high)

    def strength(self) -> float:
        """Return the test's statistic over its critical value: beyond 1 the first is higher, and beyond -1 lower.

        It is the weakest of three. Williams's test on the logits does the work. The same test on ranks must nearly
        agree, or the shape of the scores could pass for skill. Where scores bunch at two values, both are too bold,
        and a test like McNemar's must agree too.
        """
        first = self.first
        second = self.second
        if self.effective_size <= 3 or max(first.auc, second.auc) <= 0.5:  # of two useless models, neither is better
            return 0.0
        critical = self._critical_value(self.cases, self.effective_size)
        critical_for_ranks = critical * max(0.6, 1 - CASES_LOST_TO_RANKS / self.cases)
        ratios = [
            self._williams_statistic(first.logits, second.logits) / critical,
            self._williams_statistic(first.ranks, second.ranks) / critical_for_ranks,
        ]
        if first.is_bimodal or second.is_bimodal:
            critical_for_mcnemar = 0.78 * critical if self.cross_validated else critical
            ratios.append(self._mcnemar_statistic() / critical_for_mcnemar)
        have_one_sign = min(ratios) > 0 or max(ratios) < 0
        return min(ratios, key=abs) if have_one_sign else 0.0

    def cases_needed(self) -> RequiredSampleSize:
        """Return the sample size for the largest of `AUC_GAINS` that this cohort is much too small to show.

        It assumes models that agree as these two do, and is rounded to two significant digits.
        """
        min_cases = 1.5 * self.cases
        needed_statistic = POWER_MARGIN * self._critical_value(cases=100, effective_size=100)
        for gain in AUC_GAINS:
            cases = 100 * (needed_statistic / self._expected_statistic_of_100(gain)) ** 2
            if cases > min_cases:
                break
        rounded = float(f"{max(cases, min_cases):.2g}")
        return RequiredSampleSize(int(rounded), gain)

    def _critical_value(self, cases: int, effective_size: int) -> float:
        """Return the two-sided 5% limit. Cross-validation about doubles the statistic's variance."""
        student = float(scipy.special.stdtrit(effective_size - 3, 0.975))
        if not self.cross_validated:
            return 1.05 * student
        return max(1.25 * student, 3.2 - 0.3 * self.agreement - 5.8 / max(cases, 24))

    def _williams_statistic(self, first: FloatArray, second: FloatArray) -> float:
        """Return Williams's t for the difference between two standardised scores' correlations with the labels."""
        first_correlation = self.first.correlation(first)
        second_correlation = self.second.correlation(second)
        errors = _williams_error(first_correlation, second_correlation, _agreement(first, second), self.effective_size)
        difference = (first_correlation - second_correlation).mean()
        return float(difference / errors.mean() / math.sqrt(self._column_mean_variance()))

    def _mcnemar_statistic(self) -> float:
        """Return a statistic that equals McNemar's where the scores are simply right or wrong."""
        first = self.first
        second = self.second
        difference = (first.correlation(first.logits) - second.correlation(second.logits)).mean()
        discordance = np.linalg.norm(first.logits - second.logits, axis=0).mean()
        error = discordance * math.sqrt(self._column_mean_variance() / (self.effective_size - 1))
        return float(difference / max(error, 1e-9))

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
        positives = self.first.targets.sum(0)
        variance_floor = disagreement / np.minimum(positives, self.cases - positives) ** 2
        variance = ((self.first.influences - self.second.influences) ** 2).sum(0)
        error = np.sqrt(variance + variance_floor).mean()
        widening = 1.45 if self.cross_validated else 1.1
        return float(widening * scipy.special.stdtrit(self.effective_size - 1, 0.975) * error)

    def _have_same_ranks(self) -> bool:
        """Return whether both rank the cases alike, as one model does with itself however its scores are scaled."""
        return bool(np.allclose(self.first.ranks, self.second.ranks))

    def _expected_statistic_of_100(self, gain: float) -> float:
        """Return Williams's statistic in a cohort of 100 with Gaussian scores, whose AUCs lie `gain` apart."""
        first = float(self.first.correlation(self.first.logits).mean())
        second = float(self.second.correlation(self.second.logits).mean())
        within_classes = (self.agreement - first * second) / math.sqrt(max(1e-9, (1 - first**2) * (1 - second**2)))
        aucs = np.clip((self.first.auc + self.second.auc) / 2, 0.65, 0.9) + np.array([gain, -gain]) / 2
        shifts = math.sqrt(2) * scipy.special.ndtri(aucs) * self.first.targets.std(0).mean()
        stds = np.hypot(1, shifts)
        agreement = (shifts.prod() + np.clip(within_classes, 0, 0.95)) / stds.prod()
        higher, lower = shifts / stds
        error = _williams_error(higher, lower, agreement, size=100)
        return float((higher - lower) / error / math.sqrt(self._column_mean_variance()))


def comparison_verdict(difference: Estimate | None) -> str:
    """Return HIGHER or LOWER if a difference's interval excludes zero, and otherwise CANNOT_TELL."""
    if difference is None or difference.low <= 0 <= difference.high:
        return CANNOT_TELL
    return HIGHER if difference.value > 0 else LOWER


def _finite_logits(probabilities: FloatArray) -> FloatArray:
    """Return logits in which probabilities of 0 and 1 lie as far out as the furthest of the others."""
    logits = scipy.special.logit(probabilities)
    furthest = np.abs(logits[np.isfinite(logits)]).max(initial=1)
    return logits.clip(-furthest, furthest)


def _is_bimodal(logits: FloatArray) -> bool:
    z = (logits - logits.mean(1, keepdims=True)) / np.maximum(logits.std(1, keepdims=True), 1e-9)
    kurtosis = (z**4).mean(1)
    skew = (z**3).mean(1)
    return bool((kurtosis - skew**2).mean() < BIMODAL_BELOW)


def _agreement(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the correlation of standardised scores, in a form that rises as repeats average training's luck away."""
    return np.minimum(0.999, 1 - ((first - second) ** 2).sum(0) / 2)


def _williams_error(first: FloatArray, second: FloatArray, agreement: FloatArray, size: int) -> FloatArray:
    """Return the standard error of the difference of two correlations with one variable (Williams 1959)."""
    determinant = np.maximum(0, 1 - first**2 - second**2 - agreement**2 + 2 * first * second * agreement)
    numerator = 2 * (size - 1) / (size - 3) * determinant + ((first + second) / 2) ** 2 * (1 - agreement) ** 3
    return np.sqrt(numerator / ((size - 1) * np.maximum(1e-9, 1 + agreement))) + 1e-12
