"""Keller Jordan's Muon optimiser, for convolution kernels. torch's own takes only matrices."""

from typing import cast

import torch
from torch import Tensor, nn

MOMENTUM = 0.3  # low, as the other network keeps moving the target
WEIGHT_DECAY = 0.3  # steps of a fixed size would otherwise grow the weights without end
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 4


class Muon(torch.optim.Optimizer):
    """An optimiser that orthogonalises each kernel's momentum, so that rare features learn as fast as common ones.

    Weights move by about `lr` a step, as under Adam. `lr` is a tensor that starts at zero, for the caller to fill.

    Args:
        kernels: The weights of convolutions, all on one device.
        precision: The dtype of the Newton-Schulz iteration.
    """

    _step_supports_amp_scaling = True  # so a GradScaler sets `grad_scale` and `found_inf`, and does not wait for them

    def __init__(self, kernels: list[nn.Parameter], precision: torch.dtype) -> None:
        super().__init__(kernels, {"lr": torch.zeros((), device=kernels[0].device)})
        self.precision = precision
        self.kernels_by_shape: dict[torch.Size, list[Tensor]] = {}  # those of one shape are updated as a batch
        for kernel in kernels:
            self.kernels_by_shape.setdefault(kernel.shape, []).append(kernel)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every kernel, unless a GradScaler has found an overflow."""
        learning_rate = self.param_groups[0]["lr"]
        if hasattr(self, "found_inf"):
            overflowed = vars(self)["found_inf"] > 0
            grad_scale = vars(self)["grad_scale"]
            learning_rate = learning_rate * ~overflowed
            for kernel in self.param_groups[0]["params"]:
                kernel.grad.div_(grad_scale).masked_fill_(overflowed, 0)
        for kernels in self.kernels_by_shape.values():
            self._update(kernels, learning_rate)

    def _update(self, kernels: list[Tensor], learning_rate: Tensor) -> None:
        """Update kernels that all have one shape."""
        for kernel in kernels:
            if not self.state[kernel]:
                self.state[kernel]["momentum"] = torch.zeros_like(kernel)
        momenta = [self.state[kernel]["momentum"] for kernel in kernels]
        gradients = [cast(Tensor, kernel.grad) for kernel in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        # In this order, a channels-last kernel is a matrix without being copied.
        stacked = torch.stack([momentum.permute(0, 2, 3, 1) for momentum in momenta])
        updates = orthogonalise(stacked.flatten(2), self.precision)
        updates = updates.float() * (learning_rate * max(updates.shape[1:]) ** 0.5)
        updates = updates.view(stacked.shape).permute(0, 1, 4, 2, 3)
        torch._foreach_mul_(kernels, 1 - learning_rate * WEIGHT_DECAY)
        torch._foreach_sub_(kernels, list(updates))


def is_hidden_kernel(parameter: Tensor) -> bool:
    """Return whether a parameter is the kernel, larger than 1 x 1, of a convolution between hidden layers."""
    return parameter.ndim == 4 and parameter.shape[2] > 1 and min(parameter.shape[:2]) > 3


def orthogonalise(matrices: Tensor, precision: torch.dtype) -> Tensor:
    """Move the singular values of a batch of matrices to about 1, by Newton-Schulz iteration."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    x = (matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)).to(precision)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x
