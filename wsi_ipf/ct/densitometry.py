"""The command `ct density`: lung densitometry, for the whole lungs and zone by zone."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wsi_ipf.core.arrays import Floats, Hounsfield, LabelVolume, Mask
from wsi_ipf.core.digests import full_file_digest
from wsi_ipf.core.errors import InputError, Problem, ScanError, as_problem
from wsi_ipf.core.files import fit_file_name
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.ct.lungs import chest_wall_distance, read_scan_and_lungs
from wsi_ipf.ct.measurements import measure_lung_volumes, measure_volume_ml, require_new_file, write_measurements
from wsi_ipf.ct.plots import plot_lung_mask, save_mask_picture
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import ScanRow, read_unlabelled_rows
from wsi_ipf.workflow.folders import move_aside

LOW_ATTENUATION_HU = -950
HIGH_ATTENUATION_HU = (-600, -250)
PERIPHERY_MM = 15  # from the chest wall


class _TableAndFailures(NamedTuple):
    table: pd.DataFrame
    failures: list[str]


class DensityResults(_TableAndFailures):
    """The result of `density`: a named tuple of `table` and `failures`.

    Attributes:
        table: A row for each scan that was measured, as in the CSV file.
        failures: A message for each scan that could not be measured.
        problems: The same failures as problems, which the command line groups by kind. It is not a part of the tuple.
    """

    problems: Sequence[Problem] = ()

    def __repr__(self) -> str:
        return f"DensityResults({pluralise(len(self.table), 'scan')} measured, {len(self.failures):,} failed)"


def density(
    table: Path | str | Iterable[Path | str],
    output: Path | str,
    *,
    mask: Path | str | None = None,
    reporter: Reporter = SILENT,
) -> DensityResults:
    """Measure the volume and the attenuation of each scan's lungs, as a whole and zone by zone.

    Args:
        table: A table with the columns `case` and `path`, and optionally `mask`; or a scan, or a list of scans.
        output: A new CSV file, which gets a row for each scan. For `NAME.csv`, each scan's lung mask, map of high
            attenuation and picture go to a folder in `NAME-scans`.
        mask: Your own lung mask, if one scan is given.
        reporter: Shows the progress. By default nothing is shown.

    Returns:
        The named tuple `(table, failures)`. A scan that cannot be used is a failure, and does not stop the others.

    Raises:
        InputError: If the output file exists, the table is invalid, or no scan could be measured.

    Example:
        >>> table, failures = ct.density(["a.nii.gz", "b.nii.gz"], "density.csv")
    """
    output = Path(output)
    require_new_file(output, (".csv",))
    rows = read_unlabelled_rows(table, mask)
    measurements = []
    problems = []
    with reporter.track(f"Measuring {pluralise(len(rows), 'scan')}") as progress:
        for done, row in enumerate(rows, 1):
            try:
                scan, lungs = read_scan_and_lungs(row)
            except ScanError as error:
                problems.append(as_problem(error))
            else:
                measurements.append(_measure_and_map(row, scan, lungs, output, reporter))
            progress(done, len(rows))
    if not measurements:
        raise InputError("No scan could be measured.", *problems)
    results = DensityResults(pd.DataFrame(measurements), failures=[str(problem) for problem in problems])
    results.problems = problems
    write_measurements(results.table, output)
    return results


def maps_folder(output: Path) -> Path:
    """Return the folder beside a table of densities that holds each scan's masks and picture."""
    return output.with_name(fit_file_name(output.stem, "-scans"))


def _measure_and_map(row: ScanRow, scan: Scan, lungs: LabelVolume, output: Path, reporter: Reporter) -> dict[str, Any]:
    """Write one scan's masks and picture, and return its row of the table."""
    volumes = measure_lung_volumes(scan, lungs)
    densities = measure_lung_density(scan, lungs)
    high_attenuation = _is_high_attenuation(scan.hu) & (lungs > 0)
    folder = maps_folder(output) / fit_file_name(row.name)
    _write_mask(scan, lungs, folder / "lungs.nii.gz", reporter)
    scan.write(high_attenuation.view(np.uint8), folder / "high_attenuation.nii.gz")
    save_mask_picture(plot_lung_mask(scan, lungs, row.name, volumes, high_attenuation), folder / "lungs.png")
    return {"case": row.case, "scan": row.name, **volumes, **densities}


def _write_mask(scan: Scan, lungs: LabelVolume, path: Path, reporter: Reporter) -> None:
    """Write a lung mask. An earlier one that differs is kept beside it, as it may have been corrected by hand."""
    earlier = move_aside(path, "earlier") if path.exists() else None
    scan.write(lungs, path)
    if earlier is None:
        return
    if full_file_digest(earlier) == full_file_digest(path):
        earlier.unlink()
    else:
        reporter.say(f"{path} held another mask, which is now {earlier.name}")


def measure_lung_density(scan: Scan, lungs: LabelVolume) -> dict[str, float]:
    """Return the histogram statistics of both lungs, and each zone's volume and attenuation, by column name."""
    hu = scan.hu[lungs > 0].astype(float)
    z_scores = (hu - hu.mean()) / (hu.std() or 1)
    attenuation = _measure_attenuation(hu)
    columns = {
        "mean_hu": attenuation.pop("mean_hu"),
        "skewness": round(np.mean(z_scores**2 * z_scores), 4),
        "kurtosis": round(np.mean((z_scores**2) ** 2) - 3, 4),
        **attenuation,
    }
    for zone, in_zone in _divide_into_zones(scan, lungs).items():
        columns[f"{zone}_ml"] = measure_volume_ml(in_zone, scan)
        columns |= {f"{zone}_{name}": value for name, value in _measure_attenuation(hu[in_zone]).items()}
    return columns


def _divide_into_zones(scan: Scan, lungs: LabelVolume) -> dict[str, Mask]:
    """Return each zone as a 1D mask over the lung voxels. The thirds are of equal volume, as far as slices allow."""
    counts = np.array([np.count_nonzero(plane) for plane in lungs])
    third_of_slice = (3 * (counts.cumsum() - counts / 2) / counts.sum()).astype(np.int8)
    third = np.repeat(third_of_slice, counts)
    is_peripheral = chest_wall_distance(lungs, scan)[lungs > 0] <= PERIPHERY_MM
    return {
        "upper": third == 2,
        "middle": third == 1,
        "lower": third == 0,
        "peripheral": is_peripheral,
        "central": ~is_peripheral,
    }


def _measure_attenuation(hu: Floats) -> dict[str, float]:
    """Return the mean of some voxels, and their shares of low and of high attenuation."""
    return {
        "mean_hu": _rounded_mean(hu, digits=2),
        "low_attenuation_share": _rounded_mean(hu < LOW_ATTENUATION_HU, digits=5),
        "high_attenuation_share": _rounded_mean(_is_high_attenuation(hu), digits=5),
    }


def _rounded_mean(values: Floats | Mask, digits: int) -> float:
    """Return the rounded mean, or NaN for a zone without lung, as a scan of two slices has."""
    return round(float(values.mean()), digits) if len(values) else np.nan


def _is_high_attenuation(hu: Hounsfield | Floats) -> Mask:
    low, high = HIGH_ATTENUATION_HU
    return (hu >= low) & (hu <= high)
