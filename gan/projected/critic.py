"""The critic of Projected GAN (Sauer et al. 2021): frozen feature networks, a random projection and trained heads.

The feature networks are an ImageNet EfficientNet-B0 and, optionally, DINO's ViT-S/16. Each of their feature maps has a
small head, and one more head sees the colours.
"""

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

# The channels of the stages whose feature maps are used, by index. Each map is half the size of the last.
CNN_STAGE_WIDTHS = {0: 16, 1: 24, 2: 40, 4: 112}
PROJECTED_WIDTHS = (32, 48, 64, 128)
VIT_BLOCKS = [3, 7, 11]
VIT_MAX_PX = 224
VIT_TOKEN_PX = 16
STD_FLOOR = 0.1  # of the mean std; keeps a channel that hardly responds to tissue from being amplified into noise

MAX_LOGIT_SIDE = 6  # a head halves its feature map until it is no larger than this
COLOUR_SIDE = 16


class ProjectedCritic(nn.Module):
    """The whole critic: `extract_features` is its frozen half, and `forward` its trained half."""

    def __init__(self, settings: ProjectedSettings, classes: int, setup: TrainerSetup) -> None:
        super().__init__()
        self.classes = classes
        self.features = CnnFeatures(settings.critic_px, setup.weights).requires_grad_(False)
        self.projection = RandomProjection().requires_grad_(False)
        shapes = [(width, settings.critic_px >> level) for level, width in enumerate(PROJECTED_WIDTHS, 1)]
        shapes.append((3, COLOUR_SIDE))
        self.vit: VitFeatures | None = None
        if settings.vit:
            self.vit = VitFeatures(settings.critic_px, setup.second_weights).requires_grad_(False)
            shapes += self.vit.shapes
        condition_dim = 1 + classes + settings.code_length
        self.heads = nn.ModuleList(
            CriticHead(width, side, settings.critic_channels, condition_dim) for width, side in shapes
        )
        self.to(memory_format=torch.channels_last)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return a feature map for each head, from images in [-1, 1].

        ImageNet networks care little for tint, so one map is the image itself, downsampled.
        """
        colours = functional.avg_pool2d(images, images.shape[-1] // COLOUR_SIDE)
        maps = [*self.projection(self.features(images)), to_channels_last(colours)]
        if self.vit:
            maps += self.vit(images)
        return maps

    def forward(self, maps: list[Tensor], classes: Tensor, codes: Tensor) -> list[Tensor]:
        """Return each head's logits, N x H x W, for images of these classes and codes."""
        one_hot = classes[:, None] == torch.arange(self.classes, device=classes.device)
        conditions = torch.cat([torch.ones_like(codes[:, :1]), one_hot, codes / codes.shape[1] ** 0.5], 1)
        return [head(x, conditions) for head, x in zip(self.heads, maps, strict=True)]


class CriticHead(nn.Module):
    """A projection discriminator of one feature map, `side` pixels across.

    Each position's logit has a term for any patch, one for its class, and one for how well it fits its code.
    """

    def __init__(self, in_channels: int, side: int, max_channels: int, condition_dim: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        out_channels = max_channels * 3 // 8
        while side > MAX_LOGIT_SIDE:
            # On a large first map, overlapping windows would cost most of the head's time.
            is_large_first_map = not layers and side > 4 * MAX_LOGIT_SIDE
            overlap = 0 if is_large_first_map else 1
            layers += [nn.Conv2d(in_channels, out_channels, 2 + 2 * overlap, stride=2, padding=overlap), leaky_relu()]
            in_channels = out_channels
            out_channels = min(max_channels, out_channels * 3 // 2)
            side //= 2
        self.layers = nn.Sequential(
            *layers,
            nn.Conv2d(in_channels, max_channels, 3, padding=1),
            leaky_relu(),
            nn.Conv2d(max_channels, condition_dim, 1),
        )

    def forward(self, x: Tensor, conditions: Tensor) -> Tensor:
        """Return N x H x W logits: the inner product of each position's output with its image's conditions."""
        return (self.layers(x).float() * conditions[..., None, None]).sum(1)


class RandomProjection(nn.Module):
    """Random cross-channel and cross-scale mixing (CCM and CSM), so that the critic cannot favour a few features."""

    def __init__(self) -> None:
        super().__init__()
        widths = zip(CNN_STAGE_WIDTHS.values(), PROJECTED_WIDTHS, strict=True)
        self.channels = nn.ModuleList(nn.Conv2d(in_channels, out_channels, 1) for in_channels, out_channels in widths)
        self.scales = nn.ModuleList(
            nn.Conv2d(coarse, fine, 1, bias=False) for fine, coarse in pairwise(PROJECTED_WIDTHS)
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")

    @torch.no_grad()
    def standardise(self, means: Tensor, stds: Tensor) -> None:
        """Fold each input channel's mean and std, given for all maps end to end, into the first layers. Call once."""
        layers: list[Any] = list(self.channels)
        widths = list(CNN_STAGE_WIDTHS.values())
        for layer, mean, std in zip(layers, means.split(widths), stds.split(widths), strict=True):
            layer.weight /= std.view(-1, 1, 1)
            layer.bias.copy_(-layer.weight.flatten(1) @ mean)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Mix each map's channels, and then add each coarser map to the next finer one."""
        mixed = [layer(x) for layer, x in zip(self.channels, maps, strict=True)]
        for level in reversed(range(len(self.scales))):
            from_coarser = upsample_2x(self.scales[level](mixed[level + 1]))
            mixed[level] = (mixed[level] + from_coarser) * 0.5**0.5
        return mixed


class CnnFeatures(nn.Module):
    """EfficientNet's first five stages, which see images at `side` pixels. Without `weights` they are random."""

    mean: Tensor
    deviation: Tensor  # the pixels' std; checkpoints hold it under this name

    def __init__(self, side: int, weights: Path | None) -> None:
        super().__init__()
        network = _create_timm_network(CRITIC_CNN, weights)
        _streamline(network)
        self.side = side
        self.stem = nn.Sequential(network.conv_stem, network.bn1)
        self.stages = network.blocks[: max(CNN_STAGE_WIDTHS) + 1]
        mean, std = _pixel_statistics(network)
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", std)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps at 1/2, 1/4, 1/8 and 1/16 of `side`, from images in [-1, 1]."""
        images = ((images - self.mean) / self.deviation).contiguous()
        if images.shape[-1] != self.side:
            images = functional.interpolate(images, self.side, mode="bilinear")
        x = self.stem(to_channels_last(images.to(self.mean.dtype)))
        maps = []
        for index, stage in enumerate(self.stages):
            x = stage(x)
            if index in CNN_STAGE_WIDTHS:
                maps.append(x)
        return maps


class VitFeatures(nn.Module):
    """DINO's ViT, which sees images at `side` pixels or VIT_MAX_PX if that is less. Without `weights` it is random."""

    pixel_mean: Tensor
    pixel_std: Tensor
    means: Tensor  # blocks x channels x 1 x 1
    stds: Tensor

    def __init__(self, side: int, weights: Path | None) -> None:
        super().__init__()
        self.side = min(side, VIT_MAX_PX)
        self.network = _create_timm_network(CRITIC_VIT, weights, img_size=self.side)
        width = self.network.embed_dim
        self.shapes = [(width, self.side // VIT_TOKEN_PX)] * len(VIT_BLOCKS)  # each map's channels and side
        pixel_mean, pixel_std = _pixel_statistics(self.network)
        self.register_buffer("pixel_mean", pixel_mean)
        self.register_buffer("pixel_std", pixel_std)
        self.register_buffer("means", torch.zeros(len(VIT_BLOCKS), width, 1, 1))
        self.register_buffer("stds", torch.ones(len(VIT_BLOCKS), width, 1, 1))

    @torch.no_grad()
    def standardise(self, real: Tensor) -> None:
        """Take each channel's mean and std from these images."""
        maps = torch.cat([torch.stack(self._token_maps(batch)) for batch in real.split(32)], 1)
        stds, means = torch.std_mean(maps, (1, 3, 4))
        stds = stds + STD_FLOOR * stds.mean(1, keepdim=True)
        self.means.copy_(means[..., None, None])
        self.stds.copy_(stds[..., None, None])

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the patch tokens of three blocks as standardised feature maps, from images in [-1, 1]."""
        maps = zip(self._token_maps(images), self.means, self.stds, strict=True)
        return [to_channels_last((x - mean) / std) for x, mean, std in maps]

    def _token_maps(self, images: Tensor) -> list[Tensor]:
        images = functional.interpolate((images - self.pixel_mean) / self.pixel_std, self.side, mode="bilinear")
        return self.network.forward_intermediates(images, indices=VIT_BLOCKS, norm=True, intermediates_only=True)


class StridedDepthwiseConv(nn.Module):
    """A frozen depthwise convolution of stride 2, with a faster backward pass on the CPU.

    In bfloat16 there, torch's own backward pass takes half the critic's time.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        """Apply the wrapped convolution."""
        return _ZeroInsertionBackward.apply(x, self.conv) if x.is_cpu else self.conv(x)


class _ZeroInsertionBackward(torch.autograd.Function):
    """A convolution whose backward pass spreads the gradient over zeros, and convolves that with the flipped kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: nn.Conv2d) -> Tensor:
        ctx.conv = conv
        ctx.shape = x.shape
        return conv(x)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        dilated = torch.empty(ctx.shape, dtype=grad_output.dtype, memory_format=torch.channels_last).zero_()
        dilated[:, :, ::2, ::2] = grad_output
        kernel = ctx.conv.weight.flip(2, 3).to(grad_output.dtype)
        return functional.conv2d(dilated, kernel, padding=ctx.conv.padding, groups=ctx.conv.groups), None


def _create_timm_network(name: str, weights: Path | None, **arguments: Any) -> Any:
    """Return a timm network in evaluation mode, with the weights in a local file or else random ones."""
    overlay = {"file": str(weights)} if weights else None
    return timm.create_model(name, pretrained=weights is not None, pretrained_cfg_overlay=overlay, **arguments).eval()


def _pixel_statistics(network: Any) -> tuple[Tensor, Tensor]:
    """Return the mean and std by which a timm network wants images in [-1, 1] normalised."""
    mean = torch.tensor(network.pretrained_cfg["mean"]).view(3, 1, 1)
    std = torch.tensor(network.pretrained_cfg["std"]).view(3, 1, 1)
    return 2 * mean - 1, 2 * std


def _streamline(network: nn.Module) -> None:
    """Speed up a frozen network without changing its function, chiefly by folding each batch norm into its conv."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                fused = fuse_conv_bn_eval(conv, norm)
                is_strided_depthwise = fused.groups > 1 and fused.stride == (2, 2)
                setattr(parent, conv_name, StridedDepthwiseConv(fused) if is_strided_depthwise else fused)
                setattr(parent, norm_name, norm.act)  # timm's batch norms include the activation
        if isinstance(parent, nn.SiLU):
            parent.inplace = False  # in place, it has to copy its input for the backward pass
