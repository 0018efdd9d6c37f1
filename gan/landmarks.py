"""Proposing which training image a shifted, turned or rescaled image shows, by spots that look alike in both.

A landmark is a dark or light spot, often a nucleus. Its frame is an affine map from a unit disc to the image, turned
towards the brighter side, so the same spot has the same description however the image lies. Coordinates are those
of `grid_sample`: -1 to 1 across the image.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gan.alignment import SIDE, band_pass

SPOT_PX, RADIUS_PX, SAMPLES_ACROSS = 1.5, 9.0, 11  # at SIDE, before any zoom
TRAINING_SPOTS, QUERY_SPOTS = 32, 4
ZOOMS = tuple(2 ** (step / 4) for step in range(-2, 5))  # how much larger a copy may show the tissue
RIVALS = 4
CPU_CELLS, GPU_CELLS = 2**19, 2**28  # of the table of similarities at one time


class Landmarks(NamedTuple):
    descriptions: Tensor  # images x landmarks x samples, of unit length
    frames: Tensor  # images x landmarks x 3 x 3

    @classmethod
    def joined(cls, parts: list["Landmarks"], dim: int) -> "Landmarks":
        return cls(*(torch.cat(column, dim) for column in zip(*parts, strict=True)))


class Proposals(NamedTuple):
    """Several for each image."""

    images: Tensor  # which training image
    poses: Tensor  # rough, from the image's coordinates to that one's
    landmarks: Tensor  # the point of the image near which the pose holds


def of_training(grey: Tensor) -> Landmarks:
    return _landmarks(grey, 1.0, TRAINING_SPOTS, mirrored=False)


def proposals(grey: Tensor, training: Landmarks, barred: Tensor, count: int) -> Proposals:
    """`barred` is images x training images, and true for the pairs that must not match."""
    own = Landmarks.joined([_landmarks(grey, zoom, QUERY_SPOTS, mirrored=True) for zoom in ZOOMS], 1)
    by_image = _best_in_each_image(own.descriptions, training.descriptions).masked_fill_(barred[:, None], -1)
    best = by_image.topk(min(RIVALS, by_image.shape[-1]))
    # A plain edge resembles many images, and a copied spot just one.
    chosen = (2 * best.values[..., 0] - best.values.mean(-1)).topk(count).indices
    rows = torch.arange(len(grey), device=grey.device)[:, None]
    images = best.indices[rows, chosen, 0]
    spots = (training.descriptions[images] @ own.descriptions[rows, chosen, :, None])[..., 0].argmax(-1)
    frames = own.frames[rows, chosen]
    return Proposals(images, training.frames[images, spots] @ frames.inverse(), frames[..., :2, 2])


def _best_in_each_image(own: Tensor, training: Tensor) -> Tensor:
    """Images x their landmarks x training images."""
    flat = own.flatten(0, 1)
    at_once = max(1, (GPU_CELLS if own.is_cuda else CPU_CELLS) // (len(flat) * training.shape[1]))
    best = [(some.flatten(0, 1) @ flat.T).unflatten(0, some.shape[:2]).amax(1) for some in training.split(at_once)]
    return torch.cat(best).T.unflatten(0, own.shape[:2]).contiguous()


def _landmarks(grey: Tensor, zoom: float, count: int, mirrored: bool) -> Landmarks:
    spots = band_pass(grey, SPOT_PX * zoom, 2 * SPOT_PX * zoom)
    centres, signs = _strongest(spots, count, margin=round(0.8 * RADIUS_PX * zoom))
    radius, disc = 2 * RADIUS_PX * zoom / SIDE, _disc(grey.device)

    around = _sampled(grey[:, None], centres[:, :, None] + radius * disc) * signs[..., None]
    x, y = (around @ (disc * (1 - disc.square().sum(1, keepdim=True)).clamp(min=0))).unbind(-1)
    angle = torch.atan2(y, x)
    frames = torch.eye(3, device=grey.device).repeat(*angle.shape, 1, 1)
    turns = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).unflatten(-1, (2, 2))
    frames[..., :2, :2], frames[..., :2, 2] = radius * turns, centres
    if mirrored:
        frames = torch.cat([frames, frames * frames.new_tensor([1, -1, 1])], 1)
        signs = signs.repeat(1, 2)

    detail = band_pass(grey, 0.6 * SPOT_PX * zoom, 1.5 * SPOT_PX * zoom)
    points = disc @ frames[..., :2, :2].mT + frames[..., None, :2, 2]
    samples = _sampled(detail[:, None], points) * signs[..., None]
    samples = samples - samples.mean(-1, keepdim=True)
    # The root keeps the spot itself, which all landmarks share, from outweighing its surroundings.
    return Landmarks(functional.normalize(samples.sign() * samples.abs().sqrt(), dim=-1), frames)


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
    return (2 * torch.stack([across, down], -1) + 1) / SIDE - 1, spots[image, y, x].sign()


def _disc(device: torch.device) -> Tensor:
    steps = torch.linspace(-1, 1, SAMPLES_ACROSS, device=device)
    points = torch.cartesian_prod(steps, steps)
    return points[points.square().sum(1) <= 1.001]


def _sampled(images: Tensor, points: Tensor) -> Tensor:
    return functional.grid_sample(images, points, padding_mode="border", align_corners=False)[:, 0]
