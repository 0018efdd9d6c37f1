"""From a table of scans to published results: cross-validation by case, or the evaluation of a fitted model."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os.path import exists
from pathlib import Path
from typing import Any, NamedTuple

from classify.metrics import THRESHOLD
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
from wsi_ipf.experiment.leak_guard import require_distinct_patients, require_held_out
from wsi_ipf.experiment.publisher import Publisher, open_publisher, write_results
from wsi_ipf.experiment.results import MODEL_DIR, ResultRow, Results, yes_or_no
from wsi_ipf.workflow.artifact_cache import ArtifactCache, report_rerun_reasons, rerun_reasons
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.machines import DaskScheduler, Devices, Machines
from wsi_ipf.workflow.progress_file import WORK_DIR
from wsi_ipf.workflow.runner import Runner, open_runner
from wsi_ipf.workflow.tasks import Task


class CtSplit(NamedTuple):
    repeat: int
    fold: str
    trained_on: str


class PreparedCohort(NamedTuple):
    scans: list[PreparedScan]
    left_out: list[Problem]


class ScoredCohort(NamedTuple):
    """All that is published of a study or an evaluation."""

    cohort: PreparedCohort
    tables: ResultTables
    scores: Sequence[Artifact]
    fits: Sequence[Artifact]
    caveat_keys: tuple[str, ...]
    design: str  # for the report's methods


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
    """Cross-validate by case, and fit a model to all cases. A rerun skips what is finished."""
    table, output = Path(table), Path(output)
    chosen = get_method_class(method).for_table(table).from_preset(preset, config, settings)
    rows, problems = _checked(chosen, table)
    raise_if_problems(problems + _fold_problems(chosen, rows), table)
    weights, machines = PretrainedFiles.of(chosen), Machines.select(devices, scheduler)
    with (
        open_publisher(output, f"ct {method} study", CT_STUDY_OUTPUTS, reporter, scratch=[WORK_DIR]) as publisher,
        open_runner(artifact_cache := ArtifactCache(output / WORK_DIR, publisher.reporter), machines) as runner,
    ):
        cohort = _prepared(chosen, rows, runner, skip_failed)
        raise_if_problems(_fold_problems(chosen, [scan.row for scan in cohort.scans]), table)
        _require_separate(cohort.scans)
        scorings = _cross_validation(chosen, cohort.scans, weights)
        final = make_ct_fit_task("all-cases/model", chosen, cohort.scans, weights)
        goals = [*scorings.values(), final]
        artifact_cache.check(final, every_byte=True)  # model/ is copied from it
        publisher.reporter.say(f"Plan: preset {chosen.recipe.preset}; {pluralise(len(goals), 'model')} on {machines}.")
        report_rerun_reasons(rerun_reasons(artifact_cache.pending(goals), artifact_cache).values(), publisher.reporter)
        runner.run(goals)
        scores = [artifact_cache.result(task) for task in scorings.values()]
        tables = concat_tables(
            {name: part.assign(**split._asdict()) for name, part in read_score_tables(score).items()}
            for split, score in zip(scorings, scores, strict=True)
        )
        design = (
            f"Cross-validated by case in {len({split.fold for split in scorings})} folds. No scan or case that a model "
            "was scored on took part in its fitting, stopping, selection or thresholds. The folder model holds a "
            "further model, fitted to all cases."
        )
        fits = [
            artifact_cache.result(task.inputs["model"])
            for split, task in scorings.items()
            if split.trained_on == ALL_GROUPS
        ]
        model = CtModel.open(shutil.copytree(artifact_cache.path(final), publisher.stage / MODEL_DIR))
        return _published(
            chosen, publisher, ScoredCohort(cohort, tables, scores, fits, ct_model_caveats(model), design)
        )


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
    """Measure a model on labelled scans. Raises `LeakError` if any of them shaped it."""
    trained, output = open_ct_model(Path(model), method), Path(output)
    chosen = restore_method(trained)
    if exclude:
        settings = chosen.recipe.model_dump()
        chosen.recipe = chosen.recipe.resolve(settings, {"exclude": [*settings.get("exclude", ()), *exclude]})
    rows, problems = _checked(chosen, Path(table))
    raise_if_problems(problems, table)
    with open_publisher(output, "ct evaluation", CT_STUDY_OUTPUTS, reporter, scratch=[WORK_DIR]) as publisher:
        runner = Runner(ArtifactCache(output / WORK_DIR, publisher.reporter), Machines((default_device(),)))
        cohort = _prepared(chosen, rows, runner, skip_failed)
        require_held_out(trained.artifact.lineage, scan_lineages(cohort.scans), different_patients)
        _require_separate(cohort.scans)
        runner.run([task := make_ct_score_task("scores", trained.artifact, cohort.scans, True, different_patients)])
        scores = runner.artifact_cache.result(task)
        caveat_keys = (
            (*ct_model_caveats(trained), "different-patients") if different_patients else ct_model_caveats(trained)
        )
        design = (
            f"The model was fitted to {pluralise(trained.details.cases, 'case')}, and no scan scored here was "
            "recognised as one of theirs. A patient who was scanned again under a new id would go unnoticed."
        )
        scored = ScoredCohort(cohort, read_score_tables(scores), [scores], [trained.artifact], caveat_keys, design)
        return _published(chosen, publisher, scored)


def _checked(method: AnyMethod, table: Path) -> tuple[list[ScanRow], list[Message]]:
    rows, problems = method.read_rows(table)
    for row in rows:
        try:
            if all(map(exists, row.files.values())):
                method.check_row(row)
        except InputError as error:
            problems.append(as_problem(error).at(row=row.line) if row.line else as_problem(error))
    return rows, problems


def _make_folds(
    method: AnyMethod, rows: Sequence[ScanRow], seed: int, strata: Mapping[str, str] | None = None
) -> Folds:
    one_class = {row.case: "the table" for row in rows}  # a scan may show several classes, so none is required
    return make_folds(one_class, rows, method.recipe.folds, seed, strata=strata)


def _fold_problems(method: AnyMethod, rows: Sequence[ScanRow]) -> list[Message]:
    problems = _make_folds(method, rows, seed=0).problems
    if len({bool(row.cells.get(method.group_column)) for row in rows}) > 1:
        problems.append(f"only some rows have a `{method.group_column}`; give it for all or for none")
    if any(row.cells.get(method.group_column) == ALL_GROUPS for row in rows):
        problems.append(
            f"a `{method.group_column}` is named {ALL_GROUPS}, as results name them all together; rename it"
        )
    return problems


def _prepared(method: AnyMethod, rows: Sequence[ScanRow], runner: Runner, skip_failed: bool) -> PreparedCohort:
    tasks = [make_ct_prepare_task(method, row) for row in rows]
    _forget_failures(tasks, runner.artifact_cache)  # those of a run that was stopped, or of version 0.1
    runner.run(tasks)
    scans = [PreparedScan(runner.artifact_cache.result(task), row) for task, row in zip(tasks, rows, strict=True)]
    _forget_failures(tasks, runner.artifact_cache)
    left_out = {
        Problem(f"{s.row.name} (case {s.case})", s.details.left_out, kind=s.details.left_out_kind): s
        for s in scans
        if s.details.left_out
    }
    failed = [reason for reason, scan in left_out.items() if not scan.details.ineligible]
    if len(left_out) == len(scans):
        raise InputError("No scan can be used.", *left_out)
    if failed and not skip_failed:
        raise InputError(*failed, "Mend or remove these, or give --skip-failed.")
    for reason in group_messages(left_out):
        runner.reporter.say(f"Left out: {reason}")
    return PreparedCohort([scan for scan in scans if not scan.details.left_out], list(left_out))


def _forget_failures(tasks: Sequence[Task], artifact_cache: ArtifactCache) -> None:
    """The cause may pass, as a lack of memory does, so such a scan is tried again by the next run."""
    for task in set(tasks).difference(artifact_cache.pending(tasks)):
        facts = artifact_cache.result(task).details_as(ScanDetails)
        if facts.left_out and not facts.ineligible:
            shutil.rmtree(artifact_cache.path(task))


def _require_separate(scans: Sequence[PreparedScan]) -> None:
    """Scan by scan, as one that is listed twice would also count twice."""
    require_distinct_patients(
        ((f"{s.case} (scan {s.row.name})", s.artifact.lineage) for s in scans), different_patients=True
    )


def _cross_validation(
    method: AnyMethod, scans: Sequence[PreparedScan], weights: PretrainedFiles
) -> dict[CtSplit, Task]:
    """Each repeat deals the cases again, unless the table gives folds. Every model scores all held-out scans."""
    group_of = {scan.row.name: scan.row.cells.get(method.group_column, "") for scan in scans}
    groups = sorted(set(group_of.values())) if len(set(group_of.values())) > 1 else []
    strata = method.strata(scans)
    for case, group in {scan.case: group_of[scan.row.name] for scan in scans}.items():
        strata[case] = f"{group}\0{strata[case]}"
    scorings = {}
    for repeat in range(1, 1 + method.repeats):
        seed = method.recipe.seed * 1000 + repeat
        folds = _make_folds(method, [scan.row for scan in scans], seed, strata).by_case
        for number, fold in enumerate(fold_names(folds), 1):
            held_out = [scan for scan in scans if folds[scan.case] == fold]
            for index, group in enumerate([ALL_GROUPS, *groups]):
                training = [s for s in scans if folds[s.case] != fold and group in (ALL_GROUPS, group_of[s.row.name])]
                if not training:
                    raise InputError(
                        f"Every case of {group} is in fold {fold}. Add cases, or drop `{method.group_column}`."
                    )
                name = f"fold-{number}/repeat-{repeat}" + (f"-{method.group_column}-{index}" if index else "")
                model = make_ct_fit_task(name, method, training, weights)
                whole_scans = (repeat, group) == (1, ALL_GROUPS)
                scorings[CtSplit(repeat, fold, group)] = make_ct_score_task(
                    f"{name}-scores", model, held_out, whole_scans, False
                )
    return scorings


def _published(method: AnyMethod, publisher: Publisher, scored: ScoredCohort) -> Results:
    stage, cohort = publisher.stage, scored.cohort
    for folder in (score.path / SCANS_FOLDER for score in scored.scores if (score.path / SCANS_FOLDER).exists()):
        shutil.copytree(folder, stage / SCANS_FOLDER, dirs_exist_ok=True)
    summary = method.summarise(scored.tables, scored.fits)
    cases = len({scan.case for scan in cohort.scans})
    metrics: dict[str, Any] = {
        "method": method.name,
        "finding": summary.conclusions,
        "warnings": [
            *method.warnings([scan.row for scan in cohort.scans]),
            *format_quality_warnings(scored.tables["cases"].to_dict("records")),
        ],
        "marks": list(scored.caveat_keys),
        "left_out": [str(problem) for problem in cohort.left_out],
        "cases": cases,
        "scans": len(cohort.scans),
        **estimates_to_json(summary.metrics),
    }
    settings = method.recipe.model_dump(mode="json")

    def write_report(results: Results) -> None:
        write_ct_report(
            stage,
            replace(results, tables=scored.tables),
            summary,
            title=method.title,
            limits=method.limitations,
            left_out=results.failures,
            design=f"{pluralise(len(cohort.scans), 'scan')} of {pluralise(cases, 'case')}. {scored.design}",
            settings=settings,
        )

    return write_results(
        publisher,
        with_caveat_notes(scored.tables, scored.caveat_keys),
        metrics,
        result_rows=ct_result_rows,
        write_pages=write_report,
        problems=cohort.left_out,
        choices=[sorted(fit.key for fit in scored.fits)],
        settings=settings,
    )


def ct_result_rows(metrics: Mapping[str, Any]) -> Iterator[ResultRow]:
    """Each method has some of these keys."""
    primary = metrics.get("primary")

    def of_models(result: ResultRow, models: Mapping[str, Any]) -> Iterator[ResultRow]:
        for name, figures in models.items():
            yield from _each(result._replace(name=name, primary=yes_or_no(name == primary) if primary else ""), figures)

    if "classes" in metrics:  # of labelled points
        for design, models in metrics["results"].items():
            yield from of_models(ResultRow(level="point", group=design), models)
        for number, (design, row) in enumerate(metrics["comparisons"].items()):
            pair = ResultRow(metrics["primary"], minus=row["minus"], level="point", group=design)
            figures = {f"{key}_difference": found for key, found in row.items() if isinstance(found, Mapping)}
            yield from _each(pair._replace(primary=yes_or_no(number == 0)), figures | {"p": row["p"]})
        yield ResultRow("always one pattern", level="point").with_value("chance", metrics["chance"])
    else:
        yield from of_models(ResultRow(level="case" if primary else "nodule"), metrics.get("results", {}))
    yield from of_models(ResultRow(level="case", group="whole lungs"), metrics.get("agreement", {}))
    yield from _each(ResultRow("ILA score", level="case"), metrics.get("ila_score", {}))
    if "weighted_kappa" in metrics:
        yield ResultRow("the two readers", level="case").with_value("weighted_kappa", metrics["weighted_kappa"])
    yield from _of_nodules(metrics)


def _of_nodules(metrics: Mapping[str, Any]) -> Iterator[ResultRow]:
    detector, network = ResultRow("detector", level="nodule"), ResultRow("network", level="nodule")
    if "false_positives_per_scan" in metrics:
        yield detector._replace(level="scan").with_value(
            "false_positives_per_scan", metrics["false_positives_per_scan"]
        )
    for rate, found in metrics.get("froc", {}).items():
        at_rate = detector._replace(group=f"at {rate} false positives a scan")
        yield detector.with_value("froc_score", found) if rate == "score" else at_rate.with_value("sensitivity", found)
    for size, row in metrics.get("by_size", {}).items():
        yield detector._replace(group=size, n=row["found"] + row["missed"]).with_value(
            "sensitivity", row["sensitivity"]
        )
    if "auc_difference" in metrics:
        yield network._replace(minus="mean density").with_value("auc_difference", metrics["auc_difference"])
    for row in metrics.get("ground_glass", ()):
        threshold = row["threshold"]
        at = network._replace(group=f"ground glass from {threshold}", primary=yes_or_no(threshold == THRESHOLD))
        yield from _each(at, {key: row[key] for key in ("sensitivity", "specificity", "precision", "f_score")})


def _each(result: ResultRow, figures: Mapping[str, Any]) -> Iterator[ResultRow]:
    return (result.with_value(measure, found) for measure, found in figures.items())
