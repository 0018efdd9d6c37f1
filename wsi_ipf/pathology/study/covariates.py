"""A study's covariates: which are refused, and what the report says of the others."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wsi_ipf.core.errors import raise_if_problems
from wsi_ipf.core.names import canonical_name
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.cohort import caveats
from wsi_ipf.pathology.cohort.caveats import CohortCaveat, is_large_share
from wsi_ipf.pathology.cohort.covariates import (
    VOLUME_SUFFIX,
    Covariate,
    find_covariate_columns,
    is_outlier,
    parse_covariates,
)
from wsi_ipf.pathology.cohort.table import CohortRow

MAX_CATEGORIES = 20
MIN_CASES_TO_DETECT_LABEL = 12  # with fewer, a sex or a yes and no can match the classes by luck
PERCENTILES = {"least": 0, "lower_quartile": 25, "median": 50, "upper_quartile": 75, "most": 100}


class JoinedCovariates(NamedTuple):
    """The covariates of a study's cases, with the caveats that they bring."""

    covariates: list[Covariate]
    caveats: list[CohortCaveat]
    caveat_keys: list[str]  # of the results that any of them come from


def join_covariates(
    names: Sequence[str],
    tables: Sequence[Path],
    rows: Sequence[CohortRow],
    classes: Classes,
    inherited_tables: Sequence[Path] = (),
    different_patients: bool = False,
) -> JoinedCovariates:
    """Find the named columns, join them to the cohort by case, and check them.

    Args:
        names: The covariates' names.
        tables: The tables in which to look first.
        rows: The cohort's rows. The tables that they were tiled from are searched for what `tables` lack.
        classes: The study's classes, which no covariate may merely recode.
        inherited_tables: A first study's tables, which are searched with those.
        different_patients: Whether a value counts as held out if its model's training case shares only the id.

    Raises:
        InputError: If a column is missing or unusable.
        LeakError: If a column holds the output of a model that these cases shaped.
    """
    tiled_from = sorted(
        table for table in {*inherited_tables, *(row.table for row in rows)} if table and table.is_file()
    )
    labels = {row.case: row.label for row in rows}
    columns = find_covariate_columns(names, tables, tiled_from)
    caveats.require_held_out_values(columns, labels, different_patients)
    join_caveats = caveats.missing_row_caveats(columns, labels) + caveats.flagged_row_caveats(columns, labels)
    covariates = parse_covariates(columns, labels)
    causes = {covariate.name: _find_unusable_reason(covariate, labels, classes) for covariate in covariates}
    raise_if_problems([f"`{name}` {cause}" for name, cause in causes.items() if cause], "The clinical data")
    return JoinedCovariates(covariates, join_caveats, caveats.inherited_caveats(columns, labels))


def _find_unusable_reason(covariate: Covariate, labels: Mapping[str, str], classes: Classes) -> str | None:
    """Return why a column cannot be a covariate, or None if it can."""
    values = covariate.values
    distinct = set(values.values())
    if not values and covariate.name.endswith(VOLUME_SUFFIX):
        return "has no value for any case of the study; check the table's ids, and that not every scan is `truncated`"
    if not values:
        return f"has no value for any case of the study, such as {min(labels)}; check the column, and the table's ids"
    repeats_label = all(canonical_name(str(value)) == canonical_name(labels[case]) for case, value in values.items())
    class_of = {case: classes.class_name(label) for case, label in labels.items()}
    recodes_label = len(values) >= MIN_CASES_TO_DETECT_LABEL and (
        _maps_one_to_one(covariate, labels) or _maps_one_to_one(covariate, class_of)
    )
    if repeats_label or recodes_label:
        return "is the label itself, in these or other words, so the arms would be told the answer; leave it out"
    if not covariate.numeric and len(distinct) > min(MAX_CATEGORIES, max(4, len(values) / 2)):
        examples = ", ".join(repr(value)[:40] for value in sorted(distinct)[:3])
        return f"has {len(distinct)} different texts, such as {examples}; give numbers, or a few categories"
    return None


def _maps_one_to_one(covariate: Covariate, groups: Mapping[str, str]) -> bool:
    """Return whether the covariate has one value for each group, and one group for each value."""
    pairs = {(value, groups[case]) for case, value in covariate.values.items()}
    return 1 < len(pairs) == len({value for value, _ in pairs}) == len({group for _, group in pairs})


def baseline_table(covariates: Sequence[Covariate], cases: Mapping[str, Sequence[str]]) -> dict[str, Any] | None:
    """Return the table of baseline characteristics, or None without covariates. `cases` are by class."""
    if not covariates:
        return None
    return {
        "cases": {name: len(members) for name, members in cases.items()},
        "columns": [
            {
                "name": covariate.name,
                "unit": covariate.unit,
                "numeric": covariate.numeric,
                "by_class": {name: _summarise(covariate, members) for name, members in cases.items()},
            }
            for covariate in covariates
        ],
    }


def _summarise(covariate: Covariate, cases: Sequence[str]) -> dict[str, Any]:
    """Return these cases' counts of each category, or the percentiles of a number, and how many lack a value."""
    known = [covariate.values[case] for case in cases if case in covariate.values]
    summary: dict[str, Any] = {"missing": len(cases) - len(known)}
    distinct = sorted(set(covariate.values.values()))
    if not covariate.numeric or len(distinct) <= 2:  # such as a sex that is coded 0 and 1
        names = {value: value if isinstance(value, str) else f"{value:.15g}" for value in distinct}
        return summary | {"counts": {name: known.count(value) for value, name in names.items()}}
    if not known:
        return summary
    percentiles = np.percentile(np.array(known), list(PERCENTILES.values()))
    return summary | dict(zip(PERCENTILES, percentiles.tolist(), strict=True))


def covariate_warnings(covariates: Sequence[Covariate], class_of: Mapping[str, str]) -> list[str]:
    """Return the report's warnings about the covariates. They go on the model's card too, so they name no case."""
    warnings = []
    for covariate in covariates:
        doubts = _find_value_doubts(covariate, class_of) + _find_missingness_doubts(covariate, class_of)
        warnings += [f"The covariate {covariate.name} {doubt}." for doubt in doubts]
    return warnings


def _find_value_doubts(covariate: Covariate, class_of: Mapping[str, str]) -> list[str]:
    """Return what is suspicious about the values that a covariate has."""
    doubts = []
    distinct = sorted(set(covariate.values.values()))
    if len(distinct) == 1:
        doubts.append("is the same for every case, so it adds nothing")
    elif _separates_classes(covariate, class_of):
        doubts.append("tells the classes apart without one mistake. Check that it was not derived from the diagnosis")
    numbers = [value for value in distinct if isinstance(value, float)]
    if len(numbers) > 5 and (is_outlier(numbers[0], numbers[1:]) or is_outlier(numbers[-1], numbers[:-1])):
        doubts.append("has a value far from all the others. Check it for a slip, or another unit")
    return doubts


def _separates_classes(covariate: Covariate, class_of: Mapping[str, str]) -> bool:
    """Return whether the covariate's categories, or intervals of its numbers, each hold one class."""
    classes_at = defaultdict(set)
    for case in covariate.values.keys() & class_of.keys():
        classes_at[covariate.values[case]].add(class_of[case])
    if any(len(names) > 1 for names in classes_at.values()):
        return False
    in_order = [min(classes_at[value]) for value in sorted(classes_at)]
    runs = len(list(groupby(in_order)))
    return len(set(in_order)) > 1 and (not covariate.numeric or runs == len(set(in_order)))


def _find_missingness_doubts(covariate: Covariate, class_of: Mapping[str, str]) -> list[str]:
    """Return how the covariate's missing values could bias the comparison of arms."""
    doubts = []
    sizes = Counter(class_of.values())
    known = Counter(class_of[case] for case in covariate.values if case in class_of)
    shares = {name: known[name] / size for name, size in sizes.items()}
    missing = sizes.total() - known.total()
    if is_large_share(missing, sizes.total()) and not _is_lopsided(shares):
        doubts.append(
            f"is missing for {missing} of {sizes.total()} cases. That weakens the clinical arms, and so flatters "
            "what the slides add"
        )
    if _is_lopsided(shares):
        doubts.append(
            f"is missing far more often for {min(shares, key=shares.__getitem__)}, so a filled-in value can give "
            "the class away, and flatter the clinical arms"
        )
    return doubts


def _is_lopsided(shares: Mapping[str, float]) -> bool:
    """Return whether the share of cases that have a value differs by half or more between classes."""
    return max(shares.values()) - min(shares.values()) >= 0.5


def lacks_clinical_data(covariates: Sequence[Covariate], cases: Collection[str]) -> bool:
    """Return whether so many cases have no value at all that the clinical arms cannot stand for the clinic."""
    without = [case for case in cases if not any(case in covariate.values for covariate in covariates)]
    return bool(covariates) and is_large_share(len(without), len(cases))
