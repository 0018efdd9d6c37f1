"""Part of a store, with the lineage of exactly that part."""

import math
import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import case_digests, digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.pathology.slides.canvas import resized
from wsi_ipf.pathology.store.feature_space import SCALE_TOLERANCE, FeatureSpace
from wsi_ipf.pathology.store.fingerprints import cuttings_of, fingerprints_of
from wsi_ipf.pathology.store.index import Entry, Store
from wsi_ipf.pathology.store.parts import read_features, read_patch
from wsi_ipf.workflow.lineage import Lineage

if TYPE_CHECKING:
    from wsi_ipf.pathology.store.dataset import PatchDataset, Transform


def same_scale(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=SCALE_TOLERANCE)


class View:
    """All that fitting is handed, so that what it can read and what its lineage records are the same."""

    def __init__(self, store: Store, entries: Sequence[Entry]) -> None:
        self._store, self.entries = store, entries
        self.size, self.path, self.tiling = store.size, store.path, store.tiling

    @staticmethod
    def joined(views: Sequence["View"]) -> "View":
        """Views of one store, end to end."""
        return View(views[0]._store, [entry for view in views for entry in view.entries])

    def as_store(self) -> Store:
        """Return a store of these entries alone. The index on disk may not list them yet."""
        return Store(self.path, self.size, self.entries, self._store.inherited, tiling=self.tiling)

    def __len__(self) -> int:
        return sum(entry.count for entry in self.entries)

    def where(self, wanted: Callable[[Entry], bool]) -> "View":
        return View(self._store, [entry for entry in self.entries if wanted(entry)])

    def by_case(self) -> dict[str, "View"]:
        grouped = defaultdict(list)
        for entry in self.entries:
            grouped[entry.case].append(entry)
        return {case: View(self._store, entries) for case, entries in grouped.items()}

    def case_by_case(self) -> "View":
        """The same patches in the order of `by_case`."""
        return View.joined(list(self.by_case().values()))

    def per_patch(self, value: Callable[[Entry], Any]) -> list[Any]:
        return [value(entry) for entry in self.entries for _ in range(entry.count)]

    def facts(self, entry: Entry) -> dict[str, Any]:
        return self._store.facts(entry)

    def rows(self) -> Iterator[tuple[Any, ...]]:
        return self._store.rows(self.entries)

    @property
    def patch_um(self) -> float | None:
        """The patches' width in microns, if those that have one agree."""
        widths = [entry.patch_um for entry in self.entries if entry.patch_um]
        return statistics.median_low(widths) if widths and same_scale(min(widths), max(widths)) else None

    @property
    def patches_digest(self) -> str:
        """Of its patches, their order and where they were cut, and of no case, label or name."""
        columns = [[self._store.column(entry, name) for name in ("digest", "x", "y")] for entry in self.entries]
        return digest(columns, [(entry.sources, entry.patch_um) for entry in self.entries])

    @property
    def lineage(self) -> Lineage:
        store, real = self._store, [entry for entry in self.entries if not entry.synthetic]
        own = Lineage(
            cases=frozenset(digest for case in {entry.case for entry in real} for digest in case_digests(case)),
            sources=frozenset(source for entry in self.entries for source in entry.sources),
            fingerprints=frozenset(fingerprint for entry in real for fingerprint in fingerprints_of(store, entry)),
            cuttings=frozenset(fingerprint for entry in real for fingerprint in cuttings_of(store, entry)),
            patches=frozenset(
                digest
                for entry in real
                for digest, blank in zip(store.column(entry, "digest"), store.column(entry, "blank"), strict=True)
                if not blank
            ),
        )
        whole = Lineage.union([own, self.inherited])
        return replace(whole, cuttings=whole.cuttings - whole.fingerprints)  # an exported patch would be in both

    @property
    def inherited(self) -> Lineage:
        """What the patches arrived with: for synthetic ones, the lineage of their generators."""
        names = {entry.inherited for entry in self.entries if entry.inherited}
        return Lineage.union(self._store.inherited[name] for name in names)

    @property
    def feature_space(self) -> FeatureSpace | None:
        """If it was made from feature files. It then has `features`, and no pixels."""
        spaces = [entry.features for entry in self.entries if entry.features]
        return reduce(FeatureSpace.completed_by, dict.fromkeys(spaces)) if spaces else None

    def features(self) -> NDArray[np.float32]:
        """N x width, in the order of `rows`."""
        runs = []
        for _, group in groupby(self.entries, lambda entry: entry.part):
            entries = list(group)
            of_part = read_features(self._store.folder(entries[0]), self.facts(entries[0])["content"])
            runs += [of_part[entry.start : entry.start + entry.count].copy() for entry in entries]
        return np.concatenate(runs)

    def require_pixels(self) -> None:
        if self.feature_space:
            raise InputError(f"{self.path}: was made from feature files, so it has no pixels. Tile the slides.")

    def reader(self) -> Callable[[int], Pixels]:
        """Reads any patch by its number in the order of `rows`, from any thread."""
        self.require_pixels()
        store, starts = self._store, list(accumulate((entry.count for entry in self.entries), initial=0))

        def read(number: int) -> Pixels:
            owner = bisect_right(starts, number) - 1
            entry = self.entries[owner]
            index = entry.start + number - starts[owner]
            return read_patch(store.folder(entry), index, self.size, store.facts(entry)["patches"]["digest"][index])

        return read

    def patches(self, size: int | None = None) -> Iterator[Pixels]:
        """One by one, in the order of `rows`."""
        side = size or self.size
        return (resized(patch, side, side) for patch in map(self.reader(), range(len(self))))

    def load(self, size: int | None = None) -> Pixels:
        """All in memory, N x size x size x 3."""
        side = size or self.size
        return np.fromiter(self.patches(side), np.dtype((np.uint8, (side, side, 3))), len(self))

    def dataset(
        self, size: int | None = None, transform: "Transform | None" = None, classes: Sequence[str] | None = None
    ) -> "PatchDataset":
        """For torch's DataLoader: each patch as uint8, 3 x size x size, with its label's place among `classes`.

        `classes` are by default the labels of the whole store, sorted, so that all its views agree.
        """
        from wsi_ipf.pathology.store.dataset import PatchDataset

        return PatchDataset(self._store, self.entries, size or self.size, transform, classes)

    def take(self, indices: Sequence[int]) -> "View":
        """These patches, counted in the order of `rows`."""
        ends = np.cumsum([entry.count for entry in self.entries])
        owners = np.searchsorted(ends, indices, side="right")
        return View(
            self._store,
            [
                replace(
                    entry := self.entries[owner], start=int(entry.start + entry.count - ends[owner] + index), count=1
                )
                for owner, index in zip(owners, indices, strict=True)
            ],
        )

    def balanced(self, at_most: int) -> "View":
        """Patches at random from the cases in turn, so that no large biopsy dominates."""
        return self.take(self.balanced_numbers(at_most))

    def balanced_numbers(self, at_most: int) -> list[int]:
        cases, turn = np.array(self.per_patch(lambda entry: entry.case)), np.zeros(len(self))
        random = np.random.default_rng(0)
        for case in np.unique(cases):
            turn[cases == case] = random.permutation(np.count_nonzero(cases == case))
        return sorted(np.argsort(turn, kind="stable")[:at_most].tolist())

    def evenly_spaced(self, count: int, size: int | None = None) -> Pixels:
        """Up to `count` patches, evenly spaced through the view."""
        count = min(count, len(self))
        return self.take([int((n + 0.5) * len(self) / count) for n in range(count)]).load(size)
