"""The leak guard: no case is scored against its label by a model that it shaped.

Shared content always refuses. A near copy or a shared id can be chance, so `different_patients` waives those.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from wsi_ipf.core.errors import LeakError, Problem
from wsi_ipf.core.listing import join_names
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
    """Every score against labels passes here."""
    checks = {SAME_CONTENT: shaped_by.shares_content}
    if not different_patients:
        checks |= {NEAR_COPY: shaped_by.shares_near_copy, SAME_ID: shaped_by.shares_id}
    unrefused, reasons = _joined(cases), []
    for reason, applies in checks.items():
        if refused := [case for case, lineage in unrefused.items() if applies(lineage)]:
            reasons.append(reason.format(join_names(refused)))
            for case in refused:
                del unrefused[case]
    if reasons:
        raise LeakError("\n".join(["Scoring would leak.", *reasons]))


def unchecked_leak_caveats(shaped_by: Lineage, expects_fingerprints: bool = True) -> tuple[str, ...]:
    """Return the mark for what `require_held_out` cannot check with this lineage, if there is anything.

    CT scans never have fingerprints.
    """
    if not shaped_by.cases:
        return (NO_IDS,)
    if expects_fingerprints and not (shaped_by.fingerprints or shaped_by.cuttings or shaped_by.sketches):
        return (NO_FINGERPRINTS,)
    return ()


def require_distinct_patients(
    cases: CaseLineages, different_patients: bool = False, purpose: str = "Cross-validation"
) -> None:
    """Before cases are parted. `require_held_out` would refuse them too, but only after the training."""
    lineages = _joined(cases)
    exact = _sharing(lineages, lambda lineage: lineage.sources | lineage.patches)
    found = {SHARE_CONTENT: exact}
    if not different_patients:
        found[SHARE_NEAR_COPY] = _sharing_near_copies(lineages) - exact
        found[SHARE_ID] = _sharing(lineages, lambda lineage: lineage.cases)
    lines = [_shared_problem(group, what) for what, groups in found.items() for group in sorted(groups)]
    if lines:
        raise LeakError(f"{purpose} would leak.", *lines)


def _shared_problem(group: Iterable[str], what: str) -> Problem:
    cases = f"Cases {join_names(group, before_last=' and ')}"
    return Problem(cases, f"{cases} {what}.", kind=what, inline=True)


def _sharing(lineages: Mapping[str, Lineage], marks: Callable[[Lineage], Iterable[str]]) -> CaseGroups:
    owners = defaultdict(list)
    for case, lineage in lineages.items():
        for mark in marks(lineage):
            owners[mark].append(case)
    return {tuple(sorted(cases)) for cases in owners.values() if len(cases) > 1}


def _sharing_near_copies(lineages: Mapping[str, Lineage]) -> CaseGroups:
    found = _sharing(lineages, lambda lineage: lineage.fingerprints)
    for first, second, lead in _leads(lineages):
        pair = tuple(sorted((first, second)))
        if first != second and pair not in found and lead.compare().is_copy:
            found.add(pair)
    owner = {sketch: case for case, lineage in lineages.items() for sketch in lineage.sketches}
    found |= {tuple(sorted((owner[a], owner[b]))) for a, b in match_sketches(owner, owner) if owner[a] != owner[b]}
    return found


def _leads(lineages: Mapping[str, Lineage]) -> Iterator[tuple[str, str, CandidatePair]]:
    """Each with the cases of its two fingerprints."""
    owner = {fingerprint: case for case, lineage in lineages.items() for fingerprint in lineage.fingerprints}
    catalogue = FingerprintIndex(owner)
    groups = np.unique([owner[fingerprint] for fingerprint in catalogue.fingerprints], return_inverse=True)[1]
    for lead in catalogue.find_candidates(catalogue, groups):
        yield owner[lead.query], owner[lead.indexed], lead
    cut_from = {fingerprint: case for case, lineage in lineages.items() for fingerprint in lineage.cuttings}
    ready_made = [fingerprint for lineage in lineages.values() for fingerprint in lineage.ready_made]
    if cut_from and ready_made:
        for lead in FingerprintIndex(cut_from).find_candidates(FingerprintIndex(ready_made)):
            yield owner[lead.query], cut_from[lead.indexed], lead


def _joined(cases: CaseLineages) -> dict[str, Lineage]:
    parts = defaultdict(list)
    for case, lineage in cases:
        parts[case].append(lineage)
    return {case: Lineage.union(lineages) for case, lineages in parts.items()}
