"""The Muon optimiser and its orthogonalisation."""

import pytest
import torch
from torch import nn

from gan.muon import Muon, orthogonalise
from gan.training import optimiser_step


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_singular_values(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    gradient = left * torch.logspace(3, 1.5, 8) @ right
    orthogonal = orthogonalise(gradient[None], torch.float32)[0]
    singular_values = left.T @ orthogonal @ right.T
    torch.testing.assert_close(singular_values, torch.eye(8), rtol=0.35, atol=1e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_weights_move_downhill_by_about_the_rate(layout):
    torch.manual_seed(0)
    kernel = nn.Parameter(torch.zeros(8, 6, 3, 3).contiguous(memory_format=layout))
    kernel.grad = 1e4 * torch.randn_like(kernel)
    optimiser = Muon([kernel], torch.float32)
    optimiser.param_groups[0]["lr"].fill_(0.01)
    optimiser.step()
    assert kernel.square().mean().sqrt().item() == pytest.approx(0.01, rel=0.3)
    assert torch.cosine_similarity(kernel.flatten(), kernel.grad.flatten(), 0) < -0.9


def test_a_scaled_loss_moves_the_weights_alike_and_an_overflow_not_at_all():
    torch.manual_seed(0)
    start = torch.randn(8, 6, 3, 3)
    gradient = torch.randn(8, 6, 3, 3)
    outcomes = []
    for scale, magnitude in ((1.0, 1.0), (1024.0, 1.0), (1024.0, torch.inf)):
        kernel = nn.Parameter(start.clone())
        scaler = torch.amp.GradScaler("cpu", scale)
        optimiser = Muon([kernel], torch.float32)
        optimiser.param_groups[0]["lr"].fill_(0.01)
        optimiser_step((kernel * gradient * magnitude).sum(), optimiser, scaler=scaler)
        outcomes.append({"kernel": kernel.detach(), "momentum": optimiser.state[kernel]["momentum"]})
    unscaled, scaled, overflowed = outcomes
    torch.testing.assert_close(unscaled, scaled)
    assert not torch.equal(unscaled["kernel"], start)
    torch.testing.assert_close(overflowed["kernel"], start)
    torch.testing.assert_close(overflowed["momentum"], torch.zeros_like(start))
