"""Attribution of an image's score to its parts, by class activation maps (CAM) or by occlusion.

Both methods give exact values, so either can be checked.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from classify.backbones import Encoder
from classify.training import autocast_context

MIN_CAM_SIDE = 3  # cells along a side; with fewer, occlusion says more
OCCLUSION_SIDE = 4  # squares along a side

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
        return self._encoder.map_side >= MIN_CAM_SIDE

    def __call__(self, image: Tensor, log_odds: LogOddsFunction, coverage: Tensor | None = None) -> Attribution:
        """Attribute the log odds of one image, which is shaped like the example, to its parts.

        `coverage` weighs each cell of the feature map by its tissue, for a model in which glass does not vote.
        """
        if self.uses_cam:
            return self._attribute_by_cam(image, log_odds, coverage)
        return self._attribute_by_occlusion(image, log_odds)

    def _attribute_by_cam(self, image: Tensor, log_odds: LogOddsFunction, coverage: Tensor | None) -> Attribution:
        """Give each cell the score of an image that is all like it, so that their mean is the image's own score.

        A head with hidden units is linearised around the image's features.
        """
        with torch.no_grad(), self._mixed_precision():
            cells = self._encoder.feature_maps(image)[0].permute(1, 2, 0).cpu()
        weights = torch.ones(cells.shape[:2]) if coverage is None else coverage
        features = (cells * weights[..., None]).sum((0, 1)) / weights.sum()
        with torch.enable_grad():
            inputs = features[None].clone().requires_grad_()
            score = log_odds(inputs)[0]
            (gradient,) = torch.autograd.grad(score, inputs)
        return Attribution(features, evidence=weights * (score.detach() + (cells - features) @ gradient[0]))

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

    def _mixed_precision(self) -> torch.autocast:
        return autocast_context(self._example.device, self._autocast)
