"""Labels and covariates from other tables: who is not joined, and what comes along with a column."""

import json
import os
from types import SimpleNamespace

import pytest
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_table

import wsi_ipf
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.cohort.table import CohortRow
from wsi_ipf.pathology.study.cohort import StoredCohort
from wsi_ipf.pathology.study.covariates import join_covariates

SETTINGS = TINY_SETTINGS | {"arms": ["frozen"], "folds": 2, "tiling": {"size": 32}}
LABELS = {f"p{n}": ("IPF", "NSIP")[n % 2] for n in range(10)}


def join_column(table, name="x", **options):
    rows = [CohortRow(table, case, label) for case, label in LABELS.items()]
    return join_covariates([name], [table], rows, Classes(positive="IPF", negative=("NSIP",)), **options)


def write_values(path, name="x", /, **columns):
    """Write a value for every case, and the other columns' cells for the first case alone."""
    rows = [(case, n % 3, *("" if n else cell for cell in columns.values())) for n, case in enumerate(LABELS)]
    return write_table(path, rows, ("case", name, *columns))


def test_many_cases_without_a_row_are_refused(tmp_path):
    rows = [(f"p{n}" if n > 2 else f"lung-{n}", n) for n in range(10)]
    with pytest.raises(
        wsi_ipf.InputError, match=r"no row for 3 of 10 cases \(p0, p1, p2\), and its ids such as 'lung-0'"
    ):
        join_column(write_table(tmp_path / "t.csv", rows, ("case", "x")))


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"seen_in_training": "content"}, r"learned from 1 case \(p0\)"),
        ({"Seen_In_Training": "id"}, r"learned from 1 case \(p0\)"),
        ({"seen_in_training": "no | content", "path": "a.svs"}, r"learned from 1 case \(p0\)"),
        ({"fold": "1", "arm": "frozen"}, "cross-validated on these cases"),
        ({"fold": "1", "note": "Learned from named clusters"}, "named on these cases"),
    ],
)
def test_a_column_that_these_cases_shaped_is_refused(tmp_path, columns, cause):
    with pytest.raises(wsi_ipf.LeakError, match=cause):
        join_column(write_values(tmp_path / "t.csv", "probability", **columns), "probability")


def test_a_shared_id_can_be_waived_and_the_clinics_own_columns_need_no_waiver(tmp_path):
    assert join_column(write_values(tmp_path / "t.csv", seen_in_training="id"), different_patients=True).covariates
    assert not join_column(
        write_values(tmp_path / "t.csv", "age", seen_in_training="content", path="a.svs"), "age"
    ).caveats


@pytest.mark.parametrize(
    ("name", "flag", "said"),
    [
        ("lung_ml", "truncated", "counts as missing for those whose lungs are truncated"),
        ("mean_hu", "truncated", "is used as it stands for those whose lungs are truncated"),
        ("lung_ml", "mask_in_doubt", "is used as it stands for those whose lung mask is in doubt"),
    ],
)
def test_a_scans_caveats_come_with_its_values(tmp_path, name, flag, said):
    (caveat,) = join_column(write_values(tmp_path / "t.csv", name, **{flag: "yes"}), name).caveats
    assert caveat.text_with_ids == f"The covariate {name} {said}: 1 case (p0)."


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Its labels leave out p10, and its CT table lacks p9 and comes from a model of phantoms."""
    root = tmp_path_factory.mktemp("joins")
    store = wsi_ipf.tile(write_patch_cohort(root, 11, 1), root / "store", size=32).store.path
    labels = write_table(root / "labels.csv", LABELS.items(), ("case", "label"))
    rows = [(f"p{n}", n % 3, "no" if n else "yes", "Trained on drawn phantoms") for n in range(9)]
    scans = write_table(root / "ct.csv", rows, ("case", "ila_score", "mask_in_doubt", "note"))
    settings = SETTINGS | {"covariates": ["ila_score"], "primary": "clinical+slide"}
    results = wsi_ipf.run_study(store, root / "out", labels=labels, covariates_from=scans, **settings)
    return SimpleNamespace(root=root, store=store, results=results)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run.log", "report.html", "metrics.json"])
def test_the_cases_that_were_not_joined_are_named(study, name):
    text = (study.results.path / name).read_text()
    assert "labels.csv does not list them: 1 case (p10)" in text
    assert "No row in ct.csv, so the mean stands in for ila_score: 1 case (p9)" in text
    assert "lung mask is in doubt: 1 case (p0)" in text


@pytest.mark.slow
def test_the_tables_name_them_too_and_the_model_does_not(study):
    out = study.results.path
    reasons = {row["case"]: row["left_out"] for row in read_rows(out / "cases.csv") if row["left_out"]}
    assert reasons == {
        "p9": "No row in ct.csv, so the mean stands in for ila_score.",
        "p10": "p10-0.png: labels.csv has no row for its case.",
    }
    assert all("2 cases not joined" in row["caveat"] for row in read_rows(out / "results.csv"))
    assert "labels.csv has no row" in (out / "store/quality.html").read_text()
    for name in ("model_card.html", "evidence.json"):
        assert "(p" not in (out / "model" / name).read_text().replace("(p =", "").replace("(prefers", "")


@pytest.mark.slow
def test_a_columns_caveat_keys_reach_the_results_and_the_model(study):
    assert "phantom" in study.results.caveat_keys
    assert "phantom" in json.loads((study.results.path / "model/manifest.json").read_text())["settings"]["marks"]


@pytest.mark.slow
def test_caveat_keys_are_found_beside_a_table_of_results(study):
    assert set(join_column(study.results.path / "cases.csv", "patches").caveat_keys) == set(study.results.caveat_keys)


@pytest.mark.slow
def test_evaluate_refuses_a_covariate_that_its_cases_shaped(study, tmp_path):
    rows = [("n0", 1, "content"), ("n1", 2, "no")]
    scans = write_table(tmp_path / "ct.csv", rows, ("case", "ila_score", "seen_in_training"))
    new = write_patch_cohort(tmp_path, 2, 1, "n", seed=1)
    with pytest.raises(wsi_ipf.LeakError, match=r"learned from 1 case \(n0\)"):
        wsi_ipf.evaluate(study.results.path / "model", new, tmp_path / "out", covariates_from=scans)


@pytest.mark.slow
def test_no_conclusion_is_drawn_against_a_clinic_whose_cells_are_mostly_empty(tmp_path):
    rows = [
        (*row.values(), 60 + n % 3 if n < 6 else "")
        for n, row in enumerate(read_rows(write_patch_cohort(tmp_path, 40, 1)))
    ]
    table = write_table(tmp_path / "cohort.csv", rows, ("case", "label", "path", "age"))
    metrics = wsi_ipf.run_study(table, tmp_path / "out", covariates=["age"], **SETTINGS).metrics
    assert metrics["comparisons"][0]["auc"]["low"] > 0
    assert metrics["comparisons"][0]["reading"] == "no conclusion"
    assert "many cases have no clinical data" in metrics["finding"][1]


@pytest.mark.slow
def test_labels_whose_ids_fail_to_meet_are_refused_and_a_subset_is_not(study, tmp_path):
    rows = [(case if n < 6 else f"lung-{n}", label) for n, (case, label) in enumerate(LABELS.items())]
    with pytest.raises(wsi_ipf.InputError, match=r"lists 4 cases \(lung-6, .*correct its ids"):
        StoredCohort.open(study.store, write_table(tmp_path / "labels.csv", rows, ("case", "label")))
    subset = write_table(tmp_path / "l.csv", rows[:4], ("case", "label"))
    assert len(StoredCohort.open(study.store, subset).entries) == 4


def labels_in(store):
    return {entry.case: entry.label for entry in StoredCohort.open(store, None).entries}


def test_a_second_question_follows_a_corrected_label_and_id(tmp_path):
    table = write_patch_cohort(tmp_path, 6, 1)
    wsi_ipf.tile_study(table, tmp_path / "first", **SETTINGS)
    rows = [list(row.values()) for row in read_rows(table)]
    rows[0][1] = "NSIP"
    rows[5][0] = "p3"
    write_table(table, rows)
    second = wsi_ipf.tile_study(tmp_path / "first", tmp_path / "second", **SETTINGS).store
    assert sorted((entry.case, entry.label) for entry in second.entries) == sorted(tuple(row[:2]) for row in rows)
    assert "was corrected since" in (tmp_path / "second/run.log").read_text()

    os.utime(tmp_path / "first/store/manifest.json")  # as when it is copied, so that neither is known to be right
    with pytest.raises(wsi_ipf.InputError, match=r"has other labels than .* for 1 case \(p0\)"):
        labels_in(tmp_path / "first/store")


def test_labels_from_another_table_are_not_undone_by_the_cohort_table(tmp_path):
    table = write_patch_cohort(tmp_path, 10, 1)
    reviewed = LABELS | {"p0": "NSIP"}
    store = wsi_ipf.tile(table, tmp_path / "store", size=32).store.path
    labels = write_table(tmp_path / "labels.csv", reviewed.items(), ("case", "label"))
    second = wsi_ipf.tile_study(store, tmp_path / "second", labels=labels, **SETTINGS).store.path
    os.utime(table)
    assert labels_in(second) == reviewed


def test_a_store_that_does_not_say_where_its_labels_came_from_follows_no_table(tmp_path):
    table = write_patch_cohort(tmp_path, 10, 1)
    store = wsi_ipf.tile(table, tmp_path / "store", size=32).store.path
    labels = write_table(tmp_path / "labels.csv", (LABELS | {"p0": "NSIP"}).items(), ("case", "label"))
    second = wsi_ipf.tile_study(store, tmp_path / "second", labels=labels, **SETTINGS).store.path
    manifest = json.loads((second / "manifest.json").read_text())
    for entry in manifest["details"]["entries"]:
        del entry["labels_from"]  # as earlier releases wrote it
    (second / "manifest.json").write_text(json.dumps(manifest))
    later = (second / "manifest.json").stat().st_mtime + 1
    os.utime(table, (later, later))
    with pytest.raises(wsi_ipf.InputError, match="Give --labels"):
        labels_in(second)


def test_a_score_that_was_pasted_under_another_name_is_refused(tmp_path):
    with pytest.raises(wsi_ipf.LeakError):
        join_column(write_values(tmp_path / "t.csv", "ai_score", seen_in_training="content", path="a.svs"), "ai_score")


@pytest.mark.slow
def test_caveats_of_new_cases_reach_predict_and_evaluate(study, tmp_path):
    rows = [("n0", 1, "yes", "Drawn slides"), ("n1", 2, "no", "Drawn slides")]
    scans = write_table(tmp_path / "ct.csv", rows, ("case", "ila_score", "mask_in_doubt", "note"))
    model = study.results.path / "model"
    new = write_patch_cohort(tmp_path, 2, 1, "n", seed=1)
    evaluated = wsi_ipf.evaluate(model, new, tmp_path / "evaluated", covariates_from=scans)
    assert "drawn" in evaluated.caveat_keys
    assert "lung mask is in doubt: 1 case (n0)" in " ".join(evaluated.metrics["warnings"])
    wsi_ipf.predict(model, new, tmp_path / "scored", covariates_from=scans)
    doubted, _ = read_rows(tmp_path / "scored/cases.csv")
    assert "lung mask is in doubt" in doubted["covariates_in_doubt"]
    assert "Drawn slides" in doubted["note"]
