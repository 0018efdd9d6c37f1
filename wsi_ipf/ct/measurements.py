"""The command `ct lungs`: the lung mask of a scan and its volumes, which need no labels and no model."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wsi_ipf.core.arrays import LabelVolume, Mask
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.tables import write_csv
from wsi_ipf.ct.chest import compute_quality_flags
from wsi_ipf.ct.lungs import chest_wall_distance, read_scan_and_lungs
from wsi_ipf.ct.morphology import LEFT_LUNG, RIGHT_LUNG
from wsi_ipf.ct.plots import is_generated_picture, plot_lung_mask, save_mask_picture
from wsi_ipf.ct.scans.reader import scan_stem
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import rows_from_paths

OUTPUT_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha")


def segment_lungs(
    scan: Path | str, output: Path | str, *, distance: Path | str | None = None, mask: Path | str | None = None
) -> dict[str, Any]:
    """Write a label map of the right (1) and left (2) lung, with a PNG picture of it beside it.

    Args:
        scan: A DICOM folder or multi-frame file, or a NIfTI, NRRD or MetaImage file.
        output: A new `.nii.gz`, `.nii`, `.nrrd` or `.mha` file for the label map.
        distance: Another such file, for each lung voxel's distance from the chest wall in mm.
        mask: Your own lung mask on the scan's grid. It is only split into sides.

    Returns:
        The volumes `lung_ml`, `right_ml` and `left_ml`, and "yes" or "no" for `truncated` and `mask_in_doubt`.

    Raises:
        InputError: If an output file exists, or if the scan cannot be read, is no chest or has a wrong orientation.

    Example:
        >>> volumes = ct.segment_lungs("chest.nii.gz", "lungs.nii.gz")
        >>> volumes["truncated"]
        'no'
    """
    for path in filter(None, (output, distance)):
        require_new_file(Path(path), OUTPUT_SUFFIXES)
    if distance and Path(distance).resolve() == Path(output).resolve():
        raise InputError("-o and --distance name the same file. Choose two.")
    picture = mask_picture_path(Path(output))
    if not is_generated_picture(picture):
        require_new_file(picture, (".png",))

    (row,) = rows_from_paths([Path(scan)], Path(mask) if mask else None)
    chest, lungs = read_scan_and_lungs(row)
    volumes = measure_lung_volumes(chest, lungs)
    chest.write(lungs, Path(output))
    save_mask_picture(plot_lung_mask(chest, lungs, row.name, volumes), picture)
    if distance:
        chest.write(chest_wall_distance(lungs, chest), Path(distance))
    return volumes


def measure_lung_volumes(scan: Scan, lungs: LabelVolume) -> dict[str, Any]:
    """Return the volume in mL of both lungs and of each, with the quality flags `truncated` and `mask_in_doubt`."""
    masks = {"lung_ml": lungs, "right_ml": lungs == RIGHT_LUNG, "left_ml": lungs == LEFT_LUNG}
    volumes = {name: measure_volume_ml(mask, scan) for name, mask in masks.items()}
    return volumes | compute_quality_flags(scan, lungs)


def measure_volume_ml(mask: Mask | LabelVolume, scan: Scan) -> float:
    """Return the volume of the scan's voxels that a mask selects, rounded to 0.1 mL."""
    return round(np.count_nonzero(mask) * scan.voxel_ml, 1)


def mask_picture_path(mask: Path) -> Path:
    """Return the path of the picture that goes beside a lung mask."""
    return mask.with_name(f"{scan_stem(mask)}.png")


def require_new_file(path: Path, suffixes: tuple[str, ...]) -> None:
    """Raise InputError unless an output path has one of the suffixes and does not exist yet."""
    if not path.name.endswith(suffixes):
        raise InputError(f"{path}: must end in {' or '.join(suffixes)}. Choose another name.")
    if path.exists():
        raise InputError(f"{path}: exists, and would be overwritten. Delete it, or choose another name.")


def write_measurements(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Write a table as CSV, with an empty cell for each missing value, and return the table."""
    cells = table.astype(object).where(table.notna(), None)
    write_csv(path, list(table.columns), cells.itertuples(index=False))
    return table
