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

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import ProgressCallback, ignore_progress
from wsi_ipf.pathology.classifiers.bags import iter_case_groups
from wsi_ipf.pathology.classifiers.features import encode, encode_with_colour, split_by_case
from wsi_ipf.pathology.classifiers.kinds import get_model_kind
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.references import Distances, OutOfDistributionCheck
from wsi_ipf.pathology.classifiers.tokens import SlideKey, TokenLogits, TokenScorer, has_slides, with_border_patches
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.squares.classifier import SquareLabels, counts_by_patch, map_new_images
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH
from wsi_ipf.pathology.store import Entry, Store, View
from wsi_ipf.pathology.store.section import section_coverage, tissue_weights
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.machines import Machines, require_shared_paths


class Scores(NamedTuple):
    """A model's scores of a view. Probabilities have a column for each class, in the order of `Classes.names`.

    Attributes:
        patches: The probabilities of each patch, in the order of the view's rows.
        cases: The probabilities of each case.
        distances: Each case's distances from the training cases, if the model can tell.
        patch_weights: By case, each patch's share in the case's score.
        squares: By case, a row of findings for each patch, if the model maps them.
        slides: By case and image name, the probabilities that each image would get alone.
        tokens: By case and image name, the logits for each slide's map, if its patches were encoded for these scores.
    """

    patches: Floats
    cases: dict[str, Floats]
    distances: dict[str, Distances]
    patch_weights: Mapping[str, Floats] = {}
    squares: Mapping[str, SquareLabels] = {}
    slides: Mapping[tuple[str, str], Floats] = {}
    tokens: Mapping[SlideKey, TokenLogits] = {}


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
        if bags is None and len(view.case_groups()) > 1:  # so that only one group's features are held at a time
            groups = iter_case_groups(view, progress)
            return _merge_scores(view, [self.score(group, group_progress) for group, group_progress in groups])

        distances: dict[str, Distances] = {}
        squares: dict[str, SquareLabels] = {}
        tokens: dict[SlideKey, TokenLogits] = {}
        if bags is None and self.head.maps_findings:
            squares = self._map_findings(view, progress)
            width = self.model.training.width
            bags = {case: torch.from_numpy(counts_by_patch([labels], width)) for case, labels in squares.items()}
        elif bags is None:
            bags, distances, tokens = self._encode(view, progress)

        case_of_patch = np.array(view.per_patch(lambda entry: entry.case))
        patches = np.zeros((len(view), len(self.model.job.classes.names)))
        for case, bag in bags.items():
            patches[case_of_patch == case] = self.head.patch_probabilities(bag)
        if not np.isfinite(patches).all():
            raise InputError(
                f"{self.model.path}: gives scores that are not numbers. Train it with a lower learning_rate."
            )
        weights = self._tissue_weights(view)
        return Scores(
            patches=patches,
            cases={case: self._pool(bag, weights.get(case)) for case, bag in bags.items()},
            distances=distances,
            patch_weights={case: self._patch_shares(bag, weights.get(case)) for case, bag in bags.items()},
            squares=squares,
            slides=self.slide_probabilities(view, bags, patches),
            tokens=tokens,
        )

    def slide_probabilities(
        self, view: View, bags: Mapping[str, Tensor], patches: Floats
    ) -> dict[tuple[str, str], Floats]:
        """Return the score that each image would get as a case of its own, given its `patches`' scores."""
        slides = slide_means(view, patches, self.model.job.ignores_glass)
        if not self.head.frozen_encoder:
            return slides
        for case, case_view in view.by_case().items():
            slide_bags = bags[case].split([entry.count for entry in case_view.entries])
            for entry, bag in zip(case_view.entries, slide_bags, strict=True):
                if entry.count > 1:  # one patch was scored as a bag of one already
                    weights = self._tissue_weights(View(view.as_store(), [entry]))
                    slides[case, entry.name] = self._pool(bag, weights.get(case))
        return slides

    def _tissue_weights(self, view: View) -> Mapping[str, Floats]:
        """Return each case's weights of its patches, or none if the model counts every patch alike."""
        return tissue_weights(view) if self.model.job.ignores_glass and has_slides(view) else {}

    def _pool(self, bag: Tensor, weights: Floats | None) -> Floats:
        return self.head.bag_probabilities(bag) if weights is None else self.head.weighted_probabilities(bag, weights)

    def _patch_shares(self, bag: Tensor, weights: Floats | None) -> Floats:
        if weights is None or self.head.weighs_patches:
            return self.head.patch_weights(bag)
        return weights / weights.sum()

    def _encode(
        self, view: View, progress: ProgressCallback
    ) -> tuple[dict[str, Tensor], dict[str, Distances], dict[SlideKey, TokenLogits]]:
        """Return each case's features, its distances if the model keeps a reference, and each slide's token logits."""
        side = self.model.job.side
        scorer = TokenScorer(self.head, self.compute.device) if self.encoder and has_slides(view) else None
        mapped = with_border_patches(view) if scorer else view
        check = OutOfDistributionCheck.load(self.model)
        distances = {}
        if check:
            features, colours = encode_with_colour(self.encoder, side, mapped, self.compute, progress, scorer)
            bags = split_by_case(view, features[: len(view)])
            colour_bags = split_by_case(view, colours[: len(view)])
            distances = {case: check.measure(bags[case], colour_bags[case]) for case in bags}
        else:
            features = encode(self.encoder, side, mapped, self.compute, progress, scorer)
            bags = split_by_case(view, features[: len(view)])
        return bags, distances, scorer.by_slide(mapped) if scorer else {}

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
        return _merge_scores(view, map_on_workers(self.machines, score_case, calls, progress))


def _merge_scores(view: View, parts: Sequence[Scores]) -> Scores:
    """Return the scores of a view, from those of its parts, which each hold whole cases."""
    part_of_case = {case: index for index, scores in enumerate(parts) for case in scores.cases}
    part_of_patch = np.array(view.per_patch(lambda entry: part_of_case[entry.case]))
    patches = np.zeros((len(view), parts[0].patches.shape[1]))
    by_case: dict[str, Any] = {field: {} for field in Scores._fields if field != "patches"}
    for index, scores in enumerate(parts):
        patches[part_of_patch == index] = scores.patches
        for field, merged in by_case.items():
            merged.update(getattr(scores, field))
    return Scores(patches, **by_case)


def score_case(model: Path, store: Path, size: int, tiling: TileSettings, entries: Sequence[Entry]) -> Scores:
    """Score a case on a worker. The store's index is not read, as it may not list these entries yet."""
    from wsi_ipf.workflow.cluster import worker_device

    require_shared_paths(model, store)
    view = View(Store(store, size, entries, {}, tiling=tiling), entries)
    return Predictor(SavedModel.open(model), worker_device()).score(view, ignore_progress)


def slide_means(view: View, patches: Floats, by_tissue: bool) -> dict[tuple[str, str], Floats]:
    """Return the mean of each image's rows of `patches`, by its case and name. `by_tissue` weighs them."""
    weights = section_coverage(view, 1).ravel() if by_tissue else np.ones(len(view))
    means = {}
    for entry, end in zip(view.entries, accumulate(entry.count for entry in view.entries), strict=True):
        rows = slice(end - entry.count, end)
        means[entry.case, entry.name] = np.average(patches[rows], 0, weights[rows].astype(float))
    return means
