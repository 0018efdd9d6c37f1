"""Cutting new input as a model's training slides were cut."""

from pathlib import Path
from typing import Any

from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.progress import Reporter
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.pathology.cohort.inputs import Paths, gather
from wsi_ipf.pathology.cohort.sources import duplicate_problems, inspect
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.tiling import Order, Tiled, tile_settings, update_store
from wsi_ipf.pathology.store.views import same_scale
from wsi_ipf.workflow.machines import Scheduler


def tile_for(
    model: Model,
    inputs: Paths,
    store_path: Path,
    labelled: bool,
    reporter: Reporter,
    mpp: float | None = None,
    roi: Path | str | None = None,
    scene: int | None = None,
    workers: int | None = None,
    scheduler: Scheduler = None,
    **given: Any,
) -> Tiled:
    """Cut the input as the model's training slides were cut. A lone store is used as it is."""
    patch_um = model.training.patch_um
    settings = tile_settings(
        model.training.tiling.model_dump() | ({"patch_um": patch_um, "patch_px": None} if patch_um else {}), given
    )
    rows, stores = gather(inputs, reporter, mpp, roi, scene, labelled)
    slides = any(not row.ready_made for row in rows) or any(
        e.kind == "slide" for s in stores for e in Store.open(s).entries
    )
    if slides and not (patch_um or given.get("patch_um") or given.get("patch_px")):
        raise InputError(
            f"{model.path}: was trained on patches of no known scale. Give their width in microns with --patch-um."
        )
    if len(stores) == 1 and not rows:
        options = given | {"mpp": mpp, "roi": roi, "scene": scene, "patch_um": None, "patch_px": None}
        if ignored := [f"--{name.replace('_', '-')}" for name, value in options.items() if value is not None]:
            raise InputError(f"{stores[0]}: is cut already, so {', '.join(ignored)} cannot apply. Give its slides.")
        store = Store.open(stores[0])
        tiled = Tiled(store, [], [f"{entry.path}: gave no patches." for entry in store.entries if not entry.count])
    else:
        with Workers(workers) as pool:
            inspection = inspect(rows, settings, pool)
        refuse(duplicate_problems(inspection.sources), "The input")
        order = Order(inspection, settings, stores, workers=workers, scheduler=scheduler)
        tiled = update_store(store_path, order, reporter)
    if not len(tiled.store):
        raise InputError("\n".join(["There is nothing to score.", *tiled.failures, *tiled.empty]))
    return tiled


def require_like_training(model: Model, view: View, whole_slide: bool, stated_um: float | None) -> None:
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
    backbone = model.job.backbone
    if view.size < (needed := min(model.training.tiling.size, backbone.encoder.size if backbone else 0)):
        problems.append(f"its patches are stored at {view.size} px and the model saw {needed}; tile with that --size")
    if model.training.in_regions and not whole_slide and any(entry.in_regions is False for entry in view.entries):
        problems.append("the model was trained inside regions; give regions too, or --whole-slide to score all tissue")
    refuse(problems, "The input")
