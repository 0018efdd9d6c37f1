"""The networks of `ct patterns`: their input views, the ensemble's seven networks, and the paper's baselines.

Every network takes the same ten channels around a point, cut from the scan at the model's own spacing, and picks the
views that it needs. The baselines, with which the paper compares its ensemble, are GoogLeNet and VGG-16.

The seven networks are a reconstruction, as the paper's figure with the layer sizes is not available. None of their
convolutions pads, and their dense layer is a convolution too. So a whole plane gives, at every eighth pixel, exactly
what the patch around that pixel would, and `predict_dense` uses that to map whole lungs.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import GoogLeNet, vgg

from classify.training import autocast_context
from wsi_ipf.core.arrays import Floats, Hounsfield, Ints
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.workflow.devices import ComputeConfig

VIEW_PX = 48
STORED_VIEW_PX = 64  # training patches are stored wider, to be rotated and shifted
SLAB_SLICES = 7
NUM_CHANNELS = 10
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

ORTHOGONAL_VIEWS = ("axial", "coronal", "sagittal")
# Each network's views, and whether it is multi-stage, which means that its first stage also feeds the dense layer.
PATTERN_NETWORKS = {
    "bcnn-2d": (("axial",), False),
    "mstage-2d": (("axial",), True),
    "mcontext-2d": (("axial", "wide"), False),
    "bcnn-2.5d": (ORTHOGONAL_VIEWS, False),
    "mstage-2.5d": (ORTHOGONAL_VIEWS, True),
    "bcnn-3d": (("slab",), False),
    "mstage-3d": (("slab",), True),
}
NETWORKS_2D = tuple(name for name in PATTERN_NETWORKS if name.endswith("-2d"))
DROPOUT = 0.5

FUSION_BASELINES = ("vgg16-early", "vgg16-late")
PRETRAINED_BASELINES = ("vgg16-pretrained", *FUSION_BASELINES)
NUM_FUSED_PLANES = 9  # all channels but the wide one
VGG_FEATURES = 512
VGG_HEAD_WIDTH = 512


def resample_around_points(scan: Scan, indices: Floats, spacing: Floats, side: int) -> tuple[Hounsfield, Ints]:
    """Resample the part of a scan that the views of some points cover.

    Args:
        scan: The scan.
        indices: The points' z, y, x voxel coordinates in the scan.
        spacing: The new spacing along z, y and x, in mm.
        side: The side of a view, in pixels of the new spacing.

    Returns:
        The resampled volume, and the points' indices in it.
    """
    margin = np.array([side // 2, side, side])  # the wide view needs twice the room
    step = spacing / scan.spacing
    origin = indices.min(0) - margin * step
    points = ((indices - origin) / step).round().astype(np.int64)
    return scan.resample(origin, points.max(0) + margin, spacing).hu, points


def extract_views(volume: Hounsfield, points: Ints, side: int) -> Hounsfield:
    """Return the `VIEW_CHANNELS` around each point (z, y, x), N x 10 x side x side."""
    views = np.empty((len(points), NUM_CHANNELS, side, side), np.int16)
    half = side // 2
    for channels, (z, y, x) in zip(views, points, strict=True):
        slices, rows, columns = (slice(centre - half, centre + half) for centre in (z, y, x))
        channels[VIEW_CHANNELS["slab"]] = volume[z - SLAB_SLICES // 2 : z + SLAB_SLICES // 2 + 1, rows, columns]
        channels[VIEW_CHANNELS["coronal"]] = volume[slices, y, columns]
        channels[VIEW_CHANNELS["sagittal"]] = volume[slices, rows, x]
        channels[VIEW_CHANNELS["wide"]] = downsample_by_two(volume[z, y - side : y + side, x - side : x + side])
    return views


def downsample_by_two(plane: Hounsfield) -> Hounsfield:
    """Average blocks of 2 x 2 pixels. Each is divided first, so that the sum cannot overflow int16."""
    return plane[::2, ::2] // 4 + plane[::2, 1::2] // 4 + plane[1::2, ::2] // 4 + plane[1::2, 1::2] // 4


def centre_crop_views(views: Hounsfield) -> Hounsfield:
    """Crop stored views to the size that the networks take."""
    margin = (STORED_VIEW_PX - VIEW_PX) // 2
    return views[..., margin:-margin, margin:-margin]


def apply_sponge_model(hu: Tensor, lung_ml: Tensor, change_ml: Tensor) -> Tensor:
    """Return the densities that the same mass of lung would have if its volume changed by `change_ml`."""
    rescaled = (hu + 1000) * lung_ml / (lung_ml + change_ml) - 1000
    return torch.where(hu < SPONGE_BELOW_HU, rescaled, hu)


def augment_views(views: Tensor, lung_ml: Tensor, sponge_ml: float) -> Tensor:
    """Randomly rotate, flip, shear, shift and crop stored views, and vary the inspiration, alike for every class.

    Args:
        views: N x 10 x 64 x 64, in HU.
        lung_ml: The lung volume of each point's scan.
        sponge_ml: The largest change of that volume, in either direction.

    Returns:
        N x 10 x 48 x 48, in HU.
    """
    angle, flip, shear, shift_x, shift_y, inspiration = torch.rand(6, len(views), device=views.device) * 2 - 1
    cos = (angle * torch.pi).cos()
    sin = (angle * torch.pi).sin()
    flip = flip.sign()
    x_row = [cos * flip, cos * shear / 10 - sin, shift_x / 12]
    y_row = [sin * flip, sin * shear / 10 + cos, shift_y / 12]
    matrices = torch.stack([*x_row, *y_row], 1).view(-1, 2, 3) * VIEW_PX / STORED_VIEW_PX
    grid = functional.affine_grid(matrices, [len(views), 1, VIEW_PX, VIEW_PX], align_corners=False)
    # Nearest neighbours, as interpolation would smooth the noise that scoring sees.
    warped = functional.grid_sample(views.float(), grid, mode="nearest", padding_mode="reflection", align_corners=False)
    return apply_sponge_model(warped, lung_ml.view(-1, 1, 1, 1), inspiration.view(-1, 1, 1, 1) * sponge_ml)


class PatternNetwork(nn.Module):
    """One of the ensemble's seven networks, with a branch for each of its views.

    Args:
        name: A key of `PATTERN_NETWORKS`.
        width: The number of channels in the first stage.
        num_classes: The number of logits.
        moments: The mean and standard deviation of the training patches, in HU.
    """

    def __init__(self, name: str, width: int, num_classes: int, moments: tuple[float, float] = (0, 1)) -> None:
        super().__init__()
        views, multistage = PATTERN_NETWORKS[name]
        hidden_width = 8 * width
        self.standardised = StandardiseHu(moments)
        self.branches = nn.ModuleDict()
        for view in views:
            num_slices = SLAB_SLICES if view == "slab" else 1
            self.branches[view] = ViewBranch(num_slices, width, hidden_width, multistage=multistage)
        self.head = nn.Sequential(nn.ReLU(), nn.Dropout(DROPOUT), nn.Linear(hidden_width, num_classes))

    def forward(self, views: Tensor) -> Tensor:
        """Return the logits for N x 10 x 48 x 48 views in HU."""
        hidden = [branch(self.standardised(views[:, VIEW_CHANNELS[view]])) for view, branch in self.branches.items()]
        return self.head(torch.stack(hidden).sum(0).flatten(1))


class StandardiseHu(nn.Module):
    """Standardisation by the mean and standard deviation of the training patches, which are saved with the weights."""

    moments: Tensor

    def __init__(self, moments: tuple[float, float] = (0, 1)) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor(moments, dtype=torch.float32))

    def forward(self, hu: Tensor) -> Tensor:
        """Subtract the mean, and divide by the standard deviation."""
        return (hu - self.moments[0]) / self.moments[1]


class ViewBranch(nn.Module):
    """LeNet for one view, with each 5 x 5 convolution as two 3 x 3 ones, and batch normalisation after pooling.

    Args:
        num_slices: The view's number of slices, which the first three convolutions reduce to one.
        width: The number of channels in the first stage. The second has twice as many.
        hidden_width: The width of the dense layer.
        multistage: Whether the first stage also feeds the dense layer.
    """

    def __init__(self, num_slices: int, width: int, hidden_width: int, *, multistage: bool) -> None:
        super().__init__()
        first, second, third = (max(1, num_slices - 2 * layer) for layer in range(3))  # slices entering each layer
        self.slices_after_early = third
        self.early = _make_stage(1, width, num_slices=(first, second))
        self.late = _make_stage(width, 2 * width, num_slices=(third, 1))
        self.dense = nn.Conv2d(2 * width, hidden_width, VIEW_PX // 4 - 3)
        self.skip = nn.Conv2d(width * third, hidden_width, VIEW_PX // 4 - 1) if multistage else None

    def forward(self, planes: Tensor, stride: int = 1) -> Tensor:
        """Map N x slices x H x W to N x hidden x h x w, for windows that lie 4 x `stride` pixels apart."""
        slices_in_batch = planes.transpose(0, 1).flatten(0, 1)[:, None]
        early = self.early(slices_in_batch)
        hidden = functional.conv2d(self.late(early), self.dense.weight, self.dense.bias, stride)
        if self.skip:
            pooled = functional.max_pool2d(early, 2)
            slices_in_channels = torch.cat(pooled.chunk(self.slices_after_early), 1)
            hidden = hidden + functional.conv2d(slices_in_channels, self.skip.weight, self.skip.bias, stride)
        return hidden


def _make_stage(in_channels: int, out_channels: int, num_slices: tuple[int, int]) -> nn.Sequential:
    """Return two convolutions, pooling and batch normalisation. `num_slices` gives the depth of each one's input."""
    return nn.Sequential(
        SliceConv(in_channels, out_channels, num_slices[0]),
        SliceConv(out_channels, out_channels, num_slices[1]),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(out_channels),
    )


class SliceConv(nn.Conv2d):
    """A 3 x 3 x 3 convolution and ReLU, computed in 2D over each run of three slices. One slice gets a 3 x 3 kernel."""

    def __init__(self, in_channels: int, out_channels: int, num_slices: int) -> None:
        super().__init__(in_channels * min(3, num_slices), out_channels, 3)
        self.num_slices = num_slices

    def forward(self, x: Tensor) -> Tensor:
        """Convolve slices that are stacked in the batch, (slices * N) x C x H x W. A stack loses two slices."""
        if self.num_slices > 1:
            x = x.unflatten(0, (self.num_slices, -1))
            x = torch.cat([x[start : start + self.num_slices - 2].flatten(0, 1) for start in range(3)], 1)
        return super().forward(x.contiguous(memory_format=torch.channels_last)).relu()


@torch.no_grad()
def predict_dense(
    networks: Mapping[str, PatternNetwork], volume: Hounsfield, points: Ints, step: int, compute: ComputeConfig
) -> dict[str, Tensor]:
    """Classify the points of a regular grid plane by plane, so that overlapping patches share their convolutions.

    Args:
        networks: The networks, by name.
        volume: The scan, as `resample_around_points` returns it.
        points: The points' z, y, x indices in the volume.
        step: The distance between points in any plane that a network uses, in pixels. It is a multiple of 8.
        compute: The device and the precision.

    Returns:
        By network, N x classes probabilities on the CPU.
    """
    probabilities = {}
    precision = autocast_context(compute.device, compute.autocast)
    # Nearly every plane has a shape of its own, for which cuDNN would time all its kernels again.
    with precision, torch.backends.cudnn.flags(enabled=True, benchmark=False):
        for name, network in networks.items():
            network.eval()
            hidden = [_run_branch_densely(network, view, volume, points, step, compute) for view in network.branches]
            logits = network.head(torch.stack(hidden).sum(0))
            probabilities[name] = logits.double().softmax(1).cpu()
    return probabilities


def _run_branch_densely(
    network: PatternNetwork, view: str, volume: Hounsfield, points: Ints, step: int, compute: ComputeConfig
) -> Tensor:
    """Return the output of one view's branch at each point, N x hidden, from one pass over each plane."""
    axis = VIEW_NORMAL_AXES.get(view, 0)
    scale = 2 if view == "wide" else 1
    half_depth = SLAB_SLICES // 2 if view == "slab" else 0
    half = VIEW_PX // 2 * scale
    planes = np.moveaxis(volume, axis, 0)
    points_2d = np.delete(points, axis, 1)
    outputs = []
    order = []
    for plane in np.unique(points[:, axis]):
        in_plane = np.flatnonzero(points[:, axis] == plane)
        top, left = points_2d[in_plane].min(0)
        bottom, right = points_2d[in_plane].max(0)
        crop = planes[
            plane - half_depth : plane + half_depth + 1, top - half : bottom + half, left - half : right + half
        ]
        crop = downsample_by_two(crop[0])[None] if view == "wide" else np.ascontiguousarray(crop)
        image = network.standardised(torch.from_numpy(crop).to(compute.device))
        feature_map = network.branches[view](image[None], stride=step // scale // 4)
        rows, columns = ((points_2d[in_plane] - (top, left)) // step).T
        outputs.append(feature_map[0, :, rows, columns].T)
        order.append(in_plane)
    return torch.cat(outputs)[np.argsort(np.concatenate(order))]


def axial_grad_cam(network: PatternNetwork, views: Tensor) -> tuple[Tensor, Tensor]:
    """Return each patch's predicted class, and its Grad-CAM (48 x 48, 0 to 1). The network must have an axial view."""
    activations: list[Tensor] = []
    last_convolution = network.get_submodule("branches.axial.late.1")
    with last_convolution.register_forward_hook(lambda _module, _inputs, output: activations.append(output)):
        top = network.eval()(views).max(1)
    (gradients,) = torch.autograd.grad(top.values.sum(), activations)
    channel_weights = gradients.mean((2, 3), keepdim=True)
    maps = (channel_weights * activations[0].detach()).sum(1, keepdim=True).relu()
    # The last convolution's 18 x 18 outputs are centred on the middle 36 pixels.
    maps = functional.interpolate(maps, scale_factor=2, mode="bilinear")
    maps = functional.pad(maps, (6, 6, 6, 6))[:, 0]
    maps = maps / maps.amax((1, 2), keepdim=True).clamp(1e-12)
    return top.indices.cpu(), maps.cpu()


class BaselineNetwork(nn.Module):
    """GoogLeNet or VGG-16 on the axial view, or a frozen VGG-16 on nine planes with early or late fusion.

    Args:
        name: "googlenet", "vgg16", or one of `PRETRAINED_BASELINES`.
        num_classes: The number of logits.
        moments: The mean and standard deviation of the training patches, in HU.
        weights: A safetensors file of VGG-16's pretrained weights. None initialises it at random.
    """

    def __init__(
        self, name: str, num_classes: int, moments: tuple[float, float] = (0, 1), weights: Path | None = None
    ) -> None:
        super().__init__()
        self.fuses_planes = name in FUSION_BASELINES
        self.standardised = StandardiseHu(moments)
        if name == "googlenet":
            self.trunk = GoogLeNet(num_classes, aux_logits=False, init_weights=False)
            self.heads = nn.ModuleList([nn.Identity()])
            return
        self.trunk = _make_vgg16_trunk(weights).requires_grad_(not self.fuses_planes)
        num_heads = NUM_FUSED_PLANES if name == "vgg16-late" else 1
        in_features = NUM_FUSED_PLANES * VGG_FEATURES if name == "vgg16-early" else VGG_FEATURES
        self.heads = nn.ModuleList(_make_vgg16_head(in_features, num_classes) for _ in range(num_heads))

    def forward(self, views: Tensor) -> Tensor:
        """Return N x classes logits, or in training N x classes x heads, so that each head learns by itself."""
        channels = slice(NUM_FUSED_PLANES) if self.fuses_planes else VIEW_CHANNELS["axial"]
        planes = self.standardised(views[:, channels])
        rgb_images = planes.flatten(0, 1)[:, None].expand(-1, 3, -1, -1)
        features = self.trunk(rgb_images).view(len(views), len(self.heads), -1)
        logits = torch.stack([head(features[:, index]) for index, head in enumerate(self.heads)], 2).float()
        return logits if self.training else logits.log_softmax(1).logsumexp(2)


def _make_vgg16_trunk(weights: Path | None) -> nn.Sequential:
    convolutions = vgg.make_layers(vgg.cfgs["D"])
    for layer in convolutions:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    if weights:
        with safe_open(weights, "pt") as file:
            convolutions.load_state_dict({key: file.get_tensor(f"features.{key}") for key in convolutions.state_dict()})
    return nn.Sequential(convolutions, nn.Flatten())


def _make_vgg16_head(in_features: int, num_classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, VGG_HEAD_WIDTH), nn.ReLU(), nn.Dropout(DROPOUT), nn.Linear(VGG_HEAD_WIDTH, num_classes)
    )
