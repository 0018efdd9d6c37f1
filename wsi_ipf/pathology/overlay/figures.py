"""Figures that show slides beside their maps of probabilities."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from PIL import Image

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.experiment.caveats import RESULT_CAVEATS
from wsi_ipf.experiment.pages import format_probability
from wsi_ipf.experiment.plots import new_figure, set_footnote, set_title, shorten_label, write_png
from wsi_ipf.pathology.overlay.maps import ProbabilityMap, describe_detail, render_map, resample_map
from wsi_ipf.pathology.overlay.scores import (
    CaseCall,
    ScoredSlide,
    StoredSlide,
    apply_colour_scale,
    colour_scale,
    describe_call_rule,
)
from wsi_ipf.pathology.slides.base import Box
from wsi_ipf.pathology.store.quality import MANY_OUTLINES

MAP_OPACITY = 0.65
PANEL_INCHES = 5.5
DPI = 150
PANELS_PER_ROW = 3
MAX_COMPARED_SLIDES = 6
COMPARED_SLIDES_PER_LABEL = 2
WRONG_COLOUR = "#b34700"  # as on the HTML pages
NAME_EMS = 29  # two names of this width fit on the title's first line
CLASS_EMS = 8  # a wider name gets a line of its own, over a panel or along the colour bar


def write_overlay_figure(
    path: Path, slide: ScoredSlide, probability_map: ProbabilityMap, caveat_keys: Sequence[str], model: str
) -> None:
    """Write a PNG of a slide beside its maps, titled with its scores and call. A wrong call gets a coloured frame."""
    classes = slide.classes
    maps = [_colour_map(slide, probability_map, channel) for channel in range(len(classes.columns))]
    figure, panels = plot_slide_with_maps(slide, maps)
    if classes.is_multiclass:
        for axes, name in zip(panels, classes.columns, strict=True):
            slide_score, case_score = _format_scores(slide, name)
            title = f"{shorten_label(name)}:{_separator(name)}slide {slide_score}, case {case_score}"
            axes.set_title(title, fontsize=11)
        _add_colour_bar(figure, panels, positive=None)
        slide_call = CaseCall.from_probabilities(classes, slide.probabilities, label="")
        scores = f"This slide alone would be called {slide_call.name}."
    else:
        _add_colour_bar(figure, panels, positive=classes.positive)
        slide_score, case_score = _format_scores(slide, classes.positive)
        scores = f"Slide probability {slide_score}, case probability {case_score}."

    names = f"Case {shorten_label(slide.entry.case, NAME_EMS)}, slide {shorten_label(slide.entry.name, NAME_EMS)}"
    set_title(figure, names, f"{scores} {slide.call.sentence}", slide.caveat)
    if slide.call.wrong:
        figure.set(edgecolor=WRONG_COLOUR, linewidth=4)
    rule = f"{describe_call_rule(classes, model)} {describe_detail(slide, probability_map.tokens_across)}"
    save_overlay_figure(figure, path, slide, caveat_keys, rule)


def plot_slide_with_maps(slide: StoredSlide, maps: Sequence[Pixels]) -> tuple[Figure, list[Axes]]:
    """Plot a slide with a scale bar, and beside it the same slide under each map.

    Args:
        slide: The slide, whose overview is shown.
        maps: RGBA images, each as large as the overview.

    Returns:
        The figure, and the axes of the maps.
    """
    overview = slide.overview()
    panel_count = len(maps) + 1
    rows = math.ceil(panel_count / PANELS_PER_ROW)
    columns = math.ceil(panel_count / rows)
    aspect = min(1.5, max(0.3, overview.height / overview.width))
    panel_height = 2 * PANEL_INCHES / columns * aspect
    figure = new_figure(2 * PANEL_INCHES + 1, rows * panel_height + 0.8)
    slide_axes, *map_axes = (figure.add_subplot(rows, columns, index + 1) for index in range(panel_count))

    _show_slide(slide_axes, slide)
    for axes, colours in zip(map_axes, maps, strict=True):
        _show_slide(axes, slide, colours)
    if slide.facts["mpp"]:
        pixel_mm = slide.facts["mpp"] * slide.facts["overview_downsample"] / 1000
        _add_scale_bar(slide_axes, overview, pixel_mm)
    return figure, map_axes


def save_overlay_figure(
    figure: Figure, path: Path, slide: StoredSlide, caveat_keys: Sequence[str], rule: str = ""
) -> None:
    """Add the footnote to an overlay's figure, and write it as a PNG.

    Args:
        figure: A figure from `plot_slide_with_maps`.
        path: The file to write.
        slide: The slide that the figure shows.
        caveat_keys: The results' caveats, which the footnote names.
        rule: The footnote's first line, which says how a case is called.
    """
    notes = [RESULT_CAVEATS[key].title for key in caveat_keys]
    if slide.facts["regions"]:
        notes.append("Regions are outlined")
    notes.append("Uncoloured areas were not scored.")
    set_footnote(figure, rule, ". ".join(notes))
    write_png(path, figure, DPI)


def plot_map_comparison(runs: Mapping[str, Sequence[ScoredSlide]]) -> Figure | None:
    """Plot the first two slides of each label, and under them each run's map of the first class.

    Args:
        runs: The same slides in the same order, as each run scored them, by the run's name.

    Returns:
        The figure, or None without two runs and a slide.
    """
    slides = next(iter(runs.values()))
    indices = _choose_slides([slide.entry.label for slide in slides])
    if len(runs) < 2 or not indices:
        return None

    positive = slides[0].classes.positive
    figure = new_figure(2.7 * len(indices) + 1, 2.1 * (len(runs) + 1))
    grid = figure.subplots(len(runs) + 1, len(indices), squeeze=False)
    for (slide_axes, *map_axes), index in zip(grid.T, indices, strict=True):
        entry = slides[index].entry
        _show_slide(slide_axes, slides[index])
        slide_axes.set_title(f"{shorten_label(entry.name)}\n{shorten_label(entry.label or '')}", fontsize=9)
        for axes, run_slides in zip(map_axes, runs.values(), strict=True):
            slide = run_slides[index]
            _show_slide(axes, slide, _colour_map(slide, render_map(slide), channel=0))
    for axes, name in zip(grid[1:, 0], runs, strict=True):
        axes.set_ylabel(shorten_label(name, 13))
    _add_colour_bar(figure, list(grid.ravel()), positive)
    return figure


def _choose_slides(labels: Sequence[str]) -> list[int]:
    """Return the indices of each label's first slides, sorted by label."""
    indices = [index for index, label in enumerate(labels) if labels[:index].count(label) < COMPARED_SLIDES_PER_LABEL]
    indices.sort(key=lambda index: labels[index])
    return indices[:MAX_COMPARED_SLIDES]


def blend_map(pixels: Pixels, colours: Pixels, opacity: float = MAP_OPACITY) -> Pixels:
    """Lay an RGBA map over a picture of a slide, which turns grey so that no stain shifts the colours."""
    picture = Image.fromarray(pixels).convert("L").convert("RGB")
    alpha = colours[..., 3] // 255 * round(255 * opacity)
    picture.paste(Image.fromarray(colours[..., :3]), mask=Image.fromarray(alpha))
    return np.asarray(picture)


def _show_slide(axes: Axes, slide: StoredSlide, colours: Pixels | None = None) -> None:
    """Draw a slide's overview and its regions, under a map of `colours` if there is one."""
    picture = np.asarray(slide.overview())
    axes.imshow(picture if colours is None else blend_map(picture, colours))
    axes.set(xticks=[], yticks=[], autoscale_on=False)
    if rings := slide.facts["regions"]:
        # There can be many thousands, so they are drawn as one line that NaN breaks.
        points = np.array([point for ring in rings for point in (*ring, (np.nan, np.nan))])
        x, y = points.T / slide.facts["overview_downsample"] - 0.5
        width = 1 if len(rings) < MANY_OUTLINES else 0.2
        axes.plot(x, y, color="black", linewidth=width)


def _colour_map(slide: ScoredSlide, probability_map: ProbabilityMap, channel: int) -> Pixels:
    """Return one channel of a map as an RGBA image of the overview's size."""
    width, height = slide.overview().size
    downsample = slide.facts["overview_downsample"]
    extent = Box(0, 0, width * downsample, height * downsample)
    scores = resample_map(probability_map.values[channel], probability_map.downsample, extent, (height, width))
    alpha = np.where(np.isnan(scores), 0, 255).astype(np.uint8)
    return np.dstack([apply_colour_scale(scores), alpha])


def _add_scale_bar(axes: Axes, overview: Image.Image, pixel_mm: float) -> None:
    """Draw a bar whose length is a power of ten, and at most a third of the overview's width."""
    length_mm = 10 ** math.floor(math.log10(overview.width * pixel_mm / 3))
    x = 0.03 * overview.width
    y = 0.97 * overview.height
    axes.plot([x, x + length_mm / pixel_mm], [y, y], color="black", linewidth=3, solid_capstyle="butt")
    backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    axes.annotate(f"{length_mm:g} mm", (x, y), (0, 6), textcoords="offset points", bbox=backing)


def _add_colour_bar(figure: Figure, beside: list[Axes], positive: str | None) -> None:
    label = f"Probability of{_separator(positive)}{shorten_label(positive)}" if positive else "Probability"
    scale = ScalarMappable(Normalize(0, 1), ListedColormap(colour_scale() / 255))
    figure.colorbar(scale, ax=beside, label=label, fraction=0.04, ticks=[0, 0.25, 0.5, 0.75, 1], alpha=MAP_OPACITY)


def _format_scores(slide: ScoredSlide, class_name: str) -> tuple[str, str]:
    """Return the slide's and the case's probability of a class, as text."""
    return format_probability(slide.probabilities[class_name]), format_probability(slide.case_probabilities[class_name])


def _separator(class_name: str) -> str:
    """Return a space, or a line break if the name is too wide to share its line."""
    return " " if shorten_label(class_name, CLASS_EMS) == class_name else "\n"
