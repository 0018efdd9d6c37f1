"""Supervised training: balanced sampling, the training step, early stopping and batch inference.

Nothing here assumes a dtype, or a number of channels, dimensions or classes.
"""

import copy
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from classify.settings import FitSettings

# From a step to its (inputs, targets). The same step must give the same batch.
BatchFunction = Callable[[int], tuple[Tensor, Tensor]]
LossFunction = Callable[[Tensor, Tensor], Tensor]
Augmentation = Callable[[Tensor], Tensor]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]  # such as torch.compile

WARM_UP_FRACTION = 0.1


class BalancedSampler:
    """A sampler that draws a class, then one of its cases, then one of that case's examples.

    No large biopsy can thus dominate. A draw depends only on the seed and the step, so there is no state to save.

    Args:
        classes: Each example's class.
        cases: Each example's case.
        seed: The seed of all draws.

    Attributes:
        cumulative: The examples' cumulative sampling weights, which end at 1.
    """

    def __init__(self, classes: ArrayLike, cases: ArrayLike, seed: int) -> None:
        class_ids = np.unique(classes, return_inverse=True)[1]
        case_ids = np.unique(cases, return_inverse=True)[1]
        groups, group_ids, group_sizes = np.unique(
            np.column_stack([class_ids, case_ids]), axis=0, return_inverse=True, return_counts=True
        )
        cases_in_class = np.bincount(groups[:, 0])
        weights = 1 / (cases_in_class[class_ids] * group_sizes[group_ids.ravel()])
        self.cumulative = np.cumsum(weights) / weights.sum()
        self.seed = seed

    def draw(self, step: int, count: int) -> NDArray[np.intp]:
        """Return the indices of a step's `count` examples, drawn with replacement."""
        uniform = np.random.default_rng([self.seed, step]).random(count)
        return np.searchsorted(self.cumulative[:-1], uniform, side="right")


def _run_eagerly(graph_key: Hashable, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Do a step's work at once, without a CUDA graph."""
    return work(*inputs)


class SupervisedTrainer:
    """A trainer that takes one step of Adam at a time. Its caller owns the loop, checkpoints and progress.

    Each step reseeds the host's and the device's random numbers, so a restored state continues exactly.

    Args:
        module: The network, on the device that is to train it.
        batches: Returns a step's inputs and targets.
        loss: Returns the loss of outputs against targets.
        settings: The learning rate, its schedule and Adam's betas.
        total_steps: The length of that schedule.
        seed: The seed of dropout and augmentation.
        augment: Applied to each batch of inputs on the device, if given.
        autocast: The dtype of mixed precision, or None for float32.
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
        self.module = module
        self.batches = batches
        self.loss = loss
        self.augment = augment
        self.settings = settings
        self.total_steps = total_steps
        self.seed = seed
        self.autocast = autocast
        self.device = next(module.parameters()).device
        # The learning rate is a tensor, as a CUDA graph would not see a Python number change.
        learning_rate = torch.tensor(settings.learning_rate, device=self.device)
        self.optimiser = torch.optim.Adam(module.parameters(), lr=learning_rate, betas=settings.betas, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=autocast is torch.float16)
        self.steps_done = 0
        self._forward: Callable[[Tensor], Tensor] = module

    def compile_with(self, compiler: Compiler) -> bool:
        """Pass the module through `compiler` for the steps that follow. The module itself stays as it is."""
        self._forward = compiler(self.module)
        return True

    @property
    def optimisers(self) -> list[torch.optim.Optimizer]:
        """The trainer's one optimiser, in a list."""
        return [self.optimiser]

    def step(self, run: Callable[..., Tensor] = _run_eagerly) -> Tensor:
        """Train on one batch, and return its loss, still on the device.

        Args:
            run: Does the device's work when called as `run(graph_key, work, *inputs)`. It may capture that work as a
                CUDA graph, and replay it.
        """
        torch.default_generator.manual_seed(self.seed + self.steps_done)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(self.seed + self.steps_done)
        self.optimiser.param_groups[0]["lr"].fill_(self.learning_rate())
        batch = [tensor.to(self.device, non_blocking=True) for tensor in self.batches(self.steps_done)]
        loss = run(None, self._train_batch, *batch)
        self.steps_done += 1
        return loss

    def _train_batch(self, inputs: Tensor, targets: Tensor) -> Tensor:
        if self.augment:
            inputs = self.augment(inputs)
        self.module.train()
        with autocast_context(self.device, self.autocast):
            loss = self.loss(self._forward(inputs), targets)
        self.optimiser.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return loss.detach()

    def learning_rate(self) -> float:
        """Return the learning rate of the coming step."""
        if not self.settings.cosine_decay:
            return self.settings.learning_rate
        warm_up = min(1.0, (self.steps_done + 1) / (WARM_UP_FRACTION * self.total_steps))
        cosine = math.cos(math.pi * self.steps_done / self.total_steps)
        return self.settings.learning_rate * warm_up * (1 + cosine) / 2

    def state_dict(self) -> dict[str, Any]:
        """Return the step count, and the state of the module, the optimiser and the loss scaler."""
        return {
            "steps_done": self.steps_done,
            "module": self.module.state_dict(),
            "optimiser": {"state": self.optimiser.state_dict()["state"]},
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. The optimiser keeps its own hyperparameters."""
        self.steps_done = state["steps_done"]
        self.module.load_state_dict(state["module"])
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state["optimiser"]["state"]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


class EarlyStopping:
    """A wrapper that stops a trainer once its validation loss has stopped falling, and restores the best weights.

    It has the trainer's interface, and stops by lowering its own `total_steps`.

    Args:
        trainer: The trainer to step.
        validation_loss: Returns the loss on the validation cases, with the weights as they stand.
        every: The number of steps between validations.
        patience: The number of validations without improvement after which to stop.
    """

    def __init__(
        self, trainer: SupervisedTrainer, validation_loss: Callable[[], float], every: int, patience: int
    ) -> None:
        self.trainer = trainer
        self.validation_loss = validation_loss
        self.every = every
        self.patience = patience
        self.steps_done = 0
        self.total_steps = trainer.total_steps
        self.device = trainer.device
        self.optimisers = trainer.optimisers
        self.best: dict[str, Any] = {"loss": math.inf, "step": 0, "weights": None}

    def step(self, run: Callable[..., Any] = _run_eagerly) -> Tensor:
        """Take one step of the trainer, validate if that is due, and return the step's training loss."""
        loss = self.trainer.step(run)
        self.steps_done += 1
        if self.steps_done % self.every == 0 or self.steps_done == self.total_steps:
            self._validate()
        if self.steps_done >= self.total_steps and self.best["weights"]:
            self.trainer.module.load_state_dict(self.best["weights"])
        return loss

    def _validate(self) -> None:
        """Keep the weights if they are the best so far, and end the run if patience has run out."""
        loss = self.validation_loss()
        if loss < self.best["loss"]:
            weights = copy.deepcopy(self.trainer.module.state_dict())
            self.best = {"loss": loss, "step": self.steps_done, "weights": weights}
        if self.steps_done - self.best["step"] >= self.patience * self.every:
            self.total_steps = self.steps_done

    def compile_with(self, compiler: Compiler) -> bool:
        """Pass the trainer's module through `compiler`."""
        return self.trainer.compile_with(compiler)

    def state_dict(self) -> dict[str, Any]:
        """Return the trainer's state, with the best weights so far and the step at which to stop."""
        return {"fitter": self.trainer.state_dict(), "best": self.best, "total_steps": self.total_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.trainer.load_state_dict(state["fitter"])
        self.best = state["best"]
        self.total_steps = state["total_steps"]
        self.steps_done = self.trainer.steps_done


@torch.no_grad()
def predict_outputs(module: nn.Module, inputs: Tensor, autocast: torch.dtype | None = None) -> Tensor:
    """Run one batch through the module in evaluation mode, on its own device, and return the outputs on the CPU."""
    device = next(module.parameters()).device
    with autocast_context(device, autocast):
        return module.eval()(inputs.to(device)).cpu()


def predict_probabilities(module: nn.Module, inputs: Tensor, autocast: torch.dtype | None = None) -> Tensor:
    """Return the softmax of the module's logits for one batch, N x classes, in float64 on the CPU."""
    return predict_outputs(module, inputs, autocast).double().softmax(1)


def autocast_context(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """Return a context of mixed precision in `dtype`, which is disabled if that is None."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None)
