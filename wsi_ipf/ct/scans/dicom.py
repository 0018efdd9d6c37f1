"""The slices of a DICOM series as one evenly spaced volume, or an error that names what is in the way."""

import re
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid
from pydicom.pixels.utils import get_expected_length

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.ct.scans.scan import (
    AIR_HU,
    MAX_HU,
    MAX_TILT_DEGREES,
    AcquisitionInfo,
    itk_memory_errors,
    require_one_volume,
    set_image_geometry,
)
from wsi_ipf.ct.scans.series import (
    KEEP_ONE_SERIES,
    MAX_DICOM_FILES,
    NO_SLICE_GEOMETRY,
    DicomFrame,
    DicomHeader,
    dicom_tag_errors,
    find_series_slices,
    read_numeric_tag,
    series_uid,
    slice_geometry,
    slice_normal,
    slice_position,
    transfer_syntax,
)

SAME_POSITION_MM = 0.01
JITTER_MM = 0.051  # gaps that differ by no more are equal
GAP_TOLERANCE = 0.05  # as a share of the median gap
# Exports may round positions to a tenth of a millimetre, or to a whole one.
TENTH_MM = 0.101
WHOLE_MM = 1.001
# HRCT may be taken at a few chosen levels, which need not be evenly spaced.
MAX_LEVELS = 10
MIN_LEVEL_GAP_MM = 15
MAX_LEVEL_GAP_MM = 100.01
TWO_AT_ONE_POSITION = f"has two different slices at one position, as two acquisitions give. {KEEP_ONE_SERIES}"

# The tags that can tell one acquisition from another.
ACQUISITION_TAGS = (
    *("AcquisitionNumber", "AcquisitionUID", "IrradiationEventUID", "SeriesNumber", "FrameOfReferenceUID"),
    *("AcquisitionDate", "AcquisitionTime", "AcquisitionDateTime", "ContentTime", "TemporalPositionIdentifier"),
    *("ConvolutionKernel", "KVP", "ContrastBolusAgent", "InstanceNumber"),
)
MAX_INTERLEAVING_PERIOD = 8  # slices, after which the first acquisition comes round again

# Values of RescaleType, without spaces or dots. US is "unspecified", which ITK writes; the voxels are checked later.
HOUNSFIELD_TYPES = re.compile(r"|HU|HOUNSFIELD.*|US|UNSPECIFIED|UNKNOWN|NONE")

DECODING_THREADS = 4
DECODER_BYTES = 2**27
SUPPORTED_SYNTAXES = {
    *uid.UncompressedTransferSyntaxes,
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *(uid.JPEG2000Lossless, uid.JPEG2000, uid.RLELossless),
}


class _Stack(NamedTuple):
    """The slices of a series in order of position, with their geometry in ITK's (x, y, z) order."""

    slices: list[DicomHeader]
    origin: Floats
    spacing: Floats
    direction: Floats


def read_dicom_series(path: Path, max_slices: int = MAX_DICOM_FILES) -> tuple[sitk.Image, AcquisitionInfo, int]:
    """Read the one CT series in a folder or in a multi-frame file.

    Args:
        path: The folder or the file.
        max_slices: The most slices to decode. If the series has more, they are sampled evenly from its first to its
            last, so that the image spans the same field.

    Returns:
        The image, what the headers say about the acquisition, and the number of slices in the whole series.
    """
    with dicom_tag_errors():
        slices, origin, spacing, direction = _stack_slices(find_series_slices(path))
        levels = _find_uneven_levels(slices, normal=direction[:, 2], interval=spacing[2])
        require_one_volume((len(slices), slices[0].Rows, slices[0].Columns))
        _require_hounsfield_rescale(slices)
        indices = np.linspace(0, len(slices) - 1, min(max_slices, len(slices))).round().astype(int)
        spacing[2] *= (len(slices) - 1) / (len(indices) - 1)
        image = sitk.GetImageFromArray(_decode_slices([slices[index] for index in indices]))
        thicknesses = {round(thickness, 2) for thickness in _read_lengths(slices, "SliceThickness")}
        kernel = _read_kernel(slices[0])
    set_image_geometry(image, origin=origin, spacing=spacing, direction=direction)
    acquisition = AcquisitionInfo(tuple(sorted(thicknesses)), kernel, series_uid(slices[0]), levels)
    return image, acquisition, len(slices)


def _read_kernel(header: DicomHeader) -> str:
    """Return the reconstruction kernel, which is the first value if the tag has several."""
    kernel = header.get("ConvolutionKernel") or ""
    return kernel if isinstance(kernel, str) else kernel[0]


def _read_lengths(slices: list[DicomHeader], tag: str) -> list[float]:
    """Return the distinct lengths that a tag gives, without sign and in ascending order."""
    lengths = np.abs([read_numeric_tag(header, tag)[0] for header in slices])
    return np.unique(lengths[lengths > 0]).tolist()


def _stack_slices(slices: list[DicomHeader]) -> _Stack:
    """Sort the slices along their normal, and check that they form one upright, evenly spaced acquisition."""
    geometry = slice_geometry(slices[0])
    row_direction, column_direction, pixel_spacing, _ = np.split(geometry, [3, 6, 8])
    normal = slice_normal(geometry)
    has_unit_normal = abs(np.linalg.norm(normal) - 1) < 0.01
    if not (pixel_spacing > 0).all() or not has_unit_normal:
        raise ScanError(NO_SLICE_GEOMETRY)

    slices = sorted(slices, key=lambda header: float(slice_position(header) @ normal))
    slices = _drop_duplicates(slices)
    positions = np.array([slice_position(header) for header in slices])
    stated_intervals = _read_lengths(slices, "SpacingBetweenSlices") + _read_lengths(slices, "SliceThickness")
    interval = _find_interval(positions @ normal, stated_intervals, obliquity=float(np.abs(normal).sum()))
    if tag := _find_alternating_tag(slices):
        cause = f"interleaves two acquisitions or more in one series: their {tag} alternates."
        raise ScanError(Problem(None, cause, KEEP_ONE_SERIES, kind="interleaved series"))
    _require_straight_stack(positions, normal, pixel_mm=float(pixel_spacing.max()))
    return _Stack(
        slices,
        origin=positions[0],
        spacing=np.array([pixel_spacing[1], pixel_spacing[0], interval]),
        direction=np.column_stack([row_direction, column_direction, normal]),
    )


def _drop_duplicates(slices: list[DicomHeader]) -> list[DicomHeader]:
    """Return the sorted slices, less each that repeats the position and the voxels of the one before."""
    distinct = slices[:1]
    for header in slices[1:]:
        previous = distinct[-1]
        if np.linalg.norm(slice_position(header) - slice_position(previous)) >= SAME_POSITION_MM:
            distinct.append(header)
        elif not np.array_equal(_decode_slice(header), _decode_slice(previous)):
            raise ScanError(TWO_AT_ONE_POSITION)
    if len(distinct) < 2:
        raise ScanError("holds only copies of one slice. Export the whole series.")
    return distinct


def _find_interval(heights: Floats, stated_intervals: list[float], obliquity: float) -> float:
    """Return the interval in mm between slices that are evenly spaced but for rounding, or are a few HRCT levels.

    Args:
        heights: The slices' positions along their normal, in ascending order.
        stated_intervals: The intervals that the tags suggest, most trusted first.
        obliquity: The factor by which the rounding of each coordinate adds up along the normal. It is 1 if axial.

    Raises:
        ScanError: If slices are missing, or are unevenly spaced.
    """
    gaps = np.diff(heights)
    mean_gap = float(gaps.mean())
    if gaps.min() < SAME_POSITION_MM:
        raise ScanError(TWO_AT_ONE_POSITION)
    if np.ptp(gaps) <= JITTER_MM:
        return mean_gap

    # Whole millimetres can hide a missing slice, so they are believed only if the tags give the interval.
    indices = np.arange(len(heights))
    rounding = TENTH_MM * obliquity
    tolerance = WHOLE_MM if np.allclose(heights, heights.round(), rtol=0) else rounding
    for interval in stated_intervals:
        if interval > tolerance and np.ptp(heights - indices * interval) <= tolerance:
            return interval

    if len(heights) <= MAX_LEVELS and gaps.min() >= MIN_LEVEL_GAP_MM and gaps.max() <= MAX_LEVEL_GAP_MM:
        return mean_gap

    median_gap = float(np.median(gaps))
    drift = np.abs(heights - heights[0] - indices * mean_gap).max()
    is_only_rounded = max(drift, np.ptp(gaps) / obliquity) <= rounding < gaps.min() / 2
    is_nearly_even = (np.abs(gaps - median_gap) <= max(GAP_TOLERANCE * median_gap, JITTER_MM)).all()
    if is_only_rounded or is_nearly_even:
        return mean_gap

    multiples = np.round(gaps / median_gap)
    are_whole_multiples = np.allclose(gaps, multiples * median_gap, rtol=GAP_TOLERANCE, atol=2 * rounding)
    lacks_slices = multiples.max() > 1 and are_whole_multiples
    kind = "has missing slices" if lacks_slices else "has uneven gaps between its slices"
    cause = f"{kind} (from {gaps.min():.2f} to {gaps.max():.2f} mm)."
    raise ScanError(Problem(None, cause, "Export the whole series, evenly.", kind=kind))


def _find_uneven_levels(slices: list[DicomHeader], normal: Floats, interval: float) -> tuple[float, ...]:
    """Return the heights of uneven HRCT levels, in intervals from the feet up, or nothing for even slices."""
    heights = np.sort([slice_position(header) @ normal * np.sign(normal[2]) for header in slices])
    levels = (heights - heights[0]) / interval
    largest_offset_mm = np.abs(levels - np.arange(len(slices))).max() * interval
    is_uneven = interval >= MIN_LEVEL_GAP_MM and largest_offset_mm > WHOLE_MM
    return tuple(levels.tolist()) if is_uneven else ()


def _find_alternating_tag(slices: Sequence[DicomHeader]) -> str | None:
    """Return a tag that alternates along the sorted slices, as it does in interleaved acquisitions, or None.

    Along one acquisition, even a step-and-shoot one, neighbours are more alike than slices further apart.
    """
    periods = range(2, min(MAX_INTERLEAVING_PERIOD, len(slices) // 3) + 1)
    for tag in ACQUISITION_TAGS:
        ranks = _rank_values([str(header.get(tag) or "") for header in slices])
        if tag == "InstanceNumber" and len(set(ranks)) < len(ranks):  # it may start again with each step of the table
            continue
        if any(4 * _mean_difference(ranks, lag=period) < _mean_difference(ranks, lag=1) for period in periods):
            return tag
    return None


def _rank_values(values: list[str]) -> Ints:
    """Return the dense rank of each value: in numerical order if all are numbers, and otherwise as text."""
    try:
        return np.unique(np.array(values, float), return_inverse=True)[1]
    except ValueError:
        return np.unique(values, return_inverse=True)[1]


def _mean_difference(ranks: Ints, lag: int) -> float:
    return float(np.abs(ranks[lag:] - ranks[:-lag]).mean())


def _require_straight_stack(positions: Floats, normal: Floats, pixel_mm: float) -> None:
    """Raise ScanError if the slices move in-plane: steadily, as with a gantry tilt, or in a part of the series."""
    displacements = positions - positions[0]
    shifts = np.linalg.norm(np.cross(displacements, normal), axis=1)
    tilt = np.degrees(np.arctan2(shifts[-1], displacements[-1] @ normal))
    if tilt > MAX_TILT_DEGREES and shifts[-1] > 2 * TENTH_MM:
        cause = f"has a gantry tilt of {tilt:.1f} degrees."
        remedy = "Convert it to NIfTI with dcm2niix, and use its corrected _Tilt file."
        raise ScanError(Problem(None, cause, remedy, kind="gantry tilt"))
    if shifts.max() > shifts[-1] + max(pixel_mm, WHOLE_MM):
        cause = f"has slices shifted {shifts.max():.1f} mm sideways, as two acquisitions give."
        raise ScanError(Problem(None, cause, KEEP_ONE_SERIES, kind="shifted slices"))


def _require_hounsfield_rescale(slices: list[DicomHeader]) -> None:
    """Raise ScanError if the rescale tags give another quantity, or if only some slices have them."""
    for rescale_type in {str(header.get("RescaleType") or "").upper() for header in slices}:
        if not HOUNSFIELD_TYPES.fullmatch(re.sub(r"[\s.]", "", rescale_type)):
            cause = f"is not in Hounsfield units: its RescaleType is {rescale_type}."
            raise ScanError(Problem(None, cause, "Give the conventional CT series.", kind="wrong RescaleType"))
    if len({"RescaleIntercept" in header for header in slices}) > 1:
        raise ScanError("lacks the rescale tags that give Hounsfield units in some slices. Export it again.")


def _decode_slices(slices: list[DicomHeader]) -> Hounsfield:
    """Decode the slices file by file, because series readers apply the first slice's dtype to all."""
    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        return np.stack(list(pool.map(_decode_slice, slices)))


def _decode_slice(header: DicomHeader) -> Hounsfield:
    """Return one slice's pixels in Hounsfield units."""
    syntax = transfer_syntax(header)
    single_frame_file = header.as_file() if isinstance(header, DicomFrame) else nullcontext(str(header.filename))
    try:
        with single_frame_file as path:
            dataset = pydicom.dcmread(path, force=True)  # GDCM would fill in a slice that is cut short
            min_length = get_expected_length(dataset) if syntax in uid.UncompressedTransferSyntaxes else 1
            if len(dataset.get("PixelData") or b"") < min_length:
                raise EOFError
            with itk_memory_errors():
                image = sitk.ReadImage(str(path), sitk.sitkFloat32, "GDCMImageIO")
                values = sitk.GetArrayFromImage(image)
        return values.reshape(header.Rows, header.Columns).round().clip(AIR_HU, MAX_HU).astype(np.int16)
    except (RuntimeError, ValueError, EOFError, AttributeError, KeyError, struct.error) as error:
        np.empty(DECODER_BYTES, np.uint8)  # a decoder out of memory fails as on a bad file; this raises MemoryError
        if syntax not in SUPPORTED_SYNTAXES:
            cause = f"is compressed as {syntax.name}, which is not read."
            raise ScanError(Problem(None, cause, "Export it uncompressed.", kind="unsupported compression")) from error
        raise ScanError("holds a slice whose pixels cannot be decoded. Copy the series again.") from error
