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
from functools import cache
from pathlib import Path
from typing import Any, Self

import timm
import torch
from timm.models import PretrainedCfg
from torch import Tensor, nn

from classify.settings import EncoderSettings
from classify.transforms import StainTransform, iter_orientations

HIDDEN_UNITS = 1024
MAX_STRIDE = 64

NETWORKS_VARIABLE = "WSI_IPF_NETWORKS"
LIBRARIES = ("timm", "torch", "torchvision")


class Encoder(nn.Module):
    """Takes RGB images of 0 to 255, N x 3 x side x side, and returns features.

    `weights` is a file of the backbone's pretrained weights; without it they are random.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: EncoderSettings, weights: Path | None = None) -> None:
        super().__init__()
        config = timm_config(settings.architecture)
        self.stain = StainTransform(settings.normalisation)
        arguments: dict[str, Any] = {**settings.arguments, "num_classes": 0}
        if "mlp_layer" in arguments:  # settings hold its name
            arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
        self.pooling, self.tiles, self.views = settings.pooling, settings.tiles, settings.views
        self.fixed_size = config.fixed_input_size
        if self.fixed_size:
            arguments["img_size"] = settings.size
        self.backbone = _created(settings.architecture, weights, arguments)
        self.register_buffer("mean", 255 * torch.tensor(settings.mean or config.mean).view(1, 3, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(settings.deviation or config.std).view(1, 3, 1, 1))
        with torch.no_grad():  # measured, as VGG's num_features is not what it returns
            self.width: int = self.eval().backbone_features(torch.zeros(1, 3, settings.size, settings.size)).shape[1]
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        features = [self.backbone_features(batch) for batch in self.backbone_batches(images)]
        if self.tiles == 1:
            return torch.stack(features).mean(0)
        return features[0].unflatten(0, (len(images), -1)).mean(1)

    def backbone_batches(self, images: Tensor) -> Iterator[Tensor]:
        """What the backbone is given: a batch for each view, or else one of every image's tiles, row by row."""
        scaled = (self.stain(images) - self.mean) / self.deviation
        if self.tiles == 1:
            yield from iter_orientations(scaled, 1 if self.training else self.views)
        else:
            size = scaled.shape[-1] // self.tiles
            yield scaled.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)

    def backbone_features(self, scaled: Tensor) -> Tensor:
        outputs = self.backbone(scaled).float()
        if self.pooling == "class+mean":  # registers count as neither
            return torch.cat([outputs[:, 0], outputs[:, self.backbone.num_prefix_tokens :].mean(1)], 1)
        if outputs.ndim == 4:  # a user's network may return its last map
            return outputs.mean((2, 3))
        return outputs[:, 0] if outputs.ndim == 3 else outputs  # an unpooled transformer's class token

    def uncropped_input_size(self, size: int) -> int:
        """The least image size from `size` up of which the network drops no border pixel."""
        if token := getattr(getattr(self.backbone, "patch_embed", None), "patch_size", None):
            step = token if isinstance(token, int) else math.lcm(*token)
            return math.ceil(size / step) * step
        if self.fixed_size:
            return size
        return next(filter(self._sees_last_pixel, range(size, size + MAX_STRIDE)), size)

    @torch.no_grad()
    def _sees_last_pixel(self, size: int) -> bool:
        """Strides drop the last rows and columns. If any value there counts, a NaN shows, whatever the weights."""
        image, training = torch.zeros(1, 3, size, size), self.backbone.training
        image[..., -1, -1] = torch.nan
        seen = bool(self.backbone.eval()(image).isnan().any())
        self.backbone.train(training)
        return seen


def to_feature_maps(output: Tensor, channels: int) -> Tensor:
    """N x channels x H x W, from that, from channels last, or from a transformer's tokens."""
    if output.ndim == 3:
        across = math.isqrt(output.shape[1])
        output = output[:, -(across**2) :].unflatten(1, (across, across))  # class and register tokens come first
    elif output.shape[1] == channels and output.shape[2] == output.shape[3]:
        return output
    return output.permute(0, 3, 1, 2)


def _created(architecture: str, weights: Path | None, arguments: dict[str, Any]) -> Any:
    if weights and not is_custom_network(architecture):
        source = {"file": str(weights), "custom_load": False}
        return timm.create_model(architecture, pretrained=True, pretrained_cfg_overlay=source, **arguments)
    network = timm.create_model(architecture, **arguments)
    if weights:  # a user's function may ignore `pretrained`
        timm.models.load_checkpoint(network, str(weights), strict=False)
    return network


class PatchClassifier(nn.Module):
    """The head is the paper's, or a linear one that the caller fits to the encoder's features before fine-tuning."""

    head: nn.Module

    def __init__(self, encoder: Encoder, classes: int = 2, linear: bool = False) -> None:
        super().__init__()
        self.encoder, self.linear, width = encoder, linear, encoder.width
        if linear:
            self.head = nn.Linear(width, classes)
        else:
            self.head = nn.Sequential(nn.Linear(width, HIDDEN_UNITS), nn.ReLU(), nn.Linear(HIDDEN_UNITS, classes))

    def train(self, mode: bool = True) -> Self:
        """Under a fitted head, batch norms keep their statistics: new ones would move the features from under it."""
        super().train(mode)
        for layer in self.modules() if self.linear else ():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        features = self.encoder(images)
        # In 16 bits, confident patches would tie.
        with torch.autocast(images.device.type, enabled=False):
            return self.head(features)


class UnknownNetworkError(ValueError):
    """This process cannot build a network."""


def timm_config(architecture: str) -> PretrainedCfg:
    """A user's network that declares none has timm's default, which scales pixels as ImageNet's."""
    if not timm.is_model(architecture) and (file := os.environ.get(NETWORKS_VARIABLE)):
        _import(Path(file).expanduser().resolve())
    if not timm.is_model(architecture):
        raise UnknownNetworkError(
            f"timm has no model named {architecture}. If it is your own, import the module that registers it, "
            f"or set {NETWORKS_VARIABLE} to that .py file."
        )
    return timm.get_pretrained_cfg(architecture) or PretrainedCfg(architecture=architecture)


@cache
def _import(file: Path) -> None:
    """Only what the environment names is run. A model's folder never names code."""
    specification = importlib.util.spec_from_file_location("wsi_ipf_own_networks", file)
    if not (file.is_file() and specification and specification.loader):
        raise UnknownNetworkError(f"{NETWORKS_VARIABLE} is {file}, which is not a .py file. Check the path.")
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)  # timm looks it up
    specification.loader.exec_module(module)


def is_custom_network(architecture: str) -> bool:
    return not _is_of_library(timm.model_entrypoint(architecture))


def network_definition(architecture: str, network: nn.Module) -> list[str]:
    """Its layers, and as much of the user's code for them as Python can show, without comments and layout."""
    builders: list[Callable[..., object]] = [timm.model_entrypoint(architecture), *map(type, network.modules())]
    found = [repr(network)]
    for code in dict.fromkeys(builders):
        if not _is_of_library(code):
            with suppress(OSError, TypeError, SyntaxError):  # a notebook's classes have no source
                found.append(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    return found


def _is_of_library(code: object) -> bool:
    return code.__module__.partition(".")[0] in LIBRARIES
