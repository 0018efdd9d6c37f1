"""The checks that a chest lies the way that its header says.

A wrong header is refused and never corrected: rotating a scan exchanges two pairs of directions and mirroring it only
one, and anatomy cannot always tell which happened. A scan that shows too little to judge is believed.
"""

from functools import cached_property

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats, Ints, LabelVolume, Mask
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.ct.morphology import (
    BONE_HU,
    GAS_HU,
    LEFT_LUNG,
    RIGHT_LUNG,
    TISSUE_HU,
    body_mask,
    convex_hull,
    distance_transform,
    occupied_slices,
    sample_coarse_slices,
)
from wsi_ipf.ct.scans.scan import Scan

CORRECT_THE_HEADER = "Convert it again from the DICOM, or correct the orientation in its header."

# The signs of exchanged axes.
SAMPLE_MM = 4
MIN_LENGTH_MM = 120  # a shorter slab may hold little but the diaphragm or the shoulders
MAX_AXIAL_SURFACE_RATIO = 1.2  # surface that faces the head or the feet, over another way; a chest has under 1
MIN_LUNG_SHARE = 0.08  # of the body; less may be the blurred edges of gas and skin
# The least lung between two lungs, as a share of the smaller one's peak, along an axis that does or does not part them.
DIVIDED_VALLEY = 0.5
UNDIVIDED_VALLEY = 0.75

# The signs of a reversed axis.
SAMPLED_SLICES = 40
AIRWAY_LUMEN_HU = -850
AIRWAY_WALL_HU = -500
MIN_WALL_MM = 5
RAISED_DOME_MM = 8
APEX_DEPTH_SHARE = 0.4  # of the body; shallower lungs are apices, which have the collar bones in front
HEART_LEVEL = (0.25, 0.55)  # shares of the lungs that lie lower; the liver is below these slices
MIN_VOLUME_RATIO = 0.7  # the smaller lung over the larger; one that is smaller still pulls the heart towards it

# These lengths are in units of the lungs' depth from front to back, so that they hold for children too.
AIRWAY_AREA_RANGE = (0.002, 0.04)
CLEAR_TAPER = 0.06
SLIGHT_TAPER = 0.02
RIB_REACH = 0.25
HEART_WEIGHT = 20  # a heart 5% of the depth in front of the middle counts like twice as much bone behind as in front
HEART_OFF_CENTRE = 0.04
MEDIASTINUM_HALF_WIDTH = 0.2  # only the heart reaches further
MIN_WHOLE_HEIGHT = 0.7


def require_axial(scan: Scan) -> None:
    """Raise ScanError if the header exchanges two axes. No lung mask is used, as none can be trusted then."""
    steps = np.ceil(max(SAMPLE_MM, *scan.spacing[1:]) / scan.spacing).astype(int)
    hu = scan.hu[:: steps[0], :: steps[1], :: steps[2]]
    tissue = hu > TISSUE_HU
    spacing = scan.spacing * steps
    # A chest is like a tube, so little of its skin and pleura faces along it.
    surfaces = [np.count_nonzero(np.diff(tissue, axis=axis)) / spacing[axis] for axis in range(3)]
    if len(tissue) * spacing[0] >= MIN_LENGTH_MM and surfaces[0] > MAX_AXIAL_SURFACE_RATIO * min(surfaces[1:]):
        raise _orientation_error("the body does not run from head to feet, as when two axes are exchanged")

    body = np.array([body_mask(plane) for plane in tissue])
    lung = body & ~tissue & (hu > GAS_HU)
    if np.count_nonzero(lung) <= MIN_LUNG_SHARE * np.count_nonzero(body):
        return
    front_to_back = lung.sum((0, 2))
    right_to_left = lung.sum((0, 1))
    if _relative_valley(front_to_back) < DIVIDED_VALLEY and _relative_valley(right_to_left) > UNDIVIDED_VALLEY:
        raise _orientation_error("one lung lies in front of the other, as when two axes are exchanged")


def require_upright(scan: Scan, lungs: LabelVolume, trust_sides: bool) -> None:
    """Raise ScanError if the header reverses an axis. With `trust_sides`, a heart on the right is the patient's own."""
    chest = _ChestAnatomy(scan, lungs)
    if chest.is_upside_down():
        raise _orientation_error("the chest is upside down, with the apices of the lungs towards the feet")
    if chest.is_back_to_front():
        raise _orientation_error(
            "the spine is in front, as when front and back are flipped or a prone scan is called supine"
        )
    if not trust_sides and chest.has_heart_on_the_right() and not chest.has_raised_right_dome():
        raise ScanError(
            "seems mirrored by the orientation in its header: the heart is on the right. "
            f"{CORRECT_THE_HEADER} If the patient has situs inversus, give the DICOM series or a `mask`."
        )


def has_heart_on_the_right(scan: Scan, lungs: LabelVolume) -> bool:
    """Return whether the heart lies on the right between two whole lungs of like size."""
    return _ChestAnatomy(scan, lungs).has_heart_on_the_right()


class _ChestAnatomy:
    """The anatomical signs of orientation, measured on some coarse slices through the lungs.

    Attributes:
        is_wide: For each slice, whether its section of lung is a fair share of the largest.
        hull: The convex hull of both lungs in each slice.
        depth_mm: The lungs' extent from front to back.
        y: Each row's offset from the middle of the lungs, in units of `depth_mm`. It grows towards the back.
        x: Each column's offset from the middle of the body, in the same units. It grows towards the patient's left.
    """

    def __init__(self, scan: Scan, lungs: LabelVolume) -> None:
        indices = occupied_slices(lungs)
        step = max(1, len(indices) // SAMPLED_SLICES)
        self.hu, self.labels, self.pixel_mm = sample_coarse_slices(scan, lungs, indices[::step])
        self.interval_mm = step * scan.spacing[0]
        self.lung = self.labels > 0
        self.areas = np.count_nonzero(self.lung, axis=(1, 2))
        self.is_wide = self.areas >= 0.3 * self.areas.max()
        self.hull = np.array([convex_hull(plane) for plane in self.lung])
        self.body = np.array([body_mask(plane > TISSUE_HU) for plane in self.hu])

        lung_rows = np.flatnonzero(self.lung[self.is_wide].any((0, 2)))
        self.depth_mm = max(1, len(lung_rows)) * self.pixel_mm[0]
        self.y = np.arange(self.hu.shape[1]) * self.pixel_mm[0] / self.depth_mm
        if len(lung_rows):
            self.y -= self.y[lung_rows].mean()
        self.x = np.arange(self.hu.shape[2]) * self.pixel_mm[1] / self.depth_mm
        self.x -= _centroid(self.body, self.x, axis=2)

    @cached_property
    def has_whole_wall(self) -> bool:
        """Whether the ribs are in view all round, as they are not in a scan of the heart or of one lung."""
        under_skin_mm = np.array([distance_transform(plane) for plane in self.body[self.is_wide]]) * self.pixel_mm.min()
        outline = np.array([distance_transform(plane) == 1 for plane in self.hull[self.is_wide]])
        return bool(np.mean(under_skin_mm[outline] < MIN_WALL_MM) < 0.2)

    def is_upside_down(self) -> bool:
        """Weigh two signs: the lungs spread towards their bases, and the trachea lies between their upper parts.

        Subpleural fibrosis can hide the first, and gas in the oesophagus or a hernia the second.
        """
        has_airway = np.array([self._has_airway(index) for index in range(len(self.hu))])
        third = max(1, len(has_airway) // 3)
        airway_excess_at_top = has_airway[-third:].mean() - has_airway[:third].mean()
        taper = self._measure_taper()
        is_tall = len(has_airway) * self.interval_mm > self.depth_mm / 2
        if is_tall and airway_excess_at_top < -0.6:
            threshold = 0 if self.has_whole_wall else -SLIGHT_TAPER
            return taper < threshold
        return taper < -CLEAR_TAPER and airway_excess_at_top < 0.5

    def is_back_to_front(self) -> bool:
        """Weigh two signs: the back has more bone, as ribs end in cartilage, and the heart is in front."""
        body = self.body[self.is_wide]
        body_depth_mm = np.count_nonzero(body.any(2), axis=1).mean() * self.pixel_mm[0]
        if self.depth_mm < APEX_DEPTH_SHARE * body_depth_mm or not self.has_whole_wall:
            return False
        hull = self.hull[self.is_wide]
        reach = RIB_REACH * self.depth_mm / self.pixel_mm.mean()
        near_lungs = np.array([distance_transform(~plane, pad=False) < reach for plane in hull])
        bone = (self.hu[self.is_wide] > BONE_HU) & near_lungs & ~hull & body
        bone_by_row = np.count_nonzero(bone, axis=(0, 2))
        pseudocount = 0.002 * np.count_nonzero(hull)  # so that a few voxels decide nothing
        posterior_bone = bone_by_row[self.y > 0.2].sum() + pseudocount
        anterior_bone = bone_by_row[self.y < -0.2].sum() + pseudocount
        log_bone_ratio = np.log2(posterior_bone / anterior_bone)

        mediastinum = hull & ~self.lung[self.is_wide]
        heart_forward = _centroid(hull, self.y, axis=1) - _centroid(mediastinum, self.y, axis=1)
        return bool(log_bone_ratio < 0 and log_bone_ratio + HEART_WEIGHT * heart_forward < -1)

    def has_heart_on_the_right(self) -> bool:
        """Return whether what lies between the front halves of two whole lungs is right of their middle."""
        volumes = [np.count_nonzero(self.labels == side) for side in (RIGHT_LUNG, LEFT_LUNG)]
        is_whole = np.count_nonzero(self.is_wide) * self.interval_mm > MIN_WHOLE_HEIGHT * self.depth_mm
        if not is_whole or min(volumes) <= MIN_VOLUME_RATIO * max(volumes) or not self.has_whole_wall:
            return False
        share_below = (self.areas.cumsum() - self.areas / 2) / self.areas.sum()
        at_heart_level = (share_below > HEART_LEVEL[0]) & (share_below < HEART_LEVEL[1])
        hull = self.hull[at_heart_level]
        heart = hull & ~self.lung[at_heart_level] & (self.y < 0)[:, None]
        x = self.x - _centroid(hull, self.x, axis=2)
        right_bulge = np.count_nonzero(heart[..., x < -MEDIASTINUM_HALF_WIDTH])
        left_bulge = np.count_nonzero(heart[..., x > MEDIASTINUM_HALF_WIDTH])
        # Consolidation on the right leaves the heart's own bulge on the left.
        return _centroid(heart, x, axis=2) < -HEART_OFF_CENTRE and bool(right_bulge > 3 * left_bulge)

    def has_raised_right_dome(self) -> bool:
        """Return whether the right lung has shrunk from below, which draws the heart after it."""
        return self._measure_dome_mm(RIGHT_LUNG) > self._measure_dome_mm(LEFT_LUNG) + RAISED_DOME_MM

    def _measure_dome_mm(self, side: int) -> float:
        """Return the height of the diaphragm under the tall part of a lung."""
        lung = self.labels == side
        heights = lung.sum(0)
        lowest_slices = lung.argmax(0)
        return float(lowest_slices[heights > heights.max() / 2].mean() * self.interval_mm)

    def _measure_taper(self) -> float:
        """Return how much further from the midline the lungs lie in their lowest quarter than in their highest."""
        weighted_sum = 0.0
        for side, lateral_sign in ((RIGHT_LUNG, -1), (LEFT_LUNG, 1)):
            lung = self.labels == side
            areas = np.count_nonzero(lung, axis=(1, 2))
            lung = lung[areas > 0.1 * areas.max()]
            quarter = max(1, len(lung) // 4)
            base_x = _centroid(lung[:quarter], self.x, axis=2)
            apex_x = _centroid(lung[-quarter:], self.x, axis=2)
            weighted_sum += lateral_sign * areas.sum() * (base_x - apex_x)
        return float(weighted_sum / max(1, self.areas.sum()))

    def _has_airway(self, index: int) -> bool:
        """Return whether a slice has a pocket of pure air in its middle, of the size of a trachea or a bronchus."""
        plane = self.hu[index]
        air = (plane < AIRWAY_WALL_HU) & ~self.lung[index]
        count, components, stats, centroids = cv2.connectedComponentsWithStats(air.view(np.uint8), connectivity=4)
        pixel_counts = stats[1:, cv2.CC_STAT_AREA]
        is_pure = np.bincount(components[plane < AIRWAY_LUMEN_HU], minlength=count)[1:] > 0.2 * pixel_counts
        areas = pixel_counts * self.pixel_mm.prod() / self.depth_mm**2
        has_airway_size = (areas > AIRWAY_AREA_RANGE[0]) & (areas < AIRWAY_AREA_RANGE[1])
        columns, rows = centroids[1:].astype(int).T
        is_central = (np.abs(self.x[columns]) < 0.2) & (np.abs(self.y[rows]) < 0.35)
        return bool((is_pure & is_central & has_airway_size).any())


def _orientation_error(finding: str) -> ScanError:
    cause = f"has an orientation in its header that contradicts its anatomy: {finding}."
    return ScanError(Problem(None, cause, CORRECT_THE_HEADER, kind=f"wrong orientation: {finding}"))


def _relative_valley(profile: Ints) -> float:
    """Return the lowest point of a profile's middle half, by mass, as a share of the lower peak beside it."""
    peaks_before = np.maximum.accumulate(profile)
    peaks_after = np.maximum.accumulate(profile[::-1])[::-1]
    lower_peaks = np.minimum(peaks_before, peaks_after)
    first, last = np.searchsorted(profile.cumsum(), np.multiply(profile.sum(), (0.25, 0.75)))
    middle = slice(first, last + 1)
    return float((profile[middle] / lower_peaks[middle]).min())


def _centroid(mask: Mask, coordinates: Floats, axis: int) -> float:
    """Return the mean coordinate of a 3D mask's voxels along one axis, or 0 if the mask is empty."""
    counts = np.count_nonzero(mask, axis=tuple({0, 1, 2} - {axis}))
    return float(counts @ coordinates / max(1, counts.sum()))
