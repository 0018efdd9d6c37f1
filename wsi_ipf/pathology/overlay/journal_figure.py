"""The `figure` command: one slide under its map, drawn for a journal."""

import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.errors import InputError, SlideError, raise_if_problems
from wsi_ipf.core.files import atomic_write
from wsi_ipf.core.names import join_names
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.experiment.pages import format_probability
from wsi_ipf.experiment.plots import FIRST_CJK_CHARACTER, SVG_PARAMS, embed_font, shorten_label, use_fonts
from wsi_ipf.experiment.results import OVERLAYS_DIR
from wsi_ipf.pathology.overlay.figures import MAP_OPACITY, blend_map
from wsi_ipf.pathology.overlay.index import IndexFields, SlideFinder, read_viewer_index
from wsi_ipf.pathology.overlay.maps import read_probabilities, resample_map
from wsi_ipf.pathology.overlay.scores import colour_scale
from wsi_ipf.pathology.slides.base import Box
from wsi_ipf.pathology.slides.canvas import SlideCanvas
from wsi_ipf.workflow.artifacts import Artifact

FORMATS = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}  # with no date, a rerun is the same
MIN_WIDTH_MM = 40
MAX_WIDTH_MM = 1000
MIN_DPI = 50
MAX_DPI = 2400
MAX_MEGAPIXELS = 40
MAX_INSETS = 8

MM_PER_INCH = 25.4
FONT_POINTS = 7
GAP_MM = 1.5
COLOUR_BAR_MM = 2.5  # across the bar itself
COLOUR_BAR_LENGTH_MM = 40
COLOUR_BAR_COLUMN_MM = 14  # with its ticks and label
MIN_ROW_MM = 25  # so that the colour bar's label fits beside a long, thin slide
MIN_INSET_COLUMNS = 4
MIN_INSET_MM = 15  # so that its label and scale bar leave it visible
LABEL_BACKING = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}

RegionReader = Callable[[Box, int, int], Pixels]  # from a region, a width and a height to its pixels


class FigureLayout(NamedTuple):
    """A figure's size and the places of its parts, in millimetres from its top left corner."""

    width: float
    height: float
    panels: list[Box]
    colour_bar: Box
    insets: list[Box]


def draw_figure(
    results: Path | str,
    slide: str,
    output: Path | str,
    *,
    class_name: str | None = None,
    colours: str | None = None,
    opacity: float = MAP_OPACITY,
    region: Sequence[float] | None = None,
    width_mm: float = 120,
    dpi: int = 300,
    insets: int = 0,
    side_by_side: bool = False,
    slides: Path | str | None = None,
    reporter: Reporter = SILENT,
) -> Path:
    """Draw one slide under its map for a paper, with a scale bar and a colour bar, and without sentences.

    Args:
        results: The folder of a study, a prediction or an evaluation.
        slide: The slide's name, as in slides.csv.
        output: The file to write, which ends in .png, .svg or .pdf.
        class_name: The class whose probability is shown, if there are several. The default is the case's call.
        colours: The name of a matplotlib colour map, such as "coolwarm". The default is that of the overlays.
        opacity: The map's opacity over the tissue, from 0 to 1.
        region: The x, y, width and height to show, in the slide's full-resolution pixels. The default is all of it.
        width_mm: The width of the whole figure.
        dpi: The resolution, in dots per inch.
        insets: The number of the region's highest patches to show enlarged.
        side_by_side: Whether to show the bare slide beside its map.
        slides: A folder in which to look for the slide, if it was moved or renamed. It is remembered.
        reporter: Receives the results' caveats, which the picture does not hold.

    Returns:
        The path of the figure.

    Raises:
        InputError: If the results have no map of this slide, or an option is out of range.

    Example:
        >>> draw_figure("out", "case-07", "figure-2.pdf", colours="coolwarm", insets=4)
    """
    output = Path(output)
    folder = Artifact.open(results).path
    index = read_viewer_index(folder)
    fields = _find_slide(folder, index, slide)
    channel = _find_class(index["classes"], class_name, fields["call"])
    _check_options(output, colours, opacity, width_mm, dpi, insets)
    _require_new_name(output, folder, fields)
    box = _check_region(region, fields)
    patches = _highest_patches(fields, channel, box)[:insets]
    layout = _lay_out(width_mm, box, 2 if side_by_side else 1, len(patches))
    if layout.width * layout.height * (dpi / MM_PER_INCH) ** 2 > MAX_MEGAPIXELS * 1e6:
        raise InputError(f"The figure would have over {MAX_MEGAPIXELS} megapixels. Lower --dpi or --width-mm.")

    colour_map = colormaps[colours] if colours else ListedColormap(colour_scale() / 255)
    probabilities = read_probabilities(folder / OVERLAYS_DIR / fields["map"]["file"])[channel]
    figure = Figure(figsize=(layout.width / MM_PER_INCH, layout.height / MM_PER_INCH), dpi=dpi)
    finder = SlideFinder(folder, Path(slides) if slides else None, reporter.say)
    with _open_pixels(folder, fields, finder, reporter, needs_detail=bool(patches)) as read:
        stain = read(box, *_pixel_size(layout.panels[0], dpi))
        shown = resample_map(probabilities, fields["map"]["downsample"], box, stain.shape[:2])
        mapped = blend_map(stain, colour_map(shown, bytes=True), opacity)
        pictures = [stain, mapped] if side_by_side else [mapped]
        panels = [
            _add_picture(figure, place, pixels, box) for place, pixels in zip(layout.panels, pictures, strict=True)
        ]
        for number, (place, (patch, probability)) in enumerate(zip(layout.insets, patches, strict=True), 1):
            inset = _add_picture(figure, place, read(patch, *_pixel_size(place, dpi)), patch)
            _add_label(inset, patch, f"{number}: {format_probability(probability)}")
            if number == 1:
                _add_scale_bar(inset, patch, fields["mpp"])
            panels[-1].add_patch(Rectangle(patch[:2], patch.width, patch.height, fill=False, linewidth=0.7))
            _add_label(panels[-1], patch, str(number))
    _add_scale_bar(panels[0], box, fields["mpp"])
    _add_colour_bar(figure, layout.colour_bar, colour_map, opacity, index["classes"][channel])
    _save(figure, output, index["classes"][channel])

    if len(patches) < insets:
        reporter.say(f"The figure has {pluralise(len(patches), 'inset')}, as its region has no more tissue patches.")
    if not fields["mpp"]:
        reporter.say("The slide has no pixel size, so the scale bar is in pixels.")
    for caveat in filter(None, [*index["marks"], fields["caveat"], fields["map"]["detail"]]):
        reporter.say(f"For the caption: {caveat}")
    return output


def _find_slide(folder: Path, index: IndexFields, name: str) -> IndexFields:
    """Return the fields of the slide that has this name, or else this file."""
    if "classes" not in index:
        raise InputError(f"{folder}: has maps of findings, and `figure` draws probabilities. See its {OVERLAYS_DIR}/.")
    by_file = {Path(slide["file"]["paths"][0] or "").name: slide for slide in index["slides"]}
    by_name = {slide["name"]: slide for slide in index["slides"]}
    fields = by_name.get(name)
    if not fields and len(by_file) == len(by_name):
        fields = by_file.get(Path(name).name)
    if not fields:
        reason = next((slide["reason"] for slide in index["left_out"] if slide["name"] == name), None)
        raise InputError(f"{folder}: has no map of {name}. {reason or f'Its slides are {join_names(list(by_name))}.'}")
    if "map" not in fields:
        raise InputError(f"{folder}: is from an earlier version. Run its command again, which draws the maps anew.")
    return fields


def _find_class(classes: list[str], name: str | None, call: str) -> int:
    """Return the channel of the named class, or else of the case's call."""
    if name is None:
        return classes.index(call) if call in classes else 0
    if name not in classes:
        raise InputError(f"There is no map of the class {name}. Choose from {', '.join(classes)}.")
    return classes.index(name)


def _check_options(output: Path, colours: str | None, opacity: float, width_mm: float, dpi: int, insets: int) -> None:
    """Raise one error for all the options that are out of range."""
    problems = []
    if output.suffix.lower() not in FORMATS:
        problems.append(f"-o must end in {join_names(list(FORMATS), before_last=' or ')}, not {output.name}")
    if colours and colours not in colormaps:
        similar = get_close_matches(colours, list(colormaps)) or ["viridis", "coolwarm", "magma"]
        problems.append(f"--colours must be a matplotlib colour map, such as {', '.join(similar)}, not {colours}")
    for option, value, low, high in (
        ("--opacity", opacity, 0, 1),
        ("--width-mm", width_mm, MIN_WIDTH_MM, MAX_WIDTH_MM),
        ("--dpi", dpi, MIN_DPI, MAX_DPI),
        ("--insets", insets, 0, MAX_INSETS),
    ):
        if not low <= value <= high:
            problems.append(f"{option} must be from {low} to {high}, not {value:g}")
    raise_if_problems(problems, "The command")


def _require_new_name(output: Path, folder: Path, fields: Mapping[str, Any]) -> None:
    """Refuse an output that is a folder, one of the results, or the slide itself."""
    taken = [*Artifact.open(folder).details.get("files", ()), *filter(None, fields["file"]["paths"])]
    is_taken = output.resolve() in {(folder / name).resolve() for name in taken}
    if is_taken or output.is_dir() or output.resolve().parent == (folder / OVERLAYS_DIR).resolve():
        raise InputError(f"{output}: is a folder, a slide or among the results. Give -o another name.")


def _check_region(region: Sequence[float] | None, fields: Mapping[str, Any]) -> Box:
    """Return the region to show, which must lie on the slide."""
    width = fields["width"]
    height = fields["height"]
    if region is None:
        return Box(0, 0, width, height)
    if len(region) == len(Box._fields):
        box = Box(*region)
        if (
            0 <= box.x <= box.x + 1 <= box.x + box.width <= width
            and 0 <= box.y <= box.y + 1 <= box.y + box.height <= height
        ):
            return box
    raise InputError(
        f"--region must be X,Y,WIDTH,HEIGHT in full-resolution pixels, within the slide's {width} x {height}."
    )


def _highest_patches(fields: Mapping[str, Any], channel: int, region: Box) -> list[tuple[Box, float]]:
    """Return the region's evaluated patches that are mostly tissue, with their probabilities, from the highest down."""
    mostly_glass = set(fields.get("mostly_glass", ()))
    patches = []
    for index, (x, y, size, *probabilities) in enumerate(fields["patches"][: fields["evaluated"]]):
        if index in mostly_glass:
            continue
        if region.x <= x <= region.x + region.width - size and region.y <= y <= region.y + region.height - size:
            patches.append((Box(x, y, size, size), probabilities[channel]))
    return sorted(patches, key=lambda patch: -patch[1])


def _lay_out(width: float, region: Box, panels: int, insets: int) -> FigureLayout:
    """Place the panels in a row with the colour bar at its end, and the insets in rows under them."""
    row_width = width - COLOUR_BAR_COLUMN_MM - GAP_MM
    panel_width = (row_width - GAP_MM * (panels - 1)) / panels
    panel_height = panel_width * region.height / region.width
    row_height = max(panel_height, MIN_ROW_MM)
    top = GAP_MM + (row_height - panel_height) / 2
    panel_boxes = [
        Box(GAP_MM + (panel_width + GAP_MM) * index, top, panel_width, panel_height) for index in range(panels)
    ]

    bar_length = min(COLOUR_BAR_LENGTH_MM, row_height - 2 * GAP_MM)
    colour_bar = Box(row_width + 2 * GAP_MM, GAP_MM + (row_height - bar_length) / 2, COLOUR_BAR_MM, bar_length)

    max_columns = int((row_width + GAP_MM) // (MIN_INSET_MM + GAP_MM))
    rows = math.ceil(insets / max_columns)
    columns = max(math.ceil(insets / max(rows, 1)), min(MIN_INSET_COLUMNS, max_columns))
    step = (row_width + GAP_MM) / columns
    inset_boxes = []
    for index in range(insets):
        row, column = divmod(index, columns)
        corner = GAP_MM + step * column, row_height + 2 * GAP_MM + step * row
        inset_boxes.append(Box(*corner, step - GAP_MM, step - GAP_MM))
    height = row_height + 2 * GAP_MM + step * rows
    return FigureLayout(width, height, panel_boxes, colour_bar, inset_boxes)


def _pixel_size(place: Box, dpi: int) -> tuple[int, int]:
    return max(1, round(place.width / MM_PER_INCH * dpi)), max(1, round(place.height / MM_PER_INCH * dpi))


@contextmanager
def _open_pixels(
    folder: Path, fields: Mapping[str, Any], finder: SlideFinder, reporter: Reporter, needs_detail: bool
) -> Iterator[RegionReader]:
    """Yield a reader of the slide. If that is not found, its stored overview stands in, unless `needs_detail`."""
    try:
        slide, covered = finder.open(fields["file"], (fields["width"], fields["height"]))
    except SlideError as error:
        overview_path = folder / fields["file"]["overview"]
        if needs_detail or not overview_path.is_file():
            raise
        reporter.say(f"The tissue is drawn from a coarse overview. {error}")
        with Image.open(overview_path) as overview:
            yield lambda box, width, height: _crop(overview, box, fields["overview_downsample"], width, height)
        return

    def read(box: Box, width: int, height: int) -> Pixels:
        canvas = SlideCanvas(slide, box.width / width)
        x, y, columns, rows = np.divide((box.x + covered.x, box.y + covered.y, *box[2:]), canvas.downsample)
        block = canvas.read_region(int(x), int(y), math.ceil(x % 1 + columns), math.ceil(y % 1 + rows))
        return _crop(Image.fromarray(block), Box(x % 1, y % 1, columns, rows), 1, width, height)

    with slide:
        yield read


def _crop(image: Image.Image, box: Box, downsample: float, width: int, height: int) -> Pixels:
    """Resample a box of an image that is `downsample` times smaller than the box's units."""
    left, top, columns, rows = (value / downsample for value in box)
    right = min(image.width, left + columns)
    bottom = min(image.height, top + rows)
    edges = min(left, right), min(top, bottom), right, bottom
    return np.asarray(image.resize((width, height), Image.Resampling.LANCZOS, edges))


def _add_axes(figure: Figure, place: Box) -> Axes:
    width, height = figure.get_size_inches() * MM_PER_INCH
    bottom = height - place.y - place.height
    return figure.add_axes((place.x / width, bottom / height, place.width / width, place.height / height))


def _add_picture(figure: Figure, place: Box, pixels: Pixels, region: Box) -> Axes:
    """Add axes that show the pixels of a region, and whose coordinates are the slide's."""
    axes = _add_axes(figure, place)
    extent = (region.x, region.x + region.width, region.y + region.height, region.y)
    axes.imshow(pixels, extent=extent, aspect="auto", interpolation="none")
    axes.set(xticks=[], yticks=[], autoscale_on=False)
    axes.spines[:].set_linewidth(0.5)
    return axes


def _add_label(axes: Axes, box: Box, text: str) -> None:
    """Write a label inside a box's top left corner."""
    corner = (box.x, box.y)
    axes.annotate(text, corner, (2, -2), textcoords="offset points", va="top", size=FONT_POINTS, bbox=LABEL_BACKING)


def _add_scale_bar(axes: Axes, region: Box, mpp: float | None) -> None:
    """Draw a bar of 1, 2 or 5 times a power of ten, and at most a third of the region's width."""
    longest = region.width * (mpp or 1) / 3
    decade = 10.0 ** math.floor(math.log10(longest))
    length = max(step * decade for step in (1, 2, 5) if step == 1 or step * decade <= longest)
    label = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    margin = 0.04 * min(region.width, region.height)
    x = region.x + margin
    y = region.y + region.height - margin
    for colour, line_width in (("white", 3.5), ("black", 2)):
        axes.plot([x, x + length / (mpp or 1)], [y, y], color=colour, linewidth=line_width, solid_capstyle="butt")
    text = label if mpp else f"{length:g} px"
    axes.annotate(text, (x, y), (1, 4), textcoords="offset points", size=FONT_POINTS, bbox=LABEL_BACKING)


def _add_colour_bar(figure: Figure, place: Box, colour_map: Colormap, opacity: float, class_name: str) -> None:
    scale = ScalarMappable(Normalize(0, 1), colour_map)
    bar = figure.colorbar(scale, _add_axes(figure, place), ticks=[0, 0.5, 1], format="{x:g}", alpha=opacity)
    bar.set_label(f"P({shorten_label(class_name, place.height / 3)})", size=FONT_POINTS, labelpad=2)
    bar.ax.tick_params(labelsize=FONT_POINTS, width=0.5, length=2, pad=1.5)
    bar.ax.spines[:].set_linewidth(0.5)


def _save(figure: Figure, output: Path, class_name: str) -> None:
    """Write the figure in the format of the file's ending, with text that stays editable."""
    suffix = output.suffix.lower()
    # Journals ask for TrueType, as which matplotlib cannot embed the font of Japanese, Chinese and Korean.
    pdf_params: dict[Any, Any] = {"pdf.fonttype": 42 if max(class_name) < FIRST_CJK_CHARACTER else 3}
    buffer = io.BytesIO()
    with use_fonts(figure), matplotlib.rc_context(SVG_PARAMS | pdf_params):
        figure.savefig(buffer, format=suffix[1:], dpi=figure.dpi, metadata=FORMATS[suffix])
    content = embed_font(buffer.getvalue().decode()).encode() if suffix == ".svg" else buffer.getvalue()
    with atomic_write(output) as temporary:
        temporary.write_bytes(content)
