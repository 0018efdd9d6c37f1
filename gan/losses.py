"""Penalties on a critic's slope."""

from collections.abc import Callable

import torch
from torch import Tensor

Scorer = Callable[[Tensor], Tensor]


def _slope(critic: Scorer, images: Tensor) -> Tensor:
    images = images.detach().requires_grad_()
    return torch.autograd.grad(critic(images).sum(), images, create_graph=True)[0]


def gradient_penalty(critic: Scorer, real: Tensor, fake: Tensor, random: torch.Generator | None = None) -> Tensor:
    """Mean squared departure from 1 of the slope, between real and fake images (Gulrajani et al. 2017)."""
    share = torch.rand(len(real), 1, 1, 1, device=real.device, generator=random)
    slope = _slope(critic, torch.lerp(real, fake, share))
    return (torch.linalg.vector_norm(slope, dim=(1, 2, 3)) - 1).square().mean()


def r1_penalty(critic: Scorer, real: Tensor) -> Tensor:
    """Half the mean squared slope at real images (Mescheder et al. 2018)."""
    return _slope(critic, real).square().sum((1, 2, 3)).mean() / 2
