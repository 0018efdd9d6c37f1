"""Linear classifiers of fixed features: Fisher's discriminant, logistic regression and a permutation test."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads a submodule on first use; `predict` needs none
import torch
from numpy.typing import NDArray
from torch import Tensor

SHRINKAGE = 0.6  # the identity's share of the covariance
LEAST_DEVIATION = 0.05  # of the features' mean deviation, so that a feature that hardly varies is not amplified
CLASS_SEPARATION = 5.0  # in logits, of a class's mean training patch from that of the nearest other class
BALANCING_ROUNDS = 100

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]

PERMUTATIONS = 999
BLOCK_NUMBERS = 2**24


def fit_discriminant(bags: Sequence[Tensor], classes: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and biases of each class's logit, from each case's patches x width. Cases weigh alike, as do classes.

    It is Fisher's discriminant, with the covariance of patches about their own case's mean: thousands of patches tell
    which directions vary by chance, and so the few cases need only place the classes.
    """
    means = torch.stack([bag.double().mean(0) for bag in bags])
    class_means = torch.stack([means[classes == number].mean(0) for number in range(int(classes.max()) + 1)])
    within = torch.zeros(means.shape[1], means.shape[1], dtype=torch.float64)
    for bag, mean in zip(bags, means, strict=True):
        within += (bag - mean).T @ (bag - mean) / (len(bag) * len(bags))
    deviation = (within.diagonal() + means.var(0, correction=0)).sqrt()
    deviation += LEAST_DEVIATION * deviation.mean() + 1e-12
    within /= deviation * deviation[:, None]
    # Where each case has one patch, the identity is all that there is.
    identity = torch.eye(len(within), dtype=torch.float64) * within.diagonal().mean().clamp(min=1e-6)
    centre = class_means.mean(0)
    offsets = (class_means - centre) / deviation
    weights = torch.linalg.solve(torch.lerp(within, identity, SHRINKAGE), offsets.T).T
    products = weights @ offsets.T
    distances = products.diagonal()  # squared, from the centre
    to_nearest_class = (distances[:, None] + distances - 2 * products).fill_diagonal_(torch.inf).amin(1)
    # Fisher's own scale takes the patches for independent, and would be sure of every case.
    scale = CLASS_SEPARATION / to_nearest_class.mean().clamp(min=1e-12)
    weights = scale * weights / deviation
    return weights, _balanced(
        -weights @ centre - scale * distances / 2, [bag.double() @ weights.T for bag in bags], classes
    )


def _balanced(biases: Tensor, logits: Sequence[Tensor], classes: Tensor) -> Tensor:
    """Biases under which all classes get the same mean probability, by iterative scaling.

    A patchy disease has a few extreme patches among many plain ones. Fisher's own biases would call its cases healthy.
    """
    sizes = torch.tensor([len(case) for case in logits])
    shares = (1 / (sizes * classes.bincount()[classes]).double()).repeat_interleave(sizes)
    patches = torch.cat(list(logits))
    for _ in range(BALANCING_ROUNDS):
        biases = biases - (shares @ (patches + biases).softmax(1)).log()
    return biases


def inverse_penalty(features: int) -> float:
    """scikit-learn's C. It falls with the width, so that wide features do not make the model sure of itself."""
    return min(1.0, 10 / features)


def fit_logistic(features: FloatArray, labellings: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Weights and an intercept for each row of labels. Features are standardised, and the classes weigh alike."""
    mean, deviation = features.mean(0), features.std(0)
    deviation[deviation < 1e-9] = 1
    # The penalised weights lie in the span of the cases, so that is all that Newton's method has to search.
    left, lengths, axes = np.linalg.svd((features - mean) / deviation, full_matrices=False)
    design = np.column_stack([left * lengths, np.ones(len(features))])
    ridge = np.append(np.full(len(lengths), 1 / inverse_penalty(features.shape[1])), 0)
    blocks = np.array_split(labellings, -(-len(labellings) * design.size // BLOCK_NUMBERS))
    solved = np.vstack([_newton(design, ridge, block) for block in blocks if len(block)])
    weights = solved[:, :-1] @ axes / deviation
    return weights, solved[:, -1] - weights @ mean


def _newton(design: FloatArray, ridge: FloatArray, labellings: BoolArray) -> FloatArray:
    share = labellings.mean(1, keepdims=True)
    balance = 0.5 / np.where(labellings, share, 1 - share)
    solved = np.zeros((len(labellings), design.shape[1]))
    for _ in range(50):
        fitted = scipy.special.expit(solved @ design.T)
        slope = (balance * (fitted - labellings)) @ design + ridge * solved
        curvature = (design.T * (balance * fitted * (1 - fitted))[:, None]) @ design + np.diag(ridge + 1e-12)
        step = np.linalg.solve(curvature, slope[..., None])[..., 0]
        solved -= step
        if np.abs(step).max() < 1e-7:
            break
    return solved


class PermutationResult(NamedTuple):
    auc: float
    p: float
    permutations: int


def permutation_test(
    features: FloatArray,
    truth: NDArray[np.generic],
    folds: NDArray[np.str_],
    seed: int,
    permutations: int = PERMUTATIONS,
) -> PermutationResult | None:
    """How often labels shuffled within folds, and cross-validated afresh, reach the true labels' AUC.

    With several classes, that is the mean AUC of each against the rest. None if no fold holds two classes.
    """
    random = np.random.default_rng(seed)
    labellings, held_out = np.tile(truth, (permutations + 1, 1)), [folds == fold for fold in np.unique(folds)]
    for test in held_out:
        labellings[1:, test] = random.permuted(labellings[1:, test], axis=1)
    held_out = [test for test in held_out if len(np.unique(truth[test])) > 1]
    predictors = [_ridge_predictor(features[~test], features[test]) for test in held_out]
    areas = []
    for label in np.unique(truth):
        positive, right, pairs = labellings == label, np.zeros(len(labellings)), 0
        for test, predictor in zip(held_out, predictors, strict=True):
            count, ranks = int(positive[0, test].sum()), scipy.stats.rankdata(positive[:, ~test] @ predictor, axis=1)
            right += (ranks * positive[:, test]).sum(1) - count * (count + 1) / 2
            pairs += count * (int(test.sum()) - count)
        if pairs:
            areas.append(right / pairs)
    if not areas:
        return None
    mean = np.mean(areas, 0)
    return PermutationResult(float(mean[0]), float(np.mean(mean >= mean[0] - 1e-12)), permutations)


def _ridge_predictor(training: FloatArray, tested: FloatArray) -> FloatArray:
    """The matrix that turns any labelling of the training cases into a ridge regression's scores of the tested ones.

    The penalty makes that the first of Newton's steps towards the logistic regression.
    """
    mean, deviation = training.mean(0), training.std(0)
    deviation[deviation < 1e-9] = np.inf
    training, tested = (training - mean) / deviation, (tested - mean) / deviation
    (cases, width), penalty = training.shape, 4 / inverse_penalty(training.shape[1])
    if width < cases:
        return training @ np.linalg.solve(training.T @ training + penalty * np.eye(width), tested.T)
    return np.linalg.solve(training @ training.T + penalty * np.eye(cases), training @ tested.T)
