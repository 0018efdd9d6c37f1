"""The fitted part of a findings model: a linear classifier of the finding that each square shows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt, gaussian_filter, map_coordinates
from scipy.special import softmax

from classify.settings import EncoderSettings
from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH, SQUARES_PER_SIDE, ImageSquares, SquareGrid
from wsi_ipf.pathology.store import Entry, Store, View

SQUARE_CLASSIFIER = "finder.safetensors"
SQUARE_ENCODER = "square-encoder.safetensors"

# Standard deviations, in squares, of the Gaussian smoothing over neighbours. Wider ones would wipe out foci.
FEATURE_SIGMA = 0.6  # for the examples that a classifier is fitted to
PROBABILITY_SIGMA = 0.7
AIR_SIGMA = 2  # an air space belongs to the tissue around it, not to whatever touches one side
MIN_AIR_SHARE = 0.01  # a finding whose outlines held less is solid
SOLID_AIR_WEIGHT = 1e-6  # above 0, so that air still goes to its surroundings if all findings are solid

NOT_SCORED = -1
SquareLabels = NDArray[np.int8]  # for each of an image's squares, the index of its finding, or NOT_SCORED


@dataclass(frozen=True)
class SquareClassifier:
    """A linear classifier from a square's features to its finding."""

    weights: NDArray[np.float32]  # features x findings
    intercepts: NDArray[np.float32]  # minus infinity for a finding that it never saw
    air_shares: NDArray[np.float32] | None = None  # the bare share of each finding's outlines; version 0.2 has none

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

        state = {name: torch.from_numpy(array) for name, array in vars(self).items() if array is not None}
        save_state(state, folder / SQUARE_CLASSIFIER)

    def predict(
        self, store: Store, entry: Entry, features: Iterable[NDArray[Any]], per_side: int = SQUARES_PER_SIDE
    ) -> SquareLabels:
        """Return an image's labels, patch by patch and then row by row. Glass gets `NOT_SCORED`.

        Args:
            store: The store that holds the image.
            entry: The image.
            features: The features of all the image's squares, in batches.
            per_side: The number of labels along a patch's side. A model of version 0.2 gives one for each square.
        """
        scores = np.concatenate([batch.astype(np.float32) @ self.weights for batch in features])
        if self.air_shares is None:
            return self._predict_unclipped(ImageSquares(store, entry, clipped=False).tissue, scores)
        squares = ImageSquares(store, entry)
        labels = np.full(entry.count * per_side**2, NOT_SCORED, np.int8)
        if len(squares.stained):
            all_squares = SquareGrid.from_entry(store, entry)
            cells = squares.in_section(per_side)
            lattice = self._probability_lattice(squares, all_squares, scores, self.air_shares)
            labels[cells.indices] = _interpolate_lattice(lattice, all_squares, cells, per_side).argmax(1)
        return labels

    def _probability_lattice(
        self, squares: ImageSquares, all_squares: SquareGrid, scores: NDArray[Any], air_shares: NDArray[np.float32]
    ) -> Floats:
        """Return each finding's probability, as the image's rows x columns x findings.

        Only stained squares are classified, as bare ones all look alike. Air takes the findings around it, each
        weighed by how much air its outlines held, so it is never mapped as a solid finding that lies in airy lung.
        """
        stained = squares.stained
        rows, columns = all_squares.cells
        is_unclassified = np.ones((rows.max() + 1, columns.max() + 1), bool)
        is_unclassified[stained.cells] = False
        lattice = np.zeros((*is_unclassified.shape, len(self.intercepts)))
        probabilities = softmax(scores[stained.indices] + self.intercepts, axis=1)
        lattice[stained.cells] = stained.smoothing_matrix(PROBABILITY_SIGMA) @ probabilities
        nearest_stained = distance_transform_edt(is_unclassified, return_distances=False, return_indices=True)
        lattice = lattice[tuple(nearest_stained)]

        air = squares.tissue.subset(~squares.is_stained)
        surroundings = gaussian_filter(lattice, (AIR_SIGMA, AIR_SIGMA, 0), mode="nearest")[air.cells]
        weights = surroundings * np.where(air_shares < MIN_AIR_SHARE, SOLID_AIR_WEIGHT, air_shares)
        lattice[air.cells] = weights / weights.sum(1, keepdims=True)
        return lattice

    def _predict_unclipped(self, tissue: SquareGrid, scores: NDArray[Any]) -> SquareLabels:
        """Return the labels as version 0.2 gave them, which classified air and glass like any other square."""
        logits = tissue.smoothing_matrix(FEATURE_SIGMA) @ scores[tissue.indices] + self.intercepts
        probabilities = tissue.smoothing_matrix(PROBABILITY_SIGMA) @ softmax(logits, axis=1)
        labels = np.full(len(scores), NOT_SCORED, np.int8)
        labels[tissue.indices] = probabilities.argmax(1)
        return labels


def _interpolate_lattice(lattice: Floats, squares: SquareGrid, cells: SquareGrid, per_side: int) -> Floats:
    """Return a lattice's values at the centres of some cells, of which `per_side` lie along a patch.

    The lattice has a row and a column for each of those of `squares`, which are all of the image's.
    """
    patch, cell = np.divmod(cells.indices, per_side**2)
    coordinates = []
    for starts, offsets in zip(squares.cells, np.divmod(cell, per_side), strict=True):
        patch_starts = starts[patch * SQUARES_PER_PATCH]
        coordinates.append(patch_starts + (offsets + 0.5) * SQUARES_PER_SIDE / per_side - 0.5)
    planes = np.moveaxis(lattice, -1, 0)
    return np.column_stack([map_coordinates(plane, coordinates, order=1, mode="nearest") for plane in planes])


def encode_new_images(
    folder: Path, settings: EncoderSettings, view: View, device: str, progress: ProgressCallback
) -> Iterator[tuple[Entry, Iterator[NDArray[np.float16]]]]:
    """Yield each image of a view with its squares' features, in batches, from a saved model's encoder.

    Args:
        folder: The model's folder, which holds its encoder's weights.
        settings: The encoder's settings.
        view: The patches to encode.
        device: The device that runs the encoder.
        progress: Called after each image with the number of patches done, and their total.
    """
    from wsi_ipf.pathology.squares.encoder import SquareEncoder
    from wsi_ipf.workflow.training import load_state

    square_encoder = SquareEncoder(settings)
    square_encoder.encoder.load_state_dict(load_state(folder / SQUARE_ENCODER))
    store = view.as_store()
    done = 0
    for entry in view.entries:
        yield entry, square_encoder.features(View(store, [entry]), device)
        done += entry.count
        progress(done, len(view))


def map_new_images(
    folder: Path, settings: EncoderSettings, view: View, device: str, progress: ProgressCallback
) -> Iterator[tuple[Entry, SquareLabels]]:
    """Yield each image with the labels that a saved model gives its squares. See `encode_new_images`."""
    classifier = SquareClassifier.load(folder)
    store = view.as_store()
    for entry, features in encode_new_images(folder, settings, view, device, progress):
        yield entry, classifier.predict(store, entry, features)


def counts_by_patch(labels: Sequence[SquareLabels], num_findings: int) -> Floats:
    """Count each patch's squares of each finding, over the labels of several images, as patches x findings."""
    by_patch = np.concatenate(labels).reshape(-1, SQUARES_PER_PATCH)
    counts = [(by_patch == finding).sum(1) for finding in range(num_findings)]
    return np.column_stack(counts).astype(np.float64)
