"""What all families share: training one step at a time. The caller owns the loop, checkpoints and progress."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from gan.patches import Batch, Patches
from gan.schedule import Schedule, Stage
from gan.settings import GanSettings

FamilySettings = TypeVar("FamilySettings", bound=GanSettings)
Losses = dict[str, Tensor]  # by name
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]  # such as torch.compile
AVERAGE_SPAN = 40  # early on, the running average remembers about the last 1/40 of the steps


class Setup(NamedTuple):
    seed: int = 0
    device: torch.device = torch.device("cpu")
    autocast: torch.dtype | None = None
    weights: Path | None = None  # of the pretrained network that the family needs; without them it is random
    second_weights: Path | None = None  # likewise, of the settings' `second_network`


class Generator(nn.Module):
    """Maps N x `inputs` standard normal numbers and N classes to images in [-1, 1]. Without a stage, at full size."""

    def __init__(self, settings: GanSettings, classes: int) -> None:
        super().__init__()
        self.inputs = settings.latent
        self.resolution = settings.resolution

    def forward(self, latents: Tensor, classes: Tensor, stage: Stage | None = None) -> Tensor:
        raise NotImplementedError

    def blend(self, latents: Tensor, first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        """Return images between two classes: a weight of 0 gives the class in `first`, and 1 that in `second`."""
        raise NotImplementedError


def plainly(form: Hashable, work: Callable[..., Losses], *inputs: Tensor) -> Losses:
    return work(*inputs)


class Trainer(ABC, Generic[FamilySettings]):
    """All randomness follows from the seed and the step, so a restored state continues exactly.

    A family names its `generator_type` and writes `learn`.
    """

    generator_type: type[Generator]

    def __init__(self, settings: FamilySettings, patches: Patches, setup: Setup) -> None:
        self.settings, self.patches, self.setup = settings, patches, setup
        self.classes = int(patches.classes.max()) + 1
        self.schedule = Schedule.of(settings, len(patches.classes), self.classes)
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
        self.generator_optimiser = self.adam(self.generator, self.settings.learning_rate)

    @abstractmethod
    def learn(self, real: Batch, latents: Tensor, stage: Stage) -> Losses:
        """Update the networks from one batch. On a GPU it is recorded once for each `form`, and then replayed."""

    def form(self, stage: Stage) -> Hashable:
        """All that makes one step's operators differ from another's. Numbers that change must be in tensors."""
        return stage.level, stage.fading

    def compile_with(self, compiler: Compiler) -> bool:
        """Pass the heavy parts of a step through `compiler`, and return whether the family has any.

        A gradient penalty needs a second derivative, which `torch.compile` lacks.
        """
        return False

    def set_rates(self) -> None:
        """Before each step, for a family whose learning rates change."""

    def step(self, run: Callable[..., Losses] = plainly) -> Tensor:
        """Returns the sum of the losses, still on the device. `run` may record the device's work, and replay it."""
        stage = self.schedule.at(self.steps_done)
        if stage.first:
            self.reset_optimisers()
        self.set_rates()
        self.random.manual_seed(self.setup.seed + 1 + self.steps_done)
        real = [part.to(self.device, non_blocking=True) for part in self.patches.draw(self.steps_done, stage.batch)]

        def work(alpha: Tensor, *real: Tensor) -> Losses:
            latents = self.normal(stage.batch, self.generator.inputs)
            losses = self.learn(Batch(*real), latents, stage._replace(alpha=alpha) if stage.fading else stage)
            return {name: loss.detach() for name, loss in losses.items()}

        self.losses = run(self.form(stage), work, torch.full((), float(stage.alpha), device=self.device), *real)
        self.steps_done += 1
        self._update_average()
        return torch.stack(list(self.losses.values())).sum()

    def result(self) -> Generator:
        """The network to sample from, as training stands."""
        return self.average

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.setup.device, generator=self.random)

    def precision(self) -> torch.autocast:
        return torch.autocast(self.setup.device.type, self.setup.autocast, enabled=self.setup.autocast is not None)

    def adam(self, network: nn.Module, rate: float) -> torch.optim.Adam:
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


def descend(loss: Tensor, *optimisers: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None = None) -> None:
    """One step. No slope is worked out for the parameters of other optimisers. float16 needs a `scaler`."""
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    for optimiser in optimisers:
        optimiser.zero_grad()
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    scaler.scale(loss).backward(inputs=[parameter for group in groups for parameter in group["params"]])
    for optimiser in optimisers:
        scaler.step(optimiser)
    scaler.update()
