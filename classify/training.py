"""Supervised training: balanced sampling, the training step, early stopping and batch inference."""

import copy
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from classify.settings import FitSettings

# step -> (inputs, targets). The same step must give the same batch.
BatchFunction = Callable[[int], tuple[Tensor, Tensor]]
LossFunction = Callable[[Tensor, Tensor], Tensor]
Augmentation = Callable[[Tensor], Tensor]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]  # such as torch.compile

WARM_UP_SHARE = 0.1


class BalancedSampler:
    """Draws a class, then one of its cases, then one of that case's examples, so that no large biopsy dominates.

    A draw depends only on the seed and the step, so there is no state to save.
    """

    def __init__(self, classes: ArrayLike, cases: ArrayLike, seed: int) -> None:
        class_ids = np.unique(classes, return_inverse=True)[1]
        case_ids = np.unique(cases, return_inverse=True)[1]
        groups, group_ids, sizes = np.unique(
            np.column_stack([class_ids, case_ids]), axis=0, return_inverse=True, return_counts=True
        )
        cases_in_class = np.bincount(groups[:, 0])
        weights = 1 / (cases_in_class[class_ids] * sizes[group_ids.ravel()])
        self.cumulative = np.cumsum(weights) / weights.sum()
        self.seed = seed

    def draw(self, step: int, count: int) -> NDArray[np.intp]:
        points = np.random.default_rng([self.seed, step]).random(count)
        return np.searchsorted(self.cumulative[:-1], points, side="right")


def _run_eagerly(form: Hashable, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return work(*inputs)


class SupervisedTrainer:
    """Fits a module, on the device it is on, one step at a time. The caller owns checkpoints and progress.

    Each step reseeds the host's and the device's random numbers, so a restored state continues exactly.
    """

    def __init__(
        self,
        module: nn.Module,
        batches: BatchFunction,
        loss: LossFunction,
        settings: FitSettings,
        total_steps: int,
        seed: int,
        augment: Augmentation | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.module, self.batches, self.loss, self.augment = module, batches, loss, augment
        self.settings, self.total_steps, self.seed, self.autocast = settings, total_steps, seed, autocast
        self.device = next(module.parameters()).device
        rate = torch.tensor(settings.learning_rate, device=self.device)  # a replayed step would not see a number change
        self.optimiser = torch.optim.Adam(module.parameters(), rate, settings.betas, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=autocast is torch.float16)
        self.steps_done = 0
        self._forward: Callable[[Tensor], Tensor] = module

    def compile_with(self, compiler: Compiler) -> bool:
        """Pass the module through `compiler` for the steps that follow. The module itself stays as it is."""
        self._forward = compiler(self.module)
        return True

    @property
    def optimisers(self) -> list[torch.optim.Optimizer]:
        return [self.optimiser]

    def step(self, run: Callable[..., Tensor] = _run_eagerly) -> Tensor:
        """Returns the batch's loss, still on the device. `run` may record the device's work once, and replay it."""
        torch.default_generator.manual_seed(self.seed + self.steps_done)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(self.seed + self.steps_done)
        self.optimiser.param_groups[0]["lr"].fill_(self.learning_rate())
        batch = (part.to(self.device, non_blocking=True) for part in self.batches(self.steps_done))
        loss = run(None, self._learn, *batch)
        self.steps_done += 1
        return loss

    def _learn(self, inputs: Tensor, targets: Tensor) -> Tensor:
        if self.augment:
            inputs = self.augment(inputs)
        self.module.train()
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            loss = self.loss(self._forward(inputs), targets)
        self.optimiser.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return loss.detach()

    def learning_rate(self) -> float:
        if not self.settings.cosine_decay:
            return self.settings.learning_rate
        warm_up = min(1.0, (self.steps_done + 1) / (WARM_UP_SHARE * self.total_steps))
        return self.settings.learning_rate * warm_up * (1 + math.cos(math.pi * self.steps_done / self.total_steps)) / 2

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "module": self.module.state_dict(),
            "optimiser": {"state": self.optimiser.state_dict()["state"]},
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        self.module.load_state_dict(state["module"])
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state["optimiser"]["state"]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


@torch.no_grad()
def predict_outputs(module: nn.Module, inputs: Tensor, autocast: torch.dtype | None = None) -> Tensor:
    """What the module makes of one batch, on the CPU."""
    device = next(module.parameters()).device
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        return module.eval()(inputs.to(device)).cpu()


def predict_probabilities(module: nn.Module, inputs: Tensor, autocast: torch.dtype | None = None) -> Tensor:
    return predict_outputs(module, inputs, autocast).double().softmax(1)


class EarlyStopping:
    """Steps a fitter until the validation loss has not fallen for `patience` checks, and leaves the best weights."""

    def __init__(
        self, fitter: SupervisedTrainer, validation_loss: Callable[[], float], every: int, patience: int
    ) -> None:
        self.fitter, self.validation_loss, self.every, self.patience = fitter, validation_loss, every, patience
        self.steps_done, self.total_steps = 0, fitter.total_steps
        self.device, self.optimisers = fitter.device, fitter.optimisers
        self.best: dict[str, Any] = {"loss": math.inf, "step": 0, "weights": None}

    def step(self, run: Callable[..., Any] = _run_eagerly) -> Tensor:
        loss = self.fitter.step(run)
        self.steps_done += 1
        if self.steps_done % self.every == 0 or self.steps_done == self.total_steps:
            if (found := self.validation_loss()) < self.best["loss"]:
                weights = copy.deepcopy(self.fitter.module.state_dict())
                self.best = {"loss": found, "step": self.steps_done, "weights": weights}
            if self.steps_done - self.best["step"] >= self.patience * self.every:
                self.total_steps = self.steps_done
        if self.steps_done >= self.total_steps and self.best["weights"]:
            self.fitter.module.load_state_dict(self.best["weights"])
        return loss

    def compile_with(self, compiler: Compiler) -> bool:
        return self.fitter.compile_with(compiler)

    def state_dict(self) -> dict[str, Any]:
        return {"fitter": self.fitter.state_dict(), "best": self.best, "total_steps": self.total_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fitter.load_state_dict(state["fitter"])
        self.best, self.total_steps, self.steps_done = state["best"], state["total_steps"], self.fitter.steps_done
