"""The features of all of a store's squares, encoded once for every fold."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Ints
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.backbones import Backbone, BackboneSettings
from wsi_ipf.pathology.squares.classifier import FEATURE_BLUR, SQUARE_ENCODER, SquareClassifier, SquareLabels
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH, SquareGrid, tissue_squares
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult

if TYPE_CHECKING:  # it loads torch
    from wsi_ipf.pathology.cost import CostModel

BYTES_PER_PATCH = 200_000  # with DINOv2-S or DenseNet-121
VALUES, SCORED = "features.float16", "scored.npy"
BATCH_SQUARES = 4096


class SquaresJob(Settings):
    backbone: BackboneSettings


class SquareFeatureDetails(Record):
    squares: int
    width: int


def squares_task(store: Artifact, backbone: Backbone, input_px: int | None, name: str = "all-cases/squares") -> Task:
    """A foundation model sees the patches at its own scale, and others at `input_px`, or as they are stored."""
    view, given = Store.from_artifact(store).view(), backbone.settings.encoder
    encoder = (
        given.for_patches_of(view.patch_um) if given.tile_um else replace(given, size=input_px or view.size, views=1)
    )
    job = SquaresJob(backbone=backbone.settings.model_copy(update={"encoder": encoder}))
    return Task(name, ENCODE_SQUARES, job, {"store": store}, 0, backbone.files)


def _encode(context: TaskContext, job: SquaresJob) -> TaskResult:
    import torch

    from wsi_ipf.pathology.squares.encoder import SquareEncoder
    from wsi_ipf.workflow.training import save_state

    store = Store.from_artifact(context.inputs["store"])
    view, done, width = store.view(), 0, 0
    torch.manual_seed(context.seed)
    network = SquareEncoder(job.backbone.encoder, context.files.get("weights"))
    with (context.folder / VALUES).open("wb") as file:
        for batch in network.features(view, context.device):
            file.write(batch.tobytes())
            done, width = done + len(batch), batch.shape[1]
            context.update(done, len(view) * SQUARES_PER_PATCH)
    scored = [np.isin(np.arange(e.count * SQUARES_PER_PATCH), tissue_squares(store, e).numbers) for e in view.entries]
    np.save(context.folder / SCORED, np.concatenate(scored))
    save_state(network.encoder.state_dict(), context.folder / SQUARE_ENCODER)
    return TaskResult(Lineage(), SquareFeatureDetails(squares=done, width=width).model_dump())


class SquareFeatures:
    """Reads that task's artifact, an image at a time."""

    def __init__(self, store: Artifact, features: Artifact) -> None:
        self.store, encoded = Store.from_artifact(store), features.details_as(SquareFeatureDetails)
        self._values = np.memmap(features.path / VALUES, np.float16, "r", shape=(encoded.squares, encoded.width))
        self._scored = np.load(features.path / SCORED)
        entries = self.store.view().entries
        ends = accumulate(entry.count * SQUARES_PER_PATCH for entry in entries)
        self._rows = {
            e.name: slice(end - e.count * SQUARES_PER_PATCH, end) for e, end in zip(entries, ends, strict=True)
        }

    def scored(self, entry: Entry) -> SquareGrid:
        return SquareGrid.of(self.store, entry).subset(self._scored[self._rows[entry.name]])

    def batches(self, entry: Entry) -> Iterator[NDArray[Any]]:
        """Of all its squares, and of whole patches."""
        values = self._values[self._rows[entry.name]]
        return (values[start : start + BATCH_SQUARES] for start in range(0, len(values), BATCH_SQUARES))

    def smoothed(self, entry: Entry, chosen: Ints) -> NDArray[np.float32]:
        """As a finder sees them. `chosen` counts among the scored squares."""
        scored = self.scored(entry)
        averaging = scored.smoothing_matrix(FEATURE_BLUR)[chosen]
        needed = np.unique(averaging.indices)
        return averaging[:, needed] @ self._values[self._rows[entry.name]][scored.numbers[needed]].astype(np.float32)

    def calls(self, entry: Entry, finder: SquareClassifier) -> SquareLabels:
        return finder.calls(self.scored(entry), self.batches(entry))


def _encoding_cost(task: Task, job: SquaresJob, costs: "CostModel") -> Cost:
    store = task.inputs["store"]
    assert isinstance(store, Artifact)
    patches = len(Store.from_artifact(store))
    return Cost(patches * costs.encoding_seconds(job.backbone.encoder), patches * BYTES_PER_PATCH)


ENCODE_SQUARES = Step("square features", _encode, version=1, cost=_encoding_cost)


def sample_evenly_by_case(cases: NDArray[Any], at_most: int, random: np.random.Generator) -> Ints:
    """Positions in `cases`: one at random from each case, then a second from each, and so on."""
    shuffled = random.permutation(len(cases))
    by_case = np.argsort(cases[shuffled], kind="stable")
    ordered, turn = cases[shuffled][by_case], np.empty(len(cases), np.int64)
    turn[by_case] = np.arange(len(cases)) - np.searchsorted(ordered, ordered)
    return shuffled[np.argsort(turn, kind="stable")[:at_most]]
