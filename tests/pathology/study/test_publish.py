"""A report stays small however many slides there are."""

import html
import re
from urllib.parse import unquote

import pytest
from sample_data import TINY_SETTINGS, read_rows, write_slide_cohort, write_table

import wsi_ipf
from wsi_ipf.pathology.report import page as overlays

pytestmark = pytest.mark.slow


def test_past_its_budget_a_report_shows_the_worst_case_and_links_to_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(overlays, "BUDGET_BYTES", 1)
    rows = read_rows(write_slide_cohort(tmp_path, 4))
    for row in rows:
        row["path"] = (tmp_path / row["path"]).rename(tmp_path / f"{row['case']} #1 & 50%.svs").name
    table = write_table(tmp_path / "cohort.csv", [row.values() for row in rows])
    results = wsi_ipf.run_study(table, tmp_path / "out", **TINY_SETTINGS, arms=["frozen"], folds=2)
    page = (results.path / "report.html").read_text()
    cases = results.cases
    worst = cases["case"][(cases["probability"] - (cases["label"] == "IPF")).abs().idxmax()]
    assert re.findall(r'alt="Probability map of (s\d)', page) == [worst]
    links = [unquote(html.unescape(link)) for link in re.findall(r'href="(overlays/[^"#]*)"', page)]
    assert [(results.path / link).is_file() for link in links] == [True] * 3, links
