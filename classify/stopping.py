"""Early stopping on validation cases."""

import copy
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from classify.fitting import Compiler, Fitter, plainly


class EarlyStopping:
    """Steps a fitter until the validation loss has not fallen for `patience` checks, and leaves the best weights."""

    def __init__(self, fitter: Fitter, validation_loss: Callable[[], float], every: int, patience: int) -> None:
        self.fitter, self.validation_loss, self.every, self.patience = fitter, validation_loss, every, patience
        self.steps_done, self.total_steps = 0, fitter.total_steps
        self.device, self.optimisers = fitter.device, fitter.optimisers
        self.best: dict[str, Any] = {"loss": math.inf, "step": 0, "weights": None}

    def step(self, run: Callable[..., Any] = plainly) -> Tensor:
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
