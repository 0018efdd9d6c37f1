"""Metrics of a table of scores, with intervals and paired differences, and the check for site confounding."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
import pandas as pd

from classify.comparison import CANNOT_TELL, ModelScores, PairedComparison, comparison_verdict
from classify.intervals import (
    BoolArray,
    Estimate,
    FloatArray,
    bootstrap_ratio,
    paired_difference_interval,
    wilson_interval,
)
from classify.metrics import (
    BinaryMetrics,
    CaseTally,
    ConfusionMatrix,
    association_p_value,
    calibration_bins,
    predicted_mask,
    roc_curve,
)
from wsi_ipf.core.names import preferred_spellings
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.results import SIGNIFICANCE_LEVEL
from wsi_ipf.pathology.store import View

MetricsDict = Mapping[str, Any]

MAX_ROC_POINTS = 500


class Metrics:
    """One model's, or one cross-validation's, table of cases or of patches.

    Each of `classes.columns` is measured against the rest. With several, the headline figures are their means.
    """

    def __init__(self, table: pd.DataFrame, classes: Classes) -> None:
        repeats = [rows for _, rows in table.groupby("repeat")] if "repeat" in table else [table]
        first, self.classes = repeats[0], classes
        _, rows, self.owners = np.unique(first["case"].to_numpy(str), return_index=True, return_inverse=True)
        self.labels = first["label"].to_numpy(str)[rows]
        self.folds = first["fold"].to_numpy(str)[rows] if "fold" in first else np.full(len(rows), "")
        self.cross_validated = len(set(self.folds)) > 1
        class_of = {label: classes.class_name(label) for label in set(self.labels)}
        self.truth = np.array([[class_of[label] == name for name in classes.columns] for label in self.labels])
        self.scores = np.array([repeat[list(classes.columns.values())].to_numpy(float) for repeat in repeats])
        self.called = predicted_mask(self.scores)
        self.right = (self.called == self.truth[self.owners]).all(2)  # repeats x items

    def compute(self) -> dict[str, Any]:
        """With repeats, each figure and count is their mean."""
        each = {name: self._against_rest(column) for column, name in enumerate(self.classes.columns)}
        measures = self._means(each) if self.classes.is_multiclass else each[self.classes.positive]
        if len(self.owners) > len(self.truth):
            return measures
        mixed = {fold for fold in self.folds if len(np.unique(self.truth[self.folds == fold], axis=0)) > 1}
        return measures | {
            "cases_in_auc": sum(fold in mixed for fold in self.folds),
            "calibration": self._calibration(),
            "by_label": None if self.classes.is_multiclass else self._by_label(),
        }

    def difference_from(self, other: "Metrics") -> dict[str, Any]:
        """The paired differences of two tables of the same cases, and their reading."""
        gained = self._right_by_case() - other._right_by_case()
        cases, cross_validated = len(gained), self.cross_validated or other.cross_validated
        accuracy = paired_difference_interval(
            float(gained.mean()), gained.var() / cases, cases, cross_validated, unseen=1
        )
        found = {"auc": None, "accuracy": accuracy._asdict(), "reading": CANNOT_TELL, "needed": None}
        if (columns := self._columns_with_pairs() & other._columns_with_pairs()).any():
            paired = PairedComparison(self._scoring(columns), other._scoring(columns))
            area = paired.auc_difference()
            needed = paired.cases_needed()._asdict() if comparison_verdict(area) == CANNOT_TELL else None
            found |= {"auc": area._asdict(), "reading": comparison_verdict(area), "needed": needed}
        return found

    def _scoring(self, columns: BoolArray) -> ModelScores:
        by_case = self.scores[:, np.argsort(self.owners)]
        return ModelScores(self.truth[:, columns], self.folds, by_case[..., columns])

    def _columns_with_pairs(self) -> BoolArray:
        return np.array([bool(set(self.folds[side]) & set(self.folds[~side])) for side in self.truth.T])

    def _right_by_case(self) -> FloatArray:
        return np.bincount(self.owners, self.right.mean(0)).astype(float)

    def _against_rest(self, column: int) -> dict[str, Any]:
        by_case, scores, called = self.truth[:, column], self.scores[..., column], self.called[..., column]
        truth, tally = by_case[self.owners], CaseTally(by_case, self.folds, self.owners, scores, called)
        estimates = BinaryMetrics(tally).estimates
        confusions = [astuple(ConfusionMatrix.from_scores(truth, repeat)) for repeat in called]
        measures: dict[str, Any] = {
            "count": len(truth),
            **_with_intervals(estimates),
            "confusion": dict(zip(ConfusionMatrix.__annotations__, map(_count, np.mean(confusions, 0)), strict=True)),
        }
        if len(scores) > 1:
            each = [
                CaseTally(by_case, self.folds, self.owners, scores[[n]], called[[n]]).point_estimates()
                for n in range(len(scores))
            ]
            measures["repeats"] = {name: [one[name] for one in each] for name in measures["intervals"]}
            measures["deviation_over_repeats"] = _deviations(measures["repeats"])
        if estimates["auc_pooled"]:
            rates = roc_curve(np.tile(truth, len(scores)), scores.ravel())
            kept = np.unique(np.linspace(0, len(rates[0]) - 1, MAX_ROC_POINTS).round().astype(int))
            measures["roc"] = {
                "false_positive_rate": rates[0][kept].tolist(),
                "true_positive_rate": rates[1][kept].tolist(),
            }
        return measures

    def _means(self, each: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        """Over the classes that occur. Averaging the ends of their intervals errs on the wide side."""
        present = [found for found in each.values() if found["sensitivity"] is not None]
        estimates: dict[str, Estimate | None] = {"accuracy": self._accuracy()}
        repeats = {"accuracy": self.right.mean(1).tolist()}
        for name in ("sensitivity", "specificity", "auc", "auc_pooled", "brier"):
            defined = [found for found in present if found[name] is not None]
            ends = [[found[name], *found["intervals"][name]] for found in defined]
            estimates[name] = Estimate(*np.mean(ends, 0).tolist()) if defined else None
            if defined and len(self.scores) > 1:
                repeats[name] = np.mean([found["repeats"][name] for found in defined], 0).tolist()
        counts = self.truth[self.owners].T @ self.called.mean(0)
        confusion = {
            name: dict(zip(each, map(_count, row), strict=True)) for name, row in zip(each, counts, strict=True)
        }
        spread = {"repeats": repeats, "deviation_over_repeats": _deviations(repeats)} if len(self.scores) > 1 else {}
        return {
            "count": len(self.owners),
            **_with_intervals(estimates),
            **spread,
            "confusion": confusion,
            "classes": each,
        }

    def _accuracy(self) -> Estimate:
        right, items = self._right_by_case(), np.bincount(self.owners).astype(float)
        if len(self.owners) > len(self.truth):
            return bootstrap_ratio(right, items, self.cross_validated)
        return Estimate(float(right.mean()), *wilson_interval(right.sum(), len(right), self.cross_validated))

    def _calibration(self) -> list[dict[str, Any]]:
        """With several classes, that of the probability given to the call."""
        truth, scores = self.truth[self.owners], self.scores.mean(0)
        likeliest = np.arange(len(scores)), scores.argmax(1)
        return calibration_bins(truth[likeliest], scores[likeliest], self.cross_validated)

    def _by_label(self) -> dict[str, Any]:
        """How often each of the user's labels is called positive."""
        spelling, called = preferred_spellings(self.labels.tolist()), self.called[..., 0].mean(0)
        labels, found = np.array([spelling[label] for label in self.labels[self.owners]]), {}
        for label in sorted(set(labels.tolist()), key=lambda label: (not self.classes.is_positive(label), label)):
            cases, positive = int(np.sum(labels == label)), float(called[labels == label].sum())
            interval = wilson_interval(positive, cases, self.cross_validated)
            found[label] = {"cases": cases, "called_positive": _count(positive), "interval": list(interval)}
        return found


def _with_intervals(estimates: Mapping[str, Estimate | None]) -> dict[str, Any]:
    intervals = {name: [found.low, found.high] for name, found in estimates.items() if found}
    return {name: found and found.value for name, found in estimates.items()} | {"intervals": intervals}


def _deviations(repeats: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: float(np.std(values, ddof=1)) for name, values in repeats.items()}


def _count(mean: float) -> float:
    return int(mean) if float(mean).is_integer() else float(mean)


def check_site_confounding(view: View, classes: Classes) -> dict[str, Any] | None:
    """Each site's cases by class, and whether site predicts the label. None without two sites."""
    parts = view.by_case().values()
    sites = np.array([" and ".join(sorted({entry.site for entry in part.entries})) or "not given" for part in parts])
    truth = np.array([classes.class_name(part.entries[0].label) for part in parts])
    if len(set(sites)) < 2:
        return None
    counts = {
        str(site): [int(np.sum(truth[sites == site] == name)) for name in classes.roles] for site in sorted(set(sites))
    }
    p = association_p_value(sites, truth)
    return {"cases": counts, "p": p, "predicts_label": p <= SIGNIFICANCE_LEVEL}
