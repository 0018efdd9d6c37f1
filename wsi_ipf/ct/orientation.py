"""Whether a chest lies the way that its header says.

A wrong header is refused and never corrected: turning a scan over exchanges two pairs of directions and mirroring it
only one, and anatomy cannot always tell which happened. A scan that shows too little to judge is believed.
"""

from functools import cached_property

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats, Ints, LabelVolume, Mask
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.ct.morphology import (
    GAS_HU,
    LEFT_LUNG,
    RIGHT_LUNG,
    TISSUE_HU,
    body_mask,
    convex_hull,
    distance_transform,
    downsample_labels,
    downsample_slices,
)
from wsi_ipf.ct.pleura import BONE_HU
from wsi_ipf.ct.scans.scan import Scan

SAMPLE_MM = 4
JUDGED_SLICES = 40
LEAST_LENGTH_MM = 120  # a shorter slab may hold little but the diaphragm or the shoulders
CROSSWISE = 1.2  # surface that faces the head or the feet, over that which faces another way; a chest has under 1
LUNG_SHARE = 0.08  # of the body; less may be the blurred edges of gas and skin
DIVIDED, UNDIVIDED = 0.5, 0.75  # the least lung between two lungs, as a share of the smaller one's most
AIRWAY_HU, AIRWAY_WALL_HU = -850, -500
LEAST_WALL_MM = 5
RAISED_MM = 8
APEX_DEPTH = 0.4  # of the body; shallower lungs are apices, which have the collar bones in front
# Lengths from here on are shares of the lungs' depth from front to back, so that they hold for children too.
AIRWAY_AREA = (0.002, 0.04)
CLEAR_TAPER, SOME_TAPER = 0.06, 0.02
RIB_REACH = 0.25
HEART_WEIGHT = 20  # a heart 5% of the depth in front of the middle counts like twice as much bone behind as in front
HEART_OFF_CENTRE = 0.04
MEDIASTINUM = 0.2  # its half width, beyond which only the heart reaches
WHOLE_HEIGHT = 0.7
HEART_LEVEL = (0.25, 0.55)  # shares of the lungs that lie lower; the liver is below these slices
ALIKE_SHARE = 0.7  # of the larger lung; a lung that is smaller still pulls the heart towards it
REMEDY = "Convert it again from the DICOM, or correct the orientation in its header."


def require_axial(scan: Scan) -> None:
    """Raise ScanError if the header exchanges two axes. No lung mask is used, as none can be trusted then."""
    steps = np.ceil(max(SAMPLE_MM, *scan.spacing[1:]) / scan.spacing).astype(int)
    hu = scan.hu[:: steps[0], :: steps[1], :: steps[2]]
    tissue = hu > TISSUE_HU
    spacing = scan.spacing * steps
    # A chest is like a tube, so little of its skin and pleura faces along it.
    surfaces = [np.count_nonzero(np.diff(tissue, axis=axis)) / spacing[axis] for axis in range(3)]
    if len(tissue) * spacing[0] >= LEAST_LENGTH_MM and surfaces[0] > CROSSWISE * min(surfaces[1:]):
        raise _contradiction("the body does not run from head to feet, as when two axes are exchanged")
    body = np.array([body_mask(plane) for plane in tissue])
    lung = body & ~tissue & (hu > GAS_HU)
    if np.count_nonzero(lung) <= LUNG_SHARE * np.count_nonzero(body):
        return
    if _dip(lung.sum((0, 2))) < DIVIDED and _dip(lung.sum((0, 1))) > UNDIVIDED:
        raise _contradiction("one lung lies in front of the other, as when two axes are exchanged")


def require_upright(scan: Scan, lungs: LabelVolume, trust_sides: bool) -> None:
    """Raise ScanError if the header reverses an axis. With `trust_sides`, a heart on the right is the patient's own."""
    chest = _ChestAnatomy(scan, lungs)
    if chest.is_upside_down():
        raise _contradiction("the chest is upside down, with the apices of the lungs towards the feet")
    if chest.is_back_to_front():
        raise _contradiction(
            "the spine is in front, as when front and back are flipped or a prone scan is called supine"
        )
    if not trust_sides and chest.has_heart_on_the_right() and not chest.has_raised_right_dome():
        raise ScanError(
            "seems mirrored by the orientation in its header: the heart is on the right. "
            f"{REMEDY} If the patient has situs inversus, give the DICOM series or a `mask`."
        )


def has_heart_on_the_right(scan: Scan, lungs: LabelVolume) -> bool:
    """Return whether the heart lies on the right between two whole lungs of like size."""
    return _ChestAnatomy(scan, lungs).has_heart_on_the_right()


def _contradiction(finding: str) -> ScanError:
    return ScanError(
        Problem(
            None,
            f"has an orientation in its header that contradicts its anatomy: {finding}.",
            REMEDY,
            kind=f"wrong orientation: {finding}",
        )
    )


def _dip(profile: Ints) -> float:
    """Return the lowest point of a profile's middle half, by mass, as a share of the lower peak beside it."""
    peaks = np.minimum(np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1])
    first, last = np.searchsorted(profile.cumsum(), np.multiply(profile.sum(), (0.25, 0.75)))
    return float((profile[first : last + 1] / peaks[first : last + 1]).min())


def _centre(mask: Mask, places: Floats, axis: int) -> float:
    """Return the mean of the places along an axis, over a mask's voxels."""
    counts = np.count_nonzero(mask, axis=tuple({0, 1, 2} - {axis}))
    return float(counts @ places / max(1, counts.sum()))


class _ChestAnatomy:
    """Some coarse slices through the lungs. `y` and `x` run from their middle, in shares of their depth."""

    def __init__(self, scan: Scan, lungs: LabelVolume) -> None:
        planes = np.flatnonzero(lungs.any((1, 2)))
        step = max(1, len(planes) // JUDGED_SLICES)
        planes = planes[::step]
        self.hu = downsample_slices(scan.hu[planes], scan.spacing[1:])
        self.sides = downsample_labels(lungs[planes], self.hu.shape)
        self.lung = self.sides > 0
        self.areas = np.count_nonzero(self.lung, axis=(1, 2))
        self.wide = self.areas >= 0.3 * self.areas.max()
        self.interval_mm = step * scan.spacing[0]
        self.pixel_mm = scan.spacing[1:] * scan.hu.shape[1:] / self.hu.shape[1:]
        self.hull = np.array([convex_hull(plane) for plane in self.lung])
        self.trunk = np.array([body_mask(plane > TISSUE_HU) for plane in self.hu])

        rows = np.flatnonzero(self.lung[self.wide].any((0, 2)))
        self.depth_mm = max(1, len(rows)) * self.pixel_mm[0]
        self.y, self.x = (
            np.arange(count) * mm / self.depth_mm for count, mm in zip(self.hu.shape[1:], self.pixel_mm, strict=True)
        )
        self.y -= self.y[rows].mean() if len(rows) else 0
        self.x -= _centre(self.trunk, self.x, 2)

    @cached_property
    def has_whole_wall(self) -> bool:
        """Return whether the ribs are in view all round, as they are not in a scan of the heart or of one lung."""
        inside = np.array([distance_transform(plane) for plane in self.trunk[self.wide]]) * self.pixel_mm.min()
        outline = np.array([distance_transform(plane) == 1 for plane in self.hull[self.wide]])
        return bool(np.mean(inside[outline] < LEAST_WALL_MM) < 0.2)

    def is_upside_down(self) -> bool:
        """Weigh two signs: the lungs spread towards their bases, and the trachea lies between their upper parts.

        Subpleural fibrosis can hide the first, and gas in the oesophagus or a hernia the second.
        """
        airway = np.array([self._has_airway(number) for number in range(len(self.hu))])
        third = max(1, len(airway) // 3)
        lead = airway[-third:].mean() - airway[:third].mean()
        taper = self._taper()
        is_tall = len(airway) * self.interval_mm > self.depth_mm / 2
        if is_tall and lead < -0.6:
            return taper < (0 if self.has_whole_wall else -SOME_TAPER)
        return taper < -CLEAR_TAPER and lead < 0.5

    def is_back_to_front(self) -> bool:
        """Weigh two signs: the back has more bone, as ribs end in cartilage, and the heart is in front."""
        body_mm = np.count_nonzero(self.trunk[self.wide].any(2), axis=1).mean() * self.pixel_mm[0]
        if self.depth_mm < APEX_DEPTH * body_mm or not self.has_whole_wall:
            return False
        hull = self.hull[self.wide]
        reach = RIB_REACH * self.depth_mm / self.pixel_mm.mean()
        near = np.array([distance_transform(~plane, pad=False) < reach for plane in hull])
        bone = (self.hu[self.wide] > BONE_HU) & near & ~hull & self.trunk[self.wide]
        rows = np.count_nonzero(bone, axis=(0, 2))
        speckle = 0.002 * np.count_nonzero(hull)  # so that a few voxels decide nothing
        more_behind = np.log2((rows[self.y > 0.2].sum() + speckle) / (rows[self.y < -0.2].sum() + speckle))
        heart_ahead = _centre(hull, self.y, 1) - _centre(hull & ~self.lung[self.wide], self.y, 1)
        return bool(more_behind < 0 and more_behind + HEART_WEIGHT * heart_ahead < -1)

    def has_heart_on_the_right(self) -> bool:
        """Return whether what lies between the front halves of two whole lungs is right of their middle."""
        volumes = [np.count_nonzero(self.sides == side) for side in (RIGHT_LUNG, LEFT_LUNG)]
        is_whole = np.count_nonzero(self.wide) * self.interval_mm > WHOLE_HEIGHT * self.depth_mm
        if not is_whole or min(volumes) <= ALIKE_SHARE * max(volumes) or not self.has_whole_wall:
            return False
        below = (self.areas.cumsum() - self.areas / 2) / self.areas.sum()
        level = (below > HEART_LEVEL[0]) & (below < HEART_LEVEL[1])
        heart = self.hull[level] & ~self.lung[level] & (self.y < 0)[:, None]
        x = self.x - _centre(self.hull[level], self.x, 2)
        on_the_right, on_the_left = (np.count_nonzero(heart[..., outwards * x > MEDIASTINUM]) for outwards in (-1, 1))
        # Consolidation on the right leaves the heart's own bulge on the left.
        return _centre(heart, x, 2) < -HEART_OFF_CENTRE and bool(on_the_right > 3 * on_the_left)

    def has_raised_right_dome(self) -> bool:
        """Return whether the right lung has shrunk from below, which draws the heart after it."""
        return self._dome_mm(RIGHT_LUNG) > self._dome_mm(LEFT_LUNG) + RAISED_MM

    def _dome_mm(self, side: int) -> float:
        """Return the height of the diaphragm under the tall part of a lung."""
        lung = self.sides == side
        heights = lung.sum(0)
        return float(lung.argmax(0)[heights > heights.max() / 2].mean() * self.interval_mm)

    def _taper(self) -> float:
        """Return how much further from the midline the lungs lie in their lowest quarter than in their highest."""
        total = 0.0
        for side, outwards in ((RIGHT_LUNG, -1), (LEFT_LUNG, 1)):
            lung = self.sides == side
            areas = np.count_nonzero(lung, axis=(1, 2))
            lung = lung[areas > 0.1 * areas.max()]
            quarter = max(1, len(lung) // 4)
            total += outwards * areas.sum() * (_centre(lung[:quarter], self.x, 2) - _centre(lung[-quarter:], self.x, 2))
        return float(total / max(1, self.areas.sum()))

    def _has_airway(self, number: int) -> bool:
        """Return whether a slice has a pocket of pure air in its middle, of the size of a trachea or a bronchus."""
        plane = self.hu[number]
        air = (plane < AIRWAY_WALL_HU) & ~self.lung[number]
        count, parts, sizes, centres = cv2.connectedComponentsWithStats(air.view(np.uint8), connectivity=4)
        pixels = sizes[1:, cv2.CC_STAT_AREA]
        is_pure = np.bincount(parts[plane < AIRWAY_HU], minlength=count)[1:] > 0.2 * pixels
        areas = pixels * self.pixel_mm.prod() / self.depth_mm**2
        columns, rows = centres[1:].astype(int).T
        is_central = (np.abs(self.x[columns]) < 0.2) & (np.abs(self.y[rows]) < 0.35)
        return bool((is_pure & is_central & (areas > AIRWAY_AREA[0]) & (areas < AIRWAY_AREA[1])).any())
