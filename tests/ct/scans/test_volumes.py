"""NIfTI, NRRD and MetaImage files, as other programs write them, give the plain scan or a refusal that says why."""

import gzip
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from sample_scans import assert_same_geometry_as_itk, assert_same_scan
from scipy.spatial.transform import Rotation

from wsi_ipf import InputError, ct


def ras_affine(scan):
    lps_affine = np.eye(4)
    lps_affine[:3] = np.column_stack([scan.direction * scan.spacing[::-1], scan.origin])
    return np.diag([-1, -1, 1, 1]) @ lps_affine


def shear(affine, factor, axes=(1, 2)):
    """Return the affine with sheared axes and the same origin."""
    matrix = np.eye(4)
    matrix[axes] = factor
    return np.column_stack([(matrix @ affine)[:, :3], affine[:, 3]])


def write_nifti(path, scan, qform=None, sform=None, codes=(1, 1)):
    qform_code, sform_code = codes
    image = nibabel.Nifti1Image(scan.hu.T, None)
    image.header.set_zooms(scan.spacing[::-1])
    image.set_qform(qform, 0 if qform is None else qform_code)
    image.set_sform(sform, 0 if sform is None else sform_code)
    image.to_filename(path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mhd"])
@pytest.mark.parametrize("order", ["LPS", "RAS", "RPI", "PSL"])
def test_volumes_read_alike_and_masks_keep_their_voxel_order(anisotropic_scan, tmp_path, suffix, order):
    path = tmp_path / f"scan{suffix}"
    stored = sitk.DICOMOrient(anisotropic_scan.to_sitk(anisotropic_scan.hu), order)
    sitk.WriteImage(stored, path)
    actual = ct.read_scan(path)
    assert_same_scan(actual, anisotropic_scan)
    position = actual.index_to_lps(actual.from_file_indices([3, 5, 7]))
    np.testing.assert_allclose(position, stored.TransformIndexToPhysicalPoint((3, 5, 7)), atol=1e-3)

    ct.segment_lungs(path, tmp_path / "mask.nii.gz")
    mask = sitk.ReadImage(tmp_path / "mask.nii.gz")
    np.testing.assert_allclose(mask.GetOrigin(), stored.GetOrigin(), atol=1e-4)
    np.testing.assert_allclose(mask.GetDirection(), stored.GetDirection(), atol=1e-4)
    labels = sitk.GetArrayFromImage(mask)
    assert np.median(sitk.GetArrayFromImage(stored)[labels > 0]) < -700
    right_lung_voxel = np.argwhere(labels == 1)[0, ::-1].tolist()
    assert mask.TransformIndexToPhysicalPoint(right_lung_voxel)[0] < 0  # right is -x


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_a_file_cut_short_is_refused(anisotropic_scan, tmp_path, suffix):
    path = tmp_path / f"scan{suffix}"
    anisotropic_scan.write(anisotropic_scan.hu, path)
    path.write_bytes(path.read_bytes()[:-20_000])
    with pytest.raises(InputError, match="cut short"):
        ct.read_scan(path)


def test_a_sheared_nrrd_is_refused_as_tilted(scan, tmp_path):
    tilted = replace(scan, direction=np.array([[1, 0, 0], [0, 1, 0.259], [0, 0, 0.966]]))
    sitk.WriteImage(tilted.to_sitk(scan.hu), tmp_path / "tilted.nrrd")
    with pytest.raises(InputError, match="gantry tilt"):
        ct.read_scan(tmp_path / "tilted.nrrd")


def test_the_units_of_a_nrrd_file_count(scan, tmp_path):
    path = tmp_path / "a.nhdr"
    in_cm = replace(scan, spacing=scan.spacing / 10, origin=scan.origin / 10)
    sitk.WriteImage(in_cm.to_sitk(scan.hu), path)
    path.write_text(path.read_text().replace("space origin", 'space units: "cm" "cm" "cm"\nspace origin'))
    assert_same_scan(ct.read_scan(path), scan)
    (tmp_path / "a.raw").unlink()
    with pytest.raises(InputError, match="lacks the data file"):
        ct.read_scan(path)


@pytest.mark.parametrize("degrees", [0.5, -3, 18.5, 30])
@pytest.mark.parametrize("codes", [(1, 1), (1, 2), (0, 2)])
def test_a_tilted_nifti_is_refused_as_tilted(scan, tmp_path, degrees, codes):
    tilted = shear(ras_affine(scan), np.tan(np.radians(degrees)))
    path = write_nifti(tmp_path / "a.nii", scan, qform=tilted, sform=tilted, codes=codes)
    with pytest.raises(InputError, match=f"gantry tilt of {abs(degrees):.1f} degrees"):
        ct.read_scan(path)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "axes"), [(5e-4, (1, 2)), (-3e-3, (0, 2)), (2e-4, (0, 1))])
def test_a_slightly_skewed_nifti_is_read_and_so_is_its_mask(scan, tmp_path, factor, axes):
    path = write_nifti(tmp_path / "a.nii", scan, sform=shear(ras_affine(scan), factor, axes))
    assert_same_scan(ct.read_scan(path), scan)
    volumes = ct.segment_lungs(path, tmp_path / "lungs.nii.gz")
    assert ct.segment_lungs(path, tmp_path / "again.nii.gz", mask=tmp_path / "lungs.nii.gz") == volumes


def test_rounding_does_not_make_slices_of_5_mm_gapped(scan, tmp_path):
    thick = replace(scan, spacing=np.array([5.0000005, *scan.spacing[1:]]))
    path = write_nifti(tmp_path / "a.nii", thick, sform=ras_affine(thick))
    assert not ct.read_scan(path).is_gapped


@pytest.mark.parametrize("scales", [(-1, 1, 1, 1), (1, 1, 2, 1)], ids=["mirrored", "stretched"])
@pytest.mark.parametrize("sform_code", [1, 2])
def test_forms_that_disagree_on_sides_or_size_are_refused(scan, tmp_path, scales, sform_code):
    affine = ras_affine(scan)
    path = write_nifti(tmp_path / "a.nii", scan, qform=affine, sform=affine * scales, codes=(1, sform_code))
    with pytest.raises(InputError, match=r"qform .* sform .* disagree"):
        ct.read_scan(path)


@pytest.mark.parametrize("codes", [(1, 0), (0, 2), (1, 1), (1, 2), (2, 1), (1, 4)])
def test_forms_that_differ_in_place_alone_are_chosen_between_as_itk_does(scan, tmp_path, codes):
    rotation = Rotation.from_euler("xz", (7, -12), degrees=True).as_matrix()
    rigid_motion = nibabel.affines.from_matvec(rotation, (5, 6, 7))
    affine = ras_affine(scan)
    path = write_nifti(tmp_path / "a.nii", scan, qform=affine, sform=rigid_motion @ affine, codes=codes)
    assert_same_geometry_as_itk(ct.read_scan(path), sitk.ReadImage(path))


def test_a_nifti_without_one_voxel_size_is_refused(scan, tmp_path):
    with pytest.raises(InputError, match="does not record its voxel size"):
        ct.read_scan(write_nifti(tmp_path / "none.nii", scan))
    with pytest.raises(InputError, match="two voxel sizes"):
        ct.read_scan(write_nifti(tmp_path / "two.nii", scan, sform=np.eye(4)))


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize(("unit", "mm_per_unit"), [("mm", 1), ("unknown", 1), ("meter", 1000), ("micron", 0.001)])
@pytest.mark.parametrize("byte_order", "<>")
def test_nifti_versions_units_byte_orders_and_slopes(scan, tmp_path, image_class, unit, mm_per_unit, byte_order):
    stored = (2 * scan.hu.T[..., None] + 4000).astype(f"{byte_order}u2")
    affine = np.diag([1 / mm_per_unit] * 3 + [1]) @ ras_affine(scan)
    image = image_class(stored, affine, image_class.header_class(endianness=byte_order), dtype=stored.dtype)
    image.header.set_xyzt_units(unit, "sec")
    image.header.set_slope_inter(0.5, -2000)
    (tmp_path / "unpacked.NII.gz").write_bytes(image.to_bytes())
    assert_same_scan(ct.read_scan(tmp_path / "unpacked.NII.gz"), scan)


def test_a_changed_byte_in_a_packed_nifti_is_seen(scan, tmp_path):
    image = nibabel.Nifti1Image(scan.hu.T, ras_affine(scan))
    gzipped = bytearray(gzip.compress(image.to_bytes(), compresslevel=0))
    gzipped[5000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(gzipped)
    with pytest.raises(InputError, match="damaged"):
        ct.read_scan(tmp_path / "a.nii.gz")
