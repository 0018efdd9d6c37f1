"""From a table of slides to a report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from wsi_ipf.errors import InputError, refuse
from wsi_ipf.models.settings import LEAKING_ARM, Recipe
from wsi_ipf.progress import SILENT, Reporter
from wsi_ipf.slides.tiler import Workers
from wsi_ipf.study.checks import Cohort, check_cohort, require_separate_patients
from wsi_ipf.tiling.inputs import require_plausible_mpp
from wsi_ipf.tiling.tile import Tiled, update_store
from wsi_ipf.workflow.artifacts import Artifact, claimed
from wsi_ipf.workflow.machines import Devices, Machines, Scheduler
from wsi_ipf.workflow.runner import open_runner

if TYPE_CHECKING:
    from wsi_ipf.results import Results
    from wsi_ipf.study.forecast import Forecast
    from wsi_ipf.study.plan import Plan

STORE, WORK = "store", "work"
NAMES = (STORE, WORK, "model", "cases.csv", "patches.csv", "metrics.json", "report.html", "overlays")


class Planned(NamedTuple):
    plan: "Plan"
    machines: Machines
    left_out: list[str]
    marks: list[str]
    folds: str  # how they were made


def tile_study(
    cohort: Path | str,
    output: Path | str,
    *,
    preset: str | None = None,
    config: Path | str | None = None,
    mpp: float | None = None,
    skip_failed: bool = False,
    scheduler: Scheduler = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> Tiled:
    """The study's checks and tiling alone, so that its quality page can be read before any training."""
    recipe = Recipe.load(preset, config, **settings)
    checked = _checked(Path(cohort), recipe, mpp, skip_failed)
    with claimed(Path(output), "study", NAMES):
        return _tiled(Path(cohort), Path(output), checked, recipe, skip_failed, reporter, scheduler)


def run_study(
    cohort: Path | str,
    output: Path | str,
    *,
    devices: Devices = None,
    scheduler: Scheduler = None,
    reporter: Reporter = SILENT,
    **arguments: Any,
) -> "Results":
    """Cross-validate by case, with and without synthetic pretraining. A rerun skips what is finished.

    `arguments` are `preset`, `config`, `mpp`, `skip_failed`, `different_patients` and keys of the settings file.
    """
    with _planned(Path(cohort), Path(output), devices, scheduler, reporter, **arguments) as study:
        from wsi_ipf.study.forecast import announce, forecast
        from wsi_ipf.study.publish import publish

        work = Path(output) / WORK
        if reporter is not SILENT:
            announce(study.plan, forecast(study.plan, work, study.machines), study.machines, reporter)
        with open_runner(work, study.machines, reporter) as runner:
            runner.run(study.plan.goals)
        return publish(Path(output), study.plan, runner, study.left_out, study.marks, study.folds, reporter)


def plan_study(
    cohort: Path | str,
    output: Path | str,
    *,
    devices: Devices = None,
    scheduler: Scheduler = None,
    reporter: Reporter = SILENT,
    **arguments: Any,
) -> "Forecast":
    """What `run_study` would still do, and its time and disk. It tiles, as those depend on the patches."""
    with _planned(Path(cohort), Path(output), devices, scheduler, reporter, **arguments) as study:
        from wsi_ipf.study.forecast import announce, forecast

        found = forecast(study.plan, Path(output) / WORK, study.machines)
        announce(study.plan, found, study.machines, reporter, each_task=True)
        return found


@contextmanager
def _planned(
    table: Path,
    output: Path,
    devices: Devices,
    scheduler: Scheduler,
    reporter: Reporter,
    preset: str | None = None,
    config: Path | str | None = None,
    mpp: float | None = None,
    skip_failed: bool = False,
    different_patients: bool = False,
    **settings: Any,
) -> Iterator[Planned]:
    recipe = Recipe.load(preset, config, **settings)
    checked = _checked(table, recipe, mpp, skip_failed)

    # Loading torch takes seconds, so the table's problems come first.
    from wsi_ipf.audit.measure import find_encoder
    from wsi_ipf.models.classifiers import backbone_for, training_problems
    from wsi_ipf.models.scoring import require_patients
    from wsi_ipf.study.plan import Plan

    machines = Machines.chosen(devices, scheduler)
    found = [backbone_for(name, recipe) for name in dict.fromkeys(recipe.backbones)]
    if len(backbones := {backbone.settings.name: backbone for backbone in found}) < len(found):
        raise InputError("Two files of weights share a name, so their results could not be told apart. Rename one.")
    audit_encoder = find_encoder() if recipe.audit and "gan" in recipe.arms else None
    with claimed(output, "study", NAMES):
        tiled = _tiled(table, output, checked, recipe, skip_failed, reporter, scheduler)
        view = tiled.store.view()
        require_patients(view)
        require_separate_patients(view, different_patients)
        class_of = {entry.case: checked.class_of(entry.label) for entry in view.entries}
        folds, problems = checked.folds([row for row in checked.rows if row.case in class_of], recipe)
        if len(set(class_of.values())) < 2:
            problems.append("only one class is left once the failed images are left out")
        refuse(problems + training_problems(view), table)

        plan = Plan(recipe, Artifact.open(output / STORE), checked.classes, class_of, backbones, audit_encoder)
        plan.cross_validate(folds, different_patients)
        applies = {"different-patients": different_patients, "leaking": plan.primary.arm == LEAKING_ARM}
        marks = [*recipe.marks, *(mark for mark, applying in applies.items() if applying)]
        made = "site" if recipe.site_folds else "given" if any(row.fold for row in checked.rows) else "stratified"
        yield Planned(plan, machines, tiled.failures + tiled.empty, marks, made)


def _checked(table: Path, recipe: Recipe, mpp: float | None, skip_failed: bool) -> Cohort:
    require_plausible_mpp(mpp)
    with Workers() as workers:
        return check_cohort(table, recipe, mpp, skip_failed, workers)


def _tiled(
    table: Path,
    output: Path,
    cohort: Cohort,
    recipe: Recipe,
    skip_failed: bool,
    reporter: Reporter,
    scheduler: Scheduler,
) -> Tiled:
    with Workers() as workers:
        tiled = update_store(
            output / STORE, cohort.inspection, recipe.tiling, workers, reporter, keep_others=False, scheduler=scheduler
        )
    if (tiled.failures or tiled.empty) and not skip_failed:
        remedy = f"A study uses every slide in {table}. Mend or remove these, or give --skip-failed."
        raise InputError("\n".join([*tiled.failures, *tiled.empty, remedy]))
    return tiled
