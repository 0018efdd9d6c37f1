"""Checking that a table names each patient and label in one way."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Protocol

from wsi_ipf.core.digests import folded


class Labelled(Protocol):
    @property
    def case(self) -> str: ...
    @property
    def label(self) -> str: ...


def usual_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Maps `ipf` to `IPF`: each label to the commonest of those that differ from it only in letter case."""
    counts = Counter(labels)
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        usual.setdefault(folded(label), label)
    return {label: usual[folded(label)] for label in counts}


def case_problems(rows: Iterable[Labelled]) -> list[str]:
    spellings = defaultdict(set)
    labels: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        if row.case:
            spellings[folded(row.case)].add(row.case)
            if row.label:
                labels[row.case].setdefault(folded(row.label), row.label)
    return [
        f"case {case} has the labels {' and '.join(found.values())}; a case is a patient, and has one label"
        for case, found in labels.items()
        if len(found) > 1
    ] + [
        f"cases {' and '.join(sorted(found))} differ only in letter case; spell one patient one way, or rename one"
        for found in spellings.values()
        if len(found) > 1
    ]
