"""What a study has left to do, with its time and disk space."""

import shutil
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.progress import Reporter, format_duration, pluralise
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.recipe.settings import generator_notices
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.study.fold import SharedTasks
from wsi_ipf.pathology.study.plan import StudyPlan
from wsi_ipf.pathology.synthesis.record import GeneratorJob, TrainedGenerator
from wsi_ipf.workflow.artifact_cache import ArtifactCache, report_rerun_reasons, rerun_reasons, topological_order
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.tasks import Task

SETUP_SECONDS = 0.3  # of any task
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


class PendingTask(NamedTuple):
    name: str
    kind: str
    seconds: float  # on one device of this machine
    disk_bytes: int
    reasons: list[str]  # why it must run again, if it was done before


class Forecast(NamedTuple):
    tasks: list[PendingTask]
    finished: int
    free_bytes: int


def forecast_study(plan: StudyPlan, artifact_cache: ArtifactCache, machines: Machines) -> Forecast:
    goals = plan.goals(artifact_cache)
    pending = artifact_cache.pending(goals)
    costs = _cost_model(plan.shared, machines.devices[0])
    tasks = []
    for task, reasons in rerun_reasons(pending, artifact_cache, _other_families(pending, artifact_cache)).items():
        cost = task.step.cost(task, task.settings, costs)
        tasks.append(PendingTask(task.name, task.step.kind, SETUP_SECONDS + cost.seconds, cost.disk_bytes, reasons))
    torch.cuda.empty_cache()  # a worker may need this GPU next
    disk = shutil.disk_usage(artifact_cache.folder if artifact_cache.folder.exists() else artifact_cache.folder.parent)
    return Forecast(tasks, len(topological_order(goals)) - len(tasks), disk.free)


def _cost_model(shared: SharedTasks, device: str) -> CostModel:
    view = Store.from_artifact(shared.store).view()
    cases = view.by_case()
    synthetic_px = shared.recipe.generator.resolution
    if shared.received:
        cases = shared.received.view.by_case() | cases
        synthetic_px = shared.received.view.size
    return CostModel(
        compute=ComputeConfig.for_device(device, shared.recipe.input_px),
        patches_by_case={case_digest(case): len(case_view) for case, case_view in cases.items()},
        synthetic_patches=shared.synthetic_patches,
        synthetic_px=min(view.size, synthetic_px),
    )


def _other_families(pending: Sequence[Task], artifact_cache: ArtifactCache) -> dict[Task, str]:
    """Families name their tasks differently, so a change of family is looked for in the task's whole folder."""
    reasons = {}
    for task in pending:
        if isinstance(job := task.settings, GeneratorJob):
            beside = [
                Artifact.open(path)
                for path in artifact_cache.path(task).parent.glob("*")
                if artifact_kind(path) == task.step.kind
            ]
            families = sorted({TrainedGenerator.of(artifact).settings.model for artifact in beside})
            if families and job.gan.model not in families:
                change = f"generator.model changed from {families[0]} to {job.gan.model}"
                reasons[task] = f"{change} (--gan-model {families[0]} goes back)"
    return reasons


def announce_plan(
    plan: StudyPlan, ahead: Forecast, machines: Machines, reporter: Reporter, each_task: bool = False
) -> None:
    recipe, say, patches = plan.recipe, reporter.say, len(Store.from_artifact(plan.shared.store))
    sizes = " and ".join(f"{count} {name}" for name, count in Counter(plan.shared.class_of.values()).items())
    say(f"Cohort: {sizes} cases, {pluralise(patches, 'patch')}, {len({s.fold for s in plan.scorings})} folds.")
    say(f"Plan: preset {recipe.preset}; arms {', '.join(recipe.arms)}; {', '.join(plan.backbones)}; on {machines}.")
    for note in plan.shared.scale_notes:
        say(note)
    for notice in generator_notices(recipe.generator) if plan.shared.synthetic_sets else ():
        say(notice)
    if received := plan.shared.received:
        say(f"Synthetic patches: {len(received.view):,}, from {received.artifact.path}. {received.verdict.sentence}")
    if recipe.primary_comparison:
        say("Primary comparison: case AUC of {} minus {}.".format(*recipe.primary_comparison))
    if ahead.finished:
        say(f"  {ahead.finished} of {ahead.finished + len(ahead.tasks)} tasks are already finished.")
    report_rerun_reasons((task.reasons for task in ahead.tasks), reporter)
    for kind in dict.fromkeys([*TASK_NOUNS, *(task.kind for task in ahead.tasks)]):
        if tasks := [task for task in ahead.tasks if task.kind == kind]:
            noun = TASK_NOUNS.get(kind, f"{kind} task")
            say(f"  {pluralise(len(tasks), noun)}: about {format_duration(sum(task.seconds for task in tasks))}")
            for task in tasks if each_task else ():
                disk = f", {task.disk_bytes / 1e6:,.0f} MB" if task.disk_bytes > 1e6 else ""
                say(f"    {task.name}: {format_duration(task.seconds)}{disk}")
    if not ahead.tasks:
        return
    each = [task.seconds for task in ahead.tasks]
    total, needed = max(*each, sum(each) / len(machines.devices)), sum(task.disk_bytes for task in ahead.tasks)
    alone = " on this machine alone" if machines.scheduler else ""
    say(
        f"Estimated time: about {format_duration(total)}{alone}. If it is stopped, the same command goes on from there."
    )
    room = " Make room." if needed > ahead.free_bytes else ""
    say(f"Disk: at least {needed / 1e9:.1f} GB, with {ahead.free_bytes / 1e9:.1f} GB free.{room}")
    if machines == Machines() and total > 3600 and recipe.preset != "quick":
        say("No GPU is in use. --preset quick runs a trial in minutes.")
