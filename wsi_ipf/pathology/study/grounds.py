"""All that a study's results rest on, for its receipt."""

import os
from collections.abc import Iterable
from pathlib import Path

import classify
import gan
import wsi_ipf
from gan.families import FAMILIES
from wsi_ipf.core.digests import digest
from wsi_ipf.pathology.store.sidecar import find_sidecar
from wsi_ipf.pathology.study.cohort import CheckedCohort
from wsi_ipf.pathology.study.recipe import StudyRecipe, signs_of_gpus
from wsi_ipf.pathology.study.request import StudyRequest
from wsi_ipf.workflow.artifacts import package_versions
from wsi_ipf.workflow.tasks import Task

PACKAGES = (wsi_ipf, gan, classify)


def request_digest(request: StudyRequest, cohort: CheckedCohort, output: Path) -> str:
    """Of the arguments, and of what the checks found in the table, the slides and the regions."""
    sources = [(repr(one), one.row.image, one.regions and one.regions.wkb_hex) for one in cohort.inspection.sources]
    surroundings = str(Path.cwd()), str(output.resolve()), os.environ.get("WSI_IPF_WEIGHTS"), package_versions()
    stored = cohort.stored and (cohort.stored.store.key, repr(cohort.stored.entries), repr(cohort.stored.unread))
    found = repr(cohort.rows), sources, stored, cohort.inspection.failures, sorted(map(str, _sidecars(cohort)))
    outlines = cohort.outlined and list(map(cohort.outlined.digest_of, cohort.outlined.by_image))
    joined = repr(cohort.covariates), cohort.caveats, cohort.caveat_keys
    gpus = signs_of_gpus() if request.needing_gpu else None
    return digest(repr(request), found, outlines, joined, surroundings, gpus)


def files_behind(
    named: Iterable[object], recipe: StudyRecipe, cohort: CheckedCohort, tasks: Iterable[Task]
) -> set[Path]:
    """Those outside the study's folder that the checks do not read: code, weights, and whatever an option names."""
    code = {Path(package.__path__[0]) for package in PACKAGES}
    weights = {path for task in tasks for path in task.files.values()}
    given = {Path(option) for option in named if isinstance(option, Path | str)}
    given |= {Path(name.rpartition("=")[2]).expanduser() for name in recipe.network_names}
    return code | weights | {path.with_name("config.json") for path in weights} | given | _sidecars(cohort)


def is_built_in(recipe: StudyRecipe) -> bool:
    """A change to the user's own arm or family would not be seen."""
    modules = [FAMILIES[recipe.generator.model].trainer_path, *(arm.build.__module__ for arm in recipe.chosen_arms)]
    return all(module.partition(".")[0] in [package.__name__ for package in PACKAGES] for module in modules)


def _sidecars(cohort: CheckedCohort) -> set[Path]:
    one_of_each_folder = {row.path.parent: row.path for row in cohort.rows if row.ready_made}
    return {found for image in one_of_each_folder.values() if (found := find_sidecar(image))}
