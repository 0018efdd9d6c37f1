"""What is asked of a grid of voxels, whichever format holds it."""

import math
from collections.abc import Sequence

import numpy as np

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import ScanError

MAX_VOXELS = 2**30
MAX_TILT_DEGREES = 0.3  # less is rounding: gantries tilt in steps of half a degree
MILLIMETRES = {"m": 1000.0, "cm": 10.0, "mm": 1.0, "um": 0.001}
CONVERT_AGAIN = "Convert it again from the DICOM."
NO_GEOMETRY = f"does not record its voxel size or orientation. {CONVERT_AGAIN}"


def require_one_volume(size: Sequence[int], single_values: bool = True) -> None:
    if not single_values or len(size) < 3 or math.prod(size[3:]) > 1 or min(size) < 1:
        raise ScanError("is not one 3D volume of single values. Save one volume, with no overlapping segments.")
    if math.prod(size) > MAX_VOXELS:
        raise ScanError(f"is over the limit of {MAX_VOXELS:,} voxels. Keep only the chest.")


def squared(axes: Floats) -> Floats:
    """The columns as unit vectors at right angles, which they may miss only by rounding."""
    lengths = np.linalg.norm(axes, axis=0)
    if not np.isfinite(axes).all() or not lengths.all():
        raise ScanError(NO_GEOMETRY)
    units = axes / lengths
    tilt = np.degrees(np.arcsin(min(1, np.abs(np.triu(units.T @ units, 1)).max())))
    if tilt > MAX_TILT_DEGREES:
        raise ScanError(
            f"has a sheared grid, as a gantry tilt of {tilt:.1f} degrees gives. "
            "Convert the DICOM with dcm2niix, and use its corrected _Tilt file."
        )
    square, triangle = np.linalg.qr(units)
    return square * np.sign(np.diag(triangle))
