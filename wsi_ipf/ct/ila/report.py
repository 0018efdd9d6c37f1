"""The report of `ct ila`, and the picture of one scan."""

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
    format_percent_ci,
    format_with_ci,
    ila_evidence,
    label_if_primary,
)
from wsi_ipf.ct.plots import plot_pooled_roc, show_axial_slice
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import GRADE_NAMES, parse_grade
from wsi_ipf.experiment.plots import LINE_COLOURS, new_figure
from wsi_ipf.experiment.results import SIGNIFICANCE_LEVEL

READER_COLUMNS = ("reader_1", "reader_2")
SUSPICIOUS, APART_MM = 3, 10
KAPPA_DRAWS = 300


def summarise_ila(tables: ResultTables, primary: str) -> ReportContent:
    results, summary = {}, ReportContent()
    for name, rows in tables["models"].groupby("model", sort=False):
        cases = average_graded_cases(rows, "probability", "threshold")
        at_half = ila_evidence(cases, cases["probability"]).estimates
        youden = ila_evidence(cases, cases["probability"] >= cases["threshold"]).estimates
        results[name] = {key: at_half[key] for key in ("auc", "auc_pooled", "sensitivity", "specificity")}
        results[name] |= {f"youden_{key}": youden[key] for key in ("sensitivity", "specificity")}
        results[name]["youden_threshold"] = float(cases["threshold"].mean())  # type: ignore[assignment]
    cases, own = average_graded_cases(tables["cases"], "probability"), results[primary]
    cohort = (
        f"The model was tested on {pluralise(len(cases), 'case')} that it had not learned from, "
        f"{cases['truth'].sum()} of them with interstitial lung abnormality (ILA)."
    )
    area = own["auc"] or own["auc_pooled"]
    summary.conclusions = [
        cohort,
        f"Its AUC is {format_with_ci(area)}, {AUC_EXPLANATION}." if area else "No AUC can be measured.",
    ]
    among = {"sensitivity": "those with ILA", "specificity": "those without"}
    shares = [f"{format_percent_ci(found)} of {kind}" for key, kind in among.items() if (found := own[key])]
    summary.conclusions.append(
        f"Calling ILA from a probability of {THRESHOLD}, it is right for {' and '.join(shares)}."
    )
    summary.metrics = {"primary": primary, "results": results}
    if "scanner" in tables["cases"]:
        scanners = tables["cases"].groupby("case")["scanner"].first().fillna("").to_numpy(str)
        if (p := association_p_value(scanners, cases["truth"].to_numpy(bool))) <= SIGNIFICANCE_LEVEL:
            summary.conclusions.append(
                f"Scanner predicts the label (p = {p:.2g}), so recognising it is enough to score well."
            )

    summary.add_heading("Results")
    at_thresholds = [f"{name} at {at}" for at in (THRESHOLD, "Youden") for name in ("Sensitivity", "Specificity")]
    summary.add_table(
        "The twelve models (as the paper's Table 2)",
        ["Slice labels, case labels, model", "AUC", "Pooled AUC", *at_thresholds, "Youden threshold"],
        ([label_if_primary(name, primary), *row.values()] for name, row in results.items()),
    )
    summary.add_note(
        "In a name such as 3-2-forest, slices were taught with 3 grades and cases with 2, and a random forest judges "
        "the case. A Youden threshold gives the best sum of sensitivity and specificity. "
        "Indeterminate cases count as negative. The primary model was fixed beforehand; the rest are exploratory. "
        "Each Youden threshold comes from validation cases of the training set. AUC counts pairs within a fold. "
        "Cross-validated scores depend on each other, so their intervals are widened."
    )
    if area:
        summary.add_figure(
            "roc", plot_pooled_roc(cases["truth"], {primary: cases["probability"]}), "ROC curve of the primary model."
        )
    summary.add_figure("probabilities", _histograms(cases), "Its probabilities, by grade. The dashed line is at 0.5.")
    read = tables["cases"].dropna(subset=list(READER_COLUMNS)).drop_duplicates("case")
    if kappa := weighted_kappa(*(read[reader].map(parse_grade).to_numpy(int) for reader in READER_COLUMNS)):
        summary.metrics["weighted_kappa"] = kappa
        summary.add_table("Agreement of the two readers", ["Cases", "Linearly weighted kappa"], [[len(read), kappa]])
    ranked = cases.sort_values("probability", ascending=False)[["label", "probability"]]
    summary.add_table("Cases", ["Case", "Label", "Probability of ILA"], ranked.itertuples())
    return summary


def weighted_kappa(first: Ints, second: Ints) -> Estimate | None:
    def kappa(rows: Ints) -> float:
        if len({*first[rows], *second[rows]}) < 2:
            return np.nan
        return float(cohen_kappa_score(first[rows], second[rows], labels=range(len(GRADE_NAMES)), weights="linear"))

    if np.isnan(value := kappa(np.arange(len(first)))):
        return None
    draws = np.random.default_rng(0).integers(len(first), size=(KAPPA_DRAWS, len(first)))
    return bootstrap_interval(value, np.array([value, *map(kappa, draws)]), len(first), least=-1)


def most_suspicious_slices(z: Floats, probabilities: Floats) -> list[int]:
    chosen: list[int] = []
    for number in np.argsort(-probabilities, kind="stable"):
        if len(chosen) < SUSPICIOUS and (np.abs(z[chosen] - z[number]) >= APART_MM).all():
            chosen.append(int(number))
    return chosen


def plot_slice_profile(scan: Scan, lungs: LabelVolume, planes: Ints, z: Floats, probabilities: Floats) -> Figure:
    figure, chosen = new_figure(11, 3.4), most_suspicious_slices(z, probabilities)
    curve, *panels = figure.subplots(1, len(chosen) + 1, width_ratios=[1, *(2 for _ in chosen)])
    curve.plot(probabilities, z, "-o", color=LINE_COLOURS[0], markevery=chosen, markersize=4)
    curve.set(xlabel="Slice probability", ylabel="z (mm), from base up to apex", xlim=(-0.05, 1.05))
    for axes, number in zip(panels, chosen, strict=True):
        show_axial_slice(axes, scan, lungs, planes[number], f", probability {probabilities[number]:.2f}")
    return figure


def _histograms(cases: pd.DataFrame) -> Figure:
    figure, grades = new_figure(9, 2.6), cases["label"].map(parse_grade)
    for grade, axes in enumerate(figure.subplots(1, len(GRADE_NAMES), sharey=True)):
        own = cases["probability"][grades == grade]
        axes.hist(
            own, np.linspace(0, 1, 11), weights=np.full(len(own), 1 / max(1, len(own))), color=LINE_COLOURS[grade]
        )
        axes.axvline(THRESHOLD, color="grey", linestyle="--")
        axes.set(
            title=f"{GRADE_NAMES[grade]} ({len(own)})",
            xlabel="Probability of ILA",
            ylabel="" if grade else "Share of cases",
        )
    return figure
