"""What a study has left to do, with its time and disk space."""

import shutil
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.progress import Reporter, format_duration, pluralise
from wsi_ipf.pathology.cost import USUAL_FEATURE_WIDTH, CostModel
from wsi_ipf.pathology.recipe.settings import generator_notices
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.study.fold import SharedTasks
from wsi_ipf.pathology.study.plan import StudyPlan
from wsi_ipf.pathology.study.splits import splits_tasks
from wsi_ipf.pathology.synthesis.record import GeneratorJob, TrainedGenerator
from wsi_ipf.workflow.artifact_cache import ArtifactCache, report_rerun_reasons, rerun_reasons, topological_order
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.tasks import Cost, Task

SETUP_SECONDS = 0.3  # of any task
# Writing the results, in rows of `CostModel.row_seconds` and in bytes: for a slide's maps, and for a patch's rows.
PUBLISHING_ROWS_PER_SLIDE = 50_000
PUBLISHING_ROWS_PER_PATCH = 15
PUBLISHED_BYTES_PER_SLIDE = 1_000_000
PUBLISHED_BYTES_PER_PATCH = 500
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
    """A task that has still to run, with its estimated cost."""

    name: str
    kind: str
    seconds: float  # on one device of this machine
    disk_bytes: int
    reasons: list[str]  # why it must run again, if it was done before


class Forecast(NamedTuple):
    """The work that a study has left.

    Attributes:
        tasks: The pending tasks.
        finished: The number of tasks that are finished already.
        free_bytes: The free space on the disk of the study's work.
        publishing: The cost of what follows the tasks: refits to other splits and labels, tables, overlays and report.
        store_bytes: The size of the patches or features in the study's store, which is written already.
    """

    tasks: list[PendingTask]
    finished: int
    free_bytes: int
    publishing: Cost = Cost()
    store_bytes: int = 0

    @property
    def seconds(self) -> float:
        """The time that the pending tasks take on one device, with writing their results."""
        return sum(task.seconds for task in self.tasks) + self.publishing.seconds

    @property
    def disk_bytes(self) -> int:
        """The disk space that the pending tasks and their results need."""
        return sum(task.disk_bytes for task in self.tasks) + self.publishing.disk_bytes

    def __repr__(self) -> str:
        if not self.tasks:
            return f"Forecast(nothing pending, {pluralise(self.finished, 'task')} finished)"
        return (
            f"Forecast({pluralise(len(self.tasks), 'task')} pending, {self.finished} finished; "
            f"about {format_duration(self.seconds)} on one device, {self.disk_bytes / 1e9:.1f} GB)"
        )


def forecast_study(plan: StudyPlan, artifact_cache: ArtifactCache, machines: Machines, fold_method: str) -> Forecast:
    """Estimate the time and the disk space of each unfinished task, by timing the first device."""
    goals = plan.goals(artifact_cache)
    pending = artifact_cache.pending(goals)
    costs = _cost_model(plan.shared, machines.devices[0])
    tasks = []
    family_changes = _describe_family_changes(pending, artifact_cache)
    for task, reasons in rerun_reasons(pending, artifact_cache, family_changes).items():
        cost = task.step.cost(task, task.settings, costs)
        tasks.append(PendingTask(task.name, task.step.kind, SETUP_SECONDS + cost.seconds, cost.disk_bytes, reasons))
    torch.cuda.empty_cache()  # a worker may need this GPU next
    disk = shutil.disk_usage(artifact_cache.folder if artifact_cache.folder.exists() else artifact_cache.folder.parent)
    view = Store.from_artifact(plan.shared.store).view()
    # The arms without a backbone have too few features to matter.
    refits = [task for run, task in splits_tasks(plan, fold_method).items() if run.arm.uses_backbone]
    pending_refits = [task for task in refits if not artifact_cache.path(task).exists()]
    return Forecast(
        tasks,
        finished=len(topological_order(goals)) - len(tasks),
        free_bytes=disk.free,
        publishing=_publishing_cost(view, pending_refits, costs) if tasks else Cost(),
        store_bytes=len(view) * (4 * view.feature_space.width if view.feature_space else 3 * view.size**2),
    )


def _publishing_cost(view: View, refits: Sequence[Task], costs: CostModel) -> Cost:
    """Return the cost of the refits, the tables and the overlays, which grows with the slides and their patches."""
    slides = sum(entry.kind == "slide" for entry in view.entries)
    rows = slides * PUBLISHING_ROWS_PER_SLIDE + len(view) * PUBLISHING_ROWS_PER_PATCH
    seconds = rows * costs.row_seconds() + sum(task.step.cost(task, task.settings, costs).seconds for task in refits)
    return Cost(seconds, slides * PUBLISHED_BYTES_PER_SLIDE + len(view) * PUBLISHED_BYTES_PER_PATCH)


def _cost_model(shared: SharedTasks, device: str) -> CostModel:
    """Return the model that estimates the costs of this study's tasks on a device."""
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
        feature_width=view.feature_space.width if view.feature_space else USUAL_FEATURE_WIDTH,
    )


def _describe_family_changes(pending: Sequence[Task], artifact_cache: ArtifactCache) -> dict[Task, str]:
    """Return a reason for each generator that is pending because another GAN family was chosen.

    Families name their tasks differently, so the earlier generators are looked for in the task's whole folder.
    """
    reasons = {}
    for task in pending:
        job = task.settings
        if not isinstance(job, GeneratorJob):
            continue
        siblings = artifact_cache.path(task).parent.glob("*")
        generators = [Artifact.open(path) for path in siblings if artifact_kind(path) == task.step.kind]
        families = sorted({TrainedGenerator.from_artifact(artifact).settings.model for artifact in generators})
        if families and job.gan.model not in families:
            change = f"generator.model changed from {families[0]} to {job.gan.model}"
            reasons[task] = f"{change} (--gan-model {families[0]} goes back)"
    return reasons


def announce_plan(
    plan: StudyPlan, forecast: Forecast, machines: Machines, reporter: Reporter, each_task: bool = False
) -> None:
    """Tell the user the study's design and the work that is left. With `each_task`, list every pending task."""
    _announce_design(plan, machines, reporter)
    _announce_tasks(forecast, reporter, each_task)
    if forecast.tasks:
        _announce_totals(forecast, machines, plan.recipe.preset, reporter)


def _announce_design(plan: StudyPlan, machines: Machines, reporter: Reporter) -> None:
    """Report the cohort, the arms, the synthetic patches and the primary comparison."""
    recipe = plan.recipe
    shared = plan.shared
    class_sizes = " and ".join(f"{count} {name}" for name, count in Counter(shared.class_of.values()).items())
    patches = len(Store.from_artifact(shared.store))
    folds = {scoring.fold for scoring in plan.scorings}
    reporter.say(f"Cohort: {class_sizes} cases, {pluralise(patches, 'patch')}, {len(folds)} folds.")
    backbones = ", ".join(plan.backbones)
    reporter.say(f"Plan: preset {recipe.preset}; arms {', '.join(recipe.arms)}; {backbones}; on {machines}.")
    for note in shared.scale_notes:
        reporter.say(note)
    if shared.synthetic_sets:
        for notice in generator_notices(recipe.generator):
            reporter.say(notice)
    if received := shared.received:
        reporter.say(
            f"Synthetic patches: {len(received.view):,}, from {received.artifact.path}. {received.verdict.sentence}"
        )
    if recipe.primary_comparison:
        reporter.say("Primary comparison: case AUC of {} minus {}.".format(*recipe.primary_comparison))


def _announce_tasks(forecast: Forecast, reporter: Reporter, each_task: bool) -> None:
    """Report how much is finished, why any work is redone, and the time of each kind of task."""
    if forecast.finished:
        total = forecast.finished + len(forecast.tasks)
        reporter.say(f"  {forecast.finished} of {total} tasks are already finished.")
    report_rerun_reasons((task.reasons for task in forecast.tasks), reporter)
    kinds = dict.fromkeys([*TASK_NOUNS, *(task.kind for task in forecast.tasks)])
    for kind in kinds:
        tasks = [task for task in forecast.tasks if task.kind == kind]
        if not tasks:
            continue
        noun = TASK_NOUNS.get(kind, f"{kind} task")
        seconds = sum(task.seconds for task in tasks)
        reporter.say(f"  {pluralise(len(tasks), noun)}: about {format_duration(seconds)}")
        if each_task:
            for task in tasks:
                disk = f", {task.disk_bytes / 1e6:,.0f} MB" if task.disk_bytes > 1e6 else ""
                reporter.say(f"    {task.name}: {format_duration(task.seconds)}{disk}")
    if forecast.tasks:
        reporter.say(f"  refits, tables, overlays and report: about {format_duration(forecast.publishing.seconds)}")


def _announce_totals(forecast: Forecast, machines: Machines, preset: str, reporter: Reporter) -> None:
    """Report the time on all devices together, which is at least the longest task's, and the disk space."""
    longest_task = max(task.seconds for task in forecast.tasks)
    task_seconds = sum(task.seconds for task in forecast.tasks)
    seconds = max(longest_task, task_seconds / len(machines.devices)) + forecast.publishing.seconds
    alone = " on this machine alone" if machines.scheduler else ""
    reporter.say(
        f"Estimated time: about {format_duration(seconds)}{alone}. "
        "If it is stopped, the same command goes on from there."
    )
    advice = " Make room." if forecast.disk_bytes > forecast.free_bytes else ""
    reporter.say(
        f"Disk: at least {(forecast.store_bytes + forecast.disk_bytes) / 1e9:.1f} GB in all, of which "
        f"{forecast.disk_bytes / 1e9:.1f} GB is still to write, with {forecast.free_bytes / 1e9:.1f} GB free.{advice}"
    )
    if machines == Machines() and seconds > 3600 and preset != "quick":
        reporter.say("No GPU is in use. --preset quick runs a trial in minutes.")
