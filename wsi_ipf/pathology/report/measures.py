"""Tables of scores, and the measures of them."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from classify.evidence import Evidence, association, calibration
from classify.metrics import Confusion, roc
from classify.resampling import Tally
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.results import SIGNIFICANT
from wsi_ipf.pathology.store import View

if TYPE_CHECKING:
    from wsi_ipf.pathology.classifiers.trained import Scores

PLACE_COLUMNS = ["slide", "x", "y", "size"]
MAX_ROC_POINTS = 500
POSITIVE = 1  # its place among a model's outputs


def patch_table(view: View, scores: "Scores", **run: object) -> pd.DataFrame:
    """A row for each patch. `run` adds columns that say which model scored it."""
    table = pd.DataFrame([row[:6] for row in view.rows()], columns=["case", "label", *PLACE_COLUMNS], dtype=object)
    return table.assign(probability=scores.patches[:, POSITIVE], **run)[
        ["case", "label", "probability", *run, *PLACE_COLUMNS]
    ]


def case_table(view: View, scores: "Scores", **run: object) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "case": case,
            "label": part.entries[0].label,
            "probability": scores.cases[case][POSITIVE],
            **run,
            "patches": len(part),
        }
        for case, part in view.by_case().items()
    )


class Measured:
    """One model's, or one cross-validation's, table of cases or of patches."""

    def __init__(self, table: pd.DataFrame, classes: Classes) -> None:
        repeats = [rows for _, rows in table.groupby("repeat")] if "repeat" in table else [table]
        first = repeats[0]
        _, rows, self.owners = np.unique(first["case"].to_numpy(str), return_index=True, return_inverse=True)
        self.truth = first["label"].iloc[rows].map(classes.is_positive).to_numpy(bool)
        self.folds = first["fold"].to_numpy(str)[rows] if "fold" in first else np.full(len(rows), "")
        self.scores = np.array([repeat["probability"].to_numpy(float) for repeat in repeats])
        self.evidence = Evidence(self.truth, self.folds, self.owners, self.scores)

    def measures(self) -> dict[str, Any]:
        """With repeats, each figure and count is their mean."""
        truth, estimates = self.truth[self.owners], self.evidence.estimates
        confusions = pd.DataFrame([asdict(Confusion.of(truth, scores)) for scores in self.scores])
        measures: dict[str, Any] = {
            "count": len(truth),
            **{name: found and found.value for name, found in estimates.items()},
            "intervals": {name: [found.low, found.high] for name, found in estimates.items() if found},
            "confusion": {name: int(n) if n.is_integer() else n for name, n in confusions.mean().to_dict().items()},
        }
        if len(self.scores) > 1:
            once = np.ones((1, len(self.truth)))
            each = [Tally(self.truth, self.folds, self.owners, scores[None]).figures(once) for scores in self.scores]
            measures["deviation_over_repeats"] = {
                name: float(np.std([figures[name] for figures in each], ddof=1)) for name in measures["intervals"]
            }
        if len(truth) == len(self.truth):
            mixed = set(self.folds[self.truth]) & set(self.folds[~self.truth])
            measures["cases_in_auc"] = sum(fold in mixed for fold in self.folds)
            measures["calibration"] = calibration(truth, self.scores.mean(0))
        if estimates["auc_pooled"]:
            rates = roc(np.tile(truth, len(self.scores)), self.scores.ravel())
            kept = np.unique(np.linspace(0, len(rates[0]) - 1, MAX_ROC_POINTS).round().astype(int))
            measures["roc"] = {
                "false_positive_rate": rates[0][kept].tolist(),
                "true_positive_rate": rates[1][kept].tolist(),
            }
        return measures


def site_check(view: View, classes: Classes) -> dict[str, Any] | None:
    """Each site's cases by class, and whether site predicts the label. None without two sites."""
    parts = view.by_case().values()
    sites = np.array([" and ".join(sorted({entry.site for entry in part.entries})) or "not given" for part in parts])
    truth = np.array([classes.is_positive(part.entries[0].label) for part in parts])
    if len(set(sites)) < 2:
        return None
    counts = {
        str(site): [int(truth[sites == site].sum()), int((~truth[sites == site]).sum())] for site in sorted(set(sites))
    }
    p = association(sites, truth)
    return {"cases": counts, "p": p, "predicts_label": p <= SIGNIFICANT}
