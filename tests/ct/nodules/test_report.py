"""The metrics of nodule detection and of ground glass."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from classify.detection import Froc, rate_per_scan
from classify.metrics import ConfusionMatrix
from wsi_ipf.ct.base.report import ReportContent
from wsi_ipf.ct.nodules.report import add_density_comparison


def test_the_papers_counts_give_its_f_score():
    counts = ConfusionMatrix(252, 41, 29, 271)
    assert counts.f_score == pytest.approx(0.87805, abs=1e-5)
    assert counts.precision == pytest.approx(0.8968, abs=1e-5)


def test_froc_by_hand():
    scores = np.array([0.9, 0.7, 0.3, np.nan, 0.8, 0.5, 0.4, 0.2])
    froc = Froc(scores, np.arange(8) < 4, np.arange(8) % 4, np.ones(4)).estimates()
    assert [estimate.value for estimate in froc.values()] == pytest.approx(
        [0.25, 0.5, 0.5, 0.75, 0.75, 0.75, 0.75, 4.25 / 7]
    )


def test_no_false_positive_in_few_scans_still_has_an_interval():
    assert rate_per_scan(np.zeros(4), np.ones(4)) == pytest.approx((0, 0, -np.log(0.025) / 4))


def test_metrics_against_density_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    content = ReportContent()
    targets = rng.random(120) < 0.2
    network = (rng.normal(0.3 + 0.4 * targets, 0.2)).round(1)
    hu = rng.normal(-300 - 300 * targets, 150)
    labels = np.where(targets, "ground glass", "solid")
    columns = {
        "case": np.arange(120) // 2,
        "label": labels,
        "ground_glass": network,
        "mean_hu": hu,
        "threshold_hu": -450,
    }
    add_density_comparison(pd.DataFrame(columns), content)
    for name, scores, predicted in (("network", network, network >= 0.5), ("mean density", -hu, hu <= -450)):
        actual = content.metrics["results"][name]
        even = np.where(targets, 1 / targets.sum(), 1 / np.sum(~targets))
        assert actual["auc"].value == pytest.approx(metrics.roc_auc_score(targets, scores))
        assert actual["f_score"].value == pytest.approx(metrics.f1_score(targets, predicted))
        assert actual["balanced_f_score"].value == pytest.approx(
            metrics.f1_score(targets, predicted, sample_weight=even)
        )
