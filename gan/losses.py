"""The Wasserstein loss with gradient penalty (Gulrajani et al. 2017)."""

from collections.abc import Callable

import torch
from torch import Tensor

Scorer = Callable[[Tensor], Tensor]


def gradient_penalty(critic: Scorer, real: Tensor, fake: Tensor, random: torch.Generator | None = None) -> Tensor:
    """Mean squared departure from 1 of the critic's slope, at random points between real and fake images."""
    share = torch.rand(len(real), 1, 1, 1, device=real.device, generator=random)
    between = torch.lerp(real, fake, share).detach().requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (torch.linalg.vector_norm(slope, dim=(1, 2, 3)) - 1).square().mean()


def critic_loss(
    critic: Scorer, real: Tensor, fake: Tensor, penalty: float, drift: float, random: torch.Generator | None = None
) -> Tensor:
    real_scores = critic(real)
    distance = real_scores.mean() - critic(fake).mean()
    return penalty * gradient_penalty(critic, real, fake, random) + drift * real_scores.square().mean() - distance
