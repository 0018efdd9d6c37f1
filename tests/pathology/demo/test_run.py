"""The `demo` command, shortened. `make check-wheel` also runs this folder from a built wheel."""

import json

import pandas as pd
import pytest
from sample_data import TINY_SETTINGS

from wsi_ipf.pathology.demo import run as demo

pytestmark = pytest.mark.slow


def test_the_demo_goes_on_without_weights_and_lights_up_the_fibrosis(offline, tmp_path, monkeypatch, run):
    monkeypatch.setattr(demo, "CASES_PER_LABEL", 2)
    monkeypatch.setattr(demo, "STUDY_SETTINGS", demo.STUDY_SETTINGS | {"folds": 2, "input_px": 28})
    small = {"folds": 2, "findings": {"input_px": 64}, "generator": TINY_SETTINGS["generator"]}
    monkeypatch.setattr(demo, "QUICK_SETTINGS", demo.QUICK_SETTINGS | small)
    status, text = run("demo", "-o", tmp_path)
    assert status == 0
    assert "goes on from random weights" in text
    report = (tmp_path / "report.html").read_text()
    assert "Drawn slides" in report
    assert "No ImageNet weights" in report
    assert json.loads((tmp_path / "metrics.json").read_text())["primary"] == {"backbone": "dinov2-s", "arm": "frozen"}
    assert (tmp_path / "synthetic.png").exists()
    fibrotic, spared, _ = demo.fibrosis_scores(tmp_path)
    assert fibrotic > spared + 0.2
    shares = pd.read_csv(tmp_path / "findings/slides.csv")["fibrosis_share"]
    assert list(shares) == pytest.approx([0.44, 0, 0.44, 0], abs=0.1)
    assert (tmp_path / "clusters/clusters.html").exists()
