"""The real patches' codes, and the distribution that stands in for them once training is over."""

import torch
from torch import Tensor, nn

COMPONENTS = 8  # for each class, at most
LEAST_PATCHES = 16  # behind a component, so that none describes a single patch
ROUNDS = 10  # of k-means


def pca_codes(features: Tensor, sampling_weights: Tensor, length: int) -> Tensor:
    """Each row's first principal components, whitened. Those that the rows do not span are zero."""
    mean, covariance = _moments(features.double(), sampling_weights)
    variances, axes = (part.flip(-1)[..., :length] for part in torch.linalg.eigh(covariance))
    spanned = variances > 1e-6 * variances[0] + 1e-12
    return ((features - mean) @ axes * torch.where(spanned, variances.rsqrt(), 0)).float()


def cluster_codes(codes: Tensor, sampling_weights: Tensor) -> list[Tensor]:
    """Up to COMPONENTS groups of row numbers, by halving the most spread group while both halves are large enough."""
    divisible, final = [torch.arange(len(codes))], list[Tensor]()
    while divisible and len(divisible) + len(final) < COMPONENTS:
        divisible.sort(
            key=lambda rows: float(
                sampling_weights[rows].sum() * _moments(codes[rows], sampling_weights[rows])[1].trace()
            )
        )
        rows = divisible.pop()
        if len(rows) < 2 * LEAST_PATCHES:
            final.append(rows)
        else:
            divisible += [rows[half] for half in _halves(codes[rows])]
    return divisible + final


def _halves(codes: Tensor) -> tuple[Tensor, ...]:
    """Two-means, started along the main axis, with the border moved where a side would be too small."""
    centred = codes - codes.mean(0)
    position = centred @ torch.linalg.eigh(centred.T @ centred)[1][:, -1]
    for _ in range(ROUNDS):
        cut = int((position < 0).sum().clamp(LEAST_PATCHES, len(codes) - LEAST_PATCHES))
        halves = position.argsort(stable=True).tensor_split([cut])
        low, high = (centred[half].mean(0) for half in halves)
        position = (centred - (low + high) / 2) @ (high - low)
    return halves


def _moments(rows: Tensor, sampling_weights: Tensor) -> tuple[Tensor, Tensor]:
    shares = (sampling_weights / sampling_weights.sum()).to(rows.dtype)
    mean = shares @ rows
    return mean, (rows - mean).T * shares @ (rows - mean)


class CodeMixture(nn.Module):
    """A Gaussian mixture of codes for each class. A class with too few patches keeps the standard normal."""

    cumulative: Tensor  # the components' chances
    means: Tensor
    roots: Tensor  # of the covariances

    def __init__(self, classes: int, length: int) -> None:
        super().__init__()
        self.register_buffer("cumulative", torch.ones(classes, COMPONENTS))
        self.register_buffer("means", torch.zeros(classes, COMPONENTS, length))
        self.register_buffer("roots", torch.eye(length).repeat(classes, COMPONENTS, 1, 1))

    def fit(self, codes: Tensor, classes: Tensor, sampling_weights: Tensor, noise: float) -> None:
        """To the codes as training shows them: each by its chance, and with its noise."""
        for number in range(len(self.means)):
            own, weights = codes[classes == number].double(), sampling_weights[classes == number]
            if len(own) < LEAST_PATCHES:
                continue
            groups = cluster_codes(own, weights)
            shares = torch.stack([weights[rows].sum() for rows in groups]) / weights.sum()
            self.cumulative[number, : len(groups) - 1] = shares.cumsum(0)[:-1]
            for component, rows in enumerate(groups):
                # A case's only patch is drawn often, and would otherwise be most of its component.
                ceiling = weights[rows].topk(LEAST_PATCHES).values[-1]
                mean, covariance = _moments(own[rows], weights[rows].minimum(ceiling))
                self.means[number, component] = mean
                self.roots[number, component] = torch.linalg.cholesky(covariance + noise**2 * torch.eye(len(mean)))

    def forward(self, normal: Tensor, classes: Tensor) -> Tensor:
        """Codes from N x (1 + length) standard normal numbers, of which the first picks the component."""
        components = (torch.special.ndtr(normal[:, :1]) > self.cumulative[classes]).sum(1)
        return self.means[classes, components] + (self.roots[classes, components] * normal[:, None, 1:]).sum(2)
