"""Enhanced and legacy converted multi-frame files give the same scan as the plain series."""

import imagecodecs
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate
from sample_data import read_rows
from sample_scans import PATIENT_NAME, SERIES_UID, assert_same_geometry_as_itk, assert_same_scan, small_scan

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


def dataset(**tags):
    result = Dataset()
    result.update(tags)
    return result


def enhanced_ct(scan, order=range(SLICES), shared=True):
    """Return a multi-frame dataset. Unless the groups are shared, each frame has its own, with a rescale of its own."""
    image = dataset(
        SOPClassUID=uid.EnhancedCTImageStorage,
        SeriesInstanceUID=SERIES_UID,
        Modality="CT",
        PatientName=PATIENT_NAME,
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
    )
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    image.PerFrameFunctionalGroupsSequence = []
    planes = []
    for index in order:
        factor = 1 if shared else 1 + index % 2
        intercept = -1024 if shared else -1024 - index
        planes.append((scan.hu[index] - intercept) * factor)
        rescale = dataset(RescaleSlope=1 / factor, RescaleIntercept=intercept, RescaleType="HU")
        groups = dataset(
            PixelMeasuresSequence=[dataset(PixelSpacing=scan.spacing[1:].round(4).tolist(), SliceThickness=2)],
            PlaneOrientationSequence=[dataset(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
            PixelValueTransformationSequence=[rescale],
            CTReconstructionSequence=[dataset(ConvolutionKernel="B30f")],
        )
        frame = Dataset() if shared else groups
        frame.PlanePositionSequence = [dataset(ImagePositionPatient=scan.index_to_lps([index, 0, 0]).tolist())]
        image.PerFrameFunctionalGroupsSequence.append(frame)
    image.SharedFunctionalGroupsSequence = [groups] if shared else []
    pixels = np.array(planes, np.uint16)
    image.set_pixel_data(pixels if len(pixels) > 1 else pixels[0], "MONOCHROME2", 16)
    image.NumberOfFrames = len(pixels)
    return image


def save(image, path):
    image.save_as(path, enforce_file_format=True)
    return path


def transcode(image, syntax):
    if syntax in ENCODERS:
        frames = [bytes(ENCODERS[syntax](plane)) for plane in image.pixel_array]
        image.PixelData = encapsulate(frames, fragments_per_frame=2, has_bot=False)
    elif syntax == uid.RLELossless:
        image.compress(syntax)
    image.file_meta.TransferSyntaxUID = syntax
    return image


def test_an_enhanced_file_reads_as_simpleitk_reads_it(scan, tmp_path):
    path = save(enhanced_ct(scan), tmp_path / "a.dcm")
    actual = ct.read_scan(path)
    expected = sitk.ReadImage(path)
    np.testing.assert_array_equal(actual.hu, sitk.GetArrayFromImage(expected))
    assert_same_geometry_as_itk(actual, expected)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("relative_path", ["IM0001", "."], ids=["file", "folder"])
def test_unordered_frames_give_the_plain_series(scan, tmp_path, shared, relative_path):
    save(enhanced_ct(scan, SHUFFLED, shared=shared), tmp_path / "IM0001")
    actual = ct.read_scan(tmp_path / relative_path)
    assert_same_scan(actual, scan)
    assert actual.acquisition.kernel == "B30f"
    assert actual.acquisition.thickness_mm == (2,)


@pytest.mark.parametrize(
    "syntax",
    [*ENCODERS, uid.RLELossless, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian],
    ids=lambda syntax: syntax.keyword,
)
def test_compressed_frames_keep_their_own_rescale(scan, tmp_path, syntax):
    image = transcode(enhanced_ct(scan, SHUFFLED, shared=False), syntax)
    path = save(image, tmp_path / "a.dcm")
    assert_same_scan(ct.read_scan(path), scan)


def test_a_series_divided_among_several_files(scan, tmp_path):
    for name, indices in enumerate((SHUFFLED[:1], SHUFFLED[1:7], SHUFFLED[7:])):
        save(enhanced_ct(scan, indices), tmp_path / f"{name}.dcm")
    assert_same_scan(ct.read_scan(tmp_path), scan)


def test_a_legacy_converted_file_with_a_localizer_among_its_frames(scan, tmp_path):
    image = enhanced_ct(scan, [*SHUFFLED, 0], shared=False)
    image.SOPClassUID = uid.LegacyConvertedEnhancedCTImageStorage
    image.SharedFunctionalGroupsSequence = [
        dataset(UnassignedSharedConvertedAttributesSequence=[dataset(ConvolutionKernel="LUNG")])
    ]
    for frame in image.PerFrameFunctionalGroupsSequence:
        del frame.CTReconstructionSequence
    localizer = image.PerFrameFunctionalGroupsSequence[-1]
    localizer.CTImageFrameTypeSequence = [dataset(FrameType=["ORIGINAL", "PRIMARY", "LOCALIZER", "NONE"])]
    localizer.PlaneOrientationSequence[0].ImageOrientationPatient = [1, 0, 0, 0, 0, -1]
    actual = ct.read_scan(save(image, tmp_path / "a.dcm"))
    assert_same_scan(actual, scan)
    assert actual.acquisition.kernel == "LUNG"


def interleave_acquisitions(index, frame):
    frame.FrameContentSequence = [dataset(FrameAcquisitionNumber=1 + index % 2)]


def use_other_units(index, frame):
    frame.PixelValueTransformationSequence[0].RescaleType = "MGML"


def drop_one_rescale(index, frame):
    if index == 4:
        del frame.PixelValueTransformationSequence


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (interleave_acquisitions, "two acquisitions"),
        (use_other_units, "RescaleType is MGML"),
        (lambda index, frame: frame.pop("PixelMeasuresSequence"), "pixel spacing"),
        (lambda index, frame: frame.pop("PlanePositionSequence"), "position"),
        (drop_one_rescale, "rescale tags"),
    ],
)
def test_frames_are_checked_as_slices_are(scan, tmp_path, change, cause):
    image = enhanced_ct(scan, shared=False)
    for index, frame in enumerate(image.PerFrameFunctionalGroupsSequence):
        change(index, frame)
    with pytest.raises(InputError, match=cause):
        ct.read_scan(save(image, tmp_path / "a.dcm"))


def test_frames_without_functional_groups_are_refused(scan, tmp_path):
    image = enhanced_ct(scan)
    image.PerFrameFunctionalGroupsSequence.pop()
    with pytest.raises(InputError, match="damaged"):
        ct.read_scan(save(image, tmp_path / "a.dcm"))
    del image.PerFrameFunctionalGroupsSequence
    with pytest.raises(InputError, match="where its frames lie"):
        ct.read_scan(save(image, tmp_path / "a.dcm"))


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless])
@pytest.mark.parametrize("share_kept", [0.01, 0.5, 0.995])
def test_an_enhanced_file_cut_short_is_refused(scan, tmp_path, syntax, share_kept):
    path = save(transcode(enhanced_ct(scan), syntax), tmp_path / "a.dcm")
    content = path.read_bytes()
    path.write_bytes(content[: int(share_kept * len(content))])
    with pytest.raises(InputError, match="Copy the series again"):
        ct.read_scan(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [SERIES_UID, f"{SERIES_UID}.dcm", "2.25.123456789012345678901234567890"])
def test_no_identifier_of_an_enhanced_file_is_written(scan, tmp_path, run, name):
    path = save(enhanced_ct(scan), tmp_path / name)
    output = tmp_path / "out"
    status, printed = run("ct", "density", path, "-o", output / "d.csv")
    assert status == 0, printed
    assert read_rows(output / "d.csv")[0]["scan"].startswith("scan-")
    paths_and_contents = b"".join(bytes(file) + file.read_bytes() for file in output.rglob("*") if file.is_file())
    for identifier in (PATIENT_NAME, SERIES_UID[:20], name[:20]):
        assert identifier.encode() not in paths_and_contents


def test_a_repeated_frame_counts_once(scan, tmp_path):
    path = save(enhanced_ct(scan, [5, *SHUFFLED]), tmp_path / "a.dcm")
    assert_same_scan(ct.read_scan(path), scan)


def test_a_copy_does_not_stand_in_for_a_missing_slice(scan, tmp_path):
    order = [0, 1, 2, 3, 3, *range(5, SLICES)]
    path = save(enhanced_ct(scan, order), tmp_path / "a.dcm")
    with pytest.raises(InputError, match="missing slices"):
        ct.read_scan(path)


def test_copies_of_a_single_slice_are_no_series(scan, tmp_path):
    path = save(enhanced_ct(scan, [3, 3]), tmp_path / "a.dcm")
    with pytest.raises(InputError, match="only copies of one slice"):
        ct.read_scan(path)
