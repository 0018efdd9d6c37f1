"""The settings that generator families share. Free of torch, so that they can be checked before it is loaded."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

RESOLUTIONS = (4, 8, 16, 32, 64, 128, 256, 512, 1024)


def setting(default: Any, description: str) -> Any:
    """A field with the comment that the settings file gives it."""
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True)
class GanSettings:
    """A generator and its schedule. Task keys leave out defaults, so tuned values belong in a family's presets."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}
    resolutions: ClassVar[tuple[int, ...]] = RESOLUTIONS

    model: str  # the family's name; having no default, it is in every key
    resolution: int = setting(256, "A power of two, at most the stored size.")
    latent: int = setting(128, "Random numbers behind a patch.")
    max_channels: int = setting(256, "Of any layer.")
    channel_base: int = setting(8192, "A layer has channel_base / resolution channels.")
    images: int = setting(1_400_000, "Real images shown for each class.")
    epochs: float | None = setting(None, "Passes over the patches; replaces images.")
    batch: int = setting(8, "At full resolution.")
    learning_rate: float = setting(1e-3, "Adam's.")
    betas: tuple[float, float] = setting((0.0, 0.99), "Adam's.")
    ema: float = setting(0.999, "Decay of the running average of weights that is kept.")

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
        for name in names:
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name} must be above 0")

    def require_between(self, least: float, most: float, *names: str) -> None:
        for name in names:
            if not least <= getattr(self, name) <= most:
                span = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
                raise ValueError(f"{name} must be {span} for {self.model}")

    @property
    def levels(self) -> int:
        return RESOLUTIONS.index(self.resolution) + 1

    @property
    def widths(self) -> list[int]:
        """Channels at each level, from 4 px up."""
        return [max(4, min(self.max_channels, self.channel_base // side)) for side in RESOLUTIONS[: self.levels]]

    @property
    def batch_by_level(self) -> dict[int, int]:
        """The levels that are trained, in order. Level 0 is 4 px."""
        return {self.levels - 1: self.batch}

    @property
    def critic_px(self) -> int:
        """The size at which images are judged."""
        return self.resolution

    @property
    def second_network(self) -> str | None:
        """The timm name of a pretrained network that these settings need besides the family's own."""
        return None

    def total_images(self, patches: int, classes: int) -> int:
        return self.images * classes if self.epochs is None else math.ceil(self.epochs * patches)


@dataclass(frozen=True)
class AdversarialSettings(GanSettings):
    """For the families that have a critic."""

    critic_pace: float = setting(1.0, "The critic's learning rate, as a multiple of the generator's.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("critic_pace")
