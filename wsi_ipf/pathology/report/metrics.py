"""Metrics of a table of scores, with intervals and paired differences, and the check for site confounding."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
import pandas as pd

from classify.calibration import (
    INDETERMINATE_MARGIN,
    calibration_bins,
    calibration_intercept,
    calibration_slope,
    indeterminate_mask,
    predictive_values,
)
from classify.comparison import CANNOT_TELL, ModelScores, PairedComparison, comparison_verdict, mixed_fold_mask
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
    pair_weights,
    paired_roc_curve,
    predicted_mask,
)
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import preferred_spellings
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.results import SIGNIFICANCE_LEVEL
from wsi_ipf.pathology.store import View

MetricsDict = Mapping[str, Any]

MAX_ROC_POINTS = 500
SPLIT_COLUMN = "split"
SITE_METRICS = ("auc", "accuracy", "sensitivity", "specificity")


class Metrics:
    """The metrics of one model's, or one cross-validation's, table of cases or of patches.

    Each of `classes.columns` is measured against the rest. With several, the headline metrics are their means. An item
    is a row of one repeat: a case or a patch.

    Args:
        table: The columns `case`, `label` and those of `classes.columns`, and optionally `fold` and `repeat`. A table
            of cases may number several splits in the column `split`. Each is then a repeat with folds of its own.
        classes: What the model tells apart.

    Attributes:
        case_indices: The index of each item's case.
        labels: Each case's label.
        folds: Each case's fold, or splits x cases if there are several.
        targets: Whether each case is of each class, cases x columns.
        scores: The probabilities, repeats x items x columns.
        called: Whether each class is called, repeats x items x columns.
        correct: Whether each call is right, repeats x items.
    """

    def __init__(self, table: pd.DataFrame, classes: Classes) -> None:
        self.splits = table[SPLIT_COLUMN].nunique() if SPLIT_COLUMN in table else 1
        repeat_column = SPLIT_COLUMN if self.splits > 1 else "repeat"
        repeats = [rows for _, rows in table.groupby(repeat_column)] if repeat_column in table else [table]
        first = repeats[0]
        self._table = table
        self.classes = classes
        _, rows, self.case_indices = np.unique(first["case"].to_numpy(str), return_index=True, return_inverse=True)
        self.labels = first["label"].to_numpy(str)[rows]
        self.folds = first["fold"].to_numpy(str)[rows] if "fold" in first else np.full(len(rows), "")
        if self.splits > 1:
            self.folds = np.array([split["fold"].to_numpy(str)[rows] for split in repeats])
        self.cross_validated = len(np.unique(self.folds)) > 1
        class_of = {label: classes.class_name(label) for label in set(self.labels)}
        self.targets = np.array([[class_of[label] == name for name in classes.columns] for label in self.labels])
        self.scores = np.array([repeat[list(classes.columns.values())].to_numpy(float) for repeat in repeats])
        self.called = predicted_mask(self.scores)
        self.correct = (self.called == self.targets[self.case_indices]).all(2)

    @property
    def _has_patch_items(self) -> bool:
        return len(self.case_indices) > len(self.targets)

    @property
    def _has_repeats(self) -> bool:
        """Whether the model was fitted several times to the same folds."""
        return len(self.scores) > self.splits

    def compute(self, prevalence: float | None = None, margin: float = INDETERMINATE_MARGIN) -> dict[str, Any]:
        """Return the metrics as metrics.json holds them. With repeats or splits, every value is their mean.

        Args:
            prevalence: The positive class's share at which predictive values are given. None is that of the cohort.
            margin: A call is indeterminate if its class leads the next by less than this probability.
        """
        per_class = {name: self._measure_against_rest(column) for column, name in enumerate(self.classes.columns)}
        if not self._has_patch_items:
            for column, class_metrics in enumerate(per_class.values()):
                self._add_clinical_metrics(class_metrics, column, prevalence)
        metrics = self._average_classes(per_class) if self.classes.is_multiclass else per_class[self.classes.positive]
        if self._has_patch_items:
            return metrics
        _add_estimates(metrics, self._measure_indeterminate_zone(margin))
        cases_in_auc = len(self.targets) if self.splits > 1 else int(mixed_fold_mask(self.targets, self.folds).sum())
        return metrics | {
            "splits": self.splits,
            "cases_in_auc": cases_in_auc,
            "indeterminate_margin": margin,
            "calibration": self._calibration(),
            "by_label": None if self.classes.is_multiclass else self._by_label(),
        }

    def by_site(self, view: View) -> dict[str, dict[str, Any]] | None:
        """Return the main metrics of each site's cases, or None without two sites."""
        sites = self._table["case"].map(_site_of_case(view))
        if sites.nunique() < 2:
            return None
        by_site = {}
        for site, rows in self._table.groupby(sites):
            metrics = Metrics(rows, self.classes)
            metrics.cross_validated = self.cross_validated  # with folds by site, a site lies within one
            per_class = {name: metrics._measure_against_rest(index) for index, name in enumerate(self.classes.columns)}
            overall = metrics._average_classes(per_class) if len(per_class) > 1 else per_class[self.classes.positive]
            intervals = {name: limits for name, limits in overall["intervals"].items() if name in SITE_METRICS}
            by_site[str(site)] = {name: overall[name] for name in ("count", *SITE_METRICS)} | {"intervals": intervals}
        return by_site

    def difference_from(self, other: "Metrics") -> dict[str, Any]:
        """Return the paired differences in AUC and accuracy from a table of the same cases, and their verdict.

        If only one of the two has many splits, they are compared on its first.
        """
        if (self.splits > 1) != (other.splits > 1):
            return self._first_split().difference_from(other._first_split()) | {"first_split_only": True}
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
            # To beat a constant is to beat chance, which the other model's own interval decides.
            if other._is_constant() and not self._is_constant():
                auc = Estimate(auc.value, *(paired.first.auc_limits - 0.5).tolist())
            elif self._is_constant() and not other._is_constant():
                auc = Estimate(auc.value, *(0.5 - paired.second.auc_limits[::-1]).tolist())
            needed = paired.cases_needed()._asdict() if comparison_verdict(auc) == CANNOT_TELL else None
            difference |= {"auc": auc._asdict(), "reading": comparison_verdict(auc), "needed": needed}
        return difference

    def _first_split(self) -> "Metrics":
        return Metrics(self._table[self._table[SPLIT_COLUMN] == 1], self.classes) if self.splits > 1 else self

    def _is_constant(self) -> bool:
        """Return whether all the cases of a fold always get the same scores."""
        folds = np.broadcast_to(self.folds[..., self.case_indices], self.scores.shape[:2])
        repeats = zip(self.scores, folds, strict=True)
        return not any(np.ptp(scores[split == fold], 0).any() for scores, split in repeats for fold in set(split))

    def _model_scores(self, columns: BoolArray) -> ModelScores:
        by_case = self.scores[:, np.argsort(self.case_indices)]
        return ModelScores(self.targets[:, columns], self.folds, by_case[..., columns])

    def _columns_with_pairs(self) -> BoolArray:
        """Return whether each class has a fold with both a case of it and a case of another."""
        return np.array([pair_weights(side, self.folds).any() for side in self.targets.T])

    def _count_correct_by_case(self) -> FloatArray:
        return np.bincount(self.case_indices, self.correct.mean(0)).astype(float)

    def _measure_against_rest(self, column: int) -> dict[str, Any]:
        """Return one class's metrics against all other classes."""
        by_case = self.targets[:, column]
        scores = self.scores[..., column]
        called = self.called[..., column]
        targets = by_case[self.case_indices]
        tally = CaseTally(by_case, self.folds, self.case_indices, scores, called)
        estimates = BinaryMetrics(tally, self.cross_validated).estimates
        confusions = [astuple(ConfusionMatrix.from_scores(targets, repeat)) for repeat in called]
        mean_counts = map(_as_count, np.mean(confusions, 0))
        metrics: dict[str, Any] = {
            "count": len(targets),
            **_with_intervals(estimates),
            "confusion": dict(zip(ConfusionMatrix.__annotations__, mean_counts, strict=True)),
        }
        if self._has_repeats:
            repeats = [
                CaseTally(by_case, self.folds, self.case_indices, scores[[n]], called[[n]]).point_estimates()
                for n in range(len(scores))
            ]
            metrics["repeats"] = {name: [repeat[name] for repeat in repeats] for name in metrics["intervals"]}
            metrics["deviation_over_repeats"] = _stds(metrics["repeats"])
        if estimates["auc_pooled"]:
            folds = self.folds[..., self.case_indices] if estimates["auc"] else np.full(len(targets), "")
            rates = paired_roc_curve(targets, folds, scores)
            kept = np.unique(np.linspace(0, len(rates[0]) - 1, MAX_ROC_POINTS).round().astype(int))
            metrics["roc"] = {
                "false_positive_rate": rates[0][kept].tolist(),
                "true_positive_rate": rates[1][kept].tolist(),
            }
        return metrics

    def _add_clinical_metrics(self, metrics: dict[str, Any], column: int, prevalence: float | None) -> None:
        """Add one class's calibration and predictive values to its metrics."""
        targets = self.targets[self.case_indices, column]
        scores = self.scores[..., column]
        metrics["prevalence"] = prevalence or float(targets.mean())
        metrics["prevalence_stated"] = bool(prevalence)
        confusion = ConfusionMatrix(**metrics["confusion"])
        estimates = {
            "calibration_slope": calibration_slope(targets, scores, self.cross_validated),
            "calibration_intercept": calibration_intercept(targets, scores, self.cross_validated),
            **predictive_values(confusion, metrics["prevalence"], self.cross_validated),
        }
        _add_estimates(metrics, estimates)

    def _measure_indeterminate_zone(self, margin: float) -> dict[str, Estimate | None]:
        """Return the share of calls that are indeterminate, and the accuracy of the others."""
        is_decided = ~indeterminate_mask(self.scores, margin)
        decided = float(is_decided.mean(0).sum())
        right = float((self.correct & is_decided).mean(0).sum())
        cases = len(self.targets)
        return {
            "share_indeterminate": self._proportion(cases - decided, cases),
            "accuracy_outside_zone": self._proportion(right, decided) if decided else None,
        }

    def _proportion(self, part: float, whole: float) -> Estimate:
        return Estimate(part / whole, *wilson_interval(part, whole, self.cross_validated))

    def _average_classes(self, per_class: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
        """Return the means over the classes that occur. Averaging intervals' ends errs on the wide side."""
        present = [class_metrics for class_metrics in per_class.values() if class_metrics["sensitivity"] is not None]
        estimates: dict[str, Estimate | None] = {"accuracy": self._accuracy()}
        repeats = {"accuracy": self.correct.mean(1).tolist()}
        for name in ("sensitivity", "specificity", "auc", "auc_pooled", "brier"):
            defined = [class_metrics for class_metrics in present if class_metrics[name] is not None]
            ends = [[class_metrics[name], *class_metrics["intervals"][name]] for class_metrics in defined]
            estimates[name] = Estimate(*np.mean(ends, 0).tolist()) if defined else None
            if defined and self._has_repeats:
                repeats[name] = np.mean([class_metrics["repeats"][name] for class_metrics in defined], 0).tolist()
        counts = self.targets[self.case_indices].T @ self.called.mean(0)
        confusion = {
            name: dict(zip(per_class, map(_as_count, row), strict=True))
            for name, row in zip(per_class, counts, strict=True)
        }
        spread = {"repeats": repeats, "deviation_over_repeats": _stds(repeats)} if self._has_repeats else {}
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
        return self._proportion(float(correct.sum()), len(correct))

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


def _add_estimates(metrics: dict[str, Any], estimates: Mapping[str, Estimate | None]) -> None:
    added = _with_intervals(estimates)
    metrics["intervals"] |= added.pop("intervals")
    metrics |= added


def _stds(repeats: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: float(np.std(values, ddof=1)) for name, values in repeats.items()}


def _as_count(mean: float) -> float:
    """Return a mean count as an int if it is whole, so that it is written without a decimal point."""
    return int(mean) if float(mean).is_integer() else float(mean)


def require_usable_prevalence(prevalence: float | None, classes: Classes) -> None:
    """Raise `InputError` if a prevalence is given that is no share, or for a model of several classes."""
    if prevalence is None:
        return
    if not 0 < prevalence < 1:
        raise InputError(f"The prevalence is {prevalence:g}. Give a share between 0 and 1, such as 0.3 for 30%.")
    if classes.is_multiclass:
        raise InputError(f"--prevalence is for a model of two classes, and this one calls {classes.description}.")


def _site_of_case(view: View) -> dict[str, str]:
    sites = {case: sorted({entry.site for entry in part.entries}) for case, part in view.by_case().items()}
    return {case: " and ".join(names) or "not given" for case, names in sites.items()}


def check_site_confounding(view: View, classes: Classes) -> dict[str, Any] | None:
    """Return each site's cases by class and whether site predicts the label, or None without two sites."""
    parts = view.by_case().values()
    sites = np.array(list(_site_of_case(view).values()))
    targets = np.array([classes.class_name(part.entries[0].label) for part in parts])
    if len(set(sites)) < 2:
        return None
    counts = {
        str(site): [int(np.sum(targets[sites == site] == name)) for name in classes.roles]
        for site in sorted(set(sites))
    }
    p = association_p_value(sites, targets)
    return {"cases": counts, "p": p, "predicts_label": p <= SIGNIFICANCE_LEVEL}
