"""A class-conditional network after StyleGAN2 (Karras et al. 2020), with lazy R1 and differentiable augmentation."""

import math
from collections.abc import Hashable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gan.adversarial import AdversarialTrainer, r1_penalty
from gan.augment import diff_augment
from gan.families import StyleganSettings
from gan.layers import (
    LEAKY_GAIN,
    CriticOutputBlock,
    EqualisedConv,
    EqualisedLinear,
    PixelNorm,
    Resample,
    adam_parameter_groups,
    conv2d_resample,
    downsample_2x,
    leaky_relu,
    to_fastest_layout,
)
from gan.settings import RESOLUTIONS, GanSettings
from gan.training import BaseGenerator, TrainingStage

MAPPING_PACE = 0.01
R1_EVERY = 16  # steps; its weight is raised to match
RGB_GAIN = 0.25  # every level adds to the image, and their sum should start within its range


class StyledConv(nn.Module):
    """Modulation and demodulation scale the activations, which equals scaling each image's own copy of the weights."""

    def __init__(self, inputs: int, outputs: int, style: int, resample: Resample = None) -> None:
        super().__init__()
        self.affine, self.resample = EqualisedLinear(style, inputs, gain=1.0), resample
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.bias = nn.Parameter(torch.zeros(outputs, 1, 1))
        self.noise_strength = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, style: Tensor, noise: Tensor) -> Tensor:
        weight, scales = self.weight / math.sqrt(self.weight[0].numel()), self.affine(style) + 1
        gains = LEAKY_GAIN * torch.rsqrt(functional.linear(scales.square(), weight.square().sum((2, 3))) + 1e-8)
        x = conv2d_resample(x * scales[..., None, None], weight, None, self.resample)
        x = torch.addcmul(self.bias.to(x.dtype), x, gains[..., None, None].to(x.dtype))
        return functional.leaky_relu_(x.add_(noise * self.noise_strength), 0.2)


class StyledRgb(nn.Module):
    def __init__(self, inputs: int, style: int) -> None:
        super().__init__()
        self.affine, self.conv = EqualisedLinear(style, inputs, gain=1.0), EqualisedConv(inputs, 3, 1, RGB_GAIN)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        return self.conv(x * (self.affine(style) + 1)[..., None, None]).float()


class StyleGenerator(BaseGenerator):
    """Its inputs are the latent and then every layer's noise, so that they alone decide the image."""

    def __init__(self, settings: GanSettings, classes: int = 1) -> None:
        super().__init__(settings, classes)
        widths, style = settings.widths, settings.latent
        self.embedding = nn.Embedding(classes, style)
        self.mapping = nn.Sequential(
            PixelNorm(),
            EqualisedLinear(2 * style, style, pace=MAPPING_PACE),
            leaky_relu(),
            EqualisedLinear(style, style, pace=MAPPING_PACE),
            leaky_relu(),
        )
        self.constant = nn.Parameter(torch.randn(1, widths[0], 4, 4))
        self.convs = nn.ModuleList([StyledConv(widths[0], widths[0], style)])
        for coarse, fine in pairwise(widths):
            self.convs.extend([StyledConv(coarse, fine, style, "up"), StyledConv(fine, fine, style)])
        self.to_rgb = nn.ModuleList(StyledRgb(width, style) for width in widths)
        self.sides = [RESOLUTIONS[(number + 1) // 2] for number in range(len(self.convs))]
        self.sizes = [style, *(side * side for side in self.sides)]
        self.input_dim = sum(self.sizes)

    def forward(self, latents: Tensor, classes: Tensor, stage: TrainingStage | None = None) -> Tensor:
        return self._draw(latents, self.embedding(classes))

    def blend(self, latents: Tensor, first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        return self._draw(latents, torch.lerp(self.embedding(first), self.embedding(second), weights[:, None]))

    def _draw(self, latents: Tensor, embeddings: Tensor) -> Tensor:
        latent, *noises = latents.split(self.sizes, 1)
        style = self.mapping(torch.cat([latent, embeddings], 1))
        x, image = to_fastest_layout(self.constant.expand(len(latents), -1, -1, -1)), None
        for number, (conv, noise, side) in enumerate(zip(self.convs, noises, self.sides, strict=True)):
            x = conv(x, style, noise.view(-1, 1, side, side))
            if number % 2 == 0:
                detail = self.to_rgb[number // 2](x, style)
                image = detail if image is None else detail + functional.interpolate(image, side, mode="bilinear")
        assert image is not None
        return image


class ResidualBlock(nn.Module):
    def __init__(self, fine: int, coarse: int) -> None:
        super().__init__()
        # Both paths carry a gain of 1 / sqrt(2), so that their sum keeps its variance.
        self.main = nn.Sequential(
            EqualisedConv(fine, fine, 3), leaky_relu(), EqualisedConv(fine, coarse, 3, 1.0, "down"), leaky_relu()
        )
        self.skip = EqualisedConv(fine, coarse, 1, 1 / LEAKY_GAIN)

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.skip(downsample_2x(x))


class StyleCritic(nn.Module):
    """An image's score is a part shared by all classes plus its own class's part."""

    def __init__(self, settings: GanSettings, classes: int = 1) -> None:
        super().__init__()
        widths = settings.widths[::-1]
        blocks = (ResidualBlock(fine, coarse) for fine, coarse in pairwise(widths))
        self.layers = nn.Sequential(EqualisedConv(3, widths[0], 1), leaky_relu(), *blocks)
        self.verdict = CriticOutputBlock(widths[-1], 1 + classes)

    def forward(self, images: Tensor, classes: Tensor, groups: int = 1) -> Tensor:
        scores = self.verdict(self.layers(to_fastest_layout(images)), groups)
        return scores[:, 0] + scores.gather(1, 1 + classes.repeat(groups)[:, None])[:, 0]


class StyleganTrainer(AdversarialTrainer[StyleganSettings]):
    generator_type, critic_type = StyleGenerator, StyleCritic

    def parameter_groups(self, network: nn.Module, rate: float) -> list[dict[str, Any]]:
        return adam_parameter_groups(network, rate, self.settings.equalised)

    @property
    def penalised(self) -> bool:
        return self.steps_done % R1_EVERY == 0

    def graph_key(self, stage: TrainingStage) -> Hashable:
        return self.penalised

    def critic_loss(self, real: Tensor, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        seen = diff_augment(torch.cat([real, fake]), self.settings.augment, self.random)
        real_scores, fake_scores = self.critic_scores(seen, classes, 2).chunk(2)
        loss = functional.softplus(-real_scores).mean() + functional.softplus(fake_scores).mean()
        if self.penalised:
            penalty = r1_penalty(lambda images: self.critic_scores(images, classes), seen[: len(real)])
            loss = loss + R1_EVERY * self.settings.penalty * penalty
        return loss

    def generator_loss(self, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        return functional.softplus(
            -self.critic_scores(diff_augment(fake, self.settings.augment, self.random), classes)
        ).mean()
