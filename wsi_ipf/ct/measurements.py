"""`ct lungs`: the lung mask of a scan and its volumes, which need no labels and no model."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wsi_ipf.core.arrays import LabelVolume
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.tables import write_csv
from wsi_ipf.ct.chest import compute_quality_flags
from wsi_ipf.ct.lungs import chest_wall_distance, read_scan_and_lungs
from wsi_ipf.ct.morphology import LEFT_LUNG, RIGHT_LUNG
from wsi_ipf.ct.plots import is_generated_picture, plot_lung_mask, save_mask_picture
from wsi_ipf.ct.scans.reader import scan_stem
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import rows_from_paths


def segment_lungs(
    scan: Path | str, output: Path | str, *, distance: Path | str | None = None, mask: Path | str | None = None
) -> dict[str, Any]:
    """Write a label map of the right (1) and left (2) lung with a picture beside it, and return `lung_volumes`.

    `distance` is a file for the distance from the chest wall, in mm.
    """
    for path in filter(None, (output, distance)):
        require_new_file(Path(path), (".nii.gz", ".nii", ".nrrd", ".mha"))
    if distance and Path(distance).resolve() == Path(output).resolve():
        raise InputError("-o and --distance name the same file. Choose two.")
    if not is_generated_picture(picture := mask_picture_path(Path(output))):
        require_new_file(picture, (".png",))
    (row,) = rows_from_paths([Path(scan)], Path(mask) if mask else None)
    opened, lungs = read_scan_and_lungs(row)
    volumes = measure_lung_volumes(opened, lungs)
    opened.write(lungs, Path(output))
    save_mask_picture(plot_lung_mask(opened, lungs, row.name, volumes), picture)
    if distance:
        opened.write(chest_wall_distance(lungs, opened), Path(distance))
    return volumes


def mask_picture_path(mask: Path) -> Path:
    return mask.with_name(f"{scan_stem(mask)}.png")


def measure_lung_volumes(scan: Scan, lungs: LabelVolume) -> dict[str, Any]:
    """In mL, with `truncated` and `mask_in_doubt`."""
    parts = {"lung_ml": lungs, "right_ml": lungs == RIGHT_LUNG, "left_ml": lungs == LEFT_LUNG}
    volumes = {name: round(np.count_nonzero(part) * scan.voxel_ml, 1) for name, part in parts.items()}
    return volumes | compute_quality_flags(scan, lungs)


def require_new_file(path: Path, suffixes: tuple[str, ...]) -> None:
    if not path.name.endswith(suffixes):
        raise InputError(f"{path}: must end in {' or '.join(suffixes)}. Choose another name.")
    if path.exists():
        raise InputError(f"{path}: exists, and would be overwritten. Delete it, or choose another name.")


def write_measurements(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    write_csv(path, list(table.columns), table.astype(object).where(table.notna(), None).itertuples(index=False))
    return table
