"""The reasons not to take a case's call at its word, as the report's opening groups them."""

from collections.abc import Mapping
from typing import Any

from wsi_ipf.experiment.marks import Mark
from wsi_ipf.experiment.results import SLIDES_DISAGREE, WHY_LEFT_OUT

ALL_IS_WELL = ("", "no", "unknown")
# By the column of the table of cases that raises each.
WARNINGS = {
    "far_from_training": Mark(
        "Unlike the training cases", "Do not trust such a score: the stain, the scanner or the tissue differs."
    ),
    "seen_in_training": Mark(
        "Seen in training",
        "The model learned from the same images, or from a case with the same id, so a right call proves nothing.",
    ),
    SLIDES_DISAGREE: Mark("Slides disagree", "A case is called by all its patches together."),
    WHY_LEFT_OUT: Mark("Partly scored", "The call rests on the slides that could be scored."),
    "covariates_missing": Mark("Clinical values missing", "The training cases' mean stands in for them."),
    "covariates_unusual": Mark("Unusual clinical values", "Check each value and its unit."),
    "covariates_in_doubt": Mark(
        "Clinical values in doubt", "The table that they come from gives a reason; see cases.csv."
    ),
}


def warnings_of(case: Mapping[str, Any]) -> list[Mark]:
    return [warning for column, warning in WARNINGS.items() if case.get(column, "") not in ALL_IS_WELL]
