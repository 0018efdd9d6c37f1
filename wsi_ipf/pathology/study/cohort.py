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
from wsi_ipf.pathology.store.feature_files import is_feature_file
from wsi_ipf.pathology.store.inspection import (
    FeatureSource,
    feature_space_problems,
    inspect_feature_files,
    inspect_images,
    training_image_problems,
)
from wsi_ipf.pathology.store.uniformity import differing_tile_settings, format_tile_settings
from wsi_ipf.workflow.artifacts import MANIFEST


@dataclass(frozen=True)
class CheckedCohort:
    """A cohort that has passed the checks that need no tiling, with all that was read for them."""

    rows: list[CohortRow]  # without the excluded labels
    classes: Classes
    inspection: Inspection
    stored: "StoredCohort | None" = None  # set if the cohort is a store, whose images are tiled already
    covariates: Sequence[Covariate] = ()
    outlines: CohortOutlines | None = None  # set if an arm needs them
    caveats: Sequence[CohortCaveat] = ()  # of joining labels and covariates to its cases
    caveat_keys: Sequence[str] = ()  # that came with the covariates
    excluded: Sequence[str] = ()  # the case of each image whose label is excluded

    @property
    def has_feature_files(self) -> bool:
        """Whether feature files stand in for the slides' pixels."""
        if self.stored:
            return any(entry.features for entry in self.stored.entries)
        return any(isinstance(source, FeatureSource) for source in self.inspection.sources)

    def folds(self, rows: Sequence[CohortRow], recipe: Recipe) -> Folds:
        """Divide the cases of these rows into folds, leaving out those that have no class."""
        labelled_rows = [row for row in rows if row.case and self.classes.includes(row.label)]
        class_of = {row.case: self.classes.class_name(row.label) for row in labelled_rows}
        return make_folds(class_of, labelled_rows, recipe.folds, recipe.seed, by_site=recipe.site_folds)


def check_cohort(
    table: Path, recipe: Recipe, mpp: float | None, skip_failed: bool, workers: ThreadPool, features: Path | None = None
) -> CheckedCohort:
    """Read a cohort table and open every slide, or its file in the folder `features`.

    Raises:
        InputError: With every problem that was found, so that all can be mended at once.
    """
    if table.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"{table}: is not a cohort table (.csv, .tsv or .xlsx), nor a store. `wsi-ipf cohort init` makes a table."
        )
    rows, problems = read_cohort(table, check_files=False)
    raise_if_problems(missing_case_problems(rows), table)
    classes, label_problems = recipe.resolve_classes(row.label for row in rows)
    if label_problems:  # go on with every label as a class of its own, to find the other problems too
        labels = sorted({row.label for row in rows} - {""})
        others = tuple(label for label in labels if not classes.is_positive(label))
        classes = Classes(positive=classes.positive, negative=others)
    excluded = [row for row in rows if row.label and not classes.includes(row.label)]
    rows = [row for row in rows if classes.includes(row.label) or not row.label]
    if features:
        inspection = inspect_feature_files(rows, features, recipe.tiling, mpp, workers, excluded)
        problems += feature_space_problems(inspection.sources)
    elif feature_row := next((row for row in rows if is_feature_file(row.path)), None):
        raise InputError(
            f"{table}: lists feature files, such as {feature_row.path.name}. Give their folder with --features."
        )
    else:
        present = [row for row in rows if row.path.exists() and (not row.roi or row.roi.exists())]
        inspection = inspect_images(present, recipe.tiling, mpp, workers)
        for row in rows:
            inspection.failed += [ImageFailure(row, problem) for problem in missing_file_problems([row])]
    cohort = CheckedCohort(rows, classes, inspection, excluded=[row.case for row in excluded])
    problems += label_problems + cohort.folds(rows, recipe).problems
    problems += training_image_problems(inspection, recipe.tiling, skip_failed)
    raise_if_problems(problems, table)
    return cohort


def check_store(path: Path, labels: Path | None, recipe: Recipe, mpp: float | None) -> CheckedCohort:
    """Check a store as a study's cohort, under the table `labels` if one is given. No slide is opened."""
    stored = StoredCohort.open(path, labels)
    stored.require_tiled_as(recipe.tiling, mpp)
    raise_if_problems(missing_case_problems(stored.entries) + stored.problems, labels or path)
    classes, problems = recipe.resolve_classes(entry.label for entry in stored.entries)
    raise_if_problems(problems, labels or path)
    images = [*stored.entries, *stored.unread]
    excluded = [entry.case for entry in images if entry.label and not classes.includes(entry.label)]
    stored = stored.select_classes(classes)
    cohort = CheckedCohort(stored.rows, classes, Inspection(), stored, caveats=stored.caveats, excluded=excluded)
    raise_if_problems(cohort.folds(cohort.rows, recipe).problems, labels or path)
    return cohort


@dataclass(frozen=True)
class StoredCohort:
    """A store that serves as a study's cohort, under the labels that this study gives its cases."""

    store: Store
    entries: list[Entry]  # under this study's labels, in the order that tiling its table would give
    unread: list[Entry]  # the images that gave no patches, under the same labels
    notices: list[str]
    caveats: list[CohortCaveat]

    @classmethod
    def open(cls, path: Path, labels: Path | None) -> "StoredCohort":
        """Open a store. `labels` is a table of the cases to use, whose labels, sites and folds replace its own."""
        store = Store.open(path)
        require_real_patches(store.view())
        images, notices = _apply_table_corrections(store, relabelling=bool(labels))
        caveats: list[CohortCaveat] = []
        if labels:
            images, caveats = _relabel(images, labels, path)
        spellings = preferred_spellings(entry.label for entry in images)
        images = [replace(entry, label=spellings[entry.label]) for entry in images]
        entries = [entry for entry in images if entry.part]
        entries.sort(key=lambda entry: (entry.kind != "slide", entry.case, entry.sources))
        return cls(store, entries, [entry for entry in images if not entry.part], notices, caveats)

    def select_classes(self, classes: Classes) -> "StoredCohort":
        """Return the cohort without the cases whose labels are excluded."""
        entries = [entry for entry in self.entries if classes.includes(entry.label)]
        unread = [entry for entry in self.unread if classes.includes(entry.label) or not entry.label]
        return replace(self, entries=entries, unread=unread)

    def as_store(self) -> Store:
        """Return the store's parts with this study's entries."""
        store = self.store
        return Store(store.path, store.size, self.entries, store.inherited, tiling=store.tiling, unread=self.unread)

    @property
    def rows(self) -> list[CohortRow]:
        """The entries as rows of a cohort table."""
        return [_row_from_entry(entry) for entry in self.entries]

    @property
    def problems(self) -> list[Message]:
        """The missing and conflicting labels among the entries."""
        unlabelled = sorted({entry.case for entry in self.entries if not entry.label})
        remedy = "give --labels a table with a `case` and a `label` for each patient to use"
        label_problems = [f"no label is given for {format_cases(unlabelled)}; {remedy}"] if unlabelled else []
        return [*label_problems, *case_problems(self.entries)]

    def require_tiled_as(self, requested: TileSettings, mpp: float | None) -> None:
        """Raise `InputError` if the requested settings differ from those that tiled the store."""
        differing = differing_tile_settings(self.store.tiling, requested, self.entries)
        if names := [name for name in differing if name in requested.key_fields()]:
            raise InputError(
                f"{self.store.path}: is cut already, with {format_tile_settings(self.store.tiling, names)}, "
                f"not {format_tile_settings(requested, names)}. Leave that setting out, or give the cohort table."
            )
        if mpp:
            cause = ("is cut already, so ", TileOption("mpp"), " cannot apply.")
            raise InputError(Problem(self.store.path, cause, remedy="Give the cohort table."))


def _row_from_entry(entry: Entry) -> CohortRow:
    table = Path(entry.table) if entry.table else None
    return CohortRow(
        Path(entry.path or entry.name), entry.case, entry.label, site=entry.site, fold=entry.fold, table=table
    )


def _relabel(entries: list[Entry], labels: Path, store: Path) -> tuple[list[Entry], list[CohortCaveat]]:
    """Return the entries under the table's labels, and caveats about the cases that only one of the two has.

    The entries of a case that the table does not list lose their part, so that they are named as left out.
    """
    patients = _read_patients(labels)
    stored = {canonical_name(entry.case): entry.case for entry in entries}
    unlisted = [case for name, case in stored.items() if name not in patients]
    absent = [patient.case for name, patient in patients.items() if name not in stored]
    if len(unlisted) == len(stored):
        problem = f"it lists no case of {store}, whose ids are such as {entries[0].case}; check its `case`"
        raise_if_problems([problem], labels)
    # A table may list only some cases, or others too. Many left over on both sides are ids that fail to meet.
    if is_large_share(min(len(unlisted), len(absent)), min(len(stored), len(patients))):
        problem = (
            f"it has no row for {format_cases(unlisted)} of {store}, and lists {format_cases(absent)} that are not "
            "there; correct its ids, or delete the rows of other patients"
        )
        raise_if_problems([problem], labels)

    has_folds = any(patient.fold for patient in patients.values())
    labels_from = str(labels.resolve())

    def relabel_entry(entry: Entry) -> Entry:
        row = patients.get(canonical_name(entry.case))
        if not row:
            reason = f"{Path(entry.path or entry.name).name}: {labels.name} has no row for its case."
            return replace(entry, label="", part="", start=0, count=0, reason=reason, labels_from=labels_from)
        site = row.site or entry.site
        fold = row.fold if has_folds else entry.fold
        return replace(entry, label=row.label, site=site, fold=fold, labels_from=labels_from)

    caveats = [
        CohortCaveat(f"Left out, as {labels.name} does not list them", unlisted, unjoined=True),
        CohortCaveat(f"Left out, as {labels.name} lists them but the store does not hold them", absent, unjoined=True),
    ]
    return list(map(relabel_entry, entries)), [caveat for caveat in caveats if caveat.cases]


def _read_patients(labels: Path) -> dict[str, CohortRow]:
    """Read a table of labels, and return its rows by the canonical name of their case."""
    patients = unify_row_spellings(list(read_patient_sheet(labels, SheetColumns()).patients.values()))
    return {canonical_name(patient.case): patient for patient in patients}


def _apply_table_corrections(store: Store, relabelling: bool) -> tuple[list[Entry], list[str]]:
    """Return the store's entries as their tables now have them, and a notice for each table that was corrected.

    Raises:
        InputError: If a table disputes the store's labels without being a later correction, unless `relabelling`.
    """
    # An earlier release did not record `labels_from`, so its labels may never have been the table's.
    knows_its_tables = store.artifact is not None and "labels_from" in store.artifact.details["entries"][0]
    by_table = defaultdict(list)
    for entry in [*store.entries, *store.unread]:
        by_table[entry.labels_from or entry.table].append(entry)

    entries = []
    notices = []
    for name, stored in by_table.items():
        table = Path(name or "")
        current = _update_from_table(stored, table) if table.is_file() else stored
        changed = sorted({new.case for old, new in zip(stored, current, strict=True) if old != new})
        disputed = sorted({old.case for old, new in zip(stored, current, strict=True) if old.label != new.label})
        # A table that now shares no label with the store asks another question, and corrects nothing.
        stored_labels = _distinct_labels(stored)
        is_other_question = stored_labels and stored_labels.isdisjoint(_distinct_labels(current))
        is_correction = changed and not is_other_question and (knows_its_tables or not disputed)
        if is_correction and table.stat().st_mtime_ns > (store.path / MANIFEST).stat().st_mtime_ns:
            entries += current
            notices.append(
                f"{table} was corrected since {store.path} was written, and is followed: {format_cases(changed)}."
            )
        elif disputed and not is_other_question and not relabelling:
            raise InputError(
                f"{store.path}: has other labels than {table} for {format_cases(disputed)}. "
                "Give --labels the table that has the right ones."
            )
        else:
            entries += stored
    return entries, notices


def _distinct_labels(entries: Sequence[Entry]) -> set[str]:
    return {canonical_name(entry.label) for entry in entries} - {""}


def _update_from_table(entries: list[Entry], table: Path) -> list[Entry]:
    """Return the entries with the case, label, site and fold of their rows. One that has no row stays as it is."""
    is_cohort = not entries[0].labels_from
    try:
        if is_cohort:
            rows, _ = read_cohort(table, labelled=False, check_files=False)
        else:
            rows = list(_read_patients(table).values())
    except MissingColumnError:  # another kind of table has taken its name
        return entries
    by_image = {row.image_key: row for row in rows}
    by_case = {canonical_name(row.case): row for row in rows}

    def update_entry(entry: Entry) -> Entry:
        row = by_image.get(entry.image_key) or by_case.get(canonical_name(entry.case))
        if not row:
            return entry
        current = {
            "case": row.case or entry.case,
            "label": row.label or entry.label,
            "site": row.site or entry.site,
            "fold": row.fold if is_cohort else row.fold or entry.fold,
        }
        changes: dict[str, Any] = {
            key: current[key] for key in current if canonical_name(current[key]) != canonical_name(getattr(entry, key))
        }
        return replace(entry, **changes)

    return list(map(update_entry, entries))
