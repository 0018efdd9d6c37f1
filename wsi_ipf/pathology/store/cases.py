"""A store's cases: selection by digest, lineages for the leak guard, and how much of each was scored."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import cached_property
from typing import TYPE_CHECKING

from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.listing import join_names
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.caveats import RECEIVED_SET
from wsi_ipf.experiment.leak_guard import unchecked_leak_caveats
from wsi_ipf.experiment.results import NOT_SCORED, SLIDES_SCORED, WHY_LEFT_OUT
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.index import Entry
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage

if TYPE_CHECKING:
    import pandas as pd


def hash_case_ids(cases: Collection[str]) -> tuple[str, ...]:
    """Settings name cases by digest, so that a model that is handed on lists no ids."""
    return tuple(sorted(map(case_digest, cases)))


def open_view(store: Artifact, cases: Collection[str] | None) -> View:
    """The patches of the cases with these digests, or all."""
    view, wanted = Store.from_artifact(store).view(), set(cases or ())
    return view if cases is None else view.where(lambda entry: case_digest(entry.case) in wanted)


def case_lineages(view: View) -> list[tuple[str, Lineage]]:
    """Refuses synthetic patches."""
    require_real_patches(view)
    return [(case, part.lineage) for case, part in view.by_case().items()]


def received_set_caveats(synthetic: View, real: View) -> tuple[str, ...]:
    """Return the mark for a set whose patients the guard cannot recognise, unless they are among those of `real`."""
    sources = {source for entry in real.entries for source in entry.sources}
    # A slide is a patient's own image. Files of patches that came with no lineage may be another program's drawings.
    inherited = synthetic.as_store().inherited
    for name in {entry.inherited for entry in synthetic.entries if entry.kind != "slide"}:
        behind = inherited[name] if name else Lineage()
        if unchecked_leak_caveats(behind) and not (behind.sources and behind.sources <= sources):
            return (RECEIVED_SET,)
    return ()


def require_real_patches(view: View) -> None:
    if synthetic := sorted({entry.case for entry in view.entries if entry.synthetic}):
        raise InputError(
            f"These cases hold synthetic patches, which are never scored as patients: {join_names(synthetic)}. "
            "Remove them; `train --pretrain` is the place for synthetic patches."
        )


class CaseCoverage:
    """Of a store's images, or of those that are `wanted`."""

    def __init__(self, store: Store, wanted: Callable[[Entry], bool] = lambda _: True) -> None:
        self.store, self.wanted = store, wanted
        self.left_out = [entry for entry in store.left_out if wanted(entry)]
        self._scored = Counter(entry.case for entry in store.entries if entry.count and wanted(entry))
        self._has_pictures = {entry.case for entry in (*store.entries, *self.left_out) if entry.kind == "patch"}
        self._lacking = defaultdict(list)
        for entry in self.left_out:
            self._lacking[entry.case].append(entry)

    @cached_property
    def unscored(self) -> dict[str, str]:
        """The label of each case that has no score at all."""
        return {entry.case: entry.label for entry in self.left_out if not self._scored[entry.case]}

    @property
    def reasons(self) -> list[str]:
        """For metrics.json: unlike a run's failures, they cover what failed when a given store was tiled."""
        return [entry.reason for entry in self.left_out]

    def describe_case(self, case: str) -> str:
        """As in `1 of 2 slides scored`."""
        if not (scored := self._scored[case]):
            return NOT_SCORED
        named = scored + len(self._lacking.get(case, ()))
        return f"{scored} of {pluralise(named, 'image' if case in self._has_pictures else 'slide')} scored"

    def shortfall(self, case: str) -> str:
        """The same, but empty for a case that lacks nothing."""
        return self.describe_case(case) if case in self._lacking else ""

    def annotate_cases(self, cases: "pd.DataFrame", **run: object) -> "pd.DataFrame":
        """If anything was left out, a table of cases says so, and gains a row for each case without a score."""
        import pandas as pd

        if not self.left_out:
            return cases
        known = {"call": NOT_SCORED, "patches": 0, **run}
        rows = pd.DataFrame([{"case": case, "label": label, **known} for case, label in self.unscored.items()])
        table = pd.concat([cases, rows], ignore_index=True)[cases.columns] if self.unscored else cases
        why = [" ".join(entry.reason for entry in self._lacking.get(case, ())) for case in table["case"]]
        return table.assign(**{SLIDES_SCORED: table["case"].map(self.describe_case), WHY_LEFT_OUT: why})
