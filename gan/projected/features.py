"""The frozen network that the critic looks through: the first five stages of an ImageNet EfficientNet-B0."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from gan.families import PROJECTED_THROUGH
from gan.layers import channels_last, double

TAPS = {0: 16, 1: 24, 2: 40, 4: 112}  # the stages whose maps are used, each half the size of the last, and their widths
MIXED_WIDTHS = (32, 48, 64, 128)


class Features(nn.Module):
    """From images in [-1, 1] to maps at a half, a quarter, an eighth and a sixteenth of `side`."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, side: int, weights: Path | None) -> None:
        super().__init__()
        overlay = {"file": str(weights)} if weights else None
        network: Any = timm.create_model(PROJECTED_THROUGH, weights is not None, pretrained_cfg_overlay=overlay)
        _streamline(network.eval())
        self.side, self.stem = side, nn.Sequential(network.conv_stem, network.bn1)
        self.stages = network.blocks[: max(TAPS) + 1]
        self.register_buffer("mean", 2 * torch.tensor(network.pretrained_cfg["mean"]).view(3, 1, 1) - 1)
        self.register_buffer("deviation", 2 * torch.tensor(network.pretrained_cfg["std"]).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        images = ((images - self.mean) / self.deviation).contiguous()
        if images.shape[-1] != self.side:
            images = functional.interpolate(images, self.side, mode="bilinear")
        x, maps = self.stem(channels_last(images.to(self.mean.dtype))), []
        for number, stage in enumerate(self.stages):
            x = stage(x)
            if number in TAPS:
                maps.append(x)
        return maps


class HalvingDepthwise(nn.Module):
    """On a CPU in bfloat16, torch's own slope of a strided depthwise convolution takes half the critic's time."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return _SlopeByZeros.apply(x, self.conv) if x.is_cpu else self.conv(x)


class _SlopeByZeros(torch.autograd.Function):
    """Spreads the slope over a grid of zeros, and convolves that with the mirrored kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: nn.Conv2d) -> Tensor:
        ctx.conv, ctx.shape = conv, x.shape
        return conv(x)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        spread = torch.empty(ctx.shape, dtype=slope.dtype, memory_format=torch.channels_last).zero_()
        spread[:, :, ::2, ::2] = slope
        kernel = ctx.conv.weight.flip(2, 3).to(slope.dtype)
        return functional.conv2d(spread, kernel, padding=ctx.conv.padding, groups=ctx.conv.groups), None


def _streamline(network: nn.Module) -> None:
    """The same function, faster: it is frozen, so each batch norm can be folded into its convolution."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                folded = fuse_conv_bn_eval(conv, norm)
                halving = folded.groups > 1 and folded.stride == (2, 2)
                setattr(parent, conv_name, HalvingDepthwise(folded) if halving else folded)
                setattr(parent, norm_name, norm.act)
        if isinstance(parent, nn.SiLU):
            parent.inplace = False  # in place, it has to copy its input for the slope


class Projection(nn.Module):
    """Mixes the maps at random across channels and from coarse to fine, so that the critic cannot favour a few."""

    def __init__(self) -> None:
        super().__init__()
        widths = zip(TAPS.values(), MIXED_WIDTHS, strict=True)
        self.channels = nn.ModuleList(nn.Conv2d(given, mixed, 1) for given, mixed in widths)
        self.scales = nn.ModuleList(nn.Conv2d(coarse, fine, 1, bias=False) for fine, coarse in pairwise(MIXED_WIDTHS))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")

    @torch.no_grad()
    def standardise(self, means: Tensor, deviations: Tensor) -> None:
        """Make the first layers take these out of each channel. Call it once."""
        layers: list[Any] = list(self.channels)
        widths = list(TAPS.values())
        for layer, mean, deviation in zip(layers, means.split(widths), deviations.split(widths), strict=True):
            layer.weight /= deviation.view(-1, 1, 1)
            layer.bias.copy_(-layer.weight.flatten(1) @ mean)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        mixed = [layer(x) for layer, x in zip(self.channels, maps, strict=True)]
        for level in reversed(range(len(self.scales))):
            mixed[level] = (mixed[level] + double(self.scales[level](mixed[level + 1]))) * 0.5**0.5
        return mixed
