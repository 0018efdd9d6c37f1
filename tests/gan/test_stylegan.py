"""The StyleGAN2 family."""

import pytest
import torch
from sample_gans import family_settings, sample_average, train_to_end, two_tone_patches
from torch.nn import functional

from gan.families import FAMILIES
from gan.stylegan import StyledConv
from gan.training import TrainerSetup


def test_scaling_activations_equals_demodulating_each_images_weights():
    torch.manual_seed(0)
    layer = StyledConv(in_channels=4, out_channels=6, style_dim=5)
    x = torch.randn(1, 4, 8, 8)
    style = torch.randn(1, 5)
    weight = layer.weight * (layer.affine(style) + 1).view(1, 4, 1, 1)
    weight = weight / weight.square().sum((1, 2, 3), keepdim=True).sqrt()
    expected = functional.leaky_relu(functional.conv2d(x, weight, padding=1), 0.2) * 2**0.5
    torch.testing.assert_close(layer(x, style, torch.zeros(1, 1, 8, 8)), expected)


@pytest.mark.slow
def test_one_stylegan_learns_two_classes():
    settings = family_settings(
        "stylegan",
        resolution=8,
        latent=16,
        max_channels=16,
        images=2400,
        batch=16,
        learning_rate=8e-3,
        penalty=1,
        augment=0.1,
    )
    trainer = train_to_end(FAMILIES["stylegan"].trainer(settings, two_tone_patches(classes=2), TrainerSetup()))
    target = two_tone_patches().images.float().mean(0)
    assert (sample_average(trainer, label=0).mean(0) - target).abs().mean() < 25
    assert (sample_average(trainer, label=1).mean(0) - target.flip(2)).abs().mean() < 25
