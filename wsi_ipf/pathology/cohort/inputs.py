"""Resolve a command's inputs: slides, folders of slides or labelled images, cohort tables and stores."""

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

# Results that can share their folder with the user's slides, and what is ours in them.
SHARED_KINDS, OWN_FOLDERS = ("study", "prediction", "evaluation", "audit", "feature files"), ("overlays", "work")
UNREADABLE_SUFFIXES = frozenset({".vsi", ".isyntax", ".kfb", ".sdpc", ".lif", ".nd2"})  # slides, so they fail by name

EXPORTED_TABLE = "cohort.csv"

InputPaths = Path | str | Sequence[Path | str]

METADATA_CSV = "metadata.csv"
MAX_CLASSES = 12
# Folders that are named so hold a patient, a slide or a split of the data.
NOT_A_CLASS = re.compile(
    r"\d|^(patient|case|subject|donor|biopsy|specimen|sample|slide|scan|block|batch|site|fold|train|test|valid)"
    r"|^(pt|val|dev|images|patches|tiles|data)(?![a-z])"
)


def as_paths(inputs: InputPaths) -> list[Path]:
    return [Path(inputs)] if isinstance(inputs, Path | str) else [Path(path) for path in inputs]


def require_plausible_mpp(mpp: float | None) -> None:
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
    """The images named, and the stores. `roi` and `scene` fill in what a table leaves empty.

    Pictures that are to be `scored` without labels are each a case, whatever their folder says of them.
    """
    paths = as_paths(inputs)
    raise_if_problems(
        [
            Problem(path, f"{path} does not exist", kind="missing input", inline=True)
            for path in [*paths, *as_paths(roi or [])]
            if not path.exists()
        ],
        "The input",
    )
    rows, stores = [], []
    for path in paths:
        if artifact_kind(path) == "store":
            stores.append(path)
        elif table := find_cohort_table(path):
            listed, problems = read_cohort(table, labelled)
            raise_if_problems(problems, table)
            rows += listed
        else:
            images = find_images(path, reporter) if _is_folder(path) else [path]
            found = flag_tiff_patches([CohortRow(image) for image in images])
            if _is_folder(path) and found[0].ready_made and (labelled or not scored):
                found = flag_tiff_patches(_read_image_folder(path, images, class_folders, reporter))
            if labelled and not any(row.label for row in found):
                raise InputError(f"{path}: has no labels. Give a cohort table, or a store that was tiled from one.")
            rows += found
    rows = flag_tiff_patches(rows)  # files that were named one by one
    if roi and len(rows) != 1:
        raise InputError("--roi is for one slide. For several, use a table's `roi` column.")
    return [
        replace(row, roi=row.roi or (Path(roi) if roi else None), scene=scene if row.scene is None else row.scene)
        for row in rows
    ], stores


def find_cohort_table(path: Path) -> Path | None:
    if artifact_kind(path) == "export" and (path / EXPORTED_TABLE).is_file():
        return path / EXPORTED_TABLE
    return path if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES else None


def _is_folder(path: Path) -> bool:
    return path.is_dir() and path.suffix.lower() != ".zarr"


def list_input_files(folder: Path, above: frozenset[Path] = frozenset(), skip_unreadable: bool = False) -> list[Path]:
    """Files at any depth, leaving out hidden ones and this program's own results. A zarr image counts as a file."""
    if folder.resolve() in above:  # a link that leads back up
        return []
    if skip_unreadable and not (os.access(folder, os.R_OK | os.X_OK) and folder.is_dir()):  # such as lost+found
        return []
    kind, found = artifact_kind(folder), []
    if kind and above and kind not in SHARED_KINDS:
        return []
    for path in sorted(folder.iterdir()):
        if not (path.name.startswith(".") or (kind and path.name in OWN_FOLDERS)):
            found += list_input_files(path, above | {folder.resolve()}, skip_unreadable) if _is_folder(path) else [path]
    return found


def find_images(folder: Path, reporter: Reporter) -> list[Path]:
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


def _read_image_folder(
    folder: Path, pictures: Sequence[Path], class_folders: bool | None, reporter: Reporter
) -> list[CohortRow]:
    """Labelled by metadata.csv, or else by folder. With `class_folders` None, only where the folders look like classes.

    Nothing says whose most such pictures are, so those of a label share one case that is marked as no patient.
    """
    rows = _by_metadata(folder, pictures, reporter) or _by_folder(folder, pictures, class_folders, reporter)
    rows = unify_row_spellings(rows)
    if caseless := sum(1 for row in rows if row.label and not row.case):
        reporter.say(
            f"{folder} names no patient for {pluralise(caseless, 'picture')}. "
            "They can be trained on, but not scored in a study or by `evaluate`."
        )
    return [replace(row, case=f"{NO_CASE} {row.label}") if row.label and not row.case else row for row in rows]


def _by_metadata(folder: Path, pictures: Sequence[Path], reporter: Reporter) -> list[CohortRow]:
    """One file at the top, or one in the folder of each split."""
    tables = [folder / METADATA_CSV] if (folder / METADATA_CSV).is_file() else sorted(folder.glob(f"*/{METADATA_CSV}"))
    rows: list[CohortRow] = []
    for table in tables:
        try:
            rows += _listed_in(table)
            reporter.say(f"Took the labels from {table}.")
        except MissingColumnError as error:
            reporter.say(f"Took no labels from {error}")
    listed = {row.path.resolve() for row in rows}
    if rows and (unlisted := [path for path in pictures if path.resolve() not in listed]):
        reporter.say(
            f"Left out {pluralise(len(unlisted), 'picture')} that no {METADATA_CSV} lists, such as {unlisted[0]}."
        )
    return rows


def _listed_in(table: Path) -> list[CohortRow]:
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


def _by_folder(
    folder: Path, pictures: Sequence[Path], class_folders: bool | None, reporter: Reporter
) -> list[CohortRow]:
    places = [path.relative_to(folder).parts[:-1] for path in pictures]
    names = sorted({place[0] for place in places if place})
    shown = ", ".join(names[:MAX_CLASSES])
    if class_folders and not all(places):
        raise InputError(f"{pictures[places.index(())]}: is in no class's folder. Move it, or drop --class-folders.")
    if class_folders or (class_folders is None and _look_like_classes(names) and {len(p) for p in places} == {1}):
        reporter.say(
            f"Took the folders in {folder} as labels: {shown}. If they are not, use `tile --no-class-folders`."
        )
        return [
            CohortRow(path, label=normalise_unicode(place[0])) for path, place in zip(pictures, places, strict=True)
        ]
    if names and class_folders is None:
        reporter.say(
            f"The pictures in {folder} are left unlabelled, as its folders ({shown}) may not be classes. "
            "If they are, use `tile --class-folders`."
        )
    return [CohortRow(path) for path in pictures]


def _look_like_classes(names: Sequence[str]) -> bool:
    only_letters = all(len(name) == 1 for name in names)
    few = 2 <= len(names) <= MAX_CLASSES
    return few and not only_letters and not any(NOT_A_CLASS.search(name.casefold()) for name in names)
