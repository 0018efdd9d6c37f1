"""The base trainer of families whose critic scores raw images, and its gradient penalties."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from gan.layers import downsample_2x, upsample_2x
from gan.settings import RESOLUTIONS, AdversarialSettings, GanSettings
from gan.training import GanTrainer, Losses, RealBatch, TrainingStage, optimiser_step

FamilySettings = TypeVar("FamilySettings", bound=AdversarialSettings)

CriticFunction = Callable[[Tensor], Tensor]


def resize_to_stage(images: Tensor, stage: TrainingStage) -> Tensor:
    """Real uint8 images at a stage's resolution, faded as the generator's are."""
    scaled = functional.adaptive_avg_pool2d(images.float(), RESOLUTIONS[stage.level]) / 127.5 - 1
    return torch.lerp(upsample_2x(downsample_2x(scaled)), scaled, stage.alpha) if stage.is_fading else scaled


class AdversarialTrainer(GanTrainer[FamilySettings]):
    """A family supplies two networks and two losses."""

    critic_type: Callable[[GanSettings, int], nn.Module]

    def build(self) -> None:
        super().build()
        self.critic = self.critic_type(self.settings, self.classes).to(self.setup.device)

    def reset_optimisers(self) -> None:
        super().reset_optimisers()
        self.critic_optimiser = self.make_adam(self.critic, self.settings.learning_rate * self.settings.critic_pace)

    @abstractmethod
    def critic_loss(self, real: Tensor, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor: ...

    @abstractmethod
    def generator_loss(self, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor: ...

    def train_batch(self, real: RealBatch, latents: Tensor, stage: TrainingStage) -> Losses:
        with self.autocast():
            fake = self.generator(latents, real.classes, stage)
        self.critic.requires_grad_(True)
        critic_loss = self.critic_loss(resize_to_stage(real.images, stage), fake.detach(), real.classes, stage)
        optimiser_step(critic_loss, self.critic_optimiser)
        self.critic.requires_grad_(False)
        generator_loss = self.generator_loss(fake, real.classes, stage)
        optimiser_step(generator_loss, self.generator_optimiser)
        return {"critic": critic_loss, "generator": generator_loss}

    def critic_scores(self, images: Tensor, *arguments: object) -> Tensor:
        with self.autocast():
            return self.critic(images, *arguments).float()


def _input_gradient(critic: CriticFunction, images: Tensor) -> Tensor:
    images = images.detach().requires_grad_()
    return torch.autograd.grad(critic(images).sum(), images, create_graph=True)[0]


def gradient_penalty(
    critic: CriticFunction, real: Tensor, fake: Tensor, random: torch.Generator | None = None
) -> Tensor:
    """Mean squared departure from 1 of the slope, between real and fake images (Gulrajani et al. 2017)."""
    share = torch.rand(len(real), 1, 1, 1, device=real.device, generator=random)
    slope = _input_gradient(critic, torch.lerp(real, fake, share))
    return (torch.linalg.vector_norm(slope, dim=(1, 2, 3)) - 1).square().mean()


def r1_penalty(critic: CriticFunction, real: Tensor) -> Tensor:
    """Half the mean squared slope at real images (Mescheder et al. 2018)."""
    return _input_gradient(critic, real).square().sum((1, 2, 3)).mean() / 2
