"""Dividing cases into folds."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wsi_ipf.experiment.folds import given_folds, site_folds, stratified_folds


@settings(derandomize=True, deadline=None)
@given(st.integers(5, 30), st.integers(5, 30), st.integers(2, 5), st.integers(0, 100))
def test_folds_are_stratified_and_even(positives, negatives, count, seed):
    classes = {str(n): "IPF" if n < positives else "NSIP" for n in range(positives + negatives)}
    folds = stratified_folds(classes, count, seed)
    assert folds == stratified_folds(dict(reversed(classes.items())), count, seed)
    for names in (["IPF"], ["NSIP"], ["IPF", "NSIP"]):
        sizes = Counter(folds[case] for case in classes if classes[case] in names)
        assert len(sizes) == count
        assert max(sizes.values()) - min(sizes.values()) <= 1


def test_the_users_folds_are_kept_and_checked():
    classes = dict(zip("abcd", "PPNN", strict=True))
    table_folds = list(zip("abcd", "xyxy", strict=True))
    assert given_folds(classes, table_folds) == (dict(table_folds), [])
    assert "case a needs the same `fold`" in str(given_folds(classes, [*table_folds, ("a", "y")])[1][0])


@pytest.mark.parametrize("cell", ["", "NaN", "n/a", "N.A", "None", "[Not Available]"])
def test_a_missing_value_is_no_fold(cell):
    case_folds = list(zip("abcde", ["1", "2", "1", "2", cell], strict=True))
    _, problems = given_folds(dict.fromkeys("abcde", "IPF"), case_folds)
    assert [str(problem).partition(" in all")[0] for problem in problems] == ["case e needs the same `fold`"]


def test_words_for_a_missing_value_are_no_site():
    sites = list(zip("abcd", ["North", "South", "[Not Available]", "unknown"], strict=True))
    _, problems = site_folds(dict.fromkeys("abcd", "IPF"), sites, 2)
    assert list(map(str, problems)) == [f"case {case} needs one `site` in all its rows" for case in "cd"]
