"""Finding what a generator draws at the same place in every image, under any flip or quarter turn.

Tissue lies anywhere, so the mean of many patches is flat. Each image is first averaged over the square's eight
symmetries, which makes a pattern the same however the image was turned. What then stays in the mean is fixed.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional

from gan.alignment import band_pass
from gan.memorisation import FLAT, turned

SIDES = (64, 32, 16)  # patterns are sought at three scales
FINE_PX, COARSE_PX = 0.7, 2.5  # of the band-pass filter
P_VALUE = 3e-7  # one-sided, for each of about 2,000 places and colours
STANDARD_ERRORS_OVER_REAL = 3


class FixedPattern(NamedTuple):
    """The strongest pattern that is too clear to be chance, and that real patches do not share."""

    strength: float  # in standard deviations of real tissue; 0 if there is none
    x: float  # one of its eight places, in shares of the side
    y: float


def reduced(batches: Iterable[Tensor]) -> Tensor:
    """Return uint8 batches, N x 3 x H x W, as one float tensor of at most the largest side that is searched."""
    return torch.cat([_pooled(batch.float(), SIDES[0]) for batch in batches])


def fixed_pattern(synthetic: Tensor, real: Tensor) -> FixedPattern:
    """Return the synthetic set's strongest fixed pattern. Both sets are as `reduced` gives them."""
    synthetic = _distinct(synthetic)  # repeats would count as evidence again; they cost recall instead
    if len(synthetic) < 2:
        return FixedPattern(0, 0, 0)
    return max(_at_one_scale(_pooled(synthetic, side), _pooled(real, side)) for side in SIDES)


def _distinct(images: Tensor) -> Tensor:
    thumbnails = _pooled(images, SIDES[-1]).flatten(1).cpu().numpy()
    one_of_each = {thumbnail.tobytes(): number for number, thumbnail in enumerate(thumbnails)}
    return images[list(one_of_each.values())]


def _pooled(images: Tensor, side: int) -> Tensor:
    return functional.adaptive_avg_pool2d(images, min(side, images.shape[-1]))


def _at_one_scale(synthetic: Tensor, real: Tensor) -> FixedPattern:
    side = synthetic.shape[-1]
    # The outermost pixels are left out: resizing gives some real cases a dark edge.
    synthetic, real = (band_pass(images[..., 1:-1, 1:-1], FINE_PX, COARSE_PX) for images in (synthetic, real))
    whitening = _whitening(real)
    mean, error = _symmetric_mean(synthetic, whitening)
    real_mean, real_error = _symmetric_mean(real, whitening)
    significant = mean.abs() > float(stats.t.isf(P_VALUE, len(synthetic) - 1)) * error
    # A pattern of the scanner's, such as dust or shading, is no fault of the generator.
    excess = mean.sign() * (mean - real_mean)
    beyond_real = excess > STANDARD_ERRORS_OVER_REAL * error.hypot(real_error)
    strengths = torch.minimum(mean.abs(), excess).where(significant & beyond_real, 0).amax(0)
    row, column = divmod(int(strengths.argmax()), len(strengths))
    return FixedPattern(float(strengths.max()), (column + 1.5) / side, (row + 1.5) / side)


def _whitening(real: Tensor) -> Tensor:
    """Return the 3 x 3 matrix that gives tissue's colours unit variance, so that a rare colour stands out."""
    pixels = real.transpose(0, 1).flatten(1)
    variances, axes = torch.linalg.eigh(pixels @ pixels.T / pixels.shape[1])
    return (axes / (variances + FLAT**2).sqrt()).T


def _symmetric_mean(images: Tensor, whitening: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean over images and symmetries, 3 x H x W, and its standard error."""
    whitened = torch.einsum("ij,njyx->niyx", whitening, images)
    symmetric = torch.zeros_like(whitened)
    for symmetry in range(8):
        symmetric += turned(whitened, symmetry) / 8
    std, mean = torch.std_mean(symmetric, 0)
    return mean, std / len(images) ** 0.5
