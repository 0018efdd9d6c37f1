"""Training batches."""

import kill_and_resume
import pytest
import torch

import wsi_ipf
from wsi_ipf.pathology.store.loader import MEMORY_BUDGET_VARIABLE, BalancedPatchLoader
from wsi_ipf.workflow.devices import ComputeConfig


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
    held = BalancedPatchLoader(*arguments)
    monkeypatch.setenv(MEMORY_BUDGET_VARIABLE, "0")
    streamed = BalancedPatchLoader(*arguments)
    assert (held.pixels is None, streamed.pixels is None) == (False, True)
    for step in range(3):
        assert all(map(torch.equal, held.draw(step, 16), streamed.draw(step, 16)))
