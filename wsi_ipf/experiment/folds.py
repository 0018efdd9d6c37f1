"""Dividing cases into folds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from wsi_ipf.core.errors import Message, Problem
from wsi_ipf.core.names import canonical_name, preferred_spellings
from wsi_ipf.core.tables import NO_VALUE_PATTERN

MISSING_VALUES = frozenset(
    {"", "na", "nan", "none", "null", "-", "?"}
)  # canonical forms of how programs and people mark no value
FOLD_COLUMN_CONFLICT = "it has a `fold` column; remove it, or drop --site-folds"


class FoldRow(Protocol):
    """A row of a table, as far as folds are concerned. A column that the table lacks is empty."""

    @property
    def case(self) -> str: ...
    @property
    def site(self) -> str: ...
    @property
    def fold(self) -> str: ...


class Folds(NamedTuple):
    """Cases divided for cross-validation. They can be used only if there are no `problems`."""

    by_case: dict[str, str]
    method: Literal["site", "given", "stratified"]
    problems: list[Message]


def make_folds(
    classes: Mapping[str, str],
    rows: Sequence[FoldRow],
    count: int,
    seed: int,
    *,
    by_site: bool = False,
    strata: Mapping[str, str] | None = None,
) -> Folds:
    """Divide cases into folds: by site if asked, else by the table's `fold` column, else at random within strata.

    Args:
        classes: The class of each case. Every fold must be left with cases of each class to train on.
        rows: The table's rows of these cases.
        count: The number of folds, unless the table gives them.
        seed: Of the random division.
        by_site: Whether to keep each site's cases in one fold.
        strata: By case, what a random division is to spread evenly, if not the classes.
    """
    has_fold_column = any(row.fold for row in rows)
    if by_site:
        by_case, problems = site_folds(classes, [(row.case, row.site) for row in rows], count)
        if has_fold_column:
            problems.append(FOLD_COLUMN_CONFLICT)
        return Folds(by_case, "site", problems)
    if has_fold_column:
        by_case, problems = given_folds(classes, [(row.case, row.fold) for row in rows])
        return Folds(by_case, "given", problems)
    problems = [
        f"too few cases for {count} folds: {name} has {cases}, and each fold needs one; add cases, or lower --folds"
        for name, cases in Counter(classes.values()).items()
        if cases < count
    ]
    return Folds(stratified_folds(strata or classes, count, seed), "stratified", problems)


def stratified_folds(classes: Mapping[str, str], count: int, seed: int) -> dict[str, str]:
    """Case to fold, named from "1". Each class is shuffled and dealt out, going on where the last one ended."""
    random = np.random.default_rng(seed)
    dealt = [
        str(case)
        for name in sorted(set(classes.values()))
        for case in random.permutation(sorted(case for case in classes if classes[case] == name))
    ]
    return {case: str(position % count + 1) for position, case in enumerate(dealt)}


def fold_names(folds: Mapping[str, str]) -> list[str]:
    """In order, with 10 after 9."""
    return sorted(set(folds.values()), key=lambda fold: (len(fold), fold))


def site_folds(
    classes: Mapping[str, str], given: Iterable[tuple[str, str]], count: int
) -> tuple[dict[str, str], list[Message]]:
    """Whole sites, given as (case, site) for each row: each goes where its main class is scarcest."""
    named = defaultdict(set)
    for case, site in given:
        named[case].add("" if NO_VALUE_PATTERN.fullmatch(site) else canonical_name(site))
    problems: list[Message] = [
        Problem(f"case {case}", f"case {case} needs one `site` in all its rows", kind="inconsistent site", inline=True)
        for case, sites in named.items()
        if len(sites) > 1 or sites & MISSING_VALUES
    ]
    site_of = {case: max(sites) for case, sites in sorted(named.items())}
    held: list[Counter[str]] = [Counter() for _ in range(count)]
    fold_of = {}
    for site, _ in Counter(site_of.values()).most_common():
        own = Counter(classes[case] for case in site_of if site_of[case] == site)
        main = own.most_common(1)[0][0]
        _, _, poorest = min((fold[main], fold.total(), number) for number, fold in enumerate(held))
        fold_of[site] = str(poorest + 1)
        held[poorest] += own
    chosen = {case: fold_of[site] for case, site in site_of.items()}
    return chosen, problems or _untrainable(classes, chosen, "site")


def _untrainable(classes: Mapping[str, str], folds: Mapping[str, str], column: str) -> list[Message]:
    return [
        f"every {name} case is in one fold, which leaves none to train on; they need more than one `{column}`"
        for name in sorted(set(classes.values()))
        if len({folds[case] for case in classes if classes[case] == name}) < 2
    ]


def given_folds(classes: Mapping[str, str], given: Iterable[tuple[str, str]]) -> tuple[dict[str, str], list[Message]]:
    """Return the folds that a table gives, as (case, fold) for each row, and their problems."""
    rows, named = list(given), defaultdict(set)
    spelling = preferred_spellings(fold for _, fold in rows)
    for case, fold in rows:
        named[case].add(spelling[fold])
    problems: list[Message] = [
        Problem(
            f"case {case}",
            f"case {case} needs the same `fold` in all its rows, and not a missing value",
            kind="inconsistent fold",
            inline=True,
        )
        for case, folds in named.items()
        if len(folds) > 1 or canonical_name(max(folds)) in MISSING_VALUES or NO_VALUE_PATTERN.fullmatch(max(folds))
    ]
    chosen = {case: max(folds) for case, folds in named.items()}
    return chosen, problems + _untrainable(classes, chosen, "fold")
