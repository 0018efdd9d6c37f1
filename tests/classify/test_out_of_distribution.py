"""The Mahalanobis reference, against SciPy and on drawn features."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from classify.out_of_distribution import MahalanobisReference


def draw_cases(count, seed, shift=0.0):
    """Return bags that vary much along their first feature, and little along the others."""
    rng = torch.Generator().manual_seed(seed)
    spread = torch.tensor([5.0, *[1.0] * 29])
    return [
        (torch.randn(21, 30, generator=rng) + torch.randn(30, generator=rng) / 3) * spread + shift for _ in range(count)
    ]


def test_the_distance_is_scipys_mahalanobis():
    reference = MahalanobisReference.fit(draw_cases(8, seed=0), torch.arange(8) % 2, quantile=0.5, margin=1)
    covariance, std = reference.statistics.shrunk_covariance()
    (bag,) = draw_cases(1, seed=1)
    precision = np.linalg.inv(covariance * std * std[:, None])
    expected = np.median(cdist(bag, reference.statistics.mean[None], "mahalanobis", VI=precision)) / np.sqrt(30)
    assert reference.distance(bag) * reference.reach == pytest.approx(expected)


@pytest.mark.parametrize("cases", [2, 5, 24])
def test_unseen_cases_lie_at_the_reach_over_its_margin_and_shifted_ones_beyond_it(cases):
    reference = MahalanobisReference.fit(draw_cases(cases, seed=0), torch.arange(cases) % 2, quantile=0.5, margin=2)
    unseen = [reference.distance(bag) for bag in draw_cases(30, seed=1)]
    assert np.median(unseen) == pytest.approx(0.5, abs=0.1)
    assert min(reference.distance(bag) for bag in draw_cases(30, seed=2, shift=4)) > 1
