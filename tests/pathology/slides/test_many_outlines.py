import numpy as np
import pytest
import shapely

from wsi_ipf.pathology.slides.tiler import PatchGrid


@pytest.mark.parametrize("seed", range(5))
def test_a_cells_share_inside_many_outlines_is_that_of_their_union(seed):
    random = np.random.default_rng(seed)
    discs = shapely.buffer(shapely.points(random.uniform(0, 400, (150, 2))), random.exponential(12, 150))
    region = shapely.difference(
        shapely.union_all([*discs[:120], shapely.box(0, 0, 130, 100)]), shapely.union_all(discs[120:])
    )
    grid = PatchGrid.from_size(400, 400, 50, 25)
    cells = shapely.box(grid.x, grid.y, grid.x + 50, grid.y + 50)
    np.testing.assert_allclose(grid.roi_fractions(region), shapely.area(cells & region) / 50**2, atol=1e-9)
