"""Using a trained model on new input: `predict`, and `evaluate` against labels."""

import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_ipf.digests import digest
from wsi_ipf.errors import InputError, refuse
from wsi_ipf.files import write_json
from wsi_ipf.labels import Classes, place_labels
from wsi_ipf.models.scoring import require_held_out, score_held_out
from wsi_ipf.models.spreading import score_on
from wsi_ipf.models.trained import Scores, Trained
from wsi_ipf.overlay.folder import write_overlays
from wsi_ipf.overlay.scored import scored_slides
from wsi_ipf.progress import SILENT, Reporter, counted
from wsi_ipf.report.findings import evaluation_findings
from wsi_ipf.report.results import write_report
from wsi_ipf.results import (
    CASES,
    METRICS,
    OVERLAYS,
    PATCHES,
    REPORT,
    RESULT_NAMES,
    Measured,
    Results,
    case_table,
    patch_table,
    site_check,
    write_tables,
)
from wsi_ipf.slides.tiler import Workers
from wsi_ipf.store import Store, View
from wsi_ipf.store.views import same_scale
from wsi_ipf.tiling.inputs import Paths, as_paths, gather
from wsi_ipf.tiling.sources import duplicate_problems, inspect
from wsi_ipf.tiling.tile import Tiled, tile_settings, update_store
from wsi_ipf.workflow.artifacts import Artifact, claimed, kind_of, write_manifest
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.machines import Devices, Machines, Scheduler

STORE, OVERLAP_STORE = "store", "overlap-store"


def predict(
    model: Path | str,
    inputs: Paths,
    output: Path | str,
    *,
    whole_slide: bool = False,
    overlap: float = 0,
    devices: Devices = None,
    scheduler: Scheduler = None,
    reporter: Reporter = SILENT,
    **tiling: Any,
) -> Results:
    """Score cases and patches, and draw an overlay for each slide. `tiling` are the options of `tile`.

    `overlap` smooths the maps, and changes no score.
    """
    tile_settings({}, {"overlap": overlap})
    if overlap and any(kind_of(path) == "store" for path in as_paths(inputs)):
        raise InputError("--overlap cuts more patches, so it needs the slides. Give those in place of the store.")
    trained, output = Artifact.open(model, "model"), Path(output)
    machines, tiling["scheduler"] = Machines.chosen(devices, scheduler), scheduler
    with claimed(output, "prediction", (STORE, OVERLAP_STORE, *RESULT_NAMES)):
        tiled = _tile_for(trained, inputs, output / STORE, False, reporter, **tiling)
        view = tiled.store.view()
        _require_like_training(trained, view, whole_slide, tiling.get("patch_um"))
        between = None
        with reporter.working(f"Scoring {counted(len(view), 'patch')}") as update:
            scores = score_on(machines, trained, view, update)
        if overlap:
            denser = _tile_for(trained, inputs, output / OVERLAP_STORE, False, reporter, overlap=overlap, **tiling)
            between = _score_between(machines, trained, view, denser.store.view(), reporter)
            shutil.rmtree(denser.store.path)
        cases = _cases(trained, view, scores)
        seen = {case: trained.lineage.match(part.lineage) or "no" for case, part in view.by_case().items()}
        cases["seen_in_training"] = cases["case"].map(seen)
        marks = tuple(trained.manifest["settings"]["marks"])
        results = Results(output, cases, patch_table(view, scores), None, tiled.failures + tiled.empty, marks)
        _publish("prediction", results, trained, tiled.store, reporter, between)
    return results


def evaluate(
    model: Path | str,
    inputs: Paths,
    output: Path | str,
    *,
    negative: tuple[str, ...] | None = None,
    exclude: tuple[str, ...] | None = None,
    different_patients: bool = False,
    whole_slide: bool = False,
    reporter: Reporter = SILENT,
    **tiling: Any,
) -> Results:
    """Measure a model on labelled cases. Raises `LeakError` if any of them shaped it."""
    trained, output = Artifact.open(model, "model"), Path(output)
    settings = trained.manifest["settings"]
    known = Classes(**settings["classes"])
    with claimed(output, "evaluation", (STORE, *RESULT_NAMES)):
        tiled = _tile_for(trained, inputs, output / STORE, True, reporter, **tiling)
        whole, left_out = tiled.store.view(), Classes(positive="", negative=exclude or ())
        view = whole.where(lambda entry: not (entry.label and left_out.includes(entry.label)))
        require_held_out(trained.lineage, view, different_patients)  # the gravest refusal comes first
        against = [label for label in (*known.negative, *(negative or ())) if not left_out.includes(label)]
        classes, problems = place_labels(
            (e.label for e in whole.entries), known.positive, against, exclude or (), strict=False
        )
        problems += [
            f"case {case} has no label; tile it from a cohort table"
            for case in view.where(lambda e: not e.label).by_case()
        ]
        refuse(problems or ([] if len(view) else ["every case is excluded"]), "The input")
        _require_like_training(trained, view, whole_slide, tiling.get("patch_um"))
        with reporter.working(f"Scoring {counted(len(view), 'patch')}") as update:
            scores = score_held_out(Trained(trained, default_device()), view, different_patients, update)
        cases, patches, failures = (
            _cases(trained, view, scores),
            patch_table(view, scores),
            tiled.failures + tiled.empty,
        )
        marks = (*settings["marks"], *(["different-patients"] if different_patients else []))
        backbone = settings["backbone"]["name"] if settings["backbone"] else "none"
        measures = {"case": Measured(cases, classes).measures(), "patch": Measured(patches, classes).measures()}
        metrics = {
            **classes.model_dump(),
            "marks": list(marks),
            "left_out": failures,
            "results": [{"name": "model", "backbone": backbone, **measures}],
            "site": site_check(view, classes),
        }
        metrics |= evaluation_findings(metrics, list(cases["case"][cases["far_from_training"] == "yes"]))
        results = Results(output, cases, patches, metrics, failures, marks)
        overlays = _publish("evaluation", results, trained, tiled.store, reporter)
        write_json(output / METRICS, metrics)
        described = {"model": trained.details, "settings": {k: v for k, v in settings.items() if k != "cases"}}
        shown = cases.assign(name="model"), {"model": patches}
        write_report("evaluation.html", output / REPORT, metrics, *shown, view, overlays, **described)
    return results


def _score_between(
    machines: Machines, model: Artifact, scored: View, denser: View, reporter: Reporter
) -> pd.DataFrame | None:
    """The overlapping patches that have no score yet."""
    known = {row[2:5] for row in scored.rows()}
    view = denser.take([number for number, row in enumerate(denser.rows()) if row[2:5] not in known])
    if not len(view):
        return None
    with reporter.working(f"Scoring {counted(len(view), 'overlapping patch')}") as update:
        return patch_table(view, score_on(machines, model, view, update))


def _cases(model: Artifact, view: View, scores: Scores) -> pd.DataFrame:
    cases, classes = case_table(view, scores), Classes(**model.manifest["settings"]["classes"])
    called = cases["probability"] >= model.details["threshold"]
    distance = cases["case"].map(scores.distances)
    return cases.assign(
        call=called.map({True: classes.positive, False: classes.negative_name}),
        distance=distance.round(3),
        far_from_training=(distance > 1).map({True: "yes", False: "no"}),
    )


def _tile_for(
    model: Artifact,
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
    patch_um = model.details["patch_um"]
    settings = tile_settings(
        model.details["tiling"] | ({"patch_um": patch_um, "patch_px": None} if patch_um else {}), given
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
            tiled = update_store(store_path, inspection, settings, pool, reporter, stores, False, scheduler)
    if not len(tiled.store):
        raise InputError("\n".join(["There is nothing to score.", *tiled.failures, *tiled.empty]))
    return tiled


def _require_like_training(model: Artifact, view: View, whole_slide: bool, stated_um: float | None) -> None:
    trained_um, problems = model.details["patch_um"], []
    widths = {entry.patch_um or stated_um for entry in view.entries}
    if trained_um:
        problems += [
            f"its patches are {width} µm wide and the model's {trained_um} µm; tile at the model's scale"
            for width in widths
            if width and not same_scale(width, trained_um)
        ]
        if None in widths and not model.details["unscaled_patches"]:
            problems.append(
                f"it has patches of no known scale; if they are {trained_um} µm wide, say so with --patch-um"
            )
    elif stated_um and any(width and not same_scale(width, stated_um) for width in widths):
        problems.append(f"its patches are not {stated_um} µm wide; tile again with that --patch-um")
    backbone = model.manifest["settings"]["backbone"]
    if view.size < (needed := min(model.details["tiling"]["size"], backbone["encoder"]["size"] if backbone else 0)):
        problems.append(f"its patches are stored at {view.size} px and the model saw {needed}; tile with that --size")
    if model.details["in_regions"] and not whole_slide and any(entry.in_regions is False for entry in view.entries):
        problems.append("the model was trained inside regions; give regions too, or --whole-slide to score all tissue")
    refuse(problems, "The input")


def _publish(
    kind: str, results: Results, model: Artifact, store: Store, reporter: Reporter, between: pd.DataFrame | None = None
) -> list[Path]:
    settings, key = model.manifest["settings"], digest(kind, model.key, store.key, list(results.cases["case"]))
    _set_aside(Artifact.open(results.path), key, reporter)
    write_tables(results.path, results.cases, results.patches)
    slides = scored_slides(store, Classes(**settings["classes"]), results.cases, results.patches, between)
    overlays = write_overlays(results.path, slides, results.marks, reporter)
    details = {"model": model.key, "marks": settings["marks"], "overlays": [path.name for path in overlays]}
    write_manifest(results.path, kind, key, lineage=model.lineage, details=details)
    return overlays


def _set_aside(before: Artifact, key: str, reporter: Reporter) -> None:
    """Keep the folder's results, if they are of another model or other input."""
    if before.key in ("", key):
        return
    kept = before.path / f"earlier-{before.key[:8]}"
    overlays = [f"{OVERLAYS}/{Path(name).name}" for name in before.details["overlays"]]
    (kept / OVERLAYS).mkdir(parents=True, exist_ok=True)
    write_manifest(kept, "earlier result", before.key, details=before.details)
    for name in (CASES, PATCHES, METRICS, REPORT, *overlays):
        if (before.path / name).exists():
            (before.path / name).replace(kept / name)
    reporter.say(f"The results that were in {before.path} are now in {kept}")
