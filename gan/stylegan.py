"""A class-conditional network after StyleGAN2 (Karras et al. 2020), with lazy R1 and differentiable augmentation."""

import math
from collections.abc import Hashable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from gan.adversarial import EqualisedTrainer, logistic_critic_loss, non_saturating_loss, r1_penalty
from gan.augment import diff_augment
from gan.families import StyleganSettings
from gan.layers import (
    LEAKY_GAIN,
    CriticOutputBlock,
    EqualisedConv,
    EqualisedLinear,
    PixelNorm,
    Resample,
    conv2d_resample,
    downsample_2x,
    leaky_relu,
    to_fastest_layout,
)
from gan.settings import RESOLUTIONS, GanSettings
from gan.training import BaseGenerator, TrainingStage

MAPPING_LR_MULTIPLIER = 0.01
R1_EVERY = 16  # steps between penalties (lazy regularisation); the weight is raised to match
RGB_GAIN = 0.25  # every level adds to the image, and their sum should start within its range


class StyledConv(nn.Module):
    """A modulated and demodulated 3 x 3 convolution, with noise, bias and activation.

    It scales the activations, which equals scaling each image's own copy of the weights.
    """

    def __init__(self, in_channels: int, out_channels: int, style_dim: int, resample: Resample = None) -> None:
        super().__init__()
        self.affine = EqualisedLinear(style_dim, in_channels, gain=1.0)
        self.resample = resample
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, 3, 3))
        self.bias = nn.Parameter(torch.zeros(out_channels, 1, 1))
        self.noise_strength = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor, style: Tensor, noise: Tensor) -> Tensor:
        """Convolve `x` under N x `style_dim` styles, and add N x 1 x H x W noise of the output's size."""
        weight = self.weight / math.sqrt(self.weight[0].numel())
        modulation = self.affine(style) + 1
        output_variance = functional.linear(modulation.square(), weight.square().sum((2, 3)))
        demodulation = LEAKY_GAIN * torch.rsqrt(output_variance + 1e-8)
        x = conv2d_resample(x * modulation[..., None, None], weight, None, self.resample)
        x = torch.addcmul(self.bias.to(x.dtype), x, demodulation[..., None, None].to(x.dtype))
        return functional.leaky_relu_(x.add_(noise * self.noise_strength), 0.2)


class StyledRgb(nn.Module):
    """The toRGB layer: a 1 x 1 convolution that is modulated but not demodulated."""

    def __init__(self, in_channels: int, style_dim: int) -> None:
        super().__init__()
        self.affine = EqualisedLinear(style_dim, in_channels, gain=1.0)
        self.conv = EqualisedConv(in_channels, 3, 1, gain=RGB_GAIN)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        """Return this level's contribution to the image, in float32."""
        modulation = self.affine(style) + 1
        return self.conv(x * modulation[..., None, None]).float()


class StyleGenerator(BaseGenerator):
    """A mapping network, and a synthesis network with skip connections to the image.

    Its inputs are the latent and then every layer's noise, so that they alone decide the image.
    """

    def __init__(self, settings: GanSettings, classes: int = 1) -> None:
        super().__init__(settings, classes)
        widths = settings.widths
        style_dim = settings.latent
        self.embedding = nn.Embedding(classes, style_dim)
        self.mapping = nn.Sequential(
            PixelNorm(),
            EqualisedLinear(2 * style_dim, style_dim, lr_multiplier=MAPPING_LR_MULTIPLIER),
            leaky_relu(),
            EqualisedLinear(style_dim, style_dim, lr_multiplier=MAPPING_LR_MULTIPLIER),
            leaky_relu(),
        )
        self.constant = nn.Parameter(torch.randn(1, widths[0], 4, 4))
        self.convs = nn.ModuleList([StyledConv(widths[0], widths[0], style_dim)])
        for coarse, fine in pairwise(widths):
            self.convs.extend([StyledConv(coarse, fine, style_dim, "up"), StyledConv(fine, fine, style_dim)])
        self.to_rgb = nn.ModuleList(StyledRgb(width, style_dim) for width in widths)
        self.noise_sides = [RESOLUTIONS[(index + 1) // 2] for index in range(len(self.convs))]
        self.split_sizes = [style_dim, *(side * side for side in self.noise_sides)]
        self.input_dim = sum(self.split_sizes)

    def forward(self, latents: Tensor, classes: Tensor, stage: TrainingStage | None = None) -> Tensor:
        return self._synthesise(latents, self.embedding(classes))

    def blend(self, latents: Tensor, first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        embeddings = torch.lerp(self.embedding(first), self.embedding(second), weights[:, None])
        return self._synthesise(latents, embeddings)

    def _synthesise(self, latents: Tensor, embeddings: Tensor) -> Tensor:
        """Return the images for these inputs and class embeddings."""
        latent, *noises = latents.split(self.split_sizes, 1)
        style = self.mapping(torch.cat([latent, embeddings], 1))
        x = to_fastest_layout(self.constant.expand(len(latents), -1, -1, -1))
        image = None
        for index, (conv, noise, side) in enumerate(zip(self.convs, noises, self.noise_sides, strict=True)):
            x = conv(x, style, noise.view(-1, 1, side, side))
            if index % 2 == 0:  # the last convolution of a level
                rgb = self.to_rgb[index // 2](x, style)
                image = rgb if image is None else rgb + functional.interpolate(image, side, mode="bilinear")
        assert image is not None
        return image


class ResidualBlock(nn.Module):
    """The critic's residual block, which halves the resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        # Both paths carry a gain of 1 / sqrt(2), so that their sum keeps its variance.
        self.main = nn.Sequential(
            EqualisedConv(in_channels, in_channels, 3),
            leaky_relu(),
            EqualisedConv(in_channels, out_channels, 3, gain=1.0, resample="down"),
            leaky_relu(),
        )
        self.skip = EqualisedConv(in_channels, out_channels, 1, gain=1 / LEAKY_GAIN)

    def forward(self, x: Tensor) -> Tensor:
        """Return the sum of the main and skip paths."""
        return self.main(x) + self.skip(downsample_2x(x))


class StyleCritic(nn.Module):
    """A residual discriminator, whose score is a term shared by all classes plus one for the image's class."""

    def __init__(self, settings: GanSettings, classes: int = 1) -> None:
        super().__init__()
        widths = settings.widths[::-1]
        self.layers = nn.Sequential(
            EqualisedConv(3, widths[0], 1),
            leaky_relu(),
            *(ResidualBlock(fine, coarse) for fine, coarse in pairwise(widths)),
        )
        self.verdict = CriticOutputBlock(widths[-1], scores=1 + classes)

    def forward(self, images: Tensor, classes: Tensor, groups: int = 1) -> Tensor:
        """Return a logit for each image. The batch is `groups` minibatches end to end, each with these classes."""
        features = self.layers(to_fastest_layout(images))
        scores = self.verdict(features, groups)
        class_columns = 1 + classes.repeat(groups)[:, None]
        return scores[:, 0] + scores.gather(1, class_columns)[:, 0]


class StyleganTrainer(EqualisedTrainer[StyleganSettings]):
    """The trainer of StyleGAN2, with the non-saturating logistic loss, lazy R1 and DiffAugment."""

    generator_type = StyleGenerator
    critic_type = StyleCritic

    @property
    def is_r1_step(self) -> bool:
        """Whether the coming step applies the R1 penalty."""
        return self.steps_done % R1_EVERY == 0

    def graph_key(self, stage: TrainingStage) -> Hashable:
        return self.is_r1_step

    def critic_loss(self, real: Tensor, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        augmented = diff_augment(torch.cat([real, fake]), self.settings.augment, self.rng)
        real_scores, fake_scores = self.critic_scores(augmented, classes, groups=2).chunk(2)
        loss = logistic_critic_loss(real_scores, fake_scores)
        if self.is_r1_step:
            penalty = r1_penalty(lambda images: self.critic_scores(images, classes), augmented[: len(real)])
            loss = loss + R1_EVERY * self.settings.penalty * penalty
        return loss

    def generator_loss(self, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        augmented = diff_augment(fake, self.settings.augment, self.rng)
        return non_saturating_loss(self.critic_scores(augmented, classes))
