"""New input for a model, tiled and checked as its training slides were."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from wsi_ipf.core.errors import InputError, Message, Problem, TileOption, raise_if_problems
from wsi_ipf.core.progress import Reporter
from wsi_ipf.core.tables import TABLE_SUFFIXES
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.cases import HasCaseAndLabel, case_problems
from wsi_ipf.experiment.publisher import Publisher
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.cohort.inputs import (
    InputPaths,
    as_paths,
    list_input_files,
    require_plausible_mpp,
    resolve_inputs,
)
from wsi_ipf.pathology.cohort.sources import duplicate_image_problems
from wsi_ipf.pathology.cohort.table import CohortRow, missing_case_problems, read_cohort
from wsi_ipf.pathology.findings.model import FindingsModel
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.feature_files import is_feature_file, select_feature_files
from wsi_ipf.pathology.store.index import is_same_scale
from wsi_ipf.pathology.store.inspection import (
    ReadOptions,
    feature_space_problems,
    image_problems,
    inspect_feature_files,
    inspect_images,
)
from wsi_ipf.pathology.store.sidecar import read_patch_selections
from wsi_ipf.pathology.store.tiling import (
    Tiled,
    TilingRequest,
    prepare_store,
    resolve_tile_settings,
)
from wsi_ipf.pathology.store.uniformity import (
    differing_tile_settings,
    feature_scale_problems,
    format_tile_settings,
    magnification_problems,
    mixed_scale_problems,
)
from wsi_ipf.workflow.artifacts import artifact_kind

SCALE_SETTINGS = ("patch_um", "patch_px")
FEATURE_FILE_OPTIONS = ("features", "mpp", "patch_um", "workers", "scheduler")  # the others need pixels

AnyModel = SavedModel | FindingsModel
UpdateStore = Callable[[TilingRequest], Tiled]


def result_store_updater(publisher: Publisher) -> UpdateStore:
    """Return the function that tiles new input into the store of a folder of results."""
    return lambda request: prepare_store(publisher, request, commit="with results").tiled


def tile_for_prediction(
    model: AnyModel, inputs: InputPaths, publisher: Publisher, options: Mapping[str, Any], *, whole_slide: bool
) -> Tiled:
    """Tile unlabelled input into a folder of results, and check that its patches are like the model's."""
    tiled = tile_for_model(model, inputs, result_store_updater(publisher), options, publisher.reporter, labelled=False)
    require_same_tiling(model, tiled.store, options)
    require_like_training(model, tiled.store.view(), whole_slide=whole_slide, stated_um=options.get("patch_um"))
    return tiled


def seen_in_training(model: AnyModel, view: View) -> dict[str, str]:
    """Return how each case matches the model's training cases: by "id", by "content", or "no"."""
    lineage = model.artifact.lineage
    return {case: lineage.match(case_view.lineage) or "no" for case, case_view in view.by_case().items()}


def tile_for_model(
    model: AnyModel,
    inputs: InputPaths,
    update_store: UpdateStore,
    options: Mapping[str, Any],
    reporter: Reporter,
    *,
    labelled: bool,
) -> Tiled:
    """Tile the input as the model's training slides were tiled. A lone store is used as it is.

    Args:
        model: The model that will score the patches.
        inputs: Slides, patches, folders, tables, stores or feature files.
        update_store: The function that writes the patches into a store.
        options: `features`, fields of `ReadOptions`, and the fields of `TileSettings` that are to differ from the
            model's. An option whose value is None counts as not given.
        reporter: Where progress is shown.
        labelled: Whether every image must have a case and a label.

    Raises:
        InputError: If the input does not suit the model, or gives no patch.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(model, SavedModel) and model.training.features:
        tiled = _import_feature_files(model, inputs, update_store, given, reporter, labelled=labelled)
    else:
        tiled = _tile_images(model, inputs, update_store, given, reporter, labelled=labelled)
    if not len(tiled.store):
        raise InputError("There is nothing to score.", *tiled.problems)
    return tiled


def _tile_images(
    model: AnyModel,
    inputs: InputPaths,
    update_store: UpdateStore,
    options: Mapping[str, Any],
    reporter: Reporter,
    *,
    labelled: bool,
) -> Tiled:
    """Tile the input of a model that takes pixels."""
    overrides = dict(options)  # what is left after the two pops are tile settings
    _require_no_feature_files(model.path, inputs, overrides.pop("features", None))
    reading = ReadOptions(**{field.name: overrides.pop(field.name, None) for field in fields(ReadOptions)})
    settings = _model_tile_settings(model, overrides)
    require_plausible_mpp(reading.mpp)

    rows, paths = resolve_inputs(inputs, reporter, roi=reading.roi, scene=reading.scene, labelled=labelled, scored=True)
    stores = [Store.open(path) for path in paths]
    entries = [entry for store in stores for entry in store.entries]
    for store in stores:
        View(store, store.entries).require_pixels()
    with ThreadPool(reading.workers) as pool:
        inspection = inspect_images(rows, settings, reading.mpp, pool)
    if any(not row.ready_made for row in inspection.rows) or any(entry.kind == "slide" for entry in entries):
        _require_known_scale(model, overrides)
    if labelled:
        _require_patients([*rows, *entries])

    if len(stores) == 1 and not rows:
        store = stores[0]
        store.require_patches()
        _require_no_tiling_options(store, settings, reading, overrides)
        return Tiled(store, [], store.no_patch_problems(store.entries))
    region_classes = [*model.training.tiling.roi_include, *model.training.tiling.roi_exclude]
    raise_if_problems(image_problems(inspection, settings, region_classes), "The input")
    # With labels, a mix is left to `require_like_training`, so that a leak is named first.
    may_mix = labelled or "patch_um" in overrides
    request = TilingRequest(
        inspection, settings, paths, workers=reading.workers, scheduler=reading.scheduler, may_mix_scales=may_mix
    )
    return update_store(request)


def _require_no_feature_files(model: Path, inputs: InputPaths, features: Path | str | None) -> None:
    if features or any(is_feature_file(path) or artifact_kind(path) == "feature files" for path in as_paths(inputs)):
        raise InputError(
            f"{model}: was trained on pixels, so it takes slides. For feature files, use a model of `study --features`."
        )


def _require_known_scale(model: AnyModel, overrides: Mapping[str, Any]) -> None:
    """Refuse slides if neither the model nor the options say how wide a patch is."""
    if not (model.training.patch_um or overrides.keys() & SCALE_SETTINGS):
        remedy = ("Give their width in microns with ", TileOption("patch_um"), ".")
        raise InputError(Problem(model.path, "was trained on patches of no known scale.", remedy))


def _model_tile_settings(model: AnyModel, overrides: dict[str, Any]) -> TileSettings:
    """Return the settings that tiled the model's slides, at its patches' width, with any overrides."""
    patch_um = model.training.patch_um
    scale = {"patch_um": patch_um, "patch_px": None} if patch_um else {}
    return resolve_tile_settings(model.training.tiling.model_dump() | scale, overrides)


def _require_patients(images: Iterable[HasCaseAndLabel]) -> None:
    """Refuse images that lack a case, and cases whose images disagree about them."""
    listed = list(images)
    raise_if_problems(missing_case_problems(listed) + case_problems(listed), "The input")


def _require_no_tiling_options(
    store: Store, settings: TileSettings, reading: ReadOptions, overrides: dict[str, Any]
) -> None:
    """Refuse options that differ from how a store was tiled. They may only confirm it."""
    differing = differing_tile_settings(store.tiling, settings, store.entries)
    names = [name for name in ("mpp", "roi", "scene") if getattr(reading, name) is not None]
    names += [name for name in differing if name in overrides and name not in SCALE_SETTINGS]
    if names:
        raise InputError(f"{store.path}: is cut already, so {_format_options(names)} cannot apply. Give its slides.")


def _import_feature_files(
    model: SavedModel,
    inputs: InputPaths,
    update_store: UpdateStore,
    options: Mapping[str, Any],
    reporter: Reporter,
    *,
    labelled: bool,
) -> Tiled:
    """Put feature files into a store. The inputs are the files, or slides with files in the folder `features`."""
    space = model.training.features
    assert space
    folder = Path(options["features"]) if options.get("features") else None
    if refused := [name for name in options if name not in FEATURE_FILE_OPTIONS]:
        raise InputError(
            f"{model.path}: takes features, whose patches are cut already, so {_format_options(refused)} cannot apply."
        )
    require_plausible_mpp(options.get("mpp"))
    rows = [row for path in as_paths(inputs) for row in _list_feature_rows(path, labelled, reporter)]
    if not rows or not (folder or all(is_feature_file(row.path) for row in rows)):
        raise InputError(
            f"{model.path}: was fitted to feature files ({space.name}), and has no encoder. Extract the features as "
            "for its study, and give those .h5 files, or the slides with --features DIR."
        )
    with ThreadPool(options.get("workers")) as workers:
        inspection = inspect_feature_files(rows, folder, model.training.tiling, options.get("mpp"), workers)
    problems = duplicate_image_problems(inspection.sources) + feature_space_problems(inspection.sources, space)
    raise_if_problems(problems, "The input")
    return update_store(TilingRequest(inspection, model.training.tiling, may_mix_scales=True))


def _list_feature_rows(path: Path, labelled: bool, reporter: Reporter) -> list[CohortRow]:
    """Return the rows of a table, or a row for each feature file in a folder, or else for each image at the path."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        rows, problems = read_cohort(path, labelled, check_files=False)
        raise_if_problems(problems, path)
        return rows
    if path.is_dir() and not labelled:
        rows = [CohortRow(file) for file in select_feature_files(list_input_files(path))]
        if rows:
            return rows
    rows, _ = resolve_inputs(path, reporter, labelled=labelled, scored=True)
    return rows


def _format_options(names: Iterable[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)


def require_same_tiling(model: AnyModel, store: Store, options: Mapping[str, Any]) -> None:
    """Raise `InputError` if other settings chose the store's patches than chose the model's.

    Scale and size are left to `require_like_training`, which allows for their tolerances.
    """
    if model.training.features or not (model.training.patch_um or model.training.tiling.patch_px):
        return  # it learned from feature files or ready-made patches, which no setting chose
    overrides = {name: options[name] for name in options.keys() & TileSettings.model_fields.keys()}
    settings = _model_tile_settings(model, overrides)
    as_slides = [replace(entry, kind="slide") if entry.is_exported else entry for entry in store.entries]
    selections = read_patch_selections(store.entries)
    exported = [store.tiling.model_copy(update=selection.model_dump()) for selection in selections]
    for tiling in (store.tiling, *exported):
        differing = differing_tile_settings(tiling, settings, as_slides)
        if names := [name for name in differing if name not in (*SCALE_SETTINGS, "size")]:
            raise InputError(
                f"{store.path}: was cut with {format_tile_settings(tiling, names)}, and the model's slides with "
                f"{format_tile_settings(settings, names)}, which would change the scores. "
                "Give its slides, or tile them alike."
            )


def require_like_training(model: AnyModel, view: View, *, whole_slide: bool, stated_um: float | None) -> None:
    """Raise `InputError` if the patches differ from the model's in scale, stored size or the use of regions.

    Args:
        model: The model that will score the patches.
        view: The patches.
        whole_slide: Whether the user has asked to score all tissue with a model that was trained inside regions.
        stated_um: The width that the user gives to patches of no known scale.
    """
    trained_um = model.training.patch_um or model.training.feature_patch_um or stated_um
    problems = magnification_problems(view, trained_um) if trained_um else feature_scale_problems(view)
    problems = problems or _scale_problems(model, view, stated_um)
    backbone = model.job.backbone
    needed_px = min(model.training.tiling.size, backbone.encoder.size if backbone else 0)
    if view.size < needed_px:
        problems.append(
            f"its patches are stored at {view.size} px and the model saw {needed_px}; use `tile --size {needed_px}`"
        )
    if model.training.in_regions and not whole_slide and any(entry.in_regions is False for entry in view.entries):
        problems.append("the model was trained inside regions; give regions too, or --whole-slide to score all tissue")
    raise_if_problems(problems, "The input")


def _scale_problems(model: AnyModel, view: View, stated_um: float | None) -> list[Message]:
    """Return the ways in which the patches' width in microns differs from the model's, or from each other's."""
    trained_um = model.training.patch_um
    problems: list[Message] = []
    widths = {entry.patch_um or stated_um for entry in view.entries}
    if trained_um:
        problems += [
            f"its patches are {width} µm wide and the model's {trained_um} µm; tile at the model's scale"
            for width in widths
            if width and not is_same_scale(width, trained_um)
        ]
        if None in widths and not model.training.unscaled_patches:
            remedy = (f"if they are {trained_um} µm wide, say so with ", TileOption("patch_um"))
            problems.append(Problem(None, "it has patches of no known scale", remedy))
    elif stated_um and any(width and not is_same_scale(width, stated_um) for width in widths):
        remedy = ("tile again with that ", TileOption("patch_um"))
        problems.append(Problem(None, f"its patches are not {stated_um} µm wide", remedy))
    if not problems and not stated_um:
        problems += mixed_scale_problems(view.entries)
    return problems
