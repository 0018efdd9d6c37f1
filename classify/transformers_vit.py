"""timm's vision transformer, built from a ViT or DINOv2 checkpoint in the format of Hugging Face's transformers."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from timm.layers.pos_embed import resample_abs_pos_embed
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

ARCHITECTURE = "vit_from_transformers"
DINOV2_TYPES = ("dinov2", "dinov2_with_registers")
MODEL_TYPES = ("vit", *DINOV2_TYPES)
ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}  # those that timm names otherwise

UNUSED_TENSORS = re.compile(r"^(pooler|classifier|decoder)\.|mask_token$")
# Applied in turn. Files keep the names of transformers 4; the `state_dict` of version 5 has the `_proj` names.
RENAMES = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.cls_token": "cls_token",
    r"^layernorm\.": "norm.",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"attention\.attention\.(?:(q)uery|(k)ey|(v)alue)": r"attn.\1\2\3",
    r"attention\.([qkv])_proj": r"attn.\1",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.(weights_out|down_proj)": "mlp.fc2",
}
# The layers that timm computes as one, by the name that it gives them.
FUSED_LAYERS = {"attn.qkv": ("attn.q", "attn.k", "attn.v"), "mlp.fc1": ("mlp.gate_proj", "mlp.up_proj")}

# `register_model` looks this up by its name.
default_cfgs = generate_default_cfgs({ARCHITECTURE: {"fixed_input_size": True, "num_classes": 0}})


def network_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords with which `ARCHITECTURE` is the network of a config.json of transformers.

    A key that the file leaves out has transformers' default.

    Raises:
        ValueError: If the model is not one of `MODEL_TYPES`.
    """
    model_type = config["model_type"]
    if model_type not in MODEL_TYPES:
        raise ValueError(f"its model_type is {model_type}, and not one of {', '.join(MODEL_TYPES)}")
    is_dinov2 = model_type in DINOV2_TYPES
    width = config.get("hidden_size", 768)
    activation = config.get("hidden_act", "gelu")
    # Hibou has registers under the plain model_type.
    registers = config.get("num_register_tokens", 4 if model_type == "dinov2_with_registers" else 0)
    arguments = {
        "embed_dim": width,
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        "patch_size": config.get("patch_size", 14 if model_type == "dinov2" else 16),
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": ACTIVATIONS.get(activation, activation),
        "norm_eps": config.get("layer_norm_eps", 1e-6 if is_dinov2 else 1e-12),
        "reg_tokens": registers,
        "antialias": model_type == "dinov2_with_registers" or registers > 0,
    }
    if not is_dinov2:
        return arguments | {"mlp_width": config.get("intermediate_size", 3072)}

    arguments["init_values"] = 1.0  # any value gives the blocks their layer scales
    arguments["mlp_width"] = int(width * config.get("mlp_ratio", 4))
    if config.get("use_swiglu_ffn"):
        gate_width = 8 * math.ceil(int(arguments["mlp_width"] * 2 / 3) / 8)
        arguments |= {"mlp_width": 2 * gate_width, "mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
    return arguments


@register_model
def vit_from_transformers(
    pretrained: bool = False,
    *,
    embed_dim: int = 768,
    mlp_width: int = 3072,
    norm_eps: float = 1e-6,
    antialias: bool = False,
    **arguments: Any,
) -> nn.Module:
    """Build a vision transformer whose features are transformers' `last_hidden_state[:, 0]`.

    Args:
        pretrained: Whether to load the file that timm's `pretrained_cfg_overlay` names.
        embed_dim: The width of a token.
        mlp_width: The number of outputs of an MLP's first layer.
        norm_eps: The epsilon of the layer norms.
        antialias: Whether position embeddings are smoothed when they are resampled for another image size.
        **arguments: Further keywords of timm's `VisionTransformer`.
    """
    return build_model_with_cfg(
        VisionTransformer,
        ARCHITECTURE,
        pretrained,
        pretrained_filter_fn=partial(_convert_state_dict, antialias=antialias),
        embed_dim=embed_dim,
        mlp_ratio=(mlp_width + 0.5) / embed_dim,  # timm rounds the product down
        norm_layer=partial(nn.LayerNorm, eps=norm_eps),
        no_embed_class=True,
        **arguments,
    )


def _convert_state_dict(state: Mapping[str, Tensor], network: VisionTransformer, antialias: bool) -> dict[str, Tensor]:
    """Return a checkpoint's tensors under timm's names, with position embeddings for the network's image size."""
    converted = {}
    for name, tensor in state.items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if not UNUSED_TENSORS.search(name):
            converted[name] = tensor

    for fused, layers in FUSED_LAYERS.items():
        for name in [name for name in converted if f".{layers[0]}." in name]:
            parts = [converted.pop(name.replace(layers[0], layer)) for layer in layers]
            converted[name.replace(layers[0], fused)] = torch.cat(parts)

    # Registers have no position, so the class token's is added to it for good.
    positions = converted["pos_embed"].float()
    converted["cls_token"] = converted["cls_token"] + positions[:, :1]
    converted["pos_embed"] = resample_abs_pos_embed(
        positions[:, 1:], list(network.patch_embed.grid_size), num_prefix_tokens=0, antialias=antialias
    )
    return converted
