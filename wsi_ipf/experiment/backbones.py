"""Finding a backbone and its pretrained weights: by name, on the hub, or in a file."""

import pickle
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from safetensors import SafetensorError, safe_open

from classify import transformers_vit
from classify.backbones import Encoder, UnknownNetworkError, is_custom_network, network_definition, timm_config
from classify.settings import EncoderSettings, Normalisation
from wsi_ipf.core.digests import digest, full_file_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.foundation_models import (
    FOUNDATION_MODELS,
    FROM_CONFIG,
    SAFETENSORS_FILE,
    FoundationModel,
    find_foundation_model,
)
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
DINOV2_MODELS = {DINOV2: "vit_small_patch14_dinov2.lvd142m", "dinov2-b": "vit_base_patch14_dinov2.lvd142m"}
# It keeps the size that the paper gave it, although its unpadded convolutions then drop the last 5 px.
PAPER_INCEPTION = ("inception_v3.tv_in1k", 224)
CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"  # where transformers keeps the pixels' mean and std
BUFFER_SUFFIXES = ("running_mean", "running_var", "num_batches_tracked", "_index", "mask", "_table", "_idxs")
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")

Parameters = dict[str, torch.nn.Parameter]
FindFile = Callable[[str], Path]  # gives the path of a model's file, by its name


class BackboneSettings(Settings):
    """A backbone as keys and manifests record it, without any path."""

    name: str  # as results show it; never a path
    encoder: EncoderSettings
    weights: str | None  # a digest; None for random weights
    code: str | None = None  # a digest of a user's own network, so that changing it is changing a setting


@dataclass(frozen=True)
class Backbone:
    """A backbone's settings, and the file of its pretrained weights if it has any."""

    settings: BackboneSettings
    weights: Path | None

    @property
    def files(self) -> dict[str, Path]:
        """The `files` of a task that uses this backbone."""
        return {"weights": self.weights} if self.weights else {}

    def for_patches_of(self, patch_um: float | None) -> "Backbone":
        """Return the backbone for patches of this width, which a foundation model tiles at its own scale."""
        encoder = self.settings.encoder.for_patches_of(patch_um)
        return replace(self, settings=self.settings.model_copy(update={"encoder": encoder}))


class BackboneSource(NamedTuple):
    """What a backbone's name stands for: a network, and the hub repository or the file of its weights, if known."""

    name: str
    encoder: EncoderSettings
    repository: str | None = None
    file: Path | None = None


def find_backbone(
    name: str,
    input_px: int,
    pretrained: bool = True,
    normalisation: Normalisation = "none",
    arguments: Mapping[str, Any] | None = None,
) -> Backbone:
    """Check that a backbone can be built at this size and takes its weights, and download those if need be.

    Args:
        name: A foundation model, a timm name, `hf-hub:REPOSITORY`, a file or folder of weights, or `NAME=FILE`.
        input_px: The width of its input. A network that would drop border pixels gets the next size that it sees
            whole, and a foundation model keeps its own.
        pretrained: Whether to find weights for it.
        normalisation: The stain normalisation in front of it.
        arguments: Further keywords for `timm.create_model`.

    Raises:
        WeightsError: If its weights cannot be found.
        InputError: If it cannot be built, or the weights are not its own.
    """
    name, encoder, repository, file = _resolve_source(name, input_px)
    encoder = replace(encoder, normalisation=normalisation, arguments=encoder.arguments | dict(arguments or {}))
    try:
        encoder, untrained, code = _fit_input_size(encoder)
    except UnknownNetworkError as error:
        raise InputError(f"{name}: {error}") from error
    except (RuntimeError, ArithmeticError, AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{name} cannot be built for {input_px} px images ({str(error)[:200]})."
        if encoder.architecture == transformers_vit.ARCHITECTURE:
            raise InputError(f"{cause} Its {CONFIG_FILE} may ask for something that timm's network lacks.") from error
        raise InputError(f"{cause} Change input_px, or the backbone.") from error
    if not pretrained:
        return Backbone(BackboneSettings(name=name, encoder=encoder, weights=None, code=code), weights=None)

    if not file:
        if repository:
            file = fetch_hub_file(repository, weights_file_name(repository))
        elif code:
            file = _find_declared_weights(name)
        else:
            raise WeightsError(f"timm has no pretrained weights for {name} on huggingface.co. Choose another backbone.")
    _require_matching_weights(encoder, file, untrained)
    return Backbone(BackboneSettings(name=name, encoder=encoder, weights=full_file_digest(file), code=code), file)


def check_custom_network(backbone: BackboneSettings | None, model: Path, warn: Callable[[str], None]) -> None:
    """Check the code of a user's own network, which a saved model does not hold.

    Args:
        backbone: The model's backbone. Nothing is checked if it has none, or is not the user's own.
        model: The model's folder, for messages.
        warn: Called with a message if the code has changed since training.

    Raises:
        InputError: If the network is not registered with timm.
    """
    if not (backbone and backbone.code):
        return
    try:
        _, _, code = _fit_input_size(backbone.encoder)
    except UnknownNetworkError as error:
        raise InputError(f"{model}: is built on a network that is not registered here. {error}") from error
    if code != backbone.code:
        warn(f"The code of {backbone.encoder.architecture} is not what {model} was trained with. Check what changed.")


def backbone_hub_files(name: str) -> list[tuple[str, str]]:
    """Return the repository and name of each file that a backbone needs from the hub."""
    if foundation := find_foundation_model(name):
        configs = [CONFIG_FILE] if foundation.architecture == FROM_CONFIG else []
        return [(foundation.repository, file) for file in (*configs, weights_file_name(foundation.repository))]
    if name.startswith(HUB_PREFIX):
        repository = name.removeprefix(HUB_PREFIX)
        configs = [CONFIG_FILE]
        with suppress(InputError):  # the caller meets it again when it fetches the file
            if _is_transformers_config(_read_config(fetch_hub_file(repository, CONFIG_FILE))):
                configs.append(PREPROCESSOR_FILE)
        return [(repository, file) for file in (*configs, weights_file_name(repository))]
    if _is_local(name):
        return []
    _, timm_repository = _resolve_timm_name(name, input_px=0)
    return [(timm_repository, SAFETENSORS_FILE)] if timm_repository else []


def _resolve_source(name: str, input_px: int) -> BackboneSource:
    """Work out which kind of name the user gave, and what it stands for."""
    if foundation := find_foundation_model(name):
        encoder = _foundation_encoder(foundation, partial(fetch_hub_file, foundation.repository))
        return BackboneSource(foundation.name, encoder, repository=foundation.repository)
    if name.startswith(HUB_PREFIX):
        repository = name.removeprefix(HUB_PREFIX)
        encoder = _encoder_from_config(partial(fetch_hub_file, repository), input_px)
        return BackboneSource(name, encoder, repository=repository)
    if _is_local(name):
        return _resolve_local_weights(name, input_px)
    if "/" in name:
        raise InputError(f"{name}: no such folder of weights. For a model on huggingface.co, give {HUB_PREFIX}{name}.")
    encoder, timm_repository = _resolve_timm_name(name, input_px)
    return BackboneSource(name, encoder, repository=timm_repository)


def _require_matching_weights(encoder: EncoderSettings, file: Path, untrained: Parameters) -> None:
    """Raise `InputError` unless the file fills all the network's weights, and has none for layers that it lacks."""
    try:
        stored = [key for key in read_tensor_names(file) if not key.endswith(BUFFER_SUFFIXES)]
        # timm loads some models leniently, and would leave random weights in place.
        loaded = dict(_build_seeded(encoder, file).backbone.named_parameters())
        for key, parameter in loaded.items():
            if parameter.ndim > 1 and parameter.std() > 0 and torch.equal(parameter, untrained[key]):
                raise KeyError(f"it lacks {key}")
        # It also drops the weights of layers that it did not build. Those of the classifier are not needed.
        stages = {key.partition(".")[0] for key in loaded if not key.startswith(("head", "classifier"))}
        unused = [key for key in stored if key not in loaded and key.partition(".")[0] in stages]
        if unused and loaded.keys() <= set(stored):  # otherwise timm has renamed them
            raise KeyError(f"it also has {unused[0]}")
    except (RuntimeError, SafetensorError, KeyError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{file}: does not hold the weights of {encoder.architecture} ({cause}). "
            "Check the file, and set backbone_arguments if the model's page builds it with arguments. "
            "Name a foundation model before its file, as in uni=FILE."
        ) from error


def _fit_input_size(encoder: EncoderSettings) -> tuple[EncoderSettings, Parameters, str | None]:
    """Return settings whose size drops no pixel, the random weights, and the digest of any custom code."""
    network = _build_seeded(encoder, None)
    if (encoder.architecture, encoder.size) != PAPER_INCEPTION:
        size = network.uncropped_input_size(encoder.size)
        if size != encoder.size:
            encoder = replace(encoder, size=size)
            network = _build_seeded(encoder, None)
    code = None
    if is_custom_network(encoder.architecture):
        code = digest(network_definition(encoder.architecture, network.backbone))
    return encoder, dict(network.backbone.named_parameters()), code


def _find_declared_weights(name: str) -> Path:
    """Return the file of weights that a custom network declares in its timm configuration."""
    file = timm_config(name).file
    if not file or not Path(file).is_file():
        raise WeightsError(
            f"{name} is your own network, and no file of its weights is known. Name one, as in "
            f"{name}=weights.safetensors, or set pretrained = false to start from random weights."
        )
    return Path(file)


def _build_seeded(encoder: EncoderSettings, weights: Path | None) -> Encoder:
    """Build an encoder with the same random weights every time, leaving torch's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Encoder(encoder, weights)


def _resolve_timm_name(name: str, input_px: int) -> tuple[EncoderSettings, str | None]:
    """Return the encoder for a timm name, and the hub repository of its weights if it has one."""
    if name.lower() in DINOV2_MODELS:
        encoder, repository = _resolve_timm_name(DINOV2_MODELS[name.lower()], input_px)
        return replace(encoder, arguments={"global_pool": "avg", "fc_norm": False}), repository
    try:
        config = timm_config(f"{name}.{PINNED_TAGS[name]}" if name in PINNED_TAGS else name)
    except (RuntimeError, UnknownNetworkError) as error:  # the first is timm's, for an unknown tag
        cause = error if isinstance(error, UnknownNetworkError) else f"timm has no model named {name}."
        raise InputError(
            f"{cause} Or try one of {', '.join([*DINOV2_MODELS, *PINNED_TAGS, *FOUNDATION_MODELS])}."
        ) from error
    tagged = f"{config.architecture}.{config.tag}" if config.tag else str(config.architecture)
    return EncoderSettings(tagged, input_px), config.hf_hub_id


def _resolve_local_weights(text: str, input_px: int) -> BackboneSource:
    """Resolve a file or folder of weights, which may follow `ARCHITECTURE=`."""
    architecture = ""
    location = text
    if "=" in text and not Path(text).exists():
        architecture, _, location = text.partition("=")
    file = Path(location).expanduser()
    if file.is_dir():
        candidates = [file.resolve() / name for name in WEIGHTS_FILES]
        if not any(map(Path.is_file, candidates)):
            raise WeightsError(
                f"{file}: holds no {' or '.join(WEIGHTS_FILES)}. Name the file of weights itself. If they are in "
                "shards, save them as one file: transformers' save_pretrained does with a large max_shard_size."
            )
        file = next(filter(Path.is_file, candidates))
    if not file.is_file():
        raise WeightsError(f"{file}: no such file of weights. Check the path.")
    find_file = partial(_find_file_beside, file)
    if foundation := find_foundation_model(architecture):
        return BackboneSource(foundation.name, _foundation_encoder(foundation, find_file), file=file)

    name = file.parent.resolve().name if file.name in WEIGHTS_FILES else file.stem
    if not architecture and (file.parent / CONFIG_FILE).is_file():
        return BackboneSource(name, _encoder_from_config(find_file, input_px), file=file)
    if not architecture and not timm.is_model(file.stem):
        raise InputError(
            f"{file}: has no {CONFIG_FILE} beside it. Copy that from the model's repository. Or, for one of timm's "
            f"networks, name it, as in {shlex.quote(f'resnet50.tv_in1k={file}')}."
        )
    return BackboneSource(name, _encoder_for_weights_file(architecture or file.stem, file, input_px), file=file)


def _find_file_beside(weights: Path, name: str) -> Path:
    """Return the file of this name in the folder of a model's weights, which must have it."""
    file = weights.with_name(name)
    if not file.is_file():
        raise InputError(f"{weights}: has no {name} beside it. Copy that from the model's repository too.")
    return file


def _encoder_for_weights_file(architecture: str, file: Path, input_px: int) -> EncoderSettings:
    """Return the encoder for a file of weights, if its input's mean and std are known.

    Weights do not say how their pixels are scaled, and models of one architecture differ in that.
    """
    encoder, repository = _resolve_timm_name(architecture, input_px)
    untagged, _, tag = architecture.partition(".")
    config_path = file.parent / CONFIG_FILE
    if config_path.is_file():
        config = _read_config(config_path)
        if config.get("architecture", untagged) == untagged and "mean" in config.get("pretrained_cfg", config):
            return _encoder_from_config(file.with_name, input_px, encoder.architecture)
    published = find_local_hub_file(repository, SAFETENSORS_FILE) if repository else None
    if tag or is_custom_network(architecture) or (published and full_file_digest(published) == full_file_digest(file)):
        return encoder
    default = timm_config(encoder.architecture)
    raise InputError(
        f"{file}: nothing says by what mean and deviation these weights scale their pixels. Take both from the "
        f'model\'s page, and put {{"mean": [R, G, B], "std": [R, G, B]}} in {config_path}. '
        f"If they are {default.mean} and {default.std}, as for timm's own weights, name those instead: "
        f"{encoder.architecture}={file}."
    )


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if not isinstance(config, dict):
        raise _unusable_config_error(path, "it is no JSON object")
    return config


def _unusable_config_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path}: does not describe a timm model, or a ViT or DINOv2 of transformers ({cause}). "
        "Only those can be backbones."
    )


def _is_transformers_config(config: Mapping[str, Any]) -> bool:
    return "model_type" in config and "architecture" not in config


def _foundation_encoder(model: FoundationModel, find_file: FindFile) -> EncoderSettings:
    """Return a foundation model's encoder, reading its config.json if that describes the network."""
    if model.architecture != FROM_CONFIG:
        return model.encoder
    architecture, arguments = _network_from_config(find_file(CONFIG_FILE))
    return replace(model.encoder, architecture=architecture, arguments=arguments | dict(model.arguments))


def _encoder_from_config(find_file: FindFile, input_px: int, architecture: str | None = None) -> EncoderSettings:
    """Return the encoder that a model's files describe, in the format of timm or of transformers.

    `architecture` overrides that of a timm config.json.
    """
    path = find_file(CONFIG_FILE)
    architecture, arguments = _network_from_config(path, architecture)
    if architecture == transformers_vit.ARCHITECTURE:
        path = find_file(PREPROCESSOR_FILE)
    mean, std = _pixel_statistics(path)
    return EncoderSettings(architecture, input_px, arguments, mean, std)


def _network_from_config(path: Path, architecture: str | None = None) -> tuple[str, dict[str, Any]]:
    """Return timm's name for the network of a config.json, and the keywords that build it."""
    config = _read_config(path)
    try:
        if not architecture and _is_transformers_config(config):
            return transformers_vit.ARCHITECTURE, transformers_vit.network_arguments(config)
        pooling = {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
        return architecture or config["architecture"], pooling | config.get("model_args", {})
    except (ValueError, KeyError, TypeError) as error:
        raise _unusable_config_error(path, repr(error)) from error


def _pixel_statistics(path: Path) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and std of pixels from 0 to 1, by a timm config.json or a preprocessor_config.json."""
    config = _read_config(path)
    keys = ("image_mean", "image_std") if path.name == PREPROCESSOR_FILE else ("mean", "std")
    if config.get("do_normalize") is False:
        config |= {keys[0]: (0.0, 0.0, 0.0), keys[1]: (1.0, 1.0, 1.0)}
    try:
        rescale_factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        white = round(255 * rescale_factor, 4)  # on the scale of the stated mean and std
        mean, std = (tuple(value / white for value in config.get("pretrained_cfg", config)[key]) for key in keys)
        is_valid = {len(mean), len(std)} == {3} and min(std) > 0 and all(0 <= value <= 1 for value in mean + std)
    except (KeyError, TypeError, ZeroDivisionError):
        is_valid = False
    if not is_valid:
        raise InputError(f"{path}: `{keys[0]}` and `{keys[1]}` must each be three numbers, for pixels from 0 to 1.")
    return mean, std


def _is_local(name: str) -> bool:
    return "=" in name or Path(name).is_dir() or Path(name).suffix.lower() in (".safetensors", *PICKLE_SUFFIXES)


def read_tensor_names(file: Path) -> list[str]:
    """Return the names of the tensors in a file of weights, without running any code that it holds.

    A pickle of anything but tensors is refused, so call this before the file goes to timm.
    """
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
