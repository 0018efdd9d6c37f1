"""A slide beside its map of probabilities, as a PNG file."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from wsi_ipf.arrays import Floats
from wsi_ipf.files import replacing
from wsi_ipf.progress import Reporter, counted
from wsi_ipf.report.marks import MARKS
from wsi_ipf.report.plots import new_figure
from wsi_ipf.results import OVERLAYS
from wsi_ipf.store import Entry, Store
from wsi_ipf.tiling.quality import OVERVIEW
from wsi_ipf.workflow.artifacts import Artifact

COLOURS = "cividis"  # blue to yellow: readable with colour blindness, and nowhere near H&E
OPACITY = 0.7
PANEL_INCHES = 5.5


def probability_map(patches: pd.DataFrame, shape: tuple[int, int], downsample: float) -> Floats:
    """Each patch's score at its place: averaged where patches overlap, and NaN where there is none."""
    total, count = np.zeros(shape), np.zeros(shape)
    for x, y, size, probability in patches[["x", "y", "size", "probability"]].itertuples(index=False):
        left, top, right, bottom = (round(edge / downsample) for edge in (x, y, x + size, y + size))
        total[top:bottom, left:right] += probability
        count[top:bottom, left:right] += 1
    return np.divide(total, count, out=np.full(shape, np.nan), where=count > 0)


def write_overlays(
    folder: Path, store: Store, patches: pd.DataFrame, positive: str, marks: Sequence[str], reporter: Reporter
) -> list[Path]:
    """Draw every scored slide, and remove the overlays that the folder's last run drew of others."""
    by_slide = dict(iter(patches[patches["x"].notna()].groupby("slide")))
    case_scores = patches.groupby("case")["probability"].mean()
    slides = [entry for entry in store.entries if entry.name in by_slide]
    paths = [folder / OVERLAYS / f"{entry.name}.png" for entry in slides]
    for name in Artifact.open(folder).details.get("overlays", []):
        if (old := folder / OVERLAYS / Path(name).name) not in paths:
            old.unlink(missing_ok=True)
    if slides:
        with reporter.working(f"Drawing {counted(len(slides), 'overlay')}") as update:
            for done, (entry, path) in enumerate(zip(slides, paths, strict=True)):
                update(done, len(slides))
                _draw(path, store, entry, by_slide[entry.name], case_scores[entry.case], positive, marks)
    return paths


def _draw(
    path: Path,
    store: Store,
    entry: Entry,
    patches: pd.DataFrame,
    case_score: float,
    positive: str,
    marks: Sequence[str],
) -> None:
    facts = store.facts(entry)
    with Image.open(store.folder(entry) / OVERVIEW) as image:
        picture, grey = np.asarray(image), np.asarray(image.convert("L").convert("RGB"))
    rows, columns = picture.shape[:2]
    aspect = min(1.5, max(0.3, rows / columns))
    figure = new_figure(2 * PANEL_INCHES + 1, PANEL_INCHES * aspect + 0.8)
    plain, coloured = figure.subplots(1, 2)
    plain.imshow(picture)
    coloured.imshow(grey)
    scores = probability_map(patches, (rows, columns), facts["overview_downsample"])
    heat = coloured.imshow(scores, cmap=COLOURS, vmin=0, vmax=1, alpha=OPACITY, interpolation="nearest")
    figure.colorbar(heat, ax=coloured, label=f"Probability of {positive}", fraction=0.04, ticks=[0, 0.25, 0.5, 0.75, 1])
    for axes in (plain, coloured):
        axes.set(xticks=[], yticks=[])
    if facts["mpp"]:
        pixel_mm = facts["mpp"] * facts["overview_downsample"] / 1000
        length_mm = 10 ** math.floor(math.log10(columns * pixel_mm / 3))
        x, y = 0.03 * columns, 0.97 * rows
        plain.plot(
            [x, x + length_mm / pixel_mm], [y, y], color="black", linewidth=3, solid_capstyle="butt", scalex=False
        )
        plain.annotate(f"{length_mm:g} mm", (x, y), (0, 5), textcoords="offset points")
    label = f" ({entry.label})" if entry.label else ""
    figure.suptitle(f"{entry.name}: case {entry.case}{label}, case probability {case_score:.2f}")
    if marks:
        figure.supxlabel(". ".join(MARKS[mark].title for mark in marks) + ".", fontsize=9)
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=130, pil_kwargs={"compress_level": 3})
