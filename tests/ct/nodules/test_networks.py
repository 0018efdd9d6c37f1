"""The regions of interest, and the detectors that take them."""

import numpy as np
import pytest

from wsi_ipf.ct.nodules.networks import build_detector, extract_rois
from wsi_ipf.ct.scans.scan import Scan


def blank_scan(spacing=(2, 1, 1), **fields):
    return Scan(np.zeros((20, 60, 60), np.int16), np.array(spacing, float), np.zeros(3), np.eye(3), **fields)


@pytest.mark.parametrize("name", ["alexnet", "googlenet"])
def test_a_region_holds_three_adjacent_slices(name):
    scan = blank_scan((2, 0.7, 0.7))
    scan.hu[:] = -1024
    scan.hu[11, 20:22, 40:42] = 300
    images = extract_rois(scan, scan.index_to_lps([[10, 20.5, 40.5]]))
    assert np.argwhere(images[0]).tolist() == [[0, 31, 31], [0, 31, 32], [0, 32, 31], [0, 32, 32]]
    assert build_detector(name, 64).probabilities(images).shape == (1,)
