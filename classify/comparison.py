"""Whether one model separates the classes better than another, from their scores of the same cases.

Ranks within folds waste most of what two dozen cases say, so the test works on the scores themselves. Its limits come
from simulations with refitted models, which `python tests/simulated_scores.py` repeats.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy  # which loads a submodule on first use; `predict` needs none
from numpy.typing import NDArray

from classify.intervals import BoolArray, Estimate, FloatArray

HIGHER, LOWER, CANNOT_TELL = "higher", "lower", "cannot tell"
BUNCHED = 1.7  # kurtosis less squared skew: 3 for a bell curve, and 1 for scores that take two values
BUNCHED_FLOOR = 0.45  # with it, cases that all agree leave room for three unseen ones that do not
RANKS_WASTE = 9  # cases, roughly
JUST_PAST_ZERO = 0.01
GAINS = (0.1, 0.05, 0.03, 0.02, 0.01)  # in AUC, that a larger cohort might be asked to show
FOUR_TIMES_IN_FIVE = 1.4  # how far the statistic must pass its limit on average, to pass it that often


class RequiredSampleSize(NamedTuple):
    """So many cases would show such a gain four times in five."""

    cases: int
    gain: float


class ModelScores:
    """One model's probabilities, as repeats x cases x columns. `truth` is cases x columns.

    Two classes take one column. With more, each column is one class against the rest, and the figures are their means.
    Some fold must hold both sides of every column.
    """

    def __init__(self, truth: BoolArray, folds: NDArray[np.str_], probabilities: FloatArray) -> None:
        self.truth, self.probabilities, self.fold_count = truth, probabilities, len(set(folds))
        self._fold_of = np.unique(folds, return_inverse=True)[1]
        self._members = np.eye(self.fold_count)[self._fold_of].T
        mixed = (self._fold_means(truth) % 1).sum(1) > 0  # a fold of one class says nothing
        self._counted = mixed[self._fold_of]
        self.size = int(self._counted.sum() - mixed.sum()) + 1  # each further fold costs a case
        logits = scipy.special.logit(probabilities)
        furthest = np.abs(logits[np.isfinite(logits)]).max(initial=1)
        logits = logits.clip(-furthest, furthest)
        self.labels, self.logits = self._standardised(truth[None].astype(float)), self._standardised(logits)
        self.ranks = self._standardised(
            scipy.special.ndtri(scipy.stats.rankdata(probabilities, axis=1) / (len(truth) + 1))
        )
        standard = (logits - logits.mean(1, keepdims=True)) / np.maximum(logits.std(1, keepdims=True), 1e-9)
        self.bunched = bool(((standard**4).mean(1) - (standard**3).mean(1) ** 2).mean() < BUNCHED)
        areas, influences = zip(*map(self._area, range(truth.shape[1])), strict=True)
        self.auc, self.influences = float(np.mean(areas)), np.transpose(influences)

    def correlation(self, scores: FloatArray) -> FloatArray:
        """With the labels, in each column."""
        return (self.labels * scores).sum(0)

    def _fold_means(self, values: FloatArray | BoolArray) -> FloatArray:
        return self._members @ values / self._members.sum(1, keepdims=True)

    def _standardised(self, values: FloatArray) -> FloatArray:
        """Centred within folds, scaled to length 1 and averaged over repeats, so that products sum to correlations."""
        centred = (values - self._fold_means(values)[:, self._fold_of]) * self._counted[:, None]
        lengths = np.linalg.norm(centred, axis=1, keepdims=True)
        return (centred / np.where(lengths > 1e-9, lengths, np.inf)).mean(0)

    def _area(self, column: int) -> tuple[float, FloatArray]:
        """The AUC within folds, and how far each case pulls it up (DeLong's components)."""
        scores, positive = self.probabilities[..., column], self.truth[:, column]
        wins = (1 + np.sign(scores[:, positive, None] - scores[:, None, ~positive]).mean(0)) / 2
        pairs = self._fold_of[positive, None] == self._fold_of[~positive]
        area, influences = float(wins[pairs].mean()), np.zeros(len(positive))
        beyond = (wins - area) * pairs / pairs.sum()
        influences[positive], influences[~positive] = beyond.sum(1), beyond.sum(0)
        return area, influences


class PairedComparison:
    """Both scorings are of the same cases in the same order. Their folds may differ."""

    def __init__(self, first: ModelScores, second: ModelScores) -> None:
        self.first, self.second = first, second
        self.cross_validated = max(first.fold_count, second.fold_count) > 1
        self.cases, self.size = len(first.truth), min(first.size, second.size)
        self.agreement = float(_agreement(first.logits, second.logits).mean())

    def auc_difference(self) -> Estimate:
        """First minus second. Where the test tells them apart, the interval stops short of zero."""
        value, reach = round(self.first.auc - self.second.auc, 12), self._reach()
        low, high = max(-1.0, value - reach), min(1.0, value + reach)
        strength, nearest = self.strength(), min(JUST_PAST_ZERO, abs(value) / 2)
        if strength > 1 and value > 0:
            low = max(low, nearest)
        if strength < -1 and value < 0:
            high = min(high, -nearest)
        return Estimate(value, low, high)

    def strength(self) -> float:
        """The test's statistic over its limit: beyond 1 the first is higher, and beyond -1 lower.

        It is the weakest of three. Williams's test on the logits does the work. The same test on ranks must nearly
        agree, or the shape of the scores could pass for skill. Where scores bunch at two values, both are too bold,
        and a test like McNemar's must agree too.
        """
        first, second = self.first, self.second
        if self.size <= 3 or max(first.auc, second.auc) <= 0.5:  # of two useless models, neither is better
            return 0.0
        limit = self._limit(self.cases, self.size)
        found = [
            self._williams(first.logits, second.logits) / limit,
            self._williams(first.ranks, second.ranks) / (limit * max(0.6, 1 - RANKS_WASTE / self.cases)),
        ]
        if first.bunched or second.bunched:
            found.append(self._mcnemar() / (0.78 * limit if self.cross_validated else limit))
        return min(found, key=abs) if min(found) > 0 or max(found) < 0 else 0.0

    def cases_needed(self) -> RequiredSampleSize:
        """For the largest of `GAINS` that this cohort is much too small for, with models that agree as these do."""
        for gain in GAINS:
            cases = 100 * (FOUR_TIMES_IN_FIVE * self._limit(100, 100) / self._expected_of_100(gain)) ** 2
            if cases > 1.5 * self.cases:
                break
        return RequiredSampleSize(int(float(f"{max(cases, 1.5 * self.cases):.2g}")), gain)

    def _limit(self, cases: int, size: int) -> float:
        """Cross-validated cases also train each other's models, which about doubles the statistic's variance."""
        usual = float(scipy.special.stdtrit(size - 3, 0.975))
        if not self.cross_validated:
            return 1.05 * usual
        return max(1.25 * usual, 3.2 - 0.3 * self.agreement - 5.8 / max(cases, 24))

    def _williams(self, first: FloatArray, second: FloatArray) -> float:
        correlations = self.first.correlation(first), self.second.correlation(second)
        error = _williams_error(*correlations, _agreement(first, second), self.size).mean()
        return float((correlations[0] - correlations[1]).mean() / error / math.sqrt(self._overlap()))

    def _mcnemar(self) -> float:
        """For calls that are right or wrong, it is McNemar's statistic."""
        first, second = self.first, self.second
        gained = (first.correlation(first.logits) - second.correlation(second.logits)).mean()
        error = np.linalg.norm(first.logits - second.logits, axis=0).mean() * math.sqrt(
            self._overlap() / (self.size - 1)
        )
        return float(gained / max(error, 1e-9))

    def _overlap(self) -> float:
        """The variance of a mean over the columns, as a share of one column's."""
        labels, differences = self.first.labels, self.first.logits - self.second.logits
        differences /= np.maximum(np.linalg.norm(differences, axis=0), 1e-12)
        return max(1 / labels.shape[1], float((differences.T @ differences * (labels.T @ labels)).mean()))

    def _reach(self) -> float:
        """Of the interval from ranks alone: DeLong's, with a floor for pairs that might have gone the other way."""
        positives, unseen = self.first.truth.sum(0), 1.01 - self.agreement
        if self.first.bunched and self.second.bunched and not self._rank_alike():
            unseen = max(unseen, BUNCHED_FLOOR)  # such scores agree closely until one of them is wholly wrong
        floor = unseen / np.minimum(positives, self.cases - positives) ** 2
        error = np.sqrt(((self.first.influences - self.second.influences) ** 2).sum(0) + floor).mean()
        return float((1.45 if self.cross_validated else 1.1) * scipy.special.stdtrit(self.size - 1, 0.975) * error)

    def _rank_alike(self) -> bool:
        """As one model does with itself, however its scores are scaled."""
        return bool(np.allclose(self.first.ranks, self.second.ranks))

    def _expected_of_100(self, gain: float) -> float:
        """Williams's statistic in a cohort of 100 with Gaussian scores, whose AUCs lie this far apart."""
        first, second = (float(model.correlation(model.logits).mean()) for model in (self.first, self.second))
        within_classes = (self.agreement - first * second) / math.sqrt(max(1e-9, (1 - first**2) * (1 - second**2)))
        areas = np.clip((self.first.auc + self.second.auc) / 2, 0.65, 0.9) + np.array([gain, -gain]) / 2
        shifts = math.sqrt(2) * scipy.special.ndtri(areas) * self.first.truth.std(0).mean()
        agreement = (shifts.prod() + np.clip(within_classes, 0, 0.95)) / np.hypot(1, shifts).prod()
        higher, lower = shifts / np.hypot(1, shifts)
        return float((higher - lower) / _williams_error(higher, lower, agreement, 100) / math.sqrt(self._overlap()))


def comparison_verdict(difference: Estimate | None) -> str:
    if difference is None or difference.low <= 0 <= difference.high:
        return CANNOT_TELL
    return HIGHER if difference.value > 0 else LOWER


def _agreement(first: FloatArray, second: FloatArray) -> FloatArray:
    """The correlation of standardised scores. Written so, it rises as repeats average the luck of training away."""
    return np.minimum(0.999, 1 - ((first - second) ** 2).sum(0) / 2)


def _williams_error(first: FloatArray, second: FloatArray, agreement: FloatArray, size: int) -> FloatArray:
    """The standard error of the difference of two correlations with one variable (Williams 1959)."""
    determinant = np.maximum(0, 1 - first**2 - second**2 - agreement**2 + 2 * first * second * agreement)
    spread = 2 * (size - 1) / (size - 3) * determinant + ((first + second) / 2) ** 2 * (1 - agreement) ** 3
    return np.sqrt(spread / ((size - 1) * np.maximum(1e-9, 1 + agreement))) + 1e-12
