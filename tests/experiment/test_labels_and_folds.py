"""Placing labels in classes, and cases in folds."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wsi_ipf.experiment.folds import given_folds, stratified_folds
from wsi_ipf.experiment.labels import resolve_binary_classes


@pytest.mark.parametrize(
    ("labels", "negative", "exclude", "expected"),
    [
        (["ipf", "NSIP"], [], [], ("NSIP",)),
        (["IPF", "NSIP", "COP", "IPF?"], ["nsip", "COP"], ["IPF?"], ("COP", "NSIP")),
        (["IPF", "NSIP", "IPF?"], [], [], "place IPF?, NSIP"),
        (["IPF", "NSIP", "IPF?"], ["NSIP"], [], "place IPF?"),
        (["IPF", "NSIP", "IPF?"], [], ["NSIP"], "place IPF?"),
        (["IPF", "NSIP"], ["NSIP", "CPO"], [], "no case is labelled CPO"),
        (["IPF", "NSIP"], ["IPF", "NSIP"], [], "placed twice"),
        (["UIP", "NSIP"], [], [], "--positive"),
        (["IPF"], [], [], "add negative cases"),
    ],
)
def test_no_label_turns_negative_unnoticed(labels, negative, exclude, expected):
    classes, problems = resolve_binary_classes(labels, "IPF", negative, exclude)
    if isinstance(expected, str):
        assert expected in problems[0]
    else:
        assert (classes.negative, problems) == (expected, [])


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
    classes, table_folds = dict(zip("abcd", "PPNN", strict=True)), list(zip("abcd", "xyxy", strict=True))
    assert given_folds(classes, table_folds) == (dict(table_folds), [])
    assert "case a needs the same `fold`" in str(given_folds(classes, [*table_folds, ("a", "y")])[1][0])
