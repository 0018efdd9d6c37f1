"""What needs no labels and no model: a scan's description, its lung mask, and the density of its lungs."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wsi_ipf.core.arrays import Labels
from wsi_ipf.core.errors import InputError, ScanError, refuse
from wsi_ipf.core.progress import SILENT, Reporter, counted
from wsi_ipf.core.tables import write_csv
from wsi_ipf.ct.lungs import LEFT, RIGHT, find_lungs, wall_distance
from wsi_ipf.ct.nodules.candidates import find_candidates
from wsi_ipf.ct.scans.reading import blaming, read_scan
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import Columns, ScanRow, read_scan_table

LOW_HU, HIGH_HU = -950, (-600, -250)


class Densities(NamedTuple):
    table: pd.DataFrame
    failures: list[str]


def scan_info(path: Path | str) -> dict[str, Any]:
    scan = read_scan(path)
    return {
        "size": list(scan.hu.shape[::-1]),
        "spacing_mm": scan.spacing[::-1].round(6).tolist(),
        "origin_lps_mm": scan.origin.round(4).tolist(),
        "stored_as": scan.stored_as,
        "gapped": scan.gapped,
        "thickness_mm": list(scan.acquisition.thickness_mm) or None,
        "kernel": scan.acquisition.kernel or None,
        "hu": [int(scan.hu.min()), int(scan.hu.max())],
    }


def open_scan(row: ScanRow) -> tuple[Scan, Labels]:
    scan = read_scan(row.files["path"])
    with blaming(row.files["path"]):
        return scan, find_lungs(scan, row.files.get("mask"))


def segment_lungs(
    scan: Path | str, output: Path | str, *, distance: Path | str | None = None, mask: Path | str | None = None
) -> dict[str, float]:
    """Write a label map of the right (1) and left (2) lung, and return their volumes in mL.

    `distance` is a file for the distance from the chest wall, in mm.
    """
    for path in filter(None, (output, distance)):
        _require_free(Path(path), (".nii.gz", ".nii", ".nrrd", ".mha"))
    if distance and Path(distance).resolve() == Path(output).resolve():
        raise InputError("-o and --distance name the same file. Choose two.")
    opened, lungs = open_scan(_row(scan, mask))
    opened.write(lungs, Path(output))
    if distance:
        opened.write(wall_distance(lungs, opened), Path(distance))
    return _volumes(opened, lungs)


def density(table: Path | str, output: Path | str, *, reporter: Reporter = SILENT) -> Densities:
    """A row for each scan: lung volume, the moments of its density, and the low- and high-attenuation shares."""
    _require_free(Path(output), (".csv",))
    rows, problems = read_scan_table(Path(table), Columns())
    refuse(problems, table)
    found, failures = [], []
    with reporter.working(f"Measuring {counted(len(rows), 'scan')}") as update:
        for done, row in enumerate(rows, 1):
            try:
                found.append({"case": row.case, "scan": row.name, **lung_density(*open_scan(row))})
            except ScanError as error:
                failures.append(str(error))
            update(done, len(rows))
    if not found:
        raise InputError("\n".join(["No scan could be measured.", *failures]))
    return Densities(_written(pd.DataFrame(found), Path(output)), failures)


def lung_density(scan: Scan, lungs: Labels) -> dict[str, float]:
    hu = scan.hu[lungs > 0].astype(float)
    standard = (hu - hu.mean()) / (hu.std() or 1)
    return _volumes(scan, lungs) | {
        "mean_hu": round(hu.mean(), 2),
        "skewness": round(np.mean(standard**2 * standard), 4),
        "kurtosis": round(np.mean((standard**2) ** 2) - 3, 4),
        "low_attenuation_share": round(np.mean(hu < LOW_HU), 5),
        "high_attenuation_share": round(np.mean((hu >= HIGH_HU[0]) & (hu <= HIGH_HU[1])), 5),
    }


def nodule_candidates(scan: Path | str, output: Path | str, *, mask: Path | str | None = None) -> pd.DataFrame:
    """Write up to 1,000 round structures, best first: x, y, z (LPS mm), diameter_mm and score."""
    _require_free(Path(output), (".csv",))
    opened = open_scan(_row(scan, mask))
    with blaming(Path(scan)):
        return _written(find_candidates(*opened), Path(output))


def _row(scan: Path | str, mask: Path | str | None) -> ScanRow:
    return ScanRow("", {"path": Path(scan)} | ({"mask": Path(mask)} if mask else {}))


def _volumes(scan: Scan, lungs: Labels) -> dict[str, float]:
    parts = {"lung_ml": lungs, "right_ml": lungs == RIGHT, "left_ml": lungs == LEFT}
    return {name: round(np.count_nonzero(part) * scan.voxel_ml, 1) for name, part in parts.items()}


def _require_free(path: Path, suffixes: tuple[str, ...]) -> None:
    if not path.name.endswith(suffixes):
        raise InputError(f"{path}: must end in {' or '.join(suffixes)}. Choose another name.")
    if path.exists():
        raise InputError(f"{path}: exists, and would be overwritten. Delete it, or choose another name.")


def _written(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    write_csv(path, list(table.columns), table.itertuples(index=False))
    return table
