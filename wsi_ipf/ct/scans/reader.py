"""The way from a user's file or folder, in any supported format, to a `Scan` or to a label map on its grid."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints
from wsi_ipf.core.digests import digest, full_file_digest
from wsi_ipf.core.errors import Problem, ScanError, as_problem
from wsi_ipf.ct.scans.dicom import read_dicom_series
from wsi_ipf.ct.scans.scan import (
    AIR_HU,
    CONVERT_AGAIN,
    ITK_NOTES_KEY,
    MAX_HU,
    ORIENTATION,
    PHANTOM_NOTE,
    AcquisitionInfo,
    Scan,
    direction_cosines,
    has_slice_gaps,
    itk_memory_errors,
    orientation_axis,
)
from wsi_ipf.ct.scans.series import MAX_DICOM_FILES, read_dicom_header
from wsi_ipf.ct.scans.volumes import detached_data_file, is_volume_file, read_volume

Content = TypeVar("Content")

PIXEL_RANGE_MM = (0.1, 6.0)
INTERVAL_RANGE_MM = (0.1, 100.01)
INFO_SLICES = 7  # the slices of a DICOM series that `scan_info` decodes

THUMBNAIL_PX = 48
MIN_SLICES_FOR_INTERLEAVING = 8
INTERLEAVED_RATIO = 0.8  # the difference of distant slices over that of neighbours: noise gives 1, and anatomy more

UID_PATTERN = re.compile(r"\d+(\.\d+){5,}|2\.25\.\d{20,}")

CACHED_FILES = 8
MIN_FILE_AGE_NS = 50_000_000  # a file's times move in ticks, so a file newer than this could change unseen


class _SliceSample(NamedTuple):
    """Some slices of a scan, from its first to its last, with the (z, y, x) shape and spacing of the whole scan."""

    scan: Scan
    full_shape: Ints
    full_spacing: Floats


def read_scan(path: Path | str) -> Scan:
    """Read a CT scan in Hounsfield units and LPS orientation.

    Args:
        path: A folder that holds one DICOM series, or a multi-frame DICOM, NIfTI, NRRD or MetaImage file.

    Returns:
        The scan, whose `hu` and `spacing` are in (z, y, x) order.

    Raises:
        InputError: If the file is damaged, or is not one upright, evenly spaced volume in Hounsfield units.

    Example:
        >>> ct.read_scan("chest.nii.gz")
        Scan(300 x 512 x 512 voxels of 1 x 0.7 x 0.7 mm along z, y and x, stored as LAS)
    """
    path = Path(path)
    scan = _read_slice_sample(path, MAX_DICOM_FILES).scan
    with errors_with_path(path):
        if _has_interleaved_slices(scan.hu):
            raise ScanError(
                "interleaves two acquisitions or more: its slices are more like those further on than like their "
                "neighbours. Export each acquisition by itself."
            )
    return scan


def scan_info(path: Path | str) -> dict[str, Any]:
    """Describe a scan. Every header of a DICOM series is checked, but only a few of its slices are decoded.

    Args:
        path: A folder that holds one DICOM series, or a multi-frame DICOM, NIfTI, NRRD or MetaImage file.

    Returns:
        A dict with `size`, `spacing_mm` and `origin_lps_mm` in (x, y, z) order; the file's voxel order, `stored_as`;
        whether the slices are `gapped`; `thickness_mm` and `kernel`, which are None unless DICOM records them; and
        `hu`, the least and the greatest value in the `hu_slices` slices that were decoded.

    Raises:
        InputError: If the file is damaged, or is not one upright, evenly spaced volume in Hounsfield units.
    """
    scan, shape, spacing = _read_slice_sample(Path(path), INFO_SLICES)
    return {
        "size": shape[::-1].tolist(),
        "spacing_mm": spacing[::-1].round(6).tolist(),
        "origin_lps_mm": scan.origin.round(4).tolist(),
        "stored_as": scan.stored_as,
        "gapped": has_slice_gaps(spacing),
        "thickness_mm": list(scan.acquisition.thickness_mm) or None,
        "kernel": scan.acquisition.kernel or None,
        "hu": [int(scan.hu.min()), int(scan.hu.max())],
        "hu_slices": scan.hu.shape[orientation_axis(scan.stored_as[2])],
    }


def _read_slice_sample(path: Path, max_slices: int) -> _SliceSample:
    """Read at most `max_slices` slices of a DICOM series, or the whole of any other file."""
    with scan_read_errors(path):
        if _is_dicom(path):
            image, acquisition, slice_count = read_dicom_series(path, max_slices)
        else:
            image = read_volume(path)
            acquisition = AcquisitionInfo()
            slice_count = image.GetDepth()
        is_phantom = image.HasMetaDataKey(ITK_NOTES_KEY) and PHANTOM_NOTE in image.GetMetaData(ITK_NOTES_KEY)
        stored_as = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())
        image = sitk.DICOMOrient(image, ORIENTATION)

        sample_spacing = np.array(image.GetSpacing()[::-1])
        shape = np.array(image.GetSize()[::-1])
        spacing = sample_spacing.copy()
        axis = orientation_axis(stored_as[2])
        if slice_count > shape[axis]:
            spacing[axis] = spacing[axis] * (shape[axis] - 1) / (slice_count - 1)
            shape[axis] = slice_count
        _require_plausible_spacing(spacing)

        hu = _to_int16(sitk.GetArrayFromImage(image))
        _replace_padding_with_air(hu)
        _require_hounsfield_values(hu)
        origin = np.array(image.GetOrigin())
        scan = Scan(hu, sample_spacing, origin, direction_cosines(image), stored_as, acquisition, is_phantom)
        return _SliceSample(scan, shape, spacing)


def _is_dicom(path: Path) -> bool:
    if path.is_dir():
        return True
    return path.is_file() and not is_volume_file(path) and read_dicom_header(path) is not None


def _require_plausible_spacing(spacing: Floats) -> None:
    low, high = np.array([INTERVAL_RANGE_MM, PIXEL_RANGE_MM, PIXEL_RANGE_MM]).T
    if not ((low <= spacing) & (spacing <= high)).all():
        size = " x ".join(f"{step:g}" for step in spacing[::-1])
        cause = f"has voxels of {size} mm, which no axial chest CT has."
        raise ScanError(Problem(None, cause, CONVERT_AGAIN, kind="implausible voxel size"))


def _to_int16(values: NDArray[Any]) -> Hounsfield:
    """Round and clip voxels of any dtype to int16, with NaN as air. The input is altered, to save memory."""
    if values.dtype.kind == "f":
        np.nan_to_num(values, copy=False, nan=AIR_HU)
        values.round(out=values)
    if values.dtype.itemsize > 1:
        lowest = 0 if values.dtype.kind == "u" else AIR_HU
        values.clip(lowest, MAX_HU, out=values)
    return values.astype(np.int16, copy=False)


def _relative_radius(hu: Hounsfield) -> Floats:
    """Return each pixel's distance from the centre of a slice, where 1 is the rim of the reconstruction circle."""
    y, x = (np.linspace(-1, 1, count) for count in hu.shape[1:])
    return np.hypot(y[:, None], x)


def _replace_padding_with_air(hu: Hounsfield) -> None:
    """Set the padding round the reconstruction circle to air, whatever its value and whether or not a tag names it."""
    radius = _relative_radius(hu)
    padding = hu[0, 0, 0]
    corners = hu[:: max(1, len(hu) // 8), radius > 1.02]
    if np.mean(corners == padding) > 0.99:
        hu[(hu == padding) & (radius > 0.98)] = AIR_HU


def _require_hounsfield_values(hu: Hounsfield) -> None:
    """Raise ScanError unless the scan has values of both air and soft tissue."""
    sample = hu[:, _relative_radius(hu) < 0.95][:, ::7]
    air_share = np.mean(sample < -500)
    soft_tissue_share = np.mean((sample > -200) & (sample < 300))
    if air_share < 0.005 or soft_tissue_share < 0.01:
        cause = (
            f"is not in Hounsfield units: its values run from {sample.min()} to {sample.max()}, where a "
            "chest has air near -1000 and soft tissue near 0."
        )
        remedy = "Convert it again, with no window, offset or normalisation."
        raise ScanError(Problem(None, cause, remedy, kind="not in Hounsfield units"))


def _has_interleaved_slices(hu: Hounsfield) -> bool:
    """Return whether the slices come from two or more acquisitions in turn, judged by their pixels alone.

    Along one acquisition, even a step-and-shoot one, neighbours are more alike than slices further apart.
    """
    if len(hu) < MIN_SLICES_FOR_INTERLEAVING:
        return False
    size = (THUMBNAIL_PX, THUMBNAIL_PX)
    thumbnails = np.array([cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in hu], float)

    def difference(lag: int) -> float:
        squared_errors = (thumbnails[lag:] - thumbnails[:-lag]) ** 2
        return float(np.median(squared_errors.mean((1, 2))))

    return min(difference(2), difference(3)) < INTERLEAVED_RATIO * difference(1)


def read_label_map(path: Path, scan: Scan) -> tuple[NDArray[np.uint16], dict[int, str]]:
    """Read a label map that lies on a scan's grid. It may have been cropped, but not resampled.

    Returns:
        The labels, in the shape of the scan, and the name that 3D Slicer gave each label value, if it gave any.
    """
    with scan_read_errors(path):
        image = read_volume(path)
        names = _read_segment_names(image)
        image = sitk.DICOMOrient(image, ORIENTATION)
        start = _locate_on_grid(image, scan)
        values = np.nan_to_num(sitk.GetArrayFromImage(image), copy=False)
        if not (values.astype(np.uint16) == values).all():
            raise ScanError("is not a label map: its values are not whole numbers from 0 up. Check the column.")
        labels = np.zeros(scan.hu.shape, np.uint16)
        box = tuple(map(slice, start, start + values.shape))
        labels[box] = values
        return labels, names


def _read_segment_names(image: sitk.Image) -> dict[int, str]:
    """Return the names of 3D Slicer's segments, by label value."""
    names = {}
    for key in image.GetMetaDataKeys():
        value_key = f"{key.removesuffix('Name')}LabelValue"
        if re.fullmatch(r"Segment\d+_Name", key) and image.HasMetaDataKey(value_key):
            names[int(image.GetMetaData(value_key))] = image.GetMetaData(key)
    return names


def _locate_on_grid(image: sitk.Image, scan: Scan) -> Ints:
    """Return the scan's index of an LPS image's first voxel, or raise ScanError if their voxels do not coincide."""
    size = np.array(image.GetSize())
    corners = [image.TransformIndexToPhysicalPoint(index.tolist()) for index in (np.zeros_like(size), size - 1)]
    first, last = scan.with_even_slices.lps_to_index(corners)
    start = first.round().astype(int)
    is_aligned = np.allclose([first, last], [start, start + size[::-1] - 1], atol=0.1, rtol=0)
    if not is_aligned or not scan.contains(corners).all():
        raise ScanError("does not lie on its scan's grid. Export it with that scan as the reference volume.")
    return start


@contextmanager
def errors_with_path(path: Path) -> Iterator[None]:
    """Put the path in front of the message of any ScanError."""
    try:
        yield
    except ScanError as error:
        raise ScanError(as_problem(error).at(path)) from error


@contextmanager
def scan_read_errors(path: Path) -> Iterator[None]:
    """Name the path in any ScanError, and report a lack of permission or of memory as such."""
    with errors_with_path(path), itk_memory_errors():
        try:
            yield
        except PermissionError as error:
            raise ScanError("cannot be read, for lack of permission. Check who may read its files.") from error


def scan_stem(path: Path) -> str:
    """Return a scan's name without its suffix. Digits after a dot stay, as DICOM files are named by UID or number."""
    if path.is_dir():
        return path.resolve().name
    return re.sub(r"(?i)(\.seg)?\.[a-z]\w*(\.gz)?$", "", path.name)


def redact_uids(text: str) -> str:
    """Replace each DICOM UID with a short digest. Downloads name their files by UIDs, which must reach no output."""
    return UID_PATTERN.sub(lambda match: f"scan-{digest(match[0])[:8]}", text)


def scan_digest(path: Path) -> str:
    """Return a digest of every byte of a scan's files. A sample would miss an edit to a label map, which is small."""
    if path.is_dir():
        return digest(sorted(full_file_digest(file) for file in path.rglob("*") if file.is_file()))
    files = (path, detached_data_file(path))
    return digest([_cached_file_digest(file) for file in files if file and file.is_file()])


def cache_until_modified(read: Callable[..., Content]) -> Callable[..., Content]:
    """Cache the result of `read(path, ...)` until the file changes, as every scan of a table may name the same file.

    Callers share the result, and must not alter it.
    """

    @lru_cache(CACHED_FILES)
    def read_version(version: object, *arguments: Any) -> Content:
        return read(*arguments)

    @wraps(read)
    def cached_read(path: Path, *arguments: Any) -> Content:
        if not path.is_file():
            return read(path, *arguments)
        stat = path.stat()
        if abs(time.time_ns() - stat.st_mtime_ns) < MIN_FILE_AGE_NS:
            return read(path, *arguments)
        version = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return read_version(version, path, *arguments)

    return cached_read


_cached_file_digest = cache_until_modified(full_file_digest)
