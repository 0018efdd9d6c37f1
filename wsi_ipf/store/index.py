"""A store's index: which images it holds, whose they are, and where their patches lie."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from wsi_ipf.digests import digest
from wsi_ipf.errors import InputError
from wsi_ipf.store.parts import read_records
from wsi_ipf.tables import write_csv
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Outcome

if TYPE_CHECKING:
    from wsi_ipf.store.views import View

KIND = "store"
PARTS, TABLE = "parts", "patches.csv"
TABLE_COLUMNS = ("case", "label", "slide", "x", "y", "size", "tissue", "focus")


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


class Store:
    def __init__(
        self, path: Path, size: int, entries: Sequence[Entry], inherited: Mapping[str, Lineage], key: str = ""
    ) -> None:
        self.path, self.size, self.entries, self.inherited, self.key = path, size, entries, inherited, key
        self._parts: dict[str, dict[str, Any]] = {}

    @classmethod
    def open(cls, path: Path | str) -> "Store":
        return cls.of(Artifact.open(path, KIND))

    @classmethod
    def of(cls, artifact: Artifact) -> "Store":
        details = artifact.details
        if not details:
            raise InputError(f"{artifact.path}: has no patches, as tiling did not finish. Run `tile` again.")
        inherited = {name: Lineage.from_json(content) for name, content in details["inherited"].items()}
        return cls(
            artifact.path, details["size"], [Entry(**entry) for entry in details["entries"]], inherited, artifact.key
        )

    def __len__(self) -> int:
        return sum(entry.count for entry in self.entries)

    def view(self, cases: Collection[str] | None = None) -> "View":
        """The patches of these cases, or of all."""
        from wsi_ipf.store.views import View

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

    def content_key(self) -> str:
        """Changes with any patch, case or label, and with no path."""
        return digest(
            [
                (e.name, e.case, e.label, e.sources, e.inherited, e.synthetic, e.patch_um, e.in_regions)
                for e in self.entries
            ],
            [self.column(entry, name) for entry in self.entries for name in ("digest", "x", "y")],
        )

    def describe(self) -> Outcome:
        """Write the table of patches, and return the rest of the index for the manifest."""
        write_csv(self.path / TABLE, TABLE_COLUMNS, self.rows(self.entries))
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
