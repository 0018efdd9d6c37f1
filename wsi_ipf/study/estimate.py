"""How long tasks will take, from a few timed steps on the device that will run them."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache

import torch
from torch import Tensor

from classify.backbones import Encoder, PatchClassifier
from classify.settings import EncoderSettings, FitSettings
from gan.models import TRAINERS
from gan.schedule import Schedule
from gan.settings import RESOLUTIONS, GanSettings
from wsi_ipf.audit.measure import MAX_ENCODED, input_px
from wsi_ipf.audit.run import AuditJob
from wsi_ipf.digests import case_digest, digest
from wsi_ipf.models.classifiers import FitJob, patch_fitter
from wsi_ipf.models.features import FeatureJob
from wsi_ipf.models.generators import GeneratorJob
from wsi_ipf.models.scoring import ScoreJob
from wsi_ipf.models.settings import Recipe
from wsi_ipf.models.synthetic import SampleJob
from wsi_ipf.store import View
from wsi_ipf.workflow.devices import Compute
from wsi_ipf.workflow.tasks import Task

SMALL_BATCH, USUAL_BATCH = 2, 32
SLOW_SECONDS = 5.0  # a full batch that would take longer is not timed, but scaled up from a small one
TIMING_SECONDS = 0.1
SETUP_SECONDS = 0.3
FORWARD_SHARE_OF_FIT_STEP, FORWARD_SHARE_OF_GAN_STEP = 1 / 3, 1 / 12

Stepper = Callable[[], Tensor]


class Estimator:
    def __init__(self, view: View, recipe: Recipe, device: str) -> None:
        self.patches = {case_digest(case): len(part) for case, part in view.by_case().items()}
        self.synthetic_patches, self.compute = 2 * recipe.synthetic_per_class, Compute.on(device, recipe.input_px)
        self.generator_px = min(view.size, recipe.generator.resolution)
        self.gan_autocast = Compute.on(device, self.generator_px).gan_autocast
        self._fit_steps: dict[str, float] = {}
        self._gan_step = cache(self._time_gan_step)

    def seconds(self, task: Task) -> float:
        job, work = task.settings, 0.0
        source = next(iter(task.inputs.values()))
        trained = source.settings if isinstance(source, Task) else None
        if isinstance(job, GeneratorJob):
            schedule = Schedule(job.gan, sum(self._count(cases) for cases in job.cases.values()), len(job.cases))
            work = sum(span.steps * self._gan_step(job.gan, span.level, span.batch) for span in schedule.spans)
        elif isinstance(job, SampleJob) and isinstance(trained, GeneratorJob):
            per_image = self._gan_step(trained.gan, trained.gan.levels - 1, trained.gan.batch) / trained.gan.batch
            work = self.synthetic_patches * per_image * FORWARD_SHARE_OF_GAN_STEP
        elif isinstance(job, AuditJob):
            sets = [*map(self._count, job.cases.values()), *[self.synthetic_patches // 2] * 2]
            encoded = sum(min(MAX_ENCODED, patches) for patches in sets)
            work = encoded * self._forward(replace(job.encoder.encoder, size=input_px(self.generator_px)))
        elif isinstance(job, FitJob) and job.backbone:
            steps = job.fit.steps(job.examples or self._count(job.cases))
            work = steps * self._fit_step(job.backbone.encoder, job.fit.batch)
        elif isinstance(job, ScoreJob) and isinstance(trained, FitJob) and trained.backbone:
            work = self._count(job.cases) * self._forward(trained.backbone.encoder)
        elif type(job) is FeatureJob and job.backbone:
            work = sum(self.patches.values()) * self._forward(job.backbone.encoder)
        return SETUP_SECONDS + work

    def disk_bytes(self, task: Task) -> int:
        """Of the artifacts that are large."""
        if isinstance(task.settings, SampleJob):
            return self.synthetic_patches * self.generator_px**2 * 3
        weights = task.files.get("weights")
        return weights.stat().st_size if weights and task.step.kind in ("model", "features") else 0

    def _forward(self, encoder: EncoderSettings) -> float:
        return self._fit_step(encoder, USUAL_BATCH) / USUAL_BATCH * FORWARD_SHARE_OF_FIT_STEP

    def _fit_step(self, encoder: EncoderSettings, batch: int) -> float:
        if (key := digest(asdict(encoder), batch)) not in self._fit_steps:
            self._fit_steps[key] = self._time_fit_step(encoder, batch)
        return self._fit_steps[key]

    def _count(self, cases: tuple[str, ...] | None) -> int:
        return self.synthetic_patches if cases is None else sum(self.patches[case] for case in cases)

    def _noise(self, count: int, side: int) -> Tensor:
        return torch.randint(256, (count, side, side, 3), dtype=torch.uint8, device=self.compute.device).permute(
            0, 3, 1, 2
        )

    def _time_fit_step(self, encoder: EncoderSettings, batch: int) -> float:
        network = PatchClassifier(Encoder(encoder))

        def stepper(count: int) -> Stepper:
            data = self._noise(count, encoder.size), torch.arange(count) % 2
            return patch_fitter(network, lambda step: data, FitSettings(), 10_000, 0, self.compute).step

        return _seconds_per_step(stepper, batch)

    def _time_gan_step(self, settings: GanSettings, level: int, batch: int) -> float:
        def stepper(count: int) -> Stepper:
            data = self._noise(count, RESOLUTIONS[level]), torch.zeros(count, dtype=torch.long)
            probe = replace(settings, batch=count, max_batch=count, images=10**7, epochs=None)
            trainer = TRAINERS[settings.model](
                probe, lambda step, count: data, count, 0, self.compute.device, self.gan_autocast
            )
            trainer.steps_done = sum(span.steps for span in trainer.schedule.spans if span.level < level)
            return trainer.step

        return _seconds_per_step(stepper, batch)


def _seconds_per_step(stepper: Callable[[int], Stepper], batch: int) -> float:
    scaled = _timed(stepper(SMALL_BATCH)) * batch / SMALL_BATCH
    return scaled if scaled > SLOW_SECONDS else _timed(stepper(batch))


def _timed(step: Stepper) -> float:
    step().item()  # the first step chooses its kernels
    started, count = time.perf_counter(), 0
    while not count or time.perf_counter() - started < TIMING_SECONDS:
        step().item()
        count += 1
    return (time.perf_counter() - started) / count
