"""The base generator and trainer, with the patches that they train on and the schedule of resolutions.

A trainer takes one step at a time. Its caller owns the loop, the checkpoints and the progress bar.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from gan.settings import GanSettings

FamilySettings = TypeVar("FamilySettings", bound=GanSettings)
Losses = dict[str, Tensor]  # by name
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]  # such as torch.compile

EMA_RAMP_UP = 40  # early on, the moving average of the weights remembers about the last 1/40 of the steps


class RealBatch(NamedTuple):
    """A batch of real patches."""

    images: Tensor  # uint8, N x 3 x H x W
    classes: Tensor
    indices: Tensor  # into the `PatchSource`


class PatchSource(Protocol):
    """The real patches, as a trainer sees them."""

    classes: Tensor  # each patch's class index, from 0
    sampling_weights: Tensor  # proportional to each patch's probability of being drawn

    def draw(self, step: int, count: int) -> RealBatch:
        """Return `count` random patches. The same step must give the same batch."""

    def in_order(self) -> Iterator[Tensor]:
        """Yield every patch's image once, in batches."""


class InMemoryPatches:
    """A `PatchSource` of uint8 images, N x 3 x H x W, that are all equally likely."""

    def __init__(self, images: Tensor, classes: Tensor) -> None:
        self.images = images
        self.classes = classes
        self.sampling_weights = torch.ones(len(images))

    @classmethod
    def from_noise(cls, count: int, side: int, device: torch.device | str = "cpu") -> "InMemoryPatches":
        """Return `count` images of noise, `side` pixels across and all of one class, to time steps on."""
        pixels = torch.randint(256, (count, side, side, 3), generator=torch.Generator().manual_seed(0))
        images = pixels.to(device, torch.uint8).permute(0, 3, 1, 2)
        return cls(images, torch.zeros(count, dtype=torch.long))

    def draw(self, step: int, count: int) -> RealBatch:
        """Return `count` patches, drawn with replacement from the step as seed."""
        indices = torch.randint(len(self.images), (count,), generator=torch.Generator().manual_seed(step))
        return RealBatch(self.images[indices], self.classes[indices], indices)

    def in_order(self) -> Iterator[Tensor]:
        """Yield every image once, in batches."""
        return iter(self.images.split(16))


class TrainingStage(NamedTuple):
    """Where one step lies in progressive growing. A family that does not grow has only its last level."""

    level: int  # 0 is 4 px, and each level doubles it
    alpha: "float | Tensor"  # the fade-in weight of the newest level; within a step that fades it in, a tensor
    batch: int
    first: bool  # whether this is the first step at its level

    @property
    def is_fading(self) -> bool:
        """Whether the newest level is still being faded in."""
        return not isinstance(self.alpha, float) or self.alpha < 1


class LevelSpan(NamedTuple):
    """The batch size and the number of steps with which one level is trained."""

    level: int
    batch: int
    steps: int


class TrainingSchedule:
    """The level that each step trains. Each level after the first fades in over the first half of its steps."""

    def __init__(self, spans: list[LevelSpan]) -> None:
        self.spans = spans
        self.total_steps = sum(span.steps for span in spans)

    @classmethod
    def from_settings(cls, settings: GanSettings, patches: int, classes: int = 1) -> "TrainingSchedule":
        """Share the real images equally among the levels, given the numbers of training patches and classes."""
        batches = settings.batch_by_level
        images_per_level = settings.total_images(patches, classes) / len(batches)
        return cls([LevelSpan(level, batch, math.ceil(images_per_level / batch)) for level, batch in batches.items()])

    def at(self, step: int) -> TrainingStage:
        """Return the stage of a step, counted from 0, or raise IndexError if the schedule has ended."""
        for span in self.spans:
            if step < span.steps:
                alpha = 1.0 if span is self.spans[0] else min(1.0, 2 * (step + 1) / span.steps)
                return TrainingStage(span.level, alpha, span.batch, first=step == 0)
            step -= span.steps
        raise IndexError("the schedule has ended")

    def images_after(self, steps: int) -> int:
        """Return how many real images the first `steps` steps show."""
        shown = 0
        for span in self.spans:
            shown += span.batch * min(steps, span.steps)
            steps = max(0, steps - span.steps)
        return shown


class TrainerSetup(NamedTuple):
    """What a trainer needs besides its settings and its patches."""

    seed: int = 0
    device: torch.device = torch.device("cpu")
    autocast: torch.dtype | None = None  # the dtype of mixed precision, or None for float32
    weights: Path | None = None  # the file of the family's pretrained network, which is random without one
    second_weights: Path | None = None  # likewise, for the settings' `second_network`


class BaseGenerator(nn.Module):
    """The interface of every family's generator.

    Attributes:
        input_dim: How many standard normal numbers make one image, including any per-layer noise.
        resolution: The side of an image at full size, in pixels.
    """

    def __init__(self, settings: GanSettings, classes: int) -> None:
        super().__init__()
        self.input_dim = settings.latent
        self.resolution = settings.resolution

    def forward(self, latents: Tensor, classes: Tensor, stage: TrainingStage | None = None) -> Tensor:
        """Map N x `input_dim` latents and N class indices to images in [-1, 1], at full size if there is no stage."""
        raise NotImplementedError

    def blend(self, latents: Tensor, first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        """Return images between two classes: a weight of 0 gives the class in `first`, and 1 that in `second`."""
        raise NotImplementedError


def _run_eagerly(graph_key: Hashable, work: Callable[..., Losses], *inputs: Tensor) -> Losses:
    """Do a step's work at once, without a CUDA graph."""
    return work(*inputs)


class GanTrainer(ABC, Generic[FamilySettings]):
    """The base of every family's trainer, which names its `generator_type` and implements `train_batch`.

    All randomness follows from the seed and the step, so a restored state continues exactly. Every attribute that is a
    network or an optimiser is saved in checkpoints under the attribute's name.

    Attributes:
        average: The exponential moving average of the generator.
        rng: The source of a step's random numbers, which is reseeded before each step.
        losses: The last step's losses, still on the device.
    """

    generator_type: type[BaseGenerator]

    def __init__(self, settings: FamilySettings, patches: PatchSource, setup: TrainerSetup) -> None:
        self.settings = settings
        self.patches = patches
        self.setup = setup
        self.classes = int(patches.classes.max()) + 1
        self.schedule = TrainingSchedule.from_settings(settings, len(patches.classes), self.classes)
        self.total_steps = self.schedule.total_steps
        self.steps_done = 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(setup.seed)
            self.build()
        self.average = copy.deepcopy(self.generator).requires_grad_(False).eval()
        self.device = next(self.generator.parameters()).device
        # A CUDA graph follows the reseeding of its device's default generator.
        on_gpu = self.device.type == "cuda"
        self.rng = torch.cuda.default_generators[self.device.index] if on_gpu else torch.Generator()
        self.losses: Losses = {}
        self.reset_optimisers()

    def build(self) -> None:
        """Create the networks, while torch's global random numbers are seeded."""
        self.generator = self.generator_type(self.settings, self.classes).to(self.setup.device)

    def reset_optimisers(self) -> None:
        """Create fresh optimisers, as happens at the start of each level."""
        self.generator_optimiser = self.make_adam(self.generator, self.settings.learning_rate)

    @abstractmethod
    def train_batch(self, real: RealBatch, latents: Tensor, stage: TrainingStage) -> Losses:
        """Update the networks from one batch, and return the losses by name.

        On a GPU this is captured as a CUDA graph once for each `graph_key`, and then replayed.
        """

    def graph_key(self, stage: TrainingStage) -> Hashable:
        """Return all that makes one step's operators differ from another's. Numbers that change must be in tensors."""
        return stage.level, stage.is_fading

    def compile_with(self, compiler: Compiler) -> bool:
        """Pass the heavy parts of a step through `compiler`, and return whether the family has any.

        By default it has none, as a gradient penalty needs a second derivative, which `torch.compile` lacks.
        """
        return False

    def set_learning_rates(self) -> None:
        """Update the learning rates before a step. By default they are constant."""

    def step(self, run: Callable[..., Losses] = _run_eagerly) -> Tensor:
        """Train on one batch, and return the sum of the losses, still on the device.

        Args:
            run: Does the device's work when called as `run(graph_key, work, *inputs)`. It may capture that work as a
                CUDA graph, and replay it.
        """
        stage = self.schedule.at(self.steps_done)
        if stage.first:
            self.reset_optimisers()
        self.set_learning_rates()
        self.rng.manual_seed(self.setup.seed + 1 + self.steps_done)
        batch = self.patches.draw(self.steps_done, stage.batch)
        real = [tensor.to(self.device, non_blocking=True) for tensor in batch]
        alpha = torch.full((), float(stage.alpha), device=self.device)

        def work(alpha: Tensor, *real: Tensor) -> Losses:
            latents = self.randn(stage.batch, self.generator.input_dim)
            device_stage = stage._replace(alpha=alpha) if stage.is_fading else stage
            losses = self.train_batch(RealBatch(*real), latents, device_stage)
            return {name: loss.detach() for name, loss in losses.items()}

        self.losses = run(self.graph_key(stage), work, alpha, *real)
        self.steps_done += 1
        self._update_average()
        return torch.stack(list(self.losses.values())).sum()

    def sampling_generator(self) -> BaseGenerator:
        """Return the network to sample from, as training stands."""
        return self.average

    def randn(self, *shape: int) -> Tensor:
        """Draw standard normal numbers on the device, from the step's seed."""
        return torch.randn(shape, device=self.setup.device, generator=self.rng)

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context for forward passes."""
        return autocast_context(self.setup.device, self.setup.autocast)

    def make_adam(self, network: nn.Module, learning_rate: float) -> torch.optim.Adam:
        """Return a fused Adam over the network's `parameter_groups`."""
        return torch.optim.Adam(self.parameter_groups(network, learning_rate), betas=self.settings.betas, fused=True)

    def parameter_groups(self, network: nn.Module, learning_rate: float) -> list[dict[str, Any]]:
        """Return Adam's parameter groups: by default, one for the whole network."""
        return [{"params": list(network.parameters()), "lr": learning_rate}]

    @property
    def optimisers(self) -> list[torch.optim.Optimizer]:
        """Every optimiser that is an attribute."""
        return [value for value in vars(self).values() if isinstance(value, torch.optim.Optimizer)]

    def state_dict(self) -> dict[str, Any]:
        """Return the step count, and the state of every network and optimiser that is an attribute."""
        state: dict[str, Any] = {"steps_done": self.steps_done}
        for name, value in vars(self).items():
            if isinstance(value, nn.Module):
                state[name] = value.state_dict()
            elif isinstance(value, torch.optim.Optimizer):
                state[name] = {"state": value.state_dict()["state"]}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. The optimisers keep their own hyperparameters."""
        self.steps_done = state["steps_done"]
        for name, value in vars(self).items():
            if isinstance(value, nn.Module):
                value.load_state_dict(state[name])
            elif isinstance(value, torch.optim.Optimizer):
                value.load_state_dict(value.state_dict() | {"state": state[name]["state"]})

    @torch.no_grad()
    def _update_average(self) -> None:
        # The decay ramps up with the run; otherwise a short run's average is mostly its random start.
        decay = min(self.settings.ema, self.steps_done / (self.steps_done + EMA_RAMP_UP))
        torch._foreach_lerp_(list(self.average.parameters()), list(self.generator.parameters()), 1 - decay)
        buffers = list(self.generator.buffers())
        if buffers:
            torch._foreach_copy_(list(self.average.buffers()), buffers)


def optimiser_step(
    loss: Tensor, *optimisers: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None = None
) -> None:
    """Backpropagate a loss to these optimisers' parameters alone, and step them. float16 needs a `scaler`."""
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    parameters = []
    for optimiser in optimisers:
        optimiser.zero_grad()
        for group in optimiser.param_groups:
            parameters += group["params"]
    scaler.scale(loss).backward(inputs=parameters)
    for optimiser in optimisers:
        scaler.step(optimiser)
    scaler.update()


def autocast_context(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Return a context of mixed precision in `dtype`, which is disabled if that is None."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None)
