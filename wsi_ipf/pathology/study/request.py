"""A study's arguments, and the cohort that they name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gan.settings import GanSettings
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.settings import merge_overrides, read_preset_and_config
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.publisher import STORE_DIR
from wsi_ipf.pathology.cohort.inputs import InputPaths, as_paths, require_plausible_mpp
from wsi_ipf.pathology.findings.outlines import outlines_for_diagnosis
from wsi_ipf.pathology.recipe.settings import LATER_SETTINGS, PRESETS
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.study.arms import ARMS, COUNT, FROZEN, MIL
from wsi_ipf.pathology.study.cohort import CheckedCohort, StoredCohort, check_cohort, check_store
from wsi_ipf.pathology.study.covariates import join_covariates
from wsi_ipf.pathology.study.recipe import (
    StudyRecipe,
    arms_needing_gpu,
    explicit_settings,
    named_arms,
    names_generator,
    with_other_labs,
)
from wsi_ipf.pathology.study.second_question import (
    FirstStudy,
    StudyArguments,
    explain_inherited_setting,
    with_absolute_path,
)
from wsi_ipf.workflow.artifacts import artifact_kind
from wsi_ipf.workflow.machines import DaskScheduler, Devices

FEATURE_FILE_ARMS = (FROZEN.name, MIL.name, COUNT.name)
OTHER_LAB_OPTIONS = ("synthetic", "pool")


@dataclass(frozen=True)
class StudyRequest:
    """A study's arguments, with its settings resolved into a recipe. `run_study` describes the options."""

    cohort: Path  # a table, a store, or a study whose store is meant
    output: Path
    recipe: StudyRecipe
    labels: Path | str | None = None
    covariates_from: InputPaths = ()
    features: Path | str | None = None
    synthetic: Sequence[Path] = ()
    pool: Sequence[Path] = ()
    mpp: float | None = None
    skip_failed: bool = False
    different_patients: bool = False
    devices: Devices = None
    scheduler: DaskScheduler = None
    tasks_per_gpu: int | None = 1
    needing_gpu: tuple[str, ...] = ()  # the recipe's arms that are left out if there is no GPU
    first_study: FirstStudy | None = None  # set if `cohort` is a finished study, whose settings are inherited
    kept_settings: tuple[str, ...] = ()  # those that stay as in the folder's results, and not as in today's preset

    @classmethod
    def from_arguments(cls, cohort: Path | str, output: Path | str, arguments: dict[str, Any]) -> "StudyRequest":
        """Sort the keywords of `run_study` into options, which are fields of this class, and the recipe's settings."""
        cohort = Path(cohort)
        output = Path(output)
        options = {name: value for name, value in arguments.items() if name in cls.__dataclass_fields__}
        settings = {name: value for name, value in arguments.items() if name not in options}
        preset = settings.pop("preset", None)
        config = settings.pop("config", None)
        explicit = explicit_settings(preset, config, settings)
        requested_arms = named_arms(explicit)
        options |= {name: as_paths(options.get(name) or ()) for name in OTHER_LAB_OPTIONS}

        first_study = FirstStudy.open(cohort)
        if first_study:
            inherited = _inherit_settings(first_study, explicit, requested_arms, options.get("labels"))
            settings = _merge_inherited(settings, inherited, explicit)
            preset = explicit.get("preset", first_study.recipe.preset)
            keeps_backbones = "backbones" in inherited and not {"backbones", "pretrained"} & set(explicit)
            first_study = replace(first_study, keeps_backbones=keeps_backbones)
            if inherited.get("arms") and "arms" not in explicit:
                requested_arms += first_study.named_arms
                options |= _inherit_other_labs(first_study, options, explicit)

        kept_settings: dict[str, Any] = {}
        if options.get("features") or _holds_features(cohort) or _holds_features(cohort / STORE_DIR):
            recipe = _load_recipe_for_features(preset, config, settings)
        else:
            published = FirstStudy.open(output)
            recipe = StudyRecipe.load(preset, config, _generator_settings(published), **settings)
            kept_settings = _settings_to_keep(published, recipe, merge_overrides(explicit, settings))
            recipe = recipe.model_copy(update=kept_settings)
        recipe = with_other_labs(recipe, len(options["synthetic"]), len(options["pool"]), explicit)
        needing_gpu = arms_needing_gpu(recipe.preset, recipe.arms, requested_arms)
        options |= {"needing_gpu": needing_gpu, "first_study": first_study, "kept_settings": tuple(kept_settings)}
        return cls(cohort, output, recipe, **options)

    @property
    def inherits_other_labs(self) -> bool:
        """Whether its sets and models are those of the first study."""
        if not self.first_study:
            return False
        first = self.first_study.arguments
        return {*self.synthetic, *self.pool} <= set(as_paths([*first.synthetic, *first.pool]))

    @property
    def inherited_covariate_tables(self) -> list[Path]:
        """The tables in which the first study, if there is one, looked for its covariates."""
        return [Path(table) for table in self.first_study.arguments.covariate_tables] if self.first_study else []

    @property
    def recorded_arguments(self) -> StudyArguments:
        """The arguments that the study's manifest records, so that a second question can inherit them."""
        tables = [*as_paths(self.labels or ()), *as_paths(self.covariates_from or ()), *self.inherited_covariate_tables]
        return StudyArguments(
            backbones=tuple(map(with_absolute_path, self.recipe.backbones)),
            encoder=with_absolute_path(self.recipe.encoder) if self.recipe.encoder else self.recipe.encoder,
            covariate_tables=tuple(dict.fromkeys(str(table.absolute()) for table in tables)),
            synthetic=tuple(str(path.absolute()) for path in self.synthetic),
            pool=tuple(str(path.absolute()) for path in self.pool),
            needing_gpu=self.needing_gpu,
        )


def _inherit_settings(
    first_study: FirstStudy, explicit: Mapping[str, Any], requested_arms: Sequence[str], labels: Path | str | None
) -> dict[str, Any]:
    """Return the first study's settings that still suit its store under the new labels and settings."""
    stored = StoredCohort.open(first_study.path / STORE_DIR, Path(labels) if labels else None)
    return first_study.inherited_settings(explicit, requested_arms, stored.entries)


def _inherit_other_labs(
    first_study: FirstStudy, options: Mapping[str, Any], explicit: Mapping[str, Any]
) -> dict[str, list[Path]]:
    """Return the first study's sets and models, by option. They have its labels, and a set replaces its generators."""
    if options.get("labels") or any(options[name] for name in OTHER_LAB_OPTIONS):
        return {}
    sets = () if names_generator(explicit) else first_study.arguments.synthetic
    return {"synthetic": as_paths(sets), "pool": as_paths(first_study.arguments.pool)}


def _merge_inherited(settings: dict[str, Any], inherited: dict[str, Any], explicit: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword settings, with each inherited one that neither they nor the settings file give."""
    merged = merge_overrides(inherited, {key: explicit[key] for key in inherited if key in explicit})
    return {key: value for key, value in (settings | merged).items() if key != "preset"}


def _settings_to_keep(published: FirstStudy | None, recipe: StudyRecipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that the folder's results were made without, so that a newer preset redoes no work."""
    if not published or published.recipe.preset != recipe.preset:
        return {}
    kept = {}
    for name in LATER_SETTINGS:
        default = StudyRecipe.model_fields[name].default
        if name not in given and getattr(published.recipe, name) == default != getattr(recipe, name):
            kept[name] = default
    return kept


def _generator_settings(study: FirstStudy | None) -> GanSettings | None:
    """Return the settings of the generators behind a study's results, or None if it trained none."""
    if not study or study.arguments.synthetic:
        return None
    return study.recipe.generator if any(arm.synthetic for arm in study.recipe.chosen_arms) else None


def _holds_features(store: Path) -> bool:
    """Return whether the path is a store that was made from feature files."""
    return artifact_kind(store) == "store" and any(entry.features for entry in Store.open(store).entries)


def _load_recipe_for_features(
    preset: str | None, config: Path | str | None, settings: Mapping[str, Any]
) -> StudyRecipe:
    """Load the recipe of a study of feature files, whose default arms are those that need no pixels."""
    if settings.get("backbones"):
        raise InputError("Features are encoded already, so --backbones cannot apply. Leave it out.")
    _, file_settings, _ = read_preset_and_config(preset, config, PRESETS)
    arms = settings.get("arms") or file_settings.get("arms", FEATURE_FILE_ARMS)
    recipe = StudyRecipe.load(preset, config, **{**settings, "arms": arms})
    if pixel_arms := [arm.name for arm in recipe.chosen_arms if arm.needs_pixels]:
        possible = ", ".join(arm.name for arm in ARMS.values() if not arm.needs_pixels)
        raise InputError(
            f"Feature files hold no pixels, so these arms cannot run: {', '.join(pixel_arms)}. "
            f"Choose --arms from {possible}."
        )
    return recipe


def check_request(request: StudyRequest) -> CheckedCohort:
    """Check the request's images, and read the outlines and covariates that its arms need. Nothing is written."""
    if as_paths(request.covariates_from or ()) and not request.recipe.covariates:
        raise InputError("--covariates-from needs the names of the columns to take. Give them with --covariates.")
    cohort = _check_images(request)
    if any(arm.needs_outlines for arm in request.recipe.chosen_arms):
        outlines = outlines_for_diagnosis(cohort.inspection.sources, request.recipe.findings.ignore, request.cohort)
        cohort = replace(cohort, outlines=outlines)
    return _add_covariates(cohort, request) if request.recipe.covariates else cohort


def _add_covariates(cohort: CheckedCohort, request: StudyRequest) -> CheckedCohort:
    """Return the cohort with the recipe's covariates, and the caveats of joining them to its cases."""
    names = request.recipe.covariates
    label_tables = as_paths(request.labels or ()) if cohort.stored else [request.cohort]
    tables = [*label_tables, *as_paths(request.covariates_from or ())]
    first_study = request.first_study
    inherited_from = first_study if first_study and first_study.recipe.covariates == names else None
    with explain_inherited_setting(inherited_from, "To go without its covariates, give --covariates ''."):
        joined = join_covariates(
            names, tables, cohort.rows, cohort.classes, request.inherited_covariate_tables, request.different_patients
        )
    caveats = [*cohort.caveats, *joined.caveats]
    return replace(cohort, covariates=joined.covariates, caveats=caveats, caveat_keys=joined.caveat_keys)


def _check_images(request: StudyRequest) -> CheckedCohort:
    """Check the cohort as a store or as a table, whichever it is."""
    require_plausible_mpp(request.mpp)
    kind = artifact_kind(request.cohort)
    if kind in ("store", "study"):
        if request.features:
            raise InputError(f"--features needs a cohort table, to find each slide's file. {request.cohort} is none.")
        store = request.cohort / STORE_DIR if kind == "study" else request.cohort
        return check_store(store, Path(request.labels) if request.labels else None, request.recipe, request.mpp)
    if request.labels:
        raise InputError(f"--labels is for a store, and {request.cohort} is none. A cohort table has its own labels.")
    features = Path(request.features) if request.features else None
    with ThreadPool() as workers:
        return check_cohort(request.cohort, request.recipe, request.mpp, request.skip_failed, workers, features)
