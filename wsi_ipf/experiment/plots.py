"""Plots for reports, and as SVG for a paper."""

import base64
import io
import re
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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

CJK_FONT, CJK_FILE = "Noto Sans CJK JP", str(files("noto_cjk_sans_jp_regular") / "NotoSansCJKjp-Regular.otf")

LATIN_FONT = "DejaVu Sans"
FONTS = [LATIN_FONT, CJK_FONT, "sans-serif"]  # the last is for programs that open an SVG
FONT_OF_1_POINT = FontProperties(family=FONTS, size=1)
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")  # most are not allowed in an SVG
CJK_FROM = "\u2e80"
NAME_EMS = 16  # an em is the font's size: the width of one Japanese letter, or of two Latin ones
TITLE_POINTS = 12  # as matplotlib has it
POINTS_AN_INCH, LINE_SPACING, USABLE_WIDTH = 72, 1.25, 0.94

LINE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")
LINE_STYLES = ("-", "--", "-.", ":")
LEGEND_TITLE, LEGEND_EMS = "Pooled area under the curve", 22
DPI, SVG_PICTURE_DPI = 130, 200
# Text stays text, and a rerun gives the same bytes.
SVG: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "wsi-ipf", "svg.image_inline": True}
fontManager.addfont(CJK_FILE)


def shorten_label(name: str, ems: float = NAME_EMS) -> str:
    """On one line, and without its middle if it is too wide: names tend to differ at their ends."""
    name = " ".join(_printable(name).split())

    def ends(letters: int) -> str:
        return f"{name[:letters]}…{name[len(name) - letters :]}"

    if _ems(name) <= ems:
        return name
    return ends(bisect_left(range(1, len(name) // 2), True, key=lambda letters: _ems(ends(letters)) > ems))


def set_title(figure: Figure, *lines: str) -> None:
    """Empty lines are dropped, and long ones wrapped. Only a word that is wider than the figure is shortened."""
    figure.suptitle(_given_room(figure, lines, TITLE_POINTS, lines_allowed_for=2))


def set_footnote(figure: Figure, *lines: str, size: float = 9) -> None:
    if any(lines):
        figure.supxlabel(_given_room(figure, lines, size, lines_allowed_for=0), fontsize=size)


@contextmanager
def use_fonts(figure: Figure) -> Iterator[None]:
    """Draw the figure in this block."""
    for text in figure.findobj(Text):
        text.set(text=_printable(text.get_text()), fontfamily=FONTS)
    with _quiet_about_glyphs():
        yield


def embed_font(svg: str) -> str:
    """With the Japanese, Chinese and Korean letters that it uses, for a browser on a machine that has none."""
    if not (letters := {ord(letter) for letter in set(svg) if letter >= CJK_FROM}):
        return svg
    from fontTools import subset, ttLib

    subsetter, buffer = subset.Subsetter(subset.Options(layout_features=[])), io.BytesIO()
    subsetter.populate(unicodes=letters)
    with ttLib.TTFont(CJK_FILE, recalcTimestamp=False) as font:
        subsetter.subset(font)
        font.save(buffer)
    source = f"url(data:font/otf;base64,{base64.b64encode(buffer.getvalue()).decode()})"
    # Chromium draws the first text as boxes unless that font comes first.
    svg = svg.replace(f"'{LATIN_FONT}', '{CJK_FONT}'", f"'{CJK_FONT}', '{LATIN_FONT}'")
    return svg.replace("</style>", f"@font-face{{font-family: '{CJK_FONT}'; src: {source}}}</style>", 1)


def _given_room(figure: Figure, lines: Sequence[str], size: float, lines_allowed_for: int) -> str:
    """The figure grows, so that its panels keep their size."""
    ems = USABLE_WIDTH * figure.get_figwidth() * POINTS_AN_INCH / size
    wrapped = [part for line in lines for part in _wrapped(line, ems)]
    more = max(0, len(wrapped) - lines_allowed_for)
    figure.set_figheight(figure.get_figheight() + more * LINE_SPACING * size / POINTS_AN_INCH)
    return "\n".join(wrapped)


def _wrapped(line: str, ems: float) -> list[str]:
    words = _printable(line).split()
    if words and _ems(whole := " ".join(words)) <= ems:
        return [whole]
    lines: list[str] = []
    for word in words:
        if lines and _ems(f"{lines[-1]} {word}") <= ems:
            lines[-1] += f" {word}"
        else:
            lines.append(shorten_label(word, ems))
    return lines


def _printable(text: str) -> str:
    return normalise_unicode(UNPRINTABLE.sub(" ", text))


def _ems(text: str) -> float:
    with _quiet_about_glyphs():
        return text_to_path.get_text_width_height_descent(text, FONT_OF_1_POINT, ismath=False)[0]


@contextmanager
def _quiet_about_glyphs() -> Iterator[None]:
    """A letter that neither font has is drawn as a box, which the user can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        yield


matplotlib.rcParams["text.parse_math"] = False  # a label may hold dollar signs


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def figure_to_image(figure: Figure) -> Image.Image:
    buffer = io.BytesIO()
    with use_fonts(figure):
        figure.savefig(buffer, format="png", dpi=DPI, pil_kwargs={"compress_level": 0})
    return Image.open(buffer)


def write_png(path: Path, figure: Figure, dpi: int = DPI) -> None:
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
    """Writes figures/NAME.svg, over its marks and notes, as it will be seen alone. Returns it as a data URL."""
    shown = image_data_url(figure_to_image(figure), kind)
    set_footnote(figure, *(RESULT_CAVEATS[mark].sentence for mark in caveat_keys), *notes, size=7)
    with use_fonts(figure), matplotlib.rc_context(SVG):
        figure.savefig(svg := io.StringIO(), format="svg", dpi=SVG_PICTURE_DPI, metadata={"Date": None})
    write_text(folder / FIGURES_DIR / f"{name}.svg", embed_font(svg.getvalue()))
    return shown


def plot_roc_curves(runs: Mapping[str, Mapping[str, Any]], levels: Sequence[str] = ("case", "patch")) -> Figure:
    """A panel for each level, with a curve for each run."""
    figure = new_figure(4.5 * len(levels), 4.9)
    for axes, level in zip(figure.subplots(1, len(levels), squeeze=False)[0], levels, strict=True):
        axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
        for number, (name, run) in enumerate(runs.items()):
            if not run[level]:
                continue
            curve = run[level]["roc"]
            axes.plot(
                curve["false_positive_rate"],
                curve["true_positive_rate"],
                color=LINE_COLOURS[number % len(LINE_COLOURS)],
                linestyle=LINE_STYLES[number % len(LINE_STYLES)],
                label=f"{shorten_label(name, LEGEND_EMS)} ({run[level]['auc_pooled']:.3f})",
            )
        axes.set(title=f"By {level}", xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
        curves = axes.lines[1:]  # named, or a name that begins with _ would be left out
        axes.legend(handles=curves, loc="lower right", title=LEGEND_TITLE, fontsize=9, title_fontsize=9)
    return figure


def plot_calibration(bins: Sequence[Mapping[str, Any]], outcome: str) -> Figure:
    figure = new_figure(4.5, 4.2)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
    for found in bins:
        axes.plot([found["predicted"]] * 2, found["interval"], color=LINE_COLOURS[0], linewidth=1)
        axes.plot(found["predicted"], found["observed"], "o", color=LINE_COLOURS[0])
        axes.annotate(found["cases"], (found["predicted"], found["observed"]), (6, -3), textcoords="offset points")
    axes.set(xlabel="Mean probability given", ylabel=f"Share that is {shorten_label(outcome)}")
    axes.set(aspect="equal", xlim=(-0.05, 1.1))
    return figure
