"""Candidate detection for nodules, by the learned blob ranker or by a rule-based shell filter."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from wsi_ipf.core.arrays import Floats, LabelVolume
from wsi_ipf.core.errors import Problem, ScanError
from wsi_ipf.ct.lungs import read_scan_and_lungs
from wsi_ipf.ct.measurements import require_new_file, write_measurements
from wsi_ipf.ct.nodules.blobs import (
    BlobRanker,
    FloatVolume,
    excess_density,
    find_blobs,
    find_local_maxima,
    gaussian_blur_3d,
    gaussian_pyramid,
    sample_volume,
    sphere_directions,
    suppress_vessels,
)
from wsi_ipf.ct.scans.reader import errors_with_path
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import rows_from_paths

MAX_CANDIDATES = 1000
GEOMETRY_COLUMNS = ["x", "y", "z", "diameter_mm"]
SAME_MM = 3.0  # closer hits are one finding, however small

CandidateSearch = Literal["learned", "shells"]

SOLID, FAINT = 900, 250
SHELL_DIRECTIONS = sphere_directions(96)


def find_candidates(
    scan: Scan, lungs: LabelVolume, limit: int = MAX_CANDIDATES, search: CandidateSearch = "learned"
) -> pd.DataFrame:
    """x, y, z (LPS mm), diameter_mm and score, best first."""
    if scan.is_gapped:
        raise ScanError(
            Problem(
                None,
                f"its slices are {scan.spacing[0]:g} mm apart, and nodules would fall between them.",
                kind="slices too far apart for nodules",
            )
        )
    grid, excess = excess_density(scan, lungs)
    if search == "shells":
        hits = find_shell_candidates(excess)
    else:
        places, features = find_blobs(scan, lungs, excess)
        hits = np.column_stack([places, BlobRanker.load_bundled().scores(features)])
    hits = hits[np.argsort(-hits[:, 4], kind="stable")[: 10 * limit]]
    hits = hits[scan.contains(grid.index_to_lps(hits[:, :3]))]
    kept = hits[non_max_suppression(hits[:, :3], hits[:, 3])[:limit]]
    columns = [*grid.index_to_lps(kept[:, :3]).T, _diameters(excess, kept[:, :3], kept[:, 3]), kept[:, 4]]
    table = pd.DataFrame(dict(zip((*GEOMETRY_COLUMNS, "score"), columns, strict=True)))
    return table.round({"x": 2, "y": 2, "z": 2, "diameter_mm": 1, "score": 4})


def non_max_suppression(positions: Floats, diameters: Floats) -> list[int]:
    """Of hits that come best first, those that do not lie within a better one."""
    tree, absorbed, kept = KDTree(positions), np.zeros(len(positions), bool), []
    for number, (position, diameter) in enumerate(zip(positions, diameters, strict=True)):
        if not absorbed[number]:
            kept.append(number)
            absorbed[tree.query_ball_point(position, max(SAME_MM, 0.6 * diameter))] = True
    return kept


def _diameters(excess: FloatVolume, centres: Floats, scales: Floats) -> Floats:
    """Twice the median distance at which the density falls to half that of the core."""
    steps = np.linspace(0, 1.5, 19)
    rays = sample_volume(
        excess, centres[:, None, None] + np.einsum("n,da,s->ndsa", scales, sphere_directions(96)[::3], steps)
    )
    core = np.median(rays[..., :3].reshape(len(rays), 3 * rays.shape[1]), 1)[:, None, None]
    inside = np.logical_and.accumulate((rays >= core / 2) | (steps < 0.2), -1).sum(-1) - 0.5
    return 2 * np.median(inside, 1) * steps[1] * scales


def nodule_candidates(scan: Path | str, output: Path | str, *, mask: Path | str | None = None) -> pd.DataFrame:
    """Write up to 1,000 round structures, best first: x, y, z (LPS mm), diameter_mm and score."""
    require_new_file(Path(output), (".csv",))
    (row,) = rows_from_paths([Path(scan)], Path(mask) if mask else None)
    opened = read_scan_and_lungs(row)
    with errors_with_path(Path(scan)):
        return write_measurements(find_candidates(*opened), Path(output))


class ShellFilter(NamedTuple):
    diameter_mm: float
    halvings: int  # of the 1 mm grid
    ceiling_hu: int  # above the lung's own density
    weight: float
    outshines: float = 1.0  # this share of its shell
    bulges: bool = False  # look where a blob filter peaks, as the vessel beside it may be the brighter


SHELL_FILTERS = (
    ShellFilter(4, 0, SOLID, 1.0),
    ShellFilter(6, 0, SOLID, 1.2),
    ShellFilter(7, 0, SOLID, 0.4, 0.75, bulges=True),
    ShellFilter(9, 1, SOLID, 1.4),
    ShellFilter(13, 1, SOLID, 1.6),
    ShellFilter(19, 1, SOLID, 1.8),
    ShellFilter(28, 2, SOLID, 2.0),
    ShellFilter(7, 0, FAINT, 0.5, 0.9),
    ShellFilter(12, 1, FAINT, 0.7, 0.95),
    ShellFilter(20, 1, FAINT, 0.9),
)


def find_shell_candidates(excess: FloatVolume) -> Floats:
    """A row for each: z, y, x on the 1 mm grid, diameter and score."""
    hits = []
    for ceiling, volume in ((SOLID, excess), (FAINT, suppress_vessels(excess))):
        pyramid = gaussian_pyramid((np.minimum(volume, ceiling) / ceiling).astype(np.float32, copy=False))
        hits += [_search(pyramid[search.halvings], search) for search in SHELL_FILTERS if search.ceiling_hu == ceiling]
    return np.concatenate(hits)


def _search(volume: FloatVolume, search: ShellFilter) -> Floats:
    voxel = 2**search.halvings
    smooth = gaussian_blur_3d(volume, search.diameter_mm / voxel / 4.5)
    response = smooth - gaussian_blur_3d(smooth, search.diameter_mm / voxel / 3.5) if search.bulges else smooth
    peaks = find_local_maxima(response, 0.06)
    shell = sample_volume(smooth, peaks[:, None] + SHELL_DIRECTIONS * 0.9 * search.diameter_mm / voxel)
    peak, brightest = smooth[tuple(peaks.T)], np.quantile(shell, search.outshines, axis=1)
    score = search.weight * (peak - brightest) / np.sqrt(brightest.clip(0) + 0.1)
    return np.column_stack([peaks * voxel, np.full(len(peaks), search.diameter_mm), score])[score > 0]
