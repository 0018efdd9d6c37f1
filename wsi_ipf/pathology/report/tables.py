"""Tables of scores: of patches, slides and cases. `classes.columns` names their columns of probabilities."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from classify.metrics import THRESHOLD, called_classes
from wsi_ipf.core.arrays import Floats
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.results import SLIDES_DISAGREE
from wsi_ipf.pathology.store import View

if TYPE_CHECKING:
    from wsi_ipf.pathology.classifiers.trained import Scores

PLACE_COLUMNS = ["slide", "x", "y", "size"]
ROUNDING_ERROR = 1e-9  # of a probability


def patch_table(view: View, scores: "Scores", classes: Classes, **run: object) -> pd.DataFrame:
    table = pd.DataFrame([row[:6] for row in view.rows()], columns=["case", "label", *PLACE_COLUMNS], dtype=object)
    columns = _in_columns(scores.patches, classes)
    return table.assign(**columns, **run)[["case", "label", *columns, *run, *PLACE_COLUMNS]]


def case_table(view: View, scores: "Scores", classes: Classes, **run: object) -> pd.DataFrame:
    parts = view.by_case()
    table = pd.DataFrame({"case": list(parts), "label": [part.entries[0].label for part in parts.values()]})
    table = table.assign(**_in_columns(np.array([scores.cases[case] for case in parts]), classes))
    if classes.apart:
        table["call"] = called(table, classes)
    return table.assign(**run, patches=[len(part) for part in parts.values()])


def slide_table(view: View, scores: "Scores", classes: Classes, **run: object) -> pd.DataFrame:
    """Return a row for each image, with the score that its case would get if it had no other."""
    names = [(entry.case, entry.name) for entry in view.entries]
    table = pd.DataFrame(names, columns=["case", "slide"])
    table = table.assign(**_in_columns(np.array([scores.slides[name] for name in names]), classes))
    counts, labels = [entry.count for entry in view.entries], [entry.label for entry in view.entries]
    return table.assign(patches=counts, call=called(table, classes), label=labels, **run)


def whole_slides(slides: pd.DataFrame, view: View) -> pd.DataFrame:
    """Without the rows of ready-made patches, each of which is an image of its own."""
    return slides[slides["slide"].isin({entry.name for entry in view.entries if entry.kind == "slide"})]


def noting_disagreement(cases: pd.DataFrame, slides: pd.DataFrame) -> pd.DataFrame:
    """Where some case has several `whole_slides`, a column says whether the calls of each case's slides differ."""
    keys = [name for name in ("case", "repeat") if name in cases]
    if not slides.duplicated(keys).any():
        return cases
    different_calls = cases[keys].join(slides.groupby(keys)["call"].nunique(), on=keys)["call"]
    return cases.assign(**{SLIDES_DISAGREE: np.where(different_calls > 1, "yes", "no")})


def disagreeing(cases: pd.DataFrame) -> list[str]:
    return list(cases["case"][cases[SLIDES_DISAGREE] == "yes"]) if SLIDES_DISAGREE in cases else []


def by_class(table: pd.DataFrame, classes: Classes) -> pd.DataFrame:
    """A column of probabilities under each class's name, the negative one's too."""
    found = pd.DataFrame({name: table[column] for name, column in classes.columns.items()})
    if not classes.apart:
        found[classes.negative_name] = 1 - found[classes.positive]
    return found


def called(table: pd.DataFrame, classes: Classes) -> list[str]:
    numbers = called_classes(table[list(classes.columns.values())].to_numpy(float))
    return [classes.names[number] for number in numbers]


def _in_columns(probabilities: Floats, classes: Classes) -> dict[str, Floats]:
    # A model that knows nothing of a case gives 0.5, and no rounding error may decide its call or its rank.
    probabilities = np.where(np.abs(probabilities - THRESHOLD) < ROUNDING_ERROR, THRESHOLD, probabilities)
    return {column: probabilities[:, classes.names.index(name)] for name, column in classes.columns.items()}
