"""The pattern networks, their dense prediction, augmentation and baselines."""

import numpy as np
import pytest
import torch

from wsi_ipf.ct.patterns import networks as pattern_networks
from wsi_ipf.ct.patterns.networks import PATTERN_NETWORKS, PatternNetwork, SliceConv, predict_dense
from wsi_ipf.workflow.devices import ComputeConfig


def test_stacked_slices_give_a_true_3d_convolution():
    layer = SliceConv(2, 4, 5)
    x = torch.randn(3, 2, 5, 9, 9)
    weight = layer.weight.unflatten(1, (3, 2)).transpose(1, 2)
    actual = layer(x.permute(2, 0, 1, 3, 4).flatten(0, 1)).unflatten(0, (3, 3)).permute(1, 2, 0, 3, 4)
    torch.testing.assert_close(actual, torch.nn.functional.conv3d(x, weight, layer.bias).relu())


@pytest.mark.parametrize("step", [8, 16])
def test_scoring_by_planes_equals_scoring_patch_by_patch(step):
    torch.manual_seed(0)
    grid = np.random.default_rng(0).integers(-1000, 0, (84, 130, 130)).astype(np.int16)
    points = np.random.default_rng(1).permutation(np.argwhere(np.ones((3, 3, 3))))[:15] * step + (24, 48, 48)
    networks = {name: PatternNetwork(name, 4, 8, (-500, 30)).eval() for name in PATTERN_NETWORKS}
    for name, actual in predict_dense(networks, grid, points, step, ComputeConfig.for_device("cpu", 48)).items():
        expected = (
            networks[name](torch.from_numpy(pattern_networks.extract_views(grid, points, 48))).softmax(1).double()
        )
        assert expected.std(0).max() > 1e-3
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_the_sponge_model_conserves_mass():
    hu = pattern_networks.apply_sponge_model(torch.tensor([-850.0, 40]), torch.tensor(4000.0), torch.tensor(1000.0))
    assert hu.tolist() == [150 * 4000 / 5000 - 1000, 40]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["googlenet", "vgg16", "vgg16-early", "vgg16-late"])
def test_baselines_answer_and_fused_ones_keep_their_trunk_fixed(name):
    network = pattern_networks.BaselineNetwork(name, 8)
    patches = torch.randn(2, 10, 48, 48)
    network(patches).square().sum().backward()
    assert (next(network.trunk.parameters()).grad is None) == (name in pattern_networks.FUSION_BASELINES)
    assert network.eval()(patches).shape == (2, 8)
