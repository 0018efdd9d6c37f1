"""What all GANs share: training one step at a time. The caller owns the loop, checkpoints and progress."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gan.layers import double, halve
from gan.schedule import Schedule, Stage
from gan.settings import RESOLUTIONS, GanSettings

# (step, batch size) -> uint8 images, N x 3 x H x W, and their classes. The same step must give the same batch.
RealImages = Callable[[int, int], tuple[Tensor, Tensor]]


class Generator(nn.Module):
    """Maps N x `inputs` standard normal numbers and N classes to images in [-1, 1]. Without a stage, at full size."""

    def __init__(self, settings: GanSettings, classes: int) -> None:
        super().__init__()
        self.inputs = settings.latent

    def forward(self, latents: Tensor, classes: Tensor, stage: Stage | None = None) -> Tensor:
        raise NotImplementedError


def as_seen_at(images: Tensor, stage: Stage) -> Tensor:
    """Real uint8 images at a stage's resolution, faded as the generator's are."""
    scaled = functional.adaptive_avg_pool2d(images.float(), RESOLUTIONS[stage.level]) / 127.5 - 1
    return scaled if stage.alpha == 1 else torch.lerp(double(halve(scaled)), scaled, stage.alpha)


class Trainer(ABC):
    """All randomness follows from the seed and the step, so a restored state continues exactly."""

    generator_type: type[Generator]
    critic_type: Callable[[GanSettings, int], nn.Module]

    def __init__(
        self,
        settings: GanSettings,
        real_images: RealImages,
        patches: int,
        seed: int,
        device: torch.device,
        autocast: torch.dtype | None = None,
        classes: int = 1,
    ) -> None:
        self.settings, self.real_images, self.seed = settings, real_images, seed
        self.device, self.autocast, self.classes = device, autocast, classes
        self.schedule = Schedule(settings, patches, classes)
        self.total_steps, self.steps_done = self.schedule.total_steps, 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.generator = self.generator_type(settings, classes).to(device)
            self.critic = self.critic_type(settings, classes).to(device)
        self.average = copy.deepcopy(self.generator).requires_grad_(False).eval()
        self.random = torch.Generator(device)
        self.losses: dict[str, Tensor] = {}  # of the last step, still on the device
        self._reset_optimisers()

    @abstractmethod
    def critic_loss(self, real: Tensor, fake: Tensor, classes: Tensor, stage: Stage) -> Tensor: ...

    @abstractmethod
    def generator_loss(self, fake: Tensor, classes: Tensor, stage: Stage) -> Tensor: ...

    def step(self) -> Tensor:
        """Update the critic, then the generator. Returns the sum of their losses, still on the device."""
        stage = self.schedule.at(self.steps_done)
        if stage.first:
            self._reset_optimisers()
        self.random.manual_seed(self.seed + 1 + self.steps_done)
        images, classes = (part.to(self.device) for part in self.real_images(self.steps_done, stage.batch))
        latents = torch.randn(stage.batch, self.generator.inputs, device=self.device, generator=self.random)
        with self._precision():
            fake = self.generator(latents, classes, stage)

        self.critic.requires_grad_(True)
        critic_loss = self.critic_loss(as_seen_at(images, stage), fake.detach(), classes, stage)
        _descend(self.critic_optimiser, self.critic, critic_loss)
        self.critic.requires_grad_(False)
        generator_loss = self.generator_loss(fake, classes, stage)
        _descend(self.generator_optimiser, self.generator, generator_loss)

        self.steps_done += 1
        self._update_average()
        self.losses = {"critic": critic_loss.detach(), "generator": generator_loss.detach()}
        return self.losses["critic"] + self.losses["generator"]

    def judge(self, images: Tensor, *arguments: object) -> Tensor:
        with self._precision():
            return self.critic(images, *arguments).float()

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)

    def _reset_optimisers(self) -> None:
        rate, adam = self.settings.learning_rate, partial(torch.optim.Adam, betas=self.settings.betas, fused=True)
        self.generator_optimiser = adam(self._groups(self.generator, rate))
        self.critic_optimiser = adam(self._groups(self.critic, rate * self.settings.critic_pace))

    def _groups(self, network: nn.Module, rate: float) -> list[dict[str, Any]]:
        """Adam ignores a gradient's scale, so dividing a weight's rate by its layer's undoes the equalisation."""
        if self.settings.equalised:
            return [{"params": list(network.parameters()), "lr": rate}]
        return [
            {"params": [parameter], "lr": rate / (getattr(layer, "scale", 1) if name == "weight" else 1)}
            for layer in network.modules()
            for name, parameter in layer.named_parameters(recurse=False)
        ]

    @torch.no_grad()
    def _update_average(self) -> None:
        # The memory grows with the run; otherwise a short run's average is mostly its random start.
        decay = min(self.settings.ema, self.steps_done / (self.steps_done + 40))
        torch._foreach_lerp_(list(self.average.parameters()), list(self.generator.parameters()), 1 - decay)
        for copied, buffer in zip(self.average.buffers(), self.generator.buffers(), strict=True):
            copied.copy_(buffer)

    def _parts(self) -> dict[str, nn.Module | torch.optim.Optimizer]:
        names = ("generator", "critic", "average", "generator_optimiser", "critic_optimiser")
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self.steps_done} | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])


def _descend(optimiser: torch.optim.Optimizer, network: nn.Module, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward(inputs=list(network.parameters()))
    optimiser.step()
