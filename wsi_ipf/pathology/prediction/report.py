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
from wsi_ipf.core.progress import Reporter, pluralise
from wsi_ipf.experiment.caveats import ResultCaveat, caveats_on_new_input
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

NO_WARNING_VALUES = ("", "no", "unknown")
# The warning that each column of the table of cases raises, unless its cell holds one of the values above.
CASE_WARNINGS = {
    "far_from_training": ResultCaveat(
        "Unlike the training cases",
        "Do not trust such a score: it may be another organ, another magnification, or a very different stain.",
    ),
    "few_patches": ResultCaveat("Very few patches", "So little tissue may not stand for the patient."),
    "other_stain": ResultCaveat(
        "Another stain",
        "The tissue looks familiar, but its colours do not. Scores may have shifted, so check some known cases.",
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

# These two are told apart with any colour blindness.
ORANGE = (230, 97, 0)
BLUE = (0, 114, 178)
OPACITY = 0.7
FAINTEST_SCALE = 1.0  # in log odds, so that evidence which hardly moves a score stays pale
LOCATOR_PX = 380  # the longer side of the picture that shows where a slide's patches lie
MIN_BOX_PX = 6
NUMBER_PX = 17

PICTURE_BYTES = 8_500_000  # for all pictures; the overlays get what the patches leave
PATCH_BYTES = 5_500_000
FEW_CASES = 12  # a report of more has smaller pictures


class PictureDetail(NamedTuple):
    """The amount of detail in the pictures of a patch."""

    side: int  # in pixels
    neighbours: int  # the number of training patches under it


FULL_DETAIL = PictureDetail(side=224, neighbours=2)
REDUCED_DETAIL = PictureDetail(side=144, neighbours=1)


@dataclass(frozen=True)
class Prediction:
    """All that `predict` has computed and that its report shows."""

    predictor: Predictor
    store: Store
    tissue_scores: Scores  # before any covariates are added
    clinical_values: ClinicalValues
    tables: Mapping[str, pd.DataFrame]
    overlays: Sequence[Path]


@dataclass
class PatchExplanation:
    """A patch that the report shows, with its part in the call."""

    contribution: PatchContribution
    view: View  # of this patch alone
    probabilities: Floats  # of each class, from its tissue alone
    weight: float  # its share in the case's score
    findings: list[FindingShare]
    picture: str | None = None  # this and the pictures below are data URLs
    evidence: str | None = None
    neighbours: list[tuple[Entry, str]] = field(default_factory=list)

    @property
    def slide(self) -> Entry:
        """The entry of the image that the patch comes from."""
        return self.view.entries[0]

    @property
    def box(self) -> tuple[int, int, int] | None:
        """The patch's x, y and size on its slide, or None for a ready-made patch."""
        row = next(self.view.rows())
        if row.x is None or row.y is None or row.size is None:
            return None
        return row.x, row.y, row.size


@dataclass(eq=False)
class CaseExplanation:
    """The reasons for one case's call, as the template reads them."""

    row: Mapping[str, Any]  # of the table of cases
    view: View
    probabilities: Floats
    call: int
    runner_up: int  # the next likeliest class
    wrong: bool  # by the label that it came with, if any
    call_is_orange: bool  # of two classes, the negative one is blue, as on the slide's map
    contributions: PatchContributions | None  # None where no patch counts for more than another
    patches: list[PatchExplanation]
    findings: list[FindingShare]
    terms: dict[str, list[LogOddsTerm]]  # of a clinical model, against each other class
    locators: dict[str, str] = field(default_factory=dict)  # by slide

    @property
    def name(self) -> str:
        """The case's id."""
        return self.row["case"]

    @property
    def caveat(self) -> str:
        """The sentence of caution that is printed under the case's call, if any."""
        return case_caveat(self.row)

    @property
    def warnings(self) -> list[ResultCaveat]:
        """The warnings that the case raises."""
        return case_warnings(self.row)

    @property
    def picture_bytes(self) -> int:
        """The size of the case's pictures in the page."""
        pictures = list(self.locators.values())
        for patch in self.patches:
            pictures += [picture for picture in (patch.picture, patch.evidence) if picture]
            pictures += [picture for _, picture in patch.neighbours]
        return sum(map(len, pictures))


class Explainer:
    """The maker of each case's explanation and its pictures.

    Args:
        prediction: The model and its scores.
        training_patches: The patches among which neighbours are found, or None to show none.
    """

    def __init__(self, prediction: Prediction, training_patches: TrainingPatches | None) -> None:
        self._predictor = prediction.predictor
        self._store = prediction.store
        self._scores = prediction.tissue_scores
        self._clinical_values = prediction.clinical_values
        self._training_patches = training_patches
        view = self._store.view()
        self.attributor = PatchAttributor(self._predictor, view)
        self._case_views = view.by_case()
        self._case_probabilities = self._clinical_values.combine_with_scores(self._scores).cases
        self._case_of_patch = np.array(view.per_patch(lambda entry: entry.case))

    @property
    def patches_decide(self) -> bool:
        """Whether what the patches show has any part in a call."""
        clinical = self._clinical_values.clinical
        return self._predictor.head.sees_tissue and not (clinical and clinical.slide_weight == 0)

    def explain(self, row: Mapping[str, Any]) -> CaseExplanation:
        """Explain the call in a row of the table of cases. The pictures take time, so `illustrate` adds them."""
        case = row["case"]
        classes = self._predictor.model.job.classes
        probabilities = self._case_probabilities[case]
        call = classes.names.index(row["call"])
        ranking = np.argsort(-probabilities, kind="stable")
        row_probabilities = {name: row[column] for name, column in classes.columns.items()}
        contributions, patches = self._explain_patches(case, call)
        terms = {}
        if self._clinical_values.clinical:
            terms = {
                name: clinical_terms(self._clinical_values, case, self._scores.cases[case], call, other)
                for other, name in enumerate(classes.names)
                if other != call
            }
        return CaseExplanation(
            row=row,
            view=self._case_views[case],
            probabilities=probabilities,
            call=call,
            runner_up=next(int(index) for index in ranking if index != call),
            wrong=CaseCall.from_probabilities(classes, row_probabilities, row["label"]).wrong,
            call_is_orange=classes.is_multiclass or row["call"] == classes.positive,
            contributions=contributions,
            patches=patches,
            findings=self._finding_shares(case, slice(None)),
            terms=terms,
        )

    def illustrate(self, case: CaseExplanation, detail: PictureDetail) -> None:
        """Add to an explanation the pictures of its patches, and of where they lie on their slides."""
        boxes: dict[str, dict[int, tuple[int, int, int]]] = defaultdict(dict)
        for number, patch in enumerate(case.patches, 1):
            if box := patch.box:
                boxes[patch.slide.name][number] = box
            if not self._predictor.model.training.features:
                self._illustrate_patch(case, patch, detail)
        slides = (StoredSlide(self._store, entry) for entry in case.view.entries if entry.name in boxes)
        case.locators = {slide.entry.name: locator_picture(slide, boxes[slide.entry.name]) for slide in slides}

    def _explain_patches(self, case: str, call: int) -> tuple[PatchContributions | None, list[PatchExplanation]]:
        """Return the contributions of a case's patches, and an explanation of each of the strongest."""
        if not self.patches_decide:
            return None, []
        view = self._case_views[case]
        probabilities = self._scores.patches[self._case_of_patch == case]
        weights = patch_weights(self._scores, case)
        contributions = patch_contributions(probabilities, weights, call)
        patches = []
        for contribution in contributions.strongest:
            index = contribution.position
            findings = self._finding_shares(case, index)
            patches.append(
                PatchExplanation(contribution, view.take([index]), probabilities[index], weights[index], findings)
            )
        return contributions, patches

    def _finding_shares(self, case: str, patches: int | slice) -> list[FindingShare]:
        squares = self._scores.squares
        return finding_shares(self._predictor, squares[case][patches]) if squares else []

    def _illustrate_patch(self, case: CaseExplanation, patch: PatchExplanation, detail: PictureDetail) -> None:
        contribution = patch.contribution
        squares = self._scores.squares[case.name][contribution.position] if self._scores.squares else None
        (pixels,) = patch.view.patches()
        attribution = self.attributor.attribute(patch.view, case.call, contribution.alternative, squares)
        patch.picture = patch_picture(pixels, detail.side)
        if attribution.evidence is not None:
            sign = 1 if case.call_is_orange else -1
            patch.evidence = evidence_picture(pixels, attribution.evidence * sign, detail.side)
        if attribution.features is not None:
            patch.neighbours = self._neighbour_pictures(attribution.features, detail)

    def _neighbour_pictures(self, features: Tensor, detail: PictureDetail) -> list[tuple[Entry, str]]:
        if not self._training_patches:
            return []
        try:
            neighbours = self._training_patches.nearest(features, detail.neighbours)
        except InputError:  # a damaged training store must not cost the scores; the page says that it is unread
            return []
        return [(entry, patch_picture(pixels, detail.side)) for entry, pixels in neighbours]


def write_prediction_report(publisher: Publisher, prediction: Prediction, training: TrainingPatches | str) -> None:
    """Stage the report. `training` is the model's training patches, or the sentence that says why none are shown."""
    model = prediction.predictor.model
    view = prediction.store.view()
    training_patches = None if isinstance(training, str) else training
    explainer = Explainer(prediction, training_patches)
    cases = [explainer.explain(row) for row in prediction.tables["cases"].to_dict("records") if row["patches"]]
    doubtful_first = sorted(cases, key=_certainty)
    illustrated, spent_bytes = _illustrate_within_budget(explainer, doubtful_first, publisher.reporter)

    evidence = card_metrics(model)
    study_caveat_keys = caveats_on_new_input(evidence["marks"]) if evidence else ()
    cases_by_warning = {
        warning: [case for case in cases if warning in case.warnings] for warning in CASE_WARNINGS.values()
    }
    slides = whole_slide_rows(prediction.tables["slides"], view)
    case_order = [case.name for case in doubtful_first]
    render_page(
        "prediction.html",
        publisher.stage / REPORT_HTML,
        classes=model.job.classes,
        caveat_keys=prediction.clinical_values.merge_caveat_keys([*model_caveats(model), *study_caveat_keys]),
        evidence=evidence,
        cases=cases,
        warned={warning: warned for warning, warned in cases_by_warning.items() if warned},
        illustrated=illustrated,
        coverage=CaseCoverage(prediction.store),
        slides={case: rows.to_dict("records") for case, rows in slides.groupby("case")},
        overlays=overlays_by_case(view, prediction.overlays, case_order, PICTURE_BYTES - spent_bytes),
        quality=quality_page_link(prediction.store, publisher.folder),
        orange=ORANGE,
        blue=BLUE,
        method=explainer.attributor.method,
        searched=training_patches,
        why_no_training=None if training_patches else training,
        **model_template_values(model),
    )


def _illustrate_within_budget(
    explainer: Explainer, cases: Sequence[CaseExplanation], reporter: Reporter
) -> tuple[set[str], int]:
    """Illustrate cases in their order until `PATCH_BYTES` is spent, and return their names and the bytes spent."""
    detail = FULL_DETAIL if len(cases) <= FEW_CASES else REDUCED_DETAIL
    illustrated = set()
    spent_bytes = 0
    with reporter.track(f"Explaining {pluralise(len(cases), 'case')}") as progress:
        for case in cases:
            if spent_bytes < PATCH_BYTES:
                explainer.illustrate(case, detail)
                illustrated.add(case.name)
                spent_bytes += case.picture_bytes
            progress(len(illustrated), len(cases))
    return illustrated, spent_bytes


def _certainty(case: CaseExplanation) -> tuple[bool, float]:
    """Return a sort key that puts cases with warnings first, and then the closest calls."""
    return not case.warnings, case.probabilities[case.call] - case.probabilities[case.runner_up]


def case_warnings(case: Mapping[str, Any]) -> list[ResultCaveat]:
    """Return the warnings that a row of the table of cases raises."""
    return [warning for column, warning in CASE_WARNINGS.items() if case.get(column, "") not in NO_WARNING_VALUES]


def patch_picture(pixels: Pixels, side: int) -> str:
    """Return a patch as a data URL, `side` pixels wide."""
    return image_data_url(_resize(pixels, side), "jpeg")


def evidence_picture(pixels: Pixels, evidence: Floats, side: int) -> str:
    """Return a patch in grey, so that the stain shifts no colour, with orange for evidence above 0 and blue below."""
    strength = (evidence / max(FAINTEST_SCALE, np.abs(evidence).max())).astype(np.float32)
    strength_map = np.asarray(Image.fromarray(strength).resize((side, side), Image.Resampling.NEAREST))[..., None]
    grey = np.asarray(_resize(pixels, side).convert("L"))[..., None]
    opacity = OPACITY * np.abs(strength_map)
    tinted = (1 - opacity) * grey + opacity * np.where(strength_map > 0, ORANGE, BLUE)
    return image_data_url(Image.fromarray(tinted.round().astype(np.uint8)), "jpeg")


def locator_picture(slide: StoredSlide, boxes: Mapping[int, tuple[int, int, int]]) -> str:
    """Return a slide's overview with numbered boxes, each given by its x, y and size in the slide's own pixels."""
    overview = slide.overview().convert("RGB")
    zoom = LOCATOR_PX / max(overview.size)
    picture = overview.resize([max(1, round(zoom * side)) for side in overview.size], Image.Resampling.LANCZOS)
    draw = ImageDraw.Draw(picture)
    font = ImageFont.load_default(NUMBER_PX)
    for number, box in boxes.items():
        x, y, size = (value * zoom / slide.facts["overview_downsample"] for value in box)
        size = max(size, MIN_BOX_PX)
        draw.rectangle((x, y, x + size, y + size), outline="black", width=2)
        inside = y < NUMBER_PX or size > NUMBER_PX
        corner = x + 3, y if inside else y - NUMBER_PX - 2
        draw.text(corner, str(number), "black", font, stroke_width=2, stroke_fill="white")
    return image_data_url(picture, "jpeg")


def _resize(pixels: Pixels, side: int) -> Image.Image:
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.LANCZOS)
