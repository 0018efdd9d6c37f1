"""A finished study's tables, overlays, report and model."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import pandas as pd

from wsi_ipf.audit.run import pictures
from wsi_ipf.digests import digest
from wsi_ipf.files import write_json
from wsi_ipf.models.scoring import read_scores
from wsi_ipf.models.settings import LEAKING_ARM
from wsi_ipf.overlay.figures import maps_side_by_side
from wsi_ipf.overlay.folder import write_overlays
from wsi_ipf.overlay.scored import scored_slides
from wsi_ipf.progress import Reporter
from wsi_ipf.report.card import CARD, write_card
from wsi_ipf.report.findings import study_findings
from wsi_ipf.report.results import patch_strip, write_report
from wsi_ipf.results import (
    CASES,
    METRICS,
    OVERLAYS,
    PATCHES,
    REPORT,
    Measured,
    Results,
    case_table,
    patch_table,
    site_check,
    write_tables,
)
from wsi_ipf.store import Store
from wsi_ipf.study.comparisons import compare, run_name
from wsi_ipf.study.plan import POOLED, Plan, Run
from wsi_ipf.workflow.artifacts import Artifact, building, is_finished, kind_of, versions, write_manifest
from wsi_ipf.workflow.runner import Runner

MODEL = "model"
Tables = dict[Run, pd.DataFrame]


def publish(
    output: Path,
    plan: Plan,
    runner: Runner,
    left_out: list[str],
    marks: Sequence[str],
    folds: str,
    reporter: Reporter,
) -> Results:
    """`folds` says how they were made: "stratified", "site" or "given"."""
    store = Store.of(plan.store)
    cases, patches = _tables(plan, store, runner)
    before, primary = Artifact.open(output), [*plan.primary, *(plan.recipe.primary_comparison or ())]
    first_primaries = {plan.recipe.preset: primary} | before.details.get("first_primaries", {})
    marks = [*marks, *["primary-changed"] * (first_primaries[plan.recipe.preset] != primary)]
    metrics = {**plan.classes.model_dump(), "marks": list(marks), "left_out": left_out, "folds": folds}
    metrics |= _measure(plan, store, runner, cases, patches)
    metrics |= study_findings(metrics)
    all_cases, all_patches = (pd.concat(tables.values(), ignore_index=True) for tables in (cases, patches))
    for table in (all_cases, all_patches) if LEAKING_ARM in plan.recipe.arms else ():
        table["leaking"] = (table["arm"] == LEAKING_ARM).map({True: "yes", False: "no"})
    results = Results(output, all_cases, all_patches, metrics, left_out, tuple(marks))
    final = runner.result(plan.final)
    write_card(_place_model(final, output / MODEL, runner), metrics)
    settings = plan.recipe.model_dump(mode="json") | {"backbones": list(plan.backbones)}
    key = digest(
        [task.key for task in plan.goals], [entry.path for entry in store.entries], metrics, settings, versions()
    )
    written = [CASES, PATCHES, METRICS, REPORT, *(f"{OVERLAYS}/{name}" for name in before.details.get("overlays", []))]
    if before.key == key and all((output / name).exists() for name in written):
        return results

    write_manifest(output, "study", details=before.details)  # the old key must not vouch for half-new files
    write_tables(output, results.cases, results.patches)
    write_json(output / METRICS, metrics)
    # The paper sets the results with and without the GAN side by side. The primary arm comes last.
    shown = {run_name(run, plan): run for run in (plan.run_of("real"), plan.primary) if run in patches}
    first_repeat = {name: patches[run].query("repeat == 1") for name, run in shown.items()}
    slides = {
        name: scored_slides(store, plan.classes, cases[run].query("repeat == 1"), first_repeat[name])
        for name, run in shown.items()
    }
    overlays = write_overlays(output, slides[run_name(plan.primary, plan)], marks, reporter)
    view = store.view(plan.class_of)
    write_report(
        "study.html",
        output / REPORT,
        metrics,
        pd.concat(table.assign(name=run_name(run, plan)) for run, table in cases.items()),
        first_repeat,
        view,
        overlays,
        settings=settings,
        maps=maps_side_by_side(slides),
        slide_um=view.where(lambda entry: entry.kind == "slide").patch_um,
        backbones=[backbone.settings for backbone in plan.backbones.values()],
        fold_count=results.cases["fold"].nunique(),
        **_synthetic_pictures(plan, store, runner),
    )
    details = {"overlays": [path.name for path in overlays], "first_primaries": first_primaries}
    write_manifest(output, "study", key, settings, final.lineage, details)
    return results


def _tables(plan: Plan, store: Store, runner: Runner) -> tuple[Tables, Tables]:
    """Pooling arms score whole cases. They get rows for patches only where the overlays need them."""
    cases: dict[Run, list[pd.DataFrame]] = {}
    patches: dict[Run, list[pd.DataFrame]] = {}
    for run, fold, repeat, held_out, task in plan.scorings:
        scored = store.view(held_out), read_scores(runner.result(task))
        columns = {"fold": fold, **run._asdict(), "repeat": repeat}
        cases.setdefault(run, []).append(case_table(*scored, **columns))
        if run.arm not in POOLED or run == plan.primary:
            patches.setdefault(run, []).append(patch_table(*scored, **columns))

    def joined(parts: Mapping[Run, list[pd.DataFrame]]) -> Tables:
        return {run: pd.concat(tables, ignore_index=True) for run, tables in parts.items()}

    return joined(cases), joined(patches)


def _measure(plan: Plan, store: Store, runner: Runner, cases: Tables, patches: Tables) -> dict[str, Any]:
    by_case = {run: Measured(table, plan.classes) for run, table in cases.items()}
    audit = {fold: runner.result(task).details for fold, task in plan.audits.items()}
    passed = bool(audit) and all(figures["passed"] for fold in audit.values() for figures in fold.values())
    return {
        "primary": plan.primary._asdict(),
        "results": [
            {
                "name": run_name(run, plan),
                **run._asdict(),
                "leaking": run.arm == LEAKING_ARM,
                "case": measured.measures(),
                "patch": Measured(patches[run], plan.classes).measures() if run in patches else None,
            }
            for run, measured in by_case.items()
        ],
        "comparisons": compare(plan, {run: measured.evidence for run, measured in by_case.items()}, passed),
        "permutation_test": runner.result(plan.permutation).details or None,
        "site": site_check(store.view(plan.class_of), plan.classes),
        "audit": audit or None,
    }


def _synthetic_pictures(plan: Plan, store: Store, runner: Runner) -> dict[str, Any]:
    """Of the first fold's generators."""
    if not plan.synthetic:
        return {"generator_px": None, "strips": {}, "audit_pictures": None}
    synthetic, strips = Store.of(runner.result(next(iter(plan.synthetic.values())))).view(), {}
    for entry in [] if plan.audits else synthetic.entries:
        real = store.view([case for case, name in plan.class_of.items() if name == entry.label])
        strips[f"{entry.label}, real"] = patch_strip(real, synthetic.size)
        strips[f"{entry.label}, synthetic"] = patch_strip(synthetic.by_case()[entry.case], synthetic.size)
    audited = pictures(runner.result(next(iter(plan.audits.values()))).path) if plan.audits else None
    return {"generator_px": synthetic.size, "strips": strips, "audit_pictures": audited}


def _place_model(final: Artifact, path: Path, runner: Runner) -> Artifact:
    """Copy the final model out of the work folder. An earlier one that has no original there is moved in."""
    if kind_of(path) == "model" and (key := Artifact.open(path).key) != final.key:
        kept = {file.name for original in runner.folder.glob(f"*/*-{key[:12]}") for file in original.iterdir()}
        if {file.name for file in path.iterdir()} <= kept | {CARD}:
            shutil.rmtree(path)
        else:
            path.rename(mkdtemp(prefix="earlier-model-", dir=runner.folder))
    if not is_finished(path, final.key):
        with building(path, final.key) as folder:
            shutil.copytree(final.path, folder, dirs_exist_ok=True)
    return Artifact.open(path)
