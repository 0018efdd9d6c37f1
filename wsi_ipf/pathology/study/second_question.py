"""A second question: a study whose cohort is the folder of a finished, first study.

It reuses the first study's store and features, and inherits its arms and settings wherever none are given.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical_name
from wsi_ipf.experiment.results import MODEL_DIR
from wsi_ipf.pathology.recipe.settings import PRESETS
from wsi_ipf.pathology.store import Entry
from wsi_ipf.pathology.study.arms import ARMS, CLINICAL_ARMS, FROZEN_ALONE
from wsi_ipf.pathology.study.recipe import StudyRecipe, arms_needing_gpu, named_arms
from wsi_ipf.workflow.artifacts import Artifact, Record, artifact_kind

if TYPE_CHECKING:
    from wsi_ipf.experiment.backbones import Backbone

ARGUMENTS_KEY = "arguments"  # their key among the settings in a study's manifest
# The settings that a preset decides, and those that go with its arms and its backbones.
PRESET_SETTINGS = {"arms", "primary", "comparison", "generator", "backbone_arguments"}.union(*PRESETS.values())


def _as_tuple(recorded: object) -> object:
    """Return recorded paths as a tuple. A study that could take only one set recorded its path, or None."""
    return (recorded,) if isinstance(recorded, str) else recorded or ()


class StudyArguments(Record):
    """The arguments that a study was given beyond the settings that its report shows. Paths are absolute."""

    backbones: tuple[str, ...] = ()  # the report shows a file of weights by its name alone
    encoder: str | None = None
    covariate_tables: tuple[str, ...] = ()
    synthetic: Annotated[tuple[str, ...], BeforeValidator(_as_tuple)] = ()
    pool: tuple[str, ...] = ()
    needing_gpu: tuple[str, ...] = ()  # the arms that the user did not name, which run only if there is a GPU


class RecordedSettings(Record):
    """The part of a study's settings that holds its arguments. Earlier releases recorded none."""

    arguments: StudyArguments | None = None


@dataclass(frozen=True)
class FirstStudy:
    """A finished study whose folder is given in place of a cohort table."""

    path: Path
    recipe: StudyRecipe
    arguments: StudyArguments
    keeps_backbones: bool = True  # the second question names no others

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """Open a finished study, or return None if the folder holds no study's results."""
        if artifact_kind(path) != "study":
            return None
        artifact = Artifact.open(path)
        if not artifact.settings:
            return None
        # A setting that is newer than the study takes its declared default, which is how that study behaved.
        recipe = artifact.settings_as(StudyRecipe)
        arguments = artifact.settings_as(RecordedSettings).arguments
        return cls(path, recipe, arguments or _infer_arguments(recipe))

    @property
    def named_arms(self) -> list[str]:
        """The study's arms that run with or without a GPU."""
        return [name for name in self.recipe.arms if name not in self.arguments.needing_gpu]

    def inherited_settings(
        self, explicit: Mapping[str, Any], requested_arms: Sequence[str], entries: Sequence[Entry]
    ) -> dict[str, Any]:
        """Return the study's settings, less those that the second question makes obsolete.

        Args:
            explicit: The settings that the second question gives.
            requested_arms: The arms that those settings ask for.
            entries: The store's images, under the second question's labels.
        """
        inherited = self.recipe.model_dump(
            mode="json", exclude={"tiling", "positive", "negative", "classes", "exclude"}
        )
        inherited |= {"backbones": self.arguments.backbones, "encoder": self.arguments.encoder}
        inherited |= self._inherited_classes(explicit, {canonical_name(entry.label) for entry in entries})
        inherited |= self._inherited_arms(explicit, requested_arms)
        obsolete = self._obsolete_settings(explicit)
        if any(entry.fold for entry in entries):
            obsolete.add("site_folds")
        if any(entry.features for entry in entries):
            obsolete |= {"backbones", "pretrained"}
        generator = explicit.get("generator")
        if isinstance(generator, Mapping) and "images" in generator:
            inherited["generator"].pop("epochs", None)
        return {key: value for key, value in inherited.items() if key not in obsolete}

    def _obsolete_settings(self, explicit: Mapping[str, Any]) -> set[str]:
        """Return the settings that were chosen to suit one that now has another value."""
        recipe = self.recipe
        obsolete: set[str] = set()
        if explicit.get("preset", recipe.preset) != recipe.preset:
            obsolete |= PRESET_SETTINGS | {"pretrained"}
        if explicit.get("backbones", self.arguments.backbones) not in (self.arguments.backbones, [*recipe.backbones]):
            obsolete |= {"backbone_arguments", "pretrained"}
        if any(
            explicit.get(key, getattr(recipe, key)) != getattr(recipe, key) for key in ("discriminant", "pretrained")
        ):
            obsolete |= {"pretrain", "finetune"}
        generator = explicit.get("generator")
        if isinstance(generator, Mapping) and generator.get("model", recipe.generator.model) != recipe.generator.model:
            obsolete.add("generator")
        return obsolete

    def _inherited_classes(self, explicit: Mapping[str, Any], labels: Collection[str]) -> dict[str, Any]:
        """Return the study's classes, less the labels that are gone or that are now assigned otherwise."""
        reassigned: set[str] = set()
        for key in ("positive", "negative", "classes", "exclude"):
            value = explicit.get(key, "")
            names = value if isinstance(value, list | tuple) else [value]
            reassigned.update(canonical_name(str(name)) for name in names)

        def remaining(names: Sequence[str]) -> list[str]:
            return [name for name in names if canonical_name(name) in labels and canonical_name(name) not in reassigned]

        inherited: dict[str, Any] = {"exclude": remaining(self.recipe.exclude)}
        if explicit.get("positive") or explicit.get("classes"):
            return inherited
        if not self.recipe.classes:
            return inherited | {"positive": self.recipe.positive, "negative": remaining(self.recipe.negative)}
        classes = remaining(self.recipe.classes)
        if explicit.get("negative") or len(classes) < 2:
            return inherited
        return inherited | {"classes": classes}

    def _inherited_arms(self, explicit: Mapping[str, Any], requested_arms: Sequence[str]) -> dict[str, Any]:
        """Return the arms, the covariates, and the primary arm and comparison if their arms still run."""
        if "arms" in explicit:
            listed = explicit["arms"] if isinstance(explicit["arms"], list | tuple) else ()
            arms = [name for name in requested_arms if name in listed]
            covariates = self.recipe.covariates if set(arms) & set(CLINICAL_ARMS) else ()
        else:  # a store holds no outlines
            kept = [name for name in self.recipe.arms if name != FROZEN_ALONE.name]  # it comes with the other labs
            candidates = dict.fromkeys([*kept, *requested_arms])
            arms = [name for name in candidates if not ARMS[name].needs_outlines]
            covariates = self.recipe.covariates
        running = [name for name in arms if name not in CLINICAL_ARMS]
        if explicit.get("covariates", covariates):
            running += CLINICAL_ARMS
        primary = self.recipe.primary
        comparison = self.recipe.comparison or ()
        return {
            "arms": running or None,
            "covariates": covariates,
            "primary": primary if primary in running else None,
            "comparison": comparison if comparison and set(comparison) <= set(running) else None,
        }

    def notice(self, recipe: StudyRecipe) -> str:
        """Return the sentences that tell the user what was inherited."""
        sentences = [f"Arms and settings that are not given are those of {self.path}."]
        if lost := [name for name in self.recipe.arms if ARMS[name].needs_outlines and name not in recipe.arms]:
            sentences.append(f"Its {lost[0]} arm is left out, as that needs the cohort table.")
        return " ".join(sentences)

    def require_same_weights(self, backbones: Collection["Backbone"]) -> None:
        """Refuse an inherited backbone whose name now stands for other weights than in the study's model."""
        model = self.path / MODEL_DIR
        used = Artifact.open(model).settings.get("backbone") if artifact_kind(model) else None
        for backbone in backbones:
            if used and backbone.settings.name == used["name"] and backbone.settings.weights != used["weights"]:
                raise InputError(f"{model}: was made with other weights than those now found for {used['name']}.")


def _infer_arguments(recipe: StudyRecipe) -> StudyArguments:
    """Return the arguments of a study from a release that recorded none, as far as its recipe shows them."""
    preset_arms = StudyRecipe.load(recipe.preset, None, covariates=recipe.covariates).arms
    needing_gpu: tuple[str, ...] = ()
    if recipe.arms == preset_arms:
        requested_arms = named_arms(recipe.model_dump(include={"primary", "comparison"}))
        needing_gpu = arms_needing_gpu(recipe.preset, preset_arms, requested_arms)
    return StudyArguments(backbones=recipe.backbones, encoder=recipe.encoder, needing_gpu=needing_gpu)


@contextmanager
def explain_inherited_setting(first_study: FirstStudy | None, remedy: str) -> Iterator[None]:
    """Add to an error that the setting behind it comes from the first study, if there is one."""
    try:
        yield
    except InputError as error:
        if first_study:
            error.postscript = f"A second question keeps the settings of {first_study.path}. {remedy}"
        raise


def with_absolute_path(backbone: str) -> str:
    """Return the backbone's name in a form that finds its file of weights from any working directory."""
    architecture, separator, location = backbone.rpartition("=")
    file = Path(location).expanduser()
    return f"{architecture}{separator}{file.absolute()}" if file.exists() else backbone
