"""Keller Jordan's Muon, for convolutions. torch's own takes only matrices."""

import torch
from torch import Tensor, nn

MOMENTUM = 0.3  # low, as the other network keeps moving the target
WEIGHT_DECAY = 0.3  # steps of a fixed size would otherwise grow the weights without end
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.775, 2.0315), 4


def is_kernel(parameter: Tensor) -> bool:
    """Of a convolution between hidden layers."""
    return parameter.ndim == 4 and parameter.shape[2] > 1 and min(parameter.shape[:2]) > 3


def orthogonalised(matrix: Tensor, precision: torch.dtype) -> Tensor:
    """The matrix with its singular values moved to about 1."""
    linear, cubic, quintic = NEWTON_SCHULZ
    x = (matrix / (matrix.norm() + 1e-12)).to(precision)
    for _ in range(ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """Moves a kernel equally far in each direction of its slope, so that rare features learn as fast as common ones.

    Its weights move by about `lr` a step, as under Adam.
    """

    def __init__(self, kernels: list[nn.Parameter], precision: torch.dtype) -> None:
        super().__init__(kernels, {"lr": 0.0})
        self.precision = precision

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for kernel in group["params"]:
            state = self.state[kernel]
            if not state:
                state["momentum"] = torch.zeros_like(kernel)
            # In this order, a channels-last kernel is a matrix without being copied.
            slope = state["momentum"].lerp_(kernel.grad, 1 - MOMENTUM).permute(0, 2, 3, 1)
            update = orthogonalised(slope.flatten(1), self.precision)
            kernel.mul_(1 - group["lr"] * WEIGHT_DECAY)
            kernel.permute(0, 2, 3, 1).add_(update.view(slope.shape), alpha=-group["lr"] * max(update.shape) ** 0.5)
