"""Convolutions with fused resampling, and the layers of Karras et al. (2018), "Progressive Growing of GANs"."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Resample = Literal["up", "down"] | None

LEAKY_GAIN = math.sqrt(2)


def to_fastest_layout(x: Tensor) -> Tensor:
    """Channels last, as tensor cores and the CPU want them. cuDNN's float32 kernels want them first."""
    float32_on_gpu = x.is_cuda and x.dtype is torch.float32 and not torch.is_autocast_enabled("cuda")
    return x.contiguous(memory_format=torch.contiguous_format if float32_on_gpu else torch.channels_last)


def circular_pad(x: Tensor) -> Tensor:
    """Add one pixel from the opposite edge on each side. Unlike `functional.pad`, this keeps channels last."""
    x = torch.cat([x[..., -1:], x, x[..., :1]], 3)
    return torch.cat([x[:, :, -1:], x, x[:, :, :1]], 2)


def conv2d_resample(
    x: Tensor, weight: Tensor, bias: Tensor | None, resample: Resample = None, padding: int | None = None
) -> Tensor:
    """A same-size convolution: after nearest-neighbour doubling if "up", before 2 x 2 averaging if "down".

    Either pair equals one strided convolution whose kernel is a pixel wider, at 4/9 of the work for 3 x 3.
    `padding` is that of the strided convolution, and by default keeps the size.
    """
    if padding is None:
        padding = weight.shape[-1] // 2
    if resample:
        weight = functional.pad(weight, (1, 1, 1, 1))
        weight = weight[:, :, 1:] + weight[:, :, :-1]
        weight = weight[..., 1:] + weight[..., :-1]
    if resample == "up":
        return functional.conv_transpose2d(x, weight.transpose(0, 1).flip(2, 3), bias, 2, padding)
    if resample == "down":
        weight = weight / 4
    if torch.is_autocast_enabled(x.device.type):
        precision = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = x.to(precision), weight.to(precision), None if bias is None else bias.to(precision)
    return _Convolution.apply(x, weight, bias, 2 if resample else 1, padding)


class _Convolution(torch.autograd.Function):
    """For critics, whose penalties differentiate the slope with respect to the image.

    torch's own second derivative convolves with kernels as large as the image. Here the slope is an ordinary
    transposed convolution. With `create_graph`, only that slope is returned, and none for the weights.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding
        return functional.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (stride, padding) = ctx.saved_tensors, ctx.geometry
        slope = to_fastest_layout(slope)
        if torch.is_grad_enabled():
            return functional.conv_transpose2d(slope, weight, None, stride, padding), None, None, None, None
        geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
        slopes = torch.ops.aten.convolution_backward(
            slope, x, weight, [len(weight)], *geometry, ctx.needs_input_grad[:3]
        )
        return *slopes, None, None


class EqualisedConv(nn.Module):
    """Scales its weights when used instead of when made, so that Adam moves all layers at one pace."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, gain: float = LEAKY_GAIN, resample: Resample = None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.scale, self.resample = gain / math.sqrt(inputs * kernel * kernel), resample

    def forward(self, x: Tensor) -> Tensor:
        return conv2d_resample(x, self.weight * self.scale, self.bias, self.resample)


class EqualisedLinear(nn.Module):
    """`pace` slows the layer's learning without changing its start."""

    def __init__(self, inputs: int, outputs: int, gain: float = LEAKY_GAIN, pace: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / pace)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.scale, self.pace = pace * gain / math.sqrt(inputs), pace

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight * self.scale, self.bias * self.pace)


class PixelNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-8).to(x.dtype)


class CriticOutputBlock(nn.Module):
    """A critic's last layers, from 4 x 4 features to scores.

    The batch's variety is added as a channel, so that the critic notices a generator that repeats itself.
    A batch can be several `groups` laid end to end, real and generated say, each with a variety of its own.
    """

    def __init__(self, width: int, scores: int = 1) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            EqualisedConv(width + 1, width, 3),
            leaky_relu(),
            nn.Flatten(),
            EqualisedLinear(width * 16, width),
            leaky_relu(),
        )
        self.score = EqualisedLinear(width, scores, gain=1.0)

    def forward(self, x: Tensor, groups: int) -> Tensor:
        grouped = x.float().unflatten(0, (groups, -1))
        deviation = (grouped.var(1, correction=0) + 1e-8).sqrt().mean((1, 2, 3)).to(x.dtype)
        variety = deviation.view(groups, 1, 1, 1, 1).expand(-1, len(x) // groups, 1, 4, 4).flatten(0, 1)
        features = self.layers(to_fastest_layout(torch.cat([x, variety], 1)))
        # The loss is a small difference of large scores, which 16 bits would round away.
        with torch.autocast(x.device.type, enabled=False):
            return self.score(features.float())


def leaky_relu() -> nn.Module:
    return nn.LeakyReLU(0.2, inplace=True)


def to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def upsample_2x(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0, mode="nearest")


def downsample_2x(x: Tensor) -> Tensor:
    return functional.avg_pool2d(x, 2)


def adam_parameter_groups(network: nn.Module, rate: float, equalised: bool) -> list[dict[str, Any]]:
    """Adam's groups. It ignores a gradient's scale, so dividing a weight's rate by its layer's undoes equalisation."""
    if equalised:
        return [{"params": list(network.parameters()), "lr": rate}]
    return [
        {"params": [parameter], "lr": rate / (getattr(layer, "scale", 1) if name == "weight" else 1)}
        for layer in network.modules()
        for name, parameter in layer.named_parameters(recurse=False)
    ]
