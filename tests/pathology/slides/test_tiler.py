"""The grid's overlap with an ROI, and the refusal of slides that look like fluorescence."""

import numpy as np
import pytest
import shapely
import tifffile
from sample_data import tissue_on_glass
from sample_slides import tile_into_patches

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.slides.tiler import PatchGrid

MPP = 1.76  # a cell is 280 px


@pytest.mark.parametrize("seed", range(5))
def test_a_cells_share_inside_many_outlines_is_that_of_their_union(seed):
    rng = np.random.default_rng(seed)
    centres = shapely.points(rng.uniform(0, 400, (150, 2)))
    discs = shapely.buffer(centres, rng.exponential(12, 150))
    outlines = shapely.union_all([*discs[:120], shapely.box(0, 0, 130, 100)])
    region = shapely.difference(outlines, shapely.union_all(discs[120:]))
    grid = PatchGrid.from_size(400, 400, size=50, stride=25)
    cells = shapely.box(grid.x, grid.y, grid.x + 50, grid.y + 50)
    np.testing.assert_allclose(grid.roi_fractions(region), shapely.area(cells & region) / 50**2, atol=1e-9)


@pytest.mark.slow
def test_fluorescence_is_refused_but_black_surroundings_are_not(tmp_path):
    glowing = np.zeros((843, 1403, 3), np.uint8)
    glowing[200:700, 300:1000, 1] = 200
    write_svs(tmp_path / "glowing.svs", glowing, MPP)
    tifffile.imwrite(tmp_path / "channels.ome.tif", np.zeros((4, 600, 600), np.uint16), metadata={"axes": "CYX"})
    for name in ("glowing.svs", "channels.ome.tif"):
        with pytest.raises(wsi_ipf.InputError, match="fluorescence"):
            wsi_ipf.tile(tmp_path / name, tmp_path / "refused", mpp=MPP)
    framed = np.zeros((3000, 3000, 3), np.uint8)
    framed[560:1680, 560:1680] = tissue_on_glass(1120, 1120, (280, 280, 560, 560))
    write_svs(tmp_path / "framed.svs", framed, MPP)
    patches = tile_into_patches(tmp_path / "framed.svs", tmp_path, size=32)
    assert set(patches) == {(x, y, 280) for x in (840, 1120) for y in (840, 1120)}
