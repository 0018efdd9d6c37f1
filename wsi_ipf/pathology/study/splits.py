"""Measuring a study's closed-form arms over many splits, and testing its primary arm against shuffled labels.

This is a part of measuring the finished fits, so the plan does not list it. The work folder keeps it like any task.
"""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from classify.cross_validation import count_splits
from wsi_ipf.pathology.classifiers.splits import SplitScores, has_closed_form, splits_task
from wsi_ipf.pathology.report.tables import split_table
from wsi_ipf.pathology.study.fold import slugify
from wsi_ipf.pathology.study.plan import ArmRun, PlannedStudy, StudyPlan
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.tasks import Task, execute_task


class StudySplits:
    """The many splits of a study. Folds that the table or the sites give stay the only split.

    Args:
        study: The study, whose tasks are finished.
        cases: Each run's table of cases in the study's own split.

    Attributes:
        tables: For each run that has many splits, its cases in all of them.
        permutation_test: The permutation test as metrics.json holds it. It has a `name` if it is of the primary run.
    """

    def __init__(self, study: PlannedStudy, cases: Mapping[ArmRun, pd.DataFrame]) -> None:
        plan = study.plan
        artifacts = _run_tasks(study, splits_tasks(plan, study.fold_method))

        self.tables: dict[ArmRun, pd.DataFrame] = {}
        if _count_study_splits(plan, study.fold_method) > 1:
            for run, artifact in artifacts.items():
                self.tables[run] = _tabulate(SplitScores.read(artifact), cases[run], study)
        self.permutation_test: dict[str, Any] | None = None
        if plan.permutation:
            self.permutation_test = dict(study.artifact_cache.result(plan.permutation).details) or None
        elif test := artifacts[plan.primary].details:
            self.permutation_test = {**test, "name": plan.name_of(plan.primary)}


def splits_tasks(plan: StudyPlan, fold_method: str) -> dict[ArmRun, Task]:
    """Return the task of each run that is refitted to other splits, or to shuffled labels."""
    count = _count_study_splits(plan, fold_method)
    tasks = {}
    for run in plan.runs:
        model = plan.fold_model(run)
        permute = run == plan.primary and not plan.permutation
        if permute or (count > 1 and has_closed_form(model) and not run.arm.seeded):
            name = f"splits-{slugify(run.backbone)}-{run.arm.name}"
            options = {"permute": permute, "different_patients": plan.different_patients}
            tasks[run] = splits_task(name, model, plan.folds, count, plan.recipe.seed, **options)
    return tasks


def _count_study_splits(plan: StudyPlan, fold_method: str) -> int:
    return count_splits(len(plan.folds)) if fold_method == "stratified" else 1


def _run_tasks(study: PlannedStudy, tasks: Mapping[ArmRun, Task]) -> dict[ArmRun, Artifact]:
    """Run the tasks that are not finished, in this process, and return every one's artifact."""
    cache = study.artifact_cache
    if pending := cache.pending(tasks.values()):
        with cache.reporter.track("Refitting to other splits and to shuffled labels") as progress:
            for done, task in enumerate(pending):
                progress(done, len(pending))
                inputs = {name: cache.result(source) for name, source in task.inputs.items()}
                with cache.reporter.track(task.name) as task_progress:
                    execute_task(task, cache.path(task), inputs, "cpu", task_progress)
    return {run: cache.result(task) for run, task in tasks.items()}


def _tabulate(scores: SplitScores, first: pd.DataFrame, study: PlannedStudy) -> pd.DataFrame:
    """Return a run's rows of splits.csv. Those of the first split are copied from its table of cases."""
    classes = study.plan.shared.classes
    first = first.set_index("case").loc[scores.cases].reset_index()
    splits = enumerate(zip(scores.folds, scores.probabilities, strict=True), 1)
    tables = [split_table(first, folds, probabilities, classes, split) for split, (folds, probabilities) in splits]
    tables[0] = tables[0].assign(**first[list(classes.columns.values())])
    return pd.concat(tables, ignore_index=True)
