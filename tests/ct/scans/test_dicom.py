"""The slices of a DICOM series stack into the plain scan, or give a refusal that names the true cause."""

import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from sample_scans import (
    SERIES_UID,
    assert_same_scan,
    coarse_phantom,
    compress_with_rle,
    set_tag,
    small_scan,
    write_dicom_series,
)

from wsi_ipf import InputError, ct
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.scans.reader import read_label_map

# Each is the true interval, the decimals to which positions are rounded, and the SliceThickness.
ROUNDINGS = [(1.25, 1, 1.25), (0.625, 1, 0.625), (0.625, 2, 1), (0.625, 1, 1.25), (2.5, 0, 2.5), (1.25, 0, 1.25)]


@pytest.fixture(scope="module")
def short_scan():
    return small_scan(12)


def shift_position(axis, shift_of):
    def change(index, image):
        image.ImagePositionPatient[axis] = round(image.ImagePositionPatient[axis] + shift_of(index), 3)

    return change


def round_positions(interval, digits, thickness, missing=None):
    """Return a `change` that spaces the slices at rounded positions, with a gap before the index `missing`."""

    def change(index, image):
        if missing is not None and index >= missing:
            index += 1
        image.ImagePositionPatient[2] = round(-200.013 + index * interval, digits)
        image.SliceThickness = thickness

    return change


def truncate_one_slice(index, image):
    if index == 3:
        image.PixelData = b"ab" * 9


@pytest.mark.parametrize("signs", [(1, 1), (-1, 1), (-1, -1)], ids=["supine", "feet first", "prone"])
def test_shuffled_slices_with_their_own_slopes_read_in_one_orientation(anisotropic_scan, tmp_path, signs):
    def rescale_odd_slices(index, image):
        if index % 2:
            stored = np.frombuffer(image.PixelData, np.int16)
            image.PixelData = (2 * stored + 20).tobytes()
            image.RescaleSlope = 0.5
            image.RescaleIntercept = -1034

    folder = write_dicom_series(tmp_path / "series", anisotropic_scan, rescale_odd_slices, signs)
    (folder / "notes.txt").write_text("not an image")
    assert_same_scan(ct.read_scan(folder), anisotropic_scan)


def test_a_series_written_by_itk(scan, tmp_path):
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    volume = scan.to_sitk(scan.hu)
    for index in range(len(scan.hu)):
        image = volume[:, :, index]
        position = "\\".join(map(str, scan.index_to_lps([index, 0, 0])))
        tags = {"0008|0060": "CT", "0020|000e": SERIES_UID, "0020|0037": r"1\0\0\0\1\0", "0020|0032": position}
        for key, value in tags.items():
            image.SetMetaData(key, value)
        writer.SetFileName(str(tmp_path / f"{index}.dcm"))
        writer.Execute(image)
    assert_same_scan(ct.read_scan(tmp_path), scan)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (shift_position(2, lambda index: 2 * (index > 5)), "missing slices"),
        (shift_position(2, lambda index: 0.7 * (index > 5)), "uneven gaps"),
        (shift_position(2, lambda index: -12 * (index > 5)), "two acquisitions"),
        (shift_position(1, lambda index: 0.5 * index), "gantry tilt of 14.0"),
        (set_tag("SeriesInstanceUID", lambda index: f"1.2.{1 + index % 2}"), "several series"),
        (set_tag("RescaleType", lambda index: "MGML"), "Hounsfield"),
        (set_tag("RescaleIntercept", lambda index: 0), "Hounsfield"),
        (set_tag("Modality", lambda index: "MR"), "no CT series"),
        (lambda index, image: delattr(image, "PixelSpacing"), "pixel spacing"),
        (truncate_one_slice, "cannot be decoded"),
    ],
)
def test_what_cannot_be_stacked_is_refused_by_name(anisotropic_scan, tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        ct.read_scan(write_dicom_series(tmp_path, anisotropic_scan, change))


def test_slices_shifted_sideways_are_refused(scan, tmp_path):
    def shift_middle_slices(index, image):
        if 5 < index < 12:
            image.ImagePositionPatient[0] += 8

    with pytest.raises(InputError, match=r"8\.0 mm sideways"):
        ct.read_scan(write_dicom_series(tmp_path, scan, shift_middle_slices))


@pytest.mark.parametrize(("interval", "digits", "thickness"), ROUNDINGS)
def test_rounded_positions_give_the_true_interval(scan, tmp_path, interval, digits, thickness):
    folder = write_dicom_series(tmp_path, scan, round_positions(interval, digits, thickness))
    tolerance = 0 if interval == thickness else 0.005
    assert ct.read_scan(folder).spacing[0] == pytest.approx(interval, abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("interval", "digits", "thickness"), [*ROUNDINGS, (1, 0, 1), (1, 0, 1.25), (0.3, 1, 0.3)])
@pytest.mark.parametrize("missing", [1, 12, 23])
def test_rounding_hides_no_missing_slice(scan, tmp_path, interval, digits, thickness, missing):
    folder = write_dicom_series(tmp_path, scan, round_positions(interval, digits, thickness, missing))
    with pytest.raises(InputError, match="Export the whole series"):
        ct.read_scan(folder)


@pytest.mark.slow
@pytest.mark.parametrize("signs", [(1, 1), (-1, 1)])
def test_uneven_levels_keep_their_own_positions(tmp_path, signs):
    heights = [-240, -150, -115]

    def set_height(index, image):
        image.ImagePositionPatient[2] = heights[index]

    whole, _ = coarse_phantom()
    three_levels = replace(whole, hu=whole.hu[5::12])
    scan = ct.read_scan(write_dicom_series(tmp_path / "hrct", three_levels, set_height, signs))
    positions = scan.index_to_lps([(index, 4, 4) for index in range(3)])
    np.testing.assert_array_equal(scan.hu, three_levels.hu)
    np.testing.assert_allclose(positions[:, 2], heights)
    np.testing.assert_allclose(scan.lps_to_index(positions)[:, 0], range(3), atol=1e-9)

    ct.segment_lungs(tmp_path / "hrct", tmp_path / "lungs.nii.gz")
    written_lungs, _ = read_label_map(tmp_path / "lungs.nii.gz", scan)
    np.testing.assert_array_equal(written_lungs, find_lungs(scan))


@pytest.mark.parametrize("pattern", ["3.dcm", "*.dcm"], ids=["one slice", "every slice"])
def test_copies_of_slices_count_once(short_scan, tmp_path, pattern):
    write_dicom_series(tmp_path, short_scan)
    for path in list(tmp_path.glob(pattern)):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    assert_same_scan(ct.read_scan(tmp_path), short_scan)
    assert ct.scan_info(tmp_path)["size"][2] == len(short_scan.hu)


def test_a_copy_may_have_another_uid_and_compression(short_scan, tmp_path):
    copy = pydicom.dcmread(write_dicom_series(tmp_path, short_scan) / "3.dcm")
    copy.compress(pydicom.uid.RLELossless, generate_instance_uid=True)
    copy.InstanceNumber = 99
    copy.save_as(tmp_path / "again.dcm")
    assert_same_scan(ct.read_scan(tmp_path), short_scan)


def test_a_slice_that_differs_in_one_voxel_is_no_copy(short_scan, tmp_path):
    other = pydicom.dcmread(write_dicom_series(tmp_path, short_scan) / "3.dcm")
    pixels = other.pixel_array
    pixels[30, 30] += 1
    other.PixelData = pixels.tobytes()
    other.save_as(tmp_path / "other.dcm")
    with pytest.raises(InputError, match="two different slices at one position"):
        ct.read_scan(tmp_path)


@pytest.mark.parametrize(
    ("tag", "value_of"),
    [
        ("AcquisitionNumber", lambda index: 1 + index % 2),
        ("AcquisitionNumber", lambda index: 1 + index % 3),
        ("AcquisitionNumber", lambda index: 1 + index // 2 % 2),
        ("AcquisitionNumber", lambda index: 1 + index // 2 + 12 * (index % 2)),
        ("AcquisitionTime", lambda index: f"10{15 + index % 2}{index * 0.25:05.2f}"),
        ("ConvolutionKernel", lambda index: ("B30f", "B70f")[index % 2]),
        ("InstanceNumber", lambda index: 1 + index // 2 + 12 * (index % 2)),
    ],
)
def test_interleaved_acquisitions_are_told_by_their_tags(scan, tmp_path, tag, value_of):
    folder = write_dicom_series(tmp_path, scan, set_tag(tag, value_of))
    with pytest.raises(InputError, match=f"two acquisitions .* {tag}"):
        ct.read_scan(folder)


@pytest.mark.parametrize("detector_rows", [1, 2, 4, 16])
def test_a_series_made_step_by_step_is_one_acquisition(scan, tmp_path, detector_rows):
    def step_and_shoot(index, image):
        step = (len(scan.hu) - index) // detector_rows
        row = index % detector_rows
        image.AcquisitionNumber = 1 + step
        image.InstanceNumber = 1 + row
        image.AcquisitionTime = f"1015{2 * step:02}.{row:02}"
        image.IrradiationEventUID = f"1.2.{step + 1}"

    assert_same_scan(ct.read_scan(write_dicom_series(tmp_path, scan, step_and_shoot)), scan)


@pytest.mark.parametrize("name", ["US", "hu", "H.U.", "Hounsfield Units", ""])
def test_rescale_types_that_may_be_hounsfield_units(scan, tmp_path, name):
    folder = write_dicom_series(tmp_path, scan, set_tag("RescaleType", lambda index: name))
    assert_same_scan(ct.read_scan(folder), scan)


@pytest.mark.parametrize("name", ["MGML", "Z_EFF", "HU_MOD", "OD"])
def test_rescale_types_of_other_quantities_are_named(scan, tmp_path, name):
    folder = write_dicom_series(tmp_path, scan, set_tag("RescaleType", lambda index: name))
    with pytest.raises(InputError, match=f"RescaleType is {name}"):
        ct.read_scan(folder)


def test_a_compressed_slice_cut_short_is_refused(anisotropic_scan, tmp_path):
    path = write_dicom_series(tmp_path, anisotropic_scan, compress_with_rle) / "3.dcm"
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="Copy the series again"):
        ct.read_scan(tmp_path)


def test_an_unknown_compression_is_named(scan, tmp_path):
    def label_as_mpeg(index, image):
        image.PixelData = pydicom.encaps.encapsulate([b"\0\1"])
        image.file_meta.TransferSyntaxUID = pydicom.uid.MPEG2MPML

    with pytest.raises(InputError, match="compressed as MPEG2"):
        ct.read_scan(write_dicom_series(tmp_path, scan, label_as_mpeg))
