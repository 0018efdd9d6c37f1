"""The audit's pictures: a contact sheet of each set, and synthetic patches beside their nearest training patches."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from matplotlib.axes import Axes

from wsi_ipf.experiment.plots import new_figure, shorten_label, write_png
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.synthesis.audit.metrics import NearestPair

COLUMNS = 8
CELL_INCHES = 1.15
FIGURE_WIDTH_INCHES = COLUMNS * CELL_INCHES + 1.6
PATCH_HALF_WIDTH = 0.48  # in cells, which leaves a gap between patches
OUTLINE_COLOUR = "#00e05a"  # a green that no usual stain has
ROW_LABEL_EMS = 11


def write_contact_sheet(path: Path, views: Mapping[str, Mapping[str, View]], side: int) -> None:
    """Write a PNG with a row of patches for each label and source. They are evenly spaced, and never picked.

    Args:
        path: The file to write.
        views: The patches, by label and then by the name of their source.
        side: The width in pixels at which patches are loaded.
    """
    rows = [(label, source, view) for label, sources in views.items() for source, view in sources.items()]
    figure = new_figure(FIGURE_WIDTH_INCHES, len(rows) * CELL_INCHES + 0.1)
    row_axes = figure.subplots(len(rows), squeeze=False)[:, 0]
    for axes, (label, source, view) in zip(row_axes, rows, strict=True):
        patches = [_add_white_border(patch) for patch in view.load_evenly_spaced(COLUMNS, side)]
        axes.imshow(np.hstack(patches), interpolation="lanczos")
        axes.set(xticks=[], yticks=[], frame_on=False, anchor="W")
        row_label = f"{shorten_label(label, ROW_LABEL_EMS)}\n{shorten_label(source, ROW_LABEL_EMS)}"
        axes.set_ylabel(row_label, rotation=0, ha="right", va="center")
    write_png(path, figure)


def write_nearest_pairs(path: Path, pairs_by_label: Mapping[str, Sequence[NearestPair]]) -> None:
    """Write a PNG of synthetic patches above their nearest training patches, with the matched region outlined."""
    figure = new_figure(FIGURE_WIDTH_INCHES, len(pairs_by_label) * (2 * CELL_INCHES + 0.3))
    row_axes = figure.subplots(len(pairs_by_label), squeeze=False)[:, 0]
    for axes, (label, pairs) in zip(row_axes, pairs_by_label.items(), strict=True):
        for column, pair in enumerate(pairs):
            matched = _matched_region(pair.outline)
            _draw_patch(axes, pair.synthetic, matched.on_synthetic, column, row=0)
            _draw_patch(axes, pair.real, matched.on_real, column, row=1)
        axes.set_xticks(np.arange(len(pairs)) + 0.5, [f"{pair.similarity:.2f}" for pair in pairs])
        axes.set_yticks([0.5, 1.5], [f"{shorten_label(label, ROW_LABEL_EMS)}\nsynthetic", "nearest in\ntraining"])
        axes.set(xlim=(0, len(pairs)), ylim=(2, 0), frame_on=False, anchor="W")
        axes.tick_params(length=0)
    write_png(path, figure)


class MatchedRegion(NamedTuple):
    """The polygon that two patches have in common, as x and y from -1 to 1 on each."""

    on_synthetic: np.ndarray
    on_real: np.ndarray


def _matched_region(outline: np.ndarray) -> MatchedRegion:
    """Return the overlap of two patches, given the corners of the synthetic one on the real one."""
    overlap = shapely.Polygon(outline) & shapely.box(-1, -1, 1, 1)
    on_real = shapely.get_coordinates(overlap)
    basis = np.stack([outline[1] - outline[0], outline[3] - outline[0]]) / 2
    on_synthetic = (on_real - outline.mean(0)) @ np.linalg.pinv(basis)
    return MatchedRegion(on_synthetic, on_real)


def _draw_patch(axes: Axes, patch: np.ndarray, outline: np.ndarray, column: int, row: int) -> None:
    """Draw a patch in one cell of the axes, with an outline on it."""
    x = column + 0.5
    y = row + 0.5
    extent = (x - PATCH_HALF_WIDTH, x + PATCH_HALF_WIDTH, y + PATCH_HALF_WIDTH, y - PATCH_HALF_WIDTH)
    axes.imshow(patch, interpolation="lanczos", extent=extent)
    outline_x = x + PATCH_HALF_WIDTH * outline[:, 0]
    outline_y = y + PATCH_HALF_WIDTH * outline[:, 1]
    axes.plot(outline_x, outline_y, color=OUTLINE_COLOUR, linewidth=1.2)


def _add_white_border(patch: np.ndarray) -> np.ndarray:
    border = max(1, len(patch) // 64)
    return np.pad(patch, ((border, border), (border, border), (0, 0)), constant_values=255)
