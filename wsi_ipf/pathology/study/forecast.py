"""What a study has left to do, and telling the user."""

import shutil
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from wsi_ipf.core.progress import Reporter, counted, duration
from wsi_ipf.pathology.recipe.generator import recipe_notices
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.study.estimate import Estimator
from wsi_ipf.pathology.study.plan import Plan
from wsi_ipf.pathology.synthesis.record import GeneratorJob, TrainedGenerator
from wsi_ipf.workflow.artifacts import Artifact, kind_of
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.reasons import reasons_for, say_why
from wsi_ipf.workflow.shelf import Shelf, in_order
from wsi_ipf.workflow.tasks import Task

TASK_NOUNS = {
    "generator": "generator",
    "store": "synthetic set",
    "audit": "audit",
    "features": "feature set",
    "covariates": "covariate table",
    "square features": "square feature set",
    "findings model": "findings model",
    "findings counts": "findings count",
    "model": "classifier fit",
    "scores": "scoring",
    "permutation test": "permutation test",
}


class Pending(NamedTuple):
    name: str
    kind: str
    seconds: float  # on one device of this machine
    disk_bytes: int
    reasons: list[str]  # why it must run again, if it was done before


class Forecast(NamedTuple):
    tasks: list[Pending]
    finished: int
    free_bytes: int


def forecast(plan: Plan, shelf: Shelf, machines: Machines) -> Forecast:
    goals = plan.goals(shelf)
    pending = shelf.pending(goals)
    estimator = Estimator(plan.shared, machines.devices[0])
    tasks = [
        Pending(task.name, task.step.kind, estimator.seconds(task), estimator.disk_bytes(task), reasons)
        for task, reasons in reasons_for(pending, shelf, _other_families(pending, shelf)).items()
    ]
    torch.cuda.empty_cache()  # a worker may need this GPU next
    disk = shutil.disk_usage(shelf.folder if shelf.folder.exists() else shelf.folder.parent)
    return Forecast(tasks, len(in_order(goals)) - len(tasks), disk.free)


def _other_families(pending: Sequence[Task], shelf: Shelf) -> dict[Task, str]:
    """Families name their tasks differently, so a change of family is looked for in the task's whole folder."""
    reasons = {}
    for task in pending:
        if isinstance(job := task.settings, GeneratorJob):
            beside = [
                Artifact.open(path) for path in shelf.path(task).parent.glob("*") if kind_of(path) == task.step.kind
            ]
            families = sorted({TrainedGenerator.of(artifact).settings.model for artifact in beside})
            if families and job.gan.model not in families:
                change = f"generator.model changed from {families[0]} to {job.gan.model}"
                reasons[task] = f"{change} (--gan-model {families[0]} goes back)"
    return reasons


def announce(plan: Plan, ahead: Forecast, machines: Machines, reporter: Reporter, each_task: bool = False) -> None:
    recipe, say, patches = plan.recipe, reporter.say, len(Store.of(plan.shared.store))
    sizes = " and ".join(f"{count} {name}" for name, count in Counter(plan.shared.class_of.values()).items())
    say(f"Cohort: {sizes} cases, {counted(patches, 'patch')}, {len({s.fold for s in plan.scorings})} folds.")
    say(f"Plan: preset {recipe.preset}; arms {', '.join(recipe.arms)}; {', '.join(plan.backbones)}; on {machines}.")
    for note in plan.shared.scale_notes:
        say(note)
    for notice in recipe_notices(recipe.generator) if plan.shared.synthetic_sets else ():
        say(notice)
    if received := plan.shared.received:
        say(f"Synthetic patches: {len(received.view):,}, from {received.artifact.path}. {received.verdict.sentence}")
    if recipe.primary_comparison:
        say("Primary comparison: case AUC of {} minus {}.".format(*recipe.primary_comparison))
    if ahead.finished:
        say(f"  {ahead.finished} of {ahead.finished + len(ahead.tasks)} tasks are already finished.")
    say_why((task.reasons for task in ahead.tasks), reporter)
    for kind in dict.fromkeys([*TASK_NOUNS, *(task.kind for task in ahead.tasks)]):
        if tasks := [task for task in ahead.tasks if task.kind == kind]:
            noun = TASK_NOUNS.get(kind, f"{kind} task")
            say(f"  {counted(len(tasks), noun)}: about {duration(sum(task.seconds for task in tasks))}")
            for task in tasks if each_task else ():
                disk = f", {task.disk_bytes / 1e6:,.0f} MB" if task.disk_bytes > 1e6 else ""
                say(f"    {task.name}: {duration(task.seconds)}{disk}")
    if not ahead.tasks:
        return
    each = [task.seconds for task in ahead.tasks]
    total, needed = max(*each, sum(each) / len(machines.devices)), sum(task.disk_bytes for task in ahead.tasks)
    alone = " on this machine alone" if machines.scheduler else ""
    say(f"Estimated time: about {duration(total)}{alone}. If it is stopped, the same command goes on from there.")
    room = " Make room." if needed > ahead.free_bytes else ""
    say(f"Disk: at least {needed / 1e9:.1f} GB, with {ahead.free_bytes / 1e9:.1f} GB free.{room}")
    if machines == Machines() and total > 3600 and recipe.preset != "quick":
        say("No GPU is in use. --preset quick runs a trial in minutes.")
