"""The projected GAN's generator: a map of noise gives the layout, and the class, a code and a latent give the style."""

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

STYLE_DIM = 128
CLASS_EMBEDDING_DIM = 32
LAYOUT_CHANNELS = 32
NOISE_CHANNELS = 4
LAYOUT_CELLS = 4  # across a training patch
TILE_PX = 512  # a large image is computed in tiles of this side
# Pixels around a tile, at every level. A level's two convolutions spoil 3 of the 6 that upsampling makes of them.
HALO = 3


class ProjectedGenerator(BaseGenerator):
    """A style-based, class-conditional generator.

    Its inputs alone decide the image: they pick a code from the mixture, and hold every layer's noise.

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
        self.embedding = nn.Embedding(classes, CLASS_EMBEDDING_DIM)
        self.mapping = nn.Sequential(
            nn.Linear(settings.latent + CLASS_EMBEDDING_DIM + settings.code_length, STYLE_DIM),
            nn.LeakyReLU(0.2),
            nn.Linear(STYLE_DIM, STYLE_DIM),
            nn.LeakyReLU(0.2),
        )
        # Modulation is slow on large maps, so of the two largest sizes only one layer has it.
        self.refining = nn.ModuleList(
            SynthesisLayer(in_channels, out_channels, upsamples=False, styled=True, periodic=self.periodic)
            for in_channels, out_channels in zip([LAYOUT_CHANNELS, *widths[1:-1]], widths[:-1], strict=True)
        )
        self.doubling = nn.ModuleList(
            SynthesisLayer(coarse, fine, upsamples=True, styled=level < len(widths) - 2, periodic=self.periodic)
            for level, (coarse, fine) in enumerate(pairwise(widths), 1)
        )
        self.to_rgb = PaddedConv(widths[-1], 3, bias=True, periodic=self.periodic)
        self.tint = nn.Linear(STYLE_DIM, 3)
        with torch.no_grad():
            self.to_rgb.weight *= 0.5
            self.tint.weight *= 0.1
        self.global_sizes = [1 + settings.code_length, 3, settings.latent]  # the code, the flips and the latent
        self.split_sizes = self.input_sizes(LAYOUT_CELLS)
        self.input_dim = sum(self.split_sizes)
        self.to(memory_format=torch.channels_last)

    def input_sizes(self, cells: int) -> list[int]:
        """Return how many inputs go to the code, the flips, the latent, the layout and each level's noise."""
        noise_sizes = [NOISE_CHANNELS * (cells << level) ** 2 for level in range(1, len(self.doubling) + 1)]
        return [*self.global_sizes, LAYOUT_CHANNELS * cells**2, *noise_sizes]

    def forward(self, latents: Tensor, classes: Tensor, stage: TrainingStage | None = None) -> Tensor:
        return self._synthesise(latents, self._sample_style(latents, classes)).tanh()

    def forward_before_tanh(self, latents: Tensor, classes: Tensor, codes: Tensor) -> Tensor:
        """Return the images for the given codes, before tanh brings them into range."""
        return self._synthesise(latents, self._map_to_style(latents, classes, codes))

    def blend(self, latents: Tensor, first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        first_style = self._sample_style(latents, first).float()
        second_style = self._sample_style(latents, second).float()
        style = torch.lerp(first_style, second_style, weights[:, None])
        return self._synthesise(latents, style).tanh()

    def generate_large(
        self, latents: Tensor, classes: Tensor, cells: int, convert: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return a periodic generator's images of any size, computed tile by tile to bound the memory.

        Args:
            latents: N x `sum(input_sizes(cells))` standard normal numbers.
            classes: Each image's class index.
            cells: The side of the images, in layout cells of `cell_px` pixels.
            convert: Applied to each finished tile, for instance to make it uint8.
        """
        _, flips, _, layout, *noises = latents.split(self.input_sizes(cells), 1)
        style = self._sample_style(latents, classes)
        layout = layout.unflatten(1, (cells, cells, LAYOUT_CHANNELS))
        noise_maps = [noise.unflatten(1, (cells << level, -1, NOISE_CHANNELS)) for level, noise in enumerate(noises, 1)]
        tile_cells = TILE_PX // self.cell_px
        spans = [range(start, min(start + tile_cells, cells)) for start in range(0, cells, tile_cells)]
        strips = []
        for rows in spans:
            tiles = [convert(self._synthesise_tile(layout, noise_maps, style, rows, columns)) for columns in spans]
            strips.append(torch.cat(tiles, 3))
        return self._roll_and_flip(torch.cat(strips, 2), flips, noises[-1])

    def _sample_style(self, latents: Tensor, classes: Tensor) -> Tensor:
        """Return the styles for the codes that the inputs pick from the mixture."""
        codes = self.mixture(latents[:, : self.global_sizes[0]], classes)
        return self._map_to_style(latents, classes, codes)

    def _map_to_style(self, latents: Tensor, classes: Tensor, codes: Tensor) -> Tensor:
        _, _, latent = latents[:, : sum(self.global_sizes)].split(self.global_sizes, 1)
        return self.mapping(torch.cat([0.5 * latent, self.embedding(classes), self.code_gain * codes], 1))

    def _synthesise(self, latents: Tensor, style: Tensor) -> Tensor:
        """Return images of the training size, before tanh."""
        _, flips, _, layout, *noises = latents.split(self.split_sizes, 1)
        x = layout.reshape(-1, LAYOUT_CELLS, LAYOUT_CELLS, LAYOUT_CHANNELS).permute(0, 3, 1, 2)
        for refine, upsample, noise in zip(self.refining, self.doubling, noises, strict=True):
            x = refine(x, style)
            x = upsample(x, style, noise)
        return self._roll_and_flip(self._to_image(x, style), flips, noises[-1])

    def _synthesise_tile(
        self, layout: Tensor, noises: list[Tensor], style: Tensor, rows: range, columns: range
    ) -> Tensor:
        """Return the part of a large image that these rows and columns of the layout cover, in [-1, 1]."""
        x = _crop_wrapped(layout, rows, columns, cell_px=1, margin=HALO).permute(0, 3, 1, 2)
        for level, (refine, upsample, noise) in enumerate(zip(self.refining, self.doubling, noises, strict=True), 1):
            x = refine(x, style)
            x = upsample(x, style, _crop_wrapped(noise, rows, columns, cell_px=2**level, margin=2 * HALO))
            x = x[..., HALO:-HALO, HALO:-HALO]
        return self._to_image(x, style)[..., HALO:-HALO, HALO:-HALO].tanh()

    def _to_image(self, x: Tensor, style: Tensor) -> Tensor:
        return self.to_rgb(x).float() + self.tint(style).float()[..., None, None]

    def _roll_and_flip(self, images: Tensor, flips: Tensor, noise: Tensor) -> Tensor:
        """Place the images at random, by the signs of `flips` and the first two numbers of `noise`."""
        if self.periodic:  # the roll hides the grid of the layout's cells
            images = roll_images(images, torch.special.ndtr(noise[:, :2]))
        # Tissue has no up, so the network need learn only one of the eight orientations.
        return apply_flips(images, flips > 0)


class SynthesisLayer(nn.Module):
    """A convolution, batch normalisation and activation.

    A `styled` layer takes the normalisation's gain and bias from the style. One that `upsamples` also adds noise.
    """

    def __init__(self, in_channels: int, out_channels: int, upsamples: bool, styled: bool, periodic: bool) -> None:
        super().__init__()
        self.conv = PaddedConv(in_channels, out_channels, bias=False, periodic=periodic)
        self.norm = nn.BatchNorm2d(out_channels, affine=not styled)
        self.noise = nn.Parameter(0.05 * torch.randn(NOISE_CHANNELS, out_channels)) if upsamples else None
        self.modulation = nn.Linear(STYLE_DIM, 2 * out_channels) if styled else None
        if self.modulation:
            nn.init.normal_(self.modulation.weight, std=0.02)
            nn.init.zeros_(self.modulation.bias)

    def forward(self, x: Tensor, style: Tensor, noise: Tensor | None = None) -> Tensor:
        """Apply the layer. One that upsamples needs `noise`, with NOISE_CHANNELS numbers for each output pixel."""
        if self.noise is None or noise is None:
            x = self.conv(x)
        else:
            # As one matrix product over the pixels, the backward pass is several times cheaper than by broadcasting.
            pixels = self.conv.upsample(x).permute(0, 2, 3, 1)
            noisy = torch.addmm(pixels.flatten(0, 2), noise.reshape(-1, NOISE_CHANNELS), self.noise)
            x = noisy.view(pixels.shape).permute(0, 3, 1, 2)
        x = self.norm(x)
        if self.modulation:
            gain, bias = self.modulation(style)[..., None, None].chunk(2, 1)
            x = torch.addcmul(bias, x, 1 + gain)
        return functional.leaky_relu_(x, 0.2)


class PaddedConv(nn.Conv2d):
    """A 3 x 3 convolution that keeps the size, by zero padding or, if it is periodic, by circular padding."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool, periodic: bool) -> None:
        super().__init__(in_channels, out_channels, 3, padding=0 if periodic else 1, bias=bias)
        self.periodic = periodic

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(circular_pad(x) if self.periodic else x)

    def upsample(self, x: Tensor) -> Tensor:
        """Convolve `x` after nearest-neighbour upsampling by 2."""
        if self.periodic:
            return conv2d_resample(circular_pad(x), self.weight, self.bias, "up", padding=3)
        return conv2d_resample(x, self.weight, self.bias, "up")


def _crop_wrapped(maps: Tensor, rows: range, columns: range, cell_px: int, margin: int) -> Tensor:
    """Crop a tile's cells, and a margin in pixels, out of N x H x W x C maps that wrap around."""

    def pixel_indices(cells: range) -> Tensor:
        start = cells.start * cell_px - margin
        stop = cells.stop * cell_px + margin
        return torch.arange(start, stop, device=maps.device) % maps.shape[1]

    return maps[:, pixel_indices(rows)[:, None], pixel_indices(columns)]
