"""The progressive GAN of Karras et al. (2018), with the WGAN-GP loss. Level 0 is 4 px and each level doubles it."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from gan.adversarial import EqualisedTrainer, gradient_penalty
from gan.families import PgganSettings
from gan.layers import (
    LEAKY_GAIN,
    CriticOutputBlock,
    EqualisedConv,
    EqualisedLinear,
    PixelNorm,
    Resample,
    downsample_2x,
    leaky_relu,
    to_fastest_layout,
    upsample_2x,
)
from gan.settings import GanSettings
from gan.training import BaseGenerator, TrainingStage


class ProgressiveGenerator(BaseGenerator):
    """An unconditional generator with one block and one toRGB layer for each level."""

    def __init__(self, settings: GanSettings, classes: int = 1) -> None:
        super().__init__(settings, classes)
        widths = settings.widths

        def conv(in_channels: int, out_channels: int, resample: Resample = None) -> list[nn.Module]:
            return [EqualisedConv(in_channels, out_channels, 3, resample=resample), leaky_relu(), PixelNorm()]

        self.stem = nn.Sequential(
            PixelNorm(),
            EqualisedLinear(settings.latent, widths[0] * 16, gain=LEAKY_GAIN / 4),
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
        features = to_fastest_layout(self.stem(latents))
        coarser_features = features
        for index in range(level):
            coarser_features = features
            features = self.blocks[index](features)
        image = self.to_rgb[level](features).float()
        if stage and stage.is_fading:
            coarser_image = self.to_rgb[level - 1](coarser_features).float()
            image = torch.lerp(upsample_2x(coarser_image), image, stage.alpha)
        return image


class ProgressiveCritic(nn.Module):
    """The generator's mirror image, with one fromRGB layer and one block for each level."""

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
        """Return a score for each image at the stage's resolution. See `CriticOutputBlock` for `groups`."""
        images = to_fastest_layout(images)
        features = self.from_rgb[stage.level](images)
        for index in reversed(range(stage.level)):
            features = self.blocks[index](features)
            if index == stage.level - 1 and stage.is_fading:
                coarser_features = self.from_rgb[index](downsample_2x(images))
                features = torch.lerp(coarser_features, features, stage.alpha)
        return self.verdict(features, groups).squeeze(1)


class PgganTrainer(EqualisedTrainer[PgganSettings]):
    """The trainer of the progressive GAN, with the WGAN-GP loss and a drift penalty."""

    generator_type = ProgressiveGenerator
    critic_type = ProgressiveCritic

    def critic_loss(self, real: Tensor, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        real_scores, fake_scores = self.critic_scores(torch.cat([real, fake]), stage, groups=2).chunk(2)
        penalty = gradient_penalty(lambda images: self.critic_scores(images, stage), real, fake, self.rng)
        wasserstein_distance = real_scores.mean() - fake_scores.mean()
        drift = real_scores.square().mean()
        return self.settings.penalty * penalty + self.settings.drift * drift - wasserstein_distance

    def generator_loss(self, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        return -self.critic_scores(fake, stage).mean()
