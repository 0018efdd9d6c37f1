"""The clinical values of new cases, for a model that takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from wsi_ipf.core.errors import InputError, Message, Problem, raise_if_problems
from wsi_ipf.core.names import canonical_name, join_names
from wsi_ipf.pathology.classifiers.clinical import ClinicalModel, CovariateEncoder, load_clinical_model
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.cohort import caveats
from wsi_ipf.pathology.cohort.caveats import CohortCaveat
from wsi_ipf.pathology.cohort.covariates import (
    Covariate,
    CovariateCell,
    CovariateColumn,
    find_covariate_columns,
    has_plus_grades,
    parse_covariates,
)
from wsi_ipf.pathology.cohort.inputs import InputPaths, as_paths, find_cohort_table
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.workflow.artifacts import artifact_kind

if TYPE_CHECKING:
    from wsi_ipf.pathology.classifiers.predictor import Scores

PATIENT = "given"  # stands for the id of a patient who has none


@dataclass(frozen=True)
class ClinicalValues:
    """The covariates of new cases. If the model has no `clinical` part, the methods change nothing."""

    clinical: ClinicalModel | None
    covariates: Sequence[Covariate] = ()
    caveats: Sequence[CohortCaveat] = ()  # of joining them to the cases
    caveat_keys: Sequence[str] = ()  # of the results that they come from

    def merge_caveat_keys(self, caveat_keys: Sequence[str]) -> tuple[str, ...]:
        """Return the keys of a run's own caveats, and then those that came with its covariates."""
        return tuple(caveats.deduplicate_caveats([*caveat_keys, *self.caveat_keys]))

    def combine_with_scores(self, tissue_scores: "Scores") -> "Scores":
        """Add the covariates to the scores of cases and slides. A patch keeps its tissue's score."""
        if not self.clinical:
            return tissue_scores
        slides = self.clinical.slide_probabilities(self.covariates, tissue_scores.slides)
        cases = self.clinical.probabilities(self.covariates, tissue_scores.cases)
        return tissue_scores._replace(cases=cases, slides=slides)

    def annotate_cases(self, cases: pd.DataFrame) -> pd.DataFrame:
        """Add columns to the table of cases that name the missing, unusual and doubtful covariates."""
        if not self.clinical:
            return cases
        pairs = list(zip(self.clinical.regression.codings, self.covariates, strict=True))

        def missing(case: str) -> str:
            return ", ".join(covariate.name for covariate in self.covariates if case not in covariate.values)

        def unusual(case: str) -> str:
            known = [(encoder, covariate) for encoder, covariate in pairs if case in covariate.values]
            names = [covariate.name for encoder, covariate in known if not encoder.is_usual(covariate.values[case])]
            return ", ".join(names)

        def in_doubt(case: str) -> str:
            return " ".join(f"{caveat.sentence}." for caveat in self.caveats if case in caveat.cases)

        annotated = cases.assign(
            covariates_missing=cases["case"].map(missing), covariates_unusual=cases["case"].map(unusual)
        )
        if any(caveat.cases for caveat in self.caveats):
            annotated["covariates_in_doubt"] = cases["case"].map(in_doubt)
        return annotated


class ClinicalInput:
    """The columns of covariates that a model needs. They are looked for before anything is tiled."""

    def __init__(self, model: SavedModel, inputs: InputPaths, covariates_from: InputPaths = ()) -> None:
        self.clinical = load_clinical_model(model)
        self.columns: list[CovariateColumn] = []
        if not self.clinical:
            if as_paths(covariates_from):
                raise InputError(f"{model.path}: takes no covariates. Leave out --covariates-from.")
            return
        names = [encoder.name for encoder in self.clinical.regression.codings]
        paths = as_paths(inputs)
        tables = [*filter(None, map(find_cohort_table, paths)), *as_paths(covariates_from)]
        stores = [Store.open(path) for path in paths if artifact_kind(path) == "store"]
        store_tables = {entry.table for store in stores for entry in store.entries}
        tiled_from = sorted(Path(table) for table in store_tables if table and Path(table).is_file())
        if not tables and not tiled_from:
            raise InputError(
                f"{model.path}: needs each patient's {', '.join(names)} beside the slides. "
                "Give a cohort table with those columns, or --covariates-from a table that has them and a `case`."
            )
        self.columns = find_covariate_columns(names, tables, tiled_from)

    def read(self, view: View, scored_against_labels: bool = True, different_patients: bool = False) -> ClinicalValues:
        """Return the covariates of a view's cases.

        Args:
            view: The patches that will be scored.
            scored_against_labels: Whether the scores will be measured, so that the values must be held out too.
            different_patients: Whether a value counts as held out if its model's training case shares only the id.
        """
        if not self.clinical:
            return ClinicalValues(None)
        cases = list(view.by_case())
        if scored_against_labels:
            caveats.require_held_out_values(self.columns, cases, different_patients)
        covariates = _parse_as_in_training(self.clinical, self.columns, cases)
        join_caveats = caveats.missing_row_caveats(self.columns, cases)
        join_caveats += caveats.flagged_row_caveats(self.columns, cases)
        return ClinicalValues(self.clinical, covariates, join_caveats, caveats.inherited_caveats(self.columns, cases))


def read_patient_values(clinical: ClinicalModel, values: Mapping[str, object]) -> list[Covariate]:
    """Read one patient's values from Python, as the cells of a table would be read."""
    texts = {name: "" if value is None else str(value) for name, value in values.items()}
    names = [encoder.name for encoder in clinical.regression.codings]
    columns = [CovariateColumn(name, [CovariateCell(PATIENT, texts[name], "covariates", "")]) for name in names]
    return _parse_as_in_training(clinical, columns, [PATIENT])


def _parse_as_in_training(
    clinical: ClinicalModel, columns: Sequence[CovariateColumn], cases: Sequence[str]
) -> list[Covariate]:
    """Parse the columns with the model's types, and raise `InputError` for what it cannot take."""
    encoders = clinical.regression.codings
    signed = [encoder.name for encoder in encoders if has_plus_grades(encoder.shares)]
    covariates = parse_covariates(columns, cases, {encoder.name: encoder.numeric for encoder in encoders}, signed)
    listed = {cell.case for column in columns for cell in column.cells}
    problems: list[Message] = [
        Problem(f"case {case}", f"case {case} is in no table", "add a row for it", kind="case in no table", inline=True)
        for case in cases
        if canonical_name(case) not in listed
    ]
    for encoder, covariate in zip(encoders, covariates, strict=True):
        problems += _mismatch_problems(encoder, covariate)
    raise_if_problems(problems, "The clinical data")
    return covariates


def _mismatch_problems(encoder: CovariateEncoder, covariate: Covariate) -> list[Message]:
    """Return the ways in which a covariate's unit or categories differ from the training cases'."""
    if encoder.unit and covariate.unit and canonical_name(encoder.unit) != canonical_name(covariate.unit):
        return [f"`{encoder.name}` is in {covariate.unit}, and the model's in {encoder.unit}; convert it"]
    if encoder.numeric:
        return []
    return [
        Problem(
            f"case {case}",
            f"case {case} has `{encoder.name}` {value!r}, and the model knows {join_names(encoder.shares)}",
            "write one of those, or leave it empty",
            kind=f"unknown {encoder.name}",
            inline=True,
        )
        for case, value in covariate.values.items()
        if not encoder.is_usual(value)
    ]
