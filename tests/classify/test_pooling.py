"""The classifiers of whole bags."""

import numpy as np
import pytest
import torch
from sample_bags import gaussian_bags

from classify.pooling import AttentionPooling, CountPooling, MeanPooling, PatchDiscriminant


@pytest.mark.parametrize("pooling", [MeanPooling, CountPooling, AttentionPooling])
def test_each_gives_a_logit_for_every_class(pooling):
    assert pooling(5, 4)(torch.randn(2, 7, 5)).shape == (2, 4)


def test_the_mean_tells_three_classes_apart():
    torch.manual_seed(0)
    classes = np.arange(30) % 3
    bags = torch.randn(30, 8, 3) + 2 * torch.eye(3)[classes][:, None]
    model = MeanPooling(width=3, classes=3)
    model.fit(list(bags[:21]), classes[:21])
    assert model(bags[21:]).argmax(1).tolist() == classes[21:].tolist()


def test_a_case_gets_the_mean_of_its_patches_probabilities():
    bags, labels = gaussian_bags(3)
    model = PatchDiscriminant(6, 3)
    model.fit(bags, labels.numpy())
    torch.testing.assert_close(model(bags[0][None]).softmax(1)[0], model(bags[0][:, None]).softmax(1).mean(0))
