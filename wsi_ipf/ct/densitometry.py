"""`ct density`: lung densitometry, for the whole lungs and zone by zone."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from wsi_ipf.core.arrays import Hounsfield, LabelVolume, Mask
from wsi_ipf.core.digests import full_file_digest
from wsi_ipf.core.errors import InputError, Problem, ScanError, as_problem
from wsi_ipf.core.files import fit_file_name
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.ct.lungs import chest_wall_distance, read_scan_and_lungs
from wsi_ipf.ct.measurements import measure_lung_volumes, require_new_file, write_measurements
from wsi_ipf.ct.plots import plot_lung_mask, save_mask_picture
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import read_unlabelled_rows
from wsi_ipf.workflow.folders import move_aside

LOW_HU, HIGH_HU = -950, (-600, -250)
THIRDS = ("lower", "middle", "upper")
PERIPHERY_MM = 15


class DensityResults(NamedTuple):
    table: pd.DataFrame
    problems: list[Problem]

    @property
    def failures(self) -> list[str]:
        """A message for each scan that could not be measured."""
        return [str(problem) for problem in self.problems]


def density(
    table: Path | str | Iterable[Path | str],
    output: Path | str,
    *,
    mask: Path | str | None = None,
    reporter: Reporter = SILENT,
) -> DensityResults:
    """A row for each scan, of a table or of a list. Its maps and its picture go to `maps_folder(output)`."""
    output = Path(output)
    require_new_file(output, (".csv",))
    rows, found, failures = read_unlabelled_rows(table, mask), [], []
    with reporter.track(f"Measuring {pluralise(len(rows), 'scan')}") as update:
        for done, row in enumerate(rows, 1):
            try:
                scan, lungs = read_scan_and_lungs(row)
            except ScanError as error:
                failures.append(as_problem(error))
            else:
                volumes, folder = measure_lung_volumes(scan, lungs), maps_folder(output) / fit_file_name(row.name)
                found.append({"case": row.case, "scan": row.name, **volumes, **measure_lung_density(scan, lungs)})
                high = _is_high(scan.hu) & (lungs > 0)
                _write_mask(scan, lungs, folder / "lungs.nii.gz", reporter)
                scan.write(high.view(np.uint8), folder / "high_attenuation.nii.gz")
                save_mask_picture(plot_lung_mask(scan, lungs, row.name, volumes, high), folder / "lungs.png")
            update(done, len(rows))
    if not found:
        raise InputError("No scan could be measured.", *failures)
    return DensityResults(write_measurements(pd.DataFrame(found), output), failures)


def _write_mask(scan: Scan, lungs: LabelVolume, path: Path, reporter: Reporter) -> None:
    """One that is there may have been corrected by hand, so it is kept if it differs."""
    earlier = move_aside(path, "earlier") if path.exists() else None
    scan.write(lungs, path)
    if earlier and full_file_digest(earlier) == full_file_digest(path):
        earlier.unlink()
    elif earlier:
        reporter.say(f"{path} held another mask, which is now {earlier.name}")


def maps_folder(output: Path) -> Path:
    return output.with_name(fit_file_name(output.stem, "-scans"))


def measure_lung_density(scan: Scan, lungs: LabelVolume) -> dict[str, float]:
    hu = scan.hu[lungs > 0].astype(float)
    standard = (hu - hu.mean()) / (hu.std() or 1)
    whole = _attenuation(hu)
    found = {
        "mean_hu": whole.pop("mean_hu"),
        "skewness": round(np.mean(standard**2 * standard), 4),
        "kurtosis": round(np.mean((standard**2) ** 2) - 3, 4),
        **whole,
    }
    for zone, inside in lung_zones(scan, lungs).items():
        found[f"{zone}_ml"] = round(np.count_nonzero(inside) * scan.voxel_ml, 1)
        found |= {f"{zone}_{name}": value for name, value in _attenuation(hu[inside]).items()}
    return found


def lung_zones(scan: Scan, lungs: LabelVolume) -> dict[str, Mask]:
    """Over the voxels of the lungs. The thirds are of equal volume, as far as whole slices allow."""
    counts = np.array([np.count_nonzero(plane) for plane in lungs])
    third = np.repeat((3 * (counts.cumsum() - counts / 2) / counts.sum()).astype(np.int8), counts)
    peripheral = chest_wall_distance(lungs, scan)[lungs > 0] <= PERIPHERY_MM
    by_height = {name: third == number for number, name in reversed(list(enumerate(THIRDS)))}
    return by_height | {"peripheral": peripheral, "central": ~peripheral}


def _attenuation(hu: np.ndarray) -> dict[str, float]:
    """Not a number for a zone without lung, as a scan of two slices has."""
    values = {"mean_hu": hu, "low_attenuation_share": hu < LOW_HU, "high_attenuation_share": _is_high(hu)}
    digits = {"mean_hu": 2}
    return {name: round(float(own.mean()), digits.get(name, 5)) if len(hu) else np.nan for name, own in values.items()}


def _is_high(hu: Hounsfield) -> Mask:
    return (hu >= HIGH_HU[0]) & (hu <= HIGH_HU[1])
