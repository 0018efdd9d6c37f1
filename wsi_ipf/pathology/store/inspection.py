"""Inspection of the input images and feature files, before any long work."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path

from wsi_ipf.core.digests import pixel_digest, sampled_file_digest
from wsi_ipf.core.errors import InputError, Message, Problem, SlideError, as_problem
from wsi_ipf.core.files import fit_file_name
from wsi_ipf.core.names import fold_case
from wsi_ipf.core.progress import pluralise
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.pathology.cohort.file_names import SlideFileMatcher
from wsi_ipf.pathology.cohort.inputs import list_input_files
from wsi_ipf.pathology.cohort.sources import (
    ImageFailure,
    InspectedImage,
    Inspection,
    duplicate_image_problems,
    inspect_rows,
    roi_class_problems,
)
from wsi_ipf.pathology.cohort.table import CohortRow
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store.feature_files import FEATURE_SUFFIX, FeatureFile, FeatureSpace
from wsi_ipf.pathology.store.index import is_same_scale
from wsi_ipf.pathology.store.sidecar import ExportSidecar, find_sidecar
from wsi_ipf.pathology.store.uniformity import mixed_scale_problems
from wsi_ipf.workflow.machines import DaskScheduler


@dataclass(frozen=True)
class ReadOptions:
    """The options of a command that tiles, other than the settings that its store records."""

    mpp: float | None = None
    roi: Path | str | None = None
    scene: int | None = None
    workers: int | None = None
    scheduler: DaskScheduler = None


def inspect_images(
    rows: Sequence[CohortRow], settings: TileSettings, mpp: float | None, workers: ThreadPool
) -> Inspection:
    """Open every image. `mpp` serves those whose scale neither their table, their file nor their export gives."""
    if settings.patch_px:  # it is the way to cut a TIFF slide that has no pixel size
        rows = [replace(row, tiff_patch=False) for row in rows]
    sidecars = cache(ExportSidecar.read)
    exported_um = {row: _exported_um(row.path, sidecars) for row in rows if row.ready_made}
    unscaled = {row for row, width in exported_um.items() if width is None}
    inspection = inspect_rows(
        [replace(row, mpp=mpp) if row in unscaled else row for row in rows], settings, workers, mpp
    )
    inspection.sources = [replace(source, exported_um=exported_um.get(source.row)) for source in inspection.sources]
    if mpp:
        inspection.notices += _use_of_mpp(mpp, inspection.sources, len(unscaled))
    inspection.notices += [
        Problem(
            source.row.path,
            f"using the table's {source.mpp} µm per pixel; the slide records {source.recorded_mpp}.",
            kind="pixel size overridden",
        )
        for source in inspection.sources
        if source.mpp and source.recorded_mpp and not is_same_scale(source.mpp, source.recorded_mpp)
    ]
    return inspection


def image_problems(inspection: Inspection, settings: TileSettings, known_classes: Sequence[str] = ()) -> list[Message]:
    """Return what stops any command from tiling these images: one listed twice, or a region class that none has.

    Args:
        inspection: The images.
        settings: How they are to be cut.
        known_classes: Region classes that other slides of the store or model had, which these therefore need not have.
    """
    return [*duplicate_image_problems(inspection.sources), *roi_class_problems(inspection, settings, known_classes)]


def training_image_problems(inspection: Inspection, settings: TileSettings, skip_failed: bool) -> list[Message]:
    """Return `image_problems`, and what stops learning: mixed scales and, unless skipped, images that failed."""
    problems = [*image_problems(inspection, settings), *mixed_scale_problems(inspection.sources)]
    if not skip_failed:
        problems += [problem.followed_by(" (--skip-failed would leave it out.)") for problem in inspection.problems]
    return problems


def _exported_um(path: Path, sidecars: Callable[[Path], ExportSidecar]) -> float | None:
    if not (found := find_sidecar(path)):
        return None
    sidecar, name = sidecars(found), path.resolve().relative_to(found.parent)
    try:
        origin = sidecar.origin(name, "") or sidecar.origin(name, pixel_digest(read_image(path)[0]))
    except SlideError:
        return None  # it is named when it is inspected or cut
    return origin.patch_um if origin else None


def _use_of_mpp(mpp: float, sources: Sequence[InspectedImage], pictures: int) -> list[str]:
    notices = []
    if pictures:
        notices.append(
            f"With --mpp, {pluralise(pictures, 'picture')} will be cut as slides at {mpp} µm per pixel. "
            "Leave it out for ready-made patches."
        )
    if own := [source.row.path.name for source in sources if source.mpp != mpp]:
        notices.append(
            f"--mpp {mpp} is ignored for {pluralise(len(own), 'image')} whose scale is known, such as {own[0]}. "
            "To override what a slide records, use a table's `mpp` column."
        )
    return notices


@dataclass(frozen=True, kw_only=True)
class FeatureSource(InspectedImage):
    """A slide that is known by its features. Its row's path need not exist."""

    file: FeatureFile
    slide: InspectedImage | None  # if it is at hand
    pixel_um: float | None  # from the table, the slide, the file or --mpp


def is_feature_file(path: Path) -> bool:
    return path.suffix.lower() == FEATURE_SUFFIX


def feature_file_stem(text: str) -> str:
    return fit_file_name(re.sub(r'^\.|[\\/:*?"<>|\x00-\x1f]', "_", text), spare_bytes=len(FEATURE_SUFFIX))


def qualified_feature_stem(path: Path, scene: int | None) -> str:
    """For slides that share a name."""
    name = feature_file_stem(f"{path.absolute().parent.name}-{path.stem}")
    return name if scene is None else feature_file_stem(f"{name}-scene-{scene}")


class FeatureFolder:
    """The feature files in a folder, at any depth."""

    def __init__(self, path: Path, cohort: Sequence[CohortRow]) -> None:
        if not path.is_dir():
            raise InputError(
                f"{path}: is not a folder. Give --features the folder that holds the {FEATURE_SUFFIX} files."
            )
        self.path, self.files = path, [file for file in list_input_files(path) if is_feature_file(file)]
        if not self.files:
            raise InputError(f"{path}: holds no {FEATURE_SUFFIX} file. Check the path; CLAM's are in `h5_files`.")
        self._namesakes = SlideFileMatcher(cohort)
        self._named = defaultdict(list)
        for file in self.files:
            self._named[fold_case(file.stem)].append(file)

    def find_file(self, row: CohortRow) -> Path:
        """By the slide's name, with or without its suffix. A case's ready-made patches share one file."""
        names = [
            qualified_feature_stem(row.path, row.scene),
            row.path.stem,
            row.path.name,
            feature_file_stem(row.path.stem),
        ]
        if row.ready_made:
            names.insert(0, feature_file_stem(row.case))
        named = [self._named.get(fold_case(name), []) for name in names]
        fitting = ([file for file in files if self._namesakes.is_match(row, file, self.path)] for files in named)
        found = next(filter(None, fitting), [])
        if len(found) > 1:  # STAMP repeats the slides' folders
            found = [file for file in found if row.path.match(f"{file.parent.relative_to(self.path)}/*")] or found
        if len(found) == 1:
            return found[0]
        if found:
            raise SlideError(
                row.problem(
                    f"{found[0]} and {found[1]} could both be its features.",
                    "Give --features the one folder.",
                    kind="two feature files",
                )
            )
        if namesake := next(chain.from_iterable(named), None):
            raise SlideError(
                row.problem(
                    f"{self.path} has no file for {row.path.parent.name}/{row.path.name}, as "
                    f"{namesake.relative_to(self.path)} may be another slide's.",
                    f"Extract it, or name its file {names[0]}{FEATURE_SUFFIX}.",
                    kind="feature file of a namesake",
                )
            )
        raise SlideError(
            row.problem(
                f"{self.path} has no {row.path.stem}{FEATURE_SUFFIX}.",
                "Extract it, or check its name.",
                kind="missing feature file",
            )
        )


def inspect_feature_files(
    rows: Sequence[CohortRow],
    folder: Path | None,
    settings: TileSettings,
    mpp: float | None,
    workers: ThreadPool,
    excluded: Sequence[CohortRow] = (),
) -> Inspection:
    """As `inspect_images`, but of each row's features: those in `folder`, or else the file that the row names.

    The table's `excluded` rows are not taken in, but their files must serve no other row.
    """
    inspection, listed = Inspection(rows), FeatureFolder(folder, [*rows, *excluded]) if folder else None
    by_file, sources = defaultdict(list), []
    for row in rows:
        try:
            names_its_file = is_feature_file(row.path) and row.path.exists()
            by_file[listed.find_file(row) if listed and not names_its_file else row.path].append(row)
        except SlideError as error:
            inspection.failed.append(ImageFailure(row, as_problem(error), [folder] if folder else []))
    for path, sharing in by_file.items():
        try:
            file = FeatureFile.open(path)
            for row in _rows_of(file, sharing):
                slide = _slide_at_hand(row, settings, workers, inspection)
                sources.append(_source(row, file, slide, mpp))
        except SlideError as error:
            named = [path, *(row.path for row in sharing[:2])]
            inspection.failed += [ImageFailure(row, as_problem(error), named) for row in sharing]
    inspection.sources += sources
    # A case's ready-made patches are now one row, which follows its table as the others do.
    inspection.rows = list(dict.fromkeys([*rows, *(source.row for source in sources)]))
    if unplaced := [source.file.path for source in sources if source.file.unit == "um" and not source.pixel_um]:
        inspection.notices.append(
            f"No overlay is drawn for {pluralise(len(unplaced), 'file')}, such as {unplaced[0]}: the coordinates are "
            "in microns, so they need the slide, or its pixel size from --mpp or a table's `mpp` column."
        )
    return inspection


def _rows_of(file: FeatureFile, rows: Sequence[CohortRow]) -> Sequence[CohortRow]:
    """The rows of a case's ready-made patches become one."""
    if not (file.origin and file.origin.pictures) or any(is_feature_file(row.path) for row in rows):
        if len({row.image for row in rows}) > 1:
            raise SlideError(
                Problem(
                    file.path,
                    f"would serve both {rows[0].path} and {rows[1].path}.",
                    "Name each one's file with its folder, as in "
                    f"{qualified_feature_stem(rows[0].path, rows[0].scene)}{FEATURE_SUFFIX}.",
                    kind="shared feature file",
                )
            )
        return rows
    if len({row.case for row in rows}) > 1 or sorted(row.path.name for row in rows) != sorted(file.origin.pictures):
        raise SlideError(
            Problem(
                file.path,
                f"holds the features of other patches than those listed for case {rows[0].case}.",
                "Run `wsi-ipf features` on this table.",
                kind="features of other patches",
            )
        )
    return [replace(rows[0], path=file.path)]


def _slide_at_hand(
    row: CohortRow, settings: TileSettings, workers: ThreadPool, inspection: Inspection
) -> InspectedImage | None:
    if row.ready_made or is_feature_file(row.path) or not row.path.exists():
        return None
    # Nothing is cut, so any width in pixels will do, and it needs no pixel size.
    found = inspect_rows([row], settings.model_copy(update={"patch_px": 4}), workers)
    inspection.classes |= found.classes
    if found.problems and row.roi:
        raise SlideError(found.problems[0])
    inspection.notices += [problem.followed_by(" Its features are used without it.") for problem in found.problems]
    return next(iter(found.sources), None)


def _source(row: CohortRow, file: FeatureFile, slide: InspectedImage | None, mpp: float | None) -> FeatureSource:
    origin = file.origin
    if origin and slide and not set(slide.digests) <= set(origin.lineage.get("sources", ())):
        raise SlideError(
            Problem(
                file.path,
                f"was made from another slide than {row.path}.",
                "Run `wsi-ipf features` again.",
                kind="features of another slide",
            )
        )
    if row.roi and not slide and not (origin and origin.in_regions):
        raise SlideError(
            Problem(
                row.path,
                f"is needed to place the regions of {row.roi}.",
                "Provide it, or empty `roi`.",
                kind="slide needed for regions",
            )
        )
    return FeatureSource(
        row,
        (sampled_file_digest(file.path), *(slide.digests if slide else ())),
        file.path.stat().st_mtime_ns,
        regions=slide.regions if slide else None,
        exported_um=file.space.patch_um,
        file=file,
        slide=slide,
        pixel_um=(origin and origin.mpp) or row.mpp or (slide and slide.mpp) or mpp,
    )


def feature_space_problems(sources: Iterable[InspectedImage], expected: FeatureSpace | None = None) -> list[Problem]:
    """Files whose features cannot be compared with a model's, or else with those of the files before them."""
    whose, problems = "the model's features" if expected else "", []
    for file in (source.file for source in sources if isinstance(source, FeatureSource)):
        expected, whose = expected or file.space, whose or str(file.path)
        if difference := file.space.describe_difference(expected):
            problems.append(
                Problem(
                    file.path,
                    f"{file.path} has {difference} like {whose}",
                    "extract all features alike",
                    kind="unlike features",
                    inline=True,
                )
            )
        else:
            expected = expected.fill_missing_from(file.space)
    return problems
