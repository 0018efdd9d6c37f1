"""What a final model keeps of its training patches, to tell new tissue and new stains from those that it knows.

It keeps statistics, which an export may carry, and a sample of the patches' features, which stays in the lab.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from classify.out_of_distribution import MahalanobisReference, OutOfDistributionReference
from wsi_ipf.pathology.classifiers.features import split_by_case
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.statistics import FEATURES, HUE, load_statistics, save_statistics
from wsi_ipf.pathology.store import View
from wsi_ipf.workflow.training import load_state, save_state

REFERENCE = "familiar.safetensors"  # the sample
REFERENCE_PATCHES = 1024

# Each reach is a margin on a quantile of the held-out training cases' distances. Those of hue have a long tail.
TISSUE_QUANTILE = 0.5
TISSUE_MARGIN = 1.45  # another real stain of lung stays under this, and colon and skin pass it
HUE_QUANTILE = 0.9
HUE_MARGIN = 1.5


class Distances(NamedTuple):
    """How far a case lies from the training cases, where above 1 is far.

    Attributes:
        tissue: The distance of its features, which another stain of the same tissue moves little.
        stain: The distance of its colours, or None for feature files, which have none.
    """

    tissue: float
    stain: float | None


@dataclass(frozen=True)
class OutOfDistributionCheck:
    """A model's measure of new cases, by its statistics or, if it has none, by its sample of training patches."""

    tissue: MahalanobisReference | OutOfDistributionReference
    stain: MahalanobisReference | OutOfDistributionReference | None

    @classmethod
    def load(cls, model: SavedModel) -> Self | None:
        """Return the model's check, or None for a fold's model and for an export without statistics."""
        if reach := model.training.reach:
            statistics = load_statistics(model.path)
            return cls.from_references({name: MahalanobisReference(statistics[name], reach[name]) for name in reach})
        if model.training.exported or not model.job.for_use:
            return None
        sample = load_ood_reference(model)
        return cls(sample["features"], None if model.training.features else sample["colour"])

    @classmethod
    def from_references(cls, references: Mapping[str, MahalanobisReference]) -> Self:
        """Return the check that goes by the references of `fit_references`."""
        return cls(references[FEATURES], references.get(HUE))

    def measure(self, features: Tensor, colours: Tensor) -> Distances:
        """Return a case's distances, from the features and the colour moments of its patches."""
        tissue = self.tissue.distance(features)
        if self.stain is None:
            return Distances(tissue, None)
        if isinstance(self.stain, MahalanobisReference):
            colours = stain_hue(colours)
        return Distances(tissue, self.stain.distance(colours))


def stain_hue(colours: Tensor) -> Tensor:
    """Return each channel's share of the light that a patch absorbs, which the amount of glass in it hardly changes."""
    absorbed = 256 - colours[:, :3]
    return absorbed / absorbed.sum(1, keepdim=True)


def fit_references(
    bags: Sequence[Tensor], classes: Tensor, colour_bags: Sequence[Tensor], tissue: Sequence[Tensor] | None = None
) -> dict[str, MahalanobisReference]:
    """Return a reference of the training cases' features and, if they have colour moments, one of their hue."""
    references = {FEATURES: MahalanobisReference.fit(bags, classes, TISSUE_QUANTILE, TISSUE_MARGIN, tissue)}
    if colour_bags:
        one_class = torch.zeros(len(colour_bags), dtype=torch.long)
        hues = [stain_hue(colours) for colours in colour_bags]
        references[HUE] = MahalanobisReference.fit(hues, one_class, HUE_QUANTILE, HUE_MARGIN)
    return references


def save_class_statistics(
    folder: Path,
    bags: Sequence[Tensor],
    classes: Tensor,
    sample: View,
    colours: Tensor,
    tissue: Sequence[Tensor] | None = None,
) -> dict[str, float]:
    """Save the statistics of a model's training cases, and return the reach of each kind, for its manifest.

    Args:
        folder: The model's folder.
        bags: Each case's features.
        classes: Each case's class index.
        sample: Some patches of every case.
        colours: The colour moments of those patches.
        tissue: For each case, the weight of each patch of its bag, as the model's fit had it.
    """
    colour_bags = [] if sample.feature_space else list(split_by_case(sample, colours).values())
    references = fit_references(bags, classes, colour_bags, tissue)
    save_statistics({name: reference.statistics for name, reference in references.items()}, folder)
    return {name: reference.reach for name, reference in references.items()}


def reference_indices(view: View) -> list[int]:
    """Return the indices of the training patches whose features a model keeps. Every release draws the same."""
    return view.balanced_indices(max(REFERENCE_PATCHES, len(view.by_case())))


def sample_bags(bags: Mapping[str, Tensor], view: View) -> tuple[View, Tensor]:
    """Return the patches that a model keeps of those that are encoded already, and their features."""
    view = view.grouped_by_case()
    indices = reference_indices(view)
    is_sampled = torch.zeros(len(view), dtype=torch.bool)
    is_sampled[indices] = True
    cases = view.by_case()
    masks = is_sampled.split([len(case_view) for case_view in cases.values()])
    return view.take(indices), torch.cat([bags[case][mask] for case, mask in zip(cases, masks, strict=True)])


def save_ood_reference(folder: Path, sample: View, features: Tensor, colours: Tensor) -> None:
    """Save the features and colour moments of a sample of the training patches."""
    states = {}
    for name, rows in {"features": features, "colour": colours}.items():
        bags = list(split_by_case(sample, rows).values())
        states[name] = OutOfDistributionReference.fit(bags)._asdict()
    save_state(states, folder / REFERENCE)


def load_ood_reference(model: SavedModel) -> dict[str, OutOfDistributionReference]:
    """Load a model's sample of training patches, under the keys "features" and "colour"."""
    states = load_state(model.path / REFERENCE)
    return {name: OutOfDistributionReference(**state) for name, state in states.items()}
