"""Training batches."""

import killing
import pytest
import torch

import wsi_ipf
from wsi_ipf.pathology.store.batches import BUDGET_VARIABLE, PatchBatches
from wsi_ipf.workflow.devices import Compute


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return killing.prepare(tmp_path_factory.mktemp("inputs"))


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
