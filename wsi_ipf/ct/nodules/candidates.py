"""Round structures in the lungs that may be nodules."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from wsi_ipf.core.arrays import Floats, Labels
from wsi_ipf.core.errors import ScanError
from wsi_ipf.ct.scans.scan import Scan, extent

MAX_CANDIDATES = 1000
MARGIN_MM = 12
SAME_MM = 3.0  # closer hits are one finding, however small

Volume = NDArray[np.float32]


class Search(NamedTuple):
    diameter_mm: float
    halvings: int  # of the 1 mm grid
    ceiling_hu: int  # above the lung's own density
    weight: float
    outshines: float = 1.0  # this share of its shell
    bulges: bool = False  # look where a blob filter peaks, as the vessel beside it may be the brighter


SOLID, FAINT, VESSEL = 900, 250, 380
SEARCHES = (
    Search(4, 0, SOLID, 1.0),
    Search(6, 0, SOLID, 1.2),
    Search(7, 0, SOLID, 0.4, 0.75, bulges=True),
    Search(9, 1, SOLID, 1.4),
    Search(13, 1, SOLID, 1.6),
    Search(19, 1, SOLID, 1.8),
    Search(28, 2, SOLID, 2.0),
    Search(7, 0, FAINT, 0.5, 0.9),
    Search(12, 1, FAINT, 0.7, 0.95),
    Search(20, 1, FAINT, 0.9),
)


def _directions(count: int) -> Floats:
    """Spread evenly over the sphere, on a golden spiral."""
    height, turn = np.linspace(-1, 1, 2 * count + 1)[1::2], np.arange(count) * np.pi * (3 - 5**0.5)
    return np.column_stack([height, *(np.sqrt(1 - height**2) * wave(turn) for wave in (np.sin, np.cos))])


DIRECTIONS = _directions(96)


def find_candidates(scan: Scan, lungs: Labels, limit: int = MAX_CANDIDATES) -> pd.DataFrame:
    """x, y, z (LPS mm), diameter_mm and score, best first.

    A blurred nodule is brighter than a whole shell round it. A vessel runs on through that shell, so long thin
    structures score nothing, and a nodule on a vessel scores by how much thicker it is.
    """
    if scan.gapped:
        raise ScanError(f"its slices are {scan.spacing[0]:g} mm apart, and nodules would fall between them.")
    grid, excess = _excess_density(scan, lungs)
    hits = []
    for ceiling, volume in ((SOLID, excess), (FAINT, _without_vessels(excess))):
        pyramid = [(np.minimum(volume, ceiling) / ceiling).astype(np.float32, copy=False)]
        while len(pyramid) < 3:
            pyramid.append(_blurred(pyramid[-1], 0.7)[::2, ::2, ::2].copy())
        hits += [_search(pyramid[search.halvings], search) for search in SEARCHES if search.ceiling_hu == ceiling]
    found = np.concatenate(hits)
    found = found[np.argsort(-found[:, 4], kind="stable")[: 10 * limit]]
    positions = grid.positions(found[:, :3])
    found = found[scan.contains(positions)]
    kept = found[merged(found[:, :3], found[:, 3])[:limit]]
    columns = [*grid.positions(kept[:, :3]).T, _diameters(excess, kept[:, :3], kept[:, 3]), kept[:, 4]]
    table = pd.DataFrame(dict(zip(("x", "y", "z", "diameter_mm", "score"), columns, strict=True)))
    return table.round({"x": 2, "y": 2, "z": 2, "diameter_mm": 1, "score": 4})


def merged(positions: Floats, diameters: Floats) -> list[int]:
    """Of hits that come best first, those that do not lie within a better one."""
    tree, absorbed, kept = KDTree(positions), np.zeros(len(positions), bool), []
    for number, (position, diameter) in enumerate(zip(positions, diameters, strict=True)):
        if not absorbed[number]:
            kept.append(number)
            absorbed[tree.query_ball_point(position, max(SAME_MM, 0.6 * diameter))] = True
    return kept


def _excess_density(scan: Scan, lungs: Labels) -> tuple[Scan, Volume]:
    """On a 1 mm grid, and zero outside the lungs, so that a nodule on the pleura stands free."""
    first, last = extent(lungs)
    inside = np.stack([cv2.erode(np.minimum(plane, 1), np.ones((3, 3), np.uint8)) for plane in lungs]) > 0
    background = np.median(scan.hu[lungs > 0][::16])
    above = replace(scan, hu=np.where(inside, scan.hu - np.int16(background), 0).astype(np.int16))
    shape = (last - first) * scan.spacing + 2 * MARGIN_MM
    grid = above.resampled(first - MARGIN_MM / scan.spacing, shape, (1, 1, 1))
    # Resampling repeats the outermost slices, which would stretch a nodule there into a tube.
    planes = scan.indices(grid.positions(np.outer(np.arange(len(grid.hu)), (1, 0, 0))))[:, 0]
    grid.hu[(planes < -1) | (planes > len(lungs))] = 0
    return grid, np.maximum(grid.hu, -50).astype(np.float32)


def _without_vessels(excess: Volume) -> Volume:
    """Solid structures take the density of what surrounds them, as they would outshine ground glass."""
    solid = ndimage.binary_dilation(excess > VESSEL, iterations=2)
    clear = (~solid).astype(np.float32)
    return np.where(solid, _blurred(excess * clear, 1.5) / (_blurred(clear, 1.5) + np.float32(0.05)), excess)


def _blurred(volume: Volume, sigma: float) -> Volume:
    planes = np.stack([cv2.GaussianBlur(plane, (0, 0), sigma) for plane in volume])
    kernel = cv2.getGaussianKernel(2 * round(3 * sigma) + 1, sigma)
    return cv2.sepFilter2D(planes.reshape(len(volume), -1), -1, np.ones(1), kernel).reshape(volume.shape)  # type: ignore[return-value]


def _search(volume: Volume, search: Search) -> Floats:
    """A row for each local peak: z, y, x on the 1 mm grid, diameter and score."""
    voxel = 2**search.halvings
    smooth = _blurred(volume, search.diameter_mm / voxel / 4.5)
    response = smooth - _blurred(smooth, search.diameter_mm / voxel / 3.5) if search.bulges else smooth
    highest = np.stack([cv2.dilate(plane, np.ones((3, 3), np.uint8)) for plane in response])
    middle = response[1:-1]
    peaks = np.argwhere(
        (middle > 0.06) & (middle >= highest[:-2]) & (middle >= highest[1:-1]) & (middle >= highest[2:])
    )
    peaks += (1, 0, 0)
    shell = _sampled(smooth, peaks[:, None] + DIRECTIONS * 0.9 * search.diameter_mm / voxel)
    peak, brightest = smooth[tuple(peaks.T)], np.quantile(shell, search.outshines, axis=1)
    score = search.weight * (peak - brightest) / np.sqrt(brightest.clip(0) + 0.1)
    return np.column_stack([peaks * voxel, np.full(len(peaks), search.diameter_mm), score])[score > 0]


def _sampled(volume: Volume, points: Floats) -> Volume:
    return ndimage.map_coordinates(volume, np.moveaxis(points, -1, 0), order=1)


def _diameters(excess: Volume, centres: Floats, scales: Floats) -> Floats:
    """Twice the median distance at which the density falls to half that of the core."""
    steps = np.linspace(0, 1.5, 19)
    rays = _sampled(excess, centres[:, None, None] + np.einsum("n,da,s->ndsa", scales, DIRECTIONS[::3], steps))
    core = np.median(rays[..., :3], axis=(1, 2), keepdims=True)
    inside = np.logical_and.accumulate((rays >= core / 2) | (steps < 0.2), -1).sum(-1) - 0.5
    return 2 * np.median(inside, 1) * steps[1] * scales
