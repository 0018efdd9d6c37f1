"""Early stopping of the pattern networks."""

import torch

from classify.training import EarlyStopping


def test_early_stopping_leaves_the_best_weights():
    class Counting:
        module = torch.nn.Linear(1, 1).requires_grad_(False)
        total_steps = 100
        device = torch.device("cpu")
        optimisers = ()

        def step(self, run):
            return self.module.bias.add_(1)

    Counting.module.bias.zero_()
    stopper = EarlyStopping(Counting(), lambda: abs(Counting.module.bias.item() - 6), every=2, patience=3)
    while stopper.steps_done < stopper.total_steps:
        stopper.step()
    assert stopper.steps_done == 12
    assert Counting.module.bias.item() == 6
