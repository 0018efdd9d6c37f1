"""Keller Jordan's Muon, for convolutions. torch's own takes only matrices."""

from typing import cast

import torch
from torch import Tensor, nn

MOMENTUM = 0.3  # low, as the other network keeps moving the target
WEIGHT_DECAY = 0.3  # steps of a fixed size would otherwise grow the weights without end
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.775, 2.0315), 4


def is_hidden_kernel(parameter: Tensor) -> bool:
    """Of a convolution between hidden layers."""
    return parameter.ndim == 4 and parameter.shape[2] > 1 and min(parameter.shape[:2]) > 3


def orthogonalise(matrices: Tensor, precision: torch.dtype) -> Tensor:
    """Each of N matrices with its singular values moved to about 1."""
    linear, cubic, quintic = NEWTON_SCHULZ
    x = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)).to(precision)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """Moves a kernel equally far in each direction of its slope, so that rare features learn as fast as common ones.

    Its weights move by about `lr` a step, as under Adam.
    """

    _step_supports_amp_scaling = True  # so a GradScaler sets `grad_scale` and `found_inf`, and does not wait for them

    def __init__(self, kernels: list[nn.Parameter], precision: torch.dtype) -> None:
        super().__init__(kernels, {"lr": torch.zeros((), device=kernels[0].device)})
        self.precision = precision
        self.alike: dict[torch.Size, list[Tensor]] = {}  # kernels of one shape are worked on together
        for kernel in kernels:
            self.alike.setdefault(kernel.shape, []).append(kernel)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        rate = self.param_groups[0]["lr"]
        if hasattr(self, "found_inf"):
            overflowed, scale = vars(self)["found_inf"] > 0, vars(self)["grad_scale"]
            rate = rate * ~overflowed
            for kernel in self.param_groups[0]["params"]:
                kernel.grad.div_(scale).masked_fill_(overflowed, 0)
        for kernels in self.alike.values():
            for kernel in kernels:
                if not self.state[kernel]:
                    self.state[kernel]["momentum"] = torch.zeros_like(kernel)
            momenta = [self.state[kernel]["momentum"] for kernel in kernels]
            torch._foreach_lerp_(momenta, [cast(Tensor, kernel.grad) for kernel in kernels], 1 - MOMENTUM)
            # In this order, a channels-last kernel is a matrix without being copied.
            slopes = torch.stack([momentum.permute(0, 2, 3, 1) for momentum in momenta])
            updates = orthogonalise(slopes.flatten(2), self.precision)
            updates = updates.float() * (rate * max(updates.shape[1:]) ** 0.5)
            torch._foreach_mul_(kernels, 1 - rate * WEIGHT_DECAY)
            torch._foreach_sub_(kernels, list(updates.view(slopes.shape).permute(0, 1, 4, 2, 3)))
