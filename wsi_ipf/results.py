"""Tables of scores, and the measures of them."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from classify.intervals import newcombe, wilson
from classify.metrics import Confusion, auc, roc
from wsi_ipf.arrays import Floats
from wsi_ipf.labels import Classes
from wsi_ipf.store import View
from wsi_ipf.tables import write_csv

CASES, PATCHES, METRICS, REPORT, OVERLAYS = "cases.csv", "patches.csv", "metrics.json", "report.html", "overlays"
RESULT_NAMES = (CASES, PATCHES, METRICS, REPORT, OVERLAYS)
PLACE_COLUMNS = ["slide", "x", "y", "size"]
MAX_ROC_POINTS = 500


@dataclass(frozen=True)
class Results:
    """What a command wrote to its folder."""

    path: Path
    cases: pd.DataFrame
    patches: pd.DataFrame
    metrics: dict[str, Any] | None = None
    failures: list[str] = field(default_factory=list)


def patch_table(view: View, scores: Floats, **run: object) -> pd.DataFrame:
    """A row for each patch. `run` adds columns that say which model scored it."""
    table = pd.DataFrame([row[:6] for row in view.rows()], columns=["case", "label", *PLACE_COLUMNS], dtype=object)
    return table.assign(probability=scores, **run)[["case", "label", "probability", *run, *PLACE_COLUMNS]]


def case_table(patches: pd.DataFrame) -> pd.DataFrame:
    """A case's probability is the mean over all its patches, across slides."""
    columns = [name for name in patches.columns if name not in PLACE_COLUMNS]
    grouped = patches.groupby([name for name in columns if name != "probability"], sort=False)["probability"]
    return grouped.agg(probability="mean", patches="size").reset_index()[[*columns, "patches"]]


def write_tables(folder: Path, cases: pd.DataFrame, patches: pd.DataFrame) -> None:
    for name, table in ((CASES, cases), (PATCHES, patches)):
        write_csv(folder / name, list(table.columns), table.itertuples(index=False))


def measure(cases: pd.DataFrame, patches: pd.DataFrame, classes: Classes) -> dict[str, Any]:
    """One model's, or one cross-validation's, measures by case and by patch."""
    return {
        "case": _measures(cases, classes, independent=True),
        "patch": _measures(patches, classes, independent=False),
    }


def _measures(table: pd.DataFrame, classes: Classes, independent: bool) -> dict[str, Any]:
    truth, scores = table["label"].map(classes.is_positive).to_numpy(bool), table["probability"].to_numpy(float)
    folds = table["fold"].to_numpy(str) if "fold" in table else np.zeros(len(table))
    confusion = Confusion.of(truth, scores)
    proportions = confusion.proportions()
    area, pooled = auc(truth, scores, folds), auc(truth, scores)
    measures: dict[str, Any] = {
        "count": len(table),
        **{name: right / total if total else None for name, (right, total) in proportions.items()},
        "auc": area,
        "auc_pooled": pooled,
        "confusion": asdict(confusion),
    }
    if independent:  # a case's patches are not, and these intervals would be far too narrow for them
        measures["intervals"] = {name: wilson(right, total) for name, (right, total) in proportions.items() if total}
        if area is not None:
            sizes = [(int(truth[folds == f].sum()), int((~truth[folds == f]).sum())) for f in np.unique(folds)]
            measures["intervals"]["auc"] = newcombe(area, sizes)
    if pooled is not None:
        false_rate, true_rate = roc(truth, scores)
        kept = np.unique(np.linspace(0, len(true_rate) - 1, MAX_ROC_POINTS).round().astype(int))
        measures["roc"] = {
            "false_positive_rate": false_rate[kept].tolist(),
            "true_positive_rate": true_rate[kept].tolist(),
        }
    return measures
