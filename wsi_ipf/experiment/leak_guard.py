"""The leak guard: no case is scored against its label by a model that it shaped.

Shared content always refuses. A near copy or a shared id can be chance, so `different_patients` waives those.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from wsi_ipf.core.errors import LeakError, Problem
from wsi_ipf.core.names import join_names
from wsi_ipf.experiment.caveats import NO_FINGERPRINTS, NO_IDS
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.near_duplicates.search import CandidatePair, FingerprintIndex
from wsi_ipf.workflow.near_duplicates.sketches import match_sketches

SAME_CONTENT = (
    "Images of these cases shaped the model, in training or through a generator, under this id or another: {}. "
    "Remove them from the input."
)
NEAR_COPY = (
    "Near copies of these cases' images, such as another scan or a turned or recoloured patch, shaped the model, "
    "in training or through a generator: {}. Remove them, or give --different-patients if they are other people."
)
SAME_ID = (
    "Cases with these ids shaped the model, in training or through a generator: {}. "
    "Remove them, or give --different-patients if they are other people with the same ids."
)
SHARE_CONTENT = "hold the same image, patch or slices; keep them under one"
SHARE_NEAR_COPY = (
    "hold near copies of an image, such as two scans of a slide, or a turned or recoloured patch; "
    "keep them under one, or give --different-patients"
)
SHARE_ID = "were exported under one id; merge them, or give --different-patients"

CaseLineages = Iterable[tuple[str, Lineage]]  # a case may come in several parts
CaseGroups = set[tuple[str, ...]]  # each a group of cases that have something in common


def require_held_out(shaped_by: Lineage, cases: CaseLineages, different_patients: bool = False) -> None:
    """Refuse to score cases that shaped the model. Every score against labels passes here.

    Args:
        shaped_by: The model's lineage.
        cases: The (case, lineage) pairs that are to be scored.
        different_patients: Whether the user has declared that near copies and shared ids are other people.

    Raises:
        LeakError: Naming each such case once, under the strongest reason that applies to it.
    """
    checks = {SAME_CONTENT: shaped_by.shares_content}
    if not different_patients:
        checks |= {NEAR_COPY: shaped_by.shares_near_copy, SAME_ID: shaped_by.shares_id}
    remaining = _merge_by_case(cases)
    reasons = []
    for reason, applies in checks.items():
        if refused := [case for case, lineage in remaining.items() if applies(lineage)]:
            reasons.append(reason.format(join_names(refused)))
            for case in refused:
                del remaining[case]
    if reasons:
        raise LeakError("\n".join(["Scoring would leak.", *reasons]))


def unchecked_leak_caveats(shaped_by: Lineage, expects_fingerprints: bool = True) -> tuple[str, ...]:
    """Return the key of the caveat for what `require_held_out` cannot check with this lineage, if there is one.

    CT scans never have fingerprints, so for those `expects_fingerprints` is false.
    """
    if not shaped_by.cases:
        return (NO_IDS,)
    if expects_fingerprints and not (shaped_by.fingerprints or shaped_by.cuttings or shaped_by.sketches):
        return (NO_FINGERPRINTS,)
    return ()


def require_distinct_patients(
    cases: CaseLineages, different_patients: bool = False, purpose: str = "Cross-validation"
) -> None:
    """Refuse cases that may be one patient, before they are split.

    `require_held_out` would refuse them too, but only after the training.

    Args:
        cases: The (case, lineage) pairs that are to be split.
        different_patients: Whether the user has declared that near copies and shared ids are other people.
        purpose: What would leak, for the error's first line.

    Raises:
        LeakError: With a line for each group of cases that share content, a near copy or an id.
    """
    lineages = _merge_by_case(cases)
    exact = _cases_sharing(lineages, lambda lineage: lineage.sources | lineage.patches)
    groups_by_description = {SHARE_CONTENT: exact}
    if not different_patients:
        groups_by_description[SHARE_NEAR_COPY] = _cases_sharing_near_copies(lineages) - exact
        groups_by_description[SHARE_ID] = _cases_sharing(lineages, lambda lineage: lineage.cases)
    problems = []
    for description, groups in groups_by_description.items():
        problems += [_shared_problem(group, description) for group in sorted(groups)]
    if problems:
        raise LeakError(f"{purpose} would leak.", *problems)


def _shared_problem(group: Iterable[str], description: str) -> Problem:
    cases = f"Cases {join_names(group, before_last=' and ')}"
    return Problem(cases, f"{cases} {description}.", kind=description, inline=True)


def _cases_sharing(lineages: Mapping[str, Lineage], get_items: Callable[[Lineage], Iterable[str]]) -> CaseGroups:
    """Return each group of cases whose lineages have one of these items in common."""
    owners = defaultdict(list)
    for case, lineage in lineages.items():
        for item in get_items(lineage):
            owners[item].append(case)
    return {tuple(sorted(cases)) for cases in owners.values() if len(cases) > 1}


def _cases_sharing_near_copies(lineages: Mapping[str, Lineage]) -> CaseGroups:
    """Return each group of cases that have the same tissue in their images or feature files."""
    groups = _cases_sharing(lineages, lambda lineage: lineage.fingerprints)
    for first, second, candidate in _find_candidates(lineages):
        pair = tuple(sorted((first, second)))
        if first != second and pair not in groups and candidate.compare().is_copy:
            groups.add(pair)
    owner = {sketch: case for case, lineage in lineages.items() for sketch in lineage.sketches}
    for query, indexed in match_sketches(owner, owner):
        if owner[query] != owner[indexed]:
            groups.add(tuple(sorted((owner[query], owner[indexed]))))
    return groups


def _find_candidates(lineages: Mapping[str, Lineage]) -> Iterator[tuple[str, str, CandidatePair]]:
    """Yield each candidate pair of fingerprints, after the two cases that they belong to."""
    owner = {fingerprint: case for case, lineage in lineages.items() for fingerprint in lineage.fingerprints}
    index = FingerprintIndex(owner)
    _, groups = np.unique([owner[fingerprint] for fingerprint in index.fingerprints], return_inverse=True)
    for candidate in index.find_candidates(index, groups):
        yield owner[candidate.query], owner[candidate.indexed], candidate
    patch_owner = {fingerprint: case for case, lineage in lineages.items() for fingerprint in lineage.cuttings}
    ready_made = [fingerprint for lineage in lineages.values() for fingerprint in lineage.ready_made]
    if patch_owner and ready_made:
        for candidate in FingerprintIndex(patch_owner).find_candidates(FingerprintIndex(ready_made)):
            yield owner[candidate.query], patch_owner[candidate.indexed], candidate


def _merge_by_case(cases: CaseLineages) -> dict[str, Lineage]:
    """Return one lineage for each case."""
    parts = defaultdict(list)
    for case, lineage in cases:
        parts[case].append(lineage)
    return {case: Lineage.union(lineages) for case, lineages in parts.items()}
