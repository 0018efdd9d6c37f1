"""Building, training, saving and running the networks of a CT model."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from classify.backbones import Encoder
from classify.settings import EncoderSettings, FitSettings
from classify.training import Augmentation, BalancedSampler, SupervisedTrainer, predict_outputs
from wsi_ipf.core.arrays import Floats, Hounsfield
from wsi_ipf.workflow.cuda_graphs import TrainerProtocol
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.tasks import CHECKPOINT, TaskContext
from wsi_ipf.workflow.training import load_state, run_training, save_state

ByteImages = NDArray[np.uint8]

NetworkT = TypeVar("NetworkT", bound=nn.Module)
BATCH = 128

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
WHILE_TRAINING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
AFTERWARDS = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}  # where glibc itself settles


def apply_hu_window(hu: Hounsfield, low: int, high: int) -> ByteImages:
    return ((hu.clip(low, high) - np.float32(low)) * (255 / (high - low)) + 0.5).astype(np.uint8)


class BinaryClassifier(nn.Module):
    def __init__(self, trunk: nn.Module, width: int, side: int) -> None:
        super().__init__()
        self.trunk, self.head, self.side = trunk, nn.Linear(width, 1), side

    @classmethod
    def from_timm(cls, settings: EncoderSettings, weights: Path | None = None) -> "BinaryClassifier":
        encoder = Encoder(settings, weights)
        return cls(encoder, encoder.width, settings.size)

    def forward(self, images: Tensor) -> Tensor:
        images = images.float()
        if images.shape[-1] != self.side:
            images = functional.interpolate(images, (self.side, self.side), mode="bilinear")
        features = self.trunk(images.contiguous(memory_format=torch.channels_last)).float()
        with torch.autocast(images.device.type, enabled=False):  # in 16 bits, confident images would tie
            return self.head(features)[:, 0]

    def probabilities(self, images: ByteImages) -> Floats:
        compute = ComputeConfig.for_device(str(self.head.weight.device), self.side)
        return forward_in_batches(self, images, compute).sigmoid().numpy() if len(images) else np.zeros(0)


class TrainingExamples(NamedTuple):
    take: Callable[[NDArray[np.intp]], ByteImages]  # the images of some rows
    targets: Floats
    cases: NDArray[np.str_]


def make_balanced_trainer(
    examples: TrainingExamples, fit: FitSettings, epoch: int, augment: Augmentation, seed: int
) -> Callable[[BinaryClassifier], SupervisedTrainer]:
    """Draws a target, then a case, then an image. Targets may lie between 0 and 1. `epoch` counts images."""
    sampler = BalancedSampler(examples.targets, examples.cases, seed)

    def batch(step: int) -> tuple[Tensor, Tensor]:
        rows = sampler.draw(step, fit.batch)
        return torch.from_numpy(examples.take(rows)), torch.from_numpy(examples.targets[rows]).float()

    def trainer(network: BinaryClassifier) -> SupervisedTrainer:
        compute, loss = (
            ComputeConfig.for_device(str(network.head.weight.device), network.side),
            functional.binary_cross_entropy_with_logits,
        )
        return SupervisedTrainer(
            compute.to_device(network), batch, loss, fit, fit.steps(epoch), seed, augment, compute.autocast
        )

    return trainer


def train_and_save_network(
    name: str, build: Callable[[], NetworkT], trainer: Callable[[NetworkT], TrainerProtocol], context: TaskContext
) -> NetworkT:
    """Train and save one of a model's networks. One that a stopped run finished is loaded."""
    torch.manual_seed(context.seed)
    network, path = build().to(context.device), context.folder / f"{name}.safetensors"
    if path.exists():
        return load_network_weights(network, context.folder, name, context.device)
    with retain_freed_memory():
        run_training(trainer(network), context.folder / f"{name}-{CHECKPOINT}", context.update)
    save_state(network.state_dict(), path)
    return network.eval()


def load_network_weights(network: NetworkT, folder: Path, name: str, device: str) -> NetworkT:
    network.load_state_dict(load_state(folder / f"{name}.safetensors"))
    return network.to(device).eval()


def forward_in_batches(network: nn.Module, inputs: NDArray[Any], compute: ComputeConfig) -> torch.Tensor:
    starts = range(0, len(inputs), BATCH)
    batches = (torch.from_numpy(np.array(inputs[start : start + BATCH])) for start in starts)
    return torch.cat([predict_outputs(network, batch, compute.autocast).double() for batch in batches])


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """glibc hands back each block over 32 MB, as a batch's activations are, and the kernel must then clear it anew."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in WHILE_TRAINING.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in AFTERWARDS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
