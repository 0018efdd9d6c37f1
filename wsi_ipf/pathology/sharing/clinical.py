"""What an export keeps of a clinical model: no mean, category or weight that rests on only a few patients."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wsi_ipf.core.errors import InputError
from wsi_ipf.pathology.classifiers.clinical.regression import Clinical, Coding, Regression
from wsi_ipf.pathology.classifiers.clinical.tasks import CovariateJob
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.workflow.artifacts import Artifact, kind_of
from wsi_ipf.workflow.board import WORK
from wsi_ipf.workflow.folders import KEY_IN_NAME

MIN_PATIENTS = 5


class Suppressed(NamedTuple):
    clinical: Clinical  # what may be exported
    covariates: list[str]  # the names of those that are left out
    categories: list[str]  # those left out of the other covariates, as in `smoking: pipe`


def suppress_small_groups(model: Model, clinical: Clinical) -> Suppressed:
    """Leave out each covariate and category that fewer than `MIN_PATIENTS` training cases stand behind.

    A patient whose categories all stay gets the same score as before, unless a whole covariate goes.
    """
    regression = clinical.regression
    widths = [len(coding.columns(None)) for coding in regression.codings]
    blocks = np.split(np.array(regression.weights), np.cumsum(widths)[:-1], axis=1)  # each is classes x columns
    intercepts = np.array(regression.intercepts)
    codings, weights, covariates, categories = [], [], [], []
    for coding, block in zip(_counted(model, regression.codings), blocks, strict=True):
        assert coding.cases is not None
        if coding.numeric:
            if coding.cases < MIN_PATIENTS:
                covariates.append(coding.name)
                continue
            codings.append(coding)
            weights.append(block)
            continue
        shares = np.array(list(coding.shares.values()))
        counts = np.rint(shares * coding.cases)
        common = counts >= MIN_PATIENTS
        if not common.all() and common.any():
            # Shares sum to 1 and weights to 0, which would give the missing ones away. So centre both again.
            kept_shares = counts[common] / counts[common].sum()
            centre = block[:, common] @ kept_shares
            intercepts = intercepts + centre - block @ shares
            block, shares = block[:, common] - centre[:, None], kept_shares
        if common.sum() < 2:  # one category alone says nothing, except that there was another
            covariates.append(coding.name)
            continue
        kept = [name for name, is_common in zip(coding.shares, common, strict=True) if is_common]
        categories += [f"{coding.name}: {name}" for name in coding.shares if name not in kept]
        changed = {"shares": dict(zip(kept, shares.tolist(), strict=True)), "cases": int(counts[common].sum())}
        codings.append(coding.model_copy(update=changed))
        weights.append(block)
    if not codings:
        raise InputError(
            f"{model.path}: cannot be exported, as what it learned of each covariate ({', '.join(covariates)}) rests "
            f"on fewer than {MIN_PATIENTS} patients. Run its study with other covariates, or with none."
        )
    shared = Regression(codings=codings, weights=np.hstack(weights).tolist(), intercepts=intercepts.tolist())
    return Suppressed(clinical.model_copy(update={"regression": shared}), covariates, categories)


def without_warnings_about(covariates: Sequence[str], evidence: Mapping[str, Any]) -> dict[str, Any]:
    """Return a study's evidence without the warnings that name these covariates."""
    names = [re.compile(rf"(?<!\w){re.escape(name)}(?!\w)") for name in covariates]
    warnings = [warning for warning in evidence["warnings"] if not any(name.search(warning) for name in names)]
    return {**evidence, "warnings": warnings}


def _counted(model: Model, codings: Sequence[Coding]) -> list[Coding]:
    """Return the codings with their numbers of cases. A model that did not record them has them in its study's work."""
    if all(coding.cases is not None for coding in codings):
        return list(codings)
    provenance = model.artifact.provenance
    key = provenance.inputs["covariates"] if provenance else None
    studies = [folder for folder in model.path.resolve().parents if kind_of(folder) == "study"]
    found = [path for study in studies if key for path in (study / WORK).glob(f"*/covariates-{key[:KEY_IN_NAME]}")]
    if not found:
        raise InputError(
            f"{model.path}: does not record how many patients had each covariate, so an export could give one away. "
            "Export the model that lies in its study's folder, beside `work`."
        )
    covariates = Artifact.open(found[0]).settings_as(CovariateJob).covariates
    return [
        coding.model_copy(update={"cases": Coding.of(covariate, model.job.cases or ()).cases})
        for coding, covariate in zip(codings, covariates, strict=True)
    ]
