"""What a study has left to do, and telling the user."""

import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

from wsi_ipf.progress import SILENT, Reporter, counted, duration
from wsi_ipf.store import Store
from wsi_ipf.study.estimate import Estimator
from wsi_ipf.study.plan import Plan
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.runner import Runner, in_order

TASK_NOUNS = {
    "generator": "generator",
    "store": "synthetic set",
    "audit": "audit",
    "features": "feature set",
    "model": "classifier fit",
    "scores": "scoring",
    "permutation test": "permutation test",
}


class Pending(NamedTuple):
    name: str
    kind: str
    seconds: float  # on one device of this machine
    disk_bytes: int


class Forecast(NamedTuple):
    tasks: list[Pending]
    finished: int
    free_bytes: int


def forecast(plan: Plan, work: Path, machines: Machines) -> Forecast:
    pending = Runner(work, machines.devices[0], SILENT).pending(plan.goals)
    estimator = Estimator(Store.of(plan.store).view(), plan.recipe, machines.devices[0])
    tasks = [
        Pending(task.name, task.step.kind, estimator.seconds(task), estimator.disk_bytes(task)) for task in pending
    ]
    torch.cuda.empty_cache()  # a worker may need this GPU next
    return Forecast(tasks, len(in_order(plan.goals)) - len(tasks), shutil.disk_usage(work.parent).free)


def announce(plan: Plan, ahead: Forecast, machines: Machines, reporter: Reporter, each_task: bool = False) -> None:
    recipe, say, patches = plan.recipe, reporter.say, len(Store.of(plan.store))
    sizes = " and ".join(f"{count} {name}" for name, count in Counter(plan.class_of.values()).items())
    say(f"Cohort: {sizes} cases, {counted(patches, 'patch')}, {len({s.fold for s in plan.scorings})} folds.")
    say(f"Plan: preset {recipe.preset}; arms {', '.join(recipe.arms)}; {', '.join(plan.backbones)}; on {machines}.")
    if recipe.primary_comparison:
        say("Primary comparison: case AUC of {} minus {}.".format(*recipe.primary_comparison))
    if ahead.finished:
        say(f"  {ahead.finished} of {ahead.finished + len(ahead.tasks)} tasks are already finished.")
    for kind, noun in TASK_NOUNS.items():
        if tasks := [task for task in ahead.tasks if task.kind == kind]:
            say(f"  {counted(len(tasks), noun)}: about {duration(sum(task.seconds for task in tasks))}")
            for task in tasks if each_task else ():
                say(
                    f"    {task.name}: {duration(task.seconds)}"
                    + f", {task.disk_bytes / 1e6:,.0f} MB" * (task.disk_bytes > 1e6)
                )
    if not ahead.tasks:
        return
    each = [task.seconds for task in ahead.tasks]
    total, needed = max(*each, sum(each) / len(machines.devices)), sum(task.disk_bytes for task in ahead.tasks)
    alone = " on this machine alone" * bool(machines.scheduler)
    say(f"Estimated time: about {duration(total)}{alone}. If it is stopped, the same command goes on from there.")
    room = " Make room." * (needed > ahead.free_bytes)
    say(f"Disk: at least {needed / 1e9:.1f} GB, with {ahead.free_bytes / 1e9:.1f} GB free.{room}")
    if machines == Machines() and total > 3600 and recipe.preset != "quick":
        say("No GPU is in use. --preset quick runs a trial in minutes.")
