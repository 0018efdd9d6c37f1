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


def pytest_collection_modifyitems(items):
    """Start with the slow files, so that no worker is left with a long one when the others have finished."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.parent.name != "stand_in", item.path not in slow_files))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("WSI_IPF_TEST_DATA")
    if not folder:
        pytest.skip("WSI_IPF_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def run(capsys):
    """Calls the command line, and returns its exit status and all that it printed."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return stopped.value.code, printed.out + printed.err

    return call


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory):
    lines = [f"{key} = {json.dumps(value)}" for key, value in TINY_SETTINGS.items() if not isinstance(value, dict)]
    lines += [
        f"{table}.{key} = {value}"
        for table, keys in TINY_SETTINGS.items()
        if isinstance(keys, dict)
        for key, value in keys.items()
    ]
    path = tmp_path_factory.mktemp("settings") / "tiny.toml"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def small_audit_encoder(monkeypatch):
    """A tiny network of random weights stands in for DINOv2."""
    monkeypatch.setattr(
        metrics, "find_backbone", lambda name, size: backbones.find_backbone("test_resnet", size, False)
    )
    monkeypatch.setattr(metrics, "audit_input_px", lambda side: 32)


@pytest.fixture
def downloadable():
    def find(name, size=56):
        try:
            return backbones.find_backbone(name, size)
        except hub.WeightsError:
            pytest.skip(f"the weights of {name} cannot be downloaded")

    return find


@pytest.fixture
def released(tmp_path):
    """Written by the first release. Never write it again."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path / "released")
    return tmp_path / "released"


@pytest.fixture
def offline(monkeypatch):
    def unreachable(*arguments):
        raise ConnectionError

    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(hub, "hf_hub_download", unreachable)
    monkeypatch.setattr(hub, "file_exists", unreachable)


@pytest.fixture(autouse=True)
def same_locale():
    """ITK's DICOM writer leaves the process in the C locale, where later tests could not read UTF-8."""
    before = locale.setlocale(locale.LC_CTYPE)
    yield
    locale.setlocale(locale.LC_CTYPE, before)
