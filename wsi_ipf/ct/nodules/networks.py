"""Three-slice regions of interest, and the detector and ground-glass networks that classify them."""

from dataclasses import asdict
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models import AlexNet, GoogLeNet

from classify.transforms import random_flip_rotate
from wsi_ipf.core.arrays import Floats
from wsi_ipf.ct.base.networks import (
    BinaryClassifier,
    ByteImages,
    TrainingExamples,
    apply_hu_window,
    make_balanced_trainer,
    train_and_save_network,
)
from wsi_ipf.ct.nodules.settings import NodulesRecipe
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.workflow.tasks import TaskContext

ROI_PX, PIXEL_MM, WINDOW_HU = 64, 0.7, (-1024, 300)
WIDTH = 1024

GROUND_GLASS_NETWORK = "ground-glass"
SHIFTED_FROM_MM = 3


def extract_rois(scan: Scan, positions: Floats, shift: int = 0) -> ByteImages:
    """N x 3 x 64 x 64: the slices above, through and below each position as red, green and blue."""
    images, (down, across) = np.empty((len(positions), 3, ROI_PX, ROI_PX), np.uint8), PIXEL_MM / scan.spacing[1:]
    for image, (z, y, x) in zip(images, scan.lps_to_index(positions), strict=True):
        matrix = np.array([[across, 0, x - across * (ROI_PX - 1) / 2], [0, down, y - down * (ROI_PX - 1) / 2]])
        for channel, plane in enumerate(np.clip(round(z) + shift + np.array([1, 0, -1]), 0, len(scan.hu) - 1)):
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            hu = cv2.warpAffine(scan.hu[plane], matrix, (ROI_PX, ROI_PX), flags=flags, borderMode=cv2.BORDER_REPLICATE)
            image[channel] = apply_hu_window(hu, *WINDOW_HU)  # type: ignore[arg-type]
    return images


class CentreIntensities(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images / 64 - 1


def build_detector(name: str, side: int) -> BinaryClassifier:
    """From random weights. AlexNet's two dense layers of 4096 units are one of 1024, for so small an image."""
    if name == "googlenet":
        return BinaryClassifier(
            nn.Sequential(CentreIntensities(), GoogLeNet(WIDTH, aux_logits=False, init_weights=False), nn.ReLU()),
            WIDTH,
            side,
        )
    with torch.device("meta"):
        convolutions = AlexNet().features
        inputs = convolutions(torch.empty(1, 3, side, side)).numel()
    for layer in convolutions.to_empty(device="cpu"):
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
    dense = nn.Flatten(), nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Dropout(0.5)
    return BinaryClassifier(nn.Sequential(CentreIntensities(), convolutions, *dense), WIDTH, side)


def augment_rois(images: Tensor) -> Tensor:
    """Also upside down, and shifted alike, so that being well centred does not give a marked nodule away."""
    images = torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(1), images)
    return random_flip_rotate(images).roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3))


def spans_adjacent_slices(diameter_mm: Any, scan: Scan) -> Any:
    """Such a nodule also gives examples from the slices beside its centre."""
    return diameter_mm >= 2 * scan.spacing[0] + SHIFTED_FROM_MM


def train_ground_glass_network(
    examples: TrainingExamples, recipe: NodulesRecipe, context: TaskContext
) -> dict[str, Any]:
    """Saves the network, and returns what it takes to build it again."""
    encoder = find_backbone(recipe.backbone, recipe.input_px, False).settings.encoder
    trainer = make_balanced_trainer(
        examples, recipe.ground_glass_fit, len(examples.targets), augment_rois, context.seed
    )
    weights = context.files["weights"] if recipe.pretrained else None
    train_and_save_network(
        GROUND_GLASS_NETWORK, partial(BinaryClassifier.from_timm, encoder, weights), trainer, context
    )
    return asdict(encoder)
