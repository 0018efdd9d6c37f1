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
from wsi_ipf.pathology.classifiers.predictor import load_ood_reference, reference_indices
from wsi_ipf.pathology.store import Entry, Store, View
from wsi_ipf.pathology.store.cases import open_view
from wsi_ipf.pathology.store.index import STORE_KIND as STORE
from wsi_ipf.workflow.artifact_cache import find_damaged_file
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.folders import SHORT_KEY_LENGTH
from wsi_ipf.workflow.progress_file import WORK_DIR

NO_STORE = "none"  # in place of a path, it means the same as giving none
PROBES = 16
COLOUR_ROUNDING = 0.05  # of 255; a GPU resizes a few pixels otherwise


class Neighbour(NamedTuple):
    entry: Entry
    pixels: Pixels


@dataclass(frozen=True)
class TrainingPatches:
    model: SavedModel
    view: View  # those that are searched
    examples: Tensor  # their features, divided by `scale`
    scale: Tensor
    owners: Tensor  # the number of each one's case
    colour: OutOfDistributionReference | None  # of a sample: what shows that a row and a patch belong together
    changed: bool  # the store's labels or other cases are not what they were, or that cannot be told

    def nearest(self, features: Tensor, count: int) -> list[Neighbour]:
        """The nearest, each of another case. Raises `InputError` if the store no longer holds one as it was."""
        distances, numbers = torch.cdist(features[None] / self.scale, self.examples)[0], []
        for _ in range(min(count, int(self.owners[-1]) + 1)):
            numbers.append(nearest := int(distances.argmin()))
            distances[self.owners == self.owners[nearest]] = torch.inf
        self.require_as_trained(numbers)
        found = self.view.take(numbers)
        return [Neighbour(*pair) for pair in zip(found.entries, found.patches(), strict=True)]

    def require_as_trained(self, numbers: list[int]) -> None:
        if not self.colour:
            return
        found = encode(
            None,
            self.model.job.side,
            self.view.take(numbers),
            ComputeConfig.for_device("cpu"),
            lambda done, total: None,
        )
        if not torch.allclose(found, self.colour.examples[numbers] * self.colour.scale, atol=COLOUR_ROUNDING):
            raise InputError(
                f"{self.view.path}: holds the training patches of {self.model.path} in another order than it was "
                "trained on. Give --training-store the very store that trained it, or the folder of its study."
            )


def open_training_patches(model: SavedModel, store: Path | str | None) -> TrainingPatches | str:
    """Return the training patches in the store that the user names, or else a sentence that says why there are none.

    They are other patients' tissue, so they are never shown unasked.
    """
    reason = _why_never(model)
    if not store or store == NO_STORE:
        return reason or "To see them, make this report again with --training-store."
    if reason:
        raise InputError(f"{model.path}: cannot show training patches. {reason} Leave out --training-store.")
    return _in_store(model, Path(store))


def _why_never(model: SavedModel) -> str | None:
    if model.training.exported:
        return "This is an exported model, which reveals nothing of its training patients."
    if model.training.features:
        return "The model was fitted to feature files, which hold no pixels."
    kind = get_model_kind(model.job.pooling)
    if kind.maps_findings or not kind.sees_tissue or not model.job.for_use:
        return "This kind of model keeps no description of its training patches to compare new ones with."
    return None


def _in_store(model: SavedModel, path: Path) -> TrainingPatches:
    """`path` is a store, or a study that holds one."""
    artifact = Artifact.open(path / STORE if artifact_kind(path) == "study" else path, STORE)
    view, provenance = open_view(artifact, model.job.cases), model.artifact.provenance
    if (
        len(view) != model.training.patches
        or not _real_digests(Store.from_artifact(artifact), view) <= model.artifact.lineage.patches
    ):
        raise InputError(
            f"{path}: does not hold the {model.training.patches:,} patches that trained {model.path}. "
            "Give --training-store the store that did, or leave it out."
        )
    familiar, same = load_ood_reference(model), bool(provenance and provenance.inputs["store"] == artifact.key)
    examples, scale, _ = familiar["features"]
    if same and (features := _features_beside(artifact, model)):
        view, colour = view.grouped_by_case(), None
        examples = torch.cat(list(read_bags(features, view).values())).div_(scale)
    else:  # the sample that the model keeps, drawn again
        if get_model_kind(model.job.pooling).frozen_encoder:
            view = view.grouped_by_case()
        view, colour = view.take(reference_indices(view)).grouped_by_case(), familiar["colour"]
    owners = torch.repeat_interleave(torch.tensor([len(part) for part in view.by_case().values()]))
    found = TrainingPatches(model, view, examples, scale, owners, colour, not same)
    found.require_as_trained(np.linspace(0, len(view) - 1, PROBES, dtype=int).tolist())
    return found


def _real_digests(store: Store, view: View) -> set[str]:
    """As a lineage lists them, without the fingerprints that take long to make."""
    return {
        digest
        for entry in view.entries
        if not entry.synthetic
        for digest, blank in zip(store.column(entry, "digest"), store.column(entry, "blank"), strict=True)
        if not blank
    }


def _features_beside(store: Artifact, model: SavedModel) -> Artifact | None:
    """Those of every patch, if the model was fitted to fixed features and its study's work is still there, whole."""
    assert model.artifact.provenance
    if not (key := model.artifact.provenance.inputs.get("features")):
        return None
    for folder in (store.path.parent / WORK_DIR).glob(f"*/*-{key[:SHORT_KEY_LENGTH]}"):
        if artifact_kind(folder) and (features := Artifact.open(folder)).key == key and features.provenance:
            return None if find_damaged_file(folder, every_byte=True) else features
    return None
