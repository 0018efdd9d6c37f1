"""A patch store, and views of some of its patches with the lineage of exactly those."""

import statistics
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import reduce
from itertools import accumulate, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import case_digest_variants, digest
from wsi_ipf.core.errors import InputError, Problem, TileOption
from wsi_ipf.core.listing import join_names
from wsi_ipf.core.names import preferred_spellings
from wsi_ipf.core.tables import write_csv
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.slides.settings import MIN_PATCH_PX, TileSettings
from wsi_ipf.pathology.store.feature_files import FeatureSpace
from wsi_ipf.pathology.store.index import (
    PARTS_FOLDER,
    PATCH_TABLE,
    QUALITY_PAGE,
    STORE_KIND,
    Entry,
    PatchRow,
    StoreIndex,
    is_same_scale,
)
from wsi_ipf.pathology.store.parts import (
    compute_overview_fingerprints,
    compute_patch_fingerprints,
    hold_read_lock,
    read_part_features,
    read_part_metadata,
    read_patch,
)
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import TaskResult

if TYPE_CHECKING:
    from wsi_ipf.pathology.store.dataset import PatchDataset, Transform

DROP_REASONS: dict[str, tuple[str | TileOption, ...]] = {
    "little_tissue": ("had too little tissue for ", TileOption("min_tissue")),
    "outside_regions": ("lay outside the regions",),
    "ink": ("held ink or dirt",),
    "out_of_focus": ("were out of focus by ", TileOption("min_focus")),
}

_HELD: WeakValueDictionary[int, Artifact] = WeakValueDictionary()  # by id


class Store:
    def __init__(
        self,
        path: Path,
        size: int,
        entries: Sequence[Entry],
        inherited: Mapping[str, Lineage],
        key: str = "",
        tiling: TileSettings | None = None,
        unread: Sequence[Entry] = (),
    ) -> None:
        self.unread = unread  # images that were named for it and could not be read; they have no part
        self.path, self.size, self.entries, self.inherited, self.key = path, size, entries, inherited, key
        # Not validated, as synthetic images may be larger than any patch that is cut.
        self.tiling = tiling or TileSettings.model_construct(size=max(size, MIN_PATCH_PX))
        if not any(entry.is_czi for entry in entries):
            self.tiling = self.tiling.model_copy(update={"czi_colour": "displayed"})  # no other policy was applied
        self.artifact: Artifact | None = None  # that it was opened from
        self._parts: dict[str, dict[str, Any]] = {}

    @classmethod
    def open(cls, path: Path | str) -> "Store":
        return cls.from_artifact(Artifact.open(path, STORE_KIND))

    @classmethod
    def from_artifact(cls, artifact: Artifact) -> "Store":
        """Its patches stay readable for as long as it or the artifact is in use, even if it is tiled again."""
        store = cls.from_manifest(artifact)
        store.artifact = artifact
        if id(artifact) not in _HELD:
            _HELD[id(artifact)] = artifact
            hold_read_lock(artifact.path / PARTS_FOLDER, artifact)
        return store

    @classmethod
    def from_manifest(cls, artifact: Artifact) -> "Store":
        if not artifact.details:
            raise InputError(f"{artifact.path}: has no patches, as tiling did not finish. Run `tile` again.")
        index = artifact.details_as(StoreIndex)
        inherited = {name: Lineage.from_json(content) for name, content in index.inherited.items()}
        # The settings of a sampled store are those of its sampling.
        tiling = TileSettings.from_manifest(artifact.settings) if "patch_um" in artifact.settings else None
        sites = preferred_spellings(entry.site for entry in index.entries)
        entries = [e if e.site == sites[e.site] else replace(e, site=sites[e.site]) for e in index.entries]
        return cls(artifact.path, index.size, entries, inherited, artifact.key, tiling, index.unread)

    def __len__(self) -> int:
        return sum(entry.count for entry in self.entries)

    def view(self, cases: Collection[str] | None = None) -> "View":
        """The patches of these cases, or of all. A store that has none is refused, with the cause."""
        if isinstance(cases, str):
            raise InputError(f"Store.view takes a list of cases, as in view([{cases!r}]).")
        self.require_patches()
        held = {entry.case for entry in self.entries}
        wanted = held if cases is None else set(cases)
        if unknown := sorted(map(repr, wanted - held)):
            raise InputError(
                f"{self.path}: has no case {join_names(unknown)}. "
                f"Ids are text, spelled as in its {PATCH_TABLE}, such as {min(held)!r}."
            )
        return self._view_of(wanted)

    def _view_of(self, cases: Collection[str]) -> "View":
        return View(self, [entry for entry in self.entries if entry.count and entry.case in cases])

    def require_patches(self) -> None:
        if not len(self):
            raise InputError(f"{self.path}: has no patches.", *self.no_patch_problems(self.entries))

    def no_patch_problems(self, entries: Sequence[Entry]) -> list[Problem]:
        """Return a problem for each of these entries that gave no patch."""
        remedy = f"See {self.path / QUALITY_PAGE}."
        return [replace(self.no_patch_problem(entry), remedy=remedy) for entry in entries if not entry.count]

    @property
    def left_out(self) -> list[Entry]:
        """The images that could not be read or gave no patch, each with its `reason`."""
        empty = [entry for entry in self.entries if not entry.count]
        reasons = [
            str(replace(self.no_patch_problem(entry), place=Path(entry.path or entry.name).name)) for entry in empty
        ]
        return [*self.unread, *(replace(entry, reason=reason) for entry, reason in zip(empty, reasons, strict=True))]

    def no_patch_problem(self, entry: Entry) -> Problem:
        """Return the problem of an entry that gave no patch. Those whose cells fell for the same reasons are alike."""
        cells = Counter(self.part_metadata(entry)["cells"])
        reasons = [name for name in DROP_REASONS if cells[name]]
        if not reasons:
            return Problem(entry.path, "gave no patches. It is narrower than one patch; check its pixel size.")
        cause: list[str | TileOption] = ["gave no patches. Of its cells"]
        for name in reasons:
            cause += [f", {cells[name]} ", *DROP_REASONS[name]]
        return Problem(entry.path, (*cause, "."), kind=f"no patches: {', '.join(reasons)}")

    def folder(self, entry: Entry) -> Path:
        return self.path / PARTS_FOLDER / entry.part

    def part_metadata(self, entry: Entry) -> dict[str, Any]:
        """What was recorded with the entry's part."""
        if entry.part not in self._parts:
            self._parts[entry.part] = read_part_metadata(self.folder(entry))
        return self._parts[entry.part]

    def column(self, entry: Entry, name: str) -> list[Any]:
        return self.part_metadata(entry)["patches"][name][entry.start : entry.start + entry.count]

    def rows(self, entries: Sequence[Entry]) -> Iterator[PatchRow]:
        """Yield a row for each patch of these entries."""
        for entry in entries:
            columns = [self.column(entry, name) for name in ("x", "y", "size", "tissue", "focus")]
            for values in zip(*columns, strict=True):
                yield PatchRow(entry.case, entry.label, entry.name, *values)

    def content_digest(self, entry: Entry) -> str:
        """A digest that changes with its patches, case or label, and with no name or path."""
        facts = (entry.case, entry.label, entry.sources, entry.inherited, entry.synthetic, entry.patch_um)
        return digest(*facts, entry.in_regions, [self.column(entry, name) for name in ("digest", "x", "y")])

    def write_patch_table(self) -> TaskResult:
        """Write the table of patches, and return the rest of the index for the manifest."""
        write_csv(self.path / PATCH_TABLE, PatchRow._fields, self.rows(self.entries))
        return self.to_outcome()

    def to_outcome(self) -> TaskResult:
        used = sorted({entry.inherited for entry in self.entries if entry.inherited})
        details = {
            "size": self.size,
            "colour_profile": "not applied",
            "entries": [asdict(entry) for entry in self.entries],
            "inherited": {name: self.inherited[name].to_json() for name in used},
            "unread": [asdict(entry) for entry in self.unread],
        }
        return TaskResult(self._view_of({entry.case for entry in self.entries}).lineage, details)


class View:
    """All that fitting is handed, so that what it can read and what its lineage records are the same."""

    def __init__(self, store: Store, entries: Sequence[Entry]) -> None:
        self._store, self.entries = store, entries
        self.size, self.path, self.tiling = store.size, store.path, store.tiling

    @staticmethod
    def concat(views: Sequence["View"]) -> "View":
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

    def grouped_by_case(self) -> "View":
        """The same patches in the order of `by_case`."""
        return View.concat(list(self.by_case().values()))

    def per_patch(self, value: Callable[[Entry], Any]) -> list[Any]:
        return [value(entry) for entry in self.entries for _ in range(entry.count)]

    def part_metadata(self, entry: Entry) -> dict[str, Any]:
        return self._store.part_metadata(entry)

    def rows(self) -> Iterator[PatchRow]:
        return self._store.rows(self.entries)

    @property
    def patch_um(self) -> float | None:
        """The patches' width in microns, if those that have one agree."""
        widths = [entry.patch_um for entry in self.entries if entry.patch_um]
        return statistics.median_low(widths) if widths and is_same_scale(min(widths), max(widths)) else None

    @property
    def patches_digest(self) -> str:
        """Of its patches, their order and where they were cut, and of no case, label or name."""
        columns = [[self._store.column(entry, name) for name in ("digest", "x", "y")] for entry in self.entries]
        return digest(columns, [(entry.sources, entry.patch_um) for entry in self.entries])

    @property
    def lineage(self) -> Lineage:
        store, real = self._store, [entry for entry in self.entries if not entry.synthetic]
        own = Lineage(
            cases=frozenset(digest for case in {entry.case for entry in real} for digest in case_digest_variants(case)),
            sources=frozenset(source for entry in self.entries for source in entry.sources),
            fingerprints=frozenset(fingerprint for entry in real for fingerprint in _source_fingerprints(store, entry)),
            cuttings=frozenset(fingerprint for entry in real for fingerprint in _patch_fingerprints(store, entry)),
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
        return reduce(FeatureSpace.fill_missing_from, dict.fromkeys(spaces)) if spaces else None

    def features(self, verify: bool = True) -> NDArray[np.float32]:
        """Return the patches' features, N x width, in the order of `rows`. `verify` checks them for damage."""
        runs = []
        for _, group in groupby(self.entries, lambda entry: entry.part):
            entries = list(group)
            expected_digest = self.part_metadata(entries[0])["content"] if verify else None
            of_part = read_part_features(self._store.folder(entries[0]), expected_digest)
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
            return read_patch(
                store.folder(entry), index, self.size, store.part_metadata(entry)["patches"]["digest"][index]
            )

        return read

    def patches(self, size: int | None = None) -> Iterator[Pixels]:
        """One by one, in the order of `rows`."""
        side = size or self.size
        return (resize_pixels(patch, side, side) for patch in map(self.reader(), range(len(self))))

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

        classes = classes or sorted({entry.label for entry in self._store.entries} - {""})
        digests = [digest for entry in self.entries for digest in self._store.column(entry, "digest")]
        folder = self.path / PARTS_FOLDER
        return PatchDataset(folder, self.size, self.entries, digests, size or self.size, transform, classes)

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

    def sample_balanced(self, at_most: int) -> "View":
        """Patches at random from the cases in turn, so that no large biopsy dominates."""
        return self.take(self.balanced_indices(at_most))

    def balanced_indices(self, at_most: int) -> list[int]:
        cases, turn = np.array(self.per_patch(lambda entry: entry.case)), np.zeros(len(self))
        random = np.random.default_rng(0)
        for case in np.unique(cases):
            turn[cases == case] = random.permutation(np.count_nonzero(cases == case))
        return sorted(np.argsort(turn, kind="stable")[:at_most].tolist())

    def load_evenly_spaced(self, count: int, size: int | None = None) -> Pixels:
        """Up to `count` patches, evenly spaced through the view."""
        count = min(count, len(self))
        return self.take([int((n + 0.5) * len(self) / count) for n in range(count)]).load(size)


def _source_fingerprints(store: Store, entry: Entry) -> list[str]:
    """Of a real entry's source image. A synthetic patch is known by its generators' lineage."""
    recorded = store.part_metadata(entry).get("fingerprints")
    if entry.kind == "slide":
        return list(filter(None, recorded or compute_overview_fingerprints(store.folder(entry))))
    return _slice_fingerprints(entry, recorded or compute_patch_fingerprints(store.folder(entry), store.size))


def _patch_fingerprints(store: Store, entry: Entry) -> list[str]:
    """Of the patches that were cut from the entry's slide."""
    if entry.kind != "slide":
        return []
    return _slice_fingerprints(
        entry, store.part_metadata(entry).get("cuttings") or compute_patch_fingerprints(store.folder(entry), store.size)
    )


def _slice_fingerprints(entry: Entry, of_part: Sequence[str | None]) -> list[str]:
    return list(filter(None, of_part[entry.start : entry.start + entry.count]))
