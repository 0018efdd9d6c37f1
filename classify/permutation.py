"""A permutation test of a cross-validated linear model.

All that is slow in such a fit does not depend on the labels. So it is done once for each fold, and a thousand
labellings then cost little more than one.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import scipy  # which loads a submodule on first use; `predict` needs none
import torch
from numpy.typing import NDArray
from torch import Tensor

from classify.cross_validation import CaseCovariances, Indices, iter_folds
from classify.discriminant import ClassStatistics, OtherCohort, sample_evenly, scale_of_logits
from classify.intervals import FloatArray
from classify.linear import inverse_penalty

PERMUTATIONS = 999
MAX_PERMUTED_SPLITS = 5  # more would cost time, and hardly change p
CHUNK_PATCHES = 512  # scored at a time, as each has a probability for every labelling and class

# Takes the training cases, the held-out ones, and the former's one-hot labels, labellings x classes x cases. Returns
# scores that rank the held-out cases for each class, labellings x classes x cases.
Refit = Callable[[Indices, Indices, FloatArray], FloatArray]


class PermutationResult(NamedTuple):
    """The true labels' cross-validated AUC, and its p among so many permutations."""

    auc: float
    p: float
    permutations: int


def permutation_test(
    refit: Refit, targets: Indices, folds: NDArray[np.str_], seed: int, permutations: int = PERMUTATIONS
) -> PermutationResult | None:
    """Test how often shuffled labels, cross-validated afresh, reach the true labels' AUC within folds.

    With several classes, the AUC is the mean of each against the rest.

    Args:
        refit: The model.
        targets: Each case's class index.
        folds: Each case's fold, within which labels are then shuffled, or splits x cases. Of many splits, the first
            few are used.
        seed: The seed of the shuffles.
        permutations: The number of shuffles.

    Returns:
        The result, or None if no fold holds two classes.
    """
    rng = np.random.default_rng(seed)
    labellings = np.tile(targets, (permutations + 1, 1))  # the first row stays true
    blocks = folds if folds.ndim == 1 else np.zeros(len(targets))
    for block in np.unique(blocks):
        labellings[1:, blocks == block] = rng.permuted(labellings[1:, blocks == block], axis=1)
    one_hot = (labellings[:, None] == np.unique(targets)[:, None]).astype(float)

    wins = np.zeros(one_hot.shape[:2])
    pairs = np.zeros(one_hot.shape[:2])
    for _, training, held_out in iter_folds(np.atleast_2d(folds)[:MAX_PERMUTED_SPLITS]):
        ranks = scipy.stats.rankdata(refit(training, held_out, one_hot[..., training]), axis=2)
        positives = one_hot[..., held_out].sum(2)
        wins += (ranks * one_hot[..., held_out]).sum(2) - positives * (positives + 1) / 2
        pairs += positives * (len(held_out) - positives)
    has_pairs = pairs[0] > 0
    if not has_pairs.any():
        return None
    aucs = np.divide(wins, pairs, out=np.full(wins.shape, 0.5), where=pairs > 0)[:, has_pairs].mean(1)
    p = np.mean(aucs >= aucs[0] - 1e-12)
    return PermutationResult(float(aucs[0]), float(p), permutations)


def discriminant_refit(covariances: CaseCovariances, targets: Indices, others: Sequence[OtherCohort] = ()) -> Refit:
    """Return the refit of `fit_discriminant`, which scores a case by the mean of its patches' probabilities.

    It keeps Fisher's biases, as balancing them moves the threshold and hardly any rank, and scores a large case by a
    sample of its patches. Other labs' cohorts keep their true labels. Each labelling leaves out the cohorts that
    contradict it, as its own fit would.

    Args:
        covariances: The cases' bags, with their covariances.
        targets: Each case's class index. Only the classes' sizes are used, which no shuffle changes.
        others: Other labs' cohorts.
    """
    class_shares = torch.from_numpy(np.bincount(targets) / len(targets))

    def refit(training: Indices, held_out: Indices, one_hot: FloatArray) -> FloatArray:
        case_means, within = covariances.moments_of(training)
        unlabelled = ClassStatistics(
            cases=class_shares * len(training),
            means=case_means.mean(0).expand(len(class_shares), -1),
            within=within,
            between=case_means.var(0, correction=0),
        )
        labellings = torch.from_numpy(one_hot)
        is_used = np.zeros((len(one_hot), len(others)), bool)
        for index, other in enumerate(others):
            is_used[:, index] = other.holds_up(case_means, labellings.argmax(1)).numpy()

        # The labellings that use the same cohorts share a covariance.
        scores = np.empty((*one_hot.shape[:2], len(held_out)))
        for choice in set(map(tuple, is_used.tolist())):
            rows = (is_used == choice).all(1)
            fits = _fit_labellings(unlabelled, case_means, labellings[rows], list(compress(others, choice)))
            by_case = [
                fits.score(*sample_evenly(covariances.bags[case], covariances.shares[case])) for case in held_out
            ]
            scores[rows] = torch.stack(by_case, 2).numpy()
        return scores

    return refit


class _Discriminants(NamedTuple):
    """The discriminants of many labellings, which see a patch only along a few directions.

    Attributes:
        origin: The point from which features are measured.
        directions: Width x directions.
        weights: Labellings x classes x directions.
        biases: Labellings x classes x 1.
    """

    origin: Tensor
    directions: Tensor
    weights: Tensor
    biases: Tensor

    def score(self, bag: Tensor, shares: Tensor) -> Tensor:
        """Return the mean of the patches' probabilities, weighted by their shares, labellings x classes."""
        total = torch.zeros(self.weights.shape[:2], dtype=torch.float64)
        for patches, patch_shares in zip(bag.split(CHUNK_PATCHES), shares.split(CHUNK_PATCHES), strict=True):
            projected = ((patches - self.origin) @ self.directions).float()
            total += (self.weights @ projected.T + self.biases).softmax(1) @ patch_shares.float()
        return total


def _fit_labellings(
    unlabelled: ClassStatistics, case_means: Tensor, one_hot: Tensor, others: Sequence[OtherCohort]
) -> _Discriminants:
    """Fit a discriminant to each labelling of the cases, labellings x classes x cases, and all these other cohorts."""
    origin = case_means.mean(0)
    cohorts = [other.weighed_against(unlabelled) for other in others]
    covariance, std = ClassStatistics.pool([unlabelled, *cohorts]).shrunk_covariance()

    # Every class mean is a weighted sum of these points, so only they need solving for.
    points = (torch.cat([case_means, *(cohort.means for cohort in cohorts)]) - origin) / std
    directions = torch.cholesky_solve(points.T, torch.linalg.cholesky(covariance))
    own_cases = one_hot.sum(2)
    their_cases = [other.cases_beside(own_cases) for other in others]
    own_centre = (one_hot / own_cases[..., None].clamp(min=1)).mean(1, keepdim=True)
    own_shares = one_hot
    for other, cases in zip(others, their_cases, strict=True):
        if other.synthetic:  # it moves from the origin onto the centre of this labelling's class means
            own_shares = own_shares + cases[..., None] * own_centre
    all_cases = torch.stack([own_cases, *their_cases]).sum(0)
    shares = torch.cat([own_shares, *map(torch.diag_embed, their_cases)], 2) / all_cases[..., None].clamp(min=1e-12)
    centre = shares.mean(1, keepdim=True)
    offsets = shares - centre

    projected = offsets @ (points @ directions)
    products = projected @ offsets.mT
    scale = scale_of_logits(products)[:, None, None]
    biases = -scale * (projected @ centre.mT + products.diagonal(dim1=1, dim2=2)[..., None] / 2)
    return _Discriminants(origin, directions / std[:, None], (scale * offsets).float(), biases.float())


def ridge_refit(features: FloatArray) -> Refit:
    """Return the refit of a ridge regression on cases x width features: Newton's first step towards `fit_logistic`."""

    def refit(training: Indices, held_out: Indices, one_hot: FloatArray) -> FloatArray:
        return one_hot @ _ridge_hat_matrix(features[training], features[held_out])

    return refit


def _ridge_hat_matrix(train: FloatArray, test: FloatArray) -> FloatArray:
    """Return the matrix that maps any labelling of the training cases to a ridge regression's test scores."""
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
