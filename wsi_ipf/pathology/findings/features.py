"""The features of all of a store's squares. Nothing is fitted and no label is read, so one task serves every fold."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Ints, Mask
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.backbones import Backbone, BackboneSettings
from wsi_ipf.pathology.squares.classifier import FEATURE_SIGMA, SQUARE_ENCODER, SquareClassifier, SquareLabels
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH, SQUARES_PER_SIDE, ImageSquares, SquareGrid
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult

if TYPE_CHECKING:  # it loads torch
    from wsi_ipf.pathology.cost import CostModel

FEATURES_FILE = "features.float16"
BYTES_PER_PATCH = 200_000  # with DINOv2-S or DenseNet-121
MIN_STAINED_SQUARES = 16  # of a patch whose mean features are to stand for its tissue
BATCH_SQUARES = 4096  # a multiple of SQUARES_PER_PATCH


class SquaresJob(Settings):
    """The settings of the task that encodes squares."""

    backbone: BackboneSettings


class SquareFeatureDetails(Record):
    """The shape of the stored features."""

    squares: int
    width: int


def squares_task(store: Artifact, backbone: Backbone, input_px: int | None, name: str = "all-cases/squares") -> Task:
    """Return the task that encodes every square of a store.

    Args:
        store: The store of patches.
        backbone: The frozen network. A foundation model sees the patches at its own scale.
        input_px: The size at which any other network sees the patches. None leaves them as they are stored.
        name: The task's name.
    """
    view = Store.from_artifact(store).view()
    encoder = backbone.settings.encoder
    if encoder.tile_um:
        encoder = encoder.for_patches_of(view.patch_um)
    else:
        encoder = replace(encoder, size=input_px or view.size, views=1)
    job = SquaresJob(backbone=backbone.settings.model_copy(update={"encoder": encoder}))
    return Task(name, ENCODE_SQUARES_STEP, job, {"store": store}, 0, backbone.files)


def _encode_squares(context: TaskContext, job: SquaresJob) -> TaskResult:
    """Write every square's features, and the encoder's weights."""
    import torch

    from wsi_ipf.pathology.squares.encoder import SquareEncoder
    from wsi_ipf.workflow.training import save_state

    view = Store.from_artifact(context.inputs["store"]).view()
    torch.manual_seed(context.seed)
    square_encoder = SquareEncoder(job.backbone.encoder, context.files.get("weights"))
    done = 0
    width = 0
    with (context.folder / FEATURES_FILE).open("wb") as file:
        for batch in square_encoder.features(view, context.device):
            file.write(batch.tobytes())
            done += len(batch)
            width = batch.shape[1]
            context.progress(done, len(view) * SQUARES_PER_PATCH)
    save_state(square_encoder.encoder.state_dict(), context.folder / SQUARE_ENCODER)
    return TaskResult(Lineage(), SquareFeatureDetails(squares=done, width=width).model_dump())


def _encoding_cost(task: Task, job: SquaresJob, costs: "CostModel") -> Cost:
    store = task.inputs["store"]
    assert isinstance(store, Artifact)
    patches = len(Store.from_artifact(store))
    return Cost(patches * costs.encoding_seconds(job.backbone.encoder), patches * BYTES_PER_PATCH)


ENCODE_SQUARES_STEP = Step("square features", _encode_squares, version=1, cost=_encoding_cost)


class SquareFeatures:
    """A reader of the features that `squares_task` wrote, an image at a time.

    Args:
        store: The store of patches.
        features: The task's artifact.
    """

    def __init__(self, store: Artifact, features: Artifact) -> None:
        self.store = Store.from_artifact(store)
        details = features.details_as(SquareFeatureDetails)
        shape = (details.squares, details.width)
        self._features = np.memmap(features.path / FEATURES_FILE, np.float16, "r", shape=shape)
        self._rows: dict[str, slice] = {}
        start = 0
        for entry in self.store.view().entries:
            end = start + entry.count * SQUARES_PER_PATCH
            self._rows[entry.name] = slice(start, end)
            start = end

    def batches(self, entry: Entry) -> Iterator[NDArray[Any]]:
        """Yield the features of all an image's squares, in batches of whole patches."""
        features = self._features[self._rows[entry.name]]
        for start in range(0, len(features), BATCH_SQUARES):
            yield features[start : start + BATCH_SQUARES]

    def smoothed(self, squares: ImageSquares, positions: Ints) -> NDArray[np.float32]:
        """Return the features at these positions among an image's stained squares, smoothed with their neighbours'."""
        smoothing = squares.stained.smoothing_matrix(FEATURE_SIGMA)[positions]
        neighbours = np.unique(smoothing.indices)  # only their rows are read from disk
        features = self._features[self._rows[squares.entry.name]][squares.stained.indices[neighbours]]
        return smoothing[:, neighbours] @ features.astype(np.float32)

    def classify(self, entry: Entry, classifier: SquareClassifier, per_side: int = SQUARES_PER_SIDE) -> SquareLabels:
        """Return the labels that the classifier gives an image, `per_side` of them along each patch's side."""
        return classifier.predict(self.store, entry, self.batches(entry), per_side)


def patch_features(squares: ImageSquares, batches: Iterable[NDArray[Any]]) -> NDArray[np.float32]:
    """Return each patch's mean features over its stained squares, given those of all the image's squares.

    Patches with few such squares are left out, unless the image has no others.
    """
    is_stained = tissue_mask(squares.entry, squares.stained).reshape(-1, SQUARES_PER_PATCH)
    sums = []
    start = 0
    for batch in batches:
        by_patch = batch.reshape(-1, SQUARES_PER_PATCH, batch.shape[1])
        sums.append(by_patch.sum(1, np.float32, where=is_stained[start : start + len(by_patch), :, None]))
        start += len(by_patch)
    counts = is_stained.sum(1, keepdims=True, dtype=np.float32)
    is_kept = counts[:, 0] >= np.clip(counts.max(), 1, MIN_STAINED_SQUARES)
    return np.concatenate(sums)[is_kept] / counts[is_kept]


def tissue_mask(entry: Entry, tissue: SquareGrid) -> Mask:
    """Return a mask, over all of an image's squares, of those in `tissue`."""
    return np.isin(np.arange(entry.count * SQUARES_PER_PATCH), tissue.indices)


def sample_evenly_by_case(cases: NDArray[Any], max_count: int, rng: np.random.Generator) -> Ints:
    """Return indices into `cases`: one at random from each case, then a second from each, and so on.

    No large biopsy can thus dominate the sample.
    """
    shuffled = rng.permutation(len(cases))
    by_case = np.argsort(cases[shuffled], kind="stable")
    sorted_cases = cases[shuffled][by_case]
    rank_in_case = np.empty(len(cases), np.int64)
    rank_in_case[by_case] = np.arange(len(cases)) - np.searchsorted(sorted_cases, sorted_cases)
    return shuffled[np.argsort(rank_in_case, kind="stable")[:max_count]]
