"""The generator: a map of noise gives the layout, and the class, a code and a latent give the style."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from gan.convolution import convolve
from gan.families import ProjectedSettings
from gan.projected.codes import Mixture
from gan.projected.moves import turned_by
from gan.schedule import Stage
from gan.settings import RESOLUTIONS
from gan.training import Generator

STYLE, CLASS_WIDTH, LAYOUT_WIDTH, NOISE_WIDTH = 128, 32, 32, 4
GROUPS = 4


class Layer(nn.Module):
    """Convolution, normalisation and the style's gain and bias. One that doubles the size also adds noise."""

    def __init__(self, inputs: int, outputs: int, doubles: bool, styled: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(outputs, affine=not styled)
        self.noise = nn.Parameter(0.05 * torch.randn(NOISE_WIDTH, outputs)) if doubles else None
        self.modulation = nn.Linear(STYLE, 2 * outputs) if styled else None
        if self.modulation:
            nn.init.normal_(self.modulation.weight, std=0.02)
            nn.init.zeros_(self.modulation.bias)

    def forward(self, x: Tensor, style: Tensor, noise: Tensor | None = None) -> Tensor:
        if self.noise is None or noise is None:
            x = self.conv(x)
        else:
            # As one matrix product over the pixels, the noise's slope is several times cheaper than by broadcasting.
            pixels = convolve(x, self.conv.weight, None, "up").permute(0, 2, 3, 1)
            noisy = torch.addmm(pixels.flatten(0, 2), noise.reshape(-1, NOISE_WIDTH), self.noise)
            x = noisy.view(pixels.shape).permute(0, 3, 1, 2)
        x = self.norm(x)
        if self.modulation:
            gain, bias = self.modulation(style)[..., None, None].chunk(2, 1)
            x = torch.addcmul(bias, x, 1 + gain)
        return functional.leaky_relu_(x, 0.2)


class ProjectedGenerator(Generator):
    """Its inputs alone decide the image: they pick a code from the mixture, and hold every layer's noise."""

    def __init__(self, settings: ProjectedSettings, classes: int) -> None:
        super().__init__(settings, classes)
        widths = settings.widths
        self.mixture = Mixture(classes, settings.code_length)
        self.code_gain = 3 / settings.code_length**0.25
        self.embedding = nn.Embedding(classes, CLASS_WIDTH)
        self.mapping = nn.Sequential(
            nn.Linear(settings.latent + CLASS_WIDTH + settings.code_length, STYLE),
            nn.LeakyReLU(0.2),
            nn.Linear(STYLE, STYLE),
            nn.LeakyReLU(0.2),
        )
        # Styling is slow on large maps, so of the two largest sizes only one layer has it.
        self.refining = nn.ModuleList(
            Layer(given, width, doubles=False, styled=True)
            for given, width in zip([LAYOUT_WIDTH, *widths[1:-1]], widths[:-1], strict=True)
        )
        self.doubling = nn.ModuleList(
            Layer(coarse, fine, doubles=True, styled=level < len(widths) - 2)
            for level, (coarse, fine) in enumerate(pairwise(widths), 1)
        )
        self.to_rgb, self.tint = nn.Conv2d(widths[-1], 3, 3, padding=1), nn.Linear(STYLE, 3)
        with torch.no_grad():
            self.to_rgb.weight *= 0.5
            self.tint.weight *= 0.1
        noises = [NOISE_WIDTH * side**2 for side in RESOLUTIONS[1 : settings.levels]]
        self.sizes = [1 + settings.code_length, 3, settings.latent, LAYOUT_WIDTH * 16, *noises]
        self.inputs = sum(self.sizes)
        self.to(memory_format=torch.channels_last)

    def forward(self, latents: Tensor, classes: Tensor, stage: Stage | None = None) -> Tensor:
        return self.unbounded(latents, classes, self.mixture(latents[:, : self.sizes[0]], classes)).tanh()

    def unbounded(self, latents: Tensor, classes: Tensor, codes: Tensor) -> Tensor:
        """The images for these codes, before tanh brings them into range."""
        _, coins, latent, layout, *noises = latents.split(self.sizes, 1)
        style = self.mapping(torch.cat([0.5 * latent, self.embedding(classes), self.code_gain * codes], 1))
        x = layout.reshape(-1, 4, 4, LAYOUT_WIDTH).permute(0, 3, 1, 2)
        for refine, double, noise in zip(self.refining, self.doubling, noises, strict=True):
            x = double(refine(x, style), style, noise)
        images = self.to_rgb(x).float() + self.tint(style).float()[..., None, None]
        # Tissue has no up, so the network need learn only one of the eight orientations.
        return turned_by(images, coins > 0)
