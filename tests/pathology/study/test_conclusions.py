"""The wording of a study's findings and warnings."""

import pytest

from wsi_ipf.pathology.report.summary import beats_chance, compare_with_chance
from wsi_ipf.pathology.study.conclusions import study_conclusions


def run_result(arm, auc):
    case = {"auc": auc, "accuracy": 0.75, "count": 12, "cases_in_auc": 12, "intervals": {"auc": [0.2, 1.0]}}
    return {"name": arm, "arm": arm, "backbone": "none", "case": case}


@pytest.mark.parametrize(
    ("colour_auc", "expected"),
    [
        (0.9, "Colour alone does as well as the main model or better (case AUC 0.90 against 0.80)"),
        (0.3, "whether the main model beats colour alone (case AUC 0.80 against 0.30)"),
    ],
)
def test_a_warning_about_a_control_gives_the_figures_in_the_order_of_their_names(colour_auc, expected):
    frozen = run_result("frozen", 0.8)
    colour = run_result("colour", colour_auc)
    metrics = {
        "results": [frozen, colour],
        "primary": {"arm": "frozen"},
        "model": frozen,
        "comparisons": [{"first": frozen, "second": colour, "primary": False, "reading": "cannot tell"}],
        **dict.fromkeys(("permutation_test", "site")),
    }
    (warning,) = study_conclusions(metrics)["warnings"]
    assert expected in warning


@pytest.mark.parametrize(
    ("low", "p", "said"),
    [
        (0.55, 0.01, "does better than chance"),
        (0.55, None, "does better than chance"),
        (0.45, 0.01, "borderline"),
        (0.55, 0.2, "borderline"),
        (0.45, 0.2, "cannot tell the model from chance"),
        (0.45, None, "cannot tell the model from chance"),
    ],
)
def test_the_interval_and_the_permutation_test_give_one_verdict(low, p, said):
    case = {"auc": 0.8, "intervals": {"auc": [low, 0.95]}}
    assert said in compare_with_chance(case, p)
    assert beats_chance(case, p) == ("better" in said)
