"""Sampling from a trained generator. All images come as uint8 batches on the CPU, N x H x W x 3."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gan.training import BaseGenerator, TrainingStage, autocast_context

if TYPE_CHECKING:
    from gan.projected.generator import ProjectedGenerator

# The batch size does not depend on free memory, as a GPU's random numbers depend on the batch size.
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
    """Yield batches of images of one class.

    Args:
        generator: The network, on the device that is to run it. It is left in evaluation mode.
        count: The number of images in all.
        seed: A seed gives the same images on the same kind of device.
        batch: The batch size. None chooses one from the device and the resolution.
        label: The index of the class.
        stage: The stage of progressive training to sample at. None means full resolution.
        autocast: The dtype of mixed precision, or None for float32.
    """
    device = _device_of(generator)
    batch = batch or _default_batch_size(generator)
    randn = _seeded_randn(seed, device)
    for start in range(0, count, batch):
        # A whole batch is drawn even for the last few, so that the first images do not depend on the count.
        latents = randn(batch, generator.input_dim)[: count - start]
        classes = torch.full((len(latents),), label, device=device)
        with _deterministic_inference(generator, autocast):
            images = generator(latents, classes, stage)
        yield _to_host(_to_uint8(images))


def sample_large_images(
    generator: "ProjectedGenerator", count: int, seed: int, label: int, size: int, autocast: torch.dtype | None = None
) -> Iterator[Tensor]:
    """Yield seamless images that are larger than the training patches, in batches of one.

    Args:
        generator: A network that was trained with `periodic`.
        count: The number of images.
        seed: A seed gives the same images on the same kind of device.
        label: The index of the class.
        size: The side of each image, in pixels.
        autocast: The dtype of mixed precision, or None for float32.
    """
    device = _device_of(generator)
    randn = _seeded_randn(seed, device)
    classes = torch.full((1,), label, device=device)
    cells = math.ceil(size / generator.cell_px)
    input_dim = sum(generator.input_sizes(cells))
    for _ in range(count):
        with _deterministic_inference(generator, autocast):
            images = generator.generate_large(randn(1, input_dim), classes, cells, _to_uint8)
        yield _to_host(images[..., :size, :size])


def morph_images(
    generator: BaseGenerator, first: int, second: int, steps: int, seed: int, autocast: torch.dtype | None = None
) -> Iterator[Tensor]:
    """Yield batches of images in which one patch passes from one class to another.

    Args:
        generator: A conditional network that implements `blend`.
        first: The index of the class to start from.
        second: The index of the class to end at.
        steps: The number of equally spaced images, including both ends.
        seed: The morph starts at the first image that `sample_images` gives for this seed.
        autocast: The dtype of mixed precision, or None for float32.
    """
    device = _device_of(generator)
    batch = _default_batch_size(generator)
    randn = _seeded_randn(seed, device)
    latent = randn(batch, generator.input_dim)[:1]
    for weights in torch.linspace(0, 1, steps, device=device).split(batch):
        start_classes = torch.full((len(weights),), first, device=device)
        end_classes = torch.full((len(weights),), second, device=device)
        with _deterministic_inference(generator, autocast):
            images = generator.blend(latent.repeat(len(weights), 1), start_classes, end_classes, weights)
        yield _to_host(_to_uint8(images))


def _device_of(generator: BaseGenerator) -> torch.device:
    return next(generator.parameters()).device


def _default_batch_size(generator: BaseGenerator) -> int:
    images_that_fit = BATCH_PIXELS[_device_of(generator).type] // generator.resolution**2
    return max(1, min(MAX_BATCH, images_that_fit))


def _seeded_randn(seed: int, device: torch.device) -> Callable[..., Tensor]:
    """Return a function that draws standard normal numbers of a given shape on the device."""
    if device.type == "cpu":  # NumPy's numbers, unlike torch's, are the same on every CPU
        numpy_rng = np.random.default_rng(seed)
        return lambda *shape: torch.from_numpy(numpy_rng.standard_normal(shape, dtype=np.float32))
    rng = torch.Generator(device).manual_seed(seed)
    return lambda *shape: torch.randn(shape, device=device, generator=rng)


@contextmanager
def _deterministic_inference(generator: BaseGenerator, autocast: torch.dtype | None) -> Iterator[None]:
    generator.eval()
    precision = autocast_context(_device_of(generator), autocast)
    # Kernels that are chosen by timing differ between runs, and round differently.
    repeatable = torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, benchmark=False, deterministic=True)
    with torch.no_grad(), precision, repeatable:
        yield


def _to_uint8(images: Tensor) -> Tensor:
    """Convert images from [-1, 1] to 0 to 255."""
    return (images.float() + 1).mul_(127.5).round_().clamp_(0, 255).byte()


def _to_host(images: Tensor) -> Tensor:
    """Copy N x 3 x H x W images to the CPU as N x H x W x 3."""
    return images.permute(0, 2, 3, 1).contiguous().cpu()
