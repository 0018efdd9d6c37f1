"""Which cases shaped something, and whether another case is among them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

from wsi_ipf.workflow.near_duplicates.fingerprints import is_slide_fingerprint
from wsi_ipf.workflow.near_duplicates.search import FingerprintIndex
from wsi_ipf.workflow.near_duplicates.sketches import match_sketches


@dataclass(frozen=True)
class Lineage:
    """Digests of case ids, source images and stored patches, and fingerprints of the source images."""

    cases: frozenset[str] = frozenset()
    sources: frozenset[str] = frozenset()
    patches: frozenset[str] = frozenset()
    fingerprints: frozenset[str] = frozenset()
    cuttings: frozenset[str] = frozenset()  # fingerprints of the patches that were cut from slides
    sketches: frozenset[str] = frozenset()  # of feature files

    @classmethod
    def union(cls, lineages: Iterable["Lineage"]) -> "Lineage":
        all_of = list(lineages)
        return cls(*(frozenset().union(*(getattr(x, field) for x in all_of)) for field in cls.__dataclass_fields__))

    @classmethod
    def from_json(cls, content: Mapping[str, Iterable[str]]) -> "Lineage":
        written = {"fingerprints": (), "cuttings": (), "sketches": (), **content}
        return cls(*(frozenset(written[field]) for field in cls.__dataclass_fields__))

    def to_json(self) -> dict[str, list[str]]:
        """Without fingerprints it is as version 0.1 wrote it, and so keeps its name."""
        digests = {"cases": sorted(self.cases), "sources": sorted(self.sources), "patches": sorted(self.patches)}
        pictures = {"fingerprints": self.fingerprints, "cuttings": self.cuttings, "sketches": self.sketches}
        return digests | {field: sorted(held) for field, held in pictures.items() if held}

    @cached_property
    def ready_made(self) -> frozenset[str]:
        """The fingerprints of the source images that are patches."""
        return frozenset(fingerprint for fingerprint in self.fingerprints if not is_slide_fingerprint(fingerprint))

    def without_patch_fingerprints(self) -> "Lineage":
        """They are most of its size, and only what may one day meet new patches needs them."""
        return replace(self, cuttings=frozenset())

    def anonymised(self) -> "Lineage":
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
        # Slides are compared as wholes, so cuttings are searched only for and among ready-made patches.
        pairs = (
            (other.fingerprints, self.fingerprints),
            (other.ready_made, self.cuttings),
            (other.cuttings, self.ready_made),
        )
        if any(match_sketches(other.sketches, self.sketches)):
            return True
        return any(_is_among(sought, listed) for sought, listed in pairs if sought and listed)


@lru_cache(maxsize=1024)  # every model of a fold asks the same
def _is_among(sought: frozenset[str], listed: frozenset[str]) -> bool:
    if not sought.isdisjoint(listed):
        return True
    return any(lead.compare().is_copy for lead in _catalogue(listed).find_candidates(FingerprintIndex(sought)))


@lru_cache(maxsize=3)  # those of one lineage
def _catalogue(fingerprints: frozenset[str]) -> FingerprintIndex:
    return FingerprintIndex(fingerprints)
