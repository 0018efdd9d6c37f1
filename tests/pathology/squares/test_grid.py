"""Which squares count as tissue, and smoothing over their neighbours."""

import numpy as np
import pytest
import shapely
from sample_data import GLASS, tissue_on_glass
from sample_findings import MPP, TISSUE_BOX, write_outlines
from scipy.ndimage import gaussian_filter

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.squares.grid import ImageSquares, SquareGrid


def store_of(folder, pixels, **options):
    write_svs(folder / "slide.svs", pixels, MPP)
    return wsi_ipf.tile(folder / "slide.svs", folder / "store", **{"size": 64, **options}).store


@pytest.mark.parametrize("overlap", [0, 0.5, 0.3])
def test_air_spaces_count_as_tissue_and_wide_gaps_do_not(tmp_path, overlap):
    pixels = tissue_on_glass(460, 330, TISSUE_BOX, grain=3)
    pixels[100:130, 100:130] = GLASS  # an alveolus of 230 µm
    pixels[64:256, 200:280] = GLASS  # between two pieces
    store = store_of(tmp_path, pixels, overlap=overlap)
    assert len(ImageSquares(store, store.entries[0]).tissue) * 8**2 == pytest.approx((320 - 80) * 192, rel=0.06)


def test_narrow_gaps_and_the_glass_beside_dust_are_no_part_of_the_section(tmp_path):
    pixels = tissue_on_glass(460, 330, (64, 64, 280, 192), grain=3)
    pixels[64:256, 176:208] = GLASS  # 250 µm between two pieces
    for y in range(70, 250, 40):
        pixels[y : y + 3, 375:378] = pixels[100, 100]  # specks
    store = store_of(tmp_path, pixels)
    squares = ImageSquares(store, store.entries[0])
    assert len(squares.in_section(16)) * 4**2 == pytest.approx((280 - 32) * 192, rel=0.01)
    assert len(ImageSquares(store, store.entries[0], clipped=False).tissue) * 8**2 > 280 * 192


def test_squares_outside_the_regions_are_not_scored(tmp_path):
    write_outlines(tmp_path / "roi.geojson", [("biopsy", shapely.box(64, 64, 168, 256))])
    store = store_of(tmp_path, tissue_on_glass(460, 330, TISSUE_BOX, grain=3), roi=tmp_path / "roi.geojson")
    assert len(ImageSquares(store, store.entries[0]).tissue) * 8**2 == 104 * 192


def test_averaging_is_a_gaussian_filter_away_from_the_edges():
    y, x = np.mgrid[0:60:10, 0:70:10].reshape(2, -1).astype(float)
    values = np.random.default_rng(0).random((6, 7))
    averaged = (SquareGrid(np.arange(42), x, y, 10).smoothing_matrix(0.7) @ values.ravel()).reshape(6, 7)
    np.testing.assert_allclose(averaged[1:-1, 1:-1], gaussian_filter(values, 0.7, radius=1)[1:-1, 1:-1], atol=1e-6)
