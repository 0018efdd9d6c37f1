"""Cases' bags of features that are read when they are needed, so that a cohort need not fit in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.pathology.store import View

KEPT_BYTES = 256 * 2**20  # which holds all of a usual cohort


class CaseBags(Mapping[str, Tensor]):
    """Each case's features, patches x width. The first bags that are read stay in memory, up to `KEPT_BYTES`.

    Iterating is free, but a list of the values holds the whole cohort: use `in_order` for that.

    Args:
        views: The patches of each case, in the order in which the cases are to come.
        read: Reads the bag of a case.
    """

    def __init__(self, views: Mapping[str, View], read: Callable[[str], Tensor]) -> None:
        self._views = views
        self._read = read
        self._kept: dict[str, Tensor] = {}
        self._kept_bytes = 0

    def __len__(self) -> int:
        return len(self._views)

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __getitem__(self, case: str) -> Tensor:
        if case in self._kept:
            return self._kept[case]
        if case not in self._views:
            raise KeyError(case)
        bag = self._read(case)
        if self._kept_bytes + bag.nbytes <= KEPT_BYTES:  # fits pass over all bags, so evicting would gain nothing
            self._kept[case] = bag
            self._kept_bytes += bag.nbytes
        return bag

    def sorted_by_case(self) -> "CaseBags":
        """Return the same bags in the order of their cases' ids."""
        return CaseBags(dict(sorted(self._views.items())), self._read)

    def in_order(self) -> "BagSequence":
        """Return the bags as a sequence, which reads none of them yet."""
        return BagSequence(self, list(self._views))

    def sample_patches(self, case: str, count: int, rng: np.random.Generator) -> Tensor:
        """Return the features of `count` of a case's patches, drawn with replacement. A file gives only those."""
        view = self._views[case]
        if case in self._kept or not view.feature_space:
            bag = self[case]
            return bag[rng.integers(len(bag), size=count)]
        indices, positions = np.unique(rng.integers(len(view), size=count), return_inverse=True)
        return torch.from_numpy(view.take(indices.tolist()).features()[positions])


class BagSequence(Sequence[Tensor]):
    """The bags of some cases, by position. A slice or an array of positions gives another such sequence."""

    def __init__(self, bags: CaseBags, cases: Sequence[str]) -> None:
        self._bags = bags
        self._cases = cases

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice | np.ndarray):
            return BagSequence(self._bags, [self._cases[position] for position in np.arange(len(self))[index]])
        return self._bags[self._cases[index]]

    def sample_patches(self, index: int, count: int, rng: np.random.Generator) -> Tensor:
        """Return the features of `count` patches of one bag, as `CaseBags.sample_patches` does."""
        return self._bags.sample_patches(self._cases[index], count, rng)


def iter_case_groups(view: View, progress: ProgressCallback) -> Iterator[tuple[View, ProgressCallback]]:
    """Yield each of `View.case_groups`, with a callback that counts its patches towards the whole view's."""
    done = 0
    for group in view.case_groups():
        size = len(group)

        def group_progress(patches: float, total: float, earlier: int = done, size: int = size) -> None:
            progress(earlier + size * patches / total, len(view))  # the total may include border patches

        yield group, group_progress
        done += size


def patch_std_mean(bags: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return each feature's std and mean over the patches of all bags, reading one bag at a time."""
    sizes = []
    moments = []
    for bag in bags:
        sizes.append(len(bag))
        moments.append(torch.stack(torch.var_mean(bag, 0, correction=0)))
    variances, means = torch.stack(moments, 1).double()
    counts = torch.tensor(sizes, dtype=torch.float64)
    mean = counts @ means / counts.sum()
    variance = counts @ (variances + (means - mean).square()) / (counts.sum() - 1)
    return variance.sqrt().float(), mean.float()
