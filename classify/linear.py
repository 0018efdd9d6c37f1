"""Logistic regression of frozen features, which fits many labellings at once."""

import math

import numpy as np
import scipy  # which loads a submodule on first use; `predict` needs none

from classify.intervals import BoolArray, FloatArray

MAX_NEWTON_STEPS = 50
NEWTON_CHUNK_ELEMENTS = 2**24  # bounds the memory for many labellings


def inverse_penalty(features: int) -> float:
    """Return scikit-learn's C for so many features. It falls as they rise, or wide features would be overconfident."""
    return min(1.0, 10 / features)


def fit_logistic(
    features: FloatArray, labellings: BoolArray, min_std: FloatArray | float = 0
) -> tuple[FloatArray, FloatArray]:
    """Fit an L2-penalised logistic regression to each labelling, with standardised features and balanced classes.

    Args:
        features: Cases x width.
        labellings: Labellings x cases.
        min_std: The least by which each feature is divided, so that one which varies only by noise is not amplified.

    Returns:
        The weights, labellings x width, and the intercepts, both for the features as they were given.
    """
    mean = features.mean(0)
    std = np.maximum(features.std(0), min_std)
    std[std < 1e-9] = 1
    # The penalised weights lie in the span of the cases, so that is all that Newton's method has to search.
    left, singular_values, axes = np.linalg.svd((features - mean) / std, full_matrices=False)
    design = np.column_stack([left * singular_values, np.ones(len(features))])
    penalty = 1 / inverse_penalty(features.shape[1])
    penalties = np.append(np.full(len(singular_values), penalty), 0)  # the intercept has none
    chunks = np.array_split(labellings, math.ceil(len(labellings) * design.size / NEWTON_CHUNK_ELEMENTS))
    coefficients = np.vstack([_solve_by_newton(design, penalties, chunk) for chunk in chunks if len(chunk)])
    weights = coefficients[:, :-1] @ axes / std
    return weights, coefficients[:, -1] - weights @ mean


def _solve_by_newton(design: FloatArray, penalties: FloatArray, labellings: BoolArray) -> FloatArray:
    """Return the coefficients of a class-balanced logistic regression for each labelling."""
    prevalence = labellings.mean(1, keepdims=True)
    case_weights = 0.5 / np.where(labellings, prevalence, 1 - prevalence)
    coefficients = np.zeros((len(labellings), design.shape[1]))
    for _ in range(MAX_NEWTON_STEPS):
        probabilities = scipy.special.expit(coefficients @ design.T)
        gradient = (case_weights * (probabilities - labellings)) @ design + penalties * coefficients
        curvature = case_weights * probabilities * (1 - probabilities)
        hessian = (design.T * curvature[:, None]) @ design + np.diag(penalties + 1e-12)
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        coefficients -= step
        if np.abs(step).max() < 1e-7:
            break
    return coefficients
