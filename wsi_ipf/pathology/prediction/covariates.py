"""The clinical values of new cases, for a model that takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from wsi_ipf.core.errors import InputError, Message, Problem, raise_if_problems
from wsi_ipf.core.listing import join_names
from wsi_ipf.core.names import canonical_name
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
    """Without a `clinical` part in the model, it changes nothing."""

    clinical: ClinicalModel | None
    covariates: Sequence[Covariate] = ()
    caveats: Sequence[CohortCaveat] = ()  # of joining them to the cases
    caveat_keys: Sequence[str] = ()  # of the results that they come from

    def marks_with(self, own: Sequence[str]) -> tuple[str, ...]:
        """Return a run's own marks, and then those that came with its covariates."""
        return tuple(caveats.deduplicate_caveats([*own, *self.caveat_keys]))

    def combine_with_scores(self, by_slide: "Scores") -> "Scores":
        """A patch keeps the score of its tissue alone."""
        if not self.clinical:
            return by_slide
        slides = self.clinical.slide_probabilities(self.covariates, by_slide.slides)
        return by_slide._replace(cases=self.clinical.probabilities(self.covariates, by_slide.cases), slides=slides)

    def annotate_cases(self, cases: pd.DataFrame) -> pd.DataFrame:
        if not self.clinical:
            return cases
        pairs = list(zip(self.clinical.regression.codings, self.covariates, strict=True))

        def missing(case: str) -> str:
            return ", ".join(covariate.name for covariate in self.covariates if case not in covariate.values)

        def unusual(case: str) -> str:
            return ", ".join(
                one.name for coding, one in pairs if case in one.values and not coding.knows(one.values[case])
            )

        def in_doubt(case: str) -> str:
            return " ".join(f"{caveat.sentence}." for caveat in self.caveats if case in caveat.cases)

        noted = cases.assign(
            covariates_missing=cases["case"].map(missing), covariates_unusual=cases["case"].map(unusual)
        )
        if any(caveat.cases for caveat in self.caveats):
            noted["covariates_in_doubt"] = cases["case"].map(in_doubt)
        return noted


class ClinicalInput:
    """The columns that a model needs. They are looked for before anything is tiled."""

    def __init__(self, model: SavedModel, inputs: InputPaths, covariates_from: InputPaths = ()) -> None:
        self.clinical = load_clinical_model(model)
        self.columns: list[CovariateColumn] = []
        if not self.clinical:
            if as_paths(covariates_from):
                raise InputError(f"{model.path}: takes no covariates. Leave out --covariates-from.")
            return
        names, paths = [coding.name for coding in self.clinical.regression.codings], as_paths(inputs)
        tables = [*filter(None, map(find_cohort_table, paths)), *as_paths(covariates_from)]
        stored = {entry.table for path in paths if artifact_kind(path) == "store" for entry in Store.open(path).entries}
        tiled_from = sorted(Path(table) for table in stored if table and Path(table).is_file())
        if not tables and not tiled_from:
            raise InputError(
                f"{model.path}: needs each patient's {', '.join(names)} beside the slides. "
                "Give a cohort table with those columns, or --covariates-from a table that has them and a `case`."
            )
        self.columns = find_covariate_columns(names, tables, tiled_from)

    def of(self, view: View, scored_against_labels: bool = True, different_patients: bool = False) -> ClinicalValues:
        if not self.clinical:
            return ClinicalValues(None)
        cases = list(view.by_case())
        if scored_against_labels:
            caveats.require_held_out_values(self.columns, cases, different_patients)
        covariates = _read_alike(self.clinical, self.columns, cases)
        found = caveats.missing_row_caveats(self.columns, cases) + caveats.flagged_row_caveats(self.columns, cases)
        return ClinicalValues(self.clinical, covariates, found, caveats.inherited_caveats(self.columns, cases))


def read_patient_values(clinical: ClinicalModel, values: Mapping[str, object]) -> list[Covariate]:
    """Values from Python, read as the cells of a table would be."""
    texts = {name: "" if value is None else str(value) for name, value in values.items()}
    names = [coding.name for coding in clinical.regression.codings]
    columns = [CovariateColumn(name, [CovariateCell(PATIENT, texts[name], "covariates", "")]) for name in names]
    return _read_alike(clinical, columns, [PATIENT])


def _read_alike(clinical: ClinicalModel, columns: Sequence[CovariateColumn], cases: Sequence[str]) -> list[Covariate]:
    codings = clinical.regression.codings
    signed = [coding.name for coding in codings if has_plus_grades(coding.shares)]
    covariates = parse_covariates(columns, cases, {coding.name: coding.numeric for coding in codings}, signed)
    listed = {cell.case for column in columns for cell in column.cells}
    problems: list[Message] = [
        Problem(f"case {case}", f"case {case} is in no table", "add a row for it", kind="case in no table", inline=True)
        for case in cases
        if canonical_name(case) not in listed
    ]
    for coding, covariate in zip(codings, covariates, strict=True):
        problems += _differences(coding, covariate)
    raise_if_problems(problems, "The clinical data")
    return covariates


def _differences(coding: CovariateEncoder, covariate: Covariate) -> list[Message]:
    """From the way that the training cases had it."""
    if coding.unit and covariate.unit and canonical_name(coding.unit) != canonical_name(covariate.unit):
        return [f"`{coding.name}` is in {covariate.unit}, and the model's in {coding.unit}; convert it"]
    if coding.numeric:
        return []
    return [
        Problem(
            f"case {case}",
            f"case {case} has `{coding.name}` {value!r}, and the model knows {join_names(coding.shares)}",
            "write one of those, or leave it empty",
            kind=f"unknown {coding.name}",
            inline=True,
        )
        for case, value in covariate.values.items()
        if not coding.knows(value)
    ]
