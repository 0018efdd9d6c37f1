"""The progressive generator and critic. Images are in [-1, 1]; level 0 is 4 px and each level doubles it."""

import torch
from torch import Tensor, nn

from gan.layers import (
    LEAKY_GAIN,
    EqualisedConv,
    EqualisedLinear,
    MinibatchDeviation,
    PixelNorm,
    double,
    halve,
    leaky,
)
from gan.settings import GanSettings


class Generator(nn.Module):
    def __init__(self, settings: GanSettings) -> None:
        super().__init__()
        self.latent = settings.latent
        widths = [settings.channels(level) for level in range(settings.levels)]

        def conv(inputs: int, outputs: int) -> list[nn.Module]:
            return [EqualisedConv(inputs, outputs, 3), leaky(), PixelNorm()]

        self.stem = nn.Sequential(
            PixelNorm(),
            EqualisedLinear(settings.latent, widths[0] * 16, LEAKY_GAIN / 4),
            nn.Unflatten(1, (widths[0], 4, 4)),
            leaky(),
            PixelNorm(),
            *conv(widths[0], widths[0]),
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(*conv(widths[i - 1], widths[i]), *conv(widths[i], widths[i])) for i in range(1, len(widths))
        )
        self.to_rgb = nn.ModuleList(EqualisedConv(width, 3, 1, gain=1.0) for width in widths)

    def forward(self, latents: Tensor, level: int | None = None, alpha: float = 1.0) -> Tensor:
        level = len(self.blocks) if level is None else level
        coarser = features = self.stem(latents).contiguous(memory_format=torch.channels_last)
        for index in range(level):
            coarser, features = features, self.blocks[index](double(features))
        image = self.to_rgb[level](features).float()
        if level and alpha < 1:
            image = torch.lerp(double(self.to_rgb[level - 1](coarser).float()), image, alpha)
        return image


class Critic(nn.Module):
    def __init__(self, settings: GanSettings) -> None:
        super().__init__()
        widths = [settings.channels(level) for level in range(settings.levels)]
        self.from_rgb = nn.ModuleList(nn.Sequential(EqualisedConv(3, width, 1), leaky()) for width in widths)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                EqualisedConv(widths[i], widths[i], 3), leaky(), EqualisedConv(widths[i], widths[i - 1], 3), leaky()
            )
            for i in range(1, len(widths))
        )
        self.head = nn.Sequential(
            MinibatchDeviation(),
            EqualisedConv(widths[0] + 1, widths[0], 3),
            leaky(),
            nn.Flatten(),
            EqualisedLinear(widths[0] * 16, widths[0]),
            leaky(),
        )
        self.score = EqualisedLinear(widths[0], 1, gain=1.0)

    def forward(self, images: Tensor, level: int, alpha: float = 1.0) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        features = self.from_rgb[level](images)
        for index in reversed(range(level)):
            features = halve(self.blocks[index](features))
            if index == level - 1 and alpha < 1:
                features = torch.lerp(self.from_rgb[index](halve(images)), features, alpha)
        features = self.head(features)
        # The loss is a small difference of large scores, which 16 bits would round away.
        with torch.autocast(images.device.type, enabled=False):
            return self.score(features.float()).squeeze(1)
