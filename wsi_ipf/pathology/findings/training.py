"""Fitting a findings model to the outlines of the training cases."""

import shutil
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Ints, Mask
from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical_name
from wsi_ipf.pathology.classifiers.model import PatchSpec, tiling_for_key
from wsi_ipf.pathology.findings.features import SquareFeatures, SquaresJob, sample_evenly_by_case
from wsi_ipf.pathology.findings.model import FINDINGS_MODEL_KIND, OTHER, FindingsDetails, FindingsJob
from wsi_ipf.pathology.findings.outlines import (
    LEFT_OUT,
    UNOUTLINED,
    CohortOutlines,
    Outline,
    image_digest,
    rasterise_outlines,
)
from wsi_ipf.pathology.recipe.settings import Recipe, UnoutlinedMode
from wsi_ipf.pathology.squares.classifier import SQUARE_ENCODER, SquareClassifier
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.cases import hash_case_ids, open_view
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult

EXAMPLES_OF_A_FINDING = 5000
FIT_SECONDS = 3  # for any cohort, as the examples are limited
LEAST_UNOUTLINED = 0.03  # share of the outlined slides' tissue; less is taken for gaps between the outlines
PREVALENCE_POWER = 0.5  # a finding's weight: at 0 rare ones would spread, and at 1 vanish

PENALTY = 1 / 200  # of the squared weights, against the mean loss
ITERATIONS = 100
# Unoutlined tissue is something else if this share of it looks less outlined than all but the oddest outlined squares.
UNLIKE_SHARE, ODDEST_SHARE = 0.35, 0.05
TYPICAL_FROM = 0.25  # the quantile of outlined squares above which an unoutlined one was probably just not outlined

Features = NDArray[np.float32]


@dataclass(frozen=True)
class FindingsTrainer:
    """Makes the tasks that learn a cohort's findings from one backbone's features."""

    squares: Task
    outlined: CohortOutlines
    recipe: Recipe
    caveat_keys: tuple[str, ...] = ()  # besides the recipe's

    def __post_init__(self) -> None:
        if self.recipe.findings.unoutlined == "unknown" and len(names := self.outlined.findings) == 1:
            raise InputError(
                f"Only {names[0]} is outlined, so with unoutlined = unknown all tissue would be called that. "
                "Outline a second finding, or leave that setting out."
            )

    @property
    def findings(self) -> tuple[str, ...]:
        """As the models number them. `other` comes last."""
        names = self.outlined.findings
        own_other = [name for name in names if canonical_name(name) == OTHER]
        return (*(name for name in names if name not in own_other), *(own_other or [OTHER]))

    @property
    def _store(self) -> Artifact:
        store = self.squares.inputs["store"]
        assert isinstance(store, Artifact)
        return store

    def outlined_entries(self, cases: Collection[str]) -> list[Entry]:
        return [
            entry
            for entry in Store.from_artifact(self._store).view(cases).entries
            if entry.image in self.outlined.by_image
        ]

    def task(self, name: str, cases: Collection[str], for_use: bool = False) -> Task:
        """It is handed the outlines of these cases alone."""
        store, encoding, entries = self._store, self.squares.settings, self.outlined_entries(cases)
        assert isinstance(encoding, SquaresJob)
        outlines = {
            image_digest(entry): tuple((finding, shape.wkb) for finding, shape in self.outlined.by_image[entry.image])
            for entry in entries
        }
        job = FindingsJob(
            backbone=encoding.backbone,
            findings=self.findings,
            cases=hash_case_ids({entry.case for entry in entries}),
            unoutlined=self.recipe.findings.unoutlined,
            marks=(*self.recipe.caveat_keys, *self.caveat_keys),
            tiling=tiling_for_key(store) if for_use else None,
            outlines_digest=digest({image_digest(entry): self.outlined.digest_of(entry.image) for entry in entries}),
            outlines=outlines,
        )
        return Task(name, FIT_FINDINGS, job, {"squares": self.squares, "store": store}, self.recipe.seed)


class LabelledSquares(NamedTuple):
    """The scored squares of all the outlined images, end to end."""

    image: Ints  # the number of each one's image
    position: Ints  # among that image's scored squares
    case: Ints
    patch: Ints  # its number in the image
    finding: Ints  # or UNOUTLINED, or LEFT_OUT
    apart: Mask  # it touches no outline


def _label_squares(features: SquareFeatures, entries: Sequence[Entry], job: FindingsJob) -> LabelledSquares:
    cases, parts = sorted({entry.case for entry in entries}), []
    for number, entry in enumerate(entries):
        scored = features.scored(entry)
        outlines = [Outline(name, shapely.from_wkb(wkb)) for name, wkb in job.outlines[image_digest(entry)]]
        finding = rasterise_outlines(scored, outlines, job.findings)
        image, case = np.full(len(scored), number), np.full(len(scored), cases.index(entry.case))
        apart = scored.smoothing_matrix(1) @ (finding != UNOUTLINED) == 0
        parts.append((image, np.arange(len(scored)), case, scored.numbers // SQUARES_PER_PATCH, finding, apart))
    return LabelledSquares(*map(np.concatenate, zip(*parts, strict=True)))


def _sample(taught: LabelledSquares, random: np.random.Generator) -> Ints:
    chosen = []
    for finding in np.setdiff1d(taught.finding, [LEFT_OUT]):
        members = np.flatnonzero(taught.finding == finding)
        chosen.append(members[sample_evenly_by_case(taught.case[members], EXAMPLES_OF_A_FINDING, random)])
    return np.sort(np.concatenate(chosen))


def _examples_of_other(
    values: np.ndarray, sample: LabelledSquares, taught: LabelledSquares, policy: UnoutlinedMode
) -> Mask:
    """Which of the sampled squares teach `other`. Pathologists outline either all of a finding, or examples of it."""
    unoutlined = sample.finding == UNOUTLINED
    if policy == "other" or (policy == "auto" and len(np.unique(sample.finding[~unoutlined])) == 1):
        return unoutlined
    chosen = np.zeros(len(values), bool)
    if policy == "auto" and taught.apart.mean() >= LEAST_UNOUTLINED:
        found = outline_similarity(values, ~unoutlined, sample.case if sample.case.max() else sample.patch)
        if found.unlike[sample.apart[unoutlined]].mean() >= UNLIKE_SHARE:
            chosen[unoutlined] = ~found.typical
    return chosen


def _learn(context: TaskContext, job: FindingsJob) -> TaskResult:
    store = context.inputs["store"]
    features = SquareFeatures(store, context.inputs["squares"])
    view = open_view(store, job.cases).where(lambda entry: image_digest(entry) in job.outlines)
    taught = _label_squares(features, view.entries, job)
    if not (taught.finding >= 0).any():
        raise InputError("No outline of the training cases lies on tissue. Check that each file is for its slide.")
    chosen = _sample(taught, np.random.default_rng(context.seed))
    sample = LabelledSquares._make(column[chosen] for column in taught)
    parts = []
    for number, entry in enumerate(view.entries):
        parts.append(features.smoothed(entry, sample.position[sample.image == number]))
        context.update(number, 2 * len(view.entries))
    values, last = np.concatenate(parts), len(job.findings) - 1
    other = _examples_of_other(values, sample, taught, job.unoutlined)
    numbers = np.where(other, last, sample.finding)
    areas = Counter(taught.finding[taught.finding >= 0].tolist())
    if other.any():
        areas[last] += int(np.count_nonzero(taught.finding == UNOUTLINED))
    values, numbers = values[numbers >= 0], numbers[numbers >= 0]
    weights = np.array([areas[number] for number in range(last + 1)])[numbers] ** PREVALENCE_POWER
    fit_square_classifier(values, numbers, weights / np.bincount(numbers)[numbers], last + 1).save(context.folder)
    if job.tiling:
        shutil.copyfile(context.inputs["squares"].path / SQUARE_ENCODER, context.folder / SQUARE_ENCODER)
    learned = FindingsDetails(
        **dict(PatchSpec.of(view, store)),
        examples={job.findings[number]: count for number, count in sorted(areas.items())},
        cases=len(view.by_case()),
        knows_other=bool(other.any()),
    )
    return TaskResult(view.lineage, learned.model_dump(mode="json"))


def _fitting_cost(task: Task, job: FindingsJob, costs: object) -> Cost:
    return Cost(seconds=FIT_SECONDS)


FIT_FINDINGS = Step(FINDINGS_MODEL_KIND, _learn, version=2, needs_device=False, cost=_fitting_cost)


def fit_square_classifier(features: Features, numbers: Ints, weights: Floats, findings: int) -> SquareClassifier:
    """Logistic regression on standardised features. `numbers` are those of the examples' findings."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    seen = np.unique(numbers)
    slopes, intercepts = np.zeros((features.shape[1], findings), np.float32), np.full(findings, -np.inf, np.float32)
    intercepts[seen] = 0
    if len(seen) > 1:
        mean, deviation = features.mean(0), features.std(0)
        deviation += 0.05 * deviation.mean() + 1e-6  # a channel that is nearly dead must not be blown up
        regression = LogisticRegression(C=1 / (PENALTY * weights.sum()), max_iter=ITERATIONS, tol=1e-3)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.fit((features - mean) / deviation, numbers, weights)
        fitted = seen[-len(regression.coef_) :]  # of two, only the second has weights
        slopes[:, fitted] = (regression.coef_ / deviation).T
        intercepts[fitted] = regression.intercept_ - mean @ slopes[:, fitted]
    return SquareClassifier(slopes, intercepts)


class OutlineSimilarity(NamedTuple):
    """Of the unoutlined examples to the outlined ones."""

    unlike: Mask  # like no outline
    typical: Mask  # as like the outlines as most of their own squares are


def outline_similarity(features: Features, outlined: Mask, groups: Ints) -> OutlineSimilarity:
    """Each half of the groups is judged by a regression that was fitted to the other half."""
    scores = np.zeros(len(features))
    for judged in (groups % 2 == 0, groups % 2 == 1):
        known = outlined[~judged].astype(np.int64)
        if len(np.unique(known)) == 2:
            finder = fit_square_classifier(features[~judged], known, 1 / np.bincount(known)[known], 2)
            scores[judged] = features[judged] @ finder.weights[:, 1] + finder.intercepts[1]
    oddest, typical = np.quantile(scores[outlined], [ODDEST_SHARE, TYPICAL_FROM])
    return OutlineSimilarity(scores[~outlined] < oddest, scores[~outlined] > typical)
