"""Diagnosing from the shares of findings, and which of them drove that."""

import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import load_file, save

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
    """Part of a diagnosing model's details."""

    # By finding, for each class: its log odds against the others, for one deviation of the share among training cases.
    finding_weights: dict[str, list[float]]


def diagnosis_task(name: str, finder: Task, spec: TrainingSpec) -> Task:
    """`finder` fits the findings model, on the same training cases."""
    assert isinstance(finder.settings, FindingsJob)
    store, seed = finder.inputs["store"], finder.run_seed
    counts = Task(f"{finder.name}-counts", COUNT, Settings(), {"finder": finder, **finder.inputs}, seed)
    backbone, marks = finder.settings.backbone, finder.settings.marks
    job = ModelJob(**spec.job_fields(store), backbone=backbone, marks=marks, pooling=FindingSharesModel.name)
    return Task(name, DIAGNOSE, job, {"features": counts, "finder": finder, "store": store}, seed)


def _count(context: TaskContext, job: Settings) -> TaskResult:
    """Each case's bag holds, for each patch, its squares of each finding. No label is read."""
    model = FindingsModel.of(context.inputs["finder"])
    features, finder = (
        SquareFeatures(context.inputs["store"], context.inputs["squares"]),
        SquareClassifier.load(model.path),
    )
    cases, bags = features.store.view().by_case(), {}
    for case, view in cases.items():
        calls = [features.calls(entry, finder) for entry in view.entries]
        bags[case_digest(case)] = counts_by_patch(calls, len(model.job.findings))
        context.update(len(bags), len(cases))
    (context.folder / BAGS).write_bytes(save(bags))
    return TaskResult(model.artifact.lineage, {})


def _diagnose(context: TaskContext, job: ModelJob) -> TaskResult:
    store, finder = context.inputs["store"], FindingsModel.of(context.inputs["finder"])
    view, width, classes = open_view(store, job.cases), len(finder.job.findings), len(job.classes.names)
    bags, truth = labelled_bags(context, view, job.classes)
    model = FindingSharesModel(width, classes)
    model.fit(list(bags.values()), truth)
    save_state(model.state_dict(), context.folder / WEIGHTS)
    if job.for_use:
        for name in model.encoder_files:
            shutil.copyfile(finder.path / name, context.folder / name)

    deviations = torch.cat([model.pool(bag[None]) for bag in bags.values()]).std(0).numpy()
    slopes = np.vstack([np.zeros(width), model.linear.weight.detach().numpy()]) * deviations
    against_others = (slopes - slopes.mean(0)) * classes / (classes - 1)
    weights = FindingWeights(finding_weights=dict(zip(finder.findings, against_others.T.tolist(), strict=False)))
    details = TrainingDetails.on(view, store, job.classes, width=width).model_dump(mode="json") | weights.model_dump()
    return TaskResult(Lineage.union([view.lineage, finder.artifact.lineage]), details)


class FoldDiagnosis(NamedTuple):
    """One fold's artifacts, and its held-out cases."""

    model: Artifact
    counts: Artifact
    cases: Sequence[str]


def finding_importances(
    folds: Sequence[FoldDiagnosis], classes: Classes, class_of: Mapping[str, str]
) -> list[dict[str, Any]]:
    """For each finding, the weightiest first: its mean held-out share in each class, and its weight for each."""
    weights = [fold.model.details_as(FindingWeights).finding_weights for fold in folds]
    held_out: dict[str, object] = {}
    for fold in folds:
        bags = load_file(fold.counts.path / BAGS)
        held_out |= {case: bags[case_digest(case)].sum(0) for case in fold.cases}
    counts = pd.DataFrame(held_out).T
    shares = counts.div(counts.sum(axis=1), axis=0).groupby(dict(class_of)).mean().fillna(0)
    rows: list[dict[str, Any]] = []
    fullest = max(weights, key=len)
    for number, finding in enumerate(fullest):
        by_fold = np.array([known.get(finding, np.zeros(len(classes.names))) for known in weights])
        mean = by_fold.mean(0)
        towards = int(mean.argmax())
        rows.append(
            {
                "finding": finding,
                "mean_share": {name: float(shares[number][name]) for name in classes.roles},
                "weights": dict(zip(classes.names, mean.tolist(), strict=True)),
                "speaks_for": classes.names[towards],
                "weight": float(mean[towards]),
                "folds_agreeing": int((by_fold[:, towards] > 0).sum()),
                "folds": len(folds),
            }
        )
    return sorted(rows, key=lambda row: -row["weight"])


COUNT = Step("findings counts", _count, version=1, needs_device=False)
DIAGNOSE = Step("model", _diagnose, version=1, needs_device=False)
