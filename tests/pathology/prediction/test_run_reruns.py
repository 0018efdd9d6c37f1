"""A report keeps its own quality page: through a run that fails, and after it is moved to earlier-N."""

import json
import re
from urllib.parse import unquote

import numpy as np
import pytest
from sample_data import GLASS, write_small_slide, write_table

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.prediction import report as page
from wsi_ipf.pathology.prediction import run as prediction

pytestmark = pytest.mark.slow


def shown(folder):
    """Every file but the log and the store's parts, which are kept for the next try."""
    files = (path for path in folder.rglob("*") if path.is_file() and "parts" not in path.parts)
    return {path: path.read_bytes() for path in files if path.name != "run.log"}


def linked_files(report):
    links = re.findall(r'<a href="([^"#]+)"', report.read_text())
    return [report.parent / unquote(link) for link in links if link != "./"]  # that one is the viewer's


def quality_page_of(report):
    (path,) = (path for path in linked_files(report) if path.name == "quality.html")
    return path.read_text()


def test_a_slide_without_tissue_leaves_the_standing_results_alone(lab, tmp_path, run):
    wsi_ipf.predict(lab.model, lab.root / "new/new0.svs", tmp_path / "out")
    before = shown(tmp_path / "out")
    write_svs(tmp_path / "glass.svs", np.full((330, 400, 3), GLASS, np.uint8), 7.7)
    status, printed = run("predict", lab.model, tmp_path / "glass.svs", "-o", tmp_path / "out")
    assert status == 2
    assert "had too little tissue" in printed
    assert "quality.html" not in printed
    assert shown(tmp_path / "out") == before
    assert len(wsi_ipf.Store.open(tmp_path / "out/store").view().load()) == 12


def test_a_run_that_is_stopped_at_its_last_step_leaves_them_alone(lab, tmp_path, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    wsi_ipf.predict(lab.model, lab.root / "new/new0.svs", tmp_path)
    before = shown(tmp_path)
    monkeypatch.setattr(prediction, "write_prediction_report", stop)
    with pytest.raises(KeyboardInterrupt):
        wsi_ipf.predict(lab.model, lab.root / "new/new1.svs", tmp_path)
    assert shown(tmp_path) == before


def test_a_refused_evaluation_leaves_them_alone(lab, tmp_path):
    wsi_ipf.evaluate(lab.model, lab.new, tmp_path)
    before = shown(tmp_path)
    with pytest.raises(wsi_ipf.LeakError):
        wsi_ipf.evaluate(lab.model, lab.root / "s/cohort.csv", tmp_path)
    assert shown(tmp_path) == before


def test_each_report_links_to_the_quality_page_of_its_own_slides(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PICTURE_BYTES", 1)  # so that the maps are linked
    table = write_table(tmp_path / "t.csv", [("stored", "", write_small_slide(tmp_path / "stored.svs", 7))])
    store = wsi_ipf.tile(table, tmp_path / "other store", size=32).store.path
    out = tmp_path / "out"
    for given in (lab.root / "new/new0.svs", store, lab.root / "new/new1.svs"):
        wsi_ipf.predict(lab.model, given, out)
    for folder, name in ((out / "earlier-1", "new0"), (out / "earlier-2", "stored"), (out, "new1")):
        assert [path for path in linked_files(folder / "report.html") if not path.is_file()] == []
        quality = quality_page_of(folder / "report.html")
        assert re.findall(r'alt="The cells of (\w+)"', quality) == [name]
    (slide,) = json.loads((out / "earlier-1/overlays/viewer.json").read_text())["slides"]
    assert (out / "earlier-1" / slide["file"]["overview"]).is_file()
    assert len(list(out.glob("store/parts/*/part.json"))) == 1
