"""train, gan train, gan sample, evaluate and predict, with the leak guard."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from made import TINY, patch_cohort, read_rows, slide_cohort, small_slide, texture, write_table
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import wsi_ipf
from classify.fitting import Fitter
from wsi_ipf.workflow import training


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A model fine-tuned on the cases s0 to s3, after pretraining on a generator of g0 and g1."""
    root = tmp_path_factory.mktemp("lab")
    for name, cases, seed in (("s", 4, 0), ("g", 2, 1), ("new", 4, 2)):
        wsi_ipf.tile(slide_cohort(root / name, cases, name, seed), root / f"{name}-store", size=32)
    wsi_ipf.train_generator(root / "g-store", root / "generator", **TINY)
    wsi_ipf.sample(root / "generator", root / "synthetic", 20)
    wsi_ipf.train(root / "s-store", root / "model", pretrain_on=root / "synthetic", **TINY)
    return SimpleNamespace(root=root, model=root / "model", new=root / "new/cohort.csv")


def test_unseen_cases_are_scored_as_the_mean_of_their_patches(lab, tmp_path, run):
    assert run("evaluate", lab.model, lab.new, "-o", tmp_path)[0] == 0
    cases, patches = read_rows(tmp_path / "cases.csv"), read_rows(tmp_path / "patches.csv")
    for case in cases:
        mean = np.mean([float(row["probability"]) for row in patches if row["case"] == case["case"]])
        assert float(case["probability"]) == pytest.approx(mean)
        assert (mean >= 0.5) == (case["label"] == "IPF")
    measured = json.loads((tmp_path / "metrics.json").read_text())["results"][0]["patch"]["auc"]
    assert measured == pytest.approx(
        roc_auc_score([r["label"] == "IPF" for r in patches], [float(r["probability"]) for r in patches])
    )
    assert "4 of 4 held-out cases" in (tmp_path / "report.html").read_text()


def test_a_case_with_two_slides_weighs_all_patches_alike(lab, tmp_path):
    rows = [("x", "", lab.root / "new/new0.svs", ""), ("x", "", lab.root / "new/new1.svs", 15.4)]
    results = wsi_ipf.predict(
        lab.model, write_table(tmp_path / "t.csv", rows, ("case", "label", "path", "mpp")), tmp_path / "out"
    )
    assert results.patches.groupby("slide").size().tolist() == [12, 48]
    assert results.cases["probability"].tolist() == pytest.approx([results.patches["probability"].mean()])


@pytest.mark.parametrize("seen", ["s", "g"], ids=["directly", "through the generator"])
@pytest.mark.parametrize("disguise", ["none", "renamed copy", "exported", "exported and re-encoded", "without sidecar"])
def test_evaluate_refuses_what_shaped_the_model(seen, disguise, lab, tmp_path, run):
    rows = [(f"{seen}0", "IPF", lab.root / f"{seen}/{seen}0.svs")]
    if disguise == "renamed copy":
        rows = [("stranger", "IPF", shutil.copy(rows[0][2], tmp_path / "other.svs"))]
    elif disguise != "none":
        patch = (
            tmp_path / "export" / read_rows(wsi_ipf.export(lab.root / f"{seen}-store", tmp_path / "export"))[0]["path"]
        )
        if disguise == "without sidecar":
            patch = shutil.copy(patch, tmp_path / "loose.png")
        elif disguise == "exported and re-encoded":
            Image.open(patch).save(patch := patch.with_suffix(".jpg"))
        rows = [("stranger", "IPF", patch)]
    table = write_table(tmp_path / "cohort.csv", [*rows, ("new1", "NSIP", lab.root / "new/new1.svs")])
    status, text = run("evaluate", lab.model, table, "-o", tmp_path / "out", "--different-patients")
    assert (status, "leak" in text, rows[0][0] in text, "new1" in text) == (2, True, True, False)
    assert not (tmp_path / "out/cases.csv").exists()


def test_a_match_on_id_alone_can_be_waived(lab, tmp_path, run):
    table = write_table(tmp_path / "cohort.csv", [("G0", "IPF", lab.root / "new/new0.svs")])
    status, text = run("evaluate", lab.model, table, "-o", tmp_path / "out")
    assert (status, "--different-patients" in text) == (2, True)
    assert run("evaluate", lab.model, table, "-o", tmp_path / "out", "--different-patients")[0] == 0


def test_lineage_follows_exported_synthetic_patches(lab, tmp_path):
    table = wsi_ipf.export(lab.root / "synthetic", tmp_path / "export")
    wsi_ipf.tile(table, tmp_path / "store", size=8)
    wsi_ipf.train(lab.root / "s-store", tmp_path / "model", pretrain_on=tmp_path / "store", **TINY)
    with pytest.raises(wsi_ipf.LeakError, match="g0, g1"):
        wsi_ipf.evaluate(tmp_path / "model", lab.root / "g-store", tmp_path / "out")
    with pytest.raises(wsi_ipf.InputError, match="never scored as patients"):
        wsi_ipf.evaluate(lab.model, table, tmp_path / "out")
    (tmp_path / "export/lineage.json").unlink()
    with pytest.raises(wsi_ipf.InputError, match="is synthetic"):
        wsi_ipf.tile(table, tmp_path / "unknown")


@pytest.mark.parametrize(("store", "mpp", "refusal"), [("s-store", 15.9, "leak"), ("synthetic", 50, "never scored")])
def test_a_pixel_size_does_not_launder_exported_patches(store, mpp, refusal, lab, tmp_path):
    patch = read_rows(wsi_ipf.export(lab.root / store, tmp_path))[0]["path"]
    Image.fromarray(texture(64, 64)).save(tmp_path / patch)  # known by its name alone
    table = write_table(tmp_path / "new.csv", [("stranger", "IPF", patch)])
    with pytest.raises(wsi_ipf.InputError, match=refusal):
        wsi_ipf.evaluate(lab.model, table, tmp_path / "out", mpp=mpp, min_tissue=0)


def test_a_second_prediction_keeps_the_first(lab, tmp_path):
    for name in ("new0", "new1", "new1"):
        wsi_ipf.predict(lab.model, lab.root / f"new/{name}.svs", tmp_path)
    (earlier,) = tmp_path.glob("earlier-*")
    for folder, name in ((earlier, "new0"), (tmp_path, "new1")):
        assert [row["case"] for row in read_rows(folder / "cases.csv")] == [name]
        assert [path.stem for path in folder.glob("overlays/*.png")] == [name]


def test_a_model_names_no_case_and_no_path(lab):
    assert sorted(path.name for path in lab.model.iterdir()) == [
        "familiar.safetensors",
        "manifest.json",
        "model.safetensors",
        "model_card.html",
    ]
    text = (lab.model / "manifest.json").read_text() + (lab.model / "model_card.html").read_text()
    assert '"s0"' not in text
    assert str(lab.root) not in text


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
    assert (status, "bad.svs" in text) == (1, True)
    assert [row["seen_in_training"] for row in read_rows(tmp_path / "out/cases.csv")] == ["content", "no"]
    assert sorted(path.name for path in (tmp_path / "out/overlays").glob("*.png")) == ["new1.png", "s0.png"]


def test_predict_draws_an_overlay_of_a_real_slide(lab, shared_data, tmp_path):
    results = wsi_ipf.predict(lab.model, shared_data / "slides/CMU-1-Small-Region.svs", tmp_path)
    assert set(results.patches["size"]) == {988}
    assert Image.open(tmp_path / "overlays/CMU-1-Small-Region.png").width > 1000


def test_cases_unlike_the_training_patches_are_marked(lab, tmp_path, run):
    brown = small_slide(tmp_path / "brown.svs", colour=(150, 100, 40))
    status, text = run("predict", lab.model, brown, *lab.root.glob("new/*.svs"), "-o", tmp_path / "out")
    assert [row["case"] for row in read_rows(tmp_path / "out/cases.csv") if row["far_from_training"] == "yes"] == [
        "brown"
    ]
    assert (status, text.count("far from the training patches")) == (0, 1)


def test_input_at_another_scale_or_none_is_refused(lab, tmp_path):
    wsi_ipf.tile(lab.new, tmp_path / "store", patch_um=300, size=32)
    for inputs, options in ((tmp_path / "store", {}), (lab.new, {"patch_um": 300}), (lab.new, {"patch_px": 32})):
        with pytest.raises(wsi_ipf.InputError, match="the model's 492"):
            wsi_ipf.predict(lab.model, inputs, tmp_path / "out", **options)
    patches = patch_cohort(tmp_path / "patches")
    with pytest.raises(wsi_ipf.InputError, match="no known scale"):
        wsi_ipf.predict(lab.model, patches, tmp_path / "out")
    assert len(wsi_ipf.predict(lab.model, patches, tmp_path / "out", patch_um=492.8).cases) == 6


def test_a_model_of_ready_made_patches_needs_a_scale_for_slides(lab, tmp_path):
    wsi_ipf.tile(patch_cohort(tmp_path / "patches"), tmp_path / "store", size=32)
    wsi_ipf.train(tmp_path / "store", tmp_path / "model", **TINY)
    for inputs in (lab.new, lab.root / "new-store"):
        with pytest.raises(wsi_ipf.InputError, match="--patch-um"):
            wsi_ipf.predict(tmp_path / "model", inputs, tmp_path / "out")
    assert len(wsi_ipf.predict(tmp_path / "model", lab.new, tmp_path / "out", patch_um=246.4).patches) == 4 * 48


def test_a_model_trained_inside_regions_asks_for_them(lab, tmp_path):
    (tmp_path / "r.json").write_text('{"type": "Polygon", "coordinates": [[[0,0],[200,0],[200,200],[0,200],[0,0]]]}')
    rows = [(n, label, small_slide(tmp_path / f"{n}.svs", n), "r.json") for n, label in enumerate(["IPF", "NSIP"])]
    wsi_ipf.tile(write_table(tmp_path / "t.csv", rows, ("case", "label", "path", "roi")), tmp_path / "store", size=32)
    wsi_ipf.train(tmp_path / "store", tmp_path / "model", **TINY)
    with pytest.raises(wsi_ipf.InputError, match="--whole-slide"):
        wsi_ipf.predict(tmp_path / "model", lab.new, tmp_path / "out")
    assert len(wsi_ipf.predict(tmp_path / "model", lab.new, tmp_path / "out", whole_slide=True).patches) == 48


def test_a_stopped_fit_goes_on_to_the_same_weights(lab, tmp_path, monkeypatch):
    wsi_ipf.train(lab.root / "s-store", tmp_path / "unbroken", **TINY)
    step, taken = Fitter.step, []

    def interrupted(fitter):
        taken.append(fitter.steps_done)
        if len(taken) == 5:
            raise KeyboardInterrupt
        return step(fitter)

    monkeypatch.setattr(Fitter, "step", interrupted)
    with monkeypatch.context() as patched:
        patched.setattr(training, "CHECKPOINT_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            wsi_ipf.train(lab.root / "s-store", tmp_path / "resumed", **TINY)
    assert not (tmp_path / "resumed").exists()
    wsi_ipf.train(lab.root / "s-store", tmp_path / "resumed", **TINY)
    assert taken == [*range(5), *range(4, 40)]
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("unbroken", "resumed")), rtol=0, atol=0
    )


def test_a_finished_model_is_skipped_and_never_replaced(lab, tiny_config, run):
    arguments = (
        "train",
        lab.root / "s-store",
        "-o",
        lab.model,
        "--config",
        tiny_config,
        "--pretrain",
        lab.root / "synthetic",
    )
    status, text = run(*arguments)
    assert (status, "already finished" in text) == (0, True)
    status, text = run(*arguments, "--seed", 1)
    assert (status, "holds another model" in text) == (2, True)


def test_divergence_stops_the_run(lab, tmp_path):
    with pytest.raises(wsi_ipf.InputError, match="diverged"):
        wsi_ipf.train(lab.root / "s-store", tmp_path / "model", **TINY | {"finetune": {"learning_rate": 1e30}})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_scores_as_the_cpu_does(lab, tmp_path, monkeypatch):
    on_gpu = wsi_ipf.predict(lab.model, lab.new, tmp_path / "gpu").patches["probability"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    np.testing.assert_allclose(
        wsi_ipf.predict(lab.model, lab.new, tmp_path / "cpu").patches["probability"], on_gpu, atol=0.05
    )
