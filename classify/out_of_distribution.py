"""Detection of cases whose patch features lie far from the training cases' features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MARGIN = 1.25  # unseen cases lie a little further out than those that the features were fitted to


class OutOfDistributionReference(NamedTuple):
    """Some training patches' features, and how far the most unusual training case lies from the others."""

    examples: Tensor
    scale: Tensor
    reach: Tensor

    @classmethod
    def fit(cls, bags: Sequence[Tensor]) -> "OutOfDistributionReference":
        """From a bag of features for each of two or more training cases."""
        everything = torch.cat(list(bags))
        deviation = everything.std(0)
        scale = deviation + 0.1 * deviation.mean() + 1e-6  # a feature that hardly varies must not dominate
        owners = torch.repeat_interleave(torch.tensor([len(bag) for bag in bags]))
        examples = everything / scale
        reach = torch.stack([_distance(examples[owners == n], examples[owners != n]) for n in range(len(bags))]).max()
        return cls(examples, scale, MARGIN * reach.clamp(min=1e-6))

    def distance(self, bag: Tensor) -> float:
        """Above 1 is far."""
        return float(_distance(bag / self.scale, self.examples) / self.reach)


def _distance(bag: Tensor, examples: Tensor) -> Tensor:
    return torch.cdist(bag, examples).min(1).values.median()
