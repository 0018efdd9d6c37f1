"""Finding the slices of one CT series among single-frame and multi-frame DICOM files."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pydicom
from pydicom import Dataset, FileDataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.errors import BytesLengthException
from pydicom.pixels.utils import get_expected_length
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, LegacyConvertedEnhancedCTImageStorage

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.core.progress import pluralise

SHARED, PER_FRAME = "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"
# The functional groups that hold what a single-frame file has as plain tags. Later ones override earlier ones.
GROUPS = (
    "UnassignedSharedConvertedAttributesSequence",
    "UnassignedPerFrameConvertedAttributesSequence",
    "CTImageFrameTypeSequence",
    "CTReconstructionSequence",
    "CTXRayDetailsSequence",
    "FrameContentSequence",
    "IrradiationEventIdentificationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "PlaneOrientationSequence",
    "PlanePositionSequence",
)
SINGLE_FRAME_NAMES = {
    "FrameType": "ImageType",
    "FrameAcquisitionNumber": "AcquisitionNumber",
    "FrameAcquisitionDateTime": "AcquisitionDateTime",
    "TemporalPositionIndex": "TemporalPositionIdentifier",
}
PIXEL_TAGS = (
    *("Rows", "Columns", "SamplesPerPixel", "PhotometricInterpretation", "PixelRepresentation"),
    *("BitsAllocated", "BitsStored", "HighBit", "RescaleSlope", "RescaleIntercept"),
)

MAX_DICOM_FILES = 20_000
CT_CLASSES = (CTImageStorage, EnhancedCTImageStorage, LegacyConvertedEnhancedCTImageStorage)
MAX_STRAYS = 3  # reference pictures of one kind that a series may hold
PLANE_TOLERANCE = 1e-3
PARALLEL = 0.99  # the cosine between two normals
# A file without the preamble starts with a tag of group 2 or 8, the last here in big-endian order.
FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
CONVERT_TO_NIFTI = "Convert it to NIfTI with dcm2niix"
KEEP_ONE_SERIES = "Put the files of the wanted one in a folder of their own."
DAMAGED = "holds a damaged DICOM file. Copy the series again."
NO_SLICE_GEOMETRY = "lacks a slice's position, orientation or pixel spacing. Export it again."

DicomHeader = pydicom.FileDataset


class MultiFrameFile:
    """A file whose pixel data is read once, when the first of its frames is needed."""

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def encoded_frames(self) -> list[bytes]:
        """Return the pixel data of each frame, as a single-frame file would store it."""
        whole = pydicom.dcmread(self.path, force=True)
        count = len(whole[PER_FRAME].value)
        if whole["PixelData"].is_undefined_length:
            frames = [encapsulate([frame]) for frame in generate_frames(whole.PixelData, number_of_frames=count)]
        else:
            size = get_expected_length(whole) // count
            frames = [whole.PixelData[start : start + size] for start in range(0, count * size, size)]
        if len(frames) != count:
            raise EOFError
        return frames


class DicomFrame(FileDataset):
    """The header of one frame, with the file's tags and those of the frame's functional groups at its top level."""

    source: MultiFrameFile
    number: int

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """Yield a temporary single-frame file, which holds the frame's pixels and no identifier.

        GDCM decodes every compression, but applies one rescale to all the frames of a file.
        """
        single = Dataset({self[name].tag: self[name] for name in PIXEL_TAGS if name in self})
        single.SOPClassUID = uid.CTImageStorage
        single.SOPInstanceUID = uid.generate_uid()
        single.PixelData = self.source.encoded_frames[self.number]
        single.file_meta = FileMetaDataset()
        single.file_meta.TransferSyntaxUID = self.file_meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian
        with TemporaryDirectory() as folder:
            path = Path(folder) / "frame.dcm"
            single.save_as(path, enforce_file_format=True)
            yield path


def split_frames(image: FileDataset) -> list[DicomFrame]:
    """Return a header for each frame of a file that has per-frame functional groups."""
    source = MultiFrameFile(str(image.filename))
    common = Dataset({tag: image[tag] for tag in image.keys() if not tag.is_private})  # noqa: SIM118 - it yields values
    for name in (SHARED, PER_FRAME, "NumberOfFrames"):
        common.pop(name, None)
    for groups in image.get(SHARED) or ():
        common.update(_flattened(groups))
    frames = []
    for number, groups in enumerate(image[PER_FRAME].value):
        tags = Dataset({**common, **_flattened(groups)})
        frame = DicomFrame(source.path, tags, file_meta=image.file_meta)
        frame.source = source
        frame.number = number
        frames.append(frame)
    return frames


def _flattened(groups: Dataset) -> Dataset:
    """Return the tags inside these functional groups, under the names that a single-frame file gives them."""
    tags = Dataset()
    for group in GROUPS:
        for item in groups.get(group) or ():
            tags.update(item)
    for name, single_frame_name in SINGLE_FRAME_NAMES.items():
        if name in tags:
            setattr(tags, single_frame_name, tags[name].value)
    return tags


def read_dicom_header(path: Path) -> DicomHeader | None:
    """None for a file of another kind."""
    with path.open("rb") as file:
        start = file.read(132)
    has_preamble = start[128:] == b"DICM"
    if not has_preamble and start[:2] not in FIRST_GROUPS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # they quote identifiers
            image = pydicom.dcmread(path, stop_before_pixels=True, force=True)
            return image if has_preamble or _sop_class(image) or "Modality" in image else None
    except Exception as error:  # a damaged header fails in many ways
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # the system's fault, not the file's
            raise
        if has_preamble:
            raise ScanError(DAMAGED) from error
        return None


@contextmanager
def dicom_tag_errors() -> Iterator[None]:
    """pydicom parses a tag when it is first used, so that is when damage shows."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they quote identifiers
            yield
    except (NotImplementedError, BytesLengthException) as error:
        raise ScanError(DAMAGED) from error


def series_uid(image: DicomHeader) -> str:
    return str(image.get("SeriesInstanceUID", ""))


def find_series_slices(path: Path) -> list[DicomHeader]:
    """All of one orientation, size and pixel spacing. Localizers, dose reports and the like are set aside."""
    images, by_series = _headers(path), defaultdict(list)
    of_ct = _with_frames([image for image in images if image.get("Modality") == "CT"])
    for image in filter(_may_be_slice, of_ct):
        by_series[series_uid(image)].append(image)
    stacks = [slices for slices in map(_without_strays, by_series.values()) if len(slices) > 1]
    if not stacks and any(_frames(image) > 1 for image in of_ct):
        raise ScanError("is multi-frame DICOM that does not record where its frames lie. Export the CT series itself.")
    if not stacks and of_ct and path.is_file():
        raise ScanError("is a single DICOM image. Give the folder of the series.")
    if not stacks:
        kinds = ", ".join(sorted({str(image.get("Modality")) for image in images}))
        raise ScanError(
            Problem(
                None,
                f"holds no CT series of two or more slices (its images are {kinds}).",
                "Give the axial series.",
                kind="no CT series",
            )
        )
    if len(stacks) > 1:
        listed = "; ".join(f"number {s[0].get('SeriesNumber')} with {pluralise(len(s), 'slice')}" for s in stacks[:10])
        raise ScanError(Problem(None, f"holds several series ({listed}).", KEEP_ONE_SERIES, kind="several series"))
    planes = np.array([slice_geometry(image) for image in stacks[0]])
    if not np.isfinite(planes).all() or not np.isfinite([slice_position(image) for image in stacks[0]]).all():
        raise ScanError(NO_SLICE_GEOMETRY)
    if np.ptp(planes, axis=0).max() > PLANE_TOLERANCE:
        raise ScanError(
            f"mixes slices of different orientation, size or pixel spacing in one series. {KEEP_ONE_SERIES}"
        )
    return stacks[0]


def slice_geometry(image: DicomHeader) -> Floats:
    """The directions across and down, the pixel spacing, and the size."""
    counts = {"ImageOrientationPatient": 6, "PixelSpacing": 2, "Rows": 1, "Columns": 1}
    return np.concatenate([read_numeric_tag(image, tag, count) for tag, count in counts.items()])


def slice_position(image: DicomHeader) -> Floats:
    return read_numeric_tag(image, "ImagePositionPatient", 3)


def slice_normal(plane: Floats) -> Floats:
    return np.cross(plane[:3], plane[3:6])


def read_numeric_tag(image: DicomHeader, tag: str, count: int = 1) -> Floats:
    """NaN where the tag is absent or malformed."""
    try:
        return np.array(image.get(tag), float).reshape(count)
    except (TypeError, ValueError):
        return np.full(count, np.nan)


def _headers(source: Path) -> list[DicomHeader]:
    found = []
    for count, path in enumerate(source.rglob("*") if source.is_dir() else [source], 1):
        if count > MAX_DICOM_FILES:
            raise ScanError(f"holds over {MAX_DICOM_FILES:,} files. Give the folder of one series.")
        if not path.is_file() or path.name.startswith("."):
            continue
        image = read_dicom_header(path)
        if image is None:
            if path.suffix.lower() == ".dcm":
                raise ScanError("holds a .dcm file that is empty, or is not DICOM. Copy the series again.")
        elif "Rows" in image:
            found.append(image)
        elif _sop_class(image) in CT_CLASSES:
            raise ScanError(DAMAGED)
    if not found:
        raise ScanError("holds no DICOM images. Give a folder of slices, or a NIfTI, NRRD or MetaImage file.")
    return found


def _with_frames(images: list[DicomHeader]) -> list[DicomHeader]:
    """Return the images, with each enhanced multi-frame file replaced by its frames."""
    found: list[DicomHeader] = []
    for image in images:
        if PER_FRAME not in image:
            found.append(image)
        elif len(image[PER_FRAME].value) != _frames(image):
            raise ScanError(DAMAGED)
        elif len(found) + _frames(image) > MAX_DICOM_FILES:
            raise ScanError(f"holds over {MAX_DICOM_FILES:,} frames. Give one series.")
        else:
            found += split_frames(image)
    return found


def _sop_class(image: DicomHeader) -> str:
    return str(image.get("SOPClassUID") or image.file_meta.get("MediaStorageSOPClassUID") or "")


def _frames(image: DicomHeader) -> float:
    return float(np.nan_to_num(read_numeric_tag(image, "NumberOfFrames")[0], nan=1))


def _image_type(image: DicomHeader) -> tuple[str, ...]:
    values = image.get("ImageType") or ()
    return tuple(value.strip().upper() for value in ([values] if isinstance(values, str) else values))


def _may_be_slice(image: DicomHeader) -> bool:
    placed = "ImagePositionPatient" in image or _sop_class(image) in CT_CLASSES
    named_a_picture = {"LOCALIZER", "SCREEN SAVE"} & set(_image_type(image))
    return placed and not named_a_picture and _frames(image) <= 1 and image.get("SamplesPerPixel", 1) == 1


def _without_strays(images: list[DicomHeader]) -> list[DicomHeader]:
    """A stray is one of a few that differ from the rest in kind or direction, and that fill no gap between them."""
    normals = np.nan_to_num([slice_normal(slice_geometry(image)) for image in images])
    usual_normal = np.array(Counter(map(tuple, normals.round(2))).most_common(1)[0][0])
    askew = normals.any(1) & (np.abs(normals @ usual_normal) < PARALLEL * usual_normal @ usual_normal)
    kinds = [(_sop_class(image), _image_type(image)[:3], bool(own)) for image, own in zip(images, askew, strict=True)]
    counts = Counter(kinds)
    usual = counts.most_common(1)[0][0]
    rare = [kind != usual and (counts[kind] <= MAX_STRAYS or kind[0] != usual[0]) for kind in kinds]
    slices = [image for image, is_rare in zip(images, rare, strict=True) if not is_rare]
    return slices + [image for image, is_rare in zip(images, rare, strict=True) if is_rare and _fills(image, slices)]


def _fills(image: DicomHeader, slices: list[DicomHeader]) -> bool:
    """Whether it lies where one of the slices is missing, or where the next would be."""
    plane = slice_geometry(slices[0])
    if len(slices) < 2 or not np.allclose(slice_geometry(image), plane, atol=PLANE_TOLERANCE):
        return False
    heights = np.unique([slice_position(other) @ slice_normal(plane) for other in slices])
    height = slice_position(image) @ slice_normal(plane)
    intervals_away = np.abs(heights - height).min() / max(float(np.median(np.diff(heights))), PLANE_TOLERANCE)
    alike = _sop_class(image) == _sop_class(slices[0]) and _image_type(image)[2:3] == _image_type(slices[0])[2:3]
    in_a_gap = heights[0] < height < heights[-1] and intervals_away > 0.75
    return bool(in_a_gap or (alike and 0.75 < intervals_away < MAX_STRAYS + 0.25))
