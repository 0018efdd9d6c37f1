"""A command's inputs: slides, folders of slides or of labelled pictures, cohort tables and stores.

A folder of pictures is labelled as Hugging Face or torchvision reads one: by metadata.csv, or by its sub-folders.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from wsi_ipf.core.errors import InputError, Problem, SlideError, raise_if_problems
from wsi_ipf.core.files import resolve_user_path
from wsi_ipf.core.names import normalise_unicode
from wsi_ipf.core.progress import Reporter, pluralise
from wsi_ipf.core.tables import TABLE_SUFFIXES, MissingColumnError, read_table
from wsi_ipf.pathology.cohort.table import NO_CASE, CohortRow, flag_tiff_patches, read_cohort, unify_row_spellings
from wsi_ipf.pathology.slides.base import MPP_RANGE
from wsi_ipf.pathology.slides.formats import (
    IMAGE_SUFFIXES,
    SLIDE_SUFFIXES,
    is_dicom_slide,
    is_tiff_patch_set,
    open_slide,
)
from wsi_ipf.workflow.artifacts import artifact_kind

InputPaths = Path | str | Sequence[Path | str]

# Results that can share their folder with the user's slides, and the sub-folders that wsi-ipf writes in them.
SHARED_KINDS = ("study", "prediction", "evaluation", "audit", "feature files")
RESULT_FOLDERS = ("overlays", "work")
UNREADABLE_SUFFIXES = frozenset({".vsi", ".isyntax", ".kfb", ".sdpc", ".lif", ".nd2"})  # slides, so they fail by name

EXPORTED_TABLE = "cohort.csv"
METADATA_CSV = "metadata.csv"
MAX_CLASSES = 12
# Folders that are named so hold a patient, a slide or a split of the data.
NOT_A_CLASS = re.compile(
    r"\d|^(patient|case|subject|donor|biopsy|specimen|sample|slide|scan|block|batch|site|fold|train|test|valid)"
    r"|^(pt|val|dev|images|patches|tiles|data)(?![a-z])"
)


def as_paths(inputs: InputPaths) -> list[Path]:
    """Return one path or several as a list."""
    return [Path(inputs)] if isinstance(inputs, Path | str) else [Path(path) for path in inputs]


def require_plausible_mpp(mpp: float | None) -> None:
    """Raise `InputError` if `--mpp` is given and lies outside `MPP_RANGE`."""
    if mpp is not None and not MPP_RANGE[0] <= mpp <= MPP_RANGE[1]:
        raise InputError(f"--mpp is {mpp}. Give microns per pixel, from {MPP_RANGE[0]} to {MPP_RANGE[1]:g}.")


def resolve_inputs(
    inputs: InputPaths,
    reporter: Reporter,
    *,
    roi: Path | str | None = None,
    scene: int | None = None,
    labelled: bool = False,
    scored: bool = False,
    class_folders: bool | None = None,
) -> tuple[list[CohortRow], list[Path]]:
    """Return a row for each image that the inputs name, and the paths of those that are stores.

    Args:
        inputs: Slides, pictures, folders of them, cohort tables, exports or stores.
        reporter: Is told what was left out, and where labels were taken from.
        roi: The region file of the only slide, unless its table gives one.
        scene: The scene of each image whose table gives none.
        labelled: Whether the images must have labels.
        scored: Whether the images are to be scored. Unless `labelled`, each picture is then a case of its own,
            whatever its folder says of it.
        class_folders: Whether the names of folders of pictures are labels. If None, they are if they look like classes.

    Raises:
        InputError: An input is missing, a table has problems, or labels are lacking.
    """
    paths = as_paths(inputs)
    missing = [path for path in [*paths, *as_paths(roi or [])] if not path.exists()]
    problems = [Problem(path, f"{path} does not exist", kind="missing input", inline=True) for path in missing]
    raise_if_problems(problems, "The input")

    rows = []
    stores = []
    for path in paths:
        if artifact_kind(path) == "store":
            stores.append(path)
        elif table := find_cohort_table(path):
            table_rows, table_problems = read_cohort(table, labelled=labelled)
            raise_if_problems(table_problems, table)
            rows += table_rows
        else:
            images = find_images(path, reporter) if _is_folder(path) else [path]
            image_rows = flag_tiff_patches([CohortRow(image) for image in images])
            if _is_folder(path) and image_rows[0].ready_made and (labelled or not scored):
                image_rows = flag_tiff_patches(_read_image_folder(path, images, class_folders, reporter))
            if labelled and not any(row.label for row in image_rows):
                raise InputError(f"{path}: has no labels. Give a cohort table, or a store that was tiled from one.")
            rows += image_rows
    rows = flag_tiff_patches(rows)  # files that were named one by one

    if roi and len(rows) != 1:
        raise InputError("--roi is for one slide. For several, use a table's `roi` column.")
    default_roi = Path(roi) if roi else None
    rows = [replace(row, roi=row.roi or default_roi, scene=scene if row.scene is None else row.scene) for row in rows]
    return rows, stores


def find_cohort_table(path: Path) -> Path | None:
    """Return the path if it is a table, or an export's table if it is an export. Otherwise return None."""
    if artifact_kind(path) == "export" and (path / EXPORTED_TABLE).is_file():
        return path / EXPORTED_TABLE
    return path if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES else None


def _is_folder(path: Path) -> bool:
    """Return whether the path is a folder, other than a zarr image."""
    return path.is_dir() and path.suffix.lower() != ".zarr"


def list_input_files(folder: Path, above: frozenset[Path] = frozenset(), searching: bool = False) -> list[Path]:
    """List the files at any depth, without hidden ones and wsi-ipf's own results. A zarr image counts as a file.

    Args:
        folder: The folder to search.
        above: The resolved folders that the recursion has passed through.
        searching: Whether a known slide is sought. A folder that may not be read is then passed over, in place of
            failing, and the folders that wsi-ipf wrote are searched too, but for stores.
    """
    if folder.resolve() in above:  # a link that leads back up
        return []
    if searching and not (os.access(folder, os.R_OK | os.X_OK) and folder.is_dir()):  # such as lost+found
        return []
    kind = artifact_kind(folder)
    is_skipped = kind == "store" if searching else kind and kind not in SHARED_KINDS
    if above and is_skipped:
        return []
    files = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (kind and path.name in RESULT_FOLDERS):
            continue
        if _is_folder(path):
            files += list_input_files(path, above | {folder.resolve()}, searching)
        else:
            files.append(path)
    return files


def find_images(folder: Path, reporter: Reporter) -> list[Path]:
    """Return a folder's slides, or its pictures if it has no slides. Raises `InputError` if it has neither."""
    files = list_input_files(folder)
    suffixes = SLIDE_SUFFIXES | UNREADABLE_SUFFIXES
    slides = [path for path in files if path.suffix.lower() in suffixes or is_dicom_slide(path)]
    pictures = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not slides and not pictures:
        raise InputError(f"{folder}: holds no slides, and no PNG or JPEG files. Check the path.")
    if is_tiff_patch_set(slides + pictures):
        return sorted(slides + pictures)
    if slides and pictures:
        reporter.say(f"Left out {pluralise(len(pictures), 'picture')} in {folder}: beside slides, they may be labels.")
    return _one_per_dicom_series(slides) or pictures


def _one_per_dicom_series(paths: Iterable[Path]) -> list[Path]:
    """Return the paths with only the first file of each DICOM slide."""
    first_files: dict[object, Path] = {}
    for path in paths:
        identity = None
        if is_dicom_slide(path):
            try:
                with open_slide(path) as slide:
                    identity = slide.identity
            except SlideError:
                pass  # it is named when it is tiled
        first_files.setdefault(identity or path, path)
    return list(first_files.values())


def _read_image_folder(
    folder: Path, pictures: Sequence[Path], class_folders: bool | None, reporter: Reporter
) -> list[CohortRow]:
    """Return rows for a folder's pictures, labelled by metadata.csv or else by their folders.

    Nothing says whose most such pictures are, so those of a label share one case that is marked as no patient.
    """
    rows = _label_by_metadata(folder, pictures, reporter) or _label_by_folder(folder, pictures, class_folders, reporter)
    rows = unify_row_spellings(rows)
    caseless = sum(1 for row in rows if row.label and not row.case)
    if caseless:
        reporter.say(
            f"{folder} names no patient for {pluralise(caseless, 'picture')}. "
            "They can be trained on, but not scored in a study or by `evaluate`."
        )
    return [replace(row, case=f"{NO_CASE} {row.label}") if row.label and not row.case else row for row in rows]


def _label_by_metadata(folder: Path, pictures: Sequence[Path], reporter: Reporter) -> list[CohortRow]:
    """Return the rows of the metadata.csv at the top, or else of those in the folder of each split."""
    tables = [folder / METADATA_CSV] if (folder / METADATA_CSV).is_file() else sorted(folder.glob(f"*/{METADATA_CSV}"))
    rows: list[CohortRow] = []
    for table in tables:
        try:
            rows += _read_metadata_rows(table)
            reporter.say(f"Took the labels from {table}.")
        except MissingColumnError as error:
            reporter.say(f"Took no labels from {error}")
    listed = {row.path.resolve() for row in rows}
    unlisted = [path for path in pictures if path.resolve() not in listed]
    if rows and unlisted:
        reporter.say(
            f"Left out {pluralise(len(unlisted), 'picture')} that no {METADATA_CSV} lists, such as {unlisted[0]}."
        )
    return rows


def _read_metadata_rows(table: Path) -> list[CohortRow]:
    """Read a metadata.csv. Raises `InputError` if a file that it lists is missing."""
    resolved = table.resolve()
    rows = [
        CohortRow(
            resolve_user_path(table.parent, cells["file_name"]),
            normalise_unicode(cells["case"]),
            normalise_unicode(cells["label"]),
            site=normalise_unicode(cells["site"]),
            line=line,
            table=resolved,
        )
        for line, cells in read_table(table, ("file_name", "label"), ("case", "site"))
    ]
    missing = [row for row in rows if not row.path.is_file()]
    raise_if_problems(
        [
            row.problem(f"{row.path} is no file", "`file_name` is relative to the table", kind="missing file_name")
            for row in missing
        ],
        table,
    )
    return rows


def _label_by_folder(
    folder: Path, pictures: Sequence[Path], class_folders: bool | None, reporter: Reporter
) -> list[CohortRow]:
    """Return rows that are labelled by their top folder, if `class_folders` says so or those look like classes."""
    subfolders = [path.relative_to(folder).parts[:-1] for path in pictures]
    names = sorted({parts[0] for parts in subfolders if parts})
    shown = ", ".join(names[:MAX_CLASSES])
    if class_folders and not all(subfolders):
        raise InputError(
            f"{pictures[subfolders.index(())]}: is in no class's folder. Move it, or drop --class-folders."
        )
    is_one_level = {len(parts) for parts in subfolders} == {1}
    if class_folders or (class_folders is None and is_one_level and _look_like_classes(names)):
        reporter.say(
            f"Took the folders in {folder} as labels: {shown}. If they are not, use `tile --no-class-folders`."
        )
        return [
            CohortRow(path, label=normalise_unicode(parts[0])) for path, parts in zip(pictures, subfolders, strict=True)
        ]
    if names and class_folders is None:
        reporter.say(
            f"The pictures in {folder} are left unlabelled, as its folders ({shown}) may not be classes. "
            "If they are, use `tile --class-folders`."
        )
    return [CohortRow(path) for path in pictures]


def _look_like_classes(names: Sequence[str]) -> bool:
    """Return whether these few folder names seem to be classes, and not patients, slides or splits."""
    only_letters = all(len(name) == 1 for name in names)
    few = 2 <= len(names) <= MAX_CLASSES
    return few and not only_letters and not any(NOT_A_CLASS.search(name.casefold()) for name in names)
