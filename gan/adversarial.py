"""The base trainers of families whose critic scores raw images, with their losses and gradient penalties."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from gan.families import GradientPenaltySettings
from gan.layers import downsample_2x, normalise_pixels, upsample_2x
from gan.settings import RESOLUTIONS, AdversarialSettings, GanSettings
from gan.training import GanTrainer, Losses, RealBatch, TrainingStage, optimiser_step

FamilySettings = TypeVar("FamilySettings", bound=AdversarialSettings)
PenaltySettings = TypeVar("PenaltySettings", bound=GradientPenaltySettings)

CriticFunction = Callable[[Tensor], Tensor]  # from images to their scores


class AdversarialTrainer(GanTrainer[FamilySettings]):
    """A trainer that updates the critic and then the generator, once each for every batch.

    A family names its `generator_type` and `critic_type`, and implements the two losses.
    """

    critic_type: Callable[[GanSettings, int], nn.Module]

    def build(self) -> None:
        super().build()
        self.critic = self.critic_type(self.settings, self.classes).to(self.setup.device)

    def reset_optimisers(self) -> None:
        super().reset_optimisers()
        self.critic_optimiser = self.make_adam(self.critic, self.settings.learning_rate * self.settings.critic_pace)

    @abstractmethod
    def critic_loss(self, real: Tensor, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        """Return the critic's loss on real and generated images in [-1, 1], which have the same classes."""

    @abstractmethod
    def generator_loss(self, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        """Return the generator's loss on its own images, under the updated critic."""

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

    def critic_scores(self, images: Tensor, *arguments: object, **keywords: object) -> Tensor:
        """Call the critic under autocast, and return its scores in float32."""
        with self.autocast():
            return self.critic(images, *arguments, **keywords).float()


class EqualisedTrainer(AdversarialTrainer[PenaltySettings]):
    """A trainer of networks whose layers have an equalised learning rate, which the settings can turn off."""

    def parameter_groups(self, network: nn.Module, learning_rate: float) -> list[dict[str, Any]]:
        """Return Adam's parameter groups, with equalisation undone unless the settings ask for it.

        Adam ignores a gradient's scale, so dividing a weight's learning rate by its layer's scale undoes equalisation.
        """
        if self.settings.equalised:
            return super().parameter_groups(network, learning_rate)
        groups = []
        for layer in network.modules():
            for name, parameter in layer.named_parameters(recurse=False):
                scale = getattr(layer, "scale", 1) if name == "weight" else 1
                groups.append({"params": [parameter], "lr": learning_rate / scale})
        return groups


def resize_to_stage(images: Tensor, stage: TrainingStage) -> Tensor:
    """Return real uint8 images in [-1, 1] at a stage's resolution, faded in as the generator's are."""
    resized = functional.adaptive_avg_pool2d(images.float(), RESOLUTIONS[stage.level])
    resized = normalise_pixels(resized)
    if not stage.is_fading:
        return resized
    coarser = upsample_2x(downsample_2x(resized))
    return torch.lerp(coarser, resized, stage.alpha)


def logistic_critic_loss(real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    """Return the discriminator's binary cross-entropy (Goodfellow et al. 2014), from logits."""
    return functional.softplus(-real_scores).mean() + functional.softplus(fake_scores).mean()


def non_saturating_loss(fake_scores: Tensor) -> Tensor:
    """Return the generator's non-saturating loss (Goodfellow et al. 2014), from logits."""
    return functional.softplus(-fake_scores).mean()


def gradient_penalty(critic: CriticFunction, real: Tensor, fake: Tensor, rng: torch.Generator | None = None) -> Tensor:
    """Return WGAN-GP's penalty (Gulrajani et al. 2017).

    This is the mean squared difference between 1 and the norm of the critic's gradient, at random interpolates of the
    real and generated images.
    """
    epsilon = torch.rand(len(real), 1, 1, 1, device=real.device, generator=rng)
    gradient = _input_gradient(critic, torch.lerp(real, fake, epsilon))
    return (torch.linalg.vector_norm(gradient, dim=(1, 2, 3)) - 1).square().mean()


def r1_penalty(critic: CriticFunction, real: Tensor) -> Tensor:
    """Return the R1 penalty (Mescheder et al. 2018): half the mean squared norm of the gradient at real images."""
    return _input_gradient(critic, real).square().sum((1, 2, 3)).mean() / 2


def _input_gradient(critic: CriticFunction, images: Tensor) -> Tensor:
    """Return the differentiable gradient of each image's score with respect to that image."""
    images = images.detach().requires_grad_()
    return torch.autograd.grad(critic(images).sum(), images, create_graph=True)[0]
