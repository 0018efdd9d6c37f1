"""Differentiable augmentation (Zhao et al. 2020). The critic sees real and generated images only through it."""

import torch
from torch import Tensor

# Narrower than the publication's: stain colour is part of what must be learned.
BRIGHTNESS, SATURATION, CONTRAST = 0.2, 0.3, 0.3
SHIFT, CUTOUT = 1 / 8, 1 / 2  # of the side


def recoloured(images: Tensor, brightness: Tensor, saturation: Tensor, contrast: Tensor) -> Tensor:
    """Each change is N x 1 x 1 x 1, and 0 leaves the image as it is."""
    images = images + saturation * (images - images.mean(1, keepdim=True))
    return images + contrast * (images - images.mean((1, 2, 3), keepdim=True)) + brightness


def augmented(images: Tensor, chance: float, random: torch.Generator) -> Tensor:
    """Each image gets a colour change, a shift and a cutout, each with the given chance."""
    if not chance:
        return images
    count, side = len(images), images.shape[-1]
    draws = torch.rand(10, count, 1, 1, 1, device=images.device, generator=random)
    (recolour, shift, cut), amounts = draws[:3] < chance, 2 * draws[3:] - 1

    brightness, saturation, contrast = amounts[:3] * recolour
    images = recoloured(images, BRIGHTNESS * brightness, SATURATION * saturation, CONTRAST * contrast)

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
