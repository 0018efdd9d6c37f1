"""From the user's file or folder to a `Scan`, and label maps that belong to one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints
from wsi_ipf.core.digests import digest, whole_digest
from wsi_ipf.core.errors import ScanError
from wsi_ipf.ct.caching import until_changed
from wsi_ipf.ct.scans.dicom import read_series
from wsi_ipf.ct.scans.interleaving import pictures_alternate
from wsi_ipf.ct.scans.itk import memory_errors
from wsi_ipf.ct.scans.nifti import NOTES
from wsi_ipf.ct.scans.scan import AIR, ORIENTATION, PHANTOM_NOTE, Acquisition, Scan, axis_of
from wsi_ipf.ct.scans.series import MAX_FILES, header
from wsi_ipf.ct.scans.volumes import data_file, is_volume, read_volume

PIXEL_MM, INTERVAL_MM = (0.1, 6.0), (0.1, 100.01)
UID = re.compile(r"\d+(\.\d+){5,}|2\.25\.\d{20,}")

_file_digest = until_changed(whole_digest)


class Sample(NamedTuple):
    """Some slices of a scan, from its first to its last."""

    scan: Scan
    shape: Ints  # of the whole scan, like the spacing
    spacing: Floats


def stem(path: Path) -> str:
    """Return a scan's name without its suffix. Digits after a dot are none: DICOM files are named by UID or number."""
    return path.resolve().name if path.is_dir() else re.sub(r"(?i)(\.seg)?\.[a-z]\w*(\.gz)?$", "", path.name)


def without_uids(text: str) -> str:
    """Downloads name their files and folders by DICOM identifiers, which must reach no output."""
    return UID.sub(lambda found: f"scan-{digest(found[0])[:8]}", text)


def scan_digest(path: Path) -> str:
    """Of every byte, as an edit to a label map changes few."""
    if path.is_dir():
        return digest(sorted(whole_digest(file) for file in path.rglob("*") if file.is_file()))
    return digest([_file_digest(file) for file in (path, data_file(path)) if file and file.is_file()])


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ScanError as error:
        raise ScanError(f"{path}: {error}") from error


def read_scan(path: Path | str) -> Scan:
    """Read a DICOM folder, or a multi-frame DICOM, NIfTI, NRRD or MetaImage file."""
    path = Path(path)
    scan = read_sample(path, MAX_FILES).scan
    with blaming(path):
        if pictures_alternate(scan.hu):
            raise ScanError(
                "interleaves two acquisitions or more: its slices are more like those further on than like their "
                "neighbours. Export each acquisition by itself."
            )
    return scan


def read_sample(path: Path, slices: int) -> Sample:
    """No more than so many slices of a DICOM series are decoded. Other files are read whole."""
    with opening(path):
        if _is_dicom(path):
            image, acquisition, count = read_series(path, slices)
        else:
            image, acquisition = read_volume(path), Acquisition()
            count = image.GetDepth()
        drawn = image.HasMetaDataKey(NOTES) and PHANTOM_NOTE in image.GetMetaData(NOTES)
        stored_as = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())
        image = sitk.DICOMOrient(image, ORIENTATION)
        own_spacing = np.array(image.GetSpacing()[::-1])
        shape, spacing, axis = np.array(image.GetSize()[::-1]), own_spacing.copy(), axis_of(stored_as[2])
        if count > shape[axis]:
            shape[axis], spacing[axis] = count, spacing[axis] * (shape[axis] - 1) / (count - 1)
        low, high = np.array([INTERVAL_MM, PIXEL_MM, PIXEL_MM]).T
        if not ((low <= spacing) & (spacing <= high)).all():
            size = " x ".join(f"{step:g}" for step in spacing[::-1])
            raise ScanError(f"has voxels of {size} mm, which no axial chest CT has. Convert it again from the DICOM.")
        hu, direction = _hounsfield(sitk.GetArrayFromImage(image)), np.reshape(image.GetDirection(), (3, 3))
        scan = Scan(hu, own_spacing, np.array(image.GetOrigin()), direction, stored_as, acquisition, drawn)
        return Sample(scan, shape, spacing)


def read_label_map(path: Path, scan: Scan) -> tuple[NDArray[np.uint16], dict[int, str]]:
    """On the scan's grid, with the names that 3D Slicer gave its segments. It may be cropped, but not resampled."""
    with opening(path):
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
        first, last = scan.even.indices(corners)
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
def opening(path: Path) -> Iterator[None]:
    with blaming(path), memory_errors():
        try:
            yield
        except PermissionError as error:
            raise ScanError("cannot be read, for lack of permission. Check who may read its files.") from error


def _is_dicom(path: Path) -> bool:
    return path.is_dir() or (path.is_file() and not is_volume(path) and header(path) is not None)


def _hounsfield(values: NDArray[Any]) -> Hounsfield:
    """Padding becomes air, whatever value it has and whether or not a tag names it."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, copy=False, nan=AIR).round(out=values)
    limits = (0 if values.dtype.kind == "u" else AIR, 2**15 - 1)
    hu = (values if values.dtype.itemsize == 1 else values.clip(*limits, out=values)).astype(np.int16, copy=False)
    y, x = (np.linspace(-1, 1, count) for count in hu.shape[1:])
    beyond_the_circle = np.hypot(y[:, None], x) > 1.02
    if np.mean(hu[:: max(1, len(hu) // 8), beyond_the_circle] == (padding := hu[0, 0, 0])) > 0.99:
        hu[(hu == padding) & (np.hypot(y[:, None], x) > 0.98)] = AIR
    sample = hu[:, np.hypot(y[:, None], x) < 0.95][:, ::7]
    if np.mean(sample < -500) < 0.005 or np.mean((sample > -200) & (sample < 300)) < 0.01:
        raise ScanError(
            f"is not in Hounsfield units: its values run from {sample.min()} to {sample.max()}, where a chest has "
            "air near -1000 and soft tissue near 0. Convert it again, with no window, offset or normalisation."
        )
    return hu
