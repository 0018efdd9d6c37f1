"""Setting real nodules, cropped from other patients' scans, into a scan."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from wsi_ipf.core.digests import digest
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.nodules.reference import read_lidc_nodules
from wsi_ipf.ct.scans.reader import read_scan
from wsi_ipf.ct.scans.scan import Scan

# How a nodule meets its host. `outline` replaces what lies within the readers' outline; `added` keeps what is denser,
# so that vessels run through; `context` brings 4 mm of the nodule's own lung along, so that no seam lies on its edge.
SEAMS = ("outline", "added", "context")
CONTEXT_MM = 4
CLEARANCE_MM = 9  # between planted nodules
PLEURAL_SHARE = 0.2
PLACEMENT_TRIES = 300


class Crop(NamedTuple):
    """A nodule with the lung around it, cropped from its scan."""

    case: str
    hu: np.ndarray
    mask: np.ndarray  # the readers' outline
    spacing: np.ndarray  # in mm, along z, y and x
    diameter_mm: float
    texture: int  # LIDC-IDRI's rating, from 1 (ground glass) to 5 (solid); 0 for a sham

    @property
    def kind(self) -> str:
        """The texture's name: "solid", "ground glass" or "sham"."""
        return {0: "sham", 1: "ground glass", 2: "ground glass"}.get(self.texture, "solid")


def read_crops(table: Path, tuning: bool) -> list[Crop]:
    """Read the crops of half of the patients: those for tuning, or else those for reporting."""
    crops = []
    for row in pd.read_csv(table).itertuples():
        if int(digest(row.case), 16) % 2 == tuning:
            image = sitk.ReadImage(table.parent / row.path)
            hu = sitk.GetArrayFromImage(image).clip(-1024).astype(np.float32)
            mask = sitk.GetArrayFromImage(sitk.ReadImage(table.parent / row.mask)) > 0
            crops.append(Crop(row.case, hu, mask, np.array(image.GetSpacing()[::-1]), row.diameter_mm, row.texture))
    return crops


def read_host(path: Path) -> tuple[Scan, np.ndarray, np.ndarray]:
    """Return a scan, its lungs, and its annotated nodules.

    The nodules are N x 4 (x, y, z and diameter, in mm), from LIDC-IDRI's XML file if that lies beside the scan.
    """
    scan = read_scan(path)
    xml = path.with_name(f"{path.name.removesuffix('-slab')}.xml")
    annotated = [nodule[:4] for nodule in read_lidc_nodules(xml, scan, 1)] if xml.exists() else []
    return scan, find_lungs(scan), np.reshape(annotated, (-1, 4))


def make_shams(crops: list[Crop]) -> list[Crop]:
    """Return each crop with its outline moved onto clear lung, if it has any: a seam without a nodule."""
    shams = []
    for crop in crops:
        size = np.ptp(np.argwhere(crop.mask), axis=0) + 3
        for steps in ((0, 1, 1), (0, -1, 1), (0, 1, -1), (0, -1, -1), (0, 0, 1), (0, 1, 0), (0, 0, -1), (0, -1, 0)):
            moved = ndimage.shift(crop.mask, size * steps, order=0)
            if moved.sum() == crop.mask.sum() and crop.hu[moved].max() < -650:
                shams.append(crop._replace(mask=moved, texture=0))
                break
    return shams


def plant_nodules(
    scan: Scan, lungs: np.ndarray, crops: list[Crop], seams: list[str], rng: np.random.Generator
) -> tuple[Scan, np.ndarray]:
    """Set crops into a copy of a scan, anywhere in its lungs, each with its own kind of seam.

    Returns:
        The new scan, and each crop's LPS position in mm, which is NaN if there was no room.
    """
    step = np.maximum(1, np.round(2 / scan.spacing)).astype(int)
    coarse_lungs = np.pad(lungs[:: step[0], :: step[1], :: step[2]], 1) > 0
    depth = ndimage.distance_transform_edt(coarse_lungs, scan.spacing * step)[1:-1, 1:-1, 1:-1]
    voxels = np.argwhere(depth) * step
    depths = depth[depth > 0]

    hu = scan.hu.copy()
    positions = np.full((len(crops), 3), np.nan)
    radii = np.array([crop.diameter_mm / 2 for crop in crops])
    for index in np.argsort(-radii):
        radius = radii[index]
        on_pleura = rng.random() < PLEURAL_SHARE
        min_depth, max_depth = (0.6 * radius, radius + 2) if on_pleura else (radius, 99)
        allowed = np.flatnonzero((depths >= min_depth + 1) & (depths <= max_depth + 1))
        if not len(allowed):
            continue
        centres = voxels[rng.choice(allowed, PLACEMENT_TRIES)] + rng.uniform(-0.5, 0.5, (PLACEMENT_TRIES, 3))
        for centre in centres:
            gaps = np.linalg.norm(positions - scan.index_to_lps(centre), axis=1) - radii - radius
            if not (gaps < CLEARANCE_MM).any():
                _blend_crop(hu, lungs, scan.spacing, centre, crops[index], seams[index], rng)
                positions[index] = scan.index_to_lps(centre)
                break
    return replace(scan, hu=hu), positions


def _blend_crop(
    hu: np.ndarray,
    lungs: np.ndarray,
    spacing: np.ndarray,
    centre: np.ndarray,
    crop: Crop,
    seam: str,
    rng: np.random.Generator,
) -> None:
    """Blend a crop into `hu` at a voxel index, in place, flipped and rotated at random about the body's axis.

    Each of the host's slices takes the crop's mean over its thickness.
    """
    reach = (0.8 * crop.diameter_mm + CONTEXT_MM + 2) / spacing
    starts = np.maximum(centre - reach, 0).astype(int)
    stops = np.minimum(centre + reach + 1, hu.shape).astype(int)
    box = tuple(map(slice, starts, stops))
    offsets = (np.moveaxis(np.mgrid[box], 0, -1) - centre) * spacing
    rotation = Rotation.from_euler("x", rng.uniform(0, 2 * np.pi)).as_matrix() * rng.choice([-1, 1], 3)
    crop_centre = np.array(ndimage.center_of_mass(crop.mask))
    z_offsets = np.linspace(-0.5, 0.5, 3) * max(0, spacing[0] - crop.spacing[0])
    grids = [np.moveaxis(np.add(offsets, (z, 0, 0)) @ rotation / crop.spacing + crop_centre, -1, 0) for z in z_offsets]

    def resample(volume: np.ndarray, mode: str) -> np.ndarray:
        return np.mean([ndimage.map_coordinates(volume, grid, order=1, mode=mode) for grid in grids], 0)

    mask = crop.mask
    if seam == "context":
        distance = ndimage.distance_transform_edt(~crop.mask, crop.spacing)
        # Leave out the crop's own chest wall and vessels, whose stumps would be new nodules.
        is_context = (crop.hu < -500) | (distance < 1.5)
        mask = np.where(crop.mask, 1, (1.5 - distance / CONTEXT_MM).clip(0, 1) * is_context)
    alpha = resample(mask.astype(np.float32), "grid-constant")
    values = resample(crop.hu, "nearest")
    host = hu[box]
    if seam == "context" or crop.kind == "sham":
        crop_lung_hu = np.quantile(crop.hu, 0.25)
        host_lung_hu = np.quantile(host[lungs[box] > 0], 0.25)
        values += (host_lung_hu - crop_lung_hu) * (values / crop_lung_hu).clip(0, 1)
    if seam == "outline":
        alpha = alpha >= 0.5
    else:
        values = np.where(host > -700, np.maximum(values, host), values)
    hu[box] = host + alpha * (lungs[box] > 0) * (values - host)
