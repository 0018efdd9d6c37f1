"""Quality metrics of a synthetic set: kernel and Frechet distances, precision, recall and fixed patterns."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional

from gan.alignment import band_pass
from gan.memorisation import NOISE_FLOOR, apply_symmetry

NEIGHBOURS = 3
MIN_SET_SIZE = NEIGHBOURS + 1

PATTERN_SIDES = (64, 32, 16)  # patterns are sought at three scales
FINE_PX, COARSE_PX = 0.7, 2.5  # of the band-pass filter
P_VALUE = 3e-7  # one-sided, for each of about 2,000 places and colours
STANDARD_ERRORS_OVER_REAL = 3


class DistributionMetrics(NamedTuple):
    kernel_distance: float
    frechet_distance: float
    precision: float
    recall: float


def compare_distributions(reference: Tensor, other: Tensor) -> DistributionMetrics:
    """All but the kernel distance depend on the sets' sizes, so compare only figures from equal sizes."""
    reference, other = reference.double(), other.double()
    return DistributionMetrics(
        kernel_distance(reference, other),
        frechet_distance(reference, other),
        manifold_coverage(other, by=reference),
        manifold_coverage(reference, by=other),
    )


def kernel_distance(first: Tensor, second: Tensor) -> float:
    """The unbiased squared MMD under the cubic kernel of Binkowski et al. (2018). It can fall just below zero."""

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.T / a.shape[1] + 1) ** 3

    def within(a: Tensor) -> Tensor:
        return kernel(a, a).fill_diagonal_(0).sum() / (len(a) * (len(a) - 1))

    return float(within(first) + within(second) - 2 * kernel(first, second).mean())


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Squared, between Gaussians fitted to the sets. Exact with fewer vectors than dimensions too."""
    a, b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5).R for x in (first, second))
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return float((first.mean(0) - second.mean(0)).square().sum() + spread)


def manifold_coverage(points: Tensor, by: Tensor) -> float:
    """The share of points inside a ball that reaches from one of `by` to its third neighbour (Kynkaanniemi 2019)."""
    radii = torch.cdist(by, by).kthvalue(NEIGHBOURS + 1).values
    return float((torch.cdist(points, by) <= radii).any(1).double().mean())


class FixedPattern(NamedTuple):
    """The strongest pattern that is too clear to be chance, and that real patches do not share."""

    strength: float  # in standard deviations of real tissue; 0 if there is none
    x: float  # one of its eight places, in shares of the side
    y: float


def downsample_batches(batches: Iterable[Tensor]) -> Tensor:
    """Return uint8 batches, N x 3 x H x W, as one float tensor of at most the largest side that is searched."""
    return torch.cat([_pooled(batch.float(), PATTERN_SIDES[0]) for batch in batches])


def find_fixed_pattern(synthetic: Tensor, real: Tensor) -> FixedPattern:
    """Return the synthetic set's strongest fixed pattern. Both sets are as `reduced` gives them."""
    synthetic = _distinct(synthetic)  # repeats would count as evidence again; they cost recall instead
    if len(synthetic) < 2:
        return FixedPattern(0, 0, 0)
    return max(_at_one_scale(_pooled(synthetic, side), _pooled(real, side)) for side in PATTERN_SIDES)


def _distinct(images: Tensor) -> Tensor:
    thumbnails = _pooled(images, PATTERN_SIDES[-1]).flatten(1).cpu().numpy()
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
    return (axes / (variances + NOISE_FLOOR**2).sqrt()).T


def _symmetric_mean(images: Tensor, whitening: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean over images and symmetries, 3 x H x W, and its standard error."""
    whitened = torch.einsum("ij,njyx->niyx", whitening, images)
    symmetric = torch.zeros_like(whitened)
    for symmetry in range(8):
        symmetric += apply_symmetry(whitened, symmetry) / 8
    std, mean = torch.std_mean(symmetric, 0)
    return mean, std / len(images) ** 0.5
