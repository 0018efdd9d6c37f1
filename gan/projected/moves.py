"""Moving whole batches of square images about, on their device and with their slopes."""

import torch
from torch import Tensor


def turned_by(images: Tensor, coins: Tensor) -> Tensor:
    """One of the square's eight symmetries for each image, chosen by N x 3 booleans."""
    across, down, diagonal = coins.T[..., None, None, None]
    images = torch.where(across, images.flip(-1), images)
    images = torch.where(down, images.flip(-2), images)
    return torch.where(diagonal, images.transpose(-1, -2), images)


def shifted(images: Tensor, reach: int, random: torch.Generator) -> Tensor:
    """Each image moves by up to `reach` pixels each way. Its mirror image fills the gap."""
    count, channels, last = len(images), images.shape[1], images.shape[-1] - 1
    shifts = torch.randint(-reach, reach + 1, (2, count, 1), device=images.device, generator=random)
    rows, columns = last - (last - (torch.arange(last + 1, device=images.device) + shifts).abs()).abs()
    source = rows[:, None, :, None] * (last + 1) + columns[:, None, None, :]
    return images.flatten(2).gather(2, source.flatten(2).expand(-1, channels, -1)).view(images.shape)
