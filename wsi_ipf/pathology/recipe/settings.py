"""Settings for training, and the presets."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field

from classify.settings import FitSettings, Normalisation
from gan.settings import GanSettings
from wsi_ipf.core.settings import Settings, chosen_settings
from wsi_ipf.experiment.labels import DEFAULT_POSITIVE
from wsi_ipf.pathology.slides.settings import TileSettings

PAPER_BACKBONES = ["densenet121", "vgg16", "vgg19", "inception_v3", "resnet50", "densenet169", "densenet201"]
PAPER_ADAM = {"learning_rate": 1e-5, "betas": (0.9, 0.999)}
PAPER_FIT = PAPER_ADAM | {"epochs": 50, "cosine_decay": False}
MIL = {"epochs": 40, "min_steps": 200, "batch": 8, "learning_rate": 5e-4}
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "backbones": ["resnet18"],
        "stain_jitter": 0,
        "input_px": 64,
        "synthetic_per_class": 256,
        "audit": False,
        "generator": {"resolution": 32, "max_channels": 32, "channel_base": 512, "images": 4000, "max_batch": 8},
        "pretrain": {"epochs": 2, "learning_rate": 5e-4},
        "finetune": {"epochs": 3, "min_steps": 40, "learning_rate": 5e-4},
    },
    "standard": {"pretrain": {"epochs": 5}, "finetune": {"epochs": 10, "min_steps": 200}},
    "paper": {
        "backbones": PAPER_BACKBONES,
        "repeats": 3,
        "stain_jitter": 0,
        "pretrain": PAPER_FIT,
        "finetune": PAPER_FIT,
    },
}
# Each model's own generator settings: under every preset, and under one.
GENERATORS: dict[str, dict[str, dict[str, Any]]] = {
    "pggan": {
        "all": {},
        "quick": {"learning_rate": 4e-3, "critic_pace": 4},
        "paper": PAPER_ADAM | {"epochs": 50 * 7, "equalised": False},
    },
    "dcgan": {
        "all": {"learning_rate": 2e-5, "betas": (0.9, 0.999), "batch": 32, "ema": 0},
        "quick": {"learning_rate": 1e-3, "betas": (0.5, 0.999)},
        "paper": {"epochs": 2000},
    },
    "stylegan": {
        "all": {"learning_rate": 2.5e-3, "penalty": 1.0, "batch": 16},
        "quick": {"learning_rate": 5e-3, "penalty": 0.1, "batch": 8, "images": 2000},
    },
}


class Recipe(Settings):
    """Everything that a settings file can hold. Each command uses the parts that concern it."""

    preset: str = "standard"
    seed: int = Field(default=0, ge=0)
    positive: str = DEFAULT_POSITIVE
    negative: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    folds: int = Field(default=5, ge=2)
    site_folds: bool = False
    repeats: int = Field(default=1, ge=1, le=100)
    arms: tuple[str, ...] = ()  # only a study reads and checks these two
    comparison: tuple[str, str] | None = None
    backbones: tuple[str, ...] = Field(default=("densenet121",), min_length=1)
    backbone_arguments: dict[str, bool | int | float | str] = Field(default={})
    pretrained: bool = True
    input_px: int = Field(default=224, ge=16, le=1024)
    normalisation: Normalisation = "none"
    stain_jitter: float = Field(default=0.15, ge=0, le=0.9)
    synthetic_per_class: int = Field(default=10_000, ge=1)
    audit: bool = True
    drawn: bool = False  # marks every result as coming from drawn slides
    tiling: TileSettings = TileSettings()
    generator: GanSettings = GanSettings()
    pretrain: FitSettings = FitSettings()
    finetune: FitSettings = FitSettings()
    mil: FitSettings = FitSettings()

    @classmethod
    def load(cls, preset: str | None, config: Path | str | None, **overrides: Any) -> Self:
        """Overrides beat the settings file, which beats the preset."""
        name, written, source = chosen_settings(preset, config, PRESETS)
        asked = cls.resolve(PRESETS[name], written, overrides, {"preset": name}, source=source).generator
        own = GENERATORS[asked.model]
        # A length in images replaces the preset's length in epochs.
        in_images = any("images" in layer.get("generator", {}) for layer in (written, overrides))
        chosen = {key: value for key, value in own.get(name, {}).items() if not (in_images and key == "epochs")}
        layers = {"generator": own["all"], "mil": MIL}, PRESETS[name], {"generator": chosen}, written, overrides
        return cls.resolve(*layers, {"preset": name}, source=source)

    @property
    def marks(self) -> tuple[str, ...]:
        """The caveats that go wherever this recipe's results go."""
        applies = {"trial": self.preset == "quick", "drawn": self.drawn, "random-start": not self.pretrained}
        return tuple(mark for mark, applying in applies.items() if applying)
