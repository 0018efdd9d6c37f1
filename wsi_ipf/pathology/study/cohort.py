"""A study's cohort, read from a table or a store and checked before any training."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wsi_ipf.core.errors import InputError, Message, Problem, TileOption, raise_if_problems
from wsi_ipf.core.names import canonical_name, preferred_spellings
from wsi_ipf.core.tables import TABLE_SUFFIXES, MissingColumnError
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.cases import case_problems
from wsi_ipf.experiment.folds import Folds, make_folds
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.cohort.caveats import CohortCaveat, format_cases, is_large_share
from wsi_ipf.pathology.cohort.covariates import Covariate
from wsi_ipf.pathology.cohort.init import SheetColumns, read_patient_sheet
from wsi_ipf.pathology.cohort.sources import ImageFailure, Inspection
from wsi_ipf.pathology.cohort.table import (
    CohortRow,
    missing_case_problems,
    missing_file_problems,
    read_cohort,
    unify_row_spellings,
)
from wsi_ipf.pathology.findings.outlines import CohortOutlines
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.cases import require_real_patches
from wsi_ipf.pathology.store.inspection import (
    FeatureSource,
    feature_space_problems,
    inspect_feature_files,
    inspect_images,
    is_feature_file,
    training_image_problems,
)
from wsi_ipf.pathology.store.uniformity import differing_tile_settings, format_tile_settings
from wsi_ipf.workflow.artifacts import MANIFEST


@dataclass(frozen=True)
class StoredCohort:
    store: Store
    entries: list[Entry]  # under this study's labels, in the order that tiling its table would give
    unread: list[Entry]  # under them too
    notices: list[str]
    caveats: list[CohortCaveat]

    @classmethod
    def open(cls, path: Path, labels: Path | None) -> "StoredCohort":
        """`labels` is a table of the cases to use. Its labels, sites and folds replace the store's."""
        store = Store.open(path)
        require_real_patches(store.view())
        named, notices = _corrected(store, relabelling=bool(labels))
        caveats: list[CohortCaveat] = []
        if labels:
            named, caveats = _relabelled(named, labels, path)
        spelled = preferred_spellings(entry.label for entry in named)
        named = [replace(entry, label=spelled[entry.label]) for entry in named]
        entries = [entry for entry in named if entry.part]
        entries.sort(key=lambda entry: (entry.kind != "slide", entry.case, entry.sources))
        return cls(store, entries, [entry for entry in named if not entry.part], notices, caveats)

    def of_classes(self, classes: Classes) -> "StoredCohort":
        entries = [entry for entry in self.entries if classes.includes(entry.label)]
        unread = [entry for entry in self.unread if classes.includes(entry.label) or not entry.label]
        return replace(self, entries=entries, unread=unread)

    def as_store(self) -> Store:
        """Return the store's parts with this study's entries."""
        store = self.store
        return Store(store.path, store.size, self.entries, store.inherited, tiling=store.tiling, unread=self.unread)

    @property
    def rows(self) -> list[CohortRow]:
        return [_row(entry) for entry in self.entries]

    @property
    def problems(self) -> list[Message]:
        unlabelled = sorted({entry.case for entry in self.entries if not entry.label})
        remedy = "give --labels a table with a `case` and a `label` for each patient to use"
        lacking = [f"no label is given for {format_cases(unlabelled)}; {remedy}"] if unlabelled else []
        return [*lacking, *case_problems(self.entries)]

    def require_cut_as(self, asked: TileSettings, mpp: float | None) -> None:
        """A setting may confirm how the store was cut, and cannot change that."""
        differing = differing_tile_settings(self.store.tiling, asked, self.entries)
        if names := [name for name in differing if name in asked.key_fields()]:
            raise InputError(
                f"{self.store.path}: is cut already, with {format_tile_settings(self.store.tiling, names)}, "
                f"not {format_tile_settings(asked, names)}. Leave that setting out, or give the cohort table."
            )
        if mpp:
            raise InputError(
                Problem(
                    self.store.path,
                    ("is cut already, so ", TileOption("mpp"), " cannot apply."),
                    "Give the cohort table.",
                )
            )


def _row(entry: Entry) -> CohortRow:
    table = Path(entry.table) if entry.table else None
    return CohortRow(
        Path(entry.path or entry.name), entry.case, entry.label, site=entry.site, fold=entry.fold, table=table
    )


def _relabelled(entries: list[Entry], labels: Path, store: Path) -> tuple[list[Entry], list[CohortCaveat]]:
    """Return the entries under the table's labels, and caveats about the cases that only one of the two has.

    The entries of a case that the table does not list lose their part, so that they are named as left out.
    """
    listed = _patients_in(labels)
    held = {canonical_name(entry.case): entry.case for entry in entries}
    unlisted = [case for name, case in held.items() if name not in listed]
    absent = [patient.case for name, patient in listed.items() if name not in held]
    if len(unlisted) == len(held):
        raise_if_problems(
            [f"it lists no case of {store}, whose ids are such as {entries[0].case}; check its `case`"], labels
        )
    # A table may list only some cases, or others too. Many left over on both sides are ids that fail to meet.
    if is_large_share(min(len(unlisted), len(absent)), min(len(held), len(listed))):
        problem = (
            f"it has no row for {format_cases(unlisted)} of {store}, and lists {format_cases(absent)} that are not "
            "there; correct its ids, or delete the rows of other patients"
        )
        raise_if_problems([problem], labels)

    has_folds, labels_from = any(patient.fold for patient in listed.values()), str(labels.resolve())

    def relabelled(entry: Entry) -> Entry:
        if not (row := listed.get(canonical_name(entry.case))):
            reason = f"{Path(entry.path or entry.name).name}: {labels.name} has no row for its case."
            return replace(entry, label="", part="", start=0, count=0, reason=reason, labels_from=labels_from)
        site, fold = row.site or entry.site, row.fold if has_folds else entry.fold
        return replace(entry, label=row.label, site=site, fold=fold, labels_from=labels_from)

    caveats = [
        CohortCaveat(f"Left out, as {labels.name} does not list them", unlisted, unjoined=True),
        CohortCaveat(f"Left out, as {labels.name} lists them but the store does not hold them", absent, unjoined=True),
    ]
    return list(map(relabelled, entries)), [caveat for caveat in caveats if caveat.cases]


def _patients_in(labels: Path) -> dict[str, CohortRow]:
    patients = unify_row_spellings(list(read_patient_sheet(labels, SheetColumns()).patients.values()))
    return {canonical_name(patient.case): patient for patient in patients}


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
        old_labels, new_labels = ({canonical_name(entry.label) for entry in some} - {""} for some in (own, now))
        is_other_question = old_labels and old_labels.isdisjoint(new_labels)
        disputed = sorted({old.case for old, new in zip(own, now, strict=True) if old.label != new.label})
        is_correction = changed and not is_other_question and (knows_its_tables or not disputed)
        if is_correction and table.stat().st_mtime_ns > (store / MANIFEST).stat().st_mtime_ns:
            corrected += now
            notices.append(
                f"{table} was corrected since {store} was written, and is followed: {format_cases(changed)}."
            )
            continue
        if disputed and not is_other_question and not relabelling:
            raise InputError(
                f"{store}: has other labels than {table} for {format_cases(disputed)}. "
                "Give --labels the table that has the right ones."
            )
        corrected += own
    return corrected, notices


def _as_listed(entries: list[Entry], table: Path) -> list[Entry]:
    """Return the entries with the case, label, site and fold of their rows. One that has no row stays as it is."""
    is_cohort = not entries[0].labels_from
    try:
        rows = read_cohort(table, labelled=False, check_files=False)[0] if is_cohort else _patients_in(table).values()
    except MissingColumnError:  # another kind of table has taken its name
        return entries
    by_image = {row.image: row for row in rows}
    by_case = {canonical_name(row.case): row for row in rows}

    def listed(entry: Entry) -> Entry:
        if not (row := by_image.get(entry.image) or by_case.get(canonical_name(entry.case))):
            return entry
        now = {
            "case": row.case or entry.case,
            "label": row.label or entry.label,
            "site": row.site or entry.site,
            "fold": row.fold if is_cohort else row.fold or entry.fold,
        }
        changes: dict[str, Any] = {
            key: now[key] for key in now if canonical_name(now[key]) != canonical_name(getattr(entry, key))
        }
        return replace(entry, **changes)

    return list(map(listed, entries))


@dataclass(frozen=True)
class CheckedCohort:
    rows: list[CohortRow]  # without the excluded labels
    classes: Classes
    inspection: Inspection
    stored: StoredCohort | None = None  # if its images are cut already
    covariates: Sequence[Covariate] = ()
    outlined: CohortOutlines | None = None  # if an arm needs it
    caveats: Sequence[CohortCaveat] = ()  # of joining labels and covariates to its cases
    caveat_keys: Sequence[str] = ()  # that came with the covariates

    @property
    def is_encoded(self) -> bool:
        """Its slides are known by their feature files."""
        if self.stored:
            return any(entry.features for entry in self.stored.entries)
        return any(isinstance(source, FeatureSource) for source in self.inspection.sources)

    def folds(self, rows: Sequence[CohortRow], recipe: Recipe) -> Folds:
        """Divide the cases of these rows into folds, leaving out those that have no class."""
        placed = [row for row in rows if row.case and self.classes.includes(row.label)]
        classes = {row.case: self.classes.class_name(row.label) for row in placed}
        return make_folds(classes, placed, recipe.folds, recipe.seed, by_site=recipe.site_folds)


def check_cohort(
    table: Path, recipe: Recipe, mpp: float | None, skip_failed: bool, workers: ThreadPool, features: Path | None = None
) -> CheckedCohort:
    """Read the table and open every slide, or its file in the folder `features`. One error lists every problem."""
    if table.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"{table}: is not a cohort table (.csv, .tsv or .xlsx), nor a store. `wsi-ipf cohort init` makes a table."
        )
    rows, problems = read_cohort(table, check_files=False)
    raise_if_problems(missing_case_problems(rows), table)
    classes, label_problems = recipe.resolve_classes(row.label for row in rows)
    if label_problems:  # go on with every label as a class of its own, to find the other problems too
        found = sorted({row.label for row in rows} - {""})
        others = tuple(label for label in found if not classes.is_positive(label))
        classes = Classes(positive=classes.positive, negative=others)
    excluded = [row for row in rows if row.label and not classes.includes(row.label)]
    rows = [row for row in rows if classes.includes(row.label) or not row.label]
    if features:
        inspection = inspect_feature_files(rows, features, recipe.tiling, mpp, workers, excluded)
        problems += feature_space_problems(inspection.sources)
    elif named := next((row for row in rows if is_feature_file(row.path)), None):
        raise InputError(f"{table}: lists feature files, such as {named.path.name}. Give their folder with --features.")
    else:
        present = [row for row in rows if row.path.exists() and (not row.roi or row.roi.exists())]
        inspection = inspect_images(present, recipe.tiling, mpp, workers)
        inspection.failed += [ImageFailure(row, problem) for row in rows for problem in missing_file_problems([row])]
    cohort = CheckedCohort(rows, classes, inspection)
    problems += label_problems + cohort.folds(rows, recipe).problems
    problems += training_image_problems(inspection, recipe.tiling, skip_failed)
    raise_if_problems(problems, table)
    return cohort


def check_store(path: Path, labels: Path | None, recipe: Recipe, mpp: float | None) -> CheckedCohort:
    """The same of a store, for which no slide is opened."""
    stored = StoredCohort.open(path, labels)
    stored.require_cut_as(recipe.tiling, mpp)
    raise_if_problems(missing_case_problems(stored.entries) + stored.problems, labels or path)
    classes, problems = recipe.resolve_classes(entry.label for entry in stored.entries)
    raise_if_problems(problems, labels or path)
    stored = stored.of_classes(classes)
    cohort = CheckedCohort(stored.rows, classes, Inspection(), stored, caveats=stored.caveats)
    raise_if_problems(cohort.folds(cohort.rows, recipe).problems, labels or path)
    return cohort
