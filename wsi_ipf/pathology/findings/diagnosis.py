"""Diagnosing a case from its shares of findings, and measuring how much each finding contributes."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import load_file, save

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.classifiers.features import BAGS
from wsi_ipf.pathology.classifiers.kinds import FindingSharesModel
from wsi_ipf.pathology.classifiers.model import WEIGHTS, ModelJob, TrainingDetails, TrainingSpec
from wsi_ipf.pathology.classifiers.pooled import labelled_bags
from wsi_ipf.pathology.findings.features import SquareFeatures
from wsi_ipf.pathology.findings.model import FindingsJob, FindingsModel
from wsi_ipf.pathology.squares.classifier import SquareClassifier, counts_by_patch
from wsi_ipf.pathology.store.cases import open_view
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Step, Task, TaskContext, TaskResult
from wsi_ipf.workflow.training import save_state


class FindingWeights(Record):
    """The part of a diagnosing model's details that says how each finding moves the diagnosis.

    Attributes:
        finding_weights: By finding, the change in each class's log odds against the others when the finding's share
            rises by one standard deviation among the training cases.
    """

    finding_weights: dict[str, list[float]]


def diagnosis_task(name: str, findings_model: Task, spec: TrainingSpec) -> Task:
    """Return the task that fits a diagnosis to the cases' shares of findings.

    Args:
        name: The task's name.
        findings_model: The task that fits the findings model, on the same training cases.
        spec: The training cases and their classes.
    """
    findings_job = findings_model.settings
    assert isinstance(findings_job, FindingsJob)
    store = findings_model.inputs["store"]
    seed = findings_model.run_seed
    count_inputs = {"finder": findings_model, **findings_model.inputs}
    counts = Task(f"{findings_model.name}-counts", COUNT_STEP, Settings(), count_inputs, seed)
    job = ModelJob(
        **spec.job_fields(store),
        backbone=findings_job.backbone,
        marks=findings_job.marks,
        pooling=FindingSharesModel.name,
    )
    return Task(name, DIAGNOSIS_STEP, job, {"features": counts, "finder": findings_model, "store": store}, seed)


def _count_findings(context: TaskContext, job: Settings) -> TaskResult:
    """Write a bag for each case, with each patch's number of squares of each finding. No label is read."""
    model = FindingsModel.from_artifact(context.inputs["finder"])
    features = SquareFeatures(context.inputs["store"], context.inputs["squares"])
    classifier = SquareClassifier.load(model.path)
    views = features.store.view().by_case()
    bags = {}
    for case, view in views.items():
        labels = [features.classify(entry, classifier) for entry in view.entries]
        bags[case_digest(case)] = counts_by_patch(labels, len(model.job.findings))
        context.progress(len(bags), len(views))
    (context.folder / BAGS).write_bytes(save(bags))
    return TaskResult(model.artifact.lineage, {})


def _fit_diagnosis(context: TaskContext, job: ModelJob) -> TaskResult:
    """Fit the diagnosing model to the training cases' bags. One that will meet new slides keeps the findings model."""
    store = context.inputs["store"]
    findings_model = FindingsModel.from_artifact(context.inputs["finder"])
    view = open_view(store, job.cases)
    num_findings = len(findings_model.job.findings)
    bags, targets = labelled_bags(context, view, job.classes)
    model = FindingSharesModel(num_findings, len(job.classes.names))
    model.fit(list(bags.values()), targets)
    save_state(model.state_dict(), context.folder / WEIGHTS)
    if job.for_use:
        for name in model.encoder_files:
            shutil.copyfile(findings_model.path / name, context.folder / name)

    weights = _standardised_weights(model, bags.values())
    # The weights end with those of `other`, which the model's findings lack if it never learned that.
    by_finding = FindingWeights(finding_weights=dict(zip(findings_model.findings, weights.T.tolist(), strict=False)))
    training = TrainingDetails.from_training(view, store, job.classes, width=num_findings)
    details = training.model_dump(mode="json") | by_finding.model_dump()
    return TaskResult(Lineage.union([view.lineage, findings_model.artifact.lineage]), details)


def _standardised_weights(model: FindingSharesModel, bags: Iterable[torch.Tensor]) -> Floats:
    """Return each class's log odds against the others for one std of each share, as classes x findings."""
    std = torch.cat([model.pool(bag[None]) for bag in bags]).std(0).numpy()
    coefficients = model.linear.weight.detach().numpy()
    first_class = np.zeros(coefficients.shape[1])  # the reference class has no coefficients
    weights = np.vstack([first_class, coefficients]) * std
    num_classes = len(weights)
    return (weights - weights.mean(0)) * num_classes / (num_classes - 1)


COUNT_STEP = Step("findings counts", _count_findings, version=1, needs_device=False)
DIAGNOSIS_STEP = Step("model", _fit_diagnosis, version=1, needs_device=False)


class FoldDiagnosis(NamedTuple):
    """One fold's diagnosing model, its counts of findings, and its held-out cases."""

    model: Artifact
    counts: Artifact
    cases: Sequence[str]


def finding_importances(
    folds: Sequence[FoldDiagnosis], classes: Classes, class_of: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Return how each finding contributes to the diagnosis over all folds.

    Args:
        folds: Each fold's artifacts and held-out cases.
        classes: The classes that the models tell apart.
        class_of: The class of each case.

    Returns:
        A row for each finding, the largest weight first, with its mean held-out share in each class, its mean weight
        for each class, the class that it speaks for, and the number of folds that agree on that.
    """
    weights_by_fold = [fold.model.details_as(FindingWeights).finding_weights for fold in folds]
    shares = _mean_shares_by_class(folds, class_of)
    findings = max(weights_by_fold, key=len)  # some folds may not have learned `other`
    no_weights = np.zeros(len(classes.names))
    rows: list[dict[str, Any]] = []
    for index, finding in enumerate(findings):
        weights = np.array([fold_weights.get(finding, no_weights) for fold_weights in weights_by_fold])
        mean_weights = weights.mean(0)
        favoured = int(mean_weights.argmax())
        rows.append(
            {
                "finding": finding,
                "mean_share": {name: shares[index][name] for name in classes.roles},
                "weights": dict(zip(classes.names, mean_weights.tolist(), strict=True)),
                "speaks_for": classes.names[favoured],
                "weight": float(mean_weights[favoured]),
                "folds_agreeing": int((weights[:, favoured] > 0).sum()),
                "folds": len(folds),
            }
        )
    return sorted(rows, key=lambda row: -row["weight"])


def _mean_shares_by_class(folds: Sequence[FoldDiagnosis], class_of: Mapping[str, str]) -> pd.DataFrame:
    """Return the held-out cases' mean shares, with a row for each class and a column for each finding's index.

    A finding that some fold maps nowhere, as it saw no example, has None: its cases there would count as having none.
    """
    counts_by_case: dict[str, object] = {}
    mapped_by_fold = []
    for fold in folds:
        bags = load_file(fold.counts.path / BAGS)
        mapped_by_fold.append(np.concatenate(list(bags.values())).any(0))
        counts_by_case |= {case: bags[case_digest(case)].sum(0) for case in fold.cases}
    counts = pd.DataFrame(counts_by_case).T
    shares = counts.div(counts.sum(axis=1), axis=0)
    means = shares.groupby(dict(class_of)).mean().fillna(0).astype(object)
    means.loc[:, ~np.all(mapped_by_fold, 0)] = None
    return means
