"""`gan share`, from a cohort to a set that can be sent."""

import json

import pytest
from sample_data import TINY_SETTINGS, write_patch_cohort

import wsi_ipf
from wsi_ipf.pathology.synthesis.audit import metrics

pytestmark = pytest.mark.slow

SETTINGS = TINY_SETTINGS | {"count": 16, "tiling": {"size": 32}}


def test_a_set_that_passes_is_exported_with_its_patients_counted(small_audit_encoder, monkeypatch, tmp_path):
    # No generator that trains in a second looks like its patches.
    monkeypatch.setattr(metrics, "_precision_recall_failures", lambda *arguments: [])
    monkeypatch.setattr(metrics, "_pattern_failures", lambda *arguments: [])
    table = write_patch_cohort(tmp_path / "cohort", 11, patches=4, prefix="H24-")
    shared = wsi_ipf.share_synthetic(table, tmp_path / "out", **SETTINGS)
    datasheet = json.loads((shared.export / "datasheet.json").read_text())
    assert datasheet["audit"] == "passed"
    assert {counts["name"]: counts["patients"] for counts in datasheet["classes"]} == {"IPF": 6, "NSIP": 5}
    assert not any(b"H24-" in path.read_bytes() for path in shared.export.rglob("*") if path.is_file())
    assert wsi_ipf.share_synthetic(table, tmp_path / "out", **SETTINGS).export == shared.export
    assert wsi_ipf.status(tmp_path / "out").finished


def test_a_set_that_fails_is_not_exported(small_audit_encoder, tiny_config, run, tmp_path):
    wsi_ipf.tile(write_patch_cohort(tmp_path / "cohort", 10, patches=4), tmp_path / "store", size=32)
    status, printed = run("gan", "share", tmp_path / "store", "-o", tmp_path / "out", "-n", 16, "--config", tiny_config)
    assert status == 1, printed
    assert "Nothing was exported" in printed
    assert not (tmp_path / "out/to-send").exists()


def test_pictures_that_name_no_patient_are_refused_before_training(small_audit_encoder, tmp_path):
    write_patch_cohort(tmp_path / "pictures").unlink()
    with pytest.raises(wsi_ipf.InputError, match="a real patient and a label"):
        wsi_ipf.share_synthetic(tmp_path / "pictures", tmp_path / "out", **SETTINGS)
    assert not list(tmp_path.glob("out/generator*"))


def test_a_label_of_few_patients_is_refused_unless_it_is_excluded(small_audit_encoder, tmp_path):
    table = write_patch_cohort(tmp_path / "cohort", 9)
    with pytest.raises(wsi_ipf.InputError, match="NSIP has 4 cases"):
        wsi_ipf.share_synthetic(table, tmp_path / "out", **SETTINGS)
    wsi_ipf.share_synthetic(table, tmp_path / "out", **SETTINGS, exclude=["nsip"])
    assert {entry.label for entry in wsi_ipf.Store.open(tmp_path / "out/synthetic").entries} == {"IPF"}
