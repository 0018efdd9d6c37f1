"""A finished study's tables, overlays, report and model."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from wsi_ipf.digests import digest
from wsi_ipf.files import write_json
from wsi_ipf.models.scoring import read_scores
from wsi_ipf.overlay.figures import write_overlays
from wsi_ipf.progress import Reporter
from wsi_ipf.report.results import patch_strip, write_report
from wsi_ipf.results import (
    CASES,
    METRICS,
    OVERLAYS,
    PATCHES,
    REPORT,
    Results,
    case_table,
    measure,
    patch_table,
    write_tables,
)
from wsi_ipf.store import Store
from wsi_ipf.study.plan import Plan, Run
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, building, is_finished, kind_of, versions, write_manifest
from wsi_ipf.workflow.runner import SerialRunner

MODEL = "model"


def publish(
    output: Path,
    plan: Plan,
    runner: SerialRunner,
    left_out: list[str],
    marks: Sequence[str],
    own_folds: bool,
    reporter: Reporter,
) -> Results:
    store, recipe = Store.of(plan.store), plan.recipe
    patches = pd.concat(
        [
            patch_table(store.view(cases), read_scores(runner.result(task)), fold=fold, **run._asdict(), repeat=1)
            for run, fold, cases, task in plan.scorings
        ],
        ignore_index=True,
    )
    cases = case_table(patches)

    def rows(table: pd.DataFrame, run: Run) -> pd.DataFrame:
        return table[(table["backbone"] == run.backbone) & (table["arm"] == run.arm)]

    metrics = {
        **plan.classes.model_dump(),
        "marks": list(marks),
        "left_out": left_out,
        "primary": plan.primary._asdict(),
        "results": [
            run._asdict() | measure(rows(cases, run), rows(patches, run), plan.classes)
            for run in dict.fromkeys(scoring.run for scoring in plan.scorings)
        ],
    }
    results = Results(output, cases, patches, metrics, left_out)
    final, before = runner.result(plan.final), Artifact.open(output)
    _place_model(final, output / MODEL, runner)
    settings = recipe.model_dump(mode="json")
    key = digest([task.key for task in plan.goals], [s.fold for s in plan.scorings], settings, left_out, versions())
    written = [CASES, PATCHES, METRICS, REPORT, *(f"{OVERLAYS}/{name}" for name in before.details.get("overlays", []))]
    if before.key == key and all((output / name).exists() for name in written):
        return results

    write_manifest(output, "study", details=before.details)  # the old key must not vouch for half-new files
    write_tables(output, cases, patches)
    write_json(output / METRICS, metrics)
    overlays = write_overlays(output, store, rows(patches, plan.primary), plan.classes.positive, marks, reporter)
    view = store.view(plan.class_of)
    synthetic = Store.of(runner.result(next(iter(plan.synthetic.values())))).view() if plan.synthetic else None
    strips = {}
    for entry in synthetic.entries if synthetic else []:
        assert synthetic
        real = store.view([case for case, name in plan.class_of.items() if name == entry.label])
        strips[f"{entry.label}, real"] = patch_strip(real, synthetic.size)
        strips[f"{entry.label}, synthetic"] = patch_strip(synthetic.by_case()[entry.case], synthetic.size)
    write_report(
        "study.html",
        output / REPORT,
        metrics,
        cases,
        view,
        overlays,
        settings=settings,
        strips=strips,
        generator_px=synthetic and synthetic.size,
        slide_um=view.where(lambda entry: entry.kind == "slide").patch_um,
        backbones=[backbone.name for backbone in plan.backbones.values()],
        folds=cases["fold"].nunique(),
        own_folds=own_folds,
    )
    write_manifest(output, "study", key, settings, final.lineage, {"overlays": [path.name for path in overlays]})
    return results


def _place_model(final: Artifact, path: Path, runner: SerialRunner) -> None:
    """Copy the final model out of the work folder. An earlier copy gives way, as its original stays there."""
    if kind_of(path) == "model" and (key := Artifact.open(path).key) != final.key:
        for original in runner.folder.glob(f"*/*-{key[:12]}"):
            for file in sorted(original.iterdir(), key=lambda file: file.name == MANIFEST):
                (path / file.name).unlink(missing_ok=True)
    if not is_finished(path, final.key):
        with building(path, final.key) as folder:
            shutil.copytree(final.path, folder, dirs_exist_ok=True)
