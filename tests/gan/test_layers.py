"""The convolutions with fused resampling."""

import pytest
import torch
from torch.nn import functional

from gan.layers import conv2d_resample, downsample_2x, upsample_2x


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("resample", [None, "up", "down"])
def test_fused_convolutions_equal_the_textbook_ones_to_the_second_derivative(resample, kernel):
    def textbook(x, weight, bias, resample):
        y = functional.conv2d(upsample_2x(x) if resample == "up" else x, weight, bias, padding=kernel // 2)
        return downsample_2x(y) if resample == "down" else y

    torch.manual_seed(0)
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((2, 3, 8, 8), (5, 3, kernel, kernel), (5,))]
    results = []
    for function in (conv2d_resample, textbook):
        y = function(*inputs, resample).tanh()
        (gradient,) = torch.autograd.grad(y.sum(), inputs[0], create_graph=True)
        results.append([y, gradient, *torch.autograd.grad(gradient.square().sum() + y.square().sum(), inputs)])
    torch.testing.assert_close(*results)
