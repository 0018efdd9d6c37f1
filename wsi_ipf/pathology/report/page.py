"""The report of a study or an evaluation: one file that works offline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.pages import embedded, render
from wsi_ipf.experiment.plots import calibration_plot, roc_curves, write_plot
from wsi_ipf.experiment.results import REPORT
from wsi_ipf.pathology.report.overlays import overlays_by_case
from wsi_ipf.pathology.report.tables import by_class, called, whole_slides
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.coverage import Coverage
from wsi_ipf.pathology.store.quality_page import quality_link
from wsi_ipf.workflow.artifacts import versions

STRIP_PATCHES, STRIP_PX = 8, 128
EXAMPLES = 4


class Scored(NamedTuple):
    """What a report shows beside its figures."""

    view: View
    cases: pd.DataFrame  # with a column `name` for the run
    slides: pd.DataFrame  # of the primary run
    patches: Mapping[str, pd.DataFrame]  # of the runs that show examples, the primary one last
    overlays: Sequence[Path]
    coverage: Coverage


def write_report(template: str, folder: Path, metrics: Mapping[str, Any], scored: Scored, **values: object) -> None:
    view, cases, slides, patches, overlays, coverage = scored
    classes = Classes(positive=metrics["positive"], negative=metrics["negative"], apart=metrics["apart"])
    runs = {run["name"]: run for run in metrics["results"]}
    primary = list(patches)[-1]
    # With several backbones, the curves and the cases' scores are those of the primary one.
    rows_of_arm = Counter(run.get("arm") for run in runs.values())
    shown = {
        name: run
        for name, run in runs.items()
        if run["backbone"] == runs[primary]["backbone"] or rows_of_arm[run.get("arm")] == 1
    }
    listed = _listed_cases(cases[cases["name"].isin(shown)], primary, classes)
    pictures = overlays_by_case(view, overlays, sorted(listed, key=lambda case: listed[case]["of_true_class"]))
    for case, own in whole_slides(slides, view).groupby("case"):
        listed[case]["slides"] = dict(zip(own["slide"], _shown_scores(own, classes), strict=True))
    in_order = sorted(listed.values(), key=lambda row: row["place"])
    curves = (
        _curves_by_class(runs[primary]) if classes.apart else {n: r for n, r in shown.items() if "roc" in r["case"]}
    )
    outcome = "called rightly" if classes.apart else classes.positive
    by_label = {label: view.where(lambda e, label=label: e.label == label) for label in sorted(set(cases["label"]))}  # type: ignore[misc]
    calibration, marks = calibration_plot(runs[primary]["case"]["calibration"], outcome), metrics["marks"]
    render(
        template,
        folder / REPORT,
        metrics=metrics,
        classes=classes,
        runs=runs,
        shown=shown,
        primary=primary,
        labels=by_label,
        cases=[row | {"number": n, "overlays": pictures[row["case"]]} for n, row in enumerate(in_order, 1)],
        roc=write_plot(folder, "roc", roc_curves(curves), marks) if curves else None,
        calibration=write_plot(folder, "calibration", calibration, marks),
        examples={name: _examples(table, view, classes) for name, table in patches.items() if not view.feature_space},
        coverage=coverage,
        quality=quality_link(coverage.store, folder.parent),
        versions=versions(),
        **values,
    )


class Shown(NamedTuple):
    call: str
    probability: float  # of the positive class, or among several of the call
    wrong: bool


def _shown_scores(table: pd.DataFrame, classes: Classes) -> list[Shown]:
    probabilities = table[list(classes.columns.values())].max(axis=1)
    rows = zip(called(table, classes), probabilities, table["label"], strict=True)
    return [Shown(call, probability, call != classes.name_of(label)) for call, probability, label in rows]


def _listed_cases(cases: pd.DataFrame, primary: str, classes: Classes) -> dict[str, dict[str, Any]]:
    """Each case with every run's score, as the mean over its repeats."""
    means = cases.groupby(["case", "label", "name"], sort=False)[list(classes.columns.values())].mean().reset_index()
    listed = {
        row["case"]: row | {"scores": {}, "slides": {}} for row in cases.drop_duplicates("case").to_dict("records")
    }
    probabilities = by_class(means, classes).to_dict("records")
    for case, name, score, of_class in zip(
        means["case"], means["name"], _shown_scores(means, classes), probabilities, strict=True
    ):
        listed[case]["scores"][name] = score
        if name == primary:
            true_class = classes.name_of(listed[case]["label"])
            place = list(classes.roles).index(true_class), -of_class[true_class if classes.apart else classes.positive]
            listed[case] |= {"probabilities": of_class, "of_true_class": of_class[true_class], "place": place}
            listed[case]["wrong"] = score.wrong
    return listed


def _curves_by_class(run: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        name: {"case": measures, "patch": run["patch"]["classes"][name]}
        for name, measures in run["case"]["classes"].items()
        if "roc" in measures
    }


def _examples(patches: pd.DataFrame, view: View, classes: Classes) -> dict[str, list[dict[str, Any]]]:
    """For each class, the patches that the model got most right and most wrong: one of a case."""
    parts, probabilities, found = view.by_case(), by_class(patches, classes), {}
    numbered = patches.assign(number=patches.groupby("case").cumcount())
    true_class = patches["label"].map({label: classes.name_of(label) for label in set(patches["label"])})

    def picture(row: Mapping[str, Any]) -> str:
        return embedded(Image.fromarray(parts[row["case"]].take([row["number"]]).load(STRIP_PX)[0]), "jpeg")

    for name in classes.roles:
        shown = probabilities[name if classes.apart else classes.positive]
        own = numbered.assign(probability=shown, convincing=probabilities[name])[true_class == name]
        for which in ("most", "least") if len(own) else ():
            ordered = own.sort_values("convincing", ascending=which == "least", kind="stable").drop_duplicates("case")
            rows = ordered.head(EXAMPLES).to_dict("records")
            found[f"{name}: {which} convincing"] = [row | {"picture": picture(row)} for row in rows]
    return found


def patch_strip(view: View, seen_at: int) -> str:
    """A row of patches from across a view, at the resolution that the networks work at."""
    patches = view.evenly_spaced(STRIP_PATCHES, seen_at)
    strip = Image.fromarray(np.hstack(list(patches)))
    return embedded(strip.resize((len(patches) * STRIP_PX, STRIP_PX), Image.Resampling.BICUBIC), "jpeg")
