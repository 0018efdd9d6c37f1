"""The generator families: each one's settings, and the registry through which all other code finds it.

This module does not import torch. To add a family, write its trainer in a file of its own, and call `register_family`
here.
"""

import math
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from gan.settings import RESOLUTIONS, AdversarialSettings, GanSettings, setting

if TYPE_CHECKING:
    from gan.training import GanTrainer

EVERY_PRESET = "all"
# The critic's frozen networks. Neither may be the audit's encoder, which a generator would learn to fool.
CRITIC_CNN = "efficientnet_b0.ra_in1k"
CRITIC_VIT = "vit_small_patch16_224.dino"


@dataclass(frozen=True)
class GanFamily:
    """The registry's entry for one kind of generator.

    Attributes:
        name: What users call the family, and the value of its settings' `model`.
        settings: The dataclass of its settings.
        trainer_path: Its trainer as "module:Class", imported on first use. The trainer's `generator_type` samples.
        presets: The values of its settings, by a preset's name or EVERY_PRESET.
        earlier_presets: The values in which an earlier release's presets differed. A folder that such a release wrote
            keeps them, and so stays finished.
        default_of: The presets that choose this family.
        conditional: Whether one network serves all classes.
        weights: timm's name of a pretrained network that training needs, if any.
        float16: Whether it can train in float16, which a gradient penalty overflows.
        sampling_cost: For the forecast, the time to sample one patch, as a fraction of the time to train on one.
        preparation_cost: In the same unit, the work on each real patch before the first step.
    """

    name: str
    settings: type[GanSettings]
    trainer_path: str
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    earlier_presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    default_of: tuple[str, ...] = ()
    conditional: bool = False
    weights: str | None = None
    float16: bool = False
    sampling_cost: float = 1 / 12
    preparation_cost: float = 0.0

    @property
    def trainer(self) -> "type[GanTrainer[Any]]":
        """The trainer's class, whose import loads torch."""
        return pkgutil.resolve_name(self.trainer_path)

    def pretrained_networks(self, settings: GanSettings) -> dict[str, str]:
        """Return the timm names of the networks that training needs, each under its field in `TrainerSetup`."""
        names = {"weights": self.weights, "second_weights": settings.second_network}
        return {role: name for role, name in names.items() if name}

    @property
    def setting_names(self) -> set[str]:
        """The names of the family's settings."""
        return {declared.name for declared in fields(self.settings)}

    def preset_values(self, preset: str) -> dict[str, Any]:
        """Return the values that a preset gives the family's settings."""
        return {"model": self.name, **self.presets.get(EVERY_PRESET, {}), **self.presets.get(preset, {})}


FAMILIES: dict[str, GanFamily] = {}


def register_family(family: GanFamily) -> None:
    """Add a family to the registry, under its name."""
    FAMILIES[family.name] = family


def default_family(preset: str) -> GanFamily:
    """Return the family that a preset trains unless the user names another."""
    return next(family for family in FAMILIES.values() if preset in family.default_of)


@dataclass(frozen=True)
class ProjectedSettings(AdversarialSettings):
    """The settings of the projected, instance-conditioned GAN in `gan.projected`."""

    resolutions = (32, 64, 128, 256)

    magnification: float = setting(1.5, "Factor by which the critic upscales patches, within 64 to 256 px.")
    critic_channels: int = setting(128, "Channels of the critic's widest trained layers.")
    code_length: int = setting(32, "Length of the code of a real patch, on which both networks are conditioned.")
    code_noise: float = setting(0.3, "Standard deviation of the noise added to a code, which has unit variance.")
    colour_jitter: float = setting(0.1, "Largest jitter of brightness, saturation and contrast in the critic's input.")
    warm_up: int = setting(0, "Steps of linear learning-rate warm-up.")
    glare_penalty: float = setting(0.0, "Weight of the penalty on pixels that saturate the output's tanh.")
    matching: float = setting(0.0, "Weight of the texture-matching loss against the real patch that gave the code.")
    decay: float = setting(0.6, "Final fraction of training, over which the learning rate decays to zero.")
    periodic: bool = setting(False, "Circular padding and a random roll, so that no place in a patch is special.")
    softplus: bool = setting(False, "Use the non-saturating generator loss, softplus(-score), in place of -score.")
    vit: bool = setting(False, "Add a frozen DINO ViT-S/16 to the critic's feature networks.")
    rotation: float = setting(0.0, "Probability that the critic sees an image at a random angle and scale.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(1, 8, "magnification")
        self.require_between(8, 1024, "critic_channels")
        self.require_between(1, 128, "code_length")
        self.require_between(0.01, 1, "code_noise")
        self.require_between(0, math.inf, "warm_up", "glare_penalty", "matching")
        self.require_between(0, 1, "colour_jitter", "decay", "rotation")

    @property
    def critic_px(self) -> int:
        """The critic's input size: a multiple of 32, so that its feature maps halve evenly."""
        return min(256, max(64, 32 * round(self.resolution * self.magnification / 32)))

    @property
    def second_network(self) -> str | None:
        """The timm name of the critic's ViT, if it has one."""
        return CRITIC_VIT if self.vit else None


@dataclass(frozen=True)
class GradientPenaltySettings(AdversarialSettings):
    """The settings that PGGAN and StyleGAN share."""

    equalised: bool = setting(True, "Equalised learning rate. If false, learning_rate is that of ordinary weights.")
    penalty: float = setting(10.0, "Gradient-penalty weight (WGAN-GP's lambda, or R1's gamma).")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, math.inf, "penalty")


@dataclass(frozen=True)
class PgganSettings(GradientPenaltySettings):
    """The settings of the progressive GAN, whose defaults follow Karras et al. (2018)."""

    max_batch: int = setting(128, "Largest batch size; the batch doubles at each coarser level.")
    drift: float = setting(0.001, "Weight of the drift penalty, which keeps the critic's scores near zero.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, math.inf, "drift")

    @property
    def batch_by_level(self) -> dict[int, int]:
        """The batch size at every level, doubling from the finest to the coarsest."""
        doubled = [self.batch << (self.levels - 1 - level) for level in range(self.levels)]
        return {level: max(self.batch, min(self.max_batch, batch)) for level, batch in enumerate(doubled)}


@dataclass(frozen=True)
class DcganSettings(AdversarialSettings):
    """The settings of DCGAN."""

    resolutions = RESOLUTIONS[2:]  # the generator upsamples four times


@dataclass(frozen=True)
class StyleganSettings(GradientPenaltySettings):
    """The settings of the StyleGAN2 family."""

    augment: float = setting(0.5, "Probability of each differentiable augmentation (DiffAugment).")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_between(0, 1, "augment")


SMALL_PRESET = {"resolution": 32, "max_channels": 32, "channel_base": 512, "images": 4000}
ZERO_PADDED_PRESET = {"periodic": False, "softplus": False, "vit": False, "rotation": 0}

register_family(
    GanFamily(
        "projected",
        ProjectedSettings,
        "gan.projected.trainer:ProjectedTrainer",
        presets={
            EVERY_PRESET: {
                "latent": 32,
                "learning_rate": 1e-3,
                "images": 40_000,
                "batch": 16,
                "warm_up": 500,
                "glare_penalty": 1,
                "matching": 10,
                "periodic": True,
                "softplus": True,
                "vit": True,
                "rotation": 0.6,
            },
            "quick": {
                "resolution": 64,
                "magnification": 1,
                "max_channels": 64,
                "channel_base": 1024,
                "critic_channels": 64,
                "images": 1600,
                "batch": 8,
                "learning_rate": 2e-3,
                "critic_pace": 2,
                "code_length": 8,
                "colour_jitter": 0,
                "warm_up": 50,
                "glare_penalty": 10,
                "vit": False,  # it would more than double the time of a trial
                "rotation": 0,  # at 64 px, resampling hides the nuclei from the critic
            },
        },
        earlier_presets={
            "quick": ZERO_PADDED_PRESET,
            "standard": ZERO_PADDED_PRESET | {"images": 400_000},
            "paper": ZERO_PADDED_PRESET | {"images": 400_000},
        },
        default_of=("quick", "standard"),
        conditional=True,
        weights=CRITIC_CNN,
        float16=True,
        sampling_cost=1 / 6,
        preparation_cost=1 / 8,
    )
)
register_family(
    GanFamily(
        "pggan",
        PgganSettings,
        "gan.pggan:PgganTrainer",
        presets={
            "quick": SMALL_PRESET | {"max_batch": 8, "learning_rate": 4e-3, "critic_pace": 4},
            "paper": {"learning_rate": 1e-5, "betas": (0.9, 0.999), "epochs": 50 * 7, "equalised": False},
        },
        default_of=("paper",),
    )
)
register_family(
    GanFamily(
        "dcgan",
        DcganSettings,
        "gan.dcgan:DcganTrainer",
        presets={
            EVERY_PRESET: {"learning_rate": 2e-5, "betas": (0.9, 0.999), "batch": 32, "ema": 0},
            "quick": SMALL_PRESET | {"learning_rate": 1e-3, "betas": (0.5, 0.999)},
            "paper": {"epochs": 2000},
        },
    )
)
register_family(
    GanFamily(
        "stylegan",
        StyleganSettings,
        "gan.stylegan:StyleganTrainer",
        presets={
            EVERY_PRESET: {"learning_rate": 2.5e-3, "penalty": 1.0, "batch": 16},
            "quick": SMALL_PRESET | {"learning_rate": 5e-3, "penalty": 0.1, "batch": 8, "images": 2000},
        },
        conditional=True,
    )
)
