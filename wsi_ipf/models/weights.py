"""Finding a backbone's pretrained weights."""

from dataclasses import dataclass
from pathlib import Path

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from classify.backbones import Encoder
from wsi_ipf.errors import InputError

# timm's default weights for a name can change between releases.
PINNED_TAGS = {"resnet18": "a1_in1k", "resnet50": "a1_in1k"} | dict.fromkeys(
    ("vgg16", "vgg19", "inception_v3", "densenet121", "densenet169", "densenet201"), "tv_in1k"
)
WEIGHTS_FILE = "model.safetensors"


class WeightsError(InputError):
    """Pretrained weights are neither on this machine nor within its reach."""


@dataclass(frozen=True)
class Backbone:
    name: str  # with its weights' tag
    weights: Path | None


def find_backbone(name: str, input_px: int, pretrained: bool = True) -> Backbone:
    """Check that the backbone can be built at this size, and download its weights if need be."""
    tagged = f"{name}.{PINNED_TAGS[name]}" if name in PINNED_TAGS else name
    try:
        config = timm.get_pretrained_cfg(tagged)
    except RuntimeError:
        config = None
    if config is None:
        raise InputError(f"timm has no model named {name}. Try one of {', '.join(PINNED_TAGS)}.")
    tagged = f"{config.architecture}.{config.tag}" if config.tag else tagged
    try:
        Encoder(tagged, input_px)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"{name} cannot take {input_px} px images. Change input_px, or the backbone.") from error
    return Backbone(tagged, _weights(tagged, config.hf_hub_id) if pretrained else None)


def _weights(name: str, repository: str | None) -> Path:
    if not repository:
        raise WeightsError(f"timm has no pretrained weights for {name} on huggingface.co. Choose another backbone.")
    cached = try_to_load_from_cache(repository, WEIGHTS_FILE)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, WEIGHTS_FILE))
    except Exception as error:  # the hub's errors depend on its version and on its HTTP library
        raise WeightsError(
            f"The weights of {name} are not on this machine and could not be downloaded ({type(error).__name__}). "
            f"On a machine that reaches huggingface.co, run `hf download {repository} {WEIGHTS_FILE}`, "
            "then copy ~/.cache/huggingface here."
        ) from error
