"""The HTML report of a study or an evaluation: one file that works offline, with its overlays embedded."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import pandas as pd
from PIL import Image

from wsi_ipf.core.files import fit_file_name
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.pages import image_data_url, render_page
from wsi_ipf.experiment.plots import plot_calibration, plot_roc_curves, write_plot
from wsi_ipf.experiment.results import OVERLAYS_DIR, REPORT_HTML
from wsi_ipf.pathology.report.tables import called_class_names, probabilities_by_class, whole_slide_rows
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.cases import CaseCoverage
from wsi_ipf.pathology.store.quality import quality_page_link
from wsi_ipf.workflow.artifacts import package_versions

STRIP_PATCHES, STRIP_PX = 8, 128
EXAMPLES = 4

OVERLAY_PX = 1100
BUDGET_BYTES = 6_000_000  # about 40 slides


class ReportData(NamedTuple):
    """What a report shows beside its figures."""

    view: View
    cases: pd.DataFrame  # with a column `name` for the run
    slides: pd.DataFrame  # of the primary run
    patches: Mapping[str, pd.DataFrame]  # of the runs that show examples, the primary one last
    overlays: Sequence[Path]
    coverage: CaseCoverage


def write_results_report(
    template: str, folder: Path, metrics: Mapping[str, Any], scored: ReportData, **values: object
) -> None:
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
    for case, own in whole_slide_rows(slides, view).groupby("case"):
        listed[case]["slides"] = dict(zip(own["slide"], _shown_scores(own, classes), strict=True))
    in_order = sorted(listed.values(), key=lambda row: row["place"])
    curves = (
        _curves_by_class(runs[primary])
        if classes.is_multiclass
        else {n: r for n, r in shown.items() if "roc" in r["case"]}
    )
    outcome = "called rightly" if classes.is_multiclass else classes.positive
    by_label = {label: view.where(lambda e, label=label: e.label == label) for label in sorted(set(cases["label"]))}  # type: ignore[misc]
    calibration, caveat_keys = plot_calibration(runs[primary]["case"]["calibration"], outcome), metrics["marks"]
    render_page(
        template,
        folder / REPORT_HTML,
        metrics=metrics,
        classes=classes,
        runs=runs,
        shown=shown,
        primary=primary,
        labels=by_label,
        cases=[row | {"number": n, "overlays": pictures[row["case"]]} for n, row in enumerate(in_order, 1)],
        roc=write_plot(folder, "roc", plot_roc_curves(curves), caveat_keys) if curves else None,
        calibration=write_plot(folder, "calibration", calibration, caveat_keys),
        examples={name: _examples(table, view, classes) for name, table in patches.items() if not view.feature_space},
        coverage=coverage,
        quality=quality_page_link(coverage.store, folder.parent),
        versions=package_versions(),
        **values,
    )


class DisplayedScore(NamedTuple):
    call: str
    probability: float  # of the positive class, or among several of the call
    wrong: bool


def _shown_scores(table: pd.DataFrame, classes: Classes) -> list[DisplayedScore]:
    probabilities = table[list(classes.columns.values())].max(axis=1)
    rows = zip(called_class_names(table, classes), probabilities, table["label"], strict=True)
    return [DisplayedScore(call, probability, call != classes.class_name(label)) for call, probability, label in rows]


def _listed_cases(cases: pd.DataFrame, primary: str, classes: Classes) -> dict[str, dict[str, Any]]:
    """Each case with every run's score, as the mean over its repeats."""
    means = cases.groupby(["case", "label", "name"], sort=False)[list(classes.columns.values())].mean().reset_index()
    listed = {
        row["case"]: row | {"scores": {}, "slides": {}} for row in cases.drop_duplicates("case").to_dict("records")
    }
    probabilities = probabilities_by_class(means, classes).to_dict("records")
    for case, name, score, of_class in zip(
        means["case"], means["name"], _shown_scores(means, classes), probabilities, strict=True
    ):
        listed[case]["scores"][name] = score
        if name == primary:
            true_class = classes.class_name(listed[case]["label"])
            place = (
                list(classes.roles).index(true_class),
                -of_class[true_class if classes.is_multiclass else classes.positive],
            )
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
    parts, probabilities, found = view.by_case(), probabilities_by_class(patches, classes), {}
    numbered = patches.assign(number=patches.groupby("case").cumcount())
    true_class = patches["label"].map({label: classes.class_name(label) for label in set(patches["label"])})

    def picture(row: Mapping[str, Any]) -> str:
        return image_data_url(Image.fromarray(parts[row["case"]].take([row["number"]]).load(STRIP_PX)[0]), "jpeg")

    for name in classes.roles:
        shown = probabilities[name if classes.is_multiclass else classes.positive]
        own = numbered.assign(probability=shown, convincing=probabilities[name])[true_class == name]
        for which in ("most", "least") if len(own) else ():
            ordered = own.sort_values("convincing", ascending=which == "least", kind="stable").drop_duplicates("case")
            rows = ordered.head(EXAMPLES).to_dict("records")
            found[f"{name}: {which} convincing"] = [row | {"picture": picture(row)} for row in rows]
    return found


def embed_patch_strip(view: View, seen_at: int) -> str:
    """A row of patches from across a view, at the resolution that the networks work at."""
    patches = view.load_evenly_spaced(STRIP_PATCHES, seen_at)
    strip = Image.fromarray(np.hstack(list(patches)))
    return image_data_url(strip.resize((len(patches) * STRIP_PX, STRIP_PX), Image.Resampling.BICUBIC), "jpeg")


class ReportOverlay(NamedTuple):
    link: str
    picture: str | None  # a data URL


def overlays_by_case(
    view: View, figures: Sequence[Path], worst_first: Iterable[str], budget: int | None = None
) -> dict[str, dict[str, ReportOverlay]]:
    """By case and slide. Every case's first slide comes before any second one."""
    by_name, parts = {path.name: path for path in figures}, view.by_case()
    of_slide = {e.name: path for e in view.entries if (path := by_name.get(fit_file_name(e.name, ".png")))}
    slides = {case: [entry.name for entry in parts[case].entries if entry.name in of_slide] for case in worst_first}
    in_turn = ((name, of_slide[name]) for turn in zip_longest(*slides.values()) for name in turn if name)
    shown = _within_budget(in_turn, budget or BUDGET_BYTES)
    return {case: {name: shown[name] for name in names} for case, names in slides.items()}


def _within_budget(figures: Iterable[tuple[str, Path]], budget: int) -> dict[str, ReportOverlay]:
    """By the slide's name. Give first those that the reader most needs to see."""
    overlays, spent = {}, 0
    for slide, figure in figures:
        picture = _shrunk(figure) if spent < budget else None
        spent += len(picture or "")
        overlays[slide] = ReportOverlay(quote(f"{OVERLAYS_DIR}/{figure.name}"), picture)
    return overlays


def _shrunk(path: Path) -> str:
    with Image.open(path) as image:
        image.thumbnail((OVERLAY_PX, OVERLAY_PX))
        return image_data_url(image, "jpeg")
