"""The paper's DCGAN baseline (after Radford et al. 2016): all layers at once, with batch normalisation."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from gan.adversarial import AdversarialTrainer
from gan.families import DcganSettings
from gan.layers import conv2d_resample, leaky_relu, to_fastest_layout
from gan.settings import GanSettings
from gan.training import BaseGenerator, TrainingStage

SCALINGS = 4
WEIGHT_STD = 0.02


class UpsampleConv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return conv2d_resample(x, self.weight, self.bias, "up")


def _widths(settings: GanSettings) -> list[int]:
    """At each of the five sizes, from a sixteenth of the resolution up."""
    return ([settings.widths[0]] * SCALINGS + settings.widths)[-SCALINGS - 1 :]


def _initialised(layers: list[nn.Module]) -> nn.Sequential:
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=WEIGHT_STD)
    return nn.Sequential(*layers)


class DcganGenerator(BaseGenerator):
    """Five convolutions and four scalings."""

    def __init__(self, settings: GanSettings, classes: int = 1) -> None:
        super().__init__(settings, classes)
        widths, side = _widths(settings), settings.resolution >> SCALINGS
        self.stem = _initialised(
            [nn.Linear(settings.latent, widths[0] * side * side), nn.Unflatten(1, (widths[0], side, side))]
        )
        layers: list[nn.Module] = [nn.BatchNorm2d(widths[0]), nn.ReLU(inplace=True)]
        for coarse, fine in pairwise(widths):
            layers += [UpsampleConv(coarse, fine, 3, bias=False), nn.BatchNorm2d(fine), nn.ReLU(inplace=True)]
        self.layers = _initialised([*layers, nn.Conv2d(widths[-1], 3, 3, padding=1)])

    def forward(self, latents: Tensor, classes: Tensor, stage: TrainingStage | None = None) -> Tensor:
        return self.layers(to_fastest_layout(self.stem(latents))).float().tanh()


class DcganCritic(nn.Module):
    """Six convolutions and one dense layer."""

    def __init__(self, settings: GanSettings, classes: int = 1) -> None:
        super().__init__()
        widths, side = _widths(settings)[::-1], settings.resolution >> SCALINGS
        layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 3, padding=1), leaky_relu()]
        for number, (fine, coarse) in enumerate(pairwise([*widths, widths[-1]])):
            stride = 2 if number < SCALINGS else 1
            layers += [nn.Conv2d(fine, coarse, 3, stride, padding=1, bias=False), nn.BatchNorm2d(coarse), leaky_relu()]
        self.layers = _initialised([*layers, nn.Flatten(), nn.Linear(widths[-1] * side * side, 1)])

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(to_fastest_layout(images))


class DcganTrainer(AdversarialTrainer[DcganSettings]):
    generator_type, critic_type = DcganGenerator, DcganCritic

    def critic_loss(self, real: Tensor, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        return (
            functional.softplus(-self.critic_scores(real)).mean() + functional.softplus(self.critic_scores(fake)).mean()
        )

    def generator_loss(self, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        return functional.softplus(-self.critic_scores(fake)).mean()
