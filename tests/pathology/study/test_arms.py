"""A study's controls, comparisons and conclusions."""

from types import SimpleNamespace

import numpy as np
import pytest
from result_checks import assert_ready_for_a_paper
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_slide_cohort, write_table
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import wsi_ipf
from classify.comparison import comparison_verdict
from classify.intervals import Estimate
from classify.metrics import roc_auc
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.experiment.folds import site_folds
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.report.readings import ChanceVerdicts
from wsi_ipf.pathology.study.arms import ARMS
from wsi_ipf.pathology.study.conclusions import compare_arms, study_conclusions
from wsi_ipf.pathology.study.fold import SharedTasks
from wsi_ipf.pathology.study.plan import StudyPlan
from wsi_ipf.pathology.study.recipe import StudyRecipe
from wsi_ipf.workflow.artifact_cache import topological_order
from wsi_ipf.workflow.artifacts import Artifact

# The other arms need more than this lab's slides.
PLAIN_ARMS = [name for name in ARMS if "clinical" not in name and name not in ("findings", "frozen-alone")]
BRIEF = TINY_SETTINGS | {
    "folds": 2,
    "finetune": TINY_SETTINGS["finetune"] | {"min_steps": 20},
    "mil": {"epochs": 1, "min_steps": 20, "learning_rate": 3e-3},
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Every arm, twice over. The label is told by the site, and by colour."""
    root = tmp_path_factory.mktemp("arms")
    rows = [(*row.values(), f"<b>{row['label']} clinic") for row in read_rows(write_patch_cohort(root, 12))]
    table = write_table(root / "cohort.csv", rows, ("case", "label", "path", "site"))
    return wsi_ipf.run_study(table, root / "out", **BRIEF, arms=PLAIN_ARMS, repeats=2)


def artifacts(study, pattern):
    return [Artifact.open(path) for path in sorted(study.path.glob(f"work/{pattern}-{'?' * 12}"))]


def plan_preset(study, preset):
    """The preset's tasks on the study's store, with a tiny network for each backbone."""
    recipe = StudyRecipe.load(preset, None, pretrained=False)
    cases = {f"p{n}": ("IPF", "NSIP")[n % 2] for n in range(12)}
    backbones = dict.fromkeys(recipe.backbones, find_backbone("test_resnet", 32, pretrained=False))
    classes = Classes(positive="IPF", negative=["NSIP"])
    shared = SharedTasks(recipe, Artifact.open(study.path / "store"), classes, cases, backbones)
    folds = {case: str(int(case[1:]) % 5) for case in cases}
    return StudyPlan(recipe, shared, folds, audit_encoder=None, different_patients=False)


@pytest.mark.slow
def test_every_arm_scores_each_case_once_a_repeat(study):
    repeats = study.cases.groupby("arm")["repeat"].max().to_dict()
    assert repeats == dict.fromkeys(PLAIN_ARMS, 2) | {"colour": 1, "count": 1, "frozen": 1}
    assert set(study.cases.groupby(["arm", "repeat"])["case"].nunique()) == {12}
    assert {run["case"]["count"] for run in study.metrics["results"]} == {12}
    aucs = {run["arm"]: run["case"]["auc"] for run in study.metrics["results"]}
    assert aucs["count"] == 0.5
    colour = study.cases.query("arm == 'colour'")
    assert roc_auc(colour["label"] == "IPF", colour["probability"], colour["fold"]) == 1
    assert aucs["colour"] > 0.99  # over 20 splits, with three cases a class to learn from
    assert aucs["frozen"] == 1
    assert aucs["mil"] == 1
    assert len(artifacts(study, "*/test_resnet-features")) == 1


@pytest.mark.slow
def test_real_long_takes_as_many_steps_as_gan(study):
    steps = [
        (model.details["pretraining"]["steps"], model.details["steps"])
        for arm in ("gan", "real-long")
        for model in artifacts(study, f"fold-1/test_resnet-{arm}")
    ]
    assert steps == [(2, 20)] * 2


@pytest.mark.slow
def test_only_pooled_gan_is_shaped_by_held_out_cases_and_it_is_marked(study):
    models = {path.parent: Artifact.open(path.parent) for path in study.path.glob("work/fold-*/*/model.safetensors")}
    assert all(len(model.lineage.cases) == (12 if "pooled-gan" in path.name else 6) for path, model in models.items())
    assert [run["arm"] for run in study.metrics["results"] if run["leaking"]] == ["pooled-gan"]
    assert "<td>pooled-gan (leaking)" in (study.path / "report.html").read_text()


@pytest.mark.slow
def test_results_csv_marks_the_leaking_arm_and_its_differences_and_nothing_else(study):
    rows = assert_ready_for_a_paper(study.path, "roc", "calibration")
    assert all(("Leaking" in row["caveat"]) == ("pooled-gan" in row["name"] + row["minus"]) for row in rows)
    (p,) = (float(row["value"]) for row in rows if row["measure"] == "permutation_p")
    assert p == study.metrics["permutation_test"]["p"]


@pytest.mark.slow
def test_the_colour_arm_is_scikit_learns_regression_on_the_training_cases(study):
    case_views = wsi_ipf.Store.open(study.path / "store").view().by_case()
    rows = study.cases.query("arm == 'colour'")
    pixels = [case_views[case].load(64).reshape(-1, 64 * 64, 3) for case in rows["case"]]
    colours = np.array([[*x.mean(1).mean(0), *x.std(1).mean(0)] for x in pixels])
    test = (rows["fold"] == "1").to_numpy()
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-8))
    expected = model.fit(colours[~test], rows["label"][~test] == "IPF").predict_proba(colours[test])[:, 1]
    np.testing.assert_allclose(rows["probability"][test], expected, atol=1e-3)


@pytest.mark.slow
def test_the_report_says_what_else_explains_the_result(study):
    report = (study.path / "report.html").read_text()
    for said in (
        "Colour alone does as well",
        "Site predicts the label",
        "were not put through the audit",
        "better than chance",
    ):
        assert said in report
    assert "<b>" not in report
    primary = [row for row in study.metrics["comparisons"] if row["primary"]]
    assert [(row["first"]["arm"], row["second"]["arm"]) for row in primary] == [("gan", "real-long")]
    assert "Colour alone does as well" in (study.path / "model/model_card.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("difference", "passed", "said"),
    [
        ((0.1, -0.01, 0.2), True, "cannot tell whether synthetic patches helped"),
        ((0.0, 0.0, 0.0), True, "cannot tell whether synthetic patches helped"),
        ((0.1, 0.01, 0.2), True, "Synthetic patches helped"),
        ((-0.1, -0.2, -0.01), True, "Synthetic patches did harm"),
        ((0.1, 0.01, 0.2), False, "No conclusion is drawn"),
    ],
)
def test_the_finding_follows_the_interval_and_the_audit(difference, passed, said, study):
    plan = plan_preset(study, "standard")
    estimate = Estimate(*difference)
    differences = {"auc": estimate._asdict(), "reading": comparison_verdict(estimate), "needed": None}
    metrics = dict.fromkeys(plan.runs, SimpleNamespace(difference_from=lambda other: differences.copy()))
    finding = study_conclusions(study.metrics | {"comparisons": compare_arms(plan, metrics, passed)})["finding"]
    assert said in finding[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("aucs", "barred"),
    [
        ({"frozen": 0.7}, {"frozen"}),
        ({"gan": 0.7}, set()),
        ({"gan": 0.7, "real": 0.45}, {"gan"}),
    ],
)
def test_no_comparison_implies_a_skill_that_a_model_has_not_shown(aucs, barred, study):
    """The first of each pair does better. An interval reaches 0.3 below its AUC, which is 0.9 unless it is given."""
    plan = plan_preset(study, "standard")
    cases = {}
    for run in plan.runs:
        auc = aucs.get(run.arm.name, 0.9)
        cases[run] = {"auc": auc, "intervals": {"auc": [auc - 0.3, 1]}}
    metrics = dict.fromkeys(plan.runs, SimpleNamespace(difference_from=lambda other: {"reading": "higher"}))
    rows = compare_arms(plan, metrics, True, ChanceVerdicts.from_metrics(cases, plan.primary, None))
    assert {row["first"]["arm"] for row in rows if row["reading"] == "no conclusion"} == barred


@pytest.mark.slow
def test_a_network_is_judged_by_its_interval_and_not_by_another_models_permutation_test(study):
    performance, _, chance = study.metrics["finding"]
    assert "95% interval" in performance, performance
    assert chance == "The model does better than chance."


@pytest.mark.slow
@pytest.mark.parametrize(("model", "generators"), [("stylegan", 1), ("dcgan", 2)])
def test_a_study_audits_any_model_and_concludes_nothing_from_a_failed_one(
    model, generators, small_audit_encoder, tmp_path
):
    generator = TINY_SETTINGS["generator"] | {"model": model, "resolution": 16, "images": 32}
    results = wsi_ipf.run_study(
        write_patch_cohort(tmp_path, 8), tmp_path / "out", **BRIEF | {"generator": generator}, audit=True
    )
    assert len(artifacts(results, "fold-1/generator*")) == generators
    assert "failed the audit" in results.metrics["finding"][1]
    assert "Audit of each fold" in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["frozen", "mil", "count"])
def test_a_pooling_arm_can_be_the_final_model(arm, tmp_path):
    wsi_ipf.run_study(
        write_slide_cohort(tmp_path / "ours", 4), tmp_path / "out", **BRIEF, arms=[arm], normalisation="reinhard"
    )
    outside = write_slide_cohort(tmp_path / "theirs", 2, "t", seed=1)
    results = wsi_ipf.evaluate(tmp_path / "out/model", outside, tmp_path / "evaluated")
    assert results.metrics["results"][0]["case"]["auc"] == (0.5 if arm == "count" else 1)
    assert "cannot tell the model from chance" in results.metrics["finding"][1]


@pytest.mark.slow
def test_site_folds_keep_each_site_together(tmp_path):
    rows = [(*row.values(), "aabbccDd"[int(row["case"][1:])]) for row in read_rows(write_patch_cohort(tmp_path, 8))]
    table = write_table(tmp_path / "cohort.csv", rows, ("case", "label", "path", "site"))
    cases = wsi_ipf.run_study(table, tmp_path / "out", **TINY_SETTINGS, arms=["colour"], site_folds=True).cases
    assert sorted(cases.groupby("fold")["case"].agg(sorted)) == [[f"p{n}", f"p{n + 1}"] for n in (0, 2, 4, 6)]
    write_table(table, [(*row[:3], row[1]) for row in rows], ("case", "label", "path", "site"))
    with pytest.raises(wsi_ipf.InputError, match="more than one `site`"):
        wsi_ipf.run_study(table, tmp_path / "out", **TINY_SETTINGS, site_folds=True)


def test_sites_of_one_class_are_spread_over_the_folds():
    classes = {site: "IPF" if site in "af" else "NSIP" for site in "abcdef"}
    folds, problems = site_folds(classes, [(site, site) for site in classes], 5)
    assert folds["a"] != folds["f"]
    assert problems == []


@pytest.mark.slow
def test_cases_outside_the_auc_and_a_changed_primary_are_reported(tmp_path):
    rows = [(*row.values(), "xxyzyz"[int(row["case"][1:])]) for row in read_rows(write_patch_cohort(tmp_path))]
    table = write_table(tmp_path / "cohort.csv", rows, ("case", "label", "path", "fold"))
    first, second = (
        wsi_ipf.run_study(table, tmp_path / "out", **TINY_SETTINGS, arms=[arm]) for arm in ("count", "colour")
    )
    assert "rest on 2 of the 6 cases" in first.metrics["warnings"][0]
    assert set(second.caveat_keys) - set(first.caveat_keys) == {"primary-changed"}


@pytest.mark.slow
def test_the_paper_preset_plans_its_whole_grid(study):
    plan = plan_preset(study, "paper")
    kinds = [task.step.kind for task in topological_order(scoring.task for scoring in plan.scorings)]
    assert kinds.count("generator") == 10
    assert kinds.count("scores") == 210


@pytest.mark.slow
def test_the_paper_presets_report_has_its_tables_and_figures(tmp_path):
    small = BRIEF | {"preset": "paper", "backbones": ["test_resnet", "test_byobnet"], "repeats": 2, "audit": False}
    small["finetune"] = {"epochs": 1}
    results = wsi_ipf.run_study(write_slide_cohort(tmp_path, 4), tmp_path / "out", **small)
    report = (results.path / "report.html").read_text()
    for part in ("Table 1a", "Table 1b", "Table 2", "Figure 7", "Figure 8", "Figure 9", "test_byobnet gan", "±"):
        assert part in report


@pytest.mark.slow
def test_a_comparison_warns_of_the_audit_only_for_arms_with_synthetic_patches(study):
    def warned(*arms):
        return [text for text in wsi_ipf.compare(study.path, study.path, arms=arms)["warnings"] if "audit" in text]

    assert len(warned("gan", "real")) == 1
    assert warned("frozen", "real") == []
