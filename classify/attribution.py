"""Which parts of an image moved its score. Both methods give exact figures, so either can be checked."""

from collections.abc import Callable
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from classify.backbones import Encoder, to_feature_maps
from classify.transforms import undo_orientation

LEAST_ACROSS = 3  # parts along a side; with fewer, covering says more
COVERED_ACROSS = 4
ROUNDING = 0.02  # of the features' length, which allows for 16 bits

LogOddsFunction = Callable[
    [Tensor], Tensor
]  # the log odds of one class against another, for each row of features on the CPU


class Attribution(NamedTuple):
    features: Tensor  # of the image
    evidence: Tensor  # rows x columns, in log odds


class Attributor:
    """For an encoder in evaluation mode on its device. `example` is any image that it takes, 1 x 3 x side x side.

    Where the features are a mean over the parts of the image, the score is split among those parts, as a class
    activation map does. Otherwise each square in turn is covered, and the image is scored again.
    """

    def __init__(self, encoder: Encoder, example: Tensor, autocast: torch.dtype | None = None) -> None:
        self._encoder, self._example, self._autocast = encoder, example, autocast

    @property
    def uses_cam(self) -> bool:
        return self._encoder.tiles * self._cells_across >= LEAST_ACROSS

    def __call__(self, image: Tensor, margin: LogOddsFunction) -> Attribution:
        return self._by_splitting(image, margin) if self.uses_cam else self._by_covering(image, margin)

    def _by_splitting(self, image: Tensor, margin: LogOddsFunction) -> Attribution:
        """A part's evidence is the score of an image that is all like it. Their mean is the image's own score.

        A head with hidden units is taken as the linear function that it is around the image's features.
        """
        parts = self._parts(image).cpu()
        features = parts.mean((0, 1))
        with torch.enable_grad():
            score = margin(tracked := features[None].clone().requires_grad_())[0]
            (slopes,) = torch.autograd.grad(score, tracked)
        return Attribution(features, score.detach() + (parts - features) @ slopes[0])

    @torch.no_grad()
    def _by_covering(self, image: Tensor, margin: LogOddsFunction) -> Attribution:
        """A square's evidence is how far the score falls when the square is filled with the image's median colour."""
        copies = image.float().repeat(1 + COVERED_ACROSS**2, 1, 1, 1)
        edges = [image.shape[-1] * step // COVERED_ACROSS for step in range(COVERED_ACROSS + 1)]
        colour = copies[0].flatten(1).quantile(0.5, dim=1)[:, None, None]
        for copy, (row, column) in zip(copies[1:], product(range(COVERED_ACROSS), repeat=2), strict=True):
            copy[:, edges[row] : edges[row + 1], edges[column] : edges[column + 1]] = colour
        with self._precision():
            features = self._encoder(copies.contiguous(memory_format=torch.channels_last)).cpu()
        scores = margin(features)
        return Attribution(features[0], (scores[0] - scores[1:]).view(COVERED_ACROSS, COVERED_ACROSS))

    @torch.no_grad()
    def _parts(self, image: Tensor) -> Tensor:
        """Rows x columns x width: the cells of the last feature map, in every tile and averaged over the views."""
        encoder, views = self._encoder, []
        with self._precision():
            for number, batch in enumerate(encoder.backbone_batches(image)):
                cells = (
                    self._last_map(batch)
                    if self._cells_across > 1
                    else encoder.backbone_features(batch)[..., None, None]
                )
                assert cells is not None
                views.append(undo_orientation(cells, number))
        by_tile = torch.stack(views).mean(0).unflatten(0, (encoder.tiles, encoder.tiles))
        return by_tile.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)

    @cached_property
    def _cells_across(self) -> int:
        """Of the backbone's last map, if its features prove to be that map's mean, and otherwise 1."""
        with torch.no_grad(), self._precision():
            one = next(self._encoder.backbone_batches(self._example))[:1]
            cells, features = self._last_map(one), self._encoder.backbone_features(one)
        if cells is None or cells.shape[1] != features.shape[1] or cells.shape[2] != cells.shape[3]:
            return 1
        return cells.shape[2] if (cells.mean((2, 3)) - features).norm() <= ROUNDING * features.norm() else 1

    def _last_map(self, batch: Tensor) -> Tensor | None:
        backbone = self._encoder.backbone
        output = getattr(backbone, "forward_features", backbone)(batch)  # a user's network need not have it
        is_map = isinstance(output, Tensor) and output.ndim in (3, 4)
        return to_feature_maps(output.float(), self._encoder.width) if is_map else None

    def _precision(self) -> torch.autocast:
        return torch.autocast(self._example.device.type, self._autocast, enabled=self._autocast is not None)
