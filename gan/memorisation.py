"""Finding the training image that a generated one is nearest to, by the layout of its fine structure.

There are two searches. One compares whole images under the square's eight symmetries. The other finds copies that
were also moved: shifted, cropped, rescaled or turned by any angle. It tries far more poses, so unrelated images come
nearer in it, and each search has its own threshold.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gan import alignment

STRUCTURE_PX = 32
NOISE_FLOOR = 2.0  # grey levels; structure fainter than this is noise
BLOCK, MOVED_BLOCK = 512, 64
UNSEEN_QUANTILE = 0.99
MARGIN = 1 / 3  # of the way from the nearest unseen images to a perfect match
HIGHEST_THRESHOLD = 0.9
PROPOSALS = 6
LEAST_OVERLAP = 0.4  # of the image; a match over less counts in proportion
WIDTHS = (0.4, 1.7)  # of a copy's field of view, in widths of the training image

GroupIds = tuple[Tensor, Tensor]  # of the queries and of the training images; those of one group do not match


class NearestMatches(NamedTuple):
    similarity: Tensor  # 0 to 1
    nearest: Tensor  # which training image
    pose: Tensor  # from the image's coordinates to that one's; see `alignment`

    @classmethod
    def concatenate(cls, parts: Iterable["NearestMatches"]) -> "NearestMatches":
        return cls(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))


class SearchImages(NamedTuple):
    """What the searches need of some images."""

    structures: Tensor
    grey: Tensor  # in half precision, to save memory

    @classmethod
    def from_batches(cls, batches: Iterable[Tensor]) -> "SearchImages":
        """From uint8 N x 3 x H x W."""
        parts = [(fine_structure(batch), alignment.to_greyscale(batch).half()) for batch in batches]
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def take(self, indices: Tensor) -> "SearchImages":
        return SearchImages(self.structures[indices], self.grey[indices])


class TrainingImageIndex:
    def __init__(self, images: SearchImages) -> None:
        self.images = images
        found = [alignment.detect_training_keypoints(grey.float()) for grey in images.grey.split(BLOCK)]
        self.keypoints = alignment.Keypoints.concatenate(found, 0)

    def nearest_whole(self, queries: SearchImages, groups: GroupIds | None = None) -> NearestMatches:
        training, found = self.images.structures.flatten(1), []
        for start in range(0, len(queries.structures), BLOCK):
            block = queries.structures[start : start + BLOCK]
            best, symmetries = block.new_zeros(len(block), len(training)), block.new_zeros(len(block), len(training))
            for symmetry in range(8):
                correlation = (apply_symmetry(block, symmetry).flatten(1) @ training.T).abs()
                symmetries.masked_fill_(correlation > best, symmetry)
                best = torch.maximum(best, correlation)
            similarity, index = best.masked_fill_(self._barred(groups, start, len(block)), 0).max(1)
            poses = _symmetry_poses()[symmetries.gather(1, index[:, None])[:, 0].long().cpu()]
            found.append(NearestMatches(similarity.clamp(max=1), index, poses))
        return NearestMatches.concatenate(found)

    def nearest_moved(self, queries: SearchImages, groups: GroupIds | None = None) -> NearestMatches:
        return NearestMatches.concatenate(
            self._moved(grey.float(), self._barred(groups, number * MOVED_BLOCK, len(grey)))
            for number, grey in enumerate(queries.grey.split(MOVED_BLOCK))
        )

    def _moved(self, grey: Tensor, barred: Tensor) -> NearestMatches:
        proposed = alignment.propose_poses(grey, self.keypoints, barred, PROPOSALS)
        images, poses, starts = (column.flatten(0, 1) for column in proposed)
        own, others = grey.repeat_interleave(PROPOSALS, 0), self.images.grey[images].float()
        poses = alignment.refine_poses(own, others, poses, starts)
        similarity, best = _similarity_in_overlap(own, others, poses).view(-1, PROPOSALS).max(1)
        chosen = best + PROPOSALS * torch.arange(len(grey), device=grey.device)
        return NearestMatches(similarity, images[chosen], poses[chosen])

    def _barred(self, groups: GroupIds | None, start: int, count: int) -> Tensor:
        if groups:
            return groups[0][start : start + count, None] == groups[1]
        return self.images.grey.new_zeros(count, len(self.images.grey), dtype=torch.bool)


def apply_symmetry(images: Tensor, symmetry: int) -> Tensor:
    """One of the square's eight symmetries, over the last two dimensions."""
    return torch.rot90(images.flip(-1) if symmetry >= 4 else images, symmetry % 4, (-2, -1))


def nearest_symmetry(pose: Tensor) -> tuple[int, Tensor]:
    """Return the symmetry that turns a matched training image most nearly upright, and the pose onto the result."""
    poses = _symmetry_poses() @ pose
    symmetry = int((poses[:, 0, 0] + poses[:, 1, 1] + poses.det().sign()).argmax())
    return symmetry, poses[symmetry]


def fine_structure(images: Tensor) -> Tensor:
    """From N x C x H x W of 0 to 255: grey images of unit length with local brightness and contrast divided out."""
    side = min(STRUCTURE_PX, images.shape[-1])
    places = torch.arange(side, device=images.device)
    window = functional.normalize(((places[:, None] - places).abs() <= 2).float(), p=1)

    def local_mean(x: Tensor) -> Tensor:
        return window @ x @ window.T

    grey = functional.adaptive_avg_pool2d(images.float().mean(1), side)
    detail = grey - local_mean(grey)
    energy = local_mean(detail.square())
    # Without the floor, noise on glass would weigh as much as tissue.
    return _unit_length(detail / (energy + 0.1 * energy.mean((1, 2), keepdim=True) + NOISE_FLOOR**2).sqrt(), 0.1 * side)


def copy_threshold(unseen: Tensor) -> float:
    """The similarity from which an image counts as copied, given how near unseen cases come."""
    nearest_unseen = float(unseen.quantile(UNSEEN_QUANTILE))
    return min(HIGHEST_THRESHOLD, nearest_unseen + MARGIN * (1 - nearest_unseen))


def _unit_length(images: Tensor, least: float) -> Tensor:
    """Those shorter than `least` are nearly blank, and stay short."""
    return images / torch.linalg.vector_norm(images, dim=(1, 2), keepdim=True).clamp(min=least)


def _similarity_in_overlap(grey: Tensor, others: Tensor, poses: Tensor) -> Tensor:
    redrawn, inside = alignment.warp_images(others[:, None], poses, alignment.ALIGNMENT_PX)
    inside = functional.avg_pool2d(inside.float(), alignment.ALIGNMENT_PX // STRUCTURE_PX) == 1
    first, second = (
        _unit_length(fine_structure(images) * inside, LEAST_OVERLAP**0.5) for images in (grey[:, None], redrawn)
    )
    widths = torch.linalg.svdvals(poses[:, :2, :2])
    plausible = (widths[:, 1] >= WIDTHS[0]) & (widths[:, 0] <= WIDTHS[1])
    return (first * second).sum((1, 2)).abs().clamp(max=1) * plausible


def _symmetry_poses() -> Tensor:
    """For each symmetry, the pose from an image to what `turned` makes of it."""
    flip, quarter = torch.diag(torch.tensor([-1.0, 1, 1])), torch.tensor([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]])
    return torch.stack([quarter.matrix_power(n % 4) @ flip.matrix_power(n // 4) for n in range(8)])
