"""The layers of Karras et al. (2018), "Progressive Growing of GANs", and the operations that all families share.

The convolutions have their resampling fused in, and a second derivative that is as cheap as the first.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Resample = Literal["up", "down"] | None

LEAKY_GAIN = math.sqrt(2)  # He's gain, for a layer that a leaky ReLU follows


class EqualisedConv(nn.Module):
    """A convolution with an equalised learning rate.

    Its weights are scaled at run time instead of at initialisation, so that Adam moves all layers equally fast.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, gain: float = LEAKY_GAIN, resample: Resample = None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, kernel_size, kernel_size))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.scale = gain / math.sqrt(in_channels * kernel_size * kernel_size)
        self.resample = resample

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `x`, keeping its size unless the layer resamples."""
        return conv2d_resample(x, self.weight * self.scale, self.bias, self.resample)


class EqualisedLinear(nn.Module):
    """A dense layer with an equalised learning rate.

    `lr_multiplier` scales the layer's learning rate without changing its initial output.
    """

    def __init__(
        self, in_features: int, out_features: int, gain: float = LEAKY_GAIN, lr_multiplier: float = 1.0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_features, in_features) / lr_multiplier)
        self.bias = nn.Parameter(torch.zeros(out_features))
        self.scale = lr_multiplier * gain / math.sqrt(in_features)
        self.lr_multiplier = lr_multiplier

    def forward(self, x: Tensor) -> Tensor:
        """Apply the scaled weights and bias."""
        return functional.linear(x, self.weight * self.scale, self.bias * self.lr_multiplier)


class PixelNorm(nn.Module):
    """Pixelwise feature vector normalisation."""

    def forward(self, x: Tensor) -> Tensor:
        """Scale each pixel's channels to a mean square of 1."""
        return x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-8).to(x.dtype)


class CriticOutputBlock(nn.Module):
    """A critic's last layers, from 4 x 4 features to scores.

    The minibatch standard deviation is added as a channel, so that the critic notices mode collapse.
    """

    def __init__(self, channels: int, scores: int = 1) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            EqualisedConv(channels + 1, channels, 3),
            leaky_relu(),
            nn.Flatten(),
            EqualisedLinear(channels * 16, channels),
            leaky_relu(),
        )
        self.score = EqualisedLinear(channels, scores, gain=1.0)

    def forward(self, x: Tensor, groups: int) -> Tensor:
        """Return N x `scores` in float32.

        The batch is `groups` equal minibatches end to end, such as real and generated, each with a std of its own.
        """
        grouped = x.float().unflatten(0, (groups, -1))
        std = (grouped.var(1, correction=0) + 1e-8).sqrt().mean((1, 2, 3)).to(x.dtype)
        std_channel = std.view(groups, 1, 1, 1, 1).expand(-1, len(x) // groups, 1, 4, 4).flatten(0, 1)
        x = torch.cat([x, std_channel], 1)
        features = self.layers(to_fastest_layout(x))
        # The loss is a small difference of large scores, which 16 bits would round away.
        with torch.autocast(x.device.type, enabled=False):
            return self.score(features.float())


def conv2d_resample(
    x: Tensor, weight: Tensor, bias: Tensor | None, resample: Resample = None, padding: int | None = None
) -> Tensor:
    """Apply a same-size convolution, fused with resampling by 2.

    Either pair of operations equals one strided convolution whose kernel is a pixel wider, at 4/9 of the work for
    3 x 3.

    Args:
        x: The input, N x C x H x W.
        weight: A square kernel of odd side, as for `functional.conv2d`.
        bias: One value for each output channel, or None.
        resample: "up" for nearest-neighbour upsampling before the convolution, "down" for 2 x 2 averaging after it.
        padding: The padding of the strided convolution. None is "same" padding.
    """
    if padding is None:
        padding = weight.shape[-1] // 2
    if resample:
        weight = functional.pad(weight, (1, 1, 1, 1))
        weight = weight[:, :, 1:] + weight[:, :, :-1]
        weight = weight[..., 1:] + weight[..., :-1]
    if resample == "up":
        return functional.conv_transpose2d(x, weight.transpose(0, 1).flip(2, 3), bias, stride=2, padding=padding)
    if resample == "down":
        weight = weight / 4
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x = x.to(dtype)
        weight = weight.to(dtype)
        if bias is not None:
            bias = bias.to(dtype)
    stride = 2 if resample else 1
    return _DoubleBackwardConv.apply(x, weight, bias, stride, padding)


class _DoubleBackwardConv(torch.autograd.Function):
    """A convolution with a cheap second derivative, for critics with a gradient penalty.

    torch's own second derivative convolves with kernels as large as the image. Here the input's gradient is an ordinary
    transposed convolution. With `create_graph`, only that gradient is returned, and none for the weights.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        ctx.padding = padding
        return functional.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_output = to_fastest_layout(grad_output)
        if torch.is_grad_enabled():
            grad_input = functional.conv_transpose2d(grad_output, weight, None, ctx.stride, ctx.padding)
            return grad_input, None, None, None, None
        gradients = torch.ops.aten.convolution_backward(
            grad_output,
            x,
            weight,
            bias_sizes=[len(weight)],
            stride=[ctx.stride] * 2,
            padding=[ctx.padding] * 2,
            dilation=[1, 1],
            transposed=False,
            output_padding=[0, 0],
            groups=1,
            output_mask=ctx.needs_input_grad[:3],
        )
        return *gradients, None, None


def leaky_relu() -> nn.Module:
    """Return the in-place leaky ReLU that all families use."""
    return nn.LeakyReLU(0.2, inplace=True)


def upsample_2x(x: Tensor) -> Tensor:
    """Double the height and width, by nearest neighbour."""
    return functional.interpolate(x, scale_factor=2.0, mode="nearest")


def downsample_2x(x: Tensor) -> Tensor:
    """Halve the height and width, by averaging."""
    return functional.avg_pool2d(x, 2)


def circular_pad(x: Tensor) -> Tensor:
    """Add one pixel from the opposite edge on each side. Unlike `functional.pad`, this keeps channels last."""
    x = torch.cat([x[..., -1:], x, x[..., :1]], 3)
    return torch.cat([x[:, :, -1:], x, x[:, :, :1]], 2)


def normalise_pixels(images: Tensor) -> Tensor:
    """Scale pixels from 0 to 255 to the generators' range, [-1, 1]."""
    return images / 127.5 - 1


def to_channels_last(x: Tensor) -> Tensor:
    """Return `x` in the channels-last memory format."""
    return x.contiguous(memory_format=torch.channels_last)


def to_fastest_layout(x: Tensor) -> Tensor:
    """Return `x` with channels last, as tensor cores and the CPU want, or first for cuDNN's float32 kernels."""
    float32_on_gpu = x.is_cuda and x.dtype is torch.float32 and not torch.is_autocast_enabled("cuda")
    return x.contiguous(memory_format=torch.contiguous_format if float32_on_gpu else torch.channels_last)
