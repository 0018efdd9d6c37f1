"""The seven networks. They are a reconstruction: the paper's figure with the layer sizes is not available.

No convolution pads, and the dense layer is a convolution too. So a whole plane gives, at every eighth pixel, exactly
what the patch around that pixel would.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsi_ipf.ct.patterns.views import CHANNELS, SIDE, SLAB

PLANES = ("axial", "coronal", "sagittal")
# Each network's views, and whether its first stage also feeds the dense layer.
NETWORKS = {
    "bcnn-2d": (("axial",), False),
    "mstage-2d": (("axial",), True),
    "mcontext-2d": (("axial", "wide"), False),
    "bcnn-2.5d": (PLANES, False),
    "mstage-2.5d": (PLANES, True),
    "bcnn-3d": (("slab",), False),
    "mstage-3d": (("slab",), True),
}
FLAT_NETWORKS = tuple(name for name in NETWORKS if name.endswith("-2d"))
DROPOUT = 0.5


class Standardised(nn.Module):
    """By the mean and deviation of the training patches, which are saved with the weights."""

    moments: Tensor

    def __init__(self, moments: tuple[float, float] = (0, 1)) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor(moments, dtype=torch.float32))

    def forward(self, hu: Tensor) -> Tensor:
        return (hu - self.moments[0]) / self.moments[1]


class SliceConv(nn.Conv2d):
    """A 3 x 3 x 3 convolution of `slices` stacked in the batch, as a 2D one over each run of three."""

    def __init__(self, inputs: int, outputs: int, slices: int) -> None:
        super().__init__(inputs * min(3, slices), outputs, 3)
        self.slices = slices

    def forward(self, x: Tensor) -> Tensor:
        if self.slices > 1:
            x = x.unflatten(0, (self.slices, -1))
            x = torch.cat([x[start : start + self.slices - 2].flatten(0, 1) for start in range(3)], 1)
        return super().forward(x.contiguous(memory_format=torch.channels_last)).relu()


class Branch(nn.Module):
    """LeNet, with each 5 x 5 convolution as two 3 x 3 ones and batch normalisation after pooling."""

    def __init__(self, slices: int, width: int, hidden: int, multistage: bool) -> None:
        super().__init__()
        self.slices = [max(1, slices - 2 * layer) for layer in range(3)]

        def stage(inputs: int, outputs: int, first: int, second: int) -> nn.Sequential:
            pair = SliceConv(inputs, outputs, first), SliceConv(outputs, outputs, second)
            return nn.Sequential(*pair, nn.MaxPool2d(2), nn.BatchNorm2d(outputs))

        self.early, self.late = stage(1, width, *self.slices[:2]), stage(width, 2 * width, self.slices[2], 1)
        self.dense = nn.Conv2d(2 * width, hidden, SIDE // 4 - 3)
        self.skip = nn.Conv2d(width * self.slices[2], hidden, SIDE // 4 - 1) if multistage else None

    def forward(self, planes: Tensor, stride: int = 1) -> Tensor:
        """N x slices x H x W to N x hidden x h x w, for windows `stride` times four pixels apart."""
        early = self.early(planes.transpose(0, 1).flatten(0, 1)[:, None])
        hidden = functional.conv2d(self.late(early), self.dense.weight, self.dense.bias, stride)
        if self.skip:
            pooled = torch.cat(functional.max_pool2d(early, 2).chunk(self.slices[2]), 1)
            hidden = hidden + functional.conv2d(pooled, self.skip.weight, self.skip.bias, stride)
        return hidden


class PatternNetwork(nn.Module):
    """Takes Hounsfield units, N x 10 x 48 x 48."""

    def __init__(self, name: str, width: int, classes: int, moments: tuple[float, float] = (0, 1)) -> None:
        super().__init__()
        (views, multistage), hidden = NETWORKS[name], 8 * width
        self.standardised = Standardised(moments)
        self.branches = nn.ModuleDict({v: Branch(SLAB if v == "slab" else 1, width, hidden, multistage) for v in views})
        self.head = nn.Sequential(nn.ReLU(), nn.Dropout(DROPOUT), nn.Linear(hidden, classes))

    def forward(self, views: Tensor) -> Tensor:
        parts = [branch(self.standardised(views[:, CHANNELS[view]])) for view, branch in self.branches.items()]
        return self.head(torch.stack(parts).sum(0).flatten(1))


def weighted_mean(probabilities: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    return torch.stack([weight * probabilities[name] for name, weight in weights.items()]).sum(0)


def grad_cam(network: PatternNetwork, views: Tensor) -> tuple[Tensor, Tensor]:
    """For a network that has the axial view: each patch's call, and where in the axial plane its support lies."""
    kept: list[Tensor] = []
    with network.get_submodule("branches.axial.late.1").register_forward_hook(lambda _, __, out: kept.append(out)):
        best = network.eval()(views).max(1)
    (slopes,) = torch.autograd.grad(best.values.sum(), kept)
    support = (slopes.mean((2, 3), keepdim=True) * kept[0].detach()).sum(1, keepdim=True).relu()
    # The last convolution's 18 x 18 outputs are centred on the middle 36 pixels.
    support = functional.pad(functional.interpolate(support, scale_factor=2, mode="bilinear"), (6, 6, 6, 6))[:, 0]
    return best.indices.cpu(), (support / support.amax((1, 2), keepdim=True).clamp(1e-12)).cpu()
