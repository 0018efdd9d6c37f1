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
from stand_in_gpu import MACHINE, install

# The count depends on neither of these.
BATCH_SIZE = 2
STEPS = 1000


def generator_trainer(model: str, compute: ComputeConfig) -> TrainerProtocol:
    """Return a trainer of a GAN family at its full resolution, on noise."""
    family = FAMILIES[model]
    settings = Recipe.load("standard", None, generator={"model": model}).generator
    patches = InMemoryPatches.from_noise(BATCH_SIZE, settings.resolution, compute.device)
    trainer = family.trainer(settings, patches, TrainerSetup(0, compute.device, compute.autocast_for(family.float16)))
    trainer.schedule = TrainingSchedule([LevelSpan(settings.levels - 1, BATCH_SIZE, STEPS)])
    return trainer


def classifier_trainer(backbone: str, compute: ComputeConfig) -> TrainerProtocol:
    """Return a trainer that fine-tunes a backbone on noise."""
    network = PatchClassifier(Encoder(EncoderSettings(backbone, 224)))
    images = random_image_batch(BATCH_SIZE, 224, compute.device)
    targets = torch.arange(BATCH_SIZE) % 2
    return patch_trainer(network, lambda step: (images, targets), FitSettings(), STEPS, 0, compute)


def count_operators(trainer: TrainerProtocol) -> tuple[int, int]:
    """Return the operators of an eager step, and of a step with a CUDA graph.

    A graph replaces its recorded part by a single launch, after a copy of each input.
    """
    saved = []

    def run(form: Hashable, work: Callable[..., Any], *inputs: torch.Tensor) -> Any:
        before = MACHINE.operators.total()
        result = work(*inputs)
        saved.append(MACHINE.operators.total() - before - len(inputs) - 1)
        return result

    trainer.step()  # the first step makes the optimisers' state
    MACHINE.operators.clear()
    trainer.step(run)
    return MACHINE.operators.total(), MACHINE.operators.total() - sum(saved)


def main() -> None:
    """Print a Markdown table of the counts for every GAN family, and for DenseNet-121."""
    install()
    compute = ComputeConfig.for_device("cuda:0")
    print("| Step | Plain | With a CUDA graph |\n|---|---|---|")
    for name in (*FAMILIES, "densenet121"):
        make_trainer = generator_trainer if name in FAMILIES else classifier_trainer
        eager, with_graph = count_operators(make_trainer(name, compute))
        print(f"| {name} | {eager:,} | {with_graph:,} |", flush=True)


if __name__ == "__main__":
    main()
