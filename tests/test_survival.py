"""Kills, full disks, Ctrl-C, a second run, and what earlier releases wrote."""

import errno
import os
import shutil
from pathlib import Path

import killing
import numpy as np
import pytest
import torch
from made import TINY, patch_cohort, read_rows

import wsi_ipf
from classify.fitting import Fitter
from wsi_ipf.models.batches import BUDGET_VARIABLE, PatchBatches
from wsi_ipf.workflow.artifacts import locked
from wsi_ipf.workflow.devices import Compute


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return killing.prepare(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("command", killing.COMMANDS)
def test_a_killed_command_ends_as_an_unbroken_one(command, inputs, tmp_path):
    assert killing.survive(command, inputs, tmp_path, kills=2, seed=0) > 2


def test_each_mishap_gets_its_message_and_the_study_goes_on(tmp_path, tiny_config, run, monkeypatch):
    command = (
        "study",
        patch_cohort(tmp_path / "in"),
        "-o",
        tmp_path / "out",
        "--config",
        tiny_config,
        "--folds",
        2,
        "--arms",
        "real",
    )
    mishaps = [
        (KeyboardInterrupt(), 130, "Stopped."),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 2, "The disk is full"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), 2, "Out of GPU memory"),
    ]
    save = Fitter.state_dict
    for error, expected, message in mishaps:

        def failing(self, error=error):
            if self.total_steps == 40:  # not the estimate's probe
                raise error
            return save(self)

        with monkeypatch.context() as patch:
            patch.setattr(Fitter, "state_dict", failing)
            status, printed = run(*command)
        assert (status, message in printed, "Finished work is kept" in printed) == (expected, True, True)
    with locked(tmp_path / "out"):
        assert "another run is writing here" in run(*command)[1]
    status, printed = run(*command)
    assert (status, "2 of 7 tasks are already finished" in printed) == (0, True)


def test_streamed_batches_equal_those_from_memory(inputs, monkeypatch):
    arguments = (
        wsi_ipf.Store.open(inputs / "store").view(),
        24,
        lambda entry: int(entry.label == "IPF"),
        0,
        Compute.on("cpu"),
    )
    held = PatchBatches(*arguments)
    monkeypatch.setenv(BUDGET_VARIABLE, "0")
    streamed = PatchBatches(*arguments)
    assert (held.pixels is None, streamed.pixels is None) == (False, True)
    for step in range(3):
        assert all(map(torch.equal, held.draw(step, 16), streamed.draw(step, 16)))


@pytest.fixture
def released(tmp_path):
    """Written by the first release. Never write it again."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path / "released")
    return tmp_path / "released"


def test_a_store_and_generator_of_format_1_open(released, tmp_path):
    view = wsi_ipf.Store.open(released / "store").view()
    assert (view.load().shape, len(view.by_case())) == ((16, 16, 16, 3), 4)
    drawn = wsi_ipf.sample([released / "generator"], tmp_path / "drawn", 4).view().load()
    np.testing.assert_allclose(drawn, wsi_ipf.Store.open(released / "synthetic").view().load(), atol=1)
    assert wsi_ipf.train(released / "store", tmp_path / "model", **TINY).details["patches"] == 16


@pytest.mark.parametrize("name", ["model", "study/model"])
def test_a_classifier_of_format_1_scores_as_it_did_and_still_knows_its_cases(released, tmp_path, name):
    expected = [float(row["probability"]) for row in read_rows(released / f"{name.replace('/', '-')}.csv")]
    found = wsi_ipf.predict(released / name, released / "store", tmp_path / "out").patches["probability"]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(wsi_ipf.LeakError):
        wsi_ipf.evaluate(released / name, released / "store", tmp_path / "evaluation")


def test_a_study_of_format_1_is_found_finished(released):
    before = read_rows(released / "study/cases.csv")
    arguments = released / "patches/cohort.csv", released / "study"
    assert not wsi_ipf.plan_study(*arguments, config=released / "settings.toml").tasks
    wsi_ipf.run_study(*arguments, config=released / "settings.toml")
    assert read_rows(released / "study/cases.csv") == before


def test_a_ct_model_of_format_1_labels_as_it_did(released, tmp_path):
    wsi_ipf.ct.predict(released / "ct-model", released / "slab.nii.gz", tmp_path / "out")
    (found,), (expected,) = read_rows(tmp_path / "out/cases.csv"), read_rows(released / "ct-model.csv")
    shares = [name for name in expected if name.endswith("_share")]
    assert [float(found[name]) for name in shares] == pytest.approx(
        [float(expected[name]) for name in shares], abs=0.02
    )
