"""NIfTI-1 and NIfTI-2, read by NiBabel: ITK hides a sheared grid, and refuses one that is only rounded."""

import gzip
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
from wsi_ipf.core.errors import ScanError
from wsi_ipf.ct.scans.grids import CONVERT_AGAIN, MILLIMETRES, NO_GEOMETRY, require_one_volume, squared

NOTES = "ITK_FileNotes"  # ITK's name for `descrip`
GZIP_MAGIC = b"\x1f\x8b"
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0])
SCANNER, ALIGNED = 1, 2  # codes of a form; higher ones are those of atlases
UNITS, UNIT_BITS = {1: "m", 3: "um"}, 0b111  # any other code is taken for mm, as every reader does
SIZE_TOLERANCE = 0.005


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
    image.SetMetaData(NOTES, header["descrip"].item().decode("ascii", "ignore"))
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
    direction, spacing = squared(affine[:3, :3]), voxel_sizes(affine)
    if np.allclose(stated, spacing, rtol=SIZE_TOLERANCE):
        spacing = stated
    elif not np.isin(stated, (0, 1)).all():  # which is how a writer leaves it unset
        raise ScanError(f"records two voxel sizes, {_size(stated)} and {_size(spacing)}. {CONVERT_AGAIN}")
    to_mm = MILLIMETRES[UNITS.get(int(header["xyzt_units"]) & UNIT_BITS, "mm")]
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
    squared(sform[:3, :3])  # only the sform can show a tilt
    described = [f"{''.join(map(str, aff2axcodes(form)))} at {_size(voxel_sizes(form))}" for form in (qform, sform)]
    same_size = np.allclose(voxel_sizes(qform), voxel_sizes(sform), rtol=SIZE_TOLERANCE)
    if not same_size or aff2axcodes(qform) != aff2axcodes(sform):
        raise ScanError(
            f"has a qform ({described[0]}) and an sform ({described[1]}) that disagree, so its sides or its size "
            f"are in doubt. {CONVERT_AGAIN}"
        )
    return sform if sform_code == SCANNER else qform  # ITK's choice, and so that of points from 3D Slicer


def _size(spacing: Floats) -> str:
    return " x ".join(f"{step:.3g}" for step in spacing)
