"""A scan prints briefly, and ITK's lack of memory is told from a bad file."""

import numpy as np
import pytest

from wsi_ipf.ct.scans.scan import Scan, itk_memory_errors


def test_a_scan_prints_its_grid_and_not_its_voxels():
    scan = Scan(np.zeros((30, 64, 80), np.int16), np.array([1.25, 0.703125, 0.703125]), np.zeros(3), np.eye(3), "RAS")
    assert repr(scan) == "Scan(30 x 64 x 80 voxels of 1.25 x 0.703 x 0.703 mm along z, y and x, stored as RAS)"


@pytest.mark.parametrize(
    ("message", "error_type"),
    [
        ("ITK ERROR: Failed to allocate memory for image.", MemoryError),
        ("ITK ERROR: File cannot be read: scan.mha for reading.\nReason: Cannot allocate memory", RuntimeError),
    ],
)
def test_an_errno_left_by_an_earlier_call_is_no_lack_of_memory(message, error_type):
    with pytest.raises(error_type), itk_memory_errors():
        raise RuntimeError(message)
