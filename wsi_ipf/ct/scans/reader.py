"""Reading a scan, or a label map on its grid, from any supported format."""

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
    ITK_NOTES_KEY,
    ORIENTATION,
    PHANTOM_NOTE,
    AcquisitionInfo,
    Scan,
    has_slice_gaps,
    itk_memory_errors,
    orientation_axis,
)
from wsi_ipf.ct.scans.series import MAX_DICOM_FILES, read_dicom_header
from wsi_ipf.ct.scans.volumes import detached_data_file, is_volume_file, read_volume

Content = TypeVar("Content")
FILES_KEPT = 8
SETTLED_NS = 50_000_000  # a file's times move in ticks, so a file newer than this could change unseen

PIXEL_MM, INTERVAL_MM = (0.1, 6.0), (0.1, 100.01)
UID_PATTERN = re.compile(r"\d+(\.\d+){5,}|2\.25\.\d{20,}")

SAMPLED_SLICES = 7
THUMBNAIL_PX, LEAST_SLICES = 48, 8
INTERLEAVED_RATIO = 0.8  # noise alone gives 1, and anatomy more


def cache_until_modified(read: Callable[..., Content]) -> Callable[..., Content]:
    """Keeps what `read(path, ...)` gives while the file stays as it is. Callers must not alter it."""

    @lru_cache(FILES_KEPT)
    def kept(version: object, *arguments: Any) -> Content:
        return read(*arguments)

    @wraps(read)
    def reader(path: Path, *arguments: Any) -> Content:
        if not path.is_file() or abs(time.time_ns() - (facts := path.stat()).st_mtime_ns) < SETTLED_NS:
            return read(path, *arguments)
        return kept((facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns), path, *arguments)

    return reader


_file_digest = cache_until_modified(full_file_digest)


class SliceSample(NamedTuple):
    """Some slices of a scan, from its first to its last."""

    scan: Scan
    shape: Ints  # of the whole scan, like the spacing
    spacing: Floats


def scan_stem(path: Path) -> str:
    """Return a scan's name without its suffix. Digits after a dot are none: DICOM files are named by UID or number."""
    return path.resolve().name if path.is_dir() else re.sub(r"(?i)(\.seg)?\.[a-z]\w*(\.gz)?$", "", path.name)


def redact_uids(text: str) -> str:
    """Downloads name their files and folders by DICOM identifiers, which must reach no output."""
    return UID_PATTERN.sub(lambda found: f"scan-{digest(found[0])[:8]}", text)


def scan_digest(path: Path) -> str:
    """Of every byte, as an edit to a label map changes few."""
    if path.is_dir():
        return digest(sorted(full_file_digest(file) for file in path.rglob("*") if file.is_file()))
    return digest([_file_digest(file) for file in (path, detached_data_file(path)) if file and file.is_file()])


@contextmanager
def errors_with_path(path: Path) -> Iterator[None]:
    try:
        yield
    except ScanError as error:
        raise ScanError(as_problem(error).at(path)) from error


def read_scan(path: Path | str) -> Scan:
    """Read a DICOM folder, or a multi-frame DICOM, NIfTI, NRRD or MetaImage file."""
    path = Path(path)
    scan = read_slice_sample(path, MAX_DICOM_FILES).scan
    with errors_with_path(path):
        if has_interleaved_slices(scan.hu):
            raise ScanError(
                "interleaves two acquisitions or more: its slices are more like those further on than like their "
                "neighbours. Export each acquisition by itself."
            )
    return scan


def read_slice_sample(path: Path, slices: int) -> SliceSample:
    """No more than so many slices of a DICOM series are decoded. Other files are read whole."""
    with scan_read_errors(path):
        if _is_dicom(path):
            image, acquisition, count = read_dicom_series(path, slices)
        else:
            image, acquisition = read_volume(path), AcquisitionInfo()
            count = image.GetDepth()
        is_phantom = image.HasMetaDataKey(ITK_NOTES_KEY) and PHANTOM_NOTE in image.GetMetaData(ITK_NOTES_KEY)
        stored_as = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())
        image = sitk.DICOMOrient(image, ORIENTATION)
        own_spacing = np.array(image.GetSpacing()[::-1])
        shape, spacing, axis = np.array(image.GetSize()[::-1]), own_spacing.copy(), orientation_axis(stored_as[2])
        if count > shape[axis]:
            shape[axis], spacing[axis] = count, spacing[axis] * (shape[axis] - 1) / (count - 1)
        low, high = np.array([INTERVAL_MM, PIXEL_MM, PIXEL_MM]).T
        if not ((low <= spacing) & (spacing <= high)).all():
            size = " x ".join(f"{step:g}" for step in spacing[::-1])
            raise ScanError(
                Problem(
                    None,
                    f"has voxels of {size} mm, which no axial chest CT has.",
                    "Convert it again from the DICOM.",
                    kind="implausible voxel size",
                )
            )
        hu, direction = _hounsfield(sitk.GetArrayFromImage(image)), np.reshape(image.GetDirection(), (3, 3))
        scan = Scan(hu, own_spacing, np.array(image.GetOrigin()), direction, stored_as, acquisition, is_phantom)
        return SliceSample(scan, shape, spacing)


def read_label_map(path: Path, scan: Scan) -> tuple[NDArray[np.uint16], dict[int, str]]:
    """On the scan's grid, with the names that 3D Slicer gave its segments. It may be cropped, but not resampled."""
    with scan_read_errors(path):
        image = read_volume(path)
        keys = [key.removesuffix("Name") for key in image.GetMetaDataKeys() if re.fullmatch(r"Segment\d+_Name", key)]
        names = {
            int(image.GetMetaData(f"{key}LabelValue")): image.GetMetaData(f"{key}Name")
            for key in keys
            if image.HasMetaDataKey(f"{key}LabelValue")
        }
        image = sitk.DICOMOrient(image, ORIENTATION)
        size = np.array(image.GetSize())
        corners = [image.TransformIndexToPhysicalPoint(index.tolist()) for index in (0 * size, size - 1)]
        first, last = scan.with_even_slices.lps_to_index(corners)
        start = first.round().astype(int)
        aligned = np.allclose([first, last], [start, start + size[::-1] - 1], atol=0.1, rtol=0)
        if not aligned or not scan.contains(corners).all():
            raise ScanError("does not lie on its scan's grid. Export it with that scan as the reference volume.")
        values = np.nan_to_num(sitk.GetArrayFromImage(image), copy=False)
        if not (values.astype(np.uint16) == values).all():
            raise ScanError("is not a label map: its values are not whole numbers from 0 up. Check the column.")
        placed = np.zeros(scan.hu.shape, np.uint16)
        placed[tuple(map(slice, start, start + values.shape))] = values
        return placed, names


@contextmanager
def scan_read_errors(path: Path) -> Iterator[None]:
    with errors_with_path(path), itk_memory_errors():
        try:
            yield
        except PermissionError as error:
            raise ScanError("cannot be read, for lack of permission. Check who may read its files.") from error


def _is_dicom(path: Path) -> bool:
    return path.is_dir() or (path.is_file() and not is_volume_file(path) and read_dicom_header(path) is not None)


def _hounsfield(values: NDArray[Any]) -> Hounsfield:
    """Padding becomes air, whatever value it has and whether or not a tag names it."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, copy=False, nan=AIR_HU).round(out=values)
    limits = (0 if values.dtype.kind == "u" else AIR_HU, 2**15 - 1)
    hu = (values if values.dtype.itemsize == 1 else values.clip(*limits, out=values)).astype(np.int16, copy=False)
    y, x = (np.linspace(-1, 1, count) for count in hu.shape[1:])
    beyond_the_circle = np.hypot(y[:, None], x) > 1.02
    if np.mean(hu[:: max(1, len(hu) // 8), beyond_the_circle] == (padding := hu[0, 0, 0])) > 0.99:
        hu[(hu == padding) & (np.hypot(y[:, None], x) > 0.98)] = AIR_HU
    sample = hu[:, np.hypot(y[:, None], x) < 0.95][:, ::7]
    if np.mean(sample < -500) < 0.005 or np.mean((sample > -200) & (sample < 300)) < 0.01:
        raise ScanError(
            Problem(
                None,
                f"is not in Hounsfield units: its values run from {sample.min()} to {sample.max()}, where a "
                "chest has air near -1000 and soft tissue near 0.",
                "Convert it again, with no window, offset or normalisation.",
                kind="not in Hounsfield units",
            )
        )
    return hu


def scan_info(path: Path | str) -> dict[str, Any]:
    """Every header of a DICOM series is checked, but the range `hu` comes from only `hu_slices` of its slices."""
    scan, shape, spacing = read_slice_sample(Path(path), SAMPLED_SLICES)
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


def has_interleaved_slices(hu: Hounsfield) -> bool:
    if len(hu) < LEAST_SLICES:
        return False
    small = np.array([cv2.resize(plane, (THUMBNAIL_PX,) * 2, interpolation=cv2.INTER_AREA) for plane in hu], float)
    next_one, two_on, three_on = (np.median(((small[n:] - small[:-n]) ** 2).mean((1, 2))) for n in (1, 2, 3))
    return bool(min(two_on, three_on) < INTERLEAVED_RATIO * next_one)
