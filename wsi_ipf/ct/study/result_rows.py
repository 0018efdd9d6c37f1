"""The rows of results.csv for every CT method, derived from the content of metrics.json."""

from collections.abc import Iterator, Mapping
from typing import Any

from classify.metrics import THRESHOLD
from wsi_ipf.experiment.results import ResultRow, yes_or_no


def ct_result_rows(metrics: Mapping[str, Any]) -> Iterator[ResultRow]:
    """Yield a row for each result in a study's or an evaluation's metrics. Each method has only some of the keys."""
    primary = metrics.get("primary")
    if "classes" in metrics:
        yield from _point_rows(metrics)
    else:
        level = "case" if primary else "nodule"  # the case models of ILA, or the classifiers of cropped nodules
        yield from _model_rows(ResultRow(level=level), metrics.get("results", {}), primary)
    yield from _model_rows(ResultRow(level="case", group="whole lungs"), metrics.get("agreement", {}), primary)
    yield from _metric_rows(ResultRow("ILA score", level="case"), metrics.get("ila_score", {}))
    if "weighted_kappa" in metrics:
        yield ResultRow("the two readers", level="case").with_value("weighted_kappa", metrics["weighted_kappa"])
    yield from _detector_rows(metrics)
    yield from _ground_glass_rows(metrics)


def _point_rows(metrics: Mapping[str, Any]) -> Iterator[ResultRow]:
    """Yield the results on labelled points: each design's classifiers, the comparisons, and chance."""
    primary = metrics["primary"]
    for design, models in metrics["results"].items():
        yield from _model_rows(ResultRow(level="point", group=design), models, primary)
    for index, (design, comparison) in enumerate(metrics["comparisons"].items()):
        row = ResultRow(primary, minus=comparison["minus"], level="point", group=design, primary=yes_or_no(index == 0))
        differences = {f"{name}_difference": value for name, value in comparison.items() if isinstance(value, Mapping)}
        yield from _metric_rows(row, differences | {"p": comparison["p"]})
    yield ResultRow("always one pattern", level="point").with_value("chance", metrics["chance"])


def _detector_rows(metrics: Mapping[str, Any]) -> Iterator[ResultRow]:
    """Yield the nodule detector's false positives, FROC curve and sensitivity by size."""
    if "false_positives_per_scan" in metrics:
        rate = metrics["false_positives_per_scan"]
        yield ResultRow("detector", level="scan").with_value("false_positives_per_scan", rate)
    row = ResultRow("detector", level="nodule")
    for rate, estimate in metrics.get("froc", {}).items():
        if rate == "score":
            yield row.with_value("froc_score", estimate)
        else:
            yield row._replace(group=f"at {rate} false positives a scan").with_value("sensitivity", estimate)
    for size, result in metrics.get("by_size", {}).items():
        num_nodules = result["found"] + result["missed"]
        yield row._replace(group=size, n=num_nodules).with_value("sensitivity", result["sensitivity"])


def _ground_glass_rows(metrics: Mapping[str, Any]) -> Iterator[ResultRow]:
    """Yield the ground-glass network's gain over mean density, and its results at each threshold."""
    row = ResultRow("network", level="nodule")
    if "auc_difference" in metrics:
        yield row._replace(minus="mean density").with_value("auc_difference", metrics["auc_difference"])
    for result in metrics.get("ground_glass", ()):
        threshold = result["threshold"]
        at_threshold = row._replace(group=f"ground glass from {threshold}", primary=yes_or_no(threshold == THRESHOLD))
        values = {name: result[name] for name in ("sensitivity", "specificity", "precision", "f_score")}
        yield from _metric_rows(at_threshold, values)


def _model_rows(template: ResultRow, models: Mapping[str, Any], primary: str | None) -> Iterator[ResultRow]:
    """Yield a copy of the template for each metric of each model."""
    for name, values in models.items():
        is_primary = yes_or_no(name == primary) if primary else ""
        yield from _metric_rows(template._replace(name=name, primary=is_primary), values)


def _metric_rows(template: ResultRow, values: Mapping[str, Any]) -> Iterator[ResultRow]:
    """Yield a copy of the template for each metric."""
    for metric, value in values.items():
        yield template.with_value(metric, value)
