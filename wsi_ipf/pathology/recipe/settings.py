"""The training settings, with their generator and findings tables, and the presets."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter, model_validator

from classify.settings import FitSettings, Normalisation
from gan.families import FAMILIES, GanFamily, ProjectedSettings, default_family
from gan.settings import GanSettings
from wsi_ipf.core.errors import raise_if_problems
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.settings import Settings, read_preset_and_config
from wsi_ipf.experiment.labels import DEFAULT_POSITIVE, MAX_CLASSES, Classes, resolve_binary_classes, resolve_multiclass
from wsi_ipf.pathology.slides.settings import TileSettings

UnoutlinedMode = Literal["auto", "other", "unknown"]

PAPER_PRESET = "paper"
PAPER_BACKBONES = ["densenet121", "vgg16", "vgg19", "inception_v3", "resnet50", "densenet169", "densenet201"]
PAPER_FIT = {"learning_rate": 1e-5, "betas": (0.9, 0.999), "epochs": 50, "cosine_decay": False}
MIL_FIT = {"epochs": 40, "min_steps": 200, "batch": 8, "learning_rate": 5e-4}
# A network whose head is already fitted has little left to learn, and longer training would spoil it.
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
        "blocks": 3,
        "ignore_glass": True,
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
# What `standard` has gained since it was released. A study that was made without them goes on without.
LATER_SETTINGS = ("blocks", "ignore_glass")

_ADAPTERS: dict[type[GanSettings], TypeAdapter[GanSettings]] = {}


def generator_preset(preset: str, requested: Mapping[str, Any], recorded: GanSettings | None = None) -> dict[str, Any]:
    """Return the preset's values for the generator, with the name of its family.

    Args:
        preset: The preset's name.
        requested: The values that the user gave, which may decide the family.
        recorded: The settings of the generators that the output folder holds. If an earlier release made them for this
            same request, that release's values are returned.

    Raises:
        ValueError: The request names no family, and has a key that the chosen one lacks.
    """
    family = _named_family(requested) or _infer_family(requested, preset)
    values = family.preset_values(preset)
    if "images" in requested:  # a length in images replaces the preset's length in epochs
        values.pop("epochs", None)
    earlier_values = values | dict(family.earlier_presets.get(preset, {}))
    if recorded and _reproduces({**earlier_values, **requested}, recorded):
        return earlier_values
    return values


def generator_notices(settings: GanSettings) -> list[str]:
    """Return what a user should know before generators with these settings are trained or used again."""
    if isinstance(settings, ProjectedSettings) and not settings.periodic:
        return [
            "The generator is not periodic, as in earlier releases, and may fail the audit for a fixed pattern. "
            "A new folder, from the cohort table or a store, gets today's recipe."
        ]
    return []


def _reproduces(values: Mapping[str, Any], recorded: GanSettings) -> bool:
    """Return whether the values give the recorded settings. A small store may have lowered the resolution."""
    try:
        return _parse_table({**values, "resolution": recorded.resolution}) == recorded
    except ValueError:  # loading the settings reports it
        return False


def _named_family(table: Mapping[str, Any]) -> GanFamily | None:
    return FAMILIES.get(str(table.get("model")))


def _infer_family(requested: Mapping[str, Any], preset: str) -> GanFamily:
    """Return the preset's family, unless the requested keys or resolution suit only the paper's."""
    family = default_family(preset)
    paper_family = default_family(PAPER_PRESET)
    if not _accepts(family, requested) and _accepts(paper_family, requested):
        family = paper_family
    foreign = sorted(requested.keys() & _foreign_keys(family))
    if foreign and "model" not in requested:
        key = foreign[0]
        owners = " or ".join(other.name for other in FAMILIES.values() if key in other.setting_names)
        raise ValueError(f"generator.{key}: is a setting of {owners}, not of {family.name}; set generator.model")
    return family


def _accepts(family: GanFamily, requested: Mapping[str, Any]) -> bool:
    """Return whether the family supports the requested resolution, and no key belongs to other families alone."""
    if "resolution" in requested and requested["resolution"] not in family.settings.resolutions:
        return False
    return _foreign_keys(family).isdisjoint(requested)


def _foreign_keys(family: GanFamily) -> set[str]:
    """Return the keys that other families have and this one lacks."""
    return {key for other in FAMILIES.values() for key in other.setting_names} - family.setting_names


def _parse_table(table: object) -> GanSettings:
    """Validate a table as the settings of the family that it names.

    Other families' keys are dropped, so that one file can serve several. A key of no family is an error.
    """
    if isinstance(table, GanSettings):
        return table
    if not isinstance(table, Mapping):
        raise ValueError("must be a table of settings")
    family = _named_family(table)
    if not family:
        raise ValueError(f"there is no model named {table.get('model')}; choose from {', '.join(FAMILIES)}")
    foreign = _foreign_keys(family)
    return _type_adapter(family.settings).validate_python({key: table[key] for key in table if key not in foreign})


def _dump_table(settings: GanSettings, info: SerializationInfo) -> Any:
    """Serialise the settings with the fields of their own family, not only those of the base class."""
    return _type_adapter(type(settings)).dump_python(settings, mode="json", exclude_defaults=info.exclude_defaults)


def _type_adapter(settings_type: type[GanSettings]) -> TypeAdapter[GanSettings]:
    """Return pydantic's adapter for a family's settings, which is built only once."""
    if settings_type not in _ADAPTERS:
        _ADAPTERS[settings_type] = TypeAdapter(settings_type)
    return _ADAPTERS[settings_type]


# The type of a pydantic field that holds any family's settings.
GanSettingsField = Annotated[GanSettings, PlainValidator(_parse_table), PlainSerializer(_dump_table)]


def _setting(default: Any, description: str, **constraints: Any) -> Any:
    """Return a pydantic field, whose description the settings file shows."""
    return Field(default=default, description=description, **constraints)


class FindingsSettings(Settings):
    """The settings' `findings` table."""

    unoutlined: UnoutlinedMode = _setting(
        "auto",
        "How to treat tissue outside a slide's outlines. other: as a finding of its own. unknown: as unlabelled. "
        "auto: as other, if much of it resembles no outlined tissue.",
    )
    input_px: int | None = _setting(
        None, "Backbone input size in pixels. If unset, patches keep their stored size.", ge=16, le=1024
    )
    ignore: tuple[str, ...] = _setting((), "Annotation classes in the region files that are not findings.")


class Recipe(Settings):
    """Everything that a settings file can hold. Each command uses the parts that concern it."""

    preset: str = _setting("standard", "quick, standard or paper. It supplies whatever this file leaves out.")
    seed: int = _setting(0, "Random seed of the folds and of all training.", ge=0)
    positive: str = _setting(DEFAULT_POSITIVE, "The positive label, whose probability is reported.")
    negative: tuple[str, ...] = _setting(
        (), "The negative labels. With more than two labels, list each other one here or under exclude."
    )
    classes: tuple[str, ...] = _setting(
        (), "The labels of a multiclass model, in place of positive and negative.", max_length=MAX_CLASSES
    )
    exclude: tuple[str, ...] = _setting((), "Labels to leave out.")
    folds: int = _setting(
        5, "Number of stratified cross-validation folds of cases, unless the table has a fold column.", ge=2
    )
    site_folds: bool = _setting(False, "Keep each site within one fold.")
    repeats: int = _setting(
        1, "Fit every classifier this many times, on the same folds and synthetic patches.", ge=1, le=100
    )
    arms: tuple[str, ...] = ()  # only a study reads and checks this and the next two
    primary: str | None = _setting(
        None, "The arm whose metrics lead the report, and whose model is saved. Choose it before the study."
    )
    comparison: tuple[str, str] | None = _setting(
        None, "The primary comparison: case AUC of the first arm minus the second. Choose it before the study."
    )
    prevalence: float | None = _setting(
        None, "The positive label's share in your clinic, for predictive values. If unset, the cohort's.", gt=0, lt=1
    )
    indeterminate_margin: float = _setting(
        0.2, "A call is indeterminate if its class leads by less: 0.2 is 0.4 to 0.6. Choose it beforehand.", ge=0, lt=1
    )
    covariates: tuple[str, ...] = _setting(
        (), "Clinical columns such as age, sex and fvc. They add the arms clinical and clinical+slide."
    )
    backbones: tuple[str, ...] = _setting(
        ("densenet121",), "timm names, hf-hub: names or files of weights. The first is primary.", min_length=1
    )
    encoder: str | None = _setting(None, "The backbone of the arms that keep theirs frozen, in place of backbones.")
    discriminant: bool = _setting(
        False,
        "Fit the frozen arm as a linear discriminant of patch features, and start fine-tuning from it. If false, that "
        "arm is a regression on each case's mean features, and the paper's head starts from random weights.",
    )
    views: int = _setting(
        1, "Test-time augmentation: the number of flips and rotations whose features are averaged.", ge=1, le=8
    )
    blocks: int = _setting(
        1, "For dinov2-s and dinov2-b: the number of blocks whose mean tokens are concatenated.", ge=1, le=4
    )
    ignore_glass: bool = _setting(
        False, "Average a patch's features over the section alone, and weigh the patch by its share of the section."
    )
    backbone_arguments: dict[str, bool | int | float | str] = _setting(
        {}, "Keyword arguments for timm.create_model, where a model card asks for them: { init_values = 1e-5 }"
    )
    pretrained: bool = _setting(True, "If false, backbones and a generator's critic start from random weights.")
    input_px: int = _setting(224, "Backbone input size in pixels, to which patches are resized.", ge=16, le=1024)
    normalisation: Normalisation = _setting(
        "none", "Stain normalisation: none, macenko or reinhard. It becomes part of the model."
    )
    stain_jitter: float = _setting(
        0.15, "Stain augmentation in training: the largest relative change in each stain's strength.", ge=0, le=0.9
    )
    synthetic_per_class: int = _setting(10_000, "Number of synthetic patches of each class, for pretraining.", ge=1)
    audit: bool = _setting(True, "Audit the generators. Without it, the report draws no conclusion about the GAN.")
    drawn: bool = _setting(False, "Add to every result the caveat that the slides were drawn, not scanned.")
    tiling: TileSettings = _setting(TileSettings(), "Tiling slides into patches.")
    generator: GanSettingsField = _setting(
        generator_preset("standard", {}), "The GAN that generates the synthetic patches.", validate_default=True
    )
    pretrain: FitSettings = _setting(FitSettings(), "Pretraining a classifier on synthetic patches.")
    finetune: FitSettings = _setting(FitSettings(), "Fine-tuning a classifier on real patches.")
    mil: FitSettings = _setting(FitSettings(), "Training attention-based MIL, in which each case is one bag.")
    findings: FindingsSettings = _setting(FindingsSettings(), "Learning findings from the `findings` column.")

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        """Require `classes` to name distinct labels, and to come without `positive` or `negative`."""
        if not self.classes:
            return self
        distinct = set(map(canonical_name, self.classes))
        if len(self.classes) < 2 or len(distinct) < len(self.classes):
            raise ValueError("classes must name two labels or more, each once, as in --classes IPF,NSIP,COP")
        if self.prevalence:
            raise ValueError("prevalence is that of the positive label, so it cannot go with classes")
        if self.negative or self.positive != DEFAULT_POSITIVE:
            raise ValueError("classes takes the place of positive and negative; give one or the other")
        return self

    @classmethod
    def load(
        cls, preset: str | None, config: Path | str | None, recorded: GanSettings | None = None, /, **overrides: Any
    ) -> Self:
        """Combine a preset, a settings file and overrides, each of which takes precedence over those before it.

        Args:
            preset: The preset's name. None gives the one that the file names, or the default.
            config: The path of a settings file, if there is one.
            recorded: The settings of the generators in the output folder, which keep the preset of their release.
            **overrides: Keys of the settings file. A value of None overrides nothing.

        Raises:
            InputError: The file cannot be read, or a setting is unknown or invalid.
        """
        name, file_values, source = read_preset_and_config(preset, config, PRESETS)
        requested = _requested_generator_values(file_values, overrides)
        try:
            base = {"generator": generator_preset(name, requested, recorded), "mil": MIL_FIT}
        except ValueError as error:
            raise_if_problems([str(error)], source)
        user_layers = (file_values, overrides, {"preset": name})
        recipe = cls.resolve(base, PRESETS[name], *user_layers, source=source)
        if recipe.has_fitted_head:
            return cls.resolve(base, PRESETS[name], FITTED_HEAD_PRESET, *user_layers, source=source)
        return recipe

    @property
    def has_fitted_head(self) -> bool:
        """Whether fine-tuning starts from the discriminant. One fitted to random features would be no start."""
        return self.discriminant and self.pretrained

    @property
    def network_names(self) -> list[str]:
        """The names of the backbones and the encoder, each once."""
        names = [*self.backbones, self.encoder] if self.encoder else self.backbones
        return list(dict.fromkeys(names))

    @property
    def caveat_keys(self) -> tuple[str, ...]:
        """The keys of the caveats that go wherever this recipe's results go."""
        conditions = {"trial": self.preset == "quick", "drawn": self.drawn, "random-start": not self.pretrained}
        return tuple(key for key, applies in conditions.items() if applies)

    def resolve_classes(self, labels: Iterable[str]) -> tuple[Classes, list[str]]:
        """Return the classes of a cohort with these labels, and any problems in assigning the labels to them."""
        if self.classes:
            return resolve_multiclass(labels, self.classes, self.exclude)
        return resolve_binary_classes(labels, self.positive, self.negative, self.exclude)


def _requested_generator_values(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the layers' `generator` tables, leaving out the values that are None."""
    requested = {}
    for layer in layers:
        table = layer.get("generator")
        if isinstance(table, Mapping):
            requested.update({key: value for key, value in table.items() if value is not None})
    return requested
