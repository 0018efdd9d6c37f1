"""Drawing images from a trained generator."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gan.schedule import Stage
from gan.training import Generator


def sample(
    generator: Generator, count: int, seed: int, batch: int = 32, label: int = 0, stage: Stage | None = None
) -> Iterator[Tensor]:
    """Batches of uint8 images of one class, N x H x W x 3, on the CPU. The latents depend on the seed alone."""
    random = np.random.default_rng(seed)
    device = next(generator.eval().parameters()).device
    for start in range(0, count, batch):
        latents = random.standard_normal((min(batch, count - start), generator.inputs), dtype=np.float32)
        classes = torch.full((len(latents),), label, device=device)
        with torch.no_grad():
            images = generator(torch.from_numpy(latents).to(device), classes, stage)
        yield ((images + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous().cpu()
