"""Which cases shaped something, and the guard that keeps them from being scored by it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Lineage:
    """Digests of case ids, source images and stored patches."""

    cases: frozenset[str] = frozenset()
    sources: frozenset[str] = frozenset()
    patches: frozenset[str] = frozenset()

    @classmethod
    def union(cls, lineages: Iterable["Lineage"]) -> "Lineage":
        all_of = list(lineages)
        return cls(*(frozenset().union(*(getattr(x, field) for x in all_of)) for field in cls.__dataclass_fields__))

    @classmethod
    def from_json(cls, content: Mapping[str, Iterable[str]]) -> "Lineage":
        return cls(*(frozenset(content[field]) for field in cls.__dataclass_fields__))

    def to_json(self) -> dict[str, list[str]]:
        return {field: sorted(getattr(self, field)) for field in self.__dataclass_fields__}

    def anonymous(self) -> "Lineage":
        """What may leave the lab: only digests of content, which cannot be guessed as those of ids can."""
        return Lineage(sources=self.sources, patches=self.patches)

    def match(self, other: "Lineage") -> Literal["content", "id"] | None:
        # Sources and patches are compared crosswise too, as an exported patch comes back as a source.
        pairs = ((mine, theirs) for mine in (self.sources, self.patches) for theirs in (other.sources, other.patches))
        if any(not mine.isdisjoint(theirs) for mine, theirs in pairs):
            return "content"
        return None if self.cases.isdisjoint(other.cases) else "id"
