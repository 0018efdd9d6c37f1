"""Logistic regression for many labellings at once, which makes a refitting permutation test quick."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from scipy.stats import rankdata

from classify.metrics import auc

Floats = NDArray[np.float64]
Labels = NDArray[np.bool_]

PERMUTATIONS = 999
BLOCK_NUMBERS = 2**24


def inverse_penalty(features: int) -> float:
    """scikit-learn's C. It falls with the width, so that wide features do not make the model sure of itself."""
    return min(1.0, 10 / features)


def fit_logistic(features: Floats, labellings: Labels) -> tuple[Floats, Floats]:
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


def _newton(design: Floats, ridge: Floats, labellings: Labels) -> Floats:
    share = labellings.mean(1, keepdims=True)
    balance = 0.5 / np.where(labellings, share, 1 - share)
    solved = np.zeros((len(labellings), design.shape[1]))
    for _ in range(50):
        fitted = expit(solved @ design.T)
        slope = (balance * (fitted - labellings)) @ design + ridge * solved
        curvature = (design.T * (balance * fitted * (1 - fitted))[:, None]) @ design + np.diag(ridge + 1e-12)
        step = np.linalg.solve(curvature, slope[..., None])[..., 0]
        solved -= step
        if np.abs(step).max() < 1e-7:
            break
    return solved


class Permuted(NamedTuple):
    auc: float
    p: float
    permutations: int


def permutation_test(
    features: Floats, truth: Labels, folds: NDArray[np.str_], seed: int, permutations: int = PERMUTATIONS
) -> Permuted | None:
    """How often labels shuffled within folds, and cross-validated afresh, reach the true labels' AUC.

    None if no fold holds both classes.
    """
    random = np.random.default_rng(seed)
    labellings, held_out = np.tile(truth, (permutations + 1, 1)), [folds == fold for fold in np.unique(folds)]
    for test in held_out:
        labellings[1:, test] = random.permuted(labellings[1:, test], axis=1)
    scores = np.zeros(labellings.shape)
    for test in held_out:
        weights, intercepts = fit_logistic(features[~test], labellings[:, ~test])
        scores[:, test] = weights @ features[test].T + intercepts[:, None]
    if (observed := auc(truth, scores[0], folds)) is None:
        return None
    # Every labelling has the same pairs, so the positives' rank sums order them as their AUCs would.
    ranks = sum((rankdata(scores[:, test], axis=1) * labellings[:, test]).sum(1) for test in held_out)
    return Permuted(observed, float(np.mean(ranks >= np.asarray(ranks)[0])), permutations)
