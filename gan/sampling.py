"""Drawing images from a trained generator. All come as uint8 batches on the CPU, N x H x W x 3."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gan.training import BaseGenerator, TrainingStage

if TYPE_CHECKING:
    from gan.projected.generator import ProjectedGenerator

# A batch does not depend on free memory, as a GPU's random numbers depend on the batch.
BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**22}
MAX_BATCH = 256


def sample_images(
    generator: BaseGenerator,
    count: int,
    seed: int,
    batch: int | None = None,
    label: int = 0,
    stage: TrainingStage | None = None,
    autocast: torch.dtype | None = None,
) -> Iterator[Tensor]:
    """Yield `count` images of one class. A seed gives the same images on the same kind of device."""
    device = _device_of(generator)
    batch = batch or _batch_size(generator)
    normal = _noise_source(seed, device)
    for start in range(0, count, batch):
        # A whole batch is drawn even for the last few, so that the first images do not depend on the count.
        latents = normal(batch, generator.input_dim)[: count - start]
        classes = torch.full((len(latents),), label, device=device)
        with _inference(generator, autocast):
            images = generator(latents, classes, stage)
        yield _on_host(_as_bytes(images))


def sample_large_images(
    generator: "ProjectedGenerator", count: int, seed: int, label: int, size: int, autocast: torch.dtype | None = None
) -> Iterator[Tensor]:
    """Yield `count` images of `size` pixels from a periodic generator, one at a time."""
    device = _device_of(generator)
    normal = _noise_source(seed, device)
    classes = torch.full((1,), label, device=device)
    cells = math.ceil(size / generator.cell_px)
    inputs = sum(generator.input_sizes(cells))
    for _ in range(count):
        with _inference(generator, autocast):
            images = generator.generate_large(normal(1, inputs), classes, cells, _as_bytes)
        yield _on_host(images[..., :size, :size])


def morph_images(
    generator: BaseGenerator, first: int, second: int, steps: int, seed: int, autocast: torch.dtype | None = None
) -> Iterator[Tensor]:
    """Yield the first image that `sample` draws of class `first`, passing in equal steps to class `second`."""
    device = _device_of(generator)
    batch = _batch_size(generator)
    latent = _noise_source(seed, device)(batch, generator.input_dim)[:1]
    for weights in torch.linspace(0, 1, steps, device=device).split(batch):
        start, end = (torch.full((len(weights),), label, device=device) for label in (first, second))
        with _inference(generator, autocast):
            images = generator.blend(latent.repeat(len(weights), 1), start, end, weights)
        yield _on_host(_as_bytes(images))


def _device_of(generator: BaseGenerator) -> torch.device:
    return next(generator.parameters()).device


def _batch_size(generator: BaseGenerator) -> int:
    fitting = BATCH_PIXELS[_device_of(generator).type] // generator.resolution**2
    return max(1, min(MAX_BATCH, fitting))


def _noise_source(seed: int, device: torch.device) -> Callable[..., Tensor]:
    """Return a function that draws standard normal numbers of a given shape on the device."""
    if device.type == "cpu":  # NumPy's numbers, unlike torch's, are the same on every CPU
        numpy_random = np.random.default_rng(seed)
        return lambda *shape: torch.from_numpy(numpy_random.standard_normal(shape, dtype=np.float32))
    random = torch.Generator(device).manual_seed(seed)
    return lambda *shape: torch.randn(shape, device=device, generator=random)


@contextmanager
def _inference(generator: BaseGenerator, autocast: torch.dtype | None) -> Iterator[None]:
    generator.eval()
    precision = torch.autocast(_device_of(generator).type, autocast, enabled=autocast is not None)
    # Kernels that are chosen by timing differ between runs, and round differently.
    repeatable = torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, benchmark=False, deterministic=True)
    with torch.no_grad(), precision, repeatable:
        yield


def _as_bytes(images: Tensor) -> Tensor:
    return (images.float() + 1).mul_(127.5).round_().clamp_(0, 255).byte()


def _on_host(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).contiguous().cpu()
