"""What every trained model records, and a model loaded to score."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from classify.backbones import Encoder, PatchClassifier
from classify.familiarity import Familiar
from classify.fitting import probabilities
from classify.metrics import THRESHOLD
from classify.pooling import AttentionPooling, CountPooling, MeanPooling
from wsi_ipf.arrays import Floats
from wsi_ipf.errors import InputError
from wsi_ipf.labels import Classes
from wsi_ipf.models.features import COLOUR_WIDTH, ENCODER, FeatureJob, by_case, describe
from wsi_ipf.progress import Update
from wsi_ipf.store import View
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import Compute
from wsi_ipf.workflow.tasks import Task
from wsi_ipf.workflow.training import load_state, save_state

WEIGHTS, FAMILIAR = "model.safetensors", "familiar.safetensors"
POOLINGS: dict[str, type[MeanPooling | AttentionPooling]] = {
    "mean": MeanPooling,
    "count": CountPooling,
    "attention": AttentionPooling,
}
FAMILIAR_PATCHES = 1024


class ModelJob(FeatureJob):
    classes: Classes
    cases: tuple[str, ...] | None  # digests; None for every case in the store
    marks: tuple[str, ...]
    for_use: bool  # on new input, so it needs what tells that a case is unfamiliar
    tiling: Mapping[str, Any] | None  # a store's key does not cover its settings, and new input is cut by them


class Scores(NamedTuple):
    patches: Floats  # in the order of the view's rows
    cases: dict[str, float]
    distances: dict[str, float]  # from the training patches; above 1 is far


def tiling_of(store: Task | Artifact, for_use: bool) -> Mapping[str, Any] | None:
    return store.manifest["settings"] if for_use and isinstance(store, Artifact) else None


def training_facts(store: Artifact, view: View, classes: Classes) -> dict[str, Any]:
    """How the training patches were cut, so that new input can be cut alike."""
    positives = sum(classes.is_positive(part.entries[0].label) for part in view.by_case().values())
    generated = any(entry.kind == "generated" for entry in view.entries)
    return {
        "patches": len(view),
        "cases": {"positive": positives, "negative": len(view.by_case()) - positives},
        "threshold": THRESHOLD,
        "patch_um": view.patch_um,
        "unscaled_patches": any(entry.patch_um is None for entry in view.entries),
        "in_regions": any(entry.in_regions for entry in view.entries),
        "tiling": {"size": view.size} if generated else store.manifest["settings"],
    }


def save_familiar(folder: Path, encoder: Encoder | None, side: int, view: View, compute: Compute) -> None:
    sample = view.balanced(max(FAMILIAR_PATCHES, len(view.by_case())))
    features, colours = describe(encoder, side, sample, compute, lambda done, total: None)
    kinds = {"features": features, "colour": colours}
    save_state(
        {k: Familiar.of(list(by_case(sample, x).values()))._asdict() for k, x in kinds.items()}, folder / FAMILIAR
    )


def load_classifier(model: Artifact) -> PatchClassifier:
    job = FeatureJob(backbone=model.manifest["settings"]["backbone"])
    assert job.backbone
    network = PatchClassifier(Encoder(job.backbone.encoder))
    network.load_state_dict(load_state(model.path / WEIGHTS))
    return network


class Trained:
    def __init__(self, model: Artifact, device: str) -> None:
        settings = model.manifest["settings"]
        self.model, self.job = model, FeatureJob(backbone=settings["backbone"])
        self.compute = Compute.on(device, self.job.side)
        self.pools = "pooling" in settings
        self.encoder: Encoder | None = None
        self.head: nn.Module
        if not self.pools:
            network = load_classifier(model)
            self.encoder, self.head = network.encoder, network.head
            return
        self.head = POOLINGS[settings["pooling"]](model.details.get("width", COLOUR_WIDTH))
        self.head.load_state_dict(load_state(model.path / WEIGHTS))
        if self.job.backbone and settings["for_use"]:
            self.encoder = Encoder(self.job.backbone.encoder)
            self.encoder.load_state_dict(load_state(model.path / ENCODER))

    def score(self, view: View, update: Update, bags: Mapping[str, Tensor] | None = None) -> Scores:
        """`bags` are the cases' features, where the model's own encoder has made them already."""
        distances = {}
        if bags is None:
            features, colours = describe(self.encoder, self.job.side, view, self.compute, update)
            bags = by_case(view, features)
            if self.model.manifest["settings"]["for_use"]:
                familiar = {kind: Familiar(**state) for kind, state in load_state(self.model.path / FAMILIAR).items()}
                distances = {
                    case: max(familiar["features"].distance(bags[case]), familiar["colour"].distance(colour))
                    for case, colour in by_case(view, colours).items()
                }
        owners, patches, cases = np.array(view.per_patch(lambda entry: entry.case)), np.zeros(len(view)), {}
        for case, bag in bags.items():
            # To a pooling model, a patch is a bag of one.
            patches[owners == case] = alone = probabilities(self.head, bag[:, None] if self.pools else bag)[
                :, 1
            ].numpy()
            cases[case] = float(probabilities(self.head, bag[None])[0, 1] if self.pools else alone.mean())
        if not np.isfinite(patches).all():
            raise InputError(
                f"{self.model.path}: gives scores that are not numbers. Train it with a lower learning_rate."
            )
        return Scores(patches, cases, distances)
