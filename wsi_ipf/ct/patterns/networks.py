"""The seven networks. They are a reconstruction: the paper's figure with the layer sizes is not available.

No convolution pads, and the dense layer is a convolution too. So a whole plane gives, at every eighth pixel, exactly
what the patch around that pixel would.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import GoogLeNet, vgg

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.workflow.devices import ComputeConfig

VIEW_PX, STORED_VIEW_PX, SLAB_SLICES = 48, 64, 7  # training patches are stored wider, to be turned and shifted
# A point's channels: seven axial slices, the coronal and sagittal planes, and an axial plane twice as wide.
VIEW_CHANNELS = {
    "slab": slice(0, 7),
    "axial": slice(3, 4),
    "coronal": slice(7, 8),
    "sagittal": slice(8, 9),
    "wide": slice(9, 10),
}
VIEW_NORMAL_AXES = {"coronal": 1, "sagittal": 2}  # the axis that a view looks along, if not z
SPONGE_BELOW_HU = -200  # denser voxels are vessels and chest wall, which breathing does not thin

PLANES = ("axial", "coronal", "sagittal")
# Each network's views, and whether its first stage also feeds the dense layer.
PATTERN_NETWORKS = {
    "bcnn-2d": (("axial",), False),
    "mstage-2d": (("axial",), True),
    "mcontext-2d": (("axial", "wide"), False),
    "bcnn-2.5d": (PLANES, False),
    "mstage-2.5d": (PLANES, True),
    "bcnn-3d": (("slab",), False),
    "mstage-3d": (("slab",), True),
}
NETWORKS_2D = tuple(name for name in PATTERN_NETWORKS if name.endswith("-2d"))
DROPOUT = 0.5

PRETRAINED_BASELINES = ("vgg16-pretrained", "vgg16-early", "vgg16-late")
FUSION_BASELINES = PRETRAINED_BASELINES[1:]
VIEWS, VGG_WIDTH, HIDDEN = 9, 512, 512


def resample_around_points(scan: Scan, indices: Floats, spacing: Floats, side: int) -> tuple[Hounsfield, Ints]:
    """The scan at that spacing, with room for views of that side round each point; and the points' indices in it."""
    margin, step = np.array([side // 2, side, side]), spacing / scan.spacing
    first = indices.min(0) - margin * step
    points = ((indices - first) / step).round().astype(np.int64)
    return scan.resample(first, points.max(0) + margin, spacing).hu, points


def extract_views(grid: Hounsfield, points: Ints, side: int) -> Hounsfield:
    """N x 10 x side x side."""
    views, half = np.empty((len(points), 10, side, side), np.int16), side // 2
    for view, (z, y, x) in zip(views, points, strict=True):
        planes, rows, columns = (slice(centre - half, centre + half) for centre in (z, y, x))
        view[:SLAB_SLICES] = grid[z - SLAB_SLICES // 2 : z + SLAB_SLICES // 2 + 1, rows, columns]
        view[7], view[8] = grid[planes, y, columns], grid[planes, rows, x]
        view[9] = downsample_by_two(grid[z, y - side : y + side, x - side : x + side])
    return views


def downsample_by_two(plane: Hounsfield) -> Hounsfield:
    return plane[::2, ::2] // 4 + plane[::2, 1::2] // 4 + plane[1::2, ::2] // 4 + plane[1::2, 1::2] // 4


def centre_crop_views(views: Hounsfield) -> Hounsfield:
    margin = (STORED_VIEW_PX - VIEW_PX) // 2
    return views[..., margin:-margin, margin:-margin]


def apply_sponge_model(hu: Tensor, lung_ml: Tensor, change_ml: Tensor) -> Tensor:
    """The same mass of lung in another volume."""
    return torch.where(hu < SPONGE_BELOW_HU, (hu + 1000) * lung_ml / (lung_ml + change_ml) - 1000, hu)


def augment_views(views: Tensor, lung_ml: Tensor, sponge_ml: float) -> Tensor:
    """Turned, flipped, sheared, shifted and breathed at random, alike for every class."""
    angle, flip, shear, right, down, breath = torch.rand(6, len(views), device=views.device) * 2 - 1
    cos, sin, flip = (angle * torch.pi).cos(), (angle * torch.pi).sin(), flip.sign()
    rows = [cos * flip, cos * shear / 10 - sin, right / 12, sin * flip, sin * shear / 10 + cos, down / 12]
    matrices = torch.stack(rows, 1).view(-1, 2, 3) * VIEW_PX / STORED_VIEW_PX
    places = functional.affine_grid(matrices, [len(views), 1, VIEW_PX, VIEW_PX], align_corners=False)
    # Nearest neighbours, as interpolation would smooth the noise that scoring sees.
    moved = functional.grid_sample(views.float(), places, "nearest", "reflection", align_corners=False)
    return apply_sponge_model(moved, lung_ml.view(-1, 1, 1, 1), breath.view(-1, 1, 1, 1) * sponge_ml)


class StandardiseHu(nn.Module):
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


class ViewBranch(nn.Module):
    """LeNet, with each 5 x 5 convolution as two 3 x 3 ones and batch normalisation after pooling."""

    def __init__(self, slices: int, width: int, hidden: int, multistage: bool) -> None:
        super().__init__()
        self.slices = [max(1, slices - 2 * layer) for layer in range(3)]

        def stage(inputs: int, outputs: int, first: int, second: int) -> nn.Sequential:
            pair = SliceConv(inputs, outputs, first), SliceConv(outputs, outputs, second)
            return nn.Sequential(*pair, nn.MaxPool2d(2), nn.BatchNorm2d(outputs))

        self.early, self.late = stage(1, width, *self.slices[:2]), stage(width, 2 * width, self.slices[2], 1)
        self.dense = nn.Conv2d(2 * width, hidden, VIEW_PX // 4 - 3)
        self.skip = nn.Conv2d(width * self.slices[2], hidden, VIEW_PX // 4 - 1) if multistage else None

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
        (views, multistage), hidden = PATTERN_NETWORKS[name], 8 * width
        self.standardised = StandardiseHu(moments)
        self.branches = nn.ModuleDict(
            {v: ViewBranch(SLAB_SLICES if v == "slab" else 1, width, hidden, multistage) for v in views}
        )
        self.head = nn.Sequential(nn.ReLU(), nn.Dropout(DROPOUT), nn.Linear(hidden, classes))

    def forward(self, views: Tensor) -> Tensor:
        parts = [branch(self.standardised(views[:, VIEW_CHANNELS[view]])) for view, branch in self.branches.items()]
        return self.head(torch.stack(parts).sum(0).flatten(1))


def average_probabilities(probabilities: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    return torch.stack([weight * probabilities[name] for name, weight in weights.items()]).sum(0)


def axial_grad_cam(network: PatternNetwork, views: Tensor) -> tuple[Tensor, Tensor]:
    """For a network that has the axial view: each patch's call, and where in the axial plane its support lies."""
    kept: list[Tensor] = []
    with network.get_submodule("branches.axial.late.1").register_forward_hook(lambda _, __, out: kept.append(out)):
        best = network.eval()(views).max(1)
    (slopes,) = torch.autograd.grad(best.values.sum(), kept)
    support = (slopes.mean((2, 3), keepdim=True) * kept[0].detach()).sum(1, keepdim=True).relu()
    # The last convolution's 18 x 18 outputs are centred on the middle 36 pixels.
    support = functional.pad(functional.interpolate(support, scale_factor=2, mode="bilinear"), (6, 6, 6, 6))[:, 0]
    return best.indices.cpu(), (support / support.amax((1, 2), keepdim=True).clamp(1e-12)).cpu()


@torch.no_grad()
def predict_dense(
    networks: Mapping[str, PatternNetwork], grid: Hounsfield, points: Ints, step: int, compute: ComputeConfig
) -> dict[str, Tensor]:
    """What each network makes of the points' patches. In any plane that is used, points lie `step` pixels apart."""
    found = {}
    precision = torch.autocast(compute.device.type, compute.autocast, enabled=compute.autocast is not None)
    # Nearly every plane has a shape of its own, for which cuDNN would time all its kernels again.
    with precision, torch.backends.cudnn.flags(enabled=True, benchmark=False):
        for name, network in networks.items():
            parts = [_hidden(network.eval(), view, grid, points, step, compute) for view in network.branches]
            found[name] = network.head(torch.stack(parts).sum(0)).double().softmax(1).cpu()
    return found


def _hidden(
    network: PatternNetwork, view: str, grid: Hounsfield, points: Ints, step: int, compute: ComputeConfig
) -> Tensor:
    axis, scale = VIEW_NORMAL_AXES.get(view, 0), 2 if view == "wide" else 1
    reach = SLAB_SLICES // 2 if view == "slab" else 0
    planes, within, half = np.moveaxis(grid, axis, 0), np.delete(points, axis, 1), VIEW_PX // 2 * scale
    parts, order = [], []
    for number in np.unique(points[:, axis]):
        here = np.flatnonzero(points[:, axis] == number)
        (top, left), (bottom, right) = within[here].min(0), within[here].max(0)
        pixels = planes[number - reach : number + reach + 1, top - half : bottom + half, left - half : right + half]
        pixels = downsample_by_two(pixels[0])[None] if view == "wide" else np.ascontiguousarray(pixels)
        image = network.standardised(torch.from_numpy(pixels).to(compute.device))
        rows, columns = ((within[here] - (top, left)) // step).T
        parts.append(network.branches[view](image[None], step // scale // 4)[0, :, rows, columns].T)
        order.append(here)
    return torch.cat(parts)[np.argsort(np.concatenate(order))]


def _head(inputs: int, classes: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Dropout(DROPOUT), nn.Linear(HIDDEN, classes))


class BaselineNetwork(nn.Module):
    """GoogLeNet or VGG-16 on the axial view; or a fixed VGG-16 on nine views, fused before or after the heads."""

    def __init__(
        self, name: str, classes: int, moments: tuple[float, float] = (0, 1), weights: Path | None = None
    ) -> None:
        super().__init__()
        self.fused, self.standardised = name in FUSION_BASELINES, StandardiseHu(moments)
        if name == "googlenet":
            self.trunk, self.heads = (
                GoogLeNet(classes, aux_logits=False, init_weights=False),
                nn.ModuleList([nn.Identity()]),
            )
            return
        convolutions = vgg.make_layers(vgg.cfgs["D"])
        for layer in convolutions:
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
        if weights:
            with safe_open(weights, "pt") as file:
                convolutions.load_state_dict({k: file.get_tensor(f"features.{k}") for k in convolutions.state_dict()})
        self.trunk = nn.Sequential(convolutions, nn.Flatten()).requires_grad_(not self.fused)
        count, inputs = {"vgg16-early": (1, VIEWS * VGG_WIDTH), "vgg16-late": (VIEWS, VGG_WIDTH)}.get(
            name, (1, VGG_WIDTH)
        )
        self.heads = nn.ModuleList(_head(inputs, classes) for _ in range(count))

    def forward(self, views: Tensor) -> Tensor:
        """In training, late fusion gives each head's answer, N x classes x 9, so that each learns by itself."""
        planes = self.standardised(views[:, slice(VIEWS) if self.fused else VIEW_CHANNELS["axial"]])
        features = self.trunk(planes.flatten(0, 1)[:, None].expand(-1, 3, -1, -1)).view(len(views), len(self.heads), -1)
        logits = torch.stack([head(features[:, number]) for number, head in enumerate(self.heads)], 2).float()
        return logits if self.training else logits.log_softmax(1).logsumexp(2)
