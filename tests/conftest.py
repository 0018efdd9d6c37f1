"""Hooks and fixtures for the whole suite."""

import json
import locale
import os
import shutil
from pathlib import Path

import pytest
import torch
from sample_data import TINY_SETTINGS

from wsi_ipf.cli import main
from wsi_ipf.experiment import backbones, hub
from wsi_ipf.pathology.synthesis.audit import metrics

# Asked now, as CUDA reads CUDA_VISIBLE_DEVICES only once, and must not do so while a test hides the GPUs.
HAS_GPU = torch.cuda.is_available()


def pytest_collection_modifyitems(items):
    """Start with the slow files, so that no worker is left with a long one when the others have finished."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.parent.name != "stand_in", item.path not in slow_files))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hide the GPUs from a test that is not marked `gpu`, from its fixtures of any scope, and from their processes.

    Such tests expect what a CPU gives: the same bytes in every run, and the arms of a study without a GPU.
    """
    with pytest.MonkeyPatch.context() as patch:
        if HAS_GPU and not item.get_closest_marker("gpu"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            patch.setattr(torch.cuda, "is_available", lambda: False)
        return (yield)


def pytest_runtest_setup(item):
    """Skip the tests marked `gpu` where there is none."""
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real test data. The test is skipped without it."""
    folder = os.environ.get("WSI_IPF_TEST_DATA")
    if not folder:
        pytest.skip("WSI_IPF_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def run(capsys):
    """A function that calls the command line, and returns its exit status and all that it printed."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return stopped.value.code, printed.out + printed.err

    return call


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory):
    """The path of a TOML file that holds `TINY_SETTINGS`."""
    lines = []
    for name, setting in TINY_SETTINGS.items():
        if isinstance(setting, dict):
            lines += [f"{name}.{key} = {json.dumps(value)}" for key, value in setting.items()]
        else:
            lines.append(f"{name} = {json.dumps(setting)}")
    path = tmp_path_factory.mktemp("settings") / "tiny.toml"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def small_audit_encoder(monkeypatch):
    """Replace the audit's DINOv2 by a tiny network with random weights."""

    def find_tiny_backbone(name, size):
        return backbones.find_backbone("test_resnet", size, pretrained=False)

    monkeypatch.setattr(metrics, "find_backbone", find_tiny_backbone)
    monkeypatch.setattr(metrics, "audit_input_px", lambda side: 32)


@pytest.fixture
def downloadable():
    """A function that finds a pretrained backbone, and skips the test if its weights cannot be downloaded."""

    def find(name, size=56):
        try:
            return backbones.find_backbone(name, size)
        except hub.WeightsError:
            pytest.skip(f"the weights of {name} cannot be downloaded")

    return find


@pytest.fixture
def released(tmp_path):
    """A copy of the folders that the first release wrote. Never write their archive again."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path / "released")
    return tmp_path / "released"


@pytest.fixture
def offline(monkeypatch):
    """Make the model hub unreachable, and its cache empty."""

    def unreachable(*arguments):
        raise ConnectionError

    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(hub, "hf_hub_download", unreachable)
    monkeypatch.setattr(hub, "file_exists", unreachable)


@pytest.fixture(autouse=True)
def same_locale():
    """Restore the locale after each test. ITK's DICOM writer leaves the C locale, in which UTF-8 cannot be read."""
    before = locale.setlocale(locale.LC_CTYPE)
    yield
    locale.setlocale(locale.LC_CTYPE, before)


@pytest.fixture(scope="session")
def token_study(tmp_path_factory):
    """The results of `sample_maps.study_tokens`, which a test must copy before it changes them."""
    from sample_maps import study_tokens

    return study_tokens(tmp_path_factory.mktemp("token-study"))
