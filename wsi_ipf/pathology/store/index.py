"""A store's index: which images it holds, whose they are, and where their patches lie."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakValueDictionary

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.tables import write_csv
from wsi_ipf.pathology.slides.settings import SMALLEST_PATCH_PX, TileSettings
from wsi_ipf.pathology.store import readers
from wsi_ipf.pathology.store.parts import read_records
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.records import Record
from wsi_ipf.workflow.tasks import Outcome

if TYPE_CHECKING:
    from wsi_ipf.pathology.store.views import View

KIND = "store"
PARTS, TABLE = "parts", "patches.csv"
TABLE_COLUMNS = ("case", "label", "slide", "x", "y", "size", "tissue", "focus")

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


class Index(Record):
    """The details of a store's manifest."""

    size: int
    entries: list[Entry]
    inherited: dict[str, dict[str, Any]]


class Store:
    def __init__(
        self,
        path: Path,
        size: int,
        entries: Sequence[Entry],
        inherited: Mapping[str, Lineage],
        key: str = "",
        tiling: TileSettings | None = None,
    ) -> None:
        self.path, self.size, self.entries, self.inherited, self.key = path, size, entries, inherited, key
        self.tiling = tiling or TileSettings(size=max(size, SMALLEST_PATCH_PX))
        if not any((entry.path or "").lower().endswith(".czi") for entry in entries):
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
        return cls(artifact.path, index.size, index.entries, inherited, artifact.key, tiling)

    def __len__(self) -> int:
        return sum(entry.count for entry in self.entries)

    def view(self, cases: Collection[str] | None = None) -> "View":
        """The patches of these cases, or of all."""
        from wsi_ipf.pathology.store.views import View

        wanted = None if cases is None else set(cases)
        return View(self, [entry for entry in self.entries if entry.count and (wanted is None or entry.case in wanted)])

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

    def content_key(self) -> str:
        return digest([self.content_of(entry) for entry in self.entries])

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
        }
        return Outcome(self.view().lineage, details)


def lineage_name(lineage: Lineage) -> str:
    return digest(lineage.to_json())
