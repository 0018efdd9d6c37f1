"""The ILA score of `ct patterns`."""

import numpy as np

from wsi_ipf.ct.patterns.method import is_confidently_interstitial


def test_doubt_about_the_kind_of_interstitial_change_does_not_empty_the_ila_score():
    normal, reticular, scar, emphysema = np.eye(8)[[0, 2, 4, 7]]
    points = np.array([reticular, (reticular + scar) / 2, 0.9 * reticular + 0.1 * normal, emphysema])
    assert list(is_confidently_interstitial(points, of_any_kind=True)) == [True, True, False, False]
    assert list(is_confidently_interstitial(points, of_any_kind=False)) == [True, False, False, False]
