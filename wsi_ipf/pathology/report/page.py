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
from wsi_ipf.experiment.plots import figure_to_image, plot_calibration, plot_roc_curves, write_plot
from wsi_ipf.experiment.results import OVERLAYS_DIR, REPORT_HTML
from wsi_ipf.pathology.report.references import Citations
from wsi_ipf.pathology.report.tables import called_class_names, probabilities_by_class, whole_slide_rows
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.cases import CaseCoverage
from wsi_ipf.pathology.store.quality import quality_page_link
from wsi_ipf.workflow.artifacts import package_versions

STRIP_PATCHES = 8
STRIP_PX = 128  # the side at which a patch is shown
EXAMPLES_PER_ROW = 4

OVERLAY_PX = 1100
# Past this budget of about 40 slides, a report links to overlays, so that it can still be opened and mailed.
BUDGET_BYTES = 6_000_000


class ReportData(NamedTuple):
    """The tables, patches and overlays that a report shows beside its metrics."""

    view: View
    cases: pd.DataFrame  # with a column `name` for the run
    slides: pd.DataFrame  # of the primary run
    patches: Mapping[str, pd.DataFrame]  # of the runs that show examples, the primary one last
    overlays: Sequence[Path]
    coverage: CaseCoverage
    splits: pd.DataFrame | None = None  # the primary run's cases in every split, if it has several


def write_results_report(
    template: str,
    folder: Path,
    metrics: Mapping[str, Any],
    scored: ReportData,
    left_out_notice: str = "",
    **values: object,
) -> None:
    """Write report.html, with its ROC and calibration plots.

    Args:
        template: The name of the Jinja template.
        folder: The publisher's stage.
        metrics: What metrics.json holds.
        scored: The tables, patches and overlays to show.
        left_out_notice: The sentence of the findings that only tells how to run more arms. It is shown at the end.
        **values: Further values for the template.
    """
    view, cases, _, patches, _, coverage, splits = scored
    classes = Classes(positive=metrics["positive"], negative=metrics["negative"], apart=metrics["apart"])
    runs = {run["name"]: run for run in metrics["results"]}
    primary = list(patches)[-1]
    shown = _select_shown_runs(runs, primary)
    case_rows = _list_case_rows(scored, list(shown), primary, classes)
    if classes.is_multiclass:
        curves = _curves_by_class(runs[primary])
    else:
        curves = {name: run for name, run in shown.items() if "roc" in run["case"]}
    outcome = "called rightly" if classes.is_multiclass else classes.positive
    calibration = plot_calibration(runs[primary]["case"]["calibration"], outcome)
    by_label = {label: _select_label(view, label) for label in sorted(set(cases["label"]))}
    caveat_keys = metrics["marks"]
    typical = _pick_typical_overlay(case_rows)
    render_page(
        template,
        folder / REPORT_HTML,
        metrics=metrics,
        classes=classes,
        runs=runs,
        shown=shown,
        primary=primary,
        labels=by_label,
        cases=case_rows,
        roc=write_plot(folder, "roc", plot_roc_curves(curves), caveat_keys) if curves else None,
        typical=typical,
        case_roc=image_data_url(figure_to_image(plot_roc_curves(curves, ["case"]))) if curves and not typical else None,
        right_splits={} if splits is None else _count_right_calls(splits, classes),
        image_noun="image" if any(entry.kind == "patch" for entry in view.entries) else "slide",
        left_out_notice=left_out_notice,
        cite=Citations(),
        calibration=write_plot(folder, "calibration", calibration, caveat_keys),
        examples={
            name: _pick_examples(table, view, classes) for name, table in patches.items() if not view.feature_space
        },
        coverage=coverage,
        quality=quality_page_link(coverage.store, folder.parent),
        versions=package_versions(),
        **values,
    )


def _select_shown_runs(runs: Mapping[str, Any], primary: str) -> dict[str, Any]:
    """Return the runs whose curves and scores are shown. An arm with several backbones shows the primary one."""
    runs_per_arm = Counter(run.get("arm") for run in runs.values())
    return {
        name: run
        for name, run in runs.items()
        if run["backbone"] == runs[primary]["backbone"] or runs_per_arm[run.get("arm")] == 1
    }


def _pick_typical_overlay(case_rows: Sequence[Mapping[str, Any]]) -> dict[str, str] | None:
    """Return the `case`, `label` and `picture` of the median case of the first label, so that none is hand-picked."""
    embedded = []
    for row in case_rows:
        if pictures := [overlay.picture for overlay in row["overlays"].values() if overlay.picture]:
            embedded.append({"case": row["case"], "label": row["label"], "picture": pictures[0]})
    of_first_label = [row for row in embedded if row["label"] == embedded[0]["label"]]
    return of_first_label[len(of_first_label) // 2] if embedded else None


def _count_right_calls(splits: pd.DataFrame, classes: Classes) -> Counter[str]:
    """Return in how many splits each case was called rightly."""
    scores = zip(splits["case"], _displayed_scores(splits, classes), strict=True)
    return Counter(case for case, score in scores if not score.wrong)


def _select_label(view: View, label: str) -> View:
    return view.where(lambda entry: entry.label == label)


def _list_case_rows(scored: ReportData, shown: Sequence[str], primary: str, classes: Classes) -> list[dict[str, Any]]:
    """Return the rows of the report's table of cases, in order, each with its slides' scores and overlays."""
    rows = _summarise_cases(scored.cases[scored.cases["name"].isin(shown)], primary, classes)
    worst_first = sorted(rows, key=lambda case: rows[case]["of_true_class"])
    overlays = overlays_by_case(scored.view, scored.overlays, worst_first)
    for case, slides in whole_slide_rows(scored.slides, scored.view).groupby("case"):
        rows[case]["slides"] = dict(zip(slides["slide"], _displayed_scores(slides, classes), strict=True))
    in_order = sorted(rows.values(), key=lambda row: row["place"])
    return [row | {"number": number, "overlays": overlays[row["case"]]} for number, row in enumerate(in_order, 1)]


class DisplayedScore(NamedTuple):
    """A case's or a slide's score, as a cell of the report shows it."""

    call: str
    probability: float  # of the positive class, or among several of the call
    wrong: bool


def _displayed_scores(table: pd.DataFrame, classes: Classes) -> list[DisplayedScore]:
    probabilities = table[list(classes.columns.values())].max(axis=1)
    rows = zip(called_class_names(table, classes), probabilities, table["label"], strict=True)
    return [DisplayedScore(call, probability, call != classes.class_name(label)) for call, probability, label in rows]


def _summarise_cases(cases: pd.DataFrame, primary: str, classes: Classes) -> dict[str, dict[str, Any]]:
    """Return a row for each case with every run's score, as the mean over its repeats.

    A row's `place` sorts the cases by class, and then from the highest score down.
    """
    means = cases.groupby(["case", "label", "name"], sort=False)[list(classes.columns.values())].mean().reset_index()
    listed = {
        row["case"]: row | {"scores": {}, "slides": {}} for row in cases.drop_duplicates("case").to_dict("records")
    }
    probabilities = probabilities_by_class(means, classes).to_dict("records")
    for case, name, score, case_probabilities in zip(
        means["case"], means["name"], _displayed_scores(means, classes), probabilities, strict=True
    ):
        listed[case]["scores"][name] = score
        if name == primary:
            true_class = classes.class_name(listed[case]["label"])
            place = (
                list(classes.roles).index(true_class),
                -case_probabilities[true_class if classes.is_multiclass else classes.positive],
            )
            listed[case] |= {
                "probabilities": case_probabilities,
                "of_true_class": case_probabilities[true_class],
                "place": place,
            }
            listed[case]["wrong"] = score.wrong
    return listed


def _curves_by_class(run: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the case and patch metrics of each class that has an ROC curve."""
    return {
        name: {"case": metrics, "patch": run["patch"]["classes"][name]}
        for name, metrics in run["case"]["classes"].items()
        if "roc" in metrics
    }


def _pick_examples(patches: pd.DataFrame, view: View, classes: Classes) -> dict[str, list[dict[str, Any]]]:
    """Return the patches of each class that the model got most right and most wrong, at most one a case."""
    parts = view.by_case()
    probabilities = probabilities_by_class(patches, classes)
    numbered = patches.assign(number=patches.groupby("case").cumcount())
    true_class = patches["label"].map({label: classes.class_name(label) for label in set(patches["label"])})

    def picture(row: Mapping[str, Any]) -> str:
        pixels = parts[row["case"]].take([row["number"]]).load(STRIP_PX)[0]
        return image_data_url(Image.fromarray(pixels), "jpeg")

    examples = {}
    for name in classes.roles:
        shown = probabilities[name if classes.is_multiclass else classes.positive]
        candidates = numbered.assign(probability=shown, convincing=probabilities[name])[true_class == name]
        if candidates.empty:
            continue
        for which in ("most", "least"):
            ordered = candidates.sort_values("convincing", ascending=which == "least", kind="stable").drop_duplicates(
                "case"
            )
            rows = ordered.head(EXAMPLES_PER_ROW).to_dict("records")
            examples[f"{name}: {which} convincing"] = [row | {"picture": picture(row)} for row in rows]
    return examples


def embed_patch_strip(view: View, input_px: int) -> str:
    """Return a data URL of a row of patches from across a view, as a network sees them at `input_px`."""
    patches = view.load_evenly_spaced(STRIP_PATCHES, input_px)
    strip = Image.fromarray(np.hstack(list(patches)))
    return image_data_url(strip.resize((len(patches) * STRIP_PX, STRIP_PX), Image.Resampling.BICUBIC), "jpeg")


class ReportOverlay(NamedTuple):
    """A slide's overlay in a report: a link to its file, and the picture itself if the budget allows."""

    link: str
    picture: str | None  # a data URL


def overlays_by_case(
    view: View, figures: Sequence[Path], worst_first: Iterable[str], budget: int | None = None
) -> dict[str, dict[str, ReportOverlay]]:
    """Return each slide's overlay, by case and slide. Every case's first slide is embedded before any second one.

    Args:
        view: The scored images.
        figures: The files that were written for the slides.
        worst_first: The cases, starting with those that the reader most needs to see.
        budget: The bytes to spend on embedded pictures. None means `BUDGET_BYTES`.
    """
    paths = {path.name: path for path in figures}
    slide_figures = {}
    for entry in view.entries:
        if path := paths.get(fit_file_name(entry.name, ".png")):
            slide_figures[entry.name] = path
    parts = view.by_case()
    slides = {
        case: [entry.name for entry in parts[case].entries if entry.name in slide_figures] for case in worst_first
    }
    interleaved = []
    for names in zip_longest(*slides.values()):
        interleaved += [(name, slide_figures[name]) for name in names if name]
    overlays = _embed_within_budget(interleaved, budget or BUDGET_BYTES)
    return {case: {name: overlays[name] for name in names} for case, names in slides.items()}


def _embed_within_budget(figures: Iterable[tuple[str, Path]], budget: int) -> dict[str, ReportOverlay]:
    """Return each (slide, figure) pair's overlay by slide, embedding them until the budget is spent."""
    overlays = {}
    spent = 0
    for slide, figure in figures:
        picture = _embed_thumbnail(figure) if spent < budget else None
        spent += len(picture or "")
        overlays[slide] = ReportOverlay(quote(f"{OVERLAYS_DIR}/{figure.name}"), picture)
    return overlays


def _embed_thumbnail(path: Path) -> str:
    with Image.open(path) as image:
        image.thumbnail((OVERLAY_PX, OVERLAY_PX))
        return image_data_url(image, "jpeg")
