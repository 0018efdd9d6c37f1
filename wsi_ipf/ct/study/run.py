"""From a table of scans to a report: cross-validation by case, or the evaluation of a finished model."""

import shutil
from collections.abc import Sequence
from os.path import exists
from pathlib import Path
from typing import Any, NamedTuple

from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.listing import grouped, in_grouped_lines
from wsi_ipf.core.progress import SILENT, Reporter, counted
from wsi_ipf.ct.caveats import warnings_about
from wsi_ipf.ct.study.method import ALL_GROUPS, CROPS, Tables, method_named
from wsi_ipf.ct.study.outputs import MEASURED_NAMES, SCANS, write_marked_tables, write_report
from wsi_ipf.ct.study.prepared import Prepared
from wsi_ipf.ct.study.record import CtModel, ScanFacts
from wsi_ipf.ct.study.result_rows import ct_results
from wsi_ipf.ct.study.summary import as_json
from wsi_ipf.ct.study.tasks import (
    AnyMethod,
    Weights,
    fit_task,
    joined,
    marks_of,
    method_of,
    patients_in,
    prepare_task,
    read_scores,
    score_task,
)
from wsi_ipf.ct.table import ScanRow
from wsi_ipf.experiment.folds import choose_folds, fold_names, stratified_folds
from wsi_ipf.experiment.guard import require_held_out, require_separate
from wsi_ipf.experiment.publishing import Publisher, looks_warning, publishing
from wsi_ipf.experiment.results import MODEL, Results, write_metrics
from wsi_ipf.experiment.results_table import write_results
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.board import WORK
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.machines import Devices, Machines, Scheduler
from wsi_ipf.workflow.reasons import reasons_for, say_why
from wsi_ipf.workflow.runner import Runner, open_runner
from wsi_ipf.workflow.shelf import Shelf
from wsi_ipf.workflow.tasks import Task


class Split(NamedTuple):
    repeat: int
    fold: str
    trained_on: str


class Cohort(NamedTuple):
    scans: list[Prepared]
    left_out: list[str]


class Scored(NamedTuple):
    """All that is published of a study or an evaluation."""

    cohort: Cohort
    tables: Tables
    scores: Sequence[Artifact]
    fits: Sequence[Artifact]
    marks: tuple[str, ...]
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
    scheduler: Scheduler = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> Results:
    """Cross-validate by case, and fit a model to all cases. A rerun skips what is finished."""
    table, output = Path(table), Path(output)
    chosen = method_named(method).for_table(table).chosen(preset, config, settings)
    rows, problems = _checked(chosen, table)
    refuse(problems + _fold_problems(chosen, rows), table)
    weights, machines = Weights.of(chosen), Machines.chosen(devices, scheduler)
    with (
        publishing(output, f"ct {method} study", MEASURED_NAMES, reporter, scratch=[WORK]) as publisher,
        open_runner(shelf := Shelf(output / WORK, publisher.reporter), machines) as runner,
    ):
        cohort = _prepared(chosen, rows, runner, skip_failed)
        refuse(_fold_problems(chosen, [scan.row for scan in cohort.scans]), table)
        _require_separate(cohort.scans)
        scorings = _cross_validation(chosen, cohort.scans, weights)
        final = fit_task("all-cases/model", chosen, cohort.scans, weights)
        goals = [*scorings.values(), final]
        shelf.check(final, every_byte=True)  # model/ is copied from it
        publisher.reporter.say(f"Plan: preset {chosen.recipe.preset}; {counted(len(goals), 'model')} on {machines}.")
        say_why(reasons_for(shelf.pending(goals), shelf).values(), publisher.reporter)
        runner.run(goals)
        scores = [shelf.result(task) for task in scorings.values()]
        tables = joined(
            {name: part.assign(**split._asdict()) for name, part in read_scores(score).items()}
            for split, score in zip(scorings, scores, strict=True)
        )
        design = (
            f"Cross-validated by case in {len({split.fold for split in scorings})} folds. No scan or case that a model "
            "was scored on took part in its fitting, stopping, selection or thresholds. The folder model holds a "
            "further model, fitted to all cases."
        )
        fits = [
            shelf.result(task.inputs["model"]) for split, task in scorings.items() if split.trained_on == ALL_GROUPS
        ]
        model = CtModel.open(shutil.copytree(shelf.path(final), publisher.stage / MODEL))
        return _published(chosen, publisher, Scored(cohort, tables, scores, fits, marks_of(model), design))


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
    trained, output = open_model(Path(model), method), Path(output)
    chosen = method_of(trained)
    if exclude:
        settings = chosen.recipe.model_dump()
        chosen.recipe = chosen.recipe.resolve(settings, {"exclude": [*settings.get("exclude", ()), *exclude]})
    rows, problems = _checked(chosen, Path(table))
    refuse(problems, table)
    with publishing(output, "ct evaluation", MEASURED_NAMES, reporter, scratch=[WORK]) as publisher:
        runner = Runner(Shelf(output / WORK, publisher.reporter), Machines((default_device(),)))
        cohort = _prepared(chosen, rows, runner, skip_failed)
        require_held_out(trained.artifact.lineage, patients_in(cohort.scans), different_patients)
        _require_separate(cohort.scans)
        runner.run([task := score_task("scores", trained.artifact, cohort.scans, True, different_patients)])
        scores = runner.shelf.result(task)
        marks = (*marks_of(trained), "different-patients") if different_patients else marks_of(trained)
        design = (
            f"The model was fitted to {counted(trained.facts.cases, 'case')}, and no scan scored here was "
            "recognised as one of theirs. A patient who was scanned again under a new id would go unnoticed."
        )
        scored = Scored(cohort, read_scores(scores), [scores], [trained.artifact], marks, design)
        return _published(chosen, publisher, scored)


def open_model(path: Path, method: str | None) -> CtModel:
    model = CtModel.open(path)
    command = "nodules" if model.settings.method == CROPS else model.settings.method
    if method and command != method:
        raise InputError(f"{path}: is a model of `ct {command}`, not of `ct {method}`. Use that command.")
    return model


def _checked(method: AnyMethod, table: Path) -> tuple[list[ScanRow], list[str]]:
    rows, problems = method.rows(table)
    for row in rows:
        try:
            if all(map(exists, row.files.values())):
                method.check(row)
        except InputError as error:
            problems.append(f"row {row.line}: {error}" if row.line else str(error))
    return rows, problems


def _fold_problems(method: AnyMethod, rows: Sequence[ScanRow]) -> list[str]:
    given = [(row.case, row.cells.get("fold", "")) for row in rows]
    problems = choose_folds({row.case: "the table" for row in rows}, given, method.recipe.folds, 0)[1]
    if len({bool(row.cells.get(method.grouped_by)) for row in rows}) > 1:
        problems.append(f"only some rows have a `{method.grouped_by}`; give it for all or for none")
    if any(row.cells.get(method.grouped_by) == ALL_GROUPS for row in rows):
        problems.append(f"a `{method.grouped_by}` is named {ALL_GROUPS}, as results name them all together; rename it")
    return problems


def _prepared(method: AnyMethod, rows: Sequence[ScanRow], runner: Runner, skip_failed: bool) -> Cohort:
    tasks = [prepare_task(method, row) for row in rows]
    _forget_failures(tasks, runner.shelf)  # those of a run that was stopped, or of version 0.1
    runner.run(tasks)
    scans = [Prepared(runner.shelf.result(task), row) for task, row in zip(tasks, rows, strict=True)]
    _forget_failures(tasks, runner.shelf)
    left_out = {f"{s.row.name} (case {s.case}): {s.facts.left_out}": s for s in scans if s.facts.left_out}
    failed = [reason for reason, scan in left_out.items() if not scan.facts.ineligible]
    if len(left_out) == len(scans):
        raise InputError(in_grouped_lines("No scan can be used.", *left_out))
    if failed and not skip_failed:
        raise InputError(in_grouped_lines(*failed, "Mend or remove these, or give --skip-failed."))
    for reason in grouped(left_out):
        runner.reporter.say(f"Left out: {reason}")
    return Cohort([scan for scan in scans if not scan.facts.left_out], list(left_out))


def _forget_failures(tasks: Sequence[Task], shelf: Shelf) -> None:
    """The cause may pass, as a lack of memory does, so such a scan is tried again by the next run."""
    for task in set(tasks).difference(shelf.pending(tasks)):
        facts = shelf.result(task).details_as(ScanFacts)
        if facts.left_out and not facts.ineligible:
            shutil.rmtree(shelf.path(task))


def _require_separate(scans: Sequence[Prepared]) -> None:
    """Scan by scan, as one that is listed twice would also count twice."""
    require_separate(((f"{s.case} (scan {s.row.name})", s.artifact.lineage) for s in scans), different_patients=True)


def _cross_validation(method: AnyMethod, scans: Sequence[Prepared], weights: Weights) -> dict[Split, Task]:
    """Each repeat deals the cases again, unless the table gives folds. Every model scores all held-out scans."""
    group_of = {scan.row.name: scan.row.cells.get(method.grouped_by, "") for scan in scans}
    groups = sorted(set(group_of.values())) if len(set(group_of.values())) > 1 else []
    strata = method.strata(scans)
    for case, group in {scan.case: group_of[scan.row.name] for scan in scans}.items():
        strata[case] = f"{group}\0{strata[case]}"
    given, scorings = {scan.case: scan.row.cells.get("fold", "") for scan in scans}, {}
    for repeat in range(1, 1 + method.repeats):
        seed = method.recipe.seed * 1000 + repeat
        folds = given if any(given.values()) else stratified_folds(strata, method.recipe.folds, seed)
        for number, fold in enumerate(fold_names(folds), 1):
            held_out = [scan for scan in scans if folds[scan.case] == fold]
            for index, group in enumerate([ALL_GROUPS, *groups]):
                training = [s for s in scans if folds[s.case] != fold and group in (ALL_GROUPS, group_of[s.row.name])]
                if not training:
                    raise InputError(
                        f"Every case of {group} is in fold {fold}. Add cases, or drop `{method.grouped_by}`."
                    )
                name = f"fold-{number}/repeat-{repeat}" + (f"-{method.grouped_by}-{index}" if index else "")
                model = fit_task(name, method, training, weights)
                whole_scans = (repeat, group) == (1, ALL_GROUPS)
                scorings[Split(repeat, fold, group)] = score_task(f"{name}-scores", model, held_out, whole_scans, False)
    return scorings


def _published(method: AnyMethod, publisher: Publisher, scored: Scored) -> Results:
    stage, cohort = publisher.stage, scored.cohort
    for folder in (score.path / SCANS for score in scored.scores if (score.path / SCANS).exists()):
        shutil.copytree(folder, stage / SCANS, dirs_exist_ok=True)
    write_marked_tables(stage, scored.tables, scored.marks)
    earlier_looks = publisher.count_look(sorted(fit.key for fit in scored.fits))
    summary = method.summarise(scored.tables, scored.fits)
    cases = len({scan.case for scan in cohort.scans})
    metrics: dict[str, Any] = {
        "method": method.name,
        "finding": summary.finding,
        "warnings": [
            *looks_warning(earlier_looks),
            *method.warnings([scan.row for scan in cohort.scans]),
            *warnings_about(scored.tables["cases"].to_dict("records")),
        ],
        "earlier_looks": earlier_looks,
        "marks": list(scored.marks),
        "left_out": cohort.left_out,
        "cases": cases,
        "scans": len(cohort.scans),
        **as_json(summary.metrics),
    }
    results = Results(publisher.folder, scored.tables, metrics, cohort.left_out, scored.marks)
    settings = method.recipe.model_dump(mode="json")
    write_metrics(stage, metrics)
    write_results(stage, ct_results(metrics), metrics)
    write_report(
        stage,
        results,
        summary,
        title=method.title,
        limits=method.limits,
        left_out=cohort.left_out,
        design=f"{counted(len(cohort.scans), 'scan')} of {counted(cases, 'case')}. {scored.design}",
        settings=settings,
    )
    publisher.publish(settings=settings)
    return results
