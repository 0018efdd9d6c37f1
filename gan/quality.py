"""How near two sets of feature vectors are, as distributions."""

from typing import NamedTuple

import torch
from torch import Tensor

NEIGHBOURS = 3
MIN_SET = NEIGHBOURS + 1


class Likeness(NamedTuple):
    kernel_distance: float
    frechet_distance: float
    precision: float
    recall: float


def likeness(reference: Tensor, other: Tensor) -> Likeness:
    """All but the kernel distance depend on the sets' sizes, so compare only figures from equal sizes."""
    reference, other = reference.double(), other.double()
    return Likeness(
        kernel_distance(reference, other),
        frechet_distance(reference, other),
        covered(other, by=reference),
        covered(reference, by=other),
    )


def kernel_distance(first: Tensor, second: Tensor) -> float:
    """The unbiased squared MMD under the cubic kernel of Binkowski et al. (2018). It can fall just below zero."""

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.T / a.shape[1] + 1) ** 3

    def within(a: Tensor) -> Tensor:
        return kernel(a, a).fill_diagonal_(0).sum() / (len(a) * (len(a) - 1))

    return float(within(first) + within(second) - 2 * kernel(first, second).mean())


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Squared, between Gaussians fitted to the sets. Exact with fewer vectors than dimensions too."""
    a, b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5).R for x in (first, second))
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return float((first.mean(0) - second.mean(0)).square().sum() + spread)


def covered(points: Tensor, by: Tensor) -> float:
    """The share of points inside a ball that reaches from one of `by` to its third neighbour (Kynkaanniemi 2019)."""
    radii = torch.cdist(by, by).kthvalue(NEIGHBOURS + 1).values
    return float((torch.cdist(points, by) <= radii).any(1).double().mean())
