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
