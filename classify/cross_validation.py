"""Cross-validating a closed-form model over many splits, with each case's costly statistics computed once."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from classify.discriminant import CaseMoments, mean_features, patch_shares, weighted_deviations

Indices = NDArray[np.intp]

MAX_SPLITS = 20
SCORES_IN_ALL = 480  # splits times cases. The luck of a split shrinks as the cohort grows, so fewer are needed.
MAX_COVARIANCE_TO_BAG = 4  # a case's covariance is kept if it has at most so many times the numbers of its bag
MAX_KEPT_BYTES = 2**28  # of all those covariances


def count_splits(cases: int) -> int:
    """Return over how many splits a cohort of this size is cross-validated."""
    return min(MAX_SPLITS, math.ceil(SCORES_IN_ALL / cases))


def iter_folds(folds: NDArray[np.str_]) -> Iterator[tuple[int, Indices, Indices]]:
    """Yield each fold's split, training cases and held-out cases, from each case's fold or splits x cases."""
    for index, split in enumerate(np.atleast_2d(folds)):
        for fold in np.unique(split):
            yield index, np.flatnonzero(split != fold), np.flatnonzero(split == fold)


class CaseCovariances:
    """The covariance of patches about their own case's mean, for any subset of the cases.

    Args:
        bags: Each case's features, patches x width.
        tissue: For each case, the weight of each patch within it. By default they weigh alike.

    Attributes:
        shares: Each patch's share in its case.
        case_means: Cases x width, in float64.
    """

    def __init__(self, bags: Sequence[Tensor], tissue: Sequence[Tensor] | None = None) -> None:
        self.bags = bags
        self.shares = []
        means = []
        for case, bag in enumerate(bags):
            self.shares.append(patch_shares(bag, tissue[case] if tissue else None))
            means.append(mean_features(bag, self.shares[case]))
        self.case_means = torch.stack(means)
        width = self.case_means.shape[1]
        self._kept: dict[int, Tensor] = {}
        for case, shares in enumerate(self.shares):
            has_room = 8 * width**2 * len(self._kept) < MAX_KEPT_BYTES
            if has_room and MAX_COVARIANCE_TO_BAG * len(shares) >= width:
                self._kept[case] = self._add_cases(torch.zeros(width, width, dtype=torch.float64), [case])
        self._total = self._add_cases(torch.zeros(width, width, dtype=torch.float64), range(len(bags)))

    def moments_of(self, cases: Indices) -> CaseMoments:
        """Return the moments of these cases. It is quick if they are most of the cohort."""
        others = np.setdiff1d(np.arange(len(self.bags)), cases).tolist()
        covariance = self._add_cases(self._total.clone(), others, sign=-1).div_(len(cases))
        covariance.diagonal().clamp_(min=0)  # rounding must not leave a constant feature with a negative variance
        return CaseMoments(self.case_means[cases], covariance)

    def _add_cases(self, total: Tensor, cases: Sequence[int], sign: int = 1) -> Tensor:
        """Add the cases' covariances to a total, in place."""
        for case in cases:
            if case in self._kept:
                total.add_(self._kept[case], alpha=sign)
            else:
                deviations = weighted_deviations(self.bags[case], self.shares[case], self.case_means[case])
                total.addmm_(deviations.T, deviations, alpha=sign)
        return total
