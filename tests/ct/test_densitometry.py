"""`ct density` measures the lungs, as a whole and zone by zone."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import SimpleITK as sitk
from PIL import Image
from sample_data import read_rows, write_table
from sample_scans import fibrotic_phantom, subsample, write_dicom_series

from wsi_ipf import ct
from wsi_ipf.ct.densitometry import DensityResults, measure_lung_density
from wsi_ipf.ct.morphology import RIGHT_LUNG
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.ct.scans.scan import Scan


@pytest.fixture(scope="module")
def uip_file(tmp_path_factory):
    """A scan of basal, subpleural reticulation."""
    phantom = Phantom(5)
    phantom.add_fibrosis("reticular", below_mm=24, depth_mm=12)
    scan = subsample(phantom.to_scan("smooth"), np.s_[:, ::2, ::2])
    path = tmp_path_factory.mktemp("density") / "uip.nii.gz"
    scan.write(scan.hu, path)
    return path


def test_zones_of_a_box_by_hand():
    lungs = np.zeros((6, 120, 120), np.uint8)
    lungs[:, 10:110, 10:110] = RIGHT_LUNG
    hu = np.full(lungs.shape, -850, np.int16)
    hu[:2, 10:20] = -400
    hu[4:, 50:60, 50:60] = -980
    densities = measure_lung_density(Scan(hu, np.array([10.0, 1, 1]), np.zeros(3), np.eye(3)), lungs)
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
    assert {name: densities[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_basal_subpleural_fibrosis_shows_in_its_zones_and_its_map(uip_file, tmp_path, run):
    status, printed = run("ct", "density", uip_file, tmp_path / "gone.nii", "-o", tmp_path / "d.csv")
    assert status == 1, printed
    assert "uip: The lungs are truncated" in printed
    (row,) = read_rows(tmp_path / "d.csv")
    assert row["case"] == "uip"
    assert row["truncated"] == "yes"
    assert row["mask_in_doubt"] == "no"
    zones = ("upper", "lower", "peripheral", "central")
    shares = {zone: float(row[f"{zone}_high_attenuation_share"]) for zone in zones}
    assert shares["lower"] > 2 * shares["upper"], shares
    assert shares["peripheral"] > 2 * shares["central"], shares

    high_attenuation = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "d-scans/uip/high_attenuation.nii.gz"))
    voxel_ml = 2 * 1.6**2 / 1000
    expected_ml = float(row["high_attenuation_share"]) * float(row["lung_ml"])
    assert high_attenuation.sum() * voxel_ml == pytest.approx(expected_ml, rel=1e-3)
    assert Image.open(tmp_path / "d-scans/uip/lungs.png").width > 1000


@pytest.mark.slow
def test_density_within_a_users_mask_agrees_with_scipy(tmp_path, run):
    phantom, scan = fibrotic_phantom()
    write_dicom_series(tmp_path / "1.2.840.113.5.6.7", scan)
    mask = scan.to_sitk(255 * (phantom.lungs > 0).astype(np.uint8))
    sitk.WriteImage(mask[10:-10, 10:-10], tmp_path / "mask.nrrd")
    (tmp_path / "broken.nii").write_text("nothing")
    rows = [("007", "1.2.840.113.5.6.7", "mask.nrrd"), ("8", "broken.nii", "")]
    table = write_table(tmp_path / "t.csv", rows, ("Case", "Path", "Mask"))
    status, printed = run("ct", "density", table, "-o", tmp_path / "d.csv")
    assert status == 1, printed
    assert "broken.nii" in printed

    (row,) = read_rows(tmp_path / "d.csv")
    hu = scan.hu[phantom.lungs > 0].astype(float)
    expected = {
        "right_ml": np.count_nonzero(phantom.lungs == RIGHT_LUNG) * 0.00128,
        "mean_hu": hu.mean(),
        "skewness": scipy.stats.skew(hu),
        "kurtosis": scipy.stats.kurtosis(hu),
        "high_attenuation_share": np.mean((hu >= -600) & (hu <= -250)),
    }
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-3)
    assert row["case"] == "007"
    assert "1.2.840" not in row["scan"]

    _, printed = run("ct", "density", table, "-o", tmp_path / "d.csv")
    assert "would be overwritten" in printed


@pytest.mark.slow
def test_a_rerun_keeps_a_corrected_mask(uip_file, tmp_path, run):
    folder = tmp_path / "d-scans/uip"
    folder.mkdir(parents=True)
    (folder / "lungs.nii.gz").write_bytes(b"corrected")
    for _ in range(2):
        status, printed = run("ct", "density", uip_file, "-o", tmp_path / "d.csv")
        assert status == 0, printed
        (tmp_path / "d.csv").unlink()
    assert [path.read_bytes() for path in folder.glob("*earlier*")] == [b"corrected"]


@pytest.mark.slow
def test_the_results_unpack_into_a_table_and_messages(uip_file, tmp_path):
    table, failures = ct.density([uip_file, tmp_path / "gone.nii"], tmp_path / "d.csv")
    assert list(table["scan"]) == ["uip"]
    assert failures == [f"{tmp_path / 'gone.nii'}: does not exist. Check the path."]


def test_the_results_print_briefly():
    results = DensityResults(pd.DataFrame({"scan": range(1200)}), failures=30 * ["is damaged"])
    assert repr(results) == "DensityResults(1,200 scans measured, 30 failed)"
