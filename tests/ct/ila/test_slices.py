"""The inclusion criteria of `ct ila`, and the grades of slices."""

import numpy as np
import pytest
from sample_data import write_table

from wsi_ipf import InputError
from wsi_ipf.ct.ila.slices import exclusion_reasons, read_slice_grades
from wsi_ipf.ct.scans.scan import AcquisitionInfo, Scan


def blank_scan(spacing=(2, 1, 1), **fields):
    return Scan(np.zeros((20, 60, 60), np.int16), np.array(spacing, float), np.zeros(3), np.eye(3), **fields)


@pytest.mark.parametrize(
    ("scan", "reason"),
    [
        (blank_scan((3, 1, 1)), "3 mm thick"),
        (blank_scan(acquisition=AcquisitionInfo((1.0,))), "more than they are thick"),
        (blank_scan(acquisition=AcquisitionInfo((2.0, 2.5))), "differ in thickness"),
        (blank_scan(stored_as="LIP"), "not axial"),
        *[
            (blank_scan(acquisition=AcquisitionInfo(kernel=name)), name)
            for name in ("B70f", "LUNG", "Bl57d", "FC51", "YB")
        ],
    ],
)
def test_each_rule_of_eligibility_gives_its_reason(scan, reason):
    (message,) = exclusion_reasons(scan, "")
    assert reason in message
    assert not any(exclusion_reasons(blank_scan(), kernel) for kernel in ("", "B31f", "STANDARD", "FC08", "Br40d", "B"))


def test_slice_labels_go_by_position(tmp_path):
    path = write_table(
        tmp_path / "s.csv", [(-2, -6.4, "No-ILA"), (-6, "", "ila"), (-9.5, "", 1.0)], ("Z", "To Z", "label")
    )
    assert read_slice_grades(path, "a", -2.0 * np.arange(6)).tolist() == [-1, 0, 0, 2, -1, 1]
    with pytest.raises(InputError, match="not its number"):
        read_slice_grades(path, "a", 100 - 2.0 * np.arange(6))
