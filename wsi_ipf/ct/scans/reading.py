"""From the user's file or folder to a `Scan`, and label maps that belong to one."""

import gzip
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Hounsfield
from wsi_ipf.core.digests import digest, whole_digest
from wsi_ipf.core.errors import ScanError
from wsi_ipf.ct.scans.dicom import read_series
from wsi_ipf.ct.scans.scan import AIR, ORIENTATION, PHANTOM_NOTE, Acquisition, Scan

VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
DETACHED_HEADERS = (".mhd", ".nhdr")
MAX_VOXELS = 2**30
PIXEL_MM, INTERVAL_MM = (0.1, 6.0), (0.1, 50.0)
UID = re.compile(r"\d+(\.\d+){5,}|2\.25\.\d{20,}")

sitk.ProcessObject.SetGlobalWarningDisplay(False)


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def stem(path: Path) -> str:
    return path.resolve().name if path.is_dir() else re.sub(r"(?i)(\.seg)?\.\w+(\.gz)?$", "", path.name)


def without_uids(text: str) -> str:
    """Downloads name their files and folders by DICOM identifiers, which must reach no output."""
    return UID.sub(lambda found: f"scan-{digest(found[0])[:8]}", text)


def scan_digest(path: Path) -> str:
    """Of every byte, as an edit to a label map changes few."""
    if path.is_dir():
        return digest(sorted(whole_digest(file) for file in path.rglob("*") if file.is_file()))
    files = [path]
    if path.suffix.lower() in DETACHED_HEADERS:
        named = re.search(r"(?im)^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", path.read_text("utf-8", "replace"))
        files += [path.parent / named[1]] if named and (path.parent / named[1]).is_file() else []
    return digest([whole_digest(file) for file in files])


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ScanError as error:
        raise ScanError(f"{path}: {error}") from error


def read_scan(path: Path | str) -> Scan:
    """A DICOM folder, or a NIfTI, NRRD or MetaImage file."""
    path = Path(path)
    with blaming(path):
        image, acquisition = read_series(path, MAX_VOXELS) if path.is_dir() else (_read_volume(path), Acquisition())
        drawn = image.HasMetaDataKey("ITK_FileNotes") and PHANTOM_NOTE in image.GetMetaData("ITK_FileNotes")
        stored_as = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())
        image = sitk.DICOMOrient(image, ORIENTATION)
        spacing = np.array(image.GetSpacing()[::-1])
        low, high = np.array([INTERVAL_MM, PIXEL_MM, PIXEL_MM]).T
        if not ((low <= spacing) & (spacing <= high)).all():
            size = " x ".join(f"{step:g}" for step in spacing[::-1])
            raise ScanError(f"has voxels of {size} mm, which no axial chest CT has. Convert it again from the DICOM.")
        hu, direction = _hounsfield(sitk.GetArrayFromImage(image)), np.reshape(image.GetDirection(), (3, 3))
        if not np.allclose(direction.T @ direction, np.eye(3), atol=0.004):
            raise ScanError("has a sheared grid, as gantry tilt gives. Convert it again, with the tilt corrected.")
        return Scan(hu, spacing, np.array(image.GetOrigin()), direction, stored_as, acquisition, drawn)


def read_label_map(path: Path, scan: Scan) -> tuple[NDArray[np.uint16], dict[int, str]]:
    """On the scan's grid, with the names that 3D Slicer gave its segments. It may be cropped, but not resampled."""
    with blaming(path):
        image = _read_volume(path)
        keys = [key.removesuffix("Name") for key in image.GetMetaDataKeys() if re.fullmatch(r"Segment\d+_Name", key)]
        names = {
            int(image.GetMetaData(f"{key}LabelValue")): image.GetMetaData(f"{key}Name")
            for key in keys
            if image.HasMetaDataKey(f"{key}LabelValue")
        }
        image = sitk.DICOMOrient(image, ORIENTATION)
        size = np.array(image.GetSize())
        corners = [image.TransformIndexToPhysicalPoint(index.tolist()) for index in (0 * size, size - 1)]
        first, last = scan.indices(corners)
        start = first.round().astype(int)
        aligned = np.allclose([first, last], [start, start + size[::-1] - 1], atol=0.1, rtol=0)
        if not aligned or not scan.contains(corners).all():
            raise ScanError("does not lie on its scan's grid. Export it with that scan as the reference volume.")
        values = sitk.GetArrayFromImage(image)
        if not (values.astype(np.uint16) == values).all():
            raise ScanError("is not a label map: its values are not whole numbers from 0 up. Check the column.")
        placed = np.zeros(scan.hu.shape, np.uint16)
        placed[tuple(map(slice, start, start + values.shape))] = values
        return placed, names


def _read_volume(path: Path) -> sitk.Image:
    if not path.exists():
        raise ScanError("does not exist. Check the path.")
    if not is_volume(path):
        raise ScanError(f"is none of {', '.join(VOLUME_SUFFIXES)}. For DICOM, give the folder of the series.")
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        size = reader.GetSize()
        if reader.GetNumberOfComponents() > 1 or len(size) < 3 or math.prod(size[3:]) > 1:
            raise ScanError("is not one 3D volume of single values. Save one volume, with no overlapping segments.")
        if math.prod(size) > MAX_VOXELS:
            raise ScanError(f"is over the limit of {MAX_VOXELS:,} voxels. Keep only the chest.")
        if not _states_geometry(path, reader):
            raise ScanError("does not record its voxel size or orientation. Convert it again from the DICOM.")
        image = reader.Execute()
        _require_whole(path, reader)
    except (RuntimeError, EOFError) as error:
        raise ScanError("is damaged, cut short, or lacks its data file. Copy it again.") from error
    return image[(slice(None),) * 3 + (0,) * (len(size) - 3)] if len(size) > 3 else image


def _states_geometry(path: Path, reader: sitk.ImageFileReader) -> bool:
    """ITK assumes 1 mm voxels in LPS order where a header is silent."""
    if reader.HasMetaDataKey("qform_code"):
        return any(reader.GetMetaData(key) != "0" for key in ("qform_code", "sform_code"))
    with path.open("rb") as file:
        return bool(re.search(rb"(?m)^(space directions:|Element(Spacing|Size) *=)", file.read(2**16)))


def _require_whole(path: Path, reader: sitk.ImageFileReader) -> None:
    """ITK reads a NIfTI file that is cut short without a word."""
    if reader.HasMetaDataKey("vox_offset"):
        voxels = math.prod(reader.GetSize()) * int(reader.GetMetaData("bitpix")) // 8
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            file.seek(int(float(reader.GetMetaData("vox_offset"))) + voxels - 1)
            if not file.read(1):
                raise EOFError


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
