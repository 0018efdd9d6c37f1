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
from wsi_ipf.experiment.lettering import set_footnote, set_title, shortened
from wsi_ipf.experiment.marks import MARKS
from wsi_ipf.experiment.pages import probability_text
from wsi_ipf.experiment.plots import new_figure, write_png
from wsi_ipf.pathology.overlay.calls import Call, how_called
from wsi_ipf.pathology.overlay.scored import ScoredSlide, StoredSlide, colour_scale, coloured, probability_map
from wsi_ipf.pathology.store.quality import MANY_OUTLINES

OPACITY = 0.65
ALPHA = round(255 * OPACITY)
PANEL_INCHES, DPI = 5.5, 150
MAX_COMPARED = 6
PANELS_A_ROW = 3
WRONG_COLOUR = "#b34700"  # as on the pages
NAME_EMS = 29  # two fit on the title's first line
CLASS_EMS = 8  # a wider name gets a line of its own, over a panel or along the colour bar


def write_figure(path: Path, slide: ScoredSlide, marks: Sequence[str], model: str) -> None:
    classes, entry, own = slide.classes, slide.entry, slide.probabilities
    figure, panels = beside_maps(slide, [_map_of(slide, name) for name in classes.columns])
    for axes, name in zip(panels, classes.columns, strict=True):
        if classes.apart:
            scores = f"slide {probability_text(own[name])}, case {probability_text(slide.case_probabilities[name])}"
            axes.set_title(f"{shortened(name)}:{_gap(name)}{scores}", fontsize=11)
    _colour_bar(figure, panels, None if classes.apart else classes.positive)
    if classes.apart:
        scores = f"This slide alone would be called {Call.of(classes, own, '').name}."
    else:
        of_slide, of_case = (probability_text(found[classes.positive]) for found in (own, slide.case_probabilities))
        scores = f"Slide probability {of_slide}, case probability {of_case}."
    names = f"Case {shortened(entry.case, NAME_EMS)}, slide {shortened(entry.name, NAME_EMS)}"
    set_title(figure, names, f"{scores} {slide.call.sentence}", slide.caveat)
    if slide.call.wrong:
        figure.set(edgecolor=WRONG_COLOUR, linewidth=4)
    save_figure(figure, path, slide, marks, how_called(classes, model))


def _gap(name: str) -> str:
    return " " if shortened(name, CLASS_EMS) == name else "\n"


def beside_maps(slide: StoredSlide, maps: Sequence[Pixels]) -> tuple[Figure, list[Axes]]:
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


def save_figure(figure: Figure, path: Path, slide: StoredSlide, marks: Sequence[str], rule: str = "") -> None:
    notes = [MARKS[mark].title for mark in marks]
    if slide.facts["regions"]:
        notes.append("Regions are outlined")
    set_footnote(figure, rule, ". ".join([*notes, "Uncoloured areas were not scored."]))
    write_png(path, figure, DPI)


def maps_side_by_side(runs: Mapping[str, Sequence[ScoredSlide]]) -> Figure | None:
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
        column[0].set_title(f"{shortened(slides[number].entry.name)}\n{shortened(labels[number] or '')}", fontsize=9)
        for axes, scored in zip(column[1:], runs.values(), strict=True):
            _show_slide(axes, scored[number], _map_of(scored[number], slides[0].classes.positive))
    for axes, name in zip(grid[1:, 0], runs, strict=True):
        axes.set_ylabel(shortened(name, 13))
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
    scores = probability_map(slide.mapped, shape, downsample, slide.classes.columns[name])
    return np.dstack([coloured(scores), np.where(np.isnan(scores), 0, 255).astype(np.uint8)])


def _colour_bar(figure: Figure, beside: list[Axes], positive: str | None) -> None:
    label = f"Probability of{_gap(positive)}{shortened(positive)}" if positive else "Probability"
    scale = ScalarMappable(Normalize(0, 1), _colours())
    figure.colorbar(scale, ax=beside, label=label, fraction=0.04, ticks=[0, 0.25, 0.5, 0.75, 1], alpha=OPACITY)


def _colours() -> ListedColormap:
    return ListedColormap(colour_scale() / 255)
