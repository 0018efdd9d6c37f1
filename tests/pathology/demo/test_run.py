"""The `demo` command, shortened. `make check-wheel` also runs this folder from a built wheel."""

import pandas as pd
import pytest
from sample_data import TINY_SETTINGS

from wsi_ipf.pathology.demo import run as demo

pytestmark = pytest.mark.slow


def test_the_demo_goes_on_without_weights_and_lights_up_the_fibrosis(offline, tmp_path, monkeypatch, run):
    monkeypatch.setattr(demo, "CASES_PER_LABEL", 2)
    monkeypatch.setattr(
        demo,
        "SETTINGS",
        demo.SETTINGS
        | {
            "folds": 2,
            "input_px": 32,
            "findings": {"input_px": 64},
            "synthetic_per_class": 32,
            "finetune": {"epochs": 1, "batch": 16},
            "generator": TINY_SETTINGS["generator"],
        },
    )
    status, text = run("demo", "-o", tmp_path)
    assert status == 0
    assert "goes on from random weights" in text
    report = (tmp_path / "report.html").read_text()
    assert "Drawn slides" in report
    assert "No ImageNet weights" in report
    fibrotic, spared, _ = demo.fibrosis_scores(
        pd.read_csv(tmp_path / "patches.csv").query("arm == 'gan'"), tmp_path / "slides"
    )
    assert fibrotic > spared + 0.2
    shares = pd.read_csv(tmp_path / "findings/slides.csv")["fibrosis_share"]
    assert list(shares) == pytest.approx([0.44, 0, 0.44, 0], abs=0.1)
    assert (tmp_path / "clusters/clusters.html").exists()
