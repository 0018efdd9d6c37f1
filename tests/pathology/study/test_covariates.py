"""Covariates against the classes, and cohorts whose labels mean nothing."""

import numpy as np
import pytest
from PIL import Image
from sample_data import TINY_SETTINGS, stain_texture, write_table
from timm.models import register_model
from torch import nn

import wsi_ipf
from classify.metrics import roc_auc
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.cohort.covariates import Covariate
from wsi_ipf.pathology.cohort.table import CohortRow
from wsi_ipf.pathology.study.covariates import baseline_table, covariate_warnings, join_covariates

LABELS = {f"p{index}": ("IPF", "NSIP", "IPF", "COP")[index % 4] for index in range(16)}


@pytest.mark.parametrize(
    "recoded",
    [{"IPF": 1, "NSIP": 0, "COP": 0}, {"IPF": "yes", "NSIP": "N", "COP": "no"}, {"IPF": 7, "NSIP": 3, "COP": 5}],
)
def test_the_label_in_other_words_is_refused(tmp_path, recoded):
    table = write_table(tmp_path / "t.csv", [(case, recoded[label]) for case, label in LABELS.items()], ("case", "mdt"))
    rows = [CohortRow(tmp_path, case, label) for case, label in LABELS.items()]
    with pytest.raises(wsi_ipf.InputError, match="`mdt` is the label itself"):
        join_covariates(["mdt"], [table], rows, Classes(positive="IPF", negative=("COP", "NSIP")))


@pytest.mark.parametrize(
    ("values", "doubt"),
    [
        ([n + 100 * (n % 2) for n in range(16)], "without one mistake"),
        ([*range(60, 75), 680], "far from all the others"),
        ([n if n % 2 or n < 4 else None for n in range(16)], "missing far more often for IPF"),
        ([1] * 16, "same for every case"),
        (range(16), None),
    ],
)
def test_doubtful_columns_are_named_in_the_report(values, doubt):
    known = {case: float(value) for case, value in zip(LABELS, values, strict=True) if value is not None}
    class_of = {case: label if label == "IPF" else "other" for case, label in LABELS.items()}
    warnings = covariate_warnings([Covariate(name="x", numeric=True, values=known)], class_of)
    assert [doubt in warning for warning in warnings] == ([True] if doubt else [])


def test_a_number_with_two_values_is_counted():
    sex = Covariate(name="sex", numeric=True, values={"a": 1.0, "b": 0.0, "c": 1.0})
    (column,) = baseline_table([sex], {"IPF": ["a", "c"], "NSIP": ["b", "d"]})["columns"]
    assert column["by_class"]["NSIP"] == {"missing": 1, "counts": {"0": 1, "1": 0}}


@register_model
def wide_lab_net(**arguments):
    return nn.Sequential(nn.Conv2d(3, 128, 8, stride=8), nn.ReLU(), nn.Flatten())


@pytest.mark.slow
def test_random_labels_stay_at_chance_with_covariates_a_store_and_an_own_network(tmp_path):
    """Both the patches and the covariates are rich enough to learn every training case by heart."""
    rng = np.random.default_rng(0)
    cases = [f"p{n}" for n in range(90)]
    names = [f"x{n}" for n in range(40)]
    for index, case in enumerate(cases):
        Image.fromarray(stain_texture(32, 32, index, grain=4)).save(tmp_path / f"{case}.png")
    table = write_table(tmp_path / "c.csv", [(case, f"{case}.png") for case in cases], ("case", "path"))
    store = wsi_ipf.tile(table, tmp_path / "store", size=32).store
    values = np.where(rng.random((90, 40)) < 0.1, np.nan, rng.normal(size=(90, 40))).round(4)
    groups = rng.choice(list("abcdefgh"), 90)
    aucs = []
    settings = TINY_SETTINGS | {
        "arms": ["frozen"],
        "backbones": ["wide_lab_net"],
        "folds": 2,
        "covariates": ["group", *names],
    }
    for labels in rng.permuted([["IPF", "NSIP"] * 45] * 3, axis=1):
        rows = zip(cases, labels, groups, *values.T, strict=True)
        sheet = write_table(tmp_path / "labels.csv", rows, ("case", "label", "group", *names))
        results = wsi_ipf.run_study(store.path, tmp_path / "out", labels=sheet, **settings)
        aucs.append([run["case"]["auc"] for run in results.metrics["results"]])
    # One cross-validated AUC of 90 cases has a std of about 0.08, so this is three standard errors of the mean.
    assert np.mean(aucs, 0) == pytest.approx([0.5] * 3, abs=0.14), aucs
    seen = wsi_ipf.predict(tmp_path / "out/model", store.path, tmp_path / "seen").cases.set_index("case")
    assert roc_auc(labels == "IPF", seen["probability"][cases].to_numpy(), np.zeros(90)) > 0.9
