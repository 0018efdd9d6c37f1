"""Checking that a table names each patient and label in one way."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

from wsi_ipf.core.errors import Problem
from wsi_ipf.core.listing import join_names
from wsi_ipf.core.names import canonical_name, spelling_variants

ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)  # how a spreadsheet saves a long id


class HasCaseAndLabel(Protocol):
    @property
    def case(self) -> str: ...
    @property
    def label(self) -> str: ...


def case_problems(rows: Iterable[HasCaseAndLabel]) -> list[Problem]:
    labels: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        if row.case:
            labels[row.case].add(row.label)
    problems = [
        Problem(
            f"case {case}",
            f"case {case} has the labels {join_names(sorted(found - {''}), before_last=' and ')}",
            "a case is a patient, and has one label",
            kind="two labels",
            inline=True,
        )
        for case, found in labels.items()
        if len(set(map(canonical_name, found - {""}))) > 1
    ]
    problems += [
        Problem(
            f"cases {' and '.join(found)}",
            f"cases {' and '.join(found)} differ only in letter case, punctuation or zeros, so they may be one patient",
            "spell one patient one way, or rename one",
            kind="similar case ids",
            inline=True,
        )
        for found in spelling_variants(labels)
    ]
    problems += [
        Problem(
            f"case {case}",
            f"case {case} is a number that a spreadsheet has rounded, so patients may have merged",
            "format ids as text",
            kind="rounded case id",
            inline=True,
        )
        for case in labels
        if ROUNDED_NUMBER.fullmatch(case)
    ]
    return problems
