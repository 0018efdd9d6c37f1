"""Which scans the method takes, and their slices as the network sees them."""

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
from wsi_ipf.ct.table import parse_grade

WINDOW_HU = -1050, 150
MAX_THICKNESS_MM, LEAST_INTERVAL_MM = 2.5, 2.0
WALL_LEVELS_A_MM, MARGIN_MM = 4, 10
UNGRADED = -1
# GE, Siemens, Philips and Canon, in turn.
SHARP_KERNEL = re.compile(r"lung|bone.*|edge|sharp|[BIU][a-z]?[5-9]\d.*|Y[A-F]|[DEL]|FC[358]\d.*", re.IGNORECASE)


def exclusion_reasons(scan: Scan, kernel: str) -> list[str]:
    """The paper's rules. Where a file records no thickness, its slice interval stands in."""
    interval, kernel = float(scan.spacing[0]), scan.acquisition.kernel or kernel
    thickness = scan.acquisition.thickness_mm or (interval,)
    broken = {
        f"its slices are {max(thickness):g} mm thick, over {MAX_THICKNESS_MM}": max(thickness)
        > MAX_THICKNESS_MM + 0.01,
        "its slices differ in thickness": len(thickness) > 1,
        f"its slices are {interval:g} mm apart, more than they are thick": interval > max(thickness) + 0.01,
        "its slices are not axial": not scan.is_axial,
        f"its kernel, {kernel}, is a sharp one": bool(SHARP_KERNEL.fullmatch(canonical_name(kernel))),
    }
    return [reason for reason, applies in broken.items() if applies]


def select_lung_slices(scan: Scan, lungs: LabelVolume) -> Ints:
    """From apex to base, and about 2 mm apart if the scan's are closer."""
    planes = np.flatnonzero(lungs.any((1, 2)))[::-1]
    return planes[:: max(1, round(LEAST_INTERVAL_MM / scan.spacing[0]))]


def slice_z_positions(scan: Scan, planes: Ints) -> Floats:
    return scan.index_to_lps([(plane, *np.array(scan.hu.shape[1:]) / 2) for plane in planes])[:, 2]


def extract_slice_images(scan: Scan, lungs: LabelVolume, planes: Ints, side: int) -> ByteImages:
    """N x 3 x side x side, of a square round the lungs: the image, the lungs alone, and the wall distance."""
    first, last = bounding_box(lungs.any(0))
    half = (((last - first) * scan.spacing[1:]).max() / 2 + MARGIN_MM) / scan.spacing[1:]
    rows, columns = (
        np.arange(round(mid - reach), round(mid + reach)) for mid, reach in zip((first + last) / 2, half, strict=True)
    )
    images = np.empty((len(planes), 3, side, side), np.uint8)
    for image, plane, wall in zip(images, planes, chest_wall_distance(lungs[planes], scan), strict=True):
        grey = apply_hu_window(scan.hu[plane], *WINDOW_HU)
        channels = grey, grey * (lungs[plane] > 0), (wall * WALL_LEVELS_A_MM).clip(0, 255).astype(np.uint8)
        for number, channel in enumerate(channels):
            square = channel.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
            image[number] = cv2.resize(square, (side, side), interpolation=cv2.INTER_AREA)
    return images


def read_graded_ranges(path: Path, case: str) -> list[tuple[float, float, int]]:
    """Each row's lowest and highest z, and its grade."""
    ranges = []
    with annotation_errors(path):
        for record in read_annotation_table(path, (("z", "label"),), ("to_z",)).rows_for(case):
            ends = parse_number_cell(record, "z"), parse_number_cell(record, "to_z" if record.cells["to_z"] else "z")
            try:
                ranges.append((min(ends), max(ends), parse_grade(record.cells["label"])))
            except InputError as error:
                raise ValueError(as_problem(error).at(row=record.line)) from error
        if not ranges:
            raise ValueError(Problem(None, f"it has no rows for case {case}", kind="no rows for the case"))
    return ranges


def read_slice_grades(path: Path, case: str, z: Floats) -> Ints:
    """A row labels the nearest slices. Where rows overlap, the higher grade holds."""
    grades, reach = np.full(len(z), UNGRADED), np.abs(np.diff(z)).min(initial=MAX_THICKNESS_MM * 8) / 2 + 1e-3
    for low, high, grade in read_graded_ranges(path, case):
        inside = (z >= low - reach) & (z <= high + reach)
        if grade and not inside.any():
            raise InputError(
                Problem(
                    path,
                    f"z = {low:g} misses the lungs, which reach from {z.min():.1f} to {z.max():.1f}.",
                    "Give each slice's position in millimetres, not its number.",
                    kind="slice outside the lungs",
                )
            )
        grades[inside] = np.maximum(grades[inside], grade)
    return grades
