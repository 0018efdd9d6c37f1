"""Using a trained model on new input: `predict`, and `evaluate` against labels."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.progress import SILENT, Reporter, counted
from wsi_ipf.experiment.backbones import check_registered
from wsi_ipf.experiment.guard import require_held_out
from wsi_ipf.experiment.labels import Classes, place_classes, place_labels
from wsi_ipf.experiment.publishing import STORE, Publisher, looks_warning, publishing
from wsi_ipf.experiment.results import (
    CASES,
    FOR_A_PAPER,
    METRICS,
    OVERLAYS,
    PATCHES,
    REPORT,
    SLIDES,
    Results,
    with_note,
    with_seen,
    write_metrics,
    write_tables,
)
from wsi_ipf.experiment.results_table import write_results
from wsi_ipf.pathology.classifiers.card import marks_of, name_of, shown_of
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.pathology.classifiers.scoring import score_held_out
from wsi_ipf.pathology.classifiers.spreading import Scorer
from wsi_ipf.pathology.classifiers.trained import Scores, Trained
from wsi_ipf.pathology.cohort.inputs import Paths, as_paths
from wsi_ipf.pathology.overlay.folder import write_overlays
from wsi_ipf.pathology.overlay.scored import scored_slides
from wsi_ipf.pathology.prediction.covariates import CaseValues, ClinicalInput
from wsi_ipf.pathology.prediction.inputs import ResultStore, require_cut_alike, require_like_training, tile_for
from wsi_ipf.pathology.prediction.reasons.alike import training_patches
from wsi_ipf.pathology.prediction.reasons.page import Prediction, write_prediction_report
from wsi_ipf.pathology.report.measures import Measured, site_check
from wsi_ipf.pathology.report.page import Scored, write_report
from wsi_ipf.pathology.report.result_rows import evaluation_results
from wsi_ipf.pathology.report.tables import (
    called,
    case_table,
    disagreeing,
    noting_disagreement,
    patch_table,
    slide_table,
    whole_slides,
)
from wsi_ipf.pathology.report.wording import evaluation_findings
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.coverage import Coverage
from wsi_ipf.pathology.store.patients import patients_in
from wsi_ipf.pathology.store.tiling import tile_settings, update_store
from wsi_ipf.workflow.artifacts import kind_of
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.machines import Devices, Machines, Scheduler

OVERLAP_STORE = "overlap-store"
PREDICTED = (CASES, SLIDES, PATCHES, OVERLAYS, REPORT)
EVALUATED = (*PREDICTED, METRICS, *FOR_A_PAPER)


def predict(
    model: Path | str,
    inputs: Paths,
    output: Path | str,
    *,
    whole_slide: bool = False,
    overlap: float = 0,
    covariates_from: Paths = (),
    training_store: Path | str | None = None,
    devices: Devices = None,
    scheduler: Scheduler = None,
    reporter: Reporter = SILENT,
    **tiling: Any,
) -> Results:
    """Score cases and patches, draw an overlay for each slide, and report why. `tiling` are the options of `tile`.

    `overlap` smooths the maps, and changes no score. A model of `study --features` takes feature files, or slides
    with `features`, the folder of their files. The results hold nothing of the model's training cases, unless
    `training_store` names their store or study: the report then shows its most alike patches.
    """
    tile_settings({}, {"overlap": overlap})
    if overlap and any(kind_of(path) == "store" for path in as_paths(inputs)):
        raise InputError("--overlap cuts more patches, so it needs the slides. Give those in place of the store.")
    trained, output = Model.open(model), Path(output)
    if overlap and trained.training.features:
        raise InputError(f"{model}: takes features, whose patches are cut already, so --overlap cannot apply.")
    check_registered(trained.job.backbone, trained.path, reporter.say)
    clinical = ClinicalInput(trained, inputs, covariates_from)
    scorer, tiling["scheduler"] = Scorer(Machines.chosen(devices, scheduler), trained), scheduler
    training = training_patches(trained, training_store)
    with publishing(output, "prediction", PREDICTED, reporter, scratch=(STORE, OVERLAP_STORE)) as publisher:
        reporter = publisher.reporter
        own_store = ResultStore(output / STORE)
        tiled = tile_for(trained, inputs, own_store.update, False, reporter, **tiling)
        view = tiled.store.view()
        require_cut_alike(trained, tiled.store, tiling)
        require_like_training(trained, view, whole_slide, tiling.get("patch_um"))
        values, between = clinical.of(view, scored_against_labels=False), None
        with reporter.working(f"Scoring {counted(len(view), 'patch')}") as update:
            by_tissue = scorer.score(view, update)
        if overlap:
            update_denser = partial(update_store, output / OVERLAP_STORE)
            denser = tile_for(trained, inputs, update_denser, False, reporter, overlap=overlap, **tiling)
            between = _score_between(scorer, view, denser.store.view(), reporter)
            shutil.rmtree(denser.store.path)
        tables = _tables(trained, view, values.applied_to(by_tissue))
        marks = values.marks_with(marks_of(trained))
        cases, patches = values.noted_in(tables["cases"]), tables["patches"]
        seen = {case: trained.artifact.lineage.match(part.lineage) or "no" for case, part in view.by_case().items()}
        coverage = Coverage(tiled.store)
        tables = with_seen(tables | {"cases": cases}, seen)
        tables["cases"] = cases = coverage.noted_in(tables["cases"])
        write_tables(publisher.stage, tables | {"cases": with_note(cases, marks)})
        slides = scored_slides(tiled.store, trained.job.classes, cases, tables["slides"], patches, between)
        overlays = write_overlays(publisher, slides, marks, name_of(trained), coverage)
        predicted = Prediction(scorer.here, tiled.store, by_tissue, values, tables, overlays)
        write_prediction_report(publisher, predicted, training)
        publisher.publish()
        own_store.commit()
    return Results(output, tables, None, tiled.failures + tiled.empty, marks)


def evaluate(
    model: Path | str,
    inputs: Paths,
    output: Path | str,
    *,
    negative: tuple[str, ...] | None = None,
    exclude: tuple[str, ...] | None = None,
    different_patients: bool = False,
    whole_slide: bool = False,
    covariates_from: Paths = (),
    reporter: Reporter = SILENT,
    **tiling: Any,
) -> Results:
    """Measure a model on labelled cases. Raises `LeakError` if any of them shaped it."""
    trained, output = Model.open(model), Path(output)
    check_registered(trained.job.backbone, trained.path, reporter.say)
    clinical = ClinicalInput(trained, inputs, covariates_from)
    known, device = trained.job.classes, default_device()
    with publishing(output, "evaluation", EVALUATED, reporter, scratch=[STORE]) as publisher:
        reporter = publisher.reporter
        own_store = ResultStore(output / STORE)
        tiled = tile_for(trained, inputs, own_store.update, True, reporter, **tiling)
        whole, excluded = tiled.store.view(), Classes(positive="", negative=exclude or ())
        coverage = Coverage(tiled.store, lambda entry: not (entry.label and excluded.includes(entry.label)))
        view = whole.where(coverage.wanted)
        require_held_out(
            trained.artifact.lineage, patients_in(view), different_patients
        )  # the gravest refusal comes first
        classes, problems = _placed([entry.label for entry in whole.entries], known, negative or (), exclude or ())
        problems += [
            f"case {case} has no label; tile it from a cohort table"
            for case in view.where(lambda e: not e.label).by_case()
        ]
        refuse(problems or ([] if len(view) else ["every case is excluded"]), "The input")
        require_cut_alike(trained, tiled.store, tiling)
        require_like_training(trained, view, whole_slide, tiling.get("patch_um"))
        values = clinical.of(view, different_patients=different_patients)
        with reporter.working(f"Scoring {counted(len(view), 'patch')}") as update:
            scores = values.applied_to(score_held_out(Trained(trained, device), view, different_patients, update))
        marks = (*marks_of(trained), "different-patients") if different_patients else marks_of(trained)
        tables = _tables(trained, view, scores)
        tables["cases"] = values.noted_in(tables["cases"])
        results = Results(output, tables, None, tiled.failures + tiled.empty, values.marks_with(marks))
        results = _publish_evaluation(publisher, results, trained, coverage, classes, values)
        own_store.commit()
    return results


def _placed(
    labels: list[str], known: Classes, negative: Sequence[str], exclude: Sequence[str]
) -> tuple[Classes, list[str]]:
    """The input's labels among the model's classes, and the problems."""
    if known.apart and negative:
        raise InputError(f"--negative is for a model of two classes, and this one calls {known.in_words}.")
    if known.apart:
        return place_classes(labels, known.names, exclude, strict=False)
    left_out = Classes(positive="", negative=tuple(exclude))
    against = [label for label in (*known.negative, *negative) if not left_out.includes(label)]
    return place_labels(labels, known.positive, against, exclude, strict=False)


def _publish_evaluation(
    publisher: Publisher, scored: Results, model: Model, coverage: Coverage, classes: Classes, values: CaseValues
) -> Results:
    cases, patches, view = scored.cases, scored.patches, coverage.store.view(list(scored.cases["case"]))
    tables = {**scored.tables, "cases": coverage.noted_in(cases)}
    write_tables(publisher.stage, tables)
    encoder = model.job.backbone or model.training.features
    backbone = encoder.name if encoder else "none"
    measures = {"case": Measured(cases, classes).measures(), "patch": Measured(patches, classes).measures()}
    metrics: dict[str, Any] = {
        **classes.model_dump(),
        "marks": list(scored.marks),
        "left_out": coverage.reasons,
        "earlier_looks": publisher.count_look(),
        "results": [{"name": "model", "backbone": backbone, **measures}],
        "site": site_check(view, classes),
    }
    metrics |= evaluation_findings(
        metrics, list(cases["case"][cases["far_from_training"] == "yes"]), disagreeing(cases)
    )
    metrics["warnings"] += [caveat.with_cases for caveat in values.caveats]
    metrics["warnings"] += looks_warning(metrics["earlier_looks"])
    write_tables(publisher.stage, {"cases": with_note(tables["cases"], scored.marks)})  # a note makes no new look
    write_metrics(publisher.stage, metrics)
    write_results(publisher.stage, evaluation_results(metrics), metrics)
    own = model.job.classes  # --negative may have placed more labels, whose calls can be wrong too
    known = own.model_copy(update={"negative": (*own.negative, *filterfalse(own.includes, classes.negative))})
    slides = scored_slides(coverage.store, known, tables["cases"], scored.slides, patches)
    overlays = write_overlays(publisher, slides, scored.marks, name_of(model), coverage)
    shown = Scored(view, cases.assign(name="model"), scored.slides, {"model": patches}, overlays, coverage)
    write_report("evaluation.html", publisher.stage, metrics, shown, **shown_of(model))
    publisher.publish()
    return replace(scored, tables=tables, metrics=metrics)


def _score_between(scorer: Scorer, scored: View, denser: View, reporter: Reporter) -> pd.DataFrame | None:
    """The overlapping patches that have no score yet."""
    known = {row[2:5] for row in scored.rows()}
    view = denser.take([number for number, row in enumerate(denser.rows()) if row[2:5] not in known])
    if not len(view):
        return None
    with reporter.working(f"Scoring {counted(len(view), 'overlapping patch')}") as update:
        return patch_table(view, scorer.score(view, update), scorer.model.job.classes)


def _tables(model: Model, view: View, scores: Scores) -> dict[str, pd.DataFrame]:
    classes = model.job.classes
    cases, patches = case_table(view, scores, classes), patch_table(view, scores, classes)
    slides, distance = slide_table(view, scores, classes), cases["case"].map(scores.distances)
    cases = cases.assign(
        call=called(cases, classes),
        distance=distance.round(3),
        far_from_training=(distance > 1).map({True: "yes", False: "no"}).where(distance.notna(), "unknown"),
    )
    return {"cases": noting_disagreement(cases, whole_slides(slides, view)), "slides": slides, "patches": patches}
