"""The entry points of a study, which leads from a table of slides to a report.

`run_study` passes through these files in order. They are in this folder unless another is named.

1. `request.py` turns the arguments into a `StudyRequest`, whose settings are a `StudyRecipe` (`recipe.py`).
2. `cohort.py` and `covariates.py` read and check the table, and `store/tiling.py` cuts its slides into a store.
3. `plan.py` makes the `StudyPlan`: for each fold and arm, a task that fits a model and a task that scores it.
4. `arms.py` says how each arm builds its model, from the tasks that a `Fold` (`fold.py`) offers.
5. `workflow/runner.py` runs the unfinished tasks, each of which writes a folder under `work/`. Their code is in
   `classifiers/`: `features.py` encodes patches, `pooled.py` fits one of the heads in `kinds.py` to the features,
   and `finetune.py` trains a whole network.
6. `classifiers/scoring.py` scores a fold's held-out cases behind the leak guard, and writes `scores.json`.
7. `publish.py` joins the folds' scores into tables and measures them, and `conclusions.py` words the findings. The arms
   with a closed form are measured over many splits, which `splits.py` adds.
8. `experiment/publisher.py` writes the tables as `cases.csv`, `slides.csv` and `patches.csv`, beside the report.

By default the primary arm is `frozen`, whose kind of model is `DiscriminantModel`: a linear classifier of each patch's
frozen features, averaged over the case. To add an arm, see `arms.py`. To add a kind of model, see
`classifiers/kinds.py`.

Modules that need torch are imported inside the functions, so that tiling and a table's errors do not wait for it.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from wsi_ipf.core.errors import InputError, group_messages, raise_if_problems
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.experiment.kept_folds import keep_earlier_folds
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.leak_guard import require_distinct_patients, require_held_out
from wsi_ipf.experiment.publisher import STORE_DIR, Publisher, open_publisher
from wsi_ipf.experiment.results import (
    CASES_CSV,
    FIGURES_DIR,
    METRICS_JSON,
    MODEL_DIR,
    OVERLAYS_DIR,
    PAPER_OUTPUTS,
    PATCHES_CSV,
    REPORT_HTML,
    SLIDES_CSV,
    SPLITS_CSV,
    Results,
)
from wsi_ipf.pathology.cohort.caveats import deduplicate_caveats
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.cases import case_lineages, received_set_caveats
from wsi_ipf.pathology.store.feature_cache import link_cached_features
from wsi_ipf.pathology.store.tiling import (
    Commit,
    StoreDraft,
    Tiled,
    TilingRequest,
    prepare_store,
)
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.pathology.study.arms import FROZEN_ALONE
from wsi_ipf.pathology.study.cohort import CheckedCohort
from wsi_ipf.pathology.study.recipe import StudyRecipe, arms_to_leave_out, left_out_notice
from wsi_ipf.pathology.study.request import StudyRequest, check_request
from wsi_ipf.pathology.study.second_question import FirstStudy, explain_inherited_setting
from wsi_ipf.pathology.synthesis.received_set import ReceivedSet
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.progress_file import WORK_DIR
from wsi_ipf.workflow.runner import open_runner

if TYPE_CHECKING:
    from wsi_ipf.experiment.backbones import Backbone
    from wsi_ipf.pathology.study.forecast import Forecast
    from wsi_ipf.pathology.study.other_labs import OtherLabs
    from wsi_ipf.pathology.study.plan import PlannedStudy, StudyPlan

STORE_KEYS = "store-keys.json"
TABLE_NAMES = (CASES_CSV, SLIDES_CSV, PATCHES_CSV, SPLITS_CSV)
RESULT_NAMES = (*TABLE_NAMES, METRICS_JSON, REPORT_HTML, OVERLAYS_DIR, MODEL_DIR, *PAPER_OUTPUTS)
# The names that a study reserves in its folder.
RESERVED_NAMES = (STORE_DIR, WORK_DIR, *(name for name in RESULT_NAMES if name != FIGURES_DIR))


class _Resources(NamedTuple):
    """All that a study needs besides its slides. It is found before tiling, so that what is missing shows at once."""

    recipe: StudyRecipe  # without the arms that these machines do not run
    machines: Machines
    arms_left_out: tuple[str, ...]
    backbones: "dict[str, Backbone]"
    encoder: "Backbone | None"
    audit_encoder: "Backbone | None"
    received: ReceivedSet | None  # for the arms that pretrain on it
    other_labs: "OtherLabs | None"
    critic_networks: "dict[str, Backbone] | None"


def run_study(cohort: Path | str, output: Path | str, *, reporter: Reporter = SILENT, **arguments: Any) -> Results:
    """Cross-validate each arm, or way of fitting a model, by case, and write the tables, the report and a final model.

    A rerun skips the work that is finished.

    Args:
        cohort: A cohort table, a store, or the folder of a finished study. A study lends its store, and its settings
            wherever none are given.
        output: The study's folder.
        reporter: Where progress is shown. `run.log` is written either way.
        **arguments: The keywords below, and any key of the settings file, with its tables as dicts. `settings_file`
            lists those keys, such as `arms`, `folds`, `positive`, `backbones` and `covariates`.

    Keyword Args:
        preset: "quick", "standard" or "paper".
        config: A TOML file of settings. It overrides the preset, and keywords override both.
        labels: A table of cases and labels, in place of a store's own.
        covariates_from: More tables in which to look for the covariates, joined by case.
        features: A folder of feature files, in place of the slides' pixels.
        synthetic: One or more stores of other labs' synthetic patches, from which the frozen arm also learns. The
            gan arm is pretrained on one, in place of each fold's generators.
        pool: One or more exported frozen models of other labs, whose statistics join the frozen arm's in each fold.
        mpp: The microns per pixel of images whose scale neither their file nor the table gives.
        skip_failed: Whether to go on without the slides that cannot be read or give no patch.
        different_patients: Whether to take cases that match only by id, or by a near copy, for different patients.
        devices: The devices to use, such as `[0, 1]` or `["cpu"]`. None chooses them.
        scheduler: The address of a Dask scheduler, or a cluster, on which to run the tasks.
        tasks_per_gpu: How many tasks share a GPU. The default is 1, and None is as many as there is room for.

    Returns:
        The held-out scores of `cases`, `slides` and `patches` as data frames, with `metrics` and `failures`.

    Raises:
        InputError: If the table, a slide or a setting cannot be used.
        LeakError: If two cases hold the same tissue, or a held-out case shaped the model that would score it.

    Example:
        >>> results = run_study("cohort.csv", "out", preset="quick", arms=["real", "frozen"], finetune={"epochs": 5})
        >>> print(*results.metrics["finding"])
    """
    request = StudyRequest.from_arguments(cohort, output, arguments)
    with _open_study(request, reporter) as study:
        from wsi_ipf.pathology.study.publish import publish_study

        _run_tasks(study, with_forecast=reporter is not SILENT)  # a forecast takes some seconds
        return publish_study(study)


def plan_study(cohort: Path | str, output: Path | str, *, reporter: Reporter = SILENT, **arguments: Any) -> "Forecast":
    """Forecast the tasks that `run_study` would still run. This tiles the slides, but replaces no store.

    Args:
        cohort: A cohort table, a store, or the folder of a finished study.
        output: The study's folder, which may hold finished work.
        reporter: Where the plan is shown.
        **arguments: `preset`, `config`, keys of the settings file, and the other keywords that `run_study` describes.

    Returns:
        The pending `tasks`, each with its `name`, `seconds`, `disk_bytes` and the `reasons` why it must run again.

    Raises:
        InputError: If `run_study` would refuse the input before training. A leak raises its subclass `LeakError`.
    """
    request = StudyRequest.from_arguments(cohort, output, arguments)
    with _open_study(request, reporter, commit="never") as study:
        return _announce_forecast(study, each_task=True)


def tile_study(cohort: Path | str, output: Path | str, *, reporter: Reporter = SILENT, **arguments: Any) -> Tiled:
    """Check and tile a study's cohort, so that its quality page can be read before any training.

    Args:
        cohort: A cohort table, a store, or the folder of a finished study.
        output: The study's folder. The patches go into its `store/`.
        reporter: Where progress is shown.
        **arguments: `preset`, `config`, keys of the settings file, and the other keywords that `run_study` describes.

    Returns:
        The `store`, with the `failures` and the slides that were `empty`.

    Raises:
        InputError: If the table, a slide or a setting cannot be used.
    """
    request = StudyRequest.from_arguments(cohort, output, arguments)
    checked = check_request(request)
    with _claim_folder(request, reporter) as publisher:
        return _tile_cohort(request, checked, publisher, commit="now").tiled


@contextmanager
def _open_study(request: StudyRequest, reporter: Reporter, commit: Commit = "now") -> Iterator["PlannedStudy"]:
    """Check, tile and plan a study, and hold its folder. The table's problems come first, as torch is slow to load."""
    checked = check_request(request)
    resources = _find_resources(request, checked)
    with _claim_folder(request, reporter) as publisher:
        artifact_cache = ArtifactCache(request.output / WORK_DIR, publisher.reporter)
        draft = _tile_cohort(request, checked, publisher, commit)
        yield _plan_tasks(request, checked, resources, draft, publisher, artifact_cache, commit)
        if checked.stored:  # the source store gains the new features, so that its next study need not encode them
            link_cached_features(draft.artifact.path, checked.stored.store.path)


def _claim_folder(request: StudyRequest, reporter: Reporter) -> AbstractContextManager[Publisher]:
    """Lock the study's folder, and return the publisher that writes its results."""
    return open_publisher(request.output, "study", RESULT_NAMES, reporter, scratch=(STORE_DIR, WORK_DIR))


def _find_resources(request: StudyRequest, checked: CheckedCohort) -> _Resources:
    """Choose the devices and the arms that they run, and find every file of pretrained weights."""
    from wsi_ipf.pathology.study.other_labs import OtherLabs
    from wsi_ipf.pathology.synthesis.audit.metrics import find_audit_encoder
    from wsi_ipf.pathology.synthesis.training import find_critic_networks

    machines = Machines.select(request.devices, request.scheduler, request.tasks_per_gpu)
    arms_left_out = arms_to_leave_out(request.needing_gpu, machines, request.output)
    arms = tuple(arm for arm in request.recipe.arms if arm not in arms_left_out)
    tiling = checked.stored.store.tiling if checked.stored else request.recipe.tiling
    recipe = request.recipe.model_copy(update={"arms": arms, "tiling": tiling})

    backbones: dict[str, Backbone] = {}
    encoder = None
    if not checked.has_feature_files:
        backbones, encoder = _find_backbones(recipe, request.first_study)
    uses_synthetic = any(arm.synthetic for arm in recipe.chosen_arms)
    audit_encoder = find_audit_encoder() if recipe.audit and uses_synthetic else None
    remedy = "Give another --synthetic set or --pool model, or name --arms to go without them."
    with explain_inherited_setting(request.first_study if request.inherits_other_labs else None, remedy):
        sets = [ReceivedSet.open(path, checked.classes, recipe.exclude) for path in request.synthetic]
        other_labs = OtherLabs.open(checked.classes, sets, request.pool) if FROZEN_ALONE.name in arms else None
    received = sets[0] if sets and uses_synthetic else None
    critic_networks = None
    if uses_synthetic and not received:
        critic_networks = find_critic_networks(recipe)
    return _Resources(
        recipe, machines, arms_left_out, backbones, encoder, audit_encoder, received, other_labs, critic_networks
    )


def _find_backbones(
    recipe: StudyRecipe, first_study: FirstStudy | None
) -> "tuple[dict[str, Backbone], Backbone | None]":
    """Return the backbones by name, and the encoder if the recipe names one."""
    from wsi_ipf.pathology.classifiers.finetune import classifier_backbone

    with explain_inherited_setting(first_study, "Name the backbone, or its file of weights, with --backbones."):
        networks = {name: classifier_backbone(name, recipe) for name in recipe.network_names}
        if first_study and first_study.keeps_backbones:
            first_study.require_same_weights(networks.values())
    if len({network.settings.name for network in networks.values()}) < len(networks):
        raise InputError("Two files of weights share a name, so their results could not be told apart. Rename one.")
    backbones = {networks[name].settings.name: networks[name] for name in recipe.backbones}
    encoder = networks[recipe.encoder] if recipe.encoder else None
    return backbones, encoder


def _tile_cohort(request: StudyRequest, checked: CheckedCohort, publisher: Publisher, commit: Commit) -> StoreDraft:
    """Tile the cohort into the study's store, or link the patches of a cohort that is a store already."""
    for caveat in checked.caveats:
        publisher.reporter.say(caveat.text_with_ids)
    if checked.stored:
        for notice in checked.stored.notices:
            publisher.reporter.say(notice)
    tiling_request = TilingRequest(
        checked.inspection.sorted_by_content(),
        request.recipe.tiling,
        scheduler=request.scheduler,
        key_file=request.output / WORK_DIR / STORE_KEYS,
        linked=checked.stored.as_store() if checked.stored else None,
    )
    refusal = f"A study uses every slide in {request.cohort}. Mend or remove these, or give --skip-failed."
    return prepare_store(publisher, tiling_request, commit=commit, refusal=None if request.skip_failed else refusal)


def _plan_tasks(
    request: StudyRequest,
    checked: CheckedCohort,
    resources: _Resources,
    draft: StoreDraft,
    publisher: Publisher,
    artifact_cache: ArtifactCache,
    commit: Commit,
) -> "PlannedStudy":
    """Check the tiled cases for leaks, divide them into folds, and make every arm's tasks."""
    from wsi_ipf.pathology.study.fold import SharedTasks
    from wsi_ipf.pathology.study.plan import PlannedStudy, StudyPlan

    view = Store.from_artifact(draft.artifact).view()
    recipe = resources.recipe
    if view.feature_space:
        recipe = recipe.model_copy(update={"pretrained": view.feature_space.pretrained})
    require_distinct_patients(case_lineages(view), request.different_patients)
    class_of = {entry.case: checked.classes.class_name(entry.label) for entry in view.entries}
    folds = checked.folds([row for row in checked.rows if row.case in class_of], recipe)
    problems = [*folds.problems, *_lost_class_problems(checked.classes, class_of), *training_problems(view)]
    raise_if_problems(problems, request.cohort)
    if resources.received:
        resources.received.require_compatible(view)
        require_held_out(resources.received.lineage, case_lineages(view), request.different_patients)
    if resources.other_labs:
        resources.other_labs.require_other_patients(view, request.different_patients)

    if checked.outlines:
        for notice in group_messages(checked.outlines.notices):
            publisher.reporter.say(notice)
    shared = SharedTasks(
        recipe=recipe,
        store=draft.artifact,
        classes=checked.classes,
        class_of=class_of,
        backbones=resources.backbones,
        received=resources.received,
        other_labs=resources.other_labs,
        covariates=checked.covariates,
        encoder=resources.encoder,
        outlines=checked.outlines,
        covariate_caveat_keys=checked.caveat_keys,
        critic_networks=resources.critic_networks,
    )
    fold_of = keep_earlier_folds(folds, class_of, recipe.seed, request.output, record=commit != "never")
    plan = StudyPlan(recipe, shared, fold_of, resources.audit_encoder, request.different_patients)
    if request.first_study:
        publisher.reporter.say(request.first_study.notice(recipe))
    if request.kept_settings:
        publisher.reporter.say(
            f"This folder keeps its earlier {' and '.join(request.kept_settings)}, so that no work is redone. "
            "A new folder, from the cohort table or a store, gets today's model."
        )
    if resources.other_labs:
        for notice in resources.other_labs.notices():
            publisher.reporter.say(notice)
    if resources.arms_left_out:
        publisher.reporter.say(left_out_notice(resources.arms_left_out, recipe.arms))
    return PlannedStudy(
        plan=plan,
        machines=resources.machines,
        artifact_cache=artifact_cache,
        publisher=publisher,
        left_out=draft.tiled.problems,
        caveat_keys=_collect_caveat_keys(request, checked, plan, view),
        fold_method=folds.method,
        arms_left_out=resources.arms_left_out,
        arguments=request.recorded_arguments,
        caveats=checked.caveats,
        excluded=checked.excluded,
    )


def _lost_class_problems(classes: Classes, class_of: Mapping[str, str]) -> list[str]:
    """Return a problem if all the images of some class failed in tiling."""
    lost = [name for name in classes.names if name not in class_of.values()]
    return [f"no case of {' or '.join(lost)} is left once the failed images are left out"] if lost else []


def _collect_caveat_keys(request: StudyRequest, checked: CheckedCohort, plan: "StudyPlan", view: View) -> list[str]:
    """Return the keys of the caveats that every result of the study carries."""
    caveat_keys = list(plan.recipe.caveat_keys)
    if request.different_patients:
        caveat_keys.append("different-patients")
    if plan.recipe.primary_arm.leaks:
        caveat_keys.append("leaking")
    if plan.shared.received:
        caveat_keys += received_set_caveats(plan.shared.received.view, view)
    if plan.shared.other_labs:
        caveat_keys += plan.shared.other_labs.caveat_keys(view)
    return deduplicate_caveats([*caveat_keys, *checked.caveat_keys])


def _announce_forecast(study: "PlannedStudy", each_task: bool = False) -> "Forecast":
    """Forecast the pending tasks, and tell the user the plan."""
    from wsi_ipf.pathology.study.forecast import announce_plan, forecast_study

    forecast = forecast_study(study.plan, study.artifact_cache, study.machines, study.fold_method)
    announce_plan(study.plan, forecast, study.machines, study.publisher.reporter, each_task)
    return forecast


def _run_tasks(study: "PlannedStudy", with_forecast: bool) -> None:
    """Run every task that is not finished."""
    from wsi_ipf.pathology.study.fold import ALL_CASES

    plan = study.plan
    artifact_cache = study.artifact_cache
    expected_seconds = {}
    if with_forecast:
        expected_seconds = {task.name: task.seconds for task in _announce_forecast(study).tasks}
    with open_runner(artifact_cache, study.machines) as runner:
        if ALL_CASES in plan.audits:  # this audit decides which final model is fitted
            runner.run(plan.validation_tasks, expected_seconds, later=plan.goals(artifact_cache))
        artifact_cache.check(plan.final_model_task(artifact_cache), every_byte=True)  # model/ is copied from it
        runner.run(plan.goals(artifact_cache), expected_seconds)
