"""Metrics of a detector: the FROC curve, LUNA16's score, and false positives per scan."""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import gamma, t

from classify.intervals import (
    Z_95,
    BoolArray,
    Estimate,
    FloatArray,
    bootstrap_interval,
    bootstrap_weights,
    effective_sample_size,
    interval_widening,
)

FROC_RATES = (0.125, 0.25, 0.5, 1, 2, 4, 8)  # false positives per scan


class Froc:
    """A free-response ROC analysis, whose items are the false positives and the lesions.

    Args:
        scores: The score of each false positive, and of the best hit on each lesion. A lesion with no hit has NaN.
        is_lesion: Which items are lesions.
        cases: Each item's case index.
        scans: The number of scans of each case.
    """

    def __init__(self, scores: FloatArray, is_lesion: BoolArray, cases: NDArray[np.intp], scans: FloatArray) -> None:
        self.lesions = np.bincount(cases[is_lesion], minlength=len(scans))
        self.scans = scans
        detected = np.flatnonzero(~np.isnan(scores))
        by_falling_score = detected[np.argsort(-scores[detected], kind="stable")]
        self._is_lesion = is_lesion[by_falling_score]
        self._cases = cases[by_falling_score]
        self._is_last_of_tie = np.diff(scores[by_falling_score], append=-np.inf) < 0

    def curve(self, weights: FloatArray | None = None) -> tuple[FloatArray, FloatArray]:
        """Return false positives per scan, and sensitivity, as the threshold falls.

        `weights` says how often each case counts, and by default each counts once.
        """
        if weights is None:
            weights = np.ones(len(self.scans))
        item_weights = weights[self._cases]
        false_positives = np.cumsum(item_weights * ~self._is_lesion)[self._is_last_of_tie]
        true_positives = np.cumsum(item_weights * self._is_lesion)[self._is_last_of_tie]
        with np.errstate(invalid="ignore"):
            rate = np.append(0, false_positives) / (weights @ self.scans)
            sensitivity = np.append(0, true_positives) / (weights @ self.lesions)
        return rate, sensitivity

    def estimates(self, cross_validated: bool = False) -> dict[str, Estimate]:
        """Return the sensitivity at each of `FROC_RATES`, and their mean as "score", with bootstrap intervals."""
        resamples = bootstrap_weights(np.ones(len(self.scans), bool))
        weights = np.vstack([np.ones(len(self.scans)), resamples])  # the first row is the cohort itself
        sensitivities = np.array([np.interp(FROC_RATES, *self.curve(row)) for row in weights])
        columns = dict(zip(map(str, FROC_RATES), sensitivities.T, strict=True))
        columns["score"] = sensitivities.mean(1)
        cases = effective_sample_size(self.lesions.astype(float))
        return {
            name: bootstrap_interval(float(values[0]), values[1:], cases, cross_validated)
            for name, values in columns.items()
        }


def rate_per_scan(counts: FloatArray, scans: FloatArray, cross_validated: bool = False) -> Estimate:
    """Return a rate per scan with Fay and Feuer's gamma interval, whose upper end allows for one more bad case.

    False positives come in clumps, so the variance is that between cases where it exceeds Poisson's.

    Args:
        counts: The number of events, such as false positives, in each case.
        scans: The number of scans of each case.
        cross_validated: Whether the cases also trained each other's models, which widens the interval.
    """
    total = counts.sum()
    cases = len(scans)
    degrees_of_freedom = max(1, cases - 1)
    residuals = counts - scans * total / scans.sum()
    student_correction = (t.ppf(0.975, degrees_of_freedom) / Z_95) ** 2
    between_cases = (residuals**2).sum() * cases / degrees_of_freedom * student_correction
    variance = max(total, between_cases) * interval_widening(cross_validated) ** 2
    worst_case = max(1, counts.max())
    # The moments of two gamma distributions, for the lower and the upper end.
    means = np.array([max(total, 1e-9), total + worst_case])
    variances = np.array([variance + 1e-9, variance + worst_case**2])
    low, high = gamma.ppf([0.025, 0.975], means**2 / variances, scale=variances / means) / scans.sum()
    return Estimate(float(total / scans.sum()), float(low), float(high))
