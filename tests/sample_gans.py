"""Small trainers of every generator family, and patches for them to learn."""

import pytest
import torch

from gan.families import FAMILIES
from gan.sampling import sample_images
from gan.training import InMemoryPatches, TrainerSetup

SMALL = {"resolution": 16, "max_channels": 8, "images": 192, "max_batch": 8, "critic_channels": 8}
FITS_EVERY_FAMILY = {"resolution": 32, "images": 64, "batch": 4, "max_batch": 4}
every_model = pytest.mark.parametrize("model", FAMILIES)


def family_settings(model, **values):
    """Return a family's settings from those of the values that it has."""
    family = FAMILIES[model]
    return family.settings(model, **{name: value for name, value in values.items() if name in family.setting_names})


def trainer_on_noise(model, setup=None, **changes):
    settings = family_settings(model, **SMALL | changes)
    patches = InMemoryPatches.from_noise(20, settings.resolution)
    return FAMILIES[model].trainer(settings, patches, setup or TrainerSetup())


def train_to_end(trainer):
    while trainer.steps_done < trainer.total_steps:
        trainer.step()
    return trainer


def two_tone_patches(count=4096, classes=1):
    """Return patches that are red on one side and blue on the other, by class, with green uniform from 60 to 200."""
    images = torch.full((count, 3, 8, 8), 40, dtype=torch.uint8)
    labels = torch.arange(count) % classes
    images[:, 0, :, :4] = 220
    images[:, 2, :, 4:] = 220
    images[:, 1] = torch.randint(60, 201, (count, 1, 1), generator=torch.Generator().manual_seed(0))
    return InMemoryPatches(torch.where(labels.view(-1, 1, 1, 1) == 1, images.flip(3), images), labels)


def sample_average(trainer, label=0):
    batches = sample_images(trainer.average, 256, seed=0, label=label)
    return torch.cat(list(batches)).permute(0, 3, 1, 2).float()
