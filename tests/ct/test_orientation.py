"""Headers that contradict a chest's anatomy are refused, and odd chests with true headers are not."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from sample_data import write_table
from sample_scans import real_chest, subsample, write_dicom_series

from wsi_ipf import InputError, ct
from wsi_ipf.ct.lungs import chest_wall_distance, find_lungs
from wsi_ipf.ct.measurements import measure_lung_volumes
from wsi_ipf.ct.morphology import LEFT_LUNG, RIGHT_LUNG
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.ct.scans.scan import Scan

HEAD_TO_FEET, FRONT_TO_BACK, SIDE_TO_SIDE = range(3)
WRONG_AXIS_ORDERS = list(permutations(range(3)))[1:]


def flip(scan, axes):
    return replace(scan, hu=np.flip(scan.hu, axes).copy())


def transpose(scan, order):
    return replace(scan, hu=scan.hu.transpose(order).copy(), spacing=scan.spacing[list(order)])


def add_disease(scan, disease):
    lungs = find_lungs(scan)
    z, y, _ = np.ix_(*(np.linspace(0, 1, count) for count in lungs.shape))
    honeycombing = np.random.default_rng(0).normal(-200, 250, lungs.shape)
    region, hu = {
        "no right lung": (lungs == RIGHT_LUNG, 30),
        "no left lung": (lungs == LEFT_LUNG, 30),
        "effusions": (y > 0.62, 10),
        "airless apices": (z > 0.7, 30),
        "airless middle lobe": ((lungs == RIGHT_LUNG) & (y < 0.45) & (z < 0.55), 30),
        "fibrosis": (chest_wall_distance(lungs, scan) < 35 * (1 - z), honeycombing),
        "emphysema": (scan.hu < -600, honeycombing / 6 - 915),
    }[disease]
    return replace(scan, hu=np.where(region & (lungs > 0), hu, scan.hu).astype(np.int16))


@pytest.fixture(scope="module")
def drawn():
    """Whole lungs that narrow towards their apices, with ribs behind, a trachea, and a heart on the left."""
    z, y, x = np.ix_(np.arange(-20, 250, 6.0), np.arange(-124, 124, 4.0), np.arange(-170, 171, 4.0))
    narrowing = np.sqrt(1 - (np.clip(z, 0, 235) / 240) ** 2)
    radius = np.hypot(x / 125, y / 85)
    heart = np.sqrt(((x - 22) / 58) ** 2 + ((y + 32) / 45) ** 2 + ((z - 70) / 65) ** 2) < 1
    lung = (radius < narrowing) & (np.abs(x) > 18) & ~heart & (z > 0) & (z < 220)
    trachea = (np.hypot(x, y) < 9) & (z > 125)
    ribs = (np.abs(radius - narrowing - 0.08) < 0.05) & (y > -30) & (z % 24 < 12)
    spine = np.hypot(x, y - 72) < 18
    hu = np.select([trachea, lung, ribs | spine, radius < 1.3], [-1000, -860, 400, 30], -1000)
    vessels = lung & (np.random.default_rng(0).random(hu.shape) < 0.02)
    hu[vessels] = -500
    return Scan(hu.astype(np.int16), np.array([6.0, 4, 4]), np.zeros(3), np.eye(3))


@pytest.fixture(scope="module")
def real(shared_data):
    scan, _ = real_chest(shared_data)
    return scan


@pytest.fixture(params=["drawn", "real"])
def chest(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        ((HEAD_TO_FEET,), "upside down"),
        ((HEAD_TO_FEET, SIDE_TO_SIDE), "upside down"),
        ((HEAD_TO_FEET, FRONT_TO_BACK), "upside down"),
        ((FRONT_TO_BACK,), "spine is in front"),
        ((FRONT_TO_BACK, SIDE_TO_SIDE), "spine is in front"),
        ((SIDE_TO_SIDE,), "mirrored"),
    ],
)
@pytest.mark.parametrize("step", [1, 5], ids=["whole", "gapped"])
def test_a_reversed_axis_is_named(chest, axes, cause, step):
    scan = subsample(chest, np.s_[::step, :, :])
    with pytest.raises(InputError, match=cause):
        find_lungs(flip(scan, axes))


@pytest.mark.parametrize("order", WRONG_AXIS_ORDERS, ids=str)
def test_exchanged_axes_are_named(chest, order):
    with pytest.raises(InputError, match="two axes are exchanged"):
        find_lungs(transpose(chest, order))


@pytest.mark.slow
@pytest.mark.parametrize(
    "disease",
    ["no right lung", "no left lung", "effusions", "airless apices", "airless middle lobe", "fibrosis", "emphysema"],
)
def test_disease_neither_fakes_nor_hides_a_wrong_header(chest, disease):
    scan = add_disease(chest, disease)
    assert measure_lung_volumes(scan, find_lungs(scan))["lung_ml"] > 1000
    for axis in (HEAD_TO_FEET, FRONT_TO_BACK):
        with pytest.raises(InputError, match="orientation in its header"):
            find_lungs(flip(scan, axis))


@pytest.mark.slow
def test_slabs_and_few_levels_of_a_real_chest_are_believed(real):
    rng = np.random.default_rng(0)
    for _ in range(20):
        start, count, step = rng.integers((20, 2, 1), (45, 25, 12))
        stop = min(70, start + count * step)
        scan = subsample(real, np.s_[start:stop:step, :, :])
        assert find_lungs(scan).max() == LEFT_LUNG


@pytest.mark.slow
@pytest.mark.parametrize("axis", [HEAD_TO_FEET, FRONT_TO_BACK])
def test_a_reversed_phantom_of_the_demo_is_refused(axis):
    scan = subsample(Phantom(2).to_scan("smooth"), np.s_[:, ::2, ::2])
    with pytest.raises(InputError, match="orientation in its header"):
        find_lungs(flip(scan, axis))


@pytest.mark.slow
def test_a_prone_scan_with_a_true_header_gives_the_same_lungs(drawn, tmp_path):
    prone = ct.read_scan(write_dicom_series(tmp_path, drawn, signs=(-1, -1)))
    np.testing.assert_array_equal(find_lungs(prone), find_lungs(drawn))


@pytest.mark.slow
def test_situs_inversus_is_measured_from_dicom_or_with_a_mask_and_is_flagged(drawn, tmp_path):
    assert measure_lung_volumes(drawn, find_lungs(drawn))["mask_in_doubt"] == "no"
    mirrored = flip(drawn, SIDE_TO_SIDE)
    from_dicom = ct.segment_lungs(write_dicom_series(tmp_path / "series", mirrored), tmp_path / "lungs.nii")
    assert from_dicom["left_ml"] > from_dicom["right_ml"]
    assert from_dicom["mask_in_doubt"] == "yes"
    mirrored.write(mirrored.hu, tmp_path / "scan.nii")
    with_mask = ct.segment_lungs(tmp_path / "scan.nii", tmp_path / "again.nii", mask=tmp_path / "lungs.nii")
    assert with_mask["mask_in_doubt"] == "yes"


@pytest.mark.slow
def test_a_users_mask_neither_fakes_nor_hides_a_wrong_header(drawn, tmp_path):
    lobe = find_lungs(drawn) == LEFT_LUNG
    lobe[12:] = False
    drawn.write(lobe.view(np.uint8), tmp_path / "lobe.nii")
    np.testing.assert_array_equal(find_lungs(drawn, tmp_path / "lobe.nii") > 0, lobe)
    drawn.write(lobe[::-1].astype(np.uint8), tmp_path / "reversed.nii")
    with pytest.raises(InputError, match="upside down"):
        find_lungs(flip(drawn, HEAD_TO_FEET), tmp_path / "reversed.nii")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "output"), [("lungs", "a.nii"), ("density", "a.csv"), ("nodules candidates", "a.csv")]
)
def test_commands_write_nothing_for_an_upside_down_scan(drawn, tmp_path, run, command, output):
    drawn.write(flip(drawn, HEAD_TO_FEET).hu, tmp_path / "scan.nii")
    status, printed = run("ct", *command.split(), tmp_path / "scan.nii", "-o", tmp_path / output)
    assert status == 2
    assert "upside down" in printed
    assert [path.name for path in tmp_path.iterdir()] == ["scan.nii"]


@pytest.mark.slow
def test_density_measures_the_other_scans_of_a_table(drawn, tmp_path):
    drawn.write(drawn.hu, tmp_path / "right.nii")
    drawn.write(flip(drawn, FRONT_TO_BACK).hu, tmp_path / "wrong.nii")
    table = write_table(tmp_path / "t.csv", [("A", "right.nii"), ("B", "wrong.nii")], ("case", "path"))
    results = ct.density(table, tmp_path / "d.csv")
    assert list(results.table["case"]) == ["A"]
    assert "spine is in front" in results.failures[0]
