"""Fitting a findings model to the training cases' outlines, and judging what the tissue outside them is."""

import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from wsi_ipf.core.arrays import Floats, Ints, Mask
from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical_name
from wsi_ipf.pathology.classifiers.model import PatchSpec, tiling_for_key
from wsi_ipf.pathology.findings.features import SquareFeatures, SquaresJob, patch_features, sample_evenly_by_case
from wsi_ipf.pathology.findings.model import FINDINGS_MODEL_KIND, OTHER, REFERENCE_FILE, FindingsDetails, FindingsJob
from wsi_ipf.pathology.findings.outlines import (
    LEFT_OUT,
    UNOUTLINED,
    CohortOutlines,
    Outline,
    image_digest,
    rasterise_outlines,
)
from wsi_ipf.pathology.findings.regression import Features, fit_square_classifier, fit_square_regression
from wsi_ipf.pathology.recipe.settings import Recipe, UnoutlinedMode
from wsi_ipf.pathology.squares.classifier import SQUARE_ENCODER
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH, ImageSquares
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.cases import hash_case_ids, open_view
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult

MAX_EXAMPLES_PER_FINDING = 5000
FIT_SECONDS = 3  # for any cohort, as the examples are limited
# A finding's weight is its area to this power. At 0 rare findings would spread, and at 1 they would vanish.
PREVALENCE_POWER = 0.5
REFERENCE_PATCHES = 1024  # of all training cases together
REFERENCE_MARGIN = 1.1  # times the most unusual training case's distance; at the usual one, lung passed for colon

# A smaller share of the outlined slides' tissue is taken for gaps between the outlines.
MIN_UNOUTLINED_SHARE = 0.03
# Unoutlined tissue is a finding of its own if this share of it scores below OUTLIER_QUANTILE of the outlined squares.
MIN_DISSIMILAR_SHARE = 0.35
OUTLIER_QUANTILE = 0.05
# An unoutlined square that scores above this quantile of the outlined ones was probably just not outlined.
TYPICAL_QUANTILE = 0.25


@dataclass(frozen=True)
class FindingsTrainer:
    """A maker of the tasks that learn a cohort's findings from one backbone's features.

    Attributes:
        squares: The task that encodes the store's squares.
        outlines: The outlines of the whole cohort.
        recipe: The settings.
        caveat_keys: The caveats that the models carry besides the recipe's.
        clipped: False gives the tasks of version 0.2, only so that its finished models can be found.
    """

    squares: Task
    outlines: CohortOutlines
    recipe: Recipe
    caveat_keys: tuple[str, ...] = ()
    clipped: bool = True

    def __post_init__(self) -> None:
        names = self.outlines.findings
        if self.recipe.findings.unoutlined == "unknown" and len(names) == 1:
            raise InputError(
                f"Only {names[0]} is outlined, so with unoutlined = unknown all tissue would be called that. "
                "Outline a second finding, or leave that setting out."
            )

    @property
    def findings(self) -> tuple[str, ...]:
        """The names of the findings in the models' order. `other` comes last, spelled as the outlines spell it."""
        names = self.outlines.findings
        specific = [name for name in names if canonical_name(name) != OTHER]
        other = [name for name in names if canonical_name(name) == OTHER] or [OTHER]
        return (*specific, *other)

    @property
    def _store(self) -> Artifact:
        store = self.squares.inputs["store"]
        assert isinstance(store, Artifact)
        return store

    def outlined_entries(self, cases: Collection[str]) -> list[Entry]:
        """Return the images of these cases that have outlines."""
        view = Store.from_artifact(self._store).view(cases)
        return [entry for entry in view.entries if entry.image_key in self.outlines.by_image]

    def task(self, name: str, cases: Collection[str], for_use: bool = False) -> Task:
        """Return the task that fits a findings model.

        Args:
            name: The task's name.
            cases: The training cases. The task is handed their outlines alone.
            for_use: Whether the model will meet new slides, and so keeps its encoder and its tiling settings.
        """
        squares_job = self.squares.settings
        assert isinstance(squares_job, SquaresJob)
        entries = self.outlined_entries(cases)
        outlines = {}
        outline_digests = {}
        for entry in entries:
            image = image_digest(entry)
            outlines[image] = tuple((finding, shape.wkb) for finding, shape in self.outlines.by_image[entry.image_key])
            outline_digests[image] = self.outlines.digest_of(entry.image_key)
        job = FindingsJob(
            backbone=squares_job.backbone,
            findings=self.findings,
            cases=hash_case_ids({entry.case for entry in entries}),
            unoutlined=self.recipe.findings.unoutlined,
            marks=(*self.recipe.caveat_keys, *self.caveat_keys),
            tiling=tiling_for_key(self._store) if for_use else None,
            outlines_digest=digest(outline_digests),
            outlines=outlines,
            clipped=self.clipped,
        )
        return Task(name, FIT_FINDINGS_STEP, job, {"squares": self.squares, "store": self._store}, self.recipe.seed)


class LabelledSquares(NamedTuple):
    """Stained squares of the outlined images, as one array for each column."""

    image: Ints  # the index of the square's image
    position: Ints  # among that image's stained squares
    case: Ints  # the index of its case
    patch: Ints  # the index of its patch in the image
    target: Ints  # the index of its finding, or UNOUTLINED, or LEFT_OUT
    clear_of_outlines: Mask  # neither it nor a neighbour is in an outline

    def take(self, indices: Ints) -> "LabelledSquares":
        """Return the squares at these indices."""
        return LabelledSquares._make(column[indices] for column in self)


def _fit_findings(context: TaskContext, job: FindingsJob) -> TaskResult:
    """Fit the classifier of squares to a sample of each finding, and save it."""
    store = context.inputs["store"]
    square_features = SquareFeatures(store, context.inputs["squares"])
    view = open_view(store, job.cases).where(lambda entry: image_digest(entry) in job.outlines)
    images = [ImageSquares(square_features.store, entry) for entry in view.entries]
    squares, air_targets = _label_squares(images, job)
    if not (squares.target >= 0).any():
        raise InputError("No outline of the training cases lies on tissue. Check that each file is for its slide.")
    sample = _sample_squares(squares, np.random.default_rng(context.seed))
    features_by_image = []
    for index, image in enumerate(images):
        features_by_image.append(square_features.smoothed(image, sample.position[sample.image == index]))
        context.progress(index, 2 * len(view.entries))  # the fit counts as the second half
    features = np.concatenate(features_by_image)

    num_findings = len(job.findings)
    other = num_findings - 1
    is_other = _select_examples_of_other(features, sample, squares, job.unoutlined)
    targets = np.where(is_other, other, sample.target)
    areas = Counter(squares.target[squares.target >= 0].tolist())
    if is_other.any():
        areas[other] += int(np.count_nonzero(squares.target == UNOUTLINED))
        air_targets[air_targets == UNOUTLINED] = other
    stained_areas = np.array([areas[finding] for finding in range(num_findings)])
    air_areas = np.bincount(air_targets[air_targets >= 0], minlength=num_findings)
    air_shares = air_areas / np.maximum(1, air_areas + stained_areas)
    has_target = targets >= 0
    features = features[has_target]
    targets = targets[has_target]
    sample_weights = _prevalence_weights(targets, stained_areas)
    classifier = fit_square_classifier(features, targets, sample.case[has_target], sample_weights, num_findings)

    replace(classifier, air_shares=air_shares.astype(np.float32)).save(context.folder)
    if job.tiling:
        shutil.copyfile(context.inputs["squares"].path / SQUARE_ENCODER, context.folder / SQUARE_ENCODER)
        _save_reference(context.folder, square_features, images, context.seed)
    details = FindingsDetails(
        **dict(PatchSpec.from_view(view, store)),
        examples={job.findings[finding]: area for finding, area in sorted(areas.items())},
        cases=len(view.by_case()),
        knows_other=bool(is_other.any()),
    )
    return TaskResult(view.lineage, details.model_dump(mode="json"))


def _fitting_cost(task: Task, job: FindingsJob, costs: object) -> Cost:
    return Cost(seconds=FIT_SECONDS)


FIT_FINDINGS_STEP = Step(FINDINGS_MODEL_KIND, _fit_findings, version=2, needs_device=False, cost=_fitting_cost)


def _label_squares(images: Sequence[ImageSquares], job: FindingsJob) -> tuple[LabelledSquares, Ints]:
    """Return these images' stained squares with the targets that the outlines give them, and the air's targets."""
    cases = sorted({image.entry.case for image in images})
    by_image = []
    air_targets = []
    for index, image in enumerate(images):
        outlines = [Outline(name, shapely.from_wkb(wkb)) for name, wkb in job.outlines[image_digest(image.entry)]]
        target = rasterise_outlines(image.tissue, outlines, job.findings)
        nearby_outlines = image.tissue.smoothing_matrix(1) @ (target != UNOUTLINED)
        count = len(image.stained)
        squares = LabelledSquares(
            image=np.full(count, index),
            position=np.arange(count),
            case=np.full(count, cases.index(image.entry.case)),
            patch=image.stained.indices // SQUARES_PER_PATCH,
            target=target[image.is_stained],
            clear_of_outlines=nearby_outlines[image.is_stained] == 0,
        )
        by_image.append(squares)
        air_targets.append(target[~image.is_stained])
    return LabelledSquares(*map(np.concatenate, zip(*by_image, strict=True))), np.concatenate(air_targets)


def _save_reference(folder: Path, features: SquareFeatures, images: Sequence[ImageSquares], seed: int) -> None:
    """Save a sample of the training patches, by which a prediction knows unfamiliar tissue. One case gives none."""
    import torch

    from classify.out_of_distribution import MARGIN, OutOfDistributionReference
    from wsi_ipf.workflow.training import save_state

    by_image = [patch_features(image, features.batches(image.entry)) for image in images]
    cases = np.repeat([image.entry.case for image in images], [len(patches) for patches in by_image])
    sampled = sample_evenly_by_case(cases, REFERENCE_PATCHES, np.random.default_rng(seed))
    patches = np.concatenate(by_image)[sampled]
    bags = [torch.from_numpy(patches[cases[sampled] == case]) for case in np.unique(cases[sampled])]
    if len(bags) > 1:
        reference = OutOfDistributionReference.fit(bags)
        reach = reference.reach * REFERENCE_MARGIN / MARGIN
        save_state(reference._replace(reach=reach)._asdict(), folder / REFERENCE_FILE)


def _sample_squares(squares: LabelledSquares, rng: np.random.Generator) -> LabelledSquares:
    """Return a sample of each finding and of the unoutlined tissue, spread evenly over the cases, in order."""
    sampled = []
    for target in np.setdiff1d(squares.target, [LEFT_OUT]):
        members = np.flatnonzero(squares.target == target)
        sampled.append(members[sample_evenly_by_case(squares.case[members], MAX_EXAMPLES_PER_FINDING, rng)])
    return squares.take(np.sort(np.concatenate(sampled)))


def _prevalence_weights(targets: Ints, areas: Ints) -> Floats:
    """Return sample weights that sum, for each finding, to its area to the power of `PREVALENCE_POWER`."""
    finding_weights = areas[targets] ** PREVALENCE_POWER
    return finding_weights / np.bincount(targets)[targets]


def _select_examples_of_other(
    features: Features, sample: LabelledSquares, squares: LabelledSquares, mode: UnoutlinedMode
) -> Mask:
    """Return a mask of the sampled squares that are examples of `other`.

    Pathologists outline either all of a finding, or only examples of it. In `auto` mode, the unoutlined tissue's
    similarity to the outlines tells which they did.
    """
    unoutlined = sample.target == UNOUTLINED
    has_one_finding = len(np.unique(sample.target[~unoutlined])) == 1
    if mode == "other" or (mode == "auto" and has_one_finding):
        return unoutlined
    is_other = np.zeros(len(features), bool)
    if mode == "auto" and squares.clear_of_outlines.mean() >= MIN_UNOUTLINED_SHARE:
        has_several_cases = sample.case.max() > 0
        groups = sample.case if has_several_cases else sample.patch
        similarity = outline_similarity(features, ~unoutlined, groups)
        dissimilar_share = similarity.dissimilar[sample.clear_of_outlines[unoutlined]].mean()
        if dissimilar_share >= MIN_DISSIMILAR_SHARE:
            is_other[unoutlined] = ~similarity.typical
    return is_other


class OutlineSimilarity(NamedTuple):
    """Masks, over the unoutlined examples, of how they compare with the outlined ones."""

    dissimilar: Mask  # they resemble no outline
    typical: Mask  # they resemble the outlines as much as most of the outlines' own squares do


def outline_similarity(features: Features, in_outline: Mask, groups: Ints) -> OutlineSimilarity:
    """Compare the unoutlined examples with the outlined ones, by a regression that tells the two apart.

    The examples of the even groups are scored by a regression that was fitted to the odd groups, and the reverse.
    """
    scores = np.zeros(len(features))
    for held_out in (groups % 2 == 0, groups % 2 == 1):
        targets = in_outline[~held_out].astype(np.int64)
        if len(np.unique(targets)) == 2:
            balanced_weights = 1 / np.bincount(targets)[targets]
            classifier = fit_square_regression(features[~held_out], targets, balanced_weights, num_findings=2)
            scores[held_out] = features[held_out] @ classifier.weights[:, 1] + classifier.intercepts[1]
    outlier_score, typical_score = np.quantile(scores[in_outline], [OUTLIER_QUANTILE, TYPICAL_QUANTILE])
    unoutlined_scores = scores[~in_outline]
    return OutlineSimilarity(dissimilar=unoutlined_scores < outlier_score, typical=unoutlined_scores > typical_score)
