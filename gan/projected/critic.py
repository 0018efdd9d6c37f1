"""The projected critic: frozen EfficientNet and DINO features, a random projection, and trained heads."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from gan.families import CRITIC_CNN, CRITIC_VIT, ProjectedSettings
from gan.layers import leaky_relu, to_channels_last, upsample_2x
from gan.training import TrainerSetup

CNN_STAGE_WIDTHS = {
    0: 16,
    1: 24,
    2: 40,
    4: 112,
}  # the stages whose maps are used, each half the size of the last, and their widths
MIXED_WIDTHS = (32, 48, 64, 128)
VIT_BLOCKS = [3, 7, 11]
VIT_PX, VIT_TOKEN_PX = 224, 16  # the first is the largest size at which it sees images
STD_FLOOR = 0.1  # of the mean std; keeps a channel that hardly responds to tissue from being amplified into noise

SCORED_SIDE = 6  # a head halves its map until it is no larger than this
LARGE_SIDE, COLOUR_SIDE = 24, 16


def _timm_network(name: str, weights: Path | None, **arguments: Any) -> Any:
    overlay = {"file": str(weights)} if weights else None
    return timm.create_model(name, weights is not None, pretrained_cfg_overlay=overlay, **arguments).eval()


def _pixel_statistics(network: Any) -> tuple[Tensor, Tensor]:
    """Return the mean and std by which a timm network wants images in [-1, 1] normalised."""
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    return 2 * mean - 1, 2 * std


class VitFeatures(nn.Module):
    """Maps images in [-1, 1] to the tokens of three blocks, as maps whose channels are standardised."""

    pixel_mean: Tensor
    pixel_std: Tensor
    means: Tensor  # blocks x channels x 1 x 1
    stds: Tensor

    def __init__(self, side: int, weights: Path | None) -> None:
        super().__init__()
        self.side = min(side, VIT_PX)
        self.network = _timm_network(CRITIC_VIT, weights, img_size=self.side)
        width = self.network.embed_dim
        self.shapes = [(width, self.side // VIT_TOKEN_PX)] * len(VIT_BLOCKS)
        pixel_mean, pixel_std = _pixel_statistics(self.network)
        self.register_buffer("pixel_mean", pixel_mean)
        self.register_buffer("pixel_std", pixel_std)
        self.register_buffer("means", torch.zeros(len(VIT_BLOCKS), width, 1, 1))
        self.register_buffer("stds", torch.ones(len(VIT_BLOCKS), width, 1, 1))

    @torch.no_grad()
    def standardise(self, real: Tensor) -> None:
        """Take each channel's mean and std from these images."""
        maps = torch.cat([torch.stack(self._tokens(batch)) for batch in real.split(32)], 1)
        stds, means = torch.std_mean(maps, (1, 3, 4))
        self.means.copy_(means[..., None, None])
        self.stds.copy_((stds + STD_FLOOR * stds.mean(1, keepdim=True))[..., None, None])

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = zip(self._tokens(images), self.means, self.stds, strict=True)
        return [to_channels_last((x - mean) / std) for x, mean, std in maps]

    def _tokens(self, images: Tensor) -> list[Tensor]:
        images = functional.interpolate((images - self.pixel_mean) / self.pixel_std, self.side, mode="bilinear")
        return self.network.forward_intermediates(images, indices=VIT_BLOCKS, norm=True, intermediates_only=True)


class CnnFeatures(nn.Module):
    """EfficientNet's first five stages: from images in [-1, 1] to maps at 1/2, 1/4, 1/8 and 1/16 of `side`."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, side: int, weights: Path | None) -> None:
        super().__init__()
        network = _timm_network(CRITIC_CNN, weights)
        _streamline(network)
        self.side, self.stem = side, nn.Sequential(network.conv_stem, network.bn1)
        self.stages = network.blocks[: max(CNN_STAGE_WIDTHS) + 1]
        mean, std = _pixel_statistics(network)
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", std)

    def forward(self, images: Tensor) -> list[Tensor]:
        images = ((images - self.mean) / self.deviation).contiguous()
        if images.shape[-1] != self.side:
            images = functional.interpolate(images, self.side, mode="bilinear")
        x, maps = self.stem(to_channels_last(images.to(self.mean.dtype))), []
        for number, stage in enumerate(self.stages):
            x = stage(x)
            if number in CNN_STAGE_WIDTHS:
                maps.append(x)
        return maps


class StridedDepthwiseConv(nn.Module):
    """On a CPU in bfloat16, torch's own slope of a strided depthwise convolution takes half the critic's time."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return _ZeroInsertionBackward.apply(x, self.conv) if x.is_cpu else self.conv(x)


class _ZeroInsertionBackward(torch.autograd.Function):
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
                setattr(parent, conv_name, StridedDepthwiseConv(folded) if halving else folded)
                setattr(parent, norm_name, norm.act)
        if isinstance(parent, nn.SiLU):
            parent.inplace = False  # in place, it has to copy its input for the slope


class RandomProjection(nn.Module):
    """Mixes the maps at random across channels and from coarse to fine, so that the critic cannot favour a few."""

    def __init__(self) -> None:
        super().__init__()
        widths = zip(CNN_STAGE_WIDTHS.values(), MIXED_WIDTHS, strict=True)
        self.channels = nn.ModuleList(nn.Conv2d(given, mixed, 1) for given, mixed in widths)
        self.scales = nn.ModuleList(nn.Conv2d(coarse, fine, 1, bias=False) for fine, coarse in pairwise(MIXED_WIDTHS))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")

    @torch.no_grad()
    def standardise(self, means: Tensor, deviations: Tensor) -> None:
        """Make the first layers take these out of each channel. Call it once."""
        layers: list[Any] = list(self.channels)
        widths = list(CNN_STAGE_WIDTHS.values())
        for layer, mean, deviation in zip(layers, means.split(widths), deviations.split(widths), strict=True):
            layer.weight /= deviation.view(-1, 1, 1)
            layer.bias.copy_(-layer.weight.flatten(1) @ mean)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        mixed = [layer(x) for layer, x in zip(self.channels, maps, strict=True)]
        for level in reversed(range(len(self.scales))):
            mixed[level] = (mixed[level] + upsample_2x(self.scales[level](mixed[level + 1]))) * 0.5**0.5
        return mixed


class CriticHead(nn.Module):
    """Scores each place of a map: a part for any patch, one for its class, and one for how it fits its code."""

    def __init__(self, inputs: int, side: int, widest: int, conditions: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        width = widest * 3 // 8
        while side > SCORED_SIDE:
            overlap = (
                1 if side <= 4 * SCORED_SIDE or layers else 0
            )  # on a large first map it would cost most of the head
            layers += [nn.Conv2d(inputs, width, 2 + 2 * overlap, 2, overlap), leaky_relu()]
            inputs, width, side = width, min(widest, width * 3 // 2), side // 2
        self.layers = nn.Sequential(
            *layers, nn.Conv2d(inputs, widest, 3, padding=1), leaky_relu(), nn.Conv2d(widest, conditions, 1)
        )

    def forward(self, x: Tensor, conditions: Tensor) -> Tensor:
        return (self.layers(x).float() * conditions[..., None, None]).sum(1)


class ProjectedCritic(nn.Module):
    def __init__(self, settings: ProjectedSettings, classes: int, setup: TrainerSetup) -> None:
        super().__init__()
        self.classes = classes
        self.features = CnnFeatures(settings.critic_px, setup.weights).requires_grad_(False)
        self.projection = RandomProjection().requires_grad_(False)
        maps = [(width, settings.critic_px >> level) for level, width in enumerate(MIXED_WIDTHS, 1)]
        maps.append((3, COLOUR_SIDE))
        self.vit: VitFeatures | None = None
        if settings.vit:
            self.vit = VitFeatures(settings.critic_px, setup.second_weights).requires_grad_(False)
            maps += self.vit.shapes
        self.heads = nn.ModuleList(
            CriticHead(width, side, settings.critic_channels, 1 + classes + settings.code_length)
            for width, side in maps
        )
        self.to(memory_format=torch.channels_last)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """The frozen half. ImageNet networks care little for tint, so one map is the image itself, reduced."""
        colours = functional.avg_pool2d(images, images.shape[-1] // COLOUR_SIDE)
        maps = [*self.projection(self.features(images)), to_channels_last(colours)]
        return maps + self.vit(images) if self.vit else maps

    def forward(self, maps: list[Tensor], classes: Tensor, codes: Tensor) -> list[Tensor]:
        of_class = classes[:, None] == torch.arange(self.classes, device=classes.device)
        conditions = torch.cat([torch.ones_like(codes[:, :1]), of_class, codes / codes.shape[1] ** 0.5], 1)
        return [head(x, conditions) for head, x in zip(self.heads, maps, strict=True)]
