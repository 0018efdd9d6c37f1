"""cohort split."""

from made import slide_cohort

from wsi_ipf.pathology.cohort.table import read_cohort


def test_split_holds_out_whole_cases_of_each_label(tmp_path, run):
    assert run("cohort", "split", slide_cohort(tmp_path / "slides", 10), "-o", tmp_path / "split")[0] == 0
    (train, problems), (test, _) = (read_cohort(tmp_path / "split" / name) for name in ("train.csv", "test.csv"))
    assert (len(train), problems, sorted(row.label for row in test)) == (8, [], ["IPF", "NSIP"])
    assert not {row.case for row in train} & {row.case for row in test}
