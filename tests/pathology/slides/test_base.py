"""The arithmetic that all readers share."""

import numpy as np
import pytest

from wsi_ipf.pathology.slides.base import composite_on_white, level_downsample


@pytest.mark.parametrize(
    ("full_size", "level_size", "expected"),
    [
        ((72201, 59603), (18050, 14900), 4),
        ((72200, 59600), (1128, 931), 64),
        ((1000, 500), (334, 167), 3),
        ((1000, 500), (400, 200), 2.5),
    ],
)
def test_a_rounded_level_keeps_its_whole_downsample(full_size, level_size, expected):
    assert level_downsample(full_size, level_size) == expected


def test_transparent_pixels_turn_white():
    rgba = np.array([[[0, 0, 0, 0], [10, 20, 30, 255], [55, 55, 55, 51]]], np.uint8)
    assert composite_on_white(rgba).tolist() == [[[255] * 3, [10, 20, 30], [215] * 3]]
