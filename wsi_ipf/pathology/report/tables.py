"""The tables of a result: scores by patch, slide and case, and the rows of results.csv.

`classes.columns` names a table's columns of probabilities. Keywords in `**run`, such as `arm` and `fold`, become
columns with one value.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from classify.metrics import THRESHOLD, predicted_classes
from wsi_ipf.core.arrays import Floats
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.results import SLIDES_DISAGREE, ResultRow, yes_or_no
from wsi_ipf.pathology.report.metrics import SPLIT_COLUMN, MetricsDict
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.index import PatchRow

if TYPE_CHECKING:
    from wsi_ipf.pathology.classifiers.predictor import Scores


PLACE_COLUMNS = ["slide", "x", "y", "size"]
ROUNDING_ERROR = 1e-9  # of a probability

METRIC_NAMES = ("auc", "auc_pooled", "accuracy", "sensitivity", "specificity", "brier")
LEAK_CAVEAT = "Leaking: its generators saw the held-out cases, so this is no estimate of accuracy"
AUDIT_CAVEATS = {
    "failed": "Its synthetic patches failed the audit",
    "not audited": "Its synthetic patches were not audited",
}


def patch_table(view: View, scores: "Scores", classes: Classes, **run: object) -> pd.DataFrame:
    """Return a row for each patch of a view, with its probabilities and its place."""
    table = pd.DataFrame(view.rows(), columns=PatchRow._fields, dtype=object)[["case", "label", *PLACE_COLUMNS]]
    columns = _probability_columns(scores.patches, classes)
    return table.assign(**columns, **run)[["case", "label", *columns, *run, *PLACE_COLUMNS]]


def case_table(view: View, scores: "Scores", classes: Classes, **run: object) -> pd.DataFrame:
    """Return a row for each case of a view, with its probabilities and its number of patches."""
    parts = view.by_case()
    table = pd.DataFrame({"case": list(parts), "label": [part.entries[0].label for part in parts.values()]})
    table = table.assign(**_probability_columns(np.array([scores.cases[case] for case in parts]), classes))
    if classes.is_multiclass:
        table["call"] = called_class_names(table, classes)
    return table.assign(**run, patches=[len(part) for part in parts.values()])


def split_table(
    cases: pd.DataFrame, folds: Sequence[str], probabilities: Floats, classes: Classes, split: int
) -> pd.DataFrame:
    """Return a run's table of cases with the folds and probabilities of another split, given in its order."""
    table = cases[["case", "label"]].assign(**_probability_columns(probabilities, classes), fold=folds)
    return table.assign(backbone=cases["backbone"], arm=cases["arm"], **{SPLIT_COLUMN: split})


def slide_table(view: View, scores: "Scores", classes: Classes, **run: object) -> pd.DataFrame:
    """Return a row for each image, with the score that its case would get if it had no other."""
    names = [(entry.case, entry.name) for entry in view.entries]
    table = pd.DataFrame(names, columns=["case", "slide"])
    table = table.assign(**_probability_columns(np.array([scores.slides[name] for name in names]), classes))
    counts = [entry.count for entry in view.entries]
    labels = [entry.label for entry in view.entries]
    return table.assign(patches=counts, call=called_class_names(table, classes), label=labels, **run)


def whole_slide_rows(slides: pd.DataFrame, view: View) -> pd.DataFrame:
    """Return a table of slides without the ready-made patches, each of which is an image of its own."""
    return slides[slides["slide"].isin({entry.name for entry in view.entries if entry.kind == "slide"})]


def flag_slide_disagreement(cases: pd.DataFrame, slides: pd.DataFrame) -> pd.DataFrame:
    """Add a column that says whether a case's slides get different calls, if any case has several."""
    keys = [name for name in ("case", "repeat") if name in cases]
    if not slides.duplicated(keys).any():
        return cases
    different_calls = cases[keys].join(slides.groupby(keys)["call"].nunique(), on=keys)["call"]
    return cases.assign(**{SLIDES_DISAGREE: np.where(different_calls > 1, "yes", "no")})


def cases_with_disagreement(cases: pd.DataFrame) -> list[str]:
    """Return the cases that `flag_slide_disagreement` flagged."""
    return list(cases["case"][cases[SLIDES_DISAGREE] == "yes"]) if SLIDES_DISAGREE in cases else []


def probabilities_by_class(table: pd.DataFrame, classes: Classes) -> pd.DataFrame:
    """Return a column of probabilities under each class's name, the negative class's too."""
    probabilities = pd.DataFrame({name: table[column] for name, column in classes.columns.items()})
    if not classes.is_multiclass:
        probabilities[classes.negative_name] = 1 - probabilities[classes.positive]
    return probabilities


def called_class_names(table: pd.DataFrame, classes: Classes) -> list[str]:
    """Return the name of the class that each row's probabilities call."""
    indices = predicted_classes(table[list(classes.columns.values())].to_numpy(float))
    return [classes.names[index] for index in indices]


def _probability_columns(probabilities: Floats, classes: Classes) -> dict[str, Floats]:
    """Return a table's columns, by name, from probabilities in the order of `classes.names`."""
    # A model that knows nothing of a case gives 0.5, and no rounding error may decide its call or its rank.
    probabilities = np.where(np.abs(probabilities - THRESHOLD) < ROUNDING_ERROR, THRESHOLD, probabilities)
    return {column: probabilities[:, classes.names.index(name)] for name, column in classes.columns.items()}


def study_result_rows(metrics: MetricsDict) -> Iterator[ResultRow]:
    """Yield a study's rows of results.csv: its runs, comparisons, permutation test and site test."""
    runs = {run["name"]: run for run in metrics["results"]}
    synthetic_arms = metrics["synthetic"]["arms"] if metrics["synthetic"] else ()

    def caveat(*names: str) -> str:
        leaking = any(runs[name]["leaking"] for name in names)
        synthetic = any(runs[name]["arm"] in synthetic_arms for name in names)
        audit_caveat = AUDIT_CAVEATS.get(metrics["synthetic"]["standing"]) if synthetic else None
        return "; ".join(filter(None, [LEAK_CAVEAT if leaking else None, audit_caveat]))

    for name, run in runs.items():
        primary = yes_or_no(metrics["primary"].items() <= run.items())
        yield from _run_rows(ResultRow(name, run["backbone"], run["arm"], primary=primary, caveat=caveat(name)), run)
    for row in metrics["comparisons"]:
        first = row["first"]
        second = row["second"]["name"]
        pair = ResultRow(first["name"], first["backbone"], first["arm"], second, primary=yes_or_no(row["primary"]))
        yield from difference_rows(pair._replace(caveat=caveat(pair.name, second)), row, runs[second]["case"]["count"])
    if permutation := metrics["permutation_test"]:
        tested = permutation.get("name")
        scope = f"Of {tested}" if tested else "Of a regression on fixed features, not of any arm"
        test = ResultRow("permutation test", level="case", caveat=scope)
        yield test.with_value("permutation_auc", permutation["auc"])
        yield test.with_value("permutation_p", permutation["p"])
    yield from _site_rows(metrics)


def evaluation_result_rows(metrics: MetricsDict) -> Iterator[ResultRow]:
    """Yield an evaluation's rows of results.csv: its model's metrics and the site test."""
    for run in metrics["results"]:
        yield from _run_rows(ResultRow(run["name"], run["backbone"], primary="yes"), run)
    yield from _site_rows(metrics)


def metric_rows(result: ResultRow, metrics: MetricsDict) -> Iterator[ResultRow]:
    """Yield a copy of `result` for each metric: of all classes, and then of each against the rest.

    A metric that cannot be measured is left empty.
    """
    result = result._replace(n=metrics["count"])
    names = [name for name in METRIC_NAMES if name in metrics]
    for name in dict.fromkeys([*names, *metrics["intervals"]]):
        low, high = metrics["intervals"].get(name, (None, None))
        yield result.with_value(name, metrics[name])._replace(low=low, high=high)
    if "prevalence" in metrics:
        yield result.with_value("prevalence", metrics["prevalence"])
    for site, site_metrics in (metrics.get("by_site") or {}).items():
        yield from metric_rows(result._replace(group=f"site {site}"), site_metrics)
    for label, calls in (metrics.get("by_label") or {}).items():
        low, high = calls["interval"]
        row = result.with_value("share_called_positive", calls["called_positive"] / calls["cases"])
        yield row._replace(group=label, low=low, high=high, n=calls["cases"])
    for name, class_metrics in metrics.get("classes", {}).items():
        yield from metric_rows(result._replace(group=name), class_metrics)


def difference_rows(pair: ResultRow, difference: MetricsDict, cases: int) -> Iterator[ResultRow]:
    """Yield copies of `pair` with a comparison's differences in AUC and accuracy, over so many cases."""
    pair = pair._replace(level="case", n=cases)
    if difference.get("first_split_only"):
        pair = pair._replace(caveat="; ".join(filter(None, ["On the first split only", pair.caveat])))
    yield pair.with_value("auc_difference", difference["auc"])._replace(reading=difference["reading"])
    yield pair.with_value("accuracy_difference", difference["accuracy"])


def _run_rows(result: ResultRow, run: MetricsDict) -> Iterator[ResultRow]:
    for level in ("case", "patch"):
        if run[level]:
            yield from metric_rows(result._replace(level=level), run[level])


def _site_rows(metrics: MetricsDict) -> Iterator[ResultRow]:
    if metrics["site"]:
        yield ResultRow("site against label", level="case").with_value("site_p", metrics["site"]["p"])
