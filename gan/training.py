"""The base generator and trainer, with the patches that they train on and the schedule of resolutions."""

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
AVERAGE_SPAN = 40  # early on, the running average remembers about the last 1/40 of the steps


class RealBatch(NamedTuple):
    images: Tensor  # uint8, N x 3 x H x W
    classes: Tensor
    indices: Tensor  # which patches they are


class PatchSource(Protocol):
    classes: Tensor  # of each patch, counted from 0
    sampling_weights: Tensor  # of each patch to be drawn, in proportion

    def draw(self, step: int, count: int) -> RealBatch:
        """The same step must give the same batch."""

    def in_order(self) -> Iterator[Tensor]:
        """Every patch's image once, in batches."""


class InMemoryPatches:
    """Images that are all equally likely."""

    def __init__(self, images: Tensor, classes: Tensor) -> None:
        self.images, self.classes, self.sampling_weights = images, classes, torch.ones(len(images))

    @classmethod
    def from_noise(cls, count: int, side: int, device: torch.device | str = "cpu") -> "InMemoryPatches":
        """One class, to time steps on."""
        pixels = torch.randint(256, (count, side, side, 3), generator=torch.Generator().manual_seed(0))
        return cls(pixels.to(device, torch.uint8).permute(0, 3, 1, 2), torch.zeros(count, dtype=torch.long))

    def draw(self, step: int, count: int) -> RealBatch:
        numbers = torch.randint(len(self.images), (count,), generator=torch.Generator().manual_seed(step))
        return RealBatch(self.images[numbers], self.classes[numbers], numbers)

    def in_order(self) -> Iterator[Tensor]:
        return iter(self.images.split(16))


class TrainingStage(NamedTuple):
    level: int  # 0 is 4 px
    alpha: "float | Tensor"  # weight of the newest level; within a step that fades it in, a tensor
    batch: int
    first: bool  # the first step at this level

    @property
    def is_fading(self) -> bool:
        return not isinstance(self.alpha, float) or self.alpha < 1


class LevelSpan(NamedTuple):
    level: int
    batch: int
    steps: int


class TrainingSchedule:
    """Levels share the images equally, and each after the first fades in over half of its share."""

    def __init__(self, spans: list[LevelSpan]) -> None:
        self.spans, self.total_steps = spans, sum(span.steps for span in spans)

    @classmethod
    def from_settings(cls, settings: GanSettings, patches: int, classes: int = 1) -> "TrainingSchedule":
        batches = settings.batch_by_level
        images = settings.total_images(patches, classes) / len(batches)
        return cls([LevelSpan(level, batch, math.ceil(images / batch)) for level, batch in batches.items()])

    def at(self, step: int) -> TrainingStage:
        for span in self.spans:
            if step < span.steps:
                alpha = 1.0 if span is self.spans[0] else min(1.0, 2 * (step + 1) / span.steps)
                return TrainingStage(span.level, alpha, span.batch, step == 0)
            step -= span.steps
        raise IndexError("the schedule has ended")

    def images_after(self, steps: int) -> int:
        shown = 0
        for span in self.spans:
            shown += span.batch * min(steps, span.steps)
            steps = max(0, steps - span.steps)
        return shown


class TrainerSetup(NamedTuple):
    seed: int = 0
    device: torch.device = torch.device("cpu")
    autocast: torch.dtype | None = None
    weights: Path | None = None  # of the pretrained network that the family needs; without them it is random
    second_weights: Path | None = None  # likewise, of the settings' `second_network`


class BaseGenerator(nn.Module):
    """Maps N x `inputs` standard normal numbers and N classes to images in [-1, 1]. Without a stage, at full size."""

    def __init__(self, settings: GanSettings, classes: int) -> None:
        super().__init__()
        self.input_dim = settings.latent
        self.resolution = settings.resolution

    def forward(self, latents: Tensor, classes: Tensor, stage: TrainingStage | None = None) -> Tensor:
        raise NotImplementedError

    def blend(self, latents: Tensor, first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        """Return images between two classes: a weight of 0 gives the class in `first`, and 1 that in `second`."""
        raise NotImplementedError


def _run_eagerly(form: Hashable, work: Callable[..., Losses], *inputs: Tensor) -> Losses:
    return work(*inputs)


class GanTrainer(ABC, Generic[FamilySettings]):
    """All randomness follows from the seed and the step, so a restored state continues exactly.

    A family names its `generator_type` and writes `learn`.
    """

    generator_type: type[BaseGenerator]

    def __init__(self, settings: FamilySettings, patches: PatchSource, setup: TrainerSetup) -> None:
        self.settings, self.patches, self.setup = settings, patches, setup
        self.classes = int(patches.classes.max()) + 1
        self.schedule = TrainingSchedule.from_settings(settings, len(patches.classes), self.classes)
        self.total_steps, self.steps_done = self.schedule.total_steps, 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(setup.seed)
            self.build()
        self.average = copy.deepcopy(self.generator).requires_grad_(False).eval()
        self.device = next(self.generator.parameters()).device
        # A CUDA graph follows the reseeding of its device's own generator.
        on_gpu = self.device.type == "cuda"
        self.random = torch.cuda.default_generators[self.device.index] if on_gpu else torch.Generator()
        self.losses: Losses = {}  # of the last step, still on the device
        self.reset_optimisers()

    def build(self) -> None:
        """Make the networks. Torch's global random numbers are seeded meanwhile."""
        self.generator = self.generator_type(self.settings, self.classes).to(self.setup.device)

    def reset_optimisers(self) -> None:
        self.generator_optimiser = self.make_adam(self.generator, self.settings.learning_rate)

    @abstractmethod
    def train_batch(self, real: RealBatch, latents: Tensor, stage: TrainingStage) -> Losses:
        """Update the networks from one batch. On a GPU it is recorded once for each `form`, and then replayed."""

    def graph_key(self, stage: TrainingStage) -> Hashable:
        """All that makes one step's operators differ from another's. Numbers that change must be in tensors."""
        return stage.level, stage.is_fading

    def compile_with(self, compiler: Compiler) -> bool:
        """Pass the heavy parts of a step through `compiler`, and return whether the family has any.

        A gradient penalty needs a second derivative, which `torch.compile` lacks.
        """
        return False

    def set_learning_rates(self) -> None:
        """Before each step, for a family whose learning rates change."""

    def step(self, run: Callable[..., Losses] = _run_eagerly) -> Tensor:
        """Returns the sum of the losses, still on the device. `run` may record the device's work, and replay it."""
        stage = self.schedule.at(self.steps_done)
        if stage.first:
            self.reset_optimisers()
        self.set_learning_rates()
        self.random.manual_seed(self.setup.seed + 1 + self.steps_done)
        real = [part.to(self.device, non_blocking=True) for part in self.patches.draw(self.steps_done, stage.batch)]

        def work(alpha: Tensor, *real: Tensor) -> Losses:
            latents = self.randn(stage.batch, self.generator.input_dim)
            losses = self.train_batch(
                RealBatch(*real), latents, stage._replace(alpha=alpha) if stage.is_fading else stage
            )
            return {name: loss.detach() for name, loss in losses.items()}

        self.losses = run(self.graph_key(stage), work, torch.full((), float(stage.alpha), device=self.device), *real)
        self.steps_done += 1
        self._update_average()
        return torch.stack(list(self.losses.values())).sum()

    def sampling_generator(self) -> BaseGenerator:
        """The network to sample from, as training stands."""
        return self.average

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.setup.device, generator=self.random)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.setup.device.type, self.setup.autocast, enabled=self.setup.autocast is not None)

    def make_adam(self, network: nn.Module, rate: float) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameter_groups(network, rate), betas=self.settings.betas, fused=True)

    def parameter_groups(self, network: nn.Module, rate: float) -> list[dict[str, Any]]:
        return [{"params": list(network.parameters()), "lr": rate}]

    @torch.no_grad()
    def _update_average(self) -> None:
        # The memory grows with the run; otherwise a short run's average is mostly its random start.
        decay = min(self.settings.ema, self.steps_done / (self.steps_done + AVERAGE_SPAN))
        torch._foreach_lerp_(list(self.average.parameters()), list(self.generator.parameters()), 1 - decay)
        if buffers := list(self.generator.buffers()):
            torch._foreach_copy_(list(self.average.buffers()), buffers)

    @property
    def optimisers(self) -> list[torch.optim.Optimizer]:
        return [part for part in vars(self).values() if isinstance(part, torch.optim.Optimizer)]

    def state_dict(self) -> dict[str, Any]:
        """Of every network and optimiser that is an attribute."""
        state: dict[str, Any] = {"steps_done": self.steps_done}
        for name, part in vars(self).items():
            if isinstance(part, nn.Module):
                state[name] = part.state_dict()
            elif isinstance(part, torch.optim.Optimizer):
                state[name] = {"state": part.state_dict()["state"]}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        for name, part in vars(self).items():
            if isinstance(part, nn.Module):
                part.load_state_dict(state[name])
            elif isinstance(part, torch.optim.Optimizer):
                part.load_state_dict(part.state_dict() | {"state": state[name]["state"]})


def optimiser_step(
    loss: Tensor, *optimisers: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None = None
) -> None:
    """One step. No slope is worked out for the parameters of other optimisers. float16 needs a `scaler`."""
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    for optimiser in optimisers:
        optimiser.zero_grad()
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    scaler.scale(loss).backward(inputs=[parameter for group in groups for parameter in group["params"]])
    for optimiser in optimisers:
        scaler.step(optimiser)
    scaler.update()
