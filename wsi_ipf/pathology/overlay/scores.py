"""A slide with its scores, its case's call, and the colour scale that every overlay uses."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from matplotlib import colormaps
from PIL import Image

from classify.metrics import THRESHOLD, predicted_classes
from wsi_ipf.core.arrays import Floats, Pixels
from wsi_ipf.experiment.labels import PROBABILITY_COLUMN, Classes
from wsi_ipf.experiment.results import SLIDES_DISAGREE, SLIDES_SCORED, WHY_LEFT_OUT
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.parts import OVERVIEW_IMAGE

CELL_COLUMNS = ["x", "y", "size"]


class CaseCall(NamedTuple):
    name: str  # of the class
    label: str
    wrong: bool  # never for a label that is none of the classes', such as `pending`

    @classmethod
    def from_probabilities(cls, classes: Classes, probabilities: Mapping[str, float], label: str) -> Self:
        """`probabilities` are those of `classes.columns`."""
        name = classes.names[int(predicted_classes(np.array([probabilities[name] for name in classes.columns])))]
        return cls(name, label, classes.includes(label) and classes.class_name(label) != name)

    @property
    def sentence(self) -> str:
        labelled = f", and is labelled {self.label}" if self.label else ""
        return f"The case is called {self.name}{labelled}{': ✗ a wrong call' if self.wrong else ''}."


def describe_call_rule(classes: Classes, model: str) -> str:
    if classes.is_multiclass:
        return f"Scored by {model}. The likeliest class is called."
    return f"Scored by {model}. The threshold is {THRESHOLD}: from there on, a case is called {classes.positive}."


@cache
def colour_scale() -> Pixels:
    """256 colours for 0 to 1. Viridis is readable with colour blindness; its purple end, too like H&E, is cut off."""
    return np.asarray(colormaps["viridis"](np.linspace(0.27, 1, 256), bytes=True))[:, :3]


def apply_colour_scale(probabilities: Floats) -> Pixels:
    return colour_scale()[np.rint(np.nan_to_num(probabilities) * 255).astype(np.uint8)]


def probability_map(
    patches: pd.DataFrame, shape: tuple[int, int], downsample: float, column: str = PROBABILITY_COLUMN
) -> Floats:
    """Each patch's score at its place: averaged where patches overlap, and NaN where there is none."""
    total, count = np.zeros(shape), np.zeros(shape, np.uint16)
    for x, y, size, probability in patches[[*CELL_COLUMNS, column]].itertuples(index=False):
        left, top, right, bottom = (round(edge / downsample) for edge in (x, y, x + size, y + size))
        total[top:bottom, left:right] += probability
        count[top:bottom, left:right] += 1
    return np.divide(total, count, out=np.full(shape, np.nan), where=count > 0)


@dataclass(frozen=True)
class StoredSlide:
    store: Store
    entry: Entry

    @property
    def facts(self) -> dict[str, Any]:
        return self.store.part_metadata(self.entry)

    def overview(self) -> Image.Image:
        with Image.open(self.store.folder(self.entry) / OVERVIEW_IMAGE) as image:
            return image.copy()


@dataclass(frozen=True)
class ScoredSlide(StoredSlide):
    classes: Classes
    case_probabilities: Mapping[str, float]  # of each of `classes.columns`
    probabilities: Mapping[str, float]  # the same, of this slide alone
    patches: pd.DataFrame  # those that were evaluated
    overlapping_patches: pd.DataFrame | None = None  # overlapping ones, which only smooth the map
    caveat: str = ""  # about this case

    @property
    def call(self) -> CaseCall:
        return CaseCall.from_probabilities(self.classes, self.case_probabilities, self.entry.label)

    @property
    def map_patches(self) -> pd.DataFrame:
        return self.patches if self.overlapping_patches is None else pd.concat([self.patches, self.overlapping_patches])


def case_caveat(case: Mapping[str, Any]) -> str:
    """Why a row of cases.csv is not to be taken at its word."""
    reasons = [f"Only {case[SLIDES_SCORED]}."] if case.get(WHY_LEFT_OUT) else []
    if (seen := case.get("seen_in_training", "no")) != "no":
        reasons.append(f"This case's {'images' if seen == 'content' else 'id'} shaped the model.")
    if case.get("far_from_training") == "yes":
        reasons.append("It lies far from the training patches, so do not trust its score.")
    if case.get(SLIDES_DISAGREE) == "yes":
        reasons.append("The slides of this case disagree.")
    if missing := case.get("covariates_missing"):
        reasons.append(f"The training cases' mean stands in for its {missing}.")
    if unusual := case.get("covariates_unusual"):
        reasons.append(f"Its {unusual} is far from the training cases', so check the value and its unit.")
    if doubt := case.get("covariates_in_doubt"):
        reasons.append(doubt)
    return " ".join(reasons)


def collect_scored_slides(
    store: Store,
    classes: Classes,
    cases: pd.DataFrame,
    slides: pd.DataFrame,
    patches: pd.DataFrame,
    overlapping_patches: pd.DataFrame | None = None,
) -> list[ScoredSlide]:
    by_slide = dict(iter(patches[patches["x"].notna()].groupby("slide")))
    overlapping = {} if overlapping_patches is None else dict(iter(overlapping_patches.groupby("slide")))
    rows = {row["case"]: row for row in cases.to_dict("records")}
    slide_rows = {row["slide"]: row for row in slides.to_dict("records")}
    return [
        ScoredSlide(
            store,
            entry,
            classes,
            {name: rows[entry.case][column] for name, column in classes.columns.items()},
            {name: slide_rows[entry.name][column] for name, column in classes.columns.items()},
            by_slide[entry.name],
            overlapping.get(entry.name),
            case_caveat(rows[entry.case]),
        )
        for entry in store.entries
        if entry.name in by_slide
    ]
