"""A model loaded to score patches and cases, on one device or several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from classify.backbones import Encoder
from classify.out_of_distribution import OutOfDistributionReference
from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import ProgressCallback, ignore_progress
from wsi_ipf.pathology.classifiers.features import encode, encode_with_colour, split_by_case
from wsi_ipf.pathology.classifiers.kinds import get_model_kind
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.squares.classifier import SquareLabels, counts_by_patch, map_new_images
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH
from wsi_ipf.pathology.store import Entry, Store, View
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.machines import Machines, require_shared_paths
from wsi_ipf.workflow.training import load_state, save_state

REFERENCE = "familiar.safetensors"  # the out-of-distribution reference: a sample of the training patches' features
REFERENCE_PATCHES = 1024


class Scores(NamedTuple):
    """A model's scores of a view. Probabilities have a column for each class, in the order of `Classes.names`.

    Attributes:
        patches: The probabilities of each patch, in the order of the view's rows.
        cases: The probabilities of each case.
        distances: Each case's distance from the training patches, where above 1 is far. An exported model gives none.
        patch_weights: By case, each patch's share in the case's score.
        squares: By case, a row of findings for each patch, if the model maps them.
        slides: By case and image name, the probabilities that each image would get alone.
    """

    patches: Floats
    cases: dict[str, Floats]
    distances: dict[str, float]
    patch_weights: Mapping[str, Floats] = {}
    squares: Mapping[str, SquareLabels] = {}
    slides: Mapping[tuple[str, str], Floats] = {}


class Predictor:
    """A saved model of any kind, loaded onto one device to score patches, slides and cases."""

    def __init__(self, model: SavedModel, device: str) -> None:
        self.model = model
        self.compute = ComputeConfig.for_device(device, model.job.side)
        self.encoder, self.head = get_model_kind(model.job.pooling).load(model)
        self.head.eval()

    def score(self, view: View, progress: ProgressCallback, bags: Mapping[str, Tensor] | None = None) -> Scores:
        """Score every patch, slide and case of a view.

        Args:
            view: The patches to score.
            progress: Called with the patches done and their total.
            bags: Each case's features, if a study has encoded them already.
        """
        distances: dict[str, float] = {}
        squares: dict[str, SquareLabels] = {}
        if bags is None and self.head.maps_findings:
            squares = self._map_findings(view, progress)
            width = self.model.training.width
            bags = {case: torch.from_numpy(counts_by_patch([labels], width)) for case, labels in squares.items()}
        elif bags is None:
            bags, distances = self._encode(view, progress)

        case_of_patch = np.array(view.per_patch(lambda entry: entry.case))
        patches = np.zeros((len(view), len(self.model.job.classes.names)))
        for case, bag in bags.items():
            patches[case_of_patch == case] = self.head.patch_probabilities(bag)
        if not np.isfinite(patches).all():
            raise InputError(
                f"{self.model.path}: gives scores that are not numbers. Train it with a lower learning_rate."
            )
        return Scores(
            patches=patches,
            cases={case: self.head.bag_probabilities(bag) for case, bag in bags.items()},
            distances=distances,
            patch_weights={case: self.head.patch_weights(bag) for case, bag in bags.items()},
            squares=squares,
            slides=self.slide_probabilities(view, bags, patches),
        )

    def slide_probabilities(
        self, view: View, bags: Mapping[str, Tensor], patches: Floats
    ) -> dict[tuple[str, str], Floats]:
        """Return the score that each image would get as a case of its own, given its `patches`' scores."""
        slides = slide_means(view, patches)
        if not self.head.frozen_encoder:
            return slides
        for case, case_view in view.by_case().items():
            slide_bags = bags[case].split([entry.count for entry in case_view.entries])
            for entry, bag in zip(case_view.entries, slide_bags, strict=True):
                if entry.count > 1:  # one patch was scored as a bag of one already
                    slides[case, entry.name] = self.head.bag_probabilities(bag)
        return slides

    def _encode(self, view: View, progress: ProgressCallback) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Return each case's features and, if the model keeps a reference, its distance from the training patches."""
        job = self.model.job
        if not job.for_use or self.model.training.exported:
            return split_by_case(view, encode(self.encoder, job.side, view, self.compute, progress)), {}
        features, colours = encode_with_colour(self.encoder, job.side, view, self.compute, progress)
        bags = split_by_case(view, features)
        colour_bags = split_by_case(view, colours)
        reference = load_ood_reference(self.model)
        distances = {
            case: max(reference["features"].distance(bags[case]), reference["colour"].distance(colour_bags[case]))
            for case in bags
        }
        return bags, distances

    def _map_findings(self, view: View, progress: ProgressCallback) -> dict[str, SquareLabels]:
        """Return, by case, the finding of each square in a row for each patch."""
        backbone = self.model.job.backbone
        assert backbone
        images = map_new_images(self.model.path, backbone.encoder, view, str(self.compute.device), progress)
        labels = np.concatenate([labels for _, labels in images]).reshape(-1, SQUARES_PER_PATCH)
        return {case: rows.numpy() for case, rows in split_by_case(view, torch.from_numpy(labels)).items()}


@dataclass(frozen=True)
class DistributedPredictor:
    """A predictor that spreads cases over several devices or a cluster."""

    machines: Machines
    model: SavedModel

    @cached_property
    def local(self) -> Predictor:
        """The model in this process, on the first device."""
        return Predictor(self.model, self.machines.devices[0])

    def score(self, view: View, progress: ProgressCallback) -> Scores:
        """Score a view as `Predictor.score` does. One case, or one device, needs no workers."""
        case_views = view.by_case()
        if not self.machines.scheduler and min(len(case_views), len(self.machines.devices)) == 1:
            return self.local.score(view, progress)
        from wsi_ipf.workflow.cluster import map_on_workers

        shared_arguments = (self.model.path.absolute(), view.path.absolute(), view.size, view.tiling)
        calls = [(*shared_arguments, case_view.entries) for case_view in case_views.values()]
        case_scores = map_on_workers(self.machines, score_case, calls, progress)

        case_of_patch = np.array(view.per_patch(lambda entry: entry.case))
        patches = np.zeros((len(view), len(self.model.job.classes.names)))
        by_case: dict[str, Any] = {field: {} for field in Scores._fields if field != "patches"}
        for case, scores in zip(case_views, case_scores, strict=True):
            patches[case_of_patch == case] = scores.patches
            for field, merged in by_case.items():
                merged.update(getattr(scores, field))
        return Scores(patches, **by_case)


def score_case(model: Path, store: Path, size: int, tiling: TileSettings, entries: Sequence[Entry]) -> Scores:
    """Score a case on a worker. The store's index is not read, as it may not list these entries yet."""
    from wsi_ipf.workflow.cluster import worker_device

    require_shared_paths(model, store)
    view = View(Store(store, size, entries, {}, tiling=tiling), entries)
    return Predictor(SavedModel.open(model), worker_device()).score(view, ignore_progress)


def slide_means(view: View, patches: Floats) -> dict[tuple[str, str], Floats]:
    """Return the mean of each image's rows of `patches`, by its case and name."""
    ends = accumulate(entry.count for entry in view.entries)
    return {
        (entry.case, entry.name): patches[end - entry.count : end].mean(0)
        for entry, end in zip(view.entries, ends, strict=True)
    }


def reference_indices(view: View) -> list[int]:
    """Return the indices of the training patches whose features a model keeps. Every release draws the same."""
    return view.balanced_indices(max(REFERENCE_PATCHES, len(view.by_case())))


def load_ood_reference(model: SavedModel) -> dict[str, OutOfDistributionReference]:
    """Load a model's out-of-distribution references, under the keys "features" and "colour"."""
    states = load_state(model.path / REFERENCE)
    return {name: OutOfDistributionReference(**state) for name, state in states.items()}


def save_ood_reference(folder: Path, encoder: Encoder | None, side: int, view: View, compute: ComputeConfig) -> None:
    """Encode a sample of the training patches, and save it as the model's out-of-distribution reference."""
    sample = view.take(reference_indices(view))
    features, colours = encode_with_colour(encoder, side, sample, compute)
    _write_ood_reference(folder, sample, features, colours)


def save_ood_reference_from_bags(
    folder: Path, bags: Mapping[str, Tensor], side: int, view: View, compute: ComputeConfig
) -> None:
    """Save a model's out-of-distribution reference, from the features that each case's bag holds already."""
    view = view.grouped_by_case()
    indices = reference_indices(view)
    sample = view.take(indices)
    features = torch.cat([bags[case] for case in view.by_case()])[indices]
    colours = encode(None, side, sample, compute)
    _write_ood_reference(folder, sample, features, colours)


def _write_ood_reference(folder: Path, sample: View, features: Tensor, colours: Tensor) -> None:
    states = {}
    for name, rows in {"features": features, "colour": colours}.items():
        bags = list(split_by_case(sample, rows).values())
        states[name] = OutOfDistributionReference.fit(bags)._asdict()
    save_state(states, folder / REFERENCE)
