"""Finding a backbone and its pretrained weights: by name, on the hub, or in a file."""

import pickle
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError, safe_open

from classify.backbones import Encoder, UnknownNetworkError, is_custom_network, network_definition, timm_config
from classify.settings import EncoderSettings, Normalisation
from wsi_ipf.core.digests import digest, full_file_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.foundation_models import FOUNDATION_MODELS, SAFETENSORS_FILE, find_foundation_model
from wsi_ipf.experiment.hub import (
    HUB_PREFIX,
    WEIGHTS_FILES,
    WeightsError,
    fetch_hub_file,
    find_local_hub_file,
    weights_file_name,
)

# timm's default weights for a name can change between releases.
PINNED_TAGS = {"resnet18": "a1_in1k", "resnet50": "a1_in1k"} | dict.fromkeys(
    ("vgg16", "vgg19", "inception_v3", "densenet121", "densenet169", "densenet201"), "tv_in1k"
)
DINOV2 = "dinov2-s"  # with the mean of its patch tokens, which describes tissue better than its class token
# Its unpadded convolutions pass over the last 5 px at the size that the paper gave it.
AS_PUBLISHED = ("inception_v3.tv_in1k", 224)
CONFIG_FILE = "config.json"
BUFFERS = ("running_mean", "running_var", "num_batches_tracked", "_index", "mask", "_table", "_idxs")

Parameters = dict[str, torch.nn.Parameter]

PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")


class BackboneSettings(Settings):
    name: str  # as results show it; never a path
    encoder: EncoderSettings
    weights: str | None  # a digest; None for random weights
    code: str | None = None  # a digest of a user's own network, so that changing it is changing a setting


@dataclass(frozen=True)
class Backbone:
    settings: BackboneSettings
    weights: Path | None

    @property
    def files(self) -> dict[str, Path]:
        return {"weights": self.weights} if self.weights else {}

    def for_patches_of(self, patch_um: float | None) -> "Backbone":
        """A foundation model then encodes a patch as tiles at its own scale. Others stay as they are."""
        encoder = self.settings.encoder.for_patches_of(patch_um)
        return replace(self, settings=self.settings.model_copy(update={"encoder": encoder}))


def find_backbone(
    name: str,
    input_px: int,
    pretrained: bool = True,
    normalisation: Normalisation = "none",
    arguments: Mapping[str, Any] | None = None,
) -> Backbone:
    """Check that the backbone can be built at this size and takes its weights, and download those if need be.

    A network that would drop border pixels at `input_px` gets the next size that it sees whole. A foundation
    model keeps its own size.
    """
    repository = file = None
    if foundation := find_foundation_model(name):
        name, encoder, repository = foundation.name, foundation.encoder, foundation.repository
    elif name.startswith(HUB_PREFIX):
        repository = name.removeprefix(HUB_PREFIX)
        encoder = _described(fetch_hub_file(repository, CONFIG_FILE), input_px)
    elif _is_local(name):
        name, encoder, file = _local(name, input_px)
    else:
        encoder, repository = _named(name, input_px)
    encoder = replace(encoder, normalisation=normalisation, arguments=encoder.arguments | dict(arguments or {}))
    try:
        encoder, untrained, code = _fitted_to_size(encoder)
    except UnknownNetworkError as error:
        raise InputError(f"{name}: {error}") from error
    except (RuntimeError, AssertionError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} cannot be built for {input_px} px images ({str(error)[:200]}). Change input_px, or the backbone."
        ) from error
    if not pretrained:
        return Backbone(BackboneSettings(name=name, encoder=encoder, weights=None, code=code), None)
    if code and not file and not repository:
        file = _declared_weights(name)
    if not file and not repository:
        raise WeightsError(f"timm has no pretrained weights for {name} on huggingface.co. Choose another backbone.")
    file = file or fetch_hub_file(str(repository), weights_file_name(str(repository)))
    try:
        stored = [key for key in read_tensor_names(file) if not key.endswith(BUFFERS)]
        # timm loads some models leniently, and would leave random weights in place.
        built = dict(_seeded(encoder, file).backbone.named_parameters())
        for key, loaded in built.items():
            if loaded.ndim > 1 and loaded.std() > 0 and torch.equal(loaded, untrained[key]):
                raise KeyError(f"it lacks {key}")
        # It also drops the weights of layers that it did not build. Those of the classifier are not needed.
        stages = {key.partition(".")[0] for key in built if not key.startswith(("head", "classifier"))}
        unused = [key for key in stored if key not in built and key.partition(".")[0] in stages]
        if unused and built.keys() <= set(stored):  # otherwise timm has renamed them
            raise KeyError(f"it also has {unused[0]}")
    except (RuntimeError, SafetensorError, KeyError, ValueError) as error:
        raise InputError(
            f"{file}: does not hold the weights of {encoder.architecture} ({' '.join(str(error).split())[:300]}). "
            "Check the file, and set backbone_arguments if the model's page builds it with arguments. "
            "Name a foundation model before its file, as in uni=FILE."
        ) from error
    return Backbone(BackboneSettings(name=name, encoder=encoder, weights=full_file_digest(file), code=code), file)


def _fitted_to_size(encoder: EncoderSettings) -> tuple[EncoderSettings, Parameters, str | None]:
    """At a size that it sees whole, with its random weights, and the digest of its code if that is the user's."""
    network = _seeded(encoder, None)
    if (encoder.architecture, encoder.size) != AS_PUBLISHED:
        size = network.uncropped_input_size(encoder.size)
        if size != encoder.size:
            encoder = replace(encoder, size=size)
            network = _seeded(encoder, None)
    code = (
        digest(network_definition(encoder.architecture, network.backbone))
        if is_custom_network(encoder.architecture)
        else None
    )
    return encoder, dict(network.backbone.named_parameters()), code


def _declared_weights(name: str) -> Path:
    if not (file := timm_config(name).file) or not Path(file).is_file():
        raise WeightsError(
            f"{name} is your own network, and no file of its weights is known. Name one, as in "
            f"{name}=weights.safetensors, or set pretrained = false to start from random weights."
        )
    return Path(file)


def check_custom_network(backbone: BackboneSettings | None, model: Path, warn: Callable[[str], None]) -> None:
    """A model holds its weights, but not the code of a user's own network."""
    if not (backbone and backbone.code):
        return
    try:
        code = _fitted_to_size(backbone.encoder)[2]
    except UnknownNetworkError as error:
        raise InputError(f"{model}: is built on a network that is not registered here. {error}") from error
    if code != backbone.code:
        warn(f"The code of {backbone.encoder.architecture} is not what {model} was trained with. Check what changed.")


def _seeded(encoder: EncoderSettings, weights: Path | None) -> Encoder:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Encoder(encoder, weights)


def _named(name: str, input_px: int) -> tuple[EncoderSettings, str | None]:
    if name.lower() == DINOV2:
        encoder, repository = _named("vit_small_patch14_dinov2.lvd142m", input_px)
        return replace(encoder, arguments={"global_pool": "avg", "fc_norm": False}), repository
    try:
        config = timm_config(f"{name}.{PINNED_TAGS[name]}" if name in PINNED_TAGS else name)
    except (RuntimeError, UnknownNetworkError) as error:  # the first is timm's, for an unknown tag
        cause = error if isinstance(error, UnknownNetworkError) else f"timm has no model named {name}."
        raise InputError(f"{cause} Or try one of {', '.join([DINOV2, *PINNED_TAGS, *FOUNDATION_MODELS])}.") from error
    tagged = f"{config.architecture}.{config.tag}" if config.tag else str(config.architecture)
    return EncoderSettings(tagged, input_px), config.hf_hub_id


def _local(text: str, input_px: int) -> tuple[str, EncoderSettings, Path]:
    architecture, _, location = text.partition("=") if "=" in text and not Path(text).exists() else ("", "", text)
    file = Path(location).expanduser()
    if file.is_dir():
        usual = [file.resolve() / name for name in WEIGHTS_FILES]
        file = next(filter(Path.is_file, usual), usual[0])
    if not file.is_file():
        raise WeightsError(f"{file}: no such file of weights. Check the path.")
    if foundation := find_foundation_model(architecture):
        return foundation.name, foundation.encoder, file
    name = file.parent.resolve().name if file.name in WEIGHTS_FILES else file.stem
    if not architecture and (file.parent / CONFIG_FILE).is_file():
        return name, _described(file.parent / CONFIG_FILE, input_px), file
    if not architecture and not timm.is_model(file.stem):
        raise InputError(
            f"{file}: has no {CONFIG_FILE} beside it. Name its model, as in {shlex.quote(f'resnet50.tv_in1k={file}')}."
        )
    return name, _of_architecture(architecture or file.stem, file, input_px), file


def _of_architecture(architecture: str, file: Path, input_px: int) -> EncoderSettings:
    """Weights do not say by what mean and deviation their pixels are scaled, and models of one architecture differ."""
    encoder, repository = _named(architecture, input_px)
    untagged, _, tag = architecture.partition(".")
    if (beside := file.parent / CONFIG_FILE).is_file():
        config = _config(beside)
        if config.get("architecture", untagged) == untagged and "mean" in config.get("pretrained_cfg", config):
            return _described(beside, input_px, encoder.architecture)
    published = find_local_hub_file(repository, SAFETENSORS_FILE) if repository else None
    if tag or is_custom_network(architecture) or (published and full_file_digest(published) == full_file_digest(file)):
        return encoder
    default = timm_config(encoder.architecture)
    raise InputError(
        f"{file}: nothing says by what mean and deviation these weights scale their pixels. Take both from the "
        f'model\'s page, and put {{"mean": [R, G, B], "std": [R, G, B]}} in {beside}. If they are {default.mean} and '
        f"{default.std}, as for timm's own weights, name those instead: {encoder.architecture}={file}."
    )


def _config(path: Path) -> dict[str, Any]:
    if not isinstance(config := read_json(path), dict):
        raise InputError(f"{path}: does not describe a timm model. Only those can be backbones.")
    return config


def _described(path: Path, input_px: int, architecture: str | None = None) -> EncoderSettings:
    """From the config.json that timm publishes with a model."""
    config = _config(path)
    try:
        pooling = {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
        stated = config.get("pretrained_cfg", config)
        arguments = pooling | config.get("model_args", {})
        mean, deviation = tuple(stated["mean"]), tuple(stated["std"])
        if {len(mean), len(deviation)} != {3} or min(deviation) <= 0 or not all(0 <= x <= 1 for x in mean + deviation):
            raise InputError(f"{path}: `mean` and `std` must each be three numbers, for pixels from 0 to 1.")
        return EncoderSettings(architecture or config["architecture"], input_px, arguments, mean, deviation)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: does not describe a timm model ({error!r}). Only those can be backbones.") from error


def backbone_hub_files(name: str) -> list[tuple[str, str]]:
    """The repository and name of each file that a backbone needs from the hub."""
    if foundation := find_foundation_model(name):
        return [(foundation.repository, weights_file_name(foundation.repository))]
    if name.startswith(HUB_PREFIX):
        repository = name.removeprefix(HUB_PREFIX)
        return [(repository, CONFIG_FILE), (repository, weights_file_name(repository))]
    published = None if _is_local(name) else _named(name, 0)[1]
    return [(published, SAFETENSORS_FILE)] if published else []


def _is_local(name: str) -> bool:
    return "=" in name or Path(name).is_dir() or Path(name).suffix.lower() in (".safetensors", *PICKLE_SUFFIXES)


def read_tensor_names(file: Path) -> list[str]:
    """Refuses a pickle of anything but tensors, so call it before the file goes to timm."""
    if file.suffix.lower() not in PICKLE_SUFFIXES:
        with safe_open(file, "pt") as opened:
            return list(opened.keys())
    try:
        content = torch.load(file, map_location="meta", weights_only=True)
    except (pickle.UnpicklingError, EOFError, IndexError, OSError) as error:
        raise InputError(
            f"{file}: is damaged, or is a pickle of more than tensors, which could run code. Download it again; "
            "or, if you trust it, save its state dict alone with safetensors.torch.save_file."
        ) from error
    if not isinstance(content, Mapping):
        raise InputError(f"{file}: holds no state dict. Save one with torch.save(model.state_dict(), FILE).")
    return list(content.get("state_dict", content))
