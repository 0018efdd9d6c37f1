"""A result's figures with their intervals over cases, and the differences between two results."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from classify.intervals import Estimate, newcombe, paired_difference, wilson
from classify.resampling import Floats, Tally, drawn_cases

CALIBRATION_BINS = 5
MAX_CORRELATION = 0.9  # with few cases, two results can agree exactly by luck
# Cross-validated scores depend on each other. Unwidened, equal arms of 12 + 12 cases differ in up to 16% of cohorts.
CROSS_VALIDATION_WIDENING = 1.4


class Evidence:
    """Arguments as for `Tally`. Where each case is one item, intervals are score intervals; otherwise, percentiles."""

    def __init__(self, truth: NDArray[np.bool_], folds: NDArray[np.str_], owners: NDArray[np.intp], scores: Floats):
        self.widening = CROSS_VALIDATION_WIDENING if len(set(folds)) > 1 else 1.0
        tally = Tally(truth, folds, owners, scores)
        self.resampled = tally.figures(drawn_cases(truth))
        whole = {name: float(value[0]) for name, value in tally.figures(np.ones((1, len(truth)))).items()}
        sizes = [(int(truth[folds == fold].sum()), int((~truth[folds == fold]).sum())) for fold in np.unique(folds)]
        totals = {"sensitivity": int(truth.sum()), "specificity": int((~truth).sum()), "accuracy": len(truth)}

        def interval(name: str, value: float) -> tuple[float, float]:
            if len(owners) > len(truth) or name == "brier":
                low, high = np.nanquantile(self.resampled[name], [0.025, 0.975])
                return float(low), float(high)
            if name in totals:
                return wilson(value * totals[name], totals[name])
            return newcombe(value, sizes if name == "auc" else [(totals["sensitivity"], totals["specificity"])])

        self.estimates = {
            name: None if np.isnan(value) else Estimate(value, *interval(name, value)) for name, value in whole.items()
        }

    def minus(self, other: "Evidence", name: str) -> Estimate | None:
        """Both must be of the same cases, in the same order."""
        first, second = self.estimates[name], other.estimates[name]
        if first is None or second is None:
            return None
        draws = np.array([self.resampled[name], other.resampled[name]])
        draws = draws[:, np.isfinite(draws).all(0)]
        correlation = min(MAX_CORRELATION, np.corrcoef(draws)[0, 1]) if draws.std(1).min() > 1e-9 else 0.0
        value, ends = first.value - second.value, paired_difference(first, second, float(correlation))
        return Estimate(value, *(max(-1.0, min(1.0, value + self.widening * (end - value))) for end in ends))


def calibration(truth: NDArray[np.bool_], scores: Floats) -> list[dict[str, Any]]:
    """For each fifth of the probability scale that holds cases: their mean score, and the share that is positive."""
    bins = np.minimum((scores * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return [
        {
            "cases": int(inside.sum()),
            "predicted": float(scores[inside].mean()),
            "observed": float(truth[inside].mean()),
            "interval": wilson(int(truth[inside].sum()), int(inside.sum())),
        }
        for inside in (bins == number for number in np.unique(bins))
    ]


def association(groups: NDArray[np.str_], truth: NDArray[np.bool_], permutations: int = 9999) -> float:
    """The permutation p of the chi-squared statistic: how easily chance gives groups whose labels differ as much."""
    members = (groups[:, None] == np.unique(groups)).astype(float)
    shuffled = np.random.default_rng(0).permuted(np.tile(truth, (permutations, 1)), axis=1)
    spread = ((np.vstack([truth, shuffled]) @ members) ** 2 / members.sum(0)).sum(1)
    return float(np.mean(spread >= spread[0] - 1e-9))
