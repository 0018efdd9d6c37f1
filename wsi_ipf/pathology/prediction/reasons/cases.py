"""One case's section of the report: what decided it, in figures and then in pictures."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import InputError
from wsi_ipf.experiment.marks import Mark
from wsi_ipf.pathology.classifiers.trained import Scores, Trained
from wsi_ipf.pathology.overlay.calls import Call
from wsi_ipf.pathology.overlay.scored import StoredSlide, caveat
from wsi_ipf.pathology.prediction.covariates import CaseValues
from wsi_ipf.pathology.prediction.reasons.alike import TrainingPatches
from wsi_ipf.pathology.prediction.reasons.caveats import warnings_of
from wsi_ipf.pathology.prediction.reasons.deciding import (
    Finding,
    Term,
    Vote,
    Votes,
    clinical_terms,
    findings_in,
    patch_weights,
    votes_of,
)
from wsi_ipf.pathology.prediction.reasons.looking import Looker
from wsi_ipf.pathology.prediction.reasons.pictures import evidence_picture, locator, patch_picture
from wsi_ipf.pathology.store import Entry, Store, View


class Detail(NamedTuple):
    side: int  # of a patch's picture
    alike: int  # training patches under each


@dataclass
class ShownPatch:
    vote: Vote
    view: View  # of it alone
    probabilities: Floats  # of each class, from its tissue alone
    weight: float  # its share in the case's score
    findings: list[Finding]
    picture: str | None = None
    evidence: str | None = None
    alike: list[tuple[Entry, str]] = field(default_factory=list)

    @property
    def slide(self) -> Entry:
        return self.view.entries[0]

    @property
    def box(self) -> tuple[int, int, int] | None:
        """Its x, y and size. A ready-made patch has no place."""
        _, _, _, x, y, size, *_ = next(self.view.rows())
        return None if x is None else (x, y, size)


@dataclass(eq=False)
class ShownCase:
    row: Mapping[str, Any]  # of the table of cases
    view: View
    probabilities: Floats
    call: int
    rival: int  # the next likeliest class
    wrong: bool  # by the label that it came with, if any
    call_is_orange: bool  # of two classes, the negative one is blue, as on the slide's map
    votes: Votes | None  # None where no patch counts for more than another
    patches: list[ShownPatch]
    findings: list[Finding]
    terms: dict[str, list[Term]]  # of a clinical model, against each other class
    locators: dict[str, str] = field(default_factory=dict)  # by slide

    @property
    def name(self) -> str:
        return self.row["case"]

    @property
    def caveat(self) -> str:
        return caveat(self.row)

    @property
    def warnings(self) -> list[Mark]:
        return warnings_of(self.row)

    @property
    def picture_bytes(self) -> int:
        own = [picture for patch in self.patches for picture in (patch.picture, patch.evidence) if picture]
        alike = [picture for patch in self.patches for _, picture in patch.alike]
        return sum(map(len, [*own, *alike, *self.locators.values()]))


class Explainer:
    """`scores` are those of the tissue alone, before any clinical `values`."""

    def __init__(
        self, trained: Trained, store: Store, scores: Scores, values: CaseValues, training: TrainingPatches | None
    ) -> None:
        self._trained, self._store, self._scores, self._values, self._training = (
            trained,
            store,
            scores,
            values,
            training,
        )
        view = store.view()
        self.looker = Looker(trained, view)
        self._parts, self._final = view.by_case(), values.applied_to(scores).cases
        self._owners = np.array(view.per_patch(lambda entry: entry.case))

    @property
    def patches_decide(self) -> bool:
        clinical = self._values.clinical
        return self._trained.model.job.pooling != "count" and not (clinical and clinical.slide_weight == 0)

    def described(self, row: Mapping[str, Any]) -> ShownCase:
        """Without pictures, which take time."""
        case, scores = row["case"], self._scores
        view, final, of_patches = self._parts[case], self._final[case], scores.patches[self._owners == case]
        classes = self._trained.model.job.classes
        call, is_orange = classes.names.index(row["call"]), classes.apart or row["call"] == classes.positive
        wrong = Call.of(classes, {name: row[column] for name, column in classes.columns.items()}, row["label"]).wrong
        rival = next(int(number) for number in np.argsort(-final, kind="stable") if number != call)
        weights = patch_weights(scores, case, len(view))
        votes = votes_of(of_patches, weights, call) if self.patches_decide else None

        def findings(patches: int | slice) -> list[Finding]:
            return findings_in(self._trained, scores.squares[case][patches]) if scores.squares else []

        patches = [
            ShownPatch(vote, view.take([number := vote.number]), of_patches[number], weights[number], findings(number))
            for vote in (votes.strongest if votes else ())
        ]
        terms = {
            name: clinical_terms(self._values, case, scores.cases[case], call, other)
            for other, name in enumerate(classes.names)
            if self._values.clinical and other != call
        }
        return ShownCase(row, view, final, call, rival, wrong, is_orange, votes, patches, findings(slice(None)), terms)

    def illustrate(self, case: ShownCase, detail: Detail) -> None:
        boxes: dict[str, dict[int, tuple[int, int, int]]] = defaultdict(dict)
        for number, patch in enumerate(case.patches, 1):
            if box := patch.box:
                boxes[patch.slide.name][number] = box
            if not self._trained.model.training.features:
                self._illustrate_patch(case, patch, detail)
        slides = (StoredSlide(self._store, entry) for entry in case.view.entries if entry.name in boxes)
        case.locators = {slide.entry.name: locator(slide, boxes[slide.entry.name]) for slide in slides}

    def _illustrate_patch(self, case: ShownCase, patch: ShownPatch, detail: Detail) -> None:
        squares = self._scores.squares[case.name][patch.vote.number] if self._scores.squares else None
        (pixels,), look = patch.view.patches(), self.looker.at(patch.view, case.call, patch.vote.rival, squares)
        patch.picture = patch_picture(pixels, detail.side)
        if look.evidence is not None:
            patch.evidence = evidence_picture(pixels, look.evidence * (1 if case.call_is_orange else -1), detail.side)
        if look.features is not None:
            patch.alike = self._alike(look.features, detail)

    def _alike(self, features: Tensor, detail: Detail) -> list[tuple[Entry, str]]:
        try:
            found = self._training.like(features, detail.alike) if self._training else []
        except InputError:  # a damaged training store must not cost the scores; the page says that it is unread
            return []
        return [(entry, patch_picture(pixels, detail.side)) for entry, pixels in found]
