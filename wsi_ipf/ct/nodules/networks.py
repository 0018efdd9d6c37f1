"""Three-slice regions of interest, and the detector and ground-glass networks that classify them."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models import AlexNet, GoogLeNet

from classify.settings import EncoderSettings
from classify.transforms import random_flip_rotate
from wsi_ipf.core.arrays import Floats
from wsi_ipf.ct.base.networks import (
    BinaryClassifier,
    ByteImages,
    TrainingExamples,
    apply_hu_window,
    load_network_weights,
    make_balanced_trainer,
    train_and_save_network,
)
from wsi_ipf.ct.nodules.base import NodulesRecipe
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.workflow.tasks import TaskContext

ROI_PX = 64
ROI_PIXEL_MM = 0.7
WINDOW_HU = (-1024, 300)
SHIFT_MARGIN_MM = 3  # by which a nodule must be wider than two slice intervals to give off-centre examples

DETECTOR_FEATURES = 1024

# The names under which the networks are saved.
DETECTOR_NETWORK = "detector"
GROUND_GLASS_NETWORK = "ground-glass"


def extract_rois(scan: Scan, positions: Floats, shift: int = 0) -> ByteImages:
    """Return N x 3 x 64 x 64 regions, with the slices above, through and below each position as red, green and blue.

    Args:
        scan: The scan.
        positions: The regions' centres, N x 3, in LPS mm.
        shift: The number of slices by which to move the regions up.
    """
    images = np.empty((len(positions), 3, ROI_PX, ROI_PX), np.uint8)
    scale_y, scale_x = ROI_PIXEL_MM / scan.spacing[1:]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for image, (z, y, x) in zip(images, scan.lps_to_index(positions), strict=True):
        left = x - scale_x * (ROI_PX - 1) / 2
        top = y - scale_y * (ROI_PX - 1) / 2
        matrix = np.array([[scale_x, 0, left], [0, scale_y, top]])
        slice_indices = np.clip(round(z) + shift + np.array([1, 0, -1]), 0, len(scan.hu) - 1)
        for channel, index in enumerate(slice_indices):
            hu = cv2.warpAffine(scan.hu[index], matrix, (ROI_PX, ROI_PX), flags=flags, borderMode=cv2.BORDER_REPLICATE)
            image[channel] = apply_hu_window(hu, *WINDOW_HU)  # type: ignore[arg-type]
    return images


def spans_adjacent_slices(diameter_mm: Any, scan: Scan) -> Any:
    """Return whether a nodule, or each of an array, is large enough to give examples from the slices beside it too."""
    return diameter_mm >= 2 * scan.spacing[0] + SHIFT_MARGIN_MM


def augment_rois(images: Tensor) -> Tensor:
    """Randomly reverse the order of the three slices, flip, rotate and shift a batch.

    All classes are shifted alike, so that being well centred does not give an annotated nodule away.
    """
    reverse = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    images = random_flip_rotate(torch.where(reverse, images.flip(1), images))
    shifts = torch.randint(-2, 3, (2,)).tolist()
    return images.roll(shifts, (2, 3))


class CentreIntensities(nn.Module):
    """A fixed shift and scaling of the detector's input, in place of standardisation."""

    def forward(self, images: Tensor) -> Tensor:
        """Map 0 to 255 to about -1 to 3."""
        return images / 64 - 1


def build_detector(name: str, input_px: int) -> BinaryClassifier:
    """Build the detector, "alexnet" or "googlenet", with random weights."""
    if name == "googlenet":
        googlenet = GoogLeNet(DETECTOR_FEATURES, aux_logits=False, init_weights=False)
        trunk = nn.Sequential(CentreIntensities(), googlenet, nn.ReLU())
    else:
        trunk = _make_alexnet_trunk(input_px)
    return BinaryClassifier(trunk, DETECTOR_FEATURES, input_px)


def _make_alexnet_trunk(input_px: int) -> nn.Sequential:
    """Return AlexNet with one dense layer of 1024 units in place of two of 4096, as the image is so small."""
    with torch.device("meta"):
        convolutions = AlexNet().features
        num_features = convolutions(torch.empty(1, 3, input_px, input_px)).numel()
    for layer in convolutions.to_empty(device="cpu"):
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(
        CentreIntensities(),
        convolutions,
        nn.Flatten(),
        nn.Linear(num_features, DETECTOR_FEATURES),
        nn.ReLU(),
        nn.Dropout(0.5),
    )


def train_ground_glass_network(
    examples: TrainingExamples, recipe: NodulesRecipe, context: TaskContext
) -> dict[str, Any]:
    """Train and save the network that tells ground glass from other nodules, and return its `EncoderSettings` dict."""
    encoder = find_backbone(recipe.backbone, recipe.input_px, pretrained=False).settings.encoder
    weights = context.files["weights"] if recipe.pretrained else None
    build_network = partial(BinaryClassifier.from_timm, encoder, weights)
    epoch_size = len(examples.targets)
    make_trainer = make_balanced_trainer(examples, recipe.ground_glass_fit, epoch_size, augment_rois, context.seed)
    train_and_save_network(GROUND_GLASS_NETWORK, build_network, make_trainer, context)
    return asdict(encoder)


def load_ground_glass_network(encoder: EncoderSettings, folder: Path, device: str) -> BinaryClassifier:
    """Load the network that `train_ground_glass_network` saved in a model's folder."""
    return load_network_weights(BinaryClassifier.from_timm(encoder), folder, GROUND_GLASS_NETWORK, device)
