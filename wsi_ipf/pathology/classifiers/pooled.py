"""The task that fits a head to the cases' bags of frozen features.

It is given as the function that makes it, the function that runs it, its cost, and the `Step` that joins them.
"""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from classify.cross_validation import CaseCovariances, Indices
from wsi_ipf.core.arrays import Floats
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.classifiers.bags import BagSequence, CaseBags
from wsi_ipf.pathology.classifiers.features import encode, read_bags
from wsi_ipf.pathology.classifiers.head_cost import head_fitting_seconds
from wsi_ipf.pathology.classifiers.kinds import DiscriminantModel, ModelKind, get_model_kind
from wsi_ipf.pathology.classifiers.model import (
    ENCODER,
    WEIGHTS,
    FeatureJob,
    ModelJob,
    TrainingDetails,
    TrainingSpec,
)
from wsi_ipf.pathology.classifiers.references import sample_bags, save_class_statistics, save_ood_reference
from wsi_ipf.pathology.classifiers.statistics import (
    OtherLabInputs,
    other_lab_input,
    read_other_cohorts,
    statistics_lineage,
)
from wsi_ipf.pathology.classifiers.tokens import has_slides
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.cases import open_view
from wsi_ipf.pathology.store.section import tissue_weights
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult
from wsi_ipf.workflow.training import save_state


def pool_task(
    name: str,
    features: Task,
    spec: TrainingSpec,
    kind: str,
    recipe: Recipe,
    other_labs: OtherLabInputs = (),
) -> Task:
    """Return the task that fits a head of the named `ModelKind` to the bags of a task of features.

    A discriminant also learns from `other_labs`.
    """
    assert isinstance(features.settings, FeatureJob)
    store = features.inputs["store"]
    model_kind = get_model_kind(kind)
    job = ModelJob(
        **spec.job_fields(store),
        backbone=features.settings.backbone,
        marks=recipe.caveat_keys,
        pooling=kind,
        fit=model_kind.fit_settings(recipe),
        other_labs=tuple(lab for lab, _ in other_labs),
    )
    inputs = {"features": features, "store": store}
    inputs |= {other_lab_input(index): source for index, (_, source) in enumerate(other_labs)}
    step = replace(POOL, version=POOL.version + model_kind.revision)
    return Task(name, step, job, inputs, recipe.seed, features.files)


def build_head(job: ModelJob, inputs: Mapping[str, Artifact], width: int) -> ModelKind:
    """Return the job's head, which is not fitted yet, with the other labs' cohorts among its task's inputs."""
    head = get_model_kind(job.pooling)(width, len(job.classes.names))
    if isinstance(head, DiscriminantModel):
        head.other_cohorts = read_other_cohorts(job, inputs)
    return head


def _fit_head(context: TaskContext, job: ModelJob) -> TaskResult:
    """Fit a head to the job's cases, and save it in the task's folder."""
    store = context.inputs["store"]
    compute = ComputeConfig.for_device(context.device, job.side)
    view = open_view(store, job.cases)
    bag_of_case, targets = labelled_bags(context, view, job.classes)
    bags = bag_of_case.in_order()
    width = bags[0].shape[1]

    torch.manual_seed(context.seed)
    head = build_head(job, context.inputs, width)
    tissue = weigh_patches(job, view)
    if tissue and isinstance(head, DiscriminantModel):
        head.fit(bags, targets, tissue)
    else:
        head.run_fit(bags, targets, job, context)

    save_state(head.state_dict(), context.folder / WEIGHTS)
    reach = None
    if job.for_use:
        if job.backbone:
            shutil.copyfile(context.inputs["features"].path / ENCODER, context.folder / ENCODER)
        sample, features = sample_bags(bag_of_case, view)
        colours = encode(None, job.side, sample, compute)
        save_ood_reference(context.folder, sample, features, colours)
        if head.sees_tissue and (job.backbone or view.feature_space):
            reach = save_class_statistics(context.folder, bags, torch.from_numpy(targets), sample, colours, tissue)
    details = TrainingDetails.from_training(view, store, job.classes, width=width, reach=reach)
    # A fold's head keeps no encoder, so it never scores new input.
    lineage = view.lineage.without_patch_fingerprints() if job.backbone and not job.for_use else view.lineage
    if job.other_labs:
        own_lineage = lineage.anonymised().to_json() if job.for_use else None
        details = details.model_copy(update={"other_cases": head.other_cases, "own_lineage": own_lineage})
        sources = [context.inputs[other_lab_input(index)] for index in range(len(job.other_labs))]
        lineage = Lineage.union([lineage, *map(statistics_lineage, sources)])
    return TaskResult(lineage, details.model_dump(mode="json"))


def pooling_cost(task: Task, job: ModelJob, costs: CostModel) -> Cost:
    """Return the cost of fitting a head: its time, and the encoder's weights if the model keeps them."""
    return Cost(head_fitting_seconds(job, costs), disk_bytes=task.weights_bytes if job.for_use else 0)


POOL = Step("model", _fit_head, version=1, cost=pooling_cost)


def labelled_bags(context: TaskContext, view: View, classes: Classes) -> tuple[CaseBags, np.ndarray]:
    """Return each case's bag from the task's features, sorted by case, and the index of each one's class."""
    case_views = dict(sorted(view.by_case().items()))
    targets = np.array([classes.class_index(case_view.entries[0].label) for case_view in case_views.values()])
    return read_bags(context.inputs["features"], view).sorted_by_case(), targets


def weigh_patches(job: ModelJob, view: View) -> list[Tensor] | None:
    """Return each case's share of tissue in each patch, sorted by case, or None if the job counts all patches alike."""
    if not (job.ignores_glass and has_slides(view)):
        return None
    return [torch.from_numpy(weights) for _, weights in sorted(tissue_weights(view).items())]


class Refitter:
    """A closed-form head that is fitted again and again, to subsets of the same cases.

    Args:
        head: The head, which each fit overwrites.
        bags: Each case's features.
        targets: The index of each case's class.
        tissue: For each case, the weight of each patch within it. By default they weigh alike.
    """

    def __init__(
        self, head: ModelKind, bags: BagSequence, targets: Indices, tissue: Sequence[Tensor] | None = None
    ) -> None:
        self.head = head
        self.bags = bags
        self.targets = targets
        self._tissue = tissue

    @classmethod
    def for_job(cls, context: TaskContext, job: ModelJob, view: View) -> Self:
        """Return the refitter of a job's head, from its task's inputs. The view's cases are sorted by id."""
        bag_of_case, targets = labelled_bags(context, view, job.classes)
        bags = bag_of_case.in_order()
        return cls(build_head(job, context.inputs, width=bags[0].shape[1]), bags, targets, weigh_patches(job, view))

    @cached_property
    def covariances(self) -> CaseCovariances:
        """The cases' covariances, which are most of the cost of a discriminant."""
        return CaseCovariances(self.bags, self._tissue)

    @torch.no_grad()
    def held_out_logits(self, training: Indices, held_out: Indices) -> Floats:
        """Fit the head to the cases at the indices `training`, and return its logits for `held_out`."""
        bags = self.bags[training]
        if isinstance(self.head, DiscriminantModel):
            tissue = [self._tissue[case] for case in training] if self._tissue else None
            self.head.fit(bags, self.targets[training], tissue, self.covariances.moments_of(training))
        else:
            self.head.fit(bags, self.targets[training])
        probabilities = np.array([self._score_case(case) for case in held_out], float)
        return np.log(np.maximum(probabilities, np.finfo(float).tiny))

    def _score_case(self, case: int) -> Floats:
        if self._tissue:
            return self.head.weighted_probabilities(self.bags[case], self._tissue[case].numpy())
        return self.head.bag_probabilities(self.bags[case])
