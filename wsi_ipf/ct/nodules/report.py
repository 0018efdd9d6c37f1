"""The report of `ct nodules`, and the pictures and 3D Slicer markups of its findings."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from numpy.typing import NDArray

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
from wsi_ipf.core.arrays import Floats, Ints, LabelVolume, Mask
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
from wsi_ipf.ct.plots import plot_roc, show_axial_slice
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.experiment.plots import LINE_COLOURS, new_figure

MAX_FINDINGS = 100  # in a scan, as in LUNA16
SIZE_BIN_EDGES_MM = (0, 5, 8, 10, 20, np.inf)
SLICER_MARKUPS_SCHEMA = "https://raw.githubusercontent.com/Slicer/Slicer/main/Modules/Loadable/Markups/Resources/Schema/markups-schema-v1.0.3.json#"
GROUND_GLASS_METRICS = {
    "auc": "AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "f_score": "F-score",
    "balanced_f_score": "F-score, were the kinds equally many",
}
THRESHOLD_TABLE_HEADER = (
    "Threshold",
    "Found",
    "Missed",
    "False calls",
    "Rightly passed",
    "Sensitivity",
    "Specificity",
    "Precision",
    "F-score",
)


def summarise_detection(tables: ResultTables) -> ReportContent:
    """Report the detector's false positives, FROC curve and sensitivity by size, and the ground-glass network."""
    nodules = tables["nodules"]
    cross_validated = "fold" in tables["cases"]
    by_case = tables["cases"].groupby("case")
    scans_per_case = by_case.size()
    false_positive_counts = by_case["false_positives"].sum().to_numpy(float)
    false_positive_rate = rate_per_scan(false_positive_counts, scans_per_case.to_numpy(float), cross_validated)
    content = ReportContent(metrics={"false_positives_per_scan": false_positive_rate})
    if nodules.empty:
        content.conclusions = [
            f"No nodule is marked. There are {format_with_ci(false_positive_rate)} false positives a scan."
        ]
        return content

    froc = _compute_froc(nodules, tables["findings"], scans_per_case)
    estimates = froc.estimates(cross_validated)
    is_detected = nodules["probability"].to_numpy(float) >= THRESHOLD
    content.conclusions = [
        f"In {pluralise(len(scans_per_case), 'case')} that it had not learned from, "
        f"the model found {is_detected.sum()} of the {pluralise(len(nodules), 'marked nodule')}, "
        f"counting findings from a probability of {THRESHOLD}.",
        f"The false findings in a scan averaged {format_with_ci(false_positive_rate)}.",
        "With thresholds that allow from 1/8 to 8 false findings a scan, "
        f"it finds {format_percent_ci(estimates['score'])} of the nodules on average; "
        "that is the score of the LUNA16 challenge.",
    ]
    content.metrics["froc"] = estimates
    content.add_heading("Nodules")
    header = [*map(str, FROC_RATES), "Score"]
    content.add_table("Sensitivity at so many false positives a scan", header, [list(estimates.values())])
    content.add_figure("froc", _plot_froc(froc, estimates), "FROC curve, with 95% intervals from resampled cases.")
    _add_size_table(content, nodules, is_detected)
    add_threshold_table(nodules.dropna(subset=["label", "ground_glass"]), content)
    return content


def _compute_froc(nodules: pd.DataFrame, findings: pd.DataFrame, scans_per_case: pd.Series) -> Froc:
    """Return the FROC analysis of each nodule's best probability and of every false positive."""
    scored = pd.concat([nodules, findings[findings["outcome"] == "false"]])
    is_nodule = np.arange(len(scored)) < len(nodules)
    case_indices = scans_per_case.index.get_indexer(scored["case"])
    return Froc(scored["probability"].to_numpy(float), is_nodule, case_indices, scans_per_case.to_numpy(float))


def _plot_froc(froc: Froc, estimates: dict[str, Estimate]) -> Figure:
    figure = new_figure(5.5, 3.8)
    axes = figure.subplots()
    _, low, high = np.array([estimates[str(rate)] for rate in FROC_RATES]).T
    axes.fill_between(FROC_RATES, low, high, color=LINE_COLOURS[0], alpha=0.2, linewidth=0)
    rates = np.geomspace(FROC_RATES[0], FROC_RATES[-1], 200)
    axes.plot(rates, np.interp(rates, *froc.curve()), color=LINE_COLOURS[0])
    axes.set(xscale="log", xlabel="False positives a scan", ylabel="Sensitivity", ylim=(0, 1.02))
    axes.set_xticks(FROC_RATES, [f"{rate:g}" for rate in FROC_RATES])
    axes.minorticks_off()
    return figure


def _add_size_table(content: ReportContent, nodules: pd.DataFrame, is_detected: Mask) -> None:
    """Add the sensitivity in each range of diameters, and the number of nodules that the candidates held."""
    diameters = nodules["diameter_mm"].to_numpy(float)
    bins = {}
    for low, high in pairwise(SIZE_BIN_EDGES_MM):
        name = f"{low} mm and over" if high == np.inf else f"{low} to {high} mm"
        bins[name] = (diameters >= low) & (diameters < high)
    bins["all"] = np.ones(len(nodules), bool)
    by_size = {
        name: {
            "found": int(is_detected[in_bin].sum()),
            "missed": int((~is_detected[in_bin]).sum()),
            "sensitivity": _proportion_correct(nodules[in_bin].assign(correct=is_detected[in_bin])),
        }
        for name, in_bin in bins.items()
    }
    num_among_candidates = int(nodules["among_candidates"].sum())
    content.metrics |= {"by_size": by_size, "among_candidates": num_among_candidates}
    rows = ([name, *row.values()] for name, row in by_size.items())
    content.add_table("By size (as the paper's Table 1)", ["Diameter", "Found", "Missed", "Sensitivity"], rows)
    content.add_note(
        f"A finding is a hit within the nodule's radius. The candidates held {num_among_candidates} of the "
        f"{pluralise(len(nodules), 'nodule')}; the rest count as missed. "
        "Findings on marks that too few readers agreed on count neither way."
    )


def add_threshold_table(nodules: pd.DataFrame, content: ReportContent) -> None:
    """Add the ground-glass network's results at thresholds from 0.1 to 0.9, for nodules whose type is known."""
    content.add_heading("Ground glass")
    if nodules.empty:
        content.add_note("Not measured: it takes nodules labelled ground glass and solid, in training and in testing.")
        return
    targets = nodules["label"] == "ground glass"
    rows = []
    for threshold in np.arange(1, 10) / 10:
        confusion = ConfusionMatrix.from_scores(targets, nodules["ground_glass"], threshold)
        classified = nodules.assign(correct=(nodules["ground_glass"] >= threshold) == targets)
        rows.append(
            {
                "threshold": float(threshold),
                **vars(confusion),
                "sensitivity": _proportion_correct(classified[targets]),
                "specificity": _proportion_correct(classified[~targets]),
                "precision": confusion.precision,
                "f_score": confusion.f_score,
            }
        )
    content.metrics["ground_glass"] = rows
    caption = "Ground glass against other marked nodules (as the paper's Table 2)"
    content.add_table(caption, THRESHOLD_TABLE_HEADER, (list(row.values()) for row in rows))
    content.add_note(f"Only the row at {THRESHOLD} was fixed beforehand. The best row of this table flatters.")


def _proportion_correct(nodules: pd.DataFrame) -> Estimate | None:
    """Return the mean of the column `correct`. One patient's nodules are alike, so the interval resamples cases."""
    if nodules.empty:
        return None
    by_case = nodules.groupby("case")["correct"]
    return bootstrap_ratio(by_case.sum().to_numpy(float), by_case.size().to_numpy(float), "fold" in nodules)


def add_density_comparison(nodules: pd.DataFrame, content: ReportContent) -> None:
    """Compare the ground-glass network with a threshold on mean density, from a row for each held-out nodule."""
    targets = (nodules["label"] == "ground glass").to_numpy()
    case_indices, cases = pd.factorize(nodules["case"], sort=True)
    others = pluralise(int(np.sum(~targets)), "other nodule")
    test_set = f"{targets.sum()} ground-glass and {others} of {pluralise(len(cases), 'case')}"
    if targets.all() or not targets.any():
        content.conclusions.append(f"There are {test_set}, and the comparison takes both kinds.")
        return
    margins = {
        "network": nodules["ground_glass"].to_numpy(float) - THRESHOLD,
        "mean density": (nodules["threshold_hu"] - nodules["mean_hu"]).to_numpy(float),
    }
    folds = nodules["fold"].to_numpy(str) if "fold" in nodules else None
    results, auc_gain = _bootstrap_comparison(targets, margins, case_indices, folds)

    content.metrics["results"] = results
    content.add_heading("The network, and a threshold on mean density")
    rows = ([name, *map(estimates.get, GROUND_GLASS_METRICS)] for name, estimates in results.items())
    content.add_table(test_set, ["", *GROUND_GLASS_METRICS.values()], rows)
    content.add_note(
        "The threshold is on the mean within the outline, and is the one with the best sum of sensitivity and "
        "specificity in the training cases. The network sees no outline. An AUC counts pairs within a fold. An F-score "
        "falls as ground glass gets rarer: the paper's 0.878 is of a test set with equally many of each kind."
    )
    content.add_figure("roc", plot_roc(targets, margins, folds), "ROC curves over held-out nodules.")
    predictions = margins["network"] >= 0
    content.conclusions.append(
        f"A network learned to tell ground glass from other nodules, and was tested on {test_set} that it had not "
        f"learned from. It found {predictions[targets].sum()} of the first kind, "
        f"and mistook {predictions[~targets].sum()} of the second."
    )
    if auc_gain is not None:
        content.metrics["auc_difference"] = auc_gain
        content.conclusions += [
            f"Its AUC is {format_with_ci(results['network']['auc'])}, {AUC_EXPLANATION}.",
            f"{COMPARISON_PHRASES[comparison_verdict(auc_gain)]} a plain threshold on mean density, whose AUC is "
            f"{results['mean density']['auc'].value:.2f}: the difference is {format_with_ci(auc_gain, digits=3)}.",
        ]


def _bootstrap_comparison(
    targets: Mask, margins: dict[str, Floats], case_indices: Ints, folds: NDArray[np.str_] | None
) -> tuple[dict[str, dict[str, Estimate]], Estimate | None]:
    """Measure both classifiers on the same bootstrap samples of whole cases.

    Args:
        targets: Whether each nodule is ground glass.
        margins: By classifier, how far each nodule lies on the ground-glass side of its threshold.
        case_indices: The index of each nodule's case.
        folds: Each nodule's fold, or None if the nodules were not cross-validated.

    Returns:
        Each classifier's metrics, and the network's gain in AUC, which is None if no fold holds both kinds.
    """
    cross_validated = folds is not None
    positives_per_case = np.bincount(case_indices, targets).astype(float)
    negatives_per_case = np.bincount(case_indices, ~targets).astype(float)
    # The first row is the sample itself, and the others are its bootstrap resamples.
    case_weights = np.vstack([np.ones(len(positives_per_case)), bootstrap_weights(positives_per_case > 0)])
    weights = case_weights[:, case_indices]
    groups = np.zeros(len(targets)) if folds is None else folds
    samples = {name: _weighted_metrics(targets, margin, groups, weights) for name, margin in margins.items()}

    results: dict[str, dict[str, Estimate]] = {name: {} for name in samples}
    for name, by_metric in samples.items():
        for metric, values in by_metric.items():
            if np.isfinite(values[0]):
                sample_size = effective_sample_size(
                    negatives_per_case if metric == "specificity" else positives_per_case
                )
                results[name][metric] = bootstrap_interval(float(values[0]), values[1:], sample_size, cross_validated)

    gains = samples["network"]["auc"] - samples["mean density"]["auc"]
    if not np.isfinite(gains[0]):
        return results, None
    variance = float(np.nanvar(gains[1:]))
    num_cases = round(effective_sample_size(positives_per_case))
    return results, paired_difference_interval(float(gains[0]), variance, num_cases, cross_validated, UNSEEN_DIFFERENCE)


def _weighted_metrics(targets: Mask, margins: Floats, folds: NDArray[Any], weights: Floats) -> dict[str, Floats]:
    """Return each metric under each row of nodule weights. A margin of 0 or more predicts ground glass."""
    positives = weights[:, targets]
    negatives = weights[:, ~targets]
    predictions = margins >= 0
    same_fold = folds[targets, None] == folds[~targets]
    wins = same_fold * (1 + np.sign(margins[targets, None] - margins[~targets])) / 2
    true_positives = positives @ predictions[targets]
    false_positives = negatives @ predictions[~targets]
    with np.errstate(invalid="ignore"):
        sensitivity = true_positives / positives.sum(1)
        false_positive_rate = false_positives / negatives.sum(1)
        return {
            "auc": (positives @ wins * negatives).sum(1) / (positives @ same_fold * negatives).sum(1),
            "sensitivity": sensitivity,
            "specificity": 1 - false_positive_rate,
            "f_score": 2 * true_positives / (positives.sum(1) + true_positives + false_positives),
            "balanced_f_score": 2 * sensitivity / (1 + sensitivity + false_positive_rate),
        }


def write_nodule_findings(findings: pd.DataFrame, scan: Scan, lungs: LabelVolume, outputs: ScanOutputs) -> ResultTables:
    """Write a scan's findings as 3D Slicer markups and a picture of each, and return the scan's tables."""
    outputs.write_json("findings.mrk.json", to_slicer_markups(findings, outputs.caveat_note))
    for finding in findings.itertuples():
        title = f"finding {finding.finding}, {describe_nodule_finding(finding)}"
        outputs.write_figure(f"finding-{finding.finding:03d}", plot_nodule_finding(scan, lungs, finding), title)
    return {"cases": pd.DataFrame([{"findings": len(findings)}]), "findings": findings}


def plot_nodule_finding(scan: Scan, lungs: LabelVolume, finding: Any) -> Figure:
    """Plot a row of "findings", circled in its slice, beside the region that the networks saw."""
    figure = new_figure(7, 3.6)
    slice_axes, roi_axes = figure.subplots(1, 2, width_ratios=(3, 2))
    position = np.array([finding.x, finding.y, finding.z])
    z, y, x = scan.lps_to_index(position)
    show_axial_slice(slice_axes, scan, lungs, round(z))
    radius_px = (finding.diameter_mm / 2 + 5) / scan.spacing[2]
    slice_axes.add_patch(Circle((x, y), radius_px, fill=False, color=LINE_COLOURS[4]))
    roi_axes.imshow(extract_rois(scan, position[None])[0].transpose(1, 2, 0))
    roi_axes.set_title("Three slices as red, green and blue", fontsize=9)
    roi_axes.set_axis_off()
    return figure


def describe_nodule_finding(finding: Any) -> str:
    """Return the diameter and probabilities in a row of "findings" as text."""
    ground_glass = "" if np.isnan(finding.ground_glass) else f", ground glass {finding.ground_glass:.2f}"
    return f"{finding.diameter_mm:.0f} mm, nodule {finding.probability:.2f}{ground_glass}"


def to_slicer_markups(findings: pd.DataFrame, caveat_note: str) -> dict[str, Any]:
    """Return the findings as the JSON of a 3D Slicer point list."""
    points = [
        {
            "label": f"finding-{row.finding}",
            "description": f"Model-labelled: {describe_nodule_finding(row)}. {caveat_note}".strip(),
            "position": [row.x, row.y, row.z],
            "positionStatus": "defined",
        }
        for row in findings.itertuples()
    ]
    point_list = {"type": "Fiducial", "coordinateSystem": "LPS", "controlPoints": points}
    return {"@schema": SLICER_MARKUPS_SCHEMA, "markups": [point_list]}
