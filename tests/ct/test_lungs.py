"""The lung mask keeps disease, and leaves out airways and gas."""

from dataclasses import replace

import numpy as np
import pytest
from sample_scans import coarse_phantom, fibrotic_phantom, real_chest, subsample

from wsi_ipf import ct
from wsi_ipf.ct.lungs import chest_wall_distance, find_lungs
from wsi_ipf.ct.morphology import LEFT_LUNG, RIGHT_LUNG
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.ct.scans.reader import read_label_map


def dice(first, second):
    return 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))


@pytest.mark.slow
def test_lungs_keep_dense_fibrosis_and_leave_out_the_trachea():
    phantom, scan = fibrotic_phantom()
    lungs = find_lungs(scan)
    for side in (RIGHT_LUNG, LEFT_LUNG):
        assert dice(lungs == side, phantom.lungs == side) >= 0.95
    fibrosis = (phantom.lungs > 0) & (phantom.hu > -400)
    assert np.mean(lungs[fibrosis] > 0) > 0.8
    assert not lungs[phantom.trachea].any()
    lateral_lung = (lungs > 0) & (np.abs(phantom.x) > 45)
    errors_mm = np.abs(chest_wall_distance(lungs, scan) - phantom.wall)
    assert np.median(errors_mm[lateral_lung]) < 1.5


@pytest.mark.slow
def test_an_airway_that_opens_into_a_lung_is_still_left_out():
    phantom = Phantom(2)
    bronchi = (np.hypot(phantom.z + 6, phantom.y - 12) < 4) & (np.abs(phantom.x) < 34)
    phantom.hu[bronchi] = -1000
    lungs = find_lungs(phantom.to_scan("smooth"))
    assert np.mean(lungs[phantom.trachea] > 0) < 0.01
    assert dice(lungs > 0, phantom.lungs > 0) > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("diameter", [6, 14, 28])
def test_a_nodule_on_the_pleura_stays_inside(diameter):
    phantom = Phantom(3)
    phantom.add_nodule(diameter, ground_glass=False, wall_mm=diameter / 4)
    nodule = (phantom.lungs > 0) & (phantom.hu > -100)
    lungs = find_lungs(phantom.to_scan("smooth"))
    assert np.mean(lungs[nodule] > 0) > 0.7


@pytest.mark.slow
def test_gas_that_is_larger_than_a_lung_is_not_taken_for_it():
    scan, true_lungs = coarse_phantom()
    left = true_lungs == LEFT_LUNG
    hu = scan.hu.copy()
    hu[:24][left[:24]] = -1000  # the stomach
    hu[24:27][left[24:27]] = 40  # the diaphragm
    lungs = find_lungs(replace(scan, hu=hu))
    assert np.mean(lungs[:24] == LEFT_LUNG) < 0.001
    assert np.mean(lungs[28:][left[28:]] == LEFT_LUNG) > 0.95


def test_gapped_slices_give_the_same_lungs():
    phantom, scan = fibrotic_phantom()
    gapped = subsample(scan, np.s_[::5, :, :])
    assert dice(find_lungs(gapped) > 0, phantom.lungs[::5] > 0) >= 0.95


@pytest.mark.parametrize("step", [5, 12, 25])
def test_a_few_levels_give_the_lungs_of_the_whole_scan(shared_data, tmp_path, step):
    scan, whole_lungs = real_chest(shared_data)
    levels = subsample(scan, np.s_[14::step, :, :])
    levels.write(levels.hu, tmp_path / "hrct.nii")
    lungs = find_lungs(ct.read_scan(tmp_path / "hrct.nii"))
    assert dice(lungs > 0, whole_lungs[14::step] > 0) > 0.97


def test_a_mask_of_one_lung_stays_one_lung(tmp_path):
    phantom, scan = fibrotic_phantom()
    scan.write((phantom.lungs == RIGHT_LUNG).astype(np.uint8), tmp_path / "mask.nii")
    assert find_lungs(scan, tmp_path / "mask.nii").max() == RIGHT_LUNG


def test_real_lungs_agree_with_the_chest_imaging_platform(shared_data):
    scan, lungs = real_chest(shared_data)
    reference, _ = read_label_map(shared_data / "ct/cip/wholeLung-64.nrrd", scan)
    assert dice(lungs > 0, reference > 0) >= 0.97
