"""The features of every square, from one pass of a frozen backbone over each patch."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from classify.backbones import Encoder, join_tiles, to_feature_maps
from classify.settings import EncoderSettings
from classify.training import autocast_context
from wsi_ipf.core.errors import InputError
from wsi_ipf.pathology.squares.grid import SQUARES_PER_SIDE
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.loader import iter_tiled_batches
from wsi_ipf.workflow.devices import ComputeConfig

MAX_STAGES = 4
MAX_STRIDE = 16  # deeper stages blur small regions, and added nothing
FLOAT16_MAX = float(np.finfo(np.float16).max)


class SquareEncoder:
    """An encoder that averages the feature maps of a few of a backbone's stages over each square.

    Args:
        settings: The backbone and its input size. Unless it has a scale of its own, the size is rounded to one that
            divides evenly into squares.
        weights: The file of the backbone's weights. None leaves them random.
    """

    def __init__(self, settings: EncoderSettings, weights: Path | None = None) -> None:
        self.encoder = Encoder(settings, weights)
        self.size = settings.size if settings.tile_um else _aligned_input_size(self.encoder, settings.size)
        if self.size != settings.size:
            self.encoder = Encoder(replace(settings, size=self.size), weights)
        self._channels_by_stage = _select_stages(self.encoder.backbone, settings.architecture)

    def features(self, view: View, device: str) -> Iterator[NDArray[np.float16]]:
        """Yield batches of features with a row for each square, patch by patch and then row by row."""
        compute = ComputeConfig.for_device(device, self.size)
        compute.to_device(self.encoder).eval()
        for images in iter_tiled_batches(view, self.size, self.encoder.tiles, compute):
            with torch.no_grad(), autocast_context(compute.device, compute.autocast):
                feature_maps = self._pooled_feature_maps(images.contiguous(memory_format=torch.channels_last))
            rows = feature_maps.permute(0, 2, 3, 1).flatten(0, 2)
            yield rows.clamp(-FLOAT16_MAX, FLOAT16_MAX).half().cpu().numpy()

    def _pooled_feature_maps(self, images: Tensor) -> Tensor:
        """Return the stages' feature maps, concatenated: N x C x SQUARES_PER_SIDE x SQUARES_PER_SIDE."""
        pooled: list[Tensor] = []
        tiles = self.encoder.tiles

        def pool_output(stage: nn.Module, inputs: object, output: Tensor) -> None:
            patch_maps = join_tiles(to_feature_maps(output, self._channels_by_stage[stage]), tiles)
            pooled.append(functional.adaptive_avg_pool2d(patch_maps.float(), SQUARES_PER_SIDE))

        hooks = [stage.register_forward_hook(pool_output) for stage in self._channels_by_stage]
        try:
            self.encoder(images)
        finally:
            for hook in hooks:
                hook.remove()
        return torch.cat(pooled, 1)


def _aligned_input_size(encoder: Encoder, size: int) -> int:
    """Return the nearest size at which no pixel is dropped, and no token of a transformer lies across two squares."""
    if not hasattr(encoder.backbone, "patch_embed"):
        return encoder.uncropped_input_size(size)
    step = SQUARES_PER_SIDE * encoder.uncropped_input_size(1)
    return step * max(1, round(size / step))


def _select_stages(backbone: nn.Module, name: str) -> dict[nn.Module, int]:
    """Return evenly spaced stages of those that timm lists, up to the last that is fine enough, with their channels."""
    stages = [stage for stage in getattr(backbone, "feature_info", ()) if stage["reduction"] <= MAX_STRIDE]
    if not stages:
        raise InputError(f"{name} lists no stages in its `feature_info`, so it cannot map findings. Choose another.")
    spacing = max(1, len(stages) // MAX_STAGES)
    selected = stages[::-spacing][:MAX_STAGES]
    return {backbone.get_submodule(stage["module"]): stage["num_chs"] for stage in selected}
