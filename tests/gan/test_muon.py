"""Muon."""

import pytest
import torch
from torch import nn

from gan.muon import Muon, orthogonalise
from gan.training import optimiser_step


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_a_slope_keeps_its_directions_and_loses_their_sizes(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    sizes = left.T @ orthogonalise((left * torch.logspace(3, 1.5, 8) @ right)[None], torch.float32)[0] @ right.T
    torch.testing.assert_close(sizes, torch.eye(8), rtol=0.35, atol=1e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_weights_move_downhill_by_about_the_rate(layout):
    torch.manual_seed(0)
    kernel = nn.Parameter(torch.zeros(8, 6, 3, 3).contiguous(memory_format=layout))
    kernel.grad, optimiser = 1e4 * torch.randn_like(kernel), Muon([kernel], torch.float32)
    optimiser.param_groups[0]["lr"].fill_(0.01)
    optimiser.step()
    assert kernel.square().mean().sqrt().item() == pytest.approx(0.01, rel=0.3)
    assert torch.cosine_similarity(kernel.flatten(), kernel.grad.flatten(), 0) < -0.9


def test_a_scaled_loss_moves_the_weights_alike_and_an_overflow_not_at_all():
    torch.manual_seed(0)
    start, slope, moved = torch.randn(8, 6, 3, 3), torch.randn(8, 6, 3, 3), []
    for scale, size in ((1.0, 1.0), (1024.0, 1.0), (1024.0, torch.inf)):
        kernel, scaler = nn.Parameter(start.clone()), torch.amp.GradScaler("cpu", scale)
        optimiser = Muon([kernel], torch.float32)
        optimiser.param_groups[0]["lr"].fill_(0.01)
        optimiser_step((kernel * slope * size).sum(), optimiser, scaler=scaler)
        moved.append((kernel.detach(), optimiser.state[kernel]["momentum"]))
    torch.testing.assert_close(moved[0], moved[1])
    assert not torch.equal(moved[0][0], start)
    torch.testing.assert_close(moved[2], (start, torch.zeros_like(start)))
