"""Whether what was found is a pair of lungs, and whether the scan and the mask hold the whole of them."""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints, LabelVolume, Mask
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.ct.morphology import (
    COARSE_PIXEL_MM,
    LEFT_LUNG,
    RIGHT_LUNG,
    TISSUE_HU,
    body_mask,
    convex_hull,
    dilate,
    distance_transform,
    downsample_labels,
    downsample_slices,
)
from wsi_ipf.ct.orientation import has_heart_on_the_right
from wsi_ipf.ct.pleura import BONE_HU, FAT_HU, find_pleural_opacities
from wsi_ipf.ct.scans.scan import Scan, bounding_box

LEAST_CM2, LEAST_SHARE = 10, 0.07  # of the body, in the slice with the most lung
BASES_SHARE = 0.25  # lungs that never take more of the body before the scan ends have not cleared the diaphragm
LEAST_INSIDE = 0.6
WALL_MM, LEAST_WALLED = 6, 0.75
LEAST_WHOLE_ML = 80  # a newborn's lungs hold more
AT_AN_END = 0.7  # of the largest section
CUT_SHARE = 0.03  # of the largest section; a smaller one at the scan's end is the tip of a lung
CUT_CM2 = 15  # of lung at the edge of the field of view
KEPT_SHARE = 0.9
UNEQUAL_SHARE = 0.5
APEX_MM, UNMATCHED_MM = 70, 17  # above the heart; the radius of tissue that may stand where the other side has lung
CRANIUM_MM = 80  # across; the spinal canal and the hollow of a table are narrower
OPEN_SHARE = 0.5  # of the body's depth in the midline; a lung that crosses it takes less
HEAD_MM = 200  # a head is narrower, and an adult's chest wider
CHEST_WIDTH = 1.15  # over its depth
FILLED_SHARE = 0.2  # of the body, by two lungs like the smaller
COMPACT_SHARE = 0.55  # of the outline round both lungs; foam round a head fills less
VESSEL_HU = 100  # above the lung round it
SURFACE_MM = 6  # of a lung, where the wall blurs into it
VESSEL_SHARE = 0.004  # of the lung under that surface
BONE_SHARE = 0.005  # of the lungs
GIVE_A_CHEST = "Give a chest CT, or your own `mask`."


def compute_quality_flags(scan: Scan, lungs: LabelVolume) -> dict[str, str]:
    """`yes` or `no` for each of `caveats.CAVEATS`. They go with every volume."""
    found = {
        "truncated": _cut_at_an_end(scan, lungs) or _cut_by_the_field(scan, lungs),
        "mask_in_doubt": _unequal(scan, lungs)
        or _leaves_out_an_opacity(scan, lungs)
        or has_heart_on_the_right(scan, lungs),
    }
    return {name: "yes" if applies else "no" for name, applies in found.items()}


def require_chest(scan: Scan, lungs: LabelVolume) -> None:
    areas = _areas_cm2(scan, lungs)
    widest = int(areas.argmax())
    lung = lungs[widest] > 0
    if areas[widest] < LEAST_CM2 or (share := lung.sum() / (lung | (scan.hu[widest] > TISSUE_HU)).sum()) < LEAST_SHARE:
        raise ScanError(f"is no chest: no lungs were found in it. {GIVE_A_CHEST}")
    inside = np.concatenate(
        [body_mask(scan.hu[number] > TISSUE_HU)[lungs[number] > 0] for number in _some_slices(lungs)]
    )
    pixel = float(scan.spacing[1:].mean())
    wall = scan.hu[widest][dilate(lung, WALL_MM / pixel + 1) & ~dilate(lung, 1)]
    unwalled = np.count_nonzero(wall > TISSUE_HU) < LEAST_WALLED * len(wall) and not _cut_by_the_field(scan, lungs)
    if inside.mean() < LEAST_INSIDE or unwalled:
        raise ScanError(f"is no chest: what is as dense as lung in it lies outside the body. {GIVE_A_CHEST}")
    first, last = _ends(scan.hu)
    if not areas[first] and not areas[last] and areas.sum() * scan.spacing[0] / 10 < LEAST_WHOLE_ML:
        raise ScanError(f"is no chest: its pockets of air are too small to be lungs. {GIVE_A_CHEST}")
    in_few_slices = np.count_nonzero(areas > areas[widest] / 4) < (last + 1 - first) / 3
    if areas[last] > AT_AN_END * areas[widest] and (in_few_slices or (not areas[first] and share < BASES_SHARE)):
        raise ScanError(f"is no chest: like a CT of the abdomen, it holds only the bases of the lungs. {GIVE_A_CHEST}")
    if areas[first] > AT_AN_END * areas[widest] and in_few_slices:
        raise ScanError(f"is no chest: like a CT of the neck, it holds only the apices of the lungs. {GIVE_A_CHEST}")
    wide = [number for number in _some_slices(lungs) if areas[number] > areas[widest] / 4]
    _require_anatomy(scan, lungs, np.union1d(wide, widest).astype(int))


def _require_anatomy(scan: Scan, lungs: LabelVolume, planes: Ints) -> None:
    """Raise ScanError for air or foam that is as large and as dense as lungs, as in a phantom or a head rest."""
    hu = downsample_slices(scan.hu[planes], scan.spacing[1:])
    sides = downsample_labels(lungs[planes], hu.shape)
    pixel_mm = scan.spacing[1:] * scan.hu.shape[1:] / hu.shape[1:]
    lung = sides > 0
    bone = hu > BONE_HU
    if any(_is_skull(plane, pixel_mm) for plane in bone):
        raise ScanError(f"is no chest: like a head, it has a closed ring of bone. {GIVE_A_CHEST}")
    body = np.array([body_mask(plane > TISSUE_HU) for plane in hu])
    first, last = bounding_box(body.any(0))
    depth_mm, width_mm = (last + 1 - first) * pixel_mm
    # A field of view that is narrowed to one lung hides the body's shape and its midline.
    if first[1] > 0 and last[1] < body.shape[2] - 1:
        if width_mm < min(depth_mm, HEAD_MM):
            raise ScanError(f"is no chest: like a head, it is narrow, and deeper than it is wide. {GIVE_A_CHEST}")
        midline = (first[1] + last[1]) // 2
        if np.count_nonzero(lung[..., midline]) > OPEN_SHARE * np.count_nonzero(body[..., midline]):
            raise ScanError(f"is no chest: it is one hollow, with no mediastinum between two lungs. {GIVE_A_CHEST}")
    has_vessels = _has_vessels(hu, lung, pixel_mm)
    if has_vessels and np.count_nonzero(bone) > BONE_SHARE * np.count_nonzero(lung):
        return
    # Blur, bullae or osteoporosis can hide either in what is a chest in every other way.
    smaller_lung = min(np.count_nonzero(sides == side) for side in (RIGHT_LUNG, LEFT_LUNG))
    is_wide = width_mm > max(HEAD_MM, CHEST_WIDTH * depth_mm)
    is_filled = 2 * smaller_lung > FILLED_SHARE * np.count_nonzero(body)
    is_compact = np.count_nonzero(lung) > COMPACT_SHARE * sum(np.count_nonzero(convex_hull(plane)) for plane in lung)
    if not (is_wide and is_filled and is_compact) or _cut_by_the_field(scan, lungs):
        lack = "no ribs or spine round it" if has_vessels else "no vessels"
        raise ScanError(
            Problem(
                None,
                f"is no chest: like foam in a phantom, what is as dense as lung has {lack}.",
                GIVE_A_CHEST,
                kind=f"phantom with {lack}",
            )
        )


def _is_skull(bone: Mask, pixel_mm: Floats) -> bool:
    """Return whether bone encloses a space of a cranium's size. Ribs cross a slice, so they enclose nothing."""
    enclosed = ndimage.binary_fill_holes(bone) & ~bone
    return bool(CRANIUM_MM < 2 * distance_transform(enclosed).max() * pixel_mm.mean() < HEAD_MM)


def _has_vessels(hu: NDArray[np.float32], lung: Mask, pixel_mm: Floats) -> bool:
    """Return whether the inside of the lungs has spots that are denser than noise would make them."""
    spots = hu > np.array([cv2.medianBlur(plane, 5) for plane in hu]) + VESSEL_HU
    inner = np.array([distance_transform(plane) for plane in lung]) * pixel_mm.mean() > SURFACE_MM
    return bool(np.count_nonzero(spots & inner) > VESSEL_SHARE * np.count_nonzero(inner))


def _some_slices(lungs: LabelVolume) -> Ints:
    planes = np.flatnonzero(lungs.any((1, 2)))
    return planes[:: max(1, len(planes) // 16)]


def _areas_cm2(scan: Scan, lungs: LabelVolume) -> NDArray[np.float64]:
    return np.array([np.count_nonzero(plane) for plane in lungs]) * scan.spacing[1:].prod() / 100


def _ends(hu: Hounsfield) -> tuple[int, int]:
    """The first and last slice, apart from those that a conversion padded the scan with."""
    sample = hu[:, ::4, ::4]
    scanned = np.flatnonzero(sample.max((1, 2)) > sample.min((1, 2)))
    return int(scanned[0]), int(scanned[-1])


def _cut_at_an_end(scan: Scan, lungs: LabelVolume) -> bool:
    areas = _areas_cm2(scan, lungs)
    return bool(areas[list(_ends(scan.hu))].max() > CUT_SHARE * areas.max())


def _cut_by_the_field(scan: Scan, lungs: LabelVolume) -> bool:
    """Then lung reaches the outline of all that was scanned, with no chest wall between."""
    rims = {
        number: distance_transform(convex_hull(scan.hu[number] > TISSUE_HU)).round() == 2
        for number in _some_slices(lungs)
    }
    touching = [np.count_nonzero(lungs[number][rim]) for number, rim in rims.items()]
    height_mm = np.count_nonzero(lungs.any((1, 2))) * scan.spacing[0]
    return bool(np.mean(touching) * scan.spacing[1:].mean() * height_mm / 100 > CUT_CM2)


def _leaves_out_an_opacity(scan: Scan, lungs: LabelVolume) -> bool:
    return any((lungs[opacity.voxels] > 0).mean() < KEPT_SHARE for opacity in find_pleural_opacities(scan, lungs))


def _unequal(scan: Scan, lungs: LabelVolume) -> bool:
    """As when a whole lobe is airless, or a mass fills an apex, where the ribs are no guide."""
    right, left = (np.count_nonzero(lungs == side) for side in (RIGHT_LUNG, LEFT_LUNG))
    if min(right, left) < UNEQUAL_SHARE * max(right, left):
        return True
    (_, _, first), (top, _, last) = bounding_box(lungs)
    step = np.maximum(1, (COARSE_PIXEL_MM / scan.spacing).round().astype(int))
    bottom = max(0, top - int(APEX_MM / scan.spacing[0]))
    box = np.s_[bottom : top + 1 : step[0], :: step[1], first : last + 1 : step[2]]
    lung, hu = lungs[box] > 0, ndimage.median_filter(scan.hu[box], (1, 3, 3))
    unmatched = lung[..., ::-1] & ~lung & (hu > FAT_HU) & (hu < BONE_HU)
    return bool(ndimage.distance_transform_edt(np.pad(unmatched, 1), scan.spacing * step).max() > UNMATCHED_MM)
