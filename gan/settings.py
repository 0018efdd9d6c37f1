"""What to train. Free of torch, so that settings can be checked before it is loaded."""

from dataclasses import dataclass
from typing import Literal

RESOLUTIONS = (4, 8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True)
class GanSettings:
    """A progressive GAN and its schedule. The defaults follow Karras et al. (2018)."""

    model: Literal["pggan"] = "pggan"
    resolution: int = 256
    latent: int = 128
    max_channels: int = 256
    channel_base: int = 8192  # a level has channel_base / resolution channels, up to max_channels
    images_per_phase: int = 100_000  # every level fades in for one phase and settles for another
    epochs_per_phase: float | None = None  # replaces images_per_phase
    max_batch: int = 128
    min_batch: int = 8
    learning_rate: float = 1e-3
    betas: tuple[float, float] = (0.0, 0.99)
    gradient_penalty: float = 10.0
    drift: float = 0.001
    ema: float = 0.999

    def __post_init__(self) -> None:
        if self.resolution not in RESOLUTIONS:
            raise ValueError("resolution must be a power of two from 4 to 1024")
        for name in ("latent", "max_channels", "channel_base", "images_per_phase", "epochs_per_phase", "learning_rate"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name} must be above 0")
        if not 2 <= self.min_batch <= self.max_batch:
            raise ValueError("min_batch must be from 2 to max_batch")
        if not all(0 <= value < 1 for value in (*self.betas, self.ema)):
            raise ValueError("betas and ema must be at least 0 and below 1")
        if min(self.gradient_penalty, self.drift) < 0:
            raise ValueError("gradient_penalty and drift must not be negative")

    @property
    def levels(self) -> int:
        return RESOLUTIONS.index(self.resolution) + 1

    def channels(self, level: int) -> int:
        return max(4, min(self.max_channels, self.channel_base // RESOLUTIONS[level]))

    def batch(self, level: int) -> int:
        """Full up to 16 px, then halved at each level."""
        return max(self.min_batch, self.max_batch >> max(0, level - 2))
