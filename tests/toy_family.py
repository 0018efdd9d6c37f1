"""A complete generator family without a critic, which learns each class's mean colour."""

from dataclasses import dataclass

import torch
from torch import nn

from gan.families import GanFamily
from gan.layers import normalise_pixels
from gan.settings import GanSettings, setting
from gan.training import BaseGenerator, GanTrainer, optimiser_step


@dataclass(frozen=True)
class ToySettings(GanSettings):
    grain: float = setting(0.1, "Standard deviation of the noise on the colour.")


class ToyGenerator(BaseGenerator):
    def __init__(self, settings, classes):
        super().__init__(settings, classes)
        self.side = settings.resolution
        self.grain = settings.grain
        self.input_dim = settings.resolution**2
        self.colours = nn.Parameter(torch.zeros(classes, 3, 1, 1))

    def forward(self, latents, classes, stage=None):
        return self.colours[classes] + self.grain * latents.view(-1, 1, self.side, self.side)


class Toy(GanTrainer):
    generator_type = ToyGenerator

    def train_batch(self, real, latents, stage):
        fake = self.generator(latents, real.classes)
        loss = (fake - normalise_pixels(real.images)).square().mean()
        optimiser_step(loss, self.generator_optimiser)
        return {"error": loss}


TOY = GanFamily(
    "toy",
    ToySettings,
    "toy_family:Toy",
    presets={"quick": {"learning_rate": 0.05, "grain": 0.05}},
    conditional=True,
)
