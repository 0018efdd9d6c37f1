"""What an audit's verdict does to a study, and studies of a received set."""

import json
import shutil

import pytest
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_table

import wsi_ipf
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.synthesis.audit import metrics as measure

BRIEF = TINY_SETTINGS | {"folds": 2, "finetune": TINY_SETTINGS["finetune"] | {"min_steps": 10}, "tiling": {"size": 32}}


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    """Our cohort, and a set from generators of another laboratory's patients."""
    root = tmp_path_factory.mktemp("labs")
    write_patch_cohort(root / "ours", 8, patches=6)
    wsi_ipf.tile(write_patch_cohort(root / "theirs", 4, prefix="t", seed=1), root / "their-store", size=32)
    wsi_ipf.train_generator(root / "their-store", root / "generator", **TINY_SETTINGS)
    wsi_ipf.sample(root / "generator", root / "received", 40)
    return root


@pytest.fixture
def passing_audit(small_audit_encoder, monkeypatch):
    """Stands in for good generators: none that trains in a second passes."""
    monkeypatch.setattr(measure, "_precision_recall_failures", lambda *arguments: [])
    monkeypatch.setattr(measure, "_pattern_failures", lambda *arguments: [])


def final_models(results):
    return sorted(path.parent.name[:-13] for path in results.path.glob("work/all-cases/*/model.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arms", "shipped", "said"),
    [
        (["real", "gan", "real-long"], "real-long", "The model “real-long” called"),
        (["gan"], "real", "not cross-validated"),
    ],
)
def test_a_model_pretrained_on_a_failed_set_is_not_shipped(arms, shipped, said, labs, small_audit_encoder, tmp_path):
    results = wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path, **BRIEF, arms=arms, audit=True)
    assert list(results.metrics["audit"]) == ["1", "2", "all-cases"]
    assert results.metrics["primary"]["arm"] == "gan"
    assert results.metrics["model"]["arm"] == shipped
    (original,) = tmp_path.glob(f"work/all-cases/test_resnet-{shipped}-{'?' * 12}/model.safetensors")
    assert (tmp_path / "model/model.safetensors").read_bytes() == original.read_bytes()
    assert not any("gan" in name for name in final_models(results))
    top = (tmp_path / "report.html").read_text().partition("<h2")[0]
    assert f"The final model is “{shipped}”" in top
    card = (tmp_path / "model/model_card.html").read_text()
    assert said in card, card
    assert "The main model" not in card, card
    assert not wsi_ipf.plan_study(labs / "ours/cohort.csv", tmp_path, **BRIEF, arms=arms, audit=True).tasks
    assert wsi_ipf.status(tmp_path).finished
    assert wsi_ipf.verdict_of(next(tmp_path.glob("work/all-cases/synthetic-*"))).failed
    unaudited = wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path, **BRIEF, arms=arms, audit=False)
    assert unaudited.metrics["model"]["arm"] == shipped


@pytest.mark.slow
def test_a_model_pretrained_on_a_passed_set_is_shipped(labs, passing_audit, tmp_path):
    results = wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path, **BRIEF, audit=True)
    assert final_models(results) == ["test_resnet-gan", "test_resnet-gan-pretrain"]
    assert SavedModel.open(tmp_path / "model").training.pretraining
    assert "whether synthetic patches helped" in results.metrics["finding"][1]


@pytest.mark.slow
def test_a_received_set_is_cross_validated_against_as_many_real_steps(labs, passing_audit, tmp_path):
    received = shutil.copytree(labs / "received", tmp_path / "received")
    settings = BRIEF | {"arms": ["gan", "real-long"], "audit": True, "synthetic": received}
    results = wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path, reporter=wsi_ipf.Terminal(), **settings)
    assert not list(tmp_path.glob("work/*/generator*"))
    pretrained = [SavedModel.open(path).training for path in tmp_path.glob("work/fold-1/*-pretrain-*")]
    assert [training.steps for training in pretrained] == [5, 5]  # 80 patches in batches of 16
    assert "whether the received synthetic patches helped" in results.metrics["finding"][1]
    assert results.metrics["synthetic"]["standing"] == "likeness only"
    assert "could not be checked" in (tmp_path / "report.html").read_text()
    with pytest.raises(wsi_ipf.LeakError):
        wsi_ipf.evaluate(tmp_path / "model", labs / "theirs/cohort.csv", tmp_path / "evaluated")


def test_a_received_set_of_the_cohorts_own_patients_is_refused_before_training(labs, tmp_path, tiny_config, run):
    rows = [(f"renamed-{row['case']}", row["label"], row["path"]) for row in read_rows(labs / "theirs/cohort.csv")]
    table = write_table(labs / "theirs/renamed.csv", rows)
    options = "--synthetic", labs / "received", "--config", tiny_config, "--folds", 2, "--different-patients"
    status, printed = run("study", table, "-o", tmp_path, *options)
    assert status == 2, printed
    assert "would leak" in printed, printed
    assert not list(tmp_path.glob("work/*/*"))


@pytest.mark.slow
def test_a_failed_verdict_follows_the_set_into_train_and_study(labs, small_audit_encoder, tmp_path):
    received = shutil.copytree(labs / "received", tmp_path / "received")
    wsi_ipf.train(labs / "their-store", tmp_path / "model", pretrain_on=received, **TINY_SETTINGS)
    assert "pretrain: done" in (tmp_path / "model/run.log").read_text()
    wsi_ipf.audit_synthetic(received, labs / "their-store", tmp_path / "audit")
    wsi_ipf.train(labs / "their-store", tmp_path / "model", pretrain_on=received, **TINY_SETTINGS)
    assert "Pretrained on a failed set" in (tmp_path / "model/model_card.html").read_text()
    wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path / "out", **BRIEF, synthetic=received)
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["model"]["arm"] == "real"
    assert "failed the audit" in metrics["finding"][1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"arms": ["real"]}, "needs an arm"), ({"arms": ["gan", "pooled-gan"]}, "none that leaks"), ({}, "labelled NSIP")],
)
def test_a_received_set_that_cannot_serve_is_refused(settings, cause, labs, tmp_path):
    rows = [
        (row["case"], row["label"].replace("NSIP", "COP"), row["path"]) for row in read_rows(labs / "ours/cohort.csv")
    ]
    table = write_table(labs / "ours/other-labels.csv", rows)
    with pytest.raises(wsi_ipf.InputError, match=cause):
        wsi_ipf.run_study(table, tmp_path / "out", **BRIEF | settings, synthetic=labs / "received")
