"""Scoring and training get the same pixels, in order or in balanced batches, on any device."""

import kill_and_resume
import numpy as np
import pytest
import torch
from sample_data import stain_texture, write_patch_cohort

import wsi_ipf
from classify.backbones import Encoder
from classify.settings import EncoderSettings
from classify.transforms import colour_moments
from wsi_ipf.core.errors import InputError
from wsi_ipf.pathology.classifiers.features import encode_with_colour
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.loader import MEMORY_BUDGET_VARIABLE, BalancedPatchLoader, BatchResizer, iter_batches
from wsi_ipf.workflow.devices import ComputeConfig

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


@pytest.fixture
def view(tmp_path):
    return wsi_ipf.tile(write_patch_cohort(tmp_path / "cohort", 5, 5), tmp_path / "store").store.view()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("size", "side"), [(256, 224), (256, 64), (256, 128), (224, 70), (256, 299), (32, 32)])
def test_a_device_resizes_as_training_does(size, side, device):
    patches = np.stack([stain_texture(size, size, seed, grain=1) for seed in range(2)])
    images = torch.from_numpy(patches).to(device).permute(0, 3, 1, 2)
    resized = BatchResizer(size, side, torch.device(device))(images)
    expected = np.stack([resize_pixels(patch, side, side) for patch in patches]).astype(int)
    error = resized.permute(0, 2, 3, 1).cpu().numpy() - expected
    assert abs(error).max() <= 1
    assert abs(error).mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_every_patch_comes_once_and_in_order(view, device):
    repeated = View.concat([view] * 47)
    batches = list(iter_batches(repeated, view.size, ComputeConfig.for_device(device)))
    assert len(batches) > 1
    assert np.array_equal(torch.cat(batches).permute(0, 2, 3, 1).cpu(), np.tile(view.load(), (47, 1, 1, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_features_and_colour_are_those_of_a_plain_loop(view, device):
    torch.manual_seed(0)
    encoder = Encoder(EncoderSettings("test_resnet", 24)).eval()
    pixels = view.load(24)
    expected = encoder(torch.from_numpy(pixels).permute(0, 3, 1, 2)).detach().repeat(43, 1)
    compute = ComputeConfig(torch.device(device), None)
    reports = []
    features, colours = encode_with_colour(
        encoder, 24, View.concat([view] * 43), compute, lambda *report: reports.append(report)
    )
    assert (features - expected).abs().max() < 0.01 * expected.abs().max()
    moments = np.hstack([pixels.mean((1, 2)), pixels.std((1, 2), ddof=1)])
    np.testing.assert_allclose(colours, np.tile(moments, (43, 1)), atol=0.1)
    assert reports[-1] == (len(expected), len(expected))


@pytest.mark.parametrize("value", [0, 201, 255])
def test_a_plain_image_has_zero_std(value):
    assert colour_moments(torch.full((1, 3, 512, 512), value, dtype=torch.uint8)).tolist() == [[value] * 3 + [0] * 3]


def test_damage_found_on_a_thread_reaches_the_caller(view):
    next(view.path.rglob("pixels.zarr/c/0/0/0/0")).write_bytes(b"")
    with pytest.raises(InputError, match="missing or damaged"):
        list(iter_batches(view, 24, ComputeConfig.for_device("cpu")))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return kill_and_resume.prepare_inputs(tmp_path_factory.mktemp("inputs"))


def test_streamed_batches_equal_those_from_memory(inputs, monkeypatch):
    arguments = (
        wsi_ipf.Store.open(inputs / "store").view(),
        24,
        lambda entry: int(entry.label == "IPF"),
        0,
        ComputeConfig.for_device("cpu"),
    )
    in_memory = BalancedPatchLoader(*arguments)
    monkeypatch.setenv(MEMORY_BUDGET_VARIABLE, "0")
    streamed = BalancedPatchLoader(*arguments)
    assert in_memory.pixels is not None
    assert streamed.pixels is None
    for step in range(3):
        assert all(map(torch.equal, in_memory.draw(step, 16), streamed.draw(step, 16)))
