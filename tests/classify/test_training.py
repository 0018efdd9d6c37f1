"""The supervised trainer and its sampler."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from classify.settings import FitSettings
from classify.training import BalancedSampler, SupervisedTrainer, predict_probabilities
from wsi_ipf.workflow.training import load_state, save_state

SOFT_LABELS = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.25, 0.05, 0.7]], dtype=torch.float64)


def volumes(step):
    """Return two-channel float64 volumes, with a bright slab across the axis that their class names."""
    rng = torch.Generator().manual_seed(step)
    classes = torch.randint(3, (24,), generator=rng)
    inputs = 0.2 * torch.randn(24, 2, 4, 4, 4, generator=rng, dtype=torch.float64)
    for volume, class_index in zip(inputs, classes, strict=True):
        volume.select(int(class_index) + 1, 0).add_(1)
    return inputs, SOFT_LABELS[classes]


def volume_trainer(steps):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.05), nn.Linear(64, 3)).double()

    def jitter(x):
        return x + 0.01 * torch.randn_like(x)

    fit = FitSettings(learning_rate=0.01)
    return SupervisedTrainer(network, volumes, functional.cross_entropy, fit, steps, seed=0, augment=jitter)


@pytest.mark.slow
def test_the_loop_fits_three_classes_of_soft_labelled_volumes():
    trainer = volume_trainer(300)
    for _ in range(300):
        trainer.step()
    inputs, targets = volumes(10_000)
    assert (predict_probabilities(trainer.module, inputs) - targets).abs().mean() < 0.03


def test_fitting_resumes_to_the_same_weights(tmp_path):
    unbroken = volume_trainer(10)
    resumed = volume_trainer(10)
    for step in range(10):
        if step == 4:
            save_state(unbroken.state_dict(), tmp_path / "state")
        unbroken.step()
    resumed.load_state_dict(load_state(tmp_path / "state"))
    for _ in range(6):
        resumed.step()
    torch.testing.assert_close(resumed.module.state_dict(), unbroken.module.state_dict(), rtol=0, atol=0)


def test_sampling_balances_classes_and_then_cases():
    cases = np.repeat(["a", "b", "c"], [1000, 10, 50])
    drawn = cases[BalancedSampler(cases == "c", cases, seed=0).draw(0, 40_000)]
    assert [np.mean(drawn == case) for case in "abc"] == pytest.approx([0.25, 0.25, 0.5], abs=0.01)
