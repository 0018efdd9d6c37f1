"""Logistic regression on covariates, and the weighing of its evidence against a slide's."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wsi_ipf.core.arrays import Floats
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.pathology.cohort.cells import usual_word
from wsi_ipf.pathology.cohort.covariates import Covariate, Value
from wsi_ipf.workflow.records import Record

Numbers = NDArray[np.intp]

FAR_DEVIATIONS = 5  # a number counts for no more than this, so that one slip cannot decide a case
INNER_FOLDS = 5
PULL_TO_ONE = 4.0  # on the weights of the evidence, which a few dozen cases hardly settle


class Coding(Record):
    """A covariate as columns whose mean over the training cases is 0, which is what a missing value gets."""

    name: str
    numeric: bool
    unit: str = ""
    mean: float = 0
    deviation: float = 0  # 0 if the training cases do not differ
    shares: dict[str, float] = Field(default_factory=dict)  # of the categories
    cases: int | None = None  # how many these figures rest on; None where that was not recorded

    @classmethod
    def of(cls, covariate: Covariate, cases: Sequence[str]) -> "Coding":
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

    def knows(self, value: Value) -> bool:
        if isinstance(value, str):
            return usual_word(value) in map(usual_word, self.shares)
        return not self.deviation or abs(value - self.mean) <= FAR_DEVIATIONS * self.deviation

    def columns(self, value: Value | None) -> list[float]:
        if isinstance(value, str) and self.knows(value):
            return [(usual_word(value) == usual_word(name)) - share for name, share in self.shares.items()]
        if isinstance(value, float) and self.deviation:
            return [float(np.clip((value - self.mean) / self.deviation, -FAR_DEVIATIONS, FAR_DEVIATIONS))]
        return [0.0] * (len(self.shares) or 1)


class Regression(Record):
    codings: list[Coding]
    weights: list[list[float]]  # a row for each class
    intercepts: list[float]

    @classmethod
    def fitted(cls, covariates: Sequence[Covariate], cases: Sequence[str], truth: Numbers) -> "Regression":
        """The classes weigh alike, as in every other arm."""
        from sklearn.linear_model import LogisticRegression

        codings = [Coding.of(covariate, cases) for covariate in covariates]
        fit = LogisticRegression(class_weight="balanced", tol=1e-8, max_iter=1000)
        fit.fit(_design(codings, covariates, cases), truth)
        weights, intercepts = fit.coef_, fit.intercept_
        if len(weights) == 1:  # of two classes, scikit-learn gives the second's alone
            weights, intercepts = np.vstack([np.zeros_like(weights), weights]), np.append(0, intercepts)
        return cls(codings=codings, weights=weights.tolist(), intercepts=intercepts.tolist())

    def logits(self, covariates: Sequence[Covariate], cases: Sequence[str]) -> Floats:
        return _design(self.codings, covariates, cases) @ np.array(self.weights).T + self.intercepts


def _design(codings: Sequence[Coding], covariates: Sequence[Covariate], cases: Sequence[str]) -> Floats:
    pairs = zip(codings, covariates, strict=True)
    return np.hstack([[coding.columns(covariate.values.get(case)) for case in cases] for coding, covariate in pairs])


def evidence_weights(truth: Numbers, logits_of: Callable[[Numbers, Numbers], Floats]) -> list[float]:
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


class Clinical(Record):
    """What a model's manifest holds of its covariates."""

    regression: Regression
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
    clinical: Clinical | None = None


def clinical_of(model: Model) -> Clinical | None:
    """None if it takes no covariates."""
    return model.artifact.details_as(ClinicalDetails).clinical
