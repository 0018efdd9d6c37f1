"""Patch probabilities from a model. All scoring against labels goes through `score_held_out`."""

from collections.abc import Collection
from itertools import islice

import numpy as np
import torch

from classify.fitting import probabilities
from wsi_ipf.arrays import Floats
from wsi_ipf.errors import InputError
from wsi_ipf.files import read_json, write_json
from wsi_ipf.models.batches import digests_of, view_of
from wsi_ipf.models.classifiers import load_classifier, on_device
from wsi_ipf.progress import Update
from wsi_ipf.settings import Settings
from wsi_ipf.store import View
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import Compute
from wsi_ipf.workflow.lineage import require_unseen
from wsi_ipf.workflow.tasks import Context, Outcome, Step, Task

SCORES = "scores.json"
CPU_BATCH, GPU_BATCH = 32, 256


def score(model: Artifact, view: View, device: str, update: Update) -> Floats:
    """The probability of the positive label for each patch, in the order of the view's rows."""
    compute = Compute.on(device)
    network = on_device(load_classifier(model), compute)
    patches, scores = view.patches(model.manifest["settings"]["input_px"]), []
    while batch := list(islice(patches, CPU_BATCH if device == "cpu" else GPU_BATCH)):
        images = torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2)
        scores += probabilities(network, images, compute.autocast)[:, 1].tolist()
        update(len(scores), len(view))
    if not np.isfinite(scores).all():
        raise InputError(f"{model.path}: gives scores that are not numbers. Train it again with a lower learning_rate.")
    return np.array(scores)


def require_patients(view: View) -> None:
    if synthetic := sorted({entry.case for entry in view.entries if entry.synthetic}):
        raise InputError(
            f"These cases hold synthetic patches, which are never scored as patients: {', '.join(synthetic[:20])}. "
            "Remove them; `train --pretrain` is the place for synthetic patches."
        )


def require_held_out(model: Artifact, view: View, different_patients: bool) -> None:
    require_patients(view)
    require_unseen(model.lineage, {case: part.lineage for case, part in view.by_case().items()}, different_patients)


def score_held_out(model: Artifact, view: View, different_patients: bool, device: str, update: Update) -> Floats:
    require_held_out(model, view, different_patients)
    return score(model, view, device, update)


class ScoreJob(Settings):
    cases: tuple[str, ...]  # digests
    different_patients: bool


def score_task(name: str, model: Task, store: Artifact, cases: Collection[str], different_patients: bool) -> Task:
    job = ScoreJob(cases=digests_of(cases), different_patients=different_patients)
    return Task(name, SCORE, job, {"model": model, "store": store}, model.run_seed)


def _score(context: Context, job: ScoreJob) -> Outcome:
    model, view = context.inputs["model"], view_of(context.inputs["store"], job.cases)
    scores = score_held_out(model, view, job.different_patients, context.device, context.update)
    write_json(context.folder / SCORES, scores.tolist(), indent=None)
    return Outcome(model.lineage, {"patches": len(scores)})


def read_scores(artifact: Artifact) -> Floats:
    return np.array(read_json(artifact.path / SCORES))


SCORE = Step("scores", _score, version=1)
