"""The generator: a map of noise gives the layout, and the class, a code and a latent give the style."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from gan.augment import apply_flips, roll_images
from gan.families import ProjectedSettings
from gan.layers import circular_pad, conv2d_resample
from gan.projected.codes import CodeMixture
from gan.training import BaseGenerator, TrainingStage

STYLE, CLASS_WIDTH, LAYOUT_WIDTH, NOISE_WIDTH = 128, 32, 32, 4
LAYOUT_CELLS = 4  # across a training patch
TILE_PX = 512  # a large image is computed in tiles of this side
# Around a tile, at every level. A level's two convolutions spoil 3 of the 6 pixels that doubling makes of it.
HALO = 3


class PaddedConv(nn.Conv2d):
    """A 3 x 3 convolution that keeps the size, by zero padding or, if it is periodic, by circular padding."""

    def __init__(self, inputs: int, outputs: int, bias: bool, periodic: bool) -> None:
        super().__init__(inputs, outputs, 3, padding=0 if periodic else 1, bias=bias)
        self.periodic = periodic

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(circular_pad(x) if self.periodic else x)

    def upsample(self, x: Tensor) -> Tensor:
        """Convolve `x` after nearest-neighbour doubling."""
        if self.periodic:
            return conv2d_resample(circular_pad(x), self.weight, self.bias, "up", padding=3)
        return conv2d_resample(x, self.weight, self.bias, "up")


class SynthesisLayer(nn.Module):
    """Convolution, normalisation and the style's gain and bias. One that doubles the size also adds noise."""

    def __init__(self, inputs: int, outputs: int, doubles: bool, styled: bool, periodic: bool) -> None:
        super().__init__()
        self.conv = PaddedConv(inputs, outputs, bias=False, periodic=periodic)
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
            pixels = self.conv.upsample(x).permute(0, 2, 3, 1)
            noisy = torch.addmm(pixels.flatten(0, 2), noise.reshape(-1, NOISE_WIDTH), self.noise)
            x = noisy.view(pixels.shape).permute(0, 3, 1, 2)
        x = self.norm(x)
        if self.modulation:
            gain, bias = self.modulation(style)[..., None, None].chunk(2, 1)
            x = torch.addcmul(bias, x, 1 + gain)
        return functional.leaky_relu_(x, 0.2)


class ProjectedGenerator(BaseGenerator):
    """Its inputs alone decide the image: they pick a code from the mixture, and hold every layer's noise.

    Zero padding tells a network where it is, and it learns to draw one thing there in every image. A periodic one
    cannot know, and draws a seamless image from a layout of any size.
    """

    def __init__(self, settings: ProjectedSettings, classes: int) -> None:
        super().__init__(settings, classes)
        widths = settings.widths
        self.periodic = settings.periodic
        self.cell_px = settings.resolution // LAYOUT_CELLS
        self.mixture = CodeMixture(classes, settings.code_length)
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
            SynthesisLayer(given, width, doubles=False, styled=True, periodic=self.periodic)
            for given, width in zip([LAYOUT_WIDTH, *widths[1:-1]], widths[:-1], strict=True)
        )
        self.doubling = nn.ModuleList(
            SynthesisLayer(coarse, fine, doubles=True, styled=level < len(widths) - 2, periodic=self.periodic)
            for level, (coarse, fine) in enumerate(pairwise(widths), 1)
        )
        self.to_rgb = PaddedConv(widths[-1], 3, bias=True, periodic=self.periodic)
        self.tint = nn.Linear(STYLE, 3)
        with torch.no_grad():
            self.to_rgb.weight *= 0.5
            self.tint.weight *= 0.1
        self.style_sizes = [1 + settings.code_length, 3, settings.latent]
        self.sizes = self.input_sizes(LAYOUT_CELLS)
        self.input_dim = sum(self.sizes)
        self.to(memory_format=torch.channels_last)

    def input_sizes(self, cells: int) -> list[int]:
        """Return how many inputs go to the code, the flips, the latent, the layout and each level's noise."""
        noises = [NOISE_WIDTH * (cells << level) ** 2 for level in range(1, len(self.doubling) + 1)]
        return [*self.style_sizes, LAYOUT_WIDTH * cells**2, *noises]

    def forward(self, latents: Tensor, classes: Tensor, stage: TrainingStage | None = None) -> Tensor:
        return self.forward_before_tanh(latents, classes, self._codes(latents, classes)).tanh()

    def forward_before_tanh(self, latents: Tensor, classes: Tensor, codes: Tensor) -> Tensor:
        """The images for these codes, before tanh brings them into range."""
        return self._draw(latents, self._style(latents, classes, codes))

    def blend(self, latents: Tensor, first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        start, end = (self._style(latents, classes, self._codes(latents, classes)) for classes in (first, second))
        return self._draw(latents, torch.lerp(start.float(), end.float(), weights[:, None])).tanh()

    def generate_large(
        self, latents: Tensor, classes: Tensor, cells: int, convert: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return a periodic generator's images of `cells` across, computed tile by tile to bound the memory.

        `latents` are as many as `input_sizes(cells)` says. `convert` is applied to each tile, as to make it uint8.
        """
        _, flips, _, layout, *noises = latents.split(self.input_sizes(cells), 1)
        style = self._style(latents, classes, self._codes(latents, classes))
        layout = layout.unflatten(1, (cells, cells, LAYOUT_WIDTH))
        maps = [noise.unflatten(1, (cells << level, -1, NOISE_WIDTH)) for level, noise in enumerate(noises, 1)]
        step = TILE_PX // self.cell_px
        spans = [range(start, min(start + step, cells)) for start in range(0, cells, step)]
        rows = []
        for down in spans:
            tiles = [convert(self._draw_tile(layout, maps, style, down, across)) for across in spans]
            rows.append(torch.cat(tiles, 3))
        return self._randomly_placed(torch.cat(rows, 2), flips, noises[-1])

    def _codes(self, latents: Tensor, classes: Tensor) -> Tensor:
        return self.mixture(latents[:, : self.style_sizes[0]], classes)

    def _style(self, latents: Tensor, classes: Tensor, codes: Tensor) -> Tensor:
        _, _, latent = latents[:, : sum(self.style_sizes)].split(self.style_sizes, 1)
        return self.mapping(torch.cat([0.5 * latent, self.embedding(classes), self.code_gain * codes], 1))

    def _draw(self, latents: Tensor, style: Tensor) -> Tensor:
        _, flips, _, layout, *noises = latents.split(self.sizes, 1)
        x = layout.reshape(-1, LAYOUT_CELLS, LAYOUT_CELLS, LAYOUT_WIDTH).permute(0, 3, 1, 2)
        for refine, double, noise in zip(self.refining, self.doubling, noises, strict=True):
            x = double(refine(x, style), style, noise)
        return self._randomly_placed(self._rgb(x, style), flips, noises[-1])

    def _draw_tile(self, layout: Tensor, noises: list[Tensor], style: Tensor, down: range, across: range) -> Tensor:
        x = _window(layout, down, across, 1, HALO).permute(0, 3, 1, 2)
        for level, (refine, double, noise) in enumerate(zip(self.refining, self.doubling, noises, strict=True), 1):
            x = double(refine(x, style), style, _window(noise, down, across, 2**level, 2 * HALO))
            x = x[..., HALO:-HALO, HALO:-HALO]
        return self._rgb(x, style)[..., HALO:-HALO, HALO:-HALO].tanh()

    def _rgb(self, x: Tensor, style: Tensor) -> Tensor:
        return self.to_rgb(x).float() + self.tint(style).float()[..., None, None]

    def _randomly_placed(self, images: Tensor, flips: Tensor, noise: Tensor) -> Tensor:
        if self.periodic:  # the roll hides the grid of the layout's cells
            images = roll_images(images, torch.special.ndtr(noise[:, :2]))
        # Tissue has no up, so the network need learn only one of the eight orientations.
        return apply_flips(images, flips > 0)


def _window(maps: Tensor, down: range, across: range, scale: int, margin: int) -> Tensor:
    """Cut a tile's cells, of `scale` pixels each, and a margin out of N x H x W x C maps that wrap around."""
    rows, columns = (
        torch.arange(span.start * scale - margin, span.stop * scale + margin, device=maps.device) % maps.shape[1]
        for span in (down, across)
    )
    return maps[:, rows[:, None], columns]
