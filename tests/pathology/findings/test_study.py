"""Learning findings from outlines, and mapping them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
from result_checks import assert_ready_for_a_paper
from sample_data import GLASS, PINK, read_rows, tissue_on_glass, write_table
from sample_findings import (
    FINDINGS_SETTINGS,
    MPP,
    TISSUE_BOX,
    true_shares,
    write_outlined_slide,
    write_outlined_table,
    write_outlines,
)

import wsi_ipf
from wsi_ipf.core.digests import case_digest
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.slides.annotations import AnnotationFrame, read_annotations
from wsi_ipf.workflow.artifacts import Artifact

pytestmark = pytest.mark.slow

TISSUE_MM2 = TISSUE_BOX[2] * TISSUE_BOX[3] * (MPP / 1000) ** 2


def test_every_slide_gets_its_shares_and_areas(studied):
    slides = pd.read_csv(studied.out / "slides.csv").set_index("case")
    names = ("fibrosis", "focus", "lung")
    assert list(slides.columns) == ["slide", *(f"{name}_{unit}" for unit in ("share", "mm2") for name in names)]
    for case, shapes in studied.shapes.items():
        for name, share in true_shares(shapes).items():
            assert slides.loc[case, f"{name}_share"] == pytest.approx(share, abs=0.03), (case, name)
            assert slides.loc[case, f"{name}_mm2"] == pytest.approx(share * TISSUE_MM2, abs=0.03 * TISSUE_MM2)


def test_foci_smaller_than_a_patch_are_mapped_where_they_are(studied):
    regions = read_annotations(studied.out / "overlays/c5.geojson", AnnotationFrame(460, 330))
    (mapped,) = (region.shape for region in regions if region.classes[0] == "focus")
    foci = shapely.union_all([shape for name, shape in studied.shapes["c5"] if name == "focus"])
    assert mapped.intersection(foci).area / mapped.union(foci).area > 0.6


def test_no_case_is_mapped_by_a_model_that_it_shaped(studied):
    mapped = []
    for maps in studied.out.glob("work/*/findings-maps-*"):
        artifact = Artifact.open(maps)
        mapped += artifact.settings["cases"]
        assert artifact.lineage.cases
        assert artifact.lineage.cases.isdisjoint(artifact.settings["cases"])
    assert sorted(mapped) == sorted(map(case_digest, studied.shapes))


def test_a_rerun_changes_nothing(studied):
    before = (studied.out / "report.html").stat().st_mtime_ns
    again = wsi_ipf.study_findings(studied.table, studied.out, **FINDINGS_SETTINGS)
    assert again.metrics == studied.results.metrics
    assert (studied.out / "report.html").stat().st_mtime_ns == before


def test_predict_gives_the_studys_shares_and_marks_training_cases(studied, tmp_path, run):
    slides = [studied.slides / name for name in ("c0.svs", "c5.svs")]
    status, output = run("findings", "predict", studied.out / "model", *slides, "-o", tmp_path)
    assert status == 0, output
    cases = pd.read_csv(tmp_path / "cases.csv").set_index("case")
    assert list(cases["seen_in_training"]) == ["content", "no"]
    known = studied.results.cases.set_index("case").filter(like="_share")
    np.testing.assert_allclose(cases.loc["c5", known.columns].to_numpy(float), known.loc["c5"], atol=0.002)


def test_predict_maps_no_glass_and_warns_of_unfamiliar_tissue(studied, tmp_path):
    pieces = tissue_on_glass(460, 330, (70, 70, 280, 180), 9, PINK, grain=3)
    pieces[:, 170:200] = GLASS
    write_svs(tmp_path / "pieces.svs", pieces, MPP)
    write_svs(tmp_path / "brown.svs", tissue_on_glass(460, 330, TISSUE_BOX, 9, (150, 100, 60), grain=3), MPP)
    rows = [("known", studied.slides / "c5.svs"), ("mixed", studied.slides / "c4.svs"), ("mixed", "brown.svs")]
    table = write_table(tmp_path / "new.csv", [*rows, ("pieces", "pieces.svs")], ("case", "path"))
    results = wsi_ipf.predict_findings(studied.out / "model", table, tmp_path / "out")

    regions = read_annotations(tmp_path / "out/overlays/pieces.geojson", AnnotationFrame(460, 330))
    mapped = shapely.union_all([region.shape for region in regions])
    tissue = shapely.box(70, 70, 350, 250) - shapely.box(170, 0, 200, 330)
    assert mapped.difference(tissue.buffer(2, join_style="mitre")).area == 0  # half a cell
    cases = results.cases.set_index("case")
    assert cases.filter(like="_mm2").loc["pieces"].sum() == pytest.approx(tissue.area * (MPP / 1000) ** 2, rel=0.05)

    assert list(cases["far_from_training"][["known", "mixed"]]) == ["no", "yes"]
    far_slides = results.slides.set_index("slide")["far_from_training"]
    assert list(far_slides[["c4", "brown"]]) == ["no", "yes"]
    report = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "Unfamiliar tissue: mixed" in report
    assert "agree with the outlines" in report


def test_an_export_keeps_no_training_patch_and_says_that_it_cannot_warn(studied, tmp_path):
    copy = wsi_ipf.export(studied.out / "model", tmp_path / "copy")
    assert not (copy / "familiar.safetensors").exists()
    results = wsi_ipf.predict_findings(copy, studied.slides / "c5.svs", tmp_path / "out")
    assert list(results.cases["far_from_training"]) == ["unknown"]
    assert "cannot tell whether tissue is unfamiliar" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_finding_that_one_case_has_is_not_measurable_there(studied, tmp_path):
    shapes = dict(studied.shapes)
    shapes["c0"] = [("cyst" if name == "fibrosis" else name, shape) for name, shape in shapes["c0"]]
    out = shutil.copytree(studied.out, tmp_path / "out")
    cohort = write_outlined_table(studied.slides / "cyst.csv", shapes)
    results = wsi_ipf.study_findings(cohort, out, **FINDINGS_SETTINGS)
    for table in ("cases.csv", "slides.csv"):
        rows = {row["case"]: row for row in read_rows(out / table)}
        assert [rows["c0"][column] for column in ("cyst_share", "cyst_mm2", "not_measurable")] == ["", "", "cyst"]
        assert rows["c5"]["not_measurable"] == ""  # the final model learned it
    on_map = json.loads((out / "overlays/viewer.json").read_text())["slides"][0]
    assert on_map["amounts"][0] == "not measurable"
    assert "Not measurable here: cyst" in on_map["caveat"]
    assert results.metrics["by_finding"]["cyst"]["dice"] is None
    assert "cyst is not measurable in the 1 case" in " ".join(results.metrics["warnings"])
    assert "<td>not measurable</td>" in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("kept", "unoutlined"),
    [
        (lambda shapes: shapes[1:], "other"),
        (lambda shapes: shapes[2:], "other"),
        (lambda s: [("lung", shapely.box(300, 64, 384, 256)), ("fibrosis", shapely.box(64, 64, 120, 256)), *s[2:]], ""),
    ],
    ids=["all but the lung", "foci alone", "examples of each"],
)
def test_unoutlined_tissue_is_a_finding_only_if_it_is_like_no_outline(studied, tmp_path, kept, unoutlined):
    table = write_outlined_table(
        studied.slides / f"{tmp_path.name}.csv", {case: kept(shapes) for case, shapes in studied.shapes.items()}
    )
    shutil.copytree(studied.out, tmp_path / "out")
    row = wsi_ipf.study_findings(table, tmp_path / "out", **FINDINGS_SETTINGS).cases.iloc[-1]
    assert ("other_share" in row) == bool(unoutlined)
    for name in {name for name, _ in kept(studied.shapes["c5"])}:
        assert row[f"{name}_share"] == pytest.approx(true_shares(studied.shapes["c5"])[name], abs=0.04)


def test_outlines_with_random_classes_stay_at_chance(studied, tmp_path):
    rng = np.random.default_rng(0)
    cells = [shapely.box(x, y, x + 32, y + 32) for x in range(64, 384, 32) for y in range(64, 256, 32)]
    shapes = {case: list(zip(rng.permutation(["a", "b"] * 30), cells, strict=True)) for case in studied.shapes}
    shutil.copytree(studied.out, tmp_path / "out")
    results = wsi_ipf.study_findings(
        write_outlined_table(studied.slides / "random.csv", shapes, 6), tmp_path / "out", **FINDINGS_SETTINGS
    )
    accuracy = results.metrics["accuracy"]
    assert accuracy["low"] < 0.5 < accuracy["high"]
    assert accuracy["value"] == pytest.approx(0.5, abs=0.08)


def test_what_the_outlines_cannot_show_is_said(studied, tmp_path):
    examples = [("lung", shapely.box(350, 64, 384, 256)), ("fibrosis", shapely.box(64, 64, 100, 256))]
    shapes = dict.fromkeys(studied.shapes, (*examples, ("speck", shapely.box(200, 200, 202, 202))))
    shapes["c3"] = [("lung", shapely.box(400, 280, 450, 320))]  # on glass
    shutil.copytree(studied.out, tmp_path / "out")
    table = write_outlined_table(studied.slides / "few.csv", shapes)
    settings = FINDINGS_SETTINGS | {"findings": {"unoutlined": "unknown"}}
    metrics = wsi_ipf.study_findings(table, tmp_path / "out", **settings).metrics
    assert metrics["measured_share"] == pytest.approx(3 / 4 * 70 / 320, abs=0.02)
    assert metrics["by_finding"]["lung"]["largest_share_error"] < 0.05
    assert metrics["by_finding"]["lung"]["largest_possible_share_error"] > 0.5 * (1 - 70 / 320)
    warnings = " ".join(metrics["warnings"])
    for text in ("c3: its outlines miss", "speck was not learned", "part alone"):
        assert text in warnings
    table = write_outlined_table(studied.slides / "lung.csv", dict.fromkeys(studied.shapes, examples[:1]))
    with pytest.raises(wsi_ipf.InputError, match="all tissue would be called that"):
        wsi_ipf.study_findings(table, tmp_path / "out", **settings)


def test_a_map_that_the_run_would_replace_is_no_outline(studied, tmp_path):
    rows = [(c, studied.slides / f"{c}.svs", studied.out / f"overlays/{c}.geojson") for c in ("c0", "c1")]
    table = write_table(tmp_path / "cohort.csv", rows, ("case", "path", "findings"))
    with pytest.raises(wsi_ipf.InputError, match="replaced by this run's own map"):
        wsi_ipf.study_findings(table, studied.out, **FINDINGS_SETTINGS)


def test_one_outlined_case_cannot_be_validated(studied, tmp_path):
    with pytest.raises(wsi_ipf.InputError, match="outlines for 1 case"):
        wsi_ipf.study_findings(
            write_outlined_table(studied.slides / "one.csv", studied.shapes, 1), tmp_path, **FINDINGS_SETTINGS
        )


def test_names_stay_text_in_pages_and_spreadsheets(tmp_path):
    renamed = {"lung": "=1+1", "fibrosis": "<b>_$x$", "focus": "Fócus"}
    shapes = {
        f"c{n}": [(renamed[k], s) for k, s in write_outlined_slide(tmp_path / f"c{n}.svs", n, 99)] for n in range(2)
    }
    wsi_ipf.study_findings(write_outlined_table(tmp_path / "cohort.csv", shapes), tmp_path / "out", **FINDINGS_SETTINGS)
    assert "'=1+1_share" in pd.read_csv(tmp_path / "out/slides.csv")
    assert "<b>" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_results_csv_has_each_findings_agreement(studied):
    rows = assert_ready_for_a_paper(studied.out)
    assert {row["group"] for row in rows} == {"", *studied.results.metrics["by_finding"]}


@pytest.mark.parametrize(
    ("folds", "settings", "cause"),
    [("121", {"site_folds": True}, "remove it, or drop --site-folds"), (("", "", "1"), {}, "empty for every case")],
)
def test_a_fold_column_is_never_passed_over(studied, tmp_path, folds, settings, cause):
    outlines = tmp_path / write_outlines(tmp_path / "a.geojson", studied.shapes["c0"])
    rows = [(f"c{n}", studied.slides / f"c{n}.svs", outlines if n < 2 else "", n, folds[n]) for n in range(3)]
    table = write_table(tmp_path / "cohort.csv", rows, ("case", "path", "findings", "site", "fold"))
    with pytest.raises(wsi_ipf.InputError, match=cause):
        wsi_ipf.study_findings(table, tmp_path / "out", **FINDINGS_SETTINGS | settings)
