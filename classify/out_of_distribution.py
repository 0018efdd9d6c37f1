"""Detection of cases whose patch features lie far from the training cases' features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MARGIN = 1.25  # unseen cases lie a little further out than those that the features were fitted to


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
