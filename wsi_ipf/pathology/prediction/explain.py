"""Why a case got its call: the contributions of patches, findings and covariates, and attribution within a patch."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from classify.attribution import Attributor
from wsi_ipf.core.arrays import Floats
from wsi_ipf.pathology.classifiers.features import encode
from wsi_ipf.pathology.classifiers.predictor import Predictor, Scores
from wsi_ipf.pathology.findings.diagnosis import FindingWeights
from wsi_ipf.pathology.prediction.covariates import ClinicalValues
from wsi_ipf.pathology.squares.classifier import NOT_SCORED, SquareLabels, counts_by_patch
from wsi_ipf.pathology.squares.grid import SQUARES_PER_SIDE
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.loader import iter_tiled_batches

SHOWN_FOR, SHOWN_AGAINST = 3, 2
TINY = np.finfo(float).tiny


class PatchContribution(NamedTuple):
    number: int  # of the patch, among its case's
    rival: int  # the class that the patch favours most, besides the call
    pull: float  # its log odds for the call against the rival, times its weight in the case


class PatchContributions(NamedTuple):
    strongest: list[PatchContribution]  # those for the call, and then those against it
    agreeing: int
    opposing: int


def patch_weights(scores: Scores, case: str, patches: int) -> Floats:
    """Each patch's share in its case's score."""
    if case in scores.squares:
        tissue = (scores.squares[case] != NOT_SCORED).sum(1)
        return tissue / max(1, tissue.sum())
    return scores.attention.get(case, np.full(patches, 1 / patches))


def patch_contributions(probabilities: Floats, weights: Floats, call: int) -> PatchContributions:
    """From a row of class probabilities for each patch. A patch is against the call if it favours any other class."""
    logits = np.log(np.maximum(probabilities, TINY))
    others = np.where(np.arange(logits.shape[1]) == call, -np.inf, logits)
    pulls = weights * (logits[:, call] - others.max(1))
    agreeing, opposing = int((pulls > 0).sum()), int((pulls < 0).sum())
    chosen = [
        *np.argsort(-pulls, kind="stable")[: min(SHOWN_FOR, agreeing)],
        *np.argsort(pulls, kind="stable")[: min(SHOWN_AGAINST, opposing)],
    ]
    return PatchContributions(
        [PatchContribution(int(n), int(others[n].argmax()), float(pulls[n])) for n in chosen], agreeing, opposing
    )


class FindingShare(NamedTuple):
    name: str
    share: float
    speaks_for: str  # the call of tissue that shows nothing else


@torch.no_grad()
def finding_logits(trained: Predictor) -> Floats:
    """A row for each finding: the logits of tissue that shows nothing else."""
    return trained.head.patch_logits(torch.eye(trained.model.training.width)).numpy()


def finding_shares(trained: Predictor, squares: SquareLabels) -> list[FindingShare]:
    """Those that the squares show, the largest first."""
    model = trained.model
    names = model.artifact.details_as(FindingWeights).finding_weights
    counts = counts_by_patch([squares], model.training.width).sum(0)
    found = [
        FindingShare(name, count / counts.sum(), model.job.classes.names[logits.argmax()])
        for name, count, logits in zip(names, counts, finding_logits(trained), strict=False)
        if count
    ]
    return sorted(found, key=lambda finding: -finding.share)


class LogOddsTerm(NamedTuple):
    """One of the terms whose sum is the case's log odds for its call against another class."""

    name: str
    value: str
    log_odds: float

    @property
    def factor(self) -> float:
        """By which it multiplies the odds of the class that it speaks for."""
        return float(np.exp(min(abs(self.log_odds), -np.log(TINY))))


def clinical_terms(values: ClinicalValues, case: str, by_tissue: Floats, call: int, rival: int) -> list[LogOddsTerm]:
    """`by_tissue` are the class probabilities that the case's slides alone give."""
    assert values.clinical
    regression, weight = values.clinical.regression, values.clinical.clinical_weight
    slopes = iter(weight * np.subtract(regression.weights[call], regression.weights[rival]))
    tissue = np.log(np.maximum(by_tissue, TINY))
    terms = [LogOddsTerm("The tissue", "", values.clinical.slide_weight * (tissue[call] - tissue[rival]))]
    for coding, covariate in zip(regression.codings, values.covariates, strict=True):
        value = covariate.values.get(case)
        shown = f"{value:g} {coding.unit}".strip() if isinstance(value, float) else value or "missing"
        terms.append(LogOddsTerm(coding.name, shown, sum(column * next(slopes) for column in coding.columns(value))))
    start = weight * (regression.intercepts[call] - regression.intercepts[rival])
    return [*terms, LogOddsTerm("The starting point, for an average patient", "", start)]


class PatchAttribution(NamedTuple):
    evidence: Floats | None  # rows x columns: the log odds for the call against the rival
    features: Tensor | None


class PatchAttributor:
    """`view` holds the patches that the model has scored."""

    def __init__(self, trained: Predictor, view: View) -> None:
        self._trained, self._view = trained, view

    @property
    def method(self) -> str:
        """A key to the page's words for it."""
        if self._trained.head.maps_findings:
            return "findings"
        if not self._trained.head.sees_tissue:
            return "count"
        if not self._trained.encoder:
            return "features" if self._trained.model.training.features else "colour"
        return "splitting" if self._attributor.uses_cam else "covering"

    def at(self, patch: View, call: int, rival: int, squares: SquareLabels | None = None) -> PatchAttribution:
        """`squares` are the patch's findings, where the model has mapped them."""
        trained = self._trained
        if squares is not None:
            logits = finding_logits(trained)[squares]
            evidence = np.where(squares == NOT_SCORED, 0, logits[:, call] - logits[:, rival])
            return PatchAttribution(evidence.reshape(SQUARES_PER_SIDE, SQUARES_PER_SIDE), None)
        if not trained.encoder:
            return PatchAttribution(
                None, encode(None, trained.model.job.side, patch, trained.compute, lambda done, total: None)[0]
            )

        def margin(features: Tensor) -> Tensor:
            logits = trained.head.patch_logits(features)
            return logits[:, call] - logits[:, rival]

        found = self._attributor(self._image(patch), margin)
        return PatchAttribution(found.evidence.double().numpy(), found.features)

    @cached_property
    def _attributor(self) -> Attributor:
        encoder, compute = self._trained.encoder, self._trained.compute
        assert encoder
        return Attributor(compute.to_device(encoder).eval(), self._image(self._view.take([0])), compute.autocast)

    def _image(self, patch: View) -> Tensor:
        """As it was scored."""
        trained = self._trained
        assert trained.encoder
        (image,) = iter_tiled_batches(patch, trained.model.job.side, trained.encoder.tiles, trained.compute)
        return image.contiguous(memory_format=torch.channels_last)
