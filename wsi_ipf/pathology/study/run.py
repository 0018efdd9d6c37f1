"""From a table of slides to a report."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsi_ipf.core.errors import InputError, group_messages, raise_if_problems
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.leak_guard import require_distinct_patients, require_held_out
from wsi_ipf.experiment.publisher import Publisher, open_publisher
from wsi_ipf.experiment.receipt import Receipt, stamps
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
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.cases import case_lineages, received_set_caveats
from wsi_ipf.pathology.store.tiling import (
    StoreDraft,
    Tiled,
    TilingRequest,
    claim_store,
    commit_store,
    draft_linked_store,
    draft_store,
    link_cached_features,
)
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.pathology.study.cohort import CheckedCohort
from wsi_ipf.pathology.study.grounds import files_behind, is_built_in, request_digest
from wsi_ipf.pathology.study.prepared import PlannedStudy
from wsi_ipf.pathology.study.recipe import StudyRecipe, arms_to_leave_out, left_out_notice
from wsi_ipf.pathology.study.request import STORE, StudyRequest, check_request
from wsi_ipf.pathology.study.second_question import FirstStudy, explain_inherited_setting
from wsi_ipf.pathology.synthesis.received_set import ReceivedSet
from wsi_ipf.workflow.artifact_cache import ArtifactCache, topological_order
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.progress_file import WORK_DIR
from wsi_ipf.workflow.runner import open_runner

if TYPE_CHECKING:
    from wsi_ipf.experiment.backbones import Backbone
    from wsi_ipf.pathology.study.forecast import Forecast

STORE_KEYS = "store-keys.json"
RESULT_NAMES = (CASES_CSV, SLIDES_CSV, PATCHES_CSV, METRICS_JSON, REPORT_HTML, OVERLAYS_DIR, MODEL_DIR, *PAPER_OUTPUTS)
NAMES = (
    STORE,
    WORK_DIR,
    *(name for name in RESULT_NAMES if name != FIGURES_DIR),
)  # which no file of the user's may have


def tile_study(cohort: Path | str, output: Path | str, *, reporter: Reporter = SILENT, **arguments: Any) -> Tiled:
    """The study's checks and tiling alone, so that its quality page can be read before any training."""
    request = StudyRequest.of(cohort, output, arguments)
    checked = check_request(request)
    with _claimed(request, reporter) as publisher:
        return _tiled(request, checked, publisher).tiled


def run_study(cohort: Path | str, output: Path | str, *, reporter: Reporter = SILENT, **arguments: Any) -> Results:
    """Cross-validate by case, with and without synthetic pretraining. A rerun skips what is finished.

    `arguments` are `preset`, `config`, keys of the settings file, and the options that `Request` lists.
    """
    request = StudyRequest.of(cohort, output, arguments)
    checked = check_request(request)
    asked = request_digest(request, checked, request.output)
    if is_built_in(request.recipe) and (receipt := Receipt.still_good(request.output, asked)):
        with _claimed(request, reporter) as publisher:
            if publisher.is_current(receipt.key):
                publisher.reporter.say(f"Nothing has changed: all {receipt.tasks} tasks are already finished.")
                # A receipt keeps failures as text. They are among those that the checks have just found again.
                results = receipt.results(request.output)
                found = {str(problem): problem for problem in checked.inspection.problems}
                return replace(results, problems=[found[failure] for failure in results.failures])
    with _planned(request, checked, reporter) as study:
        tasks = topological_order(study.plan.goals(study.artifact_cache))
        watched = stamps(files_behind(request.options, request.recipe, checked, tasks))  # before hours go by
        results = _carried_out(study, with_forecast=reporter is not SILENT)  # a forecast takes some seconds
        # A receipt would not see a change to the user's own network, nor try a slide again that failed to be cut.
        own_network = any(backbone.settings.code for backbone in study.plan.shared.networks.values())
        if not own_network and set(results.failures) <= set(checked.inspection.failures):
            written = stamps(request.output / name for name in (STORE, WORK_DIR))
            Receipt.write(asked, watched | written, len(tasks), results)
        return results


def _carried_out(study: PlannedStudy, with_forecast: bool) -> Results:
    from wsi_ipf.pathology.study.fold import ALL_CASES
    from wsi_ipf.pathology.study.forecast import announce_plan, forecast_study
    from wsi_ipf.pathology.study.publish import publish_study

    plan, artifact_cache, seconds = study.plan, study.artifact_cache, {}
    if with_forecast:
        ahead = forecast_study(plan, artifact_cache, study.machines)
        announce_plan(plan, ahead, study.machines, study.publisher.reporter)
        seconds = {task.name: task.seconds for task in ahead.tasks}
    with open_runner(artifact_cache, study.machines) as runner:
        if ALL_CASES in plan.audits:  # it decides which final model is fitted
            runner.run(plan.validation, seconds, later=plan.goals(artifact_cache))
        artifact_cache.check(plan.final(artifact_cache), every_byte=True)  # model/ is copied from it
        runner.run(plan.goals(artifact_cache), seconds)
    return publish_study(study)


def plan_study(cohort: Path | str, output: Path | str, *, reporter: Reporter = SILENT, **arguments: Any) -> "Forecast":
    """What `run_study` would still do, why, and its time and disk. It tiles, but replaces no store."""
    request = StudyRequest.of(cohort, output, arguments)
    with _planned(request, check_request(request), reporter, dry=True) as study:
        from wsi_ipf.pathology.study.forecast import announce_plan, forecast_study

        ahead = forecast_study(study.plan, study.artifact_cache, study.machines)
        announce_plan(study.plan, ahead, study.machines, study.publisher.reporter, each_task=True)
        return ahead


@contextmanager
def _planned(
    request: StudyRequest, checked: CheckedCohort, reporter: Reporter, dry: bool = False
) -> Iterator[PlannedStudy]:
    recipe = request.recipe
    if checked.stored:
        recipe = recipe.model_copy(update={"tiling": checked.stored.store.tiling})

    # Loading torch takes seconds, so the table's problems come first.
    from wsi_ipf.pathology.study.fold import SharedTasks
    from wsi_ipf.pathology.study.plan import StudyPlan
    from wsi_ipf.pathology.synthesis.audit.metrics import find_audit_encoder
    from wsi_ipf.pathology.synthesis.training import find_critic_networks

    machines = Machines.select(request.devices, request.scheduler, request.tasks_per_gpu)
    arms_left_out = arms_to_leave_out(request.needing_gpu, machines, request.output)
    recipe = recipe.model_copy(update={"arms": tuple(arm for arm in recipe.arms if arm not in arms_left_out)})
    backbones, encoder = ({}, None) if checked.is_encoded else _networks(recipe, request.first)
    audit_encoder = find_audit_encoder() if recipe.audit and any(arm.synthetic for arm in recipe.chosen_arms) else None
    with explain_inherited_setting(request.first, "Give --synthetic another set, or --gan-model to train generators."):
        received = _received(request, checked.classes)
    if not received and any(arm.synthetic for arm in recipe.chosen_arms):
        find_critic_networks(recipe)  # missing weights must not wait until the slides are tiled
    with _claimed(request, reporter) as publisher:
        artifact_cache = ArtifactCache(request.output / WORK_DIR, publisher.reporter)
        drafted = _tiled(request, checked, publisher, dry)
        view = Store.from_artifact(drafted.artifact).view()
        if view.feature_space:
            recipe = recipe.model_copy(update={"pretrained": view.feature_space.pretrained})
        require_distinct_patients(case_lineages(view), request.different_patients)
        class_of = {entry.case: checked.classes.class_name(entry.label) for entry in view.entries}
        folds, problems = checked.folds([row for row in checked.rows if row.case in class_of], recipe)
        if lost := [name for name in checked.classes.names if name not in class_of.values()]:
            problems.append(f"no case of {' or '.join(lost)} is left once the failed images are left out")
        raise_if_problems(problems + training_problems(view), request.cohort)

        if received:
            received.require_compatible(view)
            require_held_out(received.view.lineage, case_lineages(view), request.different_patients)

        for notice in group_messages(checked.outlined.notices if checked.outlined else ()):
            publisher.reporter.say(notice)
        shared = SharedTasks(
            recipe,
            drafted.artifact,
            checked.classes,
            class_of,
            backbones,
            received,
            checked.covariates,
            encoder,
            checked.outlined,
            checked.caveat_keys,
        )
        plan = StudyPlan(shared, folds, audit_encoder, request.different_patients)
        applies = {"different-patients": request.different_patients, "leaking": recipe.primary_arm.leaks}
        caveat_keys = [*recipe.caveat_keys, *(mark for mark, applying in applies.items() if applying)]
        caveat_keys += received_set_caveats(received.view, view) if received else ()
        caveat_keys = deduplicate_caveats([*caveat_keys, *checked.caveat_keys])
        made = "site" if recipe.site_folds else "given" if any(row.fold for row in checked.rows) else "stratified"
        if request.first:
            publisher.reporter.say(request.first.notice(recipe))
        if arms_left_out:
            publisher.reporter.say(left_out_notice(arms_left_out, recipe.arms))
        failures = drafted.tiled.problems
        arguments = request.for_second_question
        yield PlannedStudy(
            plan,
            machines,
            artifact_cache,
            publisher,
            failures,
            caveat_keys,
            made,
            arms_left_out,
            arguments,
            checked.caveats,
        )
        if checked.stored:  # for the next question that is put to it
            link_cached_features(drafted.artifact.path, checked.stored.store.path)


def _networks(recipe: StudyRecipe, first: FirstStudy | None) -> "tuple[dict[str, Backbone], Backbone | None]":
    """The backbones by name, and the encoder."""
    from wsi_ipf.pathology.classifiers.finetune import classifier_backbone

    with explain_inherited_setting(first, "Name the backbone, or its file of weights, with --backbones."):
        found = {name: classifier_backbone(name, recipe) for name in recipe.network_names}
        if first and first.keeps_backbones:
            first.require_same_weights(found.values())
    if len({backbone.settings.name for backbone in found.values()}) < len(found):
        raise InputError("Two files of weights share a name, so their results could not be told apart. Rename one.")
    return {found[name].settings.name: found[name] for name in recipe.backbones}, found.get(recipe.encoder or "")


def _received(request: StudyRequest, classes: Classes) -> ReceivedSet | None:
    if not request.synthetic:
        return None
    arms = request.recipe.chosen_arms
    if not any(arm.synthetic for arm in arms) or any(arm.leaks for arm in arms):
        raise InputError("--synthetic needs an arm that is pretrained on it, such as gan, and none that leaks.")
    return ReceivedSet.open(request.synthetic, classes, request.recipe.exclude)


def _claimed(request: StudyRequest, reporter: Reporter) -> AbstractContextManager[Publisher]:
    return open_publisher(request.output, "study", RESULT_NAMES, reporter, scratch=(STORE, WORK_DIR))


def _tiled(request: StudyRequest, cohort: CheckedCohort, publisher: Publisher, dry: bool = False) -> StoreDraft:
    # In an order of their own, so that neither the table's rows nor the files' names shape the results.
    sources = sorted(cohort.inspection.sources, key=lambda source: (source.row.case, source.digests))
    inspection, key_file = replace(cohort.inspection, sources=sources), request.output / WORK_DIR / STORE_KEYS
    path, stored = request.output / STORE, cohort.stored
    stores = [stored.store.path] if stored else []
    order = TilingRequest(inspection, request.recipe.tiling, stores, scheduler=request.scheduler, key_file=key_file)
    for caveat in cohort.caveats:
        publisher.reporter.say(caveat.text_with_ids)
    with claim_store(path, order):
        if stored:
            for notice in stored.notices:
                publisher.reporter.say(notice)
            drafted = draft_linked_store(path, stored.store, stored.entries, stored.unread, key_file)
        else:
            drafted = draft_store(path, order, publisher.reporter)
        if drafted.replaces_content and not dry:
            publisher.withdraw()
        if not dry or drafted.is_first:
            drafted = replace(drafted, tiled=commit_store(drafted))
    tiled = drafted.tiled
    if tiled.problems and not request.skip_failed:
        remedy = f"A study uses every slide in {request.cohort}. Mend or remove these, or give --skip-failed."
        raise InputError(*tiled.problems, remedy)
    return drafted
