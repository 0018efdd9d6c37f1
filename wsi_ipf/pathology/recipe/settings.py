"""The training settings, with their generator and findings tables, and the presets."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter, model_validator

from classify.settings import FitSettings, Normalisation
from gan.families import FAMILIES, GanFamily, default_family
from gan.settings import GanSettings
from wsi_ipf.core.errors import raise_if_problems
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.settings import Settings, read_preset_and_config
from wsi_ipf.experiment.labels import DEFAULT_POSITIVE, MAX_CLASSES, Classes, resolve_binary_classes, resolve_multiclass
from wsi_ipf.pathology.slides.settings import TileSettings

UnoutlinedMode = Literal["auto", "other", "unknown"]

PAPER_PRESET = "paper"

_ADAPTERS: dict[type[GanSettings], TypeAdapter[GanSettings]] = {}

PAPER_BACKBONES = ["densenet121", "vgg16", "vgg19", "inception_v3", "resnet50", "densenet169", "densenet201"]
PAPER_FIT = {"learning_rate": 1e-5, "betas": (0.9, 0.999), "epochs": 50, "cosine_decay": False}
MIL_FIT = {"epochs": 40, "min_steps": 200, "batch": 8, "learning_rate": 5e-4}
# From a fitted head there is little left to learn, and much to spoil.
FITTED_HEAD_PRESET = {
    "pretrain": {"epochs": 1, "learning_rate": 1e-5},
    "finetune": {"epochs": 2, "learning_rate": 1e-5},
}
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "backbones": ["resnet18"],
        "stain_jitter": 0,
        "input_px": 64,
        "synthetic_per_class": 256,
        "audit": False,
        "pretrain": {"epochs": 2, "learning_rate": 5e-4},
        "finetune": {"epochs": 3, "min_steps": 40, "learning_rate": 5e-4},
    },
    "standard": {
        "backbones": ["dinov2-s"],
        "discriminant": True,
        "views": 2,
        "pretrain": {"epochs": 5},
        "finetune": {"epochs": 10, "min_steps": 200},
    },
    "paper": {
        "backbones": PAPER_BACKBONES,
        "repeats": 3,
        "stain_jitter": 0,
        "pretrain": PAPER_FIT,
        "finetune": PAPER_FIT,
    },
}


class FindingsSettings(Settings):
    unoutlined: UnoutlinedMode = Field(
        default="auto",
        description="Tissue outside a slide's outlines. other: a finding of its own. unknown: it teaches nothing. "
        "auto: other, if much of it is like no outline.",
    )
    input_px: int | None = Field(
        default=None,
        ge=16,
        le=1024,
        description="Patches are resized to this, if it is given.",
    )
    ignore: tuple[str, ...] = Field(default=(), description="Classes in the region files that are no findings.")


def _adapter(settings: type[GanSettings]) -> TypeAdapter[GanSettings]:
    if settings not in _ADAPTERS:
        _ADAPTERS[settings] = TypeAdapter(settings)
    return _ADAPTERS[settings]


def _validated(table: object) -> GanSettings:
    """Another family's keys are dropped, so that one file can serve several. A key of no family is an error."""
    if isinstance(table, GanSettings):
        return table
    if not isinstance(table, Mapping):
        raise ValueError("must be a table of settings")
    if not (family := _named_in(table)):
        raise ValueError(f"there is no model named {table.get('model')}; choose from {', '.join(FAMILIES)}")
    foreign = _keys_of_others(family)
    return _adapter(family.settings).validate_python({key: table[key] for key in table if key not in foreign})


def _dumped(settings: GanSettings, info: SerializationInfo) -> Any:
    return _adapter(type(settings)).dump_python(settings, mode="json", exclude_defaults=info.exclude_defaults)


GanSettingsField = Annotated[GanSettings, PlainValidator(_validated), PlainSerializer(_dumped)]


def generator_preset(preset: str, asked: Mapping[str, Any], recorded: GanSettings | None = None) -> dict[str, Any]:
    """Return what the preset puts under the values that were `asked` for, with the name of the family.

    `recorded` are the settings of the generators that the output folder holds. If an earlier release made those of
    this same request, its preset is returned.
    """
    family = _named_in(asked) or _implied_by(asked, preset)
    values = family.preset_values(preset)
    if "images" in asked:  # a length in images replaces the preset's length in epochs
        values.pop("epochs", None)
    earlier = values | dict(family.earlier_presets.get(preset, {}))
    return earlier if recorded and _match({**earlier, **asked}, recorded) else values


def _match(values: Mapping[str, Any], recorded: GanSettings) -> bool:
    """Return whether the values give the recorded settings. A small store may have lowered the resolution."""
    try:
        return _validated({**values, "resolution": recorded.resolution}) == recorded
    except ValueError:  # loading the settings reports it
        return False


def generator_notices(settings: GanSettings) -> list[str]:
    """Return what a user should know before generators with these settings are trained or used again."""
    if getattr(settings, "periodic", True):
        return []
    return [
        "The generator is not periodic, as in earlier releases, and may fail the audit for a fixed pattern. "
        "A new folder, from the cohort table or a store, gets today's recipe."
    ]


def _named_in(table: Mapping[str, Any]) -> GanFamily | None:
    return FAMILIES.get(str(table.get("model")))


def _implied_by(asked: Mapping[str, Any], preset: str) -> GanFamily:
    """The preset's family, unless the keys or the resolution suit only the paper's."""
    usual, papers = default_family(preset), default_family(PAPER_PRESET)
    family = next((family for family in (usual, papers) if _suits(family, asked)), usual)
    if "model" not in asked and (lost := sorted(asked.keys() & _keys_of_others(family))):
        owners = " or ".join(other.name for other in FAMILIES.values() if lost[0] in other.setting_names)
        raise ValueError(f"generator.{lost[0]}: is a setting of {owners}, not of {family.name}; set generator.model")
    return family


def _suits(family: GanFamily, asked: Mapping[str, Any]) -> bool:
    sizes = family.settings.resolutions
    return asked.get("resolution", sizes[0]) in sizes and not asked.keys() & _keys_of_others(family)


def _keys_of_others(family: GanFamily) -> set[str]:
    return {key for other in FAMILIES.values() for key in other.setting_names} - family.setting_names


def _described(default: Any, description: str, **limits: Any) -> Any:
    return Field(default=default, description=description, **limits)


class Recipe(Settings):
    """Everything that a settings file can hold. Each command uses the parts that concern it."""

    preset: str = _described("standard", "quick, standard or paper. It supplies whatever this file leaves out.")
    seed: int = _described(0, "Decides the folds and all training.", ge=0)
    positive: str = _described(DEFAULT_POSITIVE, "The label whose probability is given.")
    negative: tuple[str, ...] = _described((), "With more than two labels, place each here or under exclude.")
    classes: tuple[str, ...] = _described(
        (), "Several diagnoses, each with a probability, in place of positive and negative.", max_length=MAX_CLASSES
    )
    exclude: tuple[str, ...] = _described((), "Labels to leave out.")
    folds: int = _described(5, "Stratified by case, unless the table has a fold column.", ge=2)
    site_folds: bool = _described(False, "Keep each site within one fold.")
    repeats: int = _described(
        1, "Fit every classifier this many times, on the same folds and synthetic patches.", ge=1, le=100
    )
    arms: tuple[str, ...] = ()  # only a study reads and checks this and the next two
    primary: str | None = _described(
        None, "The arm whose figures lead the report, and whose model is saved. Fix it before the study."
    )
    comparison: tuple[str, str] | None = _described(
        None, "The primary comparison: case AUC of the first arm minus the second. Fix it before the study."
    )
    covariates: tuple[str, ...] = _described(
        (), "Columns such as age, sex and fvc. They add the arms clinical and clinical+slide."
    )
    backbones: tuple[str, ...] = _described(
        ("densenet121",), "timm names, hf-hub: names or files of weights. The first is primary.", min_length=1
    )
    encoder: str | None = _described(None, "A backbone for the arms that leave theirs frozen, in place of backbones.")
    discriminant: bool = _described(
        False,
        "The frozen arm is a linear discriminant of patches, and fine-tuning starts from it. If false, they are a "
        "regression on each case's mean, and the paper's head from random weights.",
    )
    views: int = _described(1, "A patch is scored on the mean features of this many flips and turns.", ge=1, le=8)
    backbone_arguments: dict[str, bool | int | float | str] = _described(
        {}, "For timm.create_model, where a model's page asks for them: { init_values = 1e-5 }"
    )
    pretrained: bool = _described(True, "If false, backbones and a generator's critic start from random weights.")
    input_px: int = _described(224, "Patches are resized to this for the backbone.", ge=16, le=1024)
    normalisation: Normalisation = _described("none", "none, macenko or reinhard. It becomes part of the model.")
    stain_jitter: float = _described(
        0.15, "In training, each stain's strength varies by up to this share.", ge=0, le=0.9
    )
    synthetic_per_class: int = _described(10_000, "Patches drawn for pretraining.", ge=1)
    audit: bool = _described(True, "Check the generators. Without it, the report draws no conclusion about the GAN.")
    drawn: bool = _described(False, "Mark every result as coming from drawn slides.")
    tiling: TileSettings = _described(TileSettings(), "How slides are cut.")
    generator: GanSettingsField = _described(
        generator_preset("standard", {}), "What makes the synthetic patches.", validate_default=True
    )
    pretrain: FitSettings = _described(FitSettings(), "Fitting a classifier to synthetic patches.")
    finetune: FitSettings = _described(FitSettings(), "Fitting it to real patches.")
    mil: FitSettings = _described(FitSettings(), "Fitting attention pooling, whose examples are cases.")
    findings: FindingsSettings = _described(FindingsSettings(), "Learning findings from the `findings` column.")

    @model_validator(mode="after")
    def _asks_one_question(self) -> Self:
        if self.classes and len(set(map(canonical_name, self.classes))) < max(2, len(self.classes)):
            raise ValueError("classes must name two labels or more, each once, as in --classes IPF,NSIP,COP")
        if self.classes and (self.negative or self.positive != DEFAULT_POSITIVE):
            raise ValueError("classes takes the place of positive and negative; give one or the other")
        return self

    @classmethod
    def load(
        cls, preset: str | None, config: Path | str | None, recorded: GanSettings | None = None, /, **overrides: Any
    ) -> Self:
        """Overrides beat the settings file, which beats the preset.

        `recorded` are the settings of the generators in the output folder, which keep the preset of their release.
        """
        name, written, source = read_preset_and_config(preset, config, PRESETS)
        tables = [layer["generator"] for layer in (written, overrides) if isinstance(layer.get("generator"), Mapping)]
        asked = {key: value for table in tables for key, value in table.items() if value is not None}
        try:
            beneath = {"generator": generator_preset(name, asked, recorded), "mil": MIL_FIT}
        except ValueError as error:
            raise_if_problems([str(error)], source)
        chosen = written, overrides, {"preset": name}
        recipe = cls.resolve(beneath, PRESETS[name], *chosen, source=source)
        return (
            cls.resolve(beneath, PRESETS[name], FITTED_HEAD_PRESET, *chosen, source=source)
            if recipe.has_fitted_head
            else recipe
        )

    @property
    def has_fitted_head(self) -> bool:
        """Whether fine-tuning starts from the discriminant. Random features would be no start."""
        return self.discriminant and self.pretrained

    def resolve_classes(self, labels: Iterable[str]) -> tuple[Classes, list[str]]:
        """For a cohort with these labels, and the problems."""
        if self.classes:
            return resolve_multiclass(labels, self.classes, self.exclude)
        return resolve_binary_classes(labels, self.positive, self.negative, self.exclude)

    @property
    def network_names(self) -> list[str]:
        """The backbones and the encoder, each once."""
        return list(dict.fromkeys([*self.backbones, *([self.encoder] if self.encoder else [])]))

    @property
    def caveat_keys(self) -> tuple[str, ...]:
        """The caveats that go wherever this recipe's results go."""
        applies = {"trial": self.preset == "quick", "drawn": self.drawn, "random-start": not self.pretrained}
        return tuple(mark for mark, applying in applies.items() if applying)
