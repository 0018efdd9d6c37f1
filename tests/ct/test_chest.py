"""Lungs that are cut off are flagged, and scans that are no chest are refused."""

from dataclasses import replace

import numpy as np
import pytest
from sample_scans import coarse_phantom, grid_mm, real_chest, subsample

from wsi_ipf import InputError
from wsi_ipf.ct.chest import compute_quality_flags
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.morphology import RIGHT_LUNG
from wsi_ipf.ct.scans.scan import Scan


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crop", "truncated"),
    [(np.s_[:], "no"), (np.s_[:55], "yes"), (np.s_[25:], "yes"), (np.s_[40:42], "yes"), (np.s_[:, :, 9:], "yes")],
    ids=["whole", "no apex", "no base", "two slices", "small field"],
)
def test_lungs_that_are_cut_off_are_truncated(shared_data, crop, truncated):
    whole, _ = real_chest(shared_data)
    scan = replace(whole, hu=whole.hu[crop].copy())
    assert compute_quality_flags(scan, find_lungs(scan)) == {"truncated": truncated, "mask_in_doubt": "no"}


@pytest.mark.slow
def test_a_round_field_of_view_that_cuts_the_lungs_truncates_them(shared_data):
    whole, _ = real_chest(shared_data)
    _, y, x = grid_mm(whole)
    field_of_view = np.hypot(y - y.mean(), x - x.mean()) < 100
    scan = replace(whole, hu=np.where(field_of_view, whole.hu, np.int16(-1024)))
    assert compute_quality_flags(scan, find_lungs(scan))["truncated"] == "yes"


@pytest.mark.slow
def test_empty_slices_do_not_hide_a_cut():
    scan, _ = coarse_phantom()
    padded = replace(scan, hu=np.pad(scan.hu, [(3, 3), (0, 0), (0, 0)], constant_values=-1024))
    assert compute_quality_flags(padded, find_lungs(padded))["truncated"] == "yes"


@pytest.mark.parametrize(("slices", "cause"), [(8, "no lungs were found"), (18, "abdomen")])
def test_an_abdomen_is_refused(shared_data, slices, cause):
    scan, _ = real_chest(shared_data)
    with pytest.raises(InputError, match=f"no chest.*{cause}"):
        find_lungs(subsample(scan, np.s_[:slices, :, :]))


@pytest.mark.parametrize("pillow_hu", [-1000, -880])
def test_a_head_in_its_holder_is_refused(pillow_hu):
    axis_mm = np.arange(-128, 128, 2.0)
    y, x = np.ix_(axis_mm, axis_mm)
    radius = np.hypot(y, x)
    sinuses = np.hypot(y + 45, np.abs(x) - 42) < 14
    head = radius < 80
    pillow = (radius < 117) & (y > -60)
    holder = pillow & (radius > 105)
    plane = np.select([sinuses, head, holder, pillow], [-1000, 35, 100, pillow_hu], -1000).astype(np.int16)
    scan = Scan(np.stack(20 * [plane]), np.array([4.0, 2, 2]), np.zeros(3), np.eye(3))
    with pytest.raises(InputError, match="no chest"):
        find_lungs(scan)


def head_phantom(kind, filling):
    """Return a scan of a phantom whose hollows hold noisy air, smooth foam, or cork that is speckled like lung."""
    axis_mm = np.arange(-140, 140, 2.0)
    y, x = np.ix_(axis_mm, axis_mm)
    head = np.hypot(y / 98, x / 78)
    disc = np.hypot(y, x)
    holder = np.hypot(y / 104, x / 130)
    mean, std = {"air": (-965, 45), "foam": (-880, 15), "cork": (-750, 90)}[filling]
    hollow = np.random.default_rng(0).normal(mean, std, (16, *disc.shape))
    layers = {
        "skull": [(head < 0.85, hollow), (head < 0.93, 900), (head < 1, 60)],
        "plastic head": [((head < 0.88) & (np.abs(x) > 6), hollow), (head < 1, 120)],
        "shell": [(disc < 95, hollow), (disc < 110, 120)],
        "inserts": [(np.hypot(y, np.abs(x) - 52) < 28, hollow), (disc < 102, 0)],
        "plastic in a rest": [(head < 1, 120), (holder < 0.9, hollow), (holder < 1, 100)],
        "head rest": [(head < 0.85, 30), (head < 0.93, 900), (head < 1, 60), (holder < 0.9, hollow), (holder < 1, 100)],
    }[kind]
    masks, values = zip(*layers, strict=True)
    hu = np.select(masks, values, -1000) + np.zeros_like(hollow)
    return Scan(hu.clip(-1024).astype(np.int16), np.array([5.0, 2, 2]), np.zeros(3), np.eye(3))


@pytest.mark.slow
@pytest.mark.parametrize("filling", ["air", "foam", "cork"])
@pytest.mark.parametrize("kind", ["skull", "plastic head", "shell", "inserts", "plastic in a rest", "head rest"])
def test_a_head_phantom_is_refused(kind, filling):
    with pytest.raises(InputError, match="no chest"):
        find_lungs(head_phantom(kind, filling))


@pytest.mark.slow
def test_a_chest_that_shows_no_vessels_is_still_a_chest():
    scan, true_lungs = coarse_phantom()
    without_vessels = replace(scan, hu=np.where(true_lungs > 0, np.int16(-880), scan.hu))
    lungs = find_lungs(without_vessels)
    assert np.mean(lungs[true_lungs > 0] > 0) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.5, 1])
@pytest.mark.parametrize("columns", [np.s_[:], np.s_[:37]], ids=["both lungs", "one lung in view"])
def test_a_childs_chest_and_a_view_of_one_lung_are_no_head(shared_data, scale, columns):
    scan, whole_lungs = real_chest(shared_data)
    lungs = find_lungs(replace(scan, hu=scan.hu[..., columns].copy(), spacing=scan.spacing * scale))
    assert np.mean(lungs[whole_lungs[..., columns] == RIGHT_LUNG] > 0) > 0.8
