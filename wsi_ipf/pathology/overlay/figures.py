"""Slides beside their maps of probabilities, as figures."""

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
from wsi_ipf.pathology.overlay.scores import (
    CaseCall,
    ScoredSlide,
    StoredSlide,
    apply_colour_scale,
    colour_scale,
    describe_call_rule,
    probability_map,
)
from wsi_ipf.pathology.store.quality import MANY_OUTLINES

MAP_OPACITY = 0.65
ALPHA = round(255 * MAP_OPACITY)
PANEL_INCHES, DPI = 5.5, 150
MAX_COMPARED = 6
PANELS_A_ROW = 3
WRONG_COLOUR = "#b34700"  # as on the pages
NAME_EMS = 29  # two fit on the title's first line
CLASS_EMS = 8  # a wider name gets a line of its own, over a panel or along the colour bar


def write_overlay_figure(path: Path, slide: ScoredSlide, caveat_keys: Sequence[str], model: str) -> None:
    classes, entry, own = slide.classes, slide.entry, slide.probabilities
    figure, panels = plot_slide_with_maps(slide, [_map_of(slide, name) for name in classes.columns])
    for axes, name in zip(panels, classes.columns, strict=True):
        if classes.is_multiclass:
            scores = f"slide {format_probability(own[name])}, case {format_probability(slide.case_probabilities[name])}"
            axes.set_title(f"{shorten_label(name)}:{_gap(name)}{scores}", fontsize=11)
    _colour_bar(figure, panels, None if classes.is_multiclass else classes.positive)
    if classes.is_multiclass:
        scores = f"This slide alone would be called {CaseCall.from_probabilities(classes, own, '').name}."
    else:
        of_slide, of_case = (format_probability(found[classes.positive]) for found in (own, slide.case_probabilities))
        scores = f"Slide probability {of_slide}, case probability {of_case}."
    names = f"Case {shorten_label(entry.case, NAME_EMS)}, slide {shorten_label(entry.name, NAME_EMS)}"
    set_title(figure, names, f"{scores} {slide.call.sentence}", slide.caveat)
    if slide.call.wrong:
        figure.set(edgecolor=WRONG_COLOUR, linewidth=4)
    save_overlay_figure(figure, path, slide, caveat_keys, describe_call_rule(classes, model))


def _gap(name: str) -> str:
    return " " if shorten_label(name, CLASS_EMS) == name else "\n"


def plot_slide_with_maps(slide: StoredSlide, maps: Sequence[Pixels]) -> tuple[Figure, list[Axes]]:
    """The slide with its scale bar, and the axes of its maps. Each is RGBA, and as large as the overview."""
    picture, facts = slide.overview(), slide.facts
    rows = math.ceil((len(maps) + 1) / PANELS_A_ROW)
    columns = math.ceil((len(maps) + 1) / rows)
    height = 2 * PANEL_INCHES / columns * min(1.5, max(0.3, picture.height / picture.width))
    figure = new_figure(2 * PANEL_INCHES + 1, rows * height + 0.8)
    plain, *mapped = (figure.add_subplot(rows, columns, number) for number in range(1, len(maps) + 2))
    _show_slide(plain, slide)
    for axes, colours in zip(mapped, maps, strict=True):
        _show_slide(axes, slide, colours)
    if facts["mpp"]:
        pixel_mm = facts["mpp"] * facts["overview_downsample"] / 1000
        length_mm = 10 ** math.floor(math.log10(picture.width * pixel_mm / 3))
        x, y = 0.03 * picture.width, 0.97 * picture.height
        plain.plot([x, x + length_mm / pixel_mm], [y, y], color="black", linewidth=3, solid_capstyle="butt")
        backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
        plain.annotate(f"{length_mm:g} mm", (x, y), (0, 6), textcoords="offset points", bbox=backing)
    return figure, mapped


def save_overlay_figure(
    figure: Figure, path: Path, slide: StoredSlide, caveat_keys: Sequence[str], rule: str = ""
) -> None:
    notes = [RESULT_CAVEATS[mark].title for mark in caveat_keys]
    if slide.facts["regions"]:
        notes.append("Regions are outlined")
    set_footnote(figure, rule, ". ".join([*notes, "Uncoloured areas were not scored."]))
    write_png(path, figure, DPI)


def plot_map_comparison(runs: Mapping[str, Sequence[ScoredSlide]]) -> Figure | None:
    """The first two slides of each label, and each run's map of the first class."""
    slides = next(iter(runs.values()))
    labels = [slide.entry.label for slide in slides]
    chosen = sorted((n for n, label in enumerate(labels) if labels[:n].count(label) < 2), key=labels.__getitem__)
    if len(runs) < 2 or not (chosen := chosen[:MAX_COMPARED]):
        return None
    figure = new_figure(2.7 * len(chosen) + 1, 2.1 * (len(runs) + 1))
    grid = figure.subplots(len(runs) + 1, len(chosen), squeeze=False)
    for column, number in zip(grid.T, chosen, strict=True):
        _show_slide(column[0], slides[number])
        column[0].set_title(
            f"{shorten_label(slides[number].entry.name)}\n{shorten_label(labels[number] or '')}", fontsize=9
        )
        for axes, scored in zip(column[1:], runs.values(), strict=True):
            _show_slide(axes, scored[number], _map_of(scored[number], slides[0].classes.positive))
    for axes, name in zip(grid[1:, 0], runs, strict=True):
        axes.set_ylabel(shorten_label(name, 13))
    _colour_bar(figure, list(grid.ravel()), slides[0].classes.positive)
    return figure


def _show_slide(axes: Axes, slide: StoredSlide, colours: Pixels | None = None) -> None:
    """Under a map it is grey, so that the stain shifts no colour."""
    picture = slide.overview()
    if colours is not None:
        picture = picture.convert("L").convert("RGB")
        picture.paste(Image.fromarray(colours[..., :3]), mask=Image.fromarray(colours[..., 3] // 255 * ALPHA))
    axes.imshow(picture)
    axes.set(xticks=[], yticks=[], autoscale_on=False)
    if rings := slide.facts["regions"]:  # as one broken line, for there can be many thousands
        points = np.array([point for ring in rings for point in (*ring, (np.nan, np.nan))])
        width = 1 if len(rings) < MANY_OUTLINES else 0.2
        axes.plot(*(points.T / slide.facts["overview_downsample"] - 0.5), color="black", linewidth=width)


def _map_of(slide: ScoredSlide, name: str) -> Pixels:
    shape, downsample = slide.overview().size[::-1], slide.facts["overview_downsample"]
    scores = probability_map(slide.map_patches, shape, downsample, slide.classes.columns[name])
    return np.dstack([apply_colour_scale(scores), np.where(np.isnan(scores), 0, 255).astype(np.uint8)])


def _colour_bar(figure: Figure, beside: list[Axes], positive: str | None) -> None:
    label = f"Probability of{_gap(positive)}{shorten_label(positive)}" if positive else "Probability"
    scale = ScalarMappable(Normalize(0, 1), _colours())
    figure.colorbar(scale, ax=beside, label=label, fraction=0.04, ticks=[0, 0.25, 0.5, 0.75, 1], alpha=MAP_OPACITY)


def _colours() -> ListedColormap:
    return ListedColormap(colour_scale() / 255)
