"""The report of `ct nodules`, and the pictures and 3D Slicer markups of its findings."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from classify.comparison import comparison_verdict
from classify.detection import FROC_RATES, Froc, rate_per_scan
from classify.intervals import (
    Estimate,
    bootstrap_interval,
    bootstrap_ratio,
    bootstrap_weights,
    effective_sample_size,
    paired_difference_interval,
)
from classify.metrics import THRESHOLD, UNSEEN_DIFFERENCE, ConfusionMatrix
from wsi_ipf.core.arrays import Floats, LabelVolume, Mask
from wsi_ipf.core.progress import pluralise
from wsi_ipf.ct.base.method import ResultTables
from wsi_ipf.ct.base.report import (
    AUC_EXPLANATION,
    COMPARISON_PHRASES,
    ReportContent,
    ScanOutputs,
    format_percent_ci,
    format_with_ci,
)
from wsi_ipf.ct.nodules.networks import extract_rois
from wsi_ipf.ct.plots import plot_pooled_roc, show_axial_slice
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.experiment.plots import LINE_COLOURS, new_figure

MAX_FINDINGS = 100  # a scan, as in LUNA16
SIZES_MM = (0, 5, 8, 10, 20, np.inf)
SCHEMA = "https://raw.githubusercontent.com/Slicer/Slicer/main/Modules/Loadable/Markups/Resources/Schema/markups-schema-v1.0.3.json#"
GROUND_GLASS_METRICS = {
    "auc": "AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "f_score": "F-score",
    "balanced_f_score": "F-score, were the kinds equally many",
}


def summarise_detection(tables: ResultTables) -> ReportContent:
    nodules, findings, by_case = tables["nodules"], tables["findings"], tables["cases"].groupby("case")
    false, summary = findings[findings["outcome"] == "false"], ReportContent()
    counts, cross_validated = by_case["false_positives"].sum().to_numpy(float), "fold" in tables["cases"]
    rate = rate_per_scan(counts, by_case.size().to_numpy(float), cross_validated)
    summary.metrics["false_positives_per_scan"] = rate
    if nodules.empty:
        summary.conclusions = [f"No nodule is marked. There are {format_with_ci(rate)} false positives a scan."]
        return summary
    items, scans = pd.concat([nodules, false]), by_case.size()
    true, best = np.arange(len(items)) < len(nodules), nodules["probability"].to_numpy(float)
    froc = Froc(
        items["probability"].to_numpy(float), true, scans.index.get_indexer(items["case"]), scans.to_numpy(float)
    )
    estimates, found = froc.estimates(cross_validated), best >= THRESHOLD
    summary.conclusions = [
        f"In {pluralise(len(scans), 'case')} that it had not learned from, the model found {found.sum()} of the "
        f"{pluralise(len(nodules), 'marked nodule')}, counting findings from a probability of {THRESHOLD}.",
        f"The false findings in a scan averaged {format_with_ci(rate)}.",
        f"With thresholds that allow from 1/8 to 8 false findings a scan, it finds "
        f"{format_percent_ci(estimates['score'])} of "
        "the nodules on average; that is the score of the LUNA16 challenge.",
    ]
    sizes = nodules["diameter_mm"].to_numpy(float)
    groups = {
        f"{low} mm and over" if high == np.inf else f"{low} to {high} mm": (sizes >= low) & (sizes < high)
        for low, high in pairwise(SIZES_MM)
    }
    by_size = {
        name: {
            "found": int(found[among].sum()),
            "missed": int((~found[among]).sum()),
            "sensitivity": _share(nodules[among].assign(right=found[among])),
        }
        for name, among in (groups | {"all": np.ones(len(found), bool)}).items()
    }
    among = int(nodules["among_candidates"].sum())
    summary.metrics |= {"froc": estimates, "by_size": by_size, "among_candidates": among}
    summary.add_heading("Nodules")
    summary.add_table(
        "Sensitivity at so many false positives a scan", [*map(str, FROC_RATES), "Score"], [list(estimates.values())]
    )
    summary.add_figure("froc", _froc_plot(froc, estimates), "FROC curve, with 95% intervals from resampled cases.")
    rows = ([name, *row.values()] for name, row in by_size.items())
    summary.add_table("By size (as the paper's Table 1)", ["Diameter", "Found", "Missed", "Sensitivity"], rows)
    summary.add_note(
        f"A finding is a hit within the nodule's radius. The candidates held {among} of the "
        f"{pluralise(len(nodules), 'nodule')}; the rest count as missed. "
        "Findings on marks that too few readers agreed on count neither way."
    )
    add_threshold_table(nodules.dropna(subset=["label", "ground_glass"]), summary)
    return summary


def add_threshold_table(nodules: pd.DataFrame, summary: ReportContent) -> None:
    summary.add_heading("Ground glass")
    if nodules.empty:
        summary.add_note("Not measured: it takes nodules labelled ground glass and solid, in training and in testing.")
        return
    rows = []
    for threshold in np.arange(1, 10) / 10:
        truth = nodules["label"] == "ground glass"
        counts = ConfusionMatrix.from_scores(truth, nodules["ground_glass"], threshold)
        judged = nodules.assign(right=(nodules["ground_glass"] >= threshold) == truth)
        shares = {"sensitivity": _share(judged[truth]), "specificity": _share(judged[~truth])}
        rows.append(
            {
                "threshold": float(threshold),
                **vars(counts),
                **shares,
                "precision": counts.precision,
                "f_score": counts.f_score,
            }
        )
    summary.metrics["ground_glass"] = rows
    header = [
        "Threshold",
        "Found",
        "Missed",
        "False calls",
        "Rightly passed",
        "Sensitivity",
        "Specificity",
        "Precision",
        "F-score",
    ]
    summary.add_table(
        "Ground glass against other marked nodules (as the paper's Table 2)", header, (list(r.values()) for r in rows)
    )
    summary.add_note(f"Only the row at {THRESHOLD} was fixed beforehand. The best row of this table flatters.")


def _share(nodules: pd.DataFrame) -> Estimate | None:
    """Of those that are `right`. One patient's nodules are alike, so the interval is over cases."""
    if nodules.empty:
        return None
    by_case = nodules.groupby("case")["right"]
    return bootstrap_ratio(by_case.sum().to_numpy(float), by_case.size().to_numpy(float), "fold" in nodules)


def _froc_plot(froc: Froc, estimates: dict[str, Estimate]) -> Figure:
    figure, rates = new_figure(5.5, 3.8), np.geomspace(FROC_RATES[0], FROC_RATES[-1], 200)
    axes = figure.subplots()
    _, low, high = np.array([estimates[str(rate)] for rate in FROC_RATES]).T
    axes.fill_between(FROC_RATES, low, high, color=LINE_COLOURS[0], alpha=0.2, linewidth=0)
    axes.plot(rates, np.interp(rates, *froc.curve()), color=LINE_COLOURS[0])
    axes.set(xscale="log", xlabel="False positives a scan", ylabel="Sensitivity", ylim=(0, 1.02))
    axes.set_xticks(FROC_RATES, [f"{rate:g}" for rate in FROC_RATES])
    axes.minorticks_off()
    return figure


def write_nodule_findings(findings: pd.DataFrame, scan: Scan, lungs: LabelVolume, files: ScanOutputs) -> ResultTables:
    """Writes their markups and a picture of each."""
    files.write_json("findings.mrk.json", to_slicer_markups(findings, files.note))
    for finding in findings.itertuples():
        title = f"finding {finding.finding}, {describe_nodule_finding(finding)}"
        files.write_figure(f"finding-{finding.finding:03d}", plot_nodule_finding(scan, lungs, finding), title)
    return {"cases": pd.DataFrame([{"findings": len(findings)}]), "findings": findings}


def plot_nodule_finding(scan: Scan, lungs: LabelVolume, finding: Any) -> Figure:
    figure, position = new_figure(7, 3.6), np.array([finding.x, finding.y, finding.z])
    whole, close = figure.subplots(1, 2, width_ratios=(3, 2))
    z, y, x = scan.lps_to_index(position)
    show_axial_slice(whole, scan, lungs, round(z))
    whole.add_patch(Circle((x, y), (finding.diameter_mm / 2 + 5) / scan.spacing[2], fill=False, color=LINE_COLOURS[4]))
    close.imshow(extract_rois(scan, position[None])[0].transpose(1, 2, 0))
    close.set_title("Three slices as red, green and blue", fontsize=9)
    close.set_axis_off()
    return figure


def describe_nodule_finding(finding: Any) -> str:
    kind = "" if np.isnan(finding.ground_glass) else f", ground glass {finding.ground_glass:.2f}"
    return f"{finding.diameter_mm:.0f} mm, nodule {finding.probability:.2f}{kind}"


def to_slicer_markups(findings: pd.DataFrame, note: str) -> dict[str, Any]:
    """A point list for 3D Slicer."""
    points = [
        {
            "label": f"finding-{row.finding}",
            "description": f"Model-labelled: {describe_nodule_finding(row)}. {note}".strip(),
            "position": [row.x, row.y, row.z],
            "positionStatus": "defined",
        }
        for row in findings.itertuples()
    ]
    return {"@schema": SCHEMA, "markups": [{"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": points}]}


def add_density_comparison(nodules: pd.DataFrame, summary: ReportContent) -> None:
    """`nodules` has a row for each held-out one. The intervals resample whole cases."""
    truth, cross_validated = (nodules["label"] == "ground glass").to_numpy(), "fold" in nodules
    owners, cases = pd.factorize(nodules["case"], sort=True)
    others = pluralise(int(np.sum(~truth)), "other nodule")
    tested = f"{truth.sum()} ground-glass and {others} of {pluralise(len(cases), 'case')}"
    if truth.all() or not truth.any():
        summary.conclusions.append(f"There are {tested}, and the comparison takes both kinds.")
        return
    positives = np.bincount(owners, truth).astype(float)
    weights = np.vstack([np.ones(len(cases)), bootstrap_weights(positives > 0)])[:, owners]
    folds = nodules["fold"].to_numpy(str) if cross_validated else np.zeros(len(truth))
    margins = {
        "network": nodules["ground_glass"].to_numpy(float) - THRESHOLD,
        "mean density": (nodules["threshold_hu"] - nodules["mean_hu"]).to_numpy(float),
    }
    draws = {name: _weighted_metrics(truth, margin, folds, weights) for name, margin in margins.items()}
    negatives = np.bincount(owners, ~truth).astype(float)
    among = {key: negatives if key == "specificity" else positives for key in GROUND_GLASS_METRICS}
    results = {
        name: {
            key: bootstrap_interval(float(values[0]), values[1:], effective_sample_size(among[key]), cross_validated)
            for key, values in own.items()
            if np.isfinite(values[0])
        }
        for name, own in draws.items()
    }
    summary.metrics["results"] = results
    summary.add_heading("The network, and a threshold on mean density")
    rows = ([name, *map(own.get, GROUND_GLASS_METRICS)] for name, own in results.items())
    summary.add_table(tested, ["", *GROUND_GLASS_METRICS.values()], rows)
    summary.add_note(
        "The threshold is on the mean within the outline, and is the one with the best sum of sensitivity and "
        "specificity in the training cases. The network sees no outline. An AUC counts pairs within a fold. An F-score "
        "falls as ground glass gets rarer: the paper's 0.878 is of a test set with equally many of each kind."
    )
    summary.add_figure("roc", plot_pooled_roc(truth, margins), "ROC curves over held-out nodules.")
    network = margins["network"] >= 0
    summary.conclusions.append(
        f"A network learned to tell ground glass from other nodules, and was tested on {tested} that it had not "
        f"learned from. It found {network[truth].sum()} of the first kind, and mistook {network[~truth].sum()} of "
        "the second."
    )
    if np.isfinite((gains := draws["network"]["auc"] - draws["mean density"]["auc"])[0]):
        enough, variance = round(effective_sample_size(positives)), float(np.nanvar(gains[1:]))
        gain = paired_difference_interval(float(gains[0]), variance, enough, cross_validated, UNSEEN_DIFFERENCE)
        summary.metrics["auc_difference"] = gain
        summary.conclusions += [
            f"Its AUC is {format_with_ci(results['network']['auc'])}, {AUC_EXPLANATION}.",
            f"{COMPARISON_PHRASES[comparison_verdict(gain)]} a plain threshold on mean density, whose AUC is "
            f"{results['mean density']['auc'].value:.2f}: the difference is {format_with_ci(gain, 3)}.",
        ]


def _weighted_metrics(truth: Mask, margins: Floats, folds: np.ndarray, weights: Floats) -> dict[str, Floats]:
    """For each row of weights of the nodules. A margin of 0 or more is a call of ground glass."""
    positive, negative, called = weights[:, truth], weights[:, ~truth], margins >= 0
    pairs = folds[truth, None] == folds[~truth]
    wins = pairs * (1 + np.sign(margins[truth, None] - margins[~truth])) / 2
    found, false = positive @ called[truth], negative @ called[~truth]
    with np.errstate(invalid="ignore"):
        sensitivity, false_rate = found / positive.sum(1), false / negative.sum(1)
        return {
            "auc": (positive @ wins * negative).sum(1) / (positive @ pairs * negative).sum(1),
            "sensitivity": sensitivity,
            "specificity": 1 - false_rate,
            "f_score": 2 * found / (positive.sum(1) + found + false),
            "balanced_f_score": 2 * sensitivity / (1 + sensitivity + false_rate),
        }
