"""What a second question keeps of the study that it is put to: its arms and settings, unless others are given."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical_name
from wsi_ipf.experiment.results import MODEL_DIR
from wsi_ipf.pathology.recipe.settings import PRESETS
from wsi_ipf.pathology.store import Entry
from wsi_ipf.pathology.study.arms import ARMS, CLINICAL_ARMS
from wsi_ipf.pathology.study.recipe import StudyRecipe, arms_needing_gpu, named_arms
from wsi_ipf.workflow.artifacts import Artifact, Record, artifact_kind

if TYPE_CHECKING:
    from wsi_ipf.experiment.backbones import Backbone

ARGUMENTS_KEY = "arguments"  # their key among the settings in a study's manifest
# The settings that a preset decides, and those that go with its arms and its backbones.
PRESET_SETTINGS = {"arms", "primary", "comparison", "generator", "backbone_arguments"}.union(*PRESETS.values())


class StudyArguments(Record):
    """What a study was given beyond the settings that its report shows. Its paths are absolute."""

    backbones: tuple[str, ...] = ()  # the report shows a file of weights by its name alone
    encoder: str | None = None
    covariate_tables: tuple[str, ...] = ()
    synthetic: str | None = None
    needing_gpu: tuple[str, ...] = ()  # the arms that nobody named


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
        """Return None unless the folder holds a study's results."""
        if artifact_kind(path) != "study" or not (artifact := Artifact.open(path)).settings:
            return None
        # A setting that is newer than the study takes its declared default, which is how that study behaved.
        recipe = artifact.settings_as(StudyRecipe)
        if arguments := artifact.settings_as(RecordedSettings).arguments:
            return cls(path, recipe, arguments)
        usual = StudyRecipe.load(recipe.preset, None, covariates=recipe.covariates).arms
        unnamed = arms_needing_gpu(
            recipe.preset, usual, named_arms(recipe.model_dump(include={"primary", "comparison"}))
        )
        needing_gpu = unnamed if recipe.arms == usual else ()
        return cls(
            path, recipe, StudyArguments(backbones=recipe.backbones, encoder=recipe.encoder, needing_gpu=needing_gpu)
        )

    def kept_settings(self, given: Mapping[str, Any], named: Sequence[str], entries: Sequence[Entry]) -> dict[str, Any]:
        """Return the study's settings, less those that the `given` ones make obsolete.

        `named` are the arms that the second question asks for, and `entries` are its images, under its labels.
        """
        kept = self.recipe.model_dump(mode="json", exclude={"tiling", "positive", "negative", "classes", "exclude"})
        kept |= {"backbones": self.arguments.backbones, "encoder": self.arguments.encoder}
        kept |= self._kept_question(given, {canonical_name(entry.label) for entry in entries})
        kept |= self._kept_arms(given, named)
        obsolete = self._obsolete(given)
        if any(entry.fold for entry in entries):
            obsolete.add("site_folds")
        if any(entry.features for entry in entries):
            obsolete |= {"backbones", "pretrained"}
        if isinstance(generator := given.get("generator"), Mapping) and "images" in generator:
            kept["generator"].pop("epochs", None)
        return {key: value for key, value in kept.items() if key not in obsolete}

    def _obsolete(self, given: Mapping[str, Any]) -> set[str]:
        """Return the settings that were chosen to suit one that now has another value."""
        recipe, obsolete = self.recipe, set[str]()
        if given.get("preset", recipe.preset) != recipe.preset:
            obsolete |= PRESET_SETTINGS | {"pretrained"}
        if given.get("backbones", self.arguments.backbones) not in (self.arguments.backbones, [*recipe.backbones]):
            obsolete |= {"backbone_arguments", "pretrained"}
        if any(given.get(key, getattr(recipe, key)) != getattr(recipe, key) for key in ("discriminant", "pretrained")):
            obsolete |= {"pretrain", "finetune"}
        generator = given.get("generator")
        if isinstance(generator, Mapping) and generator.get("model", recipe.generator.model) != recipe.generator.model:
            obsolete.add("generator")
        return obsolete

    def _kept_question(self, given: Mapping[str, Any], labels: Collection[str]) -> dict[str, Any]:
        """Return how the study placed its labels, for those that are still there and that are not placed anew."""
        anew = {
            canonical_name(str(label))
            for key in ("positive", "negative", "classes", "exclude")
            for label in (given[key] if isinstance(given.get(key), list | tuple) else [given.get(key, "")])
        }

        def still_placed(names: Sequence[str]) -> list[str]:
            return [name for name in names if canonical_name(name) in labels and canonical_name(name) not in anew]

        kept: dict[str, Any] = {"exclude": still_placed(self.recipe.exclude)}
        if given.get("positive") or given.get("classes"):
            return kept
        if not self.recipe.classes:
            return kept | {"positive": self.recipe.positive, "negative": still_placed(self.recipe.negative)}
        classes = still_placed(self.recipe.classes)
        return kept if given.get("negative") or len(classes) < 2 else kept | {"classes": classes}

    def _kept_arms(self, given: Mapping[str, Any], named: Sequence[str]) -> dict[str, Any]:
        """Return the arms, the covariates, and the primary arm and comparison if their arms still run."""
        if "arms" in given:
            arms = [name for name in named if isinstance(given["arms"], list | tuple) and name in given["arms"]]
            covariates = self.recipe.covariates if set(arms) & set(CLINICAL_ARMS) else ()
        else:  # a store holds no outlines
            arms = [name for name in dict.fromkeys([*self.recipe.arms, *named]) if not ARMS[name].needs_outlines]
            covariates = self.recipe.covariates
        running = [name for name in arms if name not in CLINICAL_ARMS]
        if given.get("covariates", covariates):
            running += CLINICAL_ARMS
        primary, comparison = self.recipe.primary, self.recipe.comparison or ()
        return {
            "arms": running or None,
            "covariates": covariates,
            "primary": primary if primary in running else None,
            "comparison": comparison if comparison and set(comparison) <= set(running) else None,
        }

    def notice(self, recipe: StudyRecipe) -> str:
        """Return what the plan says of the settings that were kept."""
        sentences = [f"Arms and settings that are not given are those of {self.path}."]
        if lost := [name for name in self.recipe.arms if ARMS[name].needs_outlines and name not in recipe.arms]:
            sentences.append(f"Its {lost[0]} arm is left out, as that needs the cohort table.")
        return " ".join(sentences)

    def require_same_weights(self, backbones: Collection["Backbone"]) -> None:
        """Refuse a kept backbone whose name now stands for other weights than those of the study's model."""
        model = self.path / MODEL_DIR
        used = Artifact.open(model).settings.get("backbone") if artifact_kind(model) else None
        for backbone in backbones:
            if used and backbone.settings.name == used["name"] and backbone.settings.weights != used["weights"]:
                raise InputError(f"{model}: was made with other weights than those now found for {used['name']}.")


@contextmanager
def explain_inherited_setting(first: FirstStudy | None, remedy: str) -> Iterator[None]:
    """Add to an error that the setting behind it comes from the first study, if there is one."""
    try:
        yield
    except InputError as error:
        if first:
            error.postscript = f"A second question keeps the settings of {first.path}. {remedy}"
        raise


def with_absolute_path(backbone: str) -> str:
    """Return the backbone's name in a form that finds its file of weights from any working directory."""
    architecture, sign, location = backbone.rpartition("=")
    file = Path(location).expanduser()
    return f"{architecture}{sign}{file.absolute()}" if file.exists() else backbone
