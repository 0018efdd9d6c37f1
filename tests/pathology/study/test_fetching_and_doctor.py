"""Machines without internet, and the doctor."""

import huggingface_hub
from sample_data import write_patch_cohort

from wsi_ipf import ct
from wsi_ipf.core import errors
from wsi_ipf.experiment import hub
from wsi_ipf.pathology.findings.request import FindingsRequest
from wsi_ipf.pathology.study import doctor


def test_a_study_runs_from_fetched_weights_with_the_hub_switched_off(tmp_path, downloadable, run, monkeypatch):
    downloadable("resnet18")
    downloadable("dinov2-s")
    status, printed = run("weights", "fetch", "--preset", "quick", "-o", tmp_path / "weights")
    assert status == 0, printed
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    command = (
        "study",
        write_patch_cohort(tmp_path / "in"),
        "-o",
        tmp_path / "out",
        "--preset",
        "quick",
        "--arms",
        "frozen",
        "--folds",
        2,
    )
    assert "weights fetch" in run(*command)[1]
    assert "quick: lacks timm/resnet18.a1_in1k" in run("doctor")[1]
    monkeypatch.setenv(hub.WEIGHTS_DIR_VARIABLE, str(tmp_path / "weights"))
    status, printed = run(*command)
    assert status == 0, printed
    assert FindingsRequest.of(tmp_path, {"preset": "quick"}).backbone().weights.is_relative_to(tmp_path / "weights")
    assert "quick: all here" in run("doctor")[1]


def test_what_is_missing_comes_with_its_install_line(run, monkeypatch):
    monkeypatch.setitem(doctor.READERS, "no_such_reader", ("some-reader", ""))
    monkeypatch.setitem(errors.EXTRAS, "ct", ("no_such_package",))
    monkeypatch.delitem(vars(ct), "scan_info", raising=False)  # an earlier test may have loaded it
    status, printed = run("doctor")
    assert (status, "--force-reinstall some-reader" in printed, "GB free" in printed) == (1, True, True)
    assert "pip install '.[ct]'" in run("ct", "info", "scan.nii")[1]
