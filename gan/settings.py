"""What to train. Free of torch, so that settings can be checked before it is loaded."""

import math
from dataclasses import dataclass
from typing import Literal

RESOLUTIONS = (4, 8, 16, 32, 64, 128, 256, 512, 1024)
CONDITIONAL = frozenset({"stylegan"})  # one network serves all classes


@dataclass(frozen=True)
class GanSettings:
    """A GAN and its schedule. The defaults are for PGGAN, after Karras et al. (2018)."""

    model: Literal["pggan", "dcgan", "stylegan"] = "pggan"
    resolution: int = 256
    latent: int = 128
    max_channels: int = 256
    channel_base: int = 8192  # a level has channel_base / resolution channels, up to max_channels
    images: int = 1_400_000  # real images shown for each class
    epochs: float | None = None  # replaces images
    batch: int = 8  # at full resolution
    max_batch: int = 128  # PGGAN doubles the batch at each coarser level, up to this
    learning_rate: float = 1e-3
    equalised: bool = True  # if not, the rate is that of ordinary weights; dcgan has no others
    critic_pace: float = 1.0  # the critic's learning rate, as a multiple of the generator's
    betas: tuple[float, float] = (0.0, 0.99)
    penalty: float = 10.0  # weight of PGGAN's gradient penalty, or of stylegan's R1
    drift: float = 0.001  # PGGAN only
    augment: float = 0.5  # stylegan only: the chance of each differentiable augmentation
    ema: float = 0.999

    def __post_init__(self) -> None:
        if self.resolution not in RESOLUTIONS:
            raise ValueError("resolution must be a power of two from 4 to 1024")
        if self.model == "dcgan" and self.resolution < 16:
            raise ValueError("dcgan scales up four times, so its resolution must be at least 16")
        for name in ("latent", "max_channels", "channel_base", "images", "epochs", "learning_rate", "critic_pace"):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{name} must be above 0")
        if self.batch < 2:
            raise ValueError("batch must be at least 2")
        if not all(0 <= value < 1 for value in (*self.betas, self.ema)):
            raise ValueError("betas and ema must be at least 0 and below 1")
        if min(self.penalty, self.drift) < 0 or not 0 <= self.augment <= 1:
            raise ValueError("penalty and drift must not be negative, and augment must be from 0 to 1")

    @property
    def levels(self) -> int:
        return RESOLUTIONS.index(self.resolution) + 1

    @property
    def widths(self) -> list[int]:
        """Channels at each level, from 4 px up."""
        return [max(4, min(self.max_channels, self.channel_base // side)) for side in RESOLUTIONS[: self.levels]]

    def total_images(self, patches: int, classes: int) -> int:
        return self.images * classes if self.epochs is None else math.ceil(self.epochs * patches)
