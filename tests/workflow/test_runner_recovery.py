"""Kills, full disks, Ctrl-C and a second run."""

import errno
import os

import kill_and_resume
import pytest
import torch
from sample_data import write_patch_cohort

from classify.training import SupervisedTrainer
from wsi_ipf.workflow.folders import hold_lock

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return kill_and_resume.prepare_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("command", kill_and_resume.COMMANDS)
def test_a_killed_command_ends_as_an_unbroken_one(command, inputs, tmp_path):
    assert kill_and_resume.check_resumes_after_kills(command, inputs, tmp_path, kills=2, seed=0) > 2


def test_each_mishap_gets_its_message_and_the_study_goes_on(tmp_path, tiny_config, run, monkeypatch):
    command = (
        "study",
        write_patch_cohort(tmp_path / "in"),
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
    save = SupervisedTrainer.state_dict
    for error, expected, message in mishaps:

        def failing(self, error=error):
            if self.total_steps == 40:  # not the estimate's probe
                raise error
            return save(self)

        with monkeypatch.context() as patch:
            patch.setattr(SupervisedTrainer, "state_dict", failing)
            status, printed = run(*command)
        assert status == expected
        assert message in printed
        assert "Finished work is kept" in printed
    with hold_lock(tmp_path / "out/.lock", tmp_path / "out"):
        assert "another run is writing here" in run(*command)[1]
    status, printed = run(*command)
    assert status == 0
    assert "2 of 7 tasks are already finished" in printed
