"""A timm backbone under the paper's head."""

from pathlib import Path

import timm
import torch
from torch import Tensor, nn

HIDDEN_UNITS = 1024


class PatchClassifier(nn.Module):
    """Takes uint8 RGB images, N x 3 x size x size, and returns logits.

    `weights` is a file of the backbone's pretrained weights; without it they are random.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, backbone: str, size: int, weights: Path | None = None, classes: int = 2) -> None:
        super().__init__()
        config = timm.get_pretrained_cfg(backbone)
        if config is None:
            raise ValueError(f"timm has no pretrained model named {backbone}")
        self.backbone = timm.create_model(
            backbone,
            pretrained=weights is not None,
            pretrained_cfg_overlay={"file": str(weights)} if weights else None,
            num_classes=0,
            **({"img_size": size} if config.fixed_input_size else {}),  # type: ignore[arg-type]
        )
        self.register_buffer("mean", 255 * torch.tensor(config.mean).view(1, 3, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(config.std).view(1, 3, 1, 1))
        with torch.no_grad():  # measured, as VGG's num_features is not what it returns
            features = self.backbone.eval()(torch.zeros(1, 3, size, size)).shape[1]
        self.head = nn.Sequential(nn.Linear(features, HIDDEN_UNITS), nn.ReLU(), nn.Linear(HIDDEN_UNITS, classes))
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone((images - self.mean) / self.deviation)
        # In 16 bits, confident patches would tie.
        with torch.autocast(images.device.type, enabled=False):
            return self.head(features.float())
