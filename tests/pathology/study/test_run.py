"""A study from a table to a report."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sample_data import TINY_SETTINGS, read_rows, stain_texture, write_patch_cohort, write_slide_cohort, write_table
from sklearn.metrics import roc_auc_score

import wsi_ipf
from wsi_ipf.core.digests import case_digest, pixel_digest
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.store import views
from wsi_ipf.pathology.study.fold import SharedTasks
from wsi_ipf.workflow import runner
from wsi_ipf.workflow.artifacts import Artifact

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A finished study of ten slides, with the digest of every patch that each task read from disk."""
    root = tmp_path_factory.mktemp("study")
    read = {}
    current = []
    execute = runner.execute_task
    read_patch = views.read_patch

    def watched_task(task, *arguments):
        current.append(read.setdefault(task.name, set()))
        execute(task, *arguments)
        current.clear()

    def watched_pixels(*arguments):
        patch = read_patch(*arguments)
        for digests in current:
            digests.add(pixel_digest(patch))
        return patch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "execute_task", watched_task)
        patch.setattr(views, "read_patch", watched_pixels)
        table = write_slide_cohort(root / "slides", 10)
        results = wsi_ipf.run_study(table, root / "out", **TINY_SETTINGS)
    return SimpleNamespace(table=table, out=root / "out", results=results, read=read)


def test_no_generator_or_classifier_saw_its_folds_test_cases(study):
    store = wsi_ipf.Store.open(study.out / "store")
    cases = study.results.cases
    patches = {case: set(map(pixel_digest, view.patches())) for case, view in store.view().by_case().items()}
    assert cases.groupby(["fold", "arm"])["label"].agg(sorted).tolist() == [["IPF", "NSIP"]] * 10
    for fold, held_out in cases.groupby("fold")["case"].agg(set).items():
        training = patches.keys() - held_out

        def seen_by(task, fold=fold):
            return {case for case in patches if patches[case] & study.read[f"fold-{fold}/{task}"]}

        positives = training & set(cases["case"][cases["label"] == "IPF"])
        assert seen_by("generator-positive") == positives
        assert seen_by("generator-negative") == training - positives
        assert seen_by("test_resnet-real") == seen_by("test_resnet-gan") == training
        assert seen_by("test_resnet-real-scores") == seen_by("test_resnet-gan-scores") == held_out
        synthetic = wsi_ipf.Store.open(next(study.out.glob(f"work/fold-{fold}/synthetic-*"))).view()
        assert study.read[f"fold-{fold}/test_resnet-gan-pretrain"] == set(map(pixel_digest, synthetic.patches()))
        for path in study.out.glob(f"work/fold-{fold}/test_resnet-*"):
            assert Artifact.open(path).lineage.cases == set(map(case_digest, training))


def test_the_guard_stops_a_plan_that_leaks_through_its_generators(study, tmp_path, monkeypatch):
    synthetic = SharedTasks.synthetic
    monkeypatch.setattr(
        SharedTasks, "synthetic", lambda self, split, cases: synthetic(self, split, list(self.class_of))
    )
    with pytest.raises(wsi_ipf.LeakError):
        wsi_ipf.run_study(study.table, tmp_path, **TINY_SETTINGS | {"arms": ["gan"]})


def test_a_study_writes_the_documented_files(study):
    cases, patches = (pd.read_csv(study.out / name) for name in ("cases.csv", "patches.csv"))
    assert list(cases)[:7] == ["case", "label", "probability", "fold", "backbone", "arm", "repeat"]
    assert list(patches) == [*list(cases)[:7], "slide", "x", "y", "size"]
    assert len(cases) == 20
    assert len(patches) == 240
    for run in json.loads((study.out / "metrics.json").read_text())["results"]:
        rows = patches[patches["arm"] == run["arm"]]
        assert run["patch"]["auc_pooled"] == pytest.approx(roc_auc_score(rows["label"] == "IPF", rows["probability"]))
        assert run["case"]["auc"] == 1
    assert len(list(study.out.glob("overlays/*.png"))) == 10
    assert len(Artifact.open(study.out / "model", "model").lineage.cases) == 10
    report = (study.out / "report.html").read_text()
    assert "Trial run" in report
    assert "for 1 epoch" in report
    assert "1 epochs" not in report
    assert not re.search(r'src="(?!data:|#)', report)
    assert not re.search(r'href="(?!data:|#|\./["#]|store/quality\.html")', report)


def test_a_rerun_of_a_moved_study_trains_nothing(study, tmp_path, tiny_config, run):
    shutil.copytree(study.out.parent, tmp_path, dirs_exist_ok=True)

    def stamps():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}

    before = stamps()
    status, text = run("study", tmp_path / "slides/cohort.csv", "-o", tmp_path / "out", "--config", tiny_config)
    assert status == 0
    assert "47 of 47 tasks are already finished" in text
    assert stamps() == before


def test_a_changed_setting_redoes_only_what_it_touches(study, tmp_path, tiny_config, run):
    shutil.copytree(study.out, tmp_path / "out")
    (tmp_path / "c.toml").write_text(tiny_config.read_text().replace("pretrain.epochs = 1", "pretrain.epochs = 2"))
    status, text = run("study", study.table, "-o", tmp_path / "out", "--config", tmp_path / "c.toml")
    assert status == 0
    assert "30 of 47 tasks are already finished" in text
    assert "Estimated time" in text
    assert Artifact.open(tmp_path / "out/model").key != Artifact.open(study.out / "model").key
    assert len(list(tmp_path.glob("out/work/all-cases/test_resnet-gan-pretrain-*"))) == 2


def test_a_model_outlives_its_work_folder(study, tmp_path):
    shutil.copytree(study.out, tmp_path / "out", ignore=shutil.ignore_patterns("work"))
    wsi_ipf.run_study(study.table, tmp_path / "out", **TINY_SETTINGS, arms=["colour"])
    assert Artifact.open(tmp_path / "out/earlier-1/model").key == Artifact.open(study.out / "model").key


def test_a_study_never_runs_on_fewer_slides_unless_told(study, tmp_path, tiny_config, run):
    write_svs(tmp_path / "glass.svs", np.full((400, 400, 3), 240, np.uint8), 7.7)
    rows = [(row["case"], row["label"], study.table.parent / row["path"]) for row in read_rows(study.table)]
    table = write_table(tmp_path / "cohort.csv", [*rows, ("e", "IPF", "glass.svs")])
    arguments = ("study", table, "-o", tmp_path / "out", "--config", tiny_config, "--arms", "real", "--folds", 2)
    status, text = run(*arguments)
    assert status == 2
    assert "glass.svs" in text
    assert "--skip-failed" in text
    status, printed = run(*arguments, "--skip-failed", "--until", "tile")
    assert status == 1, printed
    assert not (tmp_path / "out/work").exists()
    status, printed = run(*arguments, "--skip-failed")
    assert status == 1, printed
    assert "glass.svs" in (tmp_path / "out/report.html").read_text()


def test_several_negative_labels_make_one_class_and_keep_their_text(tmp_path):
    labels = {"p1": "$CO_P^$", "p3": "<NSIP>", "p5": "$CO_P^$", "p7": "IPF?"}
    rows = [
        (row["case"], labels.get(row["case"], "IPF"), row["path"]) for row in read_rows(write_patch_cohort(tmp_path, 8))
    ]
    options = {"negative": ["$co_p^$", "<NSIP>"], "exclude": ["IPF?"], "folds": 2}
    results = wsi_ipf.run_study(
        write_table(tmp_path / "cohort.csv", rows), tmp_path / "out", **TINY_SETTINGS, **options
    )
    assert set(results.cases["label"]) == {"IPF", "$CO_P^$", "<NSIP>"}
    synthetic_table = next(tmp_path.glob("out/work/fold-1/synthetic-*/patches.csv"))
    assert {row["label"] for row in read_rows(synthetic_table)} == {"IPF", "non-IPF"}
    assert "<NSIP>" not in (tmp_path / "out/report.html").read_text()


def test_exported_patches_of_one_slide_cannot_pose_as_two_cases(study, tmp_path):
    rows = read_rows(wsi_ipf.export(study.out / "store", tmp_path / "export"))
    rows[0]["case"] = "stranger"
    table = write_table(tmp_path / "export/cohort.csv", [(row["case"], row["label"], row["path"]) for row in rows])
    with pytest.raises(wsi_ipf.LeakError, match="s0 and stranger"):
        wsi_ipf.run_study(table, tmp_path / "out", **TINY_SETTINGS)


def test_tell_tale_cases_with_random_labels_score_at_chance(tmp_path):
    """Each case has a tint of its own. Split by patch, the same settings learn the tints, so this check can fail."""
    recipe = TINY_SETTINGS | {
        "folds": 2,
        "tiling": {"size": 16},
        "finetune": {"min_steps": 120, "epochs": 1, "learning_rate": 5e-3},
    }
    aucs = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        folder = tmp_path / str(seed)
        rows = []
        folder.mkdir()
        for case, label in enumerate(rng.permutation(["IPF", "NSIP"] * 20)):
            tint = rng.uniform(40, 215, 3)
            for index in range(8):
                pixels = stain_texture(16, 16, [seed, case, index], tint, grain=1)
                Image.fromarray(pixels).save(folder / f"{case}_{index}.png")
                rows.append((case, label, f"{case}_{index}.png"))
        for split, listed in (("case", rows), ("patch", [(name, label, name) for _, label, name in rows])):
            patches = wsi_ipf.run_study(write_table(folder / f"{split}.csv", listed), folder / split, **recipe).patches
            patients = patches.groupby(["arm", patches["slide"].str.partition("_")[0], "label"])["probability"].mean()
            for arm, scores in patients.reset_index().groupby("arm"):
                aucs.append((split, arm, roc_auc_score(scores["label"] == "IPF", scores["probability"])))
    means = pd.DataFrame(aucs).groupby([0, 1])[2].mean()
    assert means["case"].max() <= 0.70
    assert means["patch"].min() >= 0.85


def test_missing_weights_stop_a_study_before_any_work(study, offline, tmp_path, run):
    status, text = run("study", study.table, "-o", tmp_path / "out", "--preset", "quick")
    assert status == 2
    assert "resnet18.a1_in1k" in text
    assert not (tmp_path / "out").exists()
