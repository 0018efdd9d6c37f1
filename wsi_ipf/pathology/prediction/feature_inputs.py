"""New input for a model that was fitted to feature files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.listing import in_grouped_lines
from wsi_ipf.core.progress import Reporter
from wsi_ipf.core.tables import TABLE_SUFFIXES
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.pathology.cohort.inputs import Paths, as_paths, files_in, gather, require_plausible_mpp
from wsi_ipf.pathology.cohort.sources import duplicate_problems
from wsi_ipf.pathology.cohort.table import Row, read_cohort
from wsi_ipf.pathology.store.feature_intake import is_feature_file, space_problems, take_in_features
from wsi_ipf.pathology.store.tiling import Order, Tiled
from wsi_ipf.workflow.artifacts import kind_of

ALLOWED_OPTIONS = ("features", "mpp", "patch_um", "workers", "scheduler")


def require_no_features(model: Path, inputs: Paths, features: Path | str | None) -> None:
    if features or any(is_feature_file(path) or kind_of(path) == "feature files" for path in as_paths(inputs)):
        raise InputError(
            f"{model}: was trained on pixels, so it takes slides. For feature files, use a model of `study --features`."
        )


def features_for(
    model: Model,
    inputs: Paths,
    update: Callable[[Order, Reporter], Tiled],
    labelled: bool,
    reporter: Reporter,
    **given: Any,
) -> Tiled:
    """As `tile_for`. The inputs are feature files, or else slides whose files are in the folder `features`."""
    space, folder = model.training.features, Path(given["features"]) if given.get("features") else None
    assert space
    if cutting := [name for name, value in given.items() if value is not None and name not in ALLOWED_OPTIONS]:
        options = ", ".join(f"--{name.replace('_', '-')}" for name in cutting)
        raise InputError(f"{model.path}: takes features, whose patches are cut already, so {options} cannot apply.")
    require_plausible_mpp(given.get("mpp"))
    rows = [row for path in as_paths(inputs) for row in _rows_in(path, labelled, reporter)]
    if not rows or not (folder or all(is_feature_file(row.path) for row in rows)):
        raise InputError(
            f"{model.path}: was fitted to feature files ({space.name}), and has no encoder. Extract the features as "
            "for its study, and give those .h5 files, or the slides with --features DIR."
        )
    with Workers(given.get("workers")) as workers:
        inspection = take_in_features(rows, folder, model.training.tiling, given.get("mpp"), workers)
    refuse(duplicate_problems(inspection.sources) + space_problems(inspection.sources, space), "The input")
    tiled = update(Order(inspection, model.training.tiling, may_mix_scales=True), reporter)
    if not len(tiled.store):
        raise InputError(in_grouped_lines("There is nothing to score.", *tiled.failures, *tiled.empty))
    return tiled


def _rows_in(path: Path, labelled: bool, reporter: Reporter) -> list[Row]:
    if path.suffix.lower() in TABLE_SUFFIXES:
        rows, problems = read_cohort(path, labelled, check_files=False)
        refuse(problems, path)
        return rows
    files = [file for file in files_in(path) if is_feature_file(file)] if path.is_dir() and not labelled else []
    return [Row(file) for file in files] or gather(path, reporter, labelled=labelled, scored=True)[0]
