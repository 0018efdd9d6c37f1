"""Quality metrics of a synthetic set: kernel and Frechet distances, precision, recall and fixed patterns.

The first four compare two sets of feature vectors, N x width, as distributions.

A fixed pattern is what a generator draws at the same place in every image, under any flip or quarter turn. Tissue lies
anywhere, so the mean of many patches is flat. Each image is first averaged over the square's eight symmetries, which
makes a pattern the same however the image was oriented. What then stays in the mean is fixed.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional

from gan.alignment import band_pass
from gan.memorisation import NOISE_FLOOR, apply_symmetry

NEIGHBOURS = 3  # the k of precision and recall
MIN_SET_SIZE = NEIGHBOURS + 1

PATTERN_SIDES = (64, 32, 16)  # patterns are sought at three scales
PATTERN_BAND_PX = (0.7, 2.5)  # the sigmas of the band-pass filter
PATTERN_P_VALUE = 3e-7  # one-sided, for each of about 2,000 places and colours
STANDARD_ERRORS_OVER_REAL = 3


class DistributionMetrics(NamedTuple):
    """How near one set of feature vectors is to a reference set."""

    kernel_distance: float
    frechet_distance: float
    precision: float
    recall: float


def compare_distributions(reference: Tensor, other: Tensor) -> DistributionMetrics:
    """Measure a set of feature vectors against a reference set.

    All metrics but the kernel distance depend on the sets' sizes, so compare only those from equal sizes.
    """
    reference = reference.double()
    other = other.double()
    return DistributionMetrics(
        kernel_distance=kernel_distance(reference, other),
        frechet_distance=frechet_distance(reference, other),
        precision=manifold_coverage(other, by=reference),
        recall=manifold_coverage(reference, by=other),
    )


def kernel_distance(first: Tensor, second: Tensor) -> float:
    """Return the unbiased squared MMD under KID's cubic kernel (Binkowski et al. 2018), which can fall just below 0."""

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.T / a.shape[1] + 1) ** 3

    def mean_within(a: Tensor) -> Tensor:
        return kernel(a, a).fill_diagonal_(0).sum() / (len(a) * (len(a) - 1))

    return float(mean_within(first) + mean_within(second) - 2 * kernel(first, second).mean())


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the squared Frechet distance between Gaussians fitted to the sets, as in FID.

    It is exact even with fewer vectors than dimensions.
    """
    a = _covariance_factor(first)
    b = _covariance_factor(second)
    covariance_term = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    mean_term = (first.mean(0) - second.mean(0)).square().sum()
    return float(mean_term + covariance_term)


def _covariance_factor(vectors: Tensor) -> Tensor:
    """Return a matrix R for which R.T @ R is the vectors' covariance."""
    return torch.linalg.qr((vectors - vectors.mean(0)) / (len(vectors) - 1) ** 0.5).R


def manifold_coverage(points: Tensor, by: Tensor) -> float:
    """Return the fraction of points that lie on the manifold of `by` (Kynkaanniemi et al. 2019).

    That manifold is the union of the balls that reach from each vector to its third nearest neighbour.
    """
    radii = torch.cdist(by, by).kthvalue(NEIGHBOURS + 1).values
    covered = (torch.cdist(points, by) <= radii).any(1)
    return float(covered.double().mean())


class FixedPattern(NamedTuple):
    """The strongest pattern that is too clear to be chance, and that real patches do not share."""

    strength: float  # in standard deviations of real tissue; 0 if there is none
    x: float  # one of its eight places, in fractions of the side
    y: float


def downsample_batches(batches: Iterable[Tensor]) -> Tensor:
    """Return uint8 batches, N x 3 x H x W, as one float tensor of at most the largest side that is searched."""
    return torch.cat([_downsample(batch.float(), PATTERN_SIDES[0]) for batch in batches])


def find_fixed_pattern(synthetic: Tensor, real: Tensor) -> FixedPattern:
    """Return the synthetic set's strongest fixed pattern. Both sets are as `downsample_batches` returns them."""
    synthetic = _drop_duplicates(synthetic)  # they would count as evidence again; they cost recall instead
    if len(synthetic) < 2:
        return FixedPattern(0, 0, 0)
    return max(_find_at_one_scale(_downsample(synthetic, side), _downsample(real, side)) for side in PATTERN_SIDES)


def _find_at_one_scale(synthetic: Tensor, real: Tensor) -> FixedPattern:
    """Return the strongest pixel of the synthetic mean that differs significantly from both 0 and the real mean."""
    side = synthetic.shape[-1]
    # The outermost pixels are left out: resizing gives some real cases a dark edge.
    synthetic = band_pass(synthetic[..., 1:-1, 1:-1], *PATTERN_BAND_PX)
    real = band_pass(real[..., 1:-1, 1:-1], *PATTERN_BAND_PX)
    whitening = _whitening_matrix(real)
    mean, error = _symmetric_mean(synthetic, whitening)
    real_mean, real_error = _symmetric_mean(real, whitening)
    critical_t = float(stats.t.isf(PATTERN_P_VALUE, len(synthetic) - 1))
    significant = mean.abs() > critical_t * error
    # A pattern of the scanner's, such as dust or shading, is no fault of the generator.
    excess = mean.sign() * (mean - real_mean)
    beyond_real = excess > STANDARD_ERRORS_OVER_REAL * error.hypot(real_error)
    strengths = torch.minimum(mean.abs(), excess).where(significant & beyond_real, 0).amax(0)
    row, column = divmod(int(strengths.argmax()), len(strengths))
    return FixedPattern(float(strengths.max()), x=(column + 1.5) / side, y=(row + 1.5) / side)


def _whitening_matrix(real: Tensor) -> Tensor:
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


def _drop_duplicates(images: Tensor) -> Tensor:
    thumbnails = _downsample(images, PATTERN_SIDES[-1]).flatten(1).cpu().numpy()
    index_by_content = {thumbnail.tobytes(): index for index, thumbnail in enumerate(thumbnails)}
    return images[list(index_by_content.values())]


def _downsample(images: Tensor, max_side: int) -> Tensor:
    return functional.adaptive_avg_pool2d(images, min(max_side, images.shape[-1]))
