"""The real patches, as a trainer sees them."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Batch(NamedTuple):
    images: Tensor  # uint8, N x 3 x H x W
    classes: Tensor
    numbers: Tensor  # which patches they are


class Patches(Protocol):
    classes: Tensor  # of each patch, counted from 0
    chances: Tensor  # of each patch to be drawn, in proportion

    def draw(self, step: int, count: int) -> Batch:
        """The same step must give the same batch."""

    def in_order(self) -> Iterator[Tensor]:
        """Every patch's image once, in batches."""


class PatchesInMemory:
    """Images that are all equally likely."""

    def __init__(self, images: Tensor, classes: Tensor) -> None:
        self.images, self.classes, self.chances = images, classes, torch.ones(len(images))

    @classmethod
    def of_noise(cls, count: int, side: int, device: torch.device | str = "cpu") -> "PatchesInMemory":
        """One class, to time steps on."""
        pixels = torch.randint(256, (count, side, side, 3), generator=torch.Generator().manual_seed(0))
        return cls(pixels.to(device, torch.uint8).permute(0, 3, 1, 2), torch.zeros(count, dtype=torch.long))

    def draw(self, step: int, count: int) -> Batch:
        numbers = torch.randint(len(self.images), (count,), generator=torch.Generator().manual_seed(step))
        return Batch(self.images[numbers], self.classes[numbers], numbers)

    def in_order(self) -> Iterator[Tensor]:
        return iter(self.images.split(16))
