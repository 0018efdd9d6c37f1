"""Attribution of an image's score to its parts, by class activation maps (CAM) or by occlusion.

Both methods give exact values, so either can be checked.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from classify.backbones import Encoder, to_feature_maps
from classify.training import autocast_context
from classify.transforms import undo_orientation

MIN_CAM_SIDE = 3  # cells along a side; with fewer, occlusion says more
OCCLUSION_SIDE = 4  # squares along a side
POOLING_TOLERANCE = 0.02  # of the features' norm, which allows for rounding in 16 bits

# From rows of features on the CPU to each row's log odds of one class against another.
LogOddsFunction = Callable[[Tensor], Tensor]


class Attribution(NamedTuple):
    """One image's features, and the evidence that each of its parts gives."""

    features: Tensor
    evidence: Tensor  # rows x columns, in log odds


class Attributor:
    """A maker of attribution maps for one encoder.

    Where the features are a mean over the cells of a feature map, the score is split among those cells, as a class
    activation map does. Otherwise each square of the image in turn is occluded, and the image is scored again.

    Args:
        encoder: The encoder, in evaluation mode on its device.
        example: Any image that the encoder takes, 1 x 3 x side x side, on that device.
        autocast: The dtype of mixed precision, or None for float32.
    """

    def __init__(self, encoder: Encoder, example: Tensor, autocast: torch.dtype | None = None) -> None:
        self._encoder = encoder
        self._example = example
        self._autocast = autocast

    @property
    def uses_cam(self) -> bool:
        """Whether the maps are class activation maps, and not made by occlusion."""
        return self._encoder.tiles * self._cells_across >= MIN_CAM_SIDE

    def __call__(self, image: Tensor, log_odds: LogOddsFunction) -> Attribution:
        """Attribute the log odds of one image, which is shaped like the example, to its parts."""
        if self.uses_cam:
            return self._attribute_by_cam(image, log_odds)
        return self._attribute_by_occlusion(image, log_odds)

    def _attribute_by_cam(self, image: Tensor, log_odds: LogOddsFunction) -> Attribution:
        """Give each cell the score of an image that is all like it, so that their mean is the image's own score.

        A head with hidden units is linearised around the image's features.
        """
        cells = self._cell_features(image).cpu()
        features = cells.mean((0, 1))
        with torch.enable_grad():
            inputs = features[None].clone().requires_grad_()
            score = log_odds(inputs)[0]
            (gradient,) = torch.autograd.grad(score, inputs)
        return Attribution(features, evidence=score.detach() + (cells - features) @ gradient[0])

    @torch.no_grad()
    def _attribute_by_occlusion(self, image: Tensor, log_odds: LogOddsFunction) -> Attribution:
        """Give each square the fall in the score when it is filled with the image's median colour."""
        copies = image.float().repeat(1 + OCCLUSION_SIDE**2, 1, 1, 1)  # the first stays whole
        edges = [image.shape[-1] * index // OCCLUSION_SIDE for index in range(OCCLUSION_SIDE + 1)]
        median_colour = copies[0].flatten(1).quantile(0.5, dim=1)[:, None, None]
        for occluded, (row, column) in zip(copies[1:], product(range(OCCLUSION_SIDE), repeat=2), strict=True):
            occluded[:, edges[row] : edges[row + 1], edges[column] : edges[column + 1]] = median_colour
        with self._mixed_precision():
            features = self._encoder(copies.contiguous(memory_format=torch.channels_last)).cpu()
        scores = log_odds(features)
        return Attribution(features[0], evidence=(scores[0] - scores[1:]).view(OCCLUSION_SIDE, OCCLUSION_SIDE))

    @torch.no_grad()
    def _cell_features(self, image: Tensor) -> Tensor:
        """Return rows x columns x width: the last feature map of every tile, averaged over the views."""
        encoder = self._encoder
        views = []
        with self._mixed_precision():
            for orientation, batch in enumerate(encoder.backbone_batches(image)):
                if self._cells_across > 1:
                    cells = self._last_feature_map(batch)
                    assert cells is not None
                else:
                    cells = encoder.backbone_features(batch)[..., None, None]
                views.append(undo_orientation(cells, orientation))
        by_tile = torch.stack(views).mean(0).unflatten(0, (encoder.tiles, encoder.tiles))
        return by_tile.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)

    @cached_property
    def _cells_across(self) -> int:
        """The side of the backbone's last feature map, if the features prove to be that map's mean, and otherwise 1."""
        with torch.no_grad(), self._mixed_precision():
            first_input = next(self._encoder.backbone_batches(self._example))[:1]
            cells = self._last_feature_map(first_input)
            features = self._encoder.backbone_features(first_input)
        if cells is None or cells.shape[1] != features.shape[1] or cells.shape[2] != cells.shape[3]:
            return 1
        is_average_pooled = (cells.mean((2, 3)) - features).norm() <= POOLING_TOLERANCE * features.norm()
        return cells.shape[2] if is_average_pooled else 1

    def _last_feature_map(self, batch: Tensor) -> Tensor | None:
        """Return the backbone's output before pooling, N x C x H x W, or None if it offers none."""
        backbone = self._encoder.backbone
        forward_features = getattr(backbone, "forward_features", backbone)  # a user's network need not have it
        output = forward_features(batch)
        if isinstance(output, Tensor) and output.ndim in (3, 4):
            return to_feature_maps(output.float(), self._encoder.width)
        return None

    def _mixed_precision(self) -> torch.autocast:
        return autocast_context(self._example.device, self._autocast)
