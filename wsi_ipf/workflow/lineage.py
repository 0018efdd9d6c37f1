"""Which cases shaped something, and whether another case is among them."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

from wsi_ipf.workflow.near_duplicates.fingerprints import is_slide_fingerprint
from wsi_ipf.workflow.near_duplicates.search import FingerprintIndex
from wsi_ipf.workflow.near_duplicates.sketches import match_sketches


@dataclass(frozen=True)
class Lineage:
    """The cases that shaped something: digests of their ids, source images and patches, and their fingerprints."""

    cases: frozenset[str] = frozenset()
    sources: frozenset[str] = frozenset()
    patches: frozenset[str] = frozenset()
    fingerprints: frozenset[str] = frozenset()
    cuttings: frozenset[str] = frozenset()  # fingerprints of the patches that were cut from slides
    sketches: frozenset[str] = frozenset()  # of feature files

    @classmethod
    def union(cls, lineages: Iterable["Lineage"]) -> "Lineage":
        """Return the lineage that holds all that any of these do."""
        lineages = list(lineages)
        merged = {}
        for field in cls.__dataclass_fields__:
            sets = [getattr(lineage, field) for lineage in lineages]
            merged[field] = frozenset[str]().union(*sets)
        return cls(**merged)

    @classmethod
    def from_json(cls, content: Mapping[str, Iterable[str]]) -> "Lineage":
        """Read a lineage from a manifest. Those of version 0.1 have no fingerprints or sketches."""
        values = {"fingerprints": (), "cuttings": (), "sketches": (), **content}
        # Every fold's lineage repeats most of the others', so each text is held once.
        return cls(*(frozenset(map(sys.intern, values[field])) for field in cls.__dataclass_fields__))

    def to_json(self) -> dict[str, list[str]]:
        """Return the lineage as JSON. Empty fingerprints are left out, so one of version 0.1 keeps its digest."""
        digests = {"cases": sorted(self.cases), "sources": sorted(self.sources), "patches": sorted(self.patches)}
        optional = {"fingerprints": self.fingerprints, "cuttings": self.cuttings, "sketches": self.sketches}
        return digests | {field: sorted(items) for field, items in optional.items() if items}

    @cached_property
    def ready_made(self) -> frozenset[str]:
        """The fingerprints of the source images that are patches."""
        return frozenset(fingerprint for fingerprint in self.fingerprints if not is_slide_fingerprint(fingerprint))

    def without_patch_fingerprints(self) -> "Lineage":
        """Drop the patch fingerprints, which are most of the size and are needed only to check new patches."""
        return replace(self, cuttings=frozenset())

    def anonymised(self) -> "Lineage":
        """Keep only what may leave the lab, as digests of ids can be guessed and fingerprints show tissue."""
        return Lineage(sources=self.sources, patches=self.patches)

    def match(self, other: "Lineage") -> Literal["content", "id"] | None:
        """Return what two lineages share: "content" (which includes a near copy), else "id", else None."""
        if self.shares_content(other) or self.shares_near_copy(other):
            return "content"
        return "id" if self.shares_id(other) else None

    def shares_id(self, other: "Lineage") -> bool:
        """Return whether a case id is in both lineages."""
        return not self.cases.isdisjoint(other.cases)

    def shares_content(self, other: "Lineage") -> bool:
        """Return whether an identical image or patch is in both lineages."""
        # Sources and patches are compared crosswise too, as an exported patch comes back as a source.
        pairs = ((mine, theirs) for mine in (self.sources, self.patches) for theirs in (other.sources, other.patches))
        return any(not mine.isdisjoint(theirs) for mine, theirs in pairs)

    def shares_near_copy(self, other: "Lineage") -> bool:
        """Return whether an image or feature file of `other` is a near copy of one in this lineage.

        This lineage's search index is cached, so ask one lineage about many others, and not the other way round.
        """
        if any(match_sketches(other.sketches, self.sketches)):
            return True
        # Slides are compared as wholes, so the patches cut from them are compared only with ready-made patches.
        pairs = (
            (other.fingerprints, self.fingerprints),
            (other.ready_made, self.cuttings),
            (other.cuttings, self.ready_made),
        )
        return any(
            _has_near_copy(queries, indexed, self.fingerprints) for queries, indexed in pairs if queries and indexed
        )


@lru_cache(maxsize=1024)  # every model of a fold asks the same
def _has_near_copy(queries: frozenset[str], indexed: frozenset[str], lineage_key: frozenset[str]) -> bool:
    """Return whether any of the query fingerprints shows the same tissue as one of the indexed ones of a lineage."""
    if not queries.isdisjoint(indexed):
        return True
    candidates = _index_builder(lineage_key)(indexed).find_candidates(FingerprintIndex(queries))
    return any(candidate.compare().is_copy for candidate in candidates)


@lru_cache(maxsize=1)
def _index_builder(lineage_key: frozenset[str]) -> Callable[[frozenset[str]], FingerprintIndex]:
    """Return a function that builds each of a lineage's indexes once. The previous lineage's are freed first."""
    return lru_cache(maxsize=3)(FingerprintIndex)
