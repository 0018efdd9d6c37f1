"""From a table of scans to a report: cross-validation by case, or the evaluation of a finished model."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from os.path import exists
from pathlib import Path
from typing import Any, NamedTuple

from wsi_ipf.ct.study.method import ALL_GROUPS, Tables, method_named
from wsi_ipf.ct.study.outputs import SCANS, WORK, CtResults, staged, write_results
from wsi_ipf.ct.study.prepared import Prepared
from wsi_ipf.ct.study.summary import as_json
from wsi_ipf.ct.study.tasks import (
    MODEL_KIND,
    AnyMethod,
    fit_task,
    joined,
    method_of,
    prepare_task,
    read_scores,
    require_held_out,
    score_task,
)
from wsi_ipf.ct.table import ScanRow
from wsi_ipf.errors import InputError, refuse
from wsi_ipf.progress import SILENT, Reporter, counted
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.folds import choose_folds, fold_names, stratified_folds
from wsi_ipf.workflow.machines import Devices, Machines, Scheduler
from wsi_ipf.workflow.runner import Runner, open_runner
from wsi_ipf.workflow.tasks import Task


class Split(NamedTuple):
    repeat: int
    fold: str
    trained_on: str


class Cohort(NamedTuple):
    scans: list[Prepared]
    left_out: list[str]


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
) -> CtResults:
    """Cross-validate by case, and fit a model to all cases. A rerun skips what is finished."""
    chosen, table, output = method_named(method).chosen(preset, config, settings), Path(table), Path(output)
    rows, problems = _checked(chosen, table)
    refuse(problems + _fold_problems(chosen, rows), table)
    weights, kind, machines = chosen.weights(), f"ct {method} study", Machines.chosen(devices, scheduler)
    with staged(output, kind, reporter) as stage, open_runner(output / WORK, machines, reporter) as runner:
        cohort = _prepared(chosen, rows, runner, skip_failed)
        refuse(_fold_problems(chosen, [scan.row for scan in cohort.scans]) + _shared_scans(cohort.scans), table)
        scorings = _cross_validation(chosen, cohort.scans, weights)
        final = fit_task("all-cases/model", chosen, cohort.scans, weights)
        reporter.say(f"Plan: preset {chosen.recipe.preset}; {counted(len(scorings) + 1, 'model')} on {machines}.")
        runner.run([*scorings.values(), final])
        scores = [runner.result(task) for task in scorings.values()]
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
            runner.result(task.inputs["model"]) for split, task in scorings.items() if split.trained_on == ALL_GROUPS
        ]
        shutil.copytree(runner.result(final).path, stage / "model")
        marks = runner.result(final).details["marks"]
        return _published(chosen, stage, tables, scores, fits, cohort, marks, design)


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
) -> CtResults:
    """Measure a model on labelled scans. Raises `LeakError` if any of them shaped it."""
    trained, output, kind = open_model(Path(model), method), Path(output), "ct evaluation"
    chosen = method_of(trained)
    if exclude:
        settings = chosen.recipe.model_dump()
        chosen.recipe = chosen.recipe.resolve(settings, {"exclude": [*settings.get("exclude", ()), *exclude]})
    rows, problems = _checked(chosen, Path(table))
    refuse(problems, table)
    runner = Runner(output / WORK, default_device(), reporter)
    with staged(output, kind, reporter) as stage:
        cohort = _prepared(chosen, rows, runner, skip_failed)
        require_held_out(trained, cohort.scans, different_patients)
        refuse(_shared_scans(cohort.scans), table)
        runner.run([task := score_task("scores", trained, cohort.scans, True, different_patients)])
        scores, marks = runner.result(task), [*trained.details["marks"], *["different-patients"] * different_patients]
        design = (
            f"The model was fitted to {counted(trained.details['cases'], 'case')}, and no scan scored here is "
            "among theirs. A patient who was scanned again under a new id would go unnoticed."
        )
        return _published(chosen, stage, read_scores(scores), [scores], [trained], cohort, marks, design)


def open_model(path: Path, method: str | None) -> Artifact:
    model = Artifact.open(path, MODEL_KIND)
    if method and (own := model.manifest["settings"]["method"]) != method:
        raise InputError(f"{path}: is a model of `ct {own}`, not of `ct {method}`. Use that command.")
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
    runner.run(tasks)
    scans = [Prepared(runner.result(task), row) for task, row in zip(tasks, rows, strict=True)]
    left_out = {
        f"{s.row.name} (case {s.case}): {s.artifact.details['left_out']}": s
        for s in scans
        if "left_out" in s.artifact.details
    }
    failed = [reason for reason, scan in left_out.items() if not scan.artifact.details["ineligible"]]
    if len(left_out) == len(scans):
        raise InputError("\n".join(["No scan can be used.", *left_out]))
    if failed and not skip_failed:
        raise InputError("\n".join([*failed, "Mend or remove these, or give --skip-failed."]))
    for reason in left_out:
        runner.reporter.say(f"Left out: {reason}")
    return Cohort([scan for scan in scans if "left_out" not in scan.artifact.details], list(left_out))


def _shared_scans(scans: Sequence[Prepared]) -> list[str]:
    owners = defaultdict(set)
    for scan in scans:
        for plane in scan.artifact.lineage.patches:
            owners[plane].add(f"{scan.row.name} (case {scan.case})")
    shared = sorted({" and ".join(sorted(names)) for names in owners.values() if len(names) > 1})
    return [f"{names} hold the same slices; keep one of them" for names in shared]


def _cross_validation(method: AnyMethod, scans: Sequence[Prepared], weights: dict[str, Path]) -> dict[Split, Task]:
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


def _published(
    method: AnyMethod,
    stage: Path,
    tables: Tables,
    scores: Sequence[Artifact],
    fits: Sequence[Artifact],
    cohort: Cohort,
    marks: Sequence[str],
    design: str,
) -> CtResults:
    for folder in (score.path / SCANS for score in scores if (score.path / SCANS).exists()):
        shutil.copytree(folder, stage / SCANS, dirs_exist_ok=True)
    summary = method.summarise(tables, [fit.details for fit in fits])
    cases = len({scan.case for scan in cohort.scans})
    metrics: dict[str, Any] = {
        "method": method.name,
        "finding": summary.finding,
        "marks": list(marks),
        "left_out": cohort.left_out,
    }
    metrics |= {"cases": cases, "scans": len(cohort.scans), **as_json(summary.metrics)}
    results = CtResults(stage.parent, tables, metrics, cohort.left_out, marks)
    write_results(
        stage,
        results,
        summary,
        title=method.title,
        limits=method.limits,
        left_out=cohort.left_out,
        design=f"{counted(len(cohort.scans), 'scan')} of {counted(cases, 'case')}. {design}",
        settings=method.recipe.model_dump(mode="json"),
    )
    return results
