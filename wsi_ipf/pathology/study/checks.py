"""Everything about a study's cohort that can be checked before training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.tables import TABLE_SUFFIXES
from wsi_ipf.core.threads import Workers
from wsi_ipf.experiment.folds import FOLDS_BESIDE_SITES, choose_folds, site_folds
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.cohort.caveats import Caveat
from wsi_ipf.pathology.cohort.covariates import Covariate
from wsi_ipf.pathology.cohort.sources import Failure, Inspection, class_problems, duplicate_problems
from wsi_ipf.pathology.cohort.table import Row, caseless_problems, missing_files, read_cohort
from wsi_ipf.pathology.findings.outlines import Outlined
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store.feature_intake import FeatureSource, is_feature_file, space_problems, take_in_features
from wsi_ipf.pathology.store.intake import take_in
from wsi_ipf.pathology.store.uniformity import mixed_scales
from wsi_ipf.pathology.study.stored_cohort import StoredCohort


@dataclass(frozen=True)
class Cohort:
    rows: list[Row]  # without the excluded labels
    classes: Classes
    inspection: Inspection
    stored: StoredCohort | None = None  # if its images are cut already
    covariates: Sequence[Covariate] = ()
    outlined: Outlined | None = None  # if an arm needs it
    caveats: Sequence[Caveat] = ()  # of joining labels and covariates to its cases
    marks: Sequence[str] = ()  # that came with the covariates

    @property
    def is_encoded(self) -> bool:
        """Its slides are known by their feature files."""
        if self.stored:
            return any(entry.features for entry in self.stored.entries)
        return any(isinstance(source, FeatureSource) for source in self.inspection.sources)

    def folds(self, rows: Sequence[Row], recipe: Recipe) -> tuple[dict[str, str], list[str]]:
        placed = [row for row in rows if row.case and self.classes.includes(row.label)]
        classes = {row.case: self.classes.name_of(row.label) for row in placed}
        if recipe.site_folds:
            folds, problems = site_folds(classes, [(row.case, row.site) for row in placed], recipe.folds)
            if any(row.fold for row in rows):
                problems.append(FOLDS_BESIDE_SITES)
            return folds, problems
        return choose_folds(classes, [(row.case, row.fold) for row in placed], recipe.folds, recipe.seed)


def check_cohort(
    table: Path, recipe: Recipe, mpp: float | None, skip_failed: bool, workers: Workers, features: Path | None = None
) -> Cohort:
    """Read the table and open every slide, or its file in the folder `features`. One error lists every problem."""
    if table.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"{table}: is not a cohort table (.csv, .tsv or .xlsx), nor a store. `wsi-ipf cohort init` makes a table."
        )
    rows, problems = read_cohort(table, check_files=False)
    refuse(caseless_problems(rows), table)
    classes, label_problems = recipe.classes_among(row.label for row in rows)
    if label_problems:  # go on with every label as a class of its own, to find the other problems too
        found = sorted({row.label for row in rows} - {""})
        others = tuple(label for label in found if not classes.is_positive(label))
        classes = Classes(positive=classes.positive, negative=others)
    excluded = [row for row in rows if row.label and not classes.includes(row.label)]
    rows = [row for row in rows if classes.includes(row.label) or not row.label]
    if features:
        inspection = take_in_features(rows, features, recipe.tiling, mpp, workers, excluded)
        problems += space_problems(inspection.sources)
    elif named := next((row for row in rows if is_feature_file(row.path)), None):
        raise InputError(f"{table}: lists feature files, such as {named.path.name}. Give their folder with --features.")
    else:
        present = [row for row in rows if row.path.exists() and (not row.roi or row.roi.exists())]
        inspection = take_in(present, recipe.tiling, mpp, workers)
        inspection.failed += [Failure(row, message) for row in rows for message in missing_files([row])]
    cohort = Cohort(rows, classes, inspection)
    problems += label_problems + duplicate_problems(cohort.inspection.sources) + cohort.folds(rows, recipe)[1]
    problems += class_problems(cohort.inspection, recipe.tiling) + mixed_scales(cohort.inspection.sources)
    if cohort.inspection.failures and not skip_failed:
        problems += [f"{failure} (--skip-failed would leave it out.)" for failure in cohort.inspection.failures]
    refuse(problems, table)
    return cohort


def check_store(path: Path, labels: Path | None, recipe: Recipe, mpp: float | None) -> Cohort:
    """The same of a store, for which no slide is opened."""
    stored = StoredCohort.open(path, labels)
    stored.require_cut_as(recipe.tiling, mpp)
    refuse(caseless_problems(stored.entries) + stored.problems, labels or path)
    classes, problems = recipe.classes_among(entry.label for entry in stored.entries)
    refuse(problems, labels or path)
    stored = stored.of_classes(classes)
    cohort = Cohort(stored.rows, classes, Inspection(), stored, caveats=stored.caveats)
    refuse(cohort.folds(cohort.rows, recipe)[1], labels or path)
    return cohort
