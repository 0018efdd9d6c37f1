"""Lung segmentation, which leaves out the trachea and takes in lesions at the pleura.

On a coarse grid, a watershed divides the air inside the body among the two lungs and the large airways. Each slice of
each lung is then refined at full resolution: it grows into fibrosis, and is closed over vessels and juxtapleural
lesions. Wide opacities on the pleura are added last.
"""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.segmentation import watershed

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints, LabelVolume, Mask
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.ct.chest import require_chest
from wsi_ipf.ct.morphology import (
    GAS_HU,
    LEFT_LUNG,
    RIGHT_LUNG,
    TISSUE_HU,
    binary_opening,
    convex_hull,
    dilate,
    distance_transform,
    label_components,
    occupied_slices,
)
from wsi_ipf.ct.orientation import SAMPLE_MM, require_axial, require_upright
from wsi_ipf.ct.pleura import find_pleural_opacities
from wsi_ipf.ct.scans.reader import errors_with_path, read_label_map, read_scan
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import ScanRow

AIRWAY = 3  # the label that the coarse grid has besides RIGHT_LUNG and LEFT_LUNG

AIRWAY_HU = -900
FIBROSIS_HU = -190  # fibrosis counts up to here; fat, the least dense part of the chest wall, is near -100

SMOOTHING_SIGMA_MM = 0.7
WATERSHED_PIXEL_MM = 1.4
OFF_CENTRE_MM = 40  # further from the midline, air belongs to that side's lung
MAX_TRACHEA_MM2 = 1000
MAX_TRACHEA_RADIUS_MM = 15
GAS_SURFACE_MM = 3  # the depth to which blur makes gas as dense as lung
MIN_PARENCHYMA_SHARE = 0.1  # of a lung, however bad its emphysema
MIN_LUNG_SHARE = 0.05  # of the other lung

MAX_FIBROSIS_DEPTH_MM = 25  # from aerated lung
CLOSING_RADIUS_MM = 8
MAX_CONCAVITY_WIDTH_MM = 45


def read_scan_and_lungs(row: ScanRow) -> tuple[Scan, LabelVolume]:
    """Read a row's scan and find its lungs, with the row's `mask` if it has one. A ScanError names the scan."""
    scan = read_scan(row.files["path"])
    with errors_with_path(row.files["path"]):
        return scan, find_lungs(scan, row.files.get("mask"))


def find_lungs(scan: Scan, mask: Path | None = None) -> LabelVolume:
    """Return a label map with 1 in the right lung and 2 in the left.

    Args:
        scan: A chest CT.
        mask: The user's own lung mask, which is kept as it is and only split into sides.

    Raises:
        ScanError: If the scan's header contradicts its anatomy, if there is no mask and the scan is no chest, or if
            the mask does not fit the scan.
    """
    require_axial(scan)
    if mask:
        lungs = _read_user_mask(mask, scan)
        _require_upright_by_coarse_lungs(scan)
        return lungs
    lungs, midline = _segment(scan)
    require_chest(scan, lungs)
    # A scanner can be told the wrong patient position, but only a conversion mirrors a scan.
    require_upright(scan, lungs, trust_sides=bool(scan.acquisition.series))
    _add_pleural_opacities(scan, lungs, midline)
    return lungs


def chest_wall_distance(lungs: LabelVolume, scan: Scan) -> NDArray[np.float32]:
    """Return each lung voxel's in-plane distance in mm from the chest wall, which is the convex hull of both lungs."""
    pixel_mm = scan.mean_pixel_mm
    return np.stack([distance_transform(convex_hull(plane > 0)) * pixel_mm * (plane > 0) for plane in lungs])


def _read_user_mask(path: Path, scan: Scan) -> LabelVolume:
    """Read a lung mask, and split it into sides: by position, and near the midline by a watershed."""
    labels, _ = read_label_map(path, scan)
    mask = labels > 0
    if not mask.any() or np.median(scan.hu[mask]) > FIBROSIS_HU:
        cause = "does not mark the lungs: it is empty, or covers mostly soft tissue."
        raise ScanError(Problem(path, cause, "Check `mask`."))
    pixel_mm = scan.spacing[2]
    bodies = np.stack([_body_hull(plane, pixel_mm) for plane in scan.hu[occupied_slices(mask)[::8]]])
    columns = np.arange(mask.shape[2])
    midline = np.average(columns, weights=bodies.sum((0, 1)) + 1e-9)
    offset_mm = (columns - midline) * pixel_mm

    lungs = _side_of_columns(offset_mm) * mask
    seeds = lungs * (np.abs(offset_mm) >= OFF_CENTRE_MM)
    central = np.s_[..., np.abs(offset_mm) < OFF_CENTRE_MM + 2 * pixel_mm]
    flooded = watershed(scan.hu[central], seeds[central], mask=mask[central])
    lungs[central] = np.where(flooded, flooded, lungs[central])
    return lungs


def _require_upright_by_coarse_lungs(scan: Scan) -> None:
    """Check the header of a scan that has a user's mask, by a coarse mask of our own: theirs may be of one lobe."""
    steps = np.maximum(1, SAMPLE_MM // scan.spacing).astype(int)
    coarse = replace(scan, hu=scan.hu[:: steps[0], :: steps[1], :: steps[2]].copy(), spacing=scan.spacing * steps)
    lungs, _ = _segment(coarse)
    try:
        require_chest(coarse, lungs)
    except ScanError:  # the mask vouches for what we cannot judge, such as a lung outside the body
        return
    require_upright(coarse, lungs, trust_sides=True)


def _segment(scan: Scan) -> tuple[LabelVolume, float]:
    """Return the lungs without their wide opacities, and the column of the body's midline."""
    pixel_mm = scan.mean_pixel_mm
    step = max(1, round(WATERSHED_PIXEL_MM / pixel_mm))
    smoothed = np.stack([cv2.GaussianBlur(plane, (0, 0), SMOOTHING_SIGMA_MM / pixel_mm) for plane in scan.hu])
    coarse_labels, coarse_midline = _label_air(smoothed[:, ::step, ::step], pixel_mm * step, is_gapped=scan.is_gapped)
    midline = coarse_midline * step

    height, width = scan.hu.shape[1:]
    margin = round(MAX_FIBROSIS_DEPTH_MM / pixel_mm)
    lungs = np.zeros(scan.hu.shape, np.uint8)
    lung_below = np.zeros((height, width), bool)
    for plane, coarse_plane, lung_plane in zip(smoothed, coarse_labels, lungs, strict=True):
        air_labels = coarse_plane.repeat(step, 0).repeat(step, 1)[:height, :width]
        for side in (RIGHT_LUNG, LEFT_LUNG):
            box = _box_with_margin(air_labels == side, margin)
            if box is None:
                continue
            near_airway = dilate(air_labels[box] == AIRWAY, step)
            lung = _grow_into_fibrosis(plane[box], air_labels[box], near_airway, side, pixel_mm, step)
            filled = _fill_lung(lung, pixel_mm, midline - box[1].start, lung_below[box])
            unclaimed = ((air_labels[box] == side) | (air_labels[box] == 0)) & ~near_airway
            lung_plane[box][lung | (filled & unclaimed)] = side
        lung_below |= lung_plane > 0
    return lungs, midline


def _box_with_margin(mask: Mask, margin: int) -> tuple[slice, slice] | None:
    """Return a slice's bounding box, widened by `margin` pixels, or None if the mask is empty."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return None
    return np.s_[max(0, top - margin) : top + height + margin, max(0, left - margin) : left + width + margin]


def _label_air(hu: Hounsfield, pixel_mm: float, is_gapped: bool) -> tuple[LabelVolume, float]:
    """Label the air inside the body as right lung, left lung or airway, and return the midline's column too."""
    bodies = np.stack([_body_hull(plane, pixel_mm) for plane in hu])
    air = np.stack([_enclosed_air(plane < TISSUE_HU, body) for plane, body in zip(hu, bodies, strict=True)])
    if not air.any():
        return air.astype(np.uint8), 0
    columns = np.arange(hu.shape[2])
    midline = float(np.average(columns, weights=bodies.sum((0, 1))))
    offset_mm = (columns - midline) * pixel_mm

    connectivity = ndimage.generate_binary_structure(3, 1)
    if is_gapped:
        connectivity[[0, 2]] = False
    seeds = _watershed_seeds(hu, air, bodies, offset_mm, pixel_mm)
    labels = watershed(hu, seeds, connectivity, mask=air).astype(np.uint8)
    unreached = air & (labels == 0)
    labels += unreached * _side_of_columns(offset_mm)
    _keep_only_lungs(labels, hu, air, pixel_mm, is_gapped)
    return labels, midline


def _side_of_columns(offset_mm: Floats) -> LabelVolume:
    """Return the label of the lung on each column's side, given the columns' offsets from the midline."""
    return np.where(offset_mm < 0, RIGHT_LUNG, LEFT_LUNG).astype(np.uint8)


def _body_hull(plane: Hounsfield, pixel_mm: float) -> Mask:
    """Return the convex hull of the body, which also closes a chest that the field of view cuts through."""
    tissue = binary_opening(plane > TISSUE_HU, 4 / pixel_mm)
    _, components, stats, _ = cv2.connectedComponentsWithStats(tissue.view(np.uint8))
    areas = np.append(0, stats[1:, cv2.CC_STAT_AREA])
    is_large = areas > areas.max() / 10
    return convex_hull(is_large[components])


def _enclosed_air(air: Mask, body: Mask) -> Mask:
    """Return the air that the body encloses. Hollows of the skin lie in its hull too, but with much edge on it."""
    count, components = label_components(air & body)
    perimeters = np.bincount(components[distance_transform(components > 0) == 1], minlength=count)
    lengths_on_hull = np.bincount(components[distance_transform(body) == 1], minlength=count)
    is_enclosed = lengths_on_hull < 0.25 * perimeters
    return is_enclosed[components] & (components > 0)


def _watershed_seeds(hu: Hounsfield, air: Mask, bodies: Mask, offset_mm: Floats, pixel_mm: float) -> LabelVolume:
    """Label the air that surely is a lung, being far from the midline or too wide for an airway, or is an airway."""
    sides = _side_of_columns(offset_mm)
    distance_mm = np.abs(offset_mm)
    may_be_bronchus = (hu < AIRWAY_HU) & (distance_mm < 2 * OFF_CENTRE_MM)
    seeds = (air & ~may_be_bronchus & (distance_mm > OFF_CENTRE_MM)) * sides
    for index, plane in enumerate(hu):
        wide_air = binary_opening(air[index], MAX_TRACHEA_RADIUS_MM / pixel_mm)
        wide_seeds = wide_air * sides * (distance_mm > OFF_CENTRE_MM / 2)
        seeds[index][wide_air] = wide_seeds[wide_air]
        airways = _find_central_airways(plane, air[index], bodies[index], offset_mm, pixel_mm)
        seeds[index][airways] = AIRWAY
    return seeds


def _find_central_airways(plane: Hounsfield, air: Mask, body: Mask, offset_mm: Floats, pixel_mm: float) -> Mask:
    """Return small, separate pockets of pure air in the middle of a slice: the large airways, and the oesophagus."""
    count, components, stats, centroids = cv2.connectedComponentsWithStats(air.view(np.uint8), connectivity=4)
    if count == 1:
        return air
    areas = stats[:, cv2.CC_STAT_AREA]
    is_pure = np.bincount(components[plane < AIRWAY_HU], minlength=count) > 0.1 * areas
    is_small = areas * pixel_mm**2 < MAX_TRACHEA_MM2
    body_rows = np.flatnonzero(body.any(1))
    is_central = np.zeros(count, bool)  # component 0 is the background
    is_central[1:] = np.abs(offset_mm[centroids[1:, 0].astype(int)]) < OFF_CENTRE_MM
    is_central[1:] &= np.abs(centroids[1:, 1] - body_rows.mean()) < len(body_rows) / 5
    is_airway = is_central & is_pure & is_small
    return is_airway[components.astype(np.int32, copy=False)] & air


def _keep_only_lungs(labels: LabelVolume, hu: Hounsfield, air: Mask, pixel_mm: float, is_gapped: bool) -> None:
    """Clear, in place, the air of each side that is not its lung: the stomach, the bowel, the air round a patient."""
    interior = np.stack([distance_transform(plane) > max(1, GAS_SURFACE_MM / pixel_mm) for plane in air])
    denser_than_gas = hu > GAS_HU
    if is_gapped:  # the stomach may lie right under the lung of the slice above, so each slice is judged alone first
        for index, plane in enumerate(labels):
            count, components = label_components(np.isin(plane, (RIGHT_LUNG, LEFT_LUNG)))
            is_gas = _count_parenchyma(components, count, interior[index], denser_than_gas[index]) < 0
            plane[is_gas[components] & (components > 0)] = 0

    lungs = {side: _select_lung(labels == side, interior, denser_than_gas) for side in (RIGHT_LUNG, LEFT_LUNG)}
    largest = max(lung.sum() for lung in lungs.values())
    for side, lung in lungs.items():
        if lung.sum() >= MIN_LUNG_SHARE * largest:
            labels[(labels == side) & ~lung] = 0
        else:
            labels[labels == side] = 0


def _select_lung(air: Mask, interior: Mask, denser_than_gas: Mask) -> Mask:
    """Return the connected component of the air that holds the most parenchyma."""
    components, count = ndimage.label(air)
    parenchyma = _count_parenchyma(components, count + 1, interior & air, denser_than_gas)
    return air & (components == parenchyma.argmax())


def _count_parenchyma(components: NDArray[np.int32], count: int, interior: Mask, denser_than_gas: Mask) -> Ints:
    """Return each component's number of interior voxels that are denser than gas, or -1 if it is nearly all gas."""
    sizes = np.bincount(components[interior], minlength=count)
    parenchyma = np.bincount(components[interior & denser_than_gas], minlength=count)
    return np.where(parenchyma < MIN_PARENCHYMA_SHARE * sizes, -1, parenchyma)


def _grow_into_fibrosis(
    plane: Hounsfield, air_labels: LabelVolume, near_airway: Mask, side: int, pixel_mm: float, step: int
) -> Mask:
    """Return one lung in one slice: its aerated part, and the fibrosis and cysts that are connected to it.

    `air_labels` were upsampled by `step`, so their edges are uncertain by as many pixels.
    """
    unclaimed = (air_labels == side) | (air_labels == 0)
    air = plane < TISSUE_HU
    aerated = dilate(air_labels == side, step) & air & unclaimed
    # The opening drops the blurred edge of healthy lung, which is as dense as fibrosis but thin.
    fibrosis = binary_opening(~air & (plane < FIBROSIS_HU), max(1, 1.1 / pixel_mm))
    fibrosis = dilate(fibrosis, 1) & (plane < FIBROSIS_HU)
    within_reach = dilate(aerated, MAX_FIBROSIS_DEPTH_MM / pixel_mm) & unclaimed & ~near_airway
    count, components = label_components(aerated | ((fibrosis | air) & within_reach))
    touches_aerated = np.bincount(components[aerated], minlength=count) > 0
    return touches_aerated[components]


def _fill_lung(lung: Mask, pixel_mm: float, midline: float, lung_below: Mask) -> Mask:
    """Return one slice of a lung with its vessels and juxtapleural lesions. `lung_below` is lung in any lower slice."""
    radius = CLOSING_RADIUS_MM / pixel_mm
    margin = round(radius) + 2
    background = binary_opening(~np.pad(lung, margin), radius, pad=False)
    closed = ~background[margin:-margin, margin:-margin]
    closed |= _find_costal_concavities(lung, pixel_mm, midline) | _find_costal_concavities(closed, pixel_mm, midline)

    count, padded_holes = label_components(np.pad(~closed, 1, constant_values=True))
    outside = padded_holes[0, 0]
    holes = padded_holes[1:-1, 1:-1]
    # A wide hole with no lung under it is the dome of the diaphragm.
    areas = np.bincount(holes.ravel(), minlength=count)
    lies_over_lung = np.bincount(holes[lung_below], minlength=count) > 0.9 * areas
    return closed | (lies_over_lung[holes] & (holes != outside))


def _find_costal_concavities(lung: Mask, pixel_mm: float, midline: float) -> Mask:
    """Return the deep, narrow concavities of a lung off the mediastinum. Ribs curve the other way: they are lesions."""
    concavities = np.zeros(lung.shape, np.uint8)
    contours, _ = cv2.findContours(lung.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    for contour in contours:
        points = contour[:, 0]
        vertices = np.sort(cv2.convexHull(contour, returnPoints=False).ravel())
        next_vertices = [*vertices[1:], vertices[0] + len(points)]
        for start, end in zip(vertices, next_vertices, strict=True):
            arc = points[np.arange(start, end + 1) % len(points)]
            chord = float(np.linalg.norm(arc[-1] - arc[0]))
            is_costal = abs(arc[0, 0] / 2 + arc[-1, 0] / 2 - midline) * pixel_mm > OFF_CENTRE_MM
            is_narrow = 4 < chord * pixel_mm < MAX_CONCAVITY_WIDTH_MM
            if is_costal and is_narrow and cv2.contourArea(arc) > 0.1 * chord**2:
                cv2.fillPoly(concavities, [arc], (1,))
    return concavities > 0


def _add_pleural_opacities(scan: Scan, lungs: LabelVolume, midline: float) -> None:
    """Add to the lungs, in place, consolidation and masses that are too wide to count as a concavity."""
    for side, opacity, is_intrapulmonary in find_pleural_opacities(scan, lungs):
        if not is_intrapulmonary:
            continue
        for index in occupied_slices(opacity):
            plane = lungs[index]
            lung_below = (lungs[:index] == side).any(0)
            filled = _fill_lung((plane == side) | opacity[index], scan.mean_pixel_mm, midline, lung_below)
            plane[filled & (plane == 0)] = side
