"""What to fit, and how. Free of torch, so that settings can be checked before it is loaded."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

Normalisation = Literal["none", "macenko", "reinhard"]


@dataclass(frozen=True)
class EncoderSettings:
    """All that it takes to build an encoder again, offline."""

    architecture: str  # timm's name
    size: int
    arguments: dict[str, Any] = field(default_factory=dict)
    mean: tuple[float, ...] | None = None  # by default, timm's
    deviation: tuple[float, ...] | None = None
    normalisation: Normalisation = "none"


@dataclass(frozen=True)
class FitSettings:
    """Adam, for a number of epochs that is fixed beforehand."""

    epochs: float = 10
    min_steps: int = 1  # lets a very small cohort be fitted at all
    batch: int = 32
    learning_rate: float = 1e-4
    betas: tuple[float, float] = (0.9, 0.999)
    cosine_decay: bool = True

    def __post_init__(self) -> None:
        if min(self.epochs, self.min_steps, self.learning_rate) <= 0:
            raise ValueError("epochs, min_steps and learning_rate must be above 0")
        if self.batch < 2:
            raise ValueError("batch must be at least 2")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas must be at least 0 and below 1")

    def steps(self, examples: int) -> int:
        return max(self.min_steps, math.ceil(self.epochs * examples / self.batch))
