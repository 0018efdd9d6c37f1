"""What counts as another look at a cohort."""

import pytest
from sample_data import write_table

from wsi_ipf.experiment.looks import LookRecord, ScoreInputs

FIRST = ScoreInputs("model A", {"a": 1, "b": 2, "c": 3}, "stratified")
DROPPED = FIRST._replace(by_case={"a": 1, "b": 2})


def show(record, folder, cases, inputs):
    write_table(folder / "cases.csv", [(case, "IPF", 0.5) for case in cases], ("case", "label", "probability"))
    return record.after_look(folder, folder, (), None, inputs)


@pytest.mark.parametrize(
    ("inputs", "looks"),
    [
        (FIRST, 0),
        (DROPPED, 0),
        (DROPPED._replace(shared="model B"), 1),
        (DROPPED._replace(by_case={"a": 1, "b": 9}), 1),
        (DROPPED._replace(by_case={"x": 1, "y": 2}), 1),
        (DROPPED._replace(fold_method="given"), 1),
        (FIRST._replace(fold_method="given"), 1),
    ],
)
def test_a_changed_cohort_hides_no_other_change(inputs, looks, tmp_path):
    record = show(LookRecord(), tmp_path, "abc", FIRST)
    assert show(record, tmp_path, inputs.by_case, inputs).earlier_looks == looks


def test_a_changed_cohort_is_a_look_where_the_inputs_are_unknown(tmp_path):
    assert show(show(LookRecord(), tmp_path, "abc", None), tmp_path, "ab", None).earlier_looks == 1


def test_a_record_without_inputs_gains_no_look_from_the_same_scores(tmp_path):
    assert show(show(LookRecord(), tmp_path, "abc", None), tmp_path, "abc", FIRST).earlier_looks == 0
