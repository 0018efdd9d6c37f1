"""Using a trained model on new input: `predict`, and `evaluate` against labels."""

import shutil
from collections.abc import Sequence
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_ipf.core.errors import InputError, Problem, TileOption, raise_if_problems
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.experiment.backbones import check_custom_network
from wsi_ipf.experiment.labels import Classes, resolve_binary_classes, resolve_multiclass
from wsi_ipf.experiment.leak_guard import require_held_out
from wsi_ipf.experiment.publisher import STORE_DIR, Publisher, open_publisher, write_results
from wsi_ipf.experiment.results import (
    CASES_CSV,
    METRICS_JSON,
    OVERLAYS_DIR,
    PAPER_OUTPUTS,
    PATCHES_CSV,
    REPORT_HTML,
    SLIDES_CSV,
    Results,
    add_caveat_column,
    add_seen_column,
    write_tables,
)
from wsi_ipf.pathology.classifiers.card import describe_model, model_caveats, model_template_values
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.predictor import DistributedPredictor, Predictor, Scores
from wsi_ipf.pathology.classifiers.scoring import score_held_out
from wsi_ipf.pathology.cohort.inputs import InputPaths, as_paths
from wsi_ipf.pathology.overlay.exports import write_overlays
from wsi_ipf.pathology.overlay.scores import collect_scored_slides
from wsi_ipf.pathology.prediction.covariates import ClinicalInput, ClinicalValues
from wsi_ipf.pathology.prediction.inputs import (
    require_cut_alike,
    require_like_training,
    result_store_updater,
    tile_for_model,
)
from wsi_ipf.pathology.prediction.neighbours import open_training_patches
from wsi_ipf.pathology.prediction.report import Prediction, write_prediction_report
from wsi_ipf.pathology.report.metrics import Metrics, check_site_confounding
from wsi_ipf.pathology.report.page import ReportData, write_results_report
from wsi_ipf.pathology.report.summary import summarise_evaluation
from wsi_ipf.pathology.report.tables import (
    called_class_names,
    case_table,
    cases_with_disagreement,
    evaluation_result_rows,
    flag_slide_disagreement,
    patch_table,
    slide_table,
    whole_slide_rows,
)
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.cases import CaseCoverage, case_lineages
from wsi_ipf.pathology.store.tiling import resolve_tile_settings, update_store
from wsi_ipf.workflow.artifacts import artifact_kind
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.machines import DaskScheduler, Devices, Machines

OVERLAP_STORE = "overlap-store"
PREDICTED = (CASES_CSV, SLIDES_CSV, PATCHES_CSV, OVERLAYS_DIR, REPORT_HTML)
EVALUATED = (*PREDICTED, METRICS_JSON, *PAPER_OUTPUTS)


def predict(
    model: Path | str,
    inputs: InputPaths,
    output: Path | str,
    *,
    whole_slide: bool = False,
    overlap: float = 0,
    covariates_from: InputPaths = (),
    training_store: Path | str | None = None,
    devices: Devices = None,
    scheduler: DaskScheduler = None,
    reporter: Reporter = SILENT,
    **tiling: Any,
) -> Results:
    """Score cases and patches, draw an overlay for each slide, and report why. `tiling` are the options of `tile`.

    `overlap` smooths the maps, and changes no score. A model of `study --features` takes feature files, or slides
    with `features`, the folder of their files. The results hold nothing of the model's training cases, unless
    `training_store` names their store or study: the report then shows its most alike patches.
    """
    resolve_tile_settings({}, {"overlap": overlap})
    if overlap and any(artifact_kind(path) == "store" for path in as_paths(inputs)):
        raise InputError("--overlap cuts more patches, so it needs the slides. Give those in place of the store.")
    trained, output = SavedModel.open(model), Path(output)
    if overlap and trained.training.features:
        raise InputError(
            Problem(
                model, ("takes features, whose patches are cut already, so ", TileOption("overlap"), " cannot apply.")
            )
        )
    check_custom_network(trained.job.backbone, trained.path, reporter.say)
    clinical = ClinicalInput(trained, inputs, covariates_from)
    scorer, tiling["scheduler"] = DistributedPredictor(Machines.select(devices, scheduler), trained), scheduler
    training = open_training_patches(trained, training_store)
    with open_publisher(output, "prediction", PREDICTED, reporter, scratch=(STORE_DIR, OVERLAP_STORE)) as publisher:
        reporter = publisher.reporter
        tiled = tile_for_model(trained, inputs, result_store_updater(publisher), False, reporter, **tiling)
        view = tiled.store.view()
        require_cut_alike(trained, tiled.store, tiling)
        require_like_training(trained, view, whole_slide, tiling.get("patch_um"))
        values, between = clinical.of(view, scored_against_labels=False), None
        with reporter.track(f"Scoring {pluralise(len(view), 'patch')}") as update:
            by_tissue = scorer.score(view, update)
        if overlap:
            update_denser = partial(update_store, output / OVERLAP_STORE, reporter=reporter)
            denser = tile_for_model(trained, inputs, update_denser, False, reporter, overlap=overlap, **tiling)
            between = _score_between(scorer, view, denser.store.view(), reporter)
            shutil.rmtree(denser.store.path)
        tables = _tables(trained, view, values.combine_with_scores(by_tissue))
        caveat_keys = values.marks_with(model_caveats(trained))
        cases, patches = values.annotate_cases(tables["cases"]), tables["patches"]
        seen = {case: trained.artifact.lineage.match(part.lineage) or "no" for case, part in view.by_case().items()}
        coverage = CaseCoverage(tiled.store)
        tables = add_seen_column(tables | {"cases": cases}, seen)
        tables["cases"] = cases = coverage.annotate_cases(tables["cases"])
        write_tables(publisher.stage, tables | {"cases": add_caveat_column(cases, caveat_keys)})
        slides = collect_scored_slides(tiled.store, trained.job.classes, cases, tables["slides"], patches, between)
        overlays = write_overlays(publisher, slides, caveat_keys, describe_model(trained), coverage)
        predicted = Prediction(scorer.here, tiled.store, by_tissue, values, tables, overlays)
        write_prediction_report(publisher, predicted, training)
        publisher.publish()
    return Results(output, tables, None, tiled.problems, caveat_keys)


def evaluate(
    model: Path | str,
    inputs: InputPaths,
    output: Path | str,
    *,
    negative: tuple[str, ...] | None = None,
    exclude: tuple[str, ...] | None = None,
    different_patients: bool = False,
    whole_slide: bool = False,
    covariates_from: InputPaths = (),
    reporter: Reporter = SILENT,
    **tiling: Any,
) -> Results:
    """Measure a model on labelled cases. Raises `LeakError` if any of them shaped it."""
    trained, output = SavedModel.open(model), Path(output)
    check_custom_network(trained.job.backbone, trained.path, reporter.say)
    clinical = ClinicalInput(trained, inputs, covariates_from)
    known, device = trained.job.classes, default_device()
    with open_publisher(output, "evaluation", EVALUATED, reporter, scratch=[STORE_DIR]) as publisher:
        reporter = publisher.reporter
        tiled = tile_for_model(trained, inputs, result_store_updater(publisher), True, reporter, **tiling)
        whole, excluded = tiled.store.view(), Classes(positive="", negative=exclude or ())
        coverage = CaseCoverage(tiled.store, lambda entry: not (entry.label and excluded.includes(entry.label)))
        view = whole.where(coverage.wanted)
        require_held_out(
            trained.artifact.lineage, case_lineages(view), different_patients
        )  # the gravest refusal comes first
        classes, label_problems = _placed(
            [entry.label for entry in whole.entries], known, negative or (), exclude or ()
        )
        problems = label_problems + [
            Problem(
                f"case {case}",
                f"case {case} has no label",
                "tile it from a cohort table",
                kind="unlabelled case",
                inline=True,
            )
            for case in view.where(lambda e: not e.label).by_case()
        ]
        raise_if_problems(problems or ([] if len(view) else ["every case is excluded"]), "The input")
        require_cut_alike(trained, tiled.store, tiling)
        require_like_training(trained, view, whole_slide, tiling.get("patch_um"))
        values = clinical.of(view, different_patients=different_patients)
        with reporter.track(f"Scoring {pluralise(len(view), 'patch')}") as update:
            scores = values.combine_with_scores(
                score_held_out(Predictor(trained, device), view, different_patients, update)
            )
        caveat_keys = (*model_caveats(trained), "different-patients") if different_patients else model_caveats(trained)
        tables = _tables(trained, view, scores)
        tables["cases"] = values.annotate_cases(tables["cases"])
        results = Results(output, tables, None, tiled.problems, values.marks_with(caveat_keys))
        return _publish_evaluation(publisher, results, trained, coverage, classes, values)


def _placed(
    labels: list[str], known: Classes, negative: Sequence[str], exclude: Sequence[str]
) -> tuple[Classes, list[str]]:
    """The input's labels among the model's classes, and the problems."""
    if known.is_multiclass and negative:
        raise InputError(f"--negative is for a model of two classes, and this one calls {known.description}.")
    if known.is_multiclass:
        return resolve_multiclass(labels, known.names, exclude, strict=False)
    left_out = Classes(positive="", negative=tuple(exclude))
    against = [label for label in (*known.negative, *negative) if not left_out.includes(label)]
    return resolve_binary_classes(labels, known.positive, against, exclude, strict=False)


def _publish_evaluation(
    publisher: Publisher,
    scored: Results,
    model: SavedModel,
    coverage: CaseCoverage,
    classes: Classes,
    values: ClinicalValues,
) -> Results:
    cases, patches, view = scored.cases, scored.patches, coverage.store.view(list(scored.cases["case"]))
    tables = {**scored.tables, "cases": coverage.annotate_cases(cases)}
    encoder = model.job.backbone or model.training.features
    backbone = encoder.name if encoder else "none"
    measures = {"case": Metrics(cases, classes).compute(), "patch": Metrics(patches, classes).compute()}
    metrics: dict[str, Any] = {
        **classes.model_dump(),
        "marks": list(scored.caveat_keys),
        "left_out": coverage.reasons,
        "results": [{"name": "model", "backbone": backbone, **measures}],
        "site": check_site_confounding(view, classes),
    }
    metrics |= summarise_evaluation(
        metrics, list(cases["case"][cases["far_from_training"] == "yes"]), cases_with_disagreement(cases)
    )
    metrics["warnings"] += [caveat.text_with_ids for caveat in values.caveats]

    def write_pages(results: Results) -> None:
        assert results.metrics
        trained = model.job.classes  # --negative may have placed more labels, whose calls can be wrong too
        negative = (*trained.negative, *filterfalse(trained.includes, classes.negative))
        known = trained.model_copy(update={"negative": negative})
        slides = collect_scored_slides(coverage.store, known, tables["cases"], scored.slides, patches)
        overlays = write_overlays(publisher, slides, scored.caveat_keys, describe_model(model), coverage)
        data = ReportData(view, cases.assign(name="model"), scored.slides, {"model": patches}, overlays, coverage)
        write_results_report("evaluation.html", publisher.stage, results.metrics, data, **model_template_values(model))

    return write_results(
        publisher,
        tables,
        metrics,
        result_rows=evaluation_result_rows,
        write_pages=write_pages,
        problems=scored.problems,
        note_caveats=True,
    )


def _score_between(scorer: DistributedPredictor, scored: View, denser: View, reporter: Reporter) -> pd.DataFrame | None:
    """The overlapping patches that have no score yet."""
    known = {(row.slide, row.x, row.y) for row in scored.rows()}
    view = denser.take([index for index, row in enumerate(denser.rows()) if (row.slide, row.x, row.y) not in known])
    if not len(view):
        return None
    with reporter.track(f"Scoring {pluralise(len(view), 'overlapping patch')}") as update:
        return patch_table(view, scorer.score(view, update), scorer.model.job.classes)


def _tables(model: SavedModel, view: View, scores: Scores) -> dict[str, pd.DataFrame]:
    classes = model.job.classes
    cases, patches = case_table(view, scores, classes), patch_table(view, scores, classes)
    slides, distance = slide_table(view, scores, classes), cases["case"].map(scores.distances)
    cases = cases.assign(
        call=called_class_names(cases, classes),
        distance=distance.round(3),
        far_from_training=(distance > 1).map({True: "yes", False: "no"}).where(distance.notna(), "unknown"),
    )
    return {
        "cases": flag_slide_disagreement(cases, whole_slide_rows(slides, view)),
        "slides": slides,
        "patches": patches,
    }
