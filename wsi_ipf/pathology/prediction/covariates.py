"""The clinical values of new cases, for a model that takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.listing import in_a_list
from wsi_ipf.core.names import canonical
from wsi_ipf.pathology.classifiers.clinical.regression import Clinical, Coding, clinical_of
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.pathology.cohort import caveats
from wsi_ipf.pathology.cohort.caveats import Caveat
from wsi_ipf.pathology.cohort.cells import has_signs
from wsi_ipf.pathology.cohort.columns import Cell, Column, find_columns
from wsi_ipf.pathology.cohort.covariates import Covariate, read_covariates
from wsi_ipf.pathology.cohort.inputs import Paths, as_paths, table_of
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.workflow.artifacts import kind_of

if TYPE_CHECKING:
    from wsi_ipf.pathology.classifiers.trained import Scores

PATIENT = "given"  # stands for the id of a patient who has none


@dataclass(frozen=True)
class CaseValues:
    """Without a `clinical` part in the model, it changes nothing."""

    clinical: Clinical | None
    covariates: Sequence[Covariate] = ()
    caveats: Sequence[Caveat] = ()  # of joining them to the cases
    marks: Sequence[str] = ()  # of the results that they come from

    def marks_with(self, own: Sequence[str]) -> tuple[str, ...]:
        """Return a run's own marks, and then those that came with its covariates."""
        return tuple(caveats.merged_marks([*own, *self.marks]))

    def applied_to(self, by_slide: "Scores") -> "Scores":
        """A patch keeps the score of its tissue alone."""
        if not self.clinical:
            return by_slide
        slides = self.clinical.slide_probabilities(self.covariates, by_slide.slides)
        return by_slide._replace(cases=self.clinical.probabilities(self.covariates, by_slide.cases), slides=slides)

    def noted_in(self, cases: pd.DataFrame) -> pd.DataFrame:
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

    def __init__(self, model: Model, inputs: Paths, covariates_from: Paths = ()) -> None:
        self.clinical = clinical_of(model)
        self.columns: list[Column] = []
        if not self.clinical:
            if as_paths(covariates_from):
                raise InputError(f"{model.path}: takes no covariates. Leave out --covariates-from.")
            return
        names, paths = [coding.name for coding in self.clinical.regression.codings], as_paths(inputs)
        tables = [*filter(None, map(table_of, paths)), *as_paths(covariates_from)]
        stored = {entry.table for path in paths if kind_of(path) == "store" for entry in Store.open(path).entries}
        tiled_from = sorted(Path(table) for table in stored if table and Path(table).is_file())
        if not tables and not tiled_from:
            raise InputError(
                f"{model.path}: needs each patient's {', '.join(names)} beside the slides. "
                "Give a cohort table with those columns, or --covariates-from a table that has them and a `case`."
            )
        self.columns = find_columns(names, tables, tiled_from)

    def of(self, view: View, scored_against_labels: bool = True, different_patients: bool = False) -> CaseValues:
        if not self.clinical:
            return CaseValues(None)
        cases = list(view.by_case())
        if scored_against_labels:
            caveats.require_held_out_values(self.columns, cases, different_patients)
        covariates = _read_alike(self.clinical, self.columns, cases)
        found = caveats.unjoined_caveats(self.columns, cases) + caveats.row_caveats(self.columns, cases)
        return CaseValues(self.clinical, covariates, found, caveats.marks_of(self.columns, cases))


def one_patient(clinical: Clinical, values: Mapping[str, object]) -> list[Covariate]:
    """Values from Python, read as the cells of a table would be."""
    texts = {name: "" if value is None else str(value) for name, value in values.items()}
    names = [coding.name for coding in clinical.regression.codings]
    columns = [Column(name, [Cell(PATIENT, texts[name], "covariates", "")]) for name in names]
    return _read_alike(clinical, columns, [PATIENT])


def _read_alike(clinical: Clinical, columns: Sequence[Column], cases: Sequence[str]) -> list[Covariate]:
    codings = clinical.regression.codings
    signed = [coding.name for coding in codings if has_signs(coding.shares)]
    covariates = read_covariates(columns, cases, {coding.name: coding.numeric for coding in codings}, signed)
    listed = {cell.case for column in columns for cell in column.cells}
    problems = [f"case {case} is in no table; add a row for it" for case in cases if canonical(case) not in listed]
    for coding, covariate in zip(codings, covariates, strict=True):
        problems += _differences(coding, covariate)
    refuse(problems, "The clinical data")
    return covariates


def _differences(coding: Coding, covariate: Covariate) -> list[str]:
    """From the way that the training cases had it."""
    if coding.unit and covariate.unit and canonical(coding.unit) != canonical(covariate.unit):
        return [f"`{coding.name}` is in {covariate.unit}, and the model's in {coding.unit}; convert it"]
    if coding.numeric:
        return []
    return [
        f"case {case} has `{coding.name}` {value!r}, and the model knows {in_a_list(coding.shares)}; "
        "write one of those, or leave it empty"
        for case, value in covariate.values.items()
        if not coding.knows(value)
    ]
