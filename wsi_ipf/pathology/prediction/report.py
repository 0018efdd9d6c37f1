"""The report of `predict`: one file that explains each case, and stays small enough to mail."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from wsi_ipf.core.arrays import Floats, Pixels
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.caveats import ResultCaveat
from wsi_ipf.experiment.pages import image_data_url, render_page
from wsi_ipf.experiment.publisher import Publisher
from wsi_ipf.experiment.results import REPORT_HTML, SLIDES_DISAGREE, WHY_LEFT_OUT
from wsi_ipf.pathology.classifiers.card import card_metrics, model_caveats, model_template_values
from wsi_ipf.pathology.classifiers.predictor import Predictor, Scores
from wsi_ipf.pathology.overlay.scores import CaseCall, StoredSlide, case_caveat
from wsi_ipf.pathology.prediction.covariates import ClinicalValues
from wsi_ipf.pathology.prediction.explain import (
    FindingShare,
    LogOddsTerm,
    PatchAttributor,
    PatchContribution,
    PatchContributions,
    clinical_terms,
    finding_shares,
    patch_contributions,
    patch_weights,
)
from wsi_ipf.pathology.prediction.neighbours import TrainingPatches
from wsi_ipf.pathology.report.page import overlays_by_case
from wsi_ipf.pathology.report.tables import whole_slide_rows
from wsi_ipf.pathology.store import Entry, Store, View
from wsi_ipf.pathology.store.cases import CaseCoverage
from wsi_ipf.pathology.store.quality import quality_page_link

ALL_IS_WELL = ("", "no", "unknown")
# By the column of the table of cases that raises each.
CASE_WARNINGS = {
    "far_from_training": ResultCaveat(
        "Unlike the training cases", "Do not trust such a score: the stain, the scanner or the tissue differs."
    ),
    "seen_in_training": ResultCaveat(
        "Seen in training",
        "The model learned from the same images, or from a case with the same id, so a right call proves nothing.",
    ),
    SLIDES_DISAGREE: ResultCaveat("Slides disagree", "A case is called by all its patches together."),
    WHY_LEFT_OUT: ResultCaveat("Partly scored", "The call rests on the slides that could be scored."),
    "covariates_missing": ResultCaveat("Clinical values missing", "The training cases' mean stands in for them."),
    "covariates_unusual": ResultCaveat("Unusual clinical values", "Check each value and its unit."),
    "covariates_in_doubt": ResultCaveat(
        "Clinical values in doubt", "The table that they come from gives a reason; see cases.csv."
    ),
}

ORANGE, BLUE = (230, 97, 0), (0, 114, 178)  # they are told apart with any colour blindness
OPACITY = 0.7
FAINTEST_SCALE = 1.0  # in log odds, so that evidence which hardly moves a score stays pale
LOCATOR_PX, LEAST_BOX_PX, NUMBER_PX = 380, 6, 17

PICTURE_BYTES, PATCH_BYTES = 8_500_000, 5_500_000  # the overlays get what the patches leave


def case_warnings(case: Mapping[str, Any]) -> list[ResultCaveat]:
    return [warning for column, warning in CASE_WARNINGS.items() if case.get(column, "") not in ALL_IS_WELL]


def patch_picture(pixels: Pixels, side: int) -> str:
    return image_data_url(_sized(pixels, side), "jpeg")


def evidence_picture(pixels: Pixels, evidence: Floats, side: int) -> str:
    """Orange above 0, and blue below. It lies over grey, so that the stain shifts no colour."""
    strength = (evidence / max(FAINTEST_SCALE, np.abs(evidence).max())).astype(np.float32)
    spread = np.asarray(Image.fromarray(strength).resize((side, side), Image.Resampling.NEAREST))[..., None]
    grey, opacity = np.asarray(_sized(pixels, side).convert("L"))[..., None], OPACITY * np.abs(spread)
    tinted = (1 - opacity) * grey + opacity * np.where(spread > 0, ORANGE, BLUE)
    return image_data_url(Image.fromarray(tinted.round().astype(np.uint8)), "jpeg")


def _sized(pixels: Pixels, side: int) -> Image.Image:
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.LANCZOS)


def locator_picture(slide: StoredSlide, boxes: Mapping[int, tuple[int, int, int]]) -> str:
    """The slide with numbered boxes, each given by its x, y and size in the slide's own pixels."""
    overview = slide.overview().convert("RGB")
    zoom = LOCATOR_PX / max(overview.size)
    picture = overview.resize([max(1, round(zoom * side)) for side in overview.size], Image.Resampling.LANCZOS)
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(NUMBER_PX)
    for number, box in boxes.items():
        x, y, size = (value * zoom / slide.facts["overview_downsample"] for value in box)
        size = max(size, LEAST_BOX_PX)
        draw.rectangle((x, y, x + size, y + size), outline="black", width=2)
        inside = y < NUMBER_PX or size > NUMBER_PX
        corner = x + 3, y if inside else y - NUMBER_PX - 2
        draw.text(corner, str(number), "black", font, stroke_width=2, stroke_fill="white")
    return image_data_url(picture, "jpeg")


class PictureDetail(NamedTuple):
    side: int  # of a patch's picture
    alike: int  # training patches under each


@dataclass
class PatchExplanation:
    vote: PatchContribution
    view: View  # of it alone
    probabilities: Floats  # of each class, from its tissue alone
    weight: float  # its share in the case's score
    findings: list[FindingShare]
    picture: str | None = None
    evidence: str | None = None
    alike: list[tuple[Entry, str]] = field(default_factory=list)

    @property
    def slide(self) -> Entry:
        return self.view.entries[0]

    @property
    def box(self) -> tuple[int, int, int] | None:
        """Its x, y and size. A ready-made patch has no place."""
        row = next(self.view.rows())
        if row.x is None or row.y is None or row.size is None:
            return None
        return row.x, row.y, row.size


@dataclass(eq=False)
class CaseExplanation:
    row: Mapping[str, Any]  # of the table of cases
    view: View
    probabilities: Floats
    call: int
    rival: int  # the next likeliest class
    wrong: bool  # by the label that it came with, if any
    call_is_orange: bool  # of two classes, the negative one is blue, as on the slide's map
    votes: PatchContributions | None  # None where no patch counts for more than another
    patches: list[PatchExplanation]
    findings: list[FindingShare]
    terms: dict[str, list[LogOddsTerm]]  # of a clinical model, against each other class
    locators: dict[str, str] = field(default_factory=dict)  # by slide

    @property
    def name(self) -> str:
        return self.row["case"]

    @property
    def caveat(self) -> str:
        return case_caveat(self.row)

    @property
    def warnings(self) -> list[ResultCaveat]:
        return case_warnings(self.row)

    @property
    def picture_bytes(self) -> int:
        own = [picture for patch in self.patches for picture in (patch.picture, patch.evidence) if picture]
        alike = [picture for patch in self.patches for _, picture in patch.alike]
        return sum(map(len, [*own, *alike, *self.locators.values()]))


class Explainer:
    """`scores` are those of the tissue alone, before any clinical `values`."""

    def __init__(
        self, trained: Predictor, store: Store, scores: Scores, values: ClinicalValues, training: TrainingPatches | None
    ) -> None:
        self._trained, self._store, self._scores, self._values, self._training = (
            trained,
            store,
            scores,
            values,
            training,
        )
        view = store.view()
        self.looker = PatchAttributor(trained, view)
        self._parts, self._final = view.by_case(), values.combine_with_scores(scores).cases
        self._owners = np.array(view.per_patch(lambda entry: entry.case))

    @property
    def patches_decide(self) -> bool:
        clinical = self._values.clinical
        return self._trained.head.sees_tissue and not (clinical and clinical.slide_weight == 0)

    def described(self, row: Mapping[str, Any]) -> CaseExplanation:
        """Without pictures, which take time."""
        case, scores = row["case"], self._scores
        view, final, of_patches = self._parts[case], self._final[case], scores.patches[self._owners == case]
        classes = self._trained.model.job.classes
        call, is_orange = classes.names.index(row["call"]), classes.is_multiclass or row["call"] == classes.positive
        wrong = CaseCall.from_probabilities(
            classes, {name: row[column] for name, column in classes.columns.items()}, row["label"]
        ).wrong
        rival = next(int(number) for number in np.argsort(-final, kind="stable") if number != call)
        weights = patch_weights(scores, case, len(view))
        votes = patch_contributions(of_patches, weights, call) if self.patches_decide else None

        def findings(patches: int | slice) -> list[FindingShare]:
            return finding_shares(self._trained, scores.squares[case][patches]) if scores.squares else []

        patches = [
            PatchExplanation(
                vote, view.take([number := vote.number]), of_patches[number], weights[number], findings(number)
            )
            for vote in (votes.strongest if votes else ())
        ]
        terms = {
            name: clinical_terms(self._values, case, scores.cases[case], call, other)
            for other, name in enumerate(classes.names)
            if self._values.clinical and other != call
        }
        return CaseExplanation(
            row, view, final, call, rival, wrong, is_orange, votes, patches, findings(slice(None)), terms
        )

    def illustrate(self, case: CaseExplanation, detail: PictureDetail) -> None:
        boxes: dict[str, dict[int, tuple[int, int, int]]] = defaultdict(dict)
        for number, patch in enumerate(case.patches, 1):
            if box := patch.box:
                boxes[patch.slide.name][number] = box
            if not self._trained.model.training.features:
                self._illustrate_patch(case, patch, detail)
        slides = (StoredSlide(self._store, entry) for entry in case.view.entries if entry.name in boxes)
        case.locators = {slide.entry.name: locator_picture(slide, boxes[slide.entry.name]) for slide in slides}

    def _illustrate_patch(self, case: CaseExplanation, patch: PatchExplanation, detail: PictureDetail) -> None:
        squares = self._scores.squares[case.name][patch.vote.number] if self._scores.squares else None
        (pixels,), look = patch.view.patches(), self.looker.at(patch.view, case.call, patch.vote.rival, squares)
        patch.picture = patch_picture(pixels, detail.side)
        if look.evidence is not None:
            patch.evidence = evidence_picture(pixels, look.evidence * (1 if case.call_is_orange else -1), detail.side)
        if look.features is not None:
            patch.alike = self._alike(look.features, detail)

    def _alike(self, features: Tensor, detail: PictureDetail) -> list[tuple[Entry, str]]:
        try:
            found = self._training.nearest(features, detail.alike) if self._training else []
        except InputError:  # a damaged training store must not cost the scores; the page says that it is unread
            return []
        return [(entry, patch_picture(pixels, detail.side)) for entry, pixels in found]


FEW_CASES, OF_FEW, OF_MANY = 12, PictureDetail(side=224, alike=2), PictureDetail(side=144, alike=1)


@dataclass(frozen=True)
class Prediction:
    trained: Predictor
    store: Store
    scores: Scores  # of the tissue alone
    values: ClinicalValues
    tables: Mapping[str, pd.DataFrame]
    overlays: Sequence[Path]


def write_prediction_report(publisher: Publisher, predicted: Prediction, training: TrainingPatches | str) -> None:
    """`training` may be the sentence that says why no training patches can be shown."""
    model, view, tables = predicted.trained.model, predicted.store.view(), predicted.tables
    searched = None if isinstance(training, str) else training
    explainer = Explainer(predicted.trained, predicted.store, predicted.scores, predicted.values, searched)
    cases = [explainer.described(row) for row in tables["cases"].to_dict("records") if row["patches"]]
    doubtful_first = sorted(cases, key=_certainty)
    detail, spent, illustrated = OF_FEW if len(cases) <= FEW_CASES else OF_MANY, 0, set()
    with publisher.reporter.track(f"Explaining {pluralise(len(cases), 'case')}") as update:
        for case in doubtful_first:
            if spent < PATCH_BYTES:
                explainer.illustrate(case, detail)
                illustrated.add(case.name)
                spent += case.picture_bytes
            update(len(illustrated), len(cases))
    evidence = card_metrics(model)
    render_page(
        "prediction.html",
        publisher.stage / REPORT_HTML,
        classes=model.job.classes,
        caveat_keys=predicted.values.marks_with([*model_caveats(model), *(evidence["marks"] if evidence else ())]),
        evidence=evidence,
        cases=cases,
        warned={
            mark: own for mark in CASE_WARNINGS.values() if (own := [case for case in cases if mark in case.warnings])
        },
        illustrated=illustrated,
        coverage=CaseCoverage(predicted.store),
        slides={case: own.to_dict("records") for case, own in whole_slide_rows(tables["slides"], view).groupby("case")},
        overlays=overlays_by_case(
            view, predicted.overlays, [case.name for case in doubtful_first], PICTURE_BYTES - spent
        ),
        quality=quality_page_link(predicted.store, publisher.folder),
        orange=ORANGE,
        blue=BLUE,
        method=explainer.looker.method,
        searched=searched,
        why_no_training=None if searched else training,
        **model_template_values(model),
    )


def _certainty(case: CaseExplanation) -> tuple[bool, float]:
    return not case.warnings, case.probabilities[case.call] - case.probabilities[case.rival]
