"""Two tasks that refit closed-form models many times: over many splits of the cases, and to shuffled labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax

from classify.cross_validation import Indices, iter_folds
from classify.permutation import Refit, discriminant_refit, permutation_test, ridge_refit
from classify.pooling import MeanPooling, PatchDiscriminant
from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.folds import stratified_folds
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.leak_guard import require_distinct_patients
from wsi_ipf.pathology.classifiers.clinical import FIT_CLINICAL, FIT_COMBINED, fit_clinical_model, read_saved_covariates
from wsi_ipf.pathology.classifiers.head_cost import head_refitting_seconds
from wsi_ipf.pathology.classifiers.kinds import get_model_kind
from wsi_ipf.pathology.classifiers.model import ModelJob
from wsi_ipf.pathology.classifiers.pooled import POOL, Refitter, labelled_bags
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.cases import case_lineages, open_view
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult, task_seed

SPLIT_SCORES = "splits.json"
PERMUTATION_SECONDS_PER_CASE = 1e-4  # for each fold and class, on any device


class SplitsJob(Settings):
    """The settings of a task that cross-validates a model over many splits."""

    model: ModelJob
    model_version: int  # of the step that fits it
    folds: Mapping[str, str]  # of the first split, by case digest
    splits: int
    permute: bool  # whether to test the model against shuffled labels too
    different_patients: bool


class SplitScores(NamedTuple):
    """What a `splits_task` wrote.

    Attributes:
        cases: The cases' ids.
        folds: Splits x cases.
        probabilities: Splits x cases x classes.
    """

    cases: list[str]
    folds: NDArray[np.str_]
    probabilities: Floats

    @classmethod
    def read(cls, artifact: Artifact) -> "SplitScores":
        """Read the scores in the task's artifact."""
        written = read_json(artifact.path / SPLIT_SCORES)
        return cls(written["cases"], np.array(written["folds"]), np.array(written["probabilities"]))


def has_closed_form(model: Task) -> bool:
    """Return whether a task fits a head to frozen features, or a regression to covariates, without training steps."""
    functions = (POOL.function, FIT_CLINICAL.function, FIT_COMBINED.function)
    return model.step.function in functions and isinstance(model.settings, ModelJob) and not model.settings.fit


def can_permute(model: Task) -> bool:
    """Return whether a task's model can be refitted to a thousand labellings at once."""
    if model.step.function is not POOL.function:
        return False
    assert isinstance(model.settings, ModelJob)
    return issubclass(get_model_kind(model.settings.pooling), PatchDiscriminant | MeanPooling)


def splits_task(
    name: str, model: Task, folds: Mapping[str, str], splits: int, seed: int, *, permute: bool, different_patients: bool
) -> Task:
    """Return the task that cross-validates a closed-form model over the study's folds and further random splits.

    Args:
        name: The task's name. Whatever it is, the same seed gives the same splits.
        model: A task that fits the model to some of the cases. It need not have run, but its inputs must have.
        folds: Each case's fold in the first split.
        splits: The number of splits in all.
        seed: The study's seed.
        permute: Whether to test the model against shuffled labels as well.
        different_patients: Whether the leak guard lets a match by id pass.
    """
    assert isinstance(model.settings, ModelJob)
    job = SplitsJob(
        model=model.settings.model_copy(update={"cases": None}),
        model_version=model.step.version,
        folds={case_digest(case): fold for case, fold in folds.items()},
        splits=splits,
        permute=permute,
        different_patients=different_patients,
    )
    return replace(model, name=name, step=CROSS_VALIDATE, settings=job, run_seed=seed, seed_name="splits")


def _cross_validate(context: TaskContext, job: SplitsJob) -> TaskResult:
    """Write every case's held-out probabilities in every split. The details hold the permutation test, if any."""
    classes = job.model.classes
    view = _open_distinct_patients(context, job.folds, job.different_patients)
    labels = dict(sorted((entry.case, entry.label) for entry in view.entries))
    cases = list(labels)
    targets = np.array([classes.class_index(label) for label in labels.values()])
    folds = _draw_splits(cases, targets, job, context.seed)
    refitter = Refitter.for_job(context, job.model, view) if "features" in context.inputs else None
    covariates = read_saved_covariates(context.inputs["covariates"], cases) if "covariates" in context.inputs else None

    probabilities = np.full((*folds.shape, len(classes.names)), 1 / len(classes.names))
    for split, training, held_out in iter_folds(folds):
        context.progress(split, len(folds) * (1 + job.permute))
        if refitter:
            probabilities[split, held_out] = softmax(refitter.held_out_logits(training, held_out), 1)
        if covariates:
            clinical = fit_clinical_model(covariates, cases, targets, training, refitter)
            by_tissue = {cases[case]: probabilities[split, case] for case in held_out}
            probabilities[split, held_out] = list(clinical.probabilities(covariates, by_tissue).values())
    scores = {"cases": cases, "folds": folds.tolist(), "probabilities": probabilities.tolist()}
    write_json(context.folder / SPLIT_SCORES, scores, indent=None)

    test = None
    if refitter and job.permute:
        test = permutation_test(_refit_of(refitter), targets, folds if len(folds) > 1 else folds[0], context.seed)
    return TaskResult(Lineage(), test._asdict() if test else {})


def _draw_splits(cases: list[str], targets: Indices, job: SplitsJob, seed: int) -> NDArray[np.str_]:
    """Return each case's fold, splits x cases: the study's own split, and then further stratified ones."""
    first = [job.folds[case_digest(case)] for case in cases]
    strata = dict(zip(cases, map(str, targets), strict=True))
    splits = [first]
    for split in range(2, job.splits + 1):
        folds = stratified_folds(strata, len(set(first)), task_seed(seed, f"split-{split}"))
        splits.append([folds[case] for case in cases])
    return np.array(splits)


def _refit_of(refitter: Refitter) -> Refit:
    """Return the form of a head's fit that takes many labellings at once."""
    head = refitter.head
    if isinstance(head, PatchDiscriminant):
        return discriminant_refit(refitter.covariances, refitter.targets, head.other_cohorts)
    assert isinstance(head, MeanPooling)
    return ridge_refit(torch.cat([head.pool(bag[None]) for bag in refitter.bags]).numpy())


def _cross_validation_cost(task: Task, job: SplitsJob, costs: CostModel) -> Cost:
    model = job.model.model_copy(update={"cases": tuple(job.folds)})
    return Cost(head_refitting_seconds(model, job.splits, len(set(job.folds.values())), job.permute, costs))


CROSS_VALIDATE = Step("splits", _cross_validate, version=2, needs_device=False, cost=_cross_validation_cost)


def _open_distinct_patients(context: TaskContext, folds: Mapping[str, str], different_patients: bool) -> View:
    """Open the cases, once the leak guard has found that no two share a patch or an id, so that no split can leak."""
    view = open_view(context.inputs["store"], folds)
    # The study has searched these cases for near copies, which would take ten times as long as the rest.
    lineages = [(case, Lineage(full.cases, full.sources, full.patches)) for case, full in case_lineages(view)]
    require_distinct_patients(lineages, different_patients)
    return view


class PermutationJob(Settings):
    """The settings of a cohort's permutation test."""

    classes: Classes
    folds: Mapping[str, str]  # by case digest
    different_patients: bool = False


def permutation_task(name: str, features: Task, job: PermutationJob, seed: int) -> Task:
    """Return the task that tests whether features tell the labels at all, where the main model is too slow to test."""
    return Task(name, PERMUTE, job, {"features": features, "store": features.inputs["store"]}, seed)


def _run_permutation_test(context: TaskContext, job: PermutationJob) -> TaskResult:
    """Cross-validate a simple classifier of each case's mean features, under the true labels and shuffled ones."""
    view = _open_distinct_patients(context, job.folds, job.different_patients)
    bags, targets = labelled_bags(context, view, job.classes)
    means = torch.stack([bag.double().mean(0) for bag in bags.values()]).numpy()
    folds = np.array([job.folds[case_digest(case)] for case in bags])
    result = permutation_test(ridge_refit(means), targets, folds, context.seed)
    return TaskResult(view.lineage, result._asdict() if result else {})


def _permutation_cost(task: Task, job: PermutationJob, costs: CostModel) -> Cost:
    fits = len(set(job.folds.values())) * len(job.classes.names)
    return Cost(seconds=fits * len(job.folds) * PERMUTATION_SECONDS_PER_CASE)


# A test that version 0.1 finished, by refitting a logistic regression, is as exact, so it stands.
PERMUTE = Step("permutation test", _run_permutation_test, version=1, needs_device=False, cost=_permutation_cost)
