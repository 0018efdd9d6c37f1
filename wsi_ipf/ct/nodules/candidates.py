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

CandidateSearch = Literal["learned", "shells"]

MAX_CANDIDATES = 1000
GEOMETRY_COLUMNS = ["x", "y", "z", "diameter_mm"]
MIN_SEPARATION_MM = 3.0  # closer hits are one finding, however small they are

# The shell filters clip the excess density at one of these.
SOLID_CEILING_HU = 900
FAINT_CEILING_HU = 250
SHELL_DIRECTIONS = sphere_directions(96)


class ShellFilter(NamedTuple):
    """One scale of the rule-based search.

    Attributes:
        diameter_mm: The size of nodule that it looks for.
        level: The level of the Gaussian pyramid that it searches.
        ceiling_hu: The excess density at which the volume is clipped.
        weight: The factor on its scores.
        shell_quantile: The quantile of the shell's densities that a peak must exceed.
        uses_dog: Whether to look at the peaks of a difference of Gaussians, as a vessel beside a nodule may be the
            brighter of the two.
    """

    diameter_mm: float
    level: int
    ceiling_hu: int
    weight: float
    shell_quantile: float = 1.0
    uses_dog: bool = False


SHELL_FILTERS = (
    ShellFilter(4, level=0, ceiling_hu=SOLID_CEILING_HU, weight=1.0),
    ShellFilter(6, level=0, ceiling_hu=SOLID_CEILING_HU, weight=1.2),
    ShellFilter(7, level=0, ceiling_hu=SOLID_CEILING_HU, weight=0.4, shell_quantile=0.75, uses_dog=True),
    ShellFilter(9, level=1, ceiling_hu=SOLID_CEILING_HU, weight=1.4),
    ShellFilter(13, level=1, ceiling_hu=SOLID_CEILING_HU, weight=1.6),
    ShellFilter(19, level=1, ceiling_hu=SOLID_CEILING_HU, weight=1.8),
    ShellFilter(28, level=2, ceiling_hu=SOLID_CEILING_HU, weight=2.0),
    ShellFilter(7, level=0, ceiling_hu=FAINT_CEILING_HU, weight=0.5, shell_quantile=0.9),
    ShellFilter(12, level=1, ceiling_hu=FAINT_CEILING_HU, weight=0.7, shell_quantile=0.95),
    ShellFilter(20, level=1, ceiling_hu=FAINT_CEILING_HU, weight=0.9),
)


def nodule_candidates(scan: Path | str, output: Path | str, *, mask: Path | str | None = None) -> pd.DataFrame:
    """Find up to 1,000 round structures in a scan's lungs, and write them to a table. No fitted model is needed.

    Args:
        scan: A volume file or a DICOM folder.
        output: The CSV file to write, which must not exist yet.
        mask: A lung mask to use in place of the built-in segmentation.

    Returns:
        The table that was written, best first: `x`, `y`, `z` (LPS mm), `diameter_mm` and `score`.

    Raises:
        InputError: If the scan cannot be read, has gaps between its slices, or the output cannot be used.

    Example:
        >>> ct.nodule_candidates("scan.nii.gz", "candidates.csv").head()
    """
    require_new_file(Path(output), (".csv",))
    (row,) = rows_from_paths([Path(scan)], Path(mask) if mask else None)
    volume, lungs = read_scan_and_lungs(row)
    with errors_with_path(Path(scan)):
        return write_measurements(find_candidates(volume, lungs), Path(output))


def find_candidates(
    scan: Scan, lungs: LabelVolume, limit: int = MAX_CANDIDATES, search: CandidateSearch = "learned"
) -> pd.DataFrame:
    """Return a scan's nodule candidates, best first, with `x`, `y`, `z` (LPS mm), `diameter_mm` and `score`.

    Args:
        scan: A scan with contiguous slices.
        lungs: Its lung mask.
        limit: The most candidates to return.
        search: "learned" for the blob ranker, or "shells" for the rule-based search, which no patient has shaped.

    Raises:
        ScanError: If the scan has gaps between its slices.
    """
    if scan.is_gapped:
        cause = f"its slices are {scan.spacing[0]:g} mm apart, and nodules would fall between them."
        raise ScanError(Problem(None, cause, kind="slices too far apart for nodules"))
    grid, excess = excess_density(scan, lungs)
    # A hit is a row of z, y, x on the 1 mm grid, the diameter of the filter that found it, and its score.
    if search == "shells":
        hits = find_shell_candidates(excess)
    else:
        geometry, features = find_blobs(scan, lungs, excess)
        hits = np.column_stack([geometry, BlobRanker.load_bundled().scores(features)])
    hits = hits[np.argsort(-hits[:, 4], kind="stable")[: 10 * limit]]
    hits = hits[scan.contains(grid.index_to_lps(hits[:, :3]))]
    hits = hits[non_max_suppression(hits[:, :3], hits[:, 3])[:limit]]

    x, y, z = grid.index_to_lps(hits[:, :3]).T
    diameters = _measure_diameters(excess, centres=hits[:, :3], scales=hits[:, 3])
    table = pd.DataFrame({"x": x, "y": y, "z": z, "diameter_mm": diameters, "score": hits[:, 4]})
    return table.round({"x": 2, "y": 2, "z": 2, "diameter_mm": 1, "score": 4})


def non_max_suppression(positions: Floats, diameters: Floats) -> list[int]:
    """Return the indices of the hits that do not lie within a better one. The hits must be sorted best first."""
    tree = KDTree(positions)
    suppressed = np.zeros(len(positions), bool)
    kept = []
    for index, (position, diameter) in enumerate(zip(positions, diameters, strict=True)):
        if not suppressed[index]:
            kept.append(index)
            suppressed[tree.query_ball_point(position, max(MIN_SEPARATION_MM, 0.6 * diameter))] = True
    return kept


def _measure_diameters(excess: FloatVolume, centres: Floats, scales: Floats) -> Floats:
    """Return each hit's full width at half maximum: twice the median distance at which its core's density halves."""
    distances = np.linspace(0, 1.5, 19)  # in units of the hit's scale
    offsets = np.einsum("n,da,s->ndsa", scales, SHELL_DIRECTIONS[::3], distances)
    rays = sample_volume(excess, centres[:, None, None] + offsets)  # hits x directions x distances
    core_samples = rays[..., :3].reshape(len(rays), 3 * rays.shape[1])
    core = np.median(core_samples, 1)[:, None, None]
    is_inside = (rays >= core / 2) | (distances < 0.2)
    steps_inside = np.logical_and.accumulate(is_inside, -1).sum(-1) - 0.5
    return 2 * np.median(steps_inside, 1) * distances[1] * scales


def find_shell_candidates(excess: FloatVolume) -> Floats:
    """Return the hits of the rule-based search, as rows of z, y, x on the 1 mm grid, diameter and score.

    A blurred nodule is brighter than a whole shell around it. A vessel runs on through that shell, so long thin
    structures score nothing, and a nodule on a vessel scores by how much thicker it is.
    """
    hits = []
    for ceiling, volume in ((SOLID_CEILING_HU, excess), (FAINT_CEILING_HU, suppress_vessels(excess))):
        normalised = (np.minimum(volume, ceiling) / ceiling).astype(np.float32, copy=False)
        pyramid = gaussian_pyramid(normalised)
        for shell_filter in SHELL_FILTERS:
            if shell_filter.ceiling_hu == ceiling:
                hits.append(_apply_shell_filter(pyramid[shell_filter.level], shell_filter))
    return np.concatenate(hits)


def _apply_shell_filter(volume: FloatVolume, shell_filter: ShellFilter) -> Floats:
    """Return the peaks, in one level of the pyramid, that are brighter than their shells."""
    voxel_mm = 2**shell_filter.level
    diameter_mm = shell_filter.diameter_mm
    blurred = gaussian_blur_3d(volume, diameter_mm / voxel_mm / 4.5)
    response = blurred
    if shell_filter.uses_dog:
        response = blurred - gaussian_blur_3d(blurred, diameter_mm / voxel_mm / 3.5)
    peaks = find_local_maxima(response, threshold=0.06)
    shell = sample_volume(blurred, peaks[:, None] + SHELL_DIRECTIONS * 0.9 * diameter_mm / voxel_mm)
    peak_density = blurred[tuple(peaks.T)]
    shell_density = np.quantile(shell, shell_filter.shell_quantile, axis=1)
    scores = shell_filter.weight * (peak_density - shell_density) / np.sqrt(shell_density.clip(0) + 0.1)
    hits = np.column_stack([peaks * voxel_mm, np.full(len(peaks), diameter_mm), scores])
    return hits[scores > 0]
