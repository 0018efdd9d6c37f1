"""A store as a study's cohort."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.names import canonical, usual_spellings
from wsi_ipf.core.tables import ColumnError
from wsi_ipf.experiment.cases import case_problems
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.cohort.caveats import Caveat, are_many, named_cases
from wsi_ipf.pathology.cohort.sheet import SheetColumns, read_sheet
from wsi_ipf.pathology.cohort.table import Row, in_usual_spellings, read_cohort
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.patients import require_real
from wsi_ipf.pathology.store.uniformity import described, differing_settings
from wsi_ipf.workflow.artifacts import MANIFEST


@dataclass(frozen=True)
class StoredCohort:
    store: Store
    entries: list[Entry]  # under this study's labels, in the order that tiling its table would give
    unread: list[Entry]  # under them too
    notices: list[str]
    caveats: list[Caveat]

    @classmethod
    def open(cls, path: Path, labels: Path | None) -> "StoredCohort":
        """`labels` is a table of the cases to use. Its labels, sites and folds replace the store's."""
        store = Store.open(path)
        require_real(store.view())
        named, notices = _corrected(store, relabelling=bool(labels))
        caveats: list[Caveat] = []
        if labels:
            named, caveats = _relabelled(named, labels, path)
        spelled = usual_spellings(entry.label for entry in named)
        named = [replace(entry, label=spelled[entry.label]) for entry in named]
        entries = [entry for entry in named if entry.part]
        entries.sort(key=lambda entry: (entry.kind != "slide", entry.case, entry.sources))
        return cls(store, entries, [entry for entry in named if not entry.part], notices, caveats)

    def of_classes(self, classes: Classes) -> "StoredCohort":
        entries = [entry for entry in self.entries if classes.includes(entry.label)]
        unread = [entry for entry in self.unread if classes.includes(entry.label) or not entry.label]
        return replace(self, entries=entries, unread=unread)

    @property
    def rows(self) -> list[Row]:
        return [_row(entry) for entry in self.entries]

    @property
    def problems(self) -> list[str]:
        unlabelled = sorted({entry.case for entry in self.entries if not entry.label})
        remedy = "give --labels a table with a `case` and a `label` for each patient to use"
        lacking = [f"no label is given for {named_cases(unlabelled)}; {remedy}"] if unlabelled else []
        return lacking + case_problems(self.entries)

    def require_cut_as(self, asked: TileSettings, mpp: float | None) -> None:
        """A setting may confirm how the store was cut, and cannot change that."""
        differing = differing_settings(self.store.tiling, asked, self.entries)
        if names := [name for name in differing if name in asked.shaping()]:
            raise InputError(
                f"{self.store.path}: is cut already, with {described(self.store.tiling, names)}, "
                f"not {described(asked, names)}. Leave that setting out, or give the cohort table."
            )
        if mpp:
            raise InputError(f"{self.store.path}: is cut already, so --mpp cannot apply. Give the cohort table.")


def _row(entry: Entry) -> Row:
    table = Path(entry.table) if entry.table else None
    return Row(Path(entry.path or entry.name), entry.case, entry.label, site=entry.site, fold=entry.fold, table=table)


def _relabelled(entries: list[Entry], labels: Path, store: Path) -> tuple[list[Entry], list[Caveat]]:
    """Return the entries under the table's labels, and caveats about the cases that only one of the two has.

    The entries of a case that the table does not list lose their part, so that they are named as left out.
    """
    listed = _patients_in(labels)
    held = {canonical(entry.case): entry.case for entry in entries}
    unlisted = [case for name, case in held.items() if name not in listed]
    absent = [patient.case for name, patient in listed.items() if name not in held]
    if len(unlisted) == len(held):
        refuse([f"it lists no case of {store}, whose ids are such as {entries[0].case}; check its `case`"], labels)
    # A table may list only some cases, or others too. Many left over on both sides are ids that fail to meet.
    if are_many(min(len(unlisted), len(absent)), min(len(held), len(listed))):
        problem = (
            f"it has no row for {named_cases(unlisted)} of {store}, and lists {named_cases(absent)} that are not "
            "there; correct its ids, or delete the rows of other patients"
        )
        refuse([problem], labels)

    has_folds, labels_from = any(patient.fold for patient in listed.values()), str(labels.resolve())

    def relabelled(entry: Entry) -> Entry:
        if not (row := listed.get(canonical(entry.case))):
            reason = f"{Path(entry.path or entry.name).name}: {labels.name} has no row for its case."
            return replace(entry, label="", part="", start=0, count=0, reason=reason, labels_from=labels_from)
        site, fold = row.site or entry.site, row.fold if has_folds else entry.fold
        return replace(entry, label=row.label, site=site, fold=fold, labels_from=labels_from)

    caveats = [
        Caveat(f"Left out, as {labels.name} does not list them", unlisted, unjoined=True),
        Caveat(f"Left out, as {labels.name} lists them but the store does not hold them", absent, unjoined=True),
    ]
    return list(map(relabelled, entries)), [caveat for caveat in caveats if caveat.cases]


def _patients_in(labels: Path) -> dict[str, Row]:
    patients = in_usual_spellings(list(read_sheet(labels, SheetColumns()).patients.values()))
    return {canonical(patient.case): patient for patient in patients}


def _corrected(opened: Store, relabelling: bool) -> tuple[list[Entry], list[str]]:
    """Return the entries as their tables now have them, and a notice for each table that was corrected."""
    store, by_table = opened.path, defaultdict(list)
    # An earlier release did not record `labels_from`, so its labels may never have been the table's.
    knows_its_tables = opened.artifact is not None and "labels_from" in opened.artifact.details["entries"][0]
    for entry in [*opened.entries, *opened.unread]:
        by_table[entry.labels_from or entry.table].append(entry)
    corrected, notices = [], []
    for name, own in by_table.items():
        table = Path(name or "")
        now = _as_listed(own, table) if table.is_file() else own
        changed = sorted({new.case for old, new in zip(own, now, strict=True) if old != new})
        old_labels, new_labels = ({canonical(entry.label) for entry in some} - {""} for some in (own, now))
        is_other_question = old_labels and old_labels.isdisjoint(new_labels)
        disputed = sorted({old.case for old, new in zip(own, now, strict=True) if old.label != new.label})
        is_correction = changed and not is_other_question and (knows_its_tables or not disputed)
        if is_correction and table.stat().st_mtime_ns > (store / MANIFEST).stat().st_mtime_ns:
            corrected += now
            notices.append(f"{table} was corrected since {store} was written, and is followed: {named_cases(changed)}.")
            continue
        if disputed and not is_other_question and not relabelling:
            raise InputError(
                f"{store}: has other labels than {table} for {named_cases(disputed)}. "
                "Give --labels the table that has the right ones."
            )
        corrected += own
    return corrected, notices


def _as_listed(entries: list[Entry], table: Path) -> list[Entry]:
    """Return the entries with the case, label, site and fold of their rows. One that has no row stays as it is."""
    is_cohort = not entries[0].labels_from
    try:
        rows = read_cohort(table, labelled=False, check_files=False)[0] if is_cohort else _patients_in(table).values()
    except ColumnError:  # another kind of table has taken its name
        return entries
    by_image = {row.image: row for row in rows}
    by_case = {canonical(row.case): row for row in rows}

    def listed(entry: Entry) -> Entry:
        if not (row := by_image.get(entry.image) or by_case.get(canonical(entry.case))):
            return entry
        now = {
            "case": row.case or entry.case,
            "label": row.label or entry.label,
            "site": row.site or entry.site,
            "fold": row.fold if is_cohort else row.fold or entry.fold,
        }
        changes: dict[str, Any] = {
            key: now[key] for key in now if canonical(now[key]) != canonical(getattr(entry, key))
        }
        return replace(entry, **changes)

    return list(map(listed, entries))
