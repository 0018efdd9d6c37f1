"""Scans as other programs write them give the plain scan, or a refusal that names the true cause."""

import gzip
from dataclasses import replace

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from sample_scans import SERIES_UID, assert_same_scan, small_scan, write_dicom_series
from scipy.spatial.transform import Rotation

from wsi_ipf import InputError, ct


@pytest.fixture(scope="module")
def scan():
    return small_scan(24)


def affine_of(scan):
    affine = np.eye(4)
    affine[:3] = np.column_stack([scan.direction * scan.spacing[::-1], scan.origin])
    return np.diag([-1, -1, 1, 1]) @ affine


def write_nifti(path, scan, qform=None, sform=None, codes=(1, 1)):
    image = nibabel.Nifti1Image(scan.hu.T, None)
    image.header.set_zooms(scan.spacing[::-1])
    image.set_qform(qform, codes[0] if qform is not None else 0)
    image.set_sform(sform, codes[1] if sform is not None else 0)
    image.to_filename(path)
    return path


def sheared(affine, slope, axes=(1, 2)):
    shear = np.eye(4)
    shear[axes] = slope
    return np.column_stack([(shear @ affine)[:, :3], affine[:, 3]])


@pytest.mark.parametrize("degrees", [0.5, -3, 18.5, 30])
@pytest.mark.parametrize("codes", [(1, 1), (1, 2), (0, 2)])
def test_a_tilted_nifti_is_refused_as_tilted(scan, tmp_path, degrees, codes):
    tilted = sheared(affine_of(scan), np.tan(np.radians(degrees)))
    with pytest.raises(InputError, match=f"gantry tilt of {abs(degrees):.1f} degrees"):
        ct.read_scan(write_nifti(tmp_path / "a.nii", scan, tilted, tilted, codes))


@pytest.mark.parametrize(("slope", "axes"), [(5e-4, (1, 2)), (-3e-3, (0, 2)), (2e-4, (0, 1))])
def test_a_slightly_skewed_nifti_is_read_and_so_is_its_mask(scan, tmp_path, slope, axes):
    path = write_nifti(tmp_path / "a.nii", scan, sform=sheared(affine_of(scan), slope, axes))
    assert_same_scan(ct.read_scan(path), scan)
    volumes = ct.segment_lungs(path, tmp_path / "lungs.nii.gz")
    assert ct.segment_lungs(path, tmp_path / "again.nii.gz", mask=tmp_path / "lungs.nii.gz") == volumes


def test_rounding_does_not_make_slices_of_5_mm_gapped(scan, tmp_path):
    thick = replace(scan, spacing=np.array([5.0000005, *scan.spacing[1:]]))
    assert not ct.read_scan(write_nifti(tmp_path / "a.nii", thick, sform=affine_of(thick))).is_gapped


@pytest.mark.parametrize("change", [(-1, 1, 1, 1), (1, 1, 2, 1)], ids=["mirrored", "stretched"])
@pytest.mark.parametrize("code", [1, 2])
def test_forms_that_disagree_on_sides_or_size_are_refused(scan, tmp_path, change, code):
    affine = affine_of(scan)
    with pytest.raises(InputError, match=r"qform .* sform .* disagree"):
        ct.read_scan(write_nifti(tmp_path / "a.nii", scan, affine, affine * change, (1, code)))


@pytest.mark.parametrize("codes", [(1, 0), (0, 2), (1, 1), (1, 2), (2, 1), (1, 4)])
def test_forms_that_differ_in_place_alone_are_chosen_between_as_itk_does(scan, tmp_path, codes):
    turned = nibabel.affines.from_matvec(Rotation.from_euler("xz", (7, -12), True).as_matrix(), (5, 6, 7))
    path = write_nifti(tmp_path / "a.nii", scan, affine_of(scan), turned @ affine_of(scan), codes)
    found, expected = ct.read_scan(path), sitk.ReadImage(path)
    np.testing.assert_allclose(
        found.index_to_lps([7, 5, 3]), expected.TransformIndexToPhysicalPoint((3, 5, 7)), atol=1e-3
    )


def test_a_nifti_without_one_voxel_size_is_refused(scan, tmp_path):
    with pytest.raises(InputError, match="does not record its voxel size"):
        ct.read_scan(write_nifti(tmp_path / "none.nii", scan))
    with pytest.raises(InputError, match="two voxel sizes"):
        ct.read_scan(write_nifti(tmp_path / "two.nii", scan, sform=np.eye(4)))


@pytest.mark.parametrize("version", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize(("unit", "mm"), [("mm", 1), ("unknown", 1), ("meter", 1000), ("micron", 0.001)])
@pytest.mark.parametrize("order", "<>")
def test_nifti_versions_units_byte_orders_and_slopes(scan, tmp_path, version, unit, mm, order):
    stored = (2 * scan.hu.T[..., None] + 4000).astype(f"{order}u2")
    affine = np.diag([1 / mm] * 3 + [1]) @ affine_of(scan)
    image = version(stored, affine, version.header_class(endianness=order), dtype=stored.dtype)
    image.header.set_xyzt_units(unit, "sec")
    image.header.set_slope_inter(0.5, -2000)
    (tmp_path / "unpacked.NII.gz").write_bytes(image.to_bytes())
    assert_same_scan(ct.read_scan(tmp_path / "unpacked.NII.gz"), scan)


def test_a_changed_byte_in_a_packed_nifti_is_seen(scan, tmp_path):
    packed = bytearray(gzip.compress(nibabel.Nifti1Image(scan.hu.T, affine_of(scan)).to_bytes(), 0))
    packed[5000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(packed)
    with pytest.raises(InputError, match="damaged"):
        ct.read_scan(tmp_path / "a.nii.gz")


def test_the_units_of_a_nrrd_file_count(scan, tmp_path):
    in_cm = replace(scan, spacing=scan.spacing / 10, origin=scan.origin / 10)
    sitk.WriteImage(in_cm.to_sitk(scan.hu), path := tmp_path / "a.nhdr")
    path.write_text(path.read_text().replace("space origin", 'space units: "cm" "cm" "cm"\nspace origin'))
    assert_same_scan(ct.read_scan(path), scan)
    (tmp_path / "a.raw").unlink()
    with pytest.raises(InputError, match="lacks the data file"):
        ct.read_scan(path)


def tagged(tag, value_of):
    return lambda number, image: setattr(image, tag, value_of(number))


@pytest.mark.parametrize(
    ("tag", "value_of"),
    [
        ("AcquisitionNumber", lambda n: 1 + n % 2),
        ("AcquisitionNumber", lambda n: 1 + n % 3),
        ("AcquisitionNumber", lambda n: 1 + n // 2 % 2),
        ("AcquisitionNumber", lambda n: 1 + n // 2 + 12 * (n % 2)),
        ("AcquisitionTime", lambda n: f"10{15 + n % 2}{n * 0.25:05.2f}"),
        ("ConvolutionKernel", lambda n: ("B30f", "B70f")[n % 2]),
        ("InstanceNumber", lambda n: 1 + n // 2 + 12 * (n % 2)),
    ],
)
def test_interleaved_acquisitions_are_told_by_their_tags(scan, tmp_path, tag, value_of):
    with pytest.raises(InputError, match=f"two acquisitions .* {tag}"):
        ct.read_scan(write_dicom_series(tmp_path, scan, tagged(tag, value_of)))


def test_interleaved_breaths_are_told_by_their_pictures_alone(scan, tmp_path):
    hu = scan.hu.copy()
    hu[1::2] = np.roll(hu[1::2], 2, 1)
    with pytest.raises(InputError, match="two acquisitions"):
        ct.read_scan(write_dicom_series(tmp_path, replace(scan, hu=hu)))


@pytest.mark.parametrize("rows", [1, 2, 4, 16])
def test_a_series_made_step_by_step_is_one_acquisition(scan, tmp_path, rows):
    def stepped(number, image):
        step = (len(scan.hu) - number) // rows
        image.AcquisitionNumber, image.InstanceNumber = 1 + step, 1 + number % rows
        image.AcquisitionTime, image.IrradiationEventUID = f"1015{2 * step:02}.{number % rows:02}", f"1.2.{step + 1}"

    assert_same_scan(ct.read_scan(write_dicom_series(tmp_path, scan, stepped)), scan)


@pytest.mark.parametrize("name", ["US", "hu", "H.U.", "Hounsfield Units", ""])
def test_rescale_types_that_may_be_hounsfield_units(scan, tmp_path, name):
    assert_same_scan(ct.read_scan(write_dicom_series(tmp_path, scan, tagged("RescaleType", lambda n: name))), scan)


@pytest.mark.parametrize("name", ["MGML", "Z_EFF", "HU_MOD", "OD"])
def test_rescale_types_of_other_quantities_are_named(scan, tmp_path, name):
    with pytest.raises(InputError, match=f"RescaleType is {name}"):
        ct.read_scan(write_dicom_series(tmp_path, scan, tagged("RescaleType", lambda n: name)))


def test_a_series_written_by_itk(scan, tmp_path):
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for number in range(len(scan.hu)):
        image, position = scan.to_sitk(scan.hu)[:, :, number], "\\".join(map(str, scan.index_to_lps([number, 0, 0])))
        tags = {"0008|0060": "CT", "0020|000e": SERIES_UID, "0020|0037": r"1\0\0\0\1\0", "0020|0032": position}
        for key, value in tags.items():
            image.SetMetaData(key, value)
        writer.SetFileName(str(tmp_path / f"{number}.dcm"))
        writer.Execute(image)
    assert_same_scan(ct.read_scan(tmp_path), scan)


@pytest.mark.parametrize("form", ["implicit", "explicit", "file meta", "compressed"])
def test_slices_without_a_preamble(scan, tmp_path, form):
    for path in list(write_dicom_series(tmp_path, scan).iterdir()):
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


def spaced(interval, digits, thickness, missing=99):
    def change(number, image):
        image.ImagePositionPatient[2] = round(-200.013 + (number + (number >= missing)) * interval, digits)
        image.SliceThickness = thickness

    return change


ROUNDINGS = [(1.25, 1, 1.25), (0.625, 1, 0.625), (0.625, 2, 1), (0.625, 1, 1.25), (2.5, 0, 2.5), (1.25, 0, 1.25)]


@pytest.mark.parametrize(("interval", "digits", "thickness"), ROUNDINGS)
def test_rounded_positions_give_the_true_interval(scan, tmp_path, interval, digits, thickness):
    found = ct.read_scan(write_dicom_series(tmp_path, scan, spaced(interval, digits, thickness)))
    assert found.spacing[0] == pytest.approx(interval, abs=0 if interval == thickness else 0.005)


@pytest.mark.parametrize(("interval", "digits", "thickness"), [*ROUNDINGS, (1, 0, 1), (1, 0, 1.25), (0.3, 1, 0.3)])
@pytest.mark.parametrize("missing", [1, 12, 23])
def test_rounding_hides_no_missing_slice(scan, tmp_path, interval, digits, thickness, missing):
    with pytest.raises(InputError, match="Export the whole series"):
        ct.read_scan(write_dicom_series(tmp_path, scan, spaced(interval, digits, thickness, missing)))


CORONAL, DERIVED = [1, 0, 0, 0, 0, -1], ["DERIVED", "SECONDARY", "REFORMATTED"]


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageOrientationPatient": CORONAL, "ImageType": DERIVED},
        {"ImageOrientationPatient": CORONAL},
        {"ImageType": DERIVED},
        {"ImageType": DERIVED, "ImagePositionPatient": [0, 0, 0], "PixelSpacing": [1, 1]},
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


@pytest.mark.parametrize("odd", [0, 9, 23])
def test_a_true_slice_is_never_set_aside(scan, tmp_path, odd):
    retouched = tagged("ImageType", lambda n: ["DERIVED" if n == odd else "ORIGINAL", "PRIMARY", "AXIAL"])
    assert_same_scan(ct.read_scan(write_dicom_series(tmp_path / "retouched", scan, retouched)), scan)
    with pytest.raises(InputError, match="mixes slices"):
        ct.read_scan(
            write_dicom_series(tmp_path / "zoomed", scan, tagged("PixelSpacing", lambda n: [1 + (n == odd)] * 2))
        )


def test_slices_shifted_sideways_are_refused(scan, tmp_path):
    def shifted(number, image):
        image.ImagePositionPatient[0] += 8 * (5 < number < 12)

    with pytest.raises(InputError, match=r"8\.0 mm sideways"):
        ct.read_scan(write_dicom_series(tmp_path, scan, shifted))


def test_a_damaged_tag_is_called_damaged(scan, tmp_path):
    path, spacing = write_dicom_series(tmp_path, scan) / "3.dcm", b"\x28\x00\x30\x00"
    path.write_bytes(path.read_bytes().replace(spacing + b"DS", spacing + b"D\xff"))
    with pytest.raises(InputError, match="damaged DICOM file"):
        ct.read_scan(tmp_path)


def test_an_unknown_compression_is_named(scan, tmp_path):
    def packed(number, image):
        image.PixelData = pydicom.encaps.encapsulate([b"\0\1"])
        image.file_meta.TransferSyntaxUID = pydicom.uid.MPEG2MPML

    with pytest.raises(InputError, match="compressed as MPEG2"):
        ct.read_scan(write_dicom_series(tmp_path, scan, packed))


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
    def fail(*arguments, **options):
        if owner is pydicom:
            raise MemoryError
        sitk.Image([2**20, 2**20, 2**15], sitk.sitkInt16)  # more than any machine can address

    path = tmp_path / name
    if path.suffix:
        scan.write(scan.hu, path)
    else:
        write_dicom_series(path, scan)
    monkeypatch.setattr(owner, function, fail)
    with pytest.raises(MemoryError):
        ct.read_scan(path)
