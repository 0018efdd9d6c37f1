"""What INPUT can be: slides, folders of them, cohort tables and stores."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from wsi_ipf.core.errors import InputError, SlideError, refuse
from wsi_ipf.core.progress import Reporter, counted
from wsi_ipf.core.tables import TABLE_SUFFIXES
from wsi_ipf.pathology.cohort.image_folders import labelled_pictures
from wsi_ipf.pathology.cohort.table import Row, read_cohort, with_tiff_patches
from wsi_ipf.pathology.slides.base import MPP_RANGE
from wsi_ipf.pathology.slides.formats import (
    IMAGE_SUFFIXES,
    SLIDE_SUFFIXES,
    are_tiff_patches,
    is_dicom_slide,
    open_slide,
)
from wsi_ipf.workflow.artifacts import kind_of

# Results that can share their folder with the user's slides, and what is ours in them.
SHARED_KINDS, OWN_FOLDERS = ("study", "prediction", "evaluation", "audit", "feature files"), ("overlays", "work")
UNREADABLE_SUFFIXES = frozenset({".vsi", ".isyntax", ".kfb", ".sdpc", ".lif", ".nd2"})  # slides, so they fail by name

EXPORTED_TABLE = "cohort.csv"

Paths = Path | str | Sequence[Path | str]


def as_paths(inputs: Paths) -> list[Path]:
    return [Path(inputs)] if isinstance(inputs, Path | str) else [Path(path) for path in inputs]


def require_plausible_mpp(mpp: float | None) -> None:
    if mpp is not None and not MPP_RANGE[0] <= mpp <= MPP_RANGE[1]:
        raise InputError(f"--mpp is {mpp}. Give microns per pixel, from {MPP_RANGE[0]} to {MPP_RANGE[1]:g}.")


def gather(
    inputs: Paths,
    reporter: Reporter,
    *,
    roi: Path | str | None = None,
    scene: int | None = None,
    labelled: bool = False,
    scored: bool = False,
    class_folders: bool | None = None,
) -> tuple[list[Row], list[Path]]:
    """The images named, and the stores. `roi` and `scene` fill in what a table leaves empty.

    Pictures that are to be `scored` without labels are each a case, whatever their folder says of them.
    """
    paths = as_paths(inputs)
    refuse([f"{path} does not exist" for path in [*paths, *as_paths(roi or [])] if not path.exists()], "The input")
    rows, stores = [], []
    for path in paths:
        if kind_of(path) == "store":
            stores.append(path)
        elif table := table_of(path):
            listed, problems = read_cohort(table, labelled)
            refuse(problems, table)
            rows += listed
        else:
            images = images_in(path, reporter) if _is_folder(path) else [path]
            found = with_tiff_patches([Row(image) for image in images])
            if _is_folder(path) and found[0].ready_made and (labelled or not scored):
                found = with_tiff_patches(labelled_pictures(path, images, class_folders, reporter))
            if labelled and not any(row.label for row in found):
                raise InputError(f"{path}: has no labels. Give a cohort table, or a store that was tiled from one.")
            rows += found
    rows = with_tiff_patches(rows)  # files that were named one by one
    if roi and len(rows) != 1:
        raise InputError("--roi is for one slide. For several, use a table's `roi` column.")
    return [
        replace(row, roi=row.roi or (Path(roi) if roi else None), scene=scene if row.scene is None else row.scene)
        for row in rows
    ], stores


def table_of(path: Path) -> Path | None:
    if kind_of(path) == "export" and (path / EXPORTED_TABLE).is_file():
        return path / EXPORTED_TABLE
    return path if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES else None


def _is_folder(path: Path) -> bool:
    return path.is_dir() and path.suffix.lower() != ".zarr"


def files_in(folder: Path, above: frozenset[Path] = frozenset(), skip_unreadable: bool = False) -> list[Path]:
    """Files at any depth, leaving out hidden ones and this program's own results. A zarr image counts as a file."""
    if folder.resolve() in above:  # a link that leads back up
        return []
    if skip_unreadable and not (os.access(folder, os.R_OK | os.X_OK) and folder.is_dir()):  # such as lost+found
        return []
    kind, found = kind_of(folder), []
    if kind and above and kind not in SHARED_KINDS:
        return []
    for path in sorted(folder.iterdir()):
        if not (path.name.startswith(".") or (kind and path.name in OWN_FOLDERS)):
            found += files_in(path, above | {folder.resolve()}, skip_unreadable) if _is_folder(path) else [path]
    return found


def images_in(folder: Path, reporter: Reporter) -> list[Path]:
    files = files_in(folder)
    suffixes = SLIDE_SUFFIXES | UNREADABLE_SUFFIXES
    slides = [path for path in files if path.suffix.lower() in suffixes or is_dicom_slide(path)]
    pictures = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not slides and not pictures:
        raise InputError(f"{folder}: holds no slides, and no PNG or JPEG files. Check the path.")
    if are_tiff_patches(slides + pictures):
        return sorted(slides + pictures)
    if slides and pictures:
        reporter.say(f"Left out {counted(len(pictures), 'picture')} in {folder}: beside slides, they may be labels.")
    return _one_per_dicom_series(slides) or pictures


def _one_per_dicom_series(paths: Iterable[Path]) -> list[Path]:
    chosen: dict[object, Path] = {}
    for path in paths:
        identity = None
        if is_dicom_slide(path):
            try:
                with open_slide(path) as slide:
                    identity = slide.identity
            except SlideError:
                pass  # it is named when it is tiled
        chosen.setdefault(identity or path, path)
    return list(chosen.values())
