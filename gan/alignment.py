"""Lining one grey image up with another.

A pose is a 3 x 3 affine map from one image's coordinates to the other's, which run from -1 to 1 as in `grid_sample`.
"""

import torch
from torch import Tensor
from torch.nn import functional

SIDE = 64
REACHES = (0.4, 0.6, 0.9, 1.5, 3.0)  # how far from the starting point each step of alignment looks


def grey_of(images: Tensor) -> Tensor:
    """From uint8 N x 3 x H x W to N x SIDE x SIDE."""
    grey = images.float().mean(1, keepdim=True)
    return functional.interpolate(grey, (SIDE, SIDE), mode="bicubic", antialias=True)[:, 0]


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


def seen_through(images: Tensor, poses: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """N x C x H x W, redrawn in the coordinates that the poses start from, and which pixels fall inside them."""
    points = (poses[:, :2] @ pixel_centres(side, images.device).T).unflatten(2, (side, side))
    redrawn = functional.grid_sample(images, points.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)
    return redrawn, torch.maximum(points[:, 0].abs(), points[:, 1].abs()) <= 1


def refined(images: Tensor, others: Tensor, poses: Tensor, starts: Tensor) -> Tensor:
    """Better poses from images to others, by the inverse compositional steps of Baker and Matthews (2004).

    Each pose need only be right near its point in `starts`.
    """
    side = SIDE // 2
    centres = pixel_centres(side, images.device)
    target = band_pass(functional.avg_pool2d(images, 2), 0.7, 2.5)
    down, across = (slope.flatten(1)[:, None] * side / 2 for slope in torch.gradient(target, dim=(1, 2)))
    jacobian = torch.cat([across * centres.T, down * centres.T], 1)
    target, distances = target.flatten(1), torch.cdist(starts, centres[:, :2])
    for reach in REACHES:
        redrawn, inside = seen_through(others[:, None], poses, side)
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
