"""A new family and a new arm each take one file and one registration."""

import pytest
import toy_arm
import toy_family
from sample_data import TINY_SETTINGS, write_patch_cohort

import wsi_ipf
from gan.families import FAMILIES
from wsi_ipf.pathology.study.arms import ARMS


@pytest.mark.slow
def test_a_study_runs_with_a_toy_family_and_a_toy_arm(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(FAMILIES, "toy", toy_family.TOY)
    monkeypatch.setitem(ARMS, "toy", toy_arm.TOY)
    settings = TINY_SETTINGS | {"folds": 2, "generator": {"model": "toy", "resolution": 8, "images": 64}}
    settings["mil"] = {"epochs": 1, "min_steps": 20, "learning_rate": 3e-3}
    results = wsi_ipf.run_study(
        write_patch_cohort(tmp_path, 8), tmp_path / "out", reporter=wsi_ipf.Terminal(), **settings
    )
    assert "arms real, gan, toy" in capsys.readouterr().out
    assert {run["arm"]: run["case"]["auc"] for run in results.metrics["results"]}["toy"] == 1
    report = (tmp_path / "out/report.html").read_text()
    for said in ("attention over the tints", "Tint alone does as well", "gan minus toy", "Generators (toy, 8 px)"):
        assert said in report


def test_an_unknown_arm_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(wsi_ipf.InputError, match="no arm named gann; choose from real, gan, "):
        wsi_ipf.run_study(tmp_path / "cohort.csv", tmp_path / "out", arms=["real", "gann"])
