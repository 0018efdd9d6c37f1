"""The settings of encoders and of supervised training.

This module does not import torch, so that settings can be checked before it is loaded.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Normalisation = Literal["none", "macenko", "reinhard"]
TokenPooling = Literal["own", "class+mean"]  # the network's, or its class token joined to its mean patch token


@dataclass(frozen=True)
class EncoderSettings:
    """All that it takes to build an encoder again, offline.

    Attributes:
        architecture: timm's name of the backbone.
        size: The side of the backbone's input, in pixels.
        arguments: Keyword arguments for `timm.create_model`.
        mean: The channel means by which pixels of 0 to 1 are normalised, or None for timm's.
        deviation: The channel stds, likewise.
        normalisation: The method of stain normalisation.
        pooling: How a transformer's tokens become features.
        tile_um: The width of tissue that the backbone expects in `size` pixels, if it expects one.
        tiles: The number of tiles along each side of a patch, whose features are the mean of its tiles'.
        views: The number of flips and rotations over which a patch's features are averaged, except in training.
        blocks: If above 1, a vision transformer's features are the concatenated mean tokens of so many of its blocks,
            evenly spaced over its second half and ending at the last. That replaces `pooling`.
        ignore_glass: Whether a patch of a slide gets the mean of its feature maps over the section alone, and counts
            in its case by its share of the section. The caller does both, as only it knows the slide.
    """

    architecture: str
    size: int
    arguments: dict[str, Any] = field(default_factory=dict)
    mean: tuple[float, ...] | None = None
    deviation: tuple[float, ...] | None = None
    normalisation: Normalisation = "none"
    pooling: TokenPooling = "own"
    tile_um: float | None = None
    tiles: int = 1
    views: int = 1
    blocks: int = 1
    ignore_glass: bool = False

    @property
    def side(self) -> int:
        """The side of the images that the encoder takes, in pixels."""
        return self.size * self.tiles

    def for_patches_of(self, patch_um: float | None) -> "EncoderSettings":
        """Return these settings with the number of tiles that comes nearest the backbone's own scale.

        `patch_um` is the width of a patch. A patch of no known scale stays whole.
        """
        if not patch_um or not self.tile_um:
            return self
        return replace(self, tiles=max(1, round(patch_um / self.tile_um)))


def _setting(default: Any, description: str) -> Any:
    """Return a dataclass field whose description becomes its comment in the settings file."""
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True)
class FitSettings:
    """The settings of training with Adam, for a number of epochs that is fixed beforehand."""

    epochs: float = _setting(10, "Passes over the examples; fixed beforehand, with no early stopping.")
    min_steps: int = _setting(1, "Minimum number of steps, however few the examples.")
    batch: int = _setting(32, "Batch size.")
    learning_rate: float = _setting(1e-4, "Adam's learning rate.")
    betas: tuple[float, float] = _setting((0.9, 0.999), "Adam's beta1 and beta2.")
    cosine_decay: bool = _setting(
        True, "Cosine decay to zero, with warm-up over a tenth of the steps. If false, the rate is constant."
    )

    def __post_init__(self) -> None:
        if min(self.epochs, self.min_steps, self.learning_rate) <= 0:
            raise ValueError("epochs, min_steps and learning_rate must be above 0")
        if self.batch < 2:
            raise ValueError("batch must be at least 2")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError("betas must be at least 0 and below 1")

    def steps(self, examples: int) -> int:
        """Return the number of training steps for so many examples."""
        return max(self.min_steps, math.ceil(self.epochs * examples / self.batch))
