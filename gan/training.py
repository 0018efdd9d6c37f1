"""Progressive training, one step at a time. The caller owns the loop, checkpoints and progress."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gan.layers import double, halve
from gan.losses import critic_loss
from gan.pggan import Critic, Generator
from gan.schedule import Schedule, Stage
from gan.settings import RESOLUTIONS, GanSettings

# (step, batch size) -> uint8 images, N x 3 x H x W. The same step must give the same images.
RealImages = Callable[[int, int], Tensor]


def as_seen_at(images: Tensor, stage: Stage) -> Tensor:
    """Real uint8 images at a stage's resolution, faded as the generator's are."""
    scaled = functional.adaptive_avg_pool2d(images.float(), RESOLUTIONS[stage.level]) / 127.5 - 1
    return scaled if stage.alpha == 1 else torch.lerp(double(halve(scaled)), scaled, stage.alpha)


class Trainer:
    """All randomness follows from the seed and the step, so a restored state continues exactly."""

    def __init__(
        self,
        settings: GanSettings,
        real_images: RealImages,
        patches: int,
        seed: int,
        device: torch.device,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.settings, self.real_images, self.seed = settings, real_images, seed
        self.device, self.autocast = device, autocast
        self.schedule = Schedule(settings, patches)
        self.total_steps = self.schedule.total_steps
        self.steps_done = 0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.generator = Generator(settings).to(device)
            self.critic = Critic(settings).to(device)
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        self.random = torch.Generator(device)
        self._reset_optimisers()

    def _reset_optimisers(self) -> None:
        adam = partial(torch.optim.Adam, lr=self.settings.learning_rate, betas=self.settings.betas, fused=True)
        self.generator_optimiser = adam(self.generator.parameters())
        self.critic_optimiser = adam(self.critic.parameters())

    def step(self) -> Tensor:
        """Update the critic, then the generator. Returns the critic's loss, still on the device."""
        settings, stage = self.settings, self.schedule.at(self.steps_done)
        if stage.first:
            self._reset_optimisers()
        self.random.manual_seed(self.seed + 1 + self.steps_done)
        real = as_seen_at(self.real_images(self.steps_done, stage.batch).to(self.device), stage)

        def critic(images: Tensor) -> Tensor:
            with self._precision():
                return self.critic(images, stage.level, stage.alpha)

        latents = torch.randn(stage.batch, settings.latent, device=self.device, generator=self.random)
        with self._precision():
            fake = self.generator(latents, stage.level, stage.alpha)
        loss = critic_loss(critic, real, fake.detach(), settings.gradient_penalty, settings.drift, self.random)
        _descend(self.critic_optimiser, self.critic, loss)
        _descend(self.generator_optimiser, self.generator, -critic(fake).mean())

        self.steps_done += 1
        self._update_average()
        return loss.detach()

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)

    @torch.no_grad()
    def _update_average(self) -> None:
        # The memory grows with the run; otherwise a short run's average is mostly its random start.
        decay = min(self.settings.ema, self.steps_done / (self.steps_done + 40))
        torch._foreach_lerp_(list(self.average.parameters()), list(self.generator.parameters()), 1 - decay)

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
