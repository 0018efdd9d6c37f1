"""Plots of slices, lung masks, pattern maps and ROC curves for CT reports."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from classify.metrics import roc_auc, roc_curve
from wsi_ipf.core.arrays import LabelVolume, Mask
from wsi_ipf.core.files import atomic_write
from wsi_ipf.ct.morphology import LEFT_LUNG, RIGHT_LUNG
from wsi_ipf.ct.quality_flags import QUALITY_FLAGS
from wsi_ipf.ct.scans.scan import Scan, bounding_box
from wsi_ipf.experiment.plots import LINE_COLOURS, figure_to_image, new_figure, set_title

LUNG_WINDOW = -1200, 200
# The first pattern is normal lung, which stays clear.
PATTERN_COLOURS = ("none", "#56b4e9", "#d55e00", "#009e73", "#f0e442", "#cc79a7", "#0072b2", "#e69f00")
SLICES, MASK_SLICES = 4, 6
SIDE_COLOURS, HIGH_COLOUR = {RIGHT_LUNG: "#56b4e9", LEFT_LUNG: "#f0e442"}, "#ff4000"
MAKER = "Software", "wsi-ipf"


def save_mask_picture(figure: Figure, path: Path) -> None:
    notes = PngInfo()
    notes.add_text(*MAKER)
    with atomic_write(path) as temporary:
        figure_to_image(figure).save(temporary, compress_level=1, pnginfo=notes)


def is_generated_picture(path: Path) -> bool:
    try:
        with Image.open(path) as picture:
            return MAKER in picture.info.items()
    except OSError:
        return False


def show_in_lung_window(axes: Axes, plane: NDArray[Any], title: str) -> None:
    axes.imshow(plane, cmap="gray", vmin=LUNG_WINDOW[0], vmax=LUNG_WINDOW[1])
    axes.set_title(title, fontsize=9)
    axes.set_axis_off()


def show_axial_slice(axes: Axes, scan: Scan, lungs: LabelVolume, number: int, remark: str = "") -> None:
    """As radiologists read it: the patient's right on the left."""
    first, last = bounding_box(lungs.any(0))
    show_in_lung_window(
        axes, scan.hu[number], f"z = {scan.index_to_lps((number, *(first + last) / 2))[2]:.1f} mm{remark}"
    )
    axes.set(
        xlim=(first[1] - 12, last[1] + 12), ylim=(last[0] + 12, first[0] - 12), aspect=scan.spacing[1] / scan.spacing[2]
    )
    axes.text(0.01, 0.5, "R", color="#f0e442", backgroundcolor="black", fontsize=7, transform=axes.transAxes)


def plot_lung_mask(
    scan: Scan, lungs: LabelVolume, name: str, volumes: Mapping[str, Any], high: Mask | None = None
) -> Figure:
    """The outline of each lung in six slices from apex to base, from the front, and from the side."""
    figure, (first, last) = new_figure(12, 8.4), bounding_box(lungs)
    panels = iter(figure.subplots(3, 3).ravel())
    layers: list[NDArray[Any]] = [scan.hu, lungs, np.zeros(lungs.shape, bool) if high is None else high]

    def outline(axes: Axes, sides: LabelVolume, dense: Mask) -> None:
        shown = np.ma.masked_equal(dense, False)
        axes.imshow(shown, ListedColormap([HIGH_COLOUR]), aspect=axes.get_aspect(), interpolation="nearest")
        for side, colour in SIDE_COLOURS.items():
            if (sides == side).any() and min(sides.shape) > 1:
                axes.contour(sides == side, [0.5], colors=colour, linewidths=0.7)

    heights = (np.arange(MASK_SLICES) + 0.5) / MASK_SLICES
    for number in (last[0] + 0.5 - heights * (last[0] + 1 - first[0])).round().astype(int):
        show_axial_slice(axes := next(panels), scan, lungs, number)
        outline(axes, lungs[number], layers[2][number])
    cuts = {
        "Coronal": (1, lungs),
        "Sagittal, right": (2, lungs == RIGHT_LUNG),
        "Sagittal, left": (2, lungs == LEFT_LUNG),
    }
    for (title, (axis, lung)), axes in zip(cuts.items(), panels, strict=True):
        widest = np.count_nonzero(lung, axis=(0, 3 - axis)).argmax()
        hu, sides, dense = (layer.take(widest, axis)[::-1] for layer in layers)
        show_in_lung_window(axes, hu, title)
        axes.set_aspect(scan.spacing[0] / scan.spacing[3 - axis])
        outline(axes, sides, dense)
    said = [f"{name}: right lung {volumes['right_ml']:,.0f} mL, left lung {volumes['left_ml']:,.0f} mL."]
    said += [QUALITY_FLAGS[column].partition(":")[0] + "." for column in QUALITY_FLAGS if volumes[column] == "yes"]
    set_title(figure, " ".join(said))
    keys = {"right lung": SIDE_COLOURS[RIGHT_LUNG], "left lung": SIDE_COLOURS[LEFT_LUNG]}
    if high is not None:
        keys["high attenuation, -600 to -250 HU"] = HIGH_COLOUR
    handles = [Patch(color=colour, label=label) for label, colour in keys.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(keys), fontsize=9, frameon=False)
    return figure


def plot_pattern_map(scan: Scan, labels: LabelVolume, names: Sequence[str]) -> Figure:
    """From apex to base, bare above and coloured below."""
    figure, planes = new_figure(11, 5), np.flatnonzero(labels.any((1, 2)))
    chosen = planes[::-1][((np.arange(SLICES) + 0.5) * len(planes) / SLICES).astype(int)]
    colours = ListedColormap(["none", *PATTERN_COLOURS[: len(names)]])
    for column, number in zip(figure.subplots(2, SLICES).T, chosen, strict=True):
        for axes in column:
            show_axial_slice(axes, scan, labels, number)
        shown = np.ma.masked_less(labels[number], 2)
        column[1].imshow(
            shown, colours, vmin=0, vmax=len(names), alpha=0.55, interpolation="nearest", aspect=column[1].get_aspect()
        )
        column[1].contour(labels[number] > 0, [0.5], colors="white", linewidths=0.5)
        column[1].set_title("")
    keys = [Patch(facecolor=c, edgecolor="grey", label=name) for c, name in zip(PATTERN_COLOURS, names, strict=False)]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(names), fontsize=8, frameon=False)
    return figure


def plot_pooled_roc(truth: ArrayLike, scores: Mapping[str, ArrayLike]) -> Figure:
    figure = new_figure(4.8, 4.6)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
    for colour, (name, values) in zip(LINE_COLOURS, scores.items(), strict=False):
        axes.plot(*roc_curve(truth, values), color=colour, label=f"{name} ({roc_auc(truth, values):.3f})")
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
    axes.legend(loc="lower right", title="Pooled area under the curve", fontsize=9, title_fontsize=9)
    return figure
