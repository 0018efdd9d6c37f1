"""The real patches' codes, and the Gaussian mixture that stands in for them once training is over."""

import torch
from torch import Tensor, nn

MAX_COMPONENTS = 8  # for each class
MIN_COMPONENT_PATCHES = 16  # so that no component describes a single patch
KMEANS_ITERATIONS = 10


class CodeMixture(nn.Module):
    """A Gaussian mixture of codes for each class. A class with too few patches keeps the standard normal."""

    cumulative: Tensor  # the components' cumulative weights, classes x components
    means: Tensor
    roots: Tensor  # the Cholesky factors of the covariances

    def __init__(self, classes: int, length: int) -> None:
        super().__init__()
        self.register_buffer("cumulative", torch.ones(classes, MAX_COMPONENTS))
        self.register_buffer("means", torch.zeros(classes, MAX_COMPONENTS, length))
        self.register_buffer("roots", torch.eye(length).repeat(classes, MAX_COMPONENTS, 1, 1))

    def fit(self, codes: Tensor, classes: Tensor, sampling_weights: Tensor, noise: float) -> None:
        """Fit the codes as training shows them: each by its sampling weight, and with noise of std `noise`."""
        for class_index in range(len(self.means)):
            in_class = classes == class_index
            class_codes = codes[in_class].double()
            weights = sampling_weights[in_class]
            if len(class_codes) < MIN_COMPONENT_PATCHES:
                continue
            clusters = cluster_codes(class_codes, weights)
            mixture_weights = torch.stack([weights[rows].sum() for rows in clusters]) / weights.sum()
            self.cumulative[class_index, : len(clusters) - 1] = mixture_weights.cumsum(0)[:-1]
            for component, rows in enumerate(clusters):
                # A case's only patch is drawn often, and would otherwise be most of its component.
                max_weight = weights[rows].topk(MIN_COMPONENT_PATCHES).values[-1]
                mean, covariance = _mean_and_covariance(class_codes[rows], weights[rows].minimum(max_weight))
                noisy_covariance = covariance + noise**2 * torch.eye(len(mean))
                self.means[class_index, component] = mean
                self.roots[class_index, component] = torch.linalg.cholesky(noisy_covariance)

    def forward(self, normal: Tensor, classes: Tensor) -> Tensor:
        """Return codes from N x (1 + length) standard normal numbers, of which the first picks the component."""
        uniform = torch.special.ndtr(normal[:, :1])
        components = (uniform > self.cumulative[classes]).sum(1)
        return self.means[classes, components] + (self.roots[classes, components] * normal[:, None, 1:]).sum(2)


def pca_codes(features: Tensor, sampling_weights: Tensor, length: int) -> Tensor:
    """Return each row's first `length` principal components, whitened. Those that the rows do not span are zero."""
    mean, covariance = _mean_and_covariance(features.double(), sampling_weights)
    variances, axes = torch.linalg.eigh(covariance)
    variances = variances.flip(-1)[:length]
    axes = axes.flip(-1)[:, :length]
    spanned = variances > 1e-6 * variances[0] + 1e-12
    whitening = torch.where(spanned, variances.rsqrt(), 0)
    return ((features - mean) @ axes * whitening).float()


def cluster_codes(codes: Tensor, sampling_weights: Tensor) -> list[Tensor]:
    """Return the row indices of up to MAX_COMPONENTS clusters, by bisecting k-means.

    The cluster with the most inertia is split for as long as both halves can be large enough.
    """

    def inertia(rows: Tensor) -> float:
        _, covariance = _mean_and_covariance(codes[rows], sampling_weights[rows])
        return float(sampling_weights[rows].sum() * covariance.trace())

    divisible = [torch.arange(len(codes))]
    too_small: list[Tensor] = []
    while divisible and len(divisible) + len(too_small) < MAX_COMPONENTS:
        divisible.sort(key=inertia)
        rows = divisible.pop()
        if len(rows) < 2 * MIN_COMPONENT_PATCHES:
            too_small.append(rows)
        else:
            divisible += [rows[half] for half in _bisect(codes[rows])]
    return divisible + too_small


def _bisect(codes: Tensor) -> tuple[Tensor, ...]:
    """Split rows by 2-means, started along the principal axis, moving the boundary where a half would be too small."""
    centred = codes - codes.mean(0)
    principal_axis = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
    position = centred @ principal_axis
    for _ in range(KMEANS_ITERATIONS):
        cut = int((position < 0).sum().clamp(MIN_COMPONENT_PATCHES, len(codes) - MIN_COMPONENT_PATCHES))
        halves = position.argsort(stable=True).tensor_split([cut])
        low, high = (centred[half].mean(0) for half in halves)
        position = (centred - (low + high) / 2) @ (high - low)
    return halves


def _mean_and_covariance(rows: Tensor, sampling_weights: Tensor) -> tuple[Tensor, Tensor]:
    probabilities = (sampling_weights / sampling_weights.sum()).to(rows.dtype)
    mean = probabilities @ rows
    centred = rows - mean
    return mean, centred.T * probabilities @ centred
