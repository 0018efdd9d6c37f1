"""Sampling from a trained generator."""

import pytest
import torch
from sample_gans import FITS_EVERY_FAMILY, every_model, train_to_end, trainer_on_noise

from gan.sampling import sample_images
from gan.training import TrainerSetup

pytestmark = pytest.mark.slow


@every_model
def test_samples_follow_the_seed_whatever_the_batch(model):
    trainer = trainer_on_noise(model, TrainerSetup(seed=3), **FITS_EVERY_FAMILY, learning_rate=0.01)
    generator = train_to_end(trainer).sampling_generator()

    def sample(seed, batch):
        return torch.cat(list(sample_images(generator, 10, seed, batch))).int()

    images = sample(seed=1, batch=3)
    assert (images - sample(seed=1, batch=10)).abs().max() <= 1
    assert (images - sample(seed=2, batch=10)).abs().max() > 10
