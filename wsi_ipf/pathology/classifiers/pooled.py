"""The arms that fit a small model to fixed features, and the permutation test that refits one of them."""

import shutil
from collections.abc import Mapping, Sequence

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
    job = ModelJob(
        **spec.job_fields(store),
        backbone=features.settings.backbone,
        marks=recipe.caveat_keys,
        pooling=kind,
        fit=get_model_kind(kind).fit_settings(recipe),
    )
    return Task(name, POOL, job, {"features": features, "store": store}, recipe.seed, features.files)


def labelled_bags(context: TaskContext, view: View, classes: Classes) -> tuple[Mapping[str, Tensor], np.ndarray]:
    """Each case's features, and the number of its class."""
    parts = dict(sorted(view.by_case().items()))
    truth = np.array([classes.class_index(part.entries[0].label) for part in parts.values()])
    bags = read_bags(context.inputs["features"], view)
    return {case: bags[case] for case in parts}, truth


def _fit(context: TaskContext, job: ModelJob) -> TaskResult:
    store, compute = context.inputs["store"], ComputeConfig.for_device(context.device, job.side)
    view = open_view(store, job.cases)
    by_case, truth = labelled_bags(context, view, job.classes)
    bags = list(by_case.values())
    width = bags[0].shape[1]
    torch.manual_seed(context.seed)
    model = get_model_kind(job.pooling)(width, len(job.classes.names))
    model.run_fit(bags, truth, job, context)
    save_state(model.state_dict(), context.folder / WEIGHTS)
    if job.for_use:
        if job.backbone:
            shutil.copyfile(context.inputs["features"].path / ENCODER, context.folder / ENCODER)
        save_ood_reference_from_bags(context.folder, by_case, job.side, view, compute)
    # A fold's head keeps no encoder, so it never scores new input.
    lineage = view.lineage.without_patch_fingerprints() if job.backbone and not job.for_use else view.lineage
    return TaskResult(lineage, TrainingDetails.on(view, store, job.classes, width=width).model_dump(mode="json"))


@torch.no_grad()
def held_out_logits(
    job: ModelJob, bags: Sequence[Tensor], truth: np.ndarray, training: np.ndarray, held_out: np.ndarray
) -> Floats:
    """Of some cases, by the job's regression fitted to others. Both are given by their numbers."""
    model = get_model_kind(job.pooling)(bags[0].shape[1], len(job.classes.names))
    model.fit([bags[case] for case in training], truth[training])
    return torch.cat([model(bags[case][None]) for case in held_out]).numpy()


def pooling_cost(task: Task, job: ModelJob, costs: CostModel) -> Cost:
    """Return the cost of fitting a head: next to no time, and the encoder's weights if the model keeps them."""
    return Cost(disk_bytes=task.weights_bytes if job.for_use else 0)


class PermutationJob(Settings):
    classes: Classes
    folds: Mapping[str, str]  # by case digest
    different_patients: bool = False


def permutation_task(name: str, features: Task, job: PermutationJob, seed: int) -> Task:
    return Task(name, PERMUTE, job, {"features": features, "store": features.inputs["store"]}, seed)


def _permute(context: TaskContext, job: PermutationJob) -> TaskResult:
    view = open_view(context.inputs["store"], job.folds)
    # Every arm's scoring searches these same folds for near copies, which would take ten times as long as the test.
    patients = [(case, Lineage(own.cases, own.sources, own.patches)) for case, own in case_lineages(view)]
    fold_of = {case: job.folds[case_digest(case)] for case, _ in patients}
    for fold in set(fold_of.values()):
        training = Lineage.union(own for case, own in patients if fold_of[case] != fold)
        require_held_out(
            training, [(case, own) for case, own in patients if fold_of[case] == fold], job.different_patients
        )
    bags, truth = labelled_bags(context, view, job.classes)
    means = torch.stack([bag.double().mean(0) for bag in bags.values()]).numpy()
    tested = permutation_test(means, truth, np.array([fold_of[case] for case in bags]), context.seed)
    return TaskResult(view.lineage, tested._asdict() if tested else {})


def _permutation_cost(task: Task, job: PermutationJob, costs: CostModel) -> Cost:
    fits = len(set(job.folds.values())) * len(job.classes.names)
    return Cost(seconds=fits * len(job.folds) * PERMUTATION_SECONDS_PER_CASE)


POOL = Step("model", _fit, version=1, cost=pooling_cost)
# A test that version 0.1 finished, by refitting a logistic regression, is as exact, so it stands.
PERMUTE = Step("permutation test", _permute, version=1, needs_device=False, cost=_permutation_cost)
