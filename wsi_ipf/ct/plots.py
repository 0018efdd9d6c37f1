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

from classify.metrics import pair_weights, paired_roc_curve, roc_auc
from wsi_ipf.core.arrays import LabelVolume, Mask
from wsi_ipf.core.files import atomic_write
from wsi_ipf.ct.morphology import LEFT_LUNG, RIGHT_LUNG, occupied_slices
from wsi_ipf.ct.quality_flags import QUALITY_FLAGS
from wsi_ipf.ct.scans.scan import Scan, bounding_box
from wsi_ipf.experiment.plots import LINE_COLOURS, figure_to_image, new_figure, set_title

LUNG_WINDOW_HU = (-1200, 200)
MARGIN_PX = 12  # round the lungs

MASK_SLICES = 6
LUNG_COLOURS = {RIGHT_LUNG: "#56b4e9", LEFT_LUNG: "#f0e442"}
HIGH_ATTENUATION_COLOUR = "#ff4000"
SOFTWARE_TAG = ("Software", "wsi-ipf")  # marks the PNG files that this program may overwrite

PATTERN_SLICES = 4
# The first pattern is normal lung, which stays clear.
PATTERN_COLOURS = ("none", "#56b4e9", "#d55e00", "#009e73", "#f0e442", "#cc79a7", "#0072b2", "#e69f00")


def show_in_lung_window(axes: Axes, plane: NDArray[Any], title: str) -> None:
    """Draw a 2D array of Hounsfield units in the lung window, under a title."""
    axes.imshow(plane, cmap="gray", vmin=LUNG_WINDOW_HU[0], vmax=LUNG_WINDOW_HU[1])
    axes.set_title(title, fontsize=9)
    axes.set_axis_off()


def show_axial_slice(axes: Axes, scan: Scan, lungs: LabelVolume, index: int, remark: str = "") -> None:
    """Draw an axial slice in the radiological convention, with the patient's right on the left.

    Args:
        axes: The panel to draw in.
        scan: The scan to take the slice from.
        lungs: A label map. The view is cropped to its extent over all slices.
        index: The slice's index in the scan.
        remark: Text that follows the slice's z position in the title.
    """
    first, last = bounding_box(lungs.any(0))
    row, column = (first + last) / 2
    z_mm = scan.index_to_lps((index, row, column))[2]
    show_in_lung_window(axes, scan.hu[index], f"z = {z_mm:.1f} mm{remark}")
    axes.set(
        xlim=(first[1] - MARGIN_PX, last[1] + MARGIN_PX),
        ylim=(last[0] + MARGIN_PX, first[0] - MARGIN_PX),
        aspect=scan.spacing[1] / scan.spacing[2],
    )
    axes.text(0.01, 0.5, "R", color="#f0e442", backgroundcolor="black", fontsize=7, transform=axes.transAxes)


def plot_lung_mask(
    scan: Scan, lungs: LabelVolume, name: str, volumes: Mapping[str, Any], high_attenuation: Mask | None = None
) -> Figure:
    """Plot the outline of each lung in six axial slices from apex to base, one coronal slice and two sagittal ones.

    Args:
        scan: The scan to show.
        lungs: Its lung mask.
        name: The scan's name, for the title.
        volumes: The result of `measure_lung_volumes`, for the title.
        high_attenuation: The voxels to colour in, if any.
    """
    figure = new_figure(12, 8.4)
    panels = figure.subplots(3, 3).ravel()
    overlay = np.zeros(lungs.shape, bool) if high_attenuation is None else high_attenuation

    (bottom, _, _), (top, _, _) = bounding_box(lungs)
    shares_from_top = (np.arange(MASK_SLICES) + 0.5) / MASK_SLICES
    indices = (top + 0.5 - shares_from_top * (top + 1 - bottom)).round().astype(int)
    for axes, index in zip(panels[:MASK_SLICES], indices, strict=True):
        show_axial_slice(axes, scan, lungs, index)
        _draw_lung_outlines(axes, lungs[index], overlay[index])

    reformats = [
        ("Coronal", 1, lungs),
        ("Sagittal, right", 2, lungs == RIGHT_LUNG),
        ("Sagittal, left", 2, lungs == LEFT_LUNG),
    ]
    for axes, (title, axis, lung) in zip(panels[MASK_SLICES:], reformats, strict=True):
        horizontal_axis = 3 - axis
        largest = np.count_nonzero(lung, axis=(0, horizontal_axis)).argmax()
        show_in_lung_window(axes, scan.hu.take(largest, axis)[::-1], title)
        axes.set_aspect(scan.spacing[0] / scan.spacing[horizontal_axis])
        _draw_lung_outlines(axes, lungs.take(largest, axis)[::-1], overlay.take(largest, axis)[::-1])

    set_title(figure, _format_mask_title(name, volumes))
    legend = {"right lung": LUNG_COLOURS[RIGHT_LUNG], "left lung": LUNG_COLOURS[LEFT_LUNG]}
    if high_attenuation is not None:
        legend["high attenuation, -600 to -250 HU"] = HIGH_ATTENUATION_COLOUR
    handles = [Patch(color=colour, label=label) for label, colour in legend.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(legend), fontsize=9, frameon=False)
    return figure


def _draw_lung_outlines(axes: Axes, lungs: LabelVolume, overlay: Mask) -> None:
    """Draw the contour of each lung, and a coloured overlay, over the slice that a panel shows."""
    colours = ListedColormap([HIGH_ATTENUATION_COLOUR])
    axes.imshow(np.ma.masked_equal(overlay, False), colours, aspect=axes.get_aspect(), interpolation="nearest")
    for side, colour in LUNG_COLOURS.items():
        if (lungs == side).any() and min(lungs.shape) > 1:
            axes.contour(lungs == side, [0.5], colors=colour, linewidths=0.7)


def _format_mask_title(name: str, volumes: Mapping[str, Any]) -> str:
    sentences = [f"{name}: right lung {volumes['right_ml']:,.0f} mL, left lung {volumes['left_ml']:,.0f} mL."]
    for column, explanation in QUALITY_FLAGS.items():
        if volumes[column] == "yes":
            headline, _, _ = explanation.partition(":")
            sentences.append(f"{headline}.")
    return " ".join(sentences)


def save_mask_picture(figure: Figure, path: Path) -> None:
    """Save a figure as a PNG file that `is_generated_picture` recognises."""
    metadata = PngInfo()
    metadata.add_text(*SOFTWARE_TAG)
    with atomic_write(path) as temporary:
        figure_to_image(figure).save(temporary, compress_level=1, pnginfo=metadata)


def is_generated_picture(path: Path) -> bool:
    """Return whether a file was written by `save_mask_picture`, and so may be overwritten."""
    try:
        with Image.open(path) as picture:
            return SOFTWARE_TAG in picture.info.items()
    except OSError:
        return False


def plot_pattern_map(scan: Scan, labels: LabelVolume, names: Sequence[str]) -> Figure:
    """Plot four axial slices from apex to base, plain in the top row and coloured by pattern in the bottom row.

    Args:
        scan: The scan to show.
        labels: Each voxel's pattern, counted from 1, with 0 outside the lungs.
        names: The patterns' names in the order of their labels. The first is normal lung.
    """
    figure = new_figure(11, 5)
    from_apex = occupied_slices(labels)[::-1]
    positions = ((np.arange(PATTERN_SLICES) + 0.5) * len(from_apex) / PATTERN_SLICES).astype(int)
    colours = ListedColormap(["none", *PATTERN_COLOURS[: len(names)]])
    for (plain, coloured), index in zip(figure.subplots(2, PATTERN_SLICES).T, from_apex[positions], strict=True):
        show_axial_slice(plain, scan, labels, index)
        show_axial_slice(coloured, scan, labels, index)
        abnormal = np.ma.masked_less(labels[index], 2)
        aspect = coloured.get_aspect()
        coloured.imshow(abnormal, colours, vmin=0, vmax=len(names), alpha=0.55, interpolation="nearest", aspect=aspect)
        coloured.contour(labels[index] > 0, [0.5], colors="white", linewidths=0.5)
        coloured.set_title("")
    handles = [
        Patch(facecolor=colour, edgecolor="grey", label=name)
        for colour, name in zip(PATTERN_COLOURS, names, strict=False)
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(names), fontsize=8, frameon=False)
    return figure


def plot_roc(targets: ArrayLike, scores: Mapping[str, ArrayLike], folds: ArrayLike | None) -> Figure:
    """Plot a ROC curve for each model's scores, by its name. Its area is the AUC within folds, if there is one."""
    positive = np.asarray(targets, bool)
    has_pairs = folds is not None and pair_weights(positive, np.asarray(folds, str)).any()
    fold_names = np.asarray(folds, str) if has_pairs else np.full(len(positive), "")
    figure = new_figure(4.8, 4.6)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=1)
    for colour, (name, values) in zip(LINE_COLOURS, scores.items(), strict=False):
        curve = paired_roc_curve(positive, fold_names, np.asarray(values, float)[None])
        axes.plot(*curve, color=colour, label=f"{name} ({roc_auc(targets, values, fold_names):.3f})")
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", aspect="equal")
    axes.legend(
        loc="lower right", title="AUC" if has_pairs or folds is None else "Pooled AUC", fontsize=9, title_fontsize=9
    )
    return figure
