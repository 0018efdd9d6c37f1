"""Layers from Karras et al. (2018), "Progressive Growing of GANs"."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

LEAKY_GAIN = math.sqrt(2)


class EqualisedConv(nn.Module):
    """Scales its weights when used instead of when made, so that Adam moves all layers at one pace."""

    def __init__(self, inputs: int, outputs: int, kernel: int, gain: float = LEAKY_GAIN) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.scale = gain / math.sqrt(inputs * kernel * kernel)
        self.padding = kernel // 2

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.weight * self.scale, self.bias, padding=self.padding)


class EqualisedLinear(nn.Module):
    def __init__(self, inputs: int, outputs: int, gain: float = LEAKY_GAIN) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.scale = gain / math.sqrt(inputs)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight * self.scale, self.bias)


class PixelNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-8).to(x.dtype)


class MinibatchDeviation(nn.Module):
    """Adds the batch's variety as a channel, so that the critic notices a generator that repeats itself."""

    def forward(self, x: Tensor) -> Tensor:
        deviation = (x.float().var(0, correction=0) + 1e-8).sqrt().mean().to(x.dtype)
        return torch.cat([x, deviation.expand(len(x), 1, *x.shape[2:])], 1)


def leaky() -> nn.Module:
    return nn.LeakyReLU(0.2)


def double(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0, mode="nearest")


def halve(x: Tensor) -> Tensor:
    return functional.avg_pool2d(x, 2)
