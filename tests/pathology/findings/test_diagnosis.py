"""The study's arm that diagnoses from the shares of findings."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from sample_findings import (
    FINDINGS_SETTINGS,
    write_outlined_cohort,
    write_outlined_slide,
    write_outlined_table,
    write_outlines,
)

import wsi_ipf
from wsi_ipf.core.digests import case_digest
from wsi_ipf.workflow.artifacts import Artifact

pytestmark = pytest.mark.slow

CASES = 12
ARM = FINDINGS_SETTINGS | {"arms": ["findings"], "input_px": 16}
ORDER = [0, 11, 1, 10, 2, 9, 3, 8, 4, 7, 5, 6]  # so that the outlined cases have both labels


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    """The cases with more fibrosis are IPF."""
    root = tmp_path_factory.mktemp("arm")
    # With no gap between the classes, a CPU's rounding would decide the order of the two cases at their border.
    widths = [*range(84, 126, 7), *range(184, 226, 7)]
    shapes = {f"c{n}": write_outlined_slide(root / f"c{n}.svs", n, widths[n]) for n in ORDER}
    table = write_outlined_table(root / "labelled.csv", shapes, 6, ["IPF" if n >= CASES / 2 else "NSIP" for n in ORDER])
    results = wsi_ipf.run_study(table, root / "out", **ARM)
    return SimpleNamespace(root=root, table=table, shapes=shapes, results=results, out=root / "out")


def test_it_diagnoses_and_says_which_findings_drove_that(diagnosed):
    metrics = diagnosed.results.metrics
    assert metrics["results"][0]["case"]["auc"] > 0.9
    rows = {row["finding"]: row for row in metrics["drivers"]["findings"]}
    assert rows["fibrosis"]["speaks_for"] == "IPF"
    assert rows["lung"]["speaks_for"] == "NSIP"
    assert rows["fibrosis"]["weight"] > rows["focus"]["weight"]
    assert rows["fibrosis"]["mean_share"] == pytest.approx({"IPF": 0.61, "NSIP": 0.30}, abs=0.04)
    assert "weighed most was <strong>" in (diagnosed.out / "report.html").read_text(encoding="utf-8")


def test_each_folds_findings_model_is_blind_to_its_held_out_cases(diagnosed):
    for fold, cases in diagnosed.results.cases.groupby("fold")["case"]:
        (path,) = diagnosed.out.glob(f"work/fold-{fold}/*-finder-{'[0-9a-f]' * 12}")
        shaped_by = Artifact.open(path).lineage.cases
        assert shaped_by
        assert shaped_by.isdisjoint(map(case_digest, cases))


def test_its_model_scores_new_slides_also_as_an_export(diagnosed, tmp_path):
    write_outlined_cohort(tmp_path / "new", 6, seed=50)
    slides = [tmp_path / "new" / name for name in ("c0.svs", "c5.svs")]
    scored = wsi_ipf.predict(diagnosed.out / "model", slides, tmp_path / "scored").cases
    assert list(scored["call"]) == ["NSIP", "IPF"]
    _, *cases = (tmp_path / "scored/report.html").read_text().split("<section>")
    mild, severe = (re.findall(r'<td>fibrosis</td><td>([\d.]+)%</td><td class="text">IPF', case) for case in cases)
    assert float(*mild or [0]) + 10 < float(*severe)
    assert all('class="evidence"' in case for case in cases)
    copy = wsi_ipf.export(diagnosed.out / "model", tmp_path / "copy")
    assert wsi_ipf.predict(copy, slides, tmp_path / "again").cases["probability"].equals(scored["probability"])


def test_it_takes_any_number_of_classes(diagnosed, tmp_path):
    labels = [("HP", "NSIP", "IPF")[n * 3 // CASES] for n in ORDER]
    table = write_outlined_table(diagnosed.root / "three.csv", diagnosed.shapes, 6, labels)
    results = wsi_ipf.run_study(table, tmp_path, classes=["IPF", "NSIP", "HP"], **ARM)
    speaks_for = {row["finding"]: row["speaks_for"] for row in results.metrics["drivers"]["findings"]}
    assert speaks_for["fibrosis"] == "IPF"
    assert speaks_for["lung"] == "HP"


def test_it_stays_at_chance_on_random_labels(diagnosed, tmp_path):
    rng = np.random.default_rng(0)
    aucs = []
    for _ in range(3):
        labels = list(rng.permutation(["IPF", "NSIP"] * (CASES // 2)))
        table = write_outlined_table(diagnosed.root / "random.csv", diagnosed.shapes, CASES, labels)
        results = wsi_ipf.run_study(table, tmp_path, **ARM)
        aucs.append(results.metrics["results"][0]["case"]["auc"])
        assert "may be luck" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert np.mean(aucs) < 0.7, aucs


def test_a_changed_outline_is_learned_by_the_rerun(diagnosed):
    renamed = [("scar" if name == "focus" else name, shape) for name, shape in diagnosed.shapes["c0"]]
    write_outlines(diagnosed.root / "labelled-c0.geojson", renamed)
    results = wsi_ipf.run_study(diagnosed.table, diagnosed.out, **ARM)
    rows = {row["finding"]: row for row in results.metrics["drivers"]["findings"]}
    assert rows["scar"]["mean_share"] == {"IPF": None, "NSIP": None}  # the fold that holds out c0 never saw it
    assert "<td>not measurable</td>" in (diagnosed.out / "report.html").read_text(encoding="utf-8")


def test_it_is_refused_without_outlines(diagnosed, tmp_path):
    table = write_outlined_table(diagnosed.root / "bare.csv", diagnosed.shapes, 0, ["IPF", "NSIP"] * 6)
    with pytest.raises(wsi_ipf.InputError, match="`findings` column"):
        wsi_ipf.run_study(table, tmp_path, **ARM)
