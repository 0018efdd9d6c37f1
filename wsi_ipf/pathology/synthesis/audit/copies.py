"""Which synthetic patches copy a training patch."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gan.memorisation import Groups, Images, Matches, TrainingSet, copy_threshold, nearest_symmetry, turned
from wsi_ipf.core.arrays import Pixels
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.feeding import fed
from wsi_ipf.workflow.devices import Compute

MAX_UNSEEN = 500  # of the training patches, and of the held-out ones, that show how near other cases come
PAIRS = 8
CORNERS = torch.tensor([[-1.0, -1, 1], [1, -1, 1], [1, 1, 1], [-1, 1, 1]])  # of a patch, as x, y and 1


class Search(NamedTuple):
    """What one of the two searches found."""

    matches: Matches
    unseen: Tensor  # the similarities that it gives real patches of other cases

    @property
    def threshold(self) -> float:
        return copy_threshold(self.unseen)


class Copies(NamedTuple):
    whole: Search
    moved: Search

    @property
    def copied(self) -> Tensor:
        """For each patch, whether either search takes it for a copy."""
        return torch.stack([search.matches.similarity >= search.threshold for search in self]).any(0)

    @property
    def best(self) -> Matches:
        """Each patch's better match."""
        whole, moved = self.whole.matches, self.moved.matches
        better = moved.similarity > whole.similarity
        return Matches(
            moved.similarity.where(better, whole.similarity),
            moved.nearest.where(better, whole.nearest),
            moved.pose.where(better[:, None, None], whole.pose),
        )


class Pair(NamedTuple):
    similarity: float
    synthetic: Pixels
    real: Pixels  # the whole training patch, flipped and turned to lie most like the synthetic one
    outline: NDArray[np.float32]  # 4 x 2: the synthetic patch's corners on it, as x and y from -1 to 1


class CopyFinder:
    def __init__(self, training: Mapping[str, View], held_out: Mapping[str, View], side: int, device: str) -> None:
        self.training, self.held_out, self.side, self.compute = training, held_out, side, Compute.on(device)
        self.everyone = View.joined(list(training.values()))
        self.searched = TrainingSet(self._images(self.everyone))
        cases = np.unique(self.everyone.per_patch(lambda entry: entry.case), return_inverse=True)[1]
        self.cases = torch.from_numpy(cases).to(device)
        self._unseen: dict[str, list[Tensor]] = {}

    def find(self, label: str, synthetic: View) -> Copies:
        searches = self.searched.nearest_whole, self.searched.nearest_moved
        if label not in self._unseen:
            self._unseen[label] = [self._nearest_unseen(label, search) for search in searches]
        images = self._images(synthetic)
        return Copies(
            *(Search(search(images), unseen) for search, unseen in zip(searches, self._unseen[label], strict=True))
        )

    def closest_pairs(self, synthetic: View, copies: Copies) -> list[Pair]:
        best, pairs = copies.best, []
        for index in (best.similarity + copies.copied).argsort(descending=True, stable=True)[:PAIRS].tolist():
            real = torch.from_numpy(self.everyone.take([int(best.nearest[index])]).load(self.side))
            symmetry, pose = nearest_symmetry(best.pose[index])
            upright = turned(real[0].permute(2, 0, 1), symmetry).permute(1, 2, 0).numpy()
            outline = (CORNERS @ pose[:2].T).numpy()
            drawn = synthetic.take([index]).load(self.side)[0]
            pairs.append(Pair(float(best.similarity[index]), drawn, upright, outline))
        return pairs

    def _nearest_unseen(self, label: str, search: Callable[[Images, Groups | None], Matches]) -> Tensor:
        """How near the training patches come to other cases' patches, and held-out patches to any."""
        found = []
        if self.cases.max():
            cases = set(self.training[label].by_case())
            own = torch.tensor(self.everyone.per_patch(lambda entry: entry.case in cases)).nonzero()[:, 0]
            own = own[:: -(-len(own) // MAX_UNSEEN)].to(self.compute.device)
            found.append(search(self.searched.images.take(own), (self.cases[own], self.cases)))
        if label in self.held_out:
            found.append(search(self._images(self.held_out[label].balanced(MAX_UNSEEN)), None))
        return Matches.joined(found).similarity

    def _images(self, view: View) -> Images:
        return Images.of(fed(view, self.side, self.compute))
