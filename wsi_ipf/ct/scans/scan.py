"""A CT volume in Hounsfield units and LPS orientation, with its geometry and the checks on its voxel grid."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray

from wsi_ipf.core.arrays import Floats, Hounsfield
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.core.files import atomic_write

ITK_NOTES_KEY = "ITK_FileNotes"  # ITK's name for `descrip`

# From ITK, C++, the NRRD library and zlib. A thread that cannot start has no room for its stack.
OUT_OF_MEMORY = re.compile(
    r"(failed to|couldn't|unable to|cannot) allocate|bad.alloc|alloc\b.* failed|(insufficient|out of) memory"
    r"|can't start new thread|resource temporarily unavailable",
    re.IGNORECASE,
)
STALE_REASON = re.compile(r"^Reason: .*", re.MULTILINE)  # it quotes errno, which any earlier call may have set

AIR_HU = -1024
ORIENTATION = "LPS"
MAX_3D_INTERVAL_MM = 5.0
PHANTOM_NOTE = "wsi-ipf phantom"

MAX_VOXELS = 2**30
MAX_TILT_DEGREES = 0.3  # less is rounding: gantries tilt in steps of half a degree
MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "mm": 1.0, "um": 0.001}
CONVERT_AGAIN = "Convert it again from the DICOM."
NO_GEOMETRY = f"does not record its voxel size or orientation. {CONVERT_AGAIN}"

sitk.ProcessObject.SetGlobalWarningDisplay(False)


@contextmanager
def itk_memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if OUT_OF_MEMORY.search(STALE_REASON.sub("", str(error))):
            raise MemoryError from error
        raise


@dataclass(frozen=True)
class AcquisitionInfo:
    """What only DICOM records."""

    thickness_mm: tuple[float, ...] = ()  # each that occurs
    kernel: str = ""
    series: str = field(default="", repr=False)  # to match annotation files; never written
    levels: tuple[float, ...] = ()  # of a few uneven slices: where each lies, as an index of the scan's even grid


@dataclass(frozen=True, eq=False)
class Scan:
    """Indices are z, y, x, and grow towards the head, the back and the patient's left. Positions are LPS mm."""

    hu: Hounsfield
    spacing: Floats  # z, y, x
    origin: Floats
    direction: Floats  # columns: the x, y and z axes
    stored_as: str = ORIENTATION  # the order of the voxels in the user's file
    acquisition: AcquisitionInfo = field(default_factory=AcquisitionInfo)
    is_phantom: bool = False

    @property
    def voxel_ml(self) -> float:
        return float(self.spacing.prod()) / 1000

    @property
    def is_gapped(self) -> bool:
        return has_slice_gaps(self.spacing)

    @property
    def is_axial(self) -> bool:
        return self.stored_as[2] in "SI"

    def index_to_lps(self, indices: ArrayLike) -> Floats:
        on_grid = np.array(indices, float)
        if levels := self.acquisition.levels:
            on_grid[..., 0] += np.interp(on_grid[..., 0], range(len(levels)), levels - np.arange(len(levels)))
        return self.origin + (on_grid * self.spacing)[..., ::-1] @ self.direction.T

    def lps_to_index(self, positions: ArrayLike) -> Floats:
        found = ((np.asarray(positions) - self.origin) @ np.linalg.inv(self.direction).T)[..., ::-1] / self.spacing
        if levels := self.acquisition.levels:
            found[..., 0] -= np.interp(found[..., 0], levels, levels - np.arange(len(levels)))
        return found

    @property
    def with_even_slices(self) -> "Scan":
        """With its slices where the maps of it have them: files of volumes cannot hold uneven ones."""
        return replace(self, acquisition=replace(self.acquisition, levels=()))

    def from_file_indices(self, indices: ArrayLike) -> Floats:
        """The indices of voxels that are given as i, j, k of the user's file."""
        stored = np.asarray(indices, float)
        own = np.empty_like(stored)
        for column, towards in enumerate(self.stored_as):
            axis, reverse = orientation_axis(towards), towards not in ORIENTATION
            own[..., axis] = self.hu.shape[axis] - 1 - stored[..., column] if reverse else stored[..., column]
        return own

    def contains(self, positions: ArrayLike) -> NDArray[np.bool_]:
        indices = self.lps_to_index(positions)
        return np.asarray(((indices >= -0.5) & (indices < np.array(self.hu.shape) - 0.5)).all(-1))

    def to_sitk(self, values: NDArray[Any]) -> sitk.Image:
        image = sitk.GetImageFromArray(values)
        image.SetSpacing(self.spacing[::-1].tolist())
        image.SetOrigin(self.origin.tolist())
        image.SetDirection(self.direction.ravel().tolist())
        return image

    @itk_memory_errors()
    def resample(self, first: ArrayLike, shape: ArrayLike, spacing: ArrayLike) -> "Scan":
        """On a grid that starts at the index `first`. Beyond the scan, its outermost voxels go on."""
        grid = replace(self, spacing=np.asarray(spacing, float), origin=self.with_even_slices.index_to_lps(first))
        size = [int(count) for count in np.asarray(shape)[::-1]]
        geometry = grid.origin.tolist(), grid.spacing[::-1].tolist(), self.direction.ravel().tolist()
        image = sitk.Resample(
            self.to_sitk(self.hu), size, sitk.Transform(), sitk.sitkLinear, *geometry, AIR_HU, sitk.sitkInt16, True
        )
        return replace(grid, hu=sitk.GetArrayFromImage(image))

    @itk_memory_errors()
    def write(self, values: NDArray[Any], path: Path, note: str = "") -> None:
        """In the voxel order of the user's file, as ITK-SNAP pairs images by index."""
        image = sitk.DICOMOrient(self.to_sitk(values), self.stored_as)
        if note:
            image.SetMetaData(ITK_NOTES_KEY, note[:79])
        with atomic_write(path) as temporary:
            try:
                with itk_memory_errors():
                    sitk.WriteImage(image, temporary, True, 1)
            except RuntimeError as error:
                raise OSError(f"{path} could not be written") from error


def orientation_axis(towards: str) -> int:
    """Of a letter of an orientation, such as the S of LPS."""
    return "SIPALR".index(towards) // 2


def has_slice_gaps(spacing: Floats) -> bool:
    return bool(spacing[0] > MAX_3D_INTERVAL_MM + 0.01)  # headers round 5 to 5.0000005


def bounding_box(values: ArrayLike) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The first and last index that is set, on each axis."""
    mask = np.asarray(values)
    used = [np.flatnonzero(mask.any(tuple(set(range(mask.ndim)) - {axis}))) for axis in range(mask.ndim)]
    return np.array([axis[0] for axis in used]), np.array([axis[-1] for axis in used])


def require_one_volume(size: Sequence[int], single_values: bool = True) -> None:
    if not single_values or len(size) < 3 or math.prod(size[3:]) > 1 or min(size) < 1:
        raise ScanError("is not one 3D volume of single values. Save one volume, with no overlapping segments.")
    if math.prod(size) > MAX_VOXELS:
        raise ScanError(f"is over the limit of {MAX_VOXELS:,} voxels. Keep only the chest.")


def orthonormalise_axes(axes: Floats) -> Floats:
    """The columns as unit vectors at right angles, which they may miss only by rounding."""
    lengths = np.linalg.norm(axes, axis=0)
    if not np.isfinite(axes).all() or not lengths.all():
        raise ScanError(NO_GEOMETRY)
    units = axes / lengths
    tilt = np.degrees(np.arcsin(min(1, np.abs(np.triu(units.T @ units, 1)).max())))
    if tilt > MAX_TILT_DEGREES:
        raise ScanError(
            Problem(
                None,
                f"has a sheared grid, as a gantry tilt of {tilt:.1f} degrees gives.",
                "Convert the DICOM with dcm2niix, and use its corrected _Tilt file.",
                kind="sheared grid",
            )
        )
    square, triangle = np.linalg.qr(units)
    return square * np.sign(np.diag(triangle))
