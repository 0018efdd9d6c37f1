"""The search for the training image that a generated one is nearest to, by the layout of its fine structure.

There are two searches. One compares whole images under the square's eight symmetries. The other finds copies that
were also moved: shifted, cropped, rescaled or rotated by any angle. It tries far more poses, so unrelated images come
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

BATCH_SIZE = 512
MOVED_BATCH_SIZE = 64
PROPOSALS = 6  # poses that are refined for each query
MIN_OVERLAP = 0.4  # of the image; a match over less counts in proportion
FIELD_OF_VIEW_RANGE = (0.4, 1.7)  # of a plausible copy, in widths of the training image

UNSEEN_QUANTILE = 0.99
THRESHOLD_MARGIN = 1 / 3  # of the way from the nearest unseen images to a perfect match
MAX_THRESHOLD = 0.9

GroupIds = tuple[Tensor, Tensor]  # of the queries and of the training images; images of one group never match


class NearestMatches(NamedTuple):
    """Each query's nearest training image."""

    similarity: Tensor  # 0 to 1
    nearest: Tensor  # the training image's index
    pose: Tensor  # from the query's coordinates to the training image's; see `alignment`

    @classmethod
    def concatenate(cls, parts: Iterable["NearestMatches"]) -> "NearestMatches":
        """Join the matches of several batches, on the CPU."""
        return cls(*(torch.cat(tensors).cpu() for tensors in zip(*parts, strict=True)))


class SearchImages(NamedTuple):
    """Images in the two reduced forms that the searches compare."""

    structures: Tensor  # from `fine_structure`
    grey: Tensor  # from `alignment.to_greyscale`, in half precision to save memory

    @classmethod
    def from_batches(cls, batches: Iterable[Tensor]) -> "SearchImages":
        """Reduce batches of uint8 images, N x 3 x H x W."""
        parts = [(fine_structure(batch), alignment.to_greyscale(batch).half()) for batch in batches]
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))

    def take(self, indices: Tensor) -> "SearchImages":
        """Return the images at these indices."""
        return SearchImages(self.structures[indices], self.grey[indices])


class TrainingImageIndex:
    """The training images and their keypoints, ready for both searches."""

    def __init__(self, images: SearchImages) -> None:
        self.images = images
        batches = [alignment.detect_training_keypoints(grey.float()) for grey in images.grey.split(BATCH_SIZE)]
        self.keypoints = alignment.Keypoints.concatenate(batches, dim=0)

    def nearest_whole(self, queries: SearchImages, groups: GroupIds | None = None) -> NearestMatches:
        """Match whole queries under the square's eight symmetries, never within one of the `groups`."""
        training = self.images.structures.flatten(1)
        matches = []
        for start in range(0, len(queries.structures), BATCH_SIZE):
            batch = queries.structures[start : start + BATCH_SIZE]
            best = batch.new_zeros(len(batch), len(training))
            best_symmetries = torch.zeros_like(best)
            for symmetry in range(8):
                correlation = (apply_symmetry(batch, symmetry).flatten(1) @ training.T).abs()
                best_symmetries.masked_fill_(correlation > best, symmetry)
                best = torch.maximum(best, correlation)
            best.masked_fill_(self._excluded_pairs(groups, start, len(batch)), 0)
            similarity, nearest = best.max(1)
            symmetries = best_symmetries.gather(1, nearest[:, None])[:, 0].long().cpu()
            matches.append(NearestMatches(similarity.clamp(max=1), nearest, _symmetry_poses()[symmetries]))
        return NearestMatches.concatenate(matches)

    def nearest_moved(self, queries: SearchImages, groups: GroupIds | None = None) -> NearestMatches:
        """Match queries under any shift, crop, scale and rotation, never within one of the `groups`."""
        matches = []
        for index, grey in enumerate(queries.grey.split(MOVED_BATCH_SIZE)):
            excluded = self._excluded_pairs(groups, index * MOVED_BATCH_SIZE, len(grey))
            matches.append(self._match_moved(grey.float(), excluded))
        return NearestMatches.concatenate(matches)

    def _match_moved(self, grey: Tensor, excluded: Tensor) -> NearestMatches:
        """Refine every proposed pose for one batch of queries, and keep each query's best."""
        proposals = alignment.propose_poses(grey, self.keypoints, excluded, PROPOSALS)
        indices, poses, keypoints = (tensor.flatten(0, 1) for tensor in proposals)
        queries = grey.repeat_interleave(PROPOSALS, 0)
        candidates = self.images.grey[indices].float()
        poses = alignment.refine_poses(queries, candidates, poses, keypoints)
        similarity, best = _similarity_in_overlap(queries, candidates, poses).view(-1, PROPOSALS).max(1)
        best_rows = best + PROPOSALS * torch.arange(len(grey), device=grey.device)
        return NearestMatches(similarity, indices[best_rows], poses[best_rows])

    def _excluded_pairs(self, groups: GroupIds | None, start: int, count: int) -> Tensor:
        """Return a mask, `count` queries from `start` x training images, of the pairs that share a group."""
        if not groups:
            return self.images.grey.new_zeros(count, len(self.images.grey), dtype=torch.bool)
        query_groups, training_groups = groups
        return query_groups[start : start + count, None] == training_groups


def copy_threshold(unseen: Tensor) -> float:
    """Return the similarity from which an image counts as copied, given the similarities of unseen cases' images."""
    nearest_unseen = float(unseen.quantile(UNSEEN_QUANTILE))
    return min(MAX_THRESHOLD, nearest_unseen + THRESHOLD_MARGIN * (1 - nearest_unseen))


def fine_structure(images: Tensor) -> Tensor:
    """Return small grey images of unit length, with local brightness and contrast normalised away.

    The images are N x C x H x W, of 0 to 255.
    """
    side = min(STRUCTURE_PX, images.shape[-1])
    positions = torch.arange(side, device=images.device)
    is_neighbour = (positions[:, None] - positions).abs() <= 2
    box_filter = functional.normalize(is_neighbour.float(), p=1)

    def local_mean(x: Tensor) -> Tensor:
        return box_filter @ x @ box_filter.T

    grey = functional.adaptive_avg_pool2d(images.float().mean(1), side)
    detail = grey - local_mean(grey)
    energy = local_mean(detail.square())
    # Without the floor, noise on glass would weigh as much as tissue.
    contrast = (energy + 0.1 * energy.mean((1, 2), keepdim=True) + NOISE_FLOOR**2).sqrt()
    return _normalise(detail / contrast, min_norm=0.1 * side)


def apply_symmetry(images: Tensor, symmetry: int) -> Tensor:
    """Apply one of the square's eight symmetries, 0 to 7, over the last two dimensions."""
    if symmetry >= 4:
        images = images.flip(-1)
    return torch.rot90(images, symmetry % 4, (-2, -1))


def nearest_symmetry(pose: Tensor) -> tuple[int, Tensor]:
    """Return the symmetry that sets a matched training image most nearly upright, and the pose onto the result."""
    poses = _symmetry_poses() @ pose
    uprightness = poses[:, 0, 0] + poses[:, 1, 1] + poses.det().sign()
    symmetry = int(uprightness.argmax())
    return symmetry, poses[symmetry]


def _symmetry_poses() -> Tensor:
    """Return, for each symmetry, the pose from an image to what `apply_symmetry` makes of it."""
    flip = torch.diag(torch.tensor([-1.0, 1, 1]))
    quarter_turn = torch.tensor([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]])
    return torch.stack([quarter_turn.matrix_power(index % 4) @ flip.matrix_power(index // 4) for index in range(8)])


def _similarity_in_overlap(queries: Tensor, candidates: Tensor, poses: Tensor) -> Tensor:
    """Return the correlation of each pair's fine structure where they overlap, or 0 for an implausible pose."""
    warped, inside = alignment.warp_images(candidates[:, None], poses, alignment.ALIGNMENT_PX)
    overlap = functional.avg_pool2d(inside.float(), alignment.ALIGNMENT_PX // STRUCTURE_PX) == 1
    query_structure = _normalise(fine_structure(queries[:, None]) * overlap, min_norm=MIN_OVERLAP**0.5)
    warped_structure = _normalise(fine_structure(warped) * overlap, min_norm=MIN_OVERLAP**0.5)
    scales = torch.linalg.svdvals(poses[:, :2, :2])
    plausible = (scales[:, 1] >= FIELD_OF_VIEW_RANGE[0]) & (scales[:, 0] <= FIELD_OF_VIEW_RANGE[1])
    return (query_structure * warped_structure).sum((1, 2)).abs().clamp(max=1) * plausible


def _normalise(images: Tensor, min_norm: float) -> Tensor:
    """Scale images to unit length. Those whose norm is below `min_norm` are nearly blank, and stay short."""
    return images / torch.linalg.vector_norm(images, dim=(1, 2), keepdim=True).clamp(min=min_norm)
