"""`--classes`: several diagnoses, each with its probability."""

import json
import re
import shutil
import threading

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from result_checks import assert_ready_for_a_paper
from sample_data import PINK, PURPLE, TINY_SETTINGS, read_rows, stain_texture, write_small_slide, write_table
from sklearn import metrics as reference

import wsi_ipf

COLOURS = {"NSIP": PINK, "IPF": PURPLE, "<b>COP/OP": (190, 90, 110)}
NAMES = list(COLOURS)
COLUMNS = [f"probability_{name}" for name in NAMES]
BRIEF = TINY_SETTINGS | {
    "classes": NAMES,
    "folds": 2,
    "tiling": {"size": 32},
    "mil": {"epochs": 1, "min_steps": 30, "learning_rate": 3e-3},
}


def slides(folder, cases, prefix):
    labels = (NAMES * cases)[:cases]
    rows = [
        (
            f"{prefix}{n}",
            label,
            write_small_slide(folder / f"{prefix}{n}.svs", [ord(prefix), n], COLOURS[label]),
            50 + n * 7 % 11,
        )
        for n, label in enumerate(labels)
    ]
    return write_table(folder / f"{prefix}.csv", rows, ("case", "label", "path", "age"))


def patches(folder, labels):
    """Every case has a colour of its own, which says nothing of its label."""
    rng = np.random.default_rng(0)
    rows = []
    for case, label in enumerate(labels):
        colour = rng.integers(90, 200, 3)
        Image.fromarray(stain_texture(32, 32, case, colour, grain=2)).save(folder / f"{case}.png")
        rows.append((f"c{case}", label, f"{case}.png"))
    return write_table(folder / "cohort.csv", rows)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    arms = ["real", "gan", "real-long", "colour", "count", "frozen", "mil"]
    return wsi_ipf.run_study(slides(root, 6, "s"), root / "out", **BRIEF, arms=arms, covariates=["age"])


@pytest.mark.slow
def test_results_csv_has_each_class_against_the_rest(study):
    rows = assert_ready_for_a_paper(study.path, "roc", "calibration", "maps")
    assert {row["group"] for row in rows} == {"", *NAMES}


@pytest.mark.slow
def test_every_arm_gives_each_class_a_probability_and_calls_the_likeliest(study):
    rows = read_rows(study.path / "cases.csv")
    probabilities = np.array([[row[column] for column in COLUMNS] for row in rows], float)
    assert len({row["arm"] for row in rows}) == 9
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    assert [row["call"] for row in rows] == [NAMES[number] for number in probabilities.argmax(1)]
    aucs = {run["arm"]: run["case"]["auc"] for run in study.metrics["results"]}
    assert aucs["colour"] == 1, aucs
    assert aucs["frozen"] == 1, aucs
    assert aucs["count"] == 0.5, aucs
    report = (study.path / "report.html").read_text()
    assert "Case AUC of each class against the rest" in report
    assert "<b>" not in report


@pytest.mark.slow
@pytest.mark.parametrize("level", ["case", "patch"])
def test_the_measures_agree_with_scikit_learn(level, study):
    table = (study.cases if level == "case" else study.patches).query("arm == 'gan'")
    measured = next(run[level] for run in study.metrics["results"] if run["arm"] == "gan")
    calls = np.array(NAMES)[table[COLUMNS].to_numpy().argmax(1)]
    confusion = [list(row.values()) for row in measured["confusion"].values()]
    assert confusion == reference.confusion_matrix(table["label"], calls, labels=NAMES).tolist()
    assert measured["accuracy"] == pytest.approx(reference.accuracy_score(table["label"], calls))
    assert measured["sensitivity"] == pytest.approx(reference.balanced_accuracy_score(table["label"], calls))
    aucs = [reference.roc_auc_score(table["label"] == name, table[f"probability_{name}"]) for name in NAMES]
    assert [measured["classes"][name]["auc_pooled"] for name in NAMES] == pytest.approx(aucs)
    assert measured["auc_pooled"] == pytest.approx(np.mean(aucs))


@pytest.mark.slow
def test_compare_takes_all_the_classes_or_one_against_the_rest(study):
    runs = {run["arm"]: run["case"] for run in study.metrics["results"]}
    assert wsi_ipf.compare(study.path, study.path, arms=("mil", "count"))["first"]["auc"] == runs["mil"]["auc"]
    measured = wsi_ipf.compare(study.path, study.path, positive=NAMES[2], arms=("clinical", "count"))
    assert measured["first"]["auc"] == runs["clinical"]["classes"][NAMES[2]]["auc"]


@pytest.mark.slow
def test_each_class_has_a_map(study):
    names = {path.name for path in (study.path / "overlays").glob("s1.*")}
    class_maps = {"s1.1-NSIP.ome.tif", "s1.2-IPF.ome.tif", "s1.3-_b_COP_OP.ome.tif"}
    assert names == {"s1.png", "s1.geojson", "s1.probability.ome.tif", *class_maps}
    for feature in json.loads((study.path / "overlays/s1.geojson").read_text())["features"]:
        measured = feature["properties"]["measurements"]
        if feature["properties"]["objectType"] == "annotation":
            assert measured.pop("area_mm2") > 0
        assert list(measured) == COLUMNS
        assert f"probability_{feature['properties']['classification']['name']}" == max(measured, key=measured.get)


@pytest.mark.slow
def test_a_trained_model_predicts_and_is_evaluated_where_a_class_is_absent(tmp_path, run, tiny_config):
    wsi_ipf.tile(slides(tmp_path, 3, "t"), tmp_path / "store", size=32)
    model = tmp_path / "model"
    outside = slides(tmp_path, 2, "n")
    status, output = run(
        "train", tmp_path / "store", "-o", model, "--classes", ",".join(NAMES), "--config", tiny_config
    )
    assert status == 0, output
    assert "1 NSIP, 1 IPF and 1 &lt;b&gt;COP/OP cases" in (model / "model_card.html").read_text()
    status, output = run("predict", model, outside, "-o", tmp_path / "scored")
    assert status == 0, output
    assert re.search(r"n1: NSIP 0\.\d+, IPF [\d.]+, .*, called IPF", output), output
    measured = wsi_ipf.evaluate(model, outside, tmp_path / "evaluated").metrics["results"][0]["case"]
    assert measured["accuracy"] == 1
    assert measured["auc"] == 1
    assert measured["classes"][NAMES[2]]["auc"] is None
    with pytest.raises(wsi_ipf.InputError, match="--exclude the other labels, HP"):
        wsi_ipf.evaluate(model, write_table(tmp_path / "hp.csv", [("n0", "HP", "n0.svs")]), tmp_path / "refused")


@pytest.mark.slow
def test_random_labels_stay_at_chance(tmp_path):
    labels = np.random.default_rng(1).permutation(NAMES * 30)
    settings = BRIEF | {"arms": ["real", "colour", "frozen"], "folds": 3}
    metrics = wsi_ipf.run_study(patches(tmp_path, labels), tmp_path / "out", **settings).metrics
    for run in metrics["results"]:
        assert run["case"]["auc"] == pytest.approx(1 / 2, abs=0.13), run["name"]
        assert run["case"]["accuracy"] == pytest.approx(1 / 3, abs=0.13), run["name"]
    assert metrics["permutation_test"]["p"] > 0.05
    assert {row["reading"] for row in metrics["comparisons"]} == {"cannot tell"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": ["IPF", "NSIP"]}, "add to --classes or --exclude the other labels, COP"),
        ({"classes": ["IPF", "NSIP", "COP", "HP"]}, "no case is labelled HP"),
        ({"classes": ["IPF", "NSIP", "COP"], "exclude": ["cop"]}, "COP is both in --classes and in --exclude"),
        ({"classes": ["IPF", "ipf", "COP"]}, "each once"),
        ({"classes": ["IPF"]}, "two labels or more"),
        ({"classes": ["IPF", "NSIP", "COP"], "positive": "COP"}, "give one or the other"),
        ({"classes": ["IPF", "NSIP", "COP"], "folds": 3}, "too few cases for 3 folds: COP has 2"),
    ],
)
def test_unclear_classes_are_refused(settings, message, tmp_path):
    with pytest.raises(wsi_ipf.InputError, match=message):
        wsi_ipf.run_study(patches(tmp_path, ["IPF", "NSIP", "COP"] * 2), tmp_path / "out", **BRIEF | settings)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_viewer_shows_the_chosen_class(study):
    slide_patches = study.patches.query("slide == 's0' and arm == @study.metrics['primary']['arm']")
    with wsi_ipf.Viewer(study.path) as viewer, sync_playwright() as playwright:
        threading.Thread(target=viewer.serve_forever, daemon=True).start()
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        page.goto(viewer.url)
        page.locator("#cases button", has_text="s0").click()
        expect(page.locator("#mapped img[src^='slides/0/']").first).to_be_attached()
        page.select_option("#class", "IPF")
        page.click("#highest")
        page.hover("#mapped")
        expect(page.locator("#pointer")).to_have_text(
            f"Probability of IPF here: {slide_patches['probability_IPF'].max():.3f}"
        )
        expect(page.locator("#title")).to_contain_text(
            f"slide probability {slide_patches['probability_IPF'].mean():.3f}"
        )
        expect(page.locator("#cases [aria-current]")).to_contain_text("s0")
        viewer.shutdown()
