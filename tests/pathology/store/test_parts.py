"""Parts are written without zarr, so zarr must read them, and damage must show."""

import numpy as np
import pytest
import zarr
from sample_data import write_small_slide

import wsi_ipf
from wsi_ipf.core.digests import pixel_digest
from wsi_ipf.pathology.slides.tiler import Patch
from wsi_ipf.pathology.store.parts import PIXELS_ARRAY, read_patch, write_pixels


@pytest.mark.parametrize(("count", "at_most"), [(1, 1), (3, 5), (16, 16), (17, 40), (35, 35)])
def test_zarr_reads_what_was_written(count, at_most, tmp_path):
    pixels = np.random.default_rng(count).integers(0, 256, (count, 3, 8, 8), np.uint8).transpose(0, 2, 3, 1)
    digests = write_pixels(tmp_path, (Patch(patch, pixel_digest(patch)) for patch in pixels), at_most, 8)["digest"]
    np.testing.assert_array_equal(zarr.open_array(tmp_path / PIXELS_ARRAY, mode="r")[:], pixels)
    np.testing.assert_array_equal(read_patch(tmp_path, count - 1, 8, digests[-1]), pixels[-1])


def test_a_lost_chunk_is_noticed(tmp_path):
    store = wsi_ipf.tile(write_small_slide(tmp_path / "a.svs"), tmp_path / "store", size=16).store
    next(store.path.glob("parts/*/pixels.zarr/c/0/0/0/0")).unlink()
    with pytest.raises(wsi_ipf.InputError, match="missing or damaged"):
        store.view().load()
