"""A study over many splits gives one AUC, and a report that agrees with itself."""

import json
import re
import shutil
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from result_checks import assert_ready_for_a_paper, read_svg_text
from sample_data import read_rows, write_table

import wsi_ipf
from classify import cross_validation
from classify.discriminant import fit_discriminant
from wsi_ipf.pathology.study import publish

pytestmark = pytest.mark.slow

HEADER = ("case", "label", "path", "site", "age")
SETTINGS = {"folds": 2, "negative": ["NSIP"], "exclude": ["unsure"], "prevalence": 0.2}
SETTINGS |= {"arms": ["frozen", "count"], "covariates": ["age"]}


def run(root):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(publish.OverlayWriter, "write", lambda *arguments: [])  # they take longer than all else
        patch.setattr(cross_validation, "MAX_SPLITS", 6)
        return wsi_ipf.run_study(root / "cohort.csv", root / "out", features=root / "features", **SETTINGS)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Eight cases of feature files from two sites, with a weak signal, and a ninth whose label is excluded."""
    root = tmp_path_factory.mktemp("splits")
    (root / "features").mkdir()
    rng = np.random.default_rng(0)
    bags = {f"s{case}": rng.normal(0.5 * (case % 2 == 0), 1, (6, 5)).astype(np.float32) for case in range(9)}
    rows = []
    for number, (case, bag) in enumerate(bags.items()):
        with h5py.File(root / f"features/{case}.h5", "w") as file:
            file["features"] = bag
            file["coords"] = [[64 * x, 64 * y] for x in range(3) for y in range(2)]
        label = "unsure" if number == 8 else ("IPF", "NSIP")[number % 2]
        rows.append((case, label, f"{case}.svs", "ab"[number // 4 % 2], 50 + number))
    write_table(root / "cohort.csv", rows, HEADER)
    results = run(root)
    runs = {run["name"]: run["case"] for run in results.metrics["results"]}
    return SimpleNamespace(root=root, bags=bags, results=results, runs=runs, out=results.path)


def test_each_split_has_the_scores_of_a_model_that_never_saw_the_case(study):
    splits = pd.read_csv(study.out / "splits.csv").query("arm == 'frozen'")
    assert splits.groupby("split")["fold"].agg(tuple).nunique() > 3
    for _, rows in splits.groupby("split"):
        training = rows[rows["fold"] == 1]
        held_out = rows[rows["fold"] == 2]
        bags = [torch.from_numpy(study.bags[case]) for case in training["case"]]
        fitted = fit_discriminant(bags, torch.tensor((training["label"] == "IPF").tolist()).long())
        logits = [torch.from_numpy(study.bags[case]).double() @ fitted.weights.T for case in held_out["case"]]
        expected = [(patches + fitted.biases).softmax(1)[:, 1].mean() for patches in logits]
        np.testing.assert_allclose(held_out["probability"], expected, atol=1e-6)


def test_the_further_splits_refit_what_the_plan_fitted(study):
    for arm in ("frozen", "count", "clinical", "clinical+slide"):
        (file,) = study.out.glob(f"work/splits-*-{arm}-{'?' * 12}/splits.json")
        refitted = np.array(pd.read_json(file, typ="series")["probabilities"])[0, :, 1]
        planned = study.results.cases.query("arm == @arm").sort_values("case")["probability"]
        np.testing.assert_allclose(refitted, planned, atol=1e-5)


def test_the_text_the_tables_the_plot_and_compare_give_one_auc(study):
    case = study.runs["frozen"]
    rows = assert_ready_for_a_paper(study.out, "roc", "calibration")
    (row,) = (
        row
        for row in rows
        if [row[key] for key in ("name", "minus", "level", "group", "measure")] == ["frozen", "", "case", "", "auc"]
    )
    assert float(row["value"]) == case["auc"]
    assert f"case AUC of {case['auc']:.2f}" in study.results.metrics["finding"][0]
    assert f"frozen ({case['auc']:.3f})" in read_svg_text(study.out / "figures/roc.svg")
    assert np.trapezoid(case["roc"]["true_positive_rate"], case["roc"]["false_positive_rate"]) == pytest.approx(
        case["auc"]
    )
    assert study.results.metrics["permutation_test"]["auc"] == case["auc"]
    compared = wsi_ipf.compare(study.out, study.out, arms=("frozen", "clinical"))
    assert compared["first"]["auc"] == pytest.approx(case["auc"])
    assert compared["auc"]["value"] == pytest.approx(case["auc"] - study.runs["clinical"]["auc"])
    assert len(study.results.cases.query("arm == 'frozen'")) == 8


def test_beating_a_constant_is_beating_chance(study):
    (row,) = (row for row in study.results.metrics["comparisons"] if row["second"]["arm"] == "count")
    low, high = study.runs["frozen"]["intervals"]["auc"]
    assert [row["auc"]["low"], row["auc"]["high"]] == pytest.approx([low - 0.5, high - 0.5])


def test_reviewers_find_the_counts_the_sites_and_the_stated_prevalence(study):
    flow = study.results.metrics["flow"]
    assert [flow[step]["cases"] for step in ("listed", "excluded", "left_out", "scored")] == [9, 1, 0, 8]
    case = study.runs["frozen"]
    assert np.mean([site["accuracy"] for site in case["by_site"].values()]) == pytest.approx(case["accuracy"])
    found = 0.2 * case["sensitivity"]
    assert case["ppv"] == pytest.approx(found / (found + 0.8 * (1 - case["specificity"])))


def test_the_report_tells_only_what_this_study_did_and_cites_what_it_lists(study):
    page = re.sub(r'"data:[^"]*"', "", (study.out / "report.html").read_text())
    assert re.findall(r"(?i)generator|synthetic|\bgan\b|fine-tuned", page) == []
    methods = page.partition('id="methods-text"')[2].partition("</ol>")[0]
    assert sorted(set(map(int, re.findall(r"\[(\d+)\]", methods)))) == list(range(1, methods.count("<li>") + 1))
    assert f"torch {torch.__version__.partition('+')[0]}" in methods


def test_a_corrected_label_keeps_the_folds_and_is_no_new_look(study, tmp_path):
    """Without its record of the folds, as a release left it, the folder has them in its earlier results."""
    root = shutil.copytree(study.root, tmp_path / "lab")
    (root / "out/work/folds.json").unlink()
    rows = [row | {"label": "NSIP"} if row["case"] == "s0" else row for row in read_rows(root / "cohort.csv")]
    write_table(root / "cohort.csv", [row.values() for row in rows], HEADER)
    results = run(root)
    folds = [dict(zip(table["case"], table["fold"], strict=True)) for table in (study.results.cases, results.cases)]
    assert folds[0] == folds[1]
    assert results.metrics["earlier_looks"] == 0
    assert results.metrics["cohort_changes"] == ["1 label changed"]


def test_a_corrected_label_does_not_hide_an_edited_covariate(study, tmp_path):
    root = shutil.copytree(study.root, tmp_path / "lab")
    rows = read_rows(root / "cohort.csv")
    rows[0]["label"] = "NSIP"
    rows[1]["age"] = "80"
    write_table(root / "cohort.csv", [row.values() for row in rows], HEADER)
    assert run(root).metrics["earlier_looks"] == 1


def test_evaluating_another_model_is_a_look_though_a_case_was_dropped(study, tmp_path):
    rng = np.random.default_rng(1)
    rows = [(f"new{case}", ("IPF", "NSIP")[case % 2], f"new{case}.svs", "c", 60 + case) for case in range(5)]
    for case, *_ in rows:
        with h5py.File(tmp_path / f"{case}.h5", "w") as file:
            file["features"] = rng.normal(size=(6, 5)).astype(np.float32)
            file["coords"] = [[64 * x, 64 * y] for x in range(3) for y in range(2)]
    first = study.out / "model"
    second = shutil.copytree(first, tmp_path / "second")
    manifest = json.loads((second / "manifest.json").read_text())
    (second / "manifest.json").write_text(json.dumps(manifest | {"key": "0" * 32}))
    looks = []
    for model, cases in [(first, 5), (first, 4), (second, 3)]:
        table = write_table(tmp_path / "new.csv", rows[:cases], HEADER)
        looks.append(wsi_ipf.evaluate(model, table, tmp_path / "out", features=tmp_path).metrics["earlier_looks"])
    assert looks == [0, 0, 1]


def test_the_forecast_counts_the_refits(study, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "wsi_ipf.pathology.classifiers.splits.head_refitting_seconds", lambda job, count, *others: 1000 * count
    )
    settings = SETTINGS | {"covariates": [], "features": study.root / "features"}
    forecast = wsi_ipf.plan_study(study.root / "cohort.csv", tmp_path / "out", **settings)
    assert forecast.publishing.seconds == pytest.approx(1000 * cross_validation.MAX_SPLITS, abs=500)
