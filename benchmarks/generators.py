"""GAN training speed, against a plain float32 eager loop over the same network: python -m benchmarks.generators

It runs at 256 px on a GPU, and at 64 px with narrower layers on a CPU,
where it counts CPU time.
"""

import argparse
import time
from contextlib import ExitStack
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from gan import dcgan, layers, pggan, stylegan
from gan.families import FAMILIES
from gan.projected import critic, generator
from gan.settings import GanSettings
from gan.training import InMemoryPatches, LevelSpan, TrainerSetup, TrainingSchedule
from wsi_ipf.workflow.cuda_graphs import select_fastest_step
from wsi_ipf.workflow.training import UNLIMITED_STEPS

WARM_UP = 3


def textbook(x: Tensor, weight: Tensor, bias: Tensor | None, resample: str | None = None) -> Tensor:
    y = functional.conv2d(layers.upsample_2x(x) if resample == "up" else x, weight, bias, padding=weight.shape[-1] // 2)
    return layers.downsample_2x(y) if resample == "down" else y


def plainly() -> ExitStack:
    """Separate resampling and batch norms, torch's own derivatives, and its default memory layout."""
    stack = ExitStack()
    stack.enter_context(mock.patch.object(critic, "_streamline"))
    stack.enter_context(mock.patch.object(torch, "channels_last", torch.contiguous_format))
    for module in (dcgan, layers, pggan, stylegan, generator):
        stack.enter_context(mock.patch.object(module, "conv2d_resample", textbook, create=True))
    return stack


def images_per_second(settings: GanSettings, device: torch.device, autocast: torch.dtype | None, plain: bool) -> float:
    """The plain loop keeps its images on the host and reads the loss at each step."""
    side, steps = settings.resolution, stylegan.R1_EVERY * (1 if device.type == "cpu" else 8)
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    patches = InMemoryPatches.from_noise(settings.batch, side, "cpu" if plain else device)
    with plainly() if plain else ExitStack():
        trainer = FAMILIES[settings.model].trainer(
            settings, patches, TrainerSetup(0, device, None if plain else autocast)
        )
        trainer.schedule, trainer.total_steps = (
            TrainingSchedule([LevelSpan(settings.levels - 1, settings.batch, UNLIMITED_STEPS)]),
            UNLIMITED_STEPS,
        )
        step = trainer.step if plain else select_fastest_step(trainer)
        for _ in range(WARM_UP if device.type == "cpu" else 3 * stylegan.R1_EVERY):  # each form of step is recorded
            step().item()
        started = clock()
        for number in range(steps):
            loss = step()
            if plain or number == steps - 1:
                loss.item()
        return steps * settings.batch / (clock() - started)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resolution", type=int, default=256 if on_gpu else 64)
    parser.add_argument("--batch", type=int, default=GanSettings.batch)
    options, device = parser.parse_args(), torch.device("cuda:0" if on_gpu else "cpu")
    torch.backends.cudnn.benchmark = True
    bf16 = torch.cuda.get_device_capability()[0] >= 8 if on_gpu else torch.cpu._is_avx512_bf16_supported()
    print(
        f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {'bf16' if bf16 else 'no bf16'}, {options.resolution} px"
    )
    widths = {} if on_gpu else {"max_channels": 64, "channel_base": 1024}
    for model, family in FAMILIES.items():
        settings = family.settings(model, options.resolution, batch=options.batch, **widths)
        ours, plain = (images_per_second(settings, device, torch.bfloat16 if bf16 else None, x) for x in (False, True))
        print(
            f"{model:9} {ours:6.1f} images/s ({1000 / ours:.1f} s a thousand), plain {plain:6.1f}: {ours / plain:.2f}x"
        )


if __name__ == "__main__":
    main()
