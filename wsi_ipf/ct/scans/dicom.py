"""Stacking the slices of a DICOM series into one evenly spaced volume."""

import re
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.pixels.utils import get_expected_length

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.ct.scans.scan import AIR_HU, MAX_TILT_DEGREES, AcquisitionInfo, itk_memory_errors, require_one_volume
from wsi_ipf.ct.scans.series import (
    CONVERT_TO_NIFTI,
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
)

READING_THREADS, DECODER_BYTES = 4, 2**27
GAP_TOLERANCE, JITTER_MM = 0.05, 0.051
SAME_PLACE_MM = 0.01
MAX_LEVELS, LEVELS_APART_MM = 10, (15, 100.01)  # HRCT at a few chosen levels, which may be uneven
TENTH_MM, WHOLE_MM = 0.101, 1.001  # to which positions may be rounded
# Without spaces or dots. US is "unspecified", which ITK writes; the values themselves are checked later.
HOUNSFIELD_TYPES = re.compile(r"|HU|HOUNSFIELD.*|US|UNSPECIFIED|UNKNOWN|NONE")
TWO_AT_ONE_PLACE = f"has two different slices at one position, as two acquisitions give. {KEEP_ONE_SERIES}"
DECODED = {
    *uid.UncompressedTransferSyntaxes,
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *(uid.JPEG2000Lossless, uid.JPEG2000, uid.RLELossless),
}

TELLING_TAGS = (
    *("AcquisitionNumber", "AcquisitionUID", "IrradiationEventUID", "SeriesNumber", "FrameOfReferenceUID"),
    *("AcquisitionDate", "AcquisitionTime", "AcquisitionDateTime", "ContentTime", "TemporalPositionIdentifier"),
    *("ConvolutionKernel", "KVP", "ContrastBolusAgent", "InstanceNumber"),
)
MAX_PERIOD = 8  # slices, after which the first acquisition comes round again


def read_dicom_series(path: Path, at_most: int = MAX_DICOM_FILES) -> tuple[sitk.Image, AcquisitionInfo, int]:
    """With the number of its slices. If there are more than `at_most`, so many span the same field in the image."""
    with dicom_tag_errors():
        slices, origin, spacing, direction = _stacked(find_series_slices(path))
        first, levels = slices[0], _uneven_levels(slices, direction[:, 2], spacing[2])
        require_one_volume((len(slices), first.Rows, first.Columns))
        _require_hounsfield(slices)
        chosen = np.linspace(0, len(slices) - 1, min(at_most, len(slices))).round().astype(int)
        spacing[2] *= (len(slices) - 1) / (len(chosen) - 1)
        with ThreadPoolExecutor(READING_THREADS) as pool:
            image = sitk.GetImageFromArray(np.stack(list(pool.map(_decode_slice, [slices[n] for n in chosen]))))
        thickness = {round(mm, 2) for mm in _stated(slices, "SliceThickness")}
        kernel = first.get("ConvolutionKernel") or ""
    image.SetOrigin(origin.tolist())
    image.SetSpacing(spacing.tolist())
    image.SetDirection(direction.ravel().tolist())
    kernel = kernel if isinstance(kernel, str) else kernel[0]
    return image, AcquisitionInfo(tuple(sorted(thickness)), kernel, series_uid(first), levels), len(slices)


def _uneven_levels(slices: list[DicomHeader], normal: Floats, interval: float) -> tuple[float, ...]:
    """From the feet up, in intervals. Nothing if the slices are even."""
    heights = np.sort([slice_position(image) @ normal * np.sign(normal[2]) for image in slices])
    levels = (heights - heights[0]) / interval
    is_uneven = interval >= LEVELS_APART_MM[0] and np.abs(levels - np.arange(len(slices))).max() * interval > WHOLE_MM
    return tuple(levels.tolist()) if is_uneven else ()


def _stated(slices: list[DicomHeader], tag: str) -> list[float]:
    """Each length that the tag gives."""
    lengths = np.abs([read_numeric_tag(image, tag)[0] for image in slices])
    return np.unique(lengths[lengths > 0]).tolist()


def _stacked(slices: list[DicomHeader]) -> tuple[list[DicomHeader], Floats, Floats, Floats]:
    """In order of position, with the origin, spacing and direction."""
    plane = slice_geometry(slices[0])
    across, down, pixel, normal = plane[:3], plane[3:6], plane[6:8], slice_normal(plane)
    if not (pixel > 0).all() or not abs(np.linalg.norm(normal) - 1) < 0.01:
        raise ScanError(NO_SLICE_GEOMETRY)
    slices = _without_copies(sorted(slices, key=lambda image: float(slice_position(image) @ normal)))
    positions = np.array([slice_position(image) for image in slices])
    stated = _stated(slices, "SpacingBetweenSlices") + _stated(slices, "SliceThickness")
    interval = _interval(positions @ normal, stated, float(np.abs(normal).sum()))
    if tag := find_alternating_tag(slices):
        raise ScanError(
            Problem(
                None,
                f"interleaves two acquisitions or more in one series: their {tag} alternates.",
                KEEP_ONE_SERIES,
                kind="interleaved series",
            )
        )
    _require_upright(positions, normal, float(pixel.max()))
    return slices, positions[0], np.array([pixel[1], pixel[0], interval]), np.column_stack([across, down, normal])


def _without_copies(slices: list[DicomHeader]) -> list[DicomHeader]:
    """Return the ordered slices, less each that repeats the position and the voxels of the one before."""
    kept = slices[:1]
    for image in slices[1:]:
        if np.linalg.norm(slice_position(image) - slice_position(kept[-1])) >= SAME_PLACE_MM:
            kept.append(image)
        elif not np.array_equal(_decode_slice(image), _decode_slice(kept[-1])):
            raise ScanError(TWO_AT_ONE_PLACE)
    if len(kept) < 2:
        raise ScanError("holds only copies of one slice. Export the whole series.")
    return kept


def _interval(heights: Floats, stated: list[float], obliquity: float) -> float:
    """Of slices that are evenly spaced but for rounding, which weighs `obliquity` times as much along their normal."""
    gaps, steps = np.diff(heights), np.arange(len(heights))
    if gaps.min() < SAME_PLACE_MM:
        raise ScanError(TWO_AT_ONE_PLACE)
    if np.ptp(gaps) <= JITTER_MM:
        return float(gaps.mean())
    # Whole millimetres can hide a missing slice, unless the tags give the interval.
    rounding = WHOLE_MM if np.allclose(heights, heights.round(), rtol=0) else TENTH_MM * obliquity
    for interval in stated:
        if interval > rounding and np.ptp(heights - steps * interval) <= rounding:
            return interval
    if len(heights) <= MAX_LEVELS and LEVELS_APART_MM[0] <= gaps.min() and gaps.max() <= LEVELS_APART_MM[1]:
        return float(gaps.mean())
    usual, rounding = float(np.median(gaps)), TENTH_MM * obliquity
    drift = np.abs(heights - heights[0] - steps * gaps.mean()).max()
    rounded = max(drift, np.ptp(gaps) / obliquity) <= rounding < gaps.min() / 2
    if rounded or (np.abs(gaps - usual) <= max(GAP_TOLERANCE * usual, JITTER_MM)).all():
        return float(gaps.mean())
    multiples = np.round(gaps / usual)
    missing = multiples.max() > 1 and np.allclose(gaps, multiples * usual, GAP_TOLERANCE, 2 * rounding)
    cause = "has missing slices" if missing else "has uneven gaps between its slices"
    raise ScanError(
        Problem(
            None,
            f"{cause} (from {gaps.min():.2f} to {gaps.max():.2f} mm).",
            "Export the whole series, evenly.",
            kind=f"{cause}",
        )
    )


def _require_upright(positions: Floats, normal: Floats, pixel_mm: float) -> None:
    travel = positions - positions[0]
    sideways = np.linalg.norm(np.cross(travel, normal), axis=1)
    tilt = np.degrees(np.arctan2(sideways[-1], travel[-1] @ normal))
    if tilt > MAX_TILT_DEGREES and sideways[-1] > 2 * TENTH_MM:
        raise ScanError(
            Problem(
                None,
                f"has a gantry tilt of {tilt:.1f} degrees.",
                f"{CONVERT_TO_NIFTI}, and use its corrected _Tilt file.",
                kind="gantry tilt",
            )
        )
    if sideways.max() > sideways[-1] + max(pixel_mm, WHOLE_MM):
        raise ScanError(
            Problem(
                None,
                f"has slices shifted {sideways.max():.1f} mm sideways, as two acquisitions give.",
                KEEP_ONE_SERIES,
                kind="shifted slices",
            )
        )


def _require_hounsfield(slices: list[DicomHeader]) -> None:
    for name in {str(image.get("RescaleType") or "").upper() for image in slices}:
        if not HOUNSFIELD_TYPES.fullmatch(re.sub(r"[\s.]", "", name)):
            raise ScanError(
                Problem(
                    None,
                    f"is not in Hounsfield units: its RescaleType is {name}.",
                    "Give the conventional CT series.",
                    kind="wrong RescaleType",
                )
            )
    if len({"RescaleIntercept" in image for image in slices}) > 1:
        raise ScanError("lacks the rescale tags that give Hounsfield units in some slices. Export it again.")


def _decode_slice(image: DicomHeader) -> Hounsfield:
    """One file at a time, as series readers apply the first slice's number type to all."""
    syntax = image.file_meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian
    try:
        with image.as_file() if isinstance(image, DicomFrame) else nullcontext(str(image.filename)) as path:
            whole = pydicom.dcmread(path, force=True)  # GDCM fills in a slice that is cut short
            least = get_expected_length(whole) if syntax in uid.UncompressedTransferSyntaxes else 1
            if len(whole.get("PixelData") or b"") < least:
                raise EOFError
            with itk_memory_errors():
                values = sitk.GetArrayFromImage(sitk.ReadImage(str(path), sitk.sitkFloat32, "GDCMImageIO"))
        return values.reshape(image.Rows, image.Columns).round().clip(AIR_HU, 2**15 - 1).astype(np.int16)
    except (RuntimeError, ValueError, EOFError, AttributeError, KeyError, struct.error) as error:
        np.empty(DECODER_BYTES, np.uint8)  # a decoder out of memory fails as on a bad file, so see if there is any
        if syntax not in DECODED:
            raise ScanError(
                Problem(
                    None,
                    f"is compressed as {syntax.name}, which is not read.",
                    "Export it uncompressed.",
                    kind="unsupported compression",
                )
            ) from error
        raise ScanError("holds a slice whose pixels cannot be decoded. Copy the series again.") from error


def find_alternating_tag(slices: Sequence[Dataset]) -> str | None:
    """Of slices in order of position."""
    for tag in TELLING_TAGS:
        ranks = _ranks([str(image.get(tag) or "") for image in slices])
        if tag == "InstanceNumber" and len(set(ranks)) < len(ranks):  # it may start again with each step of the table
            continue
        periods = range(2, min(MAX_PERIOD, len(ranks) // 3) + 1)
        if any(4 * _change(ranks, period) < _change(ranks, 1) for period in periods):
            return tag
    return None


def _ranks(texts: list[str]) -> Ints:
    try:
        return np.unique(np.array(texts, float), return_inverse=True)[1]
    except ValueError:
        return np.unique(texts, return_inverse=True)[1]


def _change(ranks: Ints, apart: int) -> float:
    return float(np.abs(ranks[apart:] - ranks[:-apart]).mean())
