"""`load_model`: a model as a torch module, for the user's own code."""

import textwrap
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from classify.transforms import colour_moments
from wsi_ipf.core.errors import InputError, raise_if_problems
from wsi_ipf.experiment.backbones import check_custom_network
from wsi_ipf.pathology.classifiers.clinical import load_clinical_model
from wsi_ipf.pathology.classifiers.features import mean_over_section
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.predictor import Predictor
from wsi_ipf.pathology.prediction.covariates import PATIENT, read_patient_values
from wsi_ipf.pathology.store.loader import MAX_UPSAMPLING, BatchResizer
from wsi_ipf.pathology.store.section import estimate_coverage

MAX_REPR_CLASS_CHARACTERS = 200


def load_model(path: Path | str) -> "LoadedModel":
    """Load a model as a torch module, on the CPU and in evaluation mode.

    Args:
        path: A model's folder, from `train`, `export` or a study.

    Returns:
        A module from RGB patches to logits, which also has `features` and `case_probabilities`.

    Raises:
        InputError: If the folder holds no model that scores single patches, or its network is not registered.

    Example:
        >>> model = load_model("out/model")
        >>> model.case_probabilities(model.features(images))
    """
    model = SavedModel.open(path)
    check_custom_network(model.job.backbone, model.path, warnings.warn)
    return LoadedModel(model).eval()


class LoadedModel(nn.Module):
    """A module from RGB patches, N x 3 x size x size with values from 0 to 255, to N x classes logits.

    Patches of uint8 are resized as `predict` would. Others, as for gradients, must be `input_px` wide.

    Attributes:
        classes: The names of the classes, in the order of the logits.
        patch_um: The width in microns of the training patches, or None if it is not known.
        input_px: The width in pixels of the images that the network takes.
        encoder: The backbone with its stain normalisation and scaling, or None if the model has none.
        head: The module from bags of features to logits.
    """

    def __init__(self, model: SavedModel) -> None:
        super().__init__()
        predictor = Predictor(model, "cpu")
        self.encoder = predictor.encoder
        self.head = predictor.head
        self.classes = model.job.classes.names
        self.patch_um = model.training.patch_um
        self.input_px = model.job.backbone.encoder.side if model.job.backbone else model.job.side
        self._clinical = load_clinical_model(model)
        self._takes_pixels = not model.training.features
        self._ignores_glass = model.job.ignores_glass and model.training.from_slides
        source = model.job.backbone or model.training.features
        self._backbone_name = source.name if source else "no backbone"
        if self.head.maps_findings:
            raise InputError(f"{model.path}: maps findings across whole slides, not single patches. Use `predict`.")
        if model.job.backbone and not self.encoder:
            raise InputError(f"{model.path}: is one fold's model, and keeps no encoder. Load the study's model folder.")

    def __repr__(self) -> str:
        classes = textwrap.shorten(", ".join(self.classes), MAX_REPR_CLASS_CHARACTERS, placeholder=" ...")
        takes = f"{self.input_px} px" if self._takes_pixels else "feature files"
        return f"LoadedModel({self._backbone_name}; classes {classes}; takes {takes})"

    @property
    def covariates(self) -> list[str]:
        """The names of the covariates that `case_probabilities` needs."""
        return [encoder.name for encoder in self._clinical.regression.codings] if self._clinical else []

    def features(self, images: Tensor) -> Tensor:
        """Encode patches. A model that learned to leave out the glass finds it in each patch alone.

        Args:
            images: RGB patches, N x 3 x size x size, with values from 0 to 255.

        Returns:
            Their features, N x width.

        Raises:
            InputError: If the patches' shape, size or range does not suit the model, or it takes feature files.
        """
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
        if not self.encoder:
            return colour_moments(images)
        if not self._ignores_glass:
            return self.encoder(images)
        patches = images.detach().permute(0, 2, 3, 1).byte().contiguous().cpu().numpy()
        coverage = np.stack([estimate_coverage(patch, self.patch_um, self.encoder.map_side) for patch in patches])
        return mean_over_section(self.encoder.feature_maps(images), torch.from_numpy(coverage).to(images.device))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of each patch alone, N x classes."""
        return self.head.patch_logits(self.features(images))

    @torch.no_grad()
    def case_probabilities(self, features: Tensor, covariates: Mapping[str, object] | None = None) -> dict[str, float]:
        """Score one patient.

        Args:
            features: The features of all the patient's patches, N x width.
            covariates: A value for each of the model's `covariates`. For None, the training cases' mean stands in.

        Returns:
            The probability of each class, by name.

        Raises:
            InputError: If a covariate is absent or unknown to the model, or its value cannot be read.
        """
        values = dict(covariates or {})
        if values.keys() != set(self.covariates):
            raise_if_problems([f"it takes the covariates {self.covariates}, and was given {list(values)}"], "The model")
        logits = self.head(features[None])[0]
        probabilities = logits.double().softmax(0).cpu().numpy()
        if self._clinical:
            parsed = read_patient_values(self._clinical, values)
            probabilities = self._clinical.probabilities(parsed, {PATIENT: probabilities})[PATIENT]
        return dict(zip(self.classes, probabilities.tolist(), strict=True))
