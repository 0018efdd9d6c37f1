"""Which cases shaped something, and whether another case is among them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from wsi_ipf.workflow.likeness.search import Catalogue


@dataclass(frozen=True)
class Lineage:
    """Digests of case ids, source images and stored patches, and fingerprints of the source images."""

    cases: frozenset[str] = frozenset()
    sources: frozenset[str] = frozenset()
    patches: frozenset[str] = frozenset()
    fingerprints: frozenset[str] = frozenset()

    @classmethod
    def union(cls, lineages: Iterable["Lineage"]) -> "Lineage":
        all_of = list(lineages)
        return cls(*(frozenset().union(*(getattr(x, field) for x in all_of)) for field in cls.__dataclass_fields__))

    @classmethod
    def from_json(cls, content: Mapping[str, Iterable[str]]) -> "Lineage":
        written = {"fingerprints": (), **content}
        return cls(*(frozenset(written[field]) for field in cls.__dataclass_fields__))

    def to_json(self) -> dict[str, list[str]]:
        """Without fingerprints it is as version 0.1 wrote it, and so keeps its name."""
        digests = {"cases": sorted(self.cases), "sources": sorted(self.sources), "patches": sorted(self.patches)}
        return digests | {"fingerprints": sorted(self.fingerprints)} if self.fingerprints else digests

    def anonymous(self) -> "Lineage":
        """What may leave the lab: digests of content. Those of ids can be guessed, and fingerprints show tissue."""
        return Lineage(sources=self.sources, patches=self.patches)

    def match(self, other: "Lineage") -> Literal["content", "id"] | None:
        """A near copy counts as content."""
        if self.shares_content(other) or self.shares_near_copy(other):
            return "content"
        return "id" if self.shares_id(other) else None

    def shares_id(self, other: "Lineage") -> bool:
        return not self.cases.isdisjoint(other.cases)

    def shares_content(self, other: "Lineage") -> bool:
        # Sources and patches are compared crosswise too, as an exported patch comes back as a source.
        pairs = ((mine, theirs) for mine in (self.sources, self.patches) for theirs in (other.sources, other.patches))
        return any(not mine.isdisjoint(theirs) for mine, theirs in pairs)

    def shares_near_copy(self, other: "Lineage") -> bool:
        """Quick when one lineage is asked about many others, not the other way round."""
        if not self.fingerprints or not other.fingerprints:
            return False
        return not self.fingerprints.isdisjoint(other.fingerprints) or _is_among(other.fingerprints, self.fingerprints)


@lru_cache(maxsize=1024)  # every model of a fold asks the same
def _is_among(sought: frozenset[str], listed: frozenset[str]) -> bool:
    return any(lead.agreement().is_copy for lead in _catalogue(listed).leads_for(Catalogue(sought)))


@lru_cache(maxsize=1)
def _catalogue(fingerprints: frozenset[str]) -> Catalogue:
    return Catalogue(fingerprints)
