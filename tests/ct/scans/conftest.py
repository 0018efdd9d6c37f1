"""The scans that the tests of the readers write in each format."""

import numpy as np
import pytest
from sample_scans import fibrotic_phantom, small_scan, subsample


@pytest.fixture(scope="module")
def scan():
    """24 slices of a healthy chest."""
    return small_scan(24)


@pytest.fixture(scope="module")
def anisotropic_scan():
    """12 noisy slices of a fibrotic chest, whose pixels are not square."""
    _, scan = fibrotic_phantom()
    return subsample(scan, np.s_[14:26, ::3, ::2])
