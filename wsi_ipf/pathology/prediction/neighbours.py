"""The nearest training patches to a new one, found from the features that were kept."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from classify.out_of_distribution import OutOfDistributionReference
from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.errors import InputError
from wsi_ipf.pathology.classifiers.features import encode, read_bags
from wsi_ipf.pathology.classifiers.kinds import get_model_kind
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.references import load_ood_reference, reference_indices
from wsi_ipf.pathology.store import Entry, View
from wsi_ipf.pathology.store.cases import open_view
from wsi_ipf.pathology.store.index import STORE_KIND
from wsi_ipf.workflow.artifact_cache import find_damaged_file
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.folders import SHORT_KEY_LENGTH
from wsi_ipf.workflow.progress_file import WORK_DIR

NO_STORE = "none"  # in place of a path, it means the same as giving none
CHECKED_PATCHES = 16  # on opening a store, these many are compared with the colours that the model keeps
COLOUR_ROUNDING = 0.05  # of 255; a GPU resizes a few pixels otherwise


class Neighbour(NamedTuple):
    """A training patch, with the entry of the image that it comes from."""

    entry: Entry
    pixels: Pixels


@dataclass(frozen=True)
class TrainingPatches:
    """The training patches of a model, with the features by which they are searched.

    Attributes:
        model: The model that they trained.
        view: The patches that are searched, which may be a sample.
        examples: Their features, divided by `scale`.
        scale: The scale of each feature.
        case_indices: The index of each patch's case.
        colour: The colours of a sample, which show that a row of features and a patch belong together. None if the
            features are those of the study's own store.
        changed: Whether the store's labels or other cases may differ from those at training.
    """

    model: SavedModel
    view: View
    examples: Tensor
    scale: Tensor
    case_indices: Tensor
    colour: OutOfDistributionReference | None
    changed: bool

    def nearest(self, features: Tensor, count: int) -> list[Neighbour]:
        """Return up to `count` patches that are nearest to one patch's features, each from a different case.

        Raises:
            InputError: If the store no longer holds one of them as it was.
        """
        distances = torch.cdist(features[None] / self.scale, self.examples)[0]
        case_count = int(self.case_indices[-1]) + 1
        indices = []
        for _ in range(min(count, case_count)):
            index = int(distances.argmin())
            indices.append(index)
            distances[self.case_indices == self.case_indices[index]] = torch.inf
        self.require_as_trained(indices)
        nearest = self.view.take(indices)
        return [Neighbour(entry, pixels) for entry, pixels in zip(nearest.entries, nearest.patches(), strict=True)]

    def require_as_trained(self, indices: list[int]) -> None:
        """Raise `InputError` unless these patches have the colours that the model recorded for them."""
        if not self.colour:
            return
        colours = encode(None, self.model.job.side, self.view.take(indices), ComputeConfig.for_device("cpu"))
        if not torch.allclose(colours, self.colour.examples[indices] * self.colour.scale, atol=COLOUR_ROUNDING):
            raise InputError(
                f"{self.view.path}: holds the training patches of {self.model.path} in another order than it was "
                "trained on. Give --training-store the very store that trained it, or the folder of its study."
            )


def open_training_patches(model: SavedModel, store: Path | str | None) -> TrainingPatches | str:
    """Return the training patches in the store that the user names, or else a sentence that says why there are none.

    They are other patients' tissue, so they are never shown unasked.
    """
    reason = _find_unsearchable_reason(model)
    if not store or store == NO_STORE:
        return reason or "To see them, make this report again with --training-store."
    if reason:
        raise InputError(f"{model.path}: cannot show training patches. {reason} Leave out --training-store.")
    return _read_training_patches(model, Path(store))


def _find_unsearchable_reason(model: SavedModel) -> str | None:
    """Return why this model can never show its training patches, or None if it can."""
    if model.training.exported:
        return "This is an exported model, which reveals nothing of its training patients."
    if model.training.features:
        return "The model was fitted to feature files, which hold no pixels."
    kind = get_model_kind(model.job.pooling)
    if kind.maps_findings or not kind.sees_tissue or not model.job.for_use:
        return "This kind of model keeps no description of its training patches to compare new ones with."
    return None


def _read_training_patches(model: SavedModel, path: Path) -> TrainingPatches:
    """Find the model's training patches in a store, or in the store of a study."""
    artifact = Artifact.open(path / STORE_KIND if artifact_kind(path) == "study" else path, STORE_KIND)
    view = open_view(artifact, model.job.cases)
    if len(view) != model.training.patches or not view.real_patch_digests <= model.artifact.lineage.patches:
        raise InputError(
            f"{path}: does not hold the {model.training.patches:,} patches that trained {model.path}. "
            "Give --training-store the store that did, or leave it out."
        )
    reference = load_ood_reference(model)
    examples, scale, _ = reference["features"]
    provenance = model.artifact.provenance
    is_same_store = bool(provenance and provenance.inputs["store"] == artifact.key)
    study_features = _find_study_features(artifact, model) if is_same_store else None
    if study_features:
        view = view.grouped_by_case()
        colour = None
        bags = read_bags(study_features, view)
        examples = torch.cat(list(bags.values())).div_(scale)
    else:  # the sample that the model keeps, drawn again
        if get_model_kind(model.job.pooling).frozen_encoder:
            view = view.grouped_by_case()
        view = view.take(reference_indices(view)).grouped_by_case()
        colour = reference["colour"]
    case_sizes = torch.tensor([len(case_view) for case_view in view.by_case().values()])
    case_indices = torch.repeat_interleave(case_sizes)
    patches = TrainingPatches(model, view, examples, scale, case_indices, colour, changed=not is_same_store)
    patches.require_as_trained(np.linspace(0, len(view) - 1, CHECKED_PATCHES, dtype=int).tolist())
    return patches


def _find_study_features(store: Artifact, model: SavedModel) -> Artifact | None:
    """Return the frozen features of every patch, if the model was fitted to such and its study's work is intact."""
    assert model.artifact.provenance
    key = model.artifact.provenance.inputs.get("features")
    if not key:
        return None
    for folder in (store.path.parent / WORK_DIR).glob(f"*/*-{key[:SHORT_KEY_LENGTH]}"):
        if not artifact_kind(folder):
            continue
        features = Artifact.open(folder)
        if features.key == key and features.provenance:
            return None if find_damaged_file(folder, every_byte=True) else features
    return None
