"""`compare`, on tables and on folders of results."""

import json

import numpy as np
import pytest
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_table
from scipy.special import expit
from simulated_scores import PAPERS_GAIN, simulate_pairs, simulate_scores
from sklearn.metrics import roc_auc_score

import wsi_ipf
from classify.comparison import comparison_verdict
from wsi_ipf.workflow.artifacts import write_manifest

HEADER = ("case", "label", "probability", "fold")
TARGETS = PAPERS_GAIN.targets


def rows_of(scores):
    labels = np.where(TARGETS, "IPF", "NSIP")
    return [[f"P-{n:02}", *row] for n, row in enumerate(zip(labels, scores, PAPERS_GAIN.folds(), strict=True))]


@pytest.fixture
def tables(tmp_path):
    noise = np.random.default_rng(0).normal(size=24)
    return [
        write_table(tmp_path / f"{name}.csv", rows_of(expit(noise + signal * (TARGETS - 0.5))), HEADER)
        for name, signal in (("sharp", 3), ("blunt", 0.5))
    ]


@pytest.mark.slow
def test_tables_get_the_simulations_readings(tmp_path):
    comparisons = []
    for pair in simulate_scores(PAPERS_GAIN, 12)[0].swapaxes(0, 1):
        files = [write_table(tmp_path / f"{n}.csv", rows_of(arm), HEADER) for n, arm in enumerate(pair)]
        comparisons.append(wsi_ipf.compare(*files))
    readings = [comparison["reading"] for comparison in comparisons]
    assert readings == [comparison_verdict(pair.auc_difference()) for pair in simulate_pairs(PAPERS_GAIN, 12)]
    assert set(readings) == {"higher", "cannot tell"}
    for comparison in comparisons:
        assert comparison["auc"]["value"] == pytest.approx(comparison["first"]["auc"] - comparison["second"]["auc"])
        assert ("cases would show a gain" in comparison["finding"][0]) == (comparison["reading"] == "cannot tell")


@pytest.mark.slow
def test_the_command_writes_a_report_and_swapping_the_sides_swaps_the_reading(tables, tmp_path, run):
    status, output = run("compare", *tables, "-o", tmp_path / "out")
    assert status == 0, output
    assert "sharp separate the classes better than those of blunt" in output, output
    written = json.loads((tmp_path / "out/metrics.json").read_text())
    assert written["reading"] == "higher"
    assert wsi_ipf.compare(*tables[::-1])["reading"] == "lower"
    assert written["finding"][0] in (tmp_path / "out/report.html").read_text()
    assert list(read_rows(tmp_path / "out/cases.csv")[0]) == [
        "case",
        "label",
        "first_probability",
        "second_probability",
    ]


def test_row_order_spelling_and_a_decimal_comma_change_nothing(tables, tmp_path):
    lines = [
        "{fold};{case};{label};{probability}".format(**row).lower().replace("p-0", "p").replace(".", ",")
        for row in read_rows(tables[1])
    ]
    (tmp_path / "saved").mkdir()
    saved = tmp_path / "saved/blunt.csv"
    saved.write_text("\n".join(["Fold;Case;Label;Probability", *lines[::-1]]))
    clean = wsi_ipf.compare(*tables)
    comparison = wsi_ipf.compare(tables[0], saved)
    assert comparison["finding"] == clean["finding"]
    assert comparison["auc"] == clean["auc"]


def test_without_folds_the_auc_is_the_usual_one(tables):
    scores = [float(row["probability"]) for row in read_rows(tables[1])]
    write_table(tables[1], [row[:3] for row in rows_of(scores)], HEADER[:3])
    comparison = wsi_ipf.compare(*tables)
    assert comparison["second"]["auc"] == pytest.approx(roc_auc_score(TARGETS, scores))
    assert [warning[:23] for warning in comparison["warnings"]] == ["blunt: It has no `fold`"]


def test_leaving_one_out_gives_no_pairs_and_says_so(tables):
    write_table(tables[1], [[*row[:3], row[0]] for row in rows_of(TARGETS * 0.9)], HEADER)
    comparison = wsi_ipf.compare(*tables)
    assert comparison["reading"] == "cannot tell"
    assert "no fold holds two classes" in comparison["finding"][0]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        (0, "stranger", "only .*blunt.csv has stranger"),
        (0, "p 1", "case P-01 needs one row"),
        (1, "NSIP", "case P-00 is IPF in the first and NSIP in the second"),
        (1, "", "row 2 has no `label`"),
        (1, "N/A", "row 2: `label` is 'N/A'"),
        (2, "87", "row 2: a probability must lie between 0 and 1"),
        (2, "nan", "row 2: `probability` is 'nan'"),
        (3, "", "row 2 has no `fold`"),
    ],
)
def test_a_faulty_table_is_refused_with_its_row(column, cell, message, tables, tmp_path):
    rows = rows_of(np.linspace(0, 1, 24))
    rows[0][column] = cell
    with pytest.raises(wsi_ipf.InputError, match=message):
        wsi_ipf.compare(tables[0], write_table(tables[1], rows, HEADER), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_tiny_tied_and_lopsided_cohorts_get_a_reading_that_fits_its_interval(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(60):
        labels = ["IPF", "NSIP", *rng.choice(["IPF", "NSIP"], rng.integers(9))]
        for name in "ab":
            scores = rng.choice([0, 1, 0.5, 1e-300, 0.7][: rng.integers(1, 6)], len(labels))
            folds = rng.integers(rng.integers(1, 4), size=len(labels))
            write_table(tmp_path / f"{name}.csv", zip(range(len(labels)), labels, scores, folds, strict=True), HEADER)
        comparison = json.loads(json.dumps(wsi_ipf.compare(tmp_path / "a.csv", tmp_path / "b.csv"), allow_nan=False))
        auc = comparison["auc"] or {"low": -1, "high": 1}
        assert (comparison["reading"] == "cannot tell") == (auc["low"] <= 0 <= auc["high"]), comparison
        assert auc["low"] < auc["high"]


def test_an_absent_positive_label_is_refused(tables):
    with pytest.raises(wsi_ipf.InputError, match=r"no case is labelled UIP \(the labels are IPF, NSIP\)"):
        wsi_ipf.compare(*tables, positive="UIP")


@pytest.mark.slow
def test_studies_are_compared_as_their_own_reports_compare_arms(tmp_path):
    settings = TINY_SETTINGS | {"arms": ["colour", "count"], "folds": 2, "positive": "NSIP"}
    study = wsi_ipf.run_study(write_patch_cohort(tmp_path, 12), tmp_path / "study", **settings)
    (in_study,) = study.metrics["comparisons"]
    comparison = wsi_ipf.compare(study.path, study.path, arms=("colour", "count"))
    assert comparison["positive"] == "NSIP"
    assert comparison["reading"] == "higher"
    assert comparison["auc"] == in_study["auc"]
    assert any("Trial run" in warning for warning in comparison["warnings"])
    same = wsi_ipf.compare(study.path, study.path / "cases.csv")
    assert same["reading"] == "cannot tell"
    assert same["first"]["auc"] == 1
    with pytest.raises(wsi_ipf.InputError, match="probability of NSIP, not of IPF"):
        wsi_ipf.compare(study.path, study.path, positive="IPF")
    copy = tmp_path / "copy.csv"
    copy.write_bytes((study.path / "cases.csv").read_bytes())
    with pytest.raises(wsi_ipf.InputError, match="holds the arms colour, count; choose with --arms"):
        wsi_ipf.compare(study.path, copy)


@pytest.mark.parametrize(("p", "readings"), [(0.01, ["higher", "lower"]), (0.2, ["no conclusion"] * 2)])
def test_a_studys_main_model_wins_only_if_it_beats_chance(p, readings, tables, tmp_path):
    study = tmp_path / "study"
    study.mkdir()
    write_manifest(study, "study")
    rows = [[*row.values(), "frozen"] for row in read_rows(tables[0])]
    write_table(study / "cases.csv", rows, (*HEADER, "arm"))
    metrics = {"primary": {"arm": "frozen"}, "permutation_test": {"name": "frozen", "p": p}}
    (study / "metrics.json").write_text(json.dumps(metrics))
    comparisons = [wsi_ipf.compare(study, tables[1]), wsi_ipf.compare(tables[1], study)]
    assert [comparison["reading"] for comparison in comparisons] == readings
    assert ("does not clearly beat chance" in comparisons[0]["finding"][0]) == (p > 0.05)
