"""A store's cases: selection by digest, lineages for the leak guard, and how much of each was scored."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import cached_property
from typing import TYPE_CHECKING

from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import join_names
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
    """Return the cases' digests, sorted. Settings name cases so, and a shared model therefore lists no ids."""
    return tuple(sorted(map(case_digest, cases)))


def open_view(store: Artifact, cases: Collection[str] | None) -> View:
    """Open a view of the cases with these digests (see `hash_case_ids`), or of the whole store if None."""
    view = Store.from_artifact(store).view()
    if cases is None:
        return view
    digests = set(cases)
    return view.where(lambda entry: case_digest(entry.case) in digests)


def case_lineages(view: View) -> list[tuple[str, Lineage]]:
    """Return (case, lineage) pairs for the leak guard. Raises `InputError` for synthetic patches."""
    require_real_patches(view)
    return [(case, case_view.lineage) for case, case_view in view.by_case().items()]


def count_real_patients(view: View) -> int | None:
    """Return the number of a view's cases, or None unless a table says that each is a real patient."""
    if all(entry.from_table and not entry.synthetic for entry in view.entries):
        return len(view.by_case())
    return None


def group_by_patients(synthetic: View) -> list[tuple[View, int]] | None:
    """Split synthetic patches by the patients behind them, and count those. None means that some do not say.

    Of generators that learned from the same images, only the one that saw the most is kept.
    """
    entries_by_lineage: dict[str, dict[tuple[str, int], list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in synthetic.entries:
        if not (entry.inherited and entry.patients):
            return None
        entries_by_lineage[entry.inherited][entry.label, entry.patients].append(entry)
    store = synthetic.as_store()
    groups: list[tuple[View, int]] = []
    counted = Lineage()
    largest_first = sorted(entries_by_lineage, key=lambda name: (-len(store.inherited[name].sources), name))
    for name in largest_first:
        if not counted.shares_content(store.inherited[name]):
            counted = Lineage.union([counted, store.inherited[name]])
            by_label = sorted(entries_by_lineage[name].items())
            groups += [(View(store, entries), patients) for (_, patients), entries in by_label]
    return groups


def count_patients_behind(synthetic: View) -> int | None:
    """Return the number of patients from whom these patches' generators learned, or None if that is not known."""
    groups = group_by_patients(synthetic)
    return sum(patients for _, patients in groups) if groups else None


def received_set_caveats(synthetic: View, real: View) -> tuple[str, ...]:
    """Return the caveat for a set whose patients the leak guard cannot recognise, unless they are those of `real`."""
    real_sources = {source for entry in real.entries for source in entry.sources}
    # A slide is a patient's own image. Files of patches that came with no lineage may be another program's output.
    inherited = synthetic.as_store().inherited
    for name in {entry.inherited for entry in synthetic.entries if entry.kind != "slide"}:
        lineage = inherited[name] if name else Lineage()
        comes_from_real = bool(lineage.sources) and lineage.sources <= real_sources
        if unchecked_leak_caveats(lineage) and not comes_from_real:
            return (RECEIVED_SET,)
    return ()


def require_real_patches(view: View) -> None:
    """Raise `InputError` if the view holds synthetic patches."""
    synthetic = sorted({entry.case for entry in view.entries if entry.synthetic})
    if synthetic:
        raise InputError(
            f"These cases hold synthetic patches, which are never scored as patients: {join_names(synthetic)}. "
            "Remove them; `train --pretrain` is the place for synthetic patches."
        )


class CaseCoverage:
    """How many of each case's images were scored, so that no failed slide is passed over in silence.

    Args:
        store: The store that was scored.
        wanted: Selects the entries that count. By default all do.
    """

    def __init__(self, store: Store, wanted: Callable[[Entry], bool] = lambda _: True) -> None:
        self.store = store
        self.wanted = wanted
        self.left_out = [entry for entry in store.left_out if wanted(entry)]
        self._scored_counts = Counter(entry.case for entry in store.entries if entry.count and wanted(entry))
        self._ready_made_cases = {entry.case for entry in (*store.entries, *self.left_out) if entry.kind == "patch"}
        self._left_out_by_case = defaultdict(list)
        for entry in self.left_out:
            self._left_out_by_case[entry.case].append(entry)

    @cached_property
    def unscored(self) -> dict[str, str]:
        """The label of each case that has no score at all."""
        return {entry.case: entry.label for entry in self.left_out if not self._scored_counts[entry.case]}

    @property
    def reasons(self) -> list[str]:
        """Why each image was left out. Unlike a run's failures, this covers a store that was tiled earlier."""
        return [entry.reason for entry in self.left_out]

    def describe_case(self, case: str) -> str:
        """Say how much of a case was scored, as in `1 of 2 slides scored`."""
        scored = self._scored_counts[case]
        if not scored:
            return NOT_SCORED
        total = scored + len(self._left_out_by_case.get(case, ()))
        noun = "image" if case in self._ready_made_cases else "slide"
        return f"{scored} of {pluralise(total, noun)} scored"

    def shortfall(self, case: str) -> str:
        """Say how much of a case was scored, or return "" if nothing of it was left out."""
        return self.describe_case(case) if case in self._left_out_by_case else ""

    def annotate_cases(self, cases: "pd.DataFrame", **run: object) -> "pd.DataFrame":
        """Add to a table of cases what was left out, and a row for each case without a score.

        Args:
            cases: The table, which is returned as it is if nothing was left out.
            **run: Cells that the added rows share, by column.
        """
        import pandas as pd

        if not self.left_out:
            return cases
        shared_cells = {"call": NOT_SCORED, "patches": 0, **run}
        rows = pd.DataFrame([{"case": case, "label": label, **shared_cells} for case, label in self.unscored.items()])
        table = pd.concat([cases, rows], ignore_index=True)[cases.columns] if self.unscored else cases
        reasons = [" ".join(entry.reason for entry in self._left_out_by_case.get(case, ())) for case in table["case"]]
        return table.assign(**{SLIDES_SCORED: table["case"].map(self.describe_case), WHY_LEFT_OUT: reasons})
