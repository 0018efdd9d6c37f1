"""Two tasks on frozen features: fitting a head to the cases' bags, and the permutation test.

Each task is given as the function that makes it, the function that runs it, its cost, and the `Step` that joins them.
"""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from classify.linear import permutation_test
from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.leak_guard import require_held_out
from wsi_ipf.pathology.classifiers.features import read_bags
from wsi_ipf.pathology.classifiers.kinds import get_model_kind
from wsi_ipf.pathology.classifiers.model import ENCODER, WEIGHTS, FeatureJob, ModelJob, TrainingDetails, TrainingSpec
from wsi_ipf.pathology.classifiers.predictor import save_ood_reference_from_bags
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.cases import case_lineages, open_view
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult
from wsi_ipf.workflow.training import save_state

PERMUTATION_SECONDS_PER_CASE = 1e-4  # for each fold and class, on any device


def pool_task(name: str, features: Task, spec: TrainingSpec, kind: str, recipe: Recipe) -> Task:
    """Return the task that fits a head of the named `ModelKind` to the bags of a task of features."""
    assert isinstance(features.settings, FeatureJob)
    store = features.inputs["store"]
    model_kind = get_model_kind(kind)
    job = ModelJob(
        **spec.job_fields(store),
        backbone=features.settings.backbone,
        marks=recipe.caveat_keys,
        pooling=kind,
        fit=model_kind.fit_settings(recipe),
    )
    step = replace(POOL, version=POOL.version + model_kind.revision)
    return Task(name, step, job, {"features": features, "store": store}, recipe.seed, features.files)


def _fit_head(context: TaskContext, job: ModelJob) -> TaskResult:
    """Fit a head to the job's cases, and save it in the task's folder."""
    store = context.inputs["store"]
    compute = ComputeConfig.for_device(context.device, job.side)
    view = open_view(store, job.cases)
    bag_of_case, targets = labelled_bags(context, view, job.classes)
    bags = list(bag_of_case.values())
    width = bags[0].shape[1]

    torch.manual_seed(context.seed)
    head = get_model_kind(job.pooling)(width, len(job.classes.names))
    head.run_fit(bags, targets, job, context)

    save_state(head.state_dict(), context.folder / WEIGHTS)
    if job.for_use:
        if job.backbone:
            shutil.copyfile(context.inputs["features"].path / ENCODER, context.folder / ENCODER)
        save_ood_reference_from_bags(context.folder, bag_of_case, job.side, view, compute)
    # A fold's head keeps no encoder, so it never scores new input.
    lineage = view.lineage.without_patch_fingerprints() if job.backbone and not job.for_use else view.lineage
    details = TrainingDetails.from_training(view, store, job.classes, width=width)
    return TaskResult(lineage, details.model_dump(mode="json"))


def pooling_cost(task: Task, job: ModelJob, costs: CostModel) -> Cost:
    """Return the cost of fitting a head: next to no time, and the encoder's weights if the model keeps them."""
    return Cost(disk_bytes=task.weights_bytes if job.for_use else 0)


POOL = Step("model", _fit_head, version=1, cost=pooling_cost)


class PermutationJob(Settings):
    """The settings of a permutation test."""

    classes: Classes
    folds: Mapping[str, str]  # by case digest
    different_patients: bool = False


def permutation_task(name: str, features: Task, job: PermutationJob, seed: int) -> Task:
    """Return the task that tests whether a task's features predict the labels better than chance."""
    return Task(name, PERMUTE, job, {"features": features, "store": features.inputs["store"]}, seed)


def _run_permutation_test(context: TaskContext, job: PermutationJob) -> TaskResult:
    """Cross-validate a simple classifier of each case's mean features, under the true labels and shuffled ones."""
    view = open_view(context.inputs["store"], job.folds)
    fold_of = {case: job.folds[case_digest(case)] for case in view.by_case()}
    _require_folds_held_out(view, fold_of, job.different_patients)
    bags, targets = labelled_bags(context, view, job.classes)
    means = torch.stack([bag.double().mean(0) for bag in bags.values()]).numpy()
    folds = np.array([fold_of[case] for case in bags])
    result = permutation_test(means, targets, folds, context.seed)
    return TaskResult(view.lineage, result._asdict() if result else {})


def _require_folds_held_out(view: View, fold_of: Mapping[str, str], different_patients: bool) -> None:
    """Pass every fold through the leak guard, for exact matches only."""
    # Every arm's scoring searches these same folds for near copies, which would take ten times as long as the test.
    lineages = [(case, Lineage(full.cases, full.sources, full.patches)) for case, full in case_lineages(view)]
    for fold in set(fold_of.values()):
        training = Lineage.union(lineage for case, lineage in lineages if fold_of[case] != fold)
        held_out = [(case, lineage) for case, lineage in lineages if fold_of[case] == fold]
        require_held_out(training, held_out, different_patients)


def _permutation_cost(task: Task, job: PermutationJob, costs: CostModel) -> Cost:
    fits = len(set(job.folds.values())) * len(job.classes.names)
    return Cost(seconds=fits * len(job.folds) * PERMUTATION_SECONDS_PER_CASE)


# A test that version 0.1 finished, by refitting a logistic regression, is as exact, so it stands.
PERMUTE = Step("permutation test", _run_permutation_test, version=1, needs_device=False, cost=_permutation_cost)


def labelled_bags(context: TaskContext, view: View, classes: Classes) -> tuple[Mapping[str, Tensor], np.ndarray]:
    """Return each case's bag from the task's features, sorted by case, and the index of each one's class."""
    case_views = dict(sorted(view.by_case().items()))
    targets = np.array([classes.class_index(case_view.entries[0].label) for case_view in case_views.values()])
    bags = read_bags(context.inputs["features"], view)
    return {case: bags[case] for case in case_views}, targets


@torch.no_grad()
def held_out_logits(
    job: ModelJob, bags: Sequence[Tensor], targets: np.ndarray, training: np.ndarray, held_out: np.ndarray
) -> Floats:
    """Fit the job's head to the bags at the indices `training`, and return its logits for `held_out`."""
    head = get_model_kind(job.pooling)(bags[0].shape[1], len(job.classes.names))
    head.fit([bags[case] for case in training], targets[training])
    return torch.cat([head(bags[case][None]) for case in held_out]).numpy()
