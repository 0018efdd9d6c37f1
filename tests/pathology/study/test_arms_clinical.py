"""The arms that use covariates, from the table to a prediction."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_table
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import wsi_ipf

SETTINGS = TINY_SETTINGS | {
    "arms": ["clinical+slide"],
    "folds": 2,
    "tiling": {"size": 32},
    "covariates": ["age", "sex", "fvc"],
}
HEADER = ("case", "label", "path", "Age (years)", "<b>", "Sex")
AGES = [71, 55, 66, 67, None, 49, 74, 60, 58, 52, 69, 63]
SEXES = ["M", "f", "m", "F", "male", "M", "F", "f", "M", "Female", "m", "m"]
FVC = [60.5, 80, 71, 77, 55, 90, 82, None, 64, 70, 59, 85]


def with_columns(table, ages=AGES):
    rows = []
    for row in read_rows(table):
        index = int(row["case"][1:])
        rows.append((*row.values(), ages[index] or "NA", "x", SEXES[index]))
    return write_table(table, rows, HEADER)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("clinical")
    table = with_columns(write_patch_cohort(root, 12, 2))
    rows = [(f"P-0{n}", f"{value}".replace(".", ",") + " %") for n, value in enumerate(FVC) if value]
    joined = write_table(root / "lungs.csv", [*rows, ("someone else", "not a number")], ("case", "FVC"))
    results = wsi_ipf.run_study(table, root / "out", covariates_from=joined, **SETTINGS)
    return SimpleNamespace(root=root, results=results, model=root / "out/model")


@pytest.mark.slow
def test_the_clinical_arm_is_a_regression_that_knows_its_training_cases_alone(study):
    cases = study.results.cases.query("arm == 'clinical'").set_index("case")
    values = pd.DataFrame({"age": AGES, "fvc": FVC, "sex": [sex[0].lower() for sex in SEXES]})
    table = values.set_axis([f"p{n}" for n in range(12)]).join(cases)
    for fold, held_out in table.groupby("fold"):
        training = table[table["fold"] != fold]
        scale = StandardScaler().fit(training[["age", "fvc"]])

        def standardise(rows, scale=scale):
            age, fvc = np.nan_to_num(scale.transform(rows[["age", "fvc"]])).T
            return rows.assign(age=age, fvc=fvc)

        columns = make_column_transformer(("passthrough", ["age", "fvc"]), (OneHotEncoder(), ["sex"]))
        expected = make_pipeline(columns, LogisticRegression(class_weight="balanced", tol=1e-8))
        expected.fit(standardise(training), training["label"] == "IPF")
        assert list(held_out["probability"]) == pytest.approx(
            expected.predict_proba(standardise(held_out))[:, 1], abs=1e-4
        )


@pytest.mark.slow
def test_the_report_describes_the_cohort_and_compares_the_arms(study):
    metrics = study.results.metrics
    report = (study.root / "out/report.html").read_text()
    age, sex, fvc = metrics["covariates"]["columns"]
    assert age["unit"] == "years"
    assert fvc["unit"] == "%"
    assert [age["by_class"]["IPF"][key] for key in ("missing", "least", "median", "most")] == [1, 58, 69, 74]
    assert sex["by_class"]["NSIP"]["counts"] == {"female": 4, "male": 2}
    assert "69 (66 to 71)" in report
    (primary,) = (row for row in metrics["comparisons"] if row["primary"])
    assert primary["first"]["arm"] == "clinical+slide"
    assert primary["second"]["arm"] == "clinical"
    assert {run["arm"]: run["case"]["auc"] for run in metrics["results"]}["clinical+slide"] == 1


@pytest.mark.slow
def test_the_model_and_its_export_predict_from_slides_and_covariates(study, tmp_path, run):
    assert "60.5" not in (study.model / "manifest.json").read_text()
    wsi_ipf.export(study.model, tmp_path / "sent")
    new = write_patch_cohort(tmp_path, 2, 1, "n", seed=1)
    status, output = run("predict", tmp_path / "sent", tmp_path / "n0-0.png", "-o", tmp_path / "scored")
    assert status == 2, output
    assert "age, sex, fvc" in output, output

    def predicted(model, *values):
        table = write_table(
            tmp_path / "values.csv", [("n0", *values), ("n1", "", "", "")], ("case", "age", "sex", "fvc")
        )
        return wsi_ipf.predict(model, new, tmp_path / "scored", covariates_from=table).cases

    old = predicted(study.model, "75", "m", "55")
    young = predicted(tmp_path / "sent", "45", "F", "0,9")
    assert old["probability"][1] == pytest.approx(young["probability"][1])
    assert old["probability"][0] > predicted(study.model, "45", "F", "90")["probability"][0]
    assert list(young["covariates_missing"]) == ["", "age, sex, fvc"]
    assert list(young["covariates_unusual"]) == ["fvc", ""]
    for values, cause in ((("60", "1", "70"), "knows female, male"), (("60", "m", "2.4 L"), "is in L")):
        with pytest.raises(wsi_ipf.InputError, match=cause):
            predicted(study.model, *values)
    predicted(study.model, "75", "m", "55")
    evaluated = wsi_ipf.evaluate(study.model, new, tmp_path / "tested", covariates_from=tmp_path / "values.csv")
    assert list(evaluated.cases["probability"]) == list(old["probability"])


@pytest.mark.slow
def test_a_store_finds_its_tables_columns_and_a_changed_value_is_noticed(tmp_path):
    table = with_columns(write_patch_cohort(tmp_path, 8, 1))
    store = wsi_ipf.tile(table, tmp_path / "store", size=32).store.path
    settings = SETTINGS | {"covariates": ["age"]}
    first = wsi_ipf.run_study(store, tmp_path / "out", **settings)
    with_columns(write_patch_cohort(tmp_path, 8, 1), [30, *AGES[1:]])
    second = wsi_ipf.run_study(store, tmp_path / "out", **settings)
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["covariates"]["columns"][0]["by_class"]["IPF"]["least"] == 30
    assert list(first.cases["probability"]) != list(second.cases["probability"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"covariates": []}, "clinical arms need columns"),
        ({"covariates": ["age", "dlco"]}, r"covariates dlco.*\n.*`Age \(years\)`, `<b>`, `Sex`"),
        ({"primary": "clinical"}, "must see slides"),
        ({"covariates": ["label"]}, "`label` is the label itself"),
        ({"covariates": ["path"]}, "12 different texts"),
    ],
)
def test_covariates_are_checked_before_anything_is_written(tmp_path, arguments, cause):
    with pytest.raises(wsi_ipf.InputError, match=cause):
        wsi_ipf.run_study(with_columns(write_patch_cohort(tmp_path, 12, 1)), tmp_path / "out", **SETTINGS | arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_slides_and_a_covariate_together_tell_four_diagnoses_apart(tmp_path):
    """Colour parts the diagnoses into two pairs, and age parts each pair."""
    names = ["IPF", "NSIP", "COP", "HP"]
    store = wsi_ipf.tile(write_patch_cohort(tmp_path, 24, 1), tmp_path / "store", size=32).store.path
    rows = [(f"p{n}", names[n % 4], 50 + n // 4 + 20 * (n % 4 // 2)) for n in range(24)]
    labels = write_table(tmp_path / "labels.csv", rows, ("case", "label", "age"))
    settings = SETTINGS | {"covariates": ["age"], "classes": names}
    results = wsi_ipf.run_study(store, tmp_path / "out", labels=labels, **settings)
    accuracy = (results.cases["call"] == results.cases["label"]).groupby(results.cases["arm"]).mean()
    assert accuracy["clinical+slide"] == 1, accuracy
    assert accuracy["clinical"] < 0.8, accuracy
    assert results.metrics["covariates"]["cases"] == dict.fromkeys(names, 6)

    predicted = wsi_ipf.predict(tmp_path / "out/model", store, tmp_path / "scored", covariates_from=labels).cases
    model = wsi_ipf.load_model(tmp_path / "out/model")
    features = model.features(wsi_ipf.Store.open(store).view(["p2"]).dataset()[0][0][None])
    expected = {name: predicted.set_index("case")[f"probability_{name}"]["p2"] for name in names}
    assert model.case_probabilities(features, {"age": 70}) == pytest.approx(expected, abs=1e-4)
