"""The progressive GAN of Karras et al. (2018), with the WGAN-GP loss. Level 0 is 4 px and each level doubles it."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from gan.adversarial import AdversarialTrainer, gradient_penalty
from gan.families import PgganSettings
from gan.layers import (
    LEAKY_GAIN,
    CriticOutputBlock,
    EqualisedConv,
    EqualisedLinear,
    PixelNorm,
    Resample,
    adam_parameter_groups,
    downsample_2x,
    leaky_relu,
    to_fastest_layout,
    upsample_2x,
)
from gan.settings import GanSettings
from gan.training import BaseGenerator, TrainingStage


class ProgressiveGenerator(BaseGenerator):
    def __init__(self, settings: GanSettings, classes: int = 1) -> None:
        super().__init__(settings, classes)
        widths = settings.widths

        def conv(inputs: int, outputs: int, resample: Resample = None) -> list[nn.Module]:
            return [EqualisedConv(inputs, outputs, 3, resample=resample), leaky_relu(), PixelNorm()]

        self.stem = nn.Sequential(
            PixelNorm(),
            EqualisedLinear(settings.latent, widths[0] * 16, LEAKY_GAIN / 4),
            leaky_relu(),
            nn.Unflatten(1, (widths[0], 4, 4)),
            PixelNorm(),
            *conv(widths[0], widths[0]),
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(*conv(coarse, fine, "up"), *conv(fine, fine)) for coarse, fine in pairwise(widths)
        )
        self.to_rgb = nn.ModuleList(EqualisedConv(width, 3, 1, gain=1.0) for width in widths)

    def forward(self, latents: Tensor, classes: Tensor, stage: TrainingStage | None = None) -> Tensor:
        level = stage.level if stage else len(self.blocks)
        coarser = features = to_fastest_layout(self.stem(latents))
        for index in range(level):
            coarser, features = features, self.blocks[index](features)
        image = self.to_rgb[level](features).float()
        if stage and stage.is_fading:
            image = torch.lerp(upsample_2x(self.to_rgb[level - 1](coarser).float()), image, stage.alpha)
        return image


class ProgressiveCritic(nn.Module):
    def __init__(self, settings: GanSettings, classes: int = 1) -> None:
        super().__init__()
        widths = settings.widths
        self.from_rgb = nn.ModuleList(nn.Sequential(EqualisedConv(3, width, 1), leaky_relu()) for width in widths)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                EqualisedConv(fine, fine, 3),
                leaky_relu(),
                EqualisedConv(fine, coarse, 3, resample="down"),
                leaky_relu(),
            )
            for coarse, fine in pairwise(widths)
        )
        self.verdict = CriticOutputBlock(widths[0])

    def forward(self, images: Tensor, stage: TrainingStage, groups: int = 1) -> Tensor:
        images = to_fastest_layout(images)
        features = self.from_rgb[stage.level](images)
        for index in reversed(range(stage.level)):
            features = self.blocks[index](features)
            if index == stage.level - 1 and stage.is_fading:
                features = torch.lerp(self.from_rgb[index](downsample_2x(images)), features, stage.alpha)
        return self.verdict(features, groups).squeeze(1)


class PgganTrainer(AdversarialTrainer[PgganSettings]):
    generator_type, critic_type = ProgressiveGenerator, ProgressiveCritic

    def parameter_groups(self, network: nn.Module, rate: float) -> list[dict[str, Any]]:
        return adam_parameter_groups(network, rate, self.settings.equalised)

    def critic_loss(self, real: Tensor, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        real_scores, fake_scores = self.critic_scores(torch.cat([real, fake]), stage, 2).chunk(2)
        penalty = gradient_penalty(lambda images: self.critic_scores(images, stage), real, fake, self.random)
        distance = real_scores.mean() - fake_scores.mean()
        return self.settings.penalty * penalty + self.settings.drift * real_scores.square().mean() - distance

    def generator_loss(self, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        return -self.critic_scores(fake, stage).mean()
