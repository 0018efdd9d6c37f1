"""What probabilities are worth in a clinic: calibration, predictive values and a zone of indeterminate calls."""

from typing import Any

import numpy as np
import scipy  # which loads a submodule on first use; `predict` needs none

from classify.intervals import (
    BOOTSTRAP_DRAWS,
    Z_95,
    BoolArray,
    Estimate,
    FloatArray,
    interval_widening,
    wilson_interval,
)
from classify.metrics import THRESHOLD, ConfusionMatrix, finite_logits

CALIBRATION_BINS = 5
INDETERMINATE_MARGIN = 0.2  # of two classes, that is a probability between 0.4 and 0.6


def calibration_bins(targets: BoolArray, scores: FloatArray, cross_validated: bool = False) -> list[dict[str, Any]]:
    """Return the points of a calibration curve, one for each fifth of the probability scale that holds cases.

    Each has the number of cases, their mean score, and the fraction that is positive with its interval.
    """
    bins = np.minimum((scores * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    points = []
    for index in np.unique(bins):
        in_bin = bins == index
        cases = int(in_bin.sum())
        points.append(
            {
                "cases": cases,
                "predicted": float(scores[in_bin].mean()),
                "observed": float(targets[in_bin].mean()),
                "interval": wilson_interval(int(targets[in_bin].sum()), cases, cross_validated),
            }
        )
    return points


def calibration_slope(targets: BoolArray, scores: FloatArray, cross_validated: bool = False) -> Estimate | None:
    """Return the slope of a logistic regression of the truth on the logits. Below 1, the probabilities are too sure.

    Args:
        targets: Whether each case is positive.
        scores: The probabilities, repeats x cases. A case counts once, however many repeats there are.
        cross_validated: Whether to widen Wald's interval.

    Returns:
        None if the classes' scores do not overlap, which leaves the slope without a bound.
    """
    logits = finite_logits(scores)
    positives = logits[:, targets]
    negatives = logits[:, ~targets]
    if not (positives.size and negatives.size):
        return None
    if positives.min() >= negatives.max() - 1e-9 or negatives.min() >= positives.max() - 1e-9:
        return None
    std = logits.std()
    standardised = (logits - logits.mean()) / std
    design = np.stack([standardised, np.ones_like(logits)], -1)
    return Estimate(*(value / float(std) for value in _first_coefficient(design, 0, targets, cross_validated)))


def calibration_intercept(targets: BoolArray, scores: FloatArray, cross_validated: bool = False) -> Estimate | None:
    """Return the shift of the logits that fits the truth best. Below 0, the probabilities are too high on the whole.

    The arguments are those of `calibration_slope`. With one class only, the result is None.
    """
    if targets.all() or not targets.any():
        return None
    return _first_coefficient(np.ones((*scores.shape, 1)), finite_logits(scores), targets, cross_validated)


def _first_coefficient(
    design: FloatArray, offset: FloatArray | float, targets: BoolArray, cross_validated: bool
) -> Estimate:
    """Fit a logistic regression to a design of repeats x cases x terms, and return its first coefficient."""
    repeats, _, terms = design.shape

    def loss_and_gradient(coefficients: FloatArray) -> tuple[float, FloatArray]:
        logits = design @ coefficients + offset
        loss = (np.logaddexp(0, logits) - targets * logits).sum()
        return loss, np.einsum("rc,rct->t", scipy.special.expit(logits) - targets, design)

    coefficients = scipy.optimize.minimize(loss_and_gradient, np.zeros(terms), jac=True).x
    fitted = scipy.special.expit(design @ coefficients + offset)
    information = np.einsum("rc,rcs,rct->st", fitted * (1 - fitted), design, design) / repeats
    error = np.sqrt(np.linalg.inv(information + 1e-12 * np.eye(terms))[0, 0])
    half_width = float(Z_95 * interval_widening(cross_validated) * error)
    value = float(coefficients[0])
    return Estimate(value, value - half_width, value + half_width)


def predictive_values(
    confusion: ConfusionMatrix, prevalence: float, cross_validated: bool = False
) -> dict[str, Estimate | None]:
    """Return `ppv` and `npv` by Bayes's rule, among patients of whom the share `prevalence` is positive.

    The intervals draw sensitivity and specificity from Jeffreys's posteriors. A value is None if its call was never
    made, or if one class has no case.
    """
    rng = np.random.default_rng(0)
    shrinkage = interval_widening(cross_validated) ** -2

    def observed_and_drawn(right: float, wrong: float) -> FloatArray:
        draws = rng.beta(shrinkage * right + 0.5, shrinkage * wrong + 0.5, BOOTSTRAP_DRAWS)
        return np.append(right / (right + wrong) if right + wrong else np.nan, draws)

    def share_right(right: FloatArray, wrong: FloatArray) -> Estimate | None:
        if not right[0] + wrong[0] > 0:
            return None
        shares = right / (right + wrong)
        value = float(shares[0])
        low, high = np.quantile(shares[1:], [0.025, 0.975]).tolist()
        return Estimate(value, min(low, value), max(high, value))

    sensitivity = observed_and_drawn(confusion.true_positive, confusion.false_negative)
    specificity = observed_and_drawn(confusion.true_negative, confusion.false_positive)
    return {
        "ppv": share_right(prevalence * sensitivity, (1 - prevalence) * (1 - specificity)),
        "npv": share_right((1 - prevalence) * specificity, prevalence * (1 - sensitivity)),
    }


def indeterminate_mask(scores: FloatArray, margin: float = INDETERMINATE_MARGIN) -> BoolArray:
    """Mark where the likeliest class leads the next by less than `margin`. A lone last column is one of two classes."""
    if scores.shape[-1] == 1:
        lead = 2 * np.abs(scores[..., 0] - THRESHOLD)
    else:
        ordered = np.sort(scores, -1)
        lead = ordered[..., -1] - ordered[..., -2]
    return lead < margin - 1e-9
