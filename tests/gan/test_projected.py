"""The parts of the projected GAN."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from sklearn.decomposition import PCA
from torch.nn import functional

from gan.augment import apply_flips, random_rotation, random_shift, roll_images
from gan.families import CRITIC_CNN, CRITIC_VIT, ProjectedSettings
from gan.projected import codes, generator
from gan.projected.critic import CnnFeatures, VitFeatures
from gan.projected.generator import ProjectedGenerator
from gan.projected.trainer import ProjectedTrainer, _texture_distance
from gan.sampling import sample_images
from gan.training import InMemoryPatches, TrainerSetup
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.synthesis.audit.metrics import AUDIT_ENCODER


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_streamlined_network_has_timms_maps_and_slopes(tmp_path):
    original = timm.create_model(CRITIC_CNN)
    for _ in range(3):
        original(torch.randn(4, 3, 64, 64))  # gives the batch norms statistics to fold in
    save_file(original.eval().state_dict(), tmp_path / "model.safetensors")
    images = (2 * torch.rand(2, 3, 64, 64) - 1).requires_grad_()
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = original.forward_intermediates(((images + 1) / 2 - mean) / deviation, intermediates_only=True)[:4]
    found = CnnFeatures(64, tmp_path / "model.safetensors")(images)
    for maps in zip(found, expected, strict=True):
        slopes = [torch.autograd.grad(x.square().sum(), images, retain_graph=True)[0] for x in maps]
        for ours, theirs in (maps, slopes):
            assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_codes_are_the_whitened_principal_components():
    features = torch.randn(200, 6) * torch.arange(1, 7) + 5
    expected = PCA(3, whiten=True).fit_transform(features.numpy()) * (200 / 199) ** 0.5
    np.testing.assert_allclose(codes.pca_codes(features, torch.ones(200), 3).abs(), abs(expected), atol=1e-3)


@pytest.mark.parametrize("features", [torch.ones(1, 9), torch.ones(5, 9), torch.eye(9)[:3]])
def test_patches_that_span_few_directions_get_zeros_for_the_rest(features):
    found = codes.pca_codes(features, torch.ones(len(features)), 4)
    assert found.isfinite().all()
    assert not found[:, 2:].any()


@pytest.mark.parametrize("count", [16, 31, 32, 100, 30_000])
def test_no_component_rests_on_few_patches_however_odd_they_are(count):
    rows = torch.randn(count, 4)
    rows[:2] += 1000
    groups = codes.cluster_codes(rows, torch.ones(count))
    assert min(map(len, groups)) >= codes.LEAST_PATCHES
    assert sorted(torch.cat(groups).tolist()) == list(range(count))


def test_the_mixture_draws_modes_by_their_chances_and_says_nothing_of_a_small_class():
    rows = torch.cat([torch.randn(300, 2) - 10, torch.randn(300, 2) + 10, torch.full((3, 2), 50.0)])
    classes, sampling_weights = (torch.arange(603) >= 600).long(), torch.where(torch.arange(603) < 300, 3.0, 1.0)
    mixture = codes.CodeMixture(2, 2)
    mixture.fit(rows, classes, sampling_weights, noise=0.5)
    normal = torch.randn(20_000, 3)
    drawn = mixture(normal, torch.zeros(20_000, dtype=torch.long))
    low = drawn[drawn[:, 0] < 0]
    assert len(low) / len(drawn) == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(low.var(0), rows[:300].var(0) + 0.25, rtol=0.05, atol=0)
    torch.testing.assert_close(mixture(normal, torch.ones(20_000, dtype=torch.long)), normal[:, 1:])


def test_a_patch_that_is_drawn_very_often_is_still_a_small_part_of_its_component():
    rows, sampling_weights = torch.zeros(20, 2), torch.ones(20)
    rows[0], sampling_weights[0] = 1, 1000
    mixture = codes.CodeMixture(1, 2)
    mixture.fit(rows, torch.zeros(20), sampling_weights, noise=0.3)
    assert 0 < mixture.means.max() <= 1 / codes.LEAST_PATCHES


def test_a_shift_is_a_window_on_the_mirrored_image():
    images = torch.rand(200, 3, 8, 8)
    windows = functional.pad(images, (1, 1, 1, 1), "reflect").unfold(2, 8, 1).unfold(3, 8, 1)
    matches = (windows == random_shift(images, 1, torch.Generator())[:, :, None, None]).all((1, 4, 5)).flatten(1)
    assert (matches.sum(1) == 1).all()
    assert matches.any(0).all()


def test_three_coins_give_the_eight_symmetries():
    image, coins = torch.arange(4).view(2, 2), torch.cartesian_prod(*[torch.tensor([False, True])] * 3)
    expected = [side.rot90(turns).tolist() for side in (image, image.T) for turns in range(4)]
    assert sorted(apply_flips(image.expand(8, 1, 2, 2), coins)[:, 0].tolist()) == sorted(expected)


def test_one_network_learns_each_classes_colour():
    colours, classes = torch.tensor([[200, 60, 60], [60, 60, 200]]), torch.arange(40) % 2
    images = (colours[classes][..., None, None] + torch.randint(-30, 30, (40, 1, 32, 32))).byte()
    settings = ProjectedSettings(
        "projected", 32, 8, 16, images=100, batch=4, learning_rate=5e-3, critic_channels=16, code_length=2
    )
    trainer = ProjectedTrainer(settings, InMemoryPatches(images, classes), TrainerSetup())
    while trainer.steps_done < trainer.total_steps:
        trainer.step()
    for label, colour in enumerate(colours):
        drawn = next(sample_images(trainer.sampling_generator(), 32, seed=0, label=label)).float().mean((0, 1, 2))
        assert (drawn - colour).abs().max() < 45, drawn


@pytest.mark.parametrize("penalty", [0, 1])
def test_only_the_glare_penalty_brings_back_a_generator_that_draws_blank_white(penalty):
    settings = ProjectedSettings(
        "projected", 32, 8, 8, batch=2, learning_rate=0.01, warm_up=9, critic_channels=8, glare_penalty=penalty
    )
    trainer = ProjectedTrainer(settings, InMemoryPatches.from_noise(4, 32), TrainerSetup())
    trainer.generator.tint.bias.data.fill_(30)
    trainer.step()
    # Adam's first step is its rate, of which the warm-up allows a tenth.
    assert (30 - trainer.generator.tint.bias).tolist() == pytest.approx([0.001 * penalty] * 3, abs=1e-5)


def test_matching_sees_a_flat_image_but_not_where_things_lie():
    maps = 3 * torch.randn(2, 4, 16, 16)
    assert _texture_distance(maps, maps.roll(5, 2).flip(3)) < 1e-5
    assert _texture_distance(maps, maps.mean((2, 3), keepdim=True).expand_as(maps)) == pytest.approx(1.5, rel=0.05)


def periodic_generator(resolution=32):
    network = ProjectedGenerator(ProjectedSettings("projected", resolution, 8, 8, code_length=4, periodic=True), 2)
    network(torch.randn(16, network.input_dim), torch.arange(16) % 2)  # gives the batch norms statistics
    return network.eval().requires_grad_(False)


def textbook_image(network, latent, label, cells):
    """One periodic image from torch's own circular padding, upsampling and roll."""
    choice, flips, style, layout, *noises = latent.split(network.input_sizes(cells))
    code = network.mixture(choice[None], torch.tensor([label]))[0]
    style = network.mapping(torch.cat([0.5 * style, network.embedding.weight[label], 3 / len(code) ** 0.25 * code]))

    def convolved(x, conv):
        return functional.conv2d(functional.pad(x, (1, 1, 1, 1), "circular"), conv.weight, conv.bias)

    def styled(x, layer):
        x = layer.norm(x)
        if layer.modulation:
            gain, bias = layer.modulation(style)[:, None, None].chunk(2)
            x = x * (1 + gain) + bias
        return functional.leaky_relu(x, 0.2)

    x = layout.view(1, cells, cells, -1).permute(0, 3, 1, 2)
    for refine, double, noise in zip(network.refining, network.doubling, noises, strict=True):
        x = functional.interpolate(styled(convolved(x, refine.conv), refine), scale_factor=2.0)
        x = styled(convolved(x, double.conv) + (noise.view(*x.shape[2:], -1) @ double.noise).permute(2, 0, 1), double)
    image = (convolved(x, network.to_rgb) + network.tint(style)[:, None, None]).tanh()
    shifts = (torch.special.ndtr(noises[-1][:2]) * image.shape[-1]).long()
    return apply_flips(image.roll((-shifts).tolist(), (2, 3)), flips[None] > 0)[0]


@pytest.mark.parametrize("cells", [4, 5, 13])
def test_a_periodic_image_is_the_textbook_one_in_whatever_tiles(cells, monkeypatch):
    network = periodic_generator()
    latents, classes = torch.randn(2, sum(network.input_sizes(cells))), torch.arange(2)
    expected = torch.stack([textbook_image(network, latents[label], label, cells) for label in range(2)])
    if cells == 4:
        torch.testing.assert_close(network(latents, classes), expected)
    for tile_px in (24, 512):
        monkeypatch.setattr(generator, "TILE_PX", tile_px)
        torch.testing.assert_close(network.generate_large(latents, classes, cells, torch.clone), expected)


def test_standards_network_takes_the_weights_that_were_trained_on_an_h100(shared_data):
    network = ProjectedGenerator(Recipe.load("standard", None).generator, 2).eval().requires_grad_(False)
    network.load_state_dict(load_file(shared_data / "lung-generator.safetensors"))
    latent = torch.randn(network.input_dim)
    image = network(latent[None], torch.tensor([1]))[0]
    torch.testing.assert_close(image, textbook_image(network, latent, 1, 4), atol=1e-4, rtol=0)
    assert image.std((1, 2)).min() > 0.05


def test_standard_has_the_recipe_that_held_at_256_px_and_not_the_audits_encoder():
    settings = Recipe.load("standard", None).generator
    recipe = {"periodic": True, "softplus": True, "vit": True, "rotation": 0.6, "images": 40_000, "batch": 16}
    assert settings == replace(settings, **recipe)
    assert AUDIT_ENCODER not in (CRITIC_CNN, settings.second_network)


def test_a_roll_is_torchs():
    images = torch.rand(1, 3, 8, 8)
    assert torch.equal(roll_images(images, torch.tensor([[0.25, 0.7]])), images.roll((-2, -5), (2, 3)))


def test_rotation_moves_its_share_of_images_by_any_angle_and_a_little_scale():
    line = torch.linspace(-1, 1, 16)
    coordinates = torch.stack(torch.meshgrid(line, line, indexing="xy")).expand(2000, -1, -1, -1)
    seen = random_rotation(coordinates, 0.6, torch.Generator().manual_seed(0))
    moved = (seen - coordinates).abs().amax((1, 2, 3)) > 1e-5
    assert moved.double().mean() == pytest.approx(0.6, abs=0.03)
    step = torch.complex(*(seen[moved, :, 8, 8] - seen[moved, :, 8, 7]).T) / (line[1] - line[0])
    assert [step.abs().min(), step.abs().max()] == pytest.approx([0.8, 1.1], abs=0.01)
    assert step.angle().histc(4).min() > 0.2 * len(step)


def test_the_vits_maps_are_timms_blocks_standardised_on_real_patches(tmp_path):
    original = timm.create_model(CRITIC_VIT).eval()
    save_file(original.state_dict(), tmp_path / "model.safetensors")
    images = 2 * torch.rand(2, 3, 256, 256) - 1
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    resized = functional.interpolate(((images + 1) / 2 - mean) / std, 224, mode="bilinear")
    features = VitFeatures(256, tmp_path / "model.safetensors")
    features.standardise(images)
    with torch.no_grad():
        blocks = original.forward_intermediates(resized, indices=[3, 7, 11], norm=True, intermediates_only=True)
        for found, block in zip(features(images), blocks, strict=True):
            std, mean = torch.std_mean(block, (0, 2, 3), keepdim=True)
            torch.testing.assert_close(found, (block - mean) / (std + 0.1 * std.mean()), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("softplus", "loss"), [(False, -3.0), (True, np.log1p(np.exp(-3)))])
def test_the_generators_loss_has_its_closed_form(softplus, loss):
    settings = ProjectedSettings("projected", 32, 8, 8, batch=2, critic_channels=8, softplus=softplus)
    trainer = ProjectedTrainer(settings, InMemoryPatches.from_noise(4, 32), TrainerSetup())
    score = trainer.critic.forward
    trainer._score = lambda *arguments: [0 * scores + 3 for scores in score(*arguments)]
    trainer.step()
    assert trainer.losses["generator"].item() == pytest.approx(len(trainer.critic.heads) * loss)
