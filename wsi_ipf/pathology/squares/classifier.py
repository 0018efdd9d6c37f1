"""The fitted part of a findings model: which finding each square shows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from classify.settings import EncoderSettings
from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH, SquareGrid, tissue_squares
from wsi_ipf.pathology.store import Entry, View

SQUARE_CLASSIFIER, SQUARE_ENCODER = "finder.safetensors", "square-encoder.safetensors"
# Deviations, in squares, of the means over neighbours. Wider ones would wipe out foci.
FEATURE_BLUR, PROBABILITY_BLUR = 0.6, 0.7
NOT_SCORED = -1

SquareLabels = NDArray[np.int8]  # for each of an image's squares, the number of its finding, or NOT_SCORED


@dataclass(frozen=True)
class SquareClassifier:
    weights: NDArray[np.float32]  # features x findings
    intercepts: NDArray[np.float32]  # minus infinity for a finding that it never saw

    @classmethod
    def load(cls, folder: Path) -> "SquareClassifier":
        from wsi_ipf.workflow.training import load_state

        return cls(**{name: tensor.numpy() for name, tensor in load_state(folder / SQUARE_CLASSIFIER).items()})

    def save(self, folder: Path) -> None:
        import torch

        from wsi_ipf.workflow.training import save_state

        save_state({name: torch.from_numpy(array) for name, array in vars(self).items()}, folder / SQUARE_CLASSIFIER)

    def calls(self, scored: SquareGrid, features: Iterable[NDArray[Any]]) -> SquareLabels:
        """`features` are those of all the image's squares, in batches."""
        sums = np.concatenate([batch.astype(np.float32) @ self.weights for batch in features])
        logits = scored.smoothing_matrix(FEATURE_BLUR) @ sums[scored.numbers] + self.intercepts
        calls = np.full(len(sums), NOT_SCORED, np.int8)
        calls[scored.numbers] = (scored.smoothing_matrix(PROBABILITY_BLUR) @ softmax(logits, axis=1)).argmax(1)
        return calls


def map_new_images(
    folder: Path, settings: EncoderSettings, view: View, device: str, update: ProgressCallback
) -> Iterator[tuple[Entry, SquareLabels]]:
    """By the finder and the encoder in this folder."""
    from wsi_ipf.pathology.squares.encoder import SquareEncoder
    from wsi_ipf.workflow.training import load_state

    finder, network, store, done = SquareClassifier.load(folder), SquareEncoder(settings), view.as_store(), 0
    network.encoder.load_state_dict(load_state(folder / SQUARE_ENCODER))
    for entry in view.entries:
        yield entry, finder.calls(tissue_squares(store, entry), network.features(View(store, [entry]), device))
        update(done := done + entry.count, len(view))


def counts_by_patch(calls: Sequence[SquareLabels], findings: int) -> Floats:
    """How many of each patch's squares show each finding."""
    squares = np.concatenate(calls).reshape(-1, SQUARES_PER_PATCH)
    return np.column_stack([(squares == number).sum(1) for number in range(findings)]).astype(np.float64)
