"""Placing labels in classes."""

import pytest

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
        assert classes.negative == expected
        assert problems == []
