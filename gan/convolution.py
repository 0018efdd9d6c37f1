"""Convolutions with the resampling folded in, and a second derivative as cheap as the first."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

Resample = Literal["up", "down"] | None


def laid_out(x: Tensor) -> Tensor:
    """Channels last, as tensor cores and the CPU want them. cuDNN's float32 kernels want them first."""
    float32_on_gpu = x.is_cuda and x.dtype is torch.float32 and not torch.is_autocast_enabled("cuda")
    return x.contiguous(memory_format=torch.contiguous_format if float32_on_gpu else torch.channels_last)


def circular_pad(x: Tensor) -> Tensor:
    """Add one pixel from the opposite edge on each side. Unlike `functional.pad`, this keeps channels last."""
    x = torch.cat([x[..., -1:], x, x[..., :1]], 3)
    return torch.cat([x[:, :, -1:], x, x[:, :, :1]], 2)


def convolve(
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
        slope = laid_out(slope)
        if torch.is_grad_enabled():
            return functional.conv_transpose2d(slope, weight, None, stride, padding), None, None, None, None
        geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
        slopes = torch.ops.aten.convolution_backward(
            slope, x, weight, [len(weight)], *geometry, ctx.needs_input_grad[:3]
        )
        return *slopes, None, None
