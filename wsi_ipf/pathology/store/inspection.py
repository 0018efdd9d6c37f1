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
from wsi_ipf.pathology.store.feature_files import (
    FEATURE_SUFFIX,
    FeatureFile,
    FeatureSpace,
    describe_unstated_geometry,
    is_feature_file,
    select_feature_files,
)
from wsi_ipf.pathology.store.index import is_same_scale
from wsi_ipf.pathology.store.sidecar import ExportSidecar, find_sidecar
from wsi_ipf.pathology.store.uniformity import mixed_scale_problems
from wsi_ipf.workflow.machines import DaskScheduler


@dataclass(frozen=True)
class ReadOptions:
    """The options of a command that tiles, other than the settings that its store records. See `tile`."""

    mpp: float | None = None
    roi: Path | str | None = None
    scene: int | None = None
    workers: int | None = None
    scheduler: DaskScheduler = None


def inspect_images(
    rows: Sequence[CohortRow], settings: TileSettings, mpp: float | None, workers: ThreadPool
) -> Inspection:
    """Decide whether each image is a slide or a ready-made patch and at what scale, and then inspect it.

    Commands call this. It leaves opening the files to `inspect_rows`, and adds what exports record of their patches'
    width, and notices about the pixel sizes that were used.

    Args:
        rows: The images.
        settings: How they are to be cut.
        mpp: The pixel size of images for which neither their table, their file nor their export gives a scale.
        workers: Threads to read with.
    """
    if settings.patch_px:  # it is the way to cut a TIFF slide that has no pixel size
        rows = [replace(row, tiff_patch=False) for row in rows]
    read_sidecar = cache(ExportSidecar.read)
    exported_um = {row: _read_exported_um(row.path, read_sidecar) for row in rows if row.ready_made}
    unscaled = {row for row, width in exported_um.items() if width is None}
    rows = [replace(row, mpp=mpp) if row in unscaled else row for row in rows]

    inspection = inspect_rows(rows, settings, workers, mpp)
    inspection.sources = [replace(source, exported_um=exported_um.get(source.row)) for source in inspection.sources]
    if mpp:
        inspection.notices += _mpp_notices(mpp, inspection.sources, picture_count=len(unscaled))
    for source in inspection.sources:
        if source.mpp and source.recorded_mpp and not is_same_scale(source.mpp, source.recorded_mpp):
            cause = f"using the table's {source.mpp} µm per pixel; the slide records {source.recorded_mpp}."
            inspection.notices.append(Problem(source.row.path, cause, kind="pixel size overridden"))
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


def _read_exported_um(path: Path, read_sidecar: Callable[[Path], ExportSidecar]) -> float | None:
    """Return the width in microns that a patch's export records, if it has an export and that has a width."""
    sidecar_path = find_sidecar(path)
    if not sidecar_path:
        return None
    sidecar = read_sidecar(sidecar_path)
    name = path.resolve().relative_to(sidecar_path.parent)
    try:
        origin = sidecar.origin(name, pixel_digest="")  # its name usually suffices, and spares reading it
        if not origin:
            pixels, _ = read_image(path)
            origin = sidecar.origin(name, pixel_digest(pixels))
    except SlideError:
        return None  # it is named when it is inspected or cut
    return origin.patch_um if origin else None


def _mpp_notices(mpp: float, sources: Sequence[InspectedImage], picture_count: int) -> list[str]:
    """Say which pictures `--mpp` turns into slides, and which images ignore it."""
    notices = []
    if picture_count:
        notices.append(
            f"With --mpp, {pluralise(picture_count, 'picture')} will be cut as slides at {mpp} µm per pixel. "
            "Leave it out for ready-made patches."
        )
    ignored = [source.row.path.name for source in sources if source.mpp != mpp]
    if ignored:
        notices.append(
            f"--mpp {mpp} is ignored for {pluralise(len(ignored), 'image')} whose scale is known, "
            f"such as {ignored[0]}. To override what a slide records, use a table's `mpp` column."
        )
    return notices


@dataclass(frozen=True, kw_only=True)
class FeatureSource(InspectedImage):
    """A slide that is known by its features. Its row's path need not exist."""

    file: FeatureFile
    slide: InspectedImage | None  # if it is at hand
    pixel_um: float | None  # from the table, the slide, the file or --mpp


def feature_file_stem(text: str) -> str:
    """Return a slide's name or a case's id as a stem that any file system takes."""
    return fit_file_name(re.sub(r'^\.|[\\/:*?"<>|\x00-\x1f]', "_", text), spare_bytes=len(FEATURE_SUFFIX))


def qualified_feature_stem(path: Path, scene: int | None) -> str:
    """Return a feature file's stem with the slide's folder and scene, for slides that share a name."""
    name = feature_file_stem(f"{path.absolute().parent.name}-{path.stem}")
    return name if scene is None else feature_file_stem(f"{name}-scene-{scene}")


class FeatureFolder:
    """The feature files in a folder, at any depth.

    Args:
        path: The folder. `InputError` is raised unless it holds a feature file.
        cohort: All the rows, so that no slide is given another's file.
    """

    def __init__(self, path: Path, cohort: Sequence[CohortRow]) -> None:
        if not path.is_dir():
            raise InputError(
                f"{path}: is not a folder. Give --features the folder that holds the {FEATURE_SUFFIX} files."
            )
        self.path = path
        self.files = select_feature_files(list_input_files(path))
        if not self.files:
            raise InputError(
                f"{path}: holds no {FEATURE_SUFFIX} file of features, and no .pt file that has its {FEATURE_SUFFIX} "
                "beside it. Check the path; CLAM's are in `h5_files`."
            )
        self._matcher = SlideFileMatcher(cohort)
        self._by_stem = defaultdict(list)
        for file in self.files:
            self._by_stem[fold_case(file.stem)].append(file)

    def find_file(self, row: CohortRow) -> Path:
        """Find a row's file by the slide's name, with or without its suffix. A case's ready-made patches share one.

        Raises:
            SlideError: There is no such file, there are several, or the file may be another slide's.
        """
        stems = [
            qualified_feature_stem(row.path, row.scene),
            row.path.stem,
            row.path.name,
            feature_file_stem(row.path.stem),
        ]
        if row.ready_made:
            stems.insert(0, feature_file_stem(row.case))
        candidates_by_stem = [self._by_stem.get(fold_case(stem), []) for stem in stems]
        for candidates in candidates_by_stem:
            matches = [file for file in candidates if self._matcher.is_match(row, file, self.path)]
            if matches:
                return self._choose_match(row, matches)

        namesake = next(chain.from_iterable(candidates_by_stem), None)
        if namesake:
            cause = (
                f"{self.path} has no file for {row.path.parent.name}/{row.path.name}, as "
                f"{namesake.relative_to(self.path)} may be another slide's."
            )
            remedy = f"Extract it, or name its file {stems[0]}{FEATURE_SUFFIX}."
            raise SlideError(row.problem(cause, remedy, kind="feature file of a namesake"))
        cause = f"{self.path} has no {row.path.stem}{FEATURE_SUFFIX}."
        raise SlideError(row.problem(cause, "Extract it, or check its name.", kind="missing feature file"))

    def _choose_match(self, row: CohortRow, matches: Sequence[Path]) -> Path:
        """Return the only match, or the only one whose folders repeat the slide's, as STAMP's do."""
        if len(matches) > 1:
            mirrored = [file for file in matches if row.path.match(f"{file.parent.relative_to(self.path)}/*")]
            matches = mirrored or matches
        if len(matches) > 1:
            cause = f"{matches[0]} and {matches[1]} could both be its features."
            raise SlideError(row.problem(cause, "Give --features the one folder.", kind="two feature files"))
        return matches[0]


def inspect_feature_files(
    rows: Sequence[CohortRow],
    folder: Path | None,
    settings: TileSettings,
    mpp: float | None,
    workers: ThreadPool,
    excluded: Sequence[CohortRow] = (),
) -> Inspection:
    """Find and check each row's feature file, and its slide if that is at hand.

    Args:
        rows: The slides, which need not exist.
        folder: Where to look for their files. If None, each row must name its feature file itself.
        settings: Chooses the region classes.
        mpp: The pixel size of slides for which nothing else gives one.
        workers: Threads to read with.
        excluded: Rows of the table that are not taken in, but whose files must serve no other row.

    Returns:
        An inspection whose sources are `FeatureSource`s.
    """
    inspection = Inspection(rows)
    feature_folder = FeatureFolder(folder, [*rows, *excluded]) if folder else None
    rows_by_file = defaultdict(list)
    for row in rows:
        try:
            names_its_file = is_feature_file(row.path) and row.path.exists()
            path = feature_folder.find_file(row) if feature_folder and not names_its_file else row.path
            rows_by_file[path].append(row)
        except SlideError as error:
            inspection.failed.append(ImageFailure(row, as_problem(error), [folder] if folder else []))

    sources = []
    for path, file_rows in rows_by_file.items():
        try:
            file = FeatureFile.open(path)
            for row in _rows_served_by(file, file_rows):
                slide = _inspect_slide_if_present(row, settings, workers, inspection)
                sources.append(_make_feature_source(row, file, slide, mpp))
        except SlideError as error:
            related_paths = [path, *(row.path for row in file_rows[:2])]
            inspection.failed += [ImageFailure(row, as_problem(error), related_paths) for row in file_rows]
    inspection.sources += sources
    # A case's ready-made patches are now one row, which follows its table as the others do.
    inspection.rows = list(dict.fromkeys([*rows, *(source.row for source in sources)]))

    unplaced = [source.file.path for source in sources if source.file.unit == "um" and not source.pixel_um]
    if unplaced:
        inspection.notices.append(
            f"No overlay is drawn for {pluralise(len(unplaced), 'file')}, such as {unplaced[0]}: the coordinates are "
            "in microns, so they need the slide, or its pixel size from --mpp or a table's `mpp` column."
        )
    inspection.notices += describe_unstated_geometry([source.file for source in sources])
    inspection.notices += _describe_unchecked_widths(sources)
    return inspection


def _describe_unchecked_widths(sources: Sequence[FeatureSource]) -> list[str]:
    """Return a notice if patches differ in their width in pixels, and nothing says whether they do in microns."""
    unscaled = [source.file for source in sources if not (source.pixel_um or source.file.space.patch_um)]
    paths = {file.cell_px: file.path for file in unscaled if file.cell_px and not file.space.magnification}
    if len(paths) < 2:
        return []
    narrow, wide = (f"{width} px wide in {paths[width]}" for width in (min(paths), max(paths)))
    return [
        f"Patches are {narrow}, and {wide}. Only scans of different magnification can explain that; to have it "
        "checked, give the slides, or their pixel sizes in a table's `mpp` column."
    ]


def _rows_served_by(file: FeatureFile, rows: Sequence[CohortRow]) -> Sequence[CohortRow]:
    """Check that the file can serve these rows, and return them. A case's ready-made patches become one row."""
    pictures = file.origin.pictures if file.origin else ()
    if not pictures or any(is_feature_file(row.path) for row in rows):
        if len({row.image_key for row in rows}) > 1:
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
    if len({row.case for row in rows}) > 1 or sorted(row.path.name for row in rows) != sorted(pictures):
        raise SlideError(
            Problem(
                file.path,
                f"holds the features of other patches than those listed for case {rows[0].case}.",
                "Run `wsi-ipf features` on this table.",
                kind="features of other patches",
            )
        )
    return [replace(rows[0], path=file.path)]


def _inspect_slide_if_present(
    row: CohortRow, settings: TileSettings, workers: ThreadPool, inspection: Inspection
) -> InspectedImage | None:
    """Inspect the row's slide if it is at hand, and add its region classes and notices to `inspection`."""
    if row.ready_made or is_feature_file(row.path) or not row.path.exists():
        return None
    # Nothing is cut, so any width in pixels will do, and it needs no pixel size.
    slide_inspection = inspect_rows([row], settings.model_copy(update={"patch_px": 4}), workers)
    inspection.classes |= slide_inspection.classes
    if slide_inspection.problems and row.roi:
        raise SlideError(slide_inspection.problems[0])
    inspection.notices += [
        problem.followed_by(" Its features are used without it.") for problem in slide_inspection.problems
    ]
    return next(iter(slide_inspection.sources), None)


def _make_feature_source(
    row: CohortRow, file: FeatureFile, slide: InspectedImage | None, mpp: float | None
) -> FeatureSource:
    """Pair a feature file with its row and slide, after checking that they belong together."""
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
    recorded_mpp = origin.mpp if origin else None
    slide_mpp = slide.mpp if slide else None
    slide_digests = slide.digests if slide else ()
    return FeatureSource(
        row,
        digests=(sampled_file_digest(file.path), *slide_digests),
        modified=file.path.stat().st_mtime_ns,
        regions=slide.regions if slide else None,
        exported_um=file.space.patch_um,
        file=file,
        slide=slide,
        pixel_um=recorded_mpp or row.mpp or slide_mpp or mpp,
    )


def feature_space_problems(sources: Iterable[InspectedImage], expected: FeatureSpace | None = None) -> list[Problem]:
    """Return a problem for each file whose features differ from a model's `expected`, or else from earlier files'."""
    files = [source.file for source in sources if isinstance(source, FeatureSource)]
    if not files:
        return []
    reference = "the model's features" if expected else str(files[0].path)
    expected = expected or files[0].space
    problems = []
    for file in files:
        difference = file.space.describe_difference(expected)
        if difference:
            cause = f"{file.path} has {difference} like {reference}"
            problems.append(
                Problem(file.path, cause, "extract all features alike", kind="unlike features", inline=True)
            )
        else:
            expected = expected.fill_missing_from(file.space)
    return problems
