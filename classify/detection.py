"""Measures of a detector: FROC, and LUNA16's score."""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import gamma, t

from classify.intervals import (
    Z_95,
    Estimate,
    FloatArray,
    bootstrap_interval,
    bootstrap_weights,
    effective_sample_size,
    interval_widening,
)

FROC_RATES = (0.125, 0.25, 0.5, 1, 2, 4, 8)  # false positives a scan


def rate_per_scan(counts: FloatArray, scans: FloatArray, cross_validated: bool = False) -> Estimate:
    """Both go by case. The gamma interval of Fay and Feuer, in which the upper end allows for one more bad case.

    False findings come in clumps, so the variance is that between cases where it exceeds Poisson's.
    """
    total, cases = counts.sum(), len(scans)
    freedom = max(1, cases - 1)
    between = (
        ((counts - scans * total / scans.sum()) ** 2).sum() * cases / freedom * (t.ppf(0.975, freedom) / Z_95) ** 2
    )
    variance, worst = max(total, between) * interval_widening(cross_validated) ** 2, max(1, counts.max())
    means, variances = np.array([max(total, 1e-9), total + worst]), np.array([variance + 1e-9, variance + worst**2])
    low, high = gamma.ppf([0.025, 0.975], means**2 / variances, scale=variances / means) / scans.sum()
    return Estimate(float(total / scans.sum()), float(low), float(high))


class Froc:
    """`scores` are those of the false findings and of the best hit on each lesion, NaN for a lesion that has none.

    `true` marks the lesions, `cases` numbers each item's case, and `scans` counts each case's scans.
    """

    def __init__(self, scores: FloatArray, true: NDArray[np.bool_], cases: NDArray[np.intp], scans: FloatArray) -> None:
        found = np.flatnonzero(~np.isnan(scores))
        order = found[np.argsort(-scores[found], kind="stable")]
        self.lesions, self.scans = np.bincount(cases[true], minlength=len(scans)), scans
        self.true, self.cases = true[order], cases[order]
        self.last_of_a_score = np.diff(scores[order], append=-np.inf) < 0

    def curve(self, weights: FloatArray | None = None) -> tuple[FloatArray, FloatArray]:
        """False positives a scan, and sensitivity, as the threshold falls."""
        weights = np.ones(len(self.scans)) if weights is None else weights
        false, true = (np.cumsum(weights[self.cases] * kind)[self.last_of_a_score] for kind in (~self.true, self.true))
        with np.errstate(invalid="ignore"):
            return np.append(0, false) / (weights @ self.scans), np.append(0, true) / (weights @ self.lesions)

    def estimates(self, cross_validated: bool = False) -> dict[str, Estimate]:
        """The sensitivity at each of `RATES`, and their mean as "score"."""
        weights = np.vstack([np.ones(len(self.scans)), bootstrap_weights(np.ones(len(self.scans), bool))])
        values = np.array([np.interp(FROC_RATES, *self.curve(row)) for row in weights])
        columns = dict(zip([*map(str, FROC_RATES), "score"], [*values.T, values.mean(1)], strict=True))
        cases = effective_sample_size(self.lesions.astype(float))
        return {name: bootstrap_interval(float(x[0]), x[1:], cases, cross_validated) for name, x in columns.items()}
