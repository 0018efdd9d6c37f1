"""The scripts in benchmarks/ still fit the source, though the suite never runs them."""

import importlib
import pkgutil
from pathlib import Path

import pytest
import torch

from gan.layers import circular_pad, conv2d_resample

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = sorted(path.stem for path in BENCHMARKS.glob("*.py"))
HELPERS = {"mixing", "planting", "received_sets"}


@pytest.fixture(autouse=True)
def importable_benchmarks(monkeypatch):
    """Set the path both as `python -m benchmarks.NAME` and as `python benchmarks/NAME.py` would."""
    monkeypatch.syspath_prepend(BENCHMARKS.parent)
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_script_imports(name):
    module = importlib.import_module(f"benchmarks.{name}")
    assert hasattr(module, "main") == (name not in HELPERS)


def test_everything_that_host_time_stubs_exists():
    stubs = importlib.import_module("benchmarks.host_time").STUBS
    assert stubs
    for dotted_name in stubs:
        assert callable(pkgutil.resolve_name(dotted_name)), dotted_name


@pytest.mark.parametrize(("resample", "padding"), [(None, None), ("down", None), ("up", None), ("up", 3)])
def test_the_plain_convolution_equals_the_fused_one(resample, padding):
    unfused = importlib.import_module("benchmarks.generators").unfused_conv2d_resample
    rng = torch.Generator().manual_seed(0)
    images = torch.randn(2, 3, 8, 8, generator=rng)
    if padding:
        images = circular_pad(images)
    weight = torch.randn(4, 3, 3, 3, generator=rng)
    expected = conv2d_resample(images, weight, None, resample, padding)
    torch.testing.assert_close(unfused(images, weight, None, resample, padding), expected)
