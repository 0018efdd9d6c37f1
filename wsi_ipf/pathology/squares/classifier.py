"""The fitted part of a findings model: a linear classifier of the finding that each square shows."""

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

SQUARE_CLASSIFIER = "finder.safetensors"
SQUARE_ENCODER = "square-encoder.safetensors"

# Standard deviations, in squares, of the Gaussian smoothing over neighbours. Wider ones would wipe out foci.
FEATURE_SIGMA = 0.6
PROBABILITY_SIGMA = 0.7

NOT_SCORED = -1
SquareLabels = NDArray[np.int8]  # for each of an image's squares, the index of its finding, or NOT_SCORED


@dataclass(frozen=True)
class SquareClassifier:
    """A multinomial logistic regression from a square's smoothed features to its finding."""

    weights: NDArray[np.float32]  # features x findings
    intercepts: NDArray[np.float32]  # minus infinity for a finding that it never saw

    @classmethod
    def load(cls, folder: Path) -> "SquareClassifier":
        """Read the classifier from a model's folder."""
        from wsi_ipf.workflow.training import load_state

        state = load_state(folder / SQUARE_CLASSIFIER)
        return cls(**{name: tensor.numpy() for name, tensor in state.items()})

    def save(self, folder: Path) -> None:
        """Write the classifier into a model's folder."""
        import torch

        from wsi_ipf.workflow.training import save_state

        state = {name: torch.from_numpy(array) for name, array in vars(self).items()}
        save_state(state, folder / SQUARE_CLASSIFIER)

    def predict(self, tissue: SquareGrid, features: Iterable[NDArray[Any]]) -> SquareLabels:
        """Return the label of each of an image's squares.

        Args:
            tissue: The squares to classify. The others get `NOT_SCORED`.
            features: The features of all the image's squares, in batches.
        """
        # The model is linear, so smoothing these few scores equals smoothing the many features.
        scores = np.concatenate([batch.astype(np.float32) @ self.weights for batch in features])
        logits = tissue.smoothing_matrix(FEATURE_SIGMA) @ scores[tissue.indices] + self.intercepts
        probabilities = tissue.smoothing_matrix(PROBABILITY_SIGMA) @ softmax(logits, axis=1)
        labels = np.full(len(scores), NOT_SCORED, np.int8)
        labels[tissue.indices] = probabilities.argmax(1)
        return labels


def map_new_images(
    folder: Path, settings: EncoderSettings, view: View, device: str, progress: ProgressCallback
) -> Iterator[tuple[Entry, SquareLabels]]:
    """Yield each image of a view with the labels that a saved model gives its squares.

    Args:
        folder: The model's folder, which holds its classifier and its encoder's weights.
        settings: The encoder's settings.
        view: The patches to map.
        device: The device that runs the encoder.
        progress: Called after each image with the number of patches done, and their total.
    """
    from wsi_ipf.pathology.squares.encoder import SquareEncoder
    from wsi_ipf.workflow.training import load_state

    classifier = SquareClassifier.load(folder)
    square_encoder = SquareEncoder(settings)
    square_encoder.encoder.load_state_dict(load_state(folder / SQUARE_ENCODER))
    store = view.as_store()
    done = 0
    for entry in view.entries:
        features = square_encoder.features(View(store, [entry]), device)
        yield entry, classifier.predict(tissue_squares(store, entry), features)
        done += entry.count
        progress(done, len(view))


def counts_by_patch(labels: Sequence[SquareLabels], num_findings: int) -> Floats:
    """Count each patch's squares of each finding, over the labels of several images, as patches x findings."""
    by_patch = np.concatenate(labels).reshape(-1, SQUARES_PER_PATCH)
    counts = [(by_patch == finding).sum(1) for finding in range(num_findings)]
    return np.column_stack(counts).astype(np.float64)
