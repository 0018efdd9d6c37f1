"""The projected GAN's training and losses."""

import numpy as np
import pytest
import torch

from gan.families import ProjectedSettings
from gan.projected.trainer import ProjectedTrainer, _texture_distance
from gan.sampling import sample_images
from gan.training import InMemoryPatches, TrainerSetup


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.slow
def test_one_network_learns_each_classes_colour():
    colours = torch.tensor([[200, 60, 60], [60, 60, 200]])
    classes = torch.arange(40) % 2
    images = (colours[classes][..., None, None] + torch.randint(-30, 30, (40, 1, 32, 32))).byte()
    settings = ProjectedSettings(
        "projected",
        resolution=32,
        latent=8,
        max_channels=16,
        images=100,
        batch=4,
        learning_rate=5e-3,
        critic_channels=16,
        code_length=2,
    )
    trainer = ProjectedTrainer(settings, InMemoryPatches(images, classes), TrainerSetup())
    while trainer.steps_done < trainer.total_steps:
        trainer.step()
    for label, colour in enumerate(colours):
        samples = next(sample_images(trainer.sampling_generator(), 32, seed=0, label=label))
        mean_colour = samples.float().mean((0, 1, 2))
        assert (mean_colour - colour).abs().max() < 45, mean_colour


@pytest.mark.parametrize("penalty", [0, 1])
def test_only_the_glare_penalty_brings_back_a_generator_that_draws_blank_white(penalty):
    settings = ProjectedSettings(
        "projected",
        resolution=32,
        latent=8,
        max_channels=8,
        batch=2,
        learning_rate=0.01,
        warm_up=9,
        critic_channels=8,
        glare_penalty=penalty,
    )
    trainer = ProjectedTrainer(settings, InMemoryPatches.from_noise(4, 32), TrainerSetup())
    trainer.generator.tint.bias.data.fill_(30)
    trainer.step()
    # Adam's first step is its rate, of which the warm-up allows a tenth.
    assert (30 - trainer.generator.tint.bias).tolist() == pytest.approx([0.001 * penalty] * 3, abs=1e-5)


def test_texture_matching_sees_a_flat_image_but_not_where_things_lie():
    maps = 3 * torch.randn(2, 4, 16, 16)
    assert _texture_distance(maps, maps.roll(5, 2).flip(3)) < 1e-5
    assert _texture_distance(maps, maps.mean((2, 3), keepdim=True).expand_as(maps)) == pytest.approx(1.5, rel=0.05)


@pytest.mark.parametrize(("softplus", "loss"), [(False, -3.0), (True, np.log1p(np.exp(-3)))])
def test_the_generators_loss_has_its_closed_form(softplus, loss):
    settings = ProjectedSettings(
        "projected", resolution=32, latent=8, max_channels=8, batch=2, critic_channels=8, softplus=softplus
    )
    trainer = ProjectedTrainer(settings, InMemoryPatches.from_noise(4, 32), TrainerSetup())
    score = trainer.critic.forward
    trainer._score = lambda *arguments: [0 * scores + 3 for scores in score(*arguments)]
    trainer.step()
    assert trainer.losses["generator"].item() == pytest.approx(len(trainer.critic.heads) * loss)
