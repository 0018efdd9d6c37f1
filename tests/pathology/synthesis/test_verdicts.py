"""What an audit concludes, and how that stays with the set."""

import errno
import json
import shutil

import pytest
from sample_data import read_rows, write_patch_cohort, write_table

import wsi_ipf
from wsi_ipf.core.progress import SILENT
from wsi_ipf.pathology.store import sidecar
from wsi_ipf.pathology.store.audits import Audit
from wsi_ipf.pathology.synthesis.audit import metrics
from wsi_ipf.pathology.synthesis.audit.run import audit_task
from wsi_ipf.pathology.synthesis.verdicts import AuditVerdict
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.runner import run_single_task

pytestmark = pytest.mark.usefixtures("small_audit_encoder")


@pytest.fixture
def synthetic(lab, tmp_path):
    """Noise from a generator that has hardly trained, on the cases of g-store."""
    return shutil.copytree(lab.root / "synthetic", tmp_path / "synthetic")


@pytest.fixture
def easy(monkeypatch):
    """Return a function that makes audits accept the noise of a generator that has hardly trained."""

    def accept_noise():
        monkeypatch.setattr(metrics, "_precision_recall_failures", lambda synthetic, real: [])
        monkeypatch.setattr(metrics, "_pattern_failures", lambda pattern: [])

    return accept_noise


@pytest.mark.slow
def test_a_failure_exits_1_and_outlasts_an_easier_audit(lab, synthetic, easy, run, tmp_path):
    manifest = (synthetic / "manifest.json").read_bytes()
    assert wsi_ipf.verdict_of(synthetic).standing == "not audited"
    status, output = run("gan", "audit", synthetic, "--train", lab.root / "g-store", "-o", tmp_path / "first")
    assert status == 1, output
    assert "Failed" in (tmp_path / "first/run.log").read_text()
    easy()
    status, output = run("gan", "audit", synthetic, "--train", lab.root / "g-store", "-o", tmp_path / "second")
    assert status == 0, output
    assert "earlier failure stays" in output, output
    verdict = wsi_ipf.verdict_of(synthetic)
    assert verdict.failed
    assert not verdict.passed
    assert "IPF" in verdict.failures
    assert repr(verdict).startswith("AuditVerdict('failed', ")
    assert (synthetic / "manifest.json").read_bytes() == manifest


@pytest.mark.slow
@pytest.mark.parametrize("standing", ["failed", "passed"])
def test_the_verdict_comes_back_with_an_export(standing, lab, synthetic, easy, tmp_path):
    if standing == "passed":
        easy()
    wsi_ipf.audit_synthetic(synthetic, lab.root / "g-store", tmp_path / "audit")
    again = wsi_ipf.tile(wsi_ipf.export(synthetic, tmp_path / "export"), tmp_path / "again", size=32).store
    assert wsi_ipf.verdict_of(again) == wsi_ipf.verdict_of(synthetic)
    sidecar.save_inherited_audits(again)
    shutil.rmtree(tmp_path / "export")
    merged = wsi_ipf.tile(again.path, tmp_path / "merged", size=32).store
    assert wsi_ipf.verdict_of(merged).standing == standing


@pytest.mark.slow
def test_a_pass_does_not_cover_patches_that_are_added_later(lab, synthetic, easy, tmp_path):
    easy()
    wsi_ipf.audit_synthetic(synthetic, lab.root / "g-store", tmp_path / "audit")
    more = wsi_ipf.sample(lab.root / "generator", tmp_path / "more", 4, seed=1)
    tables = [wsi_ipf.export(path, tmp_path / f"{path.name}-export") for path in (synthetic, more.path)]
    assert wsi_ipf.verdict_of(wsi_ipf.tile(tables, tmp_path / "both", size=32).store).standing == "not audited"


@pytest.mark.slow
def test_a_store_that_cannot_be_written_is_still_audited(lab, synthetic, run, tmp_path, monkeypatch):
    def read_only(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("wsi_ipf.pathology.store.audits.write_json", read_only)
    status, output = run("gan", "audit", synthetic, "--train", lab.root / "g-store", "-o", tmp_path / "audit")
    assert status == 1, output
    assert "not recorded with the set" in output, output
    assert "not recorded with the set" in (tmp_path / "audit/report.html").read_text()


@pytest.mark.slow
def test_a_received_set_is_judged_on_likeness_and_never_passes_in_full(lab, synthetic, easy, run, tmp_path):
    easy()
    received = wsi_ipf.tile(wsi_ipf.export(synthetic, tmp_path / "export"), tmp_path / "received", size=32).store
    status, output = run("gan", "audit", received.path, "--train", lab.root / "s-store", "-o", tmp_path / "audit")
    assert status == 0, output
    assert "Passed" not in output, output
    verdict = wsi_ipf.verdict_of(received)
    written = [(tmp_path / "audit" / name).read_text() for name in ("audit.json", "report.html")]
    for text in (output, verdict.sentence, *written):
        assert "patients could not be checked" in text
    assert verdict.standing == "likeness only"
    assert not verdict.passed
    assert not verdict.failed
    assert json.loads(written[0])["IPF"]["passed"] is None


@pytest.mark.slow
def test_a_set_without_lineage_can_be_declared_received(lab, easy, tmp_path):
    easy()
    foreign = wsi_ipf.tile(write_patch_cohort(tmp_path / "patches"), tmp_path / "foreign", size=32).store.path
    for received, passed in ((True, None), (False, True)):
        label_metrics = wsi_ipf.audit_synthetic(foreign, lab.root / "s-store", tmp_path / "audit", received=received)[
            "IPF"
        ]
        assert label_metrics["passed"] is passed
        assert "could not be checked" in label_metrics["caveat"]


@pytest.mark.slow
def test_part_of_the_training_store_is_refused(lab, synthetic, tmp_path):
    rows = [
        ("g", read_rows(lab.root / "g/cohort.csv")[0]),
        *(("s", row) for row in read_rows(lab.root / "s/cohort.csv")),
    ]
    table = write_table(
        tmp_path / "part.csv", [(row["case"], row["label"], lab.root / folder / row["path"]) for folder, row in rows]
    )
    part = wsi_ipf.tile(table, tmp_path / "part", size=32).store.path
    exported = wsi_ipf.tile(wsi_ipf.export(synthetic, tmp_path / "export"), tmp_path / "exported", size=32).store.path
    for path in (synthetic, exported):
        with pytest.raises(wsi_ipf.InputError, match="copies would be missed"):
            wsi_ipf.audit_synthetic(path, part, tmp_path / "audit", received=True)


@pytest.mark.slow
def test_a_study_audits_a_received_set_with_its_own_labels_and_size(lab, synthetic, tmp_path):
    table = wsi_ipf.export(synthetic, tmp_path / "export")
    rows = [(row["case"], f"their {row['label']}", table.parent / row["path"]) for row in read_rows(table)]
    received = wsi_ipf.tile(write_table(tmp_path / "theirs.csv", rows), tmp_path / "received", size=48).store
    with pytest.raises(wsi_ipf.InputError, match=r"labelled their IPF.*rename them"):
        wsi_ipf.audit_synthetic(received.path, lab.root / "s-store", tmp_path / "refused")
    real_store = Artifact.open(lab.root / "s-store")
    cases = {}
    for entry in wsi_ipf.Store.from_artifact(real_store).entries:
        cases.setdefault(entry.label, []).append(entry.case)
    labels = {f"their {label}": label for label in cases}
    task = audit_task("audit", received.artifact, real_store, cases, metrics.find_audit_encoder(), labels)
    audit = Audit.from_artifact(run_single_task(task, tmp_path / "task", "cpu", SILENT))
    assert AuditVerdict(audits=[audit]).failures.keys() == cases.keys()
    assert audit.labels["IPF"].searched == "other images"
    assert audit.against.endswith("of 4 cases, at 32 px")


@pytest.mark.slow
def test_an_audit_from_before_fixed_patterns_is_written_back_as_it_was(lab, synthetic, tmp_path):
    """An export's key is made from it, so otherwise a released export would not be found finished."""
    recorded = wsi_ipf.audit_synthetic(synthetic, lab.root / "g-store", tmp_path / "audit")
    for label_metrics in recorded.values():
        del label_metrics["fixed_pattern"]
    assert Audit.model_validate(recorded).model_dump(mode="json") == recorded


def test_a_verdict_prints_as_a_summary():
    assert repr(AuditVerdict()) == "AuditVerdict('not audited', 0 audits)"
