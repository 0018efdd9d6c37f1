"""From a table of scans to published results: cross-validation by case, or the evaluation of a fitted model."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os.path import exists
from pathlib import Path
from typing import Any, NamedTuple

from wsi_ipf.core.errors import InputError, Message, Problem, as_problem, group_messages, raise_if_problems
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.ct.base.method import ALL_GROUPS, ResultTables
from wsi_ipf.ct.base.records import CtModel, PreparedScan, ScanDetails
from wsi_ipf.ct.base.report import (
    CT_STUDY_OUTPUTS,
    SCANS_FOLDER,
    estimates_to_json,
    with_caveat_notes,
    write_ct_report,
)
from wsi_ipf.ct.quality_flags import format_quality_warnings
from wsi_ipf.ct.study.registry import AnyMethod, ct_model_caveats, get_method_class, open_ct_model, restore_method
from wsi_ipf.ct.study.result_rows import ct_result_rows
from wsi_ipf.ct.study.tasks import (
    PretrainedFiles,
    concat_tables,
    make_ct_fit_task,
    make_ct_prepare_task,
    make_ct_score_task,
    read_score_tables,
    scan_lineages,
)
from wsi_ipf.ct.table import ScanRow
from wsi_ipf.experiment.folds import Folds, fold_names, make_folds
from wsi_ipf.experiment.kept_folds import keep_earlier_folds
from wsi_ipf.experiment.leak_guard import require_distinct_patients, require_held_out
from wsi_ipf.experiment.publisher import Publisher, open_publisher, write_results
from wsi_ipf.experiment.results import MODEL_DIR, Results
from wsi_ipf.workflow.artifact_cache import ArtifactCache, report_rerun_reasons, rerun_reasons
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.machines import DaskScheduler, Devices, Machines
from wsi_ipf.workflow.progress_file import WORK_DIR
from wsi_ipf.workflow.runner import Runner, open_runner
from wsi_ipf.workflow.tasks import Task


class CtSplit(NamedTuple):
    """One model of a cross-validation. The fields become columns of its tables."""

    repeat: int
    fold: str  # the fold that is held out
    trained_on: str  # a scanner or kernel, or `ALL_GROUPS`


class PreparedCohort(NamedTuple):
    """The usable scans of a table, and the reason why each other one is left out."""

    scans: list[PreparedScan]
    left_out: list[Problem]


class ScoredCohort(NamedTuple):
    """All that is published of a study or an evaluation."""

    cohort: PreparedCohort
    tables: ResultTables
    scores: Sequence[Artifact]  # of the scoring tasks, which hold the maps and pictures
    models: Sequence[Artifact]  # without those that were trained on a single scanner or kernel
    caveat_keys: tuple[str, ...]
    design: str  # for the report's section "Methods"


def run_study(
    method: str,
    table: Path | str,
    output: Path | str,
    *,
    preset: str | None = None,
    config: Path | str | None = None,
    skip_failed: bool = False,
    devices: Devices = None,
    scheduler: DaskScheduler = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> Results:
    """Cross-validate a CT method by case, and fit a final model to all cases. A rerun skips what is finished.

    Args:
        method: "texture", "patterns", "ila" or "nodules".
        table: A table of labelled scans. For "nodules", it may also be a table of crops, or the folder of a LUNA16
            or LIDC-IDRI download.
        output: The folder for the results, the final model (`model`) and the work in progress (`work`).
        preset: "quick", "standard" or "paper". None means the preset that `config` names, or else "standard".
        config: A TOML file of settings, which override the preset.
        skip_failed: Whether to leave out scans that cannot be used, rather than stop.
        devices: The GPUs to use by number, or `["cpu"]`. None means every GPU.
        scheduler: A Dask scheduler's address, or a cluster, to run the tasks on.
        reporter: Receives messages and progress.
        **settings: The method's settings, such as `folds` and `seed`, which override `config`.

    Returns:
        The results, whose `tables` hold every CSV file by name.

    Raises:
        InputError: If the table, the settings or a scan cannot be used.
        LeakError: If the table lists the same scan twice.

    Example:
        >>> results = ct.run_study("texture", "scans.csv", "out", preset="quick")
        >>> results.tables["points"]
    """
    table = Path(table)
    output = Path(output)
    ct_method = get_method_class(method).for_table(table).from_preset(preset, config, settings)
    rows, problems = _read_and_check_rows(ct_method, table)
    raise_if_problems(problems + _find_fold_problems(ct_method, rows), table)
    weights = PretrainedFiles.for_method(ct_method)
    machines = Machines.select(devices, scheduler)

    with open_publisher(output, f"ct {method} study", CT_STUDY_OUTPUTS, reporter, scratch=[WORK_DIR]) as publisher:
        cache = ArtifactCache(output / WORK_DIR, publisher.reporter)
        with open_runner(cache, machines) as runner:
            cohort = _prepare_cohort(ct_method, rows, runner, skip_failed=skip_failed)
            raise_if_problems(_find_fold_problems(ct_method, [scan.row for scan in cohort.scans]), table)
            _require_distinct_scans(cohort.scans)

            score_tasks = _plan_cross_validation(ct_method, cohort.scans, weights, output)
            final_task = make_ct_fit_task("all-cases/model", ct_method, cohort.scans, weights)
            goals = [*score_tasks.values(), final_task]
            cache.check(final_task, every_byte=True)  # model/ is copied from it
            plan = f"Plan: preset {ct_method.recipe.preset}; {pluralise(len(goals), 'model')} on {machines}."
            publisher.reporter.say(plan)
            report_rerun_reasons(rerun_reasons(cache.pending(goals), cache).values(), publisher.reporter)
            runner.run(goals)

            final_model = CtModel.open(shutil.copytree(cache.path(final_task), publisher.stage / MODEL_DIR))
            scored = _collect_cross_validation(cohort, score_tasks, cache, ct_model_caveats(final_model))
            return _publish(ct_method, publisher, scored)


def evaluate(
    model: Path | str,
    table: Path | str,
    output: Path | str,
    *,
    method: str | None = None,
    exclude: Sequence[str] | None = None,
    skip_failed: bool = False,
    different_patients: bool = False,
    reporter: Reporter = SILENT,
) -> Results:
    """Measure a fitted model on labelled scans that it was not trained on.

    Args:
        model: The folder `model` of a CT study.
        table: A table of labelled scans, as `run_study` takes it for the model's method.
        output: The folder for the results and the work in progress.
        method: If given, the method to which the model must belong, such as "texture".
        exclude: Labels whose points are skipped, besides those that the model's recipe excludes.
        skip_failed: Whether to leave out scans that cannot be used, rather than stop.
        different_patients: Vouches that cases with the id of a training case are other patients. A scan with the
            content of a training scan is still refused.
        reporter: Receives messages and progress.

    Returns:
        The results, whose `tables` hold every CSV file by name.

    Raises:
        InputError: If the model, the table or a scan cannot be used.
        LeakError: If the model was trained on any of the scans or cases.
    """
    ct_model = open_ct_model(Path(model), method)
    output = Path(output)
    ct_method = restore_method(ct_model)
    if exclude:
        settings = ct_method.recipe.model_dump()
        ct_method.recipe = ct_method.recipe.resolve(settings, {"exclude": [*settings.get("exclude", ()), *exclude]})
    rows, problems = _read_and_check_rows(ct_method, Path(table))
    raise_if_problems(problems, table)

    with open_publisher(output, "ct evaluation", CT_STUDY_OUTPUTS, reporter, scratch=[WORK_DIR]) as publisher:
        cache = ArtifactCache(output / WORK_DIR, publisher.reporter)
        runner = Runner(cache, Machines((default_device(),)))
        cohort = _prepare_cohort(ct_method, rows, runner, skip_failed=skip_failed)
        require_held_out(ct_model.artifact.lineage, scan_lineages(cohort.scans), different_patients=different_patients)
        _require_distinct_scans(cohort.scans)

        score_task = make_ct_score_task(
            "scores", ct_model.artifact, cohort.scans, whole_scans=True, different_patients=different_patients
        )
        runner.run([score_task])
        scores = cache.result(score_task)

        caveat_keys = ct_model_caveats(ct_model)
        if different_patients:
            caveat_keys += ("different-patients",)
        design = (
            f"The model was fitted to {pluralise(ct_model.details.cases, 'case')}, and no scan scored here was "
            "recognised as one of theirs. A patient who was scanned again under a new id would go unnoticed."
        )
        scored = ScoredCohort(cohort, read_score_tables(scores), [scores], [ct_model.artifact], caveat_keys, design)
        return _publish(ct_method, publisher, scored)


def _read_and_check_rows(method: AnyMethod, table: Path) -> tuple[list[ScanRow], list[Message]]:
    """Return the table's rows, and every problem that can be found without opening a scan."""
    rows, problems = method.read_rows(table)
    for row in rows:
        if not all(map(exists, row.files.values())):
            continue  # reading the table has reported the missing file
        try:
            method.check_row(row)
        except InputError as error:
            problem = as_problem(error)
            problems.append(problem.at(row=row.line) if row.line else problem)
    return rows, problems


def _make_folds(
    method: AnyMethod, rows: Sequence[ScanRow], seed: int, strata: Mapping[str, str] | None = None
) -> Folds:
    one_class = {row.case: "the table" for row in rows}  # a scan may show several classes, so none is required
    return make_folds(one_class, rows, method.recipe.folds, seed, strata=strata)


def _find_fold_problems(method: AnyMethod, rows: Sequence[ScanRow]) -> list[Message]:
    """Return the problems that prevent splitting the rows into folds, and into scanners or kernels."""
    problems = _make_folds(method, rows, seed=0).problems
    column = method.group_column
    groups = [row.cells.get(column) for row in rows]
    if any(groups) and not all(groups):
        problems.append(f"only some rows have a `{column}`; give it for all or for none")
    if ALL_GROUPS in groups:
        problems.append(f"a `{column}` is named {ALL_GROUPS}, as results name them all together; rename it")
    return problems


def _prepare_cohort(method: AnyMethod, rows: Sequence[ScanRow], runner: Runner, *, skip_failed: bool) -> PreparedCohort:
    """Extract every scan's arrays. Ineligible scans are left out, and failed ones too if `skip_failed` is set."""
    cache = runner.artifact_cache
    tasks = [make_ct_prepare_task(method, row) for row in rows]
    _delete_failures(tasks, cache)  # those of a run that was stopped, or of version 0.1
    runner.run(tasks)
    scans = [PreparedScan(cache.result(task), row) for task, row in zip(tasks, rows, strict=True)]
    _delete_failures(tasks, cache)

    left_out = {}
    for scan in scans:
        details = scan.details
        if details.left_out:
            problem = Problem(f"{scan.row.name} (case {scan.case})", details.left_out, kind=details.left_out_kind)
            left_out[problem] = details
    if len(left_out) == len(scans):
        raise InputError("No scan can be used.", *left_out)
    failures = [problem for problem, details in left_out.items() if details.failed]
    if failures and not skip_failed:
        raise InputError(*failures, "Mend or remove these, or give --skip-failed.")
    for message in group_messages(left_out):
        runner.reporter.say(f"Left out: {message}")
    return PreparedCohort([scan for scan in scans if not scan.details.left_out], list(left_out))


def _delete_failures(tasks: Sequence[Task], cache: ArtifactCache) -> None:
    """Delete the artifacts of failed scans, so that the next run tries again. A lack of memory, for one, may pass."""
    for task in set(tasks).difference(cache.pending(tasks)):
        if cache.result(task).details_as(ScanDetails).failed:
            shutil.rmtree(cache.path(task))


def _require_distinct_scans(scans: Sequence[PreparedScan]) -> None:
    """Raise `LeakError` if two scans share content, even within a case, as a scan listed twice would count twice."""
    lineages = ((f"{scan.case} (scan {scan.row.name})", scan.artifact.lineage) for scan in scans)
    require_distinct_patients(lineages, different_patients=True)


def _plan_cross_validation(
    method: AnyMethod, scans: Sequence[PreparedScan], weights: PretrainedFiles, output: Path
) -> dict[CtSplit, Task]:
    """Return the scoring task of each split, which has the task that fits its model as an input.

    Each repeat draws new folds, unless the table gives them. If the scans come from several groups (scanners or
    kernels), each fold also has a model for each group alone. Every model scores all the fold's held-out scans.
    """
    column = method.group_column
    group_by_scan = {scan.row.name: scan.row.cells.get(column, "") for scan in scans}
    groups = sorted(set(group_by_scan.values()))
    training_groups = [ALL_GROUPS, *groups] if len(groups) > 1 else [ALL_GROUPS]
    group_by_case = {scan.case: group_by_scan[scan.row.name] for scan in scans}
    strata = method.strata(scans)
    for case, group in group_by_case.items():
        strata[case] = f"{group}\0{strata[case]}"

    score_tasks = {}
    for repeat in range(1, 1 + method.repeats):
        seed = method.recipe.seed * 1000 + repeat
        folds = _make_folds(method, [scan.row for scan in scans], seed, strata)
        fold_by_case = keep_earlier_folds(folds, strata, seed, output)
        for fold_number, fold in enumerate(fold_names(fold_by_case), 1):
            held_out = [scan for scan in scans if fold_by_case[scan.case] == fold]
            remaining = [scan for scan in scans if fold_by_case[scan.case] != fold]
            for group_number, group in enumerate(training_groups):
                training = [scan for scan in remaining if group in (ALL_GROUPS, group_by_scan[scan.row.name])]
                if not training:
                    raise InputError(f"Every case of {group} is in fold {fold}. Add cases, or drop `{column}`.")
                name = f"fold-{fold_number}/repeat-{repeat}"
                if group_number:
                    name += f"-{column}-{group_number}"
                fit_task = make_ct_fit_task(name, method, training, weights)
                score_tasks[CtSplit(repeat, fold, group)] = make_ct_score_task(
                    f"{name}-scores", fit_task, held_out, whole_scans=repeat == 1 and group == ALL_GROUPS
                )
    return score_tasks


def _collect_cross_validation(
    cohort: PreparedCohort, score_tasks: Mapping[CtSplit, Task], cache: ArtifactCache, caveat_keys: tuple[str, ...]
) -> ScoredCohort:
    """Join the tables of the finished scoring tasks, with columns that name each row's split."""
    scores = []
    models = []
    tables_by_split = []
    for split, task in score_tasks.items():
        artifact = cache.result(task)
        scores.append(artifact)
        tables = read_score_tables(artifact)
        tables_by_split.append({name: table.assign(**split._asdict()) for name, table in tables.items()})
        if split.trained_on == ALL_GROUPS:
            models.append(cache.result(task.inputs["model"]))
    num_folds = len({split.fold for split in score_tasks})
    design = (
        f"Cross-validated by case in {num_folds} folds. No scan or case that a model "
        "was scored on took part in its fitting, stopping, selection or thresholds. The folder model holds a "
        "further model, fitted to all cases."
    )
    return ScoredCohort(cohort, concat_tables(tables_by_split), scores, models, caveat_keys, design)


def _publish(method: AnyMethod, publisher: Publisher, scored: ScoredCohort) -> Results:
    """Write and publish the maps, tables, metrics and report."""
    cohort = scored.cohort
    for scores in scored.scores:
        if (scores.path / SCANS_FOLDER).exists():
            shutil.copytree(scores.path / SCANS_FOLDER, publisher.stage / SCANS_FOLDER, dirs_exist_ok=True)
    content = method.summarise(scored.tables, scored.models)
    num_cases = len({scan.case for scan in cohort.scans})
    metrics: dict[str, Any] = {
        "method": method.name,
        "finding": content.conclusions,
        "warnings": [
            *method.warnings([scan.row for scan in cohort.scans]),
            *format_quality_warnings(scored.tables["cases"].to_dict("records")),
        ],
        "marks": list(scored.caveat_keys),
        "left_out": [str(problem) for problem in cohort.left_out],
        "cases": num_cases,
        "scans": len(cohort.scans),
        **estimates_to_json(content.metrics),
    }
    settings = method.recipe.model_dump(mode="json")

    def write_report(results: Results) -> None:
        write_ct_report(
            publisher.stage,
            replace(results, tables=scored.tables),
            content,
            title=method.title,
            limitations=method.limitations,
            left_out=results.failures,
            design=f"{pluralise(len(cohort.scans), 'scan')} of {pluralise(num_cases, 'case')}. {scored.design}",
            settings=settings,
        )

    results = write_results(
        publisher,
        with_caveat_notes(scored.tables, scored.caveat_keys),
        metrics,
        result_rows=ct_result_rows,
        write_pages=write_report,
        problems=cohort.left_out,
        choices=[sorted(model.key for model in scored.models)],
        settings=settings,
    )
    return replace(results, tables=scored.tables)  # only the files have the column of notes
