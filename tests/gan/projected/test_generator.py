"""The projected GAN's generator, against a plain implementation."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from gan.augment import apply_flips
from gan.families import ProjectedSettings
from gan.projected import generator
from gan.projected.generator import ProjectedGenerator
from wsi_ipf.pathology.recipe.settings import Recipe


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def periodic_generator(resolution=32):
    settings = ProjectedSettings("projected", resolution, latent=8, max_channels=8, code_length=4, periodic=True)
    network = ProjectedGenerator(settings, classes=2)
    network(torch.randn(16, network.input_dim), torch.arange(16) % 2)  # gives the batch norms statistics
    return network.eval().requires_grad_(False)


def textbook_image(network, latent, label, cells):
    """Return one periodic image, made with torch's own circular padding, upsampling and roll."""
    choice, flips, style, layout, *noises = latent.split(network.input_sizes(cells))
    code = network.mixture(choice[None], torch.tensor([label]))[0]
    style = network.mapping(torch.cat([0.5 * style, network.embedding.weight[label], 3 / len(code) ** 0.25 * code]))

    def convolve(x, conv):
        return functional.conv2d(functional.pad(x, (1, 1, 1, 1), "circular"), conv.weight, conv.bias)

    def modulate(x, layer):
        x = layer.norm(x)
        if layer.modulation:
            gain, bias = layer.modulation(style)[:, None, None].chunk(2)
            x = x * (1 + gain) + bias
        return functional.leaky_relu(x, 0.2)

    x = layout.view(1, cells, cells, -1).permute(0, 3, 1, 2)
    for refine, upsample, noise in zip(network.refining, network.doubling, noises, strict=True):
        x = modulate(convolve(x, refine.conv), refine)
        x = functional.interpolate(x, scale_factor=2.0)
        noise_map = (noise.view(*x.shape[2:], -1) @ upsample.noise).permute(2, 0, 1)
        x = modulate(convolve(x, upsample.conv) + noise_map, upsample)
    image = (convolve(x, network.to_rgb) + network.tint(style)[:, None, None]).tanh()
    shifts = (torch.special.ndtr(noises[-1][:2]) * image.shape[-1]).long()
    return apply_flips(image.roll((-shifts).tolist(), (2, 3)), flips[None] > 0)[0]


@pytest.mark.parametrize("cells", [4, 5, 13])
def test_a_periodic_image_is_the_textbook_one_in_whatever_tiles(cells, monkeypatch):
    network = periodic_generator()
    latents = torch.randn(2, sum(network.input_sizes(cells)))
    classes = torch.arange(2)
    expected = torch.stack([textbook_image(network, latents[label], label, cells) for label in range(2)])
    if cells == 4:
        torch.testing.assert_close(network(latents, classes), expected)
    for tile_px in (24, 512):
        monkeypatch.setattr(generator, "TILE_PX", tile_px)
        torch.testing.assert_close(network.generate_large(latents, classes, cells, torch.clone), expected)


@pytest.mark.slow
def test_standards_network_takes_the_weights_that_were_trained_on_an_h100(shared_data):
    network = ProjectedGenerator(Recipe.load("standard", None).generator, 2).eval().requires_grad_(False)
    network.load_state_dict(load_file(shared_data / "lung-generator.safetensors"))
    latent = torch.randn(network.input_dim)
    image = network(latent[None], torch.tensor([1]))[0]
    torch.testing.assert_close(image, textbook_image(network, latent, 1, 4), atol=1e-4, rtol=0)
    assert image.std((1, 2)).min() > 0.05
