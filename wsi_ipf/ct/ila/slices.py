"""The inclusion criteria of `ct ila`, the slices that its network sees, and their grades."""

import re
from pathlib import Path

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats, Ints, LabelVolume
from wsi_ipf.core.errors import InputError, Problem, as_problem
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.tables import parse_number_cell
from wsi_ipf.ct.annotations import annotation_errors, read_annotation_table
from wsi_ipf.ct.base.networks import ByteImages, apply_hu_window
from wsi_ipf.ct.lungs import chest_wall_distance
from wsi_ipf.ct.scans.scan import Scan, bounding_box
from wsi_ipf.ct.table import NO_ILA, parse_grade

MAX_THICKNESS_MM = 2.5
THICKNESS_TOLERANCE_MM = 0.01
# The sharp reconstruction kernels of GE, Siemens, Philips and Canon, in turn.
SHARP_KERNEL = re.compile(r"lung|bone.*|edge|sharp|[BIU][a-z]?[5-9]\d.*|Y[A-F]|[DEL]|FC[358]\d.*", re.IGNORECASE)

MIN_INTERVAL_MM = 2.0
WINDOW_HU = (-1050, 150)
WALL_LEVELS_PER_MM = 4  # grey levels, in the channel of the distance from the chest wall
MARGIN_MM = 10  # around the lungs

UNGRADED = -1


def exclusion_reasons(scan: Scan, kernel: str) -> list[str]:
    """Return the paper's inclusion criteria that the scan fails, in words.

    Args:
        scan: The scan. If its file records no slice thickness, the slice interval stands in.
        kernel: The reconstruction kernel that the table names, for a file that records none.
    """
    interval = float(scan.spacing[0])
    kernel = scan.acquisition.kernel or kernel
    thicknesses = scan.acquisition.thickness_mm or (interval,)
    thickness = max(thicknesses)
    reasons = []
    if thickness > MAX_THICKNESS_MM + THICKNESS_TOLERANCE_MM:
        reasons.append(f"its slices are {thickness:g} mm thick, over {MAX_THICKNESS_MM}")
    if len(thicknesses) > 1:
        reasons.append("its slices differ in thickness")
    if interval > thickness + THICKNESS_TOLERANCE_MM:
        reasons.append(f"its slices are {interval:g} mm apart, more than they are thick")
    if not scan.is_axial:
        reasons.append("its slices are not axial")
    if SHARP_KERNEL.fullmatch(canonical_name(kernel)):
        reasons.append(f"its kernel, {kernel}, is a sharp one")
    return reasons


def select_lung_slices(scan: Scan, lungs: LabelVolume) -> Ints:
    """Return the indices of the slices with lung, from apex to base, thinned to about 2 mm apart if they are closer."""
    slice_indices = np.flatnonzero(lungs.any((1, 2)))[::-1]
    stride = max(1, round(MIN_INTERVAL_MM / scan.spacing[0]))
    return slice_indices[::stride]


def slice_z_positions(scan: Scan, slice_indices: Ints) -> Floats:
    """Return the z coordinate of each slice's centre, in LPS mm."""
    centre = np.array(scan.hu.shape[1:]) / 2
    return scan.index_to_lps([(index, *centre) for index in slice_indices])[:, 2]


def extract_slice_images(scan: Scan, lungs: LabelVolume, slice_indices: Ints, side: int) -> ByteImages:
    """Return the slices cropped to a square around the lungs, N x 3 x side x side.

    The channels are the windowed image, the same within the lungs alone, and the distance from the chest wall.
    """
    first, last = bounding_box(lungs.any(0))
    half_side_mm = ((last - first) * scan.spacing[1:]).max() / 2 + MARGIN_MM
    rows, columns = (
        np.arange(round(centre - half), round(centre + half))
        for centre, half in zip((first + last) / 2, half_side_mm / scan.spacing[1:], strict=True)
    )
    wall_distances = chest_wall_distance(lungs[slice_indices], scan)
    images = np.empty((len(slice_indices), 3, side, side), np.uint8)
    for image, index, wall_mm in zip(images, slice_indices, wall_distances, strict=True):
        windowed = apply_hu_window(scan.hu[index], *WINDOW_HU)
        lungs_only = windowed * (lungs[index] > 0)
        wall_levels = (wall_mm * WALL_LEVELS_PER_MM).clip(0, 255).astype(np.uint8)
        for channel, values in enumerate((windowed, lungs_only, wall_levels)):
            square = values.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
            image[channel] = cv2.resize(square, (side, side), interpolation=cv2.INTER_AREA)
    return images


def read_graded_ranges(path: Path, case: str) -> list[tuple[float, float, int]]:
    """Return (lowest z, highest z, grade) for each of the case's rows in a table of graded slices."""
    ranges = []
    with annotation_errors(path):
        table = read_annotation_table(path, (("z", "label"),), ("to_z",))
        for record in table.rows_for(case):
            start = parse_number_cell(record, "z")
            end = parse_number_cell(record, "to_z") if record.cells["to_z"] else start
            try:
                grade = parse_grade(record.cells["label"])
            except InputError as error:
                raise ValueError(as_problem(error).at(row=record.line)) from error
            ranges.append((min(start, end), max(start, end), grade))
        if not ranges:
            raise ValueError(Problem(None, f"it has no rows for case {case}", kind="no rows for the case"))
    return ranges


def read_slice_grades(path: Path, case: str, z: Floats) -> Ints:
    """Return the grade of the slice at each z (LPS mm), or `UNGRADED`.

    A row of the table grades the slices nearest to its range. Where rows overlap, the higher grade holds.
    """
    grades = np.full(len(z), UNGRADED)
    interval = np.abs(np.diff(z)).min(initial=MAX_THICKNESS_MM * 8)
    tolerance = interval / 2 + 1e-3
    for low, high, grade in read_graded_ranges(path, case):
        in_range = (z >= low - tolerance) & (z <= high + tolerance)
        if grade != NO_ILA and not in_range.any():
            cause = f"z = {low:g} misses the lungs, which reach from {z.min():.1f} to {z.max():.1f}."
            remedy = "Give each slice's position in millimetres, not its number."
            raise InputError(Problem(path, cause, remedy, kind="slice outside the lungs"))
        grades[in_range] = np.maximum(grades[in_range], grade)
    return grades
