"""Scans that are not a whole, healthy chest."""

from dataclasses import replace

import numpy as np
import pytest
from sample_scans import write_dicom_series
from scipy import ndimage

from wsi_ipf import InputError, ct
from wsi_ipf.ct.chest import compute_quality_flags
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.ct.scans import dicom
from wsi_ipf.ct.scans.reader import read_label_map
from wsi_ipf.ct.scans.scan import Scan

SOUND = {"truncated": "no", "mask_in_doubt": "no"}


@pytest.fixture(scope="module")
def chest(shared_data):
    scan = ct.read_scan(shared_data / "ct/cip/ct-64.nrrd")
    return scan, find_lungs(scan)


@pytest.fixture(scope="module")
def phantom():
    drawn = Phantom(4)
    scan = drawn.to_scan("smooth")
    return replace(scan, hu=scan.hu[:, ::2, ::2].copy(), spacing=scan.spacing * (1, 2, 2)), drawn.lungs[:, ::2, ::2]


def millimetres(scan):
    return np.ix_(*(np.arange(count) * step for count, step in zip(scan.hu.shape, scan.spacing, strict=True)))


def on_the_pleura(scan, lungs, side, height, towards, radius):
    number = int(np.quantile(np.flatnonzero((lungs == side).any((1, 2))), height))
    pixels = np.argwhere(lungs[number] == side)
    centre = np.append(number, pixels[(pixels @ towards).argmax()]) * scan.spacing
    distance = np.sqrt(sum((axis - at) ** 2 for axis, at in zip(millimetres(scan), centre, strict=True)))
    lesion = (distance < radius) & (lungs == side)
    painted = ndimage.binary_dilation(lesion, np.ones((1, 3, 3))) & (scan.hu < 0)
    return replace(scan, hu=np.where(painted, np.int16(35), scan.hu)), lesion


@pytest.mark.parametrize(
    ("part", "truncated"),
    [(np.s_[:], "no"), (np.s_[:55], "yes"), (np.s_[25:], "yes"), (np.s_[40:42], "yes"), (np.s_[:, :, 9:], "yes")],
    ids=["whole", "no apex", "no base", "two slices", "small field"],
)
def test_lungs_that_are_cut_off_are_truncated(chest, part, truncated):
    scan = replace(chest[0], hu=chest[0].hu[part].copy())
    assert compute_quality_flags(scan, find_lungs(scan)) == SOUND | {"truncated": truncated}


def test_a_round_field_of_view_that_cuts_the_lungs_truncates_them(chest):
    _, y, x = millimetres(chest[0])
    scan = replace(chest[0], hu=np.where(np.hypot(y - y.mean(), x - x.mean()) < 100, chest[0].hu, np.int16(-1024)))
    assert compute_quality_flags(scan, find_lungs(scan))["truncated"] == "yes"


def test_empty_slices_do_not_hide_a_cut(phantom):
    padded = replace(phantom[0], hu=np.pad(phantom[0].hu, [(3, 3), (0, 0), (0, 0)], constant_values=-1024))
    assert compute_quality_flags(padded, find_lungs(padded))["truncated"] == "yes"


@pytest.mark.parametrize(("slices", "cause"), [(8, "no lungs were found"), (18, "abdomen")])
def test_an_abdomen_is_refused(chest, slices, cause):
    with pytest.raises(InputError, match=f"no chest.*{cause}"):
        find_lungs(replace(chest[0], hu=chest[0].hu[:slices].copy()))


@pytest.mark.parametrize("pillow_hu", [-1000, -880])
def test_a_head_in_its_holder_is_refused(pillow_hu):
    y, x = np.ix_(*2 * [np.arange(-128, 128, 2.0)])
    radius = np.hypot(y, x)
    sinuses = np.hypot(y + 45, np.abs(x) - 42) < 14
    shapes = [sinuses, radius < 80, (radius > 105) & (radius < 117) & (y > -60), (radius < 117) & (y > -60)]
    plane = np.select(shapes, [-1000, 35, 100, pillow_hu], -1000).astype(np.int16)
    with pytest.raises(InputError, match="no chest"):
        find_lungs(Scan(np.stack(20 * [plane]), np.array([4.0, 2, 2]), np.zeros(3), np.eye(3)))


def head_phantom(kind, filling):
    """Return a scan of a phantom whose hollows hold noisy air, smooth foam, or cork that is spotted like lung."""
    y, x = np.ix_(*2 * [np.arange(-140, 140, 2.0)])
    head, disc = np.hypot(y / 98, x / 78), np.hypot(y, x)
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
    hu = np.select(*zip(*layers, strict=True), -1000) + np.zeros_like(hollow)
    return Scan(hu.clip(-1024).astype(np.int16), np.array([5.0, 2, 2]), np.zeros(3), np.eye(3))


@pytest.mark.parametrize("filling", ["air", "foam", "cork"])
@pytest.mark.parametrize("kind", ["skull", "plastic head", "shell", "inserts", "plastic in a rest", "head rest"])
def test_a_head_phantom_is_refused(kind, filling):
    with pytest.raises(InputError, match="no chest"):
        find_lungs(head_phantom(kind, filling))


def test_a_chest_that_shows_no_vessels_is_still_a_chest(phantom):
    scan, truth = phantom
    lungs = find_lungs(replace(scan, hu=np.where(truth > 0, np.int16(-880), scan.hu)))
    assert np.mean(lungs[truth > 0] > 0) > 0.95


@pytest.mark.parametrize("scale", [0.5, 1])
@pytest.mark.parametrize("columns", [np.s_[:], np.s_[:37]], ids=["both lungs", "one lung in view"])
def test_a_childs_chest_and_a_view_of_one_lung_are_no_head(chest, scale, columns):
    scan, whole = chest
    lungs = find_lungs(replace(scan, hu=scan.hu[..., columns].copy(), spacing=scan.spacing * scale))
    assert np.mean(lungs[whole[..., columns] == 1] > 0) > 0.8


def test_gas_that_is_larger_than_a_lung_is_not_taken_for_it(phantom):
    scan, truth = phantom
    hu = scan.hu.copy()
    hu[:24][truth[:24] == 2], hu[24:27][truth[24:27] == 2] = -1000, 40
    lungs = find_lungs(replace(scan, hu=hu))
    assert np.mean(lungs[:24] == 2) < 0.001
    assert np.mean(lungs[28:][truth[28:] == 2] == 2) > 0.95


@pytest.mark.parametrize(("side", "towards"), [(1, (0, -1)), (2, (0, 1))])
def test_a_wide_mass_on_the_pleura_is_kept(phantom, side, towards):
    scan, lesion = on_the_pleura(*phantom, side, 0.45, towards, 32)
    lungs = find_lungs(scan)
    assert np.mean(lungs[lesion] == side) > 0.9
    assert np.count_nonzero(lungs[phantom[1] == 0]) * scan.voxel_ml < 25


@pytest.mark.parametrize(
    ("side", "height", "towards", "radius"),
    [(1, 0.5, (0, -1), 40), (2, 0.55, (1, 0), 40), (2, 0.1, (1, 0), 65), (1, 0.97, (1, 0), 50), (2, 0.3, (1, 1), 120)],
    ids=["side", "back", "base", "apex", "lobe"],
)
def test_consolidation_in_a_real_chest_is_kept_or_flagged(chest, side, height, towards, radius):
    scan, lesion = on_the_pleura(*chest, side, height, towards, radius)
    lungs = find_lungs(scan)
    assert np.mean(lungs[lesion] > 0) > 0.85 or compute_quality_flags(scan, lungs)["mask_in_doubt"] == "yes"


def test_fluid_behind_both_lungs_is_flagged_and_is_no_lung(chest):
    scan, healthy = chest
    _, y, _ = millimetres(scan)
    fluid = (healthy > 0) & (y > np.flatnonzero(healthy.any((0, 2)))[-1] * scan.spacing[1] - 35)
    wet = replace(scan, hu=np.where(fluid, np.int16(10), scan.hu))
    lungs = find_lungs(wet)
    assert compute_quality_flags(wet, lungs)["mask_in_doubt"] == "yes"
    assert np.mean(lungs[fluid] > 0) < 0.1


@pytest.mark.parametrize("apart", [5, 12, 25])
def test_a_few_levels_give_the_lungs_of_the_whole_scan(chest, tmp_path, apart):
    scan, whole = chest
    replace(scan, spacing=scan.spacing * (apart, 1, 1)).write(scan.hu[14::apart], tmp_path / "hrct.nii")
    found, expected = find_lungs(ct.read_scan(tmp_path / "hrct.nii")) > 0, whole[14::apart] > 0
    assert 2 * np.sum(found & expected) / (found.sum() + expected.sum()) > 0.97


@pytest.mark.parametrize("signs", [(1, 1), (-1, 1)])
def test_uneven_levels_keep_their_own_positions(phantom, tmp_path, signs):
    heights = [-240, -150, -115]

    def place(number, image):
        image.ImagePositionPatient[2] = heights[number]

    three = replace(phantom[0], hu=phantom[0].hu[5::12])
    scan = ct.read_scan(write_dicom_series(tmp_path / "hrct", three, place, signs))
    positions = scan.index_to_lps([(number, 4, 4) for number in range(3)])
    np.testing.assert_array_equal(scan.hu, three.hu)
    np.testing.assert_allclose(positions[:, 2], heights)
    np.testing.assert_allclose(scan.lps_to_index(positions)[:, 0], range(3), atol=1e-9)
    ct.segment_lungs(tmp_path / "hrct", tmp_path / "lungs.nii.gz")
    np.testing.assert_array_equal(read_label_map(tmp_path / "lungs.nii.gz", scan)[0], find_lungs(scan))


def test_info_decodes_few_slices_and_describes_the_whole_scan(phantom, tmp_path, monkeypatch):
    scan, decoded, decode = phantom[0], [], dicom._decode_slice
    monkeypatch.setattr(dicom, "_decode_slice", lambda image: decoded.append(image) or decode(image))
    facts = ct.scan_info(write_dicom_series(tmp_path, scan, signs=(-1, 1)))
    assert len(decoded) == facts["hu_slices"] == 7
    assert (facts["size"], facts["spacing_mm"], facts["gapped"]) == ([160, 112, 40], [1.6, 1.6, 2], False)
    assert facts["origin_lps_mm"] == pytest.approx(scan.origin)
