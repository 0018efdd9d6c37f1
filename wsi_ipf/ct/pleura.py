"""The detection of consolidation, masses and fluid on the pleura, which are as dense as the chest wall.

Rays are cast from the centre of each lung. Past a healthy lung's edge they soon meet a rib or fat, so a longer run of
soft tissue is an opacity.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from wsi_ipf.core.arrays import Floats, LabelVolume, Mask
from wsi_ipf.ct.morphology import (
    BONE_HU,
    FAT_HU,
    LEFT_LUNG,
    RIGHT_LUNG,
    CoarseSlices,
    convex_hull,
    sample_coarse_slices,
)
from wsi_ipf.ct.scans.scan import Scan

RADII_MM = np.arange(200.0)
RAY_DEGREES = np.arange(-27, 190, 3)  # from posterior at 0, through lateral, to anterior
IS_POSTEROLATERAL = (RAY_DEGREES >= 0) & (RAY_DEGREES <= 90)  # clear of the spine, the heart and the diaphragm's dome
RAYS_BETWEEN_RIBS = 15

MIN_BONE_ML = 0.2
RIB_REACH_MM = 14  # some rib lies this near above or below any point of the wall
BLURRED_EDGE_MM = 5  # the edge of a lung passes through the density of fat

# A hysteresis threshold: an opacity has a thick core, and ends where it is thin.
CORE_THICKNESS_MM = 14
RIM_THICKNESS_MM = 5
MIN_CORE_CM2 = 6  # of pleura


class PleuralOpacity(NamedTuple):
    """Soft tissue or fluid between aerated lung and the ribs.

    Attributes:
        side: The label of its lung.
        voxels: Its mask, on the scan's grid.
        is_intrapulmonary: Whether lung lies above, below and in front of it, so that it is neither fluid nor the heart.
    """

    side: int
    voxels: Mask
    is_intrapulmonary: bool


def find_pleural_opacities(scan: Scan, lungs: LabelVolume) -> list[PleuralOpacity]:
    """Return the opacities between aerated lung and the ribs, whether or not the lung mask holds them."""
    coarse = sample_coarse_slices(scan, lungs, slice(None))
    reach = int(RIB_REACH_MM / scan.spacing[0])
    rib_cage = ndimage.maximum_filter1d(_find_bone(scan, coarse), 2 * reach + 1, axis=0)
    opacities = []
    for side in (RIGHT_LUNG, LEFT_LUNG):
        aerated = (lungs == side) & (scan.hu < FAT_HU)
        if aerated.any():
            opacities += _find_opacities_of_lung(_RayFan(scan, aerated, side), coarse.hu, rib_cage)
    return opacities


def _find_bone(scan: Scan, coarse: CoarseSlices) -> Mask:
    """Return the bones. Vessels that hold contrast are as dense, but lie within a lung's hull or are small."""
    hulls = np.array([convex_hull(plane == RIGHT_LUNG) | convex_hull(plane == LEFT_LUNG) for plane in coarse.lungs])
    components, _ = ndimage.label((coarse.hu > BONE_HU) & ~hulls, np.ones((3, 3, 3)))
    volumes_ml = np.bincount(components.ravel()) * scan.voxel_ml * scan.hu.size / coarse.hu.size
    return (volumes_ml > MIN_BONE_ML)[components] & (components > 0)


class _RayFan:
    """Rays from the centre of one lung, the same in every slice. Radii along them are in mm, as (slices, rays)."""

    def __init__(self, scan: Scan, lung: Mask, side: int) -> None:
        self.lung = lung
        self.side = side
        self.interval_mm = float(scan.spacing[0])
        self.centre = np.array(ndimage.center_of_mass(lung.sum(0)))
        angles = np.radians(RAY_DEGREES)
        lateral_sign = -1 if side == RIGHT_LUNG else 1
        self.pixels_per_mm = np.column_stack([np.cos(angles), lateral_sign * np.sin(angles)]) / scan.spacing[1:]

    def sample(self, volume: NDArray[Any]) -> NDArray[Any]:
        """Return a volume's values as (slices, rays, radii). It covers the scan's field of view, at any resolution."""
        points = self.centre + self.pixels_per_mm[:, None] * RADII_MM[:, None]
        shape = np.array(volume.shape[1:])
        pixels = ((points + 0.5) * shape / self.lung.shape[1:]).astype(int).clip(0, shape - 1)
        return volume[:, pixels[..., 0], pixels[..., 1]]

    def rasterise(self, selected: Mask, inner_mm: Floats, outer_mm: Floats) -> Mask:
        """Return the voxels between two radii, in the sectors on both sides of each selected ray."""
        voxels = np.zeros(self.lung.shape, np.uint8)
        for index, ray in np.argwhere(selected[:, :-1] | selected[:, 1:]):
            pair = [ray, ray + 1]
            radii = np.append(inner_mm[index, pair], outer_mm[index, pair[::-1]])
            corners = self.centre + self.pixels_per_mm[pair + pair[::-1]] * radii[:, None]
            cv2.fillPoly(voxels[index], [corners[:, ::-1].round().astype(np.int32)], (1,))
        return voxels > 0


def _find_opacities_of_lung(rays: _RayFan, hu: NDArray[np.float32], rib_cage: Mask) -> list[PleuralOpacity]:
    """Return the opacities of one lung, given the coarse slices and their rib cage."""
    edge_mm = (rays.sample(rays.lung) * RADII_MM).max(2)
    wall_mm = _find_chest_wall(rays, edge_mm, hu, rib_cage)

    # A ray is measured where the lung reaches further both above and below it, or where nothing else could be there.
    reach_below = np.maximum.accumulate(edge_mm)
    reach_above = np.maximum.accumulate(edge_mm[::-1])[::-1]
    is_indented = np.minimum(reach_below, reach_above) > edge_mm + RIM_THICKNESS_MM
    section_areas = np.count_nonzero(rays.lung, axis=(1, 2))[:, None]
    is_measured = is_indented | ((reach_below > 0) & (section_areas > 0) & IS_POSTEROLATERAL)
    if not is_measured.any():
        return []

    wall_mm -= np.quantile((wall_mm - edge_mm)[is_measured], 0.25)  # the muscle of a healthy wall
    filter_slices = round(8 / rays.interval_mm) | 1  # an odd number
    thickness_mm = ndimage.median_filter((wall_mm - edge_mm) * is_measured, (filter_slices, 5))
    if rays.side == LEFT_LUNG:  # the heart is as dense, and runs on to the most anterior ray
        from_the_front = (thickness_mm > RIM_THICKNESS_MM)[:, ::-1]
        is_heart = np.logical_and.accumulate(from_the_front, 1)[:, ::-1] & ~IS_POSTEROLATERAL
        thickness_mm[is_heart] = 0
    if rays.interval_mm > RIB_REACH_MM / 2:  # the nearest ribs are then those of the same slice
        is_wide_section = section_areas > section_areas.max() / 3
        thickness_mm = ndimage.grey_opening(thickness_mm, (1, RAYS_BETWEEN_RIBS)) * is_wide_section
    wall_mm = ndimage.median_filter(np.where(is_measured, wall_mm, edge_mm), (filter_slices, 9))

    pleura_cm2 = wall_mm * np.radians(RAY_DEGREES[1] - RAY_DEGREES[0]) * min(rays.interval_mm, 10) / 100
    components, count = ndimage.label(thickness_mm > RIM_THICKNESS_MM)
    cores_cm2 = ndimage.sum_labels(pleura_cm2 * (thickness_mm > CORE_THICKNESS_MM), components, range(1, count + 1))
    opacities = []
    for label in 1 + np.flatnonzero(cores_cm2 > MIN_CORE_CM2):
        component = components == label
        is_intrapulmonary = is_indented[component].mean() > 0.5 and not component[:, -1].any()
        voxels = rays.rasterise(component, inner_mm=edge_mm - 1, outer_mm=wall_mm)
        opacities.append(PleuralOpacity(rays.side, voxels, bool(is_intrapulmonary)))
    return opacities


def _find_chest_wall(rays: _RayFan, edge_mm: Floats, hu: NDArray[np.float32], rib_cage: Mask) -> Floats:
    """Return the radius at which each ray first meets a rib or fat beyond the lung's edge, or else its end."""
    beyond_edge_mm = RADII_MM - edge_mm[..., None]
    is_rib = rays.sample(rib_cage) & (beyond_edge_mm > 0)
    is_fat = (rays.sample(hu) < FAT_HU) & (beyond_edge_mm > BLURRED_EDGE_MM)
    is_wall = is_rib | is_fat
    is_wall[..., -1] = True
    return RADII_MM[is_wall.argmax(2)]
