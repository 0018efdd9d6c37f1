"""The DCGAN baseline."""

import torch
from sample_gans import trainer_on_noise
from torch import nn


def test_the_dcgan_has_the_papers_layers():
    trainer = trainer_on_noise("dcgan", resolution=256, max_channels=4)

    def count(network, kind):
        return sum(isinstance(layer, kind) for layer in network.modules())

    assert count(trainer.generator, nn.Conv2d) == 5
    assert trainer.generator.stem(torch.zeros(1, 128)).shape[-1] == 256 // 2**4
    assert count(trainer.critic, nn.Conv2d) == 6
    assert count(trainer.critic, nn.Linear) == 1
