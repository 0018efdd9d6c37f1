"""Backbones, their weights, and the stain layer in front of them."""

import json

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import wsi_ipf
from classify.backbones import Encoder, PatchClassifier
from classify.settings import EncoderSettings
from classify.transforms import REFERENCE_STAINS, StainTransform
from wsi_ipf.core import digests
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.pathology.recipe.settings import PAPER_BACKBONES

WIDTHS = {"vgg16": 4096, "vgg19": 4096, "inception_v3": 2048, "resnet50": 2048}
WIDTHS |= {"densenet121": 1024, "densenet169": 1664, "densenet201": 1920}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPER_BACKBONES)
def test_the_papers_backbones_learn_under_its_head(name):
    network = PatchClassifier(Encoder(find_backbone(name, 75, pretrained=False).settings.encoder))
    assert [tuple(layer.weight.shape) for layer in network.head[::2]] == [(1024, WIDTHS[name]), (2, 1024)]
    assert network.encoder.mean.flatten()[0] == pytest.approx(255 * (0.5 if name == "inception_v3" else 0.485))
    first = next(network.parameters())
    (gradient,) = torch.autograd.grad(network(torch.randint(256, (2, 3, 75, 75)).byte())[0, 1], first)
    assert 0 < gradient.abs().sum() < torch.inf


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "hf-hub:timm/resnet18.a1_in1k"])
def test_imagenet_weights_are_really_loaded(name, downloadable):
    backbone = downloadable(name)
    loaded = Encoder(backbone.settings.encoder, backbone.weights).backbone.layer4[1].conv2.weight
    assert torch.equal(loaded, load_file(backbone.weights)["layer4.1.conv2.weight"])


@pytest.mark.parametrize("form", ["architecture=file", "folder"])
def test_a_local_file_gives_the_features_that_timm_gives(form, tmp_path):
    reference = timm.create_model("test_vit", num_classes=0, img_size=32, qk_norm=True).eval()
    (tmp_path / "mine").mkdir()
    save_file(reference.state_dict(), tmp_path / "mine/model.safetensors")
    if form == "folder":
        config_values = {
            "architecture": "test_vit",
            "model_args": {"qk_norm": True},
            "mean": [0.5] * 3,
            "std": [0.5] * 3,
        }
        (tmp_path / "mine/config.json").write_text(json.dumps(config_values))
        backbone = find_backbone(str(tmp_path / "mine"), 32)
    else:
        name = f"test_vit.r160_in1k={tmp_path / 'mine/model.safetensors'}"
        with pytest.raises(wsi_ipf.InputError, match="backbone_arguments"):
            find_backbone(name, 32)
        backbone = find_backbone(name, 32, arguments={"qk_norm": True})
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(
        Encoder(backbone.settings.encoder, backbone.weights).eval()(255 * images), reference(2 * images - 1)
    )
    assert backbone.settings.name == "mine"
    assert str(tmp_path) not in backbone.settings.model_dump_json()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("resnet1", "no model named"),
        ("resnet18.nope", "no model named"),
        ("inception_v3", "64 px"),
        ("weights.pth", "no such file"),
        ("resnet18=absent.safetensors", "no such file"),
    ],
)
def test_an_unusable_backbone_is_refused(name, cause):
    with pytest.raises(wsi_ipf.InputError, match=cause):
        find_backbone(name, 64)


@pytest.mark.slow
def test_a_file_that_timm_would_load_leniently_is_still_checked(tmp_path):
    save_file({"junk": torch.zeros(1)}, tmp_path / "inception_v3.tv_in1k.safetensors")
    with pytest.raises(wsi_ipf.InputError, match="does not hold the weights"):
        find_backbone(str(tmp_path / "inception_v3.tv_in1k.safetensors"), 75)


def test_a_file_of_weights_never_gets_another_models_mean_and_deviation(tmp_path):
    reference = timm.create_model("test_vit", num_classes=0, img_size=32).eval()
    save_file(reference.state_dict(), tmp_path / "test_vit.safetensors")
    names = [f"test_vit={tmp_path / 'test_vit.safetensors'}", str(tmp_path / "test_vit.safetensors")]
    for name in names:
        with pytest.raises(wsi_ipf.InputError, match="mean and deviation"):
            find_backbone(name, 32)
    config_values = {"mean": [0.7, 0.6, 0.7], "std": [0.2, 0.25, 0.2]}
    for config, cause in (({"architecture": "resnet50"}, "mean and deviation"), ({"mean": [180] * 3}, "from 0 to 1")):
        (tmp_path / "config.json").write_text(json.dumps(config_values | config))
        with pytest.raises(wsi_ipf.InputError, match=cause):
            find_backbone(names[0], 32)
    (tmp_path / "config.json").write_text(json.dumps(config_values))
    backbone = find_backbone(names[0], 32)
    images = torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in config_values.values())
    torch.testing.assert_close(
        Encoder(backbone.settings.encoder, backbone.weights).eval()(255 * images), reference((images - mean) / std)
    )


@pytest.mark.parametrize(
    ("name", "arguments", "asked", "expected"),
    [
        ("vit_tiny_patch16_224", {"patch_size": 14, "depth": 1}, 64, 70),
        ("vit_tiny_patch16_224", {"patch_size": 14, "depth": 1}, 56, 56),
        ("test_convnext", {}, 66, 68),  # its stem takes 4 x 4 pixels at a time
        ("test_resnet", {}, 75, 75),
    ],
)
def test_no_border_pixel_is_dropped(name, arguments, asked, expected):
    settings = find_backbone(name, asked, pretrained=False, arguments=arguments).settings.encoder
    images = torch.zeros(1, 3, settings.size, settings.size)
    images[..., -1, -1] = torch.nan
    assert settings.size == expected
    assert bool(Encoder(settings).eval()(images).isnan().any())


def test_a_model_is_built_at_the_size_that_it_records():
    encoder = Encoder(EncoderSettings("vit_tiny_patch16_224", 64, {"patch_size": 14, "depth": 1}))
    assert encoder.backbone.patch_embed.grid_size == (4, 4)


def stained(stains, strength=1.0):
    """The same tissue under Beer and Lambert's law: nuclei, cytoplasm, mixtures, and a margin of glass."""
    rng = np.random.default_rng(0)
    amounts = (
        rng.uniform(0.7, 1.3, (48, 48, 2)) * np.array([[1.4, 0], [0, 0.9], [0.6, 0.5]])[rng.integers(3, size=(48, 48))]
    )
    amounts[:8] = 0
    return torch.tensor(256 * np.exp(-strength * amounts @ np.array(stains)) - 1).float().permute(2, 0, 1)[None]


@pytest.mark.parametrize(("method", "left"), [("macenko", 0.05), ("reinhard", 0.4)])
def test_normalisation_brings_two_laboratories_together_and_leaves_glass_alone(method, left):
    other = stained([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]], 1.4)
    images = torch.cat([stained(REFERENCE_STAINS), other, torch.full_like(other, 245)])
    first, second, glass = StainTransform(method).eval()(images)
    assert (first - second).abs().mean() < left * (images[0] - images[1]).abs().mean()
    assert first[:, :8].min() > 250
    assert torch.equal(glass, images[2])


def test_jitter_scales_each_stain_in_training_only():
    torch.manual_seed(0)
    layer = StainTransform(jitter=0.2)
    images = stained(REFERENCE_STAINS).expand(200, -1, -1, -1)
    before, after = (
        -torch.log((x[:, :, 20, 20] + 1) / 256) @ torch.linalg.pinv(torch.tensor(REFERENCE_STAINS))
        for x in (images, layer(images))
    )
    strongest = before[0].argmax()
    ratios = after[:, strongest] / before[:, strongest]
    assert (ratios.min(), ratios.max()) == pytest.approx((0.8, 1.2), abs=0.01)
    assert torch.equal(layer.eval()(images), images)


def test_the_normalisation_is_part_of_the_model():
    encoder = Encoder(EncoderSettings("test_resnet", 48, normalisation="macenko")).eval()
    torch.testing.assert_close(
        encoder(stained(REFERENCE_STAINS)), encoder(stained(REFERENCE_STAINS, 1.5)), atol=0.01, rtol=0.05
    )


def test_a_change_that_a_sampled_digest_misses_changes_the_backbone(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "WHOLE_FILE_BYTES", 0)  # the file is sampled as a large one would be
    monkeypatch.setattr(digests, "SAMPLE_BYTES", 1)
    state = timm.create_model("test_resnet").state_dict()
    file = tmp_path / "weights.safetensors"
    results = []
    for value in (0.25, 0.5):
        state["conv1.0.weight"][1, 1, 1, 1] = value
        save_file(state, file)
        results.append(
            (digests.sampled_file_digest(file), find_backbone(f"test_resnet.r160_in1k={file}", 32).settings.weights)
        )
    (sampled, weights), (sampled_after, weights_after) = results
    assert sampled == sampled_after
    assert weights != weights_after
