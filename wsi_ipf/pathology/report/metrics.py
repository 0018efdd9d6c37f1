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
    """The metrics of one model's, or one cross-validation's, table of cases or of patches.

    Each of `classes.columns` is measured against the rest. With several, the headline metrics are their means. An item
    is a row of one repeat: a case or a patch.

    Args:
        table: The columns `case`, `label` and those of `classes.columns`, and optionally `fold` and `repeat`.
        classes: What the model tells apart.

    Attributes:
        case_indices: The index of each item's case.
        labels: Each case's label.
        folds: Each case's fold.
        targets: Whether each case is of each class, cases x columns.
        scores: The probabilities, repeats x items x columns.
        called: Whether each class is called, repeats x items x columns.
        correct: Whether each call is right, repeats x items.
    """

    def __init__(self, table: pd.DataFrame, classes: Classes) -> None:
        repeats = [rows for _, rows in table.groupby("repeat")] if "repeat" in table else [table]
        first = repeats[0]
        self.classes = classes
        _, rows, self.case_indices = np.unique(first["case"].to_numpy(str), return_index=True, return_inverse=True)
        self.labels = first["label"].to_numpy(str)[rows]
        self.folds = first["fold"].to_numpy(str)[rows] if "fold" in first else np.full(len(rows), "")
        self.cross_validated = len(set(self.folds)) > 1
        class_of = {label: classes.class_name(label) for label in set(self.labels)}
        self.targets = np.array([[class_of[label] == name for name in classes.columns] for label in self.labels])
        self.scores = np.array([repeat[list(classes.columns.values())].to_numpy(float) for repeat in repeats])
        self.called = predicted_mask(self.scores)
        self.correct = (self.called == self.targets[self.case_indices]).all(2)

    @property
    def _has_patch_items(self) -> bool:
        return len(self.case_indices) > len(self.targets)

    def compute(self) -> dict[str, Any]:
        """Return the metrics as metrics.json holds them. With repeats, every value is their mean."""
        per_class = {name: self._measure_against_rest(column) for column, name in enumerate(self.classes.columns)}
        metrics = self._average_classes(per_class) if self.classes.is_multiclass else per_class[self.classes.positive]
        if self._has_patch_items:
            return metrics
        # An AUC compares cases within a fold, so a fold of one class adds nothing to it.
        mixed_folds = {fold for fold in self.folds if len(np.unique(self.targets[self.folds == fold], axis=0)) > 1}
        return metrics | {
            "cases_in_auc": sum(fold in mixed_folds for fold in self.folds),
            "calibration": self._calibration(),
            "by_label": None if self.classes.is_multiclass else self._by_label(),
        }

    def difference_from(self, other: "Metrics") -> dict[str, Any]:
        """Return the paired differences in AUC and accuracy from a table of the same cases, and their verdict."""
        gained = self._count_correct_by_case() - other._count_correct_by_case()
        cases = len(gained)
        cross_validated = self.cross_validated or other.cross_validated
        accuracy = paired_difference_interval(
            float(gained.mean()), gained.var() / cases, cases, cross_validated, unseen=1
        )
        difference = {"auc": None, "accuracy": accuracy._asdict(), "reading": CANNOT_TELL, "needed": None}
        columns = self._columns_with_pairs() & other._columns_with_pairs()
        if columns.any():
            paired = PairedComparison(self._model_scores(columns), other._model_scores(columns))
            auc = paired.auc_difference()
            needed = paired.cases_needed()._asdict() if comparison_verdict(auc) == CANNOT_TELL else None
            difference |= {"auc": auc._asdict(), "reading": comparison_verdict(auc), "needed": needed}
        return difference

    def _model_scores(self, columns: BoolArray) -> ModelScores:
        by_case = self.scores[:, np.argsort(self.case_indices)]
        return ModelScores(self.targets[:, columns], self.folds, by_case[..., columns])

    def _columns_with_pairs(self) -> BoolArray:
        """Return whether each class has a fold with both a case of it and a case of another."""
        return np.array([bool(set(self.folds[side]) & set(self.folds[~side])) for side in self.targets.T])

    def _count_correct_by_case(self) -> FloatArray:
        return np.bincount(self.case_indices, self.correct.mean(0)).astype(float)

    def _measure_against_rest(self, column: int) -> dict[str, Any]:
        """Return one class's metrics against all other classes."""
        by_case = self.targets[:, column]
        scores = self.scores[..., column]
        called = self.called[..., column]
        targets = by_case[self.case_indices]
        tally = CaseTally(by_case, self.folds, self.case_indices, scores, called)
        estimates = BinaryMetrics(tally).estimates
        confusions = [astuple(ConfusionMatrix.from_scores(targets, repeat)) for repeat in called]
        mean_counts = map(_as_count, np.mean(confusions, 0))
        metrics: dict[str, Any] = {
            "count": len(targets),
            **_with_intervals(estimates),
            "confusion": dict(zip(ConfusionMatrix.__annotations__, mean_counts, strict=True)),
        }
        if len(scores) > 1:
            repeats = [
                CaseTally(by_case, self.folds, self.case_indices, scores[[n]], called[[n]]).point_estimates()
                for n in range(len(scores))
            ]
            metrics["repeats"] = {name: [repeat[name] for repeat in repeats] for name in metrics["intervals"]}
            metrics["deviation_over_repeats"] = _stds(metrics["repeats"])
        if estimates["auc_pooled"]:
            rates = roc_curve(np.tile(targets, len(scores)), scores.ravel())
            kept = np.unique(np.linspace(0, len(rates[0]) - 1, MAX_ROC_POINTS).round().astype(int))
            metrics["roc"] = {
                "false_positive_rate": rates[0][kept].tolist(),
                "true_positive_rate": rates[1][kept].tolist(),
            }
        return metrics

    def _average_classes(self, per_class: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        """Return the means over the classes that occur. Averaging intervals' ends errs on the wide side."""
        present = [class_metrics for class_metrics in per_class.values() if class_metrics["sensitivity"] is not None]
        estimates: dict[str, Estimate | None] = {"accuracy": self._accuracy()}
        repeats = {"accuracy": self.correct.mean(1).tolist()}
        for name in ("sensitivity", "specificity", "auc", "auc_pooled", "brier"):
            defined = [class_metrics for class_metrics in present if class_metrics[name] is not None]
            ends = [[class_metrics[name], *class_metrics["intervals"][name]] for class_metrics in defined]
            estimates[name] = Estimate(*np.mean(ends, 0).tolist()) if defined else None
            if defined and len(self.scores) > 1:
                repeats[name] = np.mean([class_metrics["repeats"][name] for class_metrics in defined], 0).tolist()
        counts = self.targets[self.case_indices].T @ self.called.mean(0)
        confusion = {
            name: dict(zip(per_class, map(_as_count, row), strict=True))
            for name, row in zip(per_class, counts, strict=True)
        }
        spread = {"repeats": repeats, "deviation_over_repeats": _stds(repeats)} if len(self.scores) > 1 else {}
        return {
            "count": len(self.case_indices),
            **_with_intervals(estimates),
            **spread,
            "confusion": confusion,
            "classes": per_class,
        }

    def _accuracy(self) -> Estimate:
        correct = self._count_correct_by_case()
        items = np.bincount(self.case_indices).astype(float)
        if self._has_patch_items:
            return bootstrap_ratio(correct, items, self.cross_validated)
        return Estimate(float(correct.mean()), *wilson_interval(correct.sum(), len(correct), self.cross_validated))

    def _calibration(self) -> list[dict[str, Any]]:
        """Return the calibration bins. With several classes, they are of the called class's probability."""
        targets = self.targets[self.case_indices]
        scores = self.scores.mean(0)
        likeliest = np.arange(len(scores)), scores.argmax(1)
        return calibration_bins(targets[likeliest], scores[likeliest], self.cross_validated)

    def _by_label(self) -> dict[str, Any]:
        """Return how often each of the user's labels is called positive."""
        spelling = preferred_spellings(self.labels.tolist())
        called = self.called[..., 0].mean(0)
        labels = np.array([spelling[label] for label in self.labels[self.case_indices]])
        by_label = {}
        for label in sorted(set(labels.tolist()), key=lambda label: (not self.classes.is_positive(label), label)):
            cases = int(np.sum(labels == label))
            positive = float(called[labels == label].sum())
            interval = wilson_interval(positive, cases, self.cross_validated)
            by_label[label] = {"cases": cases, "called_positive": _as_count(positive), "interval": list(interval)}
        return by_label


def _with_intervals(estimates: Mapping[str, Estimate | None]) -> dict[str, Any]:
    """Return each estimate's value by its name, and their intervals under `intervals`."""
    values = {name: estimate.value if estimate else None for name, estimate in estimates.items()}
    intervals = {name: [estimate.low, estimate.high] for name, estimate in estimates.items() if estimate}
    return {**values, "intervals": intervals}


def _stds(repeats: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: float(np.std(values, ddof=1)) for name, values in repeats.items()}


def _as_count(mean: float) -> float:
    """Return a mean count as an int if it is whole, so that it is written without a decimal point."""
    return int(mean) if float(mean).is_integer() else float(mean)


def check_site_confounding(view: View, classes: Classes) -> dict[str, Any] | None:
    """Return each site's cases by class and whether site predicts the label, or None without two sites."""
    parts = view.by_case().values()
    sites = np.array([" and ".join(sorted({entry.site for entry in part.entries})) or "not given" for part in parts])
    targets = np.array([classes.class_name(part.entries[0].label) for part in parts])
    if len(set(sites)) < 2:
        return None
    counts = {
        str(site): [int(np.sum(targets[sites == site] == name)) for name in classes.roles]
        for site in sorted(set(sites))
    }
    p = association_p_value(sites, targets)
    return {"cases": counts, "p": p, "predicts_label": p <= SIGNIFICANCE_LEVEL}
