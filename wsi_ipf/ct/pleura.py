"""Consolidation, masses and fluid on the pleura, which are as dense as the chest wall.

Rays leave the middle of each lung. Past a healthy lung's edge they soon meet a rib or fat, so a longer run of soft
tissue is an opacity.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from wsi_ipf.core.arrays import Floats, LabelVolume, Mask
from wsi_ipf.ct.morphology import LEFT_LUNG, RIGHT_LUNG, convex_hull, downsample_labels, downsample_slices
from wsi_ipf.ct.scans.scan import Scan

FAT_HU, BONE_HU = -50, 170
LEAST_BONE_ML = 0.2
RIB_REACH_MM = 14  # some rib lies this near above or below any point of the wall
BLURRED_EDGE_MM = 5  # the edge of a lung passes through the density of fat
THICK_MM, THIN_MM = 14, 5  # an opacity is somewhere the first, and ends where it is under the second
LEAST_CM2 = 6  # of pleura under its thick part
RADII_MM = np.arange(200.0)
DEGREES = np.arange(-27, 190, 3)  # from straight back at 0, through the side, to the front
BEHIND = (DEGREES >= 0) & (DEGREES <= 90)  # clear of the spine, the heart and the dome of the diaphragm
RAYS_BETWEEN_RIBS = 15


class PleuralOpacity(NamedTuple):
    side: int
    voxels: Mask
    is_intrapulmonary: bool  # lung lies above, below and in front of it, so it is neither fluid nor the heart


def find_pleural_opacities(scan: Scan, lungs: LabelVolume) -> list[PleuralOpacity]:
    """Those that lie between aerated lung and the ribs, whether or not the mask holds them."""
    tissue = downsample_slices(scan.hu, scan.spacing[1:])
    bone = ndimage.maximum_filter1d(_bone(scan, tissue, lungs), 2 * int(RIB_REACH_MM / scan.spacing[0]) + 1, axis=0)
    found = []
    for side in (RIGHT_LUNG, LEFT_LUNG):
        if (lung := (lungs == side) & (scan.hu < FAT_HU)).any():
            found += _opacities(_RayFan(scan, lung, side), tissue, bone)
    return found


def _bone(scan: Scan, tissue: NDArray[np.float32], lungs: LabelVolume) -> Mask:
    """Vessels that hold contrast are as dense, but lie within a lung's outline or are small."""
    small = downsample_labels(lungs, tissue.shape)
    outlines = np.array([convex_hull(plane == RIGHT_LUNG) | convex_hull(plane == LEFT_LUNG) for plane in small])
    parts = ndimage.label((tissue > BONE_HU) & ~outlines, np.ones((3, 3, 3)))[0]
    ml = np.bincount(parts.ravel()) * scan.voxel_ml * lungs.size / tissue.size
    return (ml > LEAST_BONE_ML)[parts] & (parts > 0)


class _RayFan:
    """The same fan in every slice. Distances along it are in mm, and come as slices x rays."""

    def __init__(self, scan: Scan, lung: Mask, side: int) -> None:
        self.lung, self.side, self.interval_mm = lung, side, float(scan.spacing[0])
        self.middle = np.array(ndimage.center_of_mass(lung.sum(0)))
        angles, outwards = np.radians(DEGREES), -1 if side == RIGHT_LUNG else 1
        self.pixels_a_mm = np.column_stack([np.cos(angles), outwards * np.sin(angles)]) / scan.spacing[1:]

    def through(self, volume: NDArray[Any]) -> NDArray[Any]:
        """Slices x rays x radii. The volume covers the scan's field, at any resolution."""
        places, shape = self.middle + self.pixels_a_mm[:, None] * RADII_MM[:, None], np.array(volume.shape[1:])
        pixels = ((places + 0.5) * shape / self.lung.shape[1:]).astype(int).clip(0, shape - 1)
        return volume[:, pixels[..., 0], pixels[..., 1]]

    def voxels(self, chosen: Mask, start: Floats, end: Floats) -> Mask:
        found = np.zeros(self.lung.shape, np.uint8)
        for number, ray in np.argwhere(chosen[:, :-1] | chosen[:, 1:]):
            pair = [ray, ray + 1]
            radii = np.append(start[number, pair], end[number, pair[::-1]])
            corners = self.middle + self.pixels_a_mm[pair + pair[::-1]] * radii[:, None]
            cv2.fillPoly(found[number], [corners[:, ::-1].round().astype(np.int32)], (1,))
        return found > 0


def _opacities(rays: _RayFan, tissue: NDArray[np.float32], bone: Mask) -> list[PleuralOpacity]:
    edge = (rays.through(rays.lung) * RADII_MM).max(2)
    beyond = RADII_MM - edge[..., None]
    stops = (rays.through(bone) & (beyond > 0)) | ((rays.through(tissue) < FAT_HU) & (beyond > BLURRED_EDGE_MM))
    stops[..., -1] = True
    wall = RADII_MM[stops.argmax(2)]

    reach_below, reach_above = np.maximum.accumulate(edge), np.maximum.accumulate(edge[::-1])[::-1]
    dented = np.minimum(reach_below, reach_above) > edge + THIN_MM
    sections = np.count_nonzero(rays.lung, axis=(1, 2))[:, None]
    judged = dented | ((reach_below > 0) & (sections > 0) & BEHIND)
    if not judged.any():
        return []
    wall -= np.quantile((wall - edge)[judged], 0.25)  # the muscle of a healthy wall
    window = (round(8 / rays.interval_mm) | 1, 5)
    thickness = ndimage.median_filter((wall - edge) * judged, window)
    if rays.side == LEFT_LUNG:  # the heart, which runs on to the mediastinum
        thickness[np.logical_and.accumulate((thickness > THIN_MM)[:, ::-1], 1)[:, ::-1] & ~BEHIND] = 0
    if rays.interval_mm > RIB_REACH_MM / 2:  # the nearest ribs are then those of the same slice
        thickness = ndimage.grey_opening(thickness, (1, RAYS_BETWEEN_RIBS)) * (sections > sections.max() / 3)
    wall = ndimage.median_filter(np.where(judged, wall, edge), (window[0], 9))

    cm2 = wall * np.radians(DEGREES[1] - DEGREES[0]) * min(rays.interval_mm, 10) / 100
    parts, count = ndimage.label(thickness > THIN_MM)
    areas = ndimage.sum_labels(cm2 * (thickness > THICK_MM), parts, range(1, count + 1))
    found = []
    for number in 1 + np.flatnonzero(areas > LEAST_CM2):
        own = parts == number
        is_intrapulmonary = dented[own].mean() > 0.5 and not own[:, -1].any()
        found.append(PleuralOpacity(rays.side, rays.voxels(own, edge - 1, wall), bool(is_intrapulmonary)))
    return found
