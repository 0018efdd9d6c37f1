"""Plots for reports and as SVG for a paper, with the fonts and wrapping that users' text needs, in CJK scripts too."""

import base64
import io
import re
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from PIL import Image

from wsi_ipf.core.files import atomic_write, write_text
from wsi_ipf.core.names import normalise_unicode
from wsi_ipf.experiment.caveats import RESULT_CAVEATS
from wsi_ipf.experiment.pages import image_data_url
from wsi_ipf.experiment.results import FIGURES_DIR

LATIN_FONT = "DejaVu Sans"
CJK_FONT = "Noto Sans CJK JP"
CJK_FILE = str(files("wsi_ipf.experiment") / "static/cjk.otf")
FONTS = [LATIN_FONT, CJK_FONT, "sans-serif"]  # the last is for programs that open an SVG
ONE_POINT_FONT = FontProperties(family=FONTS, size=1)
FIRST_CJK_CHARACTER = "\u2e80"
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")  # most are not allowed in an SVG

NAME_EMS = 16  # an em is the font's size: the width of one Japanese letter, or of two Latin ones
LEGEND_EMS = 22
TITLE_POINTS = 12  # as matplotlib has it
POINTS_PER_INCH = 72
LINE_SPACING = 1.25
USABLE_WIDTH = 0.94  # the share of a figure's width that a line of text may take

LINE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")
LINE_STYLES = ("-", "--", "-.", ":")
LEGEND_TITLE = "AUC"

DPI = 130
SVG_PICTURE_DPI = 200
# Text stays text, and a rerun gives the same bytes.
SVG_PARAMS: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "wsi-ipf", "svg.image_inline": True}

fontManager.addfont(CJK_FILE)
matplotlib.rcParams["text.parse_math"] = False  # a label may hold dollar signs


def new_figure(width: float, height: float) -> Figure:
    """Return an empty figure of this size in inches, with constrained layout and no pyplot state."""
    return Figure(figsize=(width, height), layout="constrained")


def figure_to_image(figure: Figure) -> Image.Image:
    """Draw a figure as an image in memory."""
    buffer = io.BytesIO()
    with use_fonts(figure):
        figure.savefig(buffer, format="png", dpi=DPI, pil_kwargs={"compress_level": 0})
    return Image.open(buffer)


def write_png(path: Path, figure: Figure, dpi: int = DPI) -> None:
    """Draw a figure into a PNG file, atomically."""
    with atomic_write(path) as temporary, use_fonts(figure):
        figure.savefig(temporary, format="png", dpi=dpi, pil_kwargs={"compress_level": 3})


def write_plot(
    folder: Path,
    name: str,
    figure: Figure,
    caveat_keys: Sequence[str] = (),
    kind: str = "png",
    notes: Sequence[str] = (),
) -> str:
    """Write figures/NAME.svg, and return the plot as a data URL for a report.

    Args:
        folder: The folder of the results.
        name: The file's name, without its suffix.
        figure: The plot. It gains a footnote.
        caveat_keys: The caveats to print under the SVG, which will be seen without the report.
        kind: The image format of the data URL.
        notes: More lines to print under the SVG.
    """
    url = image_data_url(figure_to_image(figure), kind)
    set_footnote(figure, *(RESULT_CAVEATS[key].sentence for key in caveat_keys), *notes, size=7)
    svg = io.StringIO()
    with use_fonts(figure), matplotlib.rc_context(SVG_PARAMS):
        figure.savefig(svg, format="svg", dpi=SVG_PICTURE_DPI, metadata={"Date": None})
    write_text(folder / FIGURES_DIR / f"{name}.svg", embed_font(svg.getvalue()))
    return url


def plot_roc_curves(runs: Mapping[str, Mapping[str, Any]], levels: Sequence[str] = ("case", "patch")) -> Figure:
    """Plot a panel for each level, with a ROC curve for each run. `runs` holds their metrics by name."""
    figure = new_figure(4.5 * len(levels), 4.9)
    panels = figure.subplots(1, len(levels), squeeze=False)[0]
    for axes, level in zip(panels, levels, strict=True):
        axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
        for index, (name, run) in enumerate(runs.items()):
            if not run[level]:
                continue
            curve = run[level]["roc"]
            auc = run[level]["auc"]
            area = f"{auc:.3f}" if auc is not None else f"{run[level]['auc_pooled']:.3f}, pooled"
            axes.plot(
                curve["false_positive_rate"],
                curve["true_positive_rate"],
                color=LINE_COLOURS[index % len(LINE_COLOURS)],
                linestyle=LINE_STYLES[index % len(LINE_STYLES)],
                label=f"{shorten_label(name, LEGEND_EMS)} ({area})",
            )
        axes.set(title=f"By {level}", xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
        curves = axes.lines[1:]  # named, or a name that begins with _ would be left out
        axes.legend(handles=curves, loc="lower right", title=LEGEND_TITLE, fontsize=9, title_fontsize=9)
    return figure


def plot_calibration(bins: Sequence[Mapping[str, Any]], outcome: str) -> Figure:
    """Plot the share of cases that have the outcome against their mean probability, for the bins of metrics.json."""
    figure = new_figure(4.5, 4.2)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
    for point in bins:
        predicted = point["predicted"]
        observed = point["observed"]
        axes.plot([predicted] * 2, point["interval"], color=LINE_COLOURS[0], linewidth=1)
        axes.plot(predicted, observed, "o", color=LINE_COLOURS[0])
        axes.annotate(point["cases"], (predicted, observed), (6, -3), textcoords="offset points")
    axes.set(xlabel="Mean probability given", ylabel=f"Share that is {shorten_label(outcome)}")
    axes.set(aspect="equal", xlim=(-0.05, 1.1))
    return figure


def set_title(figure: Figure, *lines: str) -> None:
    """Give a figure a title. Empty lines are dropped, long ones wrapped, and a word that cannot fit shortened."""
    figure.suptitle(_wrap_and_make_room(figure, lines, TITLE_POINTS, reserved_lines=2))


def set_footnote(figure: Figure, *lines: str, size: float = 9) -> None:
    """Put lines of text under a figure, which grows to hold them. `size` is in points."""
    if any(lines):
        figure.supxlabel(_wrap_and_make_room(figure, lines, size, reserved_lines=0), fontsize=size)


def shorten_label(name: str, ems: float = NAME_EMS) -> str:
    """Return a name on one line, without its middle if it is wider than `ems`: names tend to differ at their ends."""
    name = " ".join(_make_printable(name).split())
    if _width_in_ems(name) <= ems:
        return name

    def keep_ends(letters: int) -> str:
        return f"{name[:letters]}…{name[len(name) - letters :]}"

    def is_too_wide(letters: int) -> bool:
        return _width_in_ems(keep_ends(letters)) > ems

    return keep_ends(bisect_left(range(1, len(name) // 2), True, key=is_too_wide))


@contextmanager
def use_fonts(figure: Figure) -> Iterator[None]:
    """Make all the figure's text printable, in our fonts. Draw the figure inside the block."""
    for text in figure.findobj(Text):
        text.set(text=_make_printable(text.get_text()), fontfamily=FONTS)
    with _ignore_missing_glyphs():
        yield


def embed_font(svg: str) -> str:
    """Return the SVG with the Japanese, Chinese and Korean glyphs that it uses, for a machine that has none."""
    letters = {ord(letter) for letter in set(svg) if letter >= FIRST_CJK_CHARACTER}
    if not letters:
        return svg
    from fontTools import subset, ttLib

    buffer = io.BytesIO()
    subsetter = subset.Subsetter(subset.Options(layout_features=[]))
    subsetter.populate(unicodes=letters)
    with ttLib.TTFont(CJK_FILE, recalcTimestamp=False) as font:
        subsetter.subset(font)
        font.save(buffer)
    source = f"url(data:font/otf;base64,{base64.b64encode(buffer.getvalue()).decode()})"
    # Chromium draws the first text as boxes unless that font comes first.
    svg = svg.replace(f"'{LATIN_FONT}', '{CJK_FONT}'", f"'{CJK_FONT}', '{LATIN_FONT}'")
    return svg.replace("</style>", f"@font-face{{font-family: '{CJK_FONT}'; src: {source}}}</style>", 1)


def _wrap_and_make_room(figure: Figure, lines: Sequence[str], size: float, reserved_lines: int) -> str:
    """Return the lines wrapped to the figure's width, and make it taller so that its panels keep their size."""
    ems = USABLE_WIDTH * figure.get_figwidth() * POINTS_PER_INCH / size
    wrapped = [part for line in lines for part in _wrap(line, ems)]
    extra_lines = max(0, len(wrapped) - reserved_lines)
    figure.set_figheight(figure.get_figheight() + extra_lines * LINE_SPACING * size / POINTS_PER_INCH)
    return "\n".join(wrapped)


def _wrap(line: str, ems: float) -> list[str]:
    """Break a line between words, into lines of at most `ems`."""
    words = _make_printable(line).split()
    whole = " ".join(words)
    if words and _width_in_ems(whole) <= ems:
        return [whole]
    lines: list[str] = []
    for word in words:
        if lines and _width_in_ems(f"{lines[-1]} {word}") <= ems:
            lines[-1] += f" {word}"
        else:
            lines.append(shorten_label(word, ems))
    return lines


def _make_printable(text: str) -> str:
    return normalise_unicode(UNPRINTABLE.sub(" ", text))


@lru_cache(4096)  # every slide's figure has the same footnote
def _width_in_ems(text: str) -> float:
    with _ignore_missing_glyphs():
        return text_to_path.get_text_width_height_descent(text, ONE_POINT_FONT, ismath=False)[0]


@contextmanager
def _ignore_missing_glyphs() -> Iterator[None]:
    """Silence the warning about a letter that neither font has: the user can do nothing about it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        yield
