"""A model loaded to score patches and cases, on one device or several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from classify.backbones import Encoder, PatchClassifier
from classify.out_of_distribution import OutOfDistributionReference
from classify.pooling import AttentionPooling, CountPooling, MeanPooling, PatchPooling, SharePooling
from classify.training import predict_probabilities
from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.pathology.classifiers.features import ENCODER, encode, encode_with_colour, split_by_case
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.squares.classifier import SquareLabels, counts_by_patch, map_new_images
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH
from wsi_ipf.pathology.store import Entry, Store, View
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.machines import Machines, require_shared_paths
from wsi_ipf.workflow.training import load_state, save_state

WEIGHTS, REFERENCE = "model.safetensors", "familiar.safetensors"
POOLINGS: dict[str, type[MeanPooling | PatchPooling | AttentionPooling]] = {
    "mean": MeanPooling,
    "discriminant": PatchPooling,
    "count": CountPooling,
    "shares": SharePooling,
    "attention": AttentionPooling,
}
REFERENCE_PATCHES = 1024


class Scores(NamedTuple):
    """The probability of each class, in the order of `Classes.names`."""

    patches: Floats  # a row for each of the view's
    cases: dict[str, Floats]
    distances: dict[str, float]  # from the training patches; above 1 is far. An exported model gives none.
    attention: Mapping[str, Floats] = {}  # by case, each patch's share of it, if the model pools by attention
    squares: Mapping[str, SquareLabels] = {}  # by case, a row of findings for each patch, if the model maps them
    slides: Mapping[tuple[str, str], Floats] = {}  # by case and name, the score that each image would get alone


def slide_means(view: View, patches: Floats) -> dict[tuple[str, str], Floats]:
    """Return the mean of each image's rows of `patches`, by its case and name."""
    ends = accumulate(entry.count for entry in view.entries)
    return {
        (entry.case, entry.name): patches[end - entry.count : end].mean(0)
        for entry, end in zip(view.entries, ends, strict=True)
    }


def reference_indices(view: View) -> list[int]:
    """Of the training patches whose features a model keeps. It is the same draw in every release."""
    return view.balanced_indices(max(REFERENCE_PATCHES, len(view.by_case())))


def load_ood_reference(model: SavedModel) -> dict[str, OutOfDistributionReference]:
    """Those patches' `features` and `colour`, case by case."""
    return {kind: OutOfDistributionReference(**state) for kind, state in load_state(model.path / REFERENCE).items()}


def save_ood_reference(folder: Path, encoder: Encoder | None, side: int, view: View, compute: ComputeConfig) -> None:
    sample = view.take(reference_indices(view))
    features, colours = encode_with_colour(encoder, side, sample, compute, lambda done, total: None)
    _write_ood_reference(folder, sample, features, colours)


def save_ood_reference_from_bags(
    folder: Path, bags: Mapping[str, Tensor], side: int, view: View, compute: ComputeConfig
) -> None:
    """The same, from features that are there already."""
    view = view.grouped_by_case()
    numbers = reference_indices(view)
    sample, features = view.take(numbers), torch.cat([bags[case] for case in view.by_case()])[numbers]
    _write_ood_reference(folder, sample, features, encode(None, side, sample, compute, lambda done, total: None))


def _write_ood_reference(folder: Path, sample: View, features: Tensor, colours: Tensor) -> None:
    kinds = {"features": features, "colour": colours}
    save_state(
        {
            k: OutOfDistributionReference.fit(list(split_by_case(sample, x).values()))._asdict()
            for k, x in kinds.items()
        },
        folder / REFERENCE,
    )


def load_classifier(model: SavedModel) -> PatchClassifier:
    assert model.job.backbone
    network = PatchClassifier(Encoder(model.job.backbone.encoder), len(model.job.classes.names), model.job.linear_head)
    _load_weights(network, model.path / WEIGHTS)
    return network


def _load_weights(network: nn.Module, file: Path) -> None:
    try:
        network.load_state_dict(load_state(file))
    except RuntimeError as error:
        raise InputError(
            f"{file}: does not fit the network as it is built here ({' '.join(str(error).split())[:300]}). "
            "Use the code, and the version of timm, that the model was trained with."
        ) from error


class Predictor:
    def __init__(self, model: SavedModel, device: str) -> None:
        self.model, job = model, model.job
        self.compute = ComputeConfig.for_device(device, job.side)
        self.encoder: Encoder | None = None
        self.head: nn.Module
        if not job.pooling:
            network = load_classifier(model)
            self.encoder, self.head = network.encoder, network.head
            return
        self.head = POOLINGS[job.pooling](model.training.width, len(job.classes.names))
        self.head.load_state_dict(load_state(model.path / WEIGHTS))
        if job.backbone and job.for_use and job.pooling != "shares":
            self.encoder = Encoder(job.backbone.encoder)
            _load_weights(self.encoder, model.path / ENCODER)

    def score(self, view: View, update: ProgressCallback, bags: Mapping[str, Tensor] | None = None) -> Scores:
        """`bags` are the cases' features, where the model's own encoder has made them already."""
        job, distances, squares = self.model.job, {}, {}
        if bags is None and job.pooling == "shares":
            squares = {case: own.numpy() for case, own in split_by_case(view, self._findings_in(view, update)).items()}
            width = self.model.training.width
            bags = {case: torch.from_numpy(counts_by_patch([own], width)) for case, own in squares.items()}
        elif bags is None and job.for_use and not self.model.training.exported:
            features, colours = encode_with_colour(self.encoder, job.side, view, self.compute, update)
            bags = split_by_case(view, features)
            distances = self._distances(bags, split_by_case(view, colours))
        elif bags is None:
            bags = split_by_case(view, encode(self.encoder, job.side, view, self.compute, update))
        owners = np.array(view.per_patch(lambda entry: entry.case))
        patches, cases = np.zeros((len(view), len(job.classes.names))), {}
        for case, bag in bags.items():
            patches[owners == case], cases[case] = self._probabilities(bag)
        if not np.isfinite(patches).all():
            raise InputError(
                f"{self.model.path}: gives scores that are not numbers. Train it with a lower learning_rate."
            )
        slides = self.slide_probabilities(view, bags, patches) if job.pooling else slide_means(view, patches)
        return Scores(patches, cases, distances, self._attention(bags), squares, slides)

    def slide_probabilities(
        self, view: View, bags: Mapping[str, Tensor], patches: Floats
    ) -> dict[tuple[str, str], Floats]:
        """Return a pooling model's score of each image as a case of its own. `patches` are its scores of those."""
        slides = slide_means(view, patches)  # right for an image of one patch, which is a bag of one already
        for case, part in view.by_case().items():
            own_bags = bags[case].split([entry.count for entry in part.entries])
            for entry, bag in zip(part.entries, own_bags, strict=True):
                if entry.count > 1:
                    slides[case, entry.name] = predict_probabilities(self.head, bag[None])[0].numpy()
        return slides

    def patch_logits(self, features: Tensor) -> Tensor:
        """Of patches that are each judged alone: to a pooling model, as a bag of one."""
        return self.head.eval()(features[:, None] if self.model.job.pooling else features)

    @torch.no_grad()
    def _attention(self, bags: Mapping[str, Tensor]) -> dict[str, Floats]:
        if not isinstance(self.head, AttentionPooling):
            return {}
        return {
            case: self.head.eval().attention_and_embeddings(bag[None])[0].flatten().numpy()
            for case, bag in bags.items()
        }

    def _findings_in(self, view: View, update: ProgressCallback) -> Tensor:
        """The finding of each square, in a row for each patch."""
        model, device = self.model, str(self.compute.device)
        assert model.job.backbone
        calls = [own for _, own in map_new_images(model.path, model.job.backbone.encoder, view, device, update)]
        return torch.from_numpy(np.concatenate(calls).reshape(-1, SQUARES_PER_PATCH))

    def _probabilities(self, bag: Tensor) -> tuple[Floats, Floats]:
        """Of each patch, and of the case."""
        if self.model.job.pooling:  # to a pooling model, a patch is a bag of one
            return predict_probabilities(self.head, bag[:, None]).numpy(), predict_probabilities(self.head, bag[None])[
                0
            ].numpy()
        patches = predict_probabilities(self.head, bag).numpy()
        return patches, patches.mean(0)

    def _distances(self, features: Mapping[str, Tensor], colours: Mapping[str, Tensor]) -> dict[str, float]:
        familiar = load_ood_reference(self.model)
        return {
            case: max(familiar["features"].distance(features[case]), familiar["colour"].distance(colours[case]))
            for case in features
        }


@dataclass(frozen=True)
class DistributedPredictor:
    machines: Machines
    model: SavedModel

    @cached_property
    def here(self) -> Predictor:
        """In this process, loaded once."""
        return Predictor(self.model, self.machines.devices[0])

    def score(self, view: View, update: ProgressCallback) -> Scores:
        parts = view.by_case()
        if not self.machines.scheduler and min(len(parts), len(self.machines.devices)) == 1:
            return self.here.score(view, update)
        from wsi_ipf.workflow.cluster import map_on_workers

        shared = self.model.path.absolute(), view.path.absolute(), view.size, view.tiling
        calls = [(*shared, part.entries) for part in parts.values()]
        found = map_on_workers(self.machines, score_case, calls, update)
        owners = np.array(view.per_patch(lambda entry: entry.case))
        patches = np.zeros((len(view), len(self.model.job.classes.names)))
        for case, scores in zip(parts, found, strict=True):
            patches[owners == case] = scores.patches
        by_case: dict[str, Any] = {
            field: {case: value for scores in found for case, value in getattr(scores, field).items()}
            for field in Scores._fields[1:]
        }
        return Scores(patches, **by_case)


def score_case(model: Path, store: Path, size: int, tiling: TileSettings, entries: Sequence[Entry]) -> Scores:
    """Score a case on a worker. The store's index is not read, as it may not list these entries yet."""
    from wsi_ipf.workflow.cluster import worker_device

    require_shared_paths(model, store)
    view = View(Store(store, size, entries, {}, tiling=tiling), entries)
    return Predictor(SavedModel.open(model), worker_device()).score(view, lambda done, total: None)
