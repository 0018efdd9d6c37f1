"""Checking that a table names each patient and label in one way."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

from wsi_ipf.core.errors import Problem
from wsi_ipf.core.names import canonical_name, join_names, spelling_variants

ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)  # how a spreadsheet saves a long id


class HasCaseAndLabel(Protocol):
    """A row of a table of slides or scans."""

    @property
    def case(self) -> str:
        """The patient's id, which may be empty."""

    @property
    def label(self) -> str:
        """The patient's label, which may be empty."""


def case_problems(rows: Iterable[HasCaseAndLabel]) -> list[Problem]:
    """Return a problem for each case with two labels, each id with two spellings, and each id that was rounded."""
    labels_by_case: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row.case:
            labels_by_case[row.case].add(row.label)

    problems = []
    for case, labels in labels_by_case.items():
        nonempty_labels = sorted(labels - {""})
        if len(set(map(canonical_name, nonempty_labels))) > 1:
            cause = f"case {case} has the labels {join_names(nonempty_labels, before_last=' and ')}"
            remedy = "a case is a patient, and has one label"
            problems.append(Problem(f"case {case}", cause, remedy, kind="two labels", inline=True))
    for spellings in spelling_variants(labels_by_case):
        place = f"cases {' and '.join(spellings)}"
        cause = f"{place} differ only in letter case, punctuation or zeros, so they may be one patient"
        remedy = "spell one patient one way, or rename one"
        problems.append(Problem(place, cause, remedy, kind="similar case ids", inline=True))
    for case in labels_by_case:
        if ROUNDED_NUMBER.fullmatch(case):
            cause = f"case {case} is a number that a spreadsheet has rounded, so patients may have merged"
            problems.append(Problem(f"case {case}", cause, "format ids as text", kind="rounded case id", inline=True))
    return problems
