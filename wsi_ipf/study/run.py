"""From a table of slides to a report."""

import shutil
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsi_ipf.errors import InputError, refuse
from wsi_ipf.models.settings import LEAKING_ARM, Recipe
from wsi_ipf.progress import SILENT, Reporter, counted, duration
from wsi_ipf.slides.tiler import Workers
from wsi_ipf.store import View
from wsi_ipf.study.checks import Cohort, check_cohort, require_separate_patients
from wsi_ipf.tiling.inputs import require_plausible_mpp
from wsi_ipf.tiling.tile import Tiled, update_store
from wsi_ipf.workflow.artifacts import Artifact, claimed
from wsi_ipf.workflow.runner import SerialRunner, in_order

if TYPE_CHECKING:
    from wsi_ipf.results import Results
    from wsi_ipf.study.plan import Plan

STORE, WORK = "store", "work"
NAMES = (STORE, WORK, "model", "cases.csv", "patches.csv", "metrics.json", "report.html", "overlays")
TASK_NOUNS = {
    "generator": "generator",
    "store": "synthetic set",
    "audit": "audit",
    "features": "feature set",
    "model": "classifier fit",
    "scores": "scoring",
    "permutation test": "permutation test",
}


def tile_study(
    cohort: Path | str,
    output: Path | str,
    *,
    preset: str | None = None,
    config: Path | str | None = None,
    mpp: float | None = None,
    skip_failed: bool = False,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> Tiled:
    """The study's checks and tiling alone, so that its quality page can be read before any training."""
    recipe = Recipe.load(preset, config, **settings)
    checked = _checked(Path(cohort), recipe, mpp, skip_failed)
    with claimed(Path(output), "study", NAMES):
        return _tiled(Path(cohort), Path(output), checked, recipe, skip_failed, reporter)


def run_study(
    cohort: Path | str,
    output: Path | str,
    *,
    preset: str | None = None,
    config: Path | str | None = None,
    mpp: float | None = None,
    skip_failed: bool = False,
    different_patients: bool = False,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> "Results":
    """Cross-validate by case, with and without synthetic pretraining. A rerun skips what is finished.

    `settings` are keys of the settings file.
    """
    recipe, table, output = Recipe.load(preset, config, **settings), Path(cohort), Path(output)
    checked = _checked(table, recipe, mpp, skip_failed)

    # Loading torch takes seconds, so the table's problems come first.
    from wsi_ipf.audit.measure import find_encoder
    from wsi_ipf.models.classifiers import backbone_for, training_problems
    from wsi_ipf.models.scoring import require_patients
    from wsi_ipf.study.plan import Plan
    from wsi_ipf.study.publish import publish
    from wsi_ipf.workflow.devices import default_device

    found = [backbone_for(name, recipe) for name in dict.fromkeys(recipe.backbones)]
    if len(backbones := {backbone.settings.name: backbone for backbone in found}) < len(found):
        raise InputError("Two files of weights share a name, so their results could not be told apart. Rename one.")
    audit_encoder = find_encoder() if recipe.audit and "gan" in recipe.arms else None
    with claimed(output, "study", NAMES):
        tiled = _tiled(table, output, checked, recipe, skip_failed, reporter)
        view = tiled.store.view()
        require_patients(view)
        require_separate_patients(view, different_patients)
        class_of = {entry.case: checked.class_of(entry.label) for entry in view.entries}
        folds, problems = checked.folds([row for row in checked.rows if row.case in class_of], recipe)
        if len(set(class_of.values())) < 2:
            problems.append("only one class is left once the failed images are left out")
        refuse(problems + training_problems(view), table)

        plan = Plan(recipe, Artifact.open(output / STORE), checked.classes, class_of, backbones, audit_encoder)
        plan.cross_validate(folds, different_patients)
        runner = SerialRunner(output / WORK, default_device(), reporter)
        if reporter is not SILENT:
            _announce(plan, view, runner)
        runner.run(plan.goals)
        applies = {"different-patients": different_patients, "leaking": plan.primary.arm == LEAKING_ARM}
        marks = [*recipe.marks, *(mark for mark, applying in applies.items() if applying)]
        made = "site" if recipe.site_folds else "given" if any(row.fold for row in checked.rows) else "stratified"
        return publish(output, plan, runner, tiled.failures + tiled.empty, marks, made, reporter)


def _checked(table: Path, recipe: Recipe, mpp: float | None, skip_failed: bool) -> Cohort:
    require_plausible_mpp(mpp)
    with Workers() as workers:
        return check_cohort(table, recipe, mpp, skip_failed, workers)


def _tiled(table: Path, output: Path, cohort: Cohort, recipe: Recipe, skip_failed: bool, reporter: Reporter) -> Tiled:
    with Workers() as workers:
        tiled = update_store(output / STORE, cohort.inspection, recipe.tiling, workers, reporter, keep_others=False)
    if (tiled.failures or tiled.empty) and not skip_failed:
        remedy = f"A study uses every slide in {table}. Mend or remove these, or give --skip-failed."
        raise InputError("\n".join([*tiled.failures, *tiled.empty, remedy]))
    return tiled


def _announce(plan: "Plan", view: View, runner: SerialRunner) -> None:
    from wsi_ipf.study.estimate import Estimator

    recipe, say = plan.recipe, runner.reporter.say
    sizes = " and ".join(f"{count} {name}" for name, count in Counter(plan.class_of.values()).items())
    say(f"Cohort: {sizes} cases, {counted(len(view), 'patch')}, {len({s.fold for s in plan.scorings})} folds.")
    say(
        f"Plan: preset {recipe.preset}; arms {', '.join(recipe.arms)}; {', '.join(plan.backbones)}; on {runner.device}."
    )
    if recipe.primary_comparison:
        say("Primary comparison: case AUC of {} minus {}.".format(*recipe.primary_comparison))
    pending, planned = runner.pending(plan.goals), in_order(plan.goals)
    if len(pending) < len(planned):
        say(f"  {len(planned) - len(pending)} of {len(planned)} tasks are already finished.")
    estimator, total = Estimator(view, recipe, runner.device), 0.0
    for kind, noun in TASK_NOUNS.items():
        if tasks := [task for task in pending if task.step.kind == kind]:
            total += (seconds := sum(map(estimator.seconds, tasks)))
            say(f"  {counted(len(tasks), noun)}: about {duration(seconds)}")
    if pending:
        say(f"Estimated time: about {duration(total)}. If it is stopped, the same command goes on from there.")
        needed, free = sum(map(estimator.disk_bytes, pending)), shutil.disk_usage(runner.folder.parent).free
        say(f"Disk: at least {needed / 1e9:.1f} GB, with {free / 1e9:.1f} GB free.{' Make room.' * (needed > free)}")
    if runner.device == "cpu" and total > 3600 and recipe.preset != "quick":
        say("No GPU was found. --preset quick runs a trial in minutes.")
