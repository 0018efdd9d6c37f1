"""Models of clinical covariates, alone and combined with a slide's features.

The model comes first. Then come three tasks: recording the covariates, fitting to them alone, and fitting to both.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field

from classify.cross_validation import Indices
from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.settings import Settings
from wsi_ipf.pathology.classifiers.model import MODEL_KIND, ModelJob, SavedModel, TrainingDetails, TrainingSpec
from wsi_ipf.pathology.classifiers.pooled import POOL, Refitter, pooling_cost
from wsi_ipf.pathology.cohort.covariates import Covariate, CovariateValue, normalise_category
from wsi_ipf.pathology.store.cases import open_view
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Step, Task, TaskContext, TaskResult

MAX_Z_SCORE = 5  # numbers are clipped to this, so that one slip cannot decide a case
INNER_FOLDS = 5
EVIDENCE_WEIGHT_PENALTY = 4.0  # an L2 penalty towards 1, as a few dozen cases hardly settle the weights


class CovariateEncoder(Record):
    """The encoder of a covariate into columns whose training mean is 0, which is what a missing value gets."""

    name: str
    numeric: bool
    unit: str = ""
    mean: float = 0
    deviation: float = 0  # the std; 0 if the training cases do not differ
    shares: dict[str, float] = Field(default_factory=dict)  # of the categories
    cases: int | None = None  # how many these statistics rest on; None where that was not recorded

    @classmethod
    def from_covariate(cls, covariate: Covariate, cases: Sequence[str]) -> "CovariateEncoder":
        """Fit an encoder to the covariate's values for these cases."""
        known = [covariate.values[case] for case in cases if case in covariate.values]
        if not covariate.numeric:
            shares = {str(name): count / len(known) for name, count in sorted(Counter(known).items())}
            return cls(name=covariate.name, numeric=False, shares=shares, cases=len(known))
        values = np.array(known or [0], float)
        std = values.std() if np.ptp(values) else 0
        # Where most cases have one value, such as 0, the mean and std tell of the others alone.
        commonest = max(Counter(known).values(), default=0)
        informative = len(known) - commonest if 2 * commonest >= len(known) else len(known)
        return cls(
            name=covariate.name,
            numeric=True,
            unit=covariate.unit,
            mean=values.mean(),
            deviation=std,
            cases=informative,
        )

    def is_usual(self, value: CovariateValue) -> bool:
        """Return whether a value is a known category, or a number that is not clipped."""
        if isinstance(value, str):
            return normalise_category(value) in map(normalise_category, self.shares)
        return not self.deviation or abs(value - self.mean) <= MAX_Z_SCORE * self.deviation

    def columns(self, value: CovariateValue | None) -> list[float]:
        """Return a value's z-score, or its centred one-hot code. A missing or unknown value gives zeros."""
        if isinstance(value, str) and self.is_usual(value):
            category = normalise_category(value)
            return [(category == normalise_category(name)) - share for name, share in self.shares.items()]
        if isinstance(value, float) and self.deviation:
            return [float(np.clip((value - self.mean) / self.deviation, -MAX_Z_SCORE, MAX_Z_SCORE))]
        return [0.0] * (len(self.shares) or 1)


class CovariateRegression(Record):
    """A logistic regression on encoded covariates."""

    codings: list[CovariateEncoder]
    weights: list[list[float]]  # a row for each class
    intercepts: list[float]

    @classmethod
    def fit(cls, covariates: Sequence[Covariate], cases: Sequence[str], targets: Indices) -> "CovariateRegression":
        """Fit a regression to these cases. The classes weigh alike, as in every other arm."""
        from sklearn.linear_model import LogisticRegression

        encoders = [CovariateEncoder.from_covariate(covariate, cases) for covariate in covariates]
        estimator = LogisticRegression(class_weight="balanced", tol=1e-8, max_iter=1000)
        estimator.fit(_design_matrix(encoders, covariates, cases), targets)
        weights = estimator.coef_
        intercepts = estimator.intercept_
        if len(weights) == 1:  # of two classes, scikit-learn gives the second's alone
            weights = np.vstack([np.zeros_like(weights), weights])
            intercepts = np.append(0, intercepts)
        return cls(codings=encoders, weights=weights.tolist(), intercepts=intercepts.tolist())

    def logits(self, covariates: Sequence[Covariate], cases: Sequence[str]) -> Floats:
        """Return the logits of these cases, cases x classes."""
        return _design_matrix(self.codings, covariates, cases) @ np.array(self.weights).T + self.intercepts


def _design_matrix(
    encoders: Sequence[CovariateEncoder], covariates: Sequence[Covariate], cases: Sequence[str]
) -> Floats:
    """Return the encoded covariates, cases x columns."""
    blocks = []
    for encoder, covariate in zip(encoders, covariates, strict=True):
        blocks.append([encoder.columns(covariate.values.get(case)) for case in cases])
    return np.hstack(blocks)


class ClinicalModel(Record):
    """The part of a model that takes covariates, with the weights by which its logits and the slides' add up."""

    regression: CovariateRegression
    clinical_weight: float = 1
    slide_weight: float = 0

    def probabilities(self, covariates: Sequence[Covariate], by_tissue: dict[str, Floats]) -> dict[str, Floats]:
        """Return each case's class probabilities, from its covariates and those of its tissue alone."""
        combined = self._combine(covariates, list(by_tissue), list(by_tissue.values()))
        return dict(zip(by_tissue, combined, strict=True))

    def slide_probabilities(
        self, covariates: Sequence[Covariate], by_tissue: Mapping[tuple[str, str], Floats]
    ) -> dict[tuple[str, str], Floats]:
        """Return what each case would get with only one of its slides. Both are keyed by case and slide."""
        cases = [case for case, _ in by_tissue]
        combined = self._combine(covariates, cases, list(by_tissue.values()))
        return dict(zip(by_tissue, combined, strict=True))

    def _combine(self, covariates: Sequence[Covariate], cases: Sequence[str], by_tissue: Sequence[Floats]) -> Floats:
        from scipy.special import softmax

        slide_logits = np.log(np.maximum(by_tissue, np.finfo(float).tiny))
        logits = self.clinical_weight * self.regression.logits(covariates, cases)
        return softmax(logits + self.slide_weight * slide_logits, 1)


class ClinicalDetails(Record):
    """The part of a model's manifest that holds its `ClinicalModel`."""

    clinical: ClinicalModel | None = None


def load_clinical_model(model: SavedModel) -> ClinicalModel | None:
    """Return the clinical part of a model, or None if it takes no covariates."""
    return model.artifact.details_as(ClinicalDetails).clinical


class CovariateJob(Settings):
    """The settings of the task that records the covariates.

    They have a task of their own, so that a model's key covers the patients' values and its folder holds none.
    """

    covariates: list[Covariate]  # with their values by case digest


def covariate_task(name: str, covariates: Sequence[Covariate]) -> Task:
    """Return the task that records the covariates in its manifest, with digests in place of the cases' ids."""
    hashed = []
    for covariate in covariates:
        values = {case_digest(case): value for case, value in covariate.values.items()}
        hashed.append(covariate.model_copy(update={"values": values}))
    return Task(name, SAVE_COVARIATES, CovariateJob(covariates=hashed), {}, 0)


def _save_covariates(context: TaskContext, job: CovariateJob) -> TaskResult:
    """Do nothing, as the runner writes the job into the manifest."""
    return TaskResult(Lineage(), {})


SAVE_COVARIATES = Step("covariates", _save_covariates, version=1, needs_device=False)


def read_saved_covariates(artifact: Artifact, cases: Collection[str]) -> list[Covariate]:
    """Return the covariates that a `covariate_task` recorded, with the values of these cases alone."""
    digests = {case: case_digest(case) for case in cases}
    covariates = []
    for saved in artifact.settings_as(CovariateJob).covariates:
        values = {case: saved.values[digest] for case, digest in digests.items() if digest in saved.values}
        covariates.append(saved.model_copy(update={"values": values}))
    return covariates


def clinical_task(name: str, store: Artifact, covariates: Task, spec: TrainingSpec) -> Task:
    """Return the task that fits a regression to the covariates alone."""
    job = ModelJob(**spec.job_fields(store), backbone=None, marks=())
    return Task(name, FIT_CLINICAL, job, {"covariates": covariates, "store": store}, 0)


def _fit_clinical(context: TaskContext, job: ModelJob) -> TaskResult:
    store = context.inputs["store"]
    view = open_view(store, job.cases)
    labels = dict(sorted((entry.case, entry.label) for entry in view.entries))
    targets = np.array([job.classes.class_index(label) for label in labels.values()])
    covariates = read_saved_covariates(context.inputs["covariates"], labels)
    regression = CovariateRegression.fit(covariates, list(labels), targets)
    details = TrainingDetails.from_training(view, store, job.classes).model_dump(mode="json")
    details |= _clinical_details(ClinicalModel(regression=regression))
    return TaskResult(view.lineage.without_patch_fingerprints(), details)


FIT_CLINICAL = Step(MODEL_KIND, _fit_clinical, version=1, needs_device=False)


def combined_task(pooled: Task, covariates: Task) -> Task:
    """Return the task that fits what `pooled` would, and a regression on the covariates beside it."""
    revision = pooled.step.version - POOL.version  # of its kind of model
    step = replace(FIT_COMBINED, version=FIT_COMBINED.version + revision)
    return replace(pooled, step=step, inputs={**pooled.inputs, "covariates": covariates})


def _fit_combined(context: TaskContext, job: ModelJob) -> TaskResult:
    """Fit the head and the regression, and weigh the two by cross-validation within the training cases."""
    lineage, details = POOL.function(context, job)
    view = open_view(context.inputs["store"], job.cases)
    cases = sorted(view.by_case())
    covariates = read_saved_covariates(context.inputs["covariates"], cases)
    refitter = Refitter.for_job(context, job, view)
    clinical_model = fit_clinical_model(covariates, cases, refitter.targets, np.arange(len(cases)), refitter)
    return TaskResult(lineage, {**details, **_clinical_details(clinical_model)})


def fit_clinical_model(
    covariates: Sequence[Covariate], cases: Sequence[str], targets: Indices, among: Indices, slides: Refitter | None
) -> ClinicalModel:
    """Fit the regression to the cases at the indices `among`, and weigh it against their slides' model, if any."""

    def fit_regression(training: Indices) -> CovariateRegression:
        return CovariateRegression.fit(covariates, [cases[index] for index in training], targets[training])

    if not slides:
        return ClinicalModel(regression=fit_regression(among))

    def fit_and_score(training: Indices, held_out: Indices) -> Floats:
        held_out_cases = [cases[index] for index in among[held_out]]
        clinical_logits = fit_regression(among[training]).logits(covariates, held_out_cases)
        return np.stack([clinical_logits, slides.held_out_logits(among[training], among[held_out])])

    clinical_weight, slide_weight = evidence_weights(targets[among], fit_and_score)
    return ClinicalModel(regression=fit_regression(among), clinical_weight=clinical_weight, slide_weight=slide_weight)


def evidence_weights(targets: Indices, fit_and_score: Callable[[Indices, Indices], Floats]) -> list[float]:
    """Return the factors for two models' logits that best predict the cases that their fits have not seen.

    The models are fitted apart, as one regression on everything would lose three covariates among a thousand features.

    Args:
        targets: The index of each case's class.
        fit_and_score: Takes the indices of the training and the held-out cases, fits both models, and returns their
            logits as 2 x held-out cases x classes.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    counts = np.bincount(targets)
    indices = np.arange(len(targets))
    if counts.min() < 2:  # holding that case out would leave its class unlearned
        return [1.0, 1.0]
    ranks = np.argsort(np.argsort(targets, kind="stable"))
    folds = ranks % INNER_FOLDS  # stratified, as the ranks run through one class after another
    fold_logits = [fit_and_score(indices[folds != fold], indices[folds == fold]) for fold in np.unique(folds)]
    logits = np.concatenate(fold_logits, 1)
    held_out_targets = targets[np.argsort(folds, kind="stable")]
    class_weights = counts.mean() / counts[held_out_targets]

    def loss(weights: Floats) -> float:
        log_likelihoods = log_softmax(np.tensordot(weights, logits, 1), 1)[indices, held_out_targets]
        return -class_weights @ log_likelihoods + EVIDENCE_WEIGHT_PENALTY / 2 * np.sum((weights - 1) ** 2)

    return minimize(loss, np.ones(2), bounds=[(0, None)] * 2).x.tolist()


def _clinical_details(clinical: ClinicalModel) -> dict[str, object]:
    return ClinicalDetails(clinical=clinical).model_dump(mode="json")


FIT_COMBINED = Step(MODEL_KIND, _fit_combined, version=1, cost=pooling_cost)
