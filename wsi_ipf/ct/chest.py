"""The checks that a segmentation is a pair of lungs, and that the scan and the mask hold the whole of them."""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints, LabelVolume, Mask
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.ct.morphology import (
    BONE_HU,
    COARSE_PIXEL_MM,
    FAT_HU,
    LEFT_LUNG,
    RIGHT_LUNG,
    TISSUE_HU,
    body_mask,
    convex_hull,
    dilate,
    distance_transform,
    occupied_slices,
    sample_coarse_slices,
)
from wsi_ipf.ct.orientation import has_heart_on_the_right
from wsi_ipf.ct.pleura import find_pleural_opacities
from wsi_ipf.ct.scans.scan import Scan, bounding_box

GIVE_A_CHEST = "Give a chest CT, or your own `mask`."

# The size and place of lungs. Their largest section is the slice with the most lung.
MIN_SECTION_CM2 = 10
MIN_SECTION_SHARE = 0.07  # of the body, in the largest section
MIN_SHARE_INSIDE_BODY = 0.6
WALL_MM = 6
MIN_WALL_TISSUE_SHARE = 0.75
MIN_WHOLE_LUNGS_ML = 80  # a newborn's lungs hold more
WIDE_END_SHARE = 0.7  # of the largest section, in the first or last slice
LUNG_BASES_SHARE = 0.25  # lungs that never take more of the body before the scan ends have not cleared the diaphragm

# What tells a chest from a head or a phantom.
MIN_CRANIUM_MM = 80  # across; the spinal canal and the hollow of a table are narrower
MAX_HEAD_MM = 200  # across; an adult's chest is wider
MAX_MIDLINE_LUNG_SHARE = 0.5  # of the body's depth in the midline; a lung that crosses it takes less
MIN_CHEST_ASPECT = 1.15  # width over depth
MIN_FILLED_SHARE = 0.2  # of the body, by two lungs like the smaller
MIN_SOLIDITY = 0.55  # the lungs' share of their convex hull; foam round a head fills less
VESSEL_CONTRAST_HU = 100  # above the lung round it
LUNG_SURFACE_MM = 6  # the depth to which the wall blurs into a lung
MIN_VESSEL_SHARE = 0.004  # of the lung under that surface
MIN_BONE_SHARE = 0.005  # of the lungs' volume

# The quality flags.
MAX_END_SHARE = 0.03  # of the largest section; a smaller one at the scan's end is the tip of a lung
MAX_CUT_SURFACE_CM2 = 15  # of lung at the edge of the field of view
MIN_OPACITY_COVERAGE = 0.9  # by the mask
MIN_VOLUME_RATIO = 0.5  # the smaller lung over the larger
APEX_MM = 70  # from the top of the lungs, which stays above the heart
MAX_UNMATCHED_RADIUS_MM = 17  # of soft tissue that stands where the other side has lung


def require_chest(scan: Scan, lungs: LabelVolume) -> None:
    """Raise ScanError if what was segmented is not the lungs of a chest, as in a head, an abdomen or a phantom."""
    areas = _section_areas_cm2(scan, lungs)
    largest = int(areas.argmax())
    if areas[largest] < MIN_SECTION_CM2 or _lung_share_of_body(scan, lungs, largest) < MIN_SECTION_SHARE:
        raise _no_chest_error("no lungs were found in it")
    if not _lies_inside_body(scan, lungs, largest):
        raise _no_chest_error("what is as dense as lung in it lies outside the body")

    first, last = _scanned_range(scan.hu)
    volume_ml = areas.sum() * scan.spacing[0] / 10
    if not areas[first] and not areas[last] and volume_ml < MIN_WHOLE_LUNGS_ML:
        raise _no_chest_error("its pockets of air are too small to be lungs")

    is_wide = areas > areas[largest] / 4
    is_in_few_slices = np.count_nonzero(is_wide) < (last + 1 - first) / 3
    never_clears_diaphragm = not areas[first] and _lung_share_of_body(scan, lungs, largest) < LUNG_BASES_SHARE
    if areas[last] > WIDE_END_SHARE * areas[largest] and (is_in_few_slices or never_clears_diaphragm):
        raise _no_chest_error("like a CT of the abdomen, it holds only the bases of the lungs")
    if areas[first] > WIDE_END_SHARE * areas[largest] and is_in_few_slices:
        raise _no_chest_error("like a CT of the neck, it holds only the apices of the lungs")

    wide_slices = [index for index in _sample_lung_slices(lungs) if is_wide[index]]
    _require_chest_anatomy(scan, lungs, np.union1d(wide_slices, largest).astype(int))


def compute_quality_flags(scan: Scan, lungs: LabelVolume) -> dict[str, str]:
    """Return `yes` or `no` for each of `QUALITY_FLAGS`, which go with every table of lung volumes."""
    is_truncated = _is_cut_at_an_end(scan, lungs) or _is_cut_by_field_of_view(scan, lungs)
    is_in_doubt = (
        _has_unequal_volumes(lungs)
        or _has_filled_apex(scan, lungs)
        or _leaves_out_an_opacity(scan, lungs)
        or has_heart_on_the_right(scan, lungs)
    )
    return {"truncated": "yes" if is_truncated else "no", "mask_in_doubt": "yes" if is_in_doubt else "no"}


def _no_chest_error(finding: str) -> ScanError:
    return ScanError(f"is no chest: {finding}. {GIVE_A_CHEST}")


def _lung_share_of_body(scan: Scan, lungs: LabelVolume, index: int) -> float:
    lung = lungs[index] > 0
    body = lung | (scan.hu[index] > TISSUE_HU)
    return float(lung.sum() / body.sum())


def _lies_inside_body(scan: Scan, lungs: LabelVolume, largest: int) -> bool:
    """Return whether most lung lies in the body's hull, and a chest wall surrounds its largest section."""
    is_inside = [body_mask(scan.hu[index] > TISSUE_HU)[lungs[index] > 0] for index in _sample_lung_slices(lungs)]
    if np.concatenate(is_inside).mean() < MIN_SHARE_INSIDE_BODY:
        return False
    lung = lungs[largest] > 0
    wall = dilate(lung, WALL_MM / scan.mean_pixel_mm + 1) & ~dilate(lung, 1)
    wall_hu = scan.hu[largest][wall]
    has_wall = np.count_nonzero(wall_hu > TISSUE_HU) >= MIN_WALL_TISSUE_SHARE * len(wall_hu)
    return bool(has_wall) or _is_cut_by_field_of_view(scan, lungs)


def _require_chest_anatomy(scan: Scan, lungs: LabelVolume, indices: Ints) -> None:
    """Raise ScanError for air or foam that is as large and as dense as lungs, as in a phantom or a head rest."""
    hu, labels, pixel_mm = sample_coarse_slices(scan, lungs, indices)
    lung = labels > 0
    bone = hu > BONE_HU
    if any(_is_skull(plane, pixel_mm) for plane in bone):
        raise _no_chest_error("like a head, it has a closed ring of bone")

    body = np.array([body_mask(plane > TISSUE_HU) for plane in hu])
    first, last = bounding_box(body.any(0))
    depth_mm, width_mm = (last + 1 - first) * pixel_mm
    # A field of view that is narrowed to one lung hides the body's shape and its midline.
    if first[1] > 0 and last[1] < body.shape[2] - 1:
        if width_mm < min(depth_mm, MAX_HEAD_MM):
            raise _no_chest_error("like a head, it is narrow, and deeper than it is wide")
        midline = (first[1] + last[1]) // 2
        if np.count_nonzero(lung[..., midline]) > MAX_MIDLINE_LUNG_SHARE * np.count_nonzero(body[..., midline]):
            raise _no_chest_error("it is one hollow, with no mediastinum between two lungs")

    has_vessels = _has_vessels(hu, lung, pixel_mm)
    if has_vessels and np.count_nonzero(bone) > MIN_BONE_SHARE * np.count_nonzero(lung):
        return
    # Blur, bullae or osteoporosis can hide vessels or bones in what is a chest in every other way.
    is_wide = width_mm > max(MAX_HEAD_MM, MIN_CHEST_ASPECT * depth_mm)
    is_filled = 2 * min(_count_voxels_by_side(labels)) > MIN_FILLED_SHARE * np.count_nonzero(body)
    hull_voxels = sum(np.count_nonzero(convex_hull(plane)) for plane in lung)
    is_compact = np.count_nonzero(lung) > MIN_SOLIDITY * hull_voxels
    if not (is_wide and is_filled and is_compact) or _is_cut_by_field_of_view(scan, lungs):
        lack = "no ribs or spine round it" if has_vessels else "no vessels"
        cause = f"is no chest: like foam in a phantom, what is as dense as lung has {lack}."
        raise ScanError(Problem(None, cause, GIVE_A_CHEST, kind=f"phantom with {lack}"))


def _is_skull(bone: Mask, pixel_mm: Floats) -> bool:
    """Return whether bone encloses a space of a cranium's size. Ribs cross a slice, so they enclose nothing."""
    enclosed = ndimage.binary_fill_holes(bone) & ~bone
    diameter_mm = 2 * distance_transform(enclosed).max() * pixel_mm.mean()
    return bool(MIN_CRANIUM_MM < diameter_mm < MAX_HEAD_MM)


def _has_vessels(hu: NDArray[np.float32], lung: Mask, pixel_mm: Floats) -> bool:
    """Return whether the interior of the lungs has pixels that stand out further than noise would make them."""
    background = np.array([cv2.medianBlur(plane, 5) for plane in hu])
    vessels = hu > background + VESSEL_CONTRAST_HU
    interior = np.array([distance_transform(plane) for plane in lung]) * pixel_mm.mean() > LUNG_SURFACE_MM
    return bool(np.count_nonzero(vessels & interior) > MIN_VESSEL_SHARE * np.count_nonzero(interior))


def _is_cut_at_an_end(scan: Scan, lungs: LabelVolume) -> bool:
    """Return whether the first or the last slice holds more than the tip of a lung."""
    areas = _section_areas_cm2(scan, lungs)
    first, last = _scanned_range(scan.hu)
    return bool(max(areas[first], areas[last]) > MAX_END_SHARE * areas.max())


def _is_cut_by_field_of_view(scan: Scan, lungs: LabelVolume) -> bool:
    """Return whether lung reaches the outline of all the tissue that was scanned, with no chest wall between."""
    pixels_on_rim = []
    for index in _sample_lung_slices(lungs):
        rim = distance_transform(convex_hull(scan.hu[index] > TISSUE_HU)).round() == 2
        pixels_on_rim.append(np.count_nonzero(lungs[index][rim]))
    height_mm = len(occupied_slices(lungs)) * scan.spacing[0]
    cut_surface_cm2 = np.mean(pixels_on_rim) * scan.mean_pixel_mm * height_mm / 100
    return bool(cut_surface_cm2 > MAX_CUT_SURFACE_CM2)


def _has_unequal_volumes(lungs: LabelVolume) -> bool:
    """Return whether one lung is much the smaller, as when a whole lobe is airless."""
    counts = _count_voxels_by_side(lungs)
    return min(counts) < MIN_VOLUME_RATIO * max(counts)


def _has_filled_apex(scan: Scan, lungs: LabelVolume) -> bool:
    """Return whether a mass stands where the other apex has lung. At the apices, the ribs are no guide."""
    (_, _, first_column), (top, _, last_column) = bounding_box(lungs)
    bottom = max(0, top - int(APEX_MM / scan.spacing[0]))
    steps = np.maximum(1, (COARSE_PIXEL_MM / scan.spacing).round().astype(int))
    apices = np.s_[bottom : top + 1 : steps[0], :: steps[1], first_column : last_column + 1 : steps[2]]
    lung = lungs[apices] > 0
    hu = ndimage.median_filter(scan.hu[apices], (1, 3, 3))
    unmatched = lung[..., ::-1] & ~lung & (hu > FAT_HU) & (hu < BONE_HU)
    radius_mm = ndimage.distance_transform_edt(np.pad(unmatched, 1), scan.spacing * steps).max()
    return bool(radius_mm > MAX_UNMATCHED_RADIUS_MM)


def _leaves_out_an_opacity(scan: Scan, lungs: LabelVolume) -> bool:
    opacities = find_pleural_opacities(scan, lungs)
    return any((lungs[opacity.voxels] > 0).mean() < MIN_OPACITY_COVERAGE for opacity in opacities)


def _count_voxels_by_side(lungs: LabelVolume) -> list[int]:
    return [int(np.count_nonzero(lungs == side)) for side in (RIGHT_LUNG, LEFT_LUNG)]


def _sample_lung_slices(lungs: LabelVolume) -> Ints:
    """Return the indices of 16 to 31 evenly spaced slices with lung, or of all if there are fewer."""
    indices = occupied_slices(lungs)
    return indices[:: max(1, len(indices) // 16)]


def _section_areas_cm2(scan: Scan, lungs: LabelVolume) -> Floats:
    return np.array([np.count_nonzero(plane) for plane in lungs]) * scan.spacing[1:].prod() / 100


def _scanned_range(hu: Hounsfield) -> tuple[int, int]:
    """Return the first and the last slice, apart from the blank ones that a conversion padded the scan with."""
    sample = hu[:, ::4, ::4]
    scanned = np.flatnonzero(sample.max((1, 2)) > sample.min((1, 2)))
    return int(scanned[0]), int(scanned[-1])
