"""Encoders and patch classifiers."""

import pytest
import torch
from torch import nn

from classify.backbones import Encoder, PatchClassifier
from classify.settings import EncoderSettings
from classify.transforms import iter_orientations


@pytest.mark.parametrize("linear", [False, True])
def test_batch_norms_keep_their_statistics_only_under_a_fitted_head(linear):
    network = PatchClassifier(Encoder(EncoderSettings("resnet10t", 32)), linear=linear).train()
    assert {layer.training for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)} == {not linear}
    assert network.encoder.stain.training


@pytest.mark.slow
def test_eight_views_make_the_features_the_same_in_every_orientation():
    torch.manual_seed(0)
    images = torch.randint(256, (2, 3, 32, 32))
    assert len({tuple(view.flatten().tolist()) for view in iter_orientations(images, 8)}) == 8
    for views in (1, 8):
        encoder = Encoder(EncoderSettings("resnet10t", 32, views=views)).eval()
        assert torch.allclose(encoder(images), encoder(images.rot90(1, (2, 3))), atol=1e-5) == (views == 8)


def small_transformer(depth=12, **settings):
    torch.manual_seed(0)
    arguments = {"embed_dim": 12, "num_heads": 2, "depth": depth, "global_pool": "avg", "fc_norm": False}
    return Encoder(EncoderSettings("vit_tiny_patch16_224", 48, arguments, **settings)).eval()


@torch.no_grad()
def test_three_blocks_are_the_mean_tokens_of_the_sixth_ninth_and_last():
    encoder = small_transformer(blocks=3)
    images = torch.randint(256, (2, 3, 48, 48))
    outputs = []
    for index in (5, 8, 11):
        encoder.backbone.blocks[index].register_forward_hook(lambda block, inputs, output: outputs.append(output))
    features = encoder(images)
    expected = torch.cat([encoder.backbone.norm(tokens)[:, 1:].mean(1) for tokens in outputs], 1)
    assert encoder.width == 36
    torch.testing.assert_close(features, expected)
    torch.testing.assert_close(features[:, 24:], small_transformer()(images))


def test_a_convolutional_network_has_no_blocks_to_join():
    with pytest.raises(ValueError, match="only a vision transformer"):
        Encoder(EncoderSettings("test_resnet", 32, blocks=3))


@pytest.mark.parametrize(
    ("build", "map_side"),
    [
        (lambda: small_transformer(depth=1), 3),
        (lambda: small_transformer(depth=4, blocks=3, views=3), 3),
        (lambda: small_transformer(depth=1, tiles=2), 6),
        (lambda: Encoder(EncoderSettings("test_resnet", 64, views=2)), 2),
        (lambda: Encoder(EncoderSettings("test_vit", 48)), 1),  # its features are the class token
        (lambda: Encoder(EncoderSettings("test_vit", 48, tiles=2)), 2),
    ],
)
@torch.no_grad()
def test_the_mean_of_the_feature_maps_is_the_features(build, map_side):
    encoder = build().eval()
    side = encoder.size * encoder.tiles
    images = torch.randint(256, (2, 3, side, side))
    maps = encoder.feature_maps(images)
    assert maps.shape == (2, encoder.width, map_side, map_side)
    torch.testing.assert_close(maps.mean((2, 3)), encoder(images))


@pytest.mark.parametrize("settings", [{"views": 8}, {"tiles": 2}])
@torch.no_grad()
def test_a_cell_lies_where_its_pixels_do(settings):
    encoder = small_transformer(depth=1, **settings)
    side = encoder.size * encoder.tiles
    images = torch.full((2, 3, side, side), 128)
    images[1, :, :16, -32:-16] = 0
    plain, marked = encoder.feature_maps(images)
    assert (marked - plain).norm(dim=0).argmax() == encoder.map_side - 2
