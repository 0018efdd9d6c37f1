"""95% confidence intervals for small cohorts: score intervals, and a bootstrap over cases."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads a submodule on first use; `predict` needs none
from numpy.typing import ArrayLike, NDArray

Z_95 = 1.959963984540054
# Cross-validated cases also train each other's models. Unwidened, a 95% interval of their AUC covers 85 to 89%.
CROSS_VALIDATION_WIDENING = 1.4

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]
BOOTSTRAP_DRAWS = 2000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def interval_widening(cross_validated: bool) -> float:
    return CROSS_VALIDATION_WIDENING if cross_validated else 1.0


def wilson_interval(right: float, total: int, cross_validated: bool = False) -> tuple[float, float]:
    """Wilson's score interval for a proportion."""
    z = Z_95 * interval_widening(cross_validated)
    centre = (right + z**2 / 2) / (total + z**2)
    reach = z * math.sqrt(max(0, right * (total - right)) / total + z**2 / 4) / (total + z**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def newcombe_interval(
    auc: float, folds: Sequence[tuple[int, int]], cross_validated: bool = False
) -> tuple[float, float]:
    """Newcombe's score interval for an AUC whose pairs lie within folds of (positives, negatives).

    A fold's variance is Hanley and McNeil's, with both class sizes at their mean.
    """
    pairs, z = sum(m * n for m, n in folds), Z_95 * interval_widening(cross_validated)

    def excess(true: float) -> float:
        shared = (1 - true) / (2 - true) + true / (1 + true)
        spread = sum(m * n * (1 + ((m + n) / 2 - 1) * shared) for m, n in folds)
        return abs(auc - true) - z * math.sqrt(true * (1 - true) * spread) / pairs

    edge = 1e-9  # at 0 and 1 the variance vanishes, which would be a false root
    low = scipy.optimize.brentq(excess, 0, min(auc, 1 - edge)) if auc > 0 else 0.0
    high = scipy.optimize.brentq(excess, max(auc, edge), 1) if auc < 1 else 1.0
    return float(low), float(high)


def paired_difference_interval(
    value: float, variance: float, cases: int, cross_validated: bool, unseen: float
) -> Estimate:
    """Student's interval for a difference of two shares, given its variance over resampled cases.

    Few cases can agree by luck, so one more each way is taken to differ by `unseen`, as Bonett and Price do for counts.
    """
    if cases < 2:
        return Estimate(value, -1.0, 1.0)
    error = math.sqrt(variance * cases / (cases - 1) + 2 * (unseen / (cases + 2)) ** 2)
    reach = interval_widening(cross_validated) * float(scipy.special.stdtrit(cases - 1, 0.975)) * error
    return Estimate(value, max(-1.0, value - reach), min(1.0, value + reach))


def bootstrap_weights(truth: NDArray[np.bool_]) -> FloatArray:
    """How often each case is drawn, in each resampling within the classes. The same cases give the same draws."""
    random, weights = np.random.default_rng(0), np.zeros((BOOTSTRAP_DRAWS, len(truth)))
    for members in (truth, ~truth):
        if count := int(members.sum()):
            weights[:, members] = random.multinomial(count, np.full(count, 1 / count), BOOTSTRAP_DRAWS)
    return weights


def effective_sample_size(sizes: FloatArray) -> float:
    """How many equal cases would weigh as evenly as cases of these sizes (Kish's count)."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def bootstrap_interval(
    value: float, draws: FloatArray, cases: float, cross_validated: bool = False, least: float = 0
) -> Estimate:
    """For a figure between `least` and 1, from its values over resampled cases.

    Resampling knows only the cases that it saw, and shrinks to a point if they agree. So each end also counts one more
    case that is as far out as can be. For cases that are right or wrong, that comes to Clopper and Pearson's interval.
    """
    draws = draws[np.isfinite(draws)]
    unseen = np.random.default_rng(0).beta(1, cases, len(draws))  # that case's share of the weight
    low, high = np.quantile(draws + unseen * (least - draws), 0.025), np.quantile(draws + unseen * (1 - draws), 0.975)
    widened = value + interval_widening(cross_validated) * (np.quantile(draws, [0.025, 0.975]) - value)
    return Estimate(value, float(max(least, min(value, low, widened[0]))), float(min(1, max(value, high, widened[1]))))


def bootstrap_ratio(parts: FloatArray, wholes: FloatArray, cross_validated: bool = False) -> Estimate:
    """The sum of each case's part over the sum of its whole, such as nodules found of nodules there."""
    weights = bootstrap_weights(np.ones(len(wholes), bool))
    value, draws = float(parts.sum() / wholes.sum()), weights @ parts / (weights @ wholes)
    return bootstrap_interval(value, draws, effective_sample_size(wholes), cross_validated)


def bootstrap_mean(shares: ArrayLike, cross_validated: bool = False) -> Estimate:
    each = np.asarray(shares, float)
    return bootstrap_ratio(each, np.ones(len(each)), cross_validated)
