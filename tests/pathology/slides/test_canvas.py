"""The canvas's cache of decoded tiles."""

import numpy as np
import pytest
from sample_data import stain_texture
from sample_slides import tile_into_patches, write_aperio_pyramid

from wsi_ipf.pathology.slides import canvas

pytestmark = pytest.mark.slow


def test_a_small_cache_changes_nothing(tmp_path, monkeypatch):
    path = write_aperio_pyramid(tmp_path / "a.svs", stain_texture(1403, 843, grain=12), mpp=1.76)
    expected = tile_into_patches(path, tmp_path / "first", size=140, workers=1)
    monkeypatch.setattr(canvas, "CACHE_BYTES", 1)
    np.testing.assert_equal(tile_into_patches(path, tmp_path / "second", size=140, workers=5), expected)
