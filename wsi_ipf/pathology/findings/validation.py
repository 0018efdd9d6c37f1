"""How well held-out maps agree with the outlines."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from classify.intervals import bootstrap_ratio
from classify.metrics import MulticlassMetrics
from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.results import ResultRow
from wsi_ipf.pathology.findings.maps import MappedImage
from wsi_ipf.pathology.findings.model import OTHER
from wsi_ipf.pathology.findings.outlines import UNOUTLINED, CohortOutlines, rasterise_outlines

LARGE_ERROR = 0.1  # of a share
FEW_CASES = 3
MOSTLY_OUTLINED = 0.5  # of the outlined slides' tissue


def validation_metrics(
    images: Sequence[MappedImage], outlined: CohortOutlines, rest_is_other: bool, source: str
) -> dict[str, Any]:
    """Within the outlines, and outside them too if that tissue is the last finding. Intervals are over cases.

    `source` is what the report calls the outlines.
    """
    findings, truths, calls, owners = images[0].findings, [], [], []
    taught = [image for image in images if image.entry.image in outlined.by_image]
    for image in taught:
        truth = rasterise_outlines(image.scored, outlined.by_image[image.entry.image], findings)
        if rest_is_other:
            truth[truth == UNOUTLINED] = len(findings) - 1
        truths.append(truth[truth >= 0])
        calls.append(image.found[truth >= 0])
        owners.append(np.full(len(truths[-1]), image.entry.case))
    cases, case_numbers = np.unique(np.concatenate(owners), return_inverse=True)
    agreement = MulticlassMetrics(
        case_numbers, np.concatenate(truths), np.concatenate(calls), len(findings), cross_validated=True
    )
    metrics = {
        "outlined_cases": len(cases),
        "measured_share": sum(map(len, truths)) / sum(len(image.found) for image in taught),
        "accuracy": agreement.estimates["accuracy"]._asdict(),
        "balanced_accuracy": agreement.estimates["sn"]._asdict(),
        "by_finding": {name: _of_finding(agreement.by_case, number) for number, name in enumerate(findings)},
        "confusion": agreement.confusion.astype(int).tolist(),
    }
    missed = [image.entry.name for image, truth in zip(taught, truths, strict=True) if not len(truth)]
    return metrics | {"finding": _in_words(metrics, source), "warnings": _warnings(metrics, missed, source)}


def findings_result_rows(metrics: Mapping[str, Any]) -> Iterator[ResultRow]:
    """The rows of results.csv. `n` counts the cases."""
    result = ResultRow("findings", level="tissue", n=metrics["outlined_cases"])
    yield from (result.with_value(measure, metrics[measure]) for measure in ("accuracy", "balanced_accuracy"))
    for name, figures in metrics["by_finding"].items():
        own = result._replace(group=name, n=figures["cases"])
        yield from (own.with_value(measure, found) for measure, found in figures.items() if measure != "cases")


def _of_finding(by_case: Floats, number: int) -> dict[str, Any]:
    """`by_case` is cases x outlined as x called."""
    right, actual, called = by_case[:, number, number], by_case[:, number].sum(1), by_case[:, :, number].sum(1)
    errors = np.abs(called - actual) / by_case.sum((1, 2))
    return {
        "cases": int(np.count_nonzero(actual)),
        "sensitivity": _ratio(right, actual),
        "precision": _ratio(right, called),
        "dice": _ratio(2 * right, actual + called),
        "mean_share_error": float(errors.mean()),
        "largest_share_error": float(errors.max()),
    }


def _ratio(parts: Floats, wholes: Floats) -> dict[str, float] | None:
    held = wholes > 0
    return bootstrap_ratio(parts[held], wholes[held], cross_validated=True)._asdict() if held.any() else None


def _in_words(metrics: Mapping[str, Any], source: str) -> list[str]:
    by_finding, accuracy, areas = metrics["by_finding"], metrics["accuracy"], np.sum(metrics["confusion"], 1)
    mean = np.mean([row["mean_share_error"] for row in by_finding.values()])
    largest = max(row["largest_share_error"] for row in by_finding.values())
    return [
        f"A model learned from the {source} to map {pluralise(len(by_finding), 'kind')} of tissue: "
        f"{', '.join(by_finding)}.",
        f"In {pluralise(metrics['outlined_cases'], 'case')} that it had not learned from, its maps agree with the "
        f"{source} on {accuracy['value']:.1%} of the area (95% interval {accuracy['low']:.1%} to "
        f"{accuracy['high']:.1%}); calling everything {list(by_finding)[areas.argmax()]} would give "
        f"{areas.max() / areas.sum():.1%}.",
        f"A finding's share of a case is off by {100 * mean:.1f} percentage points on average, and by "
        f"{100 * largest:.1f} at most.",
    ]


def _warnings(metrics: Mapping[str, Any], missed: Sequence[str], source: str) -> list[str]:
    """`missed` are the slides whose outlines lie on no tissue."""
    warnings = [f"{slide}: its outlines miss its tissue, so it taught nothing. Check its file." for slide in missed]
    if metrics["measured_share"] < MOSTLY_OUTLINED:
        warnings.append(
            f"The {source} cover {metrics['measured_share']:.0%} of their slides' tissue, and these figures are of "
            "that part alone. The shares are of all tissue, and their error may be larger."
        )
    for name, row in metrics["by_finding"].items():
        if not row["cases"] and name != OTHER:
            warnings.append(f"{name} was not learned, as its outlines are too small or miss the tissue. Ignore its 0%.")
        elif 0 < row["cases"] < FEW_CASES:
            warnings.append(
                f"{name} is marked in only {pluralise(row['cases'], 'case')}, too few to learn and test it."
            )
        elif row["mean_share_error"] > LARGE_ERROR or (row["dice"] and row["dice"]["value"] < 0.5):
            warnings.append(f"{name} is mapped poorly, so do not trust its shares. Mark it in more cases.")
    return warnings
