"""A timm backbone, alone or under the paper's head."""

from pathlib import Path

import timm
import torch
from torch import Tensor, nn

HIDDEN_UNITS = 1024


class Encoder(nn.Module):
    """Takes RGB images of 0 to 255, N x 3 x size x size, and returns features.

    `weights` is a file of the backbone's pretrained weights; without it they are random.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, backbone: str, size: int, weights: Path | None = None) -> None:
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
            self.width = self.backbone.eval()(torch.zeros(1, 3, size, size)).shape[1]
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone((images - self.mean) / self.deviation).float()


class PatchClassifier(nn.Module):
    def __init__(self, encoder: Encoder, classes: int = 2) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Sequential(nn.Linear(encoder.width, HIDDEN_UNITS), nn.ReLU(), nn.Linear(HIDDEN_UNITS, classes))

    def forward(self, images: Tensor) -> Tensor:
        features = self.encoder(images)
        # In 16 bits, confident patches would tie.
        with torch.autocast(images.device.type, enabled=False):
            return self.head(features)
