"""What a study has left to do, with its time and disk space."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import NamedTuple

import torch

from classify.backbones import Encoder, PatchClassifier
from classify.settings import EncoderSettings, FitSettings
from classify.training import predict_outputs
from wsi_ipf.core.digests import case_digest, digest
from wsi_ipf.core.progress import Reporter, format_duration, pluralise
from wsi_ipf.pathology.classifiers.features import feature_cache
from wsi_ipf.pathology.classifiers.finetune import FineTuneJob, patch_fitter
from wsi_ipf.pathology.classifiers.model import FeatureJob, ModelJob
from wsi_ipf.pathology.classifiers.pooled import PermutationJob
from wsi_ipf.pathology.classifiers.scoring import ScoreJob
from wsi_ipf.pathology.findings.features import SquaresJob
from wsi_ipf.pathology.findings.model import FindingsJob
from wsi_ipf.pathology.recipe.settings import generator_notices
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.study.fold import SharedTasks
from wsi_ipf.pathology.study.plan import StudyPlan
from wsi_ipf.pathology.synthesis.audit.metrics import MAX_ENCODED_PATCHES, audit_input_px
from wsi_ipf.pathology.synthesis.audit.run import AuditJob
from wsi_ipf.pathology.synthesis.record import GeneratorJob, TrainedGenerator
from wsi_ipf.pathology.synthesis.sampling import SampleJob
from wsi_ipf.pathology.synthesis.training import GeneratorCost
from wsi_ipf.workflow.artifact_cache import ArtifactCache, report_rerun_reasons, rerun_reasons, topological_order
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.cuda_graphs import select_fastest_step
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.tasks import Task
from wsi_ipf.workflow.training import StepFunction, random_image_batch, seconds_per_step, time_step

SETUP_SECONDS, FINDER_SECONDS = 0.3, 3
SQUARE_BYTES_A_PATCH = 200_000  # with DINOv2-S or DenseNet-121
FORWARD_SHARE_OF_FIT_STEP = 1 / 3
USUAL_BATCH = 32
OPERATIONS_A_PAIR = 290_000  # of a synthetic and a real patch, in the audit's search for copies
MATRIX_SIDE = 1024
SHUFFLING_A_CASE_SECONDS = 1e-4  # in the permutation test, for each fold and class, on any device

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


class Estimator:
    def __init__(self, shared: SharedTasks, device: str) -> None:
        recipe, view, received = shared.recipe, Store.from_artifact(shared.store).view(), shared.received
        parts = view.by_case() if not received else received.view.by_case() | view.by_case()
        self.patches = {case_digest(case): len(part) for case, part in parts.items()}
        self.view, self.synthetic_patches = view, shared.synthetic_patches
        self.compute = ComputeConfig.for_device(device, recipe.input_px)
        self.generator_px = min(view.size, received.view.size if received else recipe.generator.resolution)
        self._fit_steps: dict[str, float] = {}
        self.generators = GeneratorCost(device)

    def seconds(self, task: Task) -> float:
        job, work = task.settings, 0.0
        source = next(iter(task.inputs.values()), None)
        trained = source.settings if isinstance(source, Task) else None
        if isinstance(job, GeneratorJob):
            work = self.generators.training(job, sum(self._count(cases) for cases in job.cases.values()))
        elif isinstance(job, SampleJob) and isinstance(trained, GeneratorJob):
            work = self.generators.sampling(trained, self.synthetic_patches)
        elif isinstance(job, AuditJob):
            sets = [
                *map(self._count, job.cases.values()),
                *(self.synthetic_patches // len(job.cases) for _ in job.cases),
            ]
            encoded = sum(min(MAX_ENCODED_PATCHES, patches) for patches in sets)
            work = encoded * self._forward(replace(job.encoder.encoder, size=audit_input_px(self.generator_px)))
            searched = self.synthetic_patches + MAX_ENCODED_PATCHES * len(job.cases)
            pairs = searched * sum(map(self._count, job.cases.values()))
            work += pairs * OPERATIONS_A_PAIR * self._seconds_an_operation
        elif isinstance(job, FineTuneJob) and job.backbone:
            steps = job.fit.steps(job.examples or self._count(job.cases))
            work = steps * self._fit_step(job.backbone.encoder, job.fit.batch)
        elif isinstance(job, ScoreJob) and isinstance(trained, FineTuneJob) and trained.backbone:
            work = self._count(job.cases) * self._forward(trained.backbone.encoder)
        elif type(job) is FeatureJob and job.backbone:
            left = feature_cache(self.view, job, task.seed).patches_left
            work = left * self._encoding(job.backbone.encoder) if left else 0
        elif type(job) is SquaresJob:
            work = len(self.view) * self._encoding(job.backbone.encoder)
        elif isinstance(job, FindingsJob):
            work = FINDER_SECONDS
        elif isinstance(job, PermutationJob):
            fits = len(set(job.folds.values())) * len(job.classes.names)
            work = fits * len(job.folds) * SHUFFLING_A_CASE_SECONDS
        return SETUP_SECONDS + work

    def disk_bytes(self, task: Task) -> int:
        """Of the artifacts that are large."""
        if isinstance(task.settings, SampleJob):
            return self.synthetic_patches * self.generator_px**2 * 3
        if type(task.settings) is SquaresJob:
            return len(self.view) * SQUARE_BYTES_A_PATCH
        weights = task.files.get("weights")
        job = task.settings
        holds_backbone = isinstance(job, FeatureJob) and not (
            isinstance(job, ModelJob) and job.pooling and not job.for_use
        )
        return weights.stat().st_size if weights and holds_backbone else 0

    @cached_property
    def _seconds_an_operation(self) -> float:
        matrix = torch.ones(MATRIX_SIDE, MATRIX_SIDE, device=self.compute.device)
        return time_step(lambda: (matrix @ matrix)[0, 0]) / (2 * MATRIX_SIDE**3)

    def _encoding(self, encoder: EncoderSettings) -> float:
        """A foundation model may be too large for a step of fitting, which is how the others are timed."""
        if not encoder.tile_um:
            return self._forward(encoder)
        network = self.compute.to_device(Encoder(replace(encoder, tiles=1)))

        def stepper(count: int) -> StepFunction:
            images = random_image_batch(count, encoder.size, self.compute.device)
            return lambda: predict_outputs(network, images, self.compute.autocast)[0, 0]

        return seconds_per_step(stepper, USUAL_BATCH) / USUAL_BATCH * encoder.tiles**2

    def _forward(self, encoder: EncoderSettings) -> float:
        return self._fit_step(encoder, USUAL_BATCH) / USUAL_BATCH * FORWARD_SHARE_OF_FIT_STEP * encoder.views

    def _fit_step(self, encoder: EncoderSettings, batch: int) -> float:
        if (key := digest(asdict(encoder), batch)) not in self._fit_steps:
            self._fit_steps[key] = self._time_fit_step(encoder, batch)
        return self._fit_steps[key]

    def _count(self, cases: tuple[str, ...] | None) -> int:
        return self.synthetic_patches if cases is None else sum(self.patches[case] for case in cases)

    def _time_fit_step(self, encoder: EncoderSettings, batch: int) -> float:
        network = PatchClassifier(Encoder(encoder))

        def stepper(count: int) -> StepFunction:
            data = random_image_batch(count, encoder.size, self.compute.device), torch.arange(count) % 2
            return select_fastest_step(patch_fitter(network, lambda step: data, FitSettings(), 10_000, 0, self.compute))

        return seconds_per_step(stepper, batch)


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
    estimator = Estimator(plan.shared, machines.devices[0])
    tasks = [
        PendingTask(task.name, task.step.kind, estimator.seconds(task), estimator.disk_bytes(task), reasons)
        for task, reasons in rerun_reasons(pending, artifact_cache, _other_families(pending, artifact_cache)).items()
    ]
    torch.cuda.empty_cache()  # a worker may need this GPU next
    disk = shutil.disk_usage(artifact_cache.folder if artifact_cache.folder.exists() else artifact_cache.folder.parent)
    return Forecast(tasks, len(topological_order(goals)) - len(tasks), disk.free)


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
