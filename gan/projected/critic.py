"""The critic: a small trained head on each map of the frozen networks, and one on the colours."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gan.families import ProjectedSettings
from gan.layers import channels_last, leaky
from gan.projected.features import MIXED_WIDTHS, Features, Projection, VitFeatures
from gan.training import Setup

SCORED_SIDE = 6  # a head halves its map until it is no larger than this
LARGE_SIDE, COLOUR_SIDE = 24, 16


class Head(nn.Module):
    """Scores each place of a map: a part for any patch, one for its class, and one for how it fits its code."""

    def __init__(self, inputs: int, side: int, widest: int, conditions: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        width = widest * 3 // 8
        while side > SCORED_SIDE:
            overlap = (
                1 if side <= 4 * SCORED_SIDE or layers else 0
            )  # on a large first map it would cost most of the head
            layers += [nn.Conv2d(inputs, width, 2 + 2 * overlap, 2, overlap), leaky()]
            inputs, width, side = width, min(widest, width * 3 // 2), side // 2
        self.layers = nn.Sequential(
            *layers, nn.Conv2d(inputs, widest, 3, padding=1), leaky(), nn.Conv2d(widest, conditions, 1)
        )

    def forward(self, x: Tensor, conditions: Tensor) -> Tensor:
        return (self.layers(x).float() * conditions[..., None, None]).sum(1)


class ProjectedCritic(nn.Module):
    def __init__(self, settings: ProjectedSettings, classes: int, setup: Setup) -> None:
        super().__init__()
        self.classes = classes
        self.features = Features(settings.critic_px, setup.weights).requires_grad_(False)
        self.projection = Projection().requires_grad_(False)
        maps = [(width, settings.critic_px >> level) for level, width in enumerate(MIXED_WIDTHS, 1)]
        maps.append((3, COLOUR_SIDE))
        self.vit: VitFeatures | None = None
        if settings.vit:
            self.vit = VitFeatures(settings.critic_px, setup.second_weights).requires_grad_(False)
            maps += self.vit.shapes
        self.heads = nn.ModuleList(
            Head(width, side, settings.critic_channels, 1 + classes + settings.code_length) for width, side in maps
        )
        self.to(memory_format=torch.channels_last)

    def look(self, images: Tensor) -> list[Tensor]:
        """The frozen half. ImageNet networks care little for tint, so one map is the image itself, reduced."""
        colours = functional.avg_pool2d(images, images.shape[-1] // COLOUR_SIDE)
        maps = [*self.projection(self.features(images)), channels_last(colours)]
        return maps + self.vit(images) if self.vit else maps

    def forward(self, maps: list[Tensor], classes: Tensor, codes: Tensor) -> list[Tensor]:
        of_class = classes[:, None] == torch.arange(self.classes, device=classes.device)
        conditions = torch.cat([torch.ones_like(codes[:, :1]), of_class, codes / codes.shape[1] ** 0.5], 1)
        return [head(x, conditions) for head, x in zip(self.heads, maps, strict=True)]
