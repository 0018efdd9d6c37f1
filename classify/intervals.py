"""95% intervals that keep their coverage with a dozen cases in a class."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy.optimize import brentq

Z = 1.959963984540054


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def wilson(right: float, total: int) -> tuple[float, float]:
    """Wilson's score interval for a proportion."""
    centre = (right + Z**2 / 2) / (total + Z**2)
    reach = Z * math.sqrt(max(0, right * (total - right)) / total + Z**2 / 4) / (total + Z**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def newcombe(auc: float, folds: Sequence[tuple[int, int]]) -> tuple[float, float]:
    """Newcombe's score interval for an AUC whose pairs lie within folds of (positives, negatives).

    A fold's variance is Hanley and McNeil's, with both class sizes at their mean.
    """
    pairs = sum(m * n for m, n in folds)

    def excess(true: float) -> float:
        shared = (1 - true) / (2 - true) + true / (1 + true)
        spread = sum(m * n * (1 + ((m + n) / 2 - 1) * shared) for m, n in folds)
        return abs(auc - true) - Z * math.sqrt(true * (1 - true) * spread) / pairs

    edge = 1e-9  # at 0 and 1 the variance vanishes, which would be a false root
    low = brentq(excess, 0, min(auc, 1 - edge)) if auc > 0 else 0.0
    high = brentq(excess, max(auc, edge), 1) if auc < 1 else 1.0
    return float(low), float(high)


def paired_difference(first: Estimate, second: Estimate, correlation: float) -> tuple[float, float]:
    """An interval for first - second from their own intervals, by Newcombe's square-and-add method for paired data."""

    def reach(one: float, other: float) -> float:
        return math.sqrt(max(0.0, one**2 + other**2 - 2 * correlation * one * other))

    difference = first.value - second.value
    return (
        difference - reach(first.value - first.low, second.high - second.value),
        difference + reach(first.high - first.value, second.value - second.low),
    )
