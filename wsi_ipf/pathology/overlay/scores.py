"""A slide with its scores, its case's call, and the colour scale that every overlay uses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image

from classify.metrics import THRESHOLD, predicted_classes
from wsi_ipf.core.arrays import Pixels
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.results import SLIDES_DISAGREE, SLIDES_SCORED, WHY_LEFT_OUT
from wsi_ipf.pathology.store import Entry, Store, View
from wsi_ipf.pathology.store.parts import OVERVIEW_IMAGE
from wsi_ipf.pathology.store.section import section_coverage

if TYPE_CHECKING:
    from wsi_ipf.pathology.classifiers.tokens import SlideKey, TokenLogits, TokenReader

CELL_COLUMNS = ["x", "y", "size"]  # a patch's place, in the slide's full-resolution pixels
TILE_PX = 256  # the side of a pyramid's tiles, in OME-TIFF files and in the viewer


@dataclass(frozen=True)
class StoredSlide:
    """A slide that has been tiled into a store."""

    store: Store
    entry: Entry

    @property
    def facts(self) -> dict[str, Any]:
        """The metadata that tiling recorded, such as `width`, `height`, `mpp`, `scenes` and `regions`."""
        return self.store.part_metadata(self.entry)

    def overview(self) -> Image.Image:
        """Read the small picture of the whole slide that tiling saved."""
        with Image.open(self.store.folder(self.entry) / OVERVIEW_IMAGE) as image:
            return image.copy()


@dataclass(frozen=True)
class ScoredSlide(StoredSlide):
    """A stored slide with a model's probabilities for it.

    Attributes:
        classes: What the model tells apart.
        case_probabilities: The probability of each class in `classes.columns`, for the slide's whole case.
        probabilities: Those of this slide alone.
        patches: The rows of the patches that were evaluated.
        overlapping_patches: The rows of further patches between those, which only smooth the map.
        caveat: Why this case's score is not to be taken at its word, or "".
        read_tokens: Gives the logits within the evaluated patches. Without it, the map shows whole patches.
        overlapping_tokens: The logits within the overlapping patches.
    """

    classes: Classes
    case_probabilities: Mapping[str, float]
    probabilities: Mapping[str, float]
    patches: pd.DataFrame
    overlapping_patches: pd.DataFrame | None = None
    caveat: str = ""
    read_tokens: "TokenReader | None" = None
    overlapping_tokens: "TokenLogits | None" = None

    @property
    def call(self) -> "CaseCall":
        """The call of the slide's case."""
        return CaseCall.from_probabilities(self.classes, self.case_probabilities, self.entry.label)

    @property
    def map_patches(self) -> pd.DataFrame:
        """The rows of all patches that the map shows, with the evaluated ones first."""
        if self.overlapping_patches is None:
            return self.patches
        return pd.concat([self.patches, self.overlapping_patches])

    @cached_property
    def coverage(self) -> NDArray[np.float32]:
        """The share of each evaluated patch that lies in the section."""
        return section_coverage(View(self.store, [self.entry]), 1).ravel()

    def without_overlap(self) -> Self:
        """Return the slide with its evaluated patches alone."""
        return replace(self, overlapping_patches=None, overlapping_tokens=None)


def collect_scored_slides(
    store: Store,
    classes: Classes,
    cases: pd.DataFrame,
    slides: pd.DataFrame,
    patches: pd.DataFrame,
    tokens: Mapping[str, "TokenReader"],
    overlapping_patches: pd.DataFrame | None = None,
    overlapping_tokens: Mapping["SlideKey", "TokenLogits"] | None = None,
) -> list[ScoredSlide]:
    """Join one model's tables of scores to the store's slides, in the store's order.

    Ready-made patches have no place on a slide, and are left out.

    Args:
        store: The store that was scored.
        classes: What the model tells apart.
        cases: A table with one row for each case.
        slides: A table with one row for each slide.
        patches: A table with one row for each evaluated patch.
        tokens: The reader of each slide's token logits, by its name, if the model gave any.
        overlapping_patches: A table of further patches that only smooth the maps.
        overlapping_tokens: The logits within those further patches.
    """
    patches_by_slide = dict(iter(patches[patches["x"].notna()].groupby("slide")))
    overlapping = {} if overlapping_patches is None else dict(iter(overlapping_patches.groupby("slide")))
    case_rows = {row["case"]: row for row in cases.to_dict("records")}
    slide_rows = {row["slide"]: row for row in slides.to_dict("records")}
    return [
        ScoredSlide(
            store,
            entry,
            classes,
            case_probabilities={name: case_rows[entry.case][column] for name, column in classes.columns.items()},
            probabilities={name: slide_rows[entry.name][column] for name, column in classes.columns.items()},
            patches=patches_by_slide[entry.name],
            overlapping_patches=overlapping.get(entry.name),
            caveat=case_caveat(case_rows[entry.case]),
            read_tokens=tokens.get(entry.name),
            overlapping_tokens=(overlapping_tokens or {}).get((entry.case, entry.name)),
        )
        for entry in store.entries
        if entry.name in patches_by_slide
    ]


class CaseCall(NamedTuple):
    """What a case was called, in the words that the figures and the viewer share.

    Attributes:
        name: The class that was called.
        label: The case's label, or "" if it has none.
        wrong: Whether the label belongs to another class. A label of no class, such as `pending`, is never wrong.
    """

    name: str
    label: str
    wrong: bool

    @classmethod
    def from_probabilities(cls, classes: Classes, probabilities: Mapping[str, float], label: str) -> Self:
        """Call a case from its probability of each class in `classes.columns`."""
        scores = np.array([probabilities[name] for name in classes.columns])
        name = classes.names[int(predicted_classes(scores))]
        wrong = classes.includes(label) and classes.class_name(label) != name
        return cls(name, label, wrong)

    @property
    def sentence(self) -> str:
        """The call and the label, as a sentence for the reader."""
        labelled = f", and is labelled {self.label}" if self.label else ""
        wrong = ": ✗ a wrong call" if self.wrong else ""
        return f"The case is called {self.name}{labelled}{wrong}."


def describe_call_rule(classes: Classes, model: str) -> str:
    """Return two sentences that name the model, and say how its probabilities become a call."""
    if classes.is_multiclass:
        return f"Scored by {model}. The likeliest class is called."
    return f"Scored by {model}. The threshold is {THRESHOLD}: from there on, a case is called {classes.positive}."


def case_caveat(case: Mapping[str, Any]) -> str:
    """Return the reasons why a row of cases.csv is not to be taken at its word, or "" if there are none."""
    reasons = []
    if case.get(WHY_LEFT_OUT):
        reasons.append(f"Only {case[SLIDES_SCORED]}.")  # such as "Only 1 of 2 slides scored."
    seen = case.get("seen_in_training", "no")
    if seen != "no":
        reasons.append(f"This case's {'images' if seen == 'content' else 'id'} shaped the model.")
    if case.get("far_from_training") == "yes":
        reasons.append("It lies far from the training patches, so do not trust its score.")
    if case.get("few_patches") == "yes":
        reasons.append("Its call rests on very few patches.")
    if case.get("other_stain") == "yes":
        reasons.append("Its stain differs from the training cases'.")
    if case.get(SLIDES_DISAGREE) == "yes":
        reasons.append("The slides of this case disagree.")
    if missing := case.get("covariates_missing"):
        reasons.append(f"The training cases' mean stands in for its {missing}.")
    if unusual := case.get("covariates_unusual"):
        reasons.append(f"Its {unusual} is far from the training cases', so check the value and its unit.")
    if doubt := case.get("covariates_in_doubt"):
        reasons.append(doubt)
    return " ".join(reasons)


@cache
def colour_scale() -> Pixels:
    """Return the colours of the probabilities from 0 to 1, as 256 x 3 uint8.

    They are those of viridis, which is readable with colour blindness. Its purple end is too like H&E, and is cut off.
    """
    return np.asarray(colormaps["viridis"](np.linspace(0.27, 1, 256), bytes=True))[:, :3]


def apply_colour_scale(probabilities: NDArray[np.floating[Any]]) -> Pixels:
    """Return each probability's RGB colour along a new last axis. NaN gets the colour of 0."""
    indices = np.rint(np.nan_to_num(probabilities) * 255).astype(np.uint8)
    return colour_scale()[indices]
