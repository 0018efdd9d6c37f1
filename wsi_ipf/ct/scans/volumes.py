"""Reading files that hold a whole volume: NIfTI, NRRD and MetaImage."""

import gzip
import re
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
import SimpleITK as sitk
from nibabel import Nifti1Header, Nifti2Header, aff2axcodes
from nibabel.affines import voxel_sizes
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import array_from_file
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.ct.scans.scan import (
    CONVERT_AGAIN,
    ITK_NOTES_KEY,
    MM_PER_UNIT,
    NO_GEOMETRY,
    itk_memory_errors,
    orthonormalise_axes,
    require_one_volume,
)

NIFTI_SUFFIXES, DETACHED_HEADERS = (".nii", ".nii.gz"), (".mhd", ".nhdr")
VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, ".nrrd", ".nhdr", ".mha", ".mhd")
HEADER_BYTES = 2**16
GZIP_MAGIC = b"\x1f\x8b"
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0])
SCANNER, ALIGNED = 1, 2  # codes of a form; higher ones are those of atlases
UNITS, UNIT_BITS = {1: "m", 3: "um"}, 0b111  # any other code is taken for mm, as every reader does
SIZE_TOLERANCE = 0.005


def is_volume_file(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def detached_data_file(path: Path) -> Path | None:
    """The one file of voxels that a detached header names."""
    if path.suffix.lower() not in DETACHED_HEADERS:
        return None
    name = _field(_header_text(path), r"ElementDataFile *=|data ?file:")
    is_one_file = name and "%" not in name and name.split()[0].upper() not in ("LIST", "LOCAL")
    return path.parent / name if is_one_file else None


def read_volume(path: Path) -> sitk.Image:
    if not path.exists():
        raise ScanError("does not exist. Check the path.")
    if not is_volume_file(path):
        raise ScanError(f"is none of {', '.join(VOLUME_SUFFIXES)}. For DICOM, give the folder of the series.")
    return read_nifti(path) if path.name.lower().endswith(NIFTI_SUFFIXES) else _read_with_itk(path)


def _read_with_itk(path: Path) -> sitk.Image:
    header, reader = _header_text(path), sitk.ImageFileReader()
    if data := detached_data_file(path):
        if not any(data.with_name(data.name + ending).exists() for ending in ("", ".gz")):
            raise ScanError("lacks the data file that it names. Copy both to one folder, and rename neither.")
        if data.exists():
            data.open("rb").close()  # ITK would not say that permission is lacking
    if _field(header, "encoding:").lower() in ("bzip2", "bz2"):
        raise ScanError("is compressed with bzip2, which is not read. Save it with gzip, or uncompressed.")
    reader.SetFileName(str(path))
    try:
        with itk_memory_errors():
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
    image.SetDirection(orthonormalise_axes(np.reshape(image.GetDirection(), (3, 3))).ravel().tolist())
    return image


def _millimetres_a_unit(header: str) -> float:
    """ITK ignores the units of a NRRD file."""
    stated = set(re.findall(r'"([^"]+)"', _field(header, "space units:").lower()))
    units = {re.sub(r"^millimet(er|re)s?$", "mm", unit) for unit in stated} or {"mm"}
    if len(units) > 1 or not units <= MM_PER_UNIT.keys():
        raise ScanError(
            Problem(
                None,
                f"gives its voxel size in {' and '.join(sorted(units))}, not in mm.",
                CONVERT_AGAIN,
                kind="wrong voxel unit",
            )
        )
    return MM_PER_UNIT[units.pop()]


def _header_text(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(HEADER_BYTES).decode("utf-8", "replace")


def _field(header: str, name: str) -> str:
    found = re.search(rf"(?im)^(?:{name}) *(.+?)\s*$", header)
    return found[1] if found else ""


def read_nifti(path: Path) -> sitk.Image:
    with path.open("rb") as file:
        packed = file.read(2) == GZIP_MAGIC  # browsers unpack a download and keep its name
    try:
        with gzip.open(path) if packed else path.open("rb") as stream:
            header = _header(stream)
            require_one_volume(header.get_data_shape(), header.get_data_dtype().kind in "iuf")
            origin, spacing, direction = _geometry(header)
            image = sitk.GetImageFromArray(_values(header, stream))
            stream.read(1)  # gzip tests its checksum at the end
    except (EOFError, OSError, zlib.error, HeaderDataError, KeyError, ValueError) as error:
        if getattr(error, "errno", None):  # the system's fault, not the file's
            raise
        raise ScanError("is damaged or cut short. Copy it again.") from error
    image.SetOrigin(origin.tolist())
    image.SetSpacing(spacing.tolist())
    image.SetDirection(direction.ravel().tolist())
    image.SetMetaData(ITK_NOTES_KEY, header["descrip"].item().decode("ascii", "ignore"))
    return image


def _header(stream: IO[bytes] | gzip.GzipFile) -> Any:
    start = stream.read(Nifti2Header.sizeof_hdr)
    for version in (Nifti2Header, Nifti1Header):
        if version.may_contain_header(start):
            # Its checks would put 1 mm in the place of a missing voxel size.
            return version(start[: version.sizeof_hdr], check=False)
    raise ScanError(f"does not start as a NIfTI file does. {CONVERT_AGAIN}")


def _values(header: Any, stream: Any) -> NDArray[Any]:
    """Indexed z, y, x."""
    shape, stored = header.get_data_shape()[:3], header.get_data_dtype()
    offset = max(header.get_data_offset(), header.single_vox_offset)
    values = array_from_file(shape, stored, stream, offset, mmap=False).T
    slope, intercept = header.get_slope_inter()
    if slope is None or (slope, intercept) == (1, 0):
        return np.asarray(values, stored.newbyteorder("="))
    scaled = np.multiply(values, slope, dtype=np.float32)
    scaled += intercept
    return scaled


def _geometry(header: Any) -> tuple[Floats, Floats, Floats]:
    """The origin, spacing and direction, in LPS millimetres."""
    affine, stated = _affine(header), np.abs(header["pixdim"][1:4]).astype(float)
    direction, spacing = orthonormalise_axes(affine[:3, :3]), voxel_sizes(affine)
    if np.allclose(stated, spacing, rtol=SIZE_TOLERANCE):
        spacing = stated
    elif not np.isin(stated, (0, 1)).all():  # which is how a writer leaves it unset
        raise ScanError(
            Problem(
                None,
                f"records two voxel sizes, {_size(stated)} and {_size(spacing)}.",
                CONVERT_AGAIN,
                kind="two voxel sizes",
            )
        )
    to_mm = MM_PER_UNIT[UNITS.get(int(header["xyzt_units"]) & UNIT_BITS, "mm")]
    return RAS_TO_LPS @ affine[:3, 3] * to_mm, spacing * to_mm, RAS_TO_LPS @ direction


def _affine(header: Any) -> Floats:
    """From voxels to RAS. A header has room for two, the qform and the sform, and viewers differ in their choice."""
    has_qform, sform_code = header["qform_code"] > 0, int(header["sform_code"])
    if not has_qform and sform_code <= 0:
        raise ScanError(NO_GEOMETRY)
    if not has_qform:
        return header.get_sform()
    header = header.copy()
    header["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *np.abs(header["pixdim"][1:4])]
    qform, sform = header.get_qform(), header.get_sform()
    if sform_code not in (SCANNER, ALIGNED) or not sform[:3, :3].any():
        return qform
    orthonormalise_axes(sform[:3, :3])  # only the sform can show a tilt
    described = [f"{''.join(map(str, aff2axcodes(form)))} at {_size(voxel_sizes(form))}" for form in (qform, sform)]
    same_size = np.allclose(voxel_sizes(qform), voxel_sizes(sform), rtol=SIZE_TOLERANCE)
    if not same_size or aff2axcodes(qform) != aff2axcodes(sform):
        raise ScanError(
            Problem(
                None,
                f"has a qform ({described[0]}) and an sform ({described[1]}) that disagree, so its sides or "
                "its size are in doubt.",
                CONVERT_AGAIN,
                kind="qform and sform disagree",
            )
        )
    return sform if sform_code == SCANNER else qform  # ITK's choice, and so that of points from 3D Slicer


def _size(spacing: Floats) -> str:
    return " x ".join(f"{step:.3g}" for step in spacing)
