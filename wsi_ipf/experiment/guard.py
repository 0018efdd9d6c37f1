"""The leak guard: no case is scored against its label by a model that it shaped."""

from collections import defaultdict
from collections.abc import Iterable

from wsi_ipf.core.errors import LeakError
from wsi_ipf.workflow.lineage import Lineage

MAX_NAMED = 20


Cases = Iterable[tuple[str, Lineage]]  # a case may come in several parts


def require_held_out(shaped_by: Lineage, cases: Cases, different_patients: bool = False) -> None:
    """Every score against labels passes here. A match on content always refuses; one on id alone can be waived."""
    matches = {case: shaped_by.match(lineage) for case, lineage in _joined(cases).items()}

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


def require_separate(cases: Cases, different_patients: bool = False) -> None:
    """Before cross-validation. `require_held_out` would refuse these cases too, but only after the training."""
    owners: dict[tuple[str, str], list[str]] = defaultdict(list)
    for case, lineage in _joined(cases).items():
        for content in lineage.sources | lineage.patches:
            owners["hold the same image, patch or slices; keep them under one", content].append(case)
        for patient in () if different_patients else lineage.cases:
            owners["were exported under one id; merge them, or give --different-patients", patient].append(case)
    shared = sorted({f"Cases {' and '.join(cases)} {what}." for (what, _), cases in owners.items() if len(cases) > 1})
    if shared:
        raise LeakError("\n".join(["Cross-validation would leak.", *shared[:50]]))


def _joined(cases: Cases) -> dict[str, Lineage]:
    parts = defaultdict(list)
    for case, lineage in cases:
        parts[case].append(lineage)
    return {case: Lineage.union(lineages) for case, lineages in parts.items()}
