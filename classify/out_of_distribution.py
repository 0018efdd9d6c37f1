"""Detection of cases whose patch features lie far from the training cases' features.

`OutOfDistributionReference` keeps some training patches. `MahalanobisReference` keeps only statistics, which may be
shared.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from classify.discriminant import CaseMoments, ClassStatistics

MARGIN = 1.25  # unseen cases lie a little further out than those that the features were fitted to
CALIBRATION_FOLDS = 4
MEASURED_PATCHES = 256  # of a case; their median is steady enough


class OutOfDistributionReference(NamedTuple):
    """Some training patches' features, and how far the most unusual training case lies from the others."""

    examples: Tensor  # patches x width, divided by `scale`
    scale: Tensor  # each feature's std, with a floor
    reach: Tensor  # the distance beyond which a case is out of distribution

    @classmethod
    def fit(cls, bags: Sequence[Tensor]) -> "OutOfDistributionReference":
        """Build the reference from a bag of features, patches x width, for each of two or more training cases."""
        features = torch.cat(list(bags))
        std = features.std(0)
        scale = std + 0.1 * std.mean() + 1e-6  # a feature that hardly varies must not dominate
        examples = features / scale
        case_indices = torch.repeat_interleave(torch.tensor([len(bag) for bag in bags]))
        leave_one_out = [
            _median_nearest_distance(examples[case_indices == case], examples[case_indices != case])
            for case in range(len(bags))
        ]
        furthest = torch.stack(leave_one_out).max()
        return cls(examples, scale, reach=MARGIN * furthest.clamp(min=1e-6))

    def distance(self, bag: Tensor) -> float:
        """Return how far a case's bag lies from the training patches, where above 1 is out of distribution."""
        return float(_median_nearest_distance(bag / self.scale, self.examples) / self.reach)


def _median_nearest_distance(bag: Tensor, examples: Tensor) -> Tensor:
    return torch.cdist(bag, examples).min(1).values.median()


class MahalanobisReference:
    """A measure of distance from a cohort's mean, in units of how its patches vary within a case.

    Args:
        statistics: The training cohort's statistics.
        reach: The distance beyond which a case is out of distribution.
    """

    def __init__(self, statistics: ClassStatistics, reach: float = 1) -> None:
        self.statistics = statistics
        self.reach = reach

    @classmethod
    def fit(
        cls,
        bags: Sequence[Tensor],
        classes: Tensor,
        quantile: float,
        margin: float,
        tissue: Sequence[Tensor] | None = None,
    ) -> Self:
        """Build the reference from two or more training cases, and set its reach by cross-validation among them.

        Args:
            bags: Each case's features, patches x width.
            classes: Each case's class index.
            quantile: Which quantile of the held-out cases' distances is taken.
            margin: The reach, as a multiple of that quantile.
            tissue: For each case, the weight of each patch in the statistics. By default they weigh alike.
        """
        folds = [range(start, len(bags), CALIBRATION_FOLDS) for start in range(min(CALIBRATION_FOLDS, len(bags)))]
        cohorts = []
        case_means = torch.empty(len(bags), bags[0].shape[1], dtype=torch.float64)
        for fold in folds:  # a fold may lack a class, and the distance takes no notice of classes
            fold_tissue = [tissue[case] for case in fold] if tissue else None
            moments = CaseMoments.from_bags((bags[case] for case in fold), fold_tissue)
            cohorts.append(ClassStatistics.from_moments(moments, torch.zeros(len(fold), dtype=torch.long)))
            case_means[list(fold)] = moments.means
        distances = []
        for held_out, fold in enumerate(folds):
            training = cls(ClassStatistics.pool(cohorts[:held_out] + cohorts[held_out + 1 :]))
            distances += [training.distance(bags[case]) for case in fold]
        reach = margin * float(torch.tensor(distances).quantile(quantile))
        moments = CaseMoments(case_means, ClassStatistics.pool(cohorts).within)
        return cls(ClassStatistics.from_moments(moments, classes), max(reach, 1e-6))

    def distance(self, bag: Tensor) -> float:
        """Return the median distance of a case's patches, where above 1 is out of distribution."""
        factor, std = self._cholesky_and_std
        patches = bag[torch.linspace(0, len(bag) - 1, min(len(bag), MEASURED_PATCHES)).long()]
        standardised = (patches - self.statistics.mean) / std
        whitened = torch.linalg.solve_triangular(factor, standardised.T, upper=False)
        return float(whitened.square().mean(0).median().sqrt()) / self.reach

    @cached_property
    def _cholesky_and_std(self) -> tuple[Tensor, Tensor]:
        covariance, std = self.statistics.shrunk_covariance()
        return torch.linalg.cholesky(covariance), std
