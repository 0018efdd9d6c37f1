"""How long generators take to train and to sample, for the forecast."""

from dataclasses import replace
from functools import cache

import torch

from gan.models import TRAINERS
from gan.schedule import Schedule
from gan.settings import RESOLUTIONS, GanSettings
from wsi_ipf.pathology.synthesis.generators import GeneratorJob
from wsi_ipf.workflow.devices import Compute
from wsi_ipf.workflow.timing import Stepper, noise_images, seconds_per_step

FORWARD_SHARE_OF_STEP = 1 / 12


class GeneratorCost:
    """In seconds on one device."""

    def __init__(self, device: str) -> None:
        self.device, self._step = device, cache(self._time_step)

    def training(self, job: GeneratorJob, patches: int) -> float:
        schedule = Schedule(job.gan, patches, len(job.cases))
        return sum(span.steps * self._step(job.gan, span.level, span.batch) for span in schedule.spans)

    def sampling(self, job: GeneratorJob, patches: int) -> float:
        per_image = self._step(job.gan, job.gan.levels - 1, job.gan.batch) / job.gan.batch
        return patches * per_image * FORWARD_SHARE_OF_STEP

    def _time_step(self, settings: GanSettings, level: int, batch: int) -> float:
        compute = Compute.on(self.device, settings.resolution)

        def stepper(count: int) -> Stepper:
            data = noise_images(count, RESOLUTIONS[level], compute.device), torch.zeros(count, dtype=torch.long)
            probe = replace(settings, batch=count, max_batch=count, images=10**7, epochs=None)
            trainer = TRAINERS[settings.model](
                probe, lambda step, count: data, count, 0, compute.device, compute.gan_autocast
            )
            trainer.steps_done = sum(span.steps for span in trainer.schedule.spans if span.level < level)
            return trainer.step

        return seconds_per_step(stepper, batch)
