"""The real patches' codes, and their Gaussian mixture."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from gan.projected import codes


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_codes_are_the_whitened_principal_components():
    features = torch.randn(200, 6) * torch.arange(1, 7) + 5
    expected = PCA(3, whiten=True).fit_transform(features.numpy()) * (200 / 199) ** 0.5
    np.testing.assert_allclose(codes.pca_codes(features, torch.ones(200), 3).abs(), abs(expected), atol=1e-3)


@pytest.mark.parametrize("features", [torch.ones(1, 9), torch.ones(5, 9), torch.eye(9)[:3]])
def test_patches_that_span_few_directions_get_zeros_for_the_rest(features):
    patch_codes = codes.pca_codes(features, torch.ones(len(features)), 4)
    assert patch_codes.isfinite().all()
    assert not patch_codes[:, 2:].any()


@pytest.mark.parametrize("count", [16, 31, 32, 100, 30_000])
def test_no_component_rests_on_few_patches_however_odd_they_are(count):
    rows = torch.randn(count, 4)
    rows[:2] += 1000
    clusters = codes.cluster_codes(rows, torch.ones(count))
    assert min(map(len, clusters)) >= codes.MIN_COMPONENT_PATCHES
    assert sorted(torch.cat(clusters).tolist()) == list(range(count))


def test_the_mixture_draws_modes_by_their_sampling_weights_and_says_nothing_of_a_small_class():
    rows = torch.cat([torch.randn(300, 2) - 10, torch.randn(300, 2) + 10, torch.full((3, 2), 50.0)])
    classes = (torch.arange(603) >= 600).long()
    sampling_weights = torch.where(torch.arange(603) < 300, 3.0, 1.0)
    mixture = codes.CodeMixture(2, 2)
    mixture.fit(rows, classes, sampling_weights, noise=0.5)
    normal = torch.randn(20_000, 3)
    samples = mixture(normal, torch.zeros(20_000, dtype=torch.long))
    low = samples[samples[:, 0] < 0]
    assert len(low) / len(samples) == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(low.var(0), rows[:300].var(0) + 0.25, rtol=0.05, atol=0)
    torch.testing.assert_close(mixture(normal, torch.ones(20_000, dtype=torch.long)), normal[:, 1:])


def test_a_patch_that_is_drawn_very_often_is_still_a_small_part_of_its_component():
    rows = torch.zeros(20, 2)
    rows[0] = 1
    sampling_weights = torch.ones(20)
    sampling_weights[0] = 1000
    mixture = codes.CodeMixture(1, 2)
    mixture.fit(rows, torch.zeros(20), sampling_weights, noise=0.3)
    assert 0 < mixture.means.max() <= 1 / codes.MIN_COMPONENT_PATCHES
