"""GAN training speed, against a plain float32 eager loop over the same network: python -m benchmarks.generators

Needs only `gan` and torch. It runs at 256 px on a GPU, and at 64 px with narrower layers on a CPU.
"""

import argparse
import time
from contextlib import ExitStack
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from gan import dcgan, layers, pggan, stylegan
from gan.models import TRAINERS
from gan.settings import GanSettings

WARM_UP = 3


def textbook(x: Tensor, weight: Tensor, bias: Tensor | None, resample: str | None = None) -> Tensor:
    y = functional.conv2d(layers.double(x) if resample == "up" else x, weight, bias, padding=weight.shape[-1] // 2)
    return layers.halve(y) if resample == "down" else y


def plainly() -> ExitStack:
    """Separate resampling, torch's own derivatives, and its default memory layout."""
    stack = ExitStack()
    for module in (dcgan, layers, pggan, stylegan):
        stack.enter_context(mock.patch.object(module, "channels_last", Tensor.contiguous))
        stack.enter_context(mock.patch.object(module, "convolve", textbook, create=True))
    return stack


def images_per_second(settings: GanSettings, device: torch.device, autocast: torch.dtype | None, plain: bool) -> float:
    """The plain loop keeps its images on the host and reads the loss at each step."""
    side, steps = settings.resolution, stylegan.R1_EVERY * (1 if device.type == "cpu" else 8)
    images = torch.randint(256, (settings.batch, side, side, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    data = images.contiguous() if plain else images.to(device), torch.zeros(settings.batch, dtype=torch.long)
    trainer = TRAINERS[settings.model](settings, lambda step, count: data, 1, 0, device, None if plain else autocast)
    trainer.steps_done = trainer.total_steps - steps - WARM_UP
    with plainly() if plain else ExitStack():
        for _ in range(WARM_UP):
            trainer.step().item()
        started = time.perf_counter()
        for step in range(steps):
            loss = trainer.step()
            if plain or step == steps - 1:
                loss.item()
        return steps * settings.batch / (time.perf_counter() - started)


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
    for model in TRAINERS:
        settings = GanSettings(model, options.resolution, batch=options.batch, **widths)
        ours, plain = (images_per_second(settings, device, torch.bfloat16 if bf16 else None, x) for x in (False, True))
        print(
            f"{model:8} {ours:6.1f} images/s ({1000 / ours:.1f} s a thousand), plain {plain:6.1f}: {ours / plain:.2f}x"
        )


if __name__ == "__main__":
    main()
