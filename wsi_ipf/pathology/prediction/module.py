"""`load_model`: a model as a torch module, for the user's own code."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from classify.transforms import colour_moments
from wsi_ipf.core.errors import InputError, raise_if_problems
from wsi_ipf.experiment.backbones import check_custom_network
from wsi_ipf.pathology.classifiers.clinical import load_clinical_model
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.predictor import Predictor
from wsi_ipf.pathology.prediction.covariates import PATIENT, read_patient_values
from wsi_ipf.pathology.store.loader import MAX_UPSAMPLING, BatchResizer


def load_model(path: Path | str) -> "LoadedModel":
    """From `train`, `export` or a study. It is on the CPU, and in evaluation mode."""
    model = SavedModel.open(path)
    check_custom_network(model.job.backbone, model.path, warnings.warn)
    return LoadedModel(model).eval()


class LoadedModel(nn.Module):
    """Takes RGB patches of 0 to 255, N x 3 x size x size, and returns the logits of `classes`.

    Patches of uint8 are resized as `predict` would. Others, as for gradients, must be `input_px` wide.
    """

    def __init__(self, model: SavedModel) -> None:
        super().__init__()
        trained = Predictor(model, "cpu")
        self.encoder, self.head = trained.encoder, trained.head
        self.classes, self.patch_um = model.job.classes.names, model.training.patch_um
        self.input_px = model.job.backbone.encoder.side if model.job.backbone else model.job.side
        self._clinical = load_clinical_model(model)
        self._takes_pixels = not model.training.features
        if self.head.maps_findings:
            raise InputError(f"{model.path}: maps findings across whole slides, not single patches. Use `predict`.")
        if model.job.backbone and not self.encoder:
            raise InputError(f"{model.path}: is one fold's model, and keeps no encoder. Load the study's model folder.")

    @property
    def covariates(self) -> list[str]:
        return [coding.name for coding in self._clinical.regression.codings] if self._clinical else []

    def features(self, images: Tensor) -> Tensor:
        """N x width."""
        if not self._takes_pixels:
            raise InputError("The model was fitted to feature files. Give their features to case_probabilities.")
        if images.ndim != 4 or images.shape[1] != 3 or images.shape[2] != images.shape[3]:
            raise InputError(f"Patches must be N x 3 x size x size, as view.dataset() gives, not {list(images.shape)}.")
        if self.encoder and self.encoder.tiles > 1 and images.shape[-1] * MAX_UPSAMPLING < self.input_px:
            raise InputError(
                f"The model takes {self.input_px} px across a patch, and these have only {images.shape[-1]}. "
                f"Tile the slides with --size {self.input_px}, or use `predict`, which reads the detail from them."
            )
        if images.dtype == torch.uint8:
            images = BatchResizer(images.shape[-1], self.input_px, images.device)(images)
        elif images.shape[-1] != self.input_px or 0 < images.max() <= 1 or images.min() < 0:
            raise InputError(f"Give patches as uint8, or else {self.input_px} px wide with values from 0 to 255.")
        return self.encoder(images) if self.encoder else colour_moments(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.head.patch_logits(self.features(images))

    @torch.no_grad()
    def case_probabilities(self, features: Tensor, covariates: Mapping[str, object] | None = None) -> dict[str, float]:
        """By class, from the features of all a patient's patches. A covariate that is None is filled in."""
        given = dict(covariates or {})
        if given.keys() != set(self.covariates):
            raise_if_problems([f"it takes the covariates {self.covariates}, and was given {list(given)}"], "The model")
        probabilities = self.head(features[None])[0].double().softmax(0).cpu().numpy()
        if self._clinical:
            values = read_patient_values(self._clinical, given)
            (probabilities,) = self._clinical.probabilities(values, {PATIENT: probabilities}).values()
        return dict(zip(self.classes, probabilities.tolist(), strict=True))
