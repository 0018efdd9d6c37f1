"""Using a trained model on new input: `predict`, and `evaluate` against labels."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_ipf.core.errors import InputError, Message, Problem, TileOption, raise_if_problems
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.experiment.backbones import check_custom_network
from wsi_ipf.experiment.labels import Classes, resolve_binary_classes, resolve_multiclass
from wsi_ipf.experiment.leak_guard import require_held_out
from wsi_ipf.experiment.looks import ScoreInputs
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
    yes_or_no,
)
from wsi_ipf.pathology.classifiers.card import describe_model, model_caveats, model_template_values
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.predictor import DistributedPredictor, Predictor, Scores
from wsi_ipf.pathology.classifiers.references import Distances
from wsi_ipf.pathology.classifiers.scoring import score_held_out
from wsi_ipf.pathology.classifiers.tokens import SlideKey, TokenLogits, readers_by_slide
from wsi_ipf.pathology.cohort.inputs import InputPaths, as_paths
from wsi_ipf.pathology.overlay.scores import collect_scored_slides
from wsi_ipf.pathology.overlay.writer import OverlayWriter
from wsi_ipf.pathology.prediction.covariates import ClinicalInput, ClinicalValues
from wsi_ipf.pathology.prediction.inputs import (
    require_like_training,
    require_same_tiling,
    result_store_updater,
    seen_in_training,
    tile_for_model,
    tile_for_prediction,
)
from wsi_ipf.pathology.prediction.neighbours import open_training_patches
from wsi_ipf.pathology.prediction.report import Prediction, write_prediction_report
from wsi_ipf.pathology.report.flow import describe_case_inputs, describe_cohort
from wsi_ipf.pathology.report.metrics import Metrics, check_site_confounding, require_usable_prevalence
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

FEW_PATCHES = 5  # a call from fewer is marked
OVERLAP_STORE = "overlap-store"
PREDICTION_RESULTS = (CASES_CSV, SLIDES_CSV, PATCHES_CSV, OVERLAYS_DIR, REPORT_HTML)
EVALUATION_RESULTS = (*PREDICTION_RESULTS, METRICS_JSON, *PAPER_OUTPUTS)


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
    """Score new cases and their patches, draw an overlay for each slide, and write a report that explains each call.

    Args:
        model: A model's folder, from `train`, `export` or a study.
        inputs: Slides, patches, folders, cohort tables or stores. A model of `study --features` takes feature files.
        output: The folder for the results. Earlier ones there are moved aside.
        whole_slide: Whether to score all tissue, although the model was trained inside regions.
        overlap: The share of its width by which a patch overlaps the next in the maps. It changes no score.
        covariates_from: Tables in which to look for a clinical model's covariates, joined by case.
        training_store: The store or study that trained the model. The report then shows the nearest training
            patches. Without it, the results hold nothing of the training cases.
        devices: The devices to use, such as `[0, 1]` or `["cpu"]`. None chooses them.
        scheduler: The address of a Dask scheduler, or a cluster, on which to tile and score.
        reporter: Where progress is shown.
        **tiling: The keywords below. Slides are tiled as the model's were, but for the settings of `tile` that are
            given here: `patch_um`, `patch_px`, `size`, `min_tissue`, `min_focus`, `roi_include`, `roi_exclude` and
            `czi_colour`.

    Keyword Args:
        mpp: The microns per pixel of images whose scale neither their file nor their table gives.
        roi: The regions inside which to tile, as `tile` takes them.
        scene: The image to read from a file that holds several.
        workers: The number of threads that tile.
        features: The folder of the slides' feature files, for a model of `study --features`.

    Returns:
        The scores of `cases`, `slides` and `patches` as data frames, and the `failures`.

    Raises:
        InputError: If the input does not suit the model, or none of it can be scored.

    Example:
        >>> predict("out/model", ["new.svs"], "scored").cases
    """
    _check_overlap(overlap, inputs)
    saved_model = SavedModel.open(model)
    output = Path(output)
    if overlap and saved_model.training.features:
        cause = ("takes features, whose patches are cut already, so ", TileOption("overlap"), " cannot apply.")
        raise InputError(Problem(model, cause))
    check_custom_network(saved_model.job.backbone, saved_model.path, reporter.say)
    clinical_input = ClinicalInput(saved_model, inputs, covariates_from)
    predictor = DistributedPredictor(Machines.select(devices, scheduler), saved_model)
    training_patches = open_training_patches(saved_model, training_store)
    tiling["scheduler"] = scheduler

    scratch = (STORE_DIR, OVERLAP_STORE)
    with open_publisher(output, "prediction", PREDICTION_RESULTS, reporter, scratch=scratch) as publisher:
        reporter = publisher.reporter
        tiled = tile_for_prediction(saved_model, inputs, publisher, tiling, whole_slide=whole_slide)
        view = tiled.store.view()
        clinical_values = clinical_input.read(view, scored_against_labels=False)
        with reporter.track(f"Scoring {pluralise(len(view), 'patch')}") as progress:
            tissue_scores = predictor.score(view, progress)
        overlapping = None
        dense_tokens: Mapping[SlideKey, TokenLogits] = {}
        if overlap:
            dense_tiling = tiling | {"overlap": overlap}
            dense_store = output / OVERLAP_STORE
            overlapping, dense_tokens = _score_overlapping(predictor, view, inputs, dense_tiling, dense_store, reporter)

        coverage = CaseCoverage(tiled.store)
        tables = _build_tables(saved_model, view, tissue_scores, clinical_values)
        patches = tables["patches"]
        tables = add_seen_column(tables, seen_in_training(saved_model, view))
        tables["cases"] = coverage.annotate_cases(tables["cases"])
        caveat_keys = clinical_values.merge_caveat_keys(model_caveats(saved_model))
        tokens = readers_by_slide(tissue_scores.tokens)
        slides = collect_scored_slides(
            tiled.store,
            saved_model.job.classes,
            tables["cases"],
            tables["slides"],
            patches,
            tokens,
            overlapping,
            dense_tokens,
        )
        overlay_writer = OverlayWriter(publisher, slides, saved_model.artifact.key)
        tables["slides"] = tables["slides"].join(overlay_writer.measure_shares(), on="slide")
        write_tables(publisher.stage, tables | {"cases": add_caveat_column(tables["cases"], caveat_keys)})

        overlays = overlay_writer.write(caveat_keys, describe_model(saved_model), coverage)
        prediction = Prediction(predictor.local, tiled.store, tissue_scores, clinical_values, tables, overlays)
        write_prediction_report(publisher, prediction, training_patches)
        publisher.publish()
    return Results(output, tables, None, tiled.problems, caveat_keys)


def _check_overlap(overlap: float, inputs: InputPaths) -> None:
    """Refuse an overlap that is out of range, or that is asked of a store."""
    resolve_tile_settings({}, {"overlap": overlap})
    if overlap and any(artifact_kind(path) == "store" for path in as_paths(inputs)):
        raise InputError("--overlap cuts more patches, so it needs the slides. Give those in place of the store.")


def _score_overlapping(
    predictor: DistributedPredictor,
    scored: View,
    inputs: InputPaths,
    tiling: Mapping[str, Any],
    scratch_store: Path,
    reporter: Reporter,
) -> tuple[pd.DataFrame | None, Mapping[SlideKey, TokenLogits]]:
    """Tile the input again with overlap, and return the table and the tokens of the patches that `scored` lacks."""
    update_scratch = partial(update_store, scratch_store, reporter=reporter)
    dense = tile_for_model(predictor.model, inputs, update_scratch, tiling, reporter, labelled=False).store
    dense_view = dense.view()
    scored_places = {(row.slide, row.x, row.y) for row in scored.rows()}
    indices = [index for index, row in enumerate(dense_view.rows()) if (row.slide, row.x, row.y) not in scored_places]
    view = dense_view.take(indices)
    table = None
    tokens: Mapping[SlideKey, TokenLogits] = {}
    if len(view):
        with reporter.track(f"Scoring {pluralise(len(view), 'overlapping patch')}") as progress:
            scores = predictor.score(view, progress)
        table = patch_table(view, scores, predictor.model.job.classes)
        tokens = scores.tokens
    shutil.rmtree(dense.path)
    return table, tokens


def evaluate(
    model: Path | str,
    inputs: InputPaths,
    output: Path | str,
    *,
    negative: tuple[str, ...] | None = None,
    exclude: tuple[str, ...] | None = None,
    prevalence: float | None = None,
    different_patients: bool = False,
    whole_slide: bool = False,
    covariates_from: InputPaths = (),
    reporter: Reporter = SILENT,
    **tiling: Any,
) -> Results:
    """Measure a model on labelled cases that did not shape it.

    Args:
        model: A model's folder, from `train`, `export` or a study.
        inputs: Cohort tables or stores, with a case and a label for every image.
        output: The folder for the results. Earlier ones there are moved aside.
        negative: More labels to count as the negative class of a model of two classes.
        exclude: Labels whose cases are left out.
        prevalence: The positive label's share at which predictive values are given. None is that of these cases.
        different_patients: Whether to take cases that match a training case only by id, or by a near copy, for
            different patients.
        whole_slide: Whether to score all tissue, although the model was trained inside regions.
        covariates_from: More tables in which to look for a clinical model's covariates, joined by case.
        reporter: Where progress is shown.
        **tiling: `mpp`, `roi`, `scene`, `workers`, `features` and the settings of `tile`, as `predict` describes them.

    Returns:
        The scores of `cases`, `slides` and `patches` as data frames, with `metrics` and `failures`.

    Raises:
        LeakError: If any of the cases shaped the model, even through a generator.
        InputError: If a label is missing or belongs to no class, or the input does not suit the model.
    """
    saved_model = SavedModel.open(model)
    output = Path(output)
    check_custom_network(saved_model.job.backbone, saved_model.path, reporter.say)
    require_usable_prevalence(prevalence, saved_model.job.classes)
    clinical_input = ClinicalInput(saved_model, inputs, covariates_from)
    device = default_device()
    with open_publisher(output, "evaluation", EVALUATION_RESULTS, reporter, scratch=[STORE_DIR]) as publisher:
        reporter = publisher.reporter
        tiled = tile_for_model(saved_model, inputs, result_store_updater(publisher), tiling, reporter, labelled=True)
        all_patches = tiled.store.view()
        excluded = Classes(positive="", negative=exclude or ())
        coverage = CaseCoverage(tiled.store, lambda entry: not (entry.label and excluded.includes(entry.label)))
        view = all_patches.where(coverage.wanted)

        # A leak is the gravest reason to refuse, so it is looked for first.
        require_held_out(saved_model.artifact.lineage, case_lineages(view), different_patients)
        labels = [entry.label for entry in all_patches.entries]
        classes, label_problems = _assign_labels(labels, saved_model.job.classes, negative or (), exclude or ())
        _require_labelled_cases(view, label_problems)
        require_same_tiling(saved_model, tiled.store, tiling)
        require_like_training(saved_model, view, whole_slide=whole_slide, stated_um=tiling.get("patch_um"))
        clinical_values = clinical_input.read(view, different_patients=different_patients)

        with reporter.track(f"Scoring {pluralise(len(view), 'patch')}") as progress:
            tissue_scores = score_held_out(Predictor(saved_model, device), view, different_patients, progress)
        caveat_keys = model_caveats(saved_model)
        if different_patients:
            caveat_keys = (*caveat_keys, "different-patients")
        tables = _build_tables(saved_model, view, tissue_scores, clinical_values)
        scored = Results(output, tables, None, tiled.problems, clinical_values.merge_caveat_keys(caveat_keys))
        return _publish_evaluation(
            publisher, scored, saved_model, coverage, classes, clinical_values, prevalence, tissue_scores
        )


def _assign_labels(
    labels: list[str], model_classes: Classes, negative: Sequence[str], exclude: Sequence[str]
) -> tuple[Classes, list[str]]:
    """Assign the input's labels to the model's classes, and return those classes with the problems."""
    if model_classes.is_multiclass and negative:
        raise InputError(f"--negative is for a model of two classes, and this one calls {model_classes.description}.")
    if model_classes.is_multiclass:
        return resolve_multiclass(labels, model_classes.names, exclude, strict=False)
    left_out = Classes(positive="", negative=tuple(exclude))
    against = [label for label in (*model_classes.negative, *negative) if not left_out.includes(label)]
    return resolve_binary_classes(labels, model_classes.positive, against, exclude, strict=False)


def _require_labelled_cases(view: View, label_problems: Sequence[str]) -> None:
    """Raise one error for the labels that belong to no class and the cases that have none, or if no case is left."""
    problems: list[Message] = list(label_problems)
    for case in view.where(lambda entry: not entry.label).by_case():
        cause = f"case {case} has no label"
        remedy = "tile it from a cohort table"
        problems.append(Problem(f"case {case}", cause, remedy, kind="unlabelled case", inline=True))
    if not problems and not len(view):
        problems.append("every case is excluded")
    raise_if_problems(problems, "The input")


def _publish_evaluation(
    publisher: Publisher,
    scored: Results,
    model: SavedModel,
    coverage: CaseCoverage,
    classes: Classes,
    clinical_values: ClinicalValues,
    prevalence: float | None,
    tissue_scores: Scores,
) -> Results:
    """Measure the scores, and write them with their overlays and report."""
    cases = scored.cases
    patches = scored.patches
    view = coverage.store.view(list(cases["case"]))
    tables = {**scored.tables, "cases": coverage.annotate_cases(cases)}
    metrics = _measure_evaluation(scored, model, view, coverage, classes, prevalence)
    metrics["warnings"] += [caveat.text_with_ids for caveat in clinical_values.caveats]

    # --negative may have added labels to the model's, and their calls can be wrong too.
    model_classes = model.job.classes
    negative = (*model_classes.negative, *filterfalse(model_classes.includes, classes.negative))
    shown_classes = model_classes.model_copy(update={"negative": negative})
    tokens = readers_by_slide(tissue_scores.tokens)
    slides = collect_scored_slides(coverage.store, shown_classes, tables["cases"], scored.slides, patches, tokens)
    overlay_writer = OverlayWriter(publisher, slides, model.artifact.key)
    tables["slides"] = scored.slides.join(overlay_writer.measure_shares(), on="slide")

    def write_pages(results: Results) -> None:
        assert results.metrics
        overlays = overlay_writer.write(scored.caveat_keys, describe_model(model), coverage)
        data = ReportData(view, cases.assign(name="model"), scored.slides, {"model": patches}, overlays, coverage)
        write_results_report("evaluation.html", publisher.stage, results.metrics, data, **model_template_values(model))

    case_inputs = describe_case_inputs(view, [covariate.values for covariate in clinical_values.covariates])
    results = write_results(
        publisher,
        tables,
        metrics,
        result_rows=evaluation_result_rows,
        write_pages=write_pages,
        problems=scored.problems,
        note_caveats=True,
        score_inputs=ScoreInputs(model.artifact.key, case_inputs),
    )
    return replace(results, tables=tables)  # only the file has the column of notes


def _measure_evaluation(
    scored: Results, model: SavedModel, view: View, coverage: CaseCoverage, classes: Classes, prevalence: float | None
) -> dict[str, Any]:
    """Return the content of an evaluation's metrics.json."""
    cases = scored.cases
    encoder = model.job.backbone or model.training.features
    case_metrics = Metrics(cases, classes)
    result = {
        "name": "model",
        "backbone": encoder.name if encoder else "none",
        "case": case_metrics.compute(prevalence) | {"by_site": case_metrics.by_site(view)},
        "patch": Metrics(scored.patches, classes).compute(),
    }
    metrics: dict[str, Any] = {
        **classes.model_dump(),
        "marks": list(scored.caveat_keys),
        "left_out": coverage.reasons,
        **describe_cohort(coverage),
        "results": [result],
        "site": check_site_confounding(view, classes),
    }
    far_cases = list(cases["case"][cases["far_from_training"] == "yes"])
    return metrics | summarise_evaluation(metrics, far_cases, cases_with_disagreement(cases))


def _build_tables(
    model: SavedModel, view: View, tissue_scores: Scores, clinical_values: ClinicalValues
) -> dict[str, pd.DataFrame]:
    """Return the tables of cases, slides and patches. The first two include the covariates' evidence, if any."""
    classes = model.job.classes
    scores = clinical_values.combine_with_scores(tissue_scores)
    cases = case_table(view, scores, classes)
    patches = patch_table(view, scores, classes)
    slides = slide_table(view, scores, classes)
    cases = cases.assign(call=called_class_names(cases, classes), **_distance_columns(cases["case"], scores.distances))
    cases = cases.assign(few_patches=(cases["patches"] < FEW_PATCHES).map(yes_or_no))
    cases = flag_slide_disagreement(cases, whole_slide_rows(slides, view))
    return {"cases": clinical_values.annotate_cases(cases), "slides": slides, "patches": patches}


def _distance_columns(cases: pd.Series, distances: Mapping[str, Distances]) -> dict[str, pd.Series]:
    """Return the columns that say whether each case is other tissue, or else the same tissue in another stain."""
    tissue = cases.map({case: distance.tissue for case, distance in distances.items()}).astype(float)
    stain = cases.map({case: distance.stain for case, distance in distances.items()}).astype(float)
    return {
        "distance": tissue.round(3),
        "far_from_training": (tissue > 1).map(yes_or_no).where(tissue.notna(), "unknown"),
        "other_stain": ((stain > 1) & (tissue <= 1)).map(yes_or_no).where(stain.notna(), "unknown"),
    }
