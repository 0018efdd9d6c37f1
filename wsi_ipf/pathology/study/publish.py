"""A finished study's tables, metrics, overlays, report and model."""

import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from wsi_ipf.experiment.plots import write_plot
from wsi_ipf.experiment.publisher import write_results
from wsi_ipf.experiment.results import MODEL_DIR, WHY_LEFT_OUT, Results
from wsi_ipf.pathology.classifiers.card import write_card
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.scoring import read_scores, with_slide_scores
from wsi_ipf.pathology.cohort.caveats import CohortCaveat
from wsi_ipf.pathology.findings.diagnosis import FoldDiagnosis, finding_importances
from wsi_ipf.pathology.overlay.exports import write_overlays
from wsi_ipf.pathology.overlay.figures import plot_map_comparison
from wsi_ipf.pathology.overlay.scores import collect_scored_slides
from wsi_ipf.pathology.report.metrics import Metrics, check_site_confounding
from wsi_ipf.pathology.report.page import ReportData, embed_patch_strip, write_results_report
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
from wsi_ipf.pathology.study.arms import GAN
from wsi_ipf.pathology.study.conclusions import card_conclusions, compare_arms, describe_run, study_conclusions
from wsi_ipf.pathology.study.covariates import baseline_table, covariate_warnings
from wsi_ipf.pathology.study.plan import ArmRun, PlannedStudy, StudyPlan
from wsi_ipf.pathology.study.recipe import left_out_notice
from wsi_ipf.pathology.study.second_question import ARGUMENTS_KEY
from wsi_ipf.pathology.synthesis.audit.run import embed_audit_pictures
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.artifacts import Artifact

TABLES_VERSION = 2  # raise it when the same scores give other tables, so that a rerun writes them again

TablesByRun = dict[ArmRun, pd.DataFrame]


def publish_study(study: PlannedStudy) -> Results:
    plan, publisher, store = study.plan, study.publisher, Store.from_artifact(study.plan.shared.store)
    cases, slides, patches = _tables(plan, store, study.artifact_cache)
    cases |= {run: flag_slide_disagreement(cases[run], whole_slide_rows(slides[run], store.view())) for run in slides}
    coverage = CaseCoverage(store)
    every_case = {run: _with_unjoined(_with_unscored(table, coverage), study.caveats) for run, table in cases.items()}
    tables = {"cases": _joined(every_case, plan), "slides": _joined(slides, plan), "patches": _joined(patches, plan)}

    caveat_keys = [*study.caveat_keys, "primary-changed"] if _primary_changed(study) else study.caveat_keys
    metrics = {
        **plan.shared.classes.model_dump(),
        "marks": caveat_keys,
        "left_out": coverage.reasons,
        "folds": study.fold_method,
        **_measure(plan, store, study.artifact_cache, cases, patches),
    }
    metrics |= study_conclusions(metrics)
    if study.arms_left_out:
        metrics["arms_left_out"] = list(study.arms_left_out)
        metrics["finding"].append(left_out_notice(study.arms_left_out, plan.recipe.arms))
    if unjoined := sorted({case for caveat in study.caveats if caveat.unjoined for case in caveat.cases}):
        metrics["unjoined"] = unjoined
    metrics["warnings"] += disagreement_warnings(cases_with_disagreement(cases[plan.primary].query("repeat == 1")))
    metrics["warnings"] += covariate_warnings(plan.shared.covariates, plan.shared.class_of)
    metrics["warnings"] = [*(caveat.text_with_ids for caveat in study.caveats), *metrics["warnings"]]

    settings = plan.recipe.model_dump(mode="json") | {"backbones": plan.backbones}
    final = study.artifact_cache.result(plan.final(study.artifact_cache))
    task_keys = [task.key for task in plan.goals(study.artifact_cache)]
    images = [(entry.name, entry.path, entry.part) for entry in (*store.entries, *store.unread)]

    def write_model_and_pages(results: Results) -> None:
        assert results.metrics
        _write_model(study, final, results.metrics)
        write_pages(study, cases, slides, patches, results.metrics, settings)

    return write_results(
        publisher,
        tables,
        metrics,
        result_rows=study_result_rows,
        write_pages=write_model_and_pages,
        problems=study.left_out,
        choices=[plan.recipe.seed, plan.name_of(plan.primary), plan.recipe.primary_comparison],
        settings=settings | {ARGUMENTS_KEY: study.arguments.model_dump(mode="json")},
        sources=[task_keys, images, TABLES_VERSION],
        lineage=final.lineage,
    )


def _write_model(study: PlannedStudy, final: Artifact, metrics: Mapping[str, Any]) -> None:
    """Stage a copy of the final model with its card, which is meant to be sent on and so names no case."""
    without_ids = {caveat.text_with_ids: caveat.text_without_ids for caveat in study.caveats}
    on_card = {**metrics, "warnings": [without_ids.get(warning, warning) for warning in metrics["warnings"]]}
    model = SavedModel.open(shutil.copytree(final.path, study.publisher.stage / MODEL_DIR))
    write_card(model, on_card | card_conclusions(on_card))


def _primary_changed(study: PlannedStudy) -> bool:
    """Since the folder's first results under this preset, which are noted if these are they."""
    plan, publisher = study.plan, study.publisher
    primary = [plan.primary.backbone, plan.primary.arm.name, *(plan.recipe.primary_comparison or ())]
    first_primaries = {plan.recipe.preset: primary, **publisher.record.first_primaries}
    had_no_comparison = list(first_primaries[plan.recipe.preset]) == primary[:2]
    tests_gan = not plan.recipe.comparison and GAN.name in (plan.recipe.primary_comparison or ())
    if had_no_comparison and tests_gan:
        # The arms that waited for a GPU have joined, with the comparison that the preset fixed for them all along.
        first_primaries[plan.recipe.preset] = primary
    publisher.record = publisher.record.model_copy(update={"first_primaries": first_primaries})
    return list(first_primaries[plan.recipe.preset]) != primary


def _tables(
    plan: StudyPlan, store: Store, artifact_cache: ArtifactCache
) -> tuple[TablesByRun, TablesByRun, TablesByRun]:
    """Arms that score whole cases get rows for patches only where the overlays need them."""
    cases, slides, patches = defaultdict(list), defaultdict(list), defaultdict(list)
    for run, fold, repeat, held_out, task in plan.scorings:
        view, scores = store.view(held_out), read_scores(artifact_cache.result(task))
        columns = {"fold": fold, "backbone": run.backbone, "arm": run.arm.name, "repeat": repeat}
        cases[run].append(case_table(view, scores, plan.shared.classes, **columns))
        if run.arm.scores_patches or run == plan.primary:
            scores = with_slide_scores(scores, view, task, artifact_cache)
            slides[run].append(slide_table(view, scores, plan.shared.classes, **columns))
            patches[run].append(patch_table(view, scores, plan.shared.classes, **columns))

    def by_run(parts: Mapping[ArmRun, list[pd.DataFrame]]) -> TablesByRun:
        return {run: pd.concat(folds, ignore_index=True) for run, folds in parts.items()}

    return by_run(cases), by_run(slides), by_run(patches)


def _with_unscored(cases: pd.DataFrame, coverage: CaseCoverage) -> pd.DataFrame:
    """Each arm and repeat lists them, so that no filter of the table hides them."""
    if not coverage.left_out:
        return cases
    run = ["backbone", "arm", "repeat"]
    repeats = [coverage.annotate_cases(rows, **dict(zip(run, key, strict=True))) for key, rows in cases.groupby(run)]
    return pd.concat(repeats, ignore_index=True)


def _with_unjoined(cases: pd.DataFrame, caveats: Sequence[CohortCaveat]) -> pd.DataFrame:
    """Return the table with the reason in `left_out` for each scored case that lacks a row of covariates."""
    reasons = defaultdict(list)
    for caveat in caveats:
        for case in caveat.cases if caveat.unjoined else ():
            reasons[case].append(f"{caveat.sentence}.")
    scored = cases["patches"] > 0
    if not cases["case"][scored].isin(reasons).any():
        return cases
    rows = zip(cases["case"], scored, cases.get(WHY_LEFT_OUT, [""] * len(cases)), strict=True)
    why = [" ".join([earlier, *reasons[case]]).strip() if is_scored else earlier for case, is_scored, earlier in rows]
    return cases.assign(**{WHY_LEFT_OUT: why})


def _joined(tables: TablesByRun, plan: StudyPlan) -> pd.DataFrame:
    if any(arm.leaks for arm in plan.recipe.chosen_arms):
        tables = {run: table.assign(leaking="yes" if run.arm.leaks else "no") for run, table in tables.items()}
    return pd.concat(tables.values(), ignore_index=True)


def _measure(
    plan: StudyPlan, store: Store, artifact_cache: ArtifactCache, cases: TablesByRun, patches: TablesByRun
) -> dict[str, Any]:
    classes = plan.shared.classes
    by_case = {run: Metrics(table, classes) for run, table in cases.items()}
    audit = {fold: artifact_cache.result(task).details for fold, task in plan.audits.items()}
    verdict = plan.verdict(artifact_cache, {scoring.fold for scoring in plan.scorings})
    # Only its sender can search a received set for copies of their patients, which says nothing about its use here.
    passed = verdict.standing in ("passed", "likeness only")
    return {
        "primary": {"backbone": plan.primary.backbone, "arm": plan.primary.arm.name},
        "model": describe_run(plan.shipped_run(artifact_cache), plan),
        "results": [
            {
                **describe_run(run, plan),
                "leaking": run.arm.leaks,
                "case": measured.compute(),
                "patch": Metrics(patches[run], classes).compute() if run in patches else None,
            }
            for run, measured in by_case.items()
        ],
        "comparisons": compare_arms(plan, by_case, passed),
        "permutation_test": artifact_cache.result(plan.permutation).details or None,
        "site": check_site_confounding(store.view(), classes),
        "covariates": baseline_table(plan.shared.covariates, plan.shared.by_class(list(plan.shared.class_of))),
        "drivers": driving_findings(plan, artifact_cache) or None,
        "audit": audit or None,
        "synthetic": {
            "arms": [arm.name for arm in plan.recipe.chosen_arms if arm.synthetic],
            "received": bool(plan.shared.received),
            "patches": plan.shared.synthetic_patches,
            "standing": verdict.standing,
            "verdict": verdict.sentence,
        }
        if any(arm.synthetic for arm in plan.recipe.chosen_arms)
        else None,
    }


def driving_findings(plan: StudyPlan, artifact_cache: ArtifactCache) -> dict[str, list[dict[str, Any]]]:
    """By the name of each run that diagnoses from findings."""
    found = {}
    for run in (run for run in plan.runs if run.arm.needs_outlines):
        folds = [
            FoldDiagnosis(
                artifact_cache.result(one.task.inputs["model"]),
                artifact_cache.result(one.task.inputs["features"]),
                one.cases,
            )
            for one in plan.scorings
            if one.run == run
        ]
        found[plan.name_of(run)] = finding_importances(folds, plan.shared.classes, plan.shared.class_of)
    return found


def write_pages(
    study: PlannedStudy,
    cases: TablesByRun,
    by_slide: TablesByRun,
    patches: TablesByRun,
    metrics: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> None:
    plan, store = study.plan, Store.from_artifact(study.plan.shared.store)
    # The paper sets the primary arm beside the plainest that it is meant to improve on.
    runs = [*map(plan.run_of, plan.primary.arm.compared_with[-1:]), plan.primary]
    shown = {plan.name_of(run): run for run in runs if run in patches}
    first_repeat = {name: patches[run].query("repeat == 1") for name, run in shown.items()}
    coverage = CaseCoverage(store)
    slides = {
        name: collect_scored_slides(
            store,
            plan.shared.classes,
            coverage.annotate_cases(cases[run].query("repeat == 1")),
            by_slide[run].query("repeat == 1"),
            first_repeat[name],
        )
        for name, run in shown.items()
    }
    primary = plan.name_of(plan.primary)
    repeat = ", in its first repeat" if cases[plan.primary]["repeat"].max() > 1 else ""
    model = f"the {primary} arm ({plan.primary.arm.plain_description}){repeat}"
    overlays = write_overlays(study.publisher, slides[primary], metrics["marks"], model, coverage)
    named_cases = pd.concat(table.assign(name=plan.name_of(run)) for run, table in cases.items())
    maps = plot_map_comparison(slides)
    write_results_report(
        "study.html",
        study.publisher.stage,
        metrics,
        ReportData(
            store.view(), named_cases, by_slide[plan.primary].query("repeat == 1"), first_repeat, overlays, coverage
        ),
        settings=settings,
        arms=plan.recipe.chosen_arms,
        maps=maps and write_plot(study.publisher.stage, "maps", maps, metrics["marks"], "jpeg"),
        slide_um=store.view().where(lambda entry: entry.kind == "slide").patch_um,
        backbones=[backbone.settings for backbone in plan.shared.backbones.values()],
        features=plan.shared.given_features,
        scales=plan.shared.scale_notes,
        encoder=plan.shared.encoder,
        fold_count=named_cases["fold"].nunique(),
        **_synthetic_pictures(plan, store, study.artifact_cache),
    )


def _synthetic_pictures(plan: StudyPlan, store: Store, artifact_cache: ArtifactCache) -> dict[str, Any]:
    """Of the first fold's generators, or of the received set."""
    shared = plan.shared
    if shared.received:
        synthetic = shared.received.view
    elif shared.synthetic_sets:
        synthetic = Store.from_artifact(artifact_cache.result(next(iter(shared.synthetic_sets.values())))).view()
    else:
        return {"generator_px": None, "strips": {}, "audit_pictures": None}
    strips = {}
    for name, cases in () if plan.audits else shared.by_class(list(shared.class_of)).items():
        of_class = View.concat(
            [part for part in synthetic.by_case().values() if shared.classes.class_name(part.entries[0].label) == name]
        )
        strips[f"{name}, real"] = embed_patch_strip(store.view(cases), synthetic.size)
        strips[f"{name}, synthetic"] = embed_patch_strip(of_class, synthetic.size)
    audited = (
        embed_audit_pictures(artifact_cache.result(next(iter(plan.audits.values()))).path) if plan.audits else None
    )
    return {"generator_px": synthetic.size, "strips": strips, "audit_pictures": audited}
