"""A run of findings that fails leaves every report with its own quality page."""

import shutil

import numpy as np
import pytest
from sample_data import GLASS, read_rows, write_table
from sample_findings import FINDINGS_SETTINGS, MPP

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs

pytestmark = pytest.mark.slow


@pytest.fixture
def glass(tmp_path):
    write_svs(tmp_path / "glass.svs", np.full((330, 400, 3), GLASS, np.uint8), MPP)
    return tmp_path / "glass.svs"


def test_a_prediction_replaces_the_quality_page_only_with_the_results(studied, glass, tmp_path):
    model = studied.out / "model"
    out = tmp_path / "out"
    wsi_ipf.predict_findings(model, studied.slides / "c4.svs", out)
    quality = (out / "store/quality.html").read_text()
    with pytest.raises(wsi_ipf.InputError, match="nothing to score"):
        wsi_ipf.predict_findings(model, glass, out)
    assert (out / "store/quality.html").read_text() == quality
    second = wsi_ipf.predict_findings(model, studied.slides / "c5.svs", out)
    assert second.cases.equals(wsi_ipf.predict_findings(model, studied.slides / "c5.svs", tmp_path / "fresh").cases)
    assert (out / "earlier-1/store/quality.html").read_text() == quality


def test_a_study_moves_its_report_aside_before_its_store_changes(studied, glass, tmp_path):
    lab = shutil.copytree(studied.out.parent, tmp_path / "lab")
    quality = (lab / "out/store/quality.html").read_text()
    rows = read_rows(lab / "slides/cohort.csv")
    rows[-1]["path"] = glass
    table = write_table(lab / "slides/cohort.csv", [row.values() for row in rows], rows[0].keys())
    with pytest.raises(wsi_ipf.InputError, match="gave no patches"):
        wsi_ipf.study_findings(table, lab / "out", **FINDINGS_SETTINGS)
    assert not (lab / "out/report.html").exists()
    assert (lab / "out/earlier-1/store/quality.html").read_text() == quality


def test_a_discovery_replaces_its_store_only_with_its_page(studied, glass, tmp_path):
    out = tmp_path / "out"
    wsi_ipf.discover_findings(studied.slides / "c4.svs", out, clusters=2, **FINDINGS_SETTINGS)
    before = {name: (out / name).read_text() for name in ("clusters.csv", "clusters.html", "store/quality.html")}
    for inputs in ([studied.slides / "c5.svs", glass], [glass]):
        with pytest.raises(wsi_ipf.InputError, match="gave no patches") as refused:
            wsi_ipf.discover_findings(inputs, out, clusters=2, **FINDINGS_SETTINGS)
        assert "--skip-failed" in str(refused.value)
        assert "quality.html" not in str(refused.value)
    assert {name: (out / name).read_text() for name in before} == before

    second = wsi_ipf.discover_findings(studied.slides / "c5.svs", out, clusters=2, **FINDINGS_SETTINGS)
    assert set(second.tables["tiles"]["slide"]) == {"c5"}
    assert [entry.name for entry in wsi_ipf.Store.open(out / "store").entries] == ["c5"]
    assert (out / "earlier-1/clusters.csv").read_text() == before["clusters.csv"]
