"""A study's settings, and which of its arms run without a GPU."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from gan.families import default_family
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json
from wsi_ipf.core.names import canonical_name, join_names
from wsi_ipf.core.settings import merge_overrides, read_preset_and_config
from wsi_ipf.experiment.results import METRICS_JSON
from wsi_ipf.pathology.recipe.config_file import format_settings_file
from wsi_ipf.pathology.recipe.settings import PRESETS, Recipe
from wsi_ipf.pathology.study.arms import (
    ARMS,
    CLINICAL,
    CLINICAL_AND_SLIDE,
    CLINICAL_ARMS,
    FROZEN,
    FROZEN_ALONE,
    GAN,
    REAL_LONG,
    Arm,
)
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.machines import Machines

GPU_PRESET = "standard"  # the preset whose arms depend on whether there is a GPU


class StudyRecipe(Recipe):
    """A recipe whose arms are checked against the registry, and default to the preset's."""

    arms: tuple[str, ...] = Field(
        default=(),
        min_length=1,
        description=f"Any of {', '.join(arm.title for arm in ARMS.values())}. "
        f"Without a GPU, {GPU_PRESET} runs those that train networks only if they are named.",
    )

    @model_validator(mode="before")
    @classmethod
    def _add_default_arms(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Use the preset's arms if none are given, and add those that covariates or a comparison call for."""
        preset_arms = [arm.name for arm in ARMS.values() if values.get("preset") in arm.presets]
        arms = values.get("arms", preset_arms)
        if values.get("covariates") and isinstance(arms, list | tuple):
            arms = [*arms, *CLINICAL_ARMS]
        if FROZEN_ALONE.name in named_arms(values) and isinstance(arms, list | tuple):
            arms = [*arms, FROZEN_ALONE.name]
        return {**values, "arms": arms}

    @field_validator("arms")
    @classmethod
    def _check_arm_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [name for name in names if name not in ARMS]:
            raise ValueError(f"there is no arm named {' or '.join(unknown)}; choose from {', '.join(ARMS)}")
        return tuple(dict.fromkeys(names))

    @field_validator("covariates")
    @classmethod
    def _deduplicate_covariates(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple({canonical_name(name): name for name in names}.values())

    @model_validator(mode="after")
    def _check_clinical_arms(self) -> Self:
        if not self.covariates and set(CLINICAL_ARMS) & set(self.arms):
            raise ValueError("the clinical arms need columns to learn from; name them, as in --covariates age,sex")
        if self.primary == CLINICAL.name:
            raise ValueError("primary gives the overlays and the model, so it must see slides; name clinical+slide")
        return self

    @model_validator(mode="after")
    def _check_frozen_alone(self) -> Self:
        if FROZEN_ALONE.name in self.arms and FROZEN.name not in self.arms:
            raise ValueError(f"{FROZEN_ALONE.name} is the control of {FROZEN.name}; add that to the arms")
        return self

    @model_validator(mode="after")
    def _check_primary_and_comparison(self) -> Self:
        sound_arms = {arm.name for arm in self.chosen_arms if not arm.leaks}
        if self.comparison and len(sound_arms.intersection(self.comparison)) < 2:
            raise ValueError("comparison must name two of the study's arms, and none that leaks")
        if self.primary and self.primary not in sound_arms:
            raise ValueError(
                f"primary must be one of the study's arms, and none that leaks: {', '.join(sorted(sound_arms))}"
            )
        return self

    @property
    def chosen_arms(self) -> list[Arm]:
        """The arms that `arms` names."""
        return [ARMS[name] for name in self.arms]

    @property
    def primary_arm(self) -> Arm:
        """The arm that gives the headline result. The settings fix it, and the results never do."""
        if self.primary:
            return ARMS[self.primary]
        if FROZEN_ALONE.name in self.arms:
            return FROZEN
        return min(self.chosen_arms, key=lambda arm: (self.preset not in arm.primary_of, arm.precedence))

    @property
    def primary_comparison(self) -> tuple[str, str] | None:
        """The two arms whose difference the study tests, or None if it tests none.

        Unless the settings name them, they show the first of these that applies: whether other labs' sets or models
        help; whether pretraining on synthetic patches does, against the fairest control that is run; and whether the
        slides add to the covariates.
        """
        tested = [arm for arm in self.chosen_arms if arm.synthetic and not arm.leaks]
        pairs = [(arm.name, control) for arm in (FROZEN, *tested) for control in arm.compared_with]
        default_pairs = [(arm, control) for arm, control in pairs if control in self.arms]
        if self.covariates:
            default_pairs.append((CLINICAL_AND_SLIDE.name, CLINICAL.name))
        return self.comparison or next(iter(default_pairs), None)


def with_other_labs(recipe: StudyRecipe, sets: int, models: int, explicit: Mapping[str, Any]) -> StudyRecipe:
    """Return the recipe with the arms that serve the other labs' sets and models, or raise `InputError` if none can.

    Args:
        recipe: The study's settings.
        sets: The number of synthetic sets.
        models: The number of models to pool.
        explicit: The settings that the user gave. Arms that they name are neither dropped nor added to.
    """
    arms = list(recipe.arms)
    if not (sets or models):
        if FROZEN_ALONE.name in arms:
            raise InputError(f"The arm {FROZEN_ALONE.name} is a control for --synthetic or --pool. Give one of those.")
        return recipe
    if sets and any(arm.leaks for arm in recipe.chosen_arms):
        raise InputError("--synthetic needs an arm that learns from it, such as frozen or gan, and none that leaks.")
    if sets > 1:
        if GAN.name in named_arms(explicit):
            raise InputError("The gan arm is pretrained on one set. Give --synthetic once, or leave that arm out.")
        arms = [name for name in arms if name not in (GAN.name, REAL_LONG.name) or name in named_arms(explicit)]
    needs_frozen = models or GAN.name not in arms
    if needs_frozen and FROZEN.name not in arms:
        if "arms" in explicit:
            option, arm = ("--pool", FROZEN.name) if models else ("--synthetic", "frozen or gan")
            raise InputError(f"{option} needs an arm that learns from it. Add {arm} to --arms.")
        arms.append(FROZEN.name)
    if FROZEN.name in arms and FROZEN_ALONE.name not in arms:
        arms.insert(arms.index(FROZEN.name) + 1, FROZEN_ALONE.name)
    return recipe.model_copy(update={"arms": tuple(arms)})


def settings_file(*, preset: str | None = None, config: Path | str | None = None, **settings: Any) -> str:
    """Return every setting that a study would use, as commented TOML to edit and give to `--config`.

    Args:
        preset: The preset whose values are written.
        config: A TOML file of settings, which override the preset's.
        **settings: Keys of the settings file, with its tables as dicts. They override both.

    Returns:
        The text of the file.

    Raises:
        InputError: If a setting is unknown or invalid.
    """
    recipe = StudyRecipe.load(preset, config, **settings)
    text = format_settings_file(recipe)
    requested_arms = named_arms(explicit_settings(preset, config, settings))
    if not arms_needing_gpu(recipe.preset, recipe.arms, requested_arms):
        return text
    # Left in force, these two lines would name the arms that a machine without a GPU is to leave out.
    return re.sub(rf'^(?=arms = |model = "{default_family(recipe.preset).name}")', "# ", text, flags=re.MULTILINE)


def explicit_settings(preset: str | None, config: Path | str | None, settings: dict[str, Any]) -> dict[str, Any]:
    """Return what the settings file and the options say, without the preset's values."""
    _, file_settings, _ = read_preset_and_config(preset, config, PRESETS)
    return merge_overrides(file_settings, {**settings, "preset": preset})


def named_arms(explicit: Mapping[str, Any]) -> list[str]:
    """Return the arms that the user's settings ask for, by name or through an option that serves only them.

    The gan arm brings its controls, without which its result would say nothing.
    """
    named = [explicit.get("primary")]
    for key in ("arms", "comparison"):
        if isinstance(explicit.get(key), list | tuple):
            named += explicit[key]
    if names_generator(explicit):
        named.append(GAN.name)
    if GAN.name in named:
        named += GAN.compared_with
    return [name for name in ARMS if name in named]


def names_generator(explicit: Mapping[str, Any]) -> bool:
    """Return whether the settings choose a family of generators."""
    return isinstance(explicit.get("generator"), Mapping) and "model" in explicit["generator"]


def arms_needing_gpu(preset: str, arms: Sequence[str], named: Collection[str]) -> tuple[str, ...]:
    """Return those of a study's arms that run only if there is a GPU."""
    if preset != GPU_PRESET:
        return ()
    return tuple(name for name in arms if ARMS[name].trains_network and name not in named)


def arms_to_leave_out(needing_gpu: Sequence[str], machines: Machines, output: Path) -> tuple[str, ...]:
    """Return the arms that these machines do not run. One whose results are in `output` already stays."""
    if machines.scheduler or set(machines.devices) != {"cpu"}:
        return ()
    published = _published_arms(output)
    return tuple(name for name in needing_gpu if name not in published)


def _published_arms(output: Path) -> Collection[str]:
    """Return the arms of the folder's results, unless another preset made those."""
    settings = Artifact.open(output).settings if artifact_kind(output) == "study" else {}
    if settings:
        return settings["arms"] if settings["preset"] == GPU_PRESET else ()
    if not (output / METRICS_JSON).is_file():
        return ()
    metrics = read_json(output / METRICS_JSON)  # the manifest was lost, or the last run was stopped as it published
    return () if "trial" in metrics.get("marks", ()) else [run.get("arm") for run in metrics.get("results", ())]


def left_out_notice(left_out: Sequence[str], arms: Sequence[str]) -> str:
    """Return the sentences that say which arms were left out for want of a GPU. `arms` are those that run."""
    every_arm = ",".join(name for name in ARMS if name in {*left_out, *arms})
    return (
        f"No GPU is in use, so the arms that train networks are left out: {join_names(left_out, before_last=' and ')}. "
        "On a CPU they can take weeks. To add them, run the same command on a machine with a GPU, or name them with "
        f"--arms {every_arm}. Finished work is kept."
    )
