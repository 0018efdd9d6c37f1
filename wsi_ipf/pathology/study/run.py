"""From a table of slides to a report."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from wsi_ipf.core.errors import InputError, group_messages, raise_if_problems
from wsi_ipf.core.progress import SILENT, Reporter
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
    from wsi_ipf.pathology.study.plan import PlannedStudy, StudyPlan

STORE_KEYS = "store-keys.json"
RESULT_NAMES = (CASES_CSV, SLIDES_CSV, PATCHES_CSV, METRICS_JSON, REPORT_HTML, OVERLAYS_DIR, MODEL_DIR, *PAPER_OUTPUTS)
# What no file of the user's may be called in a study's folder.
NAMES = (STORE_DIR, WORK_DIR, *(name for name in RESULT_NAMES if name != FIGURES_DIR))


class _Resources(NamedTuple):
    """All that a study needs besides its slides. It is found before tiling, so that a lack shows at once."""

    recipe: StudyRecipe  # without the arms that these machines do not run
    machines: Machines
    arms_left_out: tuple[str, ...]
    backbones: "dict[str, Backbone]"
    encoder: "Backbone | None"
    audit_encoder: "Backbone | None"
    received: ReceivedSet | None


def run_study(cohort: Path | str, output: Path | str, *, reporter: Reporter = SILENT, **arguments: Any) -> Results:
    """Cross-validate by case, with and without synthetic pretraining. A rerun skips what is finished.

    `arguments` are `preset`, `config`, keys of the settings file, and the options that `StudyRequest` lists.
    """
    request = StudyRequest.of(cohort, output, arguments)
    with _open_study(request, reporter) as study:
        from wsi_ipf.pathology.study.publish import publish_study

        _run_tasks(study, with_forecast=reporter is not SILENT)  # a forecast takes some seconds
        return publish_study(study)


def plan_study(cohort: Path | str, output: Path | str, *, reporter: Reporter = SILENT, **arguments: Any) -> "Forecast":
    """What `run_study` would still do, why, and its time and disk. It tiles, but replaces no store."""
    request = StudyRequest.of(cohort, output, arguments)
    with _open_study(request, reporter, commit="never") as study:
        return _announce_forecast(study, each_task=True)


def tile_study(cohort: Path | str, output: Path | str, *, reporter: Reporter = SILENT, **arguments: Any) -> Tiled:
    """The study's checks and tiling alone, so that its quality page can be read before any training."""
    request = StudyRequest.of(cohort, output, arguments)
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
        yield _plan_tasks(request, checked, resources, draft, publisher, artifact_cache)
        if checked.stored:  # for the next question that is put to it
            link_cached_features(draft.artifact.path, checked.stored.store.path)


def _claim_folder(request: StudyRequest, reporter: Reporter) -> AbstractContextManager[Publisher]:
    return open_publisher(request.output, "study", RESULT_NAMES, reporter, scratch=(STORE_DIR, WORK_DIR))


def _find_resources(request: StudyRequest, checked: CheckedCohort) -> _Resources:
    from wsi_ipf.pathology.synthesis.audit.metrics import find_audit_encoder
    from wsi_ipf.pathology.synthesis.training import find_critic_networks

    machines = Machines.select(request.devices, request.scheduler, request.tasks_per_gpu)
    arms_left_out = arms_to_leave_out(request.needing_gpu, machines, request.output)
    arms = tuple(arm for arm in request.recipe.arms if arm not in arms_left_out)
    tiling = checked.stored.store.tiling if checked.stored else request.recipe.tiling
    recipe = request.recipe.model_copy(update={"arms": arms, "tiling": tiling})

    backbones, encoder = ({}, None) if checked.is_encoded else _find_backbones(recipe, request.first)
    uses_synthetic = any(arm.synthetic for arm in recipe.chosen_arms)
    audit_encoder = find_audit_encoder() if recipe.audit and uses_synthetic else None
    with explain_inherited_setting(request.first, "Give --synthetic another set, or --gan-model to train generators."):
        received = _open_received_set(request, checked.classes)
    if uses_synthetic and not received:
        find_critic_networks(recipe)
    return _Resources(recipe, machines, arms_left_out, backbones, encoder, audit_encoder, received)


def _find_backbones(recipe: StudyRecipe, first: FirstStudy | None) -> "tuple[dict[str, Backbone], Backbone | None]":
    """Return the backbones by name, and the encoder if the recipe names one."""
    from wsi_ipf.pathology.classifiers.finetune import classifier_backbone

    with explain_inherited_setting(first, "Name the backbone, or its file of weights, with --backbones."):
        networks = {name: classifier_backbone(name, recipe) for name in recipe.network_names}
        if first and first.keeps_backbones:
            first.require_same_weights(networks.values())
    if len({network.settings.name for network in networks.values()}) < len(networks):
        raise InputError("Two files of weights share a name, so their results could not be told apart. Rename one.")
    backbones = {networks[name].settings.name: networks[name] for name in recipe.backbones}
    return backbones, networks[recipe.encoder] if recipe.encoder else None


def _open_received_set(request: StudyRequest, classes: Classes) -> ReceivedSet | None:
    if not request.synthetic:
        return None
    arms = request.recipe.chosen_arms
    if not any(arm.synthetic for arm in arms) or any(arm.leaks for arm in arms):
        raise InputError("--synthetic needs an arm that is pretrained on it, such as gan, and none that leaks.")
    return ReceivedSet.open(request.synthetic, classes, request.recipe.exclude)


def _tile_cohort(request: StudyRequest, checked: CheckedCohort, publisher: Publisher, commit: Commit) -> StoreDraft:
    for caveat in checked.caveats:
        publisher.reporter.say(caveat.text_with_ids)
    if checked.stored:
        for notice in checked.stored.notices:
            publisher.reporter.say(notice)
    tiling_request = TilingRequest(
        checked.inspection,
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
    problems = list(folds.problems)
    if lost := [name for name in checked.classes.names if name not in class_of.values()]:
        problems.append(f"no case of {' or '.join(lost)} is left once the failed images are left out")
    raise_if_problems([*problems, *training_problems(view)], request.cohort)
    if resources.received:
        resources.received.require_compatible(view)
        require_held_out(resources.received.view.lineage, case_lineages(view), request.different_patients)

    if checked.outlined:
        for notice in group_messages(checked.outlined.notices):
            publisher.reporter.say(notice)
    shared = SharedTasks(
        recipe=recipe,
        store=draft.artifact,
        classes=checked.classes,
        class_of=class_of,
        backbones=resources.backbones,
        received=resources.received,
        covariates=checked.covariates,
        encoder=resources.encoder,
        outlined=checked.outlined,
        covariate_caveat_keys=checked.caveat_keys,
    )
    plan = StudyPlan(recipe, shared, folds.by_case, resources.audit_encoder, request.different_patients)
    if request.first:
        publisher.reporter.say(request.first.notice(recipe))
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
        arguments=request.for_second_question,
        caveats=checked.caveats,
    )


def _collect_caveat_keys(request: StudyRequest, checked: CheckedCohort, plan: "StudyPlan", view: View) -> list[str]:
    caveat_keys = list(plan.recipe.caveat_keys)
    if request.different_patients:
        caveat_keys.append("different-patients")
    if plan.recipe.primary_arm.leaks:
        caveat_keys.append("leaking")
    if plan.shared.received:
        caveat_keys += received_set_caveats(plan.shared.received.view, view)
    return deduplicate_caveats([*caveat_keys, *checked.caveat_keys])


def _announce_forecast(study: "PlannedStudy", each_task: bool = False) -> "Forecast":
    from wsi_ipf.pathology.study.forecast import announce_plan, forecast_study

    forecast = forecast_study(study.plan, study.artifact_cache, study.machines)
    announce_plan(study.plan, forecast, study.machines, study.publisher.reporter, each_task)
    return forecast


def _run_tasks(study: "PlannedStudy", with_forecast: bool) -> None:
    """Run every task that is not finished."""
    from wsi_ipf.pathology.study.fold import ALL_CASES

    plan = study.plan
    artifact_cache = study.artifact_cache
    seconds = {task.name: task.seconds for task in _announce_forecast(study).tasks} if with_forecast else {}
    with open_runner(artifact_cache, study.machines) as runner:
        if ALL_CASES in plan.audits:  # this audit decides which final model is fitted
            runner.run(plan.validation, seconds, later=plan.goals(artifact_cache))
        artifact_cache.check(plan.final(artifact_cache), every_byte=True)  # model/ is copied from it
        runner.run(plan.goals(artifact_cache), seconds)
