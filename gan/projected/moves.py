"""Moving whole batches of square images about, on their device and with their slopes."""

import math

import torch
from torch import Tensor
from torch.nn import functional

SCALES = (0.8, 1.1)  # of a rotated image's field of view


def turned_by(images: Tensor, coins: Tensor) -> Tensor:
    """One of the square's eight symmetries for each image, chosen by N x 3 booleans."""
    across, down, diagonal = coins.T[..., None, None, None]
    images = torch.where(across, images.flip(-1), images)
    images = torch.where(down, images.flip(-2), images)
    return torch.where(diagonal, images.transpose(-1, -2), images)


def shifted(images: Tensor, reach: int, random: torch.Generator) -> Tensor:
    """Each image moves by up to `reach` pixels each way. Its mirror image fills the gap."""
    last = images.shape[-1] - 1
    shifts = torch.randint(-reach, reach + 1, (2, len(images), 1), device=images.device, generator=random)
    rows, columns = last - (last - (torch.arange(last + 1, device=images.device) + shifts).abs()).abs()
    return _gathered(images, rows, columns)


def rolled(images: Tensor, fractions: Tensor) -> Tensor:
    """Roll each image up and to the left by its two fractions of the side, which are given as N x 2."""
    side = images.shape[-1]
    shifts = (fractions.T[..., None] * side).long()
    rows, columns = (shifts + torch.arange(side, device=images.device)) % side
    return _gathered(images, rows, columns)


def _gathered(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    source = rows[:, None, :, None] * images.shape[-1] + columns[:, None, None, :]
    return images.flatten(2).gather(2, source.flatten(2).expand(-1, images.shape[1], -1)).view(images.shape)


def rotated(images: Tensor, share: float, random: torch.Generator) -> Tensor:
    """Rotate and rescale a random share of the images. Their mirror images fill the corners."""
    side = images.shape[-1]
    angles, scales, chosen = torch.rand(3, len(images), 1, 1, device=images.device, generator=random)
    chosen = chosen < share
    angles = math.tau * angles * chosen
    scales = torch.where(chosen, SCALES[0] + (SCALES[1] - SCALES[0]) * scales, 1)
    centres = (2 * torch.arange(side, device=images.device) + 1) / side - 1
    x = centres[None, None, :]
    y = centres[None, :, None]
    # No matrix product, which autocast would round to 16 bits.
    grid = torch.stack([angles.cos() * x - angles.sin() * y, angles.sin() * x + angles.cos() * y], 3)
    return functional.grid_sample(images, scales[..., None] * grid, padding_mode="reflection", align_corners=False)
