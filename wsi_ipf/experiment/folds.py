"""Dividing cases into folds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from wsi_ipf.core.errors import Message, Problem
from wsi_ipf.core.names import canonical_name, preferred_spellings
from wsi_ipf.core.tables import NO_VALUE_PATTERN

# The canonical forms of the marks for no value. NO_VALUE_PATTERN knows the phrases for it, as they are written.
MISSING_VALUES = frozenset({"", "na", "nan", "none", "null", "-", "?"})
FOLD_COLUMN_CONFLICT = "it has a `fold` column; remove it, or drop --site-folds"


class FoldRow(Protocol):
    """A row of a table, as far as folds are concerned. A column that the table lacks is empty."""

    @property
    def case(self) -> str:
        """The patient's id."""

    @property
    def site(self) -> str:
        """The hospital or laboratory that the case came from."""

    @property
    def fold(self) -> str:
        """The fold that the user chose for the case."""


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
        seed: The seed of the random division.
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


def fold_names(folds: Mapping[str, str]) -> list[str]:
    """Return the distinct folds in order, with 10 after 9."""
    return sorted(set(folds.values()), key=lambda fold: (len(fold), fold))


def stratified_folds(classes: Mapping[str, str], count: int, seed: int) -> dict[str, str]:
    """Return a random fold for each case, named from "1".

    Each class is shuffled and dealt out, going on where the last one ended, so that the folds' sizes are even too.

    Args:
        classes: The class, or any other stratum, of each case.
        count: The number of folds.
        seed: The seed of the shuffle.
    """
    rng = np.random.default_rng(seed)
    shuffled = []
    for name in sorted(set(classes.values())):
        cases = sorted(case for case in classes if classes[case] == name)
        shuffled += [str(case) for case in rng.permutation(cases)]
    return {case: str(position % count + 1) for position, case in enumerate(shuffled)}


def site_folds(
    classes: Mapping[str, str], case_sites: Iterable[tuple[str, str]], count: int
) -> tuple[dict[str, str], list[Message]]:
    """Return a fold for each case that keeps every site whole, and the problems.

    From the largest down, each site goes to the fold in which its main class is scarcest.

    Args:
        classes: The class of each case.
        case_sites: The case and the site of each row of the table.
        count: The number of folds.
    """
    sites_by_case = defaultdict(set)
    for case, site in case_sites:
        sites_by_case[case].add("" if NO_VALUE_PATTERN.fullmatch(site) else canonical_name(site))
    problems: list[Message] = [
        Problem(f"case {case}", f"case {case} needs one `site` in all its rows", kind="inconsistent site", inline=True)
        for case, sites in sites_by_case.items()
        if len(sites) > 1 or sites & MISSING_VALUES
    ]
    # A case has one site, or else a problem above.
    site_by_case = {case: max(sites) for case, sites in sorted(sites_by_case.items())}
    fold_counts: list[Counter[str]] = [Counter() for _ in range(count)]
    fold_by_site = {}
    for site, _ in Counter(site_by_case.values()).most_common():
        site_counts = Counter(classes[case] for case in site_by_case if site_by_case[case] == site)
        main_class = site_counts.most_common(1)[0][0]
        _, _, fold = min((counts[main_class], counts.total(), index) for index, counts in enumerate(fold_counts))
        fold_by_site[site] = str(fold + 1)
        fold_counts[fold] += site_counts
    by_case = {case: fold_by_site[site] for case, site in site_by_case.items()}
    return by_case, problems or _single_fold_problems(classes, by_case, "site")


def given_folds(
    classes: Mapping[str, str], case_folds: Iterable[tuple[str, str]]
) -> tuple[dict[str, str], list[Message]]:
    """Return the fold that a table gives each case, and the problems. `case_folds` has a pair for each row."""
    rows = list(case_folds)
    spelling = preferred_spellings(fold for _, fold in rows)
    folds_by_case = defaultdict(set)
    for case, fold in rows:
        folds_by_case[case].add(spelling[fold])
    by_case = {case: max(folds) for case, folds in folds_by_case.items()}
    problems: list[Message] = []
    for case, folds in folds_by_case.items():
        if len(folds) > 1 or _is_missing(by_case[case]):
            cause = f"case {case} needs the same `fold` in all its rows, and not a missing value"
            problems.append(Problem(f"case {case}", cause, kind="inconsistent fold", inline=True))
    return by_case, problems + _single_fold_problems(classes, by_case, "fold")


def _is_missing(cell: str) -> bool:
    """Return whether a cell is empty, or is a mark or a phrase for no value."""
    return canonical_name(cell) in MISSING_VALUES or bool(NO_VALUE_PATTERN.fullmatch(cell))


def _single_fold_problems(classes: Mapping[str, str], folds: Mapping[str, str], column: str) -> list[Message]:
    """Return a message for each class whose cases all lie in one fold."""
    return [
        f"every {name} case is in one fold, which leaves none to train on; they need more than one `{column}`"
        for name in sorted(set(classes.values()))
        if len({folds[case] for case in classes if classes[case] == name}) < 2
    ]
