"""Publishing a finished study: its tables, metrics, overlays, report and model."""

import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from classify.calibration import INDETERMINATE_MARGIN
from wsi_ipf.experiment.looks import ScoreInputs
from wsi_ipf.experiment.plots import write_plot
from wsi_ipf.experiment.publisher import write_results
from wsi_ipf.experiment.results import MODEL_DIR, WHY_LEFT_OUT, Results
from wsi_ipf.pathology.classifiers.card import write_card
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.scoring import read_scores, token_readers, with_slide_scores
from wsi_ipf.pathology.classifiers.tokens import TokenReader
from wsi_ipf.pathology.cohort.caveats import CohortCaveat
from wsi_ipf.pathology.findings.diagnosis import FoldDiagnosis, finding_importances
from wsi_ipf.pathology.overlay.figures import plot_map_comparison
from wsi_ipf.pathology.overlay.scores import ScoredSlide, collect_scored_slides
from wsi_ipf.pathology.overlay.writer import OVERLAYS_VERSION, OverlayWriter
from wsi_ipf.pathology.report.flow import describe_case_inputs, describe_cohort
from wsi_ipf.pathology.report.metrics import Metrics, check_site_confounding
from wsi_ipf.pathology.report.page import ReportData, embed_patch_strip, write_results_report
from wsi_ipf.pathology.report.readings import CONCLUSIVE_STANDINGS, ChanceVerdicts
from wsi_ipf.pathology.report.summary import disagreement_warnings
from wsi_ipf.pathology.report.tables import (
    case_table,
    cases_with_disagreement,
    flag_slide_disagreement,
    patch_table,
    slide_table,
    study_result_rows,
    whole_slide_rows,
)
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.cases import CaseCoverage
from wsi_ipf.pathology.study.arms import GAN, MIL
from wsi_ipf.pathology.study.conclusions import (
    card_conclusions,
    compare_arms,
    describe_run,
    study_conclusions,
)
from wsi_ipf.pathology.study.covariates import baseline_table, covariate_warnings
from wsi_ipf.pathology.study.other_labs import other_lab_warnings
from wsi_ipf.pathology.study.plan import ArmRun, PlannedStudy, StudyPlan
from wsi_ipf.pathology.study.recipe import left_out_notice
from wsi_ipf.pathology.study.second_question import ARGUMENTS_KEY
from wsi_ipf.pathology.study.splits import StudySplits
from wsi_ipf.pathology.synthesis.audit.run import embed_audit_pictures
from wsi_ipf.pathology.synthesis.verdicts import AuditVerdict
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.artifacts import Artifact

TABLES_VERSION = 3  # raise it when the same scores give other tables, so that a rerun writes them again

TablesByRun = dict[ArmRun, pd.DataFrame]


class ScoreTables(NamedTuple):
    """Each run's held-out scores, with the rows of all folds and repeats.

    A run that scores whole cases has tables of slides and patches only if it is primary, as the overlays need them.
    """

    cases: TablesByRun
    slides: TablesByRun
    patches: TablesByRun


def publish_study(study: PlannedStudy) -> Results:
    """Turn the finished tasks' scores into tables and metrics, and write them with the report and the final model."""
    plan = study.plan
    store = Store.from_artifact(plan.shared.store)
    scores = _read_score_tables(plan, store, study.artifact_cache)
    splits = StudySplits(study, scores.cases)
    primary_keys = [scoring.task.key for scoring in plan.scorings if scoring.run == plan.primary]
    overlay_writer = OverlayWriter(study.publisher, _collect_slides(study, scores, plan.primary), primary_keys)
    tables = _build_csv_tables(study, store, scores, overlay_writer.measure_shares())
    if splits.tables:
        tables["splits"] = pd.concat(splits.tables.values(), ignore_index=True)
    metrics = _build_metrics(study, store, scores, splits)

    settings = plan.recipe.model_dump(mode="json") | {"backbones": plan.backbones}
    final_model = study.artifact_cache.result(plan.final_model_task(study.artifact_cache))
    task_keys = [task.key for task in plan.goals(study.artifact_cache)]
    images = [(entry.name, entry.path, entry.part) for entry in (*store.entries, *store.unread)]

    choices: list[object] = [plan.recipe.seed, plan.name_of(plan.primary), plan.recipe.primary_comparison]
    if plan.recipe.indeterminate_margin != INDETERMINATE_MARGIN:
        choices.append(plan.recipe.indeterminate_margin)

    def write_model_and_pages(results: Results) -> None:
        assert results.metrics
        _write_model(study, final_model, results.metrics)
        _write_pages(study, scores, splits, results.metrics, settings, overlay_writer)

    return write_results(
        study.publisher,
        tables,
        metrics,
        result_rows=study_result_rows,
        write_pages=write_model_and_pages,
        problems=study.left_out,
        choices=choices,
        score_inputs=_describe_score_inputs(study, store.view()),
        settings=settings | {ARGUMENTS_KEY: study.arguments.model_dump(mode="json")},
        sources=[task_keys, images, TABLES_VERSION, OVERLAYS_VERSION],
        lineage=final_model.lineage,
    )


def _describe_score_inputs(study: PlannedStudy, view: View) -> ScoreInputs:
    """Return what decides the study's scores besides its settings and labels."""
    shared = study.plan.shared
    received = [shared.received.artifact.key] if shared.received else []
    if shared.other_labs:
        received += [received_set.artifact.key for received_set in shared.other_labs.sets]
        received += [model.artifact.key for model in shared.other_labs.models]
    weights = [network.settings.weights for network in shared.networks.values()]
    values: list[Mapping[str, object]] = [study.plan.folds, *(covariate.values for covariate in shared.covariates)]
    if outlines := shared.outlines:
        outline_digests = defaultdict(list)
        for entry in view.entries:
            if entry.image_key in outlines.by_image:
                outline_digests[entry.case].append(outlines.digest_of(entry.image_key))
        values.append({case: sorted(digests) for case, digests in outline_digests.items()})
    return ScoreInputs([received, weights], describe_case_inputs(view, values), study.fold_method)


def _read_score_tables(plan: StudyPlan, store: Store, artifact_cache: ArtifactCache) -> ScoreTables:
    """Read what each scoring task wrote, and join the folds of each run."""
    classes = plan.shared.classes
    case_parts = defaultdict(list)
    slide_parts = defaultdict(list)
    patch_parts = defaultdict(list)
    for run, fold, repeat, held_out, task in plan.scorings:
        view = store.view(held_out)
        scores = read_scores(artifact_cache.result(task))
        columns = {"fold": fold, "backbone": run.backbone, "arm": run.arm.name, "repeat": repeat}
        case_parts[run].append(case_table(view, scores, classes, **columns))
        if run.arm.scores_patches or run == plan.primary:
            scores = with_slide_scores(scores, view, task, artifact_cache)
            slide_parts[run].append(slide_table(view, scores, classes, **columns))
            patch_parts[run].append(patch_table(view, scores, classes, **columns))

    tables = ScoreTables(_concat_folds(case_parts), _concat_folds(slide_parts), _concat_folds(patch_parts))
    for run, slides in tables.slides.items():
        tables.cases[run] = flag_slide_disagreement(tables.cases[run], whole_slide_rows(slides, store.view()))
    return tables


def _concat_folds(parts: Mapping[ArmRun, list[pd.DataFrame]]) -> TablesByRun:
    return {run: pd.concat(folds, ignore_index=True) for run, folds in parts.items()}


def _collect_slides(study: PlannedStudy, scores: ScoreTables, run: ArmRun) -> list[ScoredSlide]:
    """Return the slides as a run scored them in its first repeat, which is what the maps show."""
    store = Store.from_artifact(study.plan.shared.store)
    tokens: dict[str, TokenReader] = {}
    for scoring in study.plan.scorings:
        if scoring.run == run and scoring.repeat == 1:
            tokens |= token_readers(store.view(scoring.cases), scoring.task, study.artifact_cache)
    cases = CaseCoverage(store).annotate_cases(_first_repeat(scores.cases[run]))
    slides = _first_repeat(scores.slides[run])
    patches = _first_repeat(scores.patches[run])
    return collect_scored_slides(store, study.plan.shared.classes, cases, slides, patches, tokens)


def _build_csv_tables(
    study: PlannedStudy, store: Store, scores: ScoreTables, shares: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    """Return the tables that are written as cases.csv, slides.csv and patches.csv. `shares` are those of the maps."""
    primary_slides = scores.slides[study.plan.primary]
    mapped_rows = _first_repeat(primary_slides)[["slide"]].join(shares, on="slide")
    slides = scores.slides | {study.plan.primary: primary_slides.join(mapped_rows[shares.columns])}
    coverage = CaseCoverage(store)
    cases = {}
    for run, scored_cases in scores.cases.items():
        all_cases = _add_unscored_cases(scored_cases, coverage)
        cases[run] = _note_missing_covariates(all_cases, study.caveats)
    return {
        "cases": _concat_runs(cases, study.plan),
        "slides": _concat_runs(slides, study.plan),
        "patches": _concat_runs(scores.patches, study.plan),
    }


def _add_unscored_cases(cases: pd.DataFrame, coverage: CaseCoverage) -> pd.DataFrame:
    """Add the cases that were left out to each repeat of a run, so that no filter of the table hides them."""
    if not coverage.left_out:
        return cases
    columns = ["backbone", "arm", "repeat"]
    repeats = []
    for values, rows in cases.groupby(columns):
        repeats.append(coverage.annotate_cases(rows, **dict(zip(columns, values, strict=True))))
    return pd.concat(repeats, ignore_index=True)


def _note_missing_covariates(cases: pd.DataFrame, caveats: Sequence[CohortCaveat]) -> pd.DataFrame:
    """Return the table with the reason in `left_out` for each scored case that lacks a row of covariates."""
    reasons = defaultdict(list)
    for caveat in caveats:
        if caveat.unjoined:
            for case in caveat.cases:
                reasons[case].append(f"{caveat.sentence}.")
    scored = cases["patches"] > 0
    if not cases["case"][scored].isin(reasons).any():
        return cases
    rows = zip(cases["case"], scored, cases.get(WHY_LEFT_OUT, [""] * len(cases)), strict=True)
    why = [" ".join([earlier, *reasons[case]]).strip() if is_scored else earlier for case, is_scored, earlier in rows]
    return cases.assign(**{WHY_LEFT_OUT: why})


def _concat_runs(tables: TablesByRun, plan: StudyPlan) -> pd.DataFrame:
    """Join the runs' tables, with a column `leaking` if any arm leaks."""
    if any(arm.leaks for arm in plan.recipe.chosen_arms):
        tables = {run: table.assign(leaking="yes" if run.arm.leaks else "no") for run, table in tables.items()}
    return pd.concat(tables.values(), ignore_index=True)


def _build_metrics(study: PlannedStudy, store: Store, scores: ScoreTables, splits: StudySplits) -> dict[str, Any]:
    """Return the content of metrics.json: the measurements, and the findings and warnings that follow from them."""
    plan = study.plan
    caveat_keys = study.caveat_keys
    if _primary_changed(study):
        caveat_keys = [*caveat_keys, "primary-changed"]
    metrics = {
        **plan.shared.classes.model_dump(),
        "marks": caveat_keys,
        "left_out": CaseCoverage(store).reasons,
        **describe_cohort(CaseCoverage(store), study.excluded),
        "folds": study.fold_method,
        **_measure_runs(plan, store, study.artifact_cache, scores, splits),
    }
    metrics |= study_conclusions(metrics)
    if study.arms_left_out:
        metrics["arms_left_out"] = list(study.arms_left_out)
        metrics["finding"].append(left_out_notice(study.arms_left_out, plan.recipe.arms))
    unjoined_caveats = [caveat for caveat in study.caveats if caveat.unjoined]
    if unjoined := sorted({case for caveat in unjoined_caveats for case in caveat.cases}):
        metrics["unjoined"] = unjoined
    metrics["warnings"] = [
        *(caveat.text_with_ids for caveat in study.caveats),
        *other_lab_warnings(metrics["other_labs"]),
        *metrics["warnings"],
        *disagreement_warnings(cases_with_disagreement(_first_repeat(scores.cases[plan.primary]))),
        *covariate_warnings(plan.shared.covariates, plan.shared.class_of),
    ]
    return metrics


def _primary_changed(study: PlannedStudy) -> bool:
    """Return whether the primary arm or comparison differs from the folder's first under this preset.

    If these are the first results under the preset, the publisher's record is made to note them.
    """
    plan = study.plan
    publisher = study.publisher
    primary = [plan.primary.backbone, plan.primary.arm.name, *(plan.recipe.primary_comparison or ())]
    first_primaries = {plan.recipe.preset: primary, **publisher.record.first_primaries}
    had_no_comparison = list(first_primaries[plan.recipe.preset]) == primary[:2]
    tests_gan = not plan.recipe.comparison and GAN.name in (plan.recipe.primary_comparison or ())
    if had_no_comparison and tests_gan:
        # The arms that waited for a GPU have joined, with the comparison that the preset fixed for them all along.
        first_primaries[plan.recipe.preset] = primary
    publisher.record = publisher.record.model_copy(update={"first_primaries": first_primaries})
    return list(first_primaries[plan.recipe.preset]) != primary


def _measure_runs(
    plan: StudyPlan, store: Store, artifact_cache: ArtifactCache, scores: ScoreTables, splits: StudySplits
) -> dict[str, Any]:
    """Return each run's metrics, the comparisons between runs, and the checks for confounding."""
    classes = plan.shared.classes
    case_metrics = {run: Metrics(table, classes) for run, table in (scores.cases | splits.tables).items()}
    audits = {fold: artifact_cache.result(task).details for fold, task in plan.audits.items()}
    verdict = plan.verdict(artifact_cache, {scoring.fold for scoring in plan.scorings})
    generators_passed = verdict.standing in CONCLUSIVE_STANDINGS
    results: list[dict[str, Any]] = [
        {
            **describe_run(run, plan),
            "leaking": run.arm.leaks,
            "case": metrics.compute(plan.recipe.prevalence, plan.recipe.indeterminate_margin),
            "patch": Metrics(scores.patches[run], classes).compute() if run in scores.patches else None,
        }
        for run, metrics in case_metrics.items()
    ]
    cases = {run: result["case"] for run, result in zip(case_metrics, results, strict=True)}
    primary_case = cases[plan.primary]
    primary_case["by_site"] = case_metrics[plan.primary].by_site(store.view())
    test = splits.permutation_test
    if test and "name" in test:
        test = test | {"auc": primary_case["auc"]}
    chance = ChanceVerdicts.from_metrics(cases, plan.primary, test)
    return {
        "primary": {"backbone": plan.primary.backbone, "arm": plan.primary.arm.name},
        "model": describe_run(plan.shipped_run(artifact_cache), plan),
        "results": results,
        "comparisons": compare_arms(plan, case_metrics, generators_passed, chance),
        "permutation_test": test,
        "site": check_site_confounding(store.view(), classes),
        "covariates": baseline_table(plan.shared.covariates, plan.shared.by_class(list(plan.shared.class_of))),
        "drivers": _rank_findings(plan, artifact_cache) or None,
        "audit": audits or None,
        "synthetic": _describe_synthetic_sets(plan, verdict),
        "other_labs": plan.describe_other_labs(artifact_cache),
    }


def _describe_synthetic_sets(plan: StudyPlan, verdict: AuditVerdict) -> dict[str, Any] | None:
    """Return what metrics.json says of the synthetic patches, or None if no arm uses any."""
    arms = [arm.name for arm in plan.recipe.chosen_arms if arm.synthetic]
    if not arms:
        return None
    return {
        "arms": arms,
        "received": bool(plan.shared.received),
        "patches": plan.shared.synthetic_patches,
        "standing": verdict.standing,
        "verdict": verdict.sentence,
    }


def _rank_findings(plan: StudyPlan, artifact_cache: ArtifactCache) -> dict[str, list[dict[str, Any]]]:
    """Return the importance of each finding, by the name of each run that diagnoses from findings."""
    importances = {}
    for run in plan.runs:
        if not run.arm.needs_outlines:
            continue
        folds = [
            FoldDiagnosis(
                artifact_cache.result(scoring.task.inputs["model"]),
                artifact_cache.result(scoring.task.inputs["features"]),
                scoring.cases,
            )
            for scoring in plan.scorings
            if scoring.run == run
        ]
        importances[plan.name_of(run)] = finding_importances(folds, plan.shared.classes, plan.shared.class_of)
    return importances


def _write_model(study: PlannedStudy, final_model: Artifact, metrics: Mapping[str, Any]) -> None:
    """Stage a copy of the final model with its card, which is meant to be sent on and so names no case."""
    without_ids = {caveat.text_with_ids: caveat.text_without_ids for caveat in study.caveats}
    card_metrics = {**metrics, "warnings": [without_ids.get(warning, warning) for warning in metrics["warnings"]]}
    model = SavedModel.open(shutil.copytree(final_model.path, study.publisher.stage / MODEL_DIR))
    write_card(model, card_metrics | card_conclusions(card_metrics))


def _write_pages(
    study: PlannedStudy,
    scores: ScoreTables,
    splits: StudySplits,
    metrics: Mapping[str, Any],
    settings: Mapping[str, Any],
    overlay_writer: OverlayWriter,
) -> None:
    """Stage the primary run's overlays and the report. Both show the first repeat's patches."""
    plan = study.plan
    stage = study.publisher.stage
    store = Store.from_artifact(plan.shared.store)
    coverage = CaseCoverage(store)
    # The paper sets the primary arm beside the plainest that it is meant to improve on.
    baselines = plan.primary.arm.compared_with
    runs = [plan.run_of(baselines[-1]), plan.primary] if baselines else [plan.primary]
    shown_runs = {plan.name_of(run): run for run in runs if run in scores.patches}
    patches = {name: _first_repeat(scores.patches[run]) for name, run in shown_runs.items()}
    scored_slides = {name: _collect_slides(study, scores, run) for name, run in shown_runs.items()}

    primary = plan.name_of(plan.primary)
    repeat = ", in its first repeat" if scores.cases[plan.primary]["repeat"].max() > 1 else ""
    if plan.primary in splits.tables:
        repeat = ", in the first split"
    model = f"the {primary} arm ({plan.primary.arm.simplest_description}){repeat}"
    overlays = overlay_writer.write(metrics["marks"], model, coverage)

    named_cases = pd.concat(table.assign(name=plan.name_of(run)) for run, table in scores.cases.items())
    primary_slides = _first_repeat(scores.slides[plan.primary])
    maps = plot_map_comparison(scored_slides)
    write_results_report(
        "study.html",
        stage,
        metrics,
        ReportData(
            store.view(), named_cases, primary_slides, patches, overlays, coverage, splits.tables.get(plan.primary)
        ),
        left_out_notice(study.arms_left_out, plan.recipe.arms) if study.arms_left_out else "",
        settings=_select_used_settings(settings, plan),
        arms=plan.recipe.chosen_arms,
        maps=write_plot(stage, "maps", maps, metrics["marks"], "jpeg") if maps else None,
        slide_um=store.view().where(lambda entry: entry.kind == "slide").patch_um,
        backbones=[backbone.settings for backbone in plan.shared.backbones.values()],
        features=plan.shared.feature_space,
        scales=plan.shared.scale_notes,
        encoder=plan.shared.encoder,
        fold_count=named_cases["fold"].nunique(),
        **_embed_synthetic_pictures(plan, store, study.artifact_cache),
    )


def _select_used_settings(settings: Mapping[str, Any], plan: StudyPlan) -> dict[str, Any]:
    """Return the settings without those of generators and kinds of model that the study does not have."""
    arms = plan.recipe.chosen_arms
    is_used = {
        **dict.fromkeys(("generator", "synthetic_per_class"), bool(plan.shared.synthetic_sets)),
        **dict.fromkeys(("pretrain", "finetune", "stain_jitter"), any(arm.trains_network for arm in arms)),
        "audit": any(arm.synthetic for arm in arms),
        "findings": any(arm.needs_outlines for arm in arms),
        "mil": MIL in arms,
    }
    return {name: value for name, value in settings.items() if is_used.get(name, True)}


def _embed_synthetic_pictures(plan: StudyPlan, store: Store, artifact_cache: ArtifactCache) -> dict[str, Any]:
    """Return the template's values that show the received set, or the first fold's synthetic set."""
    shared = plan.shared
    if shared.received:
        synthetic = shared.received.view
    elif shared.synthetic_sets:
        first_set = next(iter(shared.synthetic_sets.values()))
        synthetic = Store.from_artifact(artifact_cache.result(first_set)).view()
    else:
        return {"generator_px": None, "strips": {}, "audit_pictures": None}

    strips = {}
    audit_pictures = None
    if plan.audits:
        first_audit = next(iter(plan.audits.values()))
        audit_pictures = embed_audit_pictures(artifact_cache.result(first_audit).path)
    else:
        case_views = synthetic.by_case().values()
        for name, cases in shared.by_class(list(shared.class_of)).items():
            class_views = [view for view in case_views if shared.classes.class_name(view.entries[0].label) == name]
            strips[f"{name}, real"] = embed_patch_strip(store.view(cases), synthetic.size)
            strips[f"{name}, synthetic"] = embed_patch_strip(View.concat(class_views), synthetic.size)
    return {"generator_px": synthetic.size, "strips": strips, "audit_pictures": audit_pictures}


def _first_repeat(table: pd.DataFrame) -> pd.DataFrame:
    return table.query("repeat == 1")
