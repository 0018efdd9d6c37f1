"""Affine registration of greyscale images: keypoint matches propose a pose, and Lucas-Kanade steps refine it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ALIGNMENT_PX = 64
REACHES = (0.4, 0.6, 0.9, 1.5, 3.0)  # how far from the starting point each step of alignment looks

KEYPOINT_PX, RADIUS_PX, SAMPLES_ACROSS = 1.5, 9.0, 11  # at SIDE, before any zoom
TRAINING_KEYPOINTS, QUERY_KEYPOINTS = 32, 4
ZOOMS = tuple(2 ** (step / 4) for step in range(-2, 5))  # how much larger a copy may show the tissue
RIVALS = 4
CPU_CELLS, GPU_CELLS = 2**19, 2**28  # of the table of similarities at one time


def to_greyscale(images: Tensor) -> Tensor:
    """From uint8 N x 3 x H x W to N x SIDE x SIDE."""
    grey = images.float().mean(1, keepdim=True)
    return functional.interpolate(grey, (ALIGNMENT_PX, ALIGNMENT_PX), mode="bicubic", antialias=True)[:, 0]


def band_pass(images: Tensor, fine_px: float, coarse_px: float) -> Tensor:
    """The difference of two Gaussian blurs."""
    places = torch.arange(images.shape[-1], device=images.device)

    def blurred(deviation: float) -> Tensor:
        distances = (places[:, None] - places).abs() / deviation
        weights = (-0.5 * distances.square()).masked_fill(distances > 4, -torch.inf).softmax(1)
        return weights @ images @ weights.T

    return blurred(fine_px) - blurred(coarse_px)


def pixel_centres(side: int, device: torch.device) -> Tensor:
    """Row by row, as x, y and 1."""
    steps = (2 * torch.arange(side, device=device) + 1) / side - 1
    return functional.pad(torch.cartesian_prod(steps, steps).flip(1), (0, 1), value=1)


def warp_images(images: Tensor, poses: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """N x C x H x W, redrawn in the coordinates that the poses start from, and which pixels fall inside them."""
    points = (poses[:, :2] @ pixel_centres(side, images.device).T).unflatten(2, (side, side))
    redrawn = functional.grid_sample(images, points.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)
    return redrawn, torch.maximum(points[:, 0].abs(), points[:, 1].abs()) <= 1


def refine_poses(images: Tensor, others: Tensor, poses: Tensor, starts: Tensor) -> Tensor:
    """Better poses from images to others, by the inverse compositional steps of Baker and Matthews (2004).

    Each pose need only be right near its point in `starts`.
    """
    side = ALIGNMENT_PX // 2
    centres = pixel_centres(side, images.device)
    target = band_pass(functional.avg_pool2d(images, 2), 0.7, 2.5)
    down, across = (slope.flatten(1)[:, None] * side / 2 for slope in torch.gradient(target, dim=(1, 2)))
    jacobian = torch.cat([across * centres.T, down * centres.T], 1)
    target, distances = target.flatten(1), torch.cdist(starts, centres[:, :2])
    for reach in REACHES:
        redrawn, inside = warp_images(others[:, None], poses, side)
        found = band_pass(redrawn[:, 0], 0.7, 2.5).flatten(1)
        weights = inside.flatten(1) * (1 - distances / reach).clamp(min=0)
        # The copy may have another contrast, or the opposite one.
        gain = ((weights * target.square()).sum(1) / ((weights * found.square()).sum(1) + 1e-6)).sqrt()
        gain = gain * (weights * target * found).sum(1).sign()
        weighted = jacobian * weights[:, None]
        normal = weighted @ jacobian.mT
        damping = (1e-4 * normal.diagonal(dim1=1, dim2=2).sum(1) + 1e-3)[:, None, None]
        error = (gain[:, None] * found - target)[..., None]
        step = torch.linalg.solve(normal + damping * torch.eye(6, device=images.device), weighted @ error)
        change = functional.pad(step.view(-1, 2, 3).clamp(-0.2, 0.2), (0, 0, 0, 1))
        poses = poses @ (torch.eye(3, device=images.device) + change).inverse()
    return poses


class Keypoints(NamedTuple):
    descriptors: Tensor  # images x landmarks x samples, of unit length
    frames: Tensor  # images x landmarks x 3 x 3

    @classmethod
    def concatenate(cls, parts: list["Keypoints"], dim: int) -> "Keypoints":
        return cls(*(torch.cat(column, dim) for column in zip(*parts, strict=True)))


class PoseProposals(NamedTuple):
    """Several for each image."""

    images: Tensor  # which training image
    poses: Tensor  # rough, from the image's coordinates to that one's
    keypoints: Tensor  # the point of the image near which the pose holds


def detect_training_keypoints(grey: Tensor) -> Keypoints:
    return _detect_keypoints(grey, 1.0, TRAINING_KEYPOINTS, mirrored=False)


def propose_poses(grey: Tensor, training: Keypoints, barred: Tensor, count: int) -> PoseProposals:
    """`barred` is images x training images, and true for the pairs that must not match."""
    own = Keypoints.concatenate([_detect_keypoints(grey, zoom, QUERY_KEYPOINTS, mirrored=True) for zoom in ZOOMS], 1)
    by_image = _best_in_each_image(own.descriptors, training.descriptors).masked_fill_(barred[:, None], -1)
    best = by_image.topk(min(RIVALS, by_image.shape[-1]))
    # A plain edge resembles many images, and a copied spot just one.
    chosen = (2 * best.values[..., 0] - best.values.mean(-1)).topk(count).indices
    rows = torch.arange(len(grey), device=grey.device)[:, None]
    images = best.indices[rows, chosen, 0]
    spots = (training.descriptors[images] @ own.descriptors[rows, chosen, :, None])[..., 0].argmax(-1)
    frames = own.frames[rows, chosen]
    return PoseProposals(images, training.frames[images, spots] @ frames.inverse(), frames[..., :2, 2])


def _best_in_each_image(own: Tensor, training: Tensor) -> Tensor:
    """Images x their landmarks x training images."""
    flat = own.flatten(0, 1)
    at_once = max(1, (GPU_CELLS if own.is_cuda else CPU_CELLS) // (len(flat) * training.shape[1]))
    best = [(some.flatten(0, 1) @ flat.T).unflatten(0, some.shape[:2]).amax(1) for some in training.split(at_once)]
    return torch.cat(best).T.unflatten(0, own.shape[:2]).contiguous()


def _detect_keypoints(grey: Tensor, zoom: float, count: int, mirrored: bool) -> Keypoints:
    spots = band_pass(grey, KEYPOINT_PX * zoom, 2 * KEYPOINT_PX * zoom)
    centres, signs = _strongest(spots, count, margin=round(0.8 * RADIUS_PX * zoom))
    radius, disc = 2 * RADIUS_PX * zoom / ALIGNMENT_PX, _disc(grey.device)

    around = _sampled(grey[:, None], centres[:, :, None] + radius * disc) * signs[..., None]
    x, y = (around @ (disc * (1 - disc.square().sum(1, keepdim=True)).clamp(min=0))).unbind(-1)
    angle = torch.atan2(y, x)
    frames = torch.eye(3, device=grey.device).repeat(*angle.shape, 1, 1)
    turns = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).unflatten(-1, (2, 2))
    frames[..., :2, :2], frames[..., :2, 2] = radius * turns, centres
    if mirrored:
        frames = torch.cat([frames, frames * frames.new_tensor([1, -1, 1])], 1)
        signs = signs.repeat(1, 2)

    detail = band_pass(grey, 0.6 * KEYPOINT_PX * zoom, 1.5 * KEYPOINT_PX * zoom)
    points = disc @ frames[..., :2, :2].mT + frames[..., None, :2, 2]
    samples = _sampled(detail[:, None], points) * signs[..., None]
    samples = samples - samples.mean(-1, keepdim=True)
    # The root keeps the spot itself, which all landmarks share, from outweighing its surroundings.
    return Keypoints(functional.normalize(samples.sign() * samples.abs().sqrt(), dim=-1), frames)


def _strongest(spots: Tensor, count: int, margin: int) -> tuple[Tensor, Tensor]:
    """The places of the highest peaks and deepest pits, to a fraction of a pixel, and which of the two they are."""
    strength = spots.abs()
    window = strength[:, margin - 1 : 1 - margin or None, margin - 1 : 1 - margin or None]
    rows = torch.maximum(torch.maximum(window[:, :-2], window[:, 1:-1]), window[:, 2:])
    highest = torch.maximum(torch.maximum(rows[..., :-2], rows[..., 1:-1]), rows[..., 2:])
    inner = window[:, 1:-1, 1:-1]
    places = (inner * (inner == highest)).flatten(1).topk(count).indices
    y, x = places // inner.shape[-1] + margin, places % inner.shape[-1] + margin
    image = torch.arange(len(spots), device=spots.device)[:, None]

    def summit(before: Tensor, after: Tensor) -> Tensor:
        """Of the parabola through three neighbours."""
        bend = (2 * strength[image, y, x] - before - after).clamp(min=1e-6)
        return ((after - before) / (2 * bend)).clamp(-0.5, 0.5)

    across = x + summit(strength[image, y, x - 1], strength[image, y, x + 1])
    down = y + summit(strength[image, y - 1, x], strength[image, y + 1, x])
    return (2 * torch.stack([across, down], -1) + 1) / ALIGNMENT_PX - 1, spots[image, y, x].sign()


def _disc(device: torch.device) -> Tensor:
    steps = torch.linspace(-1, 1, SAMPLES_ACROSS, device=device)
    points = torch.cartesian_prod(steps, steps)
    return points[points.square().sum(1) <= 1.001]


def _sampled(images: Tensor, points: Tensor) -> Tensor:
    return functional.grid_sample(images, points, padding_mode="border", align_corners=False)[:, 0]
