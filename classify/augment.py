"""Augmentation of whole batches, on their device."""

import torch
from torch import Tensor


def flips_and_turns(images: Tensor, random: torch.Generator | None = None) -> Tensor:
    """Give each square image, N x C x H x W, one of the square's eight symmetries, whatever its class."""
    coins = torch.rand(3, len(images), 1, 1, 1, device=images.device, generator=random) < 0.5
    images = torch.where(coins[0], images.flip(-1), images)
    images = torch.where(coins[1], images.flip(-2), images)
    return torch.where(coins[2], images.transpose(-1, -2), images)
