"""A study whose frozen arm learns from other labs' synthetic sets and exported models."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_table

import wsi_ipf
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.statistics import STATISTICS, load_statistics, sample_class
from wsi_ipf.pathology.store import Entry
from wsi_ipf.pathology.store.cases import count_patients_behind
from wsi_ipf.pathology.study.request import StudyRequest
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.training import load_state

pytestmark = pytest.mark.slow

FROZEN = TINY_SETTINGS | {"arms": ["frozen"], "discriminant": True, "folds": 2, "tiling": {"size": 32}}
SWAPPED = {"IPF": "NSIP", "NSIP": "IPF"}


def relabel(table, name, labels):
    rows = [(row["case"], labels.get(row["label"], row["label"]), row["path"]) for row in read_rows(table)]
    return write_table(table.with_name(name), rows)


def export_model(table, folder, **settings):
    wsi_ipf.run_study(table, folder / "study", **FROZEN | settings)
    return wsi_ipf.export(folder / "study/model", folder / "export")


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    """Our 4 + 4 cases, another lab's model of 11 + 10, and a third lab's patches as a set with no lineage."""
    root = tmp_path_factory.mktemp("labs")
    write_patch_cohort(root / "ours", 8)
    export_model(write_patch_cohort(root / "theirs", 21, prefix="t", seed=1), root)
    table = write_patch_cohort(root / "set", 2, patches=40, prefix="s", seed=2)
    wsi_ipf.tile(table, root / "set-store", size=32)
    wsi_ipf.tile(relabel(table, "swapped.csv", SWAPPED), root / "swapped-store", size=32)
    return root


@pytest.fixture(scope="module")
def pooled(labs):
    return wsi_ipf.run_study(labs / "ours/cohort.csv", labs / "pooled", **FROZEN, pool=labs / "export")


def head_weights(model):
    return load_state(model / "model.safetensors")["linear.weight"]


def test_a_pooled_model_is_that_of_the_union(labs, pooled, tmp_path):
    rows = [
        (row["case"], row["label"], labs / lab / row["path"])
        for lab in ("ours", "theirs")
        for row in read_rows(labs / lab / "cohort.csv")
    ]
    wsi_ipf.run_study(write_table(tmp_path / "union.csv", rows), tmp_path / "union", **FROZEN)
    # The features are float32, and depend in their last bits on the batch.
    union = head_weights(tmp_path / "union/model")
    torch.testing.assert_close(head_weights(pooled.path / "model"), union, atol=1e-3 * float(union.abs().max()), rtol=0)
    new = write_patch_cohort(tmp_path / "new", 4, prefix="n", seed=3)
    found = wsi_ipf.predict(pooled.path / "model", new, tmp_path / "found").cases["probability"]
    expected = wsi_ipf.predict(tmp_path / "union/model", new, tmp_path / "expected").cases["probability"]
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_the_pooled_arm_is_primary_and_is_compared_with_the_lab_alone(pooled):
    metrics = pooled.metrics
    (comparison,) = [row for row in metrics["comparisons"] if row["primary"]]
    assert metrics["model"]["arm"] == "frozen"
    assert comparison["first"]["arm"] == "frozen"
    assert comparison["second"]["arm"] == "frozen-alone"
    assert metrics["other_labs"][0]["weight"] == {"IPF": 11, "NSIP": 10}
    assert "pooled-model" in metrics["marks"]


def test_the_control_is_the_study_without_the_other_lab(labs, pooled, tmp_path):
    alone = wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path, **FROZEN).cases
    by_arm = dict(list(pooled.cases.groupby("arm")))
    assert list(by_arm["frozen-alone"]["probability"]) == list(alone["probability"])
    assert list(by_arm["frozen"]["probability"]) != list(alone["probability"])


def test_the_other_labs_patients_are_never_scored(labs, pooled, tmp_path):
    with pytest.raises(wsi_ipf.LeakError):
        wsi_ipf.evaluate(pooled.path / "model", labs / "theirs/cohort.csv", tmp_path / "evaluated")
    with pytest.raises(wsi_ipf.LeakError, match="must come from other patients"):
        wsi_ipf.run_study(labs / "theirs/cohort.csv", tmp_path / "out", **FROZEN, pool=labs / "export")
    assert not list(tmp_path.glob("out/work/*/*"))


def test_a_model_that_pooled_passes_on_its_own_cases_alone(labs, pooled, tmp_path):
    assert load_statistics(pooled.path / "model")["features"].cases.tolist() == [4, 4]
    back = wsi_ipf.run_study(labs / "theirs/cohort.csv", tmp_path, **FROZEN, pool=pooled.path / "model")
    assert back.metrics["other_labs"][0]["weight"] == {"IPF": 4, "NSIP": 4}


def test_a_model_that_is_given_twice_counts_once(labs, pooled, tmp_path):
    copy = shutil.copytree(labs / "export", tmp_path / "copy")
    wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path / "out", **FROZEN, pool=[labs / "export", copy])
    torch.testing.assert_close(head_weights(tmp_path / "out/model"), head_weights(pooled.path / "model"))


def test_a_second_question_keeps_the_pooled_model_unless_it_names_arms(pooled, tmp_path):
    kept = wsi_ipf.run_study(pooled.path, tmp_path / "kept", seed=1)
    dropped = wsi_ipf.run_study(pooled.path, tmp_path / "dropped", arms=["frozen"])
    assert set(kept.cases["arm"]) == {"frozen", "frozen-alone"}
    assert set(dropped.cases["arm"]) == {"frozen"}


def test_an_export_of_few_cases_has_no_statistics(labs, pooled, tmp_path):
    export = wsi_ipf.export(pooled.path / "model", tmp_path / "export")
    assert not (export / STATISTICS).exists()
    assert not (wsi_ipf.export(labs / "study/model", tmp_path / "withheld", statistics=False) / STATISTICS).exists()
    with pytest.raises(wsi_ipf.InputError, match="one of its classes has 4 cases"):
        wsi_ipf.run_study(labs / "theirs/cohort.csv", tmp_path / "out", **FROZEN, pool=export)


@pytest.mark.parametrize(
    ("settings", "labels", "cause"),
    [
        ({"backbones": ["test_vit"]}, {}, "another encoder: test_resnet, not test_vit"),
        ({"views": 2}, {}, "another encoder: test_resnet with views 1, not 2"),
        ({"mpp": 1, "tiling": {"size": 32, "patch_um": 32, "min_tissue": 0}}, {}, "another scale"),
        ({}, {"NSIP": "COP"}, "another question, IPF against NSIP, where this study asks IPF against COP"),
        ({"positive": "NSIP"}, {}, "another question"),
        ({"arms": ["real"]}, {}, "--pool needs an arm"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_by_name(settings, labels, cause, labs, tmp_path):
    table = relabel(labs / "ours/cohort.csv", "relabelled.csv", labels)
    with pytest.raises(wsi_ipf.InputError, match=cause):
        wsi_ipf.run_study(table, tmp_path, **FROZEN | settings, pool=labs / "export")


def test_a_fine_tuned_model_and_damaged_statistics_are_refused(labs, released, tmp_path):
    with pytest.raises(wsi_ipf.InputError, match="not a model of the frozen arm"):
        wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path / "out", **FROZEN, pool=released / "model")
    damaged = shutil.copytree(labs / "export", tmp_path / "damaged")
    content = bytearray((damaged / STATISTICS).read_bytes())
    content[-20] ^= 1
    (damaged / STATISTICS).write_bytes(content)
    with pytest.raises(wsi_ipf.InputError, match="has changed since it was written"):
        wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path / "out", **FROZEN, pool=damaged)


def test_uncounted_sets_together_weigh_as_the_labs_own_cases(labs, tmp_path, tiny_config, run):
    second = wsi_ipf.tile(write_patch_cohort(tmp_path / "set", 2, 40, "u", seed=4), tmp_path / "second", size=32).store
    sets = ["--synthetic", labs / "set-store", "--synthetic", second.path]
    options = ["--arms", "frozen", "--config", tiny_config, "--folds", 2, *sets]
    status, printed = run("study", labs / "ours/cohort.csv", "-o", tmp_path / "out", *options)
    assert status == 0, printed
    assert SavedModel.open(tmp_path / "out/model").training.other_cases == [[2, 2], [2, 2]]
    assert "received-set" in json.loads((tmp_path / "out/metrics.json").read_text())["marks"]


def test_a_set_with_swapped_labels_is_left_out_and_the_report_says_so(labs, tmp_path):
    results = wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path, **FROZEN, synthetic=labs / "swapped-store")
    by_arm = dict(list(results.cases.groupby("arm")))
    assert list(by_arm["frozen"]["probability"]) == list(by_arm["frozen-alone"]["probability"])
    for page in ("report.html", "model/model_card.html"):
        assert "was left out of 2 of 2 folds and of the final model" in (tmp_path / page).read_text()


def test_a_model_with_swapped_labels_is_left_out_and_the_report_says_so(labs, tmp_path):
    swapped = export_model(relabel(labs / "theirs/cohort.csv", "swapped.csv", SWAPPED), tmp_path)
    ours = write_patch_cohort(tmp_path / "ours", 16)
    results = wsi_ipf.run_study(ours, tmp_path / "out", **FROZEN, pool=swapped)
    by_arm = dict(list(results.cases.groupby("arm")))
    assert list(by_arm["frozen"]["probability"]) == list(by_arm["frozen-alone"]["probability"])
    report = (tmp_path / "out/report.html").read_text()
    assert "The pooled model was left out of 2 of 2 folds and of the final model" in report
    assert "were pooled" not in report


def test_a_set_weighs_as_the_patients_on_its_datasheet(labs, tmp_path):
    wsi_ipf.train_generator(labs / "study/store", tmp_path / "generator", **TINY_SETTINGS)
    wsi_ipf.sample(wsi_ipf.export(tmp_path / "generator", tmp_path / "sent"), tmp_path / "drawn", 42)
    wsi_ipf.export(tmp_path / "drawn", tmp_path / "export", format="imagefolder")
    datasheet = json.loads((tmp_path / "export/datasheet.json").read_text())
    assert {counts["name"]: counts["patients"] for counts in datasheet["classes"]} == {"IPF": 11, "NSIP": 10}
    wsi_ipf.tile(tmp_path / "export", tmp_path / "received", size=32)
    wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path / "out", **FROZEN, synthetic=tmp_path / "received")
    (lab,) = SavedModel.open(tmp_path / "out/model").job.other_labs
    assert lab.cases == (10, 10.5)  # 42 patches stand for no more than 10.5 patients
    assert lab.share_of_own is None
    both = {"synthetic": tmp_path / "received", "pool": labs / "export", "comparison": ["frozen", "frozen-alone"]}
    results = wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path / "both", **FROZEN, **both)
    assert [row["weight"] for row in results.metrics["other_labs"]] == [{"IPF": 11, "NSIP": 10}]
    with pytest.raises(wsi_ipf.InputError, match="wsi-ipf tile"):
        wsi_ipf.run_study(labs / "ours/cohort.csv", tmp_path / "untiled", **FROZEN, synthetic=tmp_path / "export")


def generated(label, patients, lineage):
    return Entry(f"{label}-{patients}", label, label, "generated", "part", 0, 600, inherited=lineage, patients=patients)


@pytest.mark.parametrize(
    ("entries", "patients", "sampled"),
    [
        ([generated("NSIP", 9, "all"), generated("COP", 1, "all")], 10, {9: 450, 1: 50}),
        ([generated("NSIP", 1, "all"), generated("NSIP", 9, "all")], 10, {9: 450, 1: 50}),  # COP was renamed
        ([generated("NSIP", 8, "some"), generated("NSIP", 9, "all")], 9, {9: 500}),
        ([generated("NSIP", 16, "others"), generated("NSIP", 9, "all")], 25, {16: 320, 9: 180}),
    ],
)
def test_each_patient_behind_a_class_counts_once_and_alike(entries, patients, sampled, tmp_path):
    images = {"all": "abc", "some": "ab", "others": "xy"}
    lineages = {name: Lineage(sources=frozenset(sources)) for name, sources in images.items()}
    view = wsi_ipf.Store(tmp_path, 32, entries, lineages).view()
    assert count_patients_behind(view) == patients
    assert Counter(entry.patients for entry in sample_class(view).entries) == sampled


@pytest.mark.parametrize(
    ("settings", "sets", "models", "arms"),
    [
        ({}, 1, 0, ["real", "gan", "real-long", "colour", "count", "frozen", "frozen-alone"]),
        ({}, 2, 0, ["real", "colour", "count", "frozen", "frozen-alone"]),
        ({"preset": "quick"}, 1, 0, ["real", "gan"]),
        ({"preset": "quick"}, 0, 1, ["real", "gan", "frozen", "frozen-alone"]),
    ],
)
def test_the_arms_that_other_labs_bring(settings, sets, models, arms, tmp_path):
    arguments = settings | {"synthetic": ["set"] * sets, "pool": ["model"] * models}
    request = StudyRequest.from_arguments(tmp_path / "cohort.csv", tmp_path / "out", arguments)
    assert list(request.recipe.arms) == arms
    assert request.recipe.primary_arm.name == ("frozen" if "frozen" in arms else "gan")
