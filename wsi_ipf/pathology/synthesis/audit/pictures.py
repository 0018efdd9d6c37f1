"""The audit's pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from matplotlib.axes import Axes

from wsi_ipf.experiment.plots import new_figure, shorten_label, write_png
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.synthesis.audit.metrics import NearestPair

ACROSS = 8
CELL_INCHES = 1.15
HALF_CELL = 0.48  # leaves a gap between patches
OUTLINE_COLOUR = "#00e05a"  # which no usual stain has
NAME_EMS = 11  # left of a row


def write_contact_sheet(path: Path, rows: Mapping[str, Mapping[str, View]], side: int) -> None:
    """For each label, a row of each source's patches: evenly spaced, never chosen."""
    strips = [(label, source, view) for label, sources in rows.items() for source, view in sources.items()]
    figure = new_figure(ACROSS * CELL_INCHES + 1.6, len(strips) * CELL_INCHES + 0.1)
    for axes, (label, source, view) in zip(figure.subplots(len(strips), squeeze=False)[:, 0], strips, strict=True):
        axes.imshow(
            np.hstack([_framed(patch) for patch in view.load_evenly_spaced(ACROSS, side)]), interpolation="lanczos"
        )
        axes.set(xticks=[], yticks=[], frame_on=False, anchor="W")
        axes.set_ylabel(
            f"{shorten_label(label, NAME_EMS)}\n{shorten_label(source, NAME_EMS)}", rotation=0, ha="right", va="center"
        )
    write_png(path, figure)


def write_nearest_pairs(path: Path, pairs: Mapping[str, Sequence[NearestPair]]) -> None:
    """Draw synthetic patches above their nearest training patches, both whole, with the matched piece outlined."""
    figure = new_figure(ACROSS * CELL_INCHES + 1.6, len(pairs) * (2 * CELL_INCHES + 0.3))
    for axes, (label, found) in zip(figure.subplots(len(pairs), squeeze=False)[:, 0], pairs.items(), strict=True):
        for column, pair in enumerate(found):
            matched = _matched_piece(pair.outline)
            _draw_patch(axes, pair.synthetic, matched.on_synthetic, column, row=0)
            _draw_patch(axes, pair.real, matched.on_real, column, row=1)
        axes.set_xticks(np.arange(len(found)) + 0.5, [f"{pair.similarity:.2f}" for pair in found])
        axes.set_yticks([0.5, 1.5], [f"{shorten_label(label, NAME_EMS)}\nsynthetic", "nearest in\ntraining"])
        axes.set(xlim=(0, len(found)), ylim=(2, 0), frame_on=False, anchor="W")
        axes.tick_params(length=0)
    write_png(path, figure)


class MatchedRegion(NamedTuple):
    """What two patches have in common, as x and y from -1 to 1 on each."""

    on_synthetic: np.ndarray
    on_real: np.ndarray


def _matched_piece(outline: np.ndarray) -> MatchedRegion:
    overlap = shapely.Polygon(outline) & shapely.box(-1, -1, 1, 1)
    on_real = shapely.get_coordinates(overlap)
    axes = np.stack([outline[1] - outline[0], outline[3] - outline[0]]) / 2
    return MatchedRegion((on_real - outline.mean(0)) @ np.linalg.pinv(axes), on_real)


def _draw_patch(axes: Axes, patch: np.ndarray, outline: np.ndarray, column: int, row: int) -> None:
    x, y = column + 0.5, row + 0.5
    extent = x - HALF_CELL, x + HALF_CELL, y + HALF_CELL, y - HALF_CELL
    axes.imshow(patch, interpolation="lanczos", extent=extent)
    axes.plot(x + HALF_CELL * outline[:, 0], y + HALF_CELL * outline[:, 1], color=OUTLINE_COLOUR, linewidth=1.2)


def _framed(patch: np.ndarray) -> np.ndarray:
    gap = max(1, len(patch) // 64)
    return np.pad(patch, ((gap, gap), (gap, gap), (0, 0)), constant_values=255)
