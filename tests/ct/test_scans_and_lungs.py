"""Reading scans and finding lungs."""

import json
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import scipy.stats
import SimpleITK as sitk
from sample_data import read_rows, write_table
from sample_scans import assert_same_scan, write_dicom_series

from wsi_ipf import InputError, ct
from wsi_ipf.ct.lungs import chest_wall_distance, find_lungs
from wsi_ipf.ct.phantoms import Phantom
from wsi_ipf.ct.scans.reader import read_label_map, scan_digest


@pytest.fixture(scope="module")
def phantom():
    drawn = Phantom(1)
    drawn.add_fibrosis("dense fibrosis", 50, 14)
    return drawn, drawn.to_scan("sharp")


@pytest.fixture(scope="module")
def small(phantom):
    scan = phantom[1]
    return replace(scan, hu=scan.hu[14:26, ::3, ::2].copy(), spacing=scan.spacing * (1, 3, 2))


def dice(first, second):
    return 2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second))


@pytest.mark.parametrize("signs", [(1, 1), (-1, 1), (-1, -1)], ids=["supine", "feet first", "prone"])
def test_shuffled_slices_with_their_own_slopes_read_in_one_orientation(small, tmp_path, signs):
    def rescale(number, image):
        if number % 2:
            stored = np.frombuffer(image.PixelData, np.int16)
            image.PixelData, image.RescaleSlope, image.RescaleIntercept = (2 * stored + 20).tobytes(), 0.5, -1034

    folder = write_dicom_series(tmp_path / "series", small, rescale, signs)
    (folder / "notes.txt").write_text("not an image")
    assert_same_scan(ct.read_scan(folder), small)


def test_a_localizer_in_the_series_is_set_aside_and_compressed_slices_are_read(small, tmp_path):
    folder = write_dicom_series(
        tmp_path / "series", small, lambda number, image: image.compress(pydicom.uid.RLELossless)
    )
    scout = pydicom.dcmread(next(folder.iterdir()))
    scout.ImageType, scout.ImageOrientationPatient = ["ORIGINAL", "PRIMARY", "LOCALIZER"], [1, 0, 0, 0, 0, -1]
    scout.save_as(folder / "scout.dcm")
    assert_same_scan(ct.read_scan(folder), small)


@pytest.mark.parametrize("padding", [-3024, 0, 3071])
def test_padding_becomes_air_without_a_tag(small, tmp_path, padding):
    y, x = (np.linspace(-1, 1, count) for count in small.hu.shape[1:])
    outside = np.hypot(y[:, None], x) > 1
    scan = ct.read_scan(write_dicom_series(tmp_path, replace(small, hu=np.where(outside, padding, small.hu))))
    assert (scan.hu[:, outside] == -1024).all()
    np.testing.assert_array_equal(scan.hu[:, ~outside], small.hu[:, ~outside])


def moved(axis, by):
    def change(number, image):
        image.ImagePositionPatient[axis] = round(image.ImagePositionPatient[axis] + by(number), 3)

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (moved(2, lambda n: 2 * (n > 5)), "missing slices"),
        (moved(2, lambda n: 0.7 * (n > 5)), "uneven gaps"),
        (moved(2, lambda n: -12 * (n > 5)), "two acquisitions"),
        (moved(1, lambda n: 0.5 * n), "gantry tilt of 14.0"),
        (lambda n, image: setattr(image, "SeriesInstanceUID", f"1.2.{1 + n % 2}"), "several series"),
        (lambda n, image: setattr(image, "RescaleType", "MGML"), "Hounsfield"),
        (lambda n, image: setattr(image, "RescaleIntercept", 0), "Hounsfield"),
        (lambda n, image: setattr(image, "Modality", "MR"), "no CT series"),
        (lambda n, image: delattr(image, "PixelSpacing"), "pixel spacing"),
        (lambda n, image: n == 3 and setattr(image, "PixelData", b"ab" * 9), "cannot be decoded"),
    ],
)
def test_what_cannot_be_stacked_is_refused_by_name(small, tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        ct.read_scan(write_dicom_series(tmp_path, small, change))


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mhd"])
@pytest.mark.parametrize("order", ["LPS", "RAS", "RPI", "PSL"])
def test_volumes_read_alike_and_masks_keep_their_voxel_order(small, tmp_path, suffix, order):
    stored = sitk.DICOMOrient(small.to_sitk(small.hu), order)
    sitk.WriteImage(stored, path := tmp_path / f"scan{suffix}")
    assert_same_scan(scan := ct.read_scan(path), small)
    np.testing.assert_allclose(
        scan.index_to_lps(scan.from_file_indices([3, 5, 7])), stored.TransformIndexToPhysicalPoint((3, 5, 7)), atol=1e-3
    )
    ct.segment_lungs(path, tmp_path / "mask.nii.gz")
    mask = sitk.ReadImage(tmp_path / "mask.nii.gz")
    np.testing.assert_allclose(
        [*mask.GetOrigin(), *mask.GetDirection()], [*stored.GetOrigin(), *stored.GetDirection()], atol=1e-4
    )
    labels = sitk.GetArrayFromImage(mask)
    assert np.median(sitk.GetArrayFromImage(stored)[labels > 0]) < -700
    assert mask.TransformIndexToPhysicalPoint(np.argwhere(labels == 1)[0, ::-1].tolist())[0] < 0  # right is -x


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_a_file_cut_short_is_refused(small, tmp_path, suffix):
    small.write(small.hu, path := tmp_path / f"scan{suffix}")
    path.write_bytes(path.read_bytes()[:-20_000])
    with pytest.raises(InputError, match="cut short"):
        ct.read_scan(path)


def test_a_compressed_slice_cut_short_is_refused(small, tmp_path):
    write_dicom_series(tmp_path, small, lambda number, image: image.compress(pydicom.uid.RLELossless))
    (tmp_path / "3.dcm").write_bytes((tmp_path / "3.dcm").read_bytes()[:-500])
    with pytest.raises(InputError, match="Copy the series again"):
        ct.read_scan(tmp_path)


def test_no_voxel_size_is_guessed_and_normalised_data_is_refused(small, tmp_path):
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: {2} {1} {0}\nendian: little\nencoding: raw\n\n"
    (tmp_path / "bare.nrrd").write_bytes(header.format(*small.hu.shape).encode() + small.hu.tobytes())
    with pytest.raises(InputError, match="voxel size"):
        ct.read_scan(tmp_path / "bare.nrrd")
    for values in (small.hu / 1000, (small.hu // 16 + 64).astype(np.uint8)):
        small.write(values, tmp_path / "scaled.nii")
        with pytest.raises(InputError, match="Hounsfield"):
            ct.read_scan(tmp_path / "scaled.nii")


def test_a_detached_header_is_digested_with_its_data(small, tmp_path):
    sitk.WriteImage(small.to_sitk(small.hu), path := tmp_path / "scan.mhd")
    before = scan_digest(path)
    sitk.WriteImage(small.to_sitk(small.hu + 1), path)
    assert scan_digest(path) != before


def test_lungs_keep_dense_fibrosis_and_leave_out_the_trachea(phantom):
    drawn, scan = phantom
    lungs = find_lungs(scan)
    assert min(dice(lungs == side, drawn.lungs == side) for side in (1, 2)) >= 0.95
    fibrosis = (drawn.lungs > 0) & (drawn.hu > -400)
    assert np.mean(lungs[fibrosis] > 0) > 0.8
    assert not lungs[drawn.trachea].any()
    known = (lungs > 0) & (np.abs(drawn.x) > 45)
    assert np.median(np.abs(chest_wall_distance(lungs, scan) - drawn.wall)[known]) < 1.5


def test_an_airway_that_opens_into_a_lung_is_still_left_out():
    drawn = Phantom(2)
    drawn.hu[(np.hypot(drawn.z + 6, drawn.y - 12) < 4) & (np.abs(drawn.x) < 34)] = -1000
    lungs = find_lungs(drawn.to_scan("smooth"))
    assert np.mean(lungs[drawn.trachea] > 0) < 0.01
    assert dice(lungs > 0, drawn.lungs > 0) > 0.98


@pytest.mark.parametrize("diameter", [6, 14, 28])
def test_a_nodule_on_the_pleura_stays_inside(diameter):
    drawn = Phantom(3)
    drawn.add_nodule(diameter, False, wall_mm=diameter / 4)
    nodule = (drawn.lungs > 0) & (drawn.hu > -100)
    assert np.mean(find_lungs(drawn.to_scan("smooth"))[nodule] > 0) > 0.7


def test_gapped_slices_give_the_same_lungs(phantom):
    drawn, scan = phantom
    gapped = replace(scan, hu=scan.hu[::5].copy(), spacing=scan.spacing * (5, 1, 1))
    assert dice(find_lungs(gapped) > 0, drawn.lungs[::5] > 0) >= 0.95


def test_density_within_a_users_mask_agrees_with_scipy(phantom, tmp_path, run):
    drawn, scan = phantom
    write_dicom_series(tmp_path / "1.2.840.113.5.6.7", scan)
    sitk.WriteImage(scan.to_sitk(255 * (drawn.lungs > 0).astype(np.uint8))[10:-10, 10:-10], tmp_path / "mask.nrrd")
    (tmp_path / "broken.nii").write_text("nothing")
    rows = [("007", "1.2.840.113.5.6.7", "mask.nrrd"), ("8", "broken.nii", "")]
    status, printed = run(
        "ct", "density", write_table(tmp_path / "t.csv", rows, ("Case", "Path", "Mask")), "-o", tmp_path / "d.csv"
    )
    assert status == 1, printed
    assert "broken.nii" in printed
    (row,), hu = read_rows(tmp_path / "d.csv"), scan.hu[drawn.lungs > 0].astype(float)
    expected = {
        "right_ml": np.count_nonzero(drawn.lungs == 1) * 0.00128,
        "mean_hu": hu.mean(),
        "skewness": scipy.stats.skew(hu),
        "kurtosis": scipy.stats.kurtosis(hu),
        "high_attenuation_share": np.mean((hu >= -600) & (hu <= -250)),
    }
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-3)
    assert row["case"] == "007"
    assert "1.2.840" not in row["scan"]
    assert "would be overwritten" in run("ct", "density", tmp_path / "t.csv", "-o", tmp_path / "d.csv")[1]


def test_a_mask_of_one_lung_stays_one_lung_and_a_sheared_grid_is_refused(phantom, tmp_path):
    drawn, scan = phantom
    scan.write((drawn.lungs == 1).astype(np.uint8), tmp_path / "mask.nii")
    assert find_lungs(scan, tmp_path / "mask.nii").max() == 1
    tilted = replace(scan, direction=np.array([[1, 0, 0], [0, 1, 0.259], [0, 0, 0.966]]))
    sitk.WriteImage(tilted.to_sitk(scan.hu), tmp_path / "tilted.nrrd")
    with pytest.raises(InputError, match="gantry tilt"):
        ct.read_scan(tmp_path / "tilted.nrrd")


def test_a_mask_of_another_grid_is_refused(small, tmp_path):
    replace(small, origin=small.origin + 0.7).write(np.ones(small.hu.shape, np.uint8), tmp_path / "mask.nii")
    with pytest.raises(InputError, match="grid"):
        read_label_map(tmp_path / "mask.nii", small)


def test_real_lungs_agree_with_the_chest_imaging_platform(shared_data):
    scan = ct.read_scan(shared_data / "ct/cip/ct-64.nrrd")
    reference = read_label_map(shared_data / "ct/cip/wholeLung-64.nrrd", scan)[0]
    assert dice(find_lungs(scan) > 0, reference > 0) >= 0.97


def test_info_of_a_real_series_names_no_identifier(shared_data, run):
    status, printed = run("ct", "info", shared_data / "ct/lidc/LIDC-IDRI-0002-slab", "--json")
    assert status == 0, printed
    facts = json.loads(printed)
    assert (facts["size"], facts["spacing_mm"][2], facts["hu"][0]) == ([512, 512, 80], 1.25, -1024)
    assert "1.3.6" not in printed
