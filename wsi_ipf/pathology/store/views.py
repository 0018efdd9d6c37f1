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
from wsi_ipf.core.names import join_names, preferred_spellings
from wsi_ipf.core.progress import pluralise
from wsi_ipf.core.tables import write_csv
from wsi_ipf.experiment.publisher import QUALITY_PAGE
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.slides.settings import MIN_PATCH_PX, TileSettings
from wsi_ipf.pathology.store.feature_files import FeatureSpace
from wsi_ipf.pathology.store.index import (
    PARTS_FOLDER,
    PATCH_TABLE,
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

_LOCKED_ARTIFACTS: WeakValueDictionary[int, Artifact] = WeakValueDictionary()  # those that hold a read lock, by id

MAX_REPR_PATH_CHARS = 200
PATCHES_PER_GROUP = 8192  # about; enough for many batches on a GPU


class Store:
    """A folder of patches, each with its case and label. `Store.open` opens one, and `view` selects patches to read.

    `len(store)` is its number of patches.

    Args:
        path: The store's folder.
        size: The width of the stored patches, in pixels.
        entries: An entry for each slide, ready-made patch or generated set.
        inherited: The lineages that entries arrived with, by the names in `Entry.inherited`.
        key: A digest of the content, on which the keys of later tasks depend.
        tiling: The settings by which it was cut. If None, the defaults at this size.
        unread: The images that were named for it and could not be read. They have no part.

    Attributes:
        artifact: The artifact that it was opened from, if any. Each argument is an attribute too.

    Example:
        >>> store = wsi_ipf.Store.open("out/store")
        >>> store
        Store('out/store', 16 cases, 1,204 patches of 256 px)
        >>> pixels = store.view(["007"]).load()
    """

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
        self.path = path
        self.size = size
        self.entries = entries
        self.inherited = inherited
        self.key = key
        self.unread = unread
        # Not validated, as synthetic images may be larger than any patch that is cut.
        self.tiling = tiling or TileSettings.model_construct(size=max(size, MIN_PATCH_PX))
        if not any(entry.is_czi for entry in entries):
            self.tiling = self.tiling.model_copy(update={"czi_colour": "displayed"})  # no other policy was applied
        self.artifact: Artifact | None = None
        self._metadata_by_part: dict[str, dict[str, Any]] = {}

    @classmethod
    def open(cls, path: Path | str) -> "Store":
        """Open a store. Its patches stay readable while it is in use, even if the folder is tiled again.

        Args:
            path: A folder that `tile` or `sample` wrote, or the `store` folder of a study.

        Returns:
            The store. No pixels are read yet.

        Raises:
            InputError: The folder is not a store, or its tiling did not finish.
        """
        return cls.from_artifact(Artifact.open(path, STORE_KIND))

    @classmethod
    def from_artifact(cls, artifact: Artifact) -> "Store":
        """Open an artifact's store, whose parts are kept for as long as the store or the artifact is in use."""
        store = cls.from_manifest(artifact)
        store.artifact = artifact
        if id(artifact) not in _LOCKED_ARTIFACTS:
            _LOCKED_ARTIFACTS[id(artifact)] = artifact
            hold_read_lock(artifact.path / PARTS_FOLDER, artifact)
        return store

    @classmethod
    def from_manifest(cls, artifact: Artifact) -> "Store":
        """Read a store's index from its artifact, without locking its parts against deletion."""
        if not artifact.details:
            raise InputError(f"{artifact.path}: has no patches, as tiling did not finish. Run `tile` again.")
        index = artifact.details_as(StoreIndex)
        inherited = {name: Lineage.from_json(content) for name, content in index.inherited.items()}
        # The settings of a sampled store are those of its sampling.
        tiling = TileSettings.from_manifest(artifact.settings) if "patch_um" in artifact.settings else None
        sites = preferred_spellings(entry.site for entry in index.entries)
        entries = [
            entry if entry.site == sites[entry.site] else replace(entry, site=sites[entry.site])
            for entry in index.entries
        ]
        return cls(artifact.path, index.size, entries, inherited, artifact.key, tiling, index.unread)

    def __len__(self) -> int:
        return sum(entry.count for entry in self.entries)

    def __repr__(self) -> str:
        return f"Store({_summarise(self.path, self.size, self.entries)})"

    def view(self, cases: Collection[str] | None = None) -> "View":
        """Select the patches of some cases.

        Args:
            cases: The cases' ids, spelled as in patches.csv. If None, all are selected.

        Returns:
            A view of their patches, in the store's order.

        Raises:
            InputError: A case is unknown, or the store has no patches. The message gives the cause.
        """
        if isinstance(cases, str):
            raise InputError(f"Store.view takes a list of cases, as in view([{cases!r}]).")
        self.require_patches()
        known = {entry.case for entry in self.entries}
        wanted = known if cases is None else set(cases)
        unknown = sorted(map(repr, wanted - known))
        if unknown:
            raise InputError(
                f"{self.path}: has no case {join_names(unknown)}. "
                f"Ids are text, spelled as in its {PATCH_TABLE}, such as {min(known)!r}."
            )
        return self._view_of(wanted)

    def _view_of(self, cases: Collection[str]) -> "View":
        """Return a view of these cases without any check, so it may be empty."""
        return View(self, [entry for entry in self.entries if entry.count and entry.case in cases])

    def require_patches(self) -> None:
        """Raise `InputError`, with the cause for each slide, if the store has no patches."""
        if not len(self):
            raise InputError(f"{self.path}: has no patches.", *self.no_patch_problems(self.entries))

    def no_patch_problems(self, entries: Sequence[Entry]) -> list[Problem]:
        """Return a problem for each of these entries that gave no patch."""
        remedy = f"See {self.path / QUALITY_PAGE}."
        return [replace(self.no_patch_problem(entry), remedy=remedy) for entry in entries if not entry.count]

    @property
    def left_out(self) -> list[Entry]:
        """The images that could not be read or gave no patch, each with its `reason`."""
        entries = list(self.unread)
        for entry in self.entries:
            if not entry.count:
                file_name = Path(entry.path or entry.name).name
                problem = replace(self.no_patch_problem(entry), place=file_name)
                entries.append(replace(entry, reason=str(problem)))
        return entries

    def no_patch_problem(self, entry: Entry) -> Problem:
        """Return the problem of an entry that gave no patch. Its kind lists why cells were dropped."""
        cells = Counter(self.part_metadata(entry)["cells"])
        reasons = [name for name in DROP_REASONS if cells[name]]
        if not reasons:
            return Problem(entry.path, "gave no patches. It is narrower than one patch; check its pixel size.")
        cause: list[str | TileOption] = ["gave no patches. Of its cells"]
        for name in reasons:
            cause += [f", {cells[name]} ", *DROP_REASONS[name]]
        return Problem(entry.path, (*cause, "."), kind=f"no patches: {', '.join(reasons)}")

    def folder(self, entry: Entry) -> Path:
        """Return the folder of an entry's part."""
        return self.path / PARTS_FOLDER / entry.part

    def part_metadata(self, entry: Entry) -> dict[str, Any]:
        """Return the metadata of an entry's part. It is cached and shared, so do not change it."""
        if entry.part not in self._metadata_by_part:
            self._metadata_by_part[entry.part] = read_part_metadata(self.folder(entry))
        return self._metadata_by_part[entry.part]

    def column(self, entry: Entry, name: str) -> list[Any]:
        """Return one column of the part's records, such as "x" or "digest", for the entry's patches."""
        return self.part_metadata(entry)["patches"][name][entry.start : entry.start + entry.count]

    def rows(self, entries: Sequence[Entry]) -> Iterator[PatchRow]:
        """Yield a row for each patch of these entries."""
        for entry in entries:
            columns = [self.column(entry, name) for name in ("x", "y", "size", "tissue", "focus")]
            for values in zip(*columns, strict=True):
                yield PatchRow(entry.case, entry.label, entry.name, *values)

    def content_digest(self, entry: Entry) -> str:
        """Return a digest that changes with an entry's patches, case or label, and with no name or path."""
        fields = (entry.case, entry.label, entry.sources, entry.inherited, entry.synthetic, entry.patch_um)
        return digest(*fields, entry.in_regions, [self.column(entry, name) for name in ("digest", "x", "y")])

    def write_patches_csv(self) -> None:
        """Write patches.csv, with a row for each patch."""
        write_csv(self.path / PATCH_TABLE, PatchRow._fields, self.rows(self.entries))

    def finish_as_task_result(self) -> TaskResult:
        """Finish a store that a task makes: write patches.csv, and return what its manifest is to record."""
        self.write_patches_csv()
        return self.to_task_result()

    def to_task_result(self) -> TaskResult:
        """Return the store's lineage and its index, as its manifest records them."""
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
    """Some of a store's patches, with the lineage of exactly those. `Store.view` makes one.

    Fitting is handed nothing but a view, so what it can read and what its lineage records are the same. `len(view)` is
    its number of patches, and every method gives them in the order of `rows`.

    Args:
        store: The store that holds the patches.
        entries: The runs of patches that the view holds, in order.

    Attributes:
        entries: The runs of patches that the view holds, in order.
        size: The width of the stored patches, in pixels.
        path: The store's folder.
        tiling: The settings by which the store was cut.
    """

    def __init__(self, store: Store, entries: Sequence[Entry]) -> None:
        self._store = store
        self.entries = entries
        self.size = store.size
        self.path = store.path
        self.tiling = store.tiling

    @staticmethod
    def concat(views: Sequence["View"]) -> "View":
        """Join one or more views of the same store, end to end."""
        return View(views[0]._store, [entry for view in views for entry in view.entries])

    def as_store(self) -> Store:
        """Return a store of these entries alone. The index on disk may not list them yet."""
        return Store(self.path, self.size, self.entries, self._store.inherited, tiling=self.tiling)

    def __len__(self) -> int:
        return sum(entry.count for entry in self.entries)

    def __repr__(self) -> str:
        return f"View({_summarise(self.path, self.size, self.entries)})"

    def where(self, wanted: Callable[[Entry], bool]) -> "View":
        """Return a view of the entries for which `wanted` is true."""
        return View(self._store, [entry for entry in self.entries if wanted(entry)])

    def by_case(self) -> dict[str, "View"]:
        """Return a view of each case's patches, in the order in which the cases first appear."""
        grouped = defaultdict(list)
        for entry in self.entries:
            grouped[entry.case].append(entry)
        return {case: View(self._store, entries) for case, entries in grouped.items()}

    def case_groups(self) -> list["View"]:
        """Return views of whole cases that are few enough to hold their features at once. Each keeps its order here."""
        group_of_case = {}
        patches = 0
        for case, case_view in self.by_case().items():
            group_of_case[case] = patches // PATCHES_PER_GROUP
            patches += len(case_view)
        groups = defaultdict(list)
        for entry in self.entries:
            groups[group_of_case[entry.case]].append(entry)
        return [View(self._store, entries) for entries in groups.values()]

    def grouped_by_case(self) -> "View":
        """Return a view of the same patches, in the order of `by_case`."""
        return View.concat(list(self.by_case().values()))

    def per_patch(self, value: Callable[[Entry], Any]) -> list[Any]:
        """Return `value(entry)` for each patch, such as its case or label."""
        return [value(entry) for entry in self.entries for _ in range(entry.count)]

    def part_metadata(self, entry: Entry) -> dict[str, Any]:
        """Return the metadata of an entry's part. It is cached and shared, so do not change it."""
        return self._store.part_metadata(entry)

    def rows(self) -> Iterator[PatchRow]:
        """Iterate over the patches' rows of patches.csv.

        Returns:
            A named tuple for each patch, with `case`, `label`, `slide`, `x`, `y`, `size`, `tissue` and `focus`.
        """
        return self._store.rows(self.entries)

    @property
    def patch_um(self) -> float | None:
        """The patches' width in microns, if those that have one agree."""
        widths = [entry.patch_um for entry in self.entries if entry.patch_um]
        return statistics.median_low(widths) if widths and is_same_scale(min(widths), max(widths)) else None

    @property
    def patches_digest(self) -> str:
        """A digest of the patches, their order and where they were cut, and of no case, label or name."""
        columns = [[self._store.column(entry, name) for name in ("digest", "x", "y")] for entry in self.entries]
        return digest(columns, [(entry.sources, entry.patch_um) for entry in self.entries])

    @property
    def real_patch_digests(self) -> frozenset[str]:
        """The digests of its real patches, except blank ones, which could come from any slide."""
        digests: set[str] = set()
        for entry in self.entries:
            if not entry.synthetic:
                records = zip(self._store.column(entry, "digest"), self._store.column(entry, "blank"), strict=True)
                digests.update(patch_digest for patch_digest, is_blank in records if not is_blank)
        return frozenset(digests)

    @property
    def lineage(self) -> Lineage:
        """The cases and images that a model would learn from in this view, with those behind its synthetic patches."""
        store = self._store
        real = [entry for entry in self.entries if not entry.synthetic]
        cases = {entry.case for entry in real}
        direct = Lineage(
            cases=frozenset(variant for case in cases for variant in case_digest_variants(case)),
            sources=frozenset(source for entry in self.entries for source in entry.sources),
            fingerprints=frozenset(fingerprint for entry in real for fingerprint in _source_fingerprints(store, entry)),
            cuttings=frozenset(fingerprint for entry in real for fingerprint in _patch_fingerprints(store, entry)),
            patches=self.real_patch_digests,
        )
        lineage = Lineage.union([direct, self.inherited])
        return replace(lineage, cuttings=lineage.cuttings - lineage.fingerprints)  # an exported patch would be in both

    @property
    def inherited(self) -> Lineage:
        """The lineage that the patches arrived with. For synthetic ones, it is that of their generators."""
        names = {entry.inherited for entry in self.entries if entry.inherited}
        return Lineage.union(self._store.inherited[name] for name in names)

    @property
    def feature_space(self) -> FeatureSpace | None:
        """The feature space if the view was made from feature files, and so has `features` and no pixels."""
        spaces = [entry.features for entry in self.entries if entry.features]
        return reduce(FeatureSpace.fill_missing_from, dict.fromkeys(spaces)) if spaces else None

    def features(self) -> NDArray[np.float32]:
        """Return the patches' features, N x width, in the order of `rows`."""
        runs = []
        for _, group in groupby(self.entries, lambda entry: entry.part):
            entries = list(group)
            expected_digest = self.part_metadata(entries[0])["content"]
            part_features = read_part_features(self._store.folder(entries[0]), expected_digest)
            runs += [np.array(part_features[entry.start : entry.start + entry.count]) for entry in entries]
        return np.concatenate(runs) if len(runs) > 1 else runs[0]

    def require_pixels(self) -> None:
        """Raise `InputError` if the view was made from feature files."""
        if self.feature_space:
            raise InputError(f"{self.path}: was made from feature files, so it has no pixels. Tile the slides.")

    def reader(self) -> Callable[[int], Pixels]:
        """Return a function that reads a patch by its index in the order of `rows`. Any thread may call it."""
        self.require_pixels()
        store = self._store
        starts = list(accumulate((entry.count for entry in self.entries), initial=0))

        def read(index: int) -> Pixels:
            entry_index = bisect_right(starts, index) - 1
            entry = self.entries[entry_index]
            index_in_part = entry.start + index - starts[entry_index]
            expected_digest = store.part_metadata(entry)["patches"]["digest"][index_in_part]
            return read_patch(store.folder(entry), index_in_part, self.size, expected_digest)

        return read

    def patches(self, size: int | None = None) -> Iterator[Pixels]:
        """Iterate over the patches, as uint8 arrays of size x size x 3. `size` is by default the stored one."""
        side = size or self.size
        return (resize_pixels(patch, side, side) for patch in map(self.reader(), range(len(self))))

    def load(self, size: int | None = None) -> Pixels:
        """Read all the patches into memory.

        Args:
            size: The width to resize them to, in pixels. If None, they keep the stored one.

        Returns:
            A uint8 RGB array, N x size x size x 3, in the order of `rows`.

        Raises:
            InputError: A patch is missing or damaged, or the store was made from feature files.
        """
        side = size or self.size
        return np.fromiter(self.patches(side), np.dtype((np.uint8, (side, side, 3))), len(self))

    def dataset(
        self, size: int | None = None, transform: "Transform | None" = None, classes: Sequence[str] | None = None
    ) -> "PatchDataset":
        """Return the patches as a dataset for torch's DataLoader.

        Args:
            size: The width to resize them to, in pixels. If None, they keep the stored one.
            transform: Applied to each image, which is a uint8 tensor of 3 x size x size.
            classes: The labels, in the order of their targets. By default they are the labels of the whole store,
                sorted, so that all its views agree.

        Returns:
            A dataset of (image, target) pairs, in the order of `rows`. A patch without a label has the target -1.

        Raises:
            InputError: A patch has a label that is not among `classes`.

        Example:
            >>> loader = DataLoader(view.dataset(size=224), batch_size=64, shuffle=True, num_workers=4)
        """
        from wsi_ipf.pathology.store.dataset import PatchDataset

        self.require_pixels()
        classes = classes or sorted({entry.label for entry in self._store.entries} - {""})
        digests = [patch_digest for entry in self.entries for patch_digest in self._store.column(entry, "digest")]
        folder = self.path / PARTS_FOLDER
        return PatchDataset(folder, self.size, self.entries, digests, size or self.size, transform, classes)

    def take(self, indices: Sequence[int]) -> "View":
        """Return a view of the patches at these indices, which count in the order of `rows`."""
        ends = np.cumsum([entry.count for entry in self.entries])
        entry_indices = np.searchsorted(ends, indices, side="right")
        entries = []
        for entry_index, index in zip(entry_indices, indices, strict=True):
            entry = self.entries[entry_index]
            offset = index - (ends[entry_index] - entry.count)
            entries.append(replace(entry, start=int(entry.start + offset), count=1))
        return View(self._store, entries)

    def sample_balanced(self, at_most: int) -> "View":
        """Return a view of the patches that `balanced_indices` chooses."""
        return self.take(self.balanced_indices(at_most))

    def balanced_indices(self, at_most: int) -> list[int]:
        """Choose patches at random from the cases in turn, so that no large biopsy dominates. The seed is fixed."""
        cases = np.array(self.per_patch(lambda entry: entry.case))
        rank_in_case = np.zeros(len(self))
        rng = np.random.default_rng(0)
        for case in np.unique(cases):
            rank_in_case[cases == case] = rng.permutation(np.count_nonzero(cases == case))
        return sorted(np.argsort(rank_in_case, kind="stable")[:at_most].tolist())

    def load_evenly_spaced(self, count: int, size: int | None = None) -> Pixels:
        """Read up to `count` patches that are evenly spaced through the view, as `load` does."""
        count = min(count, len(self))
        indices = [int((step + 0.5) * len(self) / count) for step in range(count)]
        return self.take(indices).load(size)


def _summarise(path: Path, size: int, entries: Sequence[Entry]) -> str:
    """Say for a repr where some patches are, and how many there are of how many cases."""
    shown_path = str(path)
    if len(shown_path) > MAX_REPR_PATH_CHARS:
        shown_path = f"...{shown_path[-MAX_REPR_PATH_CHARS:]}"
    cases = pluralise(len({entry.case for entry in entries if entry.count}), "case")
    patches = pluralise(sum(entry.count for entry in entries), "patch")
    form = "as features" if any(entry.features for entry in entries) else f"of {size} px"
    return f"{shown_path!r}, {cases}, {patches} {form}"


def _source_fingerprints(store: Store, entry: Entry) -> list[str]:
    """Return the fingerprints of a real entry's image. Synthetic ones are known by their generators."""
    recorded = store.part_metadata(entry).get("fingerprints")
    if entry.kind == "slide":
        return list(filter(None, recorded or compute_overview_fingerprints(store.folder(entry))))
    return _slice_fingerprints(entry, recorded or compute_patch_fingerprints(store.folder(entry), store.size))


def _patch_fingerprints(store: Store, entry: Entry) -> list[str]:
    """Return the fingerprints of the patches that were cut from the entry's slide."""
    if entry.kind != "slide":
        return []
    recorded = store.part_metadata(entry).get("cuttings")
    return _slice_fingerprints(entry, recorded or compute_patch_fingerprints(store.folder(entry), store.size))


def _slice_fingerprints(entry: Entry, part_fingerprints: Sequence[str | None]) -> list[str]:
    """Return the entry's run of its part's fingerprints, without those that are None."""
    return list(filter(None, part_fingerprints[entry.start : entry.start + entry.count]))
