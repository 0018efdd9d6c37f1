"""The statistics that many splits share."""

import numpy as np
import torch

from classify.cross_validation import CaseCovariances


def test_a_subsets_covariance_is_the_mean_of_its_cases_own():
    rng = np.random.default_rng(0)
    bags = [torch.from_numpy(rng.normal(2, 1, (patches, 12))).float() for patches in (1, 2, 5, 40, 2, 9)]
    cases = np.array([0, 1, 3, 5])
    expected = np.mean([np.cov(bags[case].double().numpy(), rowvar=False, bias=True) for case in cases[1:]], 0) * 3 / 4
    np.testing.assert_allclose(CaseCovariances(bags).moments_of(cases).within, expected, atol=1e-10)
