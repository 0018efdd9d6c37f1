"""Parts are written without zarr, so zarr must read them."""

import numpy as np
import pytest
import zarr

from wsi_ipf.core.digests import pixel_digest
from wsi_ipf.pathology.slides.tiler import Patch
from wsi_ipf.pathology.store.parts import PIXELS_ARRAY, read_patch, write_pixels


@pytest.mark.parametrize(("count", "at_most"), [(1, 1), (3, 5), (16, 16), (17, 40), (35, 35)])
def test_zarr_reads_what_was_written(count, at_most, tmp_path):
    pixels = np.random.default_rng(count).integers(0, 256, (count, 3, 8, 8), np.uint8).transpose(0, 2, 3, 1)
    digests = write_pixels(tmp_path, (Patch(one, pixel_digest(one)) for one in pixels), at_most, 8)["digest"]
    np.testing.assert_array_equal(zarr.open_array(tmp_path / PIXELS_ARRAY, mode="r")[:], pixels)
    np.testing.assert_array_equal(read_patch(tmp_path, count - 1, 8, digests[-1]), pixels[-1])
