"""Finding the training image that a generated one is nearest to, by the layout of its fine structure."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

SIDE = 32
FLAT = 2.0  # grey levels; structure fainter than this is noise
BLOCK = 512
UNSEEN_QUANTILE = 0.99
MARGIN = 1 / 3  # of the way from the nearest unseen images to a perfect match
HIGHEST_THRESHOLD = 0.9


class Matches(NamedTuple):
    similarity: Tensor  # 0 to 1
    nearest: Tensor  # which training image
    symmetry: Tensor  # what `turned` must do to the image to line it up with that one


def turned(images: Tensor, symmetry: int) -> Tensor:
    """One of the square's eight symmetries, over the last two dimensions."""
    return torch.rot90(images.flip(-1) if symmetry >= 4 else images, symmetry % 4, (-2, -1))


def structure(images: Tensor) -> Tensor:
    """From uint8 N x 3 x H x W: grey images of unit length with local brightness and contrast divided out."""

    def local_mean(x: Tensor) -> Tensor:
        return functional.avg_pool2d(x, 5, 1, 2, count_include_pad=False)

    grey = functional.adaptive_avg_pool2d(images.float().mean(1, keepdim=True), min(SIDE, images.shape[-1]))
    detail = grey - local_mean(grey)
    energy = local_mean(detail.square())
    # Without the floor, noise on glass would weigh as much as tissue.
    detail = detail / (energy + 0.1 * energy.mean((2, 3), keepdim=True) + FLAT**2).sqrt()
    return (detail / torch.linalg.vector_norm(detail, dim=(2, 3), keepdim=True).clamp(min=0.1 * detail.shape[-1]))[:, 0]


def nearest(queries: Tensor, training: Tensor, groups: tuple[Tensor, Tensor] | None = None) -> Matches:
    """Both come from `structure`. With `groups` for each, images of one group do not match each other."""
    found = []
    for start in range(0, len(queries), BLOCK):
        block = queries[start : start + BLOCK]
        best, symmetries = block.new_zeros(len(block), len(training)), block.new_zeros(len(block), len(training))
        for symmetry in range(8):
            correlation = (turned(block, symmetry).flatten(1) @ training.flatten(1).T).abs()
            symmetries.masked_fill_(correlation > best, symmetry)
            best = torch.maximum(best, correlation)
        if groups:
            best.masked_fill_(groups[0][start : start + BLOCK, None] == groups[1], 0)
        similarity, index = best.max(1)
        found.append((similarity.clamp(max=1), index, symmetries.gather(1, index[:, None])[:, 0].long()))
    return Matches(*(torch.cat(column).cpu() for column in zip(*found, strict=True)))


def copy_threshold(unseen: Tensor) -> float:
    """The similarity from which an image counts as copied, given how near unseen cases come."""
    nearest_unseen = float(unseen.quantile(UNSEEN_QUANTILE))
    return min(HIGHEST_THRESHOLD, nearest_unseen + MARGIN * (1 - nearest_unseen))
