"""A study's arguments, and the cohort that they name."""

from collections.abc import Mapping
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
from wsi_ipf.pathology.recipe.settings import PRESETS
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.study.arms import ARMS, COUNT, FROZEN, MIL
from wsi_ipf.pathology.study.cohort import CheckedCohort, StoredCohort, check_cohort, check_store
from wsi_ipf.pathology.study.covariates import join_covariates
from wsi_ipf.pathology.study.recipe import StudyRecipe, arms_needing_gpu, given_settings, named_arms, names_generator
from wsi_ipf.pathology.study.second_question import (
    FirstStudy,
    StudyArguments,
    explain_inherited_setting,
    with_absolute_path,
)
from wsi_ipf.workflow.artifacts import artifact_kind
from wsi_ipf.workflow.machines import DaskScheduler, Devices

FEATURE_FILE_ARMS = (FROZEN.name, MIL.name, COUNT.name)


@dataclass(frozen=True)
class StudyRequest:
    """A study's arguments."""

    cohort: Path  # a table, a store, or a study whose store is meant
    output: Path
    recipe: StudyRecipe
    labels: Path | str | None = None  # a table of cases and labels, in place of a store's own
    covariates_from: InputPaths = ()  # more tables in which to look for the covariates, joined by case
    features: Path | str | None = None  # a folder of feature files, in place of the slides' pixels
    synthetic: Path | str | None = None  # a store to pretrain on, in place of each fold's generators
    mpp: float | None = None
    skip_failed: bool = False
    different_patients: bool = False
    devices: Devices = None
    scheduler: DaskScheduler = None
    tasks_per_gpu: int | None = 1  # None for as many as there is room for
    needing_gpu: tuple[str, ...] = ()  # the recipe's arms that are left out if there is no GPU
    first: FirstStudy | None = None  # of a second question

    @classmethod
    def of(cls, cohort: Path | str, output: Path | str, arguments: dict[str, Any]) -> "StudyRequest":
        options = {name: value for name, value in arguments.items() if name in cls.__dataclass_fields__}
        settings = {name: value for name, value in arguments.items() if name not in options}
        preset, config = settings.pop("preset", None), settings.pop("config", None)
        given = given_settings(preset, config, settings)
        named = named_arms(given, options.get("synthetic"))
        if first := FirstStudy.open(Path(cohort)):
            labels = Path(options["labels"]) if options.get("labels") else None
            kept = first.kept_settings(given, named, StoredCohort.open(first.path / STORE_DIR, labels).entries)
            settings = _beneath(kept, given, settings)
            preset = given.get("preset", first.recipe.preset)
            first = replace(first, keeps_backbones="backbones" in kept and not {"backbones", "pretrained"} & set(given))
            if kept.get("arms") and "arms" not in given:
                # A received set has the first study's labels, and stands in for its generators.
                if not (labels or options.get("synthetic") or names_generator(given)):
                    options["synthetic"] = first.arguments.synthetic
                named += [name for name in first.recipe.arms if name not in first.arguments.needing_gpu]
        if options.get("features") or holds_features(Path(cohort)) or holds_features(Path(cohort) / STORE_DIR):
            recipe = recipe_for_features(preset, config, settings)
        else:
            recipe = StudyRecipe.load(preset, config, _generator_in(Path(output)), **settings)
        needing_gpu = arms_needing_gpu(recipe.preset, recipe.arms, named)
        return cls(Path(cohort), Path(output), recipe, **options, needing_gpu=needing_gpu, first=first)

    @property
    def for_second_question(self) -> StudyArguments:
        """What the study's manifest records, so that a second question can be asked in the same way."""
        earlier = self.first.arguments.covariate_tables if self.first else ()
        tables = [*as_paths(self.labels or ()), *as_paths(self.covariates_from or ()), *map(Path, earlier)]
        return StudyArguments(
            backbones=tuple(map(with_absolute_path, self.recipe.backbones)),
            encoder=self.recipe.encoder and with_absolute_path(self.recipe.encoder),
            covariate_tables=tuple(dict.fromkeys(str(table.absolute()) for table in tables)),
            synthetic=str(Path(self.synthetic).absolute()) if self.synthetic else None,
            needing_gpu=self.needing_gpu,
        )


def _generator_in(output: Path) -> GanSettings | None:
    """Return the settings of the generators behind the folder's results, if it has any."""
    study = FirstStudy.open(output)
    trained = study and not study.arguments.synthetic and any(arm.synthetic for arm in study.recipe.chosen_arms)
    return study.recipe.generator if study and trained else None


def _beneath(kept: dict[str, Any], given: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Return the options, with each `kept` setting that neither they nor the settings file give."""
    merged = merge_overrides(kept, {key: given[key] for key in kept if key in given})
    return {key: value for key, value in (options | merged).items() if key != "preset"}


def check_request(request: StudyRequest) -> CheckedCohort:
    names, joined = request.recipe.covariates, as_paths(request.covariates_from or ())
    if joined and not names:
        raise InputError("--covariates-from needs the names of the columns to take. Give them with --covariates.")
    cohort = _checked_images(request)
    if any(arm.needs_outlines for arm in request.recipe.chosen_arms):
        outlined = outlines_for_diagnosis(cohort.inspection.sources, request.recipe.findings.ignore, request.cohort)
        cohort = replace(cohort, outlined=outlined)
    if not names:
        return cohort
    own = as_paths(request.labels or ()) if cohort.stored else [request.cohort]
    first = request.first
    earlier = as_paths(first.arguments.covariate_tables) if first else []
    kept_from = first if first and first.recipe.covariates == names else None
    with explain_inherited_setting(kept_from, "To go without its covariates, give --covariates ''."):
        found = join_covariates(
            names, [*own, *joined], cohort.rows, cohort.classes, earlier, request.different_patients
        )
    return replace(
        cohort, covariates=found.covariates, caveats=[*cohort.caveats, *found.caveats], caveat_keys=found.caveat_keys
    )


def _checked_images(request: StudyRequest) -> CheckedCohort:
    require_plausible_mpp(request.mpp)
    if (kind := artifact_kind(request.cohort)) in ("store", "study"):
        if request.features:
            raise InputError(f"--features needs a cohort table, to find each slide's file. {request.cohort} is none.")
        store = request.cohort / STORE_DIR if kind == "study" else request.cohort
        return check_store(store, Path(request.labels) if request.labels else None, request.recipe, request.mpp)
    if request.labels:
        raise InputError(f"--labels is for a store, and {request.cohort} is none. A cohort table has its own labels.")
    features = Path(request.features) if request.features else None
    with ThreadPool() as workers:
        return check_cohort(request.cohort, request.recipe, request.mpp, request.skip_failed, workers, features)


def holds_features(store: Path) -> bool:
    return artifact_kind(store) == "store" and any(entry.features for entry in Store.open(store).entries)


def recipe_for_features(preset: str | None, config: Path | str | None, settings: Mapping[str, Any]) -> StudyRecipe:
    """Its arms are those that need no pixels, unless the settings name others."""
    if settings.get("backbones"):
        raise InputError("Features are encoded already, so --backbones cannot apply. Leave it out.")
    arms = settings.get("arms") or read_preset_and_config(preset, config, PRESETS)[1].get("arms", FEATURE_FILE_ARMS)
    recipe = StudyRecipe.load(preset, config, **{**settings, "arms": arms})
    if refused := [arm.name for arm in recipe.chosen_arms if arm.needs_pixels]:
        possible = ", ".join(arm.name for arm in ARMS.values() if not arm.needs_pixels)
        raise InputError(
            f"Feature files hold no pixels, so these arms cannot run: {', '.join(refused)}. "
            f"Choose --arms from {possible}."
        )
    return recipe
