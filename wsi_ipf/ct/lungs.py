"""Lung segmentation, which leaves out the trachea and takes in lesions at the pleura."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.segmentation import watershed

from wsi_ipf.core.arrays import Hounsfield, Ints, LabelVolume, Mask
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.ct.chest import require_chest
from wsi_ipf.ct.morphology import (
    GAS_HU,
    LEFT_LUNG,
    RIGHT_LUNG,
    binary_opening,
    convex_hull,
    dilate,
    distance_transform,
    label_components,
)
from wsi_ipf.ct.orientation import SAMPLE_MM, require_axial, require_upright
from wsi_ipf.ct.pleura import find_pleural_opacities
from wsi_ipf.ct.scans.reader import errors_with_path, read_label_map, read_scan
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import ScanRow

AIRWAY = 3  # beside RIGHT and LEFT
AERATED_HU, FIBROTIC_HU, AIRWAY_HU = -400, -190, -900  # fat, the least dense part of the chest wall, is near -100
COARSE_MM = 1.4
OFF_CENTRE_MM = 40  # further from the midline, air belongs to that side's lung
TRACHEA_MM2, TRACHEA_RADIUS_MM = 1000, 15
CLOSING_MM, POCKET_MOUTH_MM, FIBROSIS_MM = 8, 45, 25
GAS_SURFACE_MM = 3  # where blur makes gas as dense as lung
LEAST_SPONGY_SHARE = 0.1  # of a lung, however bad its emphysema
LEAST_LUNG_SHARE = 0.05  # of the other lung


def find_lungs(scan: Scan, mask: Path | None = None) -> LabelVolume:
    """1 in the right lung and 2 in the left. A user's mask is kept as it is, and only split into sides."""
    require_axial(scan)
    if mask:
        lungs = _sides(read_label_map(mask, scan)[0] > 0, scan, mask)
        _require_upright_without_mask(scan)
        return lungs
    lungs, midline = _segment(scan)
    require_chest(scan, lungs)
    # A scanner can be told the wrong way round, but only a conversion mirrors a scan.
    require_upright(scan, lungs, trust_sides=bool(scan.acquisition.series))
    _add_opacities(scan, lungs, midline)
    return lungs


def _require_upright_without_mask(scan: Scan) -> None:
    """Check the header of a scan that has a user's mask, by a coarse mask of our own: theirs may be of one lobe."""
    steps = np.maximum(1, SAMPLE_MM // scan.spacing).astype(int)
    coarse = replace(scan, hu=scan.hu[:: steps[0], :: steps[1], :: steps[2]].copy(), spacing=scan.spacing * steps)
    lungs = _segment(coarse)[0]
    try:
        require_chest(coarse, lungs)
    except ScanError:  # the mask vouches for what we cannot judge, such as a lung outside the body
        return
    require_upright(coarse, lungs, trust_sides=True)


def _segment(scan: Scan) -> tuple[LabelVolume, float]:
    """Return the lungs without their wide opacities, and the midline's column."""
    pixel = float(scan.spacing[1:].mean())
    step = max(1, round(COARSE_MM / pixel))
    smooth = np.stack([cv2.GaussianBlur(plane, (0, 0), 0.7 / pixel) for plane in scan.hu])
    owners, midline = _owners(smooth[:, ::step, ::step], pixel * step, scan.is_gapped)
    lungs = np.zeros(scan.hu.shape, np.uint8)
    below, margin = np.zeros(scan.hu.shape[1:], bool), round(FIBROSIS_MM / pixel)
    for plane, coarse, out in zip(smooth, owners, lungs, strict=True):
        owner = coarse.repeat(step, 0).repeat(step, 1)[: len(plane), : plane.shape[1]]
        for side in (RIGHT_LUNG, LEFT_LUNG):
            left, top, width, height = cv2.boundingRect((owner == side).view(np.uint8))
            box = np.s_[max(0, top - margin) : top + height + margin, max(0, left - margin) : left + width + margin]
            if width:
                middle = midline * step - box[1].start
                lung = _aerated_and_scarred(plane[box], owner[box], side, pixel, step)
                unclaimed = ((owner[box] == side) | (owner[box] == 0)) & ~dilate(owner[box] == AIRWAY, step)
                out[box][lung | (_filled(lung, pixel, middle, below[box]) & unclaimed)] = side
        below |= out > 0
    return lungs, midline * step


def chest_wall_distance(lungs: LabelVolume, scan: Scan) -> NDArray[np.float32]:
    """Millimetres from the chest wall within each slice. The wall is the convex outline of both lungs together."""
    pixel = float(scan.spacing[1:].mean())
    return np.stack([distance_transform(convex_hull(plane > 0)) * pixel * (plane > 0) for plane in lungs])


def _add_opacities(scan: Scan, lungs: LabelVolume, midline: float) -> None:
    """Consolidation and masses that are too wide to count as a pocket."""
    pixel = float(scan.spacing[1:].mean())
    for side, voxels, is_intrapulmonary in find_pleural_opacities(scan, lungs):
        if not is_intrapulmonary:
            continue
        for number in np.flatnonzero(voxels.any((1, 2))):
            plane, below = lungs[number], (lungs[:number] == side).any(0)
            plane[_filled((plane == side) | voxels[number], pixel, midline, below) & (plane == 0)] = side


def _sides(mask: Mask, scan: Scan, path: Path) -> LabelVolume:
    if not mask.any() or np.median(scan.hu[mask]) > FIBROTIC_HU:
        raise ScanError(
            Problem(path, "does not mark the lungs: it is empty, or covers mostly soft tissue.", "Check `mask`.")
        )
    planes = scan.hu[np.flatnonzero(mask.any((1, 2)))[::8]]
    columns, bodies = np.arange(mask.shape[2]), np.stack([_body(plane, scan.spacing[2]) for plane in planes])
    offset = (columns - np.average(columns, weights=bodies.sum((0, 1)) + 1e-9)) * scan.spacing[2]
    seeds = np.broadcast_to(np.where(offset < 0, RIGHT_LUNG, LEFT_LUNG).astype(np.uint8), mask.shape)
    central = np.abs(offset) < OFF_CENTRE_MM + 2 * scan.spacing[2]
    lungs, inner = seeds * mask, (..., central)
    flooded = watershed(scan.hu[inner], (lungs * (np.abs(offset) >= OFF_CENTRE_MM))[inner], mask=mask[inner])
    lungs[inner] = np.where(flooded, flooded, lungs[inner])
    return lungs


def _owners(hu: Hounsfield, pixel: float, gapped: bool) -> tuple[LabelVolume, float]:
    """The air inside the body, shared out between the lungs and the large airways; and the midline's column."""
    bodies = np.stack([_body(plane, pixel) for plane in hu])
    air = np.stack([_enclosed(plane < AERATED_HU, body) for plane, body in zip(hu, bodies, strict=True)])
    if not air.any():
        return air.astype(np.uint8), 0
    columns = np.arange(hu.shape[2])
    midline = float(np.average(columns, weights=bodies.sum((0, 1))))
    offset = (columns - midline) * pixel
    sides = np.where(offset < 0, RIGHT_LUNG, LEFT_LUNG).astype(np.uint8)
    bronchi = (hu < AIRWAY_HU) & (np.abs(offset) < 2 * OFF_CENTRE_MM)
    seeds = (air & ~bronchi & (np.abs(offset) > OFF_CENTRE_MM)) * sides
    for number, plane in enumerate(hu):
        wide = binary_opening(air[number], TRACHEA_RADIUS_MM / pixel)
        seeds[number][wide] = (wide * sides * (np.abs(offset) > OFF_CENTRE_MM / 2))[wide]
        seeds[number][_trachea(plane, air[number], bodies[number], offset, pixel)] = AIRWAY
    neighbours = ndimage.generate_binary_structure(3, 1)
    neighbours[[0, 2]] &= not gapped
    owners = watershed(hu, seeds, neighbours, mask=air).astype(np.uint8)
    owners += (air & (owners == 0)) * sides

    inner = np.stack([distance_transform(plane) > max(1, GAS_SURFACE_MM / pixel) for plane in air])
    if gapped:  # the stomach may lie right under the lung of the slice above
        for owner, own_inner, plane in zip(owners, inner, hu, strict=True):
            count, numbers = label_components(np.isin(owner, (RIGHT_LUNG, LEFT_LUNG)))
            owner[(_spongy_voxels(numbers, count, own_inner, plane > GAS_HU) < 0)[numbers] & (numbers > 0)] = 0
    parts = {side: _lung_among(owners == side, inner, hu > GAS_HU) for side in (RIGHT_LUNG, LEFT_LUNG)}
    largest = max(part.sum() for part in parts.values())
    for side, part in parts.items():
        owners[(owners == side) & ~(part & (part.sum() >= LEAST_LUNG_SHARE * largest))] = 0
    return owners, midline


def _lung_among(air: Mask, inner: Mask, denser_than_gas: Mask) -> Mask:
    """The part that holds the most spongy tissue. The stomach, the bowel and the air round a patient hold none."""
    numbers, count = ndimage.label(air)
    return air & (numbers == _spongy_voxels(numbers, count + 1, inner & air, denser_than_gas).argmax())


def _spongy_voxels(numbers: NDArray[np.int32], count: int, inner: Mask, denser_than_gas: Mask) -> Ints:
    """By the number of a part; -1 for one that is gas."""
    sizes, spongy = (np.bincount(numbers[own], minlength=count) for own in (inner, inner & denser_than_gas))
    return np.where(spongy < LEAST_SPONGY_SHARE * sizes, -1, spongy)


def _body(plane: Hounsfield, pixel: float) -> Mask:
    """Its convex outline, which also closes a chest that the field of view cuts through."""
    _, parts, sizes, _ = cv2.connectedComponentsWithStats(binary_opening(plane > AERATED_HU, 4 / pixel).view(np.uint8))
    areas = np.append(0, sizes[1:, cv2.CC_STAT_AREA])
    return convex_hull((areas > areas.max() / 10)[parts])


def _enclosed(air: Mask, body: Mask) -> Mask:
    """Hollows of the skin lie inside the outline too, but much of their edge is on it."""
    count, parts = label_components(air & body)
    edge = np.bincount(parts[distance_transform(parts > 0) == 1], minlength=count)
    exposed = np.bincount(parts[distance_transform(body) == 1], minlength=count)
    return (exposed < 0.25 * edge)[parts] & (parts > 0)


def _trachea(plane: Hounsfield, air: Mask, body: Mask, offset: NDArray[np.float64], pixel: float) -> Mask:
    """Small, separate pockets of pure air in the middle of the chest: the large airways, and the oesophagus."""
    count, parts, sizes, centres = cv2.connectedComponentsWithStats(air.view(np.uint8), connectivity=4)
    rows = np.flatnonzero(body.any(1))
    if count == 1:
        return air
    pure = np.bincount(parts[plane < AIRWAY_HU], minlength=count) > 0.1 * sizes[:, cv2.CC_STAT_AREA]
    central = np.abs(offset[centres[1:, 0].astype(int)]) < OFF_CENTRE_MM
    central &= np.abs(centres[1:, 1] - rows.mean()) < len(rows) / 5
    return (np.append(False, central) & pure & (sizes[:, cv2.CC_STAT_AREA] * pixel**2 < TRACHEA_MM2))[parts] & air


def _aerated_and_scarred(plane: Hounsfield, owner: LabelVolume, side: int, pixel: float, step: int) -> Mask:
    """One lung in one slice."""
    free, air = (owner == side) | (owner == 0), plane < AERATED_HU
    aerated = dilate(owner == side, step) & air & free
    # The opening drops the blurred edge of healthy lung, which is as dense as fibrosis but thin.
    dense = binary_opening(~air & (plane < FIBROTIC_HU), max(1, 1.1 / pixel))
    scarred = ((dilate(dense, 1) & (plane < FIBROTIC_HU)) | air) & free & dilate(aerated, FIBROSIS_MM / pixel)
    allowed = ~dilate(owner == AIRWAY, step)
    count, parts = label_components(aerated | (scarred & allowed))
    return (np.bincount(parts[aerated], minlength=count) > 0)[parts]


def _filled(lung: Mask, pixel: float, midline: float, below: Mask) -> Mask:
    """With its vessels, and the lesions at its edge. `below` is where lower slices hold lung."""
    margin = round(CLOSING_MM / pixel) + 2
    closed = ~binary_opening(~np.pad(lung, margin), CLOSING_MM / pixel, pad=False)[margin:-margin, margin:-margin]
    closed |= _pockets(lung, pixel, midline) | _pockets(closed, pixel, midline)
    # A wide hole with no lung under it is the dome of the diaphragm.
    count, holes = label_components(np.pad(~closed, 1, constant_values=True))
    outside, holes = holes[0, 0], holes[1:-1, 1:-1]
    floored = np.bincount(holes[below], minlength=count) > 0.9 * np.bincount(holes.ravel(), minlength=count)
    return closed | (floored[holes] & (holes != outside))


def _pockets(lung: Mask, pixel: float, midline: float) -> Mask:
    """Deep, narrow bays in a lung's outline. Ribs curve the other way, so off the mediastinum these are lesions."""
    found = np.zeros(lung.shape, np.uint8)
    for outline in cv2.findContours(lung.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]:
        points = outline[:, 0]
        corners = np.sort(cv2.convexHull(outline, returnPoints=False).ravel())
        for start, end in zip(corners, [*corners[1:], corners[0] + len(points)], strict=True):
            bay = points[np.arange(start, end + 1) % len(points)]
            mouth = float(np.linalg.norm(bay[-1] - bay[0]))
            costal = abs(bay[0, 0] / 2 + bay[-1, 0] / 2 - midline) * pixel > OFF_CENTRE_MM
            if costal and 4 < mouth * pixel < POCKET_MOUTH_MM and cv2.contourArea(bay) > 0.1 * mouth**2:
                cv2.fillPoly(found, [bay], (1,))
    return found > 0


def read_scan_and_lungs(row: ScanRow) -> tuple[Scan, LabelVolume]:
    scan = read_scan(row.files["path"])
    with errors_with_path(row.files["path"]):
        return scan, find_lungs(scan, row.files.get("mask"))
