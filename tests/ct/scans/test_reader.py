"""What every format shares: Hounsfield units, padding, label maps, digests and `ct info`."""

import json
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from sample_scans import coarse_phantom, write_dicom_series

from wsi_ipf import InputError, ct
from wsi_ipf.ct.scans import dicom
from wsi_ipf.ct.scans.reader import read_label_map, scan_digest


@pytest.mark.parametrize("padding", [-3024, 0, 3071])
def test_padding_becomes_air_without_a_tag(anisotropic_scan, tmp_path, padding):
    hu = anisotropic_scan.hu
    y, x = (np.linspace(-1, 1, count) for count in hu.shape[1:])
    outside = np.hypot(y[:, None], x) > 1
    padded = replace(anisotropic_scan, hu=np.where(outside, padding, hu))
    actual = ct.read_scan(write_dicom_series(tmp_path, padded))
    assert (actual.hu[:, outside] == -1024).all()
    np.testing.assert_array_equal(actual.hu[:, ~outside], hu[:, ~outside])


def test_no_voxel_size_is_guessed_and_normalised_data_is_refused(anisotropic_scan, tmp_path):
    hu = anisotropic_scan.hu
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: {2} {1} {0}\nendian: little\nencoding: raw\n\n"
    (tmp_path / "bare.nrrd").write_bytes(header.format(*hu.shape).encode() + hu.tobytes())
    with pytest.raises(InputError, match="voxel size"):
        ct.read_scan(tmp_path / "bare.nrrd")
    for values in (hu / 1000, (hu // 16 + 64).astype(np.uint8)):
        anisotropic_scan.write(values, tmp_path / "scaled.nii")
        with pytest.raises(InputError, match="Hounsfield"):
            ct.read_scan(tmp_path / "scaled.nii")


def test_interleaved_breaths_are_told_by_their_pictures_alone(scan, tmp_path):
    hu = scan.hu.copy()
    hu[1::2] = np.roll(hu[1::2], 2, axis=1)
    with pytest.raises(InputError, match="two acquisitions"):
        ct.read_scan(write_dicom_series(tmp_path, replace(scan, hu=hu)))


@pytest.mark.parametrize(
    ("name", "owner", "function"),
    [
        ("a.nrrd", sitk.ImageFileReader, "Execute"),
        ("a.nii", sitk, "DICOMOrient"),
        ("series", sitk, "ReadImage"),
        ("series", pydicom, "dcmread"),
    ],
)
def test_a_lack_of_memory_is_not_blamed_on_the_scan(scan, tmp_path, monkeypatch, name, owner, function):
    def run_out_of_memory(*arguments, **options):
        if owner is pydicom:
            raise MemoryError
        sitk.Image([2**20, 2**20, 2**15], sitk.sitkInt16)  # more than any machine can address

    path = tmp_path / name
    if path.suffix:
        scan.write(scan.hu, path)
    else:
        write_dicom_series(path, scan)
    monkeypatch.setattr(owner, function, run_out_of_memory)
    with pytest.raises(MemoryError):
        ct.read_scan(path)


def test_a_mask_of_another_grid_is_refused(anisotropic_scan, tmp_path):
    shifted = replace(anisotropic_scan, origin=anisotropic_scan.origin + 0.7)
    shifted.write(np.ones(shifted.hu.shape, np.uint8), tmp_path / "mask.nii")
    with pytest.raises(InputError, match="grid"):
        read_label_map(tmp_path / "mask.nii", anisotropic_scan)


def test_a_detached_header_is_digested_with_its_data(anisotropic_scan, tmp_path):
    path = tmp_path / "scan.mhd"
    sitk.WriteImage(anisotropic_scan.to_sitk(anisotropic_scan.hu), path)
    before = scan_digest(path)
    sitk.WriteImage(anisotropic_scan.to_sitk(anisotropic_scan.hu + 1), path)
    assert scan_digest(path) != before


def test_info_decodes_few_slices_and_describes_the_whole_scan(tmp_path, monkeypatch):
    scan, _ = coarse_phantom()
    decode_slice = Mock(wraps=dicom._decode_slice)
    monkeypatch.setattr(dicom, "_decode_slice", decode_slice)
    info = ct.scan_info(write_dicom_series(tmp_path, scan, signs=(-1, 1)))
    assert len(decode_slice.call_args_list) == 7
    assert info["hu_slices"] == 7
    assert info["size"] == [160, 112, 40]
    assert info["spacing_mm"] == [1.6, 1.6, 2]
    assert info["gapped"] is False
    assert info["origin_lps_mm"] == pytest.approx(scan.origin)


@pytest.mark.slow
def test_info_of_a_real_series_names_no_identifier(shared_data, run):
    status, printed = run("ct", "info", shared_data / "ct/lidc/LIDC-IDRI-0002-slab", "--json")
    assert status == 0, printed
    info = json.loads(printed)
    assert info["size"] == [512, 512, 80]
    assert info["spacing_mm"][2] == 1.25
    assert info["hu"][0] == -1024
    assert "1.3.6" not in printed
