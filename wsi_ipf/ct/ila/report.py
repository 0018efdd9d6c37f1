"""The report of `ct ila`, and the picture of one scan."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import cohen_kappa_score

from classify.intervals import Estimate, bootstrap_interval
from classify.metrics import THRESHOLD, association_p_value
from wsi_ipf.core.arrays import Floats, Ints, LabelVolume
from wsi_ipf.core.progress import pluralise
from wsi_ipf.ct.base.method import ResultTables
from wsi_ipf.ct.base.report import (
    AUC_EXPLANATION,
    ReportContent,
    average_graded_cases,
    compute_ila_metrics,
    format_percent_ci,
    format_with_ci,
    label_if_primary,
)
from wsi_ipf.ct.plots import plot_roc, show_axial_slice
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import GRADE_NAMES, parse_grade
from wsi_ipf.experiment.plots import LINE_COLOURS, new_figure
from wsi_ipf.experiment.results import SIGNIFICANCE_LEVEL

READER_COLUMNS = ("reader_1", "reader_2")
KAPPA_BOOTSTRAP_SAMPLES = 300
NUM_SUSPICIOUS_SLICES = 3
MIN_SUSPICIOUS_GAP_MM = 10


def summarise_ila(tables: ResultTables, primary: str) -> ReportContent:
    """Report all twelve models, and in more detail the one named `primary`."""
    results = {name: _measure_model(rows) for name, rows in tables["models"].groupby("model", sort=False)}
    cases = average_graded_cases(tables["cases"], "probability")
    auc = results[primary]["auc"] or results[primary]["auc_pooled"]

    content = ReportContent(_conclusions(cases, results[primary], auc), {"primary": primary, "results": results})
    if "scanner" in tables["cases"]:
        _add_scanner_warning(content, tables["cases"], cases)
    content.add_heading("Results")
    _add_model_table(content, results, primary)
    if auc:
        roc = plot_roc(cases["is_ila"], {primary: cases["probability"]}, cases.get("fold"))
        content.add_figure("roc", roc, "ROC curve of the primary model.")
    histograms = _plot_probability_histograms(cases)
    content.add_figure("probabilities", histograms, "Its probabilities, by grade. The dashed line is at 0.5.")
    _add_reader_agreement(content, tables["cases"])
    ranked = cases.sort_values("probability", ascending=False)[["label", "probability"]]
    content.add_table("Cases", ["Case", "Label", "Probability of ILA"], ranked.itertuples())
    return content


def _measure_model(scans: pd.DataFrame) -> dict[str, Any]:
    """Return one model's AUCs, and its sensitivity and specificity at 0.5 and at its Youden threshold."""
    cases = average_graded_cases(scans, "probability", "threshold")
    at_half = compute_ila_metrics(cases, cases["probability"]).estimates
    at_youden = compute_ila_metrics(cases, cases["probability"] >= cases["threshold"]).estimates
    return {
        **{name: at_half[name] for name in ("auc", "auc_pooled", "sensitivity", "specificity")},
        **{f"youden_{name}": at_youden[name] for name in ("sensitivity", "specificity")},
        "youden_threshold": float(cases["threshold"].mean()),
    }


def _conclusions(cases: pd.DataFrame, metrics: dict[str, Any], auc: Estimate | None) -> list[str]:
    populations = {"sensitivity": "those with ILA", "specificity": "those without"}
    rates = [
        f"{format_percent_ci(metrics[name])} of {population}"
        for name, population in populations.items()
        if metrics[name]
    ]
    return [
        f"The model was tested on {pluralise(len(cases), 'case')} that it had not learned from, "
        f"{cases['is_ila'].sum()} of them with interstitial lung abnormality (ILA).",
        f"Its AUC is {format_with_ci(auc)}, {AUC_EXPLANATION}." if auc else "No AUC can be measured.",
        f"Calling ILA from a probability of {THRESHOLD}, it is right for {' and '.join(rates)}.",
    ]


def _add_scanner_warning(content: ReportContent, scans: pd.DataFrame, cases: pd.DataFrame) -> None:
    """Add a conclusion if the scanner is confounded with the label."""
    scanners = scans.groupby("case")["scanner"].first().fillna("").to_numpy(str)
    p_value = association_p_value(scanners, cases["is_ila"].to_numpy(bool))
    if p_value <= SIGNIFICANCE_LEVEL:
        content.conclusions.append(
            f"Scanner predicts the label (p = {p_value:.2g}), so recognising it is enough to score well."
        )


def _add_model_table(content: ReportContent, results: dict[str, dict[str, Any]], primary: str) -> None:
    rate_headings = [
        f"{name} at {threshold}" for threshold in (THRESHOLD, "Youden") for name in ("Sensitivity", "Specificity")
    ]
    content.add_table(
        "The twelve models (as the paper's Table 2)",
        ["Slice labels, case labels, model", "AUC", "Pooled AUC", *rate_headings, "Youden threshold"],
        ([label_if_primary(name, primary), *metrics.values()] for name, metrics in results.items()),
    )
    content.add_note(
        "In a name such as 3-2-forest, slices were taught with 3 grades and cases with 2, and a random forest judges "
        "the case. A Youden threshold gives the best sum of sensitivity and specificity. "
        "Indeterminate cases count as negative. The primary model was fixed beforehand; the rest are exploratory. "
        "Each Youden threshold comes from validation cases of the training set. AUC counts pairs within a fold. "
        "Cross-validated scores depend on each other, so their intervals are widened."
    )


def _add_reader_agreement(content: ReportContent, scans: pd.DataFrame) -> None:
    """Add the readers' kappa over the cases that both graded, if it is defined."""
    double_read = scans.dropna(subset=list(READER_COLUMNS)).drop_duplicates("case")
    first, second = (double_read[column].map(parse_grade).to_numpy(int) for column in READER_COLUMNS)
    kappa = weighted_kappa(first, second)
    if kappa:
        content.metrics["weighted_kappa"] = kappa
        header = ["Cases", "Linearly weighted kappa"]
        content.add_table("Agreement of the two readers", header, [[len(double_read), kappa]])


def weighted_kappa(first: Ints, second: Ints) -> Estimate | None:
    """Return the linearly weighted kappa of two readers' grades, or None if fewer than two grades occur."""

    def kappa_of(indices: Ints) -> float:
        if len({*first[indices], *second[indices]}) < 2:
            return np.nan
        labels = range(len(GRADE_NAMES))
        return float(cohen_kappa_score(first[indices], second[indices], labels=labels, weights="linear"))

    num_cases = len(first)
    kappa = kappa_of(np.arange(num_cases))
    if np.isnan(kappa):
        return None
    resamples = np.random.default_rng(0).integers(num_cases, size=(KAPPA_BOOTSTRAP_SAMPLES, num_cases))
    return bootstrap_interval(kappa, np.array([kappa, *map(kappa_of, resamples)]), num_cases, least=-1)


def _plot_probability_histograms(cases: pd.DataFrame) -> Figure:
    """Plot a histogram of the cases' probabilities for each grade."""
    figure = new_figure(9, 2.6)
    grades = cases["label"].map(parse_grade)
    for grade, axes in enumerate(figure.subplots(1, len(GRADE_NAMES), sharey=True)):
        probabilities = cases["probability"][grades == grade]
        count = len(probabilities)
        weights = np.full(count, 1 / max(1, count))
        axes.hist(probabilities, np.linspace(0, 1, 11), weights=weights, color=LINE_COLOURS[grade])
        axes.axvline(THRESHOLD, color="grey", linestyle="--")
        axes.set(
            title=f"{GRADE_NAMES[grade]} ({count})",
            xlabel="Probability of ILA",
            ylabel="" if grade else "Share of cases",
        )
    return figure


def most_suspicious_slices(z: Floats, probabilities: Floats) -> list[int]:
    """Return the indices of up to three slices with the highest probabilities, which lie at least 10 mm apart."""
    selected: list[int] = []
    for index in np.argsort(-probabilities, kind="stable"):
        if len(selected) == NUM_SUSPICIOUS_SLICES:
            break
        if (np.abs(z[selected] - z[index]) >= MIN_SUSPICIOUS_GAP_MM).all():
            selected.append(int(index))
    return selected


def plot_slice_profile(scan: Scan, lungs: LabelVolume, slice_indices: Ints, z: Floats, probabilities: Floats) -> Figure:
    """Plot the slices' probabilities against their z positions, beside the most suspicious slices."""
    figure = new_figure(11, 3.4)
    suspicious = most_suspicious_slices(z, probabilities)
    curve, *panels = figure.subplots(1, len(suspicious) + 1, width_ratios=[1] + [2] * len(suspicious))
    curve.plot(probabilities, z, "-o", color=LINE_COLOURS[0], markevery=suspicious, markersize=4)
    curve.set(xlabel="Slice probability", ylabel="z (mm), from base up to apex", xlim=(-0.05, 1.05))
    for axes, index in zip(panels, suspicious, strict=True):
        show_axial_slice(axes, scan, lungs, slice_indices[index], f", probability {probabilities[index]:.2f}")
    return figure
