"""Each case's bag of patch features. Nothing is fitted and no label is read, so one task serves every fold."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from classify.backbones import Encoder
from classify.fitting import outputs
from classify.pooling import colour_features
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.progress import Update
from wsi_ipf.experiment.backbones import Backbone
from wsi_ipf.pathology.classifiers.record import FeatureJob
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.batches import batched
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import Compute
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Context, Outcome, Step, Task
from wsi_ipf.workflow.training import save_state

BAGS, ENCODER = "bags.safetensors", "encoder.safetensors"


def describe(encoder: Encoder | None, side: int, view: View, compute: Compute, update: Update) -> tuple[Tensor, Tensor]:
    """Each patch's features and its colour. Without an encoder, the colour serves as both."""
    encoder = encoder and compute.placed(encoder)
    features, colours, done = [], [], 0
    for images in batched(view.patches(side), compute):
        colours.append(colour_features(images))
        features.append(outputs(encoder, images, compute.autocast) if encoder else colours[-1])
        update(done := done + len(images), len(view))
    return torch.cat(features), torch.cat(colours)


def by_case(view: View, rows: Tensor) -> dict[str, Tensor]:
    cases = np.array(view.per_patch(lambda entry: entry.case))
    return {case: rows[torch.from_numpy(cases == case)] for case in view.by_case()}


def feature_task(name: str, store: Artifact, backbone: Backbone | None) -> Task:
    job = FeatureJob(backbone=backbone.settings if backbone else None)
    return Task(name, FEATURES, job, {"store": store}, 0, backbone.files if backbone else {})


def _extract(context: Context, job: FeatureJob) -> Outcome:
    view = Store.of(context.inputs["store"]).view()
    torch.manual_seed(context.seed)
    encoder = Encoder(job.backbone.encoder, context.files.get("weights")) if job.backbone else None
    features, _ = describe(encoder, job.side, view, Compute.on(context.device, job.side), context.update)
    (context.folder / BAGS).write_bytes(save({case_digest(case): bag for case, bag in by_case(view, features).items()}))
    if encoder:
        save_state(encoder.state_dict(), context.folder / ENCODER)
    return Outcome(Lineage(), {"patches": len(view)})


def read_bags(features: Artifact, cases: Iterable[str]) -> Mapping[str, Tensor]:
    """Only these cases' bags are read."""
    with safe_open(features.path / BAGS, "pt") as file:
        return {case: file.get_tensor(case_digest(case)) for case in cases}


FEATURES = Step("features", _extract, version=1)
