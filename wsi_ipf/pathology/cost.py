"""The cost model that steps estimate their time from: the sizes of a study, and the speeds of its device."""

import json
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from classify.backbones import Encoder, PatchClassifier
from classify.settings import EncoderSettings, FitSettings
from classify.training import predict_outputs
from gan.families import FAMILIES
from gan.settings import RESOLUTIONS, GanSettings
from gan.training import InMemoryPatches, LevelSpan, TrainerSetup, TrainingSchedule
from wsi_ipf.workflow.cuda_graphs import select_fastest_step
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.training import (
    UNLIMITED_STEPS,
    StepFunction,
    patch_trainer,
    random_image_batch,
    seconds_per_step,
    time_step,
)

TIMED_BATCH = 32
TIMED_RUN_STEPS = 10_000  # the length of the run whose first steps are timed
FORWARD_SHARE_OF_TRAINING_STEP = 1 / 3
TIMED_MATRIX_SIDE = 1024
TIMED_VALUES = 2**23
TIMED_ROWS = 5000
USUAL_FEATURE_WIDTH = 1024


@dataclass(frozen=True)
class CostModel:
    """The sizes of a study, and the speeds of its device, each timed on noise when it is first needed.

    Attributes:
        compute: The device that will run the tasks, and its precision.
        patches_by_case: The number of patches of each case, by the case's digest.
        synthetic_patches: The number of patches in one synthetic set.
        synthetic_px: The side of a synthetic patch.
        feature_width: The number of a patch's features. Only feature files state it before they are read.
    """

    compute: ComputeConfig
    patches_by_case: Mapping[str, int]
    synthetic_patches: int
    synthetic_px: int
    feature_width: int = USUAL_FEATURE_WIDTH
    _timings: dict[tuple[object, str], float] = field(default_factory=dict)

    def count_patches(self, cases: Collection[str] | None) -> int:
        """Return the number of patches of these case digests. None stands for a whole synthetic set."""
        if cases is None:
            return self.synthetic_patches
        return sum(self.patches_by_case[case] for case in cases)

    def time_once(self, timer: Callable[..., float], *arguments: Any) -> float:
        """Return `timer(compute, *arguments)`, calling the timer only once for the same arguments."""
        key = (timer, repr(arguments))
        if key not in self._timings:
            self._timings[key] = timer(self.compute, *arguments)
        return self._timings[key]

    def training_step_seconds(self, encoder: EncoderSettings, batch: int) -> float:
        """Return the time of one step of fine-tuning."""
        return self.time_once(_time_training_step, encoder, batch)

    def forward_seconds(self, encoder: EncoderSettings) -> float:
        """Return the time to score one patch in all its views, as a share of a training step."""
        step_seconds = self.training_step_seconds(encoder, TIMED_BATCH)
        return step_seconds / TIMED_BATCH * FORWARD_SHARE_OF_TRAINING_STEP * encoder.views

    def encoding_seconds(self, encoder: EncoderSettings) -> float:
        """Return the time to encode one patch with a frozen encoder."""
        if not encoder.tile_um:
            return self.forward_seconds(encoder)
        # A foundation model may be too large for a training step.
        batch_seconds = self.time_once(_time_forward_pass, replace(encoder, tiles=1))
        return batch_seconds / TIMED_BATCH * encoder.tiles**2

    def generator_step_seconds(self, settings: GanSettings, level: int, batch: int) -> float:
        """Return the time of one step of training a generator, at one level of resolution."""
        return self.time_once(_time_generator_step, settings, level, batch)

    def generator_image_seconds(self, settings: GanSettings) -> float:
        """Return a generator's training time for one image at full resolution, the unit of its other costs."""
        return self.generator_step_seconds(settings, settings.levels - 1, settings.batch) / settings.batch

    def reading_seconds(self) -> float:
        """Return the time to read one patch's features from a file that the system has cached."""
        return self.feature_width * self.time_once(_time_copy) / TIMED_VALUES

    def row_seconds(self) -> float:
        """Return the time to turn one row of numbers into text, the unit of the work on tables and maps."""
        return self.time_once(_time_rows) / TIMED_ROWS

    def flop_seconds(self) -> float:
        """Return the time of one floating-point operation in a large matrix product."""
        return self.time_once(_time_matrix_product) / (2 * TIMED_MATRIX_SIDE**3)


def time_call(work: Callable[[], object]) -> float:
    """Return the seconds of one call on the host, after a call that warms it up."""
    work()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _time_copy(compute: ComputeConfig) -> float:
    values = np.ones(TIMED_VALUES, np.float32)
    return time_call(values.copy)


def _time_rows(compute: ComputeConfig) -> float:
    rows = np.random.default_rng(0).random((TIMED_ROWS, 10)).tolist()
    return time_call(lambda: list(map(json.dumps, rows)))


def _time_training_step(compute: ComputeConfig, encoder: EncoderSettings, batch: int) -> float:
    network = PatchClassifier(Encoder(encoder))

    def make_step(count: int) -> StepFunction:
        images = random_image_batch(count, encoder.size, compute.device)
        targets = torch.arange(count) % 2
        trainer = patch_trainer(network, lambda step: (images, targets), FitSettings(), TIMED_RUN_STEPS, 0, compute)
        return select_fastest_step(trainer)

    return seconds_per_step(make_step, batch)


def _time_forward_pass(compute: ComputeConfig, encoder: EncoderSettings) -> float:
    network = compute.to_device(Encoder(encoder))

    def make_step(count: int) -> StepFunction:
        images = random_image_batch(count, encoder.size, compute.device)
        return lambda: predict_outputs(network, images, compute.autocast)[0, 0]

    return seconds_per_step(make_step, TIMED_BATCH)


def _time_generator_step(compute: ComputeConfig, settings: GanSettings, level: int, batch: int) -> float:
    compute = ComputeConfig.for_device(str(compute.device), settings.critic_px)
    family = FAMILIES[settings.model]
    setup = TrainerSetup(0, compute.device, compute.autocast_for(family.float16))  # random weights take as long

    def make_step(count: int) -> StepFunction:
        patches = InMemoryPatches.from_noise(count, RESOLUTIONS[level], compute.device)
        trainer = family.trainer(settings, patches, setup)
        trainer.schedule = TrainingSchedule([LevelSpan(level, count, UNLIMITED_STEPS)])
        trainer.total_steps = UNLIMITED_STEPS
        return select_fastest_step(trainer)

    return seconds_per_step(make_step, batch)


def _time_matrix_product(compute: ComputeConfig) -> float:
    matrix = torch.ones(TIMED_MATRIX_SIDE, TIMED_MATRIX_SIDE, device=compute.device)
    return time_step(lambda: (matrix @ matrix)[0, 0])
