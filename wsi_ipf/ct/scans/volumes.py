"""Files that hold a whole volume: NIfTI, NRRD and MetaImage."""

import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from wsi_ipf.core.errors import ScanError
from wsi_ipf.ct.scans.grids import CONVERT_AGAIN, MILLIMETRES, NO_GEOMETRY, require_one_volume, squared
from wsi_ipf.ct.scans.itk import memory_errors
from wsi_ipf.ct.scans.nifti import read_nifti

NIFTI_SUFFIXES, DETACHED_HEADERS = (".nii", ".nii.gz"), (".mhd", ".nhdr")
VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, ".nrrd", ".nhdr", ".mha", ".mhd")
HEADER_BYTES = 2**16


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def data_file(path: Path) -> Path | None:
    """The one file of voxels that a detached header names."""
    if path.suffix.lower() not in DETACHED_HEADERS:
        return None
    name = _field(_header_text(path), r"ElementDataFile *=|data ?file:")
    is_one_file = name and "%" not in name and name.split()[0].upper() not in ("LIST", "LOCAL")
    return path.parent / name if is_one_file else None


def read_volume(path: Path) -> sitk.Image:
    if not path.exists():
        raise ScanError("does not exist. Check the path.")
    if not is_volume(path):
        raise ScanError(f"is none of {', '.join(VOLUME_SUFFIXES)}. For DICOM, give the folder of the series.")
    return read_nifti(path) if path.name.lower().endswith(NIFTI_SUFFIXES) else _read_with_itk(path)


def _read_with_itk(path: Path) -> sitk.Image:
    header, reader = _header_text(path), sitk.ImageFileReader()
    if data := data_file(path):
        if not any(data.with_name(data.name + ending).exists() for ending in ("", ".gz")):
            raise ScanError("lacks the data file that it names. Copy both to one folder, and rename neither.")
        if data.exists():
            data.open("rb").close()  # ITK would not say that permission is lacking
    if _field(header, "encoding:").lower() in ("bzip2", "bz2"):
        raise ScanError("is compressed with bzip2, which is not read. Save it with gzip, or uncompressed.")
    reader.SetFileName(str(path))
    try:
        with memory_errors():
            reader.ReadImageInformation()
            require_one_volume(reader.GetSize(), reader.GetNumberOfComponents() == 1)
            if not _field(header, r"space directions:|Element(?:Spacing|Size) *="):  # ITK would assume 1 mm
                raise ScanError(NO_GEOMETRY)
            image = reader.Execute()
    except RuntimeError as error:
        raise ScanError("is damaged, cut short, or not what its name says. Copy it again.") from error
    while image.GetDimension() > 3:
        image = image[..., 0]
    to_mm = _millimetres_a_unit(header)
    image.SetSpacing([step * to_mm for step in image.GetSpacing()])
    image.SetOrigin([place * to_mm for place in image.GetOrigin()])
    image.SetDirection(squared(np.reshape(image.GetDirection(), (3, 3))).ravel().tolist())
    return image


def _millimetres_a_unit(header: str) -> float:
    """ITK ignores the units of a NRRD file."""
    stated = set(re.findall(r'"([^"]+)"', _field(header, "space units:").lower()))
    units = {re.sub(r"^millimet(er|re)s?$", "mm", unit) for unit in stated} or {"mm"}
    if len(units) > 1 or not units <= MILLIMETRES.keys():
        raise ScanError(f"gives its voxel size in {' and '.join(sorted(units))}, not in mm. {CONVERT_AGAIN}")
    return MILLIMETRES[units.pop()]


def _header_text(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(HEADER_BYTES).decode("utf-8", "replace")


def _field(header: str, name: str) -> str:
    found = re.search(rf"(?im)^(?:{name}) *(.+?)\s*$", header)
    return found[1] if found else ""
