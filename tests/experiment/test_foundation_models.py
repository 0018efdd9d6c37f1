"""Each foundation model by name, on a shrunken copy with random weights that is built as its publisher builds it."""

import json
from argparse import Namespace

import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked

import wsi_ipf
from classify.backbones import Encoder
from wsi_ipf.experiment.backbones import backbone_hub_files, find_backbone
from wsi_ipf.experiment.foundation_models import FOUNDATION_MODELS
from wsi_ipf.experiment.hub import WEIGHTS_DIR_VARIABLE

SHRUNKEN = {"embed_dim": 48, "depth": 1, "num_heads": 2}
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALF = ((0.5,) * 3,) * 2
OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU, "init_values": 1e-5}
UNI2 = {**SWIGLU, "mlp_ratio": 2.66667 * 2, "reg_tokens": 8, "no_embed_class": True}
VIRCHOW = {**SWIGLU, "mlp_ratio": 5.3375, "reg_tokens": 4, "global_pool": ""}
GIGAPATH = {"img_size": 224, "patch_size": 16, "mlp_ratio": 5.33334}
PUBLISHED = {  # architecture, arguments, scaling of pixels, and the width of the whole model's features
    "UNI": ("vit_large_patch16_224", {"init_values": 1e-5}, IMAGENET, 1024),
    "UNI2-h": ("vit_giant_patch14_224", UNI2, IMAGENET, 1536),
    "Virchow2": ("vit_huge_patch14_224", VIRCHOW, IMAGENET, 2560),
    "Virchow2-cls": ("vit_huge_patch14_224", VIRCHOW, IMAGENET, 1280),
    "Virchow": ("vit_huge_patch14_224", VIRCHOW | {"reg_tokens": 0}, IMAGENET, 2560),
    "Virchow-cls": ("vit_huge_patch14_224", VIRCHOW | {"reg_tokens": 0}, IMAGENET, 1280),
    "H-optimus-1": ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}, OPTIMUS, 1536),
    "H-optimus-0": ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}, OPTIMUS, 1536),
    "Prov-GigaPath": ("vit_giant_patch14_dinov2", GIGAPATH, IMAGENET, 1536),
    "kaiko-vits16": ("vit_small_patch16_224", {}, HALF, 384),
    "kaiko-vits8": ("vit_small_patch8_224", {}, HALF, 384),
    "kaiko-vitb16": ("vit_base_patch16_224", {}, HALF, 768),
    "kaiko-vitb8": ("vit_base_patch8_224", {}, HALF, 768),
    "kaiko-vitl14": ("vit_large_patch14_reg4_dinov2", {}, HALF, 1024),  # its positions are for 518 px
}


def shrunken(name):
    architecture, arguments, _, _ = PUBLISHED[name]
    torch.manual_seed(1)
    network = timm.create_model(architecture, num_classes=0, dynamic_img_size=True, **arguments, **SHRUNKEN)
    for parameter in network.parameters():  # so that layer scales and registers count
        parameter.data += 0.1 * torch.randn_like(parameter)
    return network.eval()


@pytest.mark.parametrize("name", PUBLISHED)
@torch.no_grad()
def test_a_model_by_name_gives_what_its_publishers_code_does(name, tmp_path, monkeypatch, offline):
    monkeypatch.setenv(WEIGHTS_DIR_VARIABLE, str(tmp_path))
    [(repository, file)] = backbone_hub_files(name)
    network = shrunken(name)
    (tmp_path / repository).mkdir(parents=True)
    (torch.save if file.endswith(".bin") else save_file)(network.state_dict(), tmp_path / repository / file)
    backbone = find_backbone(name, 64, arguments=SHRUNKEN)

    images = torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8)
    mean, std = torch.tensor(PUBLISHED[name][2])[..., None, None]
    expected = network((images / 255 - mean) / std)
    if name.endswith("-cls"):
        expected = expected[:, 0]
    elif name.startswith("Virchow"):
        expected = torch.cat([expected[:, 0], expected[:, -256:].mean(1)], 1)
    encoder = Encoder(backbone.settings.encoder, backbone.weights).eval()
    torch.testing.assert_close(encoder(images), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_h0_mini_is_built_from_its_config_with_swiglu(tmp_path):
    model_args = {**SHRUNKEN, "img_size": 224, "mlp_ratio": 5.33334, "global_pool": ""}
    config = {"architecture": "vit_base_patch14_reg4_dinov2", "model_args": model_args}
    network = timm.create_model(config["architecture"], **model_args, **SWIGLU).eval()
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(wsi_ipf.InputError, match=r"no config\.json beside it"):
        find_backbone(f"h0-mini={tmp_path}", 224)
    (tmp_path / "config.json").write_text(json.dumps(config))
    backbone = find_backbone(f"h0-mini={tmp_path}", 224)
    images = torch.rand(2, 3, 224, 224)
    mean, std = torch.tensor(OPTIMUS)[..., None, None]
    features = Encoder(backbone.settings.encoder, backbone.weights).eval()(255 * images)
    torch.testing.assert_close(features, network((images - mean) / std)[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_whole_model_has_the_published_width_and_four_tiles_a_side(name):
    settings = FOUNDATION_MODELS[name.lower()].encoder
    settings.arguments["depth"] = 0
    assert Encoder(settings).width == PUBLISHED[name][3]
    assert [settings.for_patches_of(width).tiles for width in (492.8, 112, 30, None)] == [4, 1, 1, 1]


@torch.no_grad()
def test_a_patchs_features_are_the_mean_of_its_tiles():
    backbone = find_backbone("uni", 224, pretrained=False, arguments=SHRUNKEN)
    whole = Encoder(backbone.settings.encoder).eval()
    tiled = Encoder(backbone.for_patches_of(256).settings.encoder).eval()
    tiled.load_state_dict(whole.state_dict())
    images = torch.rand(2, 3, 448, 448) * torch.linspace(0, 255, 448)
    tiles = [whole(images[..., y : y + 224, x : x + 224]) for y in (0, 224) for x in (0, 224)]
    torch.testing.assert_close(tiled(images), torch.stack(tiles).mean(0))


def test_a_file_or_folder_can_follow_the_name_and_must_be_that_models(tmp_path):
    torch.save(shrunken("UNI").state_dict(), tmp_path / "pytorch_model.bin")
    for location in (tmp_path, tmp_path / "pytorch_model.bin"):
        assert find_backbone(f"UNI={location}", 224, arguments=SHRUNKEN).settings.name == "uni"
    for other in ("virchow2", "kaiko-vitb16"):
        with pytest.raises(wsi_ipf.InputError, match="does not hold the weights"):
            find_backbone(f"{other}={tmp_path}", 224, arguments=SHRUNKEN)


@pytest.mark.parametrize("content", ["object", "list", "cut", "empty", "page"])
def test_a_file_of_anything_but_tensors_is_refused(content, tmp_path):
    file = tmp_path / "pytorch_model.bin"
    state = shrunken("UNI").state_dict()
    torch.save({"object": state | {"options": Namespace()}, "list": [torch.ones(1)]}.get(content, state), file)
    whole = file.read_bytes()
    file.write_bytes({"cut": whole[:5000], "empty": b"", "page": b"<html>Sign in</html>"}.get(content, whole))
    with pytest.raises(wsi_ipf.InputError, match=r"pytorch_model\.bin"):
        find_backbone(f"uni={file}", 224, arguments=SHRUNKEN)


@pytest.mark.parametrize("name", ["Virchow2", "hf-hub:paige-ai/Virchow2"])
def test_missing_weights_explain_how_to_get_access(name, offline):
    with pytest.raises(wsi_ipf.InputError, match=r"gated.*huggingface.co/paige-ai/Virchow2.*hf auth login"):
        find_backbone(name, 224, arguments=SHRUNKEN)
