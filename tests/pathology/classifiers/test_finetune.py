"""Training one model with `train`."""

import pytest
import torch
from safetensors.torch import load_file
from sample_data import TINY_SETTINGS

import wsi_ipf
from classify.training import SupervisedTrainer
from wsi_ipf.workflow import training

pytestmark = pytest.mark.slow


def test_a_stopped_fit_goes_on_to_the_same_weights(lab, tmp_path, monkeypatch):
    wsi_ipf.train(lab.root / "s-store", tmp_path / "unbroken", **TINY_SETTINGS)
    step = SupervisedTrainer.step
    taken = []

    def interrupted(trainer):
        taken.append(trainer.steps_done)
        if len(taken) == 5:
            raise KeyboardInterrupt
        return step(trainer)

    monkeypatch.setattr(SupervisedTrainer, "step", interrupted)
    with monkeypatch.context() as patched:
        patched.setattr(training, "CHECKPOINT_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            wsi_ipf.train(lab.root / "s-store", tmp_path / "resumed", **TINY_SETTINGS)
    assert not (tmp_path / "resumed").exists()
    wsi_ipf.train(lab.root / "s-store", tmp_path / "resumed", **TINY_SETTINGS)
    assert taken == [*range(5), *range(4, 40)]
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("unbroken", "resumed")), rtol=0, atol=0
    )


def test_a_finished_model_is_skipped_and_never_replaced(lab, tiny_config, run):
    options = ("--config", tiny_config, "--pretrain", lab.root / "synthetic")
    arguments = ("train", lab.root / "s-store", "-o", lab.model, *options)
    status, text = run(*arguments)
    assert status == 0
    assert "already finished" in text
    status, text = run(*arguments, "--seed", 1)
    assert status == 2
    assert "holds another model" in text


def test_divergence_stops_the_run(lab, tmp_path):
    with pytest.raises(wsi_ipf.InputError, match="diverged"):
        wsi_ipf.train(lab.root / "s-store", tmp_path / "model", **TINY_SETTINGS | {"finetune": {"learning_rate": 1e30}})
