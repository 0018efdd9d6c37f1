"""`ct lungs` and `ct density`, which need no labels."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from sample_data import read_rows

from wsi_ipf.ct.densitometry import measure_lung_density
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.ct.scans.scan import Scan


@pytest.fixture(scope="module")
def fibrosis(tmp_path_factory):
    drawn, path = Phantom(5), tmp_path_factory.mktemp("density") / "uip.nii.gz"
    drawn.add_fibrosis("reticular", 24, 12)
    scan = drawn.to_scan("smooth")
    replace(scan, spacing=scan.spacing * (1, 2, 2)).write(scan.hu[:, ::2, ::2], path)
    return path


def test_zones_of_a_box_by_hand():
    lungs, hu = np.zeros((6, 120, 120), np.uint8), np.full((6, 120, 120), -850, np.int16)
    lungs[:, 10:110, 10:110] = 1
    hu[:2, 10:20], hu[4:, 50:60, 50:60] = -400, -980
    found = measure_lung_density(Scan(hu, np.array([10.0, 1, 1]), np.zeros(3), np.eye(3)), lungs)
    expected = {
        "upper_ml": 200,
        "central_ml": 6 * 70 * 70 / 100,
        "lower_mean_hu": -805,
        "lower_high_attenuation_share": 0.1,
        "middle_high_attenuation_share": 0,
        "upper_low_attenuation_share": 0.01,
        "peripheral_high_attenuation_share": 2000 / (6 * 5100),
        "central_high_attenuation_share": 0,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_basal_subpleural_fibrosis_shows_in_its_zones_and_its_map(fibrosis, tmp_path, run):
    status, printed = run("ct", "density", fibrosis, tmp_path / "gone.nii", "-o", tmp_path / "d.csv")
    assert status == 1, printed
    assert "uip: The lungs are truncated" in printed
    (row,) = read_rows(tmp_path / "d.csv")
    high = {zone: float(row[f"{zone}_high_attenuation_share"]) for zone in ("upper", "lower", "peripheral", "central")}
    assert (row["case"], row["truncated"], row["mask_in_doubt"]) == ("uip", "yes", "no")
    assert high["lower"] > 2 * high["upper"], high
    assert high["peripheral"] > 2 * high["central"], high
    marked = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "d-scans/uip/high_attenuation.nii.gz"))
    expected = float(row["high_attenuation_share"]) * float(row["lung_ml"])
    assert marked.sum() * 2 * 1.6**2 / 1000 == pytest.approx(expected, rel=1e-3)
    assert Image.open(tmp_path / "d-scans/uip/lungs.png").width > 1000


def test_a_rerun_keeps_a_corrected_mask(fibrosis, tmp_path, run):
    (folder := tmp_path / "d-scans/uip").mkdir(parents=True)
    (folder / "lungs.nii.gz").write_bytes(b"corrected")
    for _ in range(2):
        assert run("ct", "density", fibrosis, "-o", tmp_path / "d.csv")[0] == 0
        (tmp_path / "d.csv").unlink()
    assert [path.read_bytes() for path in folder.glob("*earlier*")] == [b"corrected"]


def test_a_mask_gets_a_picture_that_replaces_none_of_the_users(fibrosis, tmp_path, run):
    Image.new("L", (4, 4)).save(tmp_path / "mine.png")
    status, printed = run("ct", "lungs", fibrosis, "-o", tmp_path / "mine.nii.gz")
    assert (status, "mine.png: exists" in printed) == (2, True), printed
    for _ in range(2):
        status, printed = run("ct", "lungs", fibrosis, "-o", tmp_path / "lungs.nii.gz")
        assert (status, "truncated" in printed) == (0, True), printed
        (tmp_path / "lungs.nii.gz").unlink()
    assert Image.open(tmp_path / "lungs.png").width > 1000
