"""DCGAN (Radford et al. 2016), the paper's baseline: all layers train at once, with batch normalisation."""

from itertools import pairwise

from torch import Tensor, nn

from gan.adversarial import AdversarialTrainer, logistic_critic_loss, non_saturating_loss
from gan.families import DcganSettings
from gan.layers import conv2d_resample, leaky_relu, to_fastest_layout
from gan.settings import GanSettings
from gan.training import BaseGenerator, TrainingStage

UPSAMPLINGS = 4
WEIGHT_STD = 0.02


class UpsampleConv(nn.Conv2d):
    """A convolution after nearest-neighbour upsampling by 2."""

    def forward(self, x: Tensor) -> Tensor:
        return conv2d_resample(x, self.weight, self.bias, "up")


class DcganGenerator(BaseGenerator):
    """An unconditional generator of five convolutions and four upsamplings."""

    def __init__(self, settings: GanSettings, classes: int = 1) -> None:
        super().__init__(settings, classes)
        widths = _layer_widths(settings)
        side = settings.resolution >> UPSAMPLINGS
        self.stem = _init_sequential(
            [nn.Linear(settings.latent, widths[0] * side * side), nn.Unflatten(1, (widths[0], side, side))]
        )
        layers: list[nn.Module] = [nn.BatchNorm2d(widths[0]), nn.ReLU(inplace=True)]
        for coarse, fine in pairwise(widths):
            layers += [UpsampleConv(coarse, fine, 3, bias=False), nn.BatchNorm2d(fine), nn.ReLU(inplace=True)]
        self.layers = _init_sequential([*layers, nn.Conv2d(widths[-1], 3, 3, padding=1)])

    def forward(self, latents: Tensor, classes: Tensor, stage: TrainingStage | None = None) -> Tensor:
        x = to_fastest_layout(self.stem(latents))
        return self.layers(x).float().tanh()


class DcganCritic(nn.Module):
    """A discriminator of six convolutions and one dense layer."""

    def __init__(self, settings: GanSettings, classes: int = 1) -> None:
        super().__init__()
        widths = _layer_widths(settings)[::-1]
        side = settings.resolution >> UPSAMPLINGS
        layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 3, padding=1), leaky_relu()]
        for index, (fine, coarse) in enumerate(pairwise([*widths, widths[-1]])):
            stride = 2 if index < UPSAMPLINGS else 1
            layers += [nn.Conv2d(fine, coarse, 3, stride, padding=1, bias=False), nn.BatchNorm2d(coarse), leaky_relu()]
        self.layers = _init_sequential([*layers, nn.Flatten(), nn.Linear(widths[-1] * side * side, 1)])

    def forward(self, images: Tensor) -> Tensor:
        """Return each image's logit of being real, N x 1."""
        return self.layers(to_fastest_layout(images))


class DcganTrainer(AdversarialTrainer[DcganSettings]):
    """The trainer of DCGAN, with the non-saturating logistic loss."""

    generator_type = DcganGenerator
    critic_type = DcganCritic

    def critic_loss(self, real: Tensor, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        return logistic_critic_loss(self.critic_scores(real), self.critic_scores(fake))

    def generator_loss(self, fake: Tensor, classes: Tensor, stage: TrainingStage) -> Tensor:
        return non_saturating_loss(self.critic_scores(fake))


def _layer_widths(settings: GanSettings) -> list[int]:
    """Return the channels at each of the five sizes, from a sixteenth of the resolution up."""
    padded = [settings.widths[0]] * UPSAMPLINGS + settings.widths
    return padded[-UPSAMPLINGS - 1 :]


def _init_sequential(layers: list[nn.Module]) -> nn.Sequential:
    """Give the layers DCGAN's initial weights, and chain them."""
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=WEIGHT_STD)
    return nn.Sequential(*layers)
