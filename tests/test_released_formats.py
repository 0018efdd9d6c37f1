"""Stores, generators, models and studies that earlier releases wrote still open, with no work to redo."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sample_data import TINY_SETTINGS, read_rows, write_table

import wsi_ipf
from classify.backbones import Encoder
from wsi_ipf.core.digests import case_digest, digest, sampled_file_digest
from wsi_ipf.core.progress import SILENT
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.classifiers.features import feature_task
from wsi_ipf.pathology.classifiers.model import TrainingSpec
from wsi_ipf.pathology.classifiers.pooled import pool_task
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.artifacts import Artifact, write_manifest

pytestmark = pytest.mark.slow


@pytest.fixture
def release_0_2(tmp_path):
    """Unpack the folders that version 0.2.0 (commit 40f7797) wrote under /data/lab. Never write them again.

    The cohort is four drawn slides of 18 patches in all, with outlines, age and sex. Each study has two folds and a
    one-layer ViT of random weights; the settings files are in the archive.

    - `study`: `run_study` on `slides/cohort.csv` with `settings.toml`. Its arms are frozen (primary), mil, colour,
      count, real, gan, clinical and clinical+slide.
    - `features`, `feature-study`: `extract_features`, and `run_study` on those files, with `features.toml`.
    - `findings`: `study_findings` with `findings.toml`.
    - `study-model.csv`, `findings-model.csv`: what `predict` and `predict_findings` gave for `new.svs`.
    - `loaded-model.csv`: the probabilities that `load_model` gave for the patches of case c0.
    - `zero-padded`: a `projected` generator from before periodic padding, with its store, sample and settings.
    """
    shutil.unpack_archive(Path(__file__).with_name("release-0.2.0.zip"), tmp_path / "release-0.2.0")
    return tmp_path / "release-0.2.0"


def read_numbers(path, column):
    return [float(row[column]) for row in read_rows(path)]


def artifact_write_times(study):
    """Return the name and modification time of each file that the study's tasks wrote.

    Folder names and manifests are left out, because a rerun gives those of 0.1.0 their current keys.
    """
    files = [path for path in study.glob("work/*/*/**/*") if path.is_file() and path.name != "manifest.json"]
    assert files
    return sorted((path.name, path.stat().st_mtime_ns) for path in files)


@pytest.mark.parametrize(
    ("archive", "name", "table", "paths"),
    [
        ("released", "study", "patches/cohort.csv", {"config": "settings.toml"}),
        ("release_0_2", "study", "slides/cohort.csv", {"config": "settings.toml"}),
        ("release_0_2", "feature-study", "features/cohort.csv", {"config": "features.toml", "features": "features"}),
    ],
    ids=["0.1.0", "0.2.0", "0.2.0 feature files"],
)
def test_a_moved_study_reruns_with_nothing_pending(request, archive, name, table, paths):
    folder = request.getfixturevalue(archive)
    study = folder / name
    options = {option: folder / path for option, path in paths.items()}
    cases = read_rows(study / "cases.csv")
    write_times = artifact_write_times(study)

    assert wsi_ipf.plan_study(folder / table, study, **options).tasks == []
    results = wsi_ipf.run_study(folder / table, study, **options)

    assert artifact_write_times(study) == write_times
    assert read_rows(study / "cases.csv") == cases
    assert results.metrics["earlier_looks"] == 0


def test_a_store_and_generator_of_format_1_open(released, tmp_path):
    view = wsi_ipf.Store.open(released / "store").view()
    assert view.load().shape == (16, 16, 16, 3)
    assert len(view.by_case()) == 4
    drawn = wsi_ipf.sample([released / "generator"], tmp_path / "drawn", 4).view().load()
    np.testing.assert_allclose(drawn, wsi_ipf.Store.open(released / "synthetic").view().load(), atol=1)
    assert wsi_ipf.train(released / "store", tmp_path / "model", **TINY_SETTINGS).details["patches"] == 16


@pytest.mark.parametrize("name", ["model", "study/model"])
def test_a_classifier_of_format_1_scores_as_it_did_and_still_knows_its_cases(released, tmp_path, name):
    expected = read_numbers(released / f"{name.replace('/', '-')}.csv", "probability")
    found = wsi_ipf.predict(released / name, released / "store", tmp_path / "out").patches["probability"]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(wsi_ipf.LeakError):
        wsi_ipf.evaluate(released / name, released / "store", tmp_path / "evaluation")


def test_a_ct_model_of_format_1_labels_as_it_did(released, tmp_path):
    wsi_ipf.ct.predict(released / "ct-model", released / "slab.nii.gz", tmp_path / "out")
    (found,), (expected,) = read_rows(tmp_path / "out/cases.csv"), read_rows(released / "ct-model.csv")
    shares = [name for name in expected if name.endswith("_share")]
    assert [float(found[name]) for name in shares] == pytest.approx(
        [float(expected[name]) for name in shares], abs=0.02
    )


def test_a_study_of_format_1_is_found_finished_though_its_table_was_sorted(released):
    table, out = released / "patches/cohort.csv", released / "study"
    before = {name: read_rows(out / name) for name in ("cases.csv", "patches.csv")}
    write_table(table, [row.values() for row in read_rows(table)][::-1])
    wsi_ipf.tile_study(table, out, config=released / "settings.toml")
    assert not wsi_ipf.plan_study(table, out, config=released / "settings.toml").tasks
    assert wsi_ipf.run_study(table, out, config=released / "settings.toml").metrics["earlier_looks"] == 0
    assert {name: read_rows(out / name) for name in before} == before


def test_work_of_format_1_is_not_taken_for_that_of_other_settings_or_patches(released):
    table, out, config = released / "patches/cohort.csv", released / "study", released / "settings.toml"
    longer = wsi_ipf.plan_study(table, out, config=config, finetune={"epochs": 2}).tasks
    assert sorted(task.kind for task in longer) == ["model"] * 5 + ["scores"] * 4
    Image.open(released / "patches/p0-0.png").rotate(90).save(released / "patches/p0-0.png")
    assert wsi_ipf.plan_study(table, out, config=config).finished == 0


def test_a_generator_and_a_model_of_format_1_are_found_finished(released):
    config, before = released / "settings.toml", sorted(released.rglob("*"))
    wsi_ipf.train_generator(released / "store", released / "generator", config=config)
    wsi_ipf.sample(released / "generator", released / "synthetic", 4)
    wsi_ipf.train(released / "store", released / "model", config=config)
    assert sorted(released.rglob("*")) == before


def as_pretrained(model, synthetic, cases):
    """Give a model of format 1 the key that `train --pretrain` gave one, from the settings as they were then."""
    manifest = json.loads((model / "manifest.json").read_text())
    finetuning = {name: value for name, value in manifest["settings"].items() if name != "seed"}
    fit = finetuning["fit"] | {"min_steps": 1, "learning_rate": 5e-4}
    pretraining = finetuning | {"cases": sorted(map(case_digest, cases)), "for_use": False, "tiling": None, "fit": fit}

    def key(name, settings, **inputs):
        return digest("model", 1, settings, int(digest(0, name)[:12], 16), inputs)

    start = key("pretrain", pretraining, store=synthetic.key)
    manifest["key"] = key("fine-tune", finetuning, store=Artifact.open(model.with_name("store")).key, start=start)
    (model / "manifest.json").write_text(json.dumps(manifest))
    return manifest["key"]


@pytest.mark.parametrize("from_files", [False, True])
def test_a_pretrained_model_of_format_1_is_found_finished(from_files, released, small_audit_encoder, tmp_path):
    synthetic, model = wsi_ipf.Store.open(released / "synthetic"), released / "model"
    if from_files:
        synthetic = wsi_ipf.tile(wsi_ipf.export(synthetic.path, tmp_path / "set"), tmp_path / "tiled", size=8).store
    key = as_pretrained(model, synthetic, [entry.case for entry in synthetic.entries])
    if not from_files:
        assert key == "da4768371b532cf2dcdb09ca7a3a8da2"  # as that release wrote it
    weights = (model / "model.safetensors").read_bytes()
    options = {"pretrain_on": synthetic.path, "config": released / "settings.toml"}
    assert wsi_ipf.train(released / "store", model, **options).key == key
    wsi_ipf.audit_synthetic(synthetic.path, released / "store", tmp_path / "audit")
    for _ in range(2):  # the first adds the mark
        assert "failed-audit" in wsi_ipf.train(released / "store", model, **options).settings["marks"]
    assert (model / "model.safetensors").read_bytes() == weights
    with pytest.raises(wsi_ipf.InputError, match="holds another model"):
        wsi_ipf.train(released / "store", model, **options, pretrain={"epochs": 2})


def test_a_study_of_format_1_keeps_its_work_when_its_store_comes_back(released):
    table, out, config = released / "patches/cohort.csv", released / "study", released / "settings.toml"
    wsi_ipf.tile_study(table, out, config=config, tiling={"size": 24})
    shutil.rmtree(out / "store")
    assert not wsi_ipf.plan_study(table, out, config=config).tasks


def test_a_damaged_file_of_format_1_is_not_taken_over(released):
    (weights,) = released.glob("study/work/fold-1/generator-positive-*/generator-0.safetensors")
    weights.write_bytes(weights.read_bytes()[:1000])
    ahead = wsi_ipf.plan_study(released / "patches/cohort.csv", released / "study", config=released / "settings.toml")
    assert [task.name for task in ahead.tasks] == ["fold-1/generator-positive"]


def test_the_plan_names_a_change_of_family(released):
    arguments = released / "patches/cohort.csv", released / "study"
    ahead = wsi_ipf.plan_study(*arguments, config=released / "settings.toml", generator={"model": "stylegan"})
    assert {reason for task in ahead.tasks for reason in task.reasons} == {
        "generator.model changed from pggan to stylegan (--gan-model pggan goes back)"
    }


def test_a_pooling_arm_knows_its_weights_by_the_digest_that_format_1_took(released, tmp_path):
    """That digest was of a sample, so the task must be able to find the file."""
    save_file(timm.create_model("test_resnet").state_dict(), file := tmp_path / "weights.safetensors")
    backbone = find_backbone(f"test_resnet.r160_in1k={file}", 32)
    features = feature_task("features", Artifact.open(released / "store"), backbone)
    spec = TrainingSpec(Classes(positive="IPF", negative=["NSIP"]), ["p0", "p1"])
    task = pool_task("frozen", features, spec, "mean", Recipe.load("quick", None))
    keys = {"store": features.inputs["store"].key}
    for name, made in (("features", features), ("frozen", task)):
        settings = made.settings.model_dump(mode="json")
        settings["backbone"]["weights"] = sampled_file_digest(file)
        keys[name] = digest(made.step.kind, 1, settings, made.seed, keys)
        write_manifest(tmp_path / f"work/{name}-{keys[name][:12]}", made.step.kind, keys[name], settings)
    assert ArtifactCache(tmp_path / "work", SILENT).pending([task]) == []


def test_a_model_of_0_2_predicts_as_it_did(release_0_2, tmp_path):
    results = wsi_ipf.predict(release_0_2 / "study/model", [release_0_2 / "new.svs"], tmp_path / "out")
    expected = read_numbers(release_0_2 / "study-model.csv", "probability")
    np.testing.assert_allclose(results.patches["probability"], expected, atol=1e-4)


def test_a_model_of_0_2_loads_as_a_module_that_scores_as_it_did(release_0_2):
    model = wsi_ipf.load_model(release_0_2 / "study/model")
    dataset = wsi_ipf.Store.open(release_0_2 / "study/store").view(["c0"]).dataset()
    images = torch.stack([image for image, _ in dataset])
    with torch.no_grad():
        probabilities = model(images).softmax(1)
    expected = read_numbers(release_0_2 / "loaded-model.csv", "IPF")
    np.testing.assert_allclose(probabilities[:, model.classes.index("IPF")], expected, atol=1e-4)


def test_a_model_of_0_2_finds_neighbours_in_its_training_store(release_0_2, tmp_path):
    study = release_0_2 / "study"
    wsi_ipf.predict(study / "model", [release_0_2 / "new.svs"], tmp_path / "out", training_store=study)
    report = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert '<img class="alike"' in report
    assert "<strong>IPF</strong>, case c0" in report


def test_a_second_question_on_a_study_of_0_2_encodes_no_patch_again(release_0_2, tmp_path, monkeypatch):
    batch_sizes = []
    backbone_batches = Encoder.backbone_batches

    def counting_forward(encoder, images):
        if images.any():  # blank images only measure the network
            batch_sizes.append(len(images))
        return backbone_batches(encoder, images)

    monkeypatch.setattr(Encoder, "backbone_batches", counting_forward)
    second = wsi_ipf.run_study(release_0_2 / "study", tmp_path / "second", positive="NSIP", arms=["frozen"])
    assert batch_sizes == []

    first = [row for row in read_rows(release_0_2 / "study/cases.csv") if row["arm"] == "frozen"]
    expected = {row["case"]: 1 - float(row["probability"]) for row in first}
    assert second.cases.set_index("case")["probability"].to_dict() == pytest.approx(expected, abs=1e-4)


def test_a_moved_findings_study_of_0_2_reruns_without_repeating_a_task(release_0_2):
    study = release_0_2 / "findings"
    cases = read_rows(study / "cases.csv")
    write_times = artifact_write_times(study)

    wsi_ipf.study_findings(release_0_2 / "slides/cohort.csv", study, config=release_0_2 / "findings.toml")

    assert artifact_write_times(study) == write_times
    # Later versions add columns, such as `note`.
    assert [{column: row[column] for column in cases[0]} for row in read_rows(study / "cases.csv")] == cases


def test_a_findings_model_of_0_2_maps_as_it_did(release_0_2, tmp_path):
    results = wsi_ipf.predict_findings(release_0_2 / "findings/model", [release_0_2 / "new.svs"], tmp_path / "out")
    expected = read_numbers(release_0_2 / "findings-model.csv", "fibrosis_share")
    # The slide has 384 squares, so the tolerance lets one near a tie change its finding.
    np.testing.assert_allclose(results.cases["fibrosis_share"], expected, atol=0.003)
    assert (tmp_path / "out/overlays/new.png").is_file()


@pytest.fixture
def zero_padded(release_0_2):
    return release_0_2 / "zero-padded"


def test_a_zero_padded_generator_keeps_its_network(zero_padded, tmp_path):
    drawn = wsi_ipf.sample(zero_padded / "generator", tmp_path / "drawn", 2)
    released = wsi_ipf.Store.open(zero_padded / "synthetic")
    np.testing.assert_allclose(drawn.view().load(), released.view().load(), atol=1)
    assert drawn.key == released.key


def test_a_zero_padded_generator_is_found_finished_unless_more_is_asked(zero_padded, run):
    arguments = zero_padded / "store", zero_padded / "generator"
    status, output = run("gan", "train", arguments[0], "-o", arguments[1], "--config", zero_padded / "settings.toml")
    assert status == 0, output
    assert "already finished" in output
    assert "not periodic" in output
    with pytest.raises(wsi_ipf.InputError, match="holds another generator"):
        wsi_ipf.train_generator(*arguments, config=zero_padded / "settings.toml", generator={"periodic": True})
