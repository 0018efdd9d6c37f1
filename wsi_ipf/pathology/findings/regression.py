"""Fitting linear classifiers to the features of labelled squares."""

import warnings

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Ints
from wsi_ipf.pathology.squares.classifier import SquareClassifier

L2_PENALTY = 1 / 200  # against the mean loss
MAX_ITERATIONS = 100

SHRINKAGE = 0.4  # the identity's share of the discriminant's covariance
BETWEEN_CASE_WEIGHT = 20  # a case's squares all err together, so how cases differ counts for more than how squares do

Features = NDArray[np.float32]


def fit_square_classifier(
    features: Features, targets: Ints, cases: Ints, sample_weights: Floats, num_findings: int
) -> SquareClassifier:
    """Fit a logistic regression and a discriminant, and return the classifier that gives the mean of their logits.

    The arguments are those of `fit_square_discriminant`.
    """
    regression = fit_square_regression(features, targets, sample_weights, num_findings)
    discriminant = fit_square_discriminant(features, targets, cases, sample_weights, num_findings)
    weights = (regression.weights + discriminant.weights) / 2
    return SquareClassifier(weights, (regression.intercepts + discriminant.intercepts) / 2)


def fit_square_discriminant(
    features: Features, targets: Ints, cases: Ints, sample_weights: Floats, num_findings: int
) -> SquareClassifier:
    """Fit a shrinkage linear discriminant that ignores the directions in which one finding differs between cases.

    A logistic regression on the discriminant's scores then turns them into probabilities.

    Args:
        features: The examples' features, N x width.
        targets: The index of each example's finding.
        cases: The index of each example's case.
        sample_weights: The weight of each example in the regression.
        num_findings: The number of findings. One without examples is never predicted.
    """
    std = _floored_std(features)
    residuals = features / std
    finding_means = []
    case_offsets = []
    for finding in np.unique(targets):
        in_finding = targets == finding
        finding_means.append(residuals[in_finding].mean(0))
        residuals[in_finding] -= finding_means[-1]
        for case in np.unique(cases[in_finding]):
            members = in_finding & (cases == case)
            case_offsets.append(residuals[members].mean(0) * np.sqrt(members.mean()))
    offsets = np.array(case_offsets)
    covariance = residuals.T @ residuals / len(residuals) + BETWEEN_CASE_WEIGHT * offsets.T @ offsets
    identity = np.eye(len(covariance)) * max(covariance.diagonal().mean(), 1e-6)
    shrunk = (1 - SHRINKAGE) * covariance + SHRINKAGE * identity
    contrasts = finding_means - np.mean(finding_means, 0)
    directions = (np.linalg.solve(shrunk, contrasts.T) / std[:, None]).astype(np.float32)
    regression = fit_square_regression(features @ directions, targets, sample_weights, num_findings)
    return SquareClassifier(directions @ regression.weights, regression.intercepts)


def fit_square_regression(
    features: Features, targets: Ints, sample_weights: Floats, num_findings: int
) -> SquareClassifier:
    """Fit a logistic regression to standardised features, and return it as a classifier of the raw ones.

    Args:
        features: The examples' features, N x width.
        targets: The index of each example's finding.
        sample_weights: The weight of each example in the loss.
        num_findings: The number of findings. One without examples is never predicted.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    seen = np.unique(targets)
    weights = np.zeros((features.shape[1], num_findings), np.float32)
    intercepts = np.full(num_findings, -np.inf, np.float32)
    intercepts[seen] = 0
    if len(seen) > 1:
        mean = features.mean(0)
        std = _floored_std(features)
        regression = LogisticRegression(C=1 / (L2_PENALTY * sample_weights.sum()), max_iter=MAX_ITERATIONS, tol=1e-3)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.fit((features - mean) / std, targets, sample_weights)
        fitted = seen[-len(regression.coef_) :]  # of two classes, only the second has coefficients
        weights[:, fitted] = (regression.coef_ / std).T
        intercepts[fitted] = regression.intercept_ - mean @ weights[:, fitted]
    return SquareClassifier(weights, intercepts)


def _floored_std(features: Features) -> Features:
    """Return each feature's std with a floor, as a channel that is nearly dead must not be blown up."""
    std = features.std(0)
    return std + 0.05 * std.mean() + 1e-6
