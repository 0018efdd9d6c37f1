"""95% confidence intervals that keep their coverage with a dozen cases in a class.

They are score intervals, or come from a bootstrap over cases. Throughout, `cross_validated` says that the cases also
trained each other's models, which widens an interval.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads a submodule on first use; `predict` needs none
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]

Z_95 = 1.959963984540054
# Cross-validated cases also train each other's models. Unwidened, a 95% interval of their AUC covers 85 to 89%.
CROSS_VALIDATION_WIDENING = 1.4
# The mean of many splits has lost the luck of any one, but a cohort can still make a model look worse than it is.
REPEATED_WIDENING_BELOW = 1.2
REPEATED_WIDENING_ABOVE = 1.3
BOOTSTRAP_DRAWS = 2000


class Estimate(NamedTuple):
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


def interval_widening(cross_validated: bool) -> float:
    """Return the factor by which an interval's half-width is multiplied."""
    return CROSS_VALIDATION_WIDENING if cross_validated else 1.0


def wilson_interval(successes: float, total: float, cross_validated: bool = False) -> tuple[float, float]:
    """Return Wilson's score interval for the proportion `successes / total`."""
    z = Z_95 * interval_widening(cross_validated)
    centre = (successes + z**2 / 2) / (total + z**2)
    half_width = z * math.sqrt(max(0, successes * (total - successes)) / total + z**2 / 4) / (total + z**2)
    return max(0.0, centre - half_width), min(1.0, centre + half_width)


def newcombe_interval(
    auc: float, folds: Sequence[tuple[int, int]], cross_validated: bool = False
) -> tuple[float, float]:
    """Return Newcombe's score interval for an AUC whose pairs lie within folds of (positives, negatives).

    A fold's variance is Hanley and McNeil's, with both class sizes at their mean.
    """
    pairs = sum(m * n for m, n in folds)

    def variance(true_auc: float) -> float:
        return sum((m * n) ** 2 * _auc_variance(true_auc, m, n) for m, n in folds if m * n) / pairs**2

    z = Z_95 * interval_widening(cross_validated)
    return _auc_score_interval(auc, variance, z, z)


def repeated_newcombe_interval(auc: float, positives: int, negatives: int, pairs: int) -> tuple[float, float]:
    """Return Newcombe's score interval for an AUC over many splits, which brought so many of the pairs together."""
    pairs_missed = 1 / pairs - 1 / (positives * negatives)

    def variance(true_auc: float) -> float:
        return _auc_variance(true_auc, positives, negatives) + true_auc * (1 - true_auc) * pairs_missed

    return _auc_score_interval(auc, variance, Z_95 * REPEATED_WIDENING_BELOW, Z_95 * REPEATED_WIDENING_ABOVE)


def _auc_variance(auc: float, positives: int, negatives: int) -> float:
    correlation_term = (1 - auc) / (2 - auc) + auc / (1 + auc)
    return auc * (1 - auc) * (1 + ((positives + negatives) / 2 - 1) * correlation_term) / (positives * negatives)


def _auc_score_interval(
    auc: float, variance: Callable[[float], float], z_below: float, z_above: float
) -> tuple[float, float]:
    """Return the true AUCs below and above the observed one, from which it lies so many standard errors away."""

    def excess(true_auc: float, z: float) -> float:
        return abs(auc - true_auc) - z * math.sqrt(variance(true_auc))

    epsilon = 1e-9  # at 0 and 1 the variance vanishes, which would be a false root
    low = scipy.optimize.brentq(excess, 0, min(auc, 1 - epsilon), (z_below,)) if auc > 0 else 0.0
    high = scipy.optimize.brentq(excess, max(auc, epsilon), 1, (z_above,)) if auc < 1 else 1.0
    return float(low), float(high)


def paired_difference_interval(
    value: float, variance: float, cases: int, cross_validated: bool, unseen: float
) -> Estimate:
    """Return Student's interval for a paired difference of two proportions.

    Args:
        value: The difference, from -1 to 1.
        variance: Its variance over resampled cases.
        cases: The number of cases.
        cross_validated: Whether to widen the interval.
        unseen: Few cases can agree by luck, so one more each way is taken to differ by this much, as Bonett and Price
            do for counts.
    """
    if cases < 2:
        return Estimate(value, -1.0, 1.0)
    standard_error = math.sqrt(variance * cases / (cases - 1) + 2 * (unseen / (cases + 2)) ** 2)
    critical_t = float(scipy.special.stdtrit(cases - 1, 0.975))
    half_width = interval_widening(cross_validated) * critical_t * standard_error
    return Estimate(value, max(-1.0, value - half_width), min(1.0, value + half_width))


def bootstrap_weights(targets: BoolArray) -> FloatArray:
    """Return how often each case is drawn in each resample, BOOTSTRAP_DRAWS x cases, stratified by `targets`.

    The same targets give the same resamples.
    """
    rng = np.random.default_rng(0)
    weights = np.zeros((BOOTSTRAP_DRAWS, len(targets)))
    for in_class in (targets, ~targets):
        count = int(in_class.sum())
        if count:
            weights[:, in_class] = rng.multinomial(count, np.full(count, 1 / count), BOOTSTRAP_DRAWS)
    return weights


def effective_sample_size(sizes: FloatArray) -> float:
    """Return Kish's effective sample size: how many equal cases would weigh as evenly as cases of these sizes."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def bootstrap_interval(
    value: float, draws: FloatArray, cases: float, cross_validated: bool = False, least: float = 0
) -> Estimate:
    """Return a percentile interval that keeps its width when all cases agree.

    Resampling knows only the cases that it saw, and shrinks to a point if they agree. So each end also counts one more
    case that is as far out as can be. For cases that are right or wrong, that comes to Clopper and Pearson's interval.

    Args:
        value: The metric on the cohort itself, which can be at most 1.
        draws: Its values over resampled cases. Those that are not finite are ignored.
        cases: The effective number of cases.
        cross_validated: Whether to widen the interval.
        least: The lowest value that the metric can take.
    """
    draws = draws[np.isfinite(draws)]
    extra_case_weight = np.random.default_rng(0).beta(1, cases, len(draws))
    extra_case_low = np.quantile(draws + extra_case_weight * (least - draws), 0.025)
    extra_case_high = np.quantile(draws + extra_case_weight * (1 - draws), 0.975)
    percentiles = np.quantile(draws, [0.025, 0.975])
    widened_low, widened_high = value + interval_widening(cross_validated) * (percentiles - value)
    low = min(value, extra_case_low, widened_low)
    high = max(value, extra_case_high, widened_high)
    return Estimate(value, float(max(least, low)), float(min(1, high)))


def bootstrap_ratio(parts: FloatArray, wholes: FloatArray, cross_validated: bool = False) -> Estimate:
    """Estimate the sum of each case's part over the sum of its whole, such as nodules found of nodules there."""
    weights = bootstrap_weights(np.ones(len(wholes), bool))
    value = float(parts.sum() / wholes.sum())
    draws = weights @ parts / (weights @ wholes)
    return bootstrap_interval(value, draws, effective_sample_size(wholes), cross_validated)


def bootstrap_mean(shares: ArrayLike, cross_validated: bool = False) -> Estimate:
    """Estimate the mean of one value from 0 to 1 for each case."""
    values = np.asarray(shares, float)
    return bootstrap_ratio(values, np.ones(len(values)), cross_validated)
