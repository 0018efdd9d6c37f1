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

from wsi_ipf.core.arrays import Floats, Hounsfield, Mask
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.core.files import atomic_write

AIR_HU = -1024
MAX_HU = 2**15 - 1  # the most that int16 holds

ORIENTATION = "LPS"
MAX_3D_INTERVAL_MM = 5.0  # slices that lie further apart are gapped
MAX_VOXELS = 2**30
MAX_TILT_DEGREES = 0.3  # less is rounding: gantries tilt in steps of half a degree

ITK_NOTES_KEY = "ITK_FileNotes"  # ITK's name for NIfTI's `descrip`
MAX_NOTE_LENGTH = 79
PHANTOM_NOTE = "wsi-ipf phantom"

CONVERT_AGAIN = "Convert it again from the DICOM."
NO_GEOMETRY = f"does not record its voxel size or orientation. {CONVERT_AGAIN}"

# The wording of ITK, C++, the NRRD library and zlib. A thread that cannot start has no room for its stack.
OUT_OF_MEMORY = re.compile(
    r"(failed to|couldn't|unable to|cannot) allocate|bad.alloc|alloc\b.* failed|(insufficient|out of) memory"
    r"|can't start new thread|resource temporarily unavailable",
    re.IGNORECASE,
)
STALE_REASON = re.compile(r"^Reason: .*", re.MULTILINE)  # it quotes errno, which any earlier call may have set

sitk.ProcessObject.SetGlobalWarningDisplay(False)


@contextmanager
def itk_memory_errors() -> Iterator[None]:
    """Raise MemoryError where ITK runs out of memory.

    ITK raises RuntimeError for everything, so only the message tells a lack of memory from a bad file.
    """
    try:
        yield
    except RuntimeError as error:
        message = STALE_REASON.sub("", str(error))
        if OUT_OF_MEMORY.search(message):
            raise MemoryError from error
        raise


@dataclass(frozen=True)
class AcquisitionInfo:
    """The facts about an acquisition that only DICOM records.

    Attributes:
        thickness_mm: Each slice thickness that occurs, in ascending order.
        kernel: The reconstruction kernel.
        series: The SeriesInstanceUID. It matches annotation files to the scan, and is never written.
        levels: For a few unevenly spaced slices, the true height of each, as a fractional index of the scan's even
            grid. Empty if the slices are evenly spaced.
    """

    thickness_mm: tuple[float, ...] = ()
    kernel: str = ""
    series: str = field(default="", repr=False)
    levels: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Scan:
    """A CT volume with its geometry.

    Indices are (z, y, x), and grow towards the head, the back and the patient's left. Positions are (x, y, z) in LPS
    millimetres.

    Attributes:
        hu: The voxels in Hounsfield units, as int16 of shape (z, y, x).
        spacing: The voxel size in mm, along z, y and x.
        origin: The position of the first voxel.
        direction: The 3 x 3 direction cosines, whose columns are the x, y and z axes.
        stored_as: The voxel order of the user's file, as an orientation code such as "RAS".
        acquisition: What a DICOM header adds. It is empty for other formats.
        is_phantom: Whether this program drew the scan.
    """

    hu: Hounsfield
    spacing: Floats
    origin: Floats
    direction: Floats
    stored_as: str = ORIENTATION
    acquisition: AcquisitionInfo = field(default_factory=AcquisitionInfo)
    is_phantom: bool = False

    def __repr__(self) -> str:
        shape = " x ".join(map(str, self.hu.shape))
        spacing = format_spacing(self.spacing)
        return f"Scan({shape} voxels of {spacing} mm along z, y and x, stored as {self.stored_as})"

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel in mL."""
        return float(self.spacing.prod()) / 1000

    @property
    def mean_pixel_mm(self) -> float:
        """The mean of the two in-plane pixel sizes."""
        return float(self.spacing[1:].mean())

    @property
    def is_gapped(self) -> bool:
        """Whether the slices lie too far apart to be treated as a continuous volume."""
        return has_slice_gaps(self.spacing)

    @property
    def is_axial(self) -> bool:
        """Whether the user's file stores axial slices."""
        return self.stored_as[2] in "SI"

    @property
    def with_even_slices(self) -> "Scan":
        """The scan with evenly spaced slices, as its maps have them, because a volume file cannot hold uneven ones."""
        return replace(self, acquisition=replace(self.acquisition, levels=()))

    def index_to_lps(self, indices: ArrayLike) -> Floats:
        """Convert (z, y, x) indices of shape (..., 3), which may be fractional, to LPS positions."""
        on_grid = np.array(indices, float)
        if levels := self.acquisition.levels:
            offsets = levels - np.arange(len(levels))
            on_grid[..., 0] += np.interp(on_grid[..., 0], range(len(levels)), offsets)
        return self.origin + (on_grid * self.spacing)[..., ::-1] @ self.direction.T

    def lps_to_index(self, positions: ArrayLike) -> Floats:
        """Convert LPS positions of shape (..., 3) to fractional (z, y, x) indices."""
        along_axes = (np.asarray(positions) - self.origin) @ np.linalg.inv(self.direction).T
        indices = along_axes[..., ::-1] / self.spacing
        if levels := self.acquisition.levels:
            offsets = levels - np.arange(len(levels))
            indices[..., 0] -= np.interp(indices[..., 0], levels, offsets)
        return indices

    def from_file_indices(self, indices: ArrayLike) -> Floats:
        """Convert (i, j, k) indices of the user's file to (z, y, x) indices of this scan."""
        stored = np.asarray(indices, float)
        converted = np.empty_like(stored)
        for column, letter in enumerate(self.stored_as):
            axis = orientation_axis(letter)
            if letter in ORIENTATION:
                converted[..., axis] = stored[..., column]
            else:
                converted[..., axis] = self.hu.shape[axis] - 1 - stored[..., column]
        return converted

    def contains(self, positions: ArrayLike) -> Mask:
        """Return whether each LPS position lies in a voxel of the scan."""
        indices = self.lps_to_index(positions)
        within_bounds = (indices >= -0.5) & (indices < np.array(self.hu.shape) - 0.5)
        return np.asarray(within_bounds.all(-1))

    def to_sitk(self, values: NDArray[Any]) -> sitk.Image:
        """Return a (z, y, x) array as a SimpleITK image with this scan's geometry."""
        image = sitk.GetImageFromArray(values)
        set_image_geometry(image, origin=self.origin, spacing=self.spacing[::-1], direction=self.direction)
        return image

    @itk_memory_errors()
    def resample(self, first: ArrayLike, shape: ArrayLike, spacing: ArrayLike) -> "Scan":
        """Return the scan linearly interpolated on a parallel grid. Beyond the scan, its outermost voxels repeat.

        Args:
            first: The (z, y, x) index of this scan at which the new grid starts. It may be fractional or negative.
            shape: The number of voxels along z, y and x.
            spacing: The new voxel size in mm, along z, y and x.
        """
        grid = replace(self, spacing=np.asarray(spacing, float), origin=self.with_even_slices.index_to_lps(first))
        size = [int(count) for count in np.asarray(shape)[::-1]]
        image = sitk.Resample(
            self.to_sitk(self.hu),
            size,
            transform=sitk.Transform(),
            interpolator=sitk.sitkLinear,
            outputOrigin=grid.origin.tolist(),
            outputSpacing=grid.spacing[::-1].tolist(),
            outputDirection=self.direction.ravel().tolist(),
            defaultPixelValue=AIR_HU,
            outputPixelType=sitk.sitkInt16,
            useNearestNeighborExtrapolator=True,
        )
        return replace(grid, hu=sitk.GetArrayFromImage(image))

    @itk_memory_errors()
    def write(self, values: NDArray[Any], path: Path, note: str = "") -> None:
        """Write an image that overlays the scan. It has the voxel order of the user's file, as ITK-SNAP pairs by index.

        Args:
            values: A (z, y, x) array on the scan's grid.
            path: The file to write, whose suffix gives the format.
            note: A description for the file's header, which is cut to fit.

        Raises:
            OSError: If the file cannot be written.
        """
        image = sitk.DICOMOrient(self.to_sitk(values), self.stored_as)
        if note:
            image.SetMetaData(ITK_NOTES_KEY, note[:MAX_NOTE_LENGTH])
        with atomic_write(path) as temporary:
            try:
                with itk_memory_errors():
                    sitk.WriteImage(image, temporary, useCompression=True, compressionLevel=1)
            except RuntimeError as error:
                raise OSError(f"{path} could not be written") from error


def set_image_geometry(image: sitk.Image, *, origin: Floats, spacing: Floats, direction: Floats) -> None:
    """Set an image's origin, spacing and 3 x 3 direction cosines, which are all in ITK's (x, y, z) order."""
    image.SetOrigin(origin.tolist())
    image.SetSpacing(spacing.tolist())
    image.SetDirection(direction.ravel().tolist())


def direction_cosines(image: sitk.Image) -> Floats:
    """Return a 3D image's direction cosines as a matrix whose columns are its axes."""
    return np.reshape(image.GetDirection(), (3, 3))


def orientation_axis(letter: str) -> int:
    """Return the (z, y, x) axis that a letter of an orientation code runs along, such as 0 for the S of LPS."""
    return "SIPALR".index(letter) // 2


def has_slice_gaps(spacing: Floats) -> bool:
    """Return whether a (z, y, x) spacing puts the slices too far apart to form a continuous volume."""
    return bool(spacing[0] > MAX_3D_INTERVAL_MM + 0.01)  # headers round 5 to 5.0000005


def format_spacing(spacing: Floats) -> str:
    """Return a voxel size to three significant digits, such as "2 x 0.8 x 0.8"."""
    return " x ".join(f"{step:.3g}" for step in spacing)


def bounding_box(values: ArrayLike) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the first and the last index, along each axis, at which an array is not zero."""
    mask = np.asarray(values)
    first = []
    last = []
    for axis in range(mask.ndim):
        other_axes = tuple(set(range(mask.ndim)) - {axis})
        occupied = np.flatnonzero(mask.any(other_axes))
        first.append(occupied[0])
        last.append(occupied[-1])
    return np.array(first), np.array(last)


def require_one_volume(size: Sequence[int], is_scalar: bool = True) -> None:
    """Raise ScanError unless an image is one 3D volume, with one number a voxel and at most `MAX_VOXELS`."""
    if not is_scalar or len(size) < 3 or math.prod(size[3:]) > 1 or min(size) < 1:
        raise ScanError("is not one 3D volume of single values. Save one volume, with no overlapping segments.")
    if math.prod(size) > MAX_VOXELS:
        raise ScanError(f"is over the limit of {MAX_VOXELS:,} voxels. Keep only the chest.")


def orthonormalise_axes(axes: Floats) -> Floats:
    """Return the columns of a matrix as unit vectors at right angles.

    Raises:
        ScanError: If an axis is missing, or if the axes miss a right angle by more than rounding explains.
    """
    lengths = np.linalg.norm(axes, axis=0)
    if not np.isfinite(axes).all() or not lengths.all():
        raise ScanError(NO_GEOMETRY)
    unit_axes = axes / lengths
    cosines = np.triu(unit_axes.T @ unit_axes, 1)
    tilt = np.degrees(np.arcsin(min(1, np.abs(cosines).max())))
    if tilt > MAX_TILT_DEGREES:
        cause = f"has a sheared grid, as a gantry tilt of {tilt:.1f} degrees gives."
        remedy = "Convert the DICOM with dcm2niix, and use its corrected _Tilt file."
        raise ScanError(Problem(None, cause, remedy, kind="sheared grid"))
    orthogonal, triangular = np.linalg.qr(unit_axes)
    return orthogonal * np.sign(np.diag(triangular))
