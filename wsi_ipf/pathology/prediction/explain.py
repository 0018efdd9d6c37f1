"""Why a case got its call: the contributions of patches, findings and covariates, and attribution within a patch."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from classify.attribution import Attributor
from wsi_ipf.core.arrays import Floats
from wsi_ipf.pathology.classifiers.features import encode, token_weights
from wsi_ipf.pathology.classifiers.predictor import Predictor, Scores
from wsi_ipf.pathology.findings.diagnosis import FindingWeights
from wsi_ipf.pathology.prediction.covariates import ClinicalValues
from wsi_ipf.pathology.squares.classifier import NOT_SCORED, SquareLabels, counts_by_patch
from wsi_ipf.pathology.squares.grid import SQUARES_PER_SIDE
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.loader import iter_tiled_batches
from wsi_ipf.pathology.store.section import section_coverage

SHOWN_FOR = 3  # the number of patches that the report shows for a call
SHOWN_AGAINST = 2
TINY = np.finfo(float).tiny


class PatchContribution(NamedTuple):
    """One patch's part in its case's call."""

    position: int  # the patch's index among its case's
    alternative: int  # the class that the patch favours most, besides the call
    log_odds: float  # for the call against the alternative, times the patch's weight in the case


class PatchContributions(NamedTuple):
    """The patches that weigh most in a call, and how many are for and against it."""

    strongest: list[PatchContribution]  # those for the call, and then those against it
    agreeing: int  # the number of all patches that are for the call
    opposing: int


def patch_weights(scores: Scores, case: str) -> Floats:
    """Return each patch's share in its case's score."""
    if case in scores.squares:
        tissue = (scores.squares[case] != NOT_SCORED).sum(1)
        return tissue / max(1, tissue.sum())
    return scores.patch_weights[case]


def patch_contributions(probabilities: Floats, weights: Floats, call: int) -> PatchContributions:
    """Rank a case's patches by their weighted log odds. A patch is against the call if it favours any other class.

    Args:
        probabilities: The class probabilities of each patch, patches x classes.
        weights: Each patch's share in the case's score.
        call: The index of the class that the case was called.
    """
    logits = np.log(np.maximum(probabilities, TINY))
    other_logits = np.where(np.arange(logits.shape[1]) == call, -np.inf, logits)
    log_odds = weights * (logits[:, call] - other_logits.max(1))
    agreeing = int((log_odds > 0).sum())
    opposing = int((log_odds < 0).sum())
    strongest_for = np.argsort(-log_odds, kind="stable")[: min(SHOWN_FOR, agreeing)]
    strongest_against = np.argsort(log_odds, kind="stable")[: min(SHOWN_AGAINST, opposing)]
    strongest = [
        PatchContribution(int(index), int(other_logits[index].argmax()), float(log_odds[index]))
        for index in [*strongest_for, *strongest_against]
    ]
    return PatchContributions(strongest, agreeing, opposing)


class FindingShare(NamedTuple):
    """A finding, with its share of some tissue."""

    name: str
    share: float
    speaks_for: str  # the call of tissue that shows nothing else


@torch.no_grad()
def finding_logits(predictor: Predictor) -> Floats:
    """Return the logits of tissue that shows one finding alone, findings x classes."""
    return predictor.head.patch_logits(torch.eye(predictor.model.training.width)).numpy()


def finding_shares(predictor: Predictor, squares: SquareLabels) -> list[FindingShare]:
    """Return the findings that the squares show, the largest first."""
    model = predictor.model
    names = model.artifact.details_as(FindingWeights).finding_weights
    counts = counts_by_patch([squares], model.training.width).sum(0)
    shares = [
        FindingShare(name, count / counts.sum(), model.job.classes.names[logits.argmax()])
        for name, count, logits in zip(names, counts, finding_logits(predictor), strict=False)
        if count
    ]
    return sorted(shares, key=lambda finding: -finding.share)


class LogOddsTerm(NamedTuple):
    """One of the terms whose sum is the case's log odds for its call against another class."""

    name: str
    value: str
    log_odds: float

    @property
    def factor(self) -> float:
        """The factor by which the term multiplies the odds of the class that it speaks for."""
        return float(np.exp(min(abs(self.log_odds), -np.log(TINY))))


def clinical_terms(
    clinical_values: ClinicalValues, case: str, by_tissue: Floats, call: int, alternative: int
) -> list[LogOddsTerm]:
    """Split a clinical model's log odds for a case into a term for the tissue, each covariate and the intercept.

    Args:
        clinical_values: The model's clinical part, and the cases' covariates.
        case: The case's id.
        by_tissue: The class probabilities that the case's slides alone give.
        call: The index of the class that the case was called.
        alternative: The index of the class that the odds are against.
    """
    assert clinical_values.clinical
    regression = clinical_values.clinical.regression
    weight = clinical_values.clinical.clinical_weight
    coefficients = iter(weight * np.subtract(regression.weights[call], regression.weights[alternative]))
    tissue_logits = np.log(np.maximum(by_tissue, TINY))
    tissue_log_odds = clinical_values.clinical.slide_weight * (tissue_logits[call] - tissue_logits[alternative])
    terms = [LogOddsTerm("The tissue", "", tissue_log_odds)]
    for encoder, covariate in zip(regression.codings, clinical_values.covariates, strict=True):
        value = covariate.values.get(case)
        shown = f"{value:g} {encoder.unit}".strip() if isinstance(value, float) else value or "missing"
        log_odds = sum(column * next(coefficients) for column in encoder.columns(value))
        terms.append(LogOddsTerm(encoder.name, shown, log_odds))
    intercept = weight * (regression.intercepts[call] - regression.intercepts[alternative])
    return [*terms, LogOddsTerm("The starting point, for an average patient", "", intercept)]


class PatchAttribution(NamedTuple):
    """A map of where a patch holds its evidence, and the patch's features. A model may give neither."""

    evidence: Floats | None  # rows x columns: the log odds for the call against the alternative
    features: Tensor | None


class PatchAttributor:
    """The mapper of the evidence within single patches of a `view` that the predictor has scored."""

    def __init__(self, predictor: Predictor, view: View) -> None:
        self._predictor = predictor
        self._view = view

    @property
    def method(self) -> str:
        """The method of attribution, as a key by which the template chooses its wording."""
        if self._predictor.head.maps_findings:
            return "findings"
        if not self._predictor.head.sees_tissue:
            return "count"
        if not self._predictor.encoder:
            return "features" if self._predictor.model.training.features else "colour"
        return "splitting" if self._attributor.uses_cam else "covering"

    def attribute(
        self, patch: View, call: int, alternative: int, squares: SquareLabels | None = None
    ) -> PatchAttribution:
        """Map one patch's log odds for the class `call` against the class `alternative`.

        `squares` are the patch's findings, if the model has mapped them.
        """
        predictor = self._predictor
        if squares is not None:
            logits = finding_logits(predictor)[squares]
            evidence = np.where(squares == NOT_SCORED, 0, logits[:, call] - logits[:, alternative])
            return PatchAttribution(evidence.reshape(SQUARES_PER_SIDE, SQUARES_PER_SIDE), None)
        if not predictor.encoder:
            return PatchAttribution(None, encode(None, predictor.model.job.side, patch, predictor.compute)[0])

        def margin(features: Tensor) -> Tensor:
            logits = predictor.head.patch_logits(features)
            return logits[:, call] - logits[:, alternative]

        weights = None
        if predictor.model.job.ignores_glass:
            weights = token_weights(torch.from_numpy(section_coverage(patch, predictor.encoder.map_side)[0]))
        attribution = self._attributor(self._load_image(patch), margin, weights)
        return PatchAttribution(attribution.evidence.double().numpy(), attribution.features)

    @cached_property
    def _attributor(self) -> Attributor:
        encoder = self._predictor.encoder
        compute = self._predictor.compute
        assert encoder
        network = compute.to_device(encoder).eval()
        return Attributor(network, self._load_image(self._view.take([0])), compute.autocast)

    def _load_image(self, patch: View) -> Tensor:
        """Return a patch as the encoder saw it in scoring."""
        predictor = self._predictor
        assert predictor.encoder
        (image,) = iter_tiled_batches(patch, predictor.model.job.side, predictor.encoder.tiles, predictor.compute)
        return image.contiguous(memory_format=torch.channels_last)
