"""An exported clinical model holds nothing that rests on fewer than five patients."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_table

import wsi_ipf
from wsi_ipf.pathology.classifiers.clinical import ClinicalModel, CovariateRegression, load_clinical_model
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.cohort.covariates import Covariate
from wsi_ipf.pathology.sharing.models import suppress_small_groups

COLUMNS = {
    "age": [71, 55, 66, 67, 62, 49, 74, 60, 58, 52, 69, 63],
    "comorbidity": ["HIV+", *["reflux"] * 5, *["diabetes"] * 6],
    "viral_load": [48213.5, *[""] * 11],
    "pack_years": [0, 0, 0, 37.25, *[0] * 8],
    "transplant": ["no"] * 10 + ["yes"] * 2,
}
SECRETS = ["HIV+", "viral_load", "48213", "pack_years", "transplant"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("rare")
    rows = read_rows(write_patch_cohort(root, 12, 1))
    rows = [(*row.values(), *values) for row, *values in zip(rows, *COLUMNS.values(), strict=True)]
    table = write_table(root / "cohort.csv", rows, ("case", "label", "path", *COLUMNS))
    settings = {"arms": ["clinical+slide"], "folds": 2, "tiling": {"size": 32}, "covariates": list(COLUMNS)}
    return wsi_ipf.run_study(table, root / "out", **TINY_SETTINGS | settings).path


def secrets_in(folder):
    content = b"".join(path.read_bytes() for path in folder.iterdir())
    return [secret for secret in SECRETS if secret.encode() in content]


@pytest.mark.slow
def test_rare_values_stay_behind_and_only_the_sender_is_told(study, tmp_path, run):
    assert secrets_in(study / "model") == SECRETS
    status, printed = run("export", study / "model", "-o", tmp_path / "sent")
    assert status == 0, printed
    assert "viral_load; pack_years; transplant; comorbidity: HIV+" in printed
    assert secrets_in(tmp_path / "sent") == []
    age, comorbidity = load_clinical_model(SavedModel.open(tmp_path / "sent")).regression.codings
    assert age.mean == pytest.approx(np.mean(COLUMNS["age"]))
    assert comorbidity.shares == pytest.approx({"diabetes": 6 / 11, "reflux": 5 / 11})

    new = write_patch_cohort(tmp_path / "new", 1, 1, "n", seed=1)
    values = write_table(tmp_path / "values.csv", [("n0", 66, "reflux")], ("case", "age", "comorbidity"))
    assert (
        wsi_ipf.predict(tmp_path / "sent", new, tmp_path / "scored", covariates_from=values).cases["call"][0] == "IPF"
    )


@pytest.mark.slow
def test_a_model_that_recorded_no_counts_is_exported_alike_from_its_study_and_refused_elsewhere(study, tmp_path):
    expected = load_clinical_model(SavedModel.open(wsi_ipf.export(study / "model", tmp_path / "expected")))
    model = shutil.copytree(study, tmp_path / "older") / "model"
    manifest = json.loads((model / "manifest.json").read_text())
    for coding in manifest["details"]["clinical"]["regression"]["codings"]:
        del coding["cases"]
    (model / "manifest.json").write_text(json.dumps(manifest))
    assert load_clinical_model(SavedModel.open(wsi_ipf.export(model, tmp_path / "sent"))) == expected
    with pytest.raises(wsi_ipf.InputError, match="does not record how many patients"):
        wsi_ipf.export(model.rename(tmp_path / "alone"), tmp_path / "refused")


def fitted(classes=2, **columns):
    cases = [str(number) for number in range(len(next(iter(columns.values()))))]
    covariates = [
        Covariate(name=name, numeric=isinstance(values[0], float), values=dict(zip(cases, values, strict=False)))
        for name, values in columns.items()
    ]
    targets = np.random.default_rng(0).permutation(len(cases)) % classes
    return ClinicalModel(regression=CovariateRegression.fit(covariates, cases, targets)), covariates, cases


@pytest.mark.parametrize("classes", [2, 3])
def test_patients_of_the_common_categories_keep_their_scores(classes):
    habits = ["never"] * 9 + ["former"] * 5 + ["pipe"] * 4 + ["snuff"]
    clinical, covariates, cases = fitted(classes, smoking=habits, hiv=["no"] * 18 + ["yes"])
    suppressed = suppress_small_groups(None, clinical)
    assert suppressed.covariates == ["hiv"]
    assert suppressed.categories == ["smoking: pipe", "smoking: snuff"]
    regression = suppressed.clinical.regression
    expected = clinical.regression.logits(covariates, cases[:14])
    np.testing.assert_allclose(regression.logits(covariates[:1], cases[:14]), expected, atol=1e-12)
    # The kept weights balance among themselves, so they leave no remainder that would be the rare ones'.
    np.testing.assert_allclose(np.array(regression.weights) @ [5 / 14, 9 / 14], 0, atol=1e-12)


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        ([1.0, 2.0, 3.0, 4.0], False),
        ([1.0, 2.0, 3.0, 4.0, 5.0], True),
        ([0.0] * 8 + [1.0] * 4, False),
        ([0.0] * 7 + [1.0] * 5, True),
        ([0.0] * 4 + [1.0] * 4, False),
    ],
)
def test_a_number_needs_five_patients_besides_those_of_its_usual_value(values, kept):
    clinical, _, _ = fitted(age=[float(age) for age in range(50, 62)], other=values)
    assert suppress_small_groups(None, clinical).covariates == ([] if kept else ["other"])


def test_a_model_with_nothing_left_is_refused():
    clinical, _, _ = fitted(hiv=["no"] * 11 + ["yes"])
    with pytest.raises(wsi_ipf.InputError, match="fewer than 5 patients"):
        suppress_small_groups(SimpleNamespace(path="model"), clinical)
