"""Multi-frame files, and series that hold copies of slices, give the plain series."""

import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate
from sample_data import read_rows
from sample_scans import PATIENT_NAME, SERIES_UID, assert_same_scan, small_scan, write_dicom_series

from wsi_ipf import InputError, ct

SLICES = 12
SHUFFLED = np.random.default_rng(0).permutation(SLICES).tolist()
ENCODERS = {
    uid.JPEGLosslessSV1: lambda plane: imagecodecs.jpeg8_encode(plane, lossless=True, predictor=1, bitspersample=16),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda plane: imagecodecs.jpeg2k_encode(plane, codecformat="j2k", reversible=True),
}


@pytest.fixture(scope="module")
def scan():
    return small_scan(SLICES)


def item(**tags):
    made = Dataset()
    made.update(tags)
    return made


def enhanced(scan, order=range(SLICES), shared=True):
    """Unless the groups are shared, each frame has its own, with a slope and an intercept of its own."""
    image = item(
        SOPClassUID=uid.EnhancedCTImageStorage, SeriesInstanceUID=SERIES_UID, Modality="CT", PatientName=PATIENT_NAME
    )
    image.ImageType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    image.PerFrameFunctionalGroupsSequence = []
    planes = []
    for number in order:
        factor = 1 if shared else 1 + number % 2
        intercept = -1024 if shared else -1024 - number
        planes.append((scan.hu[number] - intercept) * factor)
        rescale = item(RescaleSlope=1 / factor, RescaleIntercept=intercept, RescaleType="HU")
        groups = item(
            PixelMeasuresSequence=[item(PixelSpacing=scan.spacing[1:].round(4).tolist(), SliceThickness=2)],
            PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
            PixelValueTransformationSequence=[rescale],
            CTReconstructionSequence=[item(ConvolutionKernel="B30f")],
        )
        frame = Dataset() if shared else groups
        frame.PlanePositionSequence = [item(ImagePositionPatient=scan.index_to_lps([number, 0, 0]).tolist())]
        image.PerFrameFunctionalGroupsSequence.append(frame)
    image.SharedFunctionalGroupsSequence = [groups] if shared else []
    pixels = np.array(planes, np.uint16)
    image.set_pixel_data(pixels if len(pixels) > 1 else pixels[0], "MONOCHROME2", 16)
    image.NumberOfFrames = len(pixels)
    return image


def saved(image, path):
    image.save_as(path, enforce_file_format=True)
    return path


def compressed(image, syntax):
    if syntax in ENCODERS:
        frames = [bytes(ENCODERS[syntax](plane)) for plane in image.pixel_array]
        image.PixelData = encapsulate(frames, fragments_per_frame=2, has_bot=False)
    elif syntax == uid.RLELossless:
        image.compress(syntax)
    image.file_meta.TransferSyntaxUID = syntax
    return image


def test_an_enhanced_file_reads_as_simpleitk_reads_it(scan, tmp_path):
    path = saved(enhanced(scan), tmp_path / "a.dcm")
    found = ct.read_scan(path)
    expected = sitk.ReadImage(path)
    np.testing.assert_array_equal(found.hu, sitk.GetArrayFromImage(expected))
    np.testing.assert_allclose(
        found.index_to_lps([7, 5, 3]), expected.TransformIndexToPhysicalPoint((3, 5, 7)), atol=1e-3
    )


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("given", ["IM0001", "."], ids=["file", "folder"])
def test_unordered_frames_give_the_plain_series(scan, tmp_path, shared, given):
    saved(enhanced(scan, SHUFFLED, shared), tmp_path / "IM0001")
    found = ct.read_scan(tmp_path / given)
    assert_same_scan(found, scan)
    assert found.acquisition.kernel == "B30f"
    assert found.acquisition.thickness_mm == (2,)


@pytest.mark.parametrize(
    "syntax",
    [*ENCODERS, uid.RLELossless, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian],
    ids=lambda syntax: syntax.keyword,
)
def test_compressed_frames_keep_their_own_rescale(scan, tmp_path, syntax):
    image = compressed(enhanced(scan, SHUFFLED, shared=False), syntax)
    assert_same_scan(ct.read_scan(saved(image, tmp_path / "a.dcm")), scan)


def test_a_series_divided_among_several_files(scan, tmp_path):
    for name, part in enumerate((SHUFFLED[:1], SHUFFLED[1:7], SHUFFLED[7:])):
        saved(enhanced(scan, part), tmp_path / f"{name}.dcm")
    assert_same_scan(ct.read_scan(tmp_path), scan)


def test_a_legacy_converted_file_with_a_localizer_among_its_frames(scan, tmp_path):
    image = enhanced(scan, [*SHUFFLED, 0], shared=False)
    image.SOPClassUID = uid.LegacyConvertedEnhancedCTImageStorage
    image.SharedFunctionalGroupsSequence = [
        item(UnassignedSharedConvertedAttributesSequence=[item(ConvolutionKernel="LUNG")])
    ]
    for frame in image.PerFrameFunctionalGroupsSequence:
        del frame.CTReconstructionSequence
    frame.CTImageFrameTypeSequence = [item(FrameType=["ORIGINAL", "PRIMARY", "LOCALIZER", "NONE"])]
    frame.PlaneOrientationSequence[0].ImageOrientationPatient = [1, 0, 0, 0, 0, -1]
    found = ct.read_scan(saved(image, tmp_path / "a.dcm"))
    assert_same_scan(found, scan)
    assert found.acquisition.kernel == "LUNG"


def in_turn(number, frame):
    frame.FrameContentSequence = [item(FrameAcquisitionNumber=1 + number % 2)]


def in_other_units(number, frame):
    frame.PixelValueTransformationSequence[0].RescaleType = "MGML"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (in_turn, "two acquisitions"),
        (in_other_units, "RescaleType is MGML"),
        (lambda number, frame: frame.pop("PixelMeasuresSequence"), "pixel spacing"),
        (lambda number, frame: frame.pop("PlanePositionSequence"), "position"),
        (lambda number, frame: number == 4 and frame.pop("PixelValueTransformationSequence"), "rescale tags"),
    ],
)
def test_frames_are_checked_as_slices_are(scan, tmp_path, change, cause):
    image = enhanced(scan, shared=False)
    for number, frame in enumerate(image.PerFrameFunctionalGroupsSequence):
        change(number, frame)
    with pytest.raises(InputError, match=cause):
        ct.read_scan(saved(image, tmp_path / "a.dcm"))


def test_frames_without_functional_groups_are_refused(scan, tmp_path):
    image = enhanced(scan)
    image.PerFrameFunctionalGroupsSequence.pop()
    with pytest.raises(InputError, match="damaged"):
        ct.read_scan(saved(image, tmp_path / "a.dcm"))
    del image.PerFrameFunctionalGroupsSequence
    with pytest.raises(InputError, match="where its frames lie"):
        ct.read_scan(saved(image, tmp_path / "a.dcm"))


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless])
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.995])
def test_an_enhanced_file_cut_short_is_refused(scan, tmp_path, syntax, kept):
    path = saved(compressed(enhanced(scan), syntax), tmp_path / "a.dcm")
    content = path.read_bytes()
    path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(InputError, match="Copy the series again"):
        ct.read_scan(path)


def test_one_slice_of_a_plain_series_asks_for_its_folder(scan, tmp_path):
    with pytest.raises(InputError, match="Give the folder"):
        ct.read_scan(write_dicom_series(tmp_path, scan) / "3.dcm")


@pytest.mark.parametrize("name", [SERIES_UID, f"{SERIES_UID}.dcm", "2.25.123456789012345678901234567890"])
def test_no_identifier_of_an_enhanced_file_is_written(scan, tmp_path, run, name):
    path = saved(enhanced(scan), tmp_path / name)
    output = tmp_path / "out"
    status, printed = run("ct", "density", path, "-o", output / "d.csv")
    assert status == 0, printed
    assert read_rows(output / "d.csv")[0]["scan"].startswith("scan-")
    written = b"".join(bytes(file) + file.read_bytes() for file in output.rglob("*") if file.is_file())
    for identifier in (PATIENT_NAME, SERIES_UID[:20], name[:20]):
        assert identifier.encode() not in written


@pytest.mark.parametrize("copied", ["3.dcm", "*.dcm"], ids=["one slice", "every slice"])
def test_copies_of_slices_count_once(scan, tmp_path, copied):
    for path in list(write_dicom_series(tmp_path, scan).glob(copied)):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    assert_same_scan(ct.read_scan(tmp_path), scan)
    assert ct.scan_info(tmp_path)["size"][2] == SLICES


def test_a_copy_may_have_another_uid_and_compression(scan, tmp_path):
    copy = pydicom.dcmread(write_dicom_series(tmp_path, scan) / "3.dcm")
    copy.compress(uid.RLELossless, generate_instance_uid=True)
    copy.InstanceNumber = 99
    copy.save_as(tmp_path / "again.dcm")
    assert_same_scan(ct.read_scan(tmp_path), scan)


def test_a_repeated_frame_counts_once(scan, tmp_path):
    assert_same_scan(ct.read_scan(saved(enhanced(scan, [5, *SHUFFLED]), tmp_path / "a.dcm")), scan)


def test_a_slice_that_differs_in_one_voxel_is_no_copy(scan, tmp_path):
    other = pydicom.dcmread(write_dicom_series(tmp_path, scan) / "3.dcm")
    pixels = other.pixel_array
    pixels[30, 30] += 1
    other.PixelData = pixels.tobytes()
    other.save_as(tmp_path / "other.dcm")
    with pytest.raises(InputError, match="two different slices at one position"):
        ct.read_scan(tmp_path)


def test_a_copy_does_not_stand_in_for_a_missing_slice(scan, tmp_path):
    order = [0, 1, 2, 3, 3, *range(5, SLICES)]
    with pytest.raises(InputError, match="missing slices"):
        ct.read_scan(saved(enhanced(scan, order), tmp_path / "a.dcm"))


def test_copies_of_a_single_slice_are_no_series(scan, tmp_path):
    with pytest.raises(InputError, match="only copies of one slice"):
        ct.read_scan(saved(enhanced(scan, [3, 3]), tmp_path / "a.dcm"))
