"""What the networks see of a point, cut from a grid of the model's own spacing."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints
from wsi_ipf.ct.scans.scan import Scan

SIDE, STORED_SIDE, SLAB = 48, 64, 7  # training patches are stored wider, to be turned and shifted
# A point's channels: seven axial slices, the coronal and sagittal planes, and an axial plane twice as wide.
CHANNELS = {
    "slab": slice(0, 7),
    "axial": slice(3, 4),
    "coronal": slice(7, 8),
    "sagittal": slice(8, 9),
    "wide": slice(9, 10),
}
NORMALS = {"coronal": 1, "sagittal": 2}  # the axis that a view looks along, if not z
SPONGE_BELOW_HU = -200  # denser voxels are vessels and chest wall, which breathing does not thin


def grid_around(scan: Scan, indices: Floats, spacing: Floats, side: int) -> tuple[Hounsfield, Ints]:
    """The scan at that spacing, with room for views of that side round each point; and the points' indices in it."""
    margin, step = np.array([side // 2, side, side]), spacing / scan.spacing
    first = indices.min(0) - margin * step
    points = ((indices - first) / step).round().astype(np.int64)
    return scan.resampled(first, points.max(0) + margin, spacing).hu, points


def cut(grid: Hounsfield, points: Ints, side: int) -> Hounsfield:
    """N x 10 x side x side."""
    views, half = np.empty((len(points), 10, side, side), np.int16), side // 2
    for view, (z, y, x) in zip(views, points, strict=True):
        planes, rows, columns = (slice(centre - half, centre + half) for centre in (z, y, x))
        view[:SLAB] = grid[z - SLAB // 2 : z + SLAB // 2 + 1, rows, columns]
        view[7], view[8] = grid[planes, y, columns], grid[planes, rows, x]
        view[9] = halved(grid[z, y - side : y + side, x - side : x + side])
    return views


def halved(plane: Hounsfield) -> Hounsfield:
    return plane[::2, ::2] // 4 + plane[::2, 1::2] // 4 + plane[1::2, ::2] // 4 + plane[1::2, 1::2] // 4


def centred(views: Hounsfield) -> Hounsfield:
    margin = (STORED_SIDE - SIDE) // 2
    return views[..., margin:-margin, margin:-margin]


def sponge(hu: Tensor, lung_ml: Tensor, change_ml: Tensor) -> Tensor:
    """The same mass of lung in another volume."""
    return torch.where(hu < SPONGE_BELOW_HU, (hu + 1000) * lung_ml / (lung_ml + change_ml) - 1000, hu)


def augmented(views: Tensor, lung_ml: Tensor, sponge_ml: float) -> Tensor:
    """Turned, flipped, sheared, shifted and breathed at random, alike for every class."""
    angle, flip, shear, right, down, breath = torch.rand(6, len(views), device=views.device) * 2 - 1
    cos, sin, flip = (angle * torch.pi).cos(), (angle * torch.pi).sin(), flip.sign()
    rows = [cos * flip, cos * shear / 10 - sin, right / 12, sin * flip, sin * shear / 10 + cos, down / 12]
    matrices = torch.stack(rows, 1).view(-1, 2, 3) * SIDE / STORED_SIDE
    places = functional.affine_grid(matrices, [len(views), 1, SIDE, SIDE], align_corners=False)
    # Nearest neighbours, as interpolation would smooth the noise that scoring sees.
    moved = functional.grid_sample(views.float(), places, "nearest", "reflection", align_corners=False)
    return sponge(moved, lung_ml.view(-1, 1, 1, 1), breath.view(-1, 1, 1, 1) * sponge_ml)
