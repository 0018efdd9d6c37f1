"""Which cases shaped something, and the guard that keeps them from being scored by it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from wsi_ipf.errors import LeakError

MAX_NAMED = 20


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

    def match(self, other: "Lineage") -> Literal["content", "id"] | None:
        # Sources and patches are compared crosswise too, as an exported patch comes back as a source.
        pairs = ((mine, theirs) for mine in (self.sources, self.patches) for theirs in (other.sources, other.patches))
        if any(not mine.isdisjoint(theirs) for mine, theirs in pairs):
            return "content"
        return None if self.cases.isdisjoint(other.cases) else "id"


def require_unseen(model: Lineage, cases: Mapping[str, Lineage], different_patients: bool = False) -> None:
    """Refuse cases that shaped the model. A match on content always refuses; one on id alone can be waived."""
    matches = {case: model.match(lineage) for case, lineage in cases.items()}

    def named(kind: str) -> str:
        found = [case for case, match in matches.items() if match == kind]
        return ", ".join(found[:MAX_NAMED]) + (f" and {len(found) - MAX_NAMED} more" if len(found) > MAX_NAMED else "")

    reasons = []
    if by_content := named("content"):
        reasons.append(
            f"Images of these cases shaped the model, in training or through a generator, under this id or another: "
            f"{by_content}. Remove them from the input."
        )
    if (by_id := named("id")) and not different_patients:
        reasons.append(
            f"Cases with these ids shaped the model, in training or through a generator: {by_id}. "
            "Remove them, or give --different-patients if they are other people with the same ids."
        )
    if reasons:
        raise LeakError("\n".join(["Scoring would leak.", *reasons]))
