"""GAN training speed, against a plain float32 eager loop over the same network: python -m benchmarks.generators

It runs at 256 px on a GPU, and at 64 px with narrower layers on a CPU, where it counts CPU time.
"""

import argparse
import time
from contextlib import ExitStack
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from gan import dcgan, layers, stylegan
from gan.families import FAMILIES
from gan.projected import critic, generator
from gan.settings import GanSettings
from gan.training import InMemoryPatches, LevelSpan, TrainerSetup, TrainingSchedule
from wsi_ipf.workflow.cuda_graphs import select_fastest_step
from wsi_ipf.workflow.training import UNLIMITED_STEPS

CPU_WARM_UP_STEPS = 3


def unfused_conv2d_resample(
    x: Tensor, weight: Tensor, bias: Tensor | None, resample: layers.Resample = None, padding: int | None = None
) -> Tensor:
    """Compute `layers.conv2d_resample` as a textbook would, with the resampling apart from the convolution."""
    same_padding = weight.shape[-1] // 2
    if padding is None:
        padding = same_padding
    if resample == "up":
        x = layers.upsample_2x(x)
        padding = 2 * same_padding - padding  # a transposed convolution's padding trims its output
    if padding < 0:
        x = functional.pad(x, [padding] * 4)
        padding = 0
    y = functional.conv2d(x, weight, bias, padding=padding)
    return layers.downsample_2x(y) if resample == "down" else y


def without_optimisations() -> ExitStack:
    """Return a context with separate resampling and batch norms, torch's own gradients, and its default layout."""
    stack = ExitStack()
    stack.enter_context(mock.patch.object(critic, "_streamline"))
    stack.enter_context(mock.patch.object(torch, "channels_last", torch.contiguous_format))
    for module in (dcgan, layers, stylegan, generator):
        stack.enter_context(mock.patch.object(module, "conv2d_resample", unfused_conv2d_resample))
    return stack


def images_per_second(settings: GanSettings, device: torch.device, autocast: torch.dtype | None, plain: bool) -> float:
    """Return the speed of training. The plain loop keeps its images on the host, and reads the loss at each step."""
    if device.type == "cpu":
        clock = time.process_time
        warm_up_steps = CPU_WARM_UP_STEPS
        steps = stylegan.R1_EVERY
    else:
        clock = time.perf_counter
        warm_up_steps = 3 * stylegan.R1_EVERY  # enough to record a CUDA graph of each form of step
        steps = 8 * stylegan.R1_EVERY
    patches = InMemoryPatches.from_noise(settings.batch, settings.resolution, "cpu" if plain else device)
    with without_optimisations() if plain else ExitStack():
        trainer = FAMILIES[settings.model].trainer(settings, patches, TrainerSetup(0, device, autocast))
        trainer.schedule = TrainingSchedule([LevelSpan(settings.levels - 1, settings.batch, UNLIMITED_STEPS)])
        trainer.total_steps = UNLIMITED_STEPS
        step = trainer.step if plain else select_fastest_step(trainer)
        for _ in range(warm_up_steps):
            step().item()
        started = clock()
        for index in range(steps):
            loss = step()
            if plain or index == steps - 1:
                loss.item()
        return steps * settings.batch / (clock() - started)


def main() -> None:
    """Time every family both ways, and print the speeds."""
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resolution", type=int, default=256 if on_gpu else 64)
    parser.add_argument("--batch", type=int, default=GanSettings.batch)
    options = parser.parse_args()

    torch.backends.cudnn.benchmark = True
    if on_gpu:
        device = torch.device("cuda:0")
        device_name = torch.cuda.get_device_name()
        has_bf16 = torch.cuda.get_device_capability()[0] >= 8
        widths = {}
    else:
        device = torch.device("cpu")
        device_name = "CPU"
        has_bf16 = torch.cpu._is_avx512_bf16_supported()
        widths = {"max_channels": 64, "channel_base": 1024}
    print(f"{device_name}, {'bf16' if has_bf16 else 'no bf16'}, {options.resolution} px")

    for model, family in FAMILIES.items():
        settings = family.settings(model, options.resolution, batch=options.batch, **widths)
        ours = images_per_second(settings, device, autocast=torch.bfloat16 if has_bf16 else None, plain=False)
        plain = images_per_second(settings, device, autocast=None, plain=True)
        print(
            f"{model:9} {ours:6.1f} images/s ({1000 / ours:.1f} s a thousand), plain {plain:6.1f}: {ours / plain:.2f}x"
        )


if __name__ == "__main__":
    main()
