"""The report of a study or an evaluation: one file that works offline."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from classify.metrics import THRESHOLD
from wsi_ipf.labels import Classes
from wsi_ipf.report.pages import embedded, render
from wsi_ipf.report.plots import roc_curves
from wsi_ipf.store import View
from wsi_ipf.workflow.artifacts import versions

OVERLAY_PX = 1100
STRIP_PATCHES, STRIP_PX = 8, 128


def write_report(
    template: str,
    path: Path,
    metrics: Mapping[str, Any],
    cases: pd.DataFrame,
    view: View,
    overlays: Sequence[Path],
    **values: object,
) -> None:
    classes = Classes(positive=metrics["positive"], negative=metrics["negative"])
    several_backbones = len({run["backbone"] for run in metrics["results"]}) > 1

    def name(run: Mapping[str, Any]) -> str:
        return f"{run['arm']}, {run['backbone']}" if several_backbones else run.get("arm", "model")

    runs = {name(run): run for run in metrics["results"]}
    listed: dict[str, dict[str, Any]] = defaultdict(lambda: {"scores": {}})
    for row in cases.to_dict("records"):
        wrong = (row["probability"] >= THRESHOLD) != classes.is_positive(row["label"])
        listed[row["case"]] |= row
        listed[row["case"]]["scores"][name(row)] = (row["probability"], wrong)
    by_label = {label: view.where(lambda e, label=label: e.label == label) for label in sorted(set(cases["label"]))}  # type: ignore[misc]
    render(
        template,
        path,
        metrics=metrics,
        classes=classes,
        runs=runs,
        labels=by_label,
        cases=sorted(
            listed.values(), key=lambda row: (not classes.is_positive(row["label"]), row["label"], row["case"])
        ),
        roc=embedded(roc_curves(runs)) if all("roc" in run["case"] for run in runs.values()) else None,
        overlays={path.stem: _shrunk(path) for path in overlays},
        versions=versions(),
        **values,
    )


def _shrunk(path: Path) -> str:
    with Image.open(path) as image:
        image.thumbnail((OVERLAY_PX, OVERLAY_PX))
        return embedded(image, "jpeg")


def patch_strip(view: View, seen_at: int) -> str:
    """A row of patches from across a view, at the resolution that the networks work at."""
    patches = view.spread(STRIP_PATCHES, seen_at)
    strip = Image.fromarray(np.hstack(list(patches)))
    return embedded(strip.resize((len(patches) * STRIP_PX, STRIP_PX), Image.Resampling.BICUBIC), "jpeg")
