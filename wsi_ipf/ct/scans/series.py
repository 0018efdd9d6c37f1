"""The search for the slices of one CT series among single-frame and multi-frame DICOM files.

Each frame of an enhanced or legacy converted multi-frame file is presented as a single-frame slice, so that both forms
share their checks and their decoder.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pydicom
from pydicom import Dataset, FileDataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.errors import BytesLengthException
from pydicom.pixels.utils import get_expected_length

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.core.progress import pluralise

DicomHeader = FileDataset

MAX_DICOM_FILES = 20_000
CT_SOP_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)
PREAMBLE_BYTES = 128
DICOM_MAGIC = b"DICM"
# A file without the preamble starts with a tag of group 2 or 8, the last here in big-endian order.
FIRST_TAG_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")

MAX_REFERENCE_IMAGES = 3  # of one kind, among the slices of a series
GEOMETRY_TOLERANCE = 1e-3
MIN_PARALLEL_COSINE = 0.99  # between the normals of two slices

KEEP_ONE_SERIES = "Put the files of the wanted one in a folder of their own."
DAMAGED = "holds a damaged DICOM file. Copy the series again."
NO_SLICE_GEOMETRY = "lacks a slice's position, orientation or pixel spacing. Export it again."

SHARED_GROUPS = "SharedFunctionalGroupsSequence"
PER_FRAME_GROUPS = "PerFrameFunctionalGroupsSequence"
# The functional groups that hold what a single-frame file has as plain tags. Later ones override earlier ones.
FUNCTIONAL_GROUPS = (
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


def find_series_slices(path: Path) -> list[DicomHeader]:
    """Return the headers of the one CT series in a folder or file, without localizers, dose reports and the like.

    Raises:
        ScanError: Unless there is exactly one series, whose slices share an orientation, a size and a pixel spacing.
    """
    headers = _read_image_headers(path)
    ct_headers = _expand_frames([header for header in headers if header.get("Modality") == "CT"])
    by_series = defaultdict(list)
    for header in filter(_may_be_slice, ct_headers):
        by_series[series_uid(header)].append(header)
    stacks = [slices for slices in map(_drop_reference_images, by_series.values()) if len(slices) > 1]
    if not stacks:
        raise _no_series_error(path, headers, ct_headers)
    if len(stacks) > 1:
        listing = "; ".join(
            f"number {slices[0].get('SeriesNumber')} with {pluralise(len(slices), 'slice')}" for slices in stacks[:10]
        )
        raise ScanError(Problem(None, f"holds several series ({listing}).", KEEP_ONE_SERIES, kind="several series"))
    _require_one_geometry(stacks[0])
    return stacks[0]


def _read_image_headers(source: Path) -> list[DicomHeader]:
    """Return the headers of the DICOM images under a folder, or the header of one file."""
    paths = source.rglob("*") if source.is_dir() else [source]
    headers = []
    for count, path in enumerate(paths, 1):
        if count > MAX_DICOM_FILES:
            raise ScanError(f"holds over {MAX_DICOM_FILES:,} files. Give the folder of one series.")
        if not path.is_file() or path.name.startswith("."):
            continue
        header = read_dicom_header(path)
        if header is None:
            if path.suffix.lower() == ".dcm":
                raise ScanError("holds a .dcm file that is empty, or is not DICOM. Copy the series again.")
        elif "Rows" in header:
            headers.append(header)
        elif _sop_class(header) in CT_SOP_CLASSES:
            raise ScanError(DAMAGED)
    if not headers:
        raise ScanError("holds no DICOM images. Give a folder of slices, or a NIfTI, NRRD or MetaImage file.")
    return headers


def _no_series_error(path: Path, headers: list[DicomHeader], ct_headers: list[DicomHeader]) -> ScanError:
    """Return the error that says why these images hold no CT series."""
    if any(_frame_count(header) > 1 for header in ct_headers):
        return ScanError("is multi-frame DICOM that does not record where its frames lie. Export the CT series itself.")
    if ct_headers and path.is_file():
        return ScanError("is a single DICOM image. Give the folder of the series.")
    modalities = ", ".join(sorted({str(header.get("Modality")) for header in headers}))
    cause = f"holds no CT series of two or more slices (its images are {modalities})."
    return ScanError(Problem(None, cause, "Give the axial series.", kind="no CT series"))


def _require_one_geometry(slices: list[DicomHeader]) -> None:
    geometries = np.array([slice_geometry(header) for header in slices])
    if not np.isfinite(geometries).all() or not np.isfinite([slice_position(header) for header in slices]).all():
        raise ScanError(NO_SLICE_GEOMETRY)
    if np.ptp(geometries, axis=0).max() > GEOMETRY_TOLERANCE:
        raise ScanError(
            f"mixes slices of different orientation, size or pixel spacing in one series. {KEEP_ONE_SERIES}"
        )


def _may_be_slice(header: DicomHeader) -> bool:
    """Return whether an image is one grey frame that should have a position, and is no localizer or screenshot."""
    is_located = "ImagePositionPatient" in header or _sop_class(header) in CT_SOP_CLASSES
    is_picture = not {"LOCALIZER", "SCREEN SAVE"}.isdisjoint(_image_type(header))
    return is_located and not is_picture and _frame_count(header) <= 1 and header.get("SamplesPerPixel", 1) == 1


class _ImageKind(NamedTuple):
    """The properties in which a reference image may differ from the slices of its series."""

    sop_class: str
    image_type: tuple[str, ...]
    is_oblique: bool  # to most images of the series


def _drop_reference_images(headers: list[DicomHeader]) -> list[DicomHeader]:
    """Drop the few images of a series that differ from the rest in kind or direction, unless they fill a gap."""
    normals = np.nan_to_num([slice_normal(slice_geometry(header)) for header in headers])
    normal_counts = Counter(map(tuple, normals.round(2)))
    main_normal = np.array(normal_counts.most_common(1)[0][0])
    oblique = normals.any(1) & (np.abs(normals @ main_normal) < MIN_PARALLEL_COSINE * main_normal @ main_normal)
    kinds = [
        _ImageKind(_sop_class(header), _image_type(header)[:3], bool(is_oblique))
        for header, is_oblique in zip(headers, oblique, strict=True)
    ]
    counts = Counter(kinds)
    main_kind = counts.most_common(1)[0][0]

    slices = []
    outliers = []
    for header, kind in zip(headers, kinds, strict=True):
        if kind != main_kind and (counts[kind] <= MAX_REFERENCE_IMAGES or kind.sop_class != main_kind.sop_class):
            outliers.append(header)
        else:
            slices.append(header)
    return slices + [header for header in outliers if _completes_stack(header, slices)]


def _completes_stack(header: DicomHeader, slices: list[DicomHeader]) -> bool:
    """Return whether an image lies where one of the slices is missing, or where the next slice would be."""
    geometry = slice_geometry(slices[0])
    if len(slices) < 2 or not np.allclose(slice_geometry(header), geometry, atol=GEOMETRY_TOLERANCE):
        return False
    normal = slice_normal(geometry)
    heights = np.unique([slice_position(other) @ normal for other in slices])
    height = slice_position(header) @ normal
    interval = max(float(np.median(np.diff(heights))), GEOMETRY_TOLERANCE)
    intervals_away = np.abs(heights - height).min() / interval
    fills_gap = heights[0] < height < heights[-1] and intervals_away > 0.75
    is_alike = _sop_class(header) == _sop_class(slices[0]) and _image_type(header)[2:3] == _image_type(slices[0])[2:3]
    extends_stack = is_alike and 0.75 < intervals_away < MAX_REFERENCE_IMAGES + 0.25
    return bool(fills_gap or extends_stack)


def read_dicom_header(path: Path) -> DicomHeader | None:
    """Return a file's DICOM tags without its pixels, or None if the file is not DICOM."""
    with path.open("rb") as file:
        start = file.read(PREAMBLE_BYTES + len(DICOM_MAGIC))
    has_preamble = start[PREAMBLE_BYTES:] == DICOM_MAGIC
    if not has_preamble and start[:2] not in FIRST_TAG_GROUPS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote identifiers
            header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
            is_dicom = has_preamble or _sop_class(header) or "Modality" in header
            return header if is_dicom else None
    except Exception as error:  # a damaged header fails in many ways
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # the system's fault, not the file's
            raise
        if has_preamble:
            raise ScanError(DAMAGED) from error
        return None


@contextmanager
def dicom_tag_errors() -> Iterator[None]:
    """Raise ScanError for a damaged tag. pydicom parses a tag when it is first used, so damage shows only then."""
    try:
        with warnings.catch_warnings(action="ignore"):  # pydicom's warnings quote identifiers
            yield
    except (NotImplementedError, BytesLengthException) as error:
        raise ScanError(DAMAGED) from error


def read_numeric_tag(header: DicomHeader, tag: str, count: int = 1) -> Floats:
    """Return the `count` numbers of a tag, which are NaN if the tag is absent or malformed."""
    try:
        return np.array(header.get(tag), float).reshape(count)
    except (TypeError, ValueError):
        return np.full(count, np.nan)


def slice_geometry(header: DicomHeader) -> Floats:
    """Return ten numbers: a slice's row direction, column direction, pixel spacing, and counts of rows and columns."""
    counts = {"ImageOrientationPatient": 6, "PixelSpacing": 2, "Rows": 1, "Columns": 1}
    return np.concatenate([read_numeric_tag(header, tag, count) for tag, count in counts.items()])


def slice_normal(geometry: Floats) -> Floats:
    """Return the normal of a slice, given its `slice_geometry`."""
    return np.cross(geometry[:3], geometry[3:6])


def slice_position(header: DicomHeader) -> Floats:
    """Return the position of a slice's first pixel, in LPS millimetres."""
    return read_numeric_tag(header, "ImagePositionPatient", 3)


def series_uid(header: DicomHeader) -> str:
    """Return an image's SeriesInstanceUID, or "" if it has none."""
    return str(header.get("SeriesInstanceUID", ""))


def transfer_syntax(header: DicomHeader) -> uid.UID:
    """Return an image's transfer syntax, which is DICOM's default if the file names none."""
    return header.file_meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian


def _sop_class(header: DicomHeader) -> str:
    return str(header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or "")


def _frame_count(header: DicomHeader) -> float:
    return float(np.nan_to_num(read_numeric_tag(header, "NumberOfFrames")[0], nan=1))


def _image_type(header: DicomHeader) -> tuple[str, ...]:
    values = header.get("ImageType") or ()
    if isinstance(values, str):
        values = [values]
    return tuple(value.strip().upper() for value in values)


class _MultiFrameFile:
    """A multi-frame file whose pixel data is read once, when the first of its frames is needed."""

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def encoded_frames(self) -> list[bytes]:
        """The pixel data of each frame, as a single-frame file would store it."""
        dataset = pydicom.dcmread(self.path, force=True)
        count = len(dataset[PER_FRAME_GROUPS].value)
        if dataset["PixelData"].is_undefined_length:
            frames = [encapsulate([frame]) for frame in generate_frames(dataset.PixelData, number_of_frames=count)]
        else:
            size = get_expected_length(dataset) // count
            frames = [dataset.PixelData[start : start + size] for start in range(0, count * size, size)]
        if len(frames) != count:
            raise EOFError
        return frames


class DicomFrame(FileDataset):
    """The header of one frame, with the file's tags and those of the frame's functional groups at its top level."""

    source: _MultiFrameFile
    frame_index: int

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """Yield a temporary single-frame file, which holds the frame's pixels and no identifier.

        GDCM decodes every compression, but applies one rescale to all the frames of a file.
        """
        dataset = Dataset({self[name].tag: self[name] for name in PIXEL_TAGS if name in self})
        dataset.SOPClassUID = uid.CTImageStorage
        dataset.SOPInstanceUID = uid.generate_uid()
        dataset.PixelData = self.source.encoded_frames[self.frame_index]
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = transfer_syntax(self)
        with TemporaryDirectory() as folder:
            path = Path(folder) / "frame.dcm"
            dataset.save_as(path, enforce_file_format=True)
            yield path


def _expand_frames(headers: list[DicomHeader]) -> list[DicomHeader]:
    """Return the headers, with that of each enhanced multi-frame file replaced by those of its frames."""
    expanded: list[DicomHeader] = []
    for header in headers:
        if PER_FRAME_GROUPS not in header:
            expanded.append(header)
        elif len(header[PER_FRAME_GROUPS].value) != _frame_count(header):
            raise ScanError(DAMAGED)
        elif len(expanded) + _frame_count(header) > MAX_DICOM_FILES:
            raise ScanError(f"holds over {MAX_DICOM_FILES:,} frames. Give one series.")
        else:
            expanded += _split_frames(header)
    return expanded


def _split_frames(header: DicomHeader) -> list[DicomFrame]:
    """Return a header for each frame of a file that has per-frame functional groups."""
    source = _MultiFrameFile(str(header.filename))
    public_tags = [tag for tag in header.keys() if not tag.is_private]  # noqa: SIM118 - iterating yields the values
    shared_tags = Dataset({tag: header[tag] for tag in public_tags})
    for name in (SHARED_GROUPS, PER_FRAME_GROUPS, "NumberOfFrames"):
        shared_tags.pop(name, None)
    for groups in header.get(SHARED_GROUPS) or ():
        shared_tags.update(_flatten_groups(groups))
    frames = []
    for index, groups in enumerate(header[PER_FRAME_GROUPS].value):
        tags = Dataset({**shared_tags, **_flatten_groups(groups)})
        frame = DicomFrame(source.path, tags, file_meta=header.file_meta)
        frame.source = source
        frame.frame_index = index
        frames.append(frame)
    return frames


def _flatten_groups(groups: Dataset) -> Dataset:
    """Return the tags inside these functional groups, under the names that a single-frame file gives them."""
    tags = Dataset()
    for group in FUNCTIONAL_GROUPS:
        for item in groups.get(group) or ():
            tags.update(item)
    for name, single_frame_name in SINGLE_FRAME_NAMES.items():
        if name in tags:
            setattr(tags, single_frame_name, tags[name].value)
    return tags
