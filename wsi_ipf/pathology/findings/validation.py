"""The agreement between held-out maps and the outlines, in metrics and in words."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from classify.intervals import bootstrap_ratio
from classify.metrics import MulticlassMetrics
from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.results import ResultRow
from wsi_ipf.pathology.findings.maps import MappedImage
from wsi_ipf.pathology.findings.outlines import UNOUTLINED, CohortOutlines, rasterise_outlines

# The limits beyond which the report warns.
MAX_SHARE_ERROR = 0.1
MIN_DICE = 0.5
MIN_CASES = 3  # of each finding
MIN_MEASURED_SHARE = 0.5  # of the outlined slides' tissue
NEGLIGIBLE_POINTS = 1  # unchecked tissue that can add less to a share's error goes unmentioned


def validation_metrics(
    images: Sequence[MappedImage], outlines: CohortOutlines, *, unoutlined_is_other: bool, source: str
) -> dict[str, Any]:
    """Measure the held-out maps against the outlines, with intervals over cases.

    Args:
        images: The mapped images. Those without outlines are passed over.
        outlines: The cohort's outlines.
        unoutlined_is_other: Whether tissue outside the outlines counts too, as the last finding.
        source: What the report calls the outlines.

    Returns:
        The metrics for metrics.json, with their summary in words under `finding`, and `warnings`.
    """
    findings = images[0].findings
    outlined_images = [image for image in images if image.entry.image_key in outlines.by_image]
    targets = []
    predictions = []
    cases = []
    missed_slides = []
    unchecked = []  # for each image, the squares of each finding on its map that no outline checks
    tested = set()  # the findings that a model both learned, and met in a case that it mapped
    for image in outlined_images:
        image_targets = rasterise_outlines(image.tissue, outlines.by_image[image.entry.image_key], findings)
        if unoutlined_is_other:
            image_targets[image_targets == UNOUTLINED] = len(findings) - 1
        has_target = image_targets >= 0
        targets.append(image_targets[has_target])
        predictions.append(image.tissue_labels[has_target])
        cases.append(np.full(has_target.sum(), image.entry.case))
        unchecked.append(np.bincount(image.tissue_labels[~has_target], minlength=len(findings)))
        tested |= {findings[target] for target in np.unique(targets[-1])} - set(image.unlearned)
        if not has_target.any():
            missed_slides.append(image.entry.name)
    case_names, case_ids = np.unique(np.concatenate(cases), return_inverse=True)
    agreement = MulticlassMetrics(
        case_ids, np.concatenate(targets), np.concatenate(predictions), len(findings), cross_validated=True
    )
    image_cases = np.array([image.entry.case for image in outlined_images])
    unchecked_by_case = (case_names[:, None] == image_cases) @ np.array(unchecked)
    by_finding = {}
    for index, name in enumerate(findings):
        row = _finding_metrics(agreement.by_case, unchecked_by_case, index)
        by_finding[name] = row if name in tested else dict.fromkeys(row) | {"cases": row["cases"]}
    metrics = {
        "outlined_cases": len(case_names),
        "measured_share": len(case_ids) / sum(len(image.tissue_labels) for image in outlined_images),
        "accuracy": agreement.estimates["accuracy"]._asdict(),
        "balanced_accuracy": agreement.estimates["sn"]._asdict(),
        "by_finding": by_finding,
        "confusion": agreement.confusion.astype(int).tolist(),
    }
    summary = _summary_sentences(metrics, source)
    never_learned = set(findings).intersection(*(image.unlearned for image in images))
    return metrics | {"finding": summary, "warnings": _list_warnings(metrics, missed_slides, never_learned, source)}


def findings_result_rows(metrics: Mapping[str, Any]) -> Iterator[ResultRow]:
    """Yield the rows of results.csv, in which `n` counts the cases."""
    overall_row = ResultRow("findings", level="tissue", n=metrics["outlined_cases"])
    for measure in ("accuracy", "balanced_accuracy"):
        yield overall_row.with_value(measure, metrics[measure])
    for name, finding_metrics in metrics["by_finding"].items():
        finding_row = overall_row._replace(group=name, n=finding_metrics["cases"])
        for measure, value in finding_metrics.items():
            if measure != "cases":
                yield finding_row.with_value(measure, value)


def _finding_metrics(confusion_by_case: Floats, unchecked_by_case: Floats, finding: int) -> dict[str, Any]:
    """Return one finding's metrics.

    Args:
        confusion_by_case: The numbers of squares, as cases x targets x predictions.
        unchecked_by_case: The numbers of squares without a target, as cases x predictions.
        finding: The finding's index.
    """
    true_positives = confusion_by_case[:, finding, finding]
    actual = confusion_by_case[:, finding].sum(1)
    predicted = confusion_by_case[:, :, finding].sum(1)
    checked = confusion_by_case.sum((1, 2))
    share_errors = np.abs(predicted - actual) / checked
    # The published share is of all tissue. Of the unchecked part, anything from none to all may truly be this finding.
    unchecked = unchecked_by_case.sum(1)
    excess = predicted + unchecked_by_case[:, finding] - actual
    possible_errors = np.maximum(excess, unchecked - excess) / (checked + unchecked)
    return {
        "cases": int(np.count_nonzero(actual)),
        "sensitivity": _estimate_ratio(true_positives, actual),
        "precision": _estimate_ratio(true_positives, predicted),
        "dice": _estimate_ratio(2 * true_positives, actual + predicted),
        "mean_share_error": float(share_errors.mean()),
        "largest_share_error": float(share_errors.max()),
        "largest_possible_share_error": float(possible_errors.max()),
    }


def _estimate_ratio(numerators: Floats, denominators: Floats) -> dict[str, float] | None:
    """Return a ratio and its interval over the cases that have a denominator, or None if no case has one."""
    defined = denominators > 0
    if not defined.any():
        return None
    return bootstrap_ratio(numerators[defined], denominators[defined], cross_validated=True)._asdict()


def _summary_sentences(metrics: Mapping[str, Any], source: str) -> list[str]:
    """Return the sentences that open the report."""
    by_finding = metrics["by_finding"]
    accuracy = metrics["accuracy"]
    areas = np.sum(metrics["confusion"], 1)
    commonest = list(by_finding)[areas.argmax()]
    return [
        f"A model learned from the {source} to map {pluralise(len(by_finding), 'kind')} of tissue: "
        f"{', '.join(by_finding)}.",
        f"In {pluralise(metrics['outlined_cases'], 'case')} that it had not learned from, its maps agree with the "
        f"{source} on {accuracy['value']:.1%} of the area (95% interval {accuracy['low']:.1%} to "
        f"{accuracy['high']:.1%}); calling everything {commonest} would give {areas.max() / areas.sum():.1%}.",
        *_share_error_sentences(metrics, source),
    ]


def _share_error_sentences(metrics: Mapping[str, Any], source: str) -> list[str]:
    """Return how far the published shares are off, which the outlines tell only for the tissue that they cover."""
    rows = {name: row for name, row in metrics["by_finding"].items() if row["mean_share_error"] is not None}
    if not rows:
        return [f"No finding's share could be checked, as none is in the {source} of two folds."]
    mean_error = 100 * np.mean([row["mean_share_error"] for row in rows.values()])
    largest_error = 100 * max(row["largest_share_error"] for row in rows.values())
    possible_error = 100 * max(row["largest_possible_share_error"] for row in rows.values())
    if possible_error - largest_error < NEGLIGIBLE_POINTS:
        return [
            f"In those cases, a finding's share differs from that of the {source} by {mean_error:.1f} percentage "
            f"points on average, and by {max(largest_error, possible_error):.1f} at most."
        ]
    return [
        f"The {source} leave out {1 - metrics['measured_share']:.0%} of those cases' tissue, which is mapped "
        "unchecked and counts in the shares.",
        f"So even if the {source} are right, a share may be off by up to {possible_error:.1f} percentage points.",
        f"Within the {source} alone, it is off by {mean_error:.1f} on average.",
    ]


def _list_warnings(
    metrics: Mapping[str, Any], missed_slides: Sequence[str], never_learned: Collection[str], source: str
) -> list[str]:
    """Return the report's warnings. The outlines of `missed_slides` lie on no tissue."""
    warnings = [
        f"{slide}: its outlines miss its tissue, so it taught nothing. Check its file." for slide in missed_slides
    ]
    if metrics["measured_share"] < MIN_MEASURED_SHARE:
        warnings.append(
            f"The {source} cover {metrics['measured_share']:.0%} of their slides' tissue, and these figures are of "
            "that part alone. The shares are of all tissue, and their error may be larger."
        )
    for name, row in metrics["by_finding"].items():
        if name in never_learned:
            warnings.append(f"{name} was not learned, as its outlines are too small or miss the tissue.")
        elif row["cases"] and row["dice"] is None:
            warnings.append(
                f"{name} is not measurable in the {pluralise(row['cases'], 'case')} in which it is marked, as no case "
                "of another fold has it. The other shares there are too high. Mark it in more cases."
            )
        elif 0 < row["cases"] < MIN_CASES:
            warnings.append(
                f"{name} is marked in only {pluralise(row['cases'], 'case')}, too few to learn and test it."
            )
        elif row["dice"] and (row["mean_share_error"] > MAX_SHARE_ERROR or row["dice"]["value"] < MIN_DICE):
            warnings.append(f"{name} is mapped poorly, so do not trust its shares. Mark it in more cases.")
    return warnings
