"""The agreement of two readers."""

import numpy as np
import pytest

from wsi_ipf.ct.ila.report import weighted_kappa

pytestmark = pytest.mark.slow


def test_weighted_kappa_by_hand():
    # They are 1/6 of a grade apart on average, and would be 17/18 by chance.
    assert weighted_kappa(np.array([0, 0, 1, 1, 2, 2]), np.array([0, 0, 0, 1, 2, 2])).value == pytest.approx(14 / 17)
