"""A timm backbone with one output, for CT images that are stored as three channels of 0 to 255."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from classify.backbones import Encoder
from classify.fitting import Augmentation, Fitter
from classify.sampling import BalancedSampler
from classify.settings import EncoderSettings, FitSettings
from wsi_ipf.core.arrays import Floats, Hounsfield
from wsi_ipf.ct.study.weights import in_batches
from wsi_ipf.workflow.devices import Compute

Images = NDArray[np.uint8]


def windowed(hu: Hounsfield, low: int, high: int) -> Images:
    return ((hu.clip(low, high) - np.float32(low)) * (255 / (high - low)) + 0.5).astype(np.uint8)


class Scorer(nn.Module):
    def __init__(self, trunk: nn.Module, width: int, side: int) -> None:
        super().__init__()
        self.trunk, self.head, self.side = trunk, nn.Linear(width, 1), side

    @classmethod
    def of_timm(cls, settings: EncoderSettings, weights: Path | None = None) -> "Scorer":
        encoder = Encoder(settings, weights)
        return cls(encoder, encoder.width, settings.size)

    def forward(self, images: Tensor) -> Tensor:
        images = images.float()
        if images.shape[-1] != self.side:
            images = functional.interpolate(images, (self.side, self.side), mode="bilinear")
        features = self.trunk(images.contiguous(memory_format=torch.channels_last)).float()
        with torch.autocast(images.device.type, enabled=False):  # in 16 bits, confident images would tie
            return self.head(features)[:, 0]

    def probabilities(self, images: Images) -> Floats:
        compute = Compute.on(str(self.head.weight.device), self.side)
        return in_batches(self, images, compute).sigmoid().numpy() if len(images) else np.zeros(0)


class Examples(NamedTuple):
    take: Callable[[NDArray[np.intp]], Images]  # the images of some rows
    targets: Floats
    cases: NDArray[np.str_]


def balanced_trainer(
    examples: Examples, fit: FitSettings, epoch: int, augment: Augmentation, seed: int
) -> Callable[[Scorer], Fitter]:
    """Draws a target, then a case, then an image. Targets may lie between 0 and 1. `epoch` counts images."""
    sampler = BalancedSampler(examples.targets, examples.cases, seed)

    def batch(step: int) -> tuple[Tensor, Tensor]:
        rows = sampler.draw(step, fit.batch)
        return torch.from_numpy(examples.take(rows)), torch.from_numpy(examples.targets[rows]).float()

    def trainer(network: Scorer) -> Fitter:
        compute, loss = (
            Compute.on(str(network.head.weight.device), network.side),
            functional.binary_cross_entropy_with_logits,
        )
        return Fitter(compute.placed(network), batch, loss, fit, fit.steps(epoch), seed, augment, compute.autocast)

    return trainer
