"""Operators that Python issues for one training step at the standard sizes: python benchmarks/operators.py

They are counted on the tests' stand-in for an H100, so no GPU is needed. Views are left out, as they launch nothing.
"""

import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch

from classify.backbones import Encoder, PatchClassifier
from classify.settings import EncoderSettings, FitSettings
from gan.families import FAMILIES
from gan.training import InMemoryPatches, LevelSpan, TrainerSetup, TrainingSchedule
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.workflow.cuda_graphs import TrainerProtocol
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.training import patch_trainer, random_image_batch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from stand_in_gpu import BOX, install

BATCH, STEPS = 2, 1000  # the count depends on neither


def generator_trainer(model: str, compute: ComputeConfig) -> TrainerProtocol:
    family, settings = FAMILIES[model], Recipe.load("standard", None, generator={"model": model}).generator
    patches = InMemoryPatches.from_noise(BATCH, settings.resolution, compute.device)
    trainer = family.trainer(settings, patches, TrainerSetup(0, compute.device, compute.autocast_for(family.float16)))
    trainer.schedule = TrainingSchedule([LevelSpan(settings.levels - 1, BATCH, STEPS)])
    return trainer


def classifier_trainer(backbone: str, compute: ComputeConfig) -> TrainerProtocol:
    network = PatchClassifier(Encoder(EncoderSettings(backbone, 224)))
    batch = random_image_batch(BATCH, 224, compute.device), torch.arange(BATCH) % 2
    return patch_trainer(network, lambda step: batch, FitSettings(), STEPS, 0, compute)


def counts(trainer: TrainerProtocol) -> tuple[int, int]:
    """Of a plain step, and of one whose recorded part is a single launch after a copy of each input."""
    saved = []

    def run(form: Hashable, work: Callable[..., Any], *inputs: torch.Tensor) -> Any:
        before = BOX.operators.total()
        result = work(*inputs)
        saved.append(BOX.operators.total() - before - len(inputs) - 1)
        return result

    trainer.step()  # it makes the optimisers' state
    BOX.operators.clear()
    trainer.step(run)
    return BOX.operators.total(), BOX.operators.total() - sum(saved)


def main() -> None:
    install()
    compute = ComputeConfig.for_device("cuda:0")
    print("| Step | Plain | With a CUDA graph |\n|---|---|---|")
    for name in (*FAMILIES, "densenet121"):
        make = generator_trainer if name in FAMILIES else classifier_trainer
        print("| {} | {:,} | {:,} |".format(name, *counts(make(name, compute))), flush=True)


if __name__ == "__main__":
    main()
