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

ByteImages = NDArray[np.uint8]  # N x 3 x H x W
NetworkT = TypeVar("NetworkT", bound=nn.Module)

INFERENCE_BATCH = 128

# Options of `mallopt`, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
MALLOC_WHILE_TRAINING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
MALLOC_AFTERWARDS = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}  # where glibc itself settles


class BinaryClassifier(nn.Module):
    """A feature extractor with a linear head of one logit, for CT images that have three channels of 0 to 255.

    Args:
        trunk: Maps images to N x `num_features`.
        num_features: The width of the trunk's output.
        input_px: The side of the trunk's input, to which images are resized.
    """

    def __init__(self, trunk: nn.Module, num_features: int, input_px: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = nn.Linear(num_features, 1)
        self.input_px = input_px

    @classmethod
    def from_timm(cls, settings: EncoderSettings, weights: Path | None = None) -> "BinaryClassifier":
        """Build a classifier on a timm backbone, which is initialised at random if `weights` is None."""
        encoder = Encoder(settings, weights)
        return cls(encoder, encoder.width, settings.size)

    @property
    def compute(self) -> ComputeConfig:
        """The device that the network is on, and the precision to use there."""
        return ComputeConfig.for_device(str(self.head.weight.device), self.input_px)

    def forward(self, images: Tensor) -> Tensor:
        """Return N logits for N x 3 x H x W images."""
        images = images.float()
        if images.shape[-1] != self.input_px:
            images = functional.interpolate(images, (self.input_px, self.input_px), mode="bilinear")
        features = self.trunk(images.contiguous(memory_format=torch.channels_last)).float()
        with torch.autocast(images.device.type, enabled=False):  # in 16 bits, confident images would tie
            return self.head(features)[:, 0]

    def probabilities(self, images: ByteImages) -> Floats:
        """Return the probability of the positive class for each image."""
        if not len(images):
            return np.zeros(0)
        return forward_in_batches(self, images, self.compute).sigmoid().numpy()


class TrainingExamples(NamedTuple):
    """The training set of a `BinaryClassifier`, with a target and a case for each example."""

    take: Callable[[NDArray[np.intp]], ByteImages]  # returns the images at some indices
    targets: Floats  # from 0 to 1
    cases: NDArray[np.str_]


def apply_hu_window(hu: Hounsfield, low: int, high: int) -> ByteImages:
    """Map the Hounsfield units from `low` to `high` linearly to 0 to 255, and clip the rest."""
    above_low = hu.clip(low, high) - np.float32(low)
    return (above_low * (255 / (high - low)) + 0.5).astype(np.uint8)


def make_balanced_trainer(
    examples: TrainingExamples, fit: FitSettings, epoch_size: int, augment: Augmentation, seed: int
) -> Callable[[BinaryClassifier], SupervisedTrainer]:
    """Return a function that makes a network's trainer, which draws a target, then a case, then an image.

    Args:
        examples: The training set.
        fit: The settings of the optimiser and the schedule.
        epoch_size: The number of images that count as one epoch.
        augment: Applied to each batch, on the device.
        seed: Seeds the sampler and each step.
    """
    sampler = BalancedSampler(examples.targets, examples.cases, seed)

    def load_batch(step: int) -> tuple[Tensor, Tensor]:
        indices = sampler.draw(step, fit.batch)
        return torch.from_numpy(examples.take(indices)), torch.from_numpy(examples.targets[indices]).float()

    def make_trainer(network: BinaryClassifier) -> SupervisedTrainer:
        compute = network.compute
        return SupervisedTrainer(
            compute.to_device(network),
            load_batch,
            functional.binary_cross_entropy_with_logits,
            fit,
            fit.steps(epoch_size),
            seed,
            augment=augment,
            autocast=compute.autocast,
        )

    return make_trainer


def train_and_save_network(
    name: str,
    build_network: Callable[[], NetworkT],
    make_trainer: Callable[[NetworkT], TrainerProtocol],
    context: TaskContext,
) -> NetworkT:
    """Train and save one of a model's networks, or load it if an interrupted run had finished it.

    Args:
        name: The network is saved as NAME.safetensors.
        build_network: Returns the untrained network. It is called after torch is seeded.
        make_trainer: Returns the trainer for a network that is on its device.
        context: Gives the folder, the seed, the device and the progress callback.

    Returns:
        The trained network, in evaluation mode.
    """
    torch.manual_seed(context.seed)
    network = build_network().to(context.device)
    path = context.folder / f"{name}.safetensors"
    if path.exists():
        return load_network_weights(network, context.folder, name, context.device)
    with retain_freed_memory():
        run_training(make_trainer(network), context.folder / f"{name}-{CHECKPOINT}", context.progress)
    save_state(network.state_dict(), path)
    return network.eval()


def load_network_weights(network: NetworkT, folder: Path, name: str, device: str) -> NetworkT:
    """Load NAME.safetensors from the folder into the network, and return it on the device in evaluation mode."""
    network.load_state_dict(load_state(folder / f"{name}.safetensors"))
    return network.to(device).eval()


def forward_in_batches(network: nn.Module, inputs: NDArray[Any], compute: ComputeConfig) -> Tensor:
    """Return the network's outputs for all inputs, as float64 on the CPU. `compute` gives the autocast precision."""
    starts = range(0, len(inputs), INFERENCE_BATCH)
    batches = (torch.from_numpy(np.array(inputs[start : start + INFERENCE_BATCH])) for start in starts)
    return torch.cat([predict_outputs(network, batch, compute.autocast).double() for batch in batches])


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process, so that training on a CPU does not ask the kernel for it at every step.

    glibc otherwise returns each block over 32 MB, as a batch's activations are, and the kernel must clear it again.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in MALLOC_WHILE_TRAINING.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in MALLOC_AFTERWARDS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
