"""The readers of files that hold a whole volume: NIfTI, NRRD and MetaImage.

ITK reads NRRD and MetaImage. NiBabel reads NIfTI-1 and NIfTI-2, because ITK hides a sheared grid, and refuses one that
is only rounded.
"""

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
    NO_GEOMETRY,
    direction_cosines,
    format_spacing,
    itk_memory_errors,
    orthonormalise_axes,
    require_one_volume,
    set_image_geometry,
)

NIFTI_SUFFIXES = (".nii", ".nii.gz")
DETACHED_HEADER_SUFFIXES = (".mhd", ".nhdr")
VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, ".nrrd", ".nhdr", ".mha", ".mhd")
MAX_TEXT_HEADER_BYTES = 2**16
GZIP_MAGIC = b"\x1f\x8b"

MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "mm": 1.0, "um": 0.001}
NIFTI_UNITS = {1: "m", 3: "um"}  # any other code is taken for mm, as every reader does
NIFTI_SPATIAL_UNIT_BITS = 0b111

# The codes of a qform or an sform. Higher ones are those of atlases.
XFORM_SCANNER = 1
XFORM_ALIGNED = 2
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0])
SPACING_TOLERANCE = 0.005  # relative


def is_volume_file(path: Path) -> bool:
    """Return whether a path is named like a NIfTI, NRRD or MetaImage file."""
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def read_volume(path: Path) -> sitk.Image:
    """Read one 3D volume in the file's own voxel order, with its geometry in LPS millimetres.

    Raises:
        ScanError: If the file is missing or damaged, or if its geometry is missing, sheared or ambiguous.
    """
    if not path.exists():
        raise ScanError("does not exist. Check the path.")
    if not is_volume_file(path):
        raise ScanError(f"is none of {', '.join(VOLUME_SUFFIXES)}. For DICOM, give the folder of the series.")
    return _read_nifti(path) if path.name.lower().endswith(NIFTI_SUFFIXES) else _read_with_itk(path)


def detached_data_file(path: Path) -> Path | None:
    """Return the data file that a detached header names, or None unless the path is a header that names just one."""
    if path.suffix.lower() not in DETACHED_HEADER_SUFFIXES:
        return None
    name = _find_field(_read_text_header(path), r"ElementDataFile *=|data ?file:")
    if not name or "%" in name or name.split()[0].upper() in ("LIST", "LOCAL"):
        return None
    return path.parent / name


def _read_with_itk(path: Path) -> sitk.Image:
    """Read a NRRD or MetaImage file."""
    header = _read_text_header(path)
    if data_file := detached_data_file(path):
        _require_data_file(data_file)
    if _find_field(header, "encoding:").lower() in ("bzip2", "bz2"):
        raise ScanError("is compressed with bzip2, which is not read. Save it with gzip, or uncompressed.")
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        with itk_memory_errors():
            reader.ReadImageInformation()
            require_one_volume(reader.GetSize(), is_scalar=reader.GetNumberOfComponents() == 1)
            if not _find_field(header, r"space directions:|Element(?:Spacing|Size) *="):  # ITK would assume 1 mm
                raise ScanError(NO_GEOMETRY)
            image = reader.Execute()
    except RuntimeError as error:
        raise ScanError("is damaged, cut short, or not what its name says. Copy it again.") from error
    while image.GetDimension() > 3:
        image = image[..., 0]
    mm_per_unit = _read_mm_per_unit(header)
    set_image_geometry(
        image,
        origin=np.array(image.GetOrigin()) * mm_per_unit,
        spacing=np.array(image.GetSpacing()) * mm_per_unit,
        direction=orthonormalise_axes(direction_cosines(image)),
    )
    return image


def _require_data_file(path: Path) -> None:
    """Raise an error unless a detached header's data file, or its gzipped form, is there to be read."""
    if path.exists():
        path.open("rb").close()  # ITK would not say that permission is lacking
    elif not path.with_name(f"{path.name}.gz").exists():
        raise ScanError("lacks the data file that it names. Copy both to one folder, and rename neither.")


def _read_mm_per_unit(header: str) -> float:
    """Return the length in mm of a NRRD header's unit, which ITK ignores."""
    stated_units = re.findall(r'"([^"]+)"', _find_field(header, "space units:").lower())
    units = {re.sub(r"^millimet(er|re)s?$", "mm", unit) for unit in stated_units} or {"mm"}
    if len(units) > 1 or not units <= MM_PER_UNIT.keys():
        cause = f"gives its voxel size in {' and '.join(sorted(units))}, not in mm."
        raise ScanError(Problem(None, cause, CONVERT_AGAIN, kind="wrong voxel unit"))
    return MM_PER_UNIT[units.pop()]


def _read_text_header(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(MAX_TEXT_HEADER_BYTES).decode("utf-8", "replace")


def _find_field(header: str, name_pattern: str) -> str:
    """Return the value on the first line of a text header that starts with the pattern, or "" if none does."""
    match = re.search(rf"(?im)^(?:{name_pattern}) *(.+?)\s*$", header)
    return match[1] if match else ""


def _read_nifti(path: Path) -> sitk.Image:
    with path.open("rb") as file:
        is_gzipped = file.read(2) == GZIP_MAGIC  # browsers unpack a download and keep its name
    try:
        with gzip.open(path) if is_gzipped else path.open("rb") as stream:
            header = _read_nifti_header(stream)
            require_one_volume(header.get_data_shape(), is_scalar=header.get_data_dtype().kind in "iuf")
            origin, spacing, direction = _nifti_geometry(header)
            image = sitk.GetImageFromArray(_read_nifti_voxels(header, stream))
            stream.read(1)  # gzip tests its checksum at the end
    except (EOFError, OSError, zlib.error, HeaderDataError, KeyError, ValueError) as error:
        if getattr(error, "errno", None):  # the system's fault, not the file's
            raise
        raise ScanError("is damaged or cut short. Copy it again.") from error
    set_image_geometry(image, origin=origin, spacing=spacing, direction=direction)
    image.SetMetaData(ITK_NOTES_KEY, header["descrip"].item().decode("ascii", "ignore"))
    return image


def _read_nifti_header(stream: IO[bytes] | gzip.GzipFile) -> Any:
    start = stream.read(Nifti2Header.sizeof_hdr)
    for header_class in (Nifti2Header, Nifti1Header):
        if header_class.may_contain_header(start):
            # NiBabel's checks would put 1 mm in the place of a missing voxel size.
            return header_class(start[: header_class.sizeof_hdr], check=False)
    raise ScanError(f"does not start as a NIfTI file does. {CONVERT_AGAIN}")


def _read_nifti_voxels(header: Any, stream: Any) -> NDArray[Any]:
    """Return the voxels as a (k, j, i) array, rescaled by the header's slope and intercept."""
    shape = header.get_data_shape()[:3]
    dtype = header.get_data_dtype()
    offset = max(header.get_data_offset(), header.single_vox_offset)
    values = array_from_file(shape, dtype, stream, offset, mmap=False).T
    slope, intercept = header.get_slope_inter()
    if slope is None or (slope == 1 and intercept == 0):
        return np.asarray(values, dtype.newbyteorder("="))
    rescaled = np.multiply(values, slope, dtype=np.float32)
    rescaled += intercept
    return rescaled


def _nifti_geometry(header: Any) -> tuple[Floats, Floats, Floats]:
    """Return the origin, the spacing and the direction cosines, in LPS millimetres."""
    affine = _choose_affine(header)
    direction = orthonormalise_axes(affine[:3, :3])
    spacing = voxel_sizes(affine)
    pixdim = np.abs(header["pixdim"][1:4]).astype(float)
    if np.allclose(pixdim, spacing, rtol=SPACING_TOLERANCE):
        spacing = pixdim
    elif not np.isin(pixdim, (0, 1)).all():  # a writer that does not set pixdim leaves 0 or 1
        cause = f"records two voxel sizes, {format_spacing(pixdim)} and {format_spacing(spacing)}."
        raise ScanError(Problem(None, cause, CONVERT_AGAIN, kind="two voxel sizes"))
    unit_code = int(header["xyzt_units"]) & NIFTI_SPATIAL_UNIT_BITS
    mm_per_unit = MM_PER_UNIT[NIFTI_UNITS.get(unit_code, "mm")]
    origin = RAS_TO_LPS @ affine[:3, 3] * mm_per_unit
    return origin, spacing * mm_per_unit, RAS_TO_LPS @ direction


def _choose_affine(header: Any) -> Floats:
    """Return the affine from voxels to RAS. A header may hold a qform and an sform, and viewers differ in their choice.

    Raises:
        ScanError: If the header holds neither, or if the two disagree on the orientation or the voxel size.
    """
    has_qform = header["qform_code"] > 0
    sform_code = int(header["sform_code"])
    if not has_qform and sform_code <= 0:
        raise ScanError(NO_GEOMETRY)
    if not has_qform:
        return header.get_sform()

    # NiBabel builds a qform only from a qfac of 1 or -1 and voxel sizes that are not negative.
    header = header.copy()
    qfac = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"][:4] = [qfac, *np.abs(header["pixdim"][1:4])]
    qform = header.get_qform()
    sform = header.get_sform()
    if sform_code not in (XFORM_SCANNER, XFORM_ALIGNED) or not sform[:3, :3].any():
        return qform

    orthonormalise_axes(sform[:3, :3])  # it raises for a gantry tilt, which only the sform can show
    has_same_spacing = np.allclose(voxel_sizes(qform), voxel_sizes(sform), rtol=SPACING_TOLERANCE)
    if not has_same_spacing or aff2axcodes(qform) != aff2axcodes(sform):
        cause = (
            f"has a qform ({_describe_affine(qform)}) and an sform ({_describe_affine(sform)}) that disagree, so its "
            "sides or its size are in doubt."
        )
        raise ScanError(Problem(None, cause, CONVERT_AGAIN, kind="qform and sform disagree"))
    return sform if sform_code == XFORM_SCANNER else qform  # ITK's choice, and so that of points from 3D Slicer


def _describe_affine(affine: Floats) -> str:
    orientation = "".join(map(str, aff2axcodes(affine)))
    return f"{orientation} at {format_spacing(voxel_sizes(affine))}"
