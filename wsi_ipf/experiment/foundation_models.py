"""Pathology foundation models: how each is built, and how its input is scaled."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from classify.settings import EncoderSettings, TokenPooling

TILE_PX = 224
SAFETENSORS_FILE = "model.safetensors"
STATE_DICT_FILE = "pytorch_model.bin"
SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
LAYER_SCALE = {"init_values": 1e-5}

UNPOOLED = {"global_pool": ""}
FROM_CONFIG = ""  # in place of an architecture

PerChannel = tuple[float, float, float]
HALF = (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class FoundationModel:
    """A published pathology backbone: where its weights are, how timm builds it, and what input it expects."""

    name: str
    repository: str  # on huggingface.co
    architecture: str  # timm's name, or `FROM_CONFIG` if the model's config.json describes the network
    arguments: Mapping[str, Any] = field(default_factory=dict)
    mean: PerChannel = (0.485, 0.456, 0.406)
    std: PerChannel = (0.229, 0.224, 0.225)
    pooling: TokenPooling = "own"
    tile_um: float = 0.5 * TILE_PX  # the width of the tissue in one input
    cropped_from_px: int | None = None  # its publisher gives it the centre of a tile of this size
    file: str = STATE_DICT_FILE
    gated: bool = True  # downloading it needs an account that was granted access

    @property
    def encoder(self) -> EncoderSettings:
        """The settings from which the model is built, but for what is left to its config.json."""
        return EncoderSettings(
            self.architecture,
            TILE_PX,
            dict(self.arguments),
            self.mean,
            self.std,
            pooling=self.pooling,
            tile_um=self.tile_um,
        )


def _kaiko(size: str, architecture: str) -> FoundationModel:
    """Return one of kaiko.ai's models. They publish on GitHub, so the repository is a third party's copy."""
    repository = f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms"
    return FoundationModel(
        f"kaiko-{size}", repository, architecture, mean=HALF, std=HALF, file=SAFETENSORS_FILE, gated=False
    )


def _class_token_of(model: FoundationModel) -> FoundationModel:
    """Return the variant of a model whose features are its class token alone."""
    return replace(model, name=f"{model.name}-cls", pooling="own")


UNI2_SHAPE = {"embed_dim": 1536, "depth": 24, "num_heads": 24, "mlp_ratio": 2.66667 * 2}
VIRCHOW_ARGUMENTS = {**LAYER_SCALE, **SWIGLU, **UNPOOLED, "mlp_ratio": 5.3375}
VIRCHOW = FoundationModel(
    "virchow", "paige-ai/Virchow", "vit_huge_patch14_224", VIRCHOW_ARGUMENTS, pooling="class+mean"
)
VIRCHOW2 = replace(
    VIRCHOW, name="virchow2", repository="paige-ai/Virchow2", arguments=VIRCHOW_ARGUMENTS | {"reg_tokens": 4}
)
H_OPTIMUS = FoundationModel(
    "h-optimus-0",
    "bioptimus/H-optimus-0",
    "vit_giant_patch14_reg4_dinov2",
    LAYER_SCALE,
    mean=(0.707223, 0.578729, 0.703617),
    std=(0.211883, 0.230117, 0.177517),
)
HIBOU = FoundationModel(
    "hibou-b",
    "histai/hibou-b",
    FROM_CONFIG,
    mean=(0.7068, 0.5755, 0.722),
    std=(0.195, 0.2316, 0.1816),
    file=SAFETENSORS_FILE,
)
MIDNIGHT = FoundationModel(
    "midnight",
    "kaiko-ai/midnight",
    FROM_CONFIG,
    UNPOOLED,
    mean=HALF,
    std=HALF,
    pooling="class+mean",
    file=SAFETENSORS_FILE,
    gated=False,
)
FOUNDATION_MODELS = {
    model.name: model
    for model in (
        # UNI and UNI2-h take 256 px at 0.5 µm, shrunk to 224.
        FoundationModel("uni", "MahmoodLab/UNI", "vit_large_patch16_224", LAYER_SCALE, tile_um=128),
        FoundationModel(
            "uni2-h",
            "MahmoodLab/UNI2-h",
            "vit_giant_patch14_224",
            {**UNI2_SHAPE, **LAYER_SCALE, **SWIGLU, "reg_tokens": 8, "no_embed_class": True},
            tile_um=128,
        ),
        VIRCHOW,
        _class_token_of(VIRCHOW),
        VIRCHOW2,
        _class_token_of(VIRCHOW2),
        H_OPTIMUS,
        replace(H_OPTIMUS, name="h-optimus-1", repository="bioptimus/H-optimus-1"),
        replace(H_OPTIMUS, name="h0-mini", repository="bioptimus/H0-mini", architecture=FROM_CONFIG, arguments=SWIGLU),
        FoundationModel(
            "prov-gigapath",
            "prov-gigapath/prov-gigapath",
            "vit_giant_patch14_dinov2",
            {**LAYER_SCALE, "patch_size": 16, "mlp_ratio": 5.33334},
            cropped_from_px=256,
        ),
        FoundationModel("phikon", "owkin/phikon", FROM_CONFIG, gated=False),
        FoundationModel("phikon-v2", "owkin/phikon-v2", FROM_CONFIG, file=SAFETENSORS_FILE, gated=False),
        MIDNIGHT,
        _class_token_of(MIDNIGHT),
        HIBOU,
        replace(HIBOU, name="hibou-l", repository="histai/hibou-L"),
        _kaiko("vits16", "vit_small_patch16_224"),
        _kaiko("vits8", "vit_small_patch8_224"),
        _kaiko("vitb16", "vit_base_patch16_224"),
        _kaiko("vitb8", "vit_base_patch8_224"),
        _kaiko("vitl14", "vit_large_patch14_reg4_dinov2"),
    )
}
# These include the names that TRIDENT and STAMP use.
ALIASES = {
    "uni_v1": "uni",
    "uni_v2": "uni2-h",
    "uni2": "uni2-h",
    "hoptimus0": "h-optimus-0",
    "h_optimus_0": "h-optimus-0",
    "hoptimus1": "h-optimus-1",
    "h_optimus_1": "h-optimus-1",
    "virchow-full": "virchow",
    "virchow2-full": "virchow2",
    "gigapath": "prov-gigapath",
    "phikon_v2": "phikon-v2",
    "midnight12k": "midnight-cls",
    "hibou": "hibou-b",
    "hibou_l": "hibou-l",
    "kaiko": "kaiko-vitb16",
    # Their config.json alone does not say how to use them. Of a repository's models, the first is meant.
    **{
        f"hf-hub:{model.repository.lower()}": model.name
        for model in reversed(FOUNDATION_MODELS.values())
        if model.gated or model.architecture == FROM_CONFIG
    },
}


def find_foundation_model(name: str) -> FoundationModel | None:
    """Return the foundation model with this name or alias, in any letter case, or None if there is none."""
    return FOUNDATION_MODELS.get(ALIASES.get(name.lower(), name.lower()))


def foundation_model_for_repository(repository: str) -> FoundationModel | None:
    """Return the foundation model that a hub repository holds, or None if it is not a known one."""
    return next((model for model in FOUNDATION_MODELS.values() if model.repository == repository), None)


def describe_encoding_scale(name: str, encoder: EncoderSettings, patch_um: float | None) -> str | None:
    """Return a sentence on the scale at which a foundation model encodes patches, or None for another network.

    Args:
        name: The backbone's name, as results show it.
        encoder: Its settings.
        patch_um: The width of a patch in microns, or None if that is unknown.
    """
    if not encoder.tile_um:
        return None
    if not patch_um:
        expected = encoder.tile_um / encoder.size
        return f"{name} expects {expected:.2f} µm a pixel. These patches have no known scale, so each is encoded whole."
    tiled = encoder.for_patches_of(patch_um)
    shape = f"as the mean of {tiled.tiles} x {tiled.tiles} tiles" if tiled.tiles > 1 else "whole"
    return f"{name} encodes each patch {shape}, at {patch_um / tiled.side:.2f} µm a pixel."
