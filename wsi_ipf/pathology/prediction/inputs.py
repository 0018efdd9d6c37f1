"""Cutting new input as a model's training slides were cut."""

from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.listing import in_grouped_lines
from wsi_ipf.core.progress import Reporter
from wsi_ipf.core.threads import Workers
from wsi_ipf.experiment.cases import Labelled, case_problems
from wsi_ipf.experiment.results import CASES
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.pathology.cohort.inputs import Paths, gather, require_plausible_mpp
from wsi_ipf.pathology.cohort.sources import class_problems, duplicate_problems
from wsi_ipf.pathology.cohort.table import caseless_problems
from wsi_ipf.pathology.findings.record import FindingsModel
from wsi_ipf.pathology.prediction.feature_inputs import features_for, require_no_features
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.intake import Reading, take_in
from wsi_ipf.pathology.store.sidecar import selections_of
from wsi_ipf.pathology.store.tiling import (
    Draft,
    Order,
    Tiled,
    claimed_store,
    commit,
    draft,
    tile_settings,
    update_store,
)
from wsi_ipf.pathology.store.uniformity import described, differing_settings, mixed_scales
from wsi_ipf.pathology.store.views import same_scale

SCALE_SETTINGS = ("patch_um", "patch_px")

AnyModel = Model | FindingsModel
UpdateStore = Callable[[Order, Reporter], Tiled]


class ResultStore:
    """The store in a folder of results. Its index and quality page describe the results that stand there.

    So while there are some, `update` only cuts the new input. Call `commit` once the new results are published.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting: tuple[Order, Draft] | None = None

    def update(self, order: Order, reporter: Reporter) -> Tiled:
        if not self.path.with_name(CASES).exists():
            return update_store(self.path, order, reporter)
        with claimed_store(self.path, order):
            drafted = draft(self.path, order, reporter)
        store = Store.described_by(drafted.artifact)
        if not len(store):  # the usual message points to a quality page, which is not written
            causes = map(store.why_no_patch, store.entries)
            raise InputError(in_grouped_lines("There is nothing to score.", *drafted.tiled.failures, *causes))
        self._waiting = order, drafted
        return replace(drafted.tiled, store=store)

    def commit(self) -> None:
        if self._waiting:
            order, drafted = self._waiting
            with claimed_store(self.path, order):
                commit(drafted)


def tile_for(
    model: AnyModel, inputs: Paths, update: UpdateStore, labelled: bool, reporter: Reporter, **given: Any
) -> Tiled:
    """Cut the input as the model's training slides were cut. A lone store is used as it is.

    `given` are fields of `Reading`, and the fields of `TileSettings` that are to differ from the model's.
    """
    if isinstance(model, Model) and model.training.features:
        return features_for(model, inputs, update, labelled, reporter, **given)
    require_no_features(model.path, inputs, given.pop("features", None))
    reading = Reading(**{field.name: given.pop(field.name, None) for field in fields(Reading)})
    given = {name: value for name, value in given.items() if value is not None}
    settings = _settings(model, given)
    require_plausible_mpp(reading.mpp)
    rows, paths = gather(inputs, reporter, roi=reading.roi, scene=reading.scene, labelled=labelled, scored=True)
    stores = [Store.open(path) for path in paths]
    entries = [entry for store in stores for entry in store.entries]
    for store in stores:
        View(store, store.entries).require_pixels()
    with Workers(reading.workers) as pool:
        inspection = take_in(rows, settings, reading.mpp, pool)

    slides = any(not row.ready_made for row in inspection.rows) or any(entry.kind == "slide" for entry in entries)
    if slides and not (model.training.patch_um or given.keys() & SCALE_SETTINGS):
        raise InputError(
            f"{model.path}: was trained on patches of no known scale. Give their width in microns with --patch-um."
        )
    if labelled:
        _require_patients([*rows, *entries])
    if len(stores) == 1 and not rows:
        stores[0].require_patches()
        _require_no_cutting_options(stores[0], settings, reading, given)
        tiled = Tiled(stores[0], [], stores[0].why_empty(stores[0].entries))
    else:
        trained = model.training.tiling
        classes = class_problems(inspection, settings, [*trained.roi_include, *trained.roi_exclude])
        refuse(duplicate_problems(inspection.sources) + classes, "The input")
        # With labels, a mix is left to `require_like_training`, so that a leak is named first.
        may_mix = labelled or "patch_um" in given
        order = Order(
            inspection, settings, paths, workers=reading.workers, scheduler=reading.scheduler, may_mix_scales=may_mix
        )
        tiled = update(order, reporter)
    if not len(tiled.store):
        raise InputError(in_grouped_lines("There is nothing to score.", *tiled.failures, *tiled.empty))
    return tiled


def _settings(model: AnyModel, given: dict[str, Any]) -> TileSettings:
    patch_um = model.training.patch_um
    scale = {"patch_um": patch_um, "patch_px": None} if patch_um else {}
    return tile_settings(model.training.tiling.model_dump() | scale, given)


def _require_patients(images: Iterable[Labelled]) -> None:
    listed = list(images)
    refuse(caseless_problems(listed) + case_problems(listed), "The input")


def _require_no_cutting_options(store: Store, settings: TileSettings, reading: Reading, given: dict[str, Any]) -> None:
    """An option may confirm how the store was cut, and cannot change that."""
    differing = differing_settings(store.tiling, settings, store.entries)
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
    exported = [store.tiling.model_copy(update=found.model_dump()) for found in selections_of(store.entries)]
    for cut_by in (store.tiling, *exported):
        differing = differing_settings(cut_by, settings, as_slides)
        if names := [name for name in differing if name not in (*SCALE_SETTINGS, "size")]:
            raise InputError(
                f"{store.path}: was cut with {described(cut_by, names)}, and the model's slides with "
                f"{described(settings, names)}, which would change the scores. Give its slides, or tile them alike."
            )


def require_like_training(model: AnyModel, view: View, whole_slide: bool, stated_um: float | None) -> None:
    trained_um, problems = model.training.patch_um, []
    widths = {entry.patch_um or stated_um for entry in view.entries}
    if trained_um:
        problems += [
            f"its patches are {width} µm wide and the model's {trained_um} µm; tile at the model's scale"
            for width in widths
            if width and not same_scale(width, trained_um)
        ]
        if None in widths and not model.training.unscaled_patches:
            problems.append(
                f"it has patches of no known scale; if they are {trained_um} µm wide, say so with --patch-um"
            )
    elif stated_um and any(width and not same_scale(width, stated_um) for width in widths):
        problems.append(f"its patches are not {stated_um} µm wide; tile again with that --patch-um")
    if not problems and not stated_um:
        problems += mixed_scales(view.entries)
    backbone = model.job.backbone
    if view.size < (needed := min(model.training.tiling.size, backbone.encoder.size if backbone else 0)):
        problems.append(
            f"its patches are stored at {view.size} px and the model saw {needed}; use `tile --size {needed}`"
        )
    if model.training.in_regions and not whole_slide and any(entry.in_regions is False for entry in view.entries):
        problems.append("the model was trained inside regions; give regions too, or --whole-slide to score all tissue")
    refuse(problems, "The input")
