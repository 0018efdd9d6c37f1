"""A store's index: which images it holds, whose they are, and where their patches lie."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakValueDictionary

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.listing import in_a_list, in_grouped_lines
from wsi_ipf.core.names import usual_spellings
from wsi_ipf.core.tables import write_csv
from wsi_ipf.pathology.cohort.table import NO_CASE, Place
from wsi_ipf.pathology.slides.settings import SMALLEST_PATCH_PX, TileSettings
from wsi_ipf.pathology.store import readers
from wsi_ipf.pathology.store.feature_space import FeatureSpace
from wsi_ipf.pathology.store.parts import read_records
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.likeness.sketches import EXTREMES
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.records import Record
from wsi_ipf.workflow.tasks import Outcome

if TYPE_CHECKING:
    from wsi_ipf.pathology.store.views import View

KIND = "store"
PARTS, TABLE, QUALITY_PAGE = "parts", "patches.csv", "quality.html"
ENCODED = "encoded"  # the folder of the features that studies have computed
TABLE_COLUMNS = ("case", "label", "slide", "x", "y", "size", "tissue", "focus")
DROPPED = {
    "little_tissue": "had too little tissue for --min-tissue",
    "outside_regions": "lay outside the regions",
    "ink": "held ink or dirt",
    "out_of_focus": "were out of focus by --min-focus",
}

_HELD: WeakValueDictionary[int, Artifact] = WeakValueDictionary()  # by id


@dataclass(frozen=True)
class Entry:
    """A slide, a ready-made patch, or one label's generated patches: a run of patches in one part."""

    name: str
    case: str
    label: str
    kind: Literal["slide", "patch", "generated"]
    part: str
    start: int
    count: int
    sources: Sequence[str] = ()  # digests of the image it came from
    inherited: str | None = None  # names the lineage that it arrived with
    synthetic: bool = False
    patch_um: float | None = None
    in_regions: bool | None = None  # None where that is unknown
    path: str | None = None
    scene: int | None = None
    site: str = ""
    table: str | None = None  # the path of the table that lists it; empty for none, and None where that is unknown
    fold: str = ""  # as its table gives it
    features: FeatureSpace | None = None  # if its part holds those of a feature file, and no pixels
    reason: str = ""  # why it is in `Store.left_out`; it names the file, and no folder
    labels_from: str | None = None  # the path of the table that `study --labels` took its label from

    @property
    def image(self) -> Place:
        """What tells it from the other entries of any store."""
        return self.path or self.part, self.scene

    @property
    def is_czi(self) -> bool:
        return (self.path or "").lower().endswith(".czi")

    @property
    def is_exported(self) -> bool:
        """A real patch that `export` took from a slide."""
        return self.kind == "patch" and self.in_regions is not None and not self.synthetic

    @property
    def from_table(self) -> bool:
        if self.table is not None or self.kind == "generated":
            return bool(self.table)
        # Version 0.1 did not record it, but there only a table gave labels and cases.
        return not self.case.startswith(NO_CASE) and (bool(self.label) or self.case != self.name)


class Index(Record):
    """The details of a store's manifest."""

    size: int
    entries: list[Entry]
    inherited: dict[str, dict[str, Any]]
    unread: Sequence[Entry] = ()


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
        self.tiling = tiling or TileSettings.model_construct(size=max(size, SMALLEST_PATCH_PX))
        if not any(entry.is_czi for entry in entries):
            self.tiling = self.tiling.model_copy(update={"czi_colour": "displayed"})  # no other policy was applied
        self.artifact: Artifact | None = None  # that it was opened from
        self._parts: dict[str, dict[str, Any]] = {}

    @classmethod
    def open(cls, path: Path | str) -> "Store":
        return cls.of(Artifact.open(path, KIND))

    @classmethod
    def of(cls, artifact: Artifact) -> "Store":
        """Its patches stay readable for as long as it or the artifact is in use, even if it is tiled again."""
        store = cls.described_by(artifact)
        store.artifact = artifact
        if id(artifact) not in _HELD:
            _HELD[id(artifact)] = artifact
            readers.hold(artifact.path / PARTS, artifact)
        return store

    @classmethod
    def described_by(cls, artifact: Artifact) -> "Store":
        if not artifact.details:
            raise InputError(f"{artifact.path}: has no patches, as tiling did not finish. Run `tile` again.")
        index = artifact.details_as(Index)
        inherited = {name: Lineage.from_json(content) for name, content in index.inherited.items()}
        # The settings of a sampled store are those of its sampling.
        tiling = TileSettings.recorded(artifact.settings) if "patch_um" in artifact.settings else None
        sites = usual_spellings(entry.site for entry in index.entries)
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
                f"{self.path}: has no case {in_a_list(unknown)}. "
                f"Ids are text, spelled as in its {TABLE}, such as {min(held)!r}."
            )
        return self._view_of(wanted)

    def _view_of(self, cases: Collection[str]) -> "View":
        from wsi_ipf.pathology.store.views import View

        return View(self, [entry for entry in self.entries if entry.count and entry.case in cases])

    def require_patches(self) -> None:
        if not len(self):
            raise InputError(in_grouped_lines(f"{self.path}: has no patches.", *self.why_empty(self.entries)))

    def why_empty(self, entries: Sequence[Entry]) -> list[str]:
        """A message for each of these that gave no patch."""
        return [f"{self.why_no_patch(entry)} See {self.path / QUALITY_PAGE}." for entry in entries if not entry.count]

    @property
    def left_out(self) -> list[Entry]:
        """The images that could not be read or gave no patch, each with its `reason`."""
        empty = [entry for entry in self.entries if not entry.count]
        reasons = [f"{Path(entry.path or entry.name).name}: {self._emptiness(entry)}" for entry in empty]
        return [*self.unread, *(replace(entry, reason=reason) for entry, reason in zip(empty, reasons, strict=True))]

    def why_no_patch(self, entry: Entry) -> str:
        return f"{entry.path}: {self._emptiness(entry)}"

    def _emptiness(self, entry: Entry) -> str:
        cells = Counter(self.facts(entry)["cells"])
        causes = ", ".join(f"{cells[name]} {cause}" for name, cause in DROPPED.items() if cells[name])
        cause = f"Of its cells, {causes}" if causes else "It is narrower than one patch; check its pixel size"
        return f"gave no patches. {cause}."

    def folder(self, entry: Entry) -> Path:
        return self.path / PARTS / entry.part

    def facts(self, entry: Entry) -> dict[str, Any]:
        """What was recorded with the entry's part."""
        if entry.part not in self._parts:
            self._parts[entry.part] = read_records(self.folder(entry))
        return self._parts[entry.part]

    def column(self, entry: Entry, name: str) -> list[Any]:
        return self.facts(entry)["patches"][name][entry.start : entry.start + entry.count]

    def rows(self, entries: Sequence[Entry]) -> Iterator[tuple[Any, ...]]:
        """A row of TABLE_COLUMNS for each patch."""
        for entry in entries:
            for values in zip(*(self.column(entry, name) for name in TABLE_COLUMNS[3:]), strict=True):
                yield (entry.case, entry.label, entry.name, *values)

    def content_of(self, entry: Entry) -> str:
        """A digest that changes with its patches, case or label, and with no name or path."""
        facts = (entry.case, entry.label, entry.sources, entry.inherited, entry.synthetic, entry.patch_um)
        return digest(*facts, entry.in_regions, [self.column(entry, name) for name in ("digest", "x", "y")])

    def describe(self) -> Outcome:
        """Write the table of patches, and return the rest of the index for the manifest."""
        write_csv(self.path / TABLE, TABLE_COLUMNS, self.rows(self.entries))
        return self.index()

    def index(self) -> Outcome:
        used = sorted({entry.inherited for entry in self.entries if entry.inherited})
        details = {
            "size": self.size,
            "colour_profile": "not applied",
            "entries": [asdict(entry) for entry in self.entries],
            "inherited": {name: self.inherited[name].to_json() for name in used},
            "unread": [asdict(entry) for entry in self.unread],
        }
        return Outcome(self._view_of({entry.case for entry in self.entries}).lineage, details)


def lineage_name(lineage: Lineage) -> str:
    """Return its digest, less a sketch that released stores lack, so that those keep their keys when they gain it."""
    sketches = frozenset(sketch for sketch in lineage.sketches if not sketch.startswith(EXTREMES))
    return digest(replace(lineage, sketches=sketches).to_json())
