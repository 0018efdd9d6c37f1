"""The settings that generator families share.

This module does not import torch, so that settings can be checked before it is loaded.
"""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

RESOLUTIONS = (4, 8, 16, 32, 64, 128, 256, 512, 1024)


def setting(default: Any, description: str) -> Any:
    """Return a dataclass field whose description becomes its comment in the settings file."""
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True)
class GanSettings:
    """The settings of a generator and its training schedule.

    Task keys leave out defaults, so a default must never change: tuned values belong in a family's presets.
    """

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}
    resolutions: ClassVar[tuple[int, ...]] = RESOLUTIONS

    model: str  # the family's name; having no default, it is in every key
    resolution: int = setting(256, "Side of the generated patches: a power of two, at most the stored size.")
    latent: int = setting(128, "Length of the latent vector.")
    max_channels: int = setting(256, "Most channels in any layer.")
    channel_base: int = setting(8192, "A layer has channel_base / resolution channels.")
    images: int = setting(1_400_000, "Real images shown for each class.")
    epochs: float | None = setting(None, "Passes over the patches; if set, it replaces images.")
    batch: int = setting(8, "Batch size at full resolution.")
    learning_rate: float = setting(1e-3, "Adam's learning rate.")
    betas: tuple[float, float] = setting((0.0, 0.99), "Adam's beta1 and beta2.")
    ema: float = setting(0.999, "Decay of the exponential moving average of the generator's weights.")

    def __post_init__(self) -> None:
        if self.resolution not in self.resolutions:
            span = f"from {self.resolutions[0]} to {self.resolutions[-1]}"
            raise ValueError(f"resolution must be a power of two {span} for {self.model}")
        self.require_positive("latent", "max_channels", "channel_base", "images", "epochs", "learning_rate")
        if self.batch < 2:
            raise ValueError("batch must be at least 2")
        if not all(0 <= value < 1 for value in (*self.betas, self.ema)):
            raise ValueError("betas and ema must be at least 0 and below 1")

    def require_positive(self, *names: str) -> None:
        """Raise ValueError unless each named setting is None or above 0."""
        for name in names:
            value = getattr(self, name)
            if value is not None and value <= 0:
                raise ValueError(f"{name} must be above 0")

    def require_between(self, low: float, high: float, *names: str) -> None:
        """Raise ValueError unless each named setting lies from `low` to `high`, inclusive."""
        for name in names:
            if not low <= getattr(self, name) <= high:
                span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                raise ValueError(f"{name} must be {span} for {self.model}")

    @property
    def levels(self) -> int:
        """The number of resolutions from 4 px up to the full one."""
        return RESOLUTIONS.index(self.resolution) + 1

    @property
    def widths(self) -> list[int]:
        """The channels at each level, from 4 px up."""
        return [max(4, min(self.max_channels, self.channel_base // side)) for side in RESOLUTIONS[: self.levels]]

    @property
    def batch_by_level(self) -> dict[int, int]:
        """The batch size of each level that is trained, in order. Level 0 is 4 px."""
        return {self.levels - 1: self.batch}

    @property
    def critic_px(self) -> int:
        """The side of the images that the critic sees, in pixels."""
        return self.resolution

    @property
    def second_network(self) -> str | None:
        """The timm name of a pretrained network that these settings need besides the family's own."""
        return None

    def total_images(self, patches: int, classes: int) -> int:
        """Return how many real images training shows, given the numbers of training patches and classes."""
        return self.images * classes if self.epochs is None else math.ceil(self.epochs * patches)


@dataclass(frozen=True)
class AdversarialSettings(GanSettings):
    """The settings of a family that has a critic."""

    critic_pace: float = setting(1.0, "The critic's learning rate, as a multiple of the generator's.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("critic_pace")
