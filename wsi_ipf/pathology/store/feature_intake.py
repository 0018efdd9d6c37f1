"""Finding each slide's file of features, and checking it before any long work."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from wsi_ipf.core.digests import file_digest, folded
from wsi_ipf.core.errors import InputError, SlideError
from wsi_ipf.core.file_names import file_name
from wsi_ipf.core.progress import counted
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.cohort.inputs import files_in
from wsi_ipf.pathology.cohort.namesakes import Namesakes
from wsi_ipf.pathology.cohort.sources import Failure, Inspection, Source, inspect
from wsi_ipf.pathology.cohort.table import Row
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store.feature_files import SUFFIX, FeatureFile
from wsi_ipf.pathology.store.feature_space import FeatureSpace


@dataclass(frozen=True, kw_only=True)
class FeatureSource(Source):
    """A slide that is known by its features. Its row's path need not exist."""

    file: FeatureFile
    slide: Source | None  # if it is at hand
    pixel_um: float | None  # from the table, the slide, the file or --mpp


def is_feature_file(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def as_file_name(text: str) -> str:
    return file_name(re.sub(r'^\.|[\\/:*?"<>|\x00-\x1f]', "_", text), spare_bytes=len(SUFFIX))


def long_name(path: Path, scene: int | None) -> str:
    """For slides that share a name."""
    name = as_file_name(f"{path.absolute().parent.name}-{path.stem}")
    return name if scene is None else as_file_name(f"{name}-scene-{scene}")


class Folder:
    """The feature files in a folder, at any depth."""

    def __init__(self, path: Path, cohort: Sequence[Row]) -> None:
        if not path.is_dir():
            raise InputError(f"{path}: is not a folder. Give --features the folder that holds the {SUFFIX} files.")
        self.path, self.files = path, [file for file in files_in(path) if is_feature_file(file)]
        if not self.files:
            raise InputError(f"{path}: holds no {SUFFIX} file. Check the path; CLAM's are in `h5_files`.")
        self._namesakes = Namesakes(cohort)
        self._named = defaultdict(list)
        for file in self.files:
            self._named[folded(file.stem)].append(file)

    def file_of(self, row: Row) -> Path:
        """By the slide's name, with or without its suffix. A case's ready-made patches share one file."""
        names = [long_name(row.path, row.scene), row.path.stem, row.path.name, as_file_name(row.path.stem)]
        if row.ready_made:
            names.insert(0, as_file_name(row.case))
        named = [self._named.get(folded(name), []) for name in names]
        fitting = ([file for file in files if self._namesakes.may_be_of(row, file, self.path)] for files in named)
        found = next(filter(None, fitting), [])
        if len(found) > 1:  # STAMP repeats the slides' folders
            found = [file for file in found if row.path.match(f"{file.parent.relative_to(self.path)}/*")] or found
        if len(found) == 1:
            return found[0]
        if found:
            raise SlideError(
                f"{row.place}: {found[0]} and {found[1]} could both be its features. Give --features the one folder."
            )
        if namesake := next(chain.from_iterable(named), None):
            raise SlideError(
                f"{row.place}: {self.path} has no file for {row.path.parent.name}/{row.path.name}, as "
                f"{namesake.relative_to(self.path)} may be another slide's. "
                f"Extract it, or name its file {names[0]}{SUFFIX}."
            )
        raise SlideError(f"{row.place}: {self.path} has no {row.path.stem}{SUFFIX}. Extract it, or check its name.")


def take_in_features(
    rows: Sequence[Row],
    folder: Path | None,
    settings: TileSettings,
    mpp: float | None,
    workers: Workers,
    excluded: Sequence[Row] = (),
) -> Inspection:
    """As `take_in`, but of each row's features: those in `folder`, or else the file that the row names.

    The table's `excluded` rows are not taken in, but their files must serve no other row.
    """
    inspection, listed = Inspection(rows), Folder(folder, [*rows, *excluded]) if folder else None
    by_file, sources = defaultdict(list), []
    for row in rows:
        try:
            names_its_file = is_feature_file(row.path) and row.path.exists()
            by_file[listed.file_of(row) if listed and not names_its_file else row.path].append(row)
        except SlideError as error:
            inspection.failed.append(Failure(row, str(error), [folder] if folder else []))
    for path, sharing in by_file.items():
        try:
            file = FeatureFile.open(path)
            for row in _rows_of(file, sharing):
                slide = _slide_at_hand(row, settings, workers, inspection)
                sources.append(_source(row, file, slide, mpp))
        except SlideError as error:
            named = [path, *(row.path for row in sharing[:2])]
            inspection.failed += [Failure(row, str(error), named) for row in sharing]
    inspection.sources += sources
    # A case's ready-made patches are now one row, which follows its table as the others do.
    inspection.rows = list(dict.fromkeys([*rows, *(source.row for source in sources)]))
    if unplaced := [source.file.path for source in sources if source.file.unit == "um" and not source.pixel_um]:
        inspection.notices.append(
            f"No overlay is drawn for {counted(len(unplaced), 'file')}, such as {unplaced[0]}: the coordinates are "
            "in microns, so they need the slide, or its pixel size from --mpp or a table's `mpp` column."
        )
    return inspection


def _rows_of(file: FeatureFile, rows: Sequence[Row]) -> Sequence[Row]:
    """The rows of a case's ready-made patches become one."""
    if not (file.origin and file.origin.pictures) or any(is_feature_file(row.path) for row in rows):
        if len({row.image for row in rows}) > 1:
            raise SlideError(
                f"{file.path}: would serve both {rows[0].path} and {rows[1].path}. Name each one's file with its "
                f"folder, as in {long_name(rows[0].path, rows[0].scene)}{SUFFIX}."
            )
        return rows
    if len({row.case for row in rows}) > 1 or sorted(row.path.name for row in rows) != sorted(file.origin.pictures):
        raise SlideError(
            f"{file.path}: holds the features of other patches than those listed for case {rows[0].case}. "
            "Run `wsi-ipf features` on this table."
        )
    return [replace(rows[0], path=file.path)]


def _slide_at_hand(row: Row, settings: TileSettings, workers: Workers, inspection: Inspection) -> Source | None:
    if row.ready_made or is_feature_file(row.path) or not row.path.exists():
        return None
    # Nothing is cut, so any width in pixels will do, and it needs no pixel size.
    found = inspect([row], settings.model_copy(update={"patch_px": 4}), workers)
    inspection.classes |= found.classes
    if found.failures and row.roi:
        raise SlideError(found.failures[0])
    inspection.notices += [f"{failure} Its features are used without it." for failure in found.failures]
    return next(iter(found.sources), None)


def _source(row: Row, file: FeatureFile, slide: Source | None, mpp: float | None) -> FeatureSource:
    origin = file.origin
    if origin and slide and not set(slide.digests) <= set(origin.lineage.get("sources", ())):
        raise SlideError(f"{file.path}: was made from another slide than {row.path}. Run `wsi-ipf features` again.")
    if row.roi and not slide and not (origin and origin.in_regions):
        raise SlideError(f"{row.path}: is needed to place the regions of {row.roi}. Provide it, or empty `roi`.")
    return FeatureSource(
        row,
        (file_digest(file.path), *(slide.digests if slide else ())),
        file.path.stat().st_mtime_ns,
        regions=slide.regions if slide else None,
        exported_um=file.space.patch_um,
        file=file,
        slide=slide,
        pixel_um=(origin and origin.mpp) or row.mpp or (slide and slide.mpp) or mpp,
    )


def space_problems(sources: Iterable[Source], expected: FeatureSpace | None = None) -> list[str]:
    """Files whose features cannot be compared with a model's, or else with those of the files before them."""
    whose, problems = "the model's features" if expected else "", []
    for file in (source.file for source in sources if isinstance(source, FeatureSource)):
        expected, whose = expected or file.space, whose or str(file.path)
        if difference := file.space.difference_from(expected):
            problems.append(f"{file.path} has {difference} like {whose}; extract all features alike")
        else:
            expected = expected.completed_by(file.space)
    return problems
