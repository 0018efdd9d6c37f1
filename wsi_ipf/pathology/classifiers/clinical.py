"""Models of clinical covariates, alone and combined with a slide's features."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.settings import Settings
from wsi_ipf.pathology.classifiers.model import MODEL_KIND, ModelJob, SavedModel, TrainingDetails, TrainingSpec
from wsi_ipf.pathology.classifiers.pooled import POOL, held_out_logits, labelled_bags, pooling_cost
from wsi_ipf.pathology.cohort.covariates import Covariate, CovariateValue, normalise_category
from wsi_ipf.pathology.store.cases import open_view
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Step, Task, TaskContext, TaskResult

Indices = NDArray[np.intp]

MAX_Z_SCORE = 5  # a number counts for no more than this, so that one slip cannot decide a case
INNER_FOLDS = 5
PULL_TO_ONE = 4.0  # on the weights of the evidence, which a few dozen cases hardly settle


class CovariateEncoder(Record):
    """A covariate as columns whose mean over the training cases is 0, which is what a missing value gets."""

    name: str
    numeric: bool
    unit: str = ""
    mean: float = 0
    deviation: float = 0  # 0 if the training cases do not differ
    shares: dict[str, float] = Field(default_factory=dict)  # of the categories
    cases: int | None = None  # how many these figures rest on; None where that was not recorded

    @classmethod
    def of(cls, covariate: Covariate, cases: Sequence[str]) -> "CovariateEncoder":
        known = [covariate.values[case] for case in cases if case in covariate.values]
        if not covariate.numeric:
            shares = {str(name): count / len(known) for name, count in sorted(Counter(known).items())}
            return cls(name=covariate.name, numeric=False, shares=shares, cases=len(known))
        numbers = np.array(known or [0], float)
        deviation = numbers.std() if np.ptp(numbers) else 0
        # Where most cases have one value, such as 0, the mean and deviation tell of the others alone.
        alike = max(Counter(known).values(), default=0)
        informative = len(known) - alike if 2 * alike >= len(known) else len(known)
        return cls(
            name=covariate.name,
            numeric=True,
            unit=covariate.unit,
            mean=numbers.mean(),
            deviation=deviation,
            cases=informative,
        )

    def knows(self, value: CovariateValue) -> bool:
        if isinstance(value, str):
            return normalise_category(value) in map(normalise_category, self.shares)
        return not self.deviation or abs(value - self.mean) <= MAX_Z_SCORE * self.deviation

    def columns(self, value: CovariateValue | None) -> list[float]:
        if isinstance(value, str) and self.knows(value):
            return [
                (normalise_category(value) == normalise_category(name)) - share for name, share in self.shares.items()
            ]
        if isinstance(value, float) and self.deviation:
            return [float(np.clip((value - self.mean) / self.deviation, -MAX_Z_SCORE, MAX_Z_SCORE))]
        return [0.0] * (len(self.shares) or 1)


class CovariateRegression(Record):
    codings: list[CovariateEncoder]
    weights: list[list[float]]  # a row for each class
    intercepts: list[float]

    @classmethod
    def fitted(cls, covariates: Sequence[Covariate], cases: Sequence[str], truth: Indices) -> "CovariateRegression":
        """The classes weigh alike, as in every other arm."""
        from sklearn.linear_model import LogisticRegression

        codings = [CovariateEncoder.of(covariate, cases) for covariate in covariates]
        fit = LogisticRegression(class_weight="balanced", tol=1e-8, max_iter=1000)
        fit.fit(_design(codings, covariates, cases), truth)
        weights, intercepts = fit.coef_, fit.intercept_
        if len(weights) == 1:  # of two classes, scikit-learn gives the second's alone
            weights, intercepts = np.vstack([np.zeros_like(weights), weights]), np.append(0, intercepts)
        return cls(codings=codings, weights=weights.tolist(), intercepts=intercepts.tolist())

    def logits(self, covariates: Sequence[Covariate], cases: Sequence[str]) -> Floats:
        return _design(self.codings, covariates, cases) @ np.array(self.weights).T + self.intercepts


def _design(codings: Sequence[CovariateEncoder], covariates: Sequence[Covariate], cases: Sequence[str]) -> Floats:
    pairs = zip(codings, covariates, strict=True)
    return np.hstack([[coding.columns(covariate.values.get(case)) for case in cases] for coding, covariate in pairs])


def evidence_weights(truth: Indices, logits_of: Callable[[Indices, Indices], Floats]) -> list[float]:
    """By how much to multiply each source's logits before adding them, judged on cases that its fit has not seen.

    `logits_of(training, held_out)` fits every source, and returns sources x held-out cases x classes.
    One regression on everything would lose three covariates among a thousand features.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    counts, everyone = np.bincount(truth), np.arange(len(truth))
    if counts.min() < 2:  # holding that case out would leave its class unlearned
        return [1.0, 1.0]
    folds = np.argsort(np.argsort(truth, kind="stable")) % INNER_FOLDS
    parts = [logits_of(everyone[folds != fold], everyone[folds == fold]) for fold in np.unique(folds)]
    logits, held_out = np.concatenate(parts, 1), truth[np.argsort(folds, kind="stable")]
    balance = counts.mean() / counts[held_out]

    def loss(weights: Floats) -> float:
        likelihoods = log_softmax(np.tensordot(weights, logits, 1), 1)[everyone, held_out]
        return -balance @ likelihoods + PULL_TO_ONE / 2 * np.sum((weights - 1) ** 2)

    return minimize(loss, np.ones(2), bounds=[(0, None)] * 2).x.tolist()


class ClinicalModel(Record):
    """What a model's manifest holds of its covariates."""

    regression: CovariateRegression
    clinical_weight: float = 1
    slide_weight: float = 0

    def probabilities(self, covariates: Sequence[Covariate], by_slide: dict[str, Floats]) -> dict[str, Floats]:
        """Of each case, from those that its slides alone give."""
        return dict(zip(by_slide, self._combined(covariates, list(by_slide), list(by_slide.values())), strict=True))

    def slide_probabilities(
        self, covariates: Sequence[Covariate], by_tissue: Mapping[tuple[str, str], Floats]
    ) -> dict[tuple[str, str], Floats]:
        """Return what each case would get with only one of its slides. Both are keyed by case and slide."""
        cases = [case for case, _ in by_tissue]
        return dict(zip(by_tissue, self._combined(covariates, cases, list(by_tissue.values())), strict=True))

    def _combined(self, covariates: Sequence[Covariate], cases: Sequence[str], by_tissue: Sequence[Floats]) -> Floats:
        from scipy.special import softmax

        slide_logits = np.log(np.maximum(by_tissue, np.finfo(float).tiny))
        logits = self.clinical_weight * self.regression.logits(covariates, cases)
        return softmax(logits + self.slide_weight * slide_logits, 1)


class ClinicalDetails(Record):
    clinical: ClinicalModel | None = None


def load_clinical_model(model: SavedModel) -> ClinicalModel | None:
    """None if it takes no covariates."""
    return model.artifact.details_as(ClinicalDetails).clinical


class CovariateJob(Settings):
    """A task of their own, so that a model's key covers the patients' values and its folder holds none."""

    covariates: list[Covariate]  # with their values by case digest


def covariate_task(name: str, covariates: Sequence[Covariate]) -> Task:
    digested = [
        covariate.model_copy(update={"values": {case_digest(case): x for case, x in covariate.values.items()}})
        for covariate in covariates
    ]
    return Task(name, SAVE_COVARIATES, CovariateJob(covariates=digested), {}, 0)


def read_saved_covariates(artifact: Artifact, cases: Collection[str]) -> list[Covariate]:
    """Only these cases' values."""
    digests = {case: case_digest(case) for case in cases}
    return [
        covariate.model_copy(
            update={"values": {case: covariate.values[x] for case, x in digests.items() if x in covariate.values}}
        )
        for covariate in artifact.settings_as(CovariateJob).covariates
    ]


def _record(context: TaskContext, job: CovariateJob) -> TaskResult:
    return TaskResult(Lineage(), {})


def clinical_task(name: str, store: Artifact, covariates: Task, spec: TrainingSpec) -> Task:
    job = ModelJob(**spec.job_fields(store), backbone=None, marks=())
    return Task(name, FIT_CLINICAL, job, {"covariates": covariates, "store": store}, 0)


def _fit_alone(context: TaskContext, job: ModelJob) -> TaskResult:
    store = context.inputs["store"]
    view = open_view(store, job.cases)
    labels = dict(sorted((entry.case, entry.label) for entry in view.entries))
    truth = np.array([job.classes.class_index(label) for label in labels.values()])
    regression = CovariateRegression.fitted(
        read_saved_covariates(context.inputs["covariates"], labels), list(labels), truth
    )
    details = TrainingDetails.on(view, store, job.classes).model_dump(mode="json")
    return TaskResult(
        view.lineage.without_patch_fingerprints(), details | _recorded(ClinicalModel(regression=regression))
    )


def combined_task(pooled: Task, covariates: Task) -> Task:
    """It fits what `pooled` would, and then the covariates beside it."""
    return replace(pooled, step=FIT_COMBINED, inputs={**pooled.inputs, "covariates": covariates})


def _fit_combined(context: TaskContext, job: ModelJob) -> TaskResult:
    lineage, details = POOL.function(context, job)
    by_case, truth = labelled_bags(context, open_view(context.inputs["store"], job.cases), job.classes)
    cases, bags = list(by_case), list(by_case.values())
    covariates = read_saved_covariates(context.inputs["covariates"], cases)

    def logits_of(training: Indices, held_out: Indices) -> Floats:
        regression = CovariateRegression.fitted(covariates, [cases[number] for number in training], truth[training])
        clinical = regression.logits(covariates, [cases[number] for number in held_out])
        return np.stack([clinical, held_out_logits(job, bags, truth, training, held_out)])

    clinical_weight, slide_weight = evidence_weights(truth, logits_of)
    regression = CovariateRegression.fitted(covariates, cases, truth)
    fitted = ClinicalModel(regression=regression, clinical_weight=clinical_weight, slide_weight=slide_weight)
    return TaskResult(lineage, {**details, **_recorded(fitted)})


def _recorded(clinical: ClinicalModel) -> dict[str, object]:
    return ClinicalDetails(clinical=clinical).model_dump(mode="json")


SAVE_COVARIATES = Step("covariates", _record, version=1, needs_device=False)
FIT_CLINICAL = Step(MODEL_KIND, _fit_alone, version=1, needs_device=False)
FIT_COMBINED = Step(MODEL_KIND, _fit_combined, version=1, cost=pooling_cost)
