"""The slices of a series are found among the other files of their folder."""

import numpy as np
import pydicom
import pytest
from sample_scans import assert_same_scan, compress_with_rle, set_tag, write_dicom_series

from wsi_ipf import InputError, ct

CORONAL = [1, 0, 0, 0, 0, -1]
REFORMATTED = ["DERIVED", "SECONDARY", "REFORMATTED"]


@pytest.mark.slow
def test_a_localizer_in_the_series_is_set_aside_and_compressed_slices_are_read(anisotropic_scan, tmp_path):
    folder = write_dicom_series(tmp_path / "series", anisotropic_scan, compress_with_rle)
    scout = pydicom.dcmread(next(folder.iterdir()))
    scout.ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    scout.ImageOrientationPatient = CORONAL
    scout.save_as(folder / "scout.dcm")
    assert_same_scan(ct.read_scan(folder), anisotropic_scan)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tags",
    [
        {"ImageOrientationPatient": CORONAL, "ImageType": REFORMATTED},
        {"ImageOrientationPatient": CORONAL},
        {"ImageType": REFORMATTED},
        {"ImageType": REFORMATTED, "ImagePositionPatient": [0, 0, 0], "PixelSpacing": [1, 1]},
        {"ImageType": ["DERIVED", "SECONDARY", "OTHER"], "ImagePositionPatient": None, "ImageOrientationPatient": None},
        {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
        {"SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage},
        {"SOPClassUID": pydicom.uid.MultiFrameTrueColorSecondaryCaptureImageStorage, "NumberOfFrames": 2},
    ],
)
def test_pictures_among_the_slices_are_set_aside(scan, tmp_path, tags):
    picture = pydicom.dcmread(write_dicom_series(tmp_path, scan) / "3.dcm")
    picture.update(tags)
    picture.save_as(tmp_path / "picture.dcm")
    assert_same_scan(ct.read_scan(tmp_path), scan)


@pytest.mark.slow
@pytest.mark.parametrize("outlier", [0, 9, 23])
def test_a_true_slice_is_never_set_aside(scan, tmp_path, outlier):
    retouch = set_tag("ImageType", lambda index: ["DERIVED" if index == outlier else "ORIGINAL", "PRIMARY", "AXIAL"])
    assert_same_scan(ct.read_scan(write_dicom_series(tmp_path / "retouched", scan, retouch)), scan)
    zoom = set_tag("PixelSpacing", lambda index: [2, 2] if index == outlier else [1, 1])
    with pytest.raises(InputError, match="mixes slices"):
        ct.read_scan(write_dicom_series(tmp_path / "zoomed", scan, zoom))


@pytest.mark.parametrize("form", ["implicit", "explicit", "file meta", "compressed"])
def test_slices_without_a_preamble(scan, tmp_path, form):
    write_dicom_series(tmp_path, scan)
    for path in list(tmp_path.iterdir()):
        image = pydicom.dcmread(path)
        path.unlink()
        image.preamble = None
        if form == "compressed":
            image.compress(pydicom.uid.RLELossless)
        elif form != "file meta":
            del image.file_meta
        pydicom.dcmwrite(path.with_suffix(""), image, implicit_vr=form == "implicit", little_endian=True)
    (tmp_path / "viewer.bin").write_bytes(b"\x08\x00" + np.random.default_rng(0).bytes(3000))
    assert_same_scan(ct.read_scan(tmp_path), scan)


def test_one_slice_of_a_plain_series_asks_for_its_folder(scan, tmp_path):
    with pytest.raises(InputError, match="Give the folder"):
        ct.read_scan(write_dicom_series(tmp_path, scan) / "3.dcm")


def test_a_damaged_tag_is_called_damaged(scan, tmp_path):
    path = write_dicom_series(tmp_path, scan) / "3.dcm"
    pixel_spacing_tag = b"\x28\x00\x30\x00"
    path.write_bytes(path.read_bytes().replace(pixel_spacing_tag + b"DS", pixel_spacing_tag + b"D\xff"))
    with pytest.raises(InputError, match="damaged DICOM file"):
        ct.read_scan(tmp_path)
