"""Masses, consolidation and fluid on the pleura are kept in the lung mask, or flagged."""

from dataclasses import replace

import numpy as np
import pytest
from sample_scans import coarse_phantom, grid_mm, real_chest
from scipy import ndimage

from wsi_ipf.ct.chest import compute_quality_flags
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.morphology import LEFT_LUNG, RIGHT_LUNG, occupied_slices

pytestmark = pytest.mark.slow


def add_pleural_lesion(scan, lung, height, direction, radius_mm):
    """Return the scan with a ball of soft tissue in one lung, and the ball's mask.

    Its centre is at a share `height` of the lung's slices, on the pleura that lies furthest in a (y, x) direction.
    """
    index = int(np.quantile(occupied_slices(lung), height))
    pixels = np.argwhere(lung[index])
    furthest = pixels[(pixels @ direction).argmax()]
    centre = np.append(index, furthest) * scan.spacing
    distance = np.sqrt(sum((axis - coordinate) ** 2 for axis, coordinate in zip(grid_mm(scan), centre, strict=True)))
    lesion = (distance < radius_mm) & lung
    painted = ndimage.binary_dilation(lesion, np.ones((1, 3, 3))) & (scan.hu < 0)
    return replace(scan, hu=np.where(painted, np.int16(35), scan.hu)), lesion


@pytest.mark.parametrize(("side", "direction"), [(RIGHT_LUNG, (0, -1)), (LEFT_LUNG, (0, 1))])
def test_a_wide_mass_on_the_pleura_is_kept(side, direction):
    healthy, true_lungs = coarse_phantom()
    scan, lesion = add_pleural_lesion(healthy, true_lungs == side, height=0.45, direction=direction, radius_mm=32)
    lungs = find_lungs(scan)
    assert np.mean(lungs[lesion] == side) > 0.9
    assert np.count_nonzero(lungs[true_lungs == 0]) * scan.voxel_ml < 25


@pytest.mark.parametrize(
    ("side", "height", "direction", "radius_mm"),
    [
        pytest.param(RIGHT_LUNG, 0.5, (0, -1), 40, id="side"),
        pytest.param(LEFT_LUNG, 0.55, (1, 0), 40, id="back"),
        pytest.param(LEFT_LUNG, 0.1, (1, 0), 65, id="base"),
        pytest.param(RIGHT_LUNG, 0.97, (1, 0), 50, id="apex"),
        pytest.param(LEFT_LUNG, 0.3, (1, 1), 120, id="lobe"),
    ],
)
def test_consolidation_in_a_real_chest_is_kept_or_flagged(shared_data, side, height, direction, radius_mm):
    healthy, healthy_lungs = real_chest(shared_data)
    scan, lesion = add_pleural_lesion(healthy, healthy_lungs == side, height, direction, radius_mm)
    lungs = find_lungs(scan)
    is_kept = np.mean(lungs[lesion] > 0) > 0.85
    assert is_kept or compute_quality_flags(scan, lungs)["mask_in_doubt"] == "yes"


def test_fluid_behind_both_lungs_is_flagged_and_is_no_lung(shared_data):
    healthy, healthy_lungs = real_chest(shared_data)
    _, y, _ = grid_mm(healthy)
    back_mm = np.flatnonzero(healthy_lungs.any((0, 2)))[-1] * healthy.spacing[1]
    effusion = (healthy_lungs > 0) & (y > back_mm - 35)
    scan = replace(healthy, hu=np.where(effusion, np.int16(10), healthy.hu))
    lungs = find_lungs(scan)
    assert compute_quality_flags(scan, lungs)["mask_in_doubt"] == "yes"
    assert np.mean(lungs[effusion] > 0) < 0.1
