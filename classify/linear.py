"""Linear classifiers of frozen features: Fisher's discriminant, logistic regression and a permutation test.

The discriminant has a closed form, and suits cohorts of a few dozen cases. The regressions fit many labellings at once,
which makes a permutation test that refits them quick.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads a submodule on first use; `predict` needs none
import torch
from numpy.typing import NDArray
from torch import Tensor

from classify.intervals import BoolArray, FloatArray

SHRINKAGE = 0.6  # the identity's share of the covariance
STD_FLOOR = 0.05  # of the features' mean std, so that a feature that hardly varies is not amplified
CLASS_SEPARATION = 5.0  # in logits, of a class's mean training patch from that of the nearest other class
BALANCING_ITERATIONS = 100

MAX_NEWTON_STEPS = 50
NEWTON_CHUNK_ELEMENTS = 2**24  # bounds the memory for many labellings
PERMUTATIONS = 999


def fit_discriminant(bags: Sequence[Tensor], classes: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a shrinkage linear discriminant to patches, in which cases weigh alike, as do classes.

    It is Fisher's discriminant, with the covariance of patches about their own case's mean: thousands of patches tell
    which directions vary by chance, and so the few cases need only place the classes.

    Args:
        bags: Each case's features, patches x width.
        classes: Each case's class index.

    Returns:
        The weights, classes x width, and the biases of the classes' logits, in float64.
    """
    case_means = torch.stack([bag.double().mean(0) for bag in bags])
    class_means = torch.stack([case_means[classes == index].mean(0) for index in range(int(classes.max()) + 1)])
    covariance, std = _shrunk_covariance(bags, case_means)
    centre = class_means.mean(0)
    offsets = (class_means - centre) / std
    weights = torch.linalg.solve(covariance, offsets.T).T

    # The distances are squared Mahalanobis distances.
    products = weights @ offsets.T
    to_centre = products.diagonal()
    to_nearest_class = (to_centre[:, None] + to_centre - 2 * products).fill_diagonal_(torch.inf).amin(1)
    # Fisher's own scale takes the patches for independent, and would be sure of every case.
    scale = CLASS_SEPARATION / to_nearest_class.mean().clamp(min=1e-12)
    weights = scale * weights / std
    biases = -weights @ centre - scale * to_centre / 2
    logits = [bag.double() @ weights.T for bag in bags]
    return weights, _balance_biases(biases, logits, classes)


def _shrunk_covariance(bags: Sequence[Tensor], case_means: Tensor) -> tuple[Tensor, Tensor]:
    """Return the shrunk within-case covariance of the standardised features, and the stds that standardise them."""
    width = case_means.shape[1]
    within = torch.zeros(width, width, dtype=torch.float64)
    for bag, mean in zip(bags, case_means, strict=True):
        within += (bag - mean).T @ (bag - mean) / (len(bag) * len(bags))
    std = (within.diagonal() + case_means.var(0, correction=0)).sqrt()
    std += STD_FLOOR * std.mean() + 1e-12
    within /= std * std[:, None]
    # Where each case has one patch, the identity is all that there is.
    identity = torch.eye(width, dtype=torch.float64) * within.diagonal().mean().clamp(min=1e-6)
    return torch.lerp(within, identity, SHRINKAGE), std


def _balance_biases(biases: Tensor, logits: Sequence[Tensor], classes: Tensor) -> Tensor:
    """Return the biases under which all classes get the same mean probability, by iterative scaling.

    A patchy disease has a few extreme patches among many plain ones. Fisher's own biases would call its cases healthy.
    """
    bag_sizes = torch.tensor([len(case_logits) for case_logits in logits])
    cases_in_class = classes.bincount()[classes]
    patch_weights = (1 / (bag_sizes * cases_in_class).double()).repeat_interleave(bag_sizes)
    patch_logits = torch.cat(list(logits))
    for _ in range(BALANCING_ITERATIONS):
        probabilities = (patch_logits + biases).softmax(1)
        biases = biases - (patch_weights @ probabilities).log()
    return biases


def inverse_penalty(features: int) -> float:
    """Return scikit-learn's C for so many features. It falls as they rise, or wide features would be overconfident."""
    return min(1.0, 10 / features)


def fit_logistic(features: FloatArray, labellings: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Fit an L2-penalised logistic regression to each labelling, with standardised features and balanced classes.

    Args:
        features: Cases x width.
        labellings: Labellings x cases.

    Returns:
        The weights, labellings x width, and the intercepts, both for the features as they were given.
    """
    mean = features.mean(0)
    std = features.std(0)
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


class PermutationResult(NamedTuple):
    """The true labels' cross-validated AUC, and its p among so many permutations."""

    auc: float
    p: float
    permutations: int


def permutation_test(
    features: FloatArray,
    targets: NDArray[np.generic],
    folds: NDArray[np.str_],
    seed: int,
    permutations: int = PERMUTATIONS,
) -> PermutationResult | None:
    """Test how often labels shuffled within folds, and cross-validated afresh, reach the true labels' AUC.

    The model is a ridge regression. With several classes, the AUC is the mean of each against the rest.

    Args:
        features: Cases x width.
        targets: Each case's class.
        folds: Each case's fold.
        seed: The seed of the shuffles.
        permutations: The number of shuffles.

    Returns:
        The result, or None if no fold holds two classes.
    """
    rng = np.random.default_rng(seed)
    labellings = np.tile(targets, (permutations + 1, 1))  # the first row stays true
    test_masks = [folds == fold for fold in np.unique(folds)]
    for test in test_masks:
        labellings[1:, test] = rng.permuted(labellings[1:, test], axis=1)
    test_masks = [test for test in test_masks if len(np.unique(targets[test])) > 1]
    hat_matrices = [_ridge_hat_matrix(features[~test], features[test]) for test in test_masks]
    class_aucs = [_cross_validate_aucs(labellings == label, test_masks, hat_matrices) for label in np.unique(targets)]
    defined_aucs = [aucs for aucs in class_aucs if aucs is not None]
    if not defined_aucs:
        return None
    mean_aucs = np.mean(defined_aucs, 0)
    p = np.mean(mean_aucs >= mean_aucs[0] - 1e-12)
    return PermutationResult(float(mean_aucs[0]), float(p), permutations)


def _cross_validate_aucs(
    labellings: BoolArray, test_masks: list[BoolArray], hat_matrices: list[FloatArray]
) -> FloatArray | None:
    """Return each labelling's AUC within folds, or None if no fold has a positive and a negative case."""
    wins = np.zeros(len(labellings))
    pairs = 0
    for test, hat_matrix in zip(test_masks, hat_matrices, strict=True):
        positives = int(labellings[0, test].sum())
        ranks = scipy.stats.rankdata(labellings[:, ~test] @ hat_matrix, axis=1)
        wins += (ranks * labellings[:, test]).sum(1) - positives * (positives + 1) / 2
        pairs += positives * (int(test.sum()) - positives)
    return wins / pairs if pairs else None


def _ridge_hat_matrix(train: FloatArray, test: FloatArray) -> FloatArray:
    """Return the matrix that maps any labelling of the training cases to a ridge regression's test scores.

    The penalty makes that regression the first of Newton's steps towards the logistic one.
    """
    mean = train.mean(0)
    std = train.std(0)
    std[std < 1e-9] = np.inf
    train = (train - mean) / std
    test = (test - mean) / std
    cases, width = train.shape
    penalty = 4 / inverse_penalty(width)
    if width < cases:
        return train @ np.linalg.solve(train.T @ train + penalty * np.eye(width), test.T)
    return np.linalg.solve(train @ train.T + penalty * np.eye(cases), train @ test.T)
