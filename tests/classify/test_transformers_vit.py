"""Checkpoints in transformers' format, against transformers' own output."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import wsi_ipf
from classify.backbones import Encoder
from wsi_ipf.experiment.backbones import backbone_hub_files, find_backbone
from wsi_ipf.experiment.hub import WEIGHTS_DIR_VARIABLE

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 70, "patch_size": 14}
SWIGLU = {"use_swiglu_ffn": True}
MEAN = (0.7, 0.6, 0.5)
STD = (0.2, 0.3, 0.25)
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALF = ((0.5,) * 3,) * 2
HIBOU = ((0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816))


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")  # it does not install beside the lowest versions of `make test-floors`


def save_random_model(transformers, folder, class_name, **settings):
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**SMALL | settings)).eval()
    for parameter in model.parameters():  # so that layer scales, biases and registers count
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return model


@torch.no_grad()
def both_outputs(backbone, model, mean, std):
    """Return our features of random images, and the model's last hidden state."""
    size = backbone.settings.encoder.size
    images = torch.randint(256, (2, 3, size, size), generator=torch.Generator().manual_seed(0)).byte()
    pixels = (images / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    options = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    tokens = model.base_model(pixels, **options).last_hidden_state
    return Encoder(backbone.settings.encoder, backbone.weights).eval()(images), tokens


@pytest.mark.parametrize("size", [70, 42])
@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("ViTModel", {"intermediate_size": 53, "qkv_bias": False}),
        ("ViTForImageClassification", {"intermediate_size": 64, "hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
        ("Dinov2Model", {}),
        ("Dinov2ForImageClassification", SWIGLU),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 3}),
        ("Dinov2WithRegistersModel", SWIGLU),
    ],
)
def test_a_folder_gives_transformers_class_token(transformers, class_name, settings, size, tmp_path):
    model = save_random_model(transformers, tmp_path, class_name, **settings)
    features, tokens = both_outputs(find_backbone(str(tmp_path), size), model, MEAN, STD)
    torch.testing.assert_close(features, tokens[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("class_name", "settings"), [("ViTModel", {}), ("Dinov2WithRegistersModel", SWIGLU)])
def test_a_pickled_state_dict_loads_under_the_names_that_it_has_in_memory(transformers, class_name, settings, tmp_path):
    model = save_random_model(transformers, tmp_path, class_name, **settings)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    features, tokens = both_outputs(find_backbone(str(tmp_path), 70), model, MEAN, STD)
    torch.testing.assert_close(features, tokens[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("repository", "scaling"), [("facebook/dinov2-small", IMAGENET), ("google/vit-base-patch16-224", HALF)]
)
def test_a_published_model_gives_transformers_class_token(transformers, repository, scaling, downloadable):
    backbone = downloadable(f"hf-hub:{repository}", 224)
    model = transformers.AutoModel.from_pretrained(backbone.weights.parent, use_kernels=False)
    features, tokens = both_outputs(backbone, model, *scaling)
    torch.testing.assert_close(features, tokens[:, 0], atol=1e-3, rtol=0)
    assert (repository, "preprocessor_config.json") in backbone_hub_files(f"hf-hub:{repository}")


@pytest.mark.parametrize(
    ("name", "class_name", "settings", "scaling"),
    [
        ("phikon", "ViTModel", {"intermediate_size": 64, "patch_size": 16, "image_size": 224}, IMAGENET),
        ("phikon-v2", "Dinov2Model", {"patch_size": 16, "image_size": 224}, IMAGENET),
        ("midnight", "Dinov2Model", SWIGLU | {"image_size": 518}, HALF),
        ("midnight12k", "Dinov2Model", SWIGLU | {"image_size": 518}, HALF),
        ("hibou-b", "Dinov2WithRegistersModel", SWIGLU | {"image_size": 224}, HIBOU),
        ("hibou_l", "Dinov2WithRegistersModel", SWIGLU | {"image_size": 224}, HIBOU),
    ],
)
def test_a_foundation_model_by_name_follows_its_recipe(
    transformers, name, class_name, settings, scaling, tmp_path, monkeypatch, offline
):
    monkeypatch.setenv(WEIGHTS_DIR_VARIABLE, str(tmp_path))
    folder = tmp_path / backbone_hub_files(name)[0][0]
    model = save_random_model(transformers, folder, class_name, **settings)
    if name.startswith("hibou"):  # it brings code of its own, under the plain type
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "dinov2"}))
    for given in (name, f"{name}={folder}"):
        features, tokens = both_outputs(find_backbone(given, 64), model, *scaling)
        expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) if name == "midnight" else tokens[:, 0]
        torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "swin"}, "model_type is swin"),
        ({"num_hidden_layers": 1}, "does not hold the weights"),
        ({"num_hidden_layers": 3}, "does not hold the weights"),
        ({"num_register_tokens": 2}, "does not hold the weights"),
        ({"hidden_size": "wide"}, "config.json"),
        ({"hidden_act": "unheard_of"}, "cannot be built.*config.json"),
        ({"num_attention_heads": 0}, "cannot be built.*config.json"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(transformers, change, cause, tmp_path):
    save_random_model(transformers, tmp_path, "Dinov2Model")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(wsi_ipf.InputError, match=cause):
        find_backbone(str(tmp_path), 70)


def test_nothing_that_is_missing_is_guessed(transformers, tmp_path):
    save_random_model(transformers, tmp_path, "Dinov2Model")
    weights = load_file(tmp_path / "model.safetensors")
    del weights["layernorm.bias"]
    save_file(weights, tmp_path / "cut.safetensors")
    with pytest.raises(wsi_ipf.InputError, match="does not hold the weights"):
        find_backbone(str(tmp_path / "cut.safetensors"), 70)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(wsi_ipf.InputError, match=r"no preprocessor_config\.json beside it"):
        find_backbone(str(tmp_path), 70)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rescale_factor": 1 / 127.5, "image_mean": [1, 1, 1], "image_std": [1, 0.5, 2]},
        {"do_rescale": False, "image_mean": [124, 116, 104], "image_std": [58, 57, 57]},
        {"rescale_factor": 1 / 127.5, "do_normalize": False},
    ],
)
@torch.no_grad()
def test_pixels_are_scaled_as_transformers_processor_does(transformers, scaling, tmp_path):
    model = save_random_model(transformers, tmp_path, "Dinov2Model")
    processor = transformers.ViTImageProcessor(do_resize=False, **scaling)
    processor.save_pretrained(tmp_path)
    images = torch.randint(256, (2, 3, 70, 70), generator=torch.Generator().manual_seed(0)).byte()
    expected = model(**processor(list(images), return_tensors="pt")).last_hidden_state[:, 0]
    backbone = find_backbone(str(tmp_path), 70)
    features = Encoder(backbone.settings.encoder, backbone.weights).eval()(images)
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)


def test_a_hub_name_without_its_prefix_and_sharded_weights_are_explained(tmp_path):
    with pytest.raises(wsi_ipf.InputError, match="give hf-hub:facebook/dinov2-small"):
        find_backbone("facebook/dinov2-small", 224)
    (tmp_path / "model-00001-of-00002.safetensors").touch()
    with pytest.raises(wsi_ipf.InputError, match="shards"):
        find_backbone(str(tmp_path), 224)
