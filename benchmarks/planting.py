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
CONTEXT_MM, CLEAR_MM = 4, 9
ON_THE_PLEURA = 0.2


class Crop(NamedTuple):
    case: str
    hu: np.ndarray
    mask: np.ndarray
    spacing: np.ndarray
    diameter_mm: float
    texture: int

    @property
    def kind(self) -> str:
        return {0: "sham", 1: "ground glass", 2: "ground glass"}.get(self.texture, "solid")


def read_crops(table: Path, tuning: bool) -> list[Crop]:
    """Half of the patients are for tuning, and the others for reporting."""
    crops = []
    for row in pd.read_csv(table).itertuples():
        if int(digest(row.case), 16) % 2 == tuning:
            image, mask = (sitk.ReadImage(table.parent / path) for path in (row.path, row.mask))
            hu, inside = sitk.GetArrayFromImage(image).clip(-1024).astype(np.float32), sitk.GetArrayFromImage(mask) > 0
            crops.append(Crop(row.case, hu, inside, np.array(image.GetSpacing()[::-1]), row.diameter_mm, row.texture))
    return crops


def sham(crop: Crop) -> Crop | None:
    """The same outline round clear lung of the same crop: a seam without a nodule."""
    size = np.ptp(np.argwhere(crop.mask), axis=0) + 3
    for steps in ((0, 1, 1), (0, -1, 1), (0, 1, -1), (0, -1, -1), (0, 0, 1), (0, 1, 0), (0, 0, -1), (0, -1, 0)):
        moved = ndimage.shift(crop.mask, size * steps, order=0)
        if moved.sum() == crop.mask.sum() and crop.hu[moved].max() < -650:
            return crop._replace(mask=moved, texture=0)
    return None


def planted(
    scan: Scan, lungs: np.ndarray, crops: list[Crop], seams: list[str], random: np.random.Generator
) -> tuple[Scan, np.ndarray]:
    """With each crop's position, which is not a number if there was no room. Any place in the lungs may be taken."""
    step = np.maximum(1, np.round(2 / scan.spacing)).astype(int)
    depth = ndimage.distance_transform_edt(
        np.pad(lungs[:: step[0], :: step[1], :: step[2]], 1) > 0, scan.spacing * step
    )[1:-1, 1:-1, 1:-1]
    places, depths = np.argwhere(depth) * step, depth[depth > 0]
    hu, positions = scan.hu.copy(), np.full((len(crops), 3), np.nan)
    radii = np.array([crop.diameter_mm / 2 for crop in crops])
    for number in np.argsort(-radii):
        low, high = (0.6 * radii[number], radii[number] + 2) if random.random() < ON_THE_PLEURA else (radii[number], 99)
        allowed = np.flatnonzero((depths >= low + 1) & (depths <= high + 1))
        for index in places[random.choice(allowed, 300)] + random.uniform(-0.5, 0.5, (300, 3)) if len(allowed) else ():
            gaps = np.linalg.norm(positions - scan.index_to_lps(index), axis=1) - radii - radii[number]
            if not (gaps < CLEAR_MM).any():
                _set(hu, lungs, scan.spacing, index, (crops[number], seams[number]), random)
                positions[number] = scan.index_to_lps(index)
                break
    return replace(scan, hu=hu), positions


def _set(
    hu: np.ndarray,
    lungs: np.ndarray,
    spacing: np.ndarray,
    index: np.ndarray,
    graft: tuple[Crop, str],
    random: np.random.Generator,
) -> None:
    """Turned about the body's axis. Each of the host's slices takes the mean over its thickness."""
    crop, seam = graft
    reach = (0.8 * crop.diameter_mm + CONTEXT_MM + 2) / spacing
    box = tuple(
        map(slice, np.maximum(index - reach, 0).astype(int), np.minimum(index + reach + 1, hu.shape).astype(int))
    )
    offsets = (np.moveaxis(np.mgrid[box], 0, -1) - index) * spacing
    turn = Rotation.from_euler("x", random.uniform(0, 2 * np.pi)).as_matrix() * random.choice([-1, 1], 3)
    centre = np.array(ndimage.center_of_mass(crop.mask))
    within = np.linspace(-0.5, 0.5, 3) * max(0, spacing[0] - crop.spacing[0])
    points = [np.moveaxis(np.add(offsets, (z, 0, 0)) @ turn / crop.spacing + centre, -1, 0) for z in within]

    def resampled(values: np.ndarray, mode: str) -> np.ndarray:
        return np.mean([ndimage.map_coordinates(values, own, order=1, mode=mode) for own in points], 0)

    values, share, host = (
        resampled(crop.hu, "nearest"),
        resampled(crop.mask.astype(np.float32), "grid-constant"),
        hu[box],
    )
    own_lung, host_lung = np.quantile(crop.hu, 0.25), np.quantile(host[lungs[box] > 0], 0.25)
    if seam == "context":
        away = ndimage.distance_transform_edt(~crop.mask, crop.spacing)
        # Not the crop's own chest wall or vessels, whose stumps would be new nodules.
        kept = np.where(crop.mask, 1, (1.5 - away / CONTEXT_MM).clip(0, 1) * ((crop.hu < -500) | (away < 1.5)))
        share = resampled(kept.astype(np.float32), "grid-constant")
    if seam == "context" or not crop.texture:
        values += (host_lung - own_lung) * (values / own_lung).clip(0, 1)
    if seam == "outline":
        share = share >= 0.5
    else:
        values = np.where(host > -700, np.maximum(values, host), values)
    hu[box] = host + share * (lungs[box] > 0) * (values - host)


def host(path: Path) -> tuple[Scan, np.ndarray, np.ndarray]:
    """A scan, its lungs, and x, y, z and diameter of what LIDC-IDRI's readers marked, if its XML lies beside it."""
    scan, reading = read_scan(path), path.with_name(f"{path.name.removesuffix('-slab')}.xml")
    marks = [nodule[:4] for nodule in read_lidc_nodules(reading, scan, 1)] if reading.exists() else []
    return scan, find_lungs(scan), np.reshape(marks, (-1, 4))
