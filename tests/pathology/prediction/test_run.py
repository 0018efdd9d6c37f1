"""What evaluate and predict write."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from sample_data import read_rows, write_small_slide, write_table
from sklearn.metrics import roc_auc_score

import wsi_ipf

pytestmark = pytest.mark.slow


def test_unseen_cases_are_scored_as_the_mean_of_their_patches(lab, tmp_path, run):
    status, printed = run("evaluate", lab.model, lab.new, "-o", tmp_path)
    assert status == 0, printed
    cases = read_rows(tmp_path / "cases.csv")
    patches = read_rows(tmp_path / "patches.csv")
    for case in cases:
        mean = np.mean([float(row["probability"]) for row in patches if row["case"] == case["case"]])
        assert float(case["probability"]) == pytest.approx(mean)
        assert (mean >= 0.5) == (case["label"] == "IPF")
    measured = json.loads((tmp_path / "metrics.json").read_text())["results"][0]["patch"]["auc"]
    assert measured == pytest.approx(
        roc_auc_score([r["label"] == "IPF" for r in patches], [float(r["probability"]) for r in patches])
    )
    assert "4 of 4 unseen cases" in (tmp_path / "report.html").read_text()


def test_a_case_with_two_slides_weighs_all_patches_alike(lab, tmp_path):
    rows = [("x", "", lab.root / "new/new0.svs", ""), ("x", "", lab.root / "new/new1.svs", 15.4)]
    results = wsi_ipf.predict(
        lab.model, write_table(tmp_path / "t.csv", rows, ("case", "label", "path", "mpp")), tmp_path / "out"
    )
    assert results.patches.groupby("slide").size().tolist() == [12, 48]
    assert results.cases["probability"].tolist() == pytest.approx([results.patches["probability"].mean()])


def test_a_second_prediction_keeps_the_first(lab, tmp_path):
    for name in ("new0", "new1", "new1"):
        wsi_ipf.predict(lab.model, lab.root / f"new/{name}.svs", tmp_path)
    (earlier,) = tmp_path.glob("earlier-*")
    for folder, name in ((earlier, "new0"), (tmp_path, "new1")):
        assert [row["case"] for row in read_rows(folder / "cases.csv")] == [name]
        assert [path.stem for path in folder.glob("overlays/*.png")] == [name]


def test_predict_draws_overlays_and_marks_seen_cases(lab, tmp_path, run):
    (tmp_path / "bad.svs").write_text("bad")
    status, text = run(
        "predict",
        lab.model,
        lab.root / "s/s0.svs",
        lab.root / "new/new1.svs",
        tmp_path / "bad.svs",
        "-o",
        tmp_path / "out",
    )
    assert status == 1
    assert "bad.svs" in text
    cases = read_rows(tmp_path / "out/cases.csv")
    assert [row["seen_in_training"] for row in cases] == ["content", "no", ""]
    for table in ("slides.csv", "patches.csv"):
        assert {row["seen_in_training"] for row in read_rows(tmp_path / "out" / table)} == {"content", "no"}
    assert cases[2]["case"] == "bad"
    assert cases[2]["call"] == "not scored"
    assert "bad: not scored" in text
    assert sorted(path.name for path in (tmp_path / "out/overlays").glob("*.png")) == ["new1.png", "s0.png"]


def test_predict_draws_an_overlay_of_a_real_slide(lab, shared_data, tmp_path):
    results = wsi_ipf.predict(lab.model, shared_data / "slides/CMU-1-Small-Region.svs", tmp_path)
    assert set(results.patches["size"]) == {988}
    assert Image.open(tmp_path / "overlays/CMU-1-Small-Region.png").width > 1000


def test_cases_unlike_the_training_patches_are_marked(lab, tmp_path, run):
    brown = write_small_slide(tmp_path / "brown.svs", colour=(150, 100, 40))
    status, text = run("predict", lab.model, brown, *lab.root.glob("new/*.svs"), "-o", tmp_path / "out")
    cases = read_rows(tmp_path / "out/cases.csv")
    assert [row["case"] for row in cases if row["far_from_training"] == "yes"] == ["brown"]
    assert status == 0
    assert text.count("far from the training patches") == 1


@pytest.mark.gpu
def test_the_gpu_scores_as_the_cpu_does(lab, tmp_path):
    def scored(device):
        torch.cuda.reset_peak_memory_stats(0)
        before = torch.cuda.memory_allocated(0)
        patches = wsi_ipf.predict(lab.model, lab.new, tmp_path / device, devices=[device]).patches
        return patches["probability"], torch.cuda.max_memory_allocated(0) - before

    torch.cuda.init()
    on_gpu, taken_for_gpu = scored("0")
    on_cpu, taken_for_cpu = scored("cpu")
    assert taken_for_gpu > 10_000
    assert taken_for_cpu == 0
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.05)


def test_the_results_caveat_counts_the_failed_slides_of_a_store_but_no_excluded_one(lab, tmp_path, run):
    rows = [(row["case"], row["label"], lab.new.with_name(row["path"])) for row in read_rows(lab.new)]
    for case, label in (("cut", "IPF"), ("other", "HP")):
        (tmp_path / f"{case}.svs").write_text(case)
        rows.append((case, label, f"{case}.svs"))
    wsi_ipf.tile(write_table(tmp_path / "t.csv", rows), tmp_path / "store", size=32)
    status, printed = run("evaluate", lab.model, tmp_path / "store", "-o", tmp_path / "out", "--exclude", "HP")
    assert status == 0, printed
    assert "The results lack 1 image;" in printed, printed
    assert "1 image left out" in read_rows(tmp_path / "out/results.csv")[0]["caveat"]


def test_predict_loads_no_library_that_it_does_not_use(lab, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "wsi_ipf", "predict", lab.model, lab.new.with_name("new0.svs")]
    ran = subprocess.run([*command, "-o", tmp_path / "out", "--devices", "cpu"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-2000:]
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    slow = {"scipy.stats._stats_py", "scipy.optimize._optimize", "sklearn", "distributed", "tensorboard", "h5py"}
    assert imported & {"timm", *slow} == {"timm"}
