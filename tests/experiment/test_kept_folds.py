"""A rerun keeps each case's fold."""

from collections import Counter

import pytest

from wsi_ipf.experiment.folds import Folds, stratified_folds
from wsi_ipf.experiment.kept_folds import keep_earlier_folds

CLASSES = {f"c{number}": "AB"[number % 2] for number in range(41)}


def divide(folder, classes, seed=0, **options):
    fresh = Folds(stratified_folds(classes, 5, seed), "stratified", [])
    return keep_earlier_folds(fresh, classes, seed, folder, **options)


def test_a_corrected_label_or_a_removed_case_moves_nobody(tmp_path):
    first = divide(tmp_path, CLASSES)
    assert first == stratified_folds(CLASSES, 5, 0)
    assert divide(tmp_path, CLASSES | {"c0": "B"}) == first
    fewer = {case: name for case, name in CLASSES.items() if case != "c7"}
    assert divide(tmp_path, fewer).items() < first.items()
    assert divide(tmp_path, CLASSES) == first


@pytest.mark.parametrize("added", [1, 3, 12])
def test_new_cases_go_where_they_balance(tmp_path, added):
    first = divide(tmp_path, CLASSES)
    grown = CLASSES | {f"a{number}": "AAB"[number % 3] for number in range(added)}
    second = divide(tmp_path, grown)
    assert first.items() < second.items()
    for name in "AB":
        counts = Counter(fold for case, fold in second.items() if grown[case] == name).values()
        assert max(counts) - min(counts) <= 1


def test_another_seed_draws_afresh_and_the_first_can_be_returned_to(tmp_path):
    first = divide(tmp_path, CLASSES)
    corrected = CLASSES | {"c0": "B"}
    assert divide(tmp_path, corrected, seed=1) == stratified_folds(corrected, 5, 1)
    assert divide(tmp_path, corrected) == first


def test_labels_that_the_old_folds_do_not_spread_are_divided_afresh(tmp_path):
    by_fold = {case: "A" if fold == "1" else "B" for case, fold in divide(tmp_path, CLASSES).items()}
    assert divide(tmp_path, by_fold) == stratified_folds(by_fold, 5, 0)


def test_a_dry_run_and_given_folds_leave_no_record(tmp_path):
    divide(tmp_path, CLASSES, record=False)
    assert keep_earlier_folds(Folds({"c0": "x"}, "given", []), CLASSES, 0, tmp_path) == {"c0": "x"}
    assert not any(tmp_path.iterdir())
