"""What runs on the stand-in GPU, in a process of its own: pytest tests/stand_in/scenarios.py"""

import logging
import shutil
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pytest
import shapely
import stand_in_gpu
import torch
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_slide_cohort, write_table
from sample_findings import write_outlines
from stand_in_gpu import MACHINE, NO_GRAPHS, uninstalled

import wsi_ipf
from gan.families import FAMILIES
from wsi_ipf import ct
from wsi_ipf.core.progress import Reporter
from wsi_ipf.ct.demo import write_phantom_cohorts
from wsi_ipf.pathology.study.arms import ARMS
from wsi_ipf.workflow import cuda_graphs, training

CARDS = {"sm_90": ((9, 0), torch.bfloat16), "sm_75": ((7, 5), torch.float16)}
FEW_STEPS = {"epochs": 0.01, "min_steps": 2, "batch": 4}
SMALL_GAN = {"resolution": 32, "max_channels": 8, "critic_channels": 8, "images": 48, "batch": 4, "max_batch": 4}
SMALL_GAN |= {"periodic": True, "softplus": True, "rotation": 0.6}
BRIEF_SETTINGS = TINY_SETTINGS | dict.fromkeys(("pretrain", "finetune", "mil"), FEW_STEPS) | {"synthetic_per_class": 8}


@pytest.fixture(scope="module", autouse=True)
def installed():
    stand_in_gpu.install()


@pytest.fixture(params=CARDS)
def half_dtype(request):
    """Reset the machine with one kind of card, and return that card's 16-bit dtype."""
    capability, precision = CARDS[request.param]
    MACHINE.reset(capability=capability)
    return precision


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patches")
    return wsi_ipf.tile(write_patch_cohort(folder / "in", 4), folder / "store", size=32).store.path


def test_the_stand_in_refuses_what_cuda_refuses():
    MACHINE.reset()
    first = torch.ones(2, device="cuda:0")
    second = torch.ones(2, device="cuda:1")
    for fault in (
        lambda: first + second,
        lambda: first + torch.ones(2),
        lambda: torch.randn(2, device="cuda", generator=torch.Generator()),
        first.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            fault()
    assert (first + torch.tensor(1.0)).tolist() == [2, 2]
    assert MACHINE.touched == {0, 1}


class InterruptingReporter(Reporter):
    """A reporter that presses Ctrl-C after one step, and notes the share of the work that was done."""

    def __init__(self):
        self.shares = []

    @contextmanager
    def track(self, name):
        def progress(done, total):
            self.shares.append(done / total)
            raise KeyboardInterrupt

        yield progress


def train_across_devices(train, monkeypatch):
    """Train a step on the GPU, the next on the CPU, and the rest on the GPU."""
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    reporter = InterruptingReporter()
    with pytest.raises(KeyboardInterrupt):
        train(reporter=reporter)
    with uninstalled(), pytest.raises(KeyboardInterrupt):
        train(reporter=reporter)
    assert reporter.shares[1] == pytest.approx(2 * reporter.shares[0])
    monkeypatch.undo()
    MACHINE.convolutions.clear()
    train()


def small_gan(model):
    """Return the settings of `SMALL_GAN` that a family has."""
    return {"model": model} | {key: value for key, value in SMALL_GAN.items() if key in FAMILIES[model].setting_names}


@pytest.mark.parametrize("model", FAMILIES)
def test_each_family_trains_across_devices_and_samples(model, half_dtype, store, tmp_path, monkeypatch):
    settings = BRIEF_SETTINGS | {
        "generator": small_gan(model) | {"images": 64 if model == "pggan" else 16},
        "label": "IPF",
    }
    train_across_devices(partial(wsi_ipf.train_generator, store, tmp_path / "generator", **settings), monkeypatch)
    if half_dtype is torch.bfloat16 or model == "projected":
        assert (half_dtype, True) in MACHINE.convolutions
    else:  # their penalties overflow float16
        assert MACHINE.convolutions == {(torch.float32, False)}
    assert wsi_ipf.sample(tmp_path / "generator", tmp_path / "set", 4).view().load().shape == (4, 32, 32, 3)


def test_sampling_draws_its_noise_on_the_device_and_in_16_bits(half_dtype, store, tmp_path, monkeypatch):
    with uninstalled():
        settings = BRIEF_SETTINGS | {"generator": small_gan("projected") | {"images": 2}}
        wsi_ipf.train_generator(store, tmp_path / "generator", **settings)
    monkeypatch.delattr(np.random, "default_rng")
    generator = wsi_ipf.load_generator(tmp_path / "generator")
    images = generator.sample("IPF", 3)
    assert set(dict(MACHINE.convolutions)) == {half_dtype}
    assert torch.equal(images, generator.sample("IPF", 3))
    assert not torch.equal(images, generator.sample("IPF", 3, seed=1))
    assert generator.sample("IPF", 1, size=50).shape == (1, 3, 50, 50)
    assert (generator.morph("IPF", "NSIP", 2)[0].int() - images[0]).abs().max() <= 2


def test_a_classifier_trains_across_devices(half_dtype, store, tmp_path, monkeypatch):
    settings = BRIEF_SETTINGS | {"finetune": FEW_STEPS | {"min_steps": 4}}
    train_across_devices(partial(wsi_ipf.train, store, tmp_path / "model", **settings), monkeypatch)
    assert (half_dtype, True) in MACHINE.convolutions


@pytest.mark.parametrize("model", [*FAMILIES, "classifier"])
def test_steps_never_wait_for_the_device_and_stay_plain_without_graphs(
    model, half_dtype, store, tmp_path, monkeypatch, caplog
):
    select_fastest_step = cuda_graphs.select_fastest_step

    def try_and_stop(trainer, runs):
        assert select_fastest_step(trainer, runs) == trainer.step
        assert trainer.steps_done == 0
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "select_fastest_step", try_and_stop)
    monkeypatch.setattr(cuda_graphs, "COMPARED_STEPS", cuda_graphs.GRAPH_WARMUP_STEPS + 1)
    monkeypatch.setattr(cuda_graphs, "TIMED_STEPS", 1)
    with caplog.at_level(logging.INFO), suppress(KeyboardInterrupt):
        if model == "classifier":
            wsi_ipf.train(store, tmp_path / "out", **BRIEF_SETTINGS | {"finetune": FEW_STEPS | {"min_steps": 1000}})
        else:
            generator = small_gan(model) | {"images": 4000}
            if model == "projected":
                generator |= {"vit": True, "batch": 2}  # only here, as it is slow on the stand-in
            wsi_ipf.train_generator(store, tmp_path / "out", **BRIEF_SETTINGS | {"generator": generator})
    assert NO_GRAPHS in caplog.text


def test_a_study_of_every_arm_and_predict_keep_to_the_chosen_gpu(half_dtype, tmp_path, small_audit_encoder):
    halves = [("upper", shapely.box(64, 64, 320, 128)), ("lower", shapely.box(64, 128, 320, 256))]
    outlines = write_outlines(tmp_path / "findings.geojson", halves)
    slides = read_rows(write_slide_cohort(tmp_path, 8))
    rows = [(*row.values(), 50 + 7 * index % 11, outlines) for index, row in enumerate(slides)]
    table = write_table(tmp_path / "cohort.csv", rows, ("case", "label", "path", "age", "findings"))
    settings = BRIEF_SETTINGS | {
        "generator": small_gan("dcgan") | {"resolution": 16, "images": 4},
        "tiling": {"size": 32},
    }
    arms = [name for name in ARMS if name != "frozen-alone"]  # that one needs another lab
    settings |= {"arms": arms, "covariates": ["age"], "folds": 2, "audit": True}
    results = wsi_ipf.run_study(table, tmp_path / "out", devices=[1], reporter=Reporter(), **settings)
    assert set(results.cases["arm"]) == set(arms)
    model = tmp_path / "out/model"
    slide = tmp_path / "s0.svs"
    MACHINE.current = 0  # as in a new process
    MACHINE.convolutions.clear()
    on_gpu = wsi_ipf.predict(model, slide, tmp_path / "gpu", devices=[1])
    assert MACHINE.touched == {1}
    assert MACHINE.convolutions == {(half_dtype, True)}
    MACHINE.touched.clear()
    on_cpu = wsi_ipf.predict(model, slide, tmp_path / "cpu", devices=["cpu"])
    assert not MACHINE.touched
    np.testing.assert_allclose(on_gpu.patches["probability"], on_cpu.patches["probability"], atol=0.03)


CT_SETTINGS = {
    "patterns": {"width": 2, "examples_a_class": 2, "trials": 2, "grid_px": 48, "fit": FEW_STEPS},
    "ila": {"model": "3-2-cnn", "input_px": 32, "inner_folds": 2, "trees": 2, "cnn_steps": 2, "fit": FEW_STEPS},
    "nodules": {"candidates": 8, "fit": FEW_STEPS, "ground_glass_fit": FEW_STEPS},
}


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    return write_phantom_cohorts(tmp_path_factory.mktemp("ct") / "phantoms", diffuse=4, graded=8)


@pytest.mark.parametrize("method", CT_SETTINGS)
def test_the_ct_networks(method, half_dtype, phantoms, tmp_path):
    study = phantoms[method].parents[1] / method
    for fitted in (*study.glob("work/fold-*"), *study.glob("work/all-cases")):  # the scans serve both cards
        shutil.rmtree(fitted)
    ct.run_study(method, phantoms[method], study, preset="quick", folds=2, devices=[1], **CT_SETTINGS[method])
    assert MACHINE.touched == {1}
    assert half_dtype in dict(MACHINE.convolutions)
    scan = phantoms[method].with_name(read_rows(phantoms[method])[0]["path"])
    predicted = ct.predict(study / "model", scan, tmp_path / "predicted")
    assert len(predicted.cases) == 1
    assert predicted.failures == []
    assert MACHINE.touched == {0, 1}
