"""Encoders and patch classifiers built on timm backbones, including those that a user registers."""

import ast
import importlib.util
import inspect
import math
import os
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import timm
import torch
from timm.models import PretrainedCfg, VisionTransformer
from torch import Tensor, nn

import classify.transformers_vit  # noqa: F401 (registers its network with timm)
from classify.settings import EncoderSettings
from classify.transforms import StainTransform, iter_orientations, undo_orientation

HIDDEN_UNITS = 1024  # in the paper's head
MAX_STRIDE = 64  # the largest total stride of a backbone that is allowed for
POOLING_TOLERANCE = 0.02  # of the features' norm, which allows for rounding in 16 bits

NETWORKS_VARIABLE = "WSI_IPF_NETWORKS"
LIBRARIES = ("timm", "torch", "torchvision", "classify")


class Encoder(nn.Module):
    """A backbone with its preprocessing, which turns patches into features.

    Args:
        settings: The backbone's architecture, and how patches are prepared for it.
        weights: A file of the backbone's pretrained weights. Without it they are random.

    Attributes:
        width: The number of features.

    Raises:
        ValueError: If the settings ask for several blocks of a network that does not have them.
    """

    mean: Tensor
    deviation: Tensor  # the pixels' std; saved models hold it under this name

    def __init__(self, settings: EncoderSettings, weights: Path | None = None) -> None:
        super().__init__()
        config = timm_config(settings.architecture)
        self.stain = StainTransform(settings.normalisation)
        arguments: dict[str, Any] = {**settings.arguments, "num_classes": 0}
        if "mlp_layer" in arguments:  # settings hold its name
            arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
        self.pooling = settings.pooling
        self.tiles = settings.tiles
        self.views = settings.views
        self.size = settings.size
        self.ignore_glass = settings.ignore_glass
        self.fixed_size = config.fixed_input_size
        if self.fixed_size:
            arguments["img_size"] = settings.size
        self.backbone = _create_backbone(settings.architecture, weights, arguments)
        self.block_indices = _select_blocks(self.backbone, settings.blocks) if settings.blocks > 1 else []
        self.register_buffer("mean", 255 * torch.tensor(settings.mean or config.mean).view(1, 3, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(settings.deviation or config.std).view(1, 3, 1, 1))
        with torch.no_grad():  # measured, as VGG's num_features is not what it returns
            blank = torch.zeros(1, 3, settings.size, settings.size)
            self.width: int = self.eval().backbone_features(blank).shape[1]
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        """Return N x `width` features of RGB images of 0 to 255, N x 3 x side x side."""
        features = [self.backbone_features(batch) for batch in self.backbone_batches(images)]
        return self._average(features, len(images))

    def feature_maps(self, images: Tensor) -> Tensor:
        """Return the features of each cell of the images, N x `width` x `map_side` x `map_side`.

        Their mean over the cells is what `forward` returns. A cell is a transformer's token, or a position in a
        convolutional network's last map. If the backbone does not average those, a cell is a whole tile.
        """
        _, maps = self.features_and_maps(images)
        return maps

    def features_and_maps(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `forward` and `feature_maps` would, from one pass of the backbone."""
        features = []
        views = []
        for orientation, batch in enumerate(self.backbone_batches(images)):
            if self._cells_per_tile > 1:
                output = self._unpooled_output(batch)
                cells = to_feature_maps(output.float(), self.width)
                pooled = self._pool_unpooled(output, cells)
            else:
                pooled = self.backbone_features(batch)
                cells = pooled[..., None, None]
            features.append(pooled)
            views.append(undo_orientation(cells, orientation))
        maps = join_tiles(sum(views[1:], views[0]) / len(views), self.tiles)
        return self._average(features, len(images)), maps

    def _average(self, features: list[Tensor], count: int) -> Tensor:
        """Average the features of the batches from `backbone_batches` over the views or tiles of `count` images."""
        if self.tiles == 1:
            return torch.stack(features).mean(0)
        return features[0].unflatten(0, (count, -1)).mean(1)

    @property
    def map_side(self) -> int:
        """The number of cells along a side of `feature_maps`. It is 1 if an image's features cannot be split."""
        return self.tiles * self._cells_per_tile

    @cached_property
    @torch.no_grad()
    def _cells_per_tile(self) -> int:
        """The side of the backbone's last feature map, if the features prove to be that map's mean, and otherwise 1."""
        noise = torch.randn(1, 3, self.size, self.size, generator=torch.Generator().manual_seed(0)).to(self.mean.device)
        output = self._unpooled_output(noise)
        if not (isinstance(output, Tensor) and output.ndim in (3, 4)):
            return 1
        cells = to_feature_maps(output.float(), self.width)
        features = self.backbone_features(noise)
        if cells.shape[1] != features.shape[1] or cells.shape[2] != cells.shape[3]:
            return 1
        is_average_pooled = (cells.mean((2, 3)) - features).norm() <= POOLING_TOLERANCE * features.norm()
        return cells.shape[2] if is_average_pooled else 1

    def _unpooled_output(self, normalised: Tensor) -> Any:
        """Return the backbone's output before pooling. A user's network may offer none, and return anything."""
        if self.block_indices:
            return torch.cat(self._block_tokens(normalised), 2)
        return getattr(self.backbone, "forward_features", self.backbone)(normalised)

    def _pool_unpooled(self, output: Tensor, cells: Tensor) -> Tensor:
        """Return the features from an unpooled output, by the backbone's own head so that they round as usual."""
        if not self.block_indices and hasattr(self.backbone, "forward_head"):
            pooled = self.backbone.forward_head(output)
            if pooled.ndim == 2:
                return pooled.float()
        return cells.mean((2, 3))

    def _block_tokens(self, normalised: Tensor) -> list[Tensor]:
        """Return each selected block's patch tokens after the final norm, N x tokens x C."""
        return self.backbone.forward_intermediates(
            normalised, self.block_indices, norm=True, output_fmt="NLC", intermediates_only=True
        )

    def backbone_batches(self, images: Tensor) -> Iterator[Tensor]:
        """Yield the backbone's normalised inputs: a batch for each view, or one of every image's tiles, row by row."""
        normalised = (self.stain(images) - self.mean) / self.deviation
        if self.tiles == 1:
            yield from iter_orientations(normalised, 1 if self.training else self.views)
        else:
            size = normalised.shape[-1] // self.tiles
            tiles = normalised.unfold(2, size, size).unfold(3, size, size)
            yield tiles.permute(0, 2, 3, 1, 4, 5).flatten(0, 2)

    def backbone_features(self, normalised: Tensor) -> Tensor:
        """Return the pooled float32 features of one batch from `backbone_batches`."""
        if self.block_indices:
            return torch.cat([tokens.float().mean(1) for tokens in self._block_tokens(normalised)], 1)
        outputs = self.backbone(normalised).float()
        if self.pooling == "class+mean":  # register tokens count as neither
            return torch.cat([outputs[:, 0], outputs[:, self.backbone.num_prefix_tokens :].mean(1)], 1)
        if outputs.ndim == 4:  # a user's network may return its last map
            return outputs.mean((2, 3))
        if outputs.ndim == 3:  # an unpooled transformer, whose class token comes first
            return outputs[:, 0]
        return outputs

    def uncropped_input_size(self, size: int) -> int:
        """Return the smallest image size from `size` up of which the network drops no border pixel."""
        patch_embed = getattr(self.backbone, "patch_embed", None)
        token_size = getattr(patch_embed, "patch_size", None)
        if token_size:
            step = token_size if isinstance(token_size, int) else math.lcm(*token_size)
            return math.ceil(size / step) * step
        if self.fixed_size:
            return size
        for candidate in range(size, size + MAX_STRIDE):
            if self._sees_last_pixel(candidate):
                return candidate
        return size

    @torch.no_grad()
    def _sees_last_pixel(self, size: int) -> bool:
        """Return whether the last pixel of an image of this size reaches the output.

        Strides drop the last rows and columns. If any value there counts, a NaN shows, whatever the weights.
        """
        was_training = self.backbone.training
        image = torch.zeros(1, 3, size, size)
        image[..., -1, -1] = torch.nan
        seen = bool(self.backbone.eval()(image).isnan().any())
        self.backbone.train(was_training)
        return seen


class PatchClassifier(nn.Module):
    """An encoder with a classification head.

    Args:
        encoder: The network that turns patches into features.
        classes: The number of logits.
        linear: Whether the head is a linear one, which the caller fits to the encoder's features before fine-tuning.
            Otherwise it is the paper's, with one hidden layer.
    """

    head: nn.Module

    def __init__(self, encoder: Encoder, classes: int = 2, linear: bool = False) -> None:
        super().__init__()
        self.encoder = encoder
        self.linear = linear
        width = encoder.width
        if linear:
            self.head = nn.Linear(width, classes)
        else:
            self.head = nn.Sequential(nn.Linear(width, HIDDEN_UNITS), nn.ReLU(), nn.Linear(HIDDEN_UNITS, classes))

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but leave batch norms frozen under a linear head.

        New statistics would move the features from under the fitted head.
        """
        super().train(mode)
        if self.linear:
            for layer in self.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        """Return float32 logits, N x classes, of images as the encoder takes them."""
        features = self.encoder(images)
        # In 16 bits, confident patches would tie.
        with torch.autocast(images.device.type, enabled=False):
            return self.head(features)


def to_feature_maps(output: Tensor, channels: int) -> Tensor:
    """Return a backbone's unpooled output as N x channels x H x W, from that, from channels last, or from tokens."""
    if output.ndim == 3:
        side = math.isqrt(output.shape[1])
        output = output[:, -(side**2) :].unflatten(1, (side, side))  # class and register tokens come first
    elif output.shape[1] == channels and output.shape[2] == output.shape[3]:
        return output
    return output.permute(0, 3, 1, 2)


def join_tiles(maps: Tensor, tiles: int) -> Tensor:
    """Join the maps of each image's `tiles` x `tiles` tiles, which come row by row, into one map of the image."""
    by_tile = maps.unflatten(0, (-1, tiles, tiles))
    return by_tile.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)


def _select_blocks(backbone: nn.Module, count: int) -> list[int]:
    """Return the indices of evenly spaced blocks in a transformer's second half, such as 5, 8 and 11 of twelve."""
    if not isinstance(backbone, VisionTransformer) or len(backbone.blocks) // 2 < count - 1:
        raise ValueError(f"only a vision transformer of {2 * (count - 1)} blocks or more can join {count} of them")
    depth = len(backbone.blocks)
    spacing = depth // 2 // (count - 1)
    return [depth - 1 - spacing * step for step in reversed(range(count))]


def _create_backbone(architecture: str, weights: Path | None, arguments: dict[str, Any]) -> Any:
    """Build a timm network, with the weights in a local file or else random ones."""
    if weights and not is_custom_network(architecture):
        source = {"file": str(weights), "custom_load": False}
        return timm.create_model(architecture, pretrained=True, pretrained_cfg_overlay=source, **arguments)
    network = timm.create_model(architecture, **arguments)
    if weights:  # a user's function may ignore `pretrained`
        timm.models.load_checkpoint(network, str(weights), strict=False)
    return network


class UnknownNetworkError(ValueError):
    """The error for a network that this process cannot build."""


def timm_config(architecture: str) -> PretrainedCfg:
    """Return a network's pretrained config, importing the user's file of networks if timm does not know the name.

    A user's network that declares no config gets timm's default, which normalises pixels as for ImageNet.

    Raises:
        UnknownNetworkError: If no network of this name is registered, or the user's file is not a .py file.
    """
    file = os.environ.get(NETWORKS_VARIABLE)
    if file and not timm.is_model(architecture):
        _import_user_networks(Path(file).expanduser().resolve())
    if not timm.is_model(architecture):
        raise UnknownNetworkError(
            f"timm has no model named {architecture}. If it is your own, import the module that registers it, "
            f"or set {NETWORKS_VARIABLE} to that .py file."
        )
    return timm.get_pretrained_cfg(architecture) or PretrainedCfg(architecture=architecture)


@cache
def _import_user_networks(file: Path) -> None:
    """Run the user's file of networks, once. Only the environment names it: a model's folder never names code."""
    spec = importlib.util.spec_from_file_location("wsi_ipf_own_networks", file)
    if not (file.is_file() and spec and spec.loader):
        raise UnknownNetworkError(f"{NETWORKS_VARIABLE} is {file}, which is not a .py file. Check the path.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # timm looks it up
    spec.loader.exec_module(module)


def is_custom_network(architecture: str) -> bool:
    """Return whether a user registered this network, and not timm."""
    return not _is_library_code(timm.model_entrypoint(architecture))


def network_definition(architecture: str, network: nn.Module) -> list[str]:
    """Return a network's repr, and as much of the user's source for it as Python can show, without its comments."""
    builders: list[Callable[..., object]] = [timm.model_entrypoint(architecture), *map(type, network.modules())]
    definition = [repr(network)]
    for builder in dict.fromkeys(builders):
        if not _is_library_code(builder):
            with suppress(OSError, TypeError, SyntaxError):  # a notebook's classes have no source
                source = textwrap.dedent(inspect.getsource(builder))
                definition.append(ast.unparse(ast.parse(source)))
    return definition


def _is_library_code(code: object) -> bool:
    return code.__module__.partition(".")[0] in LIBRARIES
