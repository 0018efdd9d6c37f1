"""Differentiable augmentation of batches: DiffAugment (Zhao et al. 2020), flips, shifts and rotations.

A critic that uses it sees both real and generated images only through it. All images are square, N x C x H x W.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

# Narrower than DiffAugment's own ranges, as stain colour is part of what must be learned.
MAX_BRIGHTNESS = 0.2
MAX_SATURATION = 0.3
MAX_CONTRAST = 0.3
MAX_TRANSLATION = 1 / 8  # of the side
CUTOUT_SIZE = 1 / 2  # of the side

ROTATION_SCALES = (0.8, 1.1)  # the range of a rotated image's field of view


def diff_augment(images: Tensor, probability: float, rng: torch.Generator) -> Tensor:
    """Apply DiffAugment's colour, translation and cutout to RGB images, each with the given probability."""
    if not probability:
        return images
    count = len(images)
    side = images.shape[-1]
    draws = torch.rand(10, count, 1, 1, 1, device=images.device, generator=rng)
    apply_colour, apply_translation, apply_cutout = draws[:3] < probability
    amounts = 2 * draws[3:] - 1

    brightness, saturation, contrast = amounts[:3] * apply_colour
    images = adjust_colour(images, MAX_BRIGHTNESS * brightness, MAX_SATURATION * saturation, MAX_CONTRAST * contrast)

    positions = torch.arange(side, device=images.device)
    shift_y, shift_x = (amounts[3:5] * apply_translation * MAX_TRANSLATION * side).round().long()
    rows = positions[:, None] + shift_y
    columns = positions + shift_x
    source = (rows % side * side + columns % side).flatten(2).expand(-1, 3, -1)
    images = images.flatten(2).gather(2, source).view(count, 3, side, side)
    inside = (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)

    centre_y, centre_x = (amounts[5:] + 1) * side / 2
    cut_rows = (positions[:, None] - centre_y).abs() < CUTOUT_SIZE * side / 2
    cut_columns = (positions - centre_x).abs() < CUTOUT_SIZE * side / 2
    cutout = apply_cutout & cut_rows & cut_columns
    return images * (inside & ~cutout)


def adjust_colour(images: Tensor, brightness: Tensor, saturation: Tensor, contrast: Tensor) -> Tensor:
    """Change each image's colour by three amounts, each N x 1 x 1 x 1, of which 0 changes nothing."""
    images = images + saturation * (images - images.mean(1, keepdim=True))
    return images + contrast * (images - images.mean((1, 2, 3), keepdim=True)) + brightness


def apply_flips(images: Tensor, flips: Tensor) -> Tensor:
    """Give each image one of the square's eight symmetries, chosen by N x 3 booleans."""
    horizontal, vertical, diagonal = flips.T[..., None, None, None]
    images = torch.where(horizontal, images.flip(-1), images)
    images = torch.where(vertical, images.flip(-2), images)
    return torch.where(diagonal, images.transpose(-1, -2), images)


def random_shift(images: Tensor, max_shift: int, rng: torch.Generator) -> Tensor:
    """Shift each image by up to `max_shift` pixels along each axis, with reflection padding."""
    last = images.shape[-1] - 1
    shifts = torch.randint(-max_shift, max_shift + 1, (2, len(images), 1), device=images.device, generator=rng)
    shifted = torch.arange(last + 1, device=images.device) + shifts
    rows, columns = last - (last - shifted.abs()).abs()  # reflected at both edges
    return _gather_pixels(images, rows, columns)


def roll_images(images: Tensor, fractions: Tensor) -> Tensor:
    """Roll each image up and to the left by its two fractions of the side, which are given as N x 2."""
    side = images.shape[-1]
    shifts = (fractions.T[..., None] * side).long()
    rows, columns = (shifts + torch.arange(side, device=images.device)) % side
    return _gather_pixels(images, rows, columns)


def random_rotation(images: Tensor, probability: float, rng: torch.Generator) -> Tensor:
    """Rotate and rescale each image with the given probability, filling the corners by reflection."""
    side = images.shape[-1]
    angle_draws, scale_draws, choice_draws = torch.rand(3, len(images), 1, 1, device=images.device, generator=rng)
    is_rotated = choice_draws < probability
    angles = math.tau * angle_draws * is_rotated
    min_scale, max_scale = ROTATION_SCALES
    scales = torch.where(is_rotated, min_scale + (max_scale - min_scale) * scale_draws, 1)
    centres = (2 * torch.arange(side, device=images.device) + 1) / side - 1
    x = centres[None, None, :]
    y = centres[None, :, None]
    # No matrix product, which autocast would round to 16 bits.
    grid = torch.stack([angles.cos() * x - angles.sin() * y, angles.sin() * x + angles.cos() * y], 3)
    return functional.grid_sample(images, scales[..., None] * grid, padding_mode="reflection", align_corners=False)


def _gather_pixels(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Rebuild each image from its own source rows and columns, each given as N x side indices."""
    source = rows[:, None, :, None] * images.shape[-1] + columns[:, None, None, :]
    source = source.flatten(2).expand(-1, images.shape[1], -1)
    return images.flatten(2).gather(2, source).view(images.shape)
