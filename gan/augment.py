"""Differentiable augmentation of batches: DiffAugment (Zhao et al. 2020), flips, shifts and rotations."""

import math

import torch
from torch import Tensor
from torch.nn import functional

# Narrower than the publication's: stain colour is part of what must be learned.
BRIGHTNESS, SATURATION, CONTRAST = 0.2, 0.3, 0.3
SHIFT, CUTOUT = 1 / 8, 1 / 2  # of the side

ROTATION_SCALES = (0.8, 1.1)  # of a rotated image's field of view


def adjust_colour(images: Tensor, brightness: Tensor, saturation: Tensor, contrast: Tensor) -> Tensor:
    """Each change is N x 1 x 1 x 1, and 0 leaves the image as it is."""
    images = images + saturation * (images - images.mean(1, keepdim=True))
    return images + contrast * (images - images.mean((1, 2, 3), keepdim=True)) + brightness


def diff_augment(images: Tensor, chance: float, random: torch.Generator) -> Tensor:
    """Each image gets a colour change, a shift and a cutout, each with the given chance."""
    if not chance:
        return images
    count, side = len(images), images.shape[-1]
    draws = torch.rand(10, count, 1, 1, 1, device=images.device, generator=random)
    (recolour, shift, cut), amounts = draws[:3] < chance, 2 * draws[3:] - 1

    brightness, saturation, contrast = amounts[:3] * recolour
    images = adjust_colour(images, BRIGHTNESS * brightness, SATURATION * saturation, CONTRAST * contrast)

    places = torch.arange(side, device=images.device)
    down, across = (amounts[3:5] * shift * SHIFT * side).round().long()
    rows, columns = places[:, None] + down, places + across
    source = (rows % side * side + columns % side).flatten(2).expand(-1, 3, -1)
    images = images.flatten(2).gather(2, source).view(count, 3, side, side)

    centre_y, centre_x = (amounts[5:] + 1) * side / 2
    hole = (
        cut & ((places[:, None] - centre_y).abs() < CUTOUT * side / 2) & ((places - centre_x).abs() < CUTOUT * side / 2)
    )
    return images * ((rows >= 0) & (rows < side) & (columns >= 0) & (columns < side) & ~hole)


def apply_flips(images: Tensor, coins: Tensor) -> Tensor:
    """One of the square's eight symmetries for each image, chosen by N x 3 booleans."""
    across, down, diagonal = coins.T[..., None, None, None]
    images = torch.where(across, images.flip(-1), images)
    images = torch.where(down, images.flip(-2), images)
    return torch.where(diagonal, images.transpose(-1, -2), images)


def random_shift(images: Tensor, reach: int, random: torch.Generator) -> Tensor:
    """Each image moves by up to `reach` pixels each way. Its mirror image fills the gap."""
    last = images.shape[-1] - 1
    shifts = torch.randint(-reach, reach + 1, (2, len(images), 1), device=images.device, generator=random)
    rows, columns = last - (last - (torch.arange(last + 1, device=images.device) + shifts).abs()).abs()
    return _gathered(images, rows, columns)


def roll_images(images: Tensor, fractions: Tensor) -> Tensor:
    """Roll each image up and to the left by its two fractions of the side, which are given as N x 2."""
    side = images.shape[-1]
    shifts = (fractions.T[..., None] * side).long()
    rows, columns = (shifts + torch.arange(side, device=images.device)) % side
    return _gathered(images, rows, columns)


def _gathered(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    source = rows[:, None, :, None] * images.shape[-1] + columns[:, None, None, :]
    return images.flatten(2).gather(2, source.flatten(2).expand(-1, images.shape[1], -1)).view(images.shape)


def random_rotation(images: Tensor, share: float, random: torch.Generator) -> Tensor:
    """Rotate and rescale a random share of the images. Their mirror images fill the corners."""
    side = images.shape[-1]
    angles, scales, chosen = torch.rand(3, len(images), 1, 1, device=images.device, generator=random)
    chosen = chosen < share
    angles = math.tau * angles * chosen
    scales = torch.where(chosen, ROTATION_SCALES[0] + (ROTATION_SCALES[1] - ROTATION_SCALES[0]) * scales, 1)
    centres = (2 * torch.arange(side, device=images.device) + 1) / side - 1
    x = centres[None, None, :]
    y = centres[None, :, None]
    # No matrix product, which autocast would round to 16 bits.
    grid = torch.stack([angles.cos() * x - angles.sin() * y, angles.sin() * x + angles.cos() * y], 3)
    return functional.grid_sample(images, scales[..., None] * grid, padding_mode="reflection", align_corners=False)
