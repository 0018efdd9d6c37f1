"""A finished study's tables, overlays, report and model."""

import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from wsi_ipf.core.digests import digest
from wsi_ipf.experiment.publishing import looks_warning
from wsi_ipf.experiment.results import MODEL, WHY_LEFT_OUT, Results, write_metrics, write_tables
from wsi_ipf.experiment.results_table import write_results
from wsi_ipf.pathology.classifiers.card import write_card
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.pathology.classifiers.scoring import read_scores, with_slide_scores
from wsi_ipf.pathology.cohort.caveats import Caveat
from wsi_ipf.pathology.report.measures import Measured, site_check
from wsi_ipf.pathology.report.result_rows import study_results
from wsi_ipf.pathology.report.tables import (
    case_table,
    disagreeing,
    noting_disagreement,
    patch_table,
    slide_table,
    whole_slides,
)
from wsi_ipf.pathology.report.wording import disagreement_warnings
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.coverage import Coverage
from wsi_ipf.pathology.study.arms.finetuned import GAN
from wsi_ipf.pathology.study.baseline import cohort_by_class, covariate_warnings
from wsi_ipf.pathology.study.comparisons import compare, described
from wsi_ipf.pathology.study.findings import driving_findings
from wsi_ipf.pathology.study.pages import Tables, write_pages
from wsi_ipf.pathology.study.plan import Plan, Run
from wsi_ipf.pathology.study.prepared import Study
from wsi_ipf.pathology.study.second_question import ARGUMENTS
from wsi_ipf.pathology.study.without_gpu import left_out_notice
from wsi_ipf.pathology.study.wording import card_findings, study_findings
from wsi_ipf.workflow.artifacts import versions
from wsi_ipf.workflow.shelf import Shelf

TABLES_VERSION = 2  # raise it when the same scores give other tables, so that a rerun writes them again


def publish(study: Study) -> Results:
    plan, publisher, store = study.plan, study.publisher, Store.of(study.plan.shared.store)
    cases, slides, patches = _tables(plan, store, study.shelf)
    cases |= {run: noting_disagreement(cases[run], whole_slides(slides[run], store.view())) for run in slides}
    coverage = Coverage(store)
    every_case = {run: _with_unjoined(_with_unscored(table, coverage), study.caveats) for run, table in cases.items()}
    tables = {"cases": _joined(every_case, plan), "slides": _joined(slides, plan), "patches": _joined(patches, plan)}
    write_tables(publisher.stage, tables)

    marks = [*study.marks, "primary-changed"] if _primary_changed(study) else study.marks
    metrics = {
        **plan.shared.classes.model_dump(),
        "marks": marks,
        "left_out": coverage.reasons,
        "folds": study.folds,
        "earlier_looks": publisher.count_look(
            plan.recipe.seed, plan.name_of(plan.primary), plan.recipe.primary_comparison
        ),
        **_measure(plan, store, study.shelf, cases, patches),
    }
    metrics |= study_findings(metrics)
    if study.arms_left_out:
        metrics["arms_left_out"] = list(study.arms_left_out)
        metrics["finding"].append(left_out_notice(study.arms_left_out, plan.recipe.arms))
    if unjoined := sorted({case for caveat in study.caveats if caveat.unjoined for case in caveat.cases}):
        metrics["unjoined"] = unjoined
    metrics["warnings"] += disagreement_warnings(disagreeing(cases[plan.primary].query("repeat == 1")))
    metrics["warnings"] += covariate_warnings(plan.shared.covariates, plan.shared.class_of)
    metrics["warnings"] += looks_warning(metrics["earlier_looks"])
    on_card = metrics | {"warnings": [*(caveat.without_cases for caveat in study.caveats), *metrics["warnings"]]}
    metrics["warnings"] = [*(caveat.with_cases for caveat in study.caveats), *metrics["warnings"]]

    settings = plan.recipe.model_dump(mode="json") | {"backbones": plan.backbones}
    images = [(entry.name, entry.path, entry.part) for entry in (*store.entries, *store.unread)]
    key = digest([task.key for task in plan.goals(study.shelf)], images, metrics, settings, versions(), TABLES_VERSION)
    if not publisher.is_current(key):
        final = study.shelf.result(plan.final(study.shelf))
        write_metrics(publisher.stage, metrics)
        write_results(publisher.stage, study_results(metrics), metrics)
        write_card(Model.open(shutil.copytree(final.path, publisher.stage / MODEL)), on_card | card_findings(on_card))
        write_pages(study, cases, slides, patches, metrics, settings)
        publisher.publish(key, settings | {ARGUMENTS: study.arguments.model_dump(mode="json")}, final.lineage)
    return Results(publisher.folder, tables, metrics, study.left_out, tuple(marks))


def _primary_changed(study: Study) -> bool:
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


def _tables(plan: Plan, store: Store, shelf: Shelf) -> tuple[Tables, Tables, Tables]:
    """Arms that score whole cases get rows for patches only where the overlays need them."""
    cases, slides, patches = defaultdict(list), defaultdict(list), defaultdict(list)
    for run, fold, repeat, held_out, task in plan.scorings:
        view, scores = store.view(held_out), read_scores(shelf.result(task))
        columns = {"fold": fold, "backbone": run.backbone, "arm": run.arm.name, "repeat": repeat}
        cases[run].append(case_table(view, scores, plan.shared.classes, **columns))
        if run.arm.scores_patches or run == plan.primary:
            scores = with_slide_scores(scores, view, task, shelf)
            slides[run].append(slide_table(view, scores, plan.shared.classes, **columns))
            patches[run].append(patch_table(view, scores, plan.shared.classes, **columns))

    def by_run(parts: Mapping[Run, list[pd.DataFrame]]) -> Tables:
        return {run: pd.concat(folds, ignore_index=True) for run, folds in parts.items()}

    return by_run(cases), by_run(slides), by_run(patches)


def _with_unscored(cases: pd.DataFrame, coverage: Coverage) -> pd.DataFrame:
    """Each arm and repeat lists them, so that no filter of the table hides them."""
    if not coverage.left_out:
        return cases
    run = ["backbone", "arm", "repeat"]
    repeats = [coverage.noted_in(rows, **dict(zip(run, key, strict=True))) for key, rows in cases.groupby(run)]
    return pd.concat(repeats, ignore_index=True)


def _with_unjoined(cases: pd.DataFrame, caveats: Sequence[Caveat]) -> pd.DataFrame:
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


def _joined(tables: Tables, plan: Plan) -> pd.DataFrame:
    if any(arm.leaks for arm in plan.recipe.chosen_arms):
        tables = {run: table.assign(leaking="yes" if run.arm.leaks else "no") for run, table in tables.items()}
    return pd.concat(tables.values(), ignore_index=True)


def _measure(plan: Plan, store: Store, shelf: Shelf, cases: Tables, patches: Tables) -> dict[str, Any]:
    classes = plan.shared.classes
    by_case = {run: Measured(table, classes) for run, table in cases.items()}
    audit = {fold: shelf.result(task).details for fold, task in plan.audits.items()}
    verdict = plan.verdict(shelf, {scoring.fold for scoring in plan.scorings})
    # Only its sender can search a received set for copies of their patients, which says nothing about its use here.
    passed = verdict.standing in ("passed", "likeness only")
    return {
        "primary": {"backbone": plan.primary.backbone, "arm": plan.primary.arm.name},
        "model": described(plan.shipped(shelf), plan),
        "results": [
            {
                **described(run, plan),
                "leaking": run.arm.leaks,
                "case": measured.measures(),
                "patch": Measured(patches[run], classes).measures() if run in patches else None,
            }
            for run, measured in by_case.items()
        ],
        "comparisons": compare(plan, by_case, passed),
        "permutation_test": shelf.result(plan.permutation).details or None,
        "site": site_check(store.view(), classes),
        "covariates": cohort_by_class(plan.shared.covariates, plan.shared.by_class(list(plan.shared.class_of))),
        "drivers": driving_findings(plan, shelf) or None,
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
