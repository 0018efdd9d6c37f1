"""A study's settings, with its arms checked."""

import re
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from gan.families import default_family
from wsi_ipf.core.names import canonical
from wsi_ipf.core.settings import chosen_settings, overridden
from wsi_ipf.pathology.recipe.file import commented
from wsi_ipf.pathology.recipe.settings import PRESETS, Recipe
from wsi_ipf.pathology.study.arms import ARMS
from wsi_ipf.pathology.study.arms.arm import Arm
from wsi_ipf.pathology.study.arms.clinical import CLINICAL, CLINICAL_AND_SLIDE, CLINICAL_ARMS
from wsi_ipf.pathology.study.without_gpu import GPU_PRESET, arms_needing_gpu, named_arms


class StudyRecipe(Recipe):
    arms: tuple[str, ...] = Field(
        default=(),
        min_length=1,
        description=f"Of {', '.join(arm.title for arm in ARMS.values())}. "
        f"Without a GPU, {GPU_PRESET} runs those that train networks only if they are named.",
    )

    @model_validator(mode="before")
    @classmethod
    def _with_the_presets_arms(cls, given: dict[str, Any]) -> dict[str, Any]:
        arms = given.get("arms", [arm.name for arm in ARMS.values() if given.get("preset") in arm.presets])
        if given.get("covariates") and isinstance(arms, list | tuple):
            arms = [*arms, *CLINICAL_ARMS]
        return {**given, "arms": arms}

    @field_validator("arms")
    @classmethod
    def _are_known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [name for name in names if name not in ARMS]:
            raise ValueError(f"there is no arm named {' or '.join(unknown)}; choose from {', '.join(ARMS)}")
        return tuple(dict.fromkeys(names))

    @field_validator("covariates")
    @classmethod
    def _are_named_once(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple({canonical(name): name for name in names}.values())

    @model_validator(mode="after")
    def _has_what_its_arms_need(self) -> Self:
        if not self.covariates and set(CLINICAL_ARMS) & set(self.arms):
            raise ValueError("the clinical arms need columns to learn from; name them, as in --covariates age,sex")
        if self.primary == CLINICAL.name:
            raise ValueError("primary gives the overlays and the model, so it must see slides; name clinical+slide")
        return self

    @model_validator(mode="after")
    def _compares_its_own_arms(self) -> Self:
        honest = {arm.name for arm in self.chosen_arms if not arm.leaks}
        if self.comparison and len(honest.intersection(self.comparison)) < 2:
            raise ValueError("comparison must name two of the study's arms, and none that leaks")
        if self.primary and self.primary not in honest:
            raise ValueError(
                f"primary must be one of the study's arms, and none that leaks: {', '.join(sorted(honest))}"
            )
        return self

    @property
    def chosen_arms(self) -> list[Arm]:
        return [ARMS[name] for name in self.arms]

    @property
    def primary_arm(self) -> Arm:
        """Fixed by the settings, never by the results."""
        if self.primary:
            return ARMS[self.primary]
        return min(self.chosen_arms, key=lambda arm: (self.preset not in arm.primary_of, arm.precedence))

    @property
    def primary_comparison(self) -> tuple[str, str] | None:
        """Unless the settings name one: whether synthetic patches help, against the fairest control that is run.

        Without synthetic patches, it is whether the slides add to the covariates.
        """
        tested = [arm for arm in self.chosen_arms if arm.synthetic and not arm.leaks]
        usual = [(arm.name, control) for arm in tested for control in arm.compared_with if control in self.arms]
        if self.covariates:
            usual.append((CLINICAL_AND_SLIDE.name, CLINICAL.name))
        return self.comparison or next(iter(usual), None)


def settings_file(*, preset: str | None = None, config: Path | str | None = None, **settings: Any) -> str:
    """Every setting that a study would use, as TOML to edit and give to `--config`."""
    recipe = StudyRecipe.load(preset, config, **settings)
    text = commented(recipe)
    if not arms_needing_gpu(recipe.preset, recipe.arms, named_arms(given_settings(preset, config, settings))):
        return text
    # Left in force, these two lines would name the arms that a machine without a GPU is to leave out.
    return re.sub(rf'^(?=arms = |model = "{default_family(recipe.preset).name}")', "# ", text, flags=re.MULTILINE)


def given_settings(preset: str | None, config: Path | str | None, settings: dict[str, Any]) -> dict[str, Any]:
    """Return what the settings file and the options say, without the preset's values."""
    written = chosen_settings(preset, config, PRESETS)[1]
    return overridden(written, {**settings, "preset": preset})
