"""Transforms of image batches on their device: flips, rotations, stain normalisation and stain jitter.

Images are N x 3 x H x W, of 0 to 255. The targets of stain normalisation are constants, so no patient shapes them.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from classify.settings import Normalisation

# The square's eight symmetries: the axes that are flipped, and whether the two are then transposed.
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

# The reference in common use with Macenko's method: the optical densities of haematoxylin and eosin in RGB, and the
# 99th percentiles of their concentrations.
REFERENCE_STAINS = ((0.5626, 0.7201, 0.4062), (0.2159, 0.8012, 0.5581))
REFERENCE_MAX_CONCENTRATIONS = (1.9705, 1.0308)
# Reinhard et al. (2001): cone responses from RGB, and the l-alpha-beta axes of their logarithms.
RGB_TO_LMS = ((0.3811, 0.5783, 0.0402), (0.1967, 0.7244, 0.0782), (0.0241, 0.1288, 0.8444))
LOG_LMS_TO_LAB = ((1, 1, 1), (1, 1, -2), (1, -1, 0))
# On those axes, the mean and std of the H&E tissue in OpenSlide's CMU-1-Small-Region.
REFERENCE_LAB_MEAN = (-1.46, -0.145, 0.058)
REFERENCE_LAB_STD = (0.78, 0.141, 0.036)

MIN_TISSUE_DENSITY = 0.25  # optical density, averaged over the channels; paler pixels are glass
MIN_TISSUE_FRACTION = 0.02  # a patch with less tissue is not normalised
SAMPLED_SIDE = 64  # a patch's stains are estimated from about this many pixels along each side


def random_flip_rotate(images: Tensor, rng: torch.Generator | None = None) -> Tensor:
    """Give each square image, N x C x H x W, one of the square's eight symmetries at random."""
    flips = torch.rand(3, len(images), 1, 1, 1, device=images.device, generator=rng) < 0.5
    images = torch.where(flips[0], images.flip(-1), images)
    images = torch.where(flips[1], images.flip(-2), images)
    return torch.where(flips[2], images.transpose(-1, -2), images)


def iter_orientations(images: Tensor, count: int) -> Iterator[Tensor]:
    """Yield the images under the first `count` of the eight symmetries, which start with the most unlike."""
    for flipped_axes, transposed in SYMMETRIES[:count]:
        oriented = images.flip(flipped_axes) if flipped_axes else images
        if transposed:
            oriented = oriented.transpose(-1, -2).contiguous(memory_format=torch.channels_last)
        yield oriented


def undo_orientation(images: Tensor, orientation: int) -> Tensor:
    """Invert the symmetry that `iter_orientations` yields at this index."""
    flipped_axes, transposed = SYMMETRIES[orientation]
    if transposed:
        images = images.transpose(-1, -2)
    return images.flip(flipped_axes)


class StainTransform(nn.Module):
    """Stain normalisation of each patch by itself, followed in training mode by stain jitter.

    Args:
        normalisation: The method, or "none".
        jitter: The largest fraction by which each stain's concentration is varied.
    """

    stains: Tensor  # the optical densities of haematoxylin, eosin and the residual, one in each row
    unmixing: Tensor  # the inverse of `stains`
    strongest: Tensor  # the reference's maximum concentrations
    cones: Tensor  # from RGB to LMS
    to_light: Tensor  # from LMS to RGB
    opponents: Tensor  # from log LMS to l-alpha-beta
    target: Tensor  # the reference's mean and std in l-alpha-beta

    def __init__(self, normalisation: Normalisation = "none", jitter: float = 0.0) -> None:
        super().__init__()
        self.normalisation = normalisation
        self.jitter = jitter
        stains = torch.tensor(REFERENCE_STAINS)
        residual = torch.linalg.cross(stains[0], stains[1])
        self.register_buffer("stains", torch.vstack([stains, residual / residual.norm()]))
        self.register_buffer("strongest", torch.tensor(REFERENCE_MAX_CONCENTRATIONS))
        self.register_buffer("cones", torch.tensor(RGB_TO_LMS))
        self.register_buffer("opponents", nn.functional.normalize(torch.tensor(LOG_LMS_TO_LAB).float()))
        self.register_buffer("unmixing", self.stains.inverse(), persistent=False)
        self.register_buffer("to_light", self.cones.inverse().T, persistent=False)
        self.register_buffer("target", torch.tensor([REFERENCE_LAB_MEAN, REFERENCE_LAB_STD]))

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """Return the transformed images in float32, still of 0 to 255."""
        with torch.autocast(images.device.type, enabled=False):
            images = images.float()
            if self.normalisation != "none":
                images = self._normalise(images)
            if self.training and self.jitter:
                images = self._jitter_stains(images)
            return images

    def _normalise(self, images: Tensor) -> Tensor:
        """Normalise the patches, leaving alone those with too little tissue or whose estimate fails."""
        stride = max(1, images.shape[-1] // SAMPLED_SIDE)
        sampled_density = _to_optical_density(images[..., ::stride, ::stride])
        is_tissue = sampled_density.mean(2, keepdim=True) > MIN_TISSUE_DENSITY
        method = self._normalise_macenko if self.normalisation == "macenko" else self._normalise_reinhard
        normalised = method(images, sampled_density, is_tissue)
        has_tissue = is_tissue.float().mean((1, 2)) >= MIN_TISSUE_FRACTION
        usable = has_tissue & normalised.isfinite().all((1, 2, 3))
        return torch.where(usable[:, None, None, None], normalised, images)

    def _normalise_macenko(self, images: Tensor, sampled_density: Tensor, is_tissue: Tensor) -> Tensor:
        """Follow Macenko et al. (2009): the stains are the extreme directions in the plane that the densities span."""
        tissue_density = sampled_density * is_tissue
        plane = torch.linalg.eigh(tissue_density.mT @ tissue_density).eigenvectors[..., [2, 1]]
        plane = plane * plane[..., :1].sum(1, keepdim=True).sign()  # the first axis points into the data
        along, across = (sampled_density @ plane).unbind(2)
        angles = torch.atan2(across, along).masked_fill(~is_tissue[..., 0], torch.nan)
        extremes = angles.nanquantile(angles.new_tensor([0.01, 0.99]), dim=1).T.nan_to_num()
        stains = torch.stack([extremes.cos(), extremes.sin()], 2) @ plane.mT
        # Haematoxylin goes first, and absorbs more red.
        stains = torch.where(stains[:, :1, :1] > stains[:, 1:, :1], stains, stains.flip(1))
        unmixing = torch.linalg.pinv(stains)
        concentrations = (sampled_density @ unmixing).masked_fill(~is_tissue, torch.nan)
        max_concentrations = concentrations.nanquantile(0.99, dim=1, keepdim=True)
        to_reference = unmixing * self.strongest / max_concentrations @ self.stains[:2]
        return _from_optical_density(_to_optical_density(images) @ to_reference, like=images)

    def _normalise_reinhard(self, images: Tensor, sampled_density: Tensor, is_tissue: Tensor) -> Tensor:
        """Follow Reinhard et al. (2001), but measure and move only tissue, or glass would turn pink."""
        target_mean, target_std = self.target
        mean, std = _masked_mean_and_std(self._to_lab(sampled_density), is_tissue)
        std = std.clamp(min=target_std / 3)
        density = _to_optical_density(images)
        lab = (self._to_lab(density) - mean) * target_std / std + target_mean
        transmittance = (lab @ self.opponents).exp() @ self.to_light
        normalised_density = -transmittance.clamp(min=1 / 256).log()
        tissue_weight = (density.mean(2, keepdim=True) * 2 / MIN_TISSUE_DENSITY - 1).clamp(0, 1)
        return _from_optical_density(torch.lerp(density, normalised_density, tissue_weight), like=images)

    def _jitter_stains(self, images: Tensor) -> Tensor:
        gains = 1 + self.jitter * (2 * torch.rand(len(images), 3, 1, device=images.device) - 1)
        mixing = self.unmixing @ (gains * self.stains)
        return _from_optical_density(_to_optical_density(images) @ mixing, like=images)

    def _to_lab(self, density: Tensor) -> Tensor:
        """Convert optical densities to Reinhard's l-alpha-beta."""
        return (torch.exp(-density) @ self.cones.T).log() @ self.opponents.T


def colour_moments(images: Tensor) -> Tensor:
    """Return each image's three channel means and then its three channel stds, N x 6."""
    # Sums down the columns are several times faster than `std_mean`.
    values = images.permute(0, 2, 3, 1).float().sub(128)  # centred, so that float32 sums 1,024 squares exactly
    pixels = values.shape[1] * values.shape[2]
    mean = values.sum(1).double().sum(1) / pixels
    sum_of_squares = values.square_().sum(1).double().sum(1)
    variance = (sum_of_squares - pixels * mean.square()).clamp(min=0) / (pixels - 1)
    return torch.cat([mean + 128, variance.sqrt()], 1).float()


def _to_optical_density(images: Tensor) -> Tensor:
    """Return the images' optical densities, N x pixels x 3."""
    pixels = images.permute(0, 2, 3, 1).flatten(1, 2)
    return -torch.log((pixels + 1) / 256)


def _from_optical_density(density: Tensor, like: Tensor) -> Tensor:
    """Return images shaped as `like`, from optical densities, N x pixels x 3."""
    pixels = (256 * torch.exp(-density) - 1).clamp(0, 255)
    return pixels.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


def _masked_mean_and_std(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and std of N x pixels x 3 values over the pixels in the mask, each N x 1 x 3."""
    count = mask.sum(1, keepdim=True).clamp(min=1)
    mean = (values * mask).sum(1, keepdim=True) / count
    residuals = (values - mean) * mask / count.sqrt()
    return mean, residuals.square().sum(1, keepdim=True).sqrt()
