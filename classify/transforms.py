"""Transforms of image batches on their device: flips, rotations, stain normalisation and stain jitter."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from classify.settings import Normalisation

# The axes that are flipped, and whether the two are then exchanged.
SYMMETRIES = (
    ((), False),
    ((-1, -2), True),
    ((-1, -2), False),
    ((), True),
    ((-1,), False),
    ((-2,), False),
    ((-1,), True),
    ((-2,), True),
)

# Optical densities in RGB, and 99th percentiles of concentration: the reference in common use with Macenko's method.
REFERENCE_STAINS = ((0.5626, 0.7201, 0.4062), (0.2159, 0.8012, 0.5581))
STRONGEST = (1.9705, 1.0308)
# Reinhard et al. (2001): cone responses from RGB, and the opponent axes of their logarithms.
CONES = ((0.3811, 0.5783, 0.0402), (0.1967, 0.7244, 0.0782), (0.0241, 0.1288, 0.8444))
OPPONENTS = ((1, 1, 1), (1, 1, -2), (1, -1, 0))
# On those axes, the mean and deviation of the H&E tissue in OpenSlide's CMU-1-Small-Region.
TISSUE_MEAN, TISSUE_DEVIATION = (-1.46, -0.145, 0.058), (0.78, 0.141, 0.036)
TISSUE_DENSITY = 0.25  # mean over the channels; paler pixels are glass
LEAST_TISSUE = 0.02  # of a patch; with less, it is left as it is
SAMPLED_SIDE = 64


def random_flip_rotate(images: Tensor, random: torch.Generator | None = None) -> Tensor:
    """Give each square image, N x C x H x W, one of the square's eight symmetries, whatever its class."""
    coins = torch.rand(3, len(images), 1, 1, 1, device=images.device, generator=random) < 0.5
    images = torch.where(coins[0], images.flip(-1), images)
    images = torch.where(coins[1], images.flip(-2), images)
    return torch.where(coins[2], images.transpose(-1, -2), images)


def iter_orientations(images: Tensor, count: int) -> Iterator[Tensor]:
    """The first `count` of the square's eight symmetries, in an order that starts with the most unlike."""
    for flipped, transposed in SYMMETRIES[:count]:
        turned = images.flip(flipped) if flipped else images
        yield turned.transpose(-1, -2).contiguous(memory_format=torch.channels_last) if transposed else turned


def undo_orientation(images: Tensor, orientation: int) -> Tensor:
    """Undoes the one of `orientations` that has this number."""
    flipped, transposed = SYMMETRIES[orientation]
    return (images.transpose(-1, -2) if transposed else images).flip(flipped)


def _density(images: Tensor) -> Tensor:
    """N x pixels x 3."""
    return -torch.log((images.permute(0, 2, 3, 1).flatten(1, 2) + 1) / 256)


def _images(density: Tensor, like: Tensor) -> Tensor:
    return (256 * torch.exp(-density) - 1).clamp(0, 255).unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


def _sample(images: Tensor) -> tuple[Tensor, Tensor]:
    """Some pixels' densities, and which are tissue."""
    step = max(1, images.shape[-1] // SAMPLED_SIDE)
    density = _density(images[..., ::step, ::step])
    return density, density.mean(2, keepdim=True) > TISSUE_DENSITY


def _moments(values: Tensor, tissue: Tensor) -> tuple[Tensor, Tensor]:
    """The tissue's mean, and its pixels' departures from it, whose squares sum to the variance."""
    count = tissue.sum(1, keepdim=True).clamp(min=1)
    mean = (values * tissue).sum(1, keepdim=True) / count
    return mean, (values - mean) * tissue / count.sqrt()


class StainTransform(nn.Module):
    """Normalises each patch by itself. In training mode, it then varies each stain's strength by up to `jitter`."""

    stains: Tensor
    unmixing: Tensor
    to_light: Tensor
    strongest: Tensor
    cones: Tensor
    opponents: Tensor
    target: Tensor

    def __init__(self, normalisation: Normalisation = "none", jitter: float = 0.0) -> None:
        super().__init__()
        self.normalisation, self.jitter = normalisation, jitter
        stains = torch.tensor(REFERENCE_STAINS)
        residue = torch.linalg.cross(stains[0], stains[1])
        self.register_buffer("stains", torch.vstack([stains, residue / residue.norm()]))
        self.register_buffer("strongest", torch.tensor(STRONGEST))
        self.register_buffer("cones", torch.tensor(CONES))
        self.register_buffer("opponents", nn.functional.normalize(torch.tensor(OPPONENTS).float()))
        self.register_buffer("unmixing", self.stains.inverse(), persistent=False)
        self.register_buffer("to_light", self.cones.inverse().T, persistent=False)
        self.register_buffer("target", torch.tensor([TISSUE_MEAN, TISSUE_DEVIATION]))

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            images = images.float()
            if self.normalisation != "none":
                sampled, tissue = _sample(images)
                method = self._macenko if self.normalisation == "macenko" else self._reinhard
                changed = method(images, sampled, tissue)
                usable = (tissue.float().mean((1, 2)) >= LEAST_TISSUE) & changed.isfinite().all((1, 2, 3))
                images = torch.where(usable[:, None, None, None], changed, images)
            if self.training and self.jitter:
                strengths = 1 + self.jitter * (2 * torch.rand(len(images), 3, 1, device=images.device) - 1)
                mixing = self.unmixing @ (strengths * self.stains)
                images = _images(_density(images) @ mixing, images)
            return images

    def _macenko(self, images: Tensor, sampled: Tensor, tissue: Tensor) -> Tensor:
        """Macenko et al. (2009): the stains are the extreme directions in the plane that the densities span."""
        weighted = sampled * tissue
        plane = torch.linalg.eigh(weighted.mT @ weighted).eigenvectors[..., [2, 1]]
        plane = plane * plane[..., :1].sum(1, keepdim=True).sign()  # the first axis points into the data
        along, across = (sampled @ plane).unbind(2)
        angles = torch.atan2(across, along).masked_fill(~tissue[..., 0], torch.nan)
        extremes = angles.nanquantile(angles.new_tensor([0.01, 0.99]), dim=1).T.nan_to_num()
        found = torch.stack([extremes.cos(), extremes.sin()], 2) @ plane.mT
        # Haematoxylin absorbs more red.
        found = torch.where(found[:, :1, :1] > found[:, 1:, :1], found, found.flip(1))
        unmixing = torch.linalg.pinv(found)
        strongest = (sampled @ unmixing).masked_fill(~tissue, torch.nan).nanquantile(0.99, dim=1, keepdim=True)
        return _images(_density(images) @ (unmixing * self.strongest / strongest @ self.stains[:2]), images)

    def _reinhard(self, images: Tensor, sampled: Tensor, tissue: Tensor) -> Tensor:
        """Only tissue is measured and moved, or glass would turn pink."""
        density = _density(images)
        mean, departures = _moments(self.opponent_colours(sampled), tissue)
        deviation = departures.square().sum(1, keepdim=True).sqrt().clamp(min=self.target[1] / 3)
        moved = (self.opponent_colours(density) - mean) * self.target[1] / deviation + self.target[0]
        light = (moved @ self.opponents).exp() @ self.to_light
        stained = (density.mean(2, keepdim=True) * 2 / TISSUE_DENSITY - 1).clamp(0, 1)
        return _images(torch.lerp(density, -light.clamp(min=1 / 256).log(), stained), images)

    def opponent_colours(self, density: Tensor) -> Tensor:
        return (torch.exp(-density) @ self.cones.T).log() @ self.opponents.T


def colour_moments(images: Tensor) -> Tensor:
    """The mean and deviation of each channel. Sums down the columns are several times faster than `std_mean`."""
    values = images.permute(0, 2, 3, 1).float().sub(128)  # centred, so that float32 sums 1,024 squares exactly
    count = values.shape[1] * values.shape[2]
    mean = values.sum(1).double().sum(1) / count
    squares = values.square_().sum(1).double().sum(1)
    variance = (squares - count * mean.square()).clamp(min=0) / (count - 1)
    return torch.cat([mean + 128, variance.sqrt()], 1).float()
