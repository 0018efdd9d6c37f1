"""Fetching weights for a machine without internet."""

import huggingface_hub
import pytest
from sample_data import write_patch_cohort

from wsi_ipf.experiment import hub
from wsi_ipf.pathology.findings.request import FindingsRequest
from wsi_ipf.pathology.study.weights import FetchedWeights


@pytest.mark.slow
def test_a_study_runs_from_fetched_weights_with_the_hub_switched_off(tmp_path, downloadable, run, monkeypatch):
    downloadable("resnet18")
    downloadable("dinov2-s")
    status, printed = run("weights", "fetch", "--preset", "quick", "-o", tmp_path / "weights")
    assert status == 0, printed
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    table = write_patch_cohort(tmp_path / "in")
    command = ("study", table, "-o", tmp_path / "out", "--preset", "quick", "--arms", "frozen", "--folds", 2)
    assert "weights fetch" in run(*command)[1]
    assert "quick: lacks timm/resnet18.a1_in1k" in run("doctor")[1]
    monkeypatch.setenv(hub.WEIGHTS_DIR_VARIABLE, str(tmp_path / "weights"))
    status, printed = run(*command)
    assert status == 0, printed
    assert (
        FindingsRequest.from_arguments(tmp_path, {"preset": "quick"})
        .backbone()
        .weights.is_relative_to(tmp_path / "weights")
    )
    assert "quick: all here" in run("doctor")[1]


def test_fetched_weights_print_as_counts(tmp_path):
    fetched = FetchedWeights(files=[tmp_path / f"{index}.safetensors" for index in range(40)], failures=["no network"])
    assert repr(fetched) == "FetchedWeights(40 files, 1 failure)"
