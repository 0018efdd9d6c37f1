"""The features of every square, from one pass of a frozen backbone over each patch."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from classify.backbones import Encoder, to_feature_maps
from classify.settings import EncoderSettings
from wsi_ipf.core.errors import InputError
from wsi_ipf.pathology.squares.grid import SQUARES_PER_SIDE
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.loader import iter_tiled_batches
from wsi_ipf.workflow.devices import ComputeConfig

STAGES = 4
COARSEST_STRIDE = 16  # deeper stages blur small regions, and added nothing
LARGEST_HALF = float(np.finfo(np.float16).max)


class SquareEncoder:
    """A square's features are the means, over its area, of a few of the backbone's stages."""

    def __init__(self, settings: EncoderSettings, weights: Path | None = None) -> None:
        self.encoder = Encoder(settings, weights)
        self.size = settings.size if settings.tile_um else _fitting_size(self.encoder, settings.size)
        if self.size != settings.size:
            self.encoder = Encoder(replace(settings, size=self.size), weights)
        self._stages = _stages_of(self.encoder.backbone, settings.architecture)

    def features(self, view: View, device: str) -> Iterator[NDArray[np.float16]]:
        """Batch by batch, a row for each square."""
        compute = ComputeConfig.for_device(device, self.size)
        compute.to_device(self.encoder).eval()
        for images in iter_tiled_batches(view, self.size, self.encoder.tiles, compute):
            with torch.no_grad(), torch.autocast(compute.device.type, compute.autocast, compute.autocast is not None):
                maps = self._maps(images.contiguous(memory_format=torch.channels_last))
            yield maps.permute(0, 2, 3, 1).flatten(0, 2).clamp(-LARGEST_HALF, LARGEST_HALF).half().cpu().numpy()

    def _maps(self, images: Tensor) -> Tensor:
        """N x width x ACROSS x ACROSS."""
        maps: list[Tensor] = []
        tiles = self.encoder.tiles

        def keep(stage: nn.Module, inputs: object, output: Tensor) -> None:
            of_tiles = to_feature_maps(output, self._stages[stage]).unflatten(0, (-1, tiles, tiles))
            of_patches = of_tiles.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)
            maps.append(functional.adaptive_avg_pool2d(of_patches.float(), SQUARES_PER_SIDE))

        hooks = [stage.register_forward_hook(keep) for stage in self._stages]
        try:
            self.encoder(images)
        finally:
            for hook in hooks:
                hook.remove()
        return torch.cat(maps, 1)


def _fitting_size(encoder: Encoder, size: int) -> int:
    """The nearest at which no pixel is dropped, and no token of a transformer lies across two squares."""
    if not hasattr(encoder.backbone, "patch_embed"):
        return encoder.uncropped_input_size(size)
    step = SQUARES_PER_SIDE * encoder.uncropped_input_size(1)
    return step * max(1, round(size / step))


def _stages_of(backbone: nn.Module, name: str) -> dict[nn.Module, int]:
    """Each with its channels: evenly spaced among those that timm lists, up to the last that is fine enough."""
    listed = [stage for stage in getattr(backbone, "feature_info", ()) if stage["reduction"] <= COARSEST_STRIDE]
    if not listed:
        raise InputError(f"{name} lists no stages in its `feature_info`, so it cannot map findings. Choose another.")
    chosen = listed[:: -max(1, len(listed) // STAGES)][:STAGES]
    return {backbone.get_submodule(stage["module"]): stage["num_chs"] for stage in chosen}
