"""The progressive GAN."""

import pytest
import torch
from sample_gans import SMALL, family_settings, sample_average, train_to_end, two_tone_patches

from gan.layers import upsample_2x
from gan.pggan import PgganTrainer, ProgressiveCritic, ProgressiveGenerator
from gan.training import TrainerSetup, TrainingStage


def test_every_level_from_4_to_256_px_fades_in():
    def at(level, alpha=1.0):
        return TrainingStage(level, alpha, batch=2, first=False)

    settings = family_settings("pggan", max_channels=4)
    generator = ProgressiveGenerator(settings)
    critic = ProgressiveCritic(settings)
    latents = torch.randn(2, 128)
    assert generator(latents, None, at(0)).shape == (2, 3, 4, 4)
    for level in range(1, 7):
        coarse = generator(latents, None, at(level - 1))
        fine = generator(latents, None, at(level))
        assert fine.shape[-1] == 4 * 2**level
        torch.testing.assert_close(generator(latents, None, at(level, 0.25)), 0.75 * upsample_2x(coarse) + 0.25 * fine)
        torch.testing.assert_close(critic(upsample_2x(coarse), at(level, 0.0)), critic(coarse, at(level - 1)))


def test_real_and_generated_images_are_judged_together_as_they_are_apart():
    critic = ProgressiveCritic(family_settings("pggan", **SMALL))
    stage = TrainingStage(level=2, alpha=1.0, batch=4, first=False)
    images = torch.randn(8, 3, 16, 16)
    apart = torch.cat([critic(half, stage) for half in images.chunk(2)])
    torch.testing.assert_close(critic(images, stage, groups=2), apart)


@pytest.mark.slow
def test_the_pggan_learns_a_simple_distribution():
    settings = family_settings(
        "pggan", resolution=8, max_channels=16, images=24_000, batch=32, max_batch=32, learning_rate=4e-3, critic_pace=2
    )
    trainer = PgganTrainer(settings, two_tone_patches(), TrainerSetup())
    target = two_tone_patches().images.float().mean(0)
    assert (sample_average(trainer).mean(0) - target).abs().mean() > 60
    images = sample_average(train_to_end(trainer))
    assert (images.mean(0) - target).abs().mean() < 12
    assert images[:, 1].mean((1, 2)).std() == pytest.approx(140 / 12**0.5, rel=0.35)
    assert images[:, 1].std((1, 2)).mean() < 20
