"""New input for a model, tiled and checked as its training slides were."""

from collections.abc import Callable, Iterable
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
from wsi_ipf.pathology.store.index import is_same_scale
from wsi_ipf.pathology.store.inspection import (
    ReadOptions,
    feature_space_problems,
    image_problems,
    inspect_feature_files,
    inspect_images,
    is_feature_file,
)
from wsi_ipf.pathology.store.sidecar import read_patch_selections
from wsi_ipf.pathology.store.tiling import (
    Tiled,
    TilingRequest,
    prepare_store,
    resolve_tile_settings,
)
from wsi_ipf.pathology.store.uniformity import differing_tile_settings, format_tile_settings, mixed_scale_problems
from wsi_ipf.workflow.artifacts import artifact_kind

SCALE_SETTINGS = ("patch_um", "patch_px")

AnyModel = SavedModel | FindingsModel
UpdateStore = Callable[[TilingRequest], Tiled]

ALLOWED_OPTIONS = ("features", "mpp", "patch_um", "workers", "scheduler")


def result_store_updater(publisher: Publisher) -> UpdateStore:
    """Return the function that tiles new input into the store of a folder of results."""
    return lambda request: prepare_store(publisher, request, commit="with results").tiled


def tile_for_model(
    model: AnyModel, inputs: InputPaths, update: UpdateStore, labelled: bool, reporter: Reporter, **given: Any
) -> Tiled:
    """Cut the input as the model's training slides were cut. A lone store is used as it is.

    `given` are fields of `Reading`, and the fields of `TileSettings` that are to differ from the model's.
    """
    if isinstance(model, SavedModel) and model.training.features:
        return features_for(model, inputs, update, labelled, reporter, **given)
    require_no_features(model.path, inputs, given.pop("features", None))
    reading = ReadOptions(**{field.name: given.pop(field.name, None) for field in fields(ReadOptions)})
    given = {name: value for name, value in given.items() if value is not None}
    settings = _settings(model, given)
    require_plausible_mpp(reading.mpp)
    rows, paths = resolve_inputs(inputs, reporter, roi=reading.roi, scene=reading.scene, labelled=labelled, scored=True)
    stores = [Store.open(path) for path in paths]
    entries = [entry for store in stores for entry in store.entries]
    for store in stores:
        View(store, store.entries).require_pixels()
    with ThreadPool(reading.workers) as pool:
        inspection = inspect_images(rows, settings, reading.mpp, pool)

    slides = any(not row.ready_made for row in inspection.rows) or any(entry.kind == "slide" for entry in entries)
    if slides and not (model.training.patch_um or given.keys() & SCALE_SETTINGS):
        raise InputError(
            Problem(
                model.path,
                "was trained on patches of no known scale.",
                ("Give their width in microns with ", TileOption("patch_um"), "."),
            )
        )
    if labelled:
        _require_patients([*rows, *entries])
    if len(stores) == 1 and not rows:
        stores[0].require_patches()
        _require_no_cutting_options(stores[0], settings, reading, given)
        tiled = Tiled(stores[0], [], stores[0].no_patch_problems(stores[0].entries))
    else:
        trained = model.training.tiling
        known_classes = [*trained.roi_include, *trained.roi_exclude]
        raise_if_problems(image_problems(inspection, settings, known_classes), "The input")
        # With labels, a mix is left to `require_like_training`, so that a leak is named first.
        may_mix = labelled or "patch_um" in given
        order = TilingRequest(
            inspection, settings, paths, workers=reading.workers, scheduler=reading.scheduler, may_mix_scales=may_mix
        )
        tiled = update(order)
    if not len(tiled.store):
        raise InputError("There is nothing to score.", *tiled.problems)
    return tiled


def _settings(model: AnyModel, given: dict[str, Any]) -> TileSettings:
    patch_um = model.training.patch_um
    scale = {"patch_um": patch_um, "patch_px": None} if patch_um else {}
    return resolve_tile_settings(model.training.tiling.model_dump() | scale, given)


def _require_patients(images: Iterable[HasCaseAndLabel]) -> None:
    listed = list(images)
    raise_if_problems(missing_case_problems(listed) + case_problems(listed), "The input")


def _require_no_cutting_options(
    store: Store, settings: TileSettings, reading: ReadOptions, given: dict[str, Any]
) -> None:
    """An option may confirm how the store was cut, and cannot change that."""
    differing = differing_tile_settings(store.tiling, settings, store.entries)
    names = [name for name in ("mpp", "roi", "scene") if getattr(reading, name) is not None]
    names += [name for name in differing if name in given and name not in SCALE_SETTINGS]
    if names:
        options = ", ".join(f"--{name.replace('_', '-')}" for name in names)
        raise InputError(f"{store.path}: is cut already, so {options} cannot apply. Give its slides.")


def require_cut_alike(model: AnyModel, store: Store, options: dict[str, Any]) -> None:
    """Scale and size have their tolerances, in `require_like_training`."""
    if model.training.features or not (model.training.patch_um or model.training.tiling.patch_px):
        return  # it learned from feature files or ready-made patches, which no setting chose
    settings = _settings(model, {name: options[name] for name in options.keys() & TileSettings.model_fields.keys()})
    as_slides = [replace(entry, kind="slide") if entry.is_exported else entry for entry in store.entries]
    exported = [store.tiling.model_copy(update=found.model_dump()) for found in read_patch_selections(store.entries)]
    for cut_by in (store.tiling, *exported):
        differing = differing_tile_settings(cut_by, settings, as_slides)
        if names := [name for name in differing if name not in (*SCALE_SETTINGS, "size")]:
            raise InputError(
                f"{store.path}: was cut with {format_tile_settings(cut_by, names)}, and the model's slides with "
                f"{format_tile_settings(settings, names)}, which would change the scores. "
                "Give its slides, or tile them alike."
            )


def require_like_training(model: AnyModel, view: View, whole_slide: bool, stated_um: float | None) -> None:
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
            problems.append(
                Problem(
                    None,
                    "it has patches of no known scale",
                    (f"if they are {trained_um} µm wide, say so with ", TileOption("patch_um")),
                )
            )
    elif stated_um and any(width and not is_same_scale(width, stated_um) for width in widths):
        problems.append(
            Problem(None, f"its patches are not {stated_um} µm wide", ("tile again with that ", TileOption("patch_um")))
        )
    if not problems and not stated_um:
        problems += mixed_scale_problems(view.entries)
    backbone = model.job.backbone
    if view.size < (needed := min(model.training.tiling.size, backbone.encoder.size if backbone else 0)):
        problems.append(
            f"its patches are stored at {view.size} px and the model saw {needed}; use `tile --size {needed}`"
        )
    if model.training.in_regions and not whole_slide and any(entry.in_regions is False for entry in view.entries):
        problems.append("the model was trained inside regions; give regions too, or --whole-slide to score all tissue")
    raise_if_problems(problems, "The input")


def require_no_features(model: Path, inputs: InputPaths, features: Path | str | None) -> None:
    if features or any(is_feature_file(path) or artifact_kind(path) == "feature files" for path in as_paths(inputs)):
        raise InputError(
            f"{model}: was trained on pixels, so it takes slides. For feature files, use a model of `study --features`."
        )


def features_for(
    model: SavedModel,
    inputs: InputPaths,
    update: UpdateStore,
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
    with ThreadPool(given.get("workers")) as workers:
        inspection = inspect_feature_files(rows, folder, model.training.tiling, given.get("mpp"), workers)
    raise_if_problems(
        duplicate_image_problems(inspection.sources) + feature_space_problems(inspection.sources, space), "The input"
    )
    tiled = update(TilingRequest(inspection, model.training.tiling, may_mix_scales=True))
    if not len(tiled.store):
        raise InputError("There is nothing to score.", *tiled.problems)
    return tiled


def _rows_in(path: Path, labelled: bool, reporter: Reporter) -> list[CohortRow]:
    if path.suffix.lower() in TABLE_SUFFIXES:
        rows, problems = read_cohort(path, labelled, check_files=False)
        raise_if_problems(problems, path)
        return rows
    files = [file for file in list_input_files(path) if is_feature_file(file)] if path.is_dir() and not labelled else []
    return [CohortRow(file) for file in files] or resolve_inputs(path, reporter, labelled=labelled, scored=True)[0]
