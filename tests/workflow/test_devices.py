"""Choosing GPUs, and sharing them."""

import os
from types import SimpleNamespace

import pytest
import torch
from sample_data import TINY_SETTINGS, write_slide_cohort
from toy_steps import OUT_OF_MEMORY_STEP

import wsi_ipf
from wsi_ipf.core.progress import Reporter
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.workflow import devices
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.runner import open_runner
from wsi_ipf.workflow.tasks import Task

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)"


@pytest.fixture
def old_driver(monkeypatch):
    def fail(device):
        raise RuntimeError(f"{TOO_OLD}.\nMore about it.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "set_device", fail)


def fake_gpus(monkeypatch, free_gb, host_gb=1000, cores=64):
    """Pretend to have these GPUs, and return a list that collects the indices of those that are probed."""
    probed = []

    def probe(index):
        probed.append(index)
        return devices.GpuInfo(index, "card", free_gb[index] * 10**9)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free_gb))
    monkeypatch.setattr(devices, "probe_gpu", probe)
    monkeypatch.setattr(devices, "available_cores", lambda: cores)
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=host_gb * 1e9))
    return probed


@pytest.mark.slow
def test_a_gpu_that_does_not_work_stops_every_command_before_it_writes(tmp_path, tiny_config, run, request):
    table = write_slide_cohort(tmp_path / "in", 4)
    store = tmp_path / "store"
    out = tmp_path / "out"
    wsi_ipf.tile(table, store, size=32)
    model = wsi_ipf.train(store, tmp_path / "model", **TINY_SETTINGS | {"finetune": {"epochs": 1, "min_steps": 1}}).path
    request.getfixturevalue("old_driver")
    for command in (
        ["study", table, "--config", tiny_config, "--folds", 2],
        ["train", store, "--config", tiny_config],
        ["gan", "train", store, "--config", tiny_config],
        ["predict", model, table],
        ["evaluate", model, table],
    ):
        status, printed = run(*command, "-o", out)
        assert status == 2, printed
        assert TOO_OLD in printed, printed
        assert devices.GPU_REMEDY in printed, printed
        assert not list(tmp_path.glob("out*")), command
    status, printed = run("doctor")
    assert status == 1, printed
    assert TOO_OLD in printed, printed
    assert devices.GPU_REMEDY in printed, printed
    assert Machines.select(["cpu"]) == Machines()
    assert Machines.select(scheduler="somewhere").devices == ("cpu",)


def test_a_critics_missing_weights_stop_a_study_before_tiling(tmp_path, offline, monkeypatch):
    monkeypatch.delenv("WSI_IPF_WEIGHTS", raising=False)
    monkeypatch.setattr("wsi_ipf.pathology.classifiers.finetune.find_backbone", small_backbone)
    with pytest.raises(wsi_ipf.InputError, match=r"efficientnet_b0.*weights fetch"):
        wsi_ipf.run_study(
            write_slide_cohort(tmp_path / "in", 4), tmp_path / "out", preset="quick", folds=2, audit=False
        )
    assert not (tmp_path / "out").exists()


def small_backbone(*arguments, **options):
    return find_backbone("test_resnet", 32, pretrained=False)


def test_only_the_chosen_gpus_are_touched(monkeypatch):
    probed = fake_gpus(monkeypatch, [80, 80, 80])
    assert Machines.select([2, "1"]).workers == ["cuda:2", "cuda:1"]
    assert probed == [2, 1]


@pytest.mark.parametrize(
    ("free_gb", "host_gb", "cores", "tasks"),
    [([80], 128, 16, 4), ([48], 128, 16, 3), ([11], 128, 16, 1), ([80], 30, 16, 2), ([80, 80], 512, 8, 2)],
)
def test_tasks_share_a_gpu_as_far_as_it_and_the_host_have_room(monkeypatch, free_gb, host_gb, cores, tasks):
    fake_gpus(monkeypatch, free_gb, host_gb, cores)
    assert Machines.select(tasks_per_gpu=None).workers.count("cuda:0") == tasks
    assert Machines.select(tasks_per_gpu=6).workers.count("cuda:0") == 6
    assert Machines.select(["cpu"], tasks_per_gpu=6).workers == ["cpu"]


def test_memory_that_torch_has_cached_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1, 80))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 70)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10)
    assert devices.free_gpu_bytes(torch.device("cuda:0")) == 61


@pytest.mark.slow
def test_workers_see_only_their_gpu_and_fewer_share_it_once_memory_runs_out(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    reporter = Reporter()
    lines = []
    reporter.say = lines.append
    artifact_cache = ArtifactCache(tmp_path, reporter)
    task = Task("crowded", OUT_OF_MEMORY_STEP, Settings(), {}, 0)
    with open_runner(artifact_cache, Machines(("cuda:1",), tasks_per_gpu=2)) as runner:
        runner.run([task])
    assert (artifact_cache.path(task) / "half").read_text() == "7"
    assert artifact_cache.result(task).details["process"] == os.getpid()  # one task at a time needs no worker
    assert any("1 task at a time" in line for line in lines), lines


@pytest.mark.parametrize("capabilities", [{"avx512_bf16": True}, {"avx512_bf16": False}, {}, None])
def test_a_cpu_gets_bfloat16_only_if_torch_says_that_it_has_it(capabilities, monkeypatch):
    if capabilities is None:
        monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    else:
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    expected = torch.bfloat16 if capabilities == {"avx512_bf16": True} else None
    assert devices.ComputeConfig.for_device("cpu", 224).autocast is expected
