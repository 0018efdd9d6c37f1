"""The projected critic's frozen networks, against timm's."""

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.nn import functional

from gan.families import CRITIC_CNN, CRITIC_VIT
from gan.projected.critic import CnnFeatures, VitFeatures

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_streamlined_network_has_timms_maps_and_gradients(tmp_path):
    original = timm.create_model(CRITIC_CNN)
    for _ in range(3):
        original(torch.randn(4, 3, 64, 64))  # gives the batch norms statistics to fold in
    save_file(original.eval().state_dict(), tmp_path / "model.safetensors")
    images = (2 * torch.rand(2, 3, 64, 64) - 1).requires_grad_()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = original.forward_intermediates(((images + 1) / 2 - mean) / std, intermediates_only=True)[:4]
    actual = CnnFeatures(64, tmp_path / "model.safetensors")(images)
    for maps in zip(actual, expected, strict=True):
        gradients = [torch.autograd.grad(x.square().sum(), images, retain_graph=True)[0] for x in maps]
        for ours, theirs in (maps, gradients):
            assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_the_vits_maps_are_timms_blocks_standardised_on_real_patches(tmp_path):
    original = timm.create_model(CRITIC_VIT).eval()
    save_file(original.state_dict(), tmp_path / "model.safetensors")
    images = 2 * torch.rand(2, 3, 256, 256) - 1
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    resized = functional.interpolate(((images + 1) / 2 - mean) / std, 224, mode="bilinear")
    features = VitFeatures(256, tmp_path / "model.safetensors")
    features.standardise(images)
    with torch.no_grad():
        blocks = original.forward_intermediates(resized, indices=[3, 7, 11], norm=True, intermediates_only=True)
        for feature_map, block in zip(features(images), blocks, strict=True):
            std, mean = torch.std_mean(block, (0, 2, 3), keepdim=True)
            torch.testing.assert_close(feature_map, (block - mean) / (std + 0.1 * std.mean()), atol=1e-3, rtol=0)
