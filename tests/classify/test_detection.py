"""The interval of false positives per scan."""

import numpy as np
import pytest

from classify.detection import rate_per_scan

pytestmark = pytest.mark.slow


def test_the_rate_of_false_findings_is_covered_when_they_come_in_clumps():
    counts = np.random.default_rng(0).negative_binomial(0.5, 0.2, (500, 10)).astype(float)  # 2 a scan
    rates = [rate_per_scan(row, scans=np.ones(10)) for row in counts]
    assert np.mean([rate.low <= 2 <= rate.high for rate in rates]) >= 0.93
