"""A folder of DICOM slices as one evenly spaced volume, or a refusal that names what is in the way."""

import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom.errors import InvalidDicomError
from pydicom.pixels.utils import get_expected_length

from wsi_ipf.core.arrays import Floats, Hounsfield
from wsi_ipf.core.errors import ScanError
from wsi_ipf.ct.scans.scan import AIR, Acquisition

MAX_FILES = 20_000
READING_THREADS = 4
GAP_TOLERANCE, MAX_TILT_DEGREES = 0.05, 0.2
SLICE_CLASSES = {pydicom.uid.CTImageStorage}
CONVERT = "Convert it to NIfTI with dcm2niix"
ONE_SERIES = "Put the files of the wanted one in a folder of their own."

Slices = list[pydicom.FileDataset]


def read_series(folder: Path, max_voxels: int) -> tuple[sitk.Image, Acquisition]:
    slices = _one_series(_headers(folder))
    try:
        slices, geometry = _stacked(slices)
        first = slices[0]
        if len(slices) * first.Rows * first.Columns > max_voxels:
            raise ScanError(f"is over the limit of {max_voxels:,} voxels. Keep only the chest.")
        thickness = sorted({round(float(s.SliceThickness), 2) for s in slices if s.get("SliceThickness")})
    except (AttributeError, TypeError, ValueError) as error:
        raise ScanError("lacks a slice's position, orientation or pixel spacing. Export it again.") from error
    if any("RescaleIntercept" not in s or s.get("RescaleType") not in (None, "", "HU") for s in slices):
        raise ScanError("is not in Hounsfield units, by its rescale tags. Give the conventional CT series.")
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(READING_THREADS) as pool:
        image = sitk.GetImageFromArray(np.stack(list(pool.map(_pixels, slices))))
    image.SetOrigin(geometry[0].tolist())
    image.SetSpacing(geometry[1].tolist())
    image.SetDirection(geometry[2].ravel().tolist())
    kernel = first.get("ConvolutionKernel") or ""
    return image, Acquisition(tuple(thickness), kernel if isinstance(kernel, str) else kernel[0], _series(first))


def header(path: Path) -> pydicom.FileDataset | None:
    """None for a file of another kind."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they quote identifiers
            return pydicom.dcmread(path, stop_before_pixels=True)
    except InvalidDicomError:
        return None
    except Exception as error:  # a damaged header fails in many ways
        raise ScanError("holds a damaged DICOM file. Copy the series again.") from error


def _series(image: pydicom.FileDataset) -> str:
    return str(image.get("SeriesInstanceUID", ""))


def _headers(folder: Path) -> Slices:
    found = []
    for count, path in enumerate(folder.rglob("*"), 1):
        if count > MAX_FILES:
            raise ScanError(f"holds over {MAX_FILES:,} files. Give the folder of one series.")
        if not path.is_file() or path.name.startswith("."):
            continue
        image = header(path)
        is_slice = image is not None and image.file_meta.get("MediaStorageSOPClassUID") in SLICE_CLASSES
        if (is_slice and "Rows" not in image) or (image is None and path.suffix.lower() == ".dcm"):  # type: ignore[operator]
            raise ScanError("holds a damaged DICOM file. Copy the series again.")
        if image is not None and "Rows" in image:
            found.append(image)
    if not found:
        raise ScanError("holds no DICOM images. Give a folder of slices, or a NIfTI, NRRD or MetaImage file.")
    return found


def _one_series(images: Slices) -> Slices:
    """Localizers, dose reports and other single pictures are set aside."""
    series = defaultdict(list)
    for image in images:
        if image.get("Modality") == "CT" and int(image.get("NumberOfFrames") or 1) > 1:
            raise ScanError(f"is multi-frame DICOM, which is not read. {CONVERT}.")
        placed = "ImagePositionPatient" in image or image.get("SOPClassUID") in SLICE_CLASSES
        if image.get("Modality") == "CT" and placed and "LOCALIZER" not in image.get("ImageType", ()):
            series[_series(image)].append(image)
    stacks = [slices for slices in series.values() if len(slices) > 1]
    if not stacks:
        kinds = ", ".join(sorted({str(image.get("Modality")) for image in images}))
        raise ScanError(f"holds no CT series of two or more slices (its images are {kinds}). Give the axial series.")
    if len(stacks) > 1:
        listed = "; ".join(f"number {s[0].get('SeriesNumber')} with {len(s)} slices" for s in stacks[:10])
        raise ScanError(f"holds several series ({listed}). {ONE_SERIES}")
    return stacks[0]


def _stacked(slices: Slices) -> tuple[Slices, tuple[Floats, Floats, Floats]]:
    """In order of position, with the origin, spacing and direction."""
    planes = np.array([[*s.ImageOrientationPatient, *s.PixelSpacing, s.Rows, s.Columns] for s in slices], float)
    if np.ptp(planes, axis=0).max() > 1e-3:
        raise ScanError(f"mixes slices of different orientation, size or pixel spacing in one series. {ONE_SERIES}")
    across, down, pixel = planes[0, :3], planes[0, 3:6], planes[0, 6:8]
    normal = np.cross(across, down)
    if not (pixel > 0).all() or not abs(np.linalg.norm(normal) - 1) < 0.01:
        raise ValueError("no usable geometry")
    positions = np.array([s.ImagePositionPatient for s in slices], float)
    order = np.argsort(positions @ normal)
    positions = positions[order]
    gaps = np.diff(positions @ normal)
    if gaps.min() < 0.01:
        raise ScanError(f"has two slices at one position: copies, or two acquisitions in one series. {ONE_SERIES}")
    usual = float(np.median(gaps))
    if (np.abs(gaps - usual) > max(GAP_TOLERANCE * usual, 0.051)).any():  # positions may be rounded to 0.05 mm
        missing = np.allclose(gaps / gaps.min(), np.round(gaps / gaps.min()), atol=GAP_TOLERANCE)
        cause = "has missing slices" if missing else "has uneven gaps between its slices"
        raise ScanError(f"{cause} (from {gaps.min():.2f} to {gaps.max():.2f} mm). Export the whole series, evenly.")
    travel = positions[-1] - positions[0]
    tilt = np.degrees(np.arctan2(np.linalg.norm(np.cross(travel, normal)), travel @ normal))
    if tilt > MAX_TILT_DEGREES:
        raise ScanError(f"has a gantry tilt of {tilt:.1f} degrees. {CONVERT}, and use its corrected _Tilt file.")
    geometry = positions[0], np.array([pixel[1], pixel[0], gaps.mean()]), np.column_stack([across, down, normal])
    return [slices[number] for number in order], geometry


def _pixels(image: pydicom.FileDataset) -> Hounsfield:
    """One file at a time, as series readers apply the first slice's number type to all."""
    try:
        whole = pydicom.dcmread(str(image.filename))  # GDCM fills in a slice that is cut short
        packed = whole.file_meta.TransferSyntaxUID.is_compressed
        if len(whole.get("PixelData") or b"") < (1 if packed else get_expected_length(whole)):
            raise EOFError
        values = sitk.GetArrayFromImage(sitk.ReadImage(str(image.filename), sitk.sitkFloat32, "GDCMImageIO"))
        return values.reshape(image.Rows, image.Columns).round().clip(AIR, 2**15 - 1).astype(np.int16)
    except (RuntimeError, ValueError, EOFError, AttributeError) as error:
        raise ScanError("holds a slice whose pixels cannot be decoded. Copy the series again.") from error
